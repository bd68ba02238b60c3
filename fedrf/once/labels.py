"""A stream's labels as a matrix of numbers, whose columns are named as they turn up."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from fedrf.data.formats.blocks import Names
from fedrf.data.formats.cells import class_name, is_missing, parse_numbers, tidy
from fedrf.data.options import MAX_CLASSES
from fedrf.errors import InputError, quote

_GAPS = ("", "nan", "?", "n/a", "#n/a")
_SEPARATOR = re.compile("[;|,]")


class Labels:
    """Turns labels into rows of 0 and 1, or for a regression into one number. A row without a label is NaN.

    Attributes:
        names: Those of the matrix's columns so far.
        closed: Whether a class that is not among them counts as no label.
    """

    def __init__(self, task: str, names: Sequence[str] = (), *, closed: bool = False) -> None:
        self.task, self.closed = task, closed
        self._places = {name: place for place, name in enumerate(["prediction"] if task == "regression" else names)}

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def _place(self, name: str, where: str) -> int:
        if name not in self._places and not self.closed:
            if len(self._places) == MAX_CLASSES:
                raise InputError(
                    f"{where}: the labels have more than the limit of {MAX_CLASSES:,} classes. If they are "
                    "measurements, the target must ask for --task regression."
                )
            self._places[name] = len(self._places)
        return self._places.get(name, -1)

    def of_names(self, labels: Names, where: Callable[[int], str]) -> tuple[Tensor, np.ndarray]:
        """The matrix, and which rows have an empty cell."""
        used, first, codes = np.unique(labels.codes, return_index=True, return_inverse=True)
        cells = [labels.distinct[code] for code in used]
        empty = np.array([cell.lower() in _GAPS for cell in cells])
        if self.task == "regression":
            values = parse_numbers(pa.array(cells, pa.string()), "point")
            for place in np.flatnonzero(~np.isfinite(values)):
                if not is_missing(cells[place]):
                    raise InputError(f"{where(first[place])}: the label {quote(cells[place])} is not a finite number.")
            return torch.from_numpy(values[codes, None]), np.isnan(values)[codes]
        places = []
        for cell, row, is_empty in zip(cells, first, empty, strict=True):
            parts = [] if is_empty else [cell] if self.task == "classification" else _parted(cell, where(row))
            places.append([self._place(class_name(part), where(row)) for part in parts])
        table = torch.zeros(len(cells), len(self._places))
        for row, own in enumerate(places):
            if own := [place for place in own if place >= 0]:
                table[row, own] = 1
        if self.task == "multilabel":  # There, an empty cell says that no label applies.
            return table[codes], np.zeros(len(codes), dtype=bool)
        table = table if self._places else torch.zeros(len(cells), 1)
        return table.masked_fill_(~table.any(1, keepdim=True), torch.nan)[codes], empty[codes]

    def of_columns(self, values: np.ndarray, names: Sequence[str], where: Callable[[int], str]) -> Tensor:
        """From one column of numbers, or from a column of 0 and 1 for each label."""
        if self.task == "regression":
            return torch.from_numpy(values.astype(np.float64))
        for row, place in np.argwhere((values != 0) & (values != 1) & ~np.isnan(values))[:1]:
            raise InputError(f"{where(row)}: the label {quote(names[place])} is {values[row, place]:g}, not 0 or 1.")
        places = np.array([self._place(name, where(0)) for name in names])
        table = np.zeros((len(values), len(self._places)), dtype=np.float32)
        table[:, places[places >= 0]] = values[:, places >= 0]
        return torch.from_numpy(table)


def _parted(cell: str, where: str) -> list[str]:
    # The readers take 1,2 for a number with a decimal comma.
    if re.fullmatch(r"\d+\.\d+", cell):
        raise InputError(f"{where}: the label {quote(cell)} is a fraction. Part numbered labels by ; or |.")
    return [name for part in _SEPARATOR.split(cell) if (name := tidy(part.strip(" []'\"")))]
