"""Who a header says the patient is, kept as a digest so that no id or name is ever stored."""

import hashlib
import re

# Anonymisers write these in any order, with or without separators: De-identified, NOID, Patient^Name.
WORDS = """
    anon anonym anonyme anonymous anonymi[sz]ed anonymisiert an[oó]nimo pseudonymi[sz]ed 匿名
    deid (de|un|non)identified identifier identity id mrn phi patient subject name first last given family sur
    no not none null nil nan unknown unk unbekannt inconnu unnamed undefined (un)?specified (un)?available
    (un)?assigned applicable provided set missing empty blank removed redacted deleted erased masked hidden
    withheld (un)?disclosed suppressed scrubbed censored confidential private privacy restricted
    by for value data default dummy placeholder test demo temp tbd xx
"""
PLACEHOLDER = re.compile(f"({'|'.join(WORDS.split())})+x?|(na)*|nn|x|[0x]+|9{{4,}}|z{{3,}}")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def is_placeholder(text: str) -> bool:
    """Whether an id or a name stands for nobody, as N/A and 000000 do. A numbered ANON0012 is somebody."""
    return text.strip() == "-1" or bool(PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", text.casefold())))


def concealed(*identifiers: object) -> str:
    """A digest of the first identifier that is more than a placeholder."""
    for identifier in identifiers:
        text = str(identifier or "").strip(" ^").casefold()
        if not is_placeholder(text):
            return digest(text)
    return ""


def field_text(field: bytes) -> str:
    """A zero-terminated field of a scanner's header. Latin-1 takes any bytes, and ids are only compared."""
    return field.partition(b"\0")[0].decode("latin-1")
