"""A widget for labelling the scans of a table, which it saves at every click."""

import html
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import ipywidgets as widgets

from retilid.data.labels import rows_of
from retilid.data.scans import Scans
from retilid.data.sheets import read_table, write_label
from retilid.errors import RetilidError, explained
from retilid.views.scans import data_uri

WIDTH = 760


class Labeller(widgets.VBox):
    """One scan at a time, with a button for each class. It opens at the first row that has no label.

    The table on disk is the only record, so nothing is lost with the kernel, and edits made there are kept.
    """

    def __init__(self, scans: Scans, table: str | Path, classes: Sequence[str]) -> None:
        self.scans, self.path = scans, Path(table).expanduser().resolve()
        if self.path.suffix.lower() != ".csv":
            raise RetilidError(f"The labeller saves to a .csv file, not {self.path}. Save the table as one.")
        self.table = read_table(self.path)
        self.rows = rows_of(scans.table, self.table)
        self.position = int(self.table["label"].eq("").to_numpy().argmax())

        self.status, self.picture = widgets.HTML(), widgets.HTML()
        names = filter(None, dict.fromkeys([*classes, *self.table["label"]]))
        self.buttons = {name: _button(name, partial(self.label, name)) for name in names}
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
        self.move(0)

    def label(self, name: str) -> None:
        row = self.table.iloc[self.position]
        try:
            write_label(self.path, row["file"], row["slice"], name)
        except (RetilidError, OSError) as error:  # raised in a callback, it would show only in a log
            self.status.value = f"<b>Not saved.</b> {html.escape(explained(error) or str(error))}"
            return
        self.table.loc[row.name, "label"] = name
        self.move(1 if name else 0)

    def move(self, step: int) -> None:
        self.position = min(max(self.position + step, 0), len(self.table) - 1)
        row, done = self.table.iloc[self.position], int(self.table["label"].ne("").sum())
        for name, button in self.buttons.items():
            button.button_style = "primary" if name == row["label"] else ""
        where = row["file"] + f", slice {row['slice']}" * bool(row["slice"])
        self.status.value = html.escape(
            f"Scan {self.position + 1} of {len(self.table)}: {where}. "
            f"{'All' if done == len(self.table) else done} labelled and saved in {self.path.name}."
        )
        source = data_uri(self.scans.read(self.rows[self.position]), WIDTH, quality=95)
        self.picture.value = f'<img src="{source}" alt="The scan to label" style="max-height: 70vh">'


def _button(text: str, act: partial[None]) -> widgets.Button:
    button = widgets.Button(description=text, layout={"width": "auto", "min_width": "110px"})
    button.on_click(lambda _: act())
    return button
