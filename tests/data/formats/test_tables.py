"""A table as people save it gives what the clean one does, or a message that names the cause."""

import gzip
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedrf.data.formats.cells import parse_numbers
from fedrf.errors import InputError
from tests.support import patients, read

FRAME = patients()
CLEAN = FRAME.to_csv(index=False)
EUROPEAN = FRAME.to_csv(index=False, sep=";", decimal=",")
WARDS = ["Zürich", "east", "west"]
EXPECTED = torch.tensor(
    np.column_stack([FRAME.age, FRAME.cost, FRAME.dose, *(FRAME.ward == ward for ward in WARDS)])
).float()


def grouped(thousands, decimal, **options):
    cost = FRAME.cost.map(lambda value: f"{value:,.2f}".translate(str.maketrans(",.", thousands + decimal)))
    return FRAME.assign(cost=cost).to_csv(index=False, decimal=decimal, **options)


def edited(line, column, cell, text=CLEAN):
    lines = [row.split(",") for row in text.splitlines()]
    lines[line - 1][list(FRAME).index(column)] = cell
    return "\n".join(map(",".join, lines)) + "\n"


def written(tmp_path, text, name="a.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


def assert_clean(found):
    assert torch.equal(found.x, EXPECTED)
    assert found.labels == list(FRAME.label)


SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark before a quote": "\ufeff" + FRAME.to_csv(index=False, quoting=1),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "doubled carriage returns": CLEAN.replace("\n", "\r\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "bars": FRAME.to_csv(index=False, sep="|"),
    "decimal commas": EUROPEAN,
    "decimal commas with tabs": FRAME.to_csv(index=False, sep="\t", decimal=","),
    "decimal commas in quotes": FRAME.to_csv(index=False, decimal=","),
    "thousands with commas": grouped(",", "."),
    "thousands with points": grouped(".", ",", sep=";"),
    "thousands with spaces": grouped("\u202f", ",", sep=";"),
    "empty rows": "\n\n" + CLEAN.replace("\n", "\n\n", 5) + "\n \n",
    "rows of delimiters": ",,,,\n" + CLEAN.replace("\n", "\n,,,,\n", 3) + ",,,,\n,,\n",
    "title": "Patients, spring\n\n" + CLEAN,
    "title padded by a spreadsheet": "Patients;;;;\nExported;2024-05-01;;;\n;;;;\n" + EUROPEAN,
    "title with a line break": '"Patients\nof the spring"\n' + CLEAN,
    "Excel's sep line": "sep=;\n" + EUROPEAN,
    "spaces after commas": CLEAN.replace(",", ", "),
    "a delimiter after each row": CLEAN.replace("\n", ",\n"),
    "a delimiter after each row but the header": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "saved index": FRAME.to_csv(),
    "saved index, saved again": FRAME.to_csv(index_label="Unnamed: 0"),
    "other column order": FRAME.iloc[:, ::-1].to_csv(index=False),
    "two files joined": FRAME[:20].to_csv(index=False) + FRAME[20:].to_csv(index=False),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
    "typographic minus": CLEAN.replace("-", "−"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_reads_as_the_clean_file(tmp_path, spelling):
    assert_clean(read(written(tmp_path, SPELLINGS[spelling])))


def test_compressed_and_other_encodings(tmp_path):
    assert_clean(read(written(tmp_path, gzip.compress(CLEAN.encode()), "a.CSV.gz")))
    for encoding in ("cp1252", "utf-16"):
        path = written(tmp_path, CLEAN.encode(encoding))
        assert_clean(read(path, encoding=encoding))
        with pytest.raises(InputError, match=r"not utf-8 text.*--encoding"):
            read(path)


@pytest.mark.parametrize(
    "frame",
    [FRAME, FRAME.astype(str), FRAME.astype({"ward": "category", "age": "Int64"}), FRAME.set_index(FRAME.age.values)],
)
def test_parquet_reads_as_csv_does(tmp_path, frame):
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=7)
    assert_clean(read(tmp_path / "a.parquet"))


def test_parquet_lists_become_columns(tmp_path):
    x = np.random.default_rng(0).normal(size=(30, 12)).astype(np.float32)
    pa.parquet.write_table(pa.table({"embedding": list(x), "label": np.arange(30) % 2}), tmp_path / "a.parquet")
    assert np.array_equal(read(tmp_path / "a.parquet").x, x)
    pa.parquet.write_table(pa.table({"embedding": [*x, x[0, :3]], "label": np.arange(31) % 2}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match='row 30, column "embedding": not a list of 12'):
        read(tmp_path / "a.parquet")


def test_shards_in_any_format_and_column_order_read_as_one_file(tmp_path):
    FRAME[:20].to_csv(tmp_path / "part-0.csv", index=False)
    FRAME[20:45].iloc[:, ::-1].to_parquet(tmp_path / "part-1.parquet")
    FRAME[45:].to_csv(tmp_path / "part-2.tsv", sep="\t", decimal=",")
    for stray in ("_SUCCESS", ".part-1.parquet.crc", "README.md", "~$part-0.csv"):
        (tmp_path / stray).write_text("x")
    found = read(tmp_path)
    assert_clean(found)
    assert found.notes == []
    FRAME.drop(columns="age").to_csv(tmp_path / "part-3.csv")
    with pytest.raises(InputError, match=r'part-3.csv does not have the columns of .*part-0.csv: it lacks "age"'):
        read(tmp_path)


def test_an_empty_shard_adds_nothing(tmp_path):
    FRAME[:0].to_csv(tmp_path / "0.csv", index=False)
    FRAME[:0].to_parquet(tmp_path / "1.parquet")
    FRAME.to_csv(tmp_path / "2.csv", index=False)
    assert_clean(read(tmp_path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            edited(12, "dose", "n/a"),
            'line 12, column "dose": "n/a" is not a number. Fill it in, or pass --missing mean',
        ),
        (edited(12, "dose", ""), 'line 12, column "dose": the value is missing'),
        (edited(2, "age", "old"), 'line 2, column "age": "old" is not a number'),
        (edited(61, "cost", "NaN"), 'line 61, column "cost": "NaN" is not a number'),
        (edited(5, "cost", "inf"), 'line 5, column "cost": "inf" is not a number'),
        (edited(5, "cost", "1e300"), 'line 5, column "cost": "1e300" is not a plain number within float32'),
        (edited(5, "cost", '"1,5"'), 'line 5, column "cost": "1,5" is not a plain number'),
        (edited(7, "ward", " "), 'line 7, column "ward": the value is missing'),
        (edited(7, "label", ""), 'line 7, column "label": the label is missing'),
        ("Title\n\n" + edited(12, "dose", "?").replace("\n", "\n,,,,\n\n", 2), 'line 18, column "dose"'),
        (edited(3, "ward", '"two\nlines"', edited(12, "dose", "?")), 'line 13, column "dose"'),
        (edited(9, "dose", "1,5"), "line 9: the table has 5 columns, but this row has 6"),
        (edited(9, "label", '"sick'), "line 9: a quote is not closed"),
        (CLEAN + "Source: the registry\n", "line 62: the table has 5 columns, but this row has 1"),
        (CLEAN + "1,2,3,east,Total\n", 'labelled "Total" looks like a sum'),
        (CLEAN.replace("cost", "dose"), 'more than one column named "dose"'),
        (CLEAN.replace("cost", ""), "no header that names all its 5 columns"),
        ("1.5,2.5,0\n2.5,0.5,1\n", "no header"),
        (CLEAN.partition("\n")[2], "no header"),
        (CLEAN.partition("\n")[0], "has no rows"),
        ("", "has no rows"),
        ('x,label\n"1,234",a\n"2,345",b\n', '"1,234" may have a decimal mark or a thousands separator'),
        ("x;label\n1.234;a\n2.345;b\n", "--decimal point or --decimal comma"),
        (FRAME.assign(age=FRAME.age.astype(str) + "%").to_csv(), 'line 2, column "age"'),
        (FRAME.assign(name=[f"p{row}" for row in range(60)]).to_csv(), 'column "name": nearly every row'),
        (FRAME.assign(label=FRAME.dose).to_csv(), '"label" holds measurements or ids'),
        (FRAME.rename(columns={"label": "class", "age": "target"}).to_csv(), "Name one with --label"),
        (FRAME.rename(columns={"label": "outcome"}).to_csv(), "needs labels"),
        (FRAME[["label"]].to_csv(), "no columns besides the label"),
    ],
    ids=lambda value: value[:30].partition("\n")[0],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        read(written(tmp_path, text))
    assert "a.csv" in str(caught.value)


def test_a_fault_far_into_a_large_file_is_named_by_its_line(tmp_path):
    rows = ['0.123456789,"a\nlong, quoted cell",yes\n'] * 130_000
    rows[-2] = 'oops,"x",yes\n'
    with pytest.raises(InputError, match='line 259998, column "x": "oops"'):
        read(written(tmp_path, "x,note,label\n" + "".join(rows)))


def test_a_decimal_mark_may_first_appear_late(tmp_path):
    whole = "x;label\n" + "1000;a-label-that-fills-the-first-block\n" * 120_000
    assert read(written(tmp_path, whole + "0,5;b\n")).x.min() == 0.5
    with pytest.raises(InputError, match="thousands separator"):
        read(written(tmp_path, whole + "1.234;b\n"))


def test_the_decimal_flag_settles_what_is_ambiguous(tmp_path):
    path = written(tmp_path, "x;label\n1.234;a\n2.345;b\n")
    assert read(path, decimal="comma").x.flatten().tolist() == [1234, 2345]
    assert read(path, decimal="point").x.flatten().tolist() == pytest.approx([1.234, 2.345])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.floats(-1e12, 1e12), min_size=1), st.sampled_from([",.3f", ".6e", "+.2f", ".0f"]))
