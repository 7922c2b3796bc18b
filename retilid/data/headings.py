"""Which column of a label table is which."""

import re

from retilid.data.formats.identity import is_placeholder
from retilid.data.layouts import SPLITS
from retilid.data.workbooks import UNCALCULATED

PERSON = "(patient(s|en)?|paciente|paziente|pat|pt|subject|subj|participant|person)"
NUMBER = "(id|identifier|no|nr|num|number|code|key|uid|hash|mrn)+"
QUALIFIER = "(anon(ymi[sz]ed|ymous)?|pseudo(nymi[sz]ed)?|deid(entified)?|unique|study|hospital)?"
# Each column's headings, best first, as patterns for their letters and digits in lower case.
HEADINGS = {
    "file": [
        "file",
        "filename",
        "filepath",
        "path",
        "image",
        "imagename",
        "(image|img|scan)(file|name|path|id)*",
    ],
    "label": ["label", "class", "diagnosis", "disease", "(label|class)name"],
    "slice": ["slice"],
    "patient": [
        *("patient", "patientid", "subject", "subjectid"),
        f"{QUALIFIER}{PERSON}{QUALIFIER}{NUMBER}|{NUMBER}{PERSON}",
        f"{QUALIFIER}(mrn|pid)|(mrn|medicalrecord|hospital|nhs|chart){NUMBER}",
        f"{QUALIFIER}{PERSON}((full|last|family|sur)?name)?|pseudonym|(anon|pseudo|case){NUMBER}",
    ],
    "split": ["split", "(data)?(set|subset|partition|split)"],
}


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def is_nobody(patient: str) -> bool:
    """Whether a cell leaves the patient unknown. In a table, 0, 000 and X may begin or end a numbering."""
    return is_placeholder(patient) and not re.fullmatch(r"\d+|\w", patient)


def _candidates(header: list[str], column: str) -> list[int]:
    """The places that are headed like this column, best first."""
    names = [plain(heading) for heading in header]
    return [
        place
        for pattern in HEADINGS[column]
        for place, name in enumerate(names)
        if re.fullmatch(pattern, name)
    ]


def is_header(row: list[str]) -> bool:
    return len(row) > 1 and bool(_candidates(row, "file") and _candidates(row, "label"))


def choose_columns(header: list[str], rows: list[list[str]]) -> dict[str, int]:
    """The place of each column that the table has. No row is shorter than the header."""
    candidates = {column: _candidates(header, column) for column in HEADINGS}
    # Of a record number and a name, say, take the one that leaves fewer patients unknown.
    candidates["patient"].sort(key=lambda place: sum(is_nobody(row[place]) for row in rows))
    # A "set" that holds A and B, or 1 and 2, is no split.
    candidates["split"] = [
        place
        for place in candidates["split"]
        if plain(header[place]) == "split"
        or any(row[place].lower() in (*SPLITS, UNCALCULATED) for row in rows)
    ]
    return {column: places[0] for column, places in candidates.items() if places}
