"""The rows of a label table, from CSV or xlsx as spreadsheets save them."""

import csv
import io
import re
from functools import partial
from pathlib import Path

import pandas as pd

from retilid.errors import RetilidError
from retilid.files import FORMULA, write_text

HEADINGS = {  # each column's names, best first; "file_name", "disease" and "patient_id" are OCTDL's
    "file": ["file", "filename", "filepath", "path", "image", "imagename"],
    "label": ["label", "class", "diagnosis", "disease"],
    "slice": ["slice"],
    "patient": ["patient", "patientid", "subject", "subjectid"],
    "split": ["split"],
}
SEPARATORS = {repr(mark): mark for mark in ",;\t|"}

Grid = list[list[str]]


def _csv_grids(path: Path) -> dict[str, Grid]:
    """The file under each separator that it might use."""
    from charset_normalizer import from_bytes

    text = from_bytes(path.read_bytes(), threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise RetilidError(f"{path} is not text. Save the table as CSV UTF-8 or as .xlsx.")
    return {name: _parse(str(text), mark) for name, mark in SEPARATORS.items()}


def _parse(text: str, mark: str) -> Grid:
    reader = partial(csv.reader, delimiter=mark, skipinitialspace=True)
    grid = list(reader(io.StringIO(text, None)))
    spanning = [number for number, row in enumerate(grid, 1) if "\n" in "".join(row)]
    if spanning and any(map(_columns, grid)):
        try:  # a note may span lines, but a stray quote would swallow the rows after it
            list(reader(io.StringIO(text, None), strict=True))
        except csv.Error as error:
            raise csv.Error(f"a quote is left open, in row {spanning[-1]} or before") from error
    return grid


def _workbook_grids(path: Path) -> dict[str, Grid]:
    from openpyxl import load_workbook

    grids = {}
    for sheet in load_workbook(io.BytesIO(path.read_bytes()), data_only=True).worksheets:
        grid = [["" if value is None else str(value) for value in row] for row in sheet.values]
        for merged in sheet.merged_cells.ranges:  # one patient or label written across several rows
            for row in grid[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
        grids[f"sheet {sheet.title!r}"] = grid
    return grids


def _columns(row: list[str]) -> dict[str, list[int]]:
    """Where each column is, if this row is the header."""
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in row]
    best = {column: next(filter(names.__contains__, known), None) for column, known in HEADINGS.items()}
    found = {column: [i for i, name in enumerate(names) if name == best[column]] for column in best}
    return {column: at for column, at in found.items() if at} if found["file"] and found["label"] else {}


def _clean(cell: str) -> str:
    """Without stray spaces, or the apostrophe or ="..." that protects text from a spreadsheet."""
    return re.sub(r"""^'(?=[=+\-@'])|^="(.*)"$""", r"\1", cell.strip().strip("\u200b\ufeff"))


def _find_table(path: Path) -> tuple[str, Grid, int]:
    """The separator or sheet that holds the label table, all its cells, and the place of its header."""
    if not path.is_file():
        raise RetilidError(f"There is no label table {path}. Check the path.")
    try:
        grids = _workbook_grids(path) if path.suffix.lower() in (".xlsx", ".xlsm") else _csv_grids(path)
    except (RetilidError, OSError):
        raise
    except Exception as error:  # openpyxl raises many unrelated types
        raise RetilidError(
            f"Cannot read {path}: {error}. Mend it, or save it again as CSV UTF-8 or .xlsx."
        ) from error
    starts = {
        name: next((i for i, r in enumerate(grid) if _columns(r)), None) for name, grid in grids.items()
    }
    tables = {name: start for name, start in starts.items() if start is not None}
    if not tables:
        raise RetilidError(f"{path} has no header row with the columns file and label. Add one.")
    if len(tables) > 1:
        raise RetilidError(f"{path} has a label table in {' and in '.join(tables)}. Keep one.")
    ((name, start),) = tables.items()
    return name, grids[name], start


def read_table(path: Path) -> pd.DataFrame:
    """Columns file, label, slice, patient and split as text, indexed by row number in the spreadsheet."""
    _, grid, start = _find_table(path)
    return _rows(path, grid, start)


def _rows(path: Path, grid: Grid, start: int) -> pd.DataFrame:
    header, rows = grid[start], {}
    columns = _columns(header)
    if twice := [column for column, at in columns.items() if len(at) > 1]:
        raise RetilidError(f"{path}, row {start + 1}: two columns are named {twice[0]}. Keep one.")
    for number, row in enumerate(grid[start + 1 :], start + 2):
        cells = {column: _clean(row[at]) if at < len(row) else "" for column, (at,) in columns.items()}
        if "".join(row[len(header) :]).strip():
            raise RetilidError(f"{path}, row {number}: it has more cells than the header. Check its quotes.")
        if any("\n" in cell for cell in cells.values()):
            raise RetilidError(f"{path}, row {number}: a cell has a line break. Remove it.")
        if any(cells.values()) and row != header:
            rows[number] = cells
    if not rows:
        raise RetilidError(f"{path} has no rows under its header. Add a row for each labelled scan.")
    return pd.DataFrame(list(rows.values()), list(rows), list(HEADINGS), dtype=object).fillna("").astype(str)


def write_label(path: Path, file: str, slice: str, label: str) -> None:
    """Set the label of one scan in a CSV table as it now stands. Every other cell stays as it is."""
    name, grid, start = _find_table(path)
    rows = _rows(path, grid, start)
    if not len(numbers := rows.index[(rows["file"] == file) & (rows["slice"] == slice)]):
        raise RetilidError(f"{path} no longer has a row for {file}. Open the table again.")
    (at,) = _columns(grid[start])["label"]
    for number in numbers:
        row = grid[number - 1]
        row += [""] * (at + 1 - len(row))
        row[at] = re.sub(FORMULA, r"'\1", label)
    text = io.StringIO()
    csv.writer(text, delimiter=SEPARATORS[name], lineterminator="\n").writerows(grid)
    write_text(text.getvalue(), path)
