import itertools
import runpy
from types import SimpleNamespace

import numpy as np

from .formulas import ROOT, run_page


def run(name):
    return runpy.run_path(str(ROOT / "examples" / name))


def test_adaptation_helps_the_target():
    result = run("domain_adaptation.py")
    assert result["after"] > result["before"] + 10


def test_the_generator_learns_the_ring():
    result = run("generator.py")
    assert result["after"] < result["before"] / 50


def test_drift_is_found_from_the_day_it_starts():
    assert run("drift.py")["alarms"] == {7: 3, 8: 3, 9: 3}


def test_the_page_on_the_loss_runs_and_trains_by_landmarks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_page("loss.md")
    assert page["value"] < page["before"] / 10
    assert page["fixed"].last_method == "landmarks"


def test_distillation_comes_closer_to_the_digits_than_its_start(tmp_path, monkeypatch, capsys):
    """The clock ticks once a step, so the machine's speed does not count."""
    random = np.random.default_rng(0)
    for shift, name in enumerate(("mnist", "mnistm", "usps", "syn")):
        shape = (150, 4, 4) if shift % 2 == 0 else (150, 4, 4, 3)
        np.savez(tmp_path / name, x=random.integers(40 * shift, 40 * shift + 100, shape, np.uint8))
    main = run("distillation.py")["main"]
    monkeypatch.setitem(main.__globals__, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    main(tmp_path, seconds=60)
    start, minibatches, landmarks = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert landmarks < minibatches < start
