"""The one table from a file's suffix to its reader. A reader is imported when a file first needs it."""

from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from fedrf.errors import InputError

if TYPE_CHECKING:
    from fedrf.data.formats.blocks import DataFile
    from fedrf.data.options import ReadOptions

PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


class FileFormat(NamedTuple):
    """One kind of file.

    Attributes:
        title: Its name in messages.
        reader: Makes a ``DataFile`` from a path and the ``ReadOptions``.
        public_reader: The same under ``PublicOptions``. It reads each row by itself, and refuses none. Every format
            is held to that by tests/privacy/test_neighbours.py. One without is refused for private files.
    """

    title: str
    suffixes: list[str]
    reader: str
    public_reader: str = ""


def _packed(*suffixes: str) -> list[str]:
    return [suffix + packing for suffix in suffixes for packing in ("", *PACKINGS)]


# The keys are the values of --format.
FORMATS = {
    "csv": FileFormat(
        "CSV, TSV", _packed(".csv", ".tsv", ".tab"), "delimited:DelimitedFile", "row_by_row:DelimitedRows"
    ),
    "text": FileFormat(".txt, .data", _packed(".txt", ".data", ".dat"), "text:any_text", "row_by_row:any_text"),
    "arff": FileFormat("ARFF", _packed(".arff"), "text:ArffFile", "row_by_row:ArffRows"),
    "libsvm": FileFormat("libsvm", _packed(".libsvm", ".svm", ".svmlight"), "text:LibsvmFile", "row_by_row:LibsvmRows"),
    "jsonl": FileFormat("JSON lines", _packed(".jsonl", ".ndjson"), "json_lines:JsonLinesFile", "row_by_row:JsonRows"),
    "excel": FileFormat(
        "Excel", [".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "excel:ExcelFile", "row_by_row:ExcelRows"
    ),
    "stata": FileFormat("Stata", [".dta"], "statistical:StataFile", "statistical:StataFile"),
    "spss": FileFormat("SPSS", [".sav", ".zsav", ".por"], "statistical:SpssFile", "statistical:SpssFile"),
    "sas": FileFormat("SAS", [".sas7bdat"], "statistical:SasFile", "statistical:SasFile"),
    "xport": FileFormat("SAS transport", [".xpt"], "statistical:XportFile", "statistical:XportFile"),
    "parquet": FileFormat("Parquet", [".parquet", ".pq"], "parquet:ParquetFile", "parquet:ParquetFile"),
    "arrow": FileFormat("Arrow", [".arrow", ".feather"], "parquet:ArrowFile", "parquet:ArrowFile"),
    "npy": FileFormat(".npy", [".npy"], "containers:NpyFile", "containers:NpyFile"),
    "npz": FileFormat(".npz", [".npz"], "containers:NpzFile", "containers:NpzFile"),
    "mat": FileFormat(".mat", [".mat"], "containers:mat_file", "containers:mat_file"),
    "hdf5": FileFormat("HDF5, AnnData, 10x", [".h5", ".hdf5", ".h5ad"], "hdf5:Hdf5File", "hdf5:Hdf5File"),
    "pt": FileFormat(".pt", [".pt", ".pth"], "containers:TorchFile", "containers:TorchFile"),
    "safetensors": FileFormat(
        "safetensors", [".safetensors"], "containers:SafetensorsFile", "containers:SafetensorsFile"
    ),
}
NAMES = ", ".join(each.title for each in FORMATS.values())
# A file of these is a single sample, so a whole folder of them has one reader.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def _format_by_suffix(suffix: str) -> str:
    return next((name for name, each in FORMATS.items() if suffix in each.suffixes), "")


def format_named(name: str) -> str:
    """The key in ``FORMATS`` that a user means by a key or by a suffix, or ""."""
    name = name.lower().removeprefix(".")
    return name if name in FORMATS else _format_by_suffix(f".{name}")


def suffix_of(path: Path) -> str:
    """The suffix under which a file has a reader, or "" if it has none."""
    name = path.name.lower()
    return next((suffix for each in FORMATS.values() for suffix in each.suffixes if name.endswith(suffix)), "")


def is_image(path: Path) -> bool:
    return path.name.lower().endswith(IMAGE_SUFFIXES)


def format_of(path: Path, given: str = "") -> str:
    """A file's key in ``FORMATS``, or "". The ``given`` format counts where the suffix says nothing, as .txt does."""
    own = _format_by_suffix(suffix_of(path))
    if given and own in ("", "text") and not is_image(path):
        return format_named(given)
    return own


def open_file(path: Path, options: "ReadOptions") -> "DataFile":
    from fedrf.data.options import PublicOptions

    format = FORMATS[format_of(path, options.format)]
    reader = format.public_reader if isinstance(options, PublicOptions) else format.reader
    if not reader:
        raise InputError(f"{path}: no private file can be made from {format.title}. Convert it, say to Parquet.")
    return resolve_name(f"{__name__}.{reader}")(path, options)
