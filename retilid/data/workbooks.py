"""The cells of an xlsx workbook, as text."""

import io
import re
from pathlib import Path
from typing import Any
from zipfile import ZipFile

Grid = dict[int, list[str]]  # rows by their number in the spreadsheet, from 1
Cells = dict[tuple[int, int], Any]  # by row and column, from 1
UNCALCULATED = "\0"  # stands for a formula with no saved value; no cell can hold it


def read_workbook(path: Path) -> dict[str, Grid]:
    """The rows that hold something, of each sheet. Cells that are only formatted cost no memory."""
    from openpyxl import load_workbook

    file = io.BytesIO(path.read_bytes())
    typed = load_workbook(file, read_only=True, keep_links=False)
    calculated = load_workbook(file, read_only=True, keep_links=False, data_only=True)
    # XlsxWriter, and so pandas, saves 0 for every formula and asks the spreadsheet to calculate them.
    zero_is_a_stand_in = b'fullCalcOnLoad="1"' in ZipFile(file).read("xl/workbook.xml")

    grids = {}
    for sheet in typed.worksheets:
        cells = _filled_cells(sheet)
        texts = {place: str(cell.value) for place, cell in cells.items()}
        if formulas := [place for place, cell in cells.items() if cell.data_type == "f"]:
            results = _filled_cells(calculated[sheet.title])
            for place in formulas:
                result = results.get(place)
                if result is None or (zero_is_a_stand_in and result.value == 0):
                    texts[place] = UNCALCULATED
                else:
                    texts[place] = "" if result.value is None else str(result.value)
        _fill_merged(sheet, texts)
        grids[sheet.title] = _grid(texts)
    return grids


def _filled_cells(sheet: Any) -> Cells:
    """Those with a value. A formula whose result is the empty text has none, but has the type "str"."""
    sheet.reset_dimensions()  # the size that a sheet claims may be wrong
    return {
        (cell.row, cell.column): cell
        for row in sheet.iter_rows()
        for cell in row
        if cell.value is not None or cell.data_type == "str"
    }


def _fill_merged(sheet: Any, texts: Cells) -> None:
    """Repeat a patient or label that is written across several rows."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as xml:  # in read-only mode, openpyxl does not list merged cells
        ranges = re.findall(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""", xml.read())
    filled_rows = {row for row, _ in texts}
    for merged in ranges:
        column, first, _, last = range_boundaries(merged.decode())
        for row in filled_rows.intersection(range(first, last + 1)):
            texts[row, column] = texts.get((first, column), "")


def _grid(texts: Cells) -> Grid:
    """Rows of one length, without the rows and columns that are empty."""
    rows, columns = sorted({row for row, _ in texts}), sorted({column for _, column in texts})
    return {row: [texts.get((row, column), "") for column in columns] for row in rows}