def test_numbers_survive_either_decimal_mark(values, style):
    cells = [format(value, style) for value in values]
    expected = [float(cell.replace(",", "")) for cell in cells]
    assert parse_numbers(pa.array(cells), "point").tolist() == expected
    swapped = [cell.translate(str.maketrans(",.", ".,")) for cell in cells]
    assert parse_numbers(pa.array(swapped), "comma").tolist() == expected


def test_the_flag_fills_in_the_mean_and_says_so(tmp_path):
    text = edited(4, "label", "", edited(3, "ward", "", edited(2, "dose", "unknown")))
    found = read(written(tmp_path, text), missing="mean")
    assert found.x[0, 2].item() == pytest.approx(FRAME.dose[1:].mean())
    assert found.x[1, 3:].tolist() == [0, 0, 0]
    assert torch.equal(found.x[2:], EXPECTED[3:])
    assert len(found.notes) == 3


def test_a_misspelt_number_is_never_filled_in(tmp_path):
    with pytest.raises(InputError, match='line 5, column "cost"'):
        read(written(tmp_path, edited(5, "cost", '"1,5"')), missing="mean")


def test_numbers_that_start_late_or_are_outnumbered_are_not_categories(tmp_path):
    values = ["unknown"] * 3000 + [str(row / 8) for row in range(30)]
    path = tmp_path / "a.csv"
    pd.DataFrame({"x": values, "label": np.arange(3030) % 2}).to_csv(path, index=False)
    with pytest.raises(InputError, match='line 2, column "x": "unknown" is not a number'):
        read(path)
    assert read(path, missing="mean").x[[0, -1], 0].tolist() == [29 / 16, 29 / 8]


