"""The one reader of labels, for every task and every method."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedrf.data.checks import Verdicts
from fedrf.data.checks.cells import Gaps
from fedrf.data.checks.columns import Spellings
from fedrf.data.checks.labels import NumberChecks, judge_classes, judge_single_labels, way_out_of_code
from fedrf.data.formats.blocks import DataFile, Names, Numbers, refuse_cell
from fedrf.data.formats.cells import class_key, class_name, is_missing, mostly_numbers, parse_numbers, value_name
from fedrf.data.options import MAX_CLASSES, PublicOptions, ReadOptions
from fedrf.errors import InputError, listing, quote

NO_CLASS = -1
GAPS = ("", "nan", "?", "n/a", "#n/a")  # Other words for a gap, such as NA, may be classes.
# How Python, NumPy, pandas, R, JSON and SQL print a list.
_LIST = re.compile(r"(?:(?:array|tensor|frozenset)\()?[\[{](.*)[\]}](?:, dtype=[^)]*)?\)?", re.DOTALL)
_TUPLE = re.compile(r"""(?:c|set)?\((|['"].*|[-\d., ]+)\)""", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+\((.*?)\)")
_ITEM = re.compile(r"""(?P<quoted>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|[^;|,\s][^;|,]*""")
_NUMBER_OR_TRUTH = re.compile(r"[-+]?\d[-+\d.e]*|True|False")

Where = Callable[[int], str]


class Use(Enum):
    """What a stream's labels are for."""

    TRAIN = "train"
    SCORE = "score"
    NONE = "none"


def items_of(cell: str) -> list[str]:
    """The names in a list of labels: a;b, a|b or a,b, or a list as a program prints it, such as ['a' 'b']."""
    if found := _LIST.fullmatch(cell.strip()) or _TUPLE.fullmatch(cell.strip()):
        cell = _NUMPY_SCALAR.sub(r"\1", found[1])
        if all(_NUMBER_OR_TRUTH.fullmatch(word) for word in cell.split()):
            cell = ";".join(cell.split())
    items = [_unquoted(item[0]) if item["quoted"] else item[0] for item in _ITEM.finditer(cell)]
    return [name for item in items if (name := class_name(value_name(item)))]


def _unquoted(text: str) -> str:
    try:
        return ast.literal_eval(text) if "\\" in text else text[1:-1]
    except (SyntaxError, ValueError):
        return text[1:-1]


class Labels:
    """Turns the labels of one pass into arrays, and judges them at its end.

    A class is its place in ``names``, or ``NO_CLASS``. A regression has ``(n, 1)`` numbers, and several labels have a
    column of 0 and 1 for each of the ``names`` so far. In both, NaN is a missing label.

    Attributes:
        names: The ``classes`` that were given, then any others as they turn up.
        counts: Rows by class, or by label.
        unlabelled: How many rows have no label.
    """

    def __init__(self, path: Path | str, options: ReadOptions, task: str, use: Use, classes: Sequence[str]) -> None:
        self._path, self._task, self._use, self._given = path, task, use, list(classes)
        self.names = ["prediction"] if task == "regression" else list(classes)
        self.counts = Counter[str]()
        self.unlabelled = 0
        self.numbers = NumberChecks()
        self._rows = 0
        self._places = {class_key(name): place for place, name in enumerate(classes)}
        self._places |= {name: place for place, name in enumerate(classes)}
        self._codes_for_gaps = set(map(class_key, options.unlabelled))
        self._is_public = isinstance(options, PublicOptions)
        self._allows_gaps = options.fills or use is not Use.TRAIN
        self._spellings = Spellings(of_classes=True)
        self._are_numbers: bool | None = mostly_numbers(classes)
        self._longest_list: int | None = None

    def next_file(self, shard: DataFile) -> None:
        if shard.label_columns and self._task != "multilabel":
            raise InputError(f"{shard.path}: --label names several columns, which needs --task multilabel.")
        self._shard = shard
        self._names_of_codes = shard.names_of_codes(shard.label, self._given, each_alone=self._is_public)
        self._spellings.next_file()

    def watch(self, labels: Names | Numbers) -> None:
        """Take note of a whole block, before its parts are read."""
        if isinstance(labels, Names):
            self._spellings.add(labels)

    def read(self, labels: Names | Numbers, where: Where) -> np.ndarray:
        if isinstance(labels, Numbers):
            y = self._numbers(labels, where) if self._task == "regression" else self._columns(labels, where)
        else:
            y = self._classes(labels, where) if self._task == "classification" else self._lists(labels, where)
        self._rows += len(y)
        self.unlabelled += len(y) - int(self.are_labelled(y).sum())
        return y

    def are_labelled(self, y: np.ndarray) -> np.ndarray:
        """Training takes only the rows that have all their labels. A score takes each label that a row has."""
        if y.ndim == 1:
            return y != NO_CLASS
        known = ~np.isnan(y)
        return known.all(axis=1) if self._use is Use.TRAIN or not known.size else known.any(axis=1)

    def _refuse_gap(self, place: str, column: str, cell: str = "") -> None:
        if not self._allows_gaps:
            problem = f"the label is missing ({quote(cell)})" if cell else "the label is missing"
            advice = self._shard.gap_advice
            if advice == DataFile.gap_advice:
                advice += ", which leaves such rows out"
            refuse_cell(place, column, problem, advice)

    def _place(self, name: str) -> int:
        if name not in self._places:
            key = class_key(name)
            if key not in self._places:
                self._places[key] = self._add(name)
            self._places[name] = self._places[key]
        return self._places[name]

    def _add(self, name: str) -> int:
        if len(self.names) >= MAX_CLASSES + len(self._given) and not self._shard.numbers_classes:
            raise InputError(
                f"{self._path}: {quote(self._shard.label)} has more than the limit of {MAX_CLASSES:,} classes. "
                "Name the column of classes with --label. For measurements, see --task regression."
            )
        self.names.append(name)
        return len(self.names) - 1

    def _classes(self, labels: Names, where: Where) -> np.ndarray:
        if self._are_numbers is None:
            self._are_numbers = mostly_numbers(labels.renamed(self._names_of_codes).distinct)
        places = []
        for cell in labels.distinct:
            name = class_name(self._names_of_codes.get(cell, cell))
            if self._codes_for_gaps and self._codes_for_gaps & {class_key(cell), class_key(name)}:
                places.append(NO_CLASS)
            elif name in self._places or not self._is_gap(name):
                places.append(self._place(name))
            else:
                if not self._allows_gaps:
                    self._refuse_gap(where(labels.first(cell)), self._shard.label, name)
                places.append(NO_CLASS)
        for place, count in zip(places, labels.counts().values(), strict=True):
            if place != NO_CLASS:
                self.counts[self.names[place]] += count
        return np.array(places, dtype=np.int64)[labels.codes]

    def _is_gap(self, name: str) -> bool:
        """Among numbers, NA is a gap. Among words, it may be North America."""
        return name.lower() in GAPS or (self._are_numbers is True and is_missing(name))

    def _values(self, labels: Numbers, where: Where) -> np.ndarray:
        """With NaN for a gap, and for a code that the user has named as one."""
        gaps = Gaps(fills=True)
        values = gaps.checked(labels, where, "").astype(np.float64)
        for place, name in enumerate(labels.names):
            if words := sorted(word for word in gaps.words[name] if class_key(word) not in self._codes_for_gaps):
                cells = [cell and cell.strip() for cell in labels.cells[place].to_pylist()]
                way_out = way_out_of_code(words[0])
                refuse_cell(where(cells.index(words[0])), name, f"the label {quote(words[0])} is no number", way_out)
        if not self._allows_gaps:
            for row, place in np.argwhere(np.isnan(values)):
                cell = labels.cells[place][row].as_py() if place in labels.cells else None
                if class_key(cell or "") not in self._codes_for_gaps:
                    self._refuse_gap(where(row), labels.names[place], (cell or "").strip())
        return self._without_codes(values)

    def _without_codes(self, values: np.ndarray) -> np.ndarray:
        for code in parse_numbers(pa.array(self._codes_for_gaps, pa.string()), "point"):
            values[np.isclose(values, code, rtol=1e-7, atol=0)] = np.nan  # The file may have it as float32.
        return values

    def _numbers(self, labels: Numbers, where: Where) -> np.ndarray:
        values = self._values(labels, where)
        self.numbers.add(values, where)
        return values

    def _columns(self, labels: Numbers, where: Where) -> np.ndarray:
        """One column for each label. Training reads only those that were given, if any were."""
        if self._use is Use.TRAIN and self._given:
            labels = labels.only(self._given)
        values = self._values(labels, where)
        for row, place in np.argwhere((values != 0) & (values != 1) & ~np.isnan(values))[:1]:
            code = f"{values[row, place]:g}"
            refuse_cell(where(row), labels.names[place], f"the label is {code}, not 0 or 1", way_out_of_code(code))
        # Two columns are two labels, even if they are named 428 and 428.0.
        known = {name: place for place, name in enumerate(self.names)}
        places = [known[name] if name in known else self._add(name) for name in labels.names]
        y = np.full((len(values), len(self.names)), np.nan, dtype=np.float32)
        y[:, places] = values
        self.counts.update(dict(zip(labels.names, np.nansum(values, axis=0).astype(int).tolist(), strict=True)))
        return y

    def _lists(self, labels: Names, where: Where) -> np.ndarray:
        """Each cell lists its labels. An empty one says that none applies."""
        places: list[list[int] | None] = []
        for cell, count in labels.counts().items():
            if self._codes_for_gaps and class_key(cell) in self._codes_for_gaps:
                places.append(None)
                continue
            try:
                own = sorted(set(map(self._place, self._listed(cell))))
            except UnclearList as problem:
                raise InputError(f"{where(labels.first(cell))}: the label {quote(cell)} {problem}.") from None
            places.append(own)
            self.counts.update({self.names[place]: count for place in own})
            self._longest_list = max(self._longest_list or 0, len(own))
        table = np.zeros((len(places), len(self.names)), dtype=np.float32)
        for row, chosen in zip(table, places, strict=True):
            row[slice(None) if chosen is None else chosen] = np.nan if chosen is None else 1
        return table[labels.codes]

    def _listed(self, cell: str) -> list[str]:
        if cell.strip().lower() in (*GAPS, "<na>"):
            return []
        if re.fullmatch(r"\d+\.\d*[1-9]\d*", cell.strip()):  # A spreadsheet takes 1,2 for a number.
            raise UnclearList("is a fraction. Part numbered labels by ; or |, and end a lone code with one")
        items = items_of(cell)
        keys = [class_key(item) for item in items]
        if set(keys) <= {"0", "1"} and len(set(keys)) < len(keys):
            # No list of names repeats one, so this has a 0 or 1 for each label.
            if len(keys) == 2:
                raise UnclearList("has a 0 or 1 for each of two labels. Give each a column, and name those in --label")
            items = [str(place) for place, key in enumerate(keys) if key == "1"]
        return [name for item in items if (name := self._names_of_codes.get(item, item))]

    def judge(self, verdicts: Verdicts) -> None:
        label, trains = self._shard.label, self._use is Use.TRAIN
        if self._task == "classification":
            self._settle_early_gaps(verdicts)
        labelled = self._rows - self.unlabelled
        if trains and not (labelled and (self._task == "regression" or self.counts)):
            verdicts.refuse(f"{self._path} is a source, and needs labels, but {quote(label)} is empty.")
        if self.unlabelled and labelled:
            outcome = "left out" if trains else "the score leaves out"
            lack = "no usable label" if self._is_public else "no label"
            verdicts.warn(f"{self._path}: {outcome} {self.unlabelled:,} rows with {lack}.")
        verdicts.warn(*self._spellings.notes(self._path, label))
        if self._task == "regression":
            self.numbers.judge(verdicts, self._path, label)
        elif trains and self._task == "classification" and not self._shard.numbers_classes:
            judge_classes(verdicts, self._path, label, self.counts)
        elif self._longest_list == 1 and len(self.counts) > 1:
            judge_single_labels(verdicts, self._path, list(self.counts))

    def _settle_early_gaps(self, verdicts: Verdicts) -> None:
        """Words such as NA were taken for classes, if they came before any number did."""
        gaps = [name for name in self.counts if is_missing(name) and name not in self._given]
        if not gaps or mostly_numbers(self.counts) is False:
            return
        if self._use is Use.TRAIN:
            verdicts.refuse(
                f"{self._path}: {quote(self._shard.label)} starts with rows that have no label ({listing(gaps)}). "
                f"{way_out_of_code(gaps[0])}."
            )
        else:
            self.unlabelled += sum(self.counts.pop(name) for name in gaps)


class UnclearList(Exception):
    """A cell that may list its labels in either of two ways. Finding its row is slow, so that is left till now."""
