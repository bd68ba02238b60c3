"""Spreadsheets. A sheet is read whole, and then as the text that it would be saved as, titles and empty rows too."""

import csv
import io
from pathlib import Path

from fedrf.data.formats import layout
from fedrf.data.formats.delimited import DelimitedFile
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, listing, optional, reading


def only_sheet(path: Path, options: ReadOptions) -> tuple[list[list[str]], int, list[str]]:
    """The rows of the one sheet that has cells, as text; its first column in use; and the names of all the sheets."""
    calamine = optional("python_calamine", path)
    with reading(path, "a spreadsheet"), calamine.CalamineWorkbook.from_path(str(path)) as book:
        shown = [each.name for each in book.sheets_metadata if each.visible == calamine.SheetVisibleEnum.Visible]
        sheets = {name: book.get_sheet_by_name(name) for name in shown if name not in options.ignore}
        sheets = {name: sheet for name, sheet in sheets.items() if sheet.start is not None}
    if len(sheets) > 1:
        raise InputError(f"{path}: any of the sheets {listing(sheets)} could hold the data. --ignore the others.")
    if not sheets:
        return [], 0, shown

    def as_text(cell: object) -> str:
        if not isinstance(cell, float):
            return str(cell)
        return repr(cell).removesuffix(".0").replace(".", "," if options.decimal == "comma" else ".")

    (sheet,) = sheets.values()
    rows = sheet.to_python(skip_empty_area=False)  # Lines then have the numbers of the sheet's rows.
    return [list(map(as_text, row)) for row in rows], sheet.start[1], shown


class ExcelFile(DelimitedFile):
    lone_point = "decimal"  # A cell that holds a number is written with one here, whatever the sheet shows.

    def __init__(self, path: Path, options: ReadOptions) -> None:
        rows, first_column, sheets = only_sheet(path, options)
        text = io.StringIO()
        csv.writer(text, delimiter="\t").writerows(row[first_column:] for row in rows)
        self._content = text.getvalue()
        super().__init__(path, options)
        self.ignored |= set(sheets) & set(options.ignore)

    def _open(self) -> io.StringIO:
        return io.StringIO(self._content, newline=None)

    def _split(self, lines: list[str], options: ReadOptions) -> layout.Split:
        return layout.split_at(lines, "\t")
