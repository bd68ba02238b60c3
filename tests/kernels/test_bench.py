import csv

import pytest
import torch

from bench.kernels import cli, plot
from bench.kernels.measure import Case, Entry, measure


@pytest.mark.ci
def test_a_sweep_writes_rows_and_a_plot(tmp_path):
    out = tmp_path / "bench.csv"
    sizes = ["--n", "70", "300", "--dim", "3", "--frequencies", "20", "--device", "cpu"]
    cli.main([*sizes, "--peers", "eager", "sklearn", "geomloss", "--seconds", "0", "--out", str(out)])
    rows = list(csv.DictReader(out.read_text().splitlines()))
    ours = [row for row in rows if row["entry"] == "fedrf"]
    assert [(row["n"], row["backend"]) for row in ours] == [("70", "cpp")] * 2 + [("300", "cpp")] * 2
    assert {row["status"] for row in rows} == {"ok"}
    assert all(float(row["value_error"]) < 2e-5 for row in rows if row["entry"] in ("fedrf", "eager"))
    assert all(row["hardware"] and torch.__version__.startswith(row["torch"]) for row in rows)
    plot.main([str(out)])
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_or_greedy_peer_is_a_labelled_row():
    entries = [
        Entry("ours", lambda: torch.sum),
        Entry("missing", lambda: __import__("no_such_peer")),
        Entry("greedy", lambda: lambda x: x.new_empty(2**46)),
    ]
    rows = list(measure(Case("case", [torch.ones(3)], entries, {"n": 3}), 0))
    assert [row["status"] for row in rows] == ["ok", "not installed: no_such_peer", "out of memory"]


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.ci
def test_tiles_can_be_swept(backend, device, tmp_path):
    sizes = ["--n", "70", "--dim", "3", "--frequencies", "20", "--dtype", "float32", "--device", device]
    options = ["--backend", backend, "--peers", "--tiles", "sketch=16,32x32x16x4x2", "--seconds", "0"]
    cli.main([*sizes, *options, "--out", str(tmp_path / "tiles.csv")])
    rows = list(csv.DictReader((tmp_path / "tiles.csv").read_text().splitlines()))
    assert [row["tiles"].split()[0] for row in rows[1:3]] == ["sketch=16x32x16x4x2", "sketch=32x32x16x4x2"]
    assert all(float(row["value_error"]) < 2e-5 for row in rows)
