"""A widget for labelling the scans of a table, which it saves at every click."""

import html
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import monotonic

import ipywidgets as widgets
import pandas as pd

from retilid.course.guide import Guide
from retilid.data.labels import scans_named
from retilid.data.scans import Scans
from retilid.data.sheets import Table, open_table, put_after, read_table, write_labels
from retilid.errors import RetilidError, explained
from retilid.views.scans import data_uri

WIDTH = 760
DOUBLE_CLICK = (
    0.5  # seconds; a click so soon after the last was not meant for the scan that has just appeared
)


class Labeller(widgets.VBox):
    """One scan at a time, with a button for each class. It opens at the first row that has no label.

    The table on disk is the only record, and is read again at every click. So nothing is lost with the
    kernel, and edits made in a spreadsheet are kept. A `guide` chooses the next scan again after each new
    label. That scan gets the next row, and no row is ever removed.
    """

    def __init__(
        self, scans: Scans, table: str | Path, classes: Sequence[str], guide: Guide | None = None
    ) -> None:
        self.scans, self.path = scans, Path(table).expanduser().resolve()
        self.guide, self.outlook = guide, ""
        if self.path.suffix.lower() != ".csv":
            raise RetilidError(f"The labeller saves to a .csv file, not {self.path}. Save the table as one.")
        self.table = read_table(self.path)
        self.rows = self._rows_of(self.table)
        self.position = int(self.table["label"].eq("").to_numpy().argmax())
        self.ready_at = 0.0

        self.status, self.picture = widgets.HTML(), widgets.HTML()
        names = filter(None, dict.fromkeys([*classes, *self.table["label"]]))
        self.buttons = {name: _button(name, partial(self._click_class, name)) for name in names}
        self.moves = {
            "Back": _button("Back", partial(self.move, -1)),
            "Skip": _button("Skip", partial(self.move, 1)),
            "Clear": _button("Clear label", partial(self.label, "")),
        }
        bars = [
            widgets.HBox(list(group.values()), layout={"flex_flow": "row wrap"})
            for group in (self.buttons, self.moves)
        ]
        super().__init__([*bars, self.status, self.picture])
        self._show()

    def label(self, name: str) -> None:
        """Label the scan on show and go on, unless its label has changed on disk since it was shown."""
        is_new = False
        with self._reporting("Not saved."):
            shown = self.table["label"].iloc[self.position]
            saved = self._reload()
            current = self.table["label"].iloc[self.position]
            if current not in (shown, name):
                raise RetilidError(f"The table now has {current!r} for this scan. Click again to replace it.")
            numbers = self.table.index[[row == self.rows[self.position] for row in self.rows]]
            write_labels(saved, dict.fromkeys(numbers, name))
            self.table.loc[numbers, "label"] = name
            is_new = bool(name and not shown)
            if name and shown:  # going over earlier labels
                self.position = min(self.position + 1, len(self.table) - 1)
        if is_new:
            with self._reporting("Saved, but no new scan was chosen."):
                if self.guide:
                    self._follow(self.guide)
                self.position += int(self.table["label"].iloc[self.position :].eq("").to_numpy().argmax())

    def move(self, step: int) -> None:
        with self._reporting("Not moved."):
            self._reload()
            self.position = min(max(self.position + step, 0), len(self.table) - 1)

    def _click_class(self, name: str) -> None:
        if monotonic() >= self.ready_at:
            self.label(name)
            self.ready_at = monotonic() + DOUBLE_CLICK

    def _follow(self, guide: Guide) -> None:
        """Put the guide's choice in the next row, until the table has as many labels as it wants."""
        row, accuracy = guide.advise(skipped=self.rows[: self.position])
        self.outlook = f" A rough guess so far: {accuracy:.0%} of the scans right." if accuracy else ""
        saved = self._reload()
        if self.table["label"].ne("").sum() >= guide.count:
            self.outlook += f" That makes the {guide.count} labels wanted. Other rows are spare."
        elif row is not None:
            numbers = dict(zip(self.rows, self.table.index, strict=True))
            cells = {column: self.scans.table[column][row] for column in ("file", "slice")}
            put_after(saved, self.table.index[self.position], numbers.get(row, cells))
            self._reload()

    def _rows_of(self, given: pd.DataFrame) -> list[int]:
        """For each row of the label table, the row in `scans` of the one scan that it names."""
        named = scans_named(self.scans.table, given, self.path)
        for number, rows in named.items():
            if len(rows) > 1:
                raise RetilidError(
                    f"Row {number} stands for {len(rows)} scans. Give each its own row and slice."
                )
        return [row for (row,) in named.values()]

    def _reload(self) -> Table:
        """Take up the table as it now stands, and stay with the scan on show, wherever its row has gone."""
        saved, scan = open_table(self.path), self.rows[self.position]
        if saved.rows[["file", "slice"]].equals(self.table[["file", "slice"]]):
            self.table = saved.rows
            return saved
        self.table, self.rows = saved.rows, self._rows_of(saved.rows)
        if scan not in self.rows:
            self.position = min(self.position, len(self.rows) - 1)
            raise RetilidError("The table no longer has a row for that scan. Here is another.")
        self.position = self.rows.index(scan)
        return saved

    @contextmanager
    def _reporting(self, failure: str) -> Iterator[None]:
        """Show the outcome of a click. An error raised in a callback would show only in a log."""
        warning = ""
        try:
            yield
        except (RetilidError, OSError) as error:
            warning = f"<b>{failure}</b> {html.escape(explained(error) or str(error))}<br>"
        self._show(warning)

    def _show(self, warning: str = "") -> None:
        row, done = self.table.iloc[self.position], int(self.table["label"].ne("").sum())
        for name, button in self.buttons.items():
            button.button_style = "primary" if name == row["label"] else ""
        where = f"{row['file']}, slice {row['slice']}" if row["slice"] else row["file"]
        if row["label"]:
            where += f", labelled {row['label']}"
        source = data_uri(self.scans.read(self.rows[self.position]), WIDTH, quality=95)
        self.picture.value = f'<img src="{source}" alt="The scan to label" style="max-height: 70vh">'
        self.status.value = warning + html.escape(
            f"Scan {self.position + 1} of {len(self.table)}: {where}. "
            f"{'All' if done == len(self.table) else done} labelled and saved in {self.path.name}."
            + self.outlook
        )


def _button(text: str, act: partial[None]) -> widgets.Button:
    button = widgets.Button(description=text, layout={"width": "auto", "min_width": "110px"})
    button.on_click(lambda _: act())
    return button