def test_truth_values_are_numbers_in_every_format(tmp_path):
    written(tmp_path, "smokes,label\nTRUE,true\nfalse,FALSE\n")
    pd.DataFrame({"smokes": [True, False], "label": [True, False]}).to_parquet(tmp_path / "b.parquet")
    found = read(tmp_path)
    assert found.x.flatten().tolist() == [1, 0, 1, 0]
    assert found.labels == ["True", "False"] * 2


def test_label_ignore_and_categorical_name_columns(tmp_path):
    text = "id,zip,x,y,outcome\nA,10,0.5,1.5,NA\nB,20,2.5,3.5,None\nC,10,4.5,5.5,EU\n"
    found = read(written(tmp_path, text), label="outcome", ignore=("id",), categorical=("zip",))
    assert found.x.tolist() == [[0.5, 1.5, 1, 0], [2.5, 3.5, 0, 1], [4.5, 5.5, 1, 0]]
    assert found.labels == ["NA", "None", "EU"]


def test_a_numeric_id_is_warned_about(tmp_path):
    found = read(written(tmp_path, FRAME.to_csv(index_label="patient")))
    assert [note for note in found.notes if '"patient" rises from row to row' in note]


def test_a_column_far_from_zero_keeps_its_detail(tmp_path):
    found = read(written(tmp_path, "time,label\n1700000000.25,a\n1700000001.5,b\n1700000000.75,a\n"))
    assert (found.x - found.x[0]).flatten().tolist() == pytest.approx([0, 1.25, 0.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",".join(f"c{n}" for n in range(100_001)) + "\n" + "0," * 100_000 + "0\n", "100,001 columns.*100,000"),
        ("x,label\n" + "".join(f"1,c{n}\n" for n in range(5001)), "limit of 5,000 classes"),
        ("x,label\n" + "".join(f"v{n % 1001},a\n" for n in range(3000)), "limit of 1,000 categories"),
        ("x" * (9 << 20), "limit of 8 MiB"),
    ],
    ids=["columns", "classes", "categories", "line"],
)
def test_limits(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path, text))


@pytest.mark.parametrize("spelling", ["clean", "byte-order mark", "two files joined", "rows of delimiters", "title"])
def test_very_wide_tables_are_read_alike(tmp_path, monkeypatch, spelling):
    monkeypatch.setattr("fedrf.data.formats.delimited._VERY_WIDE", 2)
    assert_clean(read(written(tmp_path, SPELLINGS[spelling])))
    with pytest.raises(InputError, match="line 9: the table has 5 columns"):
        read(written(tmp_path, edited(9, "dose", "1,5")))
