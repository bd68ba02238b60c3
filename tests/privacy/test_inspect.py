from pathlib import Path

import numpy as np
import pandas as pd

from fedrf import storage
from fedrf.once import invitation
from tests.once.exchange import invite, summarize
from tests.support import patients, succeed

RELEASED = Path(__file__).parents[1] / "release/second/files"
LONG = "Adenocarcinoma of the lung, stage IV, with metastases in the liver (record 4471, born 1961)"


def inspected(frame, folder, *flags):
    """What is said of its invitation, and of its summary."""
    frame.to_csv(path := folder / "a.csv", index=False)
    invited = invite(path, folder / "i", *flags)
    return succeed("inspect", invited).out, succeed("inspect", summarize(path, invited)).out


def test_no_name_is_cut_short(tmp_path):
    frame = patients().rename(columns={"dose": f"{LONG} 1"}).replace({"east": f"{LONG} 2", "sick": f"{LONG} 3"})
    of_invitation, of_summary = inspected(frame, tmp_path)
    assert f"{LONG} 1" in of_invitation
    assert f"{LONG} 2" in of_invitation
    assert f"{LONG} 3" in of_summary


def test_an_invitation_of_one_row_is_said_to_be_that_row(tmp_path):
    patients(1).to_csv(tmp_path / "one.csv", index=False)
    assert "a whole row" in succeed("inspect", invite(tmp_path / "one.csv", tmp_path / "i")).out
    np.save(tmp_path / "one.npy", np.random.default_rng(0).normal(size=(1, 300)))
    assert "a whole row" in succeed("inspect", invite(tmp_path / "one.npy", tmp_path / "j")).out


def test_a_label_that_all_rows_but_one_have_is_warned_of(tmp_path):
    frame = pd.DataFrame({"psa": np.arange(200) % 7, "alive": np.arange(200) != 17, "smoker": np.arange(200) % 2})
    of_invitation, of_summary = inspected(frame, tmp_path, "--task", "multilabel", "--label", "alive,smoker")
    assert 'Take care: under 20 rows lack the label "alive".' in of_summary
    assert "Take care" not in of_invitation + of_summary.replace("Take care", "", 1)


def test_a_summary_of_fewer_rows_than_features_is_said_to_tell_its_members(tmp_path):
    assert "tell for certain" in inspected(patients(30), tmp_path)[1]


def test_older_private_files_are_said_to_reveal_more(tmp_path):
    assert "may not hold" in succeed("inspect", RELEASED / "table-private-a.summary").out
    assert "may not hold" in succeed("inspect", Path(__file__).parents[1] / "kernels/release/private.sketch").out
    patients().drop(columns="ward").to_csv(path := tmp_path / "a.csv", index=False)
    (tmp_path / "ranges.toml").write_text('"*" = [0, 9]')
    new = invite(path, tmp_path / "i", "--ranges", tmp_path / "ranges.toml")
    state = invitation.FORMAT.load(new)
    del state["weights"]
    storage.Format("invitation").save(tmp_path / "old", state)
    assert "earlier release" in succeed("inspect", tmp_path / "old").out

    private = "--epsilon", 8, "--delta", 1e-6
    succeed("sketch", path, "--bandwidth", 9, "--num-frequencies", 8, *private, "--out", tmp_path / "sketch")
    for each in (new, summarize(path, new, *private), tmp_path / "sketch"):
        assert "earlier release" not in succeed("inspect", each).out
