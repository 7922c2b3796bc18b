"""Quicker imports in the processes that RetiLID starts itself. A user's own process is left as it is."""

import gc
import sys


def speed_up_imports() -> None:
    # The garbage collector would go over the libraries' million objects again and again.
    gc.set_threshold(100_000)
    # jsonschema does without this optional grammar, which takes over a second to build. nbformat needs none.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
