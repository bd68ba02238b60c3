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


@pytest.mark.parametrize(("suite", "flag"), [("sets", "--n=8"), ("everyday", "--frequencies=8"), ("choice", "--peers")])
def test_a_flag_that_a_suite_cannot_obey_is_refused(suite, flag, capsys):
    with pytest.raises(SystemExit):
        cli.main(["--suite", suite, flag])
    assert f"--suite {suite} does not take {flag.partition('=')[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("suite", [name for name, suite in cli.SUITES.items() if "n" in suite.flags])
def test_a_suite_obeys_the_flags_that_it_takes(suite):
    arguments = cli._parser().parse_args(["--n", "12", "--dim", "5", "--peers", "eager", "--device", "cpu"])
    cases = list(cli._cases(suite, arguments))
    assert {(case.facts["n"], case.facts["dim"], case.inputs[0].shape[-1]) for case in cases} == {(12, 5, 5)}
    if "peers" in cli.SUITES[suite].flags:
        assert not [entry.name for case in cases for entry in case.entries if "compile" in entry.name]


@pytest.mark.parametrize("suite", ["everyday", "published"])
def test_the_peers_compute_our_loss(suite):
    arguments = cli._parser().parse_args(["--n", "12", "--dim", "5", "--peers", "eager", "--device", "cpu"])
    cases = [case for case in cli._cases(suite, arguments) if case.truth]
    assert len(cases) > 5
    for case in cases:
        # HSIC's exact peer is what our random features estimate.
        peers = [entry for entry in case.entries[1:] if "exact" not in entry.name]
        values = [entry.build()(*case.inputs).item() for entry in peers]
        assert values == pytest.approx([case.truth(*case.inputs).item()] * len(peers), rel=2e-3), case.name
