"""Mistakes that the user can mend."""

import errno
import re
from collections.abc import Collection
from difflib import get_close_matches


class RetilidError(ValueError):
    """Its message is one line that names the cause and the way out."""


def check_choice(what: str, name: str, choices: Collection[str]) -> None:
    """Refuse a name that is not among the choices, suggesting the nearest."""
    if name not in choices:
        nearest = get_close_matches(str(name), list(choices), n=1)
        way_out = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(choices)}."
        raise RetilidError(f"Unknown {what} {name!r}. {way_out}")


def some(names: list[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = ", ".join(names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most:,} more"


def explained(error: Exception) -> str | None:
    """One line for a user's mistake or a machine's limit, and None for a fault of RetiLID's own."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"There is no room on the disk ({error.strerror}). Free some for the run folder and the cache, "
            "or move the cache with RETILID_CACHE; then repeat the command to resume."
        )
    # torch reports it as a RuntimeError, in other words on each device.
    from_torch = isinstance(error, RuntimeError) and re.search("out of memory|allocate memory", str(error))
    if isinstance(error, MemoryError) or from_torch:
        return (
            "Out of memory. Free some or set another device, and repeat the command to resume; "
            "or start a new run with a lower batch_size."
        )
    return str(error) if isinstance(error, RetilidError | OSError) else None
