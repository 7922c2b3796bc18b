"""A notebook's parameters, checked by name and type before it does any work.

papermill itself only warns about a misspelt name, and passes "false" on as a truthy string.
"""

import ast
from typing import Any

from retilid.config import SETTINGS, Config, default_preset, preset, typed
from retilid.data.scans import Scans, load_scans
from retilid.errors import check_choice


def read_parameters(namespace: dict[str, Any], **kinds: Any) -> dict[str, Any]:
    """The named variables that are set and not None, each as its kind.

    Call it in the cell after the parameters, with `globals()`: IPython keeps the previous cell's source
    there as `_i`, which shows what papermill injected.
    """
    if (previous := namespace.get("_i", "")).startswith("# Parameters\n"):
        for node in ast.walk(ast.parse(previous)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and "PAPERMILL" not in node.id:
                check_choice("parameter", node.id, kinds)
    given = {name: namespace[name] for name in kinds if namespace.get(name) is not None}
    return {name: typed(name, value, kinds[name]) for name, value in given.items()}


def read_job(namespace: dict[str, Any]) -> tuple[Scans, Config, str | None]:
    """The scans, settings and run folder that `data`, `preset`, `out` and any Config fields ask for."""
    settings = read_parameters(namespace, data=str, out=str, preset=str, **SETTINGS)
    data, out = settings.pop("data", None), settings.pop("out", None)
    config = preset(settings.pop("preset", default_preset(data is not None)), **settings)
    return load_scans(data), config, out
