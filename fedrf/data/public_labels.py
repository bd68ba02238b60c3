"""Labels under ``PublicOptions``: each is read by itself, and one that is of no use is no label."""

import numpy as np

from fedrf.data.checks.cells import Gaps
from fedrf.data.formats.blocks import Names, Numbers
from fedrf.data.formats.cells import class_key, class_name
from fedrf.data.labels import GAPS, NO_CLASS, Labels, UnclearList, Where


class PublicLabels(Labels):
    """``names`` stay the classes that were given. ``counts`` has every name that occurs, as its own row spells it."""

    def _known_place(self, name: str) -> int:
        return self._places.get(name, self._places.get(class_key(name), NO_CLASS))

    def _classes(self, labels: Names, where: Where) -> np.ndarray:
        places = []
        for cell, count in labels.counts().items():
            name = class_name(self._names_of_codes.get(cell, cell))
            is_code = bool(self._codes_for_gaps & {class_key(cell), class_key(name)})
            if is_code or (name.lower() in GAPS and name not in self._places):
                places.append(NO_CLASS)
                continue
            places.append(place := self._known_place(name))
            self.counts[name if place == NO_CLASS else self.names[place]] += count
        return np.array(places, dtype=np.int64)[labels.codes]

    def _values(self, labels: Numbers, where: Where) -> np.ndarray:
        values = Gaps(fills=True, refuses=False).checked(labels, where, "").astype(np.float64)
        values = self._without_codes(values)
        return np.where(np.isin(values, (0, 1)), values, np.nan) if self._task == "multilabel" else values

    def _lists(self, labels: Names, where: Where) -> np.ndarray:
        table = np.zeros((len(labels.distinct), len(self.names)), dtype=np.float32)
        for row, (cell, count) in zip(table, labels.counts().items(), strict=True):
            try:
                names = None if class_key(cell) in self._codes_for_gaps else self._listed(cell)
            except UnclearList:
                names = None
            if names is None:
                row[:] = np.nan
                continue
            for name in set(names):
                if (place := self._known_place(name)) != NO_CLASS:
                    row[place] = 1
                self.counts[name if place == NO_CLASS else self.names[place]] += count
        return table[labels.codes]
