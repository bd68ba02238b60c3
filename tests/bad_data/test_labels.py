"""Labels are data too."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from fedrf.data.checks import Verdicts
from fedrf.data.checks.labels import NumberChecks
from fedrf.data.labels import items_of
from tests.bad_data.sites import at, depth, relabel, sign, sites, table
from tests.support import command, refusal, succeed

REGRESSION, SEVERAL = ("--task", "regression"), ("--task", "multilabel")
TAGS = np.array(["cat", "dog", "sea lion"])


def test_clean_data_raises_no_warning(train):
    run = train(sites(sign))
    assert run.warnings == ""
    assert run.result["target_accuracy"] > 90


@pytest.mark.parametrize("truth", ["a", "t"])
def test_true_and_1_are_one_class(train, truth):
    run = train(sites(sign, **{truth: relabel({0: False, 1: True})}))
    assert (run.result["classes"], run.warnings) == (["0", "1"], "")
    assert run.result["target_accuracy"] > 90
    assert sum(run.result["source_mix"]) == pytest.approx(1)


@pytest.mark.parametrize("names", [("no", "yes"), ("calm", "glad")])
def test_words_at_one_source_and_numbers_at_another_are_refused(train, names):
    assert "give them the same names" in train(sites(sign, b=relabel(dict(enumerate(names))))).error


def test_sources_that_share_no_class_are_warned_of(train):
    run = train(sites(sign, a=relabel({0: "well", 1: "sick"}), b=relabel({0: "sain", 1: "malade"})))
    assert 'a has the classes "sick", "well", and the other sources have "malade", "sain"' in run.warnings


def test_classes_that_differ_in_case_are_refused_and_a_count_from_1_is_named(train):
    frames = sites(sign, a=relabel({0: "cat", 1: "dog"}), b=relabel({0: "Cat", 1: "dog"}))
    assert "differ only in spelling" in train(frames).error
    assert "a numbers its classes from 0 and b from 1" in train(sites(sign, b=relabel({0: 1, 1: 2}))).warnings


def test_minus_one_in_a_source_is_named_and_can_be_left_out(train):
    frames = sites(sign, a=at(slice(50), label=-1))
    assert 'the label "-1" of 50 rows is taken as a class. If it stands for no label' in train(frames).warnings
    run = train(frames, "--unlabelled", -1)
    assert (run.result["classes"], run.result["rows"]["a"]) == (["0", "1"], 40)
    assert "left out 50 rows with no label" in run.warnings


def test_minus_one_beside_one_is_an_ordinary_class(train):
    assert train(sites(lambda frame: 2 * sign(frame) - 1)).warnings == ""


def test_na_among_numbers_is_a_gap(train):
    frames = sites(sign, a=at(slice(3, 8), label="NA"))
    assert 'line 5, column "label": the label is missing ("NA")' in train(frames).error
    assert train(frames, "--missing", "mean").result["rows"]["a"] == 85


def test_codes_that_differ_in_trailing_zeros_are_named(train):
    frames = sites(sign, a=lambda frame: frame.assign(label=np.resize(["0", "1", "1.10", "1.1"], len(frame))))
    assert '"1.1", "1.10" are one number' in train(frames).warnings


def test_lists_of_labels_are_not_silently_taken_for_classes(train):
    assert "--task multilabel" in train(sites(lambda frame: np.resize(["a", "b", "a;b"], len(frame)))).warnings


def with_total(frame, first=False):
    total = frame.sum().to_frame().T
    whole = pd.concat([total, frame] if first else [frame, total])
    return whole.assign(id=[f"p{row}" for row in range(len(whole))])


def test_a_total_row_is_no_class(train):
    line = train(sites(sign, a=lambda frame: with_total(frame.assign(v=frame.v + 9))), "--ignore", "id").error
    assert "a.csv, line 92: it is the sum of the other rows" in line


@pytest.mark.parametrize(("first", "line"), [(False, 92), (True, 2)])
def test_a_total_row_in_a_regression_is_refused_by_its_numbers(once, first, line):
    run = once(sites(depth, a=lambda frame: with_total(frame, first)), *REGRESSION)
    assert f"a.csv, line {line}: it is the sum" in run.error


def test_a_code_for_a_gap_in_a_regression_is_refused_and_can_be_left_out(once):
    frames = sites(depth, a=at(slice(4, 64), label=-999))
    assert 'a.csv, line 6, column "label": the label -999 looks like a code' in once(frames, *REGRESSION).error
    run = once(frames, *REGRESSION, "--unlabelled", -999)
    assert (run.result["rows"]["a"], run.result["target_scores"]["r2"] > 0.95) == (30, True)


def test_a_code_among_the_targets_labels_costs_the_score_and_not_the_model(once, data):
    run = once(sites(depth, t=at([4], label=-9999)), *REGRESSION)
    assert ("not scored" in run.warnings, "-9999" in run.warnings, run.result["target_scores"]) == (True, True, None)
    evaluate = "evaluate", data.parent / "run", data / "t.csv"
    assert "-9999" in refusal(*evaluate)
    assert json.loads(succeed(*evaluate, "--unlabelled", -9999, "--json").out)["r2"] > 0.95


RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(70, 10, 300).round(1)


def judged(labels):
    checks, verdicts = NumberChecks(), Verdicts(strict=False)
    for part in np.array_split(np.array(labels, dtype=float), 3):
        checks.add(part[:, None], lambda row: "a row")
    checks.judge(verdicts, "a.csv", "weight")
    return " ".join(verdicts.notes)


@pytest.mark.parametrize(
    ("labels", "named"),
    [
        ([*WEIGHTS, -99], "-99 looks like a code"),
        ([*WEIGHTS, -999.9], "-999.9 looks like a code"),
        ([*WEIGHTS, *[-1] * 9], "-1 looks like a code"),
        ([*WEIGHTS, 9999, -9998], "-9998 looks like a code"),
        ([*WEIGHTS, 9.96921e36], "looks like a code"),
        ([*RANDOM.lognormal(9, 1, 300), -999], "-999 looks like a code"),
        ([*np.tile(WEIGHTS, 100), -999, *np.tile(WEIGHTS, 100)], "-999 looks like a code"),
        ([*WEIGHTS, 71500], "71500 lies far from the rest"),
        ([*WEIGHTS, *(1000 * WEIGHTS)], "two units"),
    ],
)
def test_wrong_labels_of_a_regression_are_named(labels, named):
    assert named in judged(labels)


@pytest.mark.parametrize(
    "labels",
    [
        WEIGHTS,
        RANDOM.lognormal(0, 1.5, 3000),
        RANDOM.poisson(0.5, 300),
        RANDOM.integers(-1, 30, 300),
        [*range(5, 1000)],
    ],
)
def test_ordinary_labels_of_a_regression_are_not(labels):
    assert judged(labels) == ""


@pytest.mark.parametrize(("site", "factor"), [("a", 1000), ("b", 2.2), ("t", 1000)])
def test_a_label_in_another_unit_is_named(once, site, factor):
    run = once(sites(depth, **{site: lambda frame: frame.assign(label=factor * frame.label)}), *REGRESSION)
    assert ("in another unit" if site == "t" else "The label may be in two units") in run.warnings


def test_class_names_of_hugging_face_are_matched_by_name(train, data):
    for seed, (name, order) in enumerate({"a": ["calm", "glad"], "b": ["glad", "calm"], "t": ["glad", "calm"]}.items()):
        frame = table(seed)
        codes = [order.index(each) for each in np.where(frame.u > 0, "glad", "calm")]
        about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": order}}}})}
        content = pa.table({**frame, "label": codes}).replace_schema_metadata(about)
        pa.parquet.write_table(content, data / f"{name}.parquet")
    result = train(None).result
    assert (result["classes"], result["target_accuracy"] > 90) == (["calm", "glad"], True)


def test_a_model_whose_classes_are_the_codes_is_scored_by_those(train, data):
    accuracy = train(frames := sites(sign)).result["target_accuracy"]
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["calm", "glad"]}}}})}
    pa.parquet.write_table(pa.table(frames["t"]).replace_schema_metadata(about), path := data.parent / "t.parquet")
    assert json.loads(succeed("evaluate", data.parent / "run", path, "--json").out)["accuracy"] == accuracy


@pytest.mark.parametrize(
    "cell",
    [
        "cat;sea lion",
        "cat | sea lion",
        "cat, sea lion",
        "['cat' 'sea lion']",
        "['cat'\n 'sea lion']",
        "['cat', 'sea lion']",
        '["cat","sea\\u0020lion"]',
        "('cat', 'sea lion')",
        "{'cat', 'sea lion'}",
        '{cat,"sea lion"}',
        'c("cat", "sea lion")',
        "[np.str_('cat'), np.str_('sea lion')]",
        "array(['cat', 'sea lion'], dtype='<U8')",
    ],
)
def test_a_list_of_labels_is_read_however_it_is_printed(cell):
    assert items_of(cell) == ["cat", "sea lion"]


def test_numbers_brackets_and_apostrophes_in_a_list():
    assert items_of("[ 0  2 11]") == items_of("[0., 2., 11.]") == items_of("0,2,11") == ["0", "2", "11"]
    assert items_of("[]") == items_of("set()") == []
    assert items_of("(a) cancer (lung)") == ["(a) cancer (lung)"]
    assert items_of("""["Crohn's" 'a, b']""") == ["Crohn's", "a, b"]


def tagged(show):
    return lambda frame: [show(row) for row in (frame[["u", "v", "w"]] > 0).to_numpy()]


def test_labels_as_pandas_writes_arrays(once):
    result = once(sites(tagged(lambda row: str(TAGS[row]))), *SEVERAL).result
    assert (result["classes"], result["target_scores"]["micro_f1"] > 0.9) == (list(TAGS), True)


@pytest.mark.parametrize(
    ("show", "classes"), [(lambda row: list(TAGS[row]), list(TAGS)), (lambda row: list(1 * row), ["0", "1", "2"])]
)
def test_a_column_of_lists_in_parquet(once, data, show, classes):
    for name, frame in sites(tagged(show)).items():
        frame.to_parquet(data / f"{name}.parquet")
    assert "Pass --task multilabel" in once(None).error
    result = once(None, *SEVERAL).result
    assert (result["classes"], result["input"]["numbers"]) == (classes, 3)
    assert result["target_scores"]["micro_f1"] > 0.9


def test_labels_parted_by_spaces_are_refused(once):
    assert "seems to be several labels" in once(sites(tagged(lambda row: " ".join(TAGS[:2][row[:2]]))), *SEVERAL).error


def weather(**changes):
    frames = {name: table(seed) for seed, name in enumerate("abt")}
    frames = {name: frame.assign(hail=1 * (frame.u > 0), mist=1 * (frame.v > 0)) for name, frame in frames.items()}
    return {name: changes.get(name, lambda frame: frame)(frame) for name, frame in frames.items()}


@pytest.mark.parametrize("without", [lambda frame: frame.assign(hail=np.nan), lambda frame: frame.drop(columns="hail")])
def test_a_source_that_never_recorded_a_label_takes_part_in_the_others(once, without):
    run = once(weather(a=without), *SEVERAL, "--label", "hail,mist")
    assert 'never recorded the label "hail"' in run.warnings
    assert run.result["one_round"]["source_weights"] == {"a": 0.5, "b": 0.5}
    assert run.result["source_mix"] == pytest.approx([0.5, 0.5], abs=0.1)  # Taken as 0, it would be a quarter.
    assert [each["f1"] > 0.9 for each in run.result["target_scores"]["labels"].values()] == [True, True]


def test_evaluate_does_not_take_an_absent_label_for_zeros(once, data):
    once(weather(), *SEVERAL, "--label", "hail,mist")
    outcome = command("evaluate", data.parent / "run", data / "t.csv", "--label", "mist,sleet", "--json")
    scores = json.loads(outcome.out)
    assert (list(scores["labels"]), scores["exact_match"] > 90) == (["mist"], True)
    assert 'No row has the label "hail" recorded' in outcome.err


def test_several_labels_in_libsvm(once, data):
    for name, frame in sites(tagged(lambda row: ",".join(map(str, np.flatnonzero(row))))).items():
        rows = frame.itertuples(index=False)
        (data / f"{name}.svm").write_text("".join(f"{y} 1:{u} 2:{v} 3:{w}\n" for u, v, w, y in rows))
    assert "Pass --task multilabel" in once(None).error
    assert once(None, *SEVERAL).result["target_scores"]["micro_f1"] > 0.9
