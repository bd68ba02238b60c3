"""Matching columns, categories and classes across clients."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedrf.data.description import Description
from fedrf.data.discovery import find_clients
from fedrf.data.labels import Use
from fedrf.data.moments import Moments
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Reader
from fedrf.data.survey import survey
from fedrf.errors import InputError
from tests.support import patients, read_all, write_clients


def read_frames(folder, options=None, **frames):
    write_clients(folder, {name: pd.DataFrame(frame) for name, frame in frames.items()})
    return read_all(sorted(folder.glob("*.csv")), **options or {})


def test_classes_are_matched_by_value_with_gaps_and_in_any_type(tmp_path):
    a, b = read_frames(tmp_path, a={"x": [1, 2, 3], "label": [10, 2, -1]}, b={"x": [1, 2], "label": [10.0, 7.0]})
    assert a.schema.classes == ["-1", "2", "7", "10"]
    assert (a.labels, b.labels) == (["10", "2", "-1"], ["10", "7"])


def test_columns_and_categories_are_matched_by_name_and_value(tmp_path):
    a, b = read_frames(
        tmp_path,
        a={"f10": [1, 2], "f2": [3, 4], "ward": ["west", "east"], "label": [0, 1]},
        b={"ward": ["west", "north"], "label": [0, 1], "f2": [3, 4], "f10": [1, 2]},
    )
    assert a.x.tolist() == [[3, 1, 0, 0, 1], [4, 2, 1, 0, 0]]
    assert b.x.tolist() == [[3, 1, 0, 0, 1], [4, 2, 0, 1, 0]]


def test_the_odd_client_out_is_named(tmp_path):
    with pytest.raises(
        InputError, match=r'a.csv does not have the columns of b.csv: it lacks "age" and also has "Age"'
    ):
        read_frames(tmp_path, a=patients().rename(columns={"age": "Age"}), b=patients(), c=patients())


def test_a_column_of_two_kinds_is_refused_until_it_is_declared(tmp_path):
    frames = {"a": {"grade": [1, 2], "label": [0, 1]}, "b": {"grade": ["x", "y", "1"], "label": [0, 1, 0]}}
    with pytest.raises(InputError, match=r'"grade" holds numbers at a.csv, but text at b.csv'):
        read_frames(tmp_path, **frames)
    a, b = read_frames(tmp_path, {"categorical": ("grade",)}, **frames)
    assert torch.equal(a.x[0], b.x[2])


def test_a_column_that_one_client_left_empty_is_filled_from_the_others(tmp_path):
    a, b = read_frames(tmp_path, {"missing": "mean"}, a=patients(), b=patients().assign(dose=None, ward=None))
    assert b.x[:, 2].tolist() == pytest.approx([a.x[:, 2].mean().item()] * 60)
    assert not b.x[:, 3:].any()


def test_classes_that_differ_only_in_spelling_are_not_silently_split(tmp_path):
    with pytest.raises(InputError, match=r'"Cat" at b.csv and "cat" at a.csv differ only in spelling'):
        read_frames(tmp_path, a={"x": [1, 2], "label": ["cat", "dog"]}, b={"x": [1, 2], "label": ["Cat", "dog"]})
    a, _ = read_frames(tmp_path, a={"x": [1, 2], "label": ["a", "A"]}, b={"x": [1, 2], "label": ["a", "b"]})
    assert a.notes == ['The classes "A", "a" are taken as different.']


def test_classes_from_0_beside_classes_from_1_are_warned_about(tmp_path):
    a, _ = read_frames(tmp_path, a={"x": [1, 2], "label": [1, 2]}, b={"x": [1, 2], "label": [0, 1]})
    assert a.notes == ["b.csv numbers its classes from 0 and a.csv from 1. They are matched by value."]


def test_a_mistyped_ignore_is_refused_rather_than_leaving_the_column_in(tmp_path):
    with pytest.raises(InputError, match='"agge", but no client has such a column'):
        read_frames(tmp_path, {"ignore": ("agge", "cost")}, a=patients(), b=patients().drop(columns="cost"))


def test_moments_merge_as_if_the_rows_had_been_together():
    values = np.random.default_rng(0).normal(1e9, 1, (50, 3))
    values[:20, 0] = np.nan
    count, mean, variance = Moments.of(values[:20]).merge(Moments.of(values[20:]))
    assert count.tolist() == [30, 50, 50]
    np.testing.assert_allclose([mean, variance], [np.nanmean(values, 0), np.nanvar(values, 0)], rtol=1e-6)


def describe(tmp_path, frame, use):
    frame.to_csv(tmp_path / "a.csv")
    return survey(Reader(tmp_path / "a.csv", ReadOptions()), use).description


def test_the_target_and_tiny_sources_keep_their_values_to_themselves(tmp_path):
    target = describe(tmp_path, patients(), Use.SCORE).public(source=False, smallest_group=10)
    assert (target.classes, target.categories) == ([], {"ward": []})
    tiny = describe(tmp_path, patients(9), Use.TRAIN).public(source=True, smallest_group=10)
    assert not target.moments.tensor().any()
    assert not tiny.moments.tensor().any()


@pytest.mark.parametrize(
    "damage", [{"rows": -1}, {"classes": [1]}, {"moments": torch.zeros(3, 9)}, {"moments": torch.full((3, 3), np.nan)}]
)
def test_a_damaged_description_is_not_used(tmp_path, damage):
    state = describe(tmp_path, patients(), Use.TRAIN).state()
    assert Description.from_state(state).rows == 60
    with pytest.raises(ValueError, match="malformed"):
        Description.from_state(state | damage)


def test_clients_are_named_after_their_files_and_folders(tmp_path):
    for name in ("a.v2.csv.gz", "b.npy", "b_labels.npy", "README.md", "run.toml", "d.docx", "c/0.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    clients, notes = find_clients(tmp_path)
    assert list(clients) == ["a.v2", "b", "c"]
    assert len(notes) == 1
    assert 'left out "d.docx"' in notes[0]
    (tmp_path / "c.csv").touch()
    with pytest.raises(InputError, match='both the client "c"'):
        find_clients(tmp_path)
