"""No column is dropped without a word, and no one column ruins the others."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

import fedrf
from tests.bad_data.sites import at, sign, sites, table
from tests.support import refusal, succeed

FILL = "--missing", "mean"


def smoker(answers):
    return lambda frame: frame.assign(smoker=np.array(answers)[sign(frame)])


def smokers(source, target):
    return sites(sign, a=smoker(source), b=smoker(target), t=smoker(target))


@pytest.mark.parametrize(
    ("source", "target"), [(["no", "yes"], [0, 1]), ([0, 1], ["no", "yes"]), (["low", "high"], [0, 1])]
)
def test_words_at_one_site_and_numbers_at_another_are_refused(train, source, target):
    assert '"smoker"' in train(smokers(source, target), *FILL).error


def test_a_yes_among_numbers_is_not_filled_in_and_another_word_is_quoted(train):
    assert '"yes" is neither a number nor a gap' in train(sites(sign, a=at([3], v="yes")), *FILL).error
    assert 'filled in 1 values that were missing or not numbers, such as "lost"' in (
        train(sites(sign, a=at([3], v="lost")), *FILL).warnings
    )


def test_categories_that_no_source_has_are_named(train):
    frames = sites(sign, a=smoker(["No", "Yes"]), b=smoker(["No", "Yes"]), t=smoker(["no", "yes"]))
    lines = train(frames).warnings.splitlines()
    assert any('"smoker": the unknown categories "no", "yes" count as no category' in line for line in lines)


def test_a_wild_cell_in_a_source_is_named(train):
    assert '-999 at line 5, column "v"' in train(sites(sign, a=at([3], v=-999))).warnings


def test_codes_of_a_category_that_differ_in_trailing_zeros_are_named(train):
    def coded(frame):
        return frame.assign(code=np.resize(["731", "731.0", "640.5"], len(frame)))

    assert (
        '"731", "731.0" are one number'
        in train(sites(sign, a=coded, b=coded, t=coded), "--categorical", "code").warnings
    )


def test_a_column_that_the_target_lacks_is_named(train):
    assert '"w"' in train(sites(sign, t=lambda frame: frame.drop(columns="w")), *FILL).warnings


def test_statistics_below_a_table_are_named(train):
    def with_footer(frame):
        return pd.concat([frame, frame[["u", "v"]].agg(["mean", "max"])])

    warnings = train(sites(sign, a=with_footer), *FILL).warnings
    assert "line 92: it holds the means of the rows above" in warnings
    assert "line 93: it holds the greatest values" in warnings


def test_a_copy_of_a_source_is_named(train):
    frames = sites(sign)
    assert "duplicate of a" in train(frames | {"b": frames["a"]}).said


def test_predict_and_evaluate_give_the_same_warnings(train, data):
    train(frames := sites(sign))
    frames["t"].drop(columns="v").assign(w=1000 * frames["t"].w).to_csv(path := data.parent / "new.csv", index=False)
    for name in ("predict", "evaluate"):
        assert 'it lacks "v"' in refusal(name, data.parent / "run", path)
        said = succeed(name, data.parent / "run", path, *FILL).err
        assert 'lacks the column "v"' in said
        assert 'Column "w" may be in another unit' in said


def test_a_column_in_the_names_of_folders_is_read_and_may_be_the_label(train, data):
    for seed, name in enumerate("abt"):
        frame = table(seed).assign(shift=np.resize(["day", "late night"], 90))
        frame.assign(label=frame["shift"].str[0]).to_parquet(data / name, partition_cols=["label", "shift"])
    result = train(None).result
    assert (result["input"]["categories"], result["classes"], result["target_accuracy"]) == (
        {"shift": 2},
        ["d", "l"],
        100,
    )


def test_the_400_commonest_categories_are_kept_when_counts_tie(tmp_path):
    pd.DataFrame({"shop": [f"s{row % 450}" for row in range(450 * 25)]}).to_csv(path := tmp_path / "t.csv", index=False)
    said = succeed("invite", path, "--header", "yes", "--num-frequencies", 4, "--out", tmp_path / "i").err
    assert len(json.loads(succeed("inspect", tmp_path / "i", "--json").out)["layout"]["categories"]["shop"]) == 400
    assert "50 of its 450 categories" in said


def write_wide(data, make):
    for seed, name in enumerate("abt"):
        y = np.arange(90) % 2
        np.savez(data / name, x=make(np.random.default_rng(seed), y, seed), y=y)


def signal(random, y):
    return np.random.default_rng(9).normal(size=(2, 300))[y] * 0.4 + random.normal(size=(len(y), 300))


WIDE = {
    "a timestamp": lambda random, y, site: np.c_[signal(random, y), 1.7e9 + random.integers(3e7, size=90)],
    "a timestamp of each site's own years": lambda random, y, site: np.c_[
        signal(random, y), 1.7e18 + 1e17 * site + 1e15 * random.random(90)
    ],
    "most columns in a larger unit": lambda random, y, site: np.c_[signal(random, y), 1e6 * random.random((90, 310))],
    "negative columns among counts": lambda random, y, site: np.c_[
        random.poisson(2, (90, 256)), -60 + 20 * y[:, None] + random.normal(size=(90, 24))
    ],
}


@pytest.mark.parametrize("case", WIDE)
def test_no_column_ruins_wide_rows(train, data, case):
    write_wide(data, WIDE[case])
    assert train(None).result["target_accuracy"] > 90


def test_one_negative_column_changes_neither_how_counts_are_scaled_nor_loses_its_values(train, data):
    write_wide(
        data, lambda random, y, site: np.c_[random.poisson(2, (90, 1200)), -60 + 20 * y + random.normal(size=90)]
    )
    train(None)
    model = fedrf.load(data.parent / "run")
    (scaler,) = (each for each in model.modules() if hasattr(each, "root"))
    assert scaler.root
    rows = np.c_[np.full((2, 1200), 2.0), [-60, -40]]
    assert (model(rows).diff(dim=1).flatten().diff() > 0).item()


def test_a_wide_column_in_another_unit_is_named(train, data):
    write_wide(data, lambda random, y, site: (5 + signal(random, y)) * np.r_[1000 if site == 1 else 1, np.ones(299)])
    assert 'Column "0" may be in another unit at b' in train(None).warnings


@pytest.mark.parametrize("method", ["source-only", "fedrf-once"])
def test_fit_makes_the_checks_that_files_get(method):
    def fit(**changes):
        frames = sites(sign, **changes)
        parts = {name: (frame[["u", "v", "w"]], frame.label) for name, frame in frames.items()}
        clients = {
            name: TensorDataset(*(torch.tensor(each.to_numpy(float)) for each in pair)) for name, pair in parts.items()
        }
        clients = {name: TensorDataset(each.tensors[0], each.tensors[1].long()) for name, each in clients.items()}
        config = fedrf.Config(method=method, rounds=2, feature_dim=8, num_frequencies=8)
        return " ".join(fedrf.fit(clients, target="t", config=config).summary["warnings"])

    said = fit(a=at([3], v=-999), b=lambda frame: frame.assign(w=1000 * frame.w), t=at([0], label=7))
    assert '-999 at row 3, column "1"' in said
    assert 'Column "2" may be in another unit at b' in said
    assert 'No source has the class "7"' in said
    with pytest.raises(ValueError, match='b, row 5, column "0": the value is missing'):
        fit(b=at([5], u=np.nan))


def test_libsvm_counted_from_0_is_refused_by_a_source_and_by_a_model(train, data):
    def write(frame, path, first):
        rows = zip(frame.label, frame[["u", "v", "w"]].to_numpy(), strict=True)
        path.write_text("".join(f"{y} {' '.join(f'{i}:{v}' for i, v in enumerate(x, first))}\n" for y, x in rows))

    for name, frame in (frames := sites(sign)).items():
        write(frame, data / f"{name}.svm", 1)
    assert train(None).result["target_accuracy"] > 90
    write(frames["a"], data / "a.svm", 0)
    assert "counts its columns from 0" in refusal("evaluate", data.parent / "run", data / "a.svm")
    assert "counts its columns from 0" in train(None).error


@pytest.mark.parametrize(("genes", "flags"), [("uvwxyz", ()), ("uvxyz", FILL)])
def test_a_source_with_more_genes_than_the_invitation_takes_part(once, data, genes, flags):
    h5py = pytest.importorskip("h5py")
    for name, frame in sites(sign).items():
        own = list(genes if name == "a" else "uvw")
        with h5py.File(data / f"{name}.h5ad", "w") as file:
            file["X"], file["obs/label"], file["var/_index"] = (
                frame.reindex(columns=own, fill_value=1),
                frame.label,
                own,
            )
            file["var"].attrs["_index"] = "_index"
    run = once(None, *flags)
    assert (run.result["rows"]["a"], run.result["target_accuracy"] > 90) == (90, True)
    assert 'has no column "x", "y", "z", so it is not read' in run.warnings
