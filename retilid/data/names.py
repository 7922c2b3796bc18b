"""Reading a path as a row of fields: what could be an id, and the dates, eyes and counters around it."""

import re
from functools import lru_cache
from typing import NamedTuple

from retilid.data.layouts import SPLITS, UNLABELLED_FOLDERS, folded


def _any_of(*lines: str) -> str:
    return "(?:" + "|".join(" ".join(lines).split()) + ")"


EYES = _any_of("od os ou oi og re le rt lt l r left right links rechts 左眼? 右眼?")
COUNTED = _any_of(  # a short number after one of these counts something other than patients
    "slices? bscans? frames? layer section visit session ses run",
    "day week month year fu followup timepoint batch part set fold export grade stage",
    "site cent(?:er|re) hospital clinic device scanner machine",
)
PICTURES = _any_of("im img images? scans? pic picture photo dscn? file screenshot capture sample")
ALTERED = _any_of(
    "aug(?:mented|mentation)? [hv]?flip(?:ped)? mirror(?:ed)? rot(?:ated?|ation)? crop(?:ped)? zoom(?:ed)?",
    "shift(?:ed)? resized? blur(?:red)? nois[ey] bright(?:ness)? denoised edited copy kopie copie copia",
)
CLASSES = _any_of(
    "amd armd namd cnv dme dr drusen normal no healthy controls? abnormal diseased? erm mh csr csc rvo rao",
    "vid glaucoma wet dry early intermediate late mild moderate severe positive negative class",
    *SPLITS,
)
ORDINARY = _any_of(
    "oct octa eyes? retinal? macular? fovea disc onh rnfl cube line radial raster volumes? vol horizontal",
    "vertical hd spectralis heidelberg cirrus zeiss topcon optovue nidek tiffs? tif png jpe?g bmp dicom e2e",
    "data dataset raw original orig processed new old baseline pre post before after final follow up of at",
    "series study exam id mrn pid case patients? subjects? [a-z]",
    *UNLABELLED_FOLDERS,
)

MONTH = _any_of(
    "jan(?:uary)? feb(?:ruary)? mar(?:ch)? apr(?:il)? may june? july? aug(?:ust)? sep(?:t|tember)?",
    "oct(?:ober)? nov(?:ember)? dec(?:ember)?",
)
YEAR, MM, DD = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
AT = r"(?:[T _-]| [^\W\d_]{1,4} )"  # between a date and its time; screenshots have "at", "um" or "alle"
TIME = rf"(?:{AT}[ 0-2]?\d[-.:_h][ 0-5]\d[-.:_m][ 0-5]\d(?: ?[AP]M)?|T\d{{4,6}}Z?)?"
DATES = [  # Digits alone, as in 20210304, could be an id. Only a whole column of them can tell.
    re.compile(rf"(?<!\d)(?:{date}){TIME}(?!\d)", re.I)
    for date in (
        rf"{YEAR}([-_./ ]){MM}\1{DD}|{YEAR}([-.]) ?\d\d?\2 ?\d\d?|{YEAR}年\d\d?月\d\d?日",
        rf"{DD}([-_. ]){DD}\1{YEAR}|\d\d?([-.])\d\d?\2{YEAR}|\d\d([-.]){DD}\3{DD}|{DD}([-.]){DD}\4\d\d"
        rf"|{YEAR}[-_/]{MM}(?=/)|{YEAR}-{MM}(?=_)|{YEAR}{MM}{DD}(?=T\d)"
        rf"|{DD}[- ]?{MONTH}[- ]?{YEAR}|(?<![a-z])(?!oct|aug){MONTH}[-_ ]?(?:\d\d?,?[-_ ])?{YEAR}",
    )
]
DIGITS_DATE = rf"{YEAR}{MM}{DD}(?:\d{{4}}|\d{{6,9}})?|{DD}{DD}{YEAR}"
SHORT_DATE = rf"\d\d{MM}{DD}|{DD}{DD}\d\d|{YEAR}{MM}"
RECENT_YEAR = r"199\d|20[0-3]\d"
CLOCK = r"(?:[01]\d|2[0-3])[0-5]\d(?:[0-5]\d)?"
MOMENT = rf"({YEAR}[-_.]?{MM}[-_.]?{DD}{AT}?[0-2]\d[-_.h]?[0-5]\d[-_.m]?[0-5]\d)"  # to the second
DATE_MARK = "\0"  # no path can hold it
NOT_IDS = re.compile(r"\d+(?:\.\d+){5,}|(?<![^\W_])\d+(?:\.\d+)?(?:x\d+|mm)+(?![^\W_])", re.I)  # UIDs, sizes
UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
PATIENT = r"(?:patient|participant|subject)(?:[ _-]?\d{1,7}|[ _-][a-z])"
TOKEN = re.compile(
    rf"{UUID}|{DATE_MARK}|(?:{PATIENT}|{COUNTED}[ _-]?\d{{1,3}})(?![^\W_])|[^\W_]+(?:'[^\W_]+)?", re.I
)
# Where a token holds two things with nothing between them: 0012a, 0012OD, OD0012, 0012slice3.
JOINT = re.compile(
    rf"(?<=\d)(?=[a-z]$|{EYES}\d*$|(?:(?:{COUNTED}|{PICTURES}|[sv])\d+)+$)|(?<=^O[DS])(?=\d)|(?<=\dO[DS])",
    re.I,
)
KINDS = {
    "date": rf"{DATE_MARK}|(?!jan$|may$|oct$|aug$){MONTH}",  # those four are also names and words
    "eye": rf"{EYES}(?:eye)?",
    "counter": rf"{COUNTED}[ _-]?\d+",
    "patient": PATIENT,
    "ordinary": rf"{ORDINARY}|{CLASSES}|{PICTURES}|{COUNTED}|{ALTERED}\d*|8bittiffs",
    "code": r".*\d.*",
    "word": r".*",
}
IDS = ("patient", "code", "word")  # the kinds that could tell who it is
KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in KINDS.items()), re.I)

