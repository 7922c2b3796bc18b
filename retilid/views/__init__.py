"""Plotly figures. Each function draws what it is given and returns the figure."""

from retilid.views.charts import boxes, cloud, histograms, history, lines, scatter
from retilid.views.results import confusion, label_budget, reliability, roc_and_pr
from retilid.views.scans import gallery, overlay

__all__ = [
    "boxes",
    "cloud",
    "confusion",
    "gallery",
    "histograms",
    "history",
    "label_budget",
    "lines",
    "overlay",
    "reliability",
    "roc_and_pr",
    "scatter",
]
