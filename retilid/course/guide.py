"""Choosing the next scan again after every label, for the labelling widget."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from retilid.analysis.selection import choose, expected_accuracy
from retilid.data.scans import Scans
from retilid.runs import Run
from retilid.runs.suggest import candidates


@dataclass(frozen=True)
class Guide:
    """It reads the labels of all `tables` anew each time. `count` is how many labels are wanted."""

    run: Run
    scans: Scans
    tables: list[Path]
    count: int

    def advise(self, skipped: list[int]) -> tuple[int | None, float | None]:
        """The row of the scan to label next, and the accuracy to expect so far. Either may be None."""
        rows, labels = candidates(self.run, self.scans, self.tables)
        on_offer = (labels >= 0) | ~np.isin(rows, skipped)
        rows, labels = rows[on_offer], labels[on_offer]
        if (labels >= 0).all():
            return None, None
        features, groups = self.run.features()[rows], self.run.partition.groups[rows]
        return int(rows[choose(features, labels, 1)[0]]), expected_accuracy(features, labels, groups)
