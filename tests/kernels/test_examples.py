import re
import runpy

import pytest
import torch

from .formulas import ROOT, double_sums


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


def test_the_page_on_the_loss_runs_and_its_recipes_give_the_published_formulas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/loss.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(block, page)
    real, generated, codes, prior = (page[name].double() for name in ("real", "generated", "codes", "prior"))

    def gaussian(sigma):
        return lambda a, b: torch.exp(-torch.cdist(a, b).square() / (2 * sigma**2))

    def imq(a, b):
        return sum(c / (c + torch.cdist(a, b).square()) for c in 2 * 16 * torch.tensor([0.1, 0.2, 0.5, 1, 2, 5, 10]))

    expected = [
        1000 * double_sums(gaussian(10), *(each.double() for each in page["unit"])),
        100 * double_sums(gaussian(torch.pdist(real).median()), real, generated, unbiased=True),
        double_sums(imq, codes, prior, unbiased=True),
    ]
    for name, value in zip(("cmmd", "kad", "penalty"), expected, strict=True):
        assert page[name].item() == pytest.approx(value.item(), rel=1e-4, abs=1e-6), name
