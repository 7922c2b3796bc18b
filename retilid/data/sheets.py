"""The rows of a label table, from CSV or xlsx as spreadsheets save them."""

import csv
import io
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from retilid.data.headings import HEADINGS, choose_columns, is_header, plain
from retilid.data.workbooks import UNCALCULATED, Grid, read_workbook
from retilid.errors import RetilidError
from retilid.files import FORMULA, atomic

SEPARATORS = ",;\t|"
# Every file that is not Unicode is read as this. Only its ASCII is then certain: the same bytes are é in
# Paris and й in Kyiv, and a few labels are too little text for any library to tell which.
LEGACY = "cp1252"
SAVE_AS_UTF8 = "Save the table as CSV UTF-8 or as .xlsx."


@dataclass(frozen=True)
class Sheet:
    """A sheet of a workbook, or a CSV file under one separator."""

    name: str
    grid: Grid
    separator: str = ","
    encoding: str = "utf_8"

    def is_legible(self, text: str) -> bool:
        return self.encoding != LEGACY or text.isascii()


@dataclass(frozen=True)
class Table:
    """`rows` has the columns of HEADINGS as text, and is indexed by row number in the spreadsheet."""

    path: Path
    sheet: Sheet
    header: list[str]
    columns: dict[str, int]  # the place in the header of each column that is used
    rows: pd.DataFrame

    @property
    def note(self) -> str:
        """Which columns were used, and which were not."""
        headings = [repr(text) if self.sheet.is_legible(text) else "one not in UTF-8" for text in self.header]
        used = [
            column if plain(self.header[place]) == column else f"{headings[place]} as {column}"
            for column, place in self.columns.items()
        ]
        unused = [
            place for place, text in enumerate(self.header) if text and place not in self.columns.values()
        ]
        ignored = ", ".join(headings[place] for place in unused) or "none"
        return f"Columns of {self.path.name} used: {', '.join(used)}. Ignored: {ignored}."


def _csv_sheets(path: Path) -> list[Sheet]:
    """The file under each separator that it might use."""
    from charset_normalizer import from_bytes

    text = from_bytes(path.read_bytes(), threshold=1, cp_isolation=["utf_8", "utf_16", LEGACY]).best()
    if text is None:
        raise RetilidError(f"{path} is not UTF-8 text. {SAVE_AS_UTF8}")
    encoding = "utf_8_sig" if text.encoding == "utf_8" and text.bom else text.encoding
    lines = io.StringIO(str(text), None).readlines()
    while lines and not lines[-1].strip(SEPARATORS + "\n"):  # a spreadsheet may save a million empty rows
        lines.pop()
    return [Sheet(repr(mark), _parse(lines, mark), mark, encoding) for mark in SEPARATORS]


def _parse(lines: list[str], mark: str) -> Grid:
    reader = partial(csv.reader, delimiter=mark, skipinitialspace=True)
    grid = dict(enumerate(reader(lines), 1))
    spanning = [number for number, row in grid.items() if "\n" in "".join(row)]
    if spanning and any(map(is_header, grid.values())):
        try:  # a note may span lines, but a stray quote would swallow the rows after it
            list(reader(lines, strict=True))
        except csv.Error as error:
            raise csv.Error(f"a quote is left open, in row {spanning[-1]} or before") from error
    return grid


def _clean(cell: str) -> str:
    """Without stray spaces, or the apostrophe or ="..." that protects text from a spreadsheet."""
    return re.sub(r"""^'(?=[=+\-@'])|^="(.*)"$""", r"\1", cell.strip().strip("\u200b\ufeff"))


def _find_header(path: Path) -> tuple[Sheet, int]:
    """The sheet or separator that holds the label table, and the number of its header row."""
    if not path.is_file():
        raise RetilidError(f"There is no label table {path}. Check the path.")
    try:
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            sheets = [Sheet(f"sheet {title!r}", grid) for title, grid in read_workbook(path).items()]
        else:
            sheets = _csv_sheets(path)
    except RetilidError, OSError:
        raise
    except Exception as error:  # openpyxl raises many unrelated types
        raise RetilidError(
            f"Cannot read {path}: {error}. Mend it, or save it again as CSV UTF-8 or .xlsx."
        ) from error
    found = []
    for sheet in sheets:
        if start := next((number for number, row in sheet.grid.items() if is_header(row)), None):
            found.append((sheet, start))
    if not found:
        raise RetilidError(f"{path} has no header row with the columns file and label. Add one.")
    if len(found) > 1:
        names = " and in ".join(sheet.name for sheet, _ in found)
        raise RetilidError(f"{path} has a label table in {names}. Keep one.")
    return found[0]


