"""The claims of docs/traffic.md that do not depend on a clock."""

import pytest

from bench.federation.growth import last_rounds
from fedrf.config import Config

CONFIG = Config(method="fedrf-adapt", rounds=3, warmup=0.0, local_steps=2)


def test_a_rounds_bytes_do_not_grow_with_the_rows():
    few, many = (last_rounds(3, rows, CONFIG) for rows in (1_000, 100_000))
    assert few["sketch_bytes"] == many["sketch_bytes"] > 0
    assert few["bytes"] == many["bytes"]


def test_each_further_client_adds_the_same_bytes():
    two, four, twelve = (last_rounds(clients, 256, CONFIG)["bytes"] for clients in (2, 4, 12))
    assert (twelve - four) / 8 == pytest.approx((four - two) / 2, rel=1e-3)
