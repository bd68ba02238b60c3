"""A target's rows still give the invitations of the second release, where today's rules would make others."""

import numpy as np
import pandas as pd
import pytest

from fedrf.config import Config
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Reader
from fedrf.once.invitation import InvitationSettings
from fedrf.run.once_steps import Target

ROWS = np.arange(450 * 25)
COUNTS = pd.DataFrame(np.arange(8 * 1200).reshape(8, -1) % 7).add_prefix("gene")
# Each with the digest that the release gave.
CASES = {
    "categories whose counts tie": (
        pd.DataFrame({"x": ROWS % 5, "shop": [f"s{row % 450}" for row in ROWS]}),
        None,
        "925fe19d76d1901033f89558f5730563",
    ),
    "a negative column among counts": (COUNTS.assign(decibel=-60), None, "00a059ecafa4ac7e5954f5896264e4b3"),
    "public ranges": (COUNTS, {"*": [0, 9], "gene0": [-1, 9]}, "b9db3ad045e5f04f65385ef2d540c613"),
}


@pytest.mark.parametrize("case", CASES)
def test_an_old_invitation_is_made_again(tmp_path, case):
    frame, ranges, digest = CASES[case]
    frame.to_parquet(path := tmp_path / "t.parquet")
    recipe = InvitationSettings(Config(method="fedrf-once", num_frequencies=8), ReadOptions(), ranges)
    target = Target("t", Reader(path, recipe.options), recipe, "cpu")
    assert target.invitation.digest != digest
    assert target.invitation_with(digest).digest == digest
