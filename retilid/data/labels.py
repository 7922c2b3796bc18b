"""Matching the rows of a label table to scans."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import pandas as pd

from retilid.data.headings import is_nobody
from retilid.data.layouts import SPLITS, UNLABELLED_FOLDERS, folded, one_spelling
from retilid.data.sheets import open_table
from retilid.errors import RetilidError, check_choice

MOST_NAMED = 10  # faulty rows in one message
NO_LABEL = [*UNLABELLED_FOLDERS, "n/a", "?"]  # what people write for an empty cell; "NA" could be a class
LIST_MARK = r"[;|]"  # no class has one in its name
JOINER = r"(?i)[,+/&]|\b(?:and|with)\b"  # as in "CNV, DME", but also in "AMD, wet"
ONE_LABEL = "one label a scan is the limit"

Rows = tuple[int, ...]
Check = Callable[[str, dict[str, str], Rows], None]  # of a row's number, its cells and its scans


def _parts(path: str) -> tuple[str, ...]:
    return tuple(
        part.strip() for part in re.split(r"[\\/]", path.strip('"')) if part.strip() not in ("", ".")
    )


class Finder:
    """The scans that a path stands for, as a table writes it: in part, in full, or without its suffix."""

    def __init__(self, files: Iterable[str]) -> None:
        self.rows: dict[tuple[str, ...], list[int]] = defaultdict(list)  # of each file and folder
        self.files = set()
        for row, file in enumerate(files):
            parts = tuple(file.split("/"))
            self.files.add(parts)
            for depth in range(len(parts)):
                self.rows[parts[: depth + 1]].append(row)
        self.endings: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
        for parts in self.rows:
            *folders, name = map(folded, parts)
            stem = name.rpartition(".")[0]
            bare = stem.lstrip("0") or "0" if stem.isdigit() else stem  # spreadsheets turn 007 into 7
            for spelling in {name, stem, bare} - {""}:
                for start in range(len(parts)):
                    self.endings[*folders[start:], spelling].append(parts)

    def find(self, path: str) -> list[int]:
        if (parts := _parts(path)) in self.files:
            return self.rows[parts]
        key = tuple(map(folded, parts))
        for start in range(len(key)):  # a longer path, as from another computer, must end in a whole one here
            matches = [
                m for m in self.endings.get(key[start:], []) if start == 0 or len(m) == len(key) - start
            ]
            if parts in matches and all(m not in self.files for m in matches):  # a folder's whole path
                return self.rows[parts]
            if len(matches) > 1:
                first, second, *_ = map("/".join, matches)
                raise RetilidError(f"{path!r} could be {first} or {second}; write its whole path")
            if matches:
                return self.rows[matches[0]]
        if not path:
            raise RetilidError("it names no file")
        hint = "" if path.isascii() else " (if its letters look wrong, save the table as CSV UTF-8)"
        raise RetilidError(f"no scan matches {path!r}{hint}")


def _scans_of(row: dict[str, str], finder: Finder, slices: list[str]) -> Rows:
    scans = finder.find(row["file"])
    if errors := [cell for cell in row.values() if re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", cell)]:
        raise RetilidError(f"{errors[0]} is a spreadsheet error")
    if row["split"]:
        check_choice("split", row["split"].lower(), SPLITS)
    if row["slice"]:
        wanted = re.sub(r"^0+(?=\d)|[.,]0+$", "", row["slice"])
        chosen = [scan for scan in scans if (slices[scan] or "0") == wanted]
        if not chosen:
            last = slices[scans[-1]] or 0
            raise RetilidError(f"{row['file']!r} has no slice {row['slice']}; they run from 0 to {last}")
        scans = chosen
    return tuple(scans)


def scans_named(
    table: pd.DataFrame, given: pd.DataFrame, source: Path | str, check: Check | None = None
) -> dict[int, Rows]:
    """For each row number of a label table, the rows in `table` of the scans that it names.

    `check` may find further faults in a row. All faulty rows are named together, with their `source`.
    """
    finder, slices, named, faults = Finder(table["file"]), table["slice"].tolist(), {}, []
    for number, row in given.to_dict("index").items():
        try:
            named[number] = _scans_of(row, finder, slices)
            if check:
                check(number, row, named[number])
        except RetilidError as error:
            faults.append(f"Row {number}: {str(error).rstrip('.')}.".replace("?.", "?"))
    if faults:
        more = f" And {len(faults) - MOST_NAMED:,} more." if len(faults) > MOST_NAMED else ""
        listed = " ".join(faults[:MOST_NAMED])
        raise RetilidError(f"Correct {len(faults):,} row(s) of {source}. {listed}{more}")
    return named


def _is_several(label: str, classes: set[str]) -> bool:
    """Whether a label is a list, or joins two of the other, folded `classes`."""
    parts = {folded(part).strip("[]()'\" ") for part in re.split(JOINER, label)}
    words = set(folded(label).split())
    joins_classes = len(parts & classes) > 1 or (len(words) > 1 and words <= classes)
    return joins_classes or bool(re.search(LIST_MARK, label))


def apply_labels(
    table: pd.DataFrame, paths: list[Path], classes: Collection[str] = ()
) -> tuple[pd.DataFrame, list[str]]:
    """`table` with the files' labels and no others, and with their patients and splits where they give them.

    Labels take the spelling of the known `classes`. A slice's row overrides its volume's. The notes say how
    the files were understood.
    """
    files, sources = table["file"].tolist(), [open_table(path) for path in paths]
    given = pd.concat(
        [source.rows.add_suffix(f" of {source.path}" if len(paths) > 1 else "", 0) for source in sources]
    )
    given["label"] = one_spelling(given["label"], classes).mask(given["label"].str.lower().isin(NO_LABEL), "")
    given["patient"] = one_spelling(given["patient"]).mask(given["patient"].map(is_nobody), "")
    new_classes = sorted(set(given["label"]) - {"", *classes})
    known = {folded(name) for name in [*classes, *new_classes]}
    several = {name for name in new_classes if _is_several(name, known)}
    outside: dict[Rows, tuple[str, str]] = {}  # scans: (path from another computer, row)
    claims: dict[tuple[Rows, str], tuple[str, str]] = {}  # (scans, column): (value, row)

    def claim(number: str, row: dict[str, str], scans: Rows) -> None:
        if row["label"] in several:
            raise RetilidError(
                f"{row['label']!r} is several labels, and {ONE_LABEL}; keep the main one, "
                "or make them one class by joining them with _"
            )
        parts = _parts(row["file"])
        if len(parts) > files[scans[0]].count("/") + 1:
            written, earlier = outside.setdefault(scans, (folded("/".join(parts)), number))
            if written != folded("/".join(parts)):
                raise RetilidError(f"{row['file']!r} and row {earlier} differ, yet match the same scan")
        row["split"] = SPLITS.get(row["split"].lower(), "")
        for column in filter(row.get, ("label", "patient", "split")):
            value, earlier = claims.setdefault((scans, column), (row[column], number))
            if value != row[column]:
                raise RetilidError(
                    f"{row['file']!r} has the {column} {row[column]!r}, but {value!r} in row {earlier}"
                )

    scans_named(table, given, " and ".join(map(str, paths)), claim)
    columns = table.assign(label="")[["label", "patient", "split"]].to_dict("list")
    for (scans, column), (value, _) in sorted(claims.items(), key=lambda claim: -len(claim[0][0])):
        for scan in scans:
            columns[column][scan] = value
    notes = [source.note for source in sources]
    if joined := [repr(name) for name in new_classes if re.search(JOINER, name)]:
        notes.append(f"Each of these is one class, as {ONE_LABEL}: {', '.join(joined[:MOST_NAMED])}.")
    return table.assign(**columns), notes
