"""A notebook's parameters, checked by name and type before it does any work.

papermill itself only warns about a misspelt name, and passes "false" on as a truthy string.
"""

import ast
from typing import Any

from retilid.config import SETTINGS, Config, default_preset, preset, typed
from retilid.data.scans import Scans, load_scans
from retilid.errors import RetilidError, check_choice
from retilid.runs import Run


def _assigned(history: list[str]) -> list[str]:
    """Names set by the latest "# Parameters:" cell, and by the "# Parameters" cell that papermill adds."""
    cells: list[str] = []
    for cell in history:
        if cell.startswith("# Parameters"):
            cells = [cell] if cell.startswith("# Parameters:") else [*cells, cell]
    nodes = ast.walk(ast.parse("\n".join(cells)))
    names = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return [name for name in names if not name.startswith("PAPERMILL_")]


def read_parameters(namespace: dict[str, Any], **kinds: Any) -> dict[str, Any]:
    """The parameters that are not None, each as its kind. `namespace` is the notebook's `globals()`."""
    names = _assigned(namespace["In"]) or list(kinds)  # nbval keeps no history of cells, and injects nothing
    for name in names:
        check_choice("parameter", name, kinds)
    return {
        name: typed(name, namespace[name], kinds[name]) for name in names if namespace.get(name) is not None
    }


def read_job(namespace: dict[str, Any]) -> tuple[Scans, Config, str | None]:
    """The scans, settings and run folder that `data`, `labels`, `preset`, `out` and Config fields ask for;
    or those of a `saved_run`.
    """
    settings = read_parameters(
        namespace, saved_run=str, data=str, labels=str, out=str, preset=str, **SETTINGS
    )
    saved_run, data = settings.pop("saved_run", None), settings.pop("data", None)
    if saved_run:
        run = Run.open(saved_run, settings.pop("device", "auto"))
        if settings:
            raise RetilidError(
                f"A saved_run has its own settings and labels. Leave out {', '.join(settings)}."
            )
        return run.scans(data), run.config, saved_run
    labels, out = settings.pop("labels", None), settings.pop("out", None)
    config = preset(settings.pop("preset", default_preset(data is not None)), **settings)
    return load_scans(data, labels), config, out
