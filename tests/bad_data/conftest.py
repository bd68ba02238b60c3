"""Whole runs on bad data. A test that takes ``train`` runs once in rounds, and once in one round."""

import json
from functools import partial
from typing import NamedTuple

import pytest

from fedrf.report import figures
from tests.support import command, write_clients

FAMILIES = {
    "rounds": ("--method", "source-only", "--rounds", 3, "--local-steps", 12, "--learning-rate", 0.03),
    "once": ("--method", "fedrf-once"),
}


class Run(NamedTuple):
    """``said`` has the warnings, or the error if there is no ``result``."""

    result: dict | None
    said: str

    @property
    def error(self):
        assert self.result is None, self.said
        return self.said.splitlines()[-1]

    @property
    def warnings(self):
        assert self.result is not None, self.said
        return "\n".join(self.result["warnings"])


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    """Drawing takes longer than all else in a run."""
    monkeypatch.setattr(figures, "_svg", lambda draw, height: "")


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def _train(data, family, frames, *flags):
    """Train to the client "t". ``frames`` are saved as CSV, beside whatever the test has put into ``data``."""
    if frames:
        write_clients(data, frames)
    out = data.parent / "run"
    small = "--feature-dim", 16, "--num-frequencies", 8, "--quiet", "--overwrite"
    outcome = command("train", data, "--target", "t", "--out", out, *FAMILIES[family], *small, *flags)
    assert outcome.status in (0, 1), outcome.err
    return Run(None if outcome.status else json.loads((out / "result.json").read_text()), outcome.err)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def train(data, family):
    return partial(_train, data, family)


@pytest.fixture
def once(data):
    """For the tasks that only one round has."""
    return partial(_train, data, "once")