EVIDENT = re.compile(  # called a patient; or a long number that leads a name, before an eye and a slice
    rf"(?<![^\W_]){PATIENT}(?=[_ /]|$)(?![_ ]\d{{4}})"
    r"|(?<![^/])[a-z]{0,2}\d{3,}(?=[_ /-]O[DS](?:[_ /-][a-z_]*\d{1,3})?$)",
    re.I,
)
ROBOFLOW = re.compile(r"(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.\w+", re.I)
ALTERATION = re.compile(
    rf"^(?:{ALTERED}\d*(?: of | de |[ _-]+))+|(?:[ _-]+{ALTERED}(?:[ _-]?\(?\d+\)?)?)+$", re.I
)


class Field(NamedTuple):
    kind: str  # one of KINDS
    text: str
    in_folder: bool


Fields = tuple[Field, ...]


def stem(file: str) -> str:
    """A file's name without its folders and its suffix."""
    return re.sub(r"\.[a-z]\w{0,4}(?:\.gz)?$", "", file.rpartition("/")[2], flags=re.I)


def originals(files: list[str]) -> list[str]:
    """The stem that each file had before it was augmented, exported by Roboflow or copied."""
    stems = [ALTERATION.sub("", ROBOFLOW.sub("", stem(file))) for file in files]
    known = {name for name in stems if re.search(r"\d", name)}  # "Image (9)" is no copy of "Image"
    for row, name in enumerate(stems):
        numbering = r" ?\(\d+\)$"  # a second download
        if name != stem(files[row]) and re.search(r"[^\W\d_]", name):
            numbering += r"|^\d{1,2}_"  # aug_0_img3
        if (shorter := re.sub(numbering, "", name)) in known:
            stems[row] = shorter
    return stems


def without_dates(path: str) -> str:
    for date in DATES:
        path = date.sub(DATE_MARK, path)
    return path


def starts_with_date(text: str) -> bool:
    return any(date.match(text) for date in DATES) or bool(re.match(rf"(?:{DIGITS_DATE})(?!\d)", text))


def kind_of(token: str) -> str:
    match = KIND.fullmatch(token)
    return str(match.lastgroup) if match else "word"


@lru_cache(2**16)
def _parts(token: str) -> list[tuple[str, str]]:
    return [(kind_of(part), part) for part in JOINT.split(token) if part]


@lru_cache(2**12)
def fields(path: str, in_folder: bool, classes: frozenset[str] = frozenset()) -> Fields:
    """The fields of a stem, or of the folders above one. Words in a row are one field: Surname_Firstname."""
    found: list[Field] = []
    for name in without_dates(NOT_IDS.sub("", path)).split("/"):
        previous = ""
        for token in TOKEN.findall(name):
            for kind, text in _parts(token):
                if kind == "ordinary" or (kind == "word" and folded(text) in classes):
                    continue
                if kind == previous == "word":
                    text = f"{found.pop().text}_{text}"
                found.append(Field(kind, text, in_folder))
                previous = kind
    return tuple(found)


def distinctive(path: Fields) -> list[str]:
    """The texts in a path that would hardly equal a patient's id by chance, as a slice's number can."""
    if len(path) == 1:
        return [path[0].text]
    texts = []
    for field in path:
        counter = field is path[-1] and re.fullmatch(r"0\d*|\d{1,4}", field.text)
        if field.kind in IDS and (field.in_folder or (len(field.text) >= 4 and not counter)):
            texts.append(field.text)
    return texts


def evident_patient(path: str) -> tuple[str, str]:
    """What comes before the id and the id itself, in patient12_slice3 or 0012_OD_017. Else ("", "")."""
    match = EVIDENT.search(path)
    if not match or not has_id(match[0]):
        return "", ""
    return path[: match.start()], match[0]


def has_id(name: str) -> bool:
    """Whether a name holds more than dates, eyes, counters and ordinary words."""
    ids = [field.text for field in fields(f"{name}/", True) if field.kind in IDS]
    return not all(re.fullmatch(f"{DIGITS_DATE}|{RECENT_YEAR}", text) for text in ids)


def id_key(patient: str) -> str:
    """An id without what spreadsheets and typists change: 0041, 41 and 41.0 agree, as do P_7 and p07."""
    runs = re.findall(r"\d+|[^\d\s_-]+", re.sub(r"^(\d+)[.,]0+$", r"\1", folded(patient)))
    return " ".join(run.lstrip("0") or "0" for run in runs) or patient
