"""Quicker imports in the processes that RetiLID starts itself. A user's own process is left as it is."""

import atexit
import gc
import sys


def speed_up_imports() -> None:
    # The garbage collector would go over the libraries' million objects again and again.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)
    # jsonschema does without this optional grammar, which takes over a second to build. nbformat needs none.
    do_without("rfc3987_syntax")


def do_without(module: str) -> None:
    """Make an optional module seem absent, unless it is loaded already."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]


def _skip_last_collection() -> None:
    if not sys.modules.get("triton"):  # it would print a page about leaks
        gc.freeze()
