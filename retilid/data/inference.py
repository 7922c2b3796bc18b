"""Inferring patients from what repeats in names. docs/patients.md gives the rule in words.

Paths with the same kinds of field in the same order follow one scheme. Written one below the other they make
columns, and the patient is the column that behaves most like one:

    AMD/0012_OD_017.png      0012  eye  017
    AMD/0012_OS_003.png      0012  eye  003
    DME/0345_OD_017.png      0345  eye  017
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import pandas as pd

from retilid.data import names
from retilid.data.layouts import SPLITS, folded

MANY = 5  # fewer values than this could as well be sites or devices
APART, SHARED = 0.35, 0.7  # limits of `overlap`: patients keep to a class, while counters restart in each


def overlap(values: Sequence[str], places: Sequence[str]) -> float:
    """0 if no value is in two places, and 1 if the fullest place holds them all. 0.5 for a single place."""
    pairs = {(value, place) for value, place in zip(values, places, strict=True) if place}
    sizes = Counter(place for _, place in pairs)
    if len(sizes) < 2:
        return 0.5
    repeats = len(pairs) - len({value for value, _ in pairs})
    return repeats / (len(pairs) - max(sizes.values()))


class File(NamedTuple):
    name: str  # without the folders of its class and split
    label: str
    split: str
    fields: names.Fields


@dataclass
class Column:
    """One field of every path in a scheme."""

    values: list[str]
    kind: str
    in_folder: bool
    labels: list[str]
    marked: bool = False  # an eye or a date follows, as people write them after a patient
    last: bool = False  # it ends the file's name, as a slice's number does

    @cached_property
    def distinct(self) -> set[str]:
        return set(self.values)

    @cached_property
    def numbers(self) -> set[int]:
        """The values as numbers, if all are: 17, or b17."""
        matches = [re.fullmatch(r"[^\W\d]*(\d+)", value) for value in self.distinct]
        return {int(match[1]) for match in matches if match} if all(matches) else set()

    @cached_property
    def class_overlap(self) -> float:
        return overlap(self.values, self.labels)

    @property
    def is_long(self) -> bool:
        return min(map(len, self.distinct)) >= 3

    @property
    def counts_from_one(self) -> bool:
        return bool(self.numbers) and min(self.numbers) <= 1 and max(self.numbers) <= 2 * len(self.numbers)

    @property
    def counts_slices(self) -> bool:
        return self.last and bool(self.numbers) and (max(self.numbers) < 1000 or self.counts_from_one)

    def all_match(self, pattern: str) -> bool:
        return all(re.fullmatch(pattern, value) for value in self.distinct)

    def contains(self, other: Column) -> bool:
        """Whether each of the other's values goes with just one of these, as exams do with patients."""
        pairs = set(zip(self.values, other.values, strict=True))
        return len(self.distinct) < len(other.distinct) == len(pairs)


def _is_date(column: Column, before: Column | None) -> bool:
    """Whether plain digits are dates, years or times. Ids that all look so by chance lie close together."""
    if not column.numbers:
        return False
    if column.all_match(names.DIGITS_DATE):
        return True
    if column.all_match(names.RECENT_YEAR):
        few = column.in_folder or len(column.distinct) < MANY
        return column.class_overlap > (APART if few else SHARED)
    scattered = max(column.numbers) - min(column.numbers) > 3 * len(column.numbers)
    if before and before.kind == "date" and column.all_match(names.CLOCK):
        moments = set(zip(before.values, column.values, strict=True))
        return scattered and len(moments) < 1.2 * len(column.distinct)  # an id recurs on other days
    looks_dated = len(column.distinct) > 2 and column.all_match(names.SHORT_DATE)
    return looks_dated and (scattered or column.class_overlap > SHARED)


def _columns(paths: list[names.Fields], labels: list[str]) -> list[Column]:
    """The columns of one scheme that could hold ids, from left to right."""
    columns: list[Column] = []
    for fields in zip(*paths, strict=True):
        column = Column([field.text for field in fields], fields[0].kind, fields[0].in_folder, labels)
        if column.kind == "code" and _is_date(column, columns[-1] if columns else None):
            column.kind = "date"
        columns.append(column)
    for column, following in pairwise(columns):
        dated = following.kind == "date" and following.in_folder == column.in_folder
        column.marked = dated or following.kind == "eye"

    telling = [column for column in columns if len(column.distinct) > 1 or column.kind not in names.IDS]
    in_name = [column for column in telling if not column.in_folder]
    if in_name:
        end = in_name[-1]
        counted = any(column.kind == "counter" for column in in_name)  # slice3_0012
        end.last = not counted or end.class_overlap > SHARED
        if end.all_match(r"[^\W\d]+\d+"):  # the letters of Surname017 are a column of their own
            letters = [value.rstrip("0123456789") for value in end.values]
            if sum(names.kind_of(word) == "word" for word in set(letters)) >= len(set(letters)) / 2:
                columns.append(Column(letters, "word", False, labels))
    return [column for column in columns if column.kind in names.IDS]


def _could_be_patients(column: Column, files: int, minority: bool) -> bool:
    """`files` counts the scheme's different names. A `minority` scheme names few of its classes' scans."""
    count, classes = len(column.distinct), len(set(column.labels) - {""})
    if count == 1:
        return minority and column.marked and column.is_long
    if column.counts_slices:
        return column.class_overlap <= APART and files >= 1.2 * count
    random = column.kind == "code" and not column.numbers  # such as a hash, which repeats by chance
    if files == count or (random and files < 1.02 * count):
        return False
    if column.kind == "code" and column.marked and column.is_long:
        return True
    if column.class_overlap <= APART and not minority:
        return count >= 2 * classes  # or else they are other names for the classes
    if column.kind == "word" and count < MANY:
        return column.marked and column.class_overlap <= SHARED
    return True


