"""A data set as a table of scans, labels and patients."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from retilid.config import Config
from retilid.data import phantoms, public
from retilid.data.cache import scans_entry
from retilid.data.catalogue import catalogue, check_readable, notes_on
from retilid.data.finding import find_files
from retilid.data.formats import read_scan
from retilid.data.groups import find_groups, is_inferred, link
from retilid.data.images import cached_images
from retilid.data.labels import apply_labels
from retilid.data.layouts import places
from retilid.data.pages import bscan
from retilid.data.patients import identify, reconsider
from retilid.data.splits import Split, classes_of
from retilid.errors import RetilidError
from retilid.files import Paths, as_paths


def digest(table: pd.DataFrame) -> str:
    return hashlib.sha256(table.to_json().encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class Scans:
    """`table` has a row a scan. Its text columns are "" where the data do not say.

    `file` is relative to `folder`, and `slice` counts within it. `label`, `patient`, `volume` and `split` are
    as given, and `inferred` is the patient that names suggest where nothing states one.
    Near-identical scans share a `copy` number, and a `group` must not be split. `flag` and
    `problem` mark what is no B-scan or cannot be read; a `stray` is a photograph among the B-scans.
    """

    name: str
    source: str | None  # what `load_scans` takes to find them again
    folder: Path
    table: pd.DataFrame
    simulated: bool
    cache: Path
    from_table: bool = False  # the labels are a table's, not the folders'
    notes: tuple[str, ...] = ()  # what was passed over in reading the folder and the tables

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return "\n".join([f"{self.title}: {len(self):,} scans", *self.notes])

    @property
    def own_data(self) -> bool:
        """False for the built-in phantoms."""
        return self.source is not None

    @property
    def title(self) -> str:
        """The name for a figure or a result, which owns up to simulated scans."""
        return f"{self.name} (simulated)" if self.simulated else self.name

    @property
    def paths(self) -> list[Path]:
        return [self.folder / file for file in self.table["file"]]

    @property
    def classes(self) -> list[str]:
        return classes_of(self.table["label"])

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any file's name or contents, and not with the folder's location."""
        return digest(self.table[["file", "digest"]])

    @property
    def labelling(self) -> str | None:
        """Changes with what a label table says, and not with how it was saved or with what is inferred.

        None without a table.
        """
        if not self.from_table:
            return None
        return digest(self.table.assign(patient=self.table["stated"])[["label", "patient", "split"]])

    def labelled(self, labels: Paths) -> Scans:
        """The same scans with the labels of one or more CSV or xlsx tables, and no others."""
        paths, known = list(dict.fromkeys(as_paths(labels))), self.table["patient"]
        certain = self.table.assign(patient=known.mask(is_inferred(self.table), ""))
        table, notes = apply_labels(certain, paths, self.classes)
        stated = table["patient"]
        table = table.assign(stated=stated, patient=stated.mask(stated == "", known))
        table = reconsider(table, self.classes)
        table["group"] = find_groups(table)
        return replace(self, table=table, from_table=True, notes=(*self.notes, *notes))

    def split(self, config: Config) -> Split:
        """Every scan given to train, val, test or dropped, as a new run with these settings would."""
        return Split.draw(self.table, config.test_share, config.drop_leaks).check_learnable()

    def listing(self, split: Split) -> pd.DataFrame:
        """The table, with the labels, patients and parts of a split."""
        return self.table.assign(**split.table.drop(columns=["file", "slice"]))

    def read(self, row: int) -> np.ndarray:
        """A scan as it was saved, without any page around it: (height, width) uint8."""
        picture = read_scan(self.folder / self.table["file"][row], self.table["slice"][row])
        return bscan(picture) if self.table["page"][row] else picture

    def images(self, config: Config) -> np.ndarray:
        """The prepared scans, (n, height, width) uint8 in the table's order, from the cache."""
        check_readable(self.table)
        return cached_images(self.folder, self.table, self.fingerprint, self.cache, config)


def _locate(data: str | Path | None) -> tuple[str, str | None, Path]:
    """The name, the source and the folder of the scans. A path that exists wins over a public set's name."""
    if data is None:
        return "phantoms", None, phantoms.builtin_folder()
    path = Path(data).expanduser().resolve()
    if not path.exists() and str(data) in public.DOWNLOADS:
        return str(data), str(data), public.public_folder(str(data))
    inside = list(path.glob("[!.]*"))
    if len(inside) == 1 and inside[0].suffix == ".npz":
        path = inside[0]
    if path.is_file() and path.suffix.lower() == ".npz":
        return path.stem, str(path), public.octmnist_folder(path)
    if not path.is_dir():
        raise RetilidError(
            f"{path} is not a folder. Give a folder of scans, an OCTMNIST .npz file, kermany or octmnist."
        )
    return path.name, str(path), path


def load_scans(folder: str | Path | None = None, labels: Paths | None = None) -> Scans:
    """The scans under a folder or of a named public set, or without one the built-in, simulated phantoms.

    `labels` is a CSV or xlsx table, or a list of them, and replaces the labels that the folders give.
    """
    name, source, folder = _locate(folder)
    found = find_files(folder)
    files, cache = found.files, scans_entry(folder, found.files)
    placed = places(files).set_axis(files)
    table = identify(catalogue(folder, files, cache).join(placed, "file"), for_split=True)
    table["linked"] = link(table["linked"], table["copy"])
    table["group"] = find_groups(table)
    odd = table["flag"] == "not_bscan"
    outnumbered = (table["volume"] != "") & (odd.groupby(table["volume"]).transform("mean") < 0.5)
    same_size = table.groupby(["volume", "width", "height"])["flag"].transform("size") > 1  # a weak slice
    table["stray"] = table.pop("photograph") | (odd & outnumbered & ~same_size)

    parents = [folder / parent for parent in {file.rpartition("/")[0] for file in files}]
    around = {place for parent in parents for place in [parent, *parent.parents]}
    simulated = any((place / phantoms.NOTICE).exists() for place in around)
    notes = (*found.notes, *notes_on(files, table))
    scans = Scans(name, source, folder, table, simulated, cache, notes=notes)
    return scans if labels is None else scans.labelled(labels)
