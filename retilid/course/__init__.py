"""All that the lessons import besides `retilid` itself. The table shows where to read each one's source."""

from pkgutil import resolve_name
from typing import Any

# Loaded on first use, so that a notebook pays only for what it needs.
_HOMES = {
    # A notebook's parameters, exercises and explorers
    "read_job": "batch.parameters:read_job",
    "read_parameters": "batch.parameters:read_parameters",
    "SETTINGS": "config:SETTINGS",
    "default_preset": "config:default_preset",
    "check": "course.exercises:check",
    "explorers": "course.explorers",
    # Geometry
    "manifolds": "geometry.manifolds",
    "effective_rank": "geometry.estimators:effective_rank",
    "fisher_rao": "geometry.estimators:fisher_rao",
    # Scans and their views
    "audit": "data.audit",
    "retina": "data.retina",
    "Eye": "data.simulator:Eye",
    "landmarks": "data.simulator:landmarks",
    "simulate": "data.simulator:simulate",
    "lesion_mask": "data.phantoms:lesion_mask",
    "POLICIES": "augment:POLICIES",
    "plain_views": "augment:plain_views",
    "pretraining_policy": "augment:pretraining_policy",
    "random_views": "augment:random_views",
    # Pre-training
    "METHODS": "recipes:METHODS",
    "nt_xent": "methods.simclr:nt_xent",
    "barlow": "methods.barlow",
    "ijepa": "methods.ijepa",
    "simsiam": "methods.simsiam",
    "has_bfloat16": "devices:has_bfloat16",
    "pick_device": "devices:pick_device",
    # Looking at a model
    "curves": "analysis.metrics:curves",
    "reliability_of": "analysis.calibration:reliability_of",
    "umap_layout": "analysis.feature_space:umap_layout",
    "explain": "analysis.gradcam:explain",
    "gradcam": "analysis.gradcam:gradcam",
    "clever_hans": "course.hans:clever_hans",
    # Studies
    "Arm": "studies.grids:Arm",
    "Study": "studies.study:Study",
    "grids": "studies.grids",
    "models": "studies.models",
    "tables": "studies.tables",
    # Labelling
    "directions": "analysis.spreading:directions",
    "spread": "analysis.spreading:spread",
    "Clinic": "course.clinic:Clinic",
    "Labeller": "course.labeller:Labeller",
    "Rounds": "course.rounds:Rounds",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'retilid.course' has no attribute {name!r}")
    return resolve_name(f"retilid.{_HOMES[name]}")