def _fault(sheet: Sheet, column: str, cell: str) -> str | None:
    if "\n" in cell:
        return "a cell has a line break. Remove it."
    if cell == UNCALCULATED:
        return f"the {column} is a formula with no saved value. Open the table in a spreadsheet and save it."
    if column != "file" and not sheet.is_legible(cell):  # a misread path matches no scan, and is named then
        return f"the file is not UTF-8, so the letters of this {column} cannot be told. {SAVE_AS_UTF8}"
    return None


def open_table(path: Path) -> Table:
    sheet, start = _find_header(path)
    header, body = [_clean(cell) for cell in sheet.grid[start]], {}
    for number, row in sheet.grid.items():
        if number <= start or not any(row) or row == sheet.grid[start]:
            continue
        if "".join(row[len(header) :]).strip():
            raise RetilidError(f"{path}, row {number}: it has more cells than the header. Check its quotes.")
        body[number] = [_clean(cell) for cell in row] + [""] * (len(header) - len(row))

    columns, names = choose_columns(header, list(body.values())), [plain(heading) for heading in header]
    for column, place in columns.items():
        if names.count(names[place]) > 1:
            raise RetilidError(f"{path}, row {start}: two columns are named {column}. Keep one.")
    rows = {}
    for number, row in body.items():
        cells = {column: row[place] for column, place in columns.items()}
        for column, cell in cells.items():
            if fault := _fault(sheet, column, cell):
                raise RetilidError(f"{path}, row {number}: {fault}")
        if any(cells.values()):
            rows[number] = cells
    if not rows:
        raise RetilidError(f"{path} has no rows under its header. Add a row for each labelled scan.")
    frame = pd.DataFrame(list(rows.values()), list(rows), list(HEADINGS), dtype=object)
    return Table(path, sheet, header, columns, frame.fillna("").astype(str))


def read_table(path: Path) -> pd.DataFrame:
    return open_table(path).rows


def write_labels(table: Table, labels: dict[int, str]) -> None:
    """Save a CSV table with new labels in the rows of these numbers. Other cells and the encoding stay."""
    grid, place = dict(table.sheet.grid), table.columns["label"]
    for number, label in labels.items():
        if not table.sheet.is_legible(label):
            raise RetilidError(f"{table.path} cannot hold {label!r}. Save it as CSV UTF-8.")
        grid[number] = grid[number] + [""] * (place + 1 - len(grid[number]))
        grid[number][place] = _as_text(label)
    _write_rows(table, list(grid.values()))


def put_after(table: Table, number: int, row: int | dict[str, str]) -> None:
    """Save a CSV table with a row moved, or a new one of these cells added, after the row of this number."""
    grid = dict(table.sheet.grid)
    if isinstance(row, dict):
        cells = [""] * len(table.header)
        for column, text in row.items():
            if not text:
                continue
            if column not in table.columns or not table.sheet.is_legible(text):
                raise RetilidError(
                    f"{table.path} cannot hold {text!r}. Save it as CSV UTF-8, with a {column} column."
                )
            cells[table.columns[column]] = _as_text(text)
    else:
        cells = grid.pop(row)
    rows = list(grid.values())
    rows.insert(list(grid).index(number) + 1, cells)
    _write_rows(table, rows)


def _as_text(cell: str) -> str:
    """So that a spreadsheet does not run it."""
    return re.sub(FORMULA, r"'\1", cell)


def _write_rows(table: Table, rows: list[list[str]]) -> None:
    with atomic(table.path) as draft, draft.open("w", encoding=table.sheet.encoding, newline="") as file:
        csv.writer(file, delimiter=table.sheet.separator, lineterminator="\n").writerows(rows)
