"""Files that hold something else than one sample to a row, or in which a number means something else than it says."""

import imagecodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
from PIL import Image

from fedrf.data.images import read_image
from fedrf.errors import InputError
from tests.data.formats.test_more_formats import X, Y, assert_same
from tests.data.formats.test_tables import FRAME, assert_clean, written
from tests.support import read, read_all

SPARSE = scipy.sparse.csr_array(X)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_scipys_sparse_matrix_is_read_as_its_rows(tmp_path, layout):
    scipy.sparse.save_npz(tmp_path / "a.npz", SPARSE.asformat(layout))
    with pytest.raises(InputError, match=r"NAME_labels\.npy"):
        read(tmp_path / "a.npz")
    np.save(tmp_path / "a_labels.npy", Y)
    assert_same(read(tmp_path))


COVARIANCE = np.cov(X.T)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": SPARSE.data, "indices": SPARSE.indices, "indptr": SPARSE.indptr}, "parts of a sparse matrix"),
        ({"data": SPARSE.data, "row": SPARSE.tocoo().row, "col": SPARSE.tocoo().col}, "parts of a sparse matrix"),
        ({"mu": X.mean(0), "sigma": COVARIANCE}, "a mean and a covariance"),
        ({"m": X.mean(0), "s": COVARIANCE}, "is symmetric"),
        ({"x": X.T, "y": Y}, "transpose"),
        ({"x": X.T, "y": np.eye(3)[Y].T}, "transpose"),
        ({"P": X.T, "k": Y[:, None]}, "transpose"),
    ],
)
def test_what_is_no_matrix_of_samples_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    scipy.io.savemat(tmp_path / "a.mat", arrays)
    for name in ("a.npz", "a.mat"):
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)


def test_a_value_for_each_column_does_not_turn_the_samples_round(tmp_path):
    np.savez(tmp_path / "a.npz", x=X.T, wavelengths=np.arange(25))
    assert read(tmp_path / "a.npz", label="0").x.shape == (6, 24)


def test_a_table_with_samples_in_columns_is_refused(tmp_path):
    text = FRAME[["dose", "cost", "age"]].assign(label=np.arange(60) % 2).T.to_csv()
    with pytest.raises(InputError, match='a row named "label", so its samples seem to be columns'):
        read(written(tmp_path, text))


@pytest.mark.parametrize(("group", "genes"), [("matrix", "features/id"), ("GRCh38", "genes")])
def test_a_matrix_of_10x_is_cells_by_genes(tmp_path, group, genes):
    h5py = pytest.importorskip("h5py")
    matrix = scipy.sparse.csc_array(np.c_[X[:, ::-1], Y].T)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for part in ("data", "indices", "indptr", "shape"):
            file[f"{group}/{part}"] = np.array(getattr(matrix, part))
        file[f"{group}/barcodes"] = np.arange(25).astype("S")
        file[f"{group}/{genes}"] = np.array([*"fedcba", "kind"], "S")
    assert_same(read(tmp_path / "a.h5", label="kind"))


