"""Which decimal mark a file's numbers have, where ``--decimal`` does not say."""

from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedrf.data.formats.cells import readable_with
from fedrf.data.options import PublicOptions, ReadOptions
from fedrf.errors import InputError, quote

_SEPARATOR_OF_THOUSANDS = {"point": ",", "comma": "."}


def _holding(cells: pa.Array, marks: str) -> np.ndarray:
    return pc.match_substring_regex(cells, f"[{marks}]").fill_null(False).to_numpy(zero_copy_only=False)


class DecimalMark:
    """The first block with a point or a comma among its numbers decides for the file.

    A cell such as 2,5 proves a mark, and 3.125 reads both ways. Taking the wrong way multiplies it by 1,000, so a few
    proofs, which may be slips of the hand, never outweigh many such cells.

    Args:
        options: Under ``PublicOptions`` no block decides, and "auto" takes a point, with no commas between thousands.
        lone_point: What 3.125 is, for all that the format tells: "decimal", "likely decimal" or "unknown".
    """

    def __init__(self, path: Path, options: ReadOptions, lone_point: str) -> None:
        self.mark = options.decimal
        self._path = path
        self._lone_point = lone_point
        self._is_certain = options.decimal != "auto" or isinstance(options, PublicOptions)
        self._proofs = 0
        self._grouped = 0

    def watch(self, cells: pa.Array, columns: int) -> None:
        """Take in a block's cells, one column after another."""
        if self._is_certain or not _holding(cells, "," if self.mark == "point" else ".,").any():
            return
        with_point = readable_with(cells, "point")
        with_comma = readable_with(cells, "comma")
        if self._lone_point == "decimal":
            with_comma = with_comma & ~(with_point & _holding(cells, "."))
        proofs = {"point": with_point & ~with_comma, "comma": with_comma & ~with_point}
        doubtful = with_point & with_comma & _holding(cells, ".,")

        if self.mark == "auto" and (proofs["point"].any() or proofs["comma"].any()):
            has_real_numbers = self._lone_point == "decimal" and proofs["point"].any()
            self.mark = "point" if has_real_numbers or proofs["point"].sum() >= proofs["comma"].sum() else "comma"
        elif self.mark == "auto" and doubtful.any():
            if self._lone_point == "unknown":
                self._refuse(cells, doubtful)
            self.mark = "point"
        elif self.mark == "auto":
            return

        if self._lone_point == "decimal" and self.mark == "comma":
            if proofs["point"].any():
                self._refuse(cells, proofs["point"])
            return
        grouped = doubtful & _holding(cells, _SEPARATOR_OF_THOUSANDS[self.mark])
        self._proofs += int(proofs[self.mark].sum())
        self._grouped += int(grouped.sum())
        self._is_certain = bool((proofs[self.mark].reshape(columns, -1).mean(axis=1) > 1 / 2).any())
        if self._grouped > self._proofs and not self._is_certain:
            self._refuse(cells, grouped)

    def _refuse(self, cells: pa.Array, doubtful: np.ndarray) -> NoReturn:
        example = cells[int(doubtful.argmax())].as_py().strip()
        raise InputError(
            f"{self._path}: {quote(example)} may have a decimal mark or a thousands separator. "
            "Pass --decimal point or --decimal comma."
        )
