"""Text in other shapes than a plain table: ARFF and libsvm, each read whole, and the choice among what a .txt holds."""

import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from fedrf.data.formats import IMAGE_SUFFIXES
from fedrf.data.formats.blocks import Block, DataFile, Names, Numbers, Selection, check_width
from fedrf.data.formats.cells import tidy, value_name
from fedrf.data.formats.delimited import DelimitedFile, open_text, reading_text
from fedrf.data.formats.tables import TableFile
from fedrf.data.options import BLOCK_BYTES, ReadOptions
from fedrf.errors import InputError, optional, quote, reading

LISTED_IMAGE = re.compile(rf"(.+(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))(?:[\s,]+(\S+))?", re.IGNORECASE)
_LIBSVM_ROW = re.compile(r"[-+\d.,eE]+(\s+(qid|\d+):[-+\d.eE]+)+\s*(#.*)?")
_ATTRIBUTE = r"""(?im)^(\s*@attribute\s+(?:'.*?'|".*?"|\S+)\s+)"""


def any_text(path: Path, options: ReadOptions) -> DataFile:
    """.txt and .data say nothing of what a file holds. Its first lines do."""
    with reading_text(path, options.encoding), open_text(path, options.encoding) as text:
        lines = [line.strip("\ufeff \t\n") for line in islice(iter(lambda: text.readline(4096), ""), 20)]
    lines = [line for line in lines if line and not line.startswith("#")]
    if lines and LISTED_IMAGE.fullmatch(lines[0]):
        return _image_list(path, options)
    if lines and not lines[0][0].isalpha() and any(_LIBSVM_ROW.match(line) for line in lines):
        return LibsvmFile(path, options)
    return DelimitedFile(path, options)


def image_folders(path: Path) -> list[Path]:
    """Where the paths in a list of images may start: its own folder, the one above, or the current one."""
    return [path.parent, path.absolute().parent.parent, Path()]


def _image_list(path: Path, options: ReadOptions) -> DataFile:
    """A path and perhaps a label on each line."""
    from fedrf.data.images import ImageFiles  # torchvision takes seconds to import.

    with reading_text(path, options.encoding), open_text(path, options.encoding) as text:
        lines = [(number, line.strip("\ufeff \t\n")) for number, line in enumerate(text, 1)]
    files, names, labels, roots = [], [], [], image_folders(path)
    for number, line in lines:
        if not line or line.startswith("#"):
            continue
        if not (match := LISTED_IMAGE.fullmatch(line)):
            raise InputError(f"{path}, line {number}: {quote(line)} is not an image's path and a label.")
        name = match[1].replace("\\", "/")
        if (root := next((root for root in roots if (root / name).is_file()), None)) is None:
            raise InputError(f"{path}, line {number}: there is no {quote(name)} beside the list or one folder up.")
        roots = [root]
        files.append(root / name)
        names.append(name)
        labels.append(match[2] or "")
    return ImageFiles(path, files, names, labels)


def parse_arff(arff: ModuleType, content: str) -> dict[str, Any]:
    # The library knows no dates, and takes only a space after a keyword. It also cuts the fractions off an
    # attribute of the type integer, which to Weka is any number.
    content = re.sub(_ATTRIBUTE + r"date\b.*", r"\1string", content)
    content = re.sub(_ATTRIBUTE + r"integer\b.*", r"\1numeric", content)
    return arff.loads(re.sub(r"(?m)^[ \t]*(@\w+)\t", r"\1 ", content))


class ArffFile(TableFile):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        arff = optional("arff", path)
        with reading_text(path, options.encoding), open_text(path, options.encoding) as text:
            content = text.read().removeprefix("\ufeff")
        with reading(path, "ARFF"):
            table = parse_arff(arff, content)
        kinds = [kind in ("NUMERIC", "REAL") for _, kind in table["attributes"]]
        self._columns = [
            pa.array([row[place] for row in table["data"]], pa.float64() if is_number else pa.string())
            for place, is_number in enumerate(kinds)
        ]
        super().__init__(path, options, [tidy(name) for name, _ in table["attributes"]])

    def batches(self, places: Sequence[int]) -> Iterator[list[pa.Array]]:
        if len(self._columns[0]):
            yield [self._columns[place] for place in places]


class LibsvmFile(DataFile):
    """Its columns are named as the file writes them: "1:", "2:", … Those past its last are 0."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        from sklearn.datasets import load_svmlight_file

        with reading_text(path, options.encoding), open_text(path, options.encoding) as text:
            content = text.read().removeprefix("\ufeff").encode()
        with reading(path, "libsvm"):
            # Left to itself, scikit-learn would count from 0 in one client's file and from 1 in another's.
            self._x, labels = load_svmlight_file(io.BytesIO(content), zero_based=True, multilabel=True)
        self._has_several = any(len(each) > 1 for each in labels)
        if self._has_several:
            self._y = np.array([f"[{', '.join(map(value_name, each))}]" for each in labels])
        else:
            self._y = np.array([each[0] if each else np.nan for each in labels])
        first = int(0 not in self._x.indices)
        check_width(path, self._x.shape[1] - first)
        names = [f"{place}:" for place in range(first, self._x.shape[1])]
        self.path, self.label, self.ignored = path, "label", set(options.ignore) & set(names)
        self.columns = [name for name in names if name not in self.ignored]

    def blocks(self, selection: Selection) -> Iterator[Block]:
        if selection.id or selection.texts:
            raise InputError(f"{self.path} holds only numbers. Leave out --id and --categorical.")
        if self._has_several and selection.task not in ("", "multilabel"):
            raise InputError(f"{self.path} has several labels in a row. Pass --task multilabel.")
        places = [int(name[:-1]) for name in selection.numbers]
        self._x.resize(len(self._y), max(self._x.shape[1], max(places, default=0) + 1))
        rows = max(1, BLOCK_BYTES // (8 * len(places) or 1))
        for start in range(0, len(self._y), rows):

            def where(row: int, start: int = start) -> str:
                return f"{self.path}, row {start + row}"

            part = slice(start, start + rows)
            labels: Names | Numbers | None = None
            if selection.task == "regression":
                labels = Numbers.of([self.label], self._y[part])
            elif selection.task:
                labels = Names.of(self._y[part])
            yield Block(self._x[part][:, places].toarray(), [], labels, None, where)
