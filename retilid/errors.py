"""Mistakes that the user can mend."""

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
