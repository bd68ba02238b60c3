import pkgutil

import numpy as np
import pandas as pd

from bench.tables import runs, steps
from bench.tables.__main__ import main
from bench.tables.data import FOLDERS
from bench.tables.federation import warmed_up
from fedrf.config import Config
from fedrf.methods import method_of
from fedrf.train import train
from tests.federations import QUICK, clients, federation, rows_of, same_weights


def test_a_run_from_a_shared_warm_up_equals_one_from_the_start():
    saved = {}
    warmed_up(rows_of(clients()), "target", method_of(Config(**QUICK, method="source-only")), saved)
    shared, whole = warmed_up(rows_of(clients()), "target", method_of(Config(**QUICK)), saved), federation()
    for each in (shared, whole):
        list(train(*each))
    assert len(saved) == 1
    assert same_weights(shared[1].clients["target"].model, whole[1].clients["target"].model)
    assert shared[0].summary() == whole[0].summary()


def test_the_benchmark_resumes_and_draws(tmp_path, monkeypatch, capsys):
    (tmp_path / FOLDERS["surf"]).mkdir(parents=True)
    for name, (x, y) in list(clients(60).items())[:2]:
        np.savez(tmp_path / FOLDERS["surf"] / name, x=x, y=y)
    monkeypatch.setattr(
        runs.Run, "config", lambda run: Config(**QUICK | {"rounds": 2}, method=run.method, seed=run.seed)
    )
    arguments = [str(tmp_path), "--parts", "methods", "--results", str(tmp_path)]
    main(arguments)
    results = tmp_path / "tables_runs.csv"
    lines = results.read_text().splitlines(keepends=True)
    results.write_text("".join(lines[:-2]))
    main(arguments)
    assert results.read_text() == "".join(lines)
    assert len(lines) == 1 + 2 * 3 * 3
    assert "| fedrf-plus |" in capsys.readouterr().out
    assert (tmp_path / "tables_bytes.png").stat().st_size > 0


def test_each_step_can_be_taken_out_and_its_worth_is_the_loss_without_it(tmp_path, monkeypatch):
    for name, _ in (steps.STEPS | steps.IMAGE_STEPS).values():
        pkgutil.resolve_name(f"fedrf.{name}")
    (tmp_path / FOLDERS["surf"]).mkdir(parents=True)
    for name, (x, y) in list(clients(100, columns=256, spread=9.0).items())[:2]:
        np.savez(tmp_path / FOLDERS["surf"] / name, x=x, y=y)
    monkeypatch.setattr(runs.Run, "config", lambda run: Config(**QUICK | {"learning_rate": 0.05}))
    steps.run_steps(tmp_path, results := tmp_path / "steps.csv")
    means = pd.read_csv(results).query("not skewed").groupby("without").accuracy.mean()
    assert means.nunique() > 1
    assert f"| Neighbours | {means['nothing'] - means['Neighbours']:+z.1f} |" in steps.table(results)
