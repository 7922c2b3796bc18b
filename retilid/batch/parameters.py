"""A notebook's parameters, checked by name and type before it does any work.

papermill itself only warns about a misspelt name, and passes "false" on as a truthy string.
"""

import ast
from typing import Any

from retilid.config import SETTINGS, Config, default_preset, preset, typed
from retilid.data.scans import Scans, load_scans
from retilid.errors import RetilidError, check_choice


def read_parameters(namespace: dict[str, Any], **kinds: Any) -> dict[str, Any]:
    """What the parameters cell and papermill set to anything but None, each value as its kind.

    `namespace` is the notebook's `globals()`, where IPython keeps the executed cells as `In`. The
    parameters cell opens with "# Parameters:", and the one that papermill adds after it with "# Parameters".
    """
    cells: list[str] = []
    for cell in namespace["In"]:
        if cell.startswith("# Parameters"):
            cells = [cell] if cell.startswith("# Parameters:") else [*cells, cell]
    if not cells:
        raise RetilidError('Run the parameters cell first. Its first line must start with "# Parameters:".')
    given = {}
    for node in ast.walk(ast.parse("\n".join(cells))):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and "PAPERMILL" not in node.id:
            check_choice("parameter", node.id, kinds)
            if (value := namespace[node.id]) is not None:
                given[node.id] = typed(node.id, value, kinds[node.id])
    return given


def read_job(namespace: dict[str, Any]) -> tuple[Scans, Config, str | None]:
    """The scans, settings and run folder that `data`, `preset`, `out` and any Config fields ask for."""
    settings = read_parameters(namespace, data=str, out=str, preset=str, **SETTINGS)
    data, out = settings.pop("data", None), settings.pop("out", None)
    config = preset(settings.pop("preset", default_preset(data is not None)), **settings)
    return load_scans(data), config, out
