"""The one table from a file's suffix to its reader. A reader is imported when a file first needs it."""

from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from fedrf.data.options import ReadOptions

if TYPE_CHECKING:
    from fedrf.data.formats.blocks import DataFile


def _packed(*suffixes: str) -> list[str]:
    return [suffix + packing for suffix in suffixes for packing in ("", *PACKINGS)]


PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
# A format's name in messages, its suffixes, and its reader: it makes a ``DataFile`` from a path and ReadOptions.
FORMATS = [
    ("CSV, TSV", _packed(".csv", ".tsv", ".tab"), "delimited:DelimitedFile"),
    (".txt, .data", _packed(".txt", ".data", ".dat"), "text:any_text"),
    ("ARFF", _packed(".arff"), "text:ArffFile"),
    ("libsvm", _packed(".libsvm", ".svm", ".svmlight"), "text:LibsvmFile"),
    ("Excel", [".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "excel:ExcelFile"),
    ("Parquet", [".parquet", ".pq"], "parquet:ParquetFile"),
    ("Arrow", [".arrow", ".feather"], "parquet:ArrowFile"),
    (".npy", [".npy"], "containers:NpyFile"),
    (".npz", [".npz"], "containers:NpzFile"),
    (".mat", [".mat"], "containers:mat_file"),
    ("HDF5, AnnData", [".h5", ".hdf5", ".h5ad"], "hdf5:Hdf5File"),
    (".pt", [".pt", ".pth"], "containers:TorchFile"),
    ("safetensors", [".safetensors"], "containers:SafetensorsFile"),
]
READERS = {suffix: reader for _, suffixes, reader in FORMATS for suffix in suffixes}
NAMES = ", ".join(name for name, _, _ in FORMATS)
# A file of these is a single sample, so a whole folder of them has one reader.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def suffix_of(path: Path) -> str:
    """The suffix under which a file has a reader, or "" if it has none."""
    return next((suffix for suffix in READERS if path.name.lower().endswith(suffix)), "")


def is_image(path: Path) -> bool:
    return path.name.lower().endswith(IMAGE_SUFFIXES)


def open_file(path: Path, options: ReadOptions) -> "DataFile":
    return resolve_name(f"{__name__}.{READERS[suffix_of(path)]}")(path, options)
