"""Self-supervised learning with local intrinsic dimensionality regularisation on retinal OCT scans."""

from importlib import import_module
from typing import Any

__version__ = "0.4.0"

# Loaded on first use, because importing torch takes seconds.
_HOMES = {
    "Config": "config",
    "LIDRegularizer": "geometry.regularizer",
    "RetilidError": "errors",
    "Run": "runs",
    "fit": "runs.fit",
    "lid": "geometry.estimators",
    "lid_by_layer": "geometry.layers",
    "load_scans": "data.scans",
    "preset": "config",
    "pretrain": "runs.pretrain",
    "suggest": "runs.suggest",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'retilid' has no attribute {name!r}")
    return getattr(import_module(f"retilid.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
