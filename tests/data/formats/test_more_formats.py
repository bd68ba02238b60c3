"""Each format, saved in the ways that people save it, gives the rows that went in."""

import json
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import scipy.io
import scipy.sparse
import torch
from PIL import Image

from fedrf.errors import InputError
from tests.data.formats.test_tables import FRAME, assert_clean, written
from tests.support import read, read_all

X = np.random.default_rng(0).integers(1, 100, (25, 6)).astype(np.float32) / 4
Y = np.arange(25) % 3
TABLE = np.column_stack([X, Y])
PIXELS = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8)


def assert_same(found, labels=Y):
    assert np.array_equal(found.x, X)
    assert found.labels == list(map(str, labels))


@pytest.mark.parametrize(
    ("name", "how", "label"),
    [
        ("a.csv", {"delimiter": ","}, "6"),
        ("a.data", {"delimiter": ", ", "fmt": "%g"}, "6"),
        ("a.txt", {}, "6"),
        ("a.txt", {"fmt": "%9.2f", "newline": " \r\n"}, "6"),
        ("a.txt", {"header": "a b c d e f label"}, ""),
        ("a.dat", {"fmt": "%g %g\t\t%g  %g %g %g\t%g"}, "6"),
        ("a.csv", {"header": "a b c d e f label", "comments": ""}, ""),
    ],
)
def test_numbers_as_text(tmp_path, name, how, label):
    np.savetxt(tmp_path / name, TABLE, **how)
    assert_same(read(tmp_path / name, label=label))


def test_a_table_as_r_writes_it(tmp_path):
    text = FRAME.to_csv(sep=" ", quoting=2, index_label=False)
    assert_clean(read(written(tmp_path, text, "a.txt")))


def test_arff_dense_and_sparse(tmp_path):
    pytest.importorskip("arff")
    numbers = "".join(f"@ATTRIBUTE\t'{name}'\tREAL\n" for name in ("dose", "cost", "age"))
    head = (
        f"% Patients\n@RELATION p\n{numbers}@attribute ward {{east, west, 'Zürich'}}\n@attribute Class {{sick,well}}\n"
    )
    assert_clean(read(written(tmp_path, f"{head}\n@DATA\n{FRAME.to_csv(index=False, header=False)}", "a.arff")))
    found = read(written(tmp_path, head + "@data\n{0 2.5, 4 well}\n{1 3, 3 west}\n", "a.arff"))
    assert (found.x.tolist(), found.labels) == ([[0, 0, 2.5, 1, 0], [0, 3, 0, 0, 1]], ["well", "sick"])
    with pytest.raises(InputError, match='row 0, column "cost": the value is missing'):
        read(written(tmp_path, head + "@data\n1,?,3,east,sick\n", "a.arff"))


def test_libsvm_files_of_different_widths_agree_on_their_columns(tmp_path):
    a, b = read_all(
        [written(tmp_path, "+1 1:0.5 3:1 # first\n-1 2:2\n", "a.libsvm"), written(tmp_path, "1 2:4\n-1\n", "b.txt")]
    )
    assert (a.x.tolist(), b.x.tolist()) == ([[0.5, 0, 1], [0, 2, 0]], [[0, 4, 0], [0, 0, 0]])
    assert a.labels == b.labels == ["1", "-1"]


def test_excel_with_a_title_an_offset_and_other_sheets(tmp_path):
    pytest.importorskip("python_calamine")
    FRAME.to_excel(path := tmp_path / "a.xlsx")
    assert_clean(read(path))
    assert_clean(read(path, decimal="comma"))
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"about": ["spring"]}).to_excel(book, sheet_name="Notes")
        FRAME.to_excel(book, sheet_name="Data", index=False, startrow=3, startcol=2)
        book.sheets["Data"]["C1"] = "Patients"
        book.book.create_sheet("Empty")
    with pytest.raises(InputError, match='any of the sheets "Notes", "Data" could'):
        read(path)
    assert_clean(read(path, ignore="Notes"))
    FRAME.assign(dose=FRAME.dose.mask(FRAME.index == 4)).to_excel(path, startrow=2)
    with pytest.raises(InputError, match='line 8, column "dose": the value is missing'):
        read(path)


