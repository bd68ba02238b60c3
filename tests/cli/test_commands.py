"""The help of every command, ``fedrf info`` and ``fedrf demo``."""

import re
import subprocess
import sys

import pytest

from fedrf.cli.demo import METHODS
from tests.engines.sites import result_of
from tests.support import command, refusal, succeed


@pytest.mark.parametrize("name", ["demo", "train", "predict", "sketch", "mmd", "info"])
def test_each_commands_help_has_an_example(name):
    assert f"example:\n  fedrf {name}" in command(name, "--help").out


def test_help_imports_nothing_heavy():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fedrf", "train", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "pyarrow"}


def test_info_names_the_back_end_and_the_reason():
    import fedrf_kernels as fk

    backend = fk.backend_info("cpu")
    assert f"back end {backend.name}. {backend.reason}" in succeed("info").out


@pytest.mark.ci
def test_the_demo_prints_what_its_runs_reached_and_adaptation_helps(tmp_path):
    printed = succeed("demo", "--out", tmp_path).out
    accuracy = {method: result_of(tmp_path / method)["target_accuracy"] for method in METHODS}
    assert all(re.search(rf"{method} +{value:.1f}%.* MB", printed) for method, value in accuracy.items())
    assert min(accuracy["fedrf-plus"], accuracy["fedrf-once"]) > accuracy["source-only"]
    assert "is not empty" in refusal("demo", "--out", tmp_path)
