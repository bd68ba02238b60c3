"""Memory at the stated limit on classes."""

import subprocess
import sys

import numpy as np
import pytest

from fedrf.data.options import MAX_CLASSES
from tests.once.exchange import summarize
from tests.support import succeed

PEAK = "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("columns", "apart"), [(10, 4), (2048, 0.7)])
def test_adapt_stays_under_1_5_gb(tmp_path, columns, apart):
    centres, y = apart * np.random.default_rng(9).normal(size=(MAX_CLASSES, columns)), np.arange(10_000) % MAX_CLASSES
    for seed, name in enumerate("abt"):
        np.savez(
            tmp_path / name,
            x=(centres[y] + np.random.default_rng(seed).normal(size=(len(y), columns))).astype("f4"),
            y=y,
        )
    succeed("invite", tmp_path / "t.npz", "--out", invitation := tmp_path / "invitation")
    summaries = [summarize(tmp_path / f"{name}.npz", invitation) for name in "ab"]
    script = f"import sys, fedrf.cli; assert fedrf.cli.main(sys.argv[1:]) == 0; {PEAK}"
    line = [sys.executable, "-c", script, "adapt", tmp_path / "t.npz", *summaries, "--out", tmp_path / "run"]
    kibibytes = int(subprocess.run(line, capture_output=True, text=True, check=True).stdout.split()[-1])
    assert 1024 * kibibytes < 1.5e9