def test_anndata_0_7_is_read_by_name_and_0_6_is_refused(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file["X"], file["var/_index"] = X, list("abcdef")
        file["var"].attrs["_index"] = "_index"
        file["obs/__categories/kind"], file["obs/kind"] = ["B", "NK", "T"], Y.astype("i1")
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
        file["obs/x"], file["obs/y"] = X[:, 0], X[:, 1]
    assert_same(read(tmp_path / "a.h5ad", label="kind"), np.array(["B", "NK", "T"])[Y])
    with pytest.raises(InputError, match="needs labels"):  # The coordinate y is none.
        read(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file["X"], file["obs"], file["var"] = X, np.zeros(25, [("kind", "i1")]), np.zeros(6, [("index", "S8")])
    with pytest.raises(InputError, match=r"AnnData before 0\.7.*write_h5ad"):
        read(tmp_path / "a.h5ad")


def test_only_the_files_that_a_delta_table_still_has_are_read(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    for frame in (FRAME.assign(dose=99.0), FRAME):
        deltalake.write_deltalake(tmp_path, pa.table(frame), mode="overwrite", partition_by=["ward"])
    found = read(tmp_path)
    assert sorted(found.x[:, 2].tolist()) == pytest.approx(sorted(FRAME.dose))
    assert found.schema.categories == {"ward": ["Zürich", "east", "west"]}
    assert len(read(tmp_path / "ward=east").x) == 20


def test_tables_whose_files_are_not_their_rows_are_refused(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path / "a", pa.table(FRAME), configuration={"delta.enableDeletionVectors": "true"})
    with pytest.raises(InputError, match='Delta table with "deletionVectors"'):
        read(tmp_path / "a")
    for name in ("b/metadata/v1.metadata.json", "b/data/0.parquet"):
        (tmp_path / name).parent.mkdir(parents=True)
        FRAME.to_parquet(tmp_path / name)
    with pytest.raises(InputError, match="Iceberg"):
        read(tmp_path / "b")


def test_what_spark_and_hugging_face_leave_among_shards_is_not_read(tmp_path):
    (tmp_path / "_temporary").mkdir()
    for name in ("data-00000.arrow", "cache-0123456789abcdef.arrow", "_temporary/part.arrow"):
        FRAME.to_feather(tmp_path / name)
    assert_clean(read(tmp_path))


def test_libsvm_counted_from_0_beside_1_is_refused_or_named(tmp_path):
    a = written(tmp_path, "0 1:1 2:1\n1 3:1\n", "a.svm")
    with pytest.raises(InputError, match=r"b\.svm counts its columns from 0, and a\.svm from 1"):
        read_all([a, written(tmp_path, "0 0:1 1:1\n1 2:1\n", "b.svm")])
    assert "has a column 0" in read_all([a, written(tmp_path, "0 0:1\n1 1:1\n", "b.svm")])[0].notes[0]


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_a_duration_is_seconds_in_every_unit(tmp_path, unit):
    stay = pd.to_timedelta([1, 2], unit="h").as_unit(unit)
    pd.DataFrame({"stay": stay, "label": [0, 1]}).to_parquet(tmp_path / "a.parquet")
    found = read(tmp_path / "a.parquet")
    assert (found.x.flatten().tolist(), "read as seconds" in found.notes[0]) == ([3600, 7200], True)


def test_arffs_integer_is_any_number(tmp_path):
    pytest.importorskip("arff")
    text = "@relation r\n@attribute 'integer dose'\tINTEGER [0,9]\n@attribute class {a,b}\n@data\n0.5,a\n2.25,b\n"
    assert read(written(tmp_path, text, "a.arff")).x.flatten().tolist() == [0.5, 2.25]


def test_one_typed_comma_multiplies_no_number_of_a_sheet(tmp_path):
    pytest.importorskip("python_calamine")
    pd.DataFrame({"weight": [3.125, "2,5", "3,5"], "label": [0, 1, 0]}).to_excel(path := tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="--decimal"):
        read(path)
    assert read(path, decimal="comma").x.flatten().tolist() == [3.125, 2.5, 3.5]


@pytest.mark.parametrize(("usual", "slip"), [("3.125", "2,5"), ("3,125", "2.5")])
@pytest.mark.parametrize("delimiter", ["\t", ";"])
def test_nor_of_a_text_file(tmp_path, usual, slip, delimiter):
    text = "".join(f"{cell}{delimiter}{label}\n" for cell, label in [("w", "label"), *[(usual, "a")] * 5, (slip, "b")])
    with pytest.raises(InputError, match=f'"{usual}" may have a decimal mark or a thousands separator'):
        read(written(tmp_path, text))


@pytest.mark.parametrize(("channels", "suffix"), [(2, "png"), (3, "png"), (4, "png"), (3, "tif")])
def test_colour_of_12_bits_in_16_is_as_bright_as_grey(tmp_path, channels, suffix):
    grey = np.linspace(0, 4000, 16).reshape(4, 4).astype(np.uint16)
    pixels = np.dstack([grey] * channels)
    if channels != 3:
        pixels[..., -1] = 65535
    encoded = imagecodecs.png_encode(pixels) if suffix == "png" else imagecodecs.tiff_encode(pixels, photometric="rgb")
    (tmp_path / f"a.{suffix}").write_bytes(encoded)
    Image.fromarray(grey).save(tmp_path / "grey.png")
    assert np.array_equal(read_image(tmp_path / f"a.{suffix}", 4), read_image(tmp_path / "grey.png", 4))
    assert read_image(tmp_path / "grey.png", 4).max() == 249


def test_a_row_index_that_was_saved_twice_is_left_out(tmp_path):
    assert_clean(read(written(tmp_path, pd.read_csv(written(tmp_path, FRAME.to_csv())).to_csv())))
