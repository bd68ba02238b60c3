"""Spreadsheets. A sheet is read whole, and then as the text that it would be saved as, titles and empty rows too."""

import csv
import io
from pathlib import Path

from fedrf.data.formats import layout
from fedrf.data.formats.delimited import DelimitedFile
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, listing, optional, reading


class ExcelFile(DelimitedFile):
    lone_point = "decimal"  # A cell that holds a number is written with one here, whatever the sheet shows.

    def __init__(self, path: Path, options: ReadOptions) -> None:
        calamine = optional("python_calamine", path)
        with reading(path, "a spreadsheet"), calamine.CalamineWorkbook.from_path(str(path)) as book:
            shown = [each.name for each in book.sheets_metadata if each.visible == calamine.SheetVisibleEnum.Visible]
            sheets = {name: book.get_sheet_by_name(name) for name in shown if name not in options.ignore}
            sheets = {name: sheet for name, sheet in sheets.items() if sheet.start is not None}
        if len(sheets) > 1:
            raise InputError(f"{path}: any of the sheets {listing(sheets)} could hold the data. --ignore the others.")

        def as_text(cell: object) -> object:
            if not isinstance(cell, float):
                return cell
            return repr(cell).removesuffix(".0").replace(".", "," if options.decimal == "comma" else ".")

        text = io.StringIO()
        for sheet in sheets.values():
            rows = sheet.to_python(skip_empty_area=False)  # Lines then have the numbers of the sheet's rows.
            lines = ([as_text(cell) for cell in row[sheet.start[1] :]] for row in rows)
            csv.writer(text, delimiter="\t").writerows(lines)
        self._content = text.getvalue()
        super().__init__(path, options)
        self.ignored |= set(shown) & set(options.ignore)

    def _open(self) -> io.StringIO:
        return io.StringIO(self._content, newline=None)

    def _split(self, lines: list[str], options: ReadOptions) -> layout.Split:
        return layout.split_at(lines, "\t")