def _likeliest(candidates: list[Column], files: int) -> Column:
    """The first column with the least against it, or a wider one that holds it whole."""
    codes = [column for column in candidates if column.kind == "code" and not column.counts_slices]
    has_real_ids = any(not column.counts_from_one for column in codes)

    def doubts(column: Column) -> list[bool]:  # the weightiest first
        count = len(column.distinct)
        return [
            column.class_overlap > SHARED,  # it restarts in each class
            column.counts_slices,
            files < 1.1 * count,  # it hardly repeats
            count < MANY and column.class_overlap > APART,  # a site or a device
            has_real_ids and column.counts_from_one and not column.is_long,  # a visit
        ]

    best = min(candidates, key=doubts)
    for other in candidates:
        plausible = (other.class_overlap <= APART and not other.counts_slices) or not any(doubts(other))
        if plausible and other.contains(best):
            best = other
    return best


def _within(places: list[str], patients: list[str]) -> list[str]:
    return [f"{place}/{patient}" for place, patient in zip(places, patients, strict=True)]


def _numbered_afresh(column: Column, splits: list[str], whole_names: list[str]) -> list[str]:
    """The patients of a given split, whose numbering may start again in each class or split.

    It does where whole names recur, or where classes have the same numbers and divide them differently.
    """
    patients, by_class = column.values, _within(column.labels, column.values)
    own_way = column.class_overlap > SHARED and overlap(by_class, splits) == 0 < overlap(patients, splits)
    if own_way or overlap(whole_names, column.labels) > SHARED:
        patients = by_class
    return _within(splits, patients) if overlap(whole_names, splits) > SHARED else patients


def _scheme_patients(paths: list[File], minority: bool) -> list[str]:
    labels, splits = [path.label for path in paths], [path.split for path in paths]
    whole_names = [path.name for path in paths]
    columns, files = _columns([path.fields for path in paths], labels), len(set(whole_names))
    candidates = [column for column in columns if column.kind == "patient"]
    if not candidates:
        candidates = [column for column in columns if _could_be_patients(column, files, minority)]
    if not candidates:
        return [""] * len(paths)

    best = _likeliest(candidates, files)
    everywhere = best.class_overlap > SHARED and overlap(best.values, splits) > SHARED
    if everywhere and best.kind != "patient" and (best.kind == "word" or len(best.distinct) < MANY):
        return [""] * len(paths)  # devices or sites, for which a given split would lose its training scans
    return (
        _numbered_afresh(best, splits, whole_names) if any(splits) and best.counts_from_one else best.values
    )


def _without_descriptions(paths: list[names.Fields]) -> list[names.Fields]:
    """Drop words that go with many names, or that lengthen one, as in Surname_widefield and Surname_again."""
    phrases = {field.text for path in paths for field in path if field.kind == "word"}
    longer = {phrase: phrase.split("_") for phrase in phrases if "_" in phrase}
    if not longer:
        return paths
    counts = Counter(word for words in longer.values() for word in set(words))
    common = {word for word, count in counts.items() if count >= max(MANY, 0.3 * len(longer))}
    short = {}
    for phrase, words in longer.items():
        words = [word for word in words if word not in common] or words
        starts = ["_".join(words[:end]) for end in range(1, len(words) + 1)]
        short[phrase] = next((start for start in starts if start in phrases), starts[-1])
    return [tuple(field._replace(text=short.get(field.text, field.text)) for field in path) for path in paths]


def _read(files: pd.DataFrame) -> list[File]:
    labels, splits = files["label"].tolist(), files["split"].tolist()
    classes = frozenset(word for label in set(labels) for word in re.findall(r"[^\W_]+", folded(label)))
    whole_names, fields = [], []
    for parts, stem, label in zip(files["folders"], files["stem"].tolist(), labels, strict=True):
        folder = "/".join(part for part in parts if folded(part) not in (folded(label), *SPLITS))
        whole_names.append(f"{folder}/{stem}")
        fields.append(names.fields(f"{folder}/", True, classes) + names.fields(stem, False, classes))
    return list(map(File, whole_names, labels, splits, _without_descriptions(fields), strict=True))


def infer_patients(files: pd.DataFrame) -> pd.Series:
    """The patient that names suggest for each file, or "". In doubt, two people are taken for one.

    `files` has the columns label, split, folders and stem. Those with a `stated` patient need no other.
    """
    unstated = files[files["stated"] == ""]
    paths = _read(unstated)
    schemes = defaultdict(list)
    for row, path in enumerate(paths):
        schemes[tuple((field.kind, field.in_folder) for field in path.fields)].append(row)

    patients, class_sizes = [""] * len(paths), Counter(files["label"].tolist())
    for rows in schemes.values():
        scheme = [paths[row] for row in rows]
        minority = 2 * len(rows) <= sum(class_sizes[label] for label in {path.label for path in scheme})
        for row, patient in zip(rows, _scheme_patients(scheme, minority), strict=True):
            patients[row] = patient

    # A file that is named unlike the rest may still hold an id that they have shown.
    known = {*files["stated"].unique(), *patients}
    for row, path in enumerate(paths):
        if not patients[row]:
            patients[row] = next((text for text in names.distinctive(path.fields) if text in known), "")
    return pd.Series(patients, unstated.index, "str").reindex(files.index, fill_value="")