def test_hdf5_plain_and_as_matlab_writes_it(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("train/features", data=X, compression="gzip")
        file["train/labels"], file["version"] = [f"é{y}" for y in Y], 2
    assert_same(read(tmp_path / "a.h5"), [f"é{y}" for y in Y])
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        for name, array in (("fts", X), ("labels", Y[:, None])):
            file.create_dataset(name, data=array.T.astype(float)).attrs["MATLAB_class"] = np.bytes_("double")
    with (tmp_path / "a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert_same(read(tmp_path / "a.mat"))


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_anndata_columns_are_matched_by_gene(tmp_path, layout):
    h5py = pytest.importorskip("h5py")
    matrix = scipy.sparse.csr_array(X[:, ::-1]).asformat(layout)
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        for part in ("data", "indices", "indptr"):
            file[f"X/{part}"] = getattr(matrix, part)
        file["X"].attrs.update({"encoding-type": f"{layout}_matrix", "shape": X.shape})
        file["var/_index"], file["obsm/X_pca"] = list("fedcba"), X[:, :2]
        file["obs/kind/codes"], file["obs/kind/categories"] = Y, ["B", "NK", "T"]
        file["var"].attrs["_index"], file["obs/kind"].attrs["encoding-type"] = "_index", "categorical"
    assert_same(read(tmp_path / "a.h5ad", label="kind"), np.array(["B", "NK", "T"])[Y])
    with pytest.raises(InputError, match=r'It has .*"kind"'):
        read(tmp_path / "a.h5ad")


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.requires_grad_(), y),
        lambda x, y: {"features": x.bfloat16(), "labels": y.tolist(), "model": "resnet"},
        lambda x, y: {"x": x.to_sparse(), "y": y[:, None]},
        lambda x, y: list(zip(x, y.tolist(), strict=True)),
    ],
)
def test_saved_tensors(tmp_path, form):
    torch.save(form(torch.tensor(X), torch.tensor(Y)), tmp_path / "a.pt")
    assert_same(read(tmp_path / "a.pt"))


def test_a_pt_file_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"x": Trap()}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="not safe to load"):
        read(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def save_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table, 7)


@pytest.mark.parametrize(
    ("name", "save"),
    [("a.parquet", pa.parquet.write_table), ("a.feather", pa.feather.write_feather), ("a.arrow", save_stream)],
)
def test_tensor_columns(tmp_path, name, save):
    for column in (pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(25, 2, 3)), X.reshape(25, 2, 3).tolist()):
        save(pa.table({"x": column, "label": Y}), tmp_path / name)
        assert_same(read(tmp_path / name))


def assert_pixels(found, labels):
    assert np.array_equal(found.x, PIXELS.transpose(0, 3, 1, 2))
    assert found.labels == list(labels)


def test_images_with_the_samples_last(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"X": np.moveaxis(PIXELS, 0, -1), "y": Y[:5, None]})
    assert_pixels(read(tmp_path / "a.mat"), "01201")


def test_images_in_a_list_and_in_parquet(tmp_path):
    (tmp_path / "Real World").mkdir()
    (tmp_path / "image_list").mkdir()
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / f"Real World/{number}.png")
    lines = "".join(f"Real World/{number}.png {number % 3}\r\n" for number in range(5))
    assert_pixels(read(written(tmp_path, lines, "image_list/a.txt")), "01201")
    with pytest.raises(InputError, match=r'line 6: there is no "gone\.png"'):
        read(written(tmp_path, lines + "gone.png 1\n", "a.txt"))
    cells = [{"bytes": file.read_bytes(), "path": None} for file in sorted(tmp_path.glob("*/*.png"))]
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": list("xyz")}}}})}
    pa.parquet.write_table(pa.table({"img": cells, "label": Y[:5]}, metadata=about), tmp_path / "a.parquet")
    assert_pixels(read(tmp_path / "a.parquet"), "xyzxy")


@pytest.mark.parametrize("module", ["h5py", "python_calamine", "arff", "pyreadstat"])
def test_a_missing_library_is_named(tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    path = written(
        tmp_path, "", {"h5py": "a.h5", "python_calamine": "a.xlsx", "arff": "a.arff", "pyreadstat": "a.dta"}[module]
    )
    with pytest.raises(InputError, match=rf"needs .*{module[-4:]}: pip install 'fedrf\[formats\]'"):
        read(path)
