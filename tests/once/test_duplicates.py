"""An old and a new summary of one site."""

import numpy as np
import pytest

from tests.once.exchange import fit, result_of, summarize, wide
from tests.support import patients, refusal, succeed


def test_a_newer_summary_of_the_same_site_is_refused(exchanged, tmp_path):
    exchanged.frames["a"][:-3].to_csv(tmp_path / "a.csv", index=False)
    older = summarize(tmp_path / "a.csv", exchanged.invitation, out=tmp_path / "older")
    line = refusal("adapt", exchanged.target, exchanged.a, older, "--out", tmp_path / "run")
    assert 'both are of "a", with mostly the same rows' in line


@pytest.mark.parametrize("flags", [("--name", "a"), ("--shard-of", "a")])
def test_other_rows_under_the_same_name_are_used_with_a_warning(exchanged, tmp_path, flags):
    patients(120, seed=9).to_csv(tmp_path / "more.csv", index=False)
    other = summarize(tmp_path / "more.csv", exchanged.invitation, *flags, out=tmp_path / "other")
    succeed("adapt", exchanged.target, exchanged.a, other, "--out", tmp_path / "run")
    assert "If one replaces the other" in result_of(tmp_path / "run")["warnings"][0]


@pytest.mark.parametrize("columns", [20, 256])
@pytest.mark.parametrize(("start", "warned"), [(24, True), (240, False)])
def test_shared_rows_show_under_another_name_and_balanced_classes_do_not(columns, start, warned):
    x, y = wide(520, 0, classes=40, strength=3)
    parts = {"a": slice(240), "b": slice(start, start + 240), "target": slice(480, None)}
    warnings = fit({name: (np.copy(x[part, :columns]), y[part]) for name, part in parts.items()}).summary["warnings"]
    assert any("share many rows" in each for each in warnings) == warned
