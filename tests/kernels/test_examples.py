import runpy

from .formulas import ROOT


def run(name):
    return runpy.run_path(str(ROOT / "examples" / name))


def test_adaptation_helps_the_target():
    result = run("domain_adaptation.py")
    assert result["after"] > result["before"] + 10


def test_the_generator_learns_the_ring():
    result = run("generator.py")
    assert result["after"] < result["before"] / 50


def test_drift_is_found_from_the_day_it_starts():
    assert run("drift.py")["alarms"] == [7, 8, 9]
