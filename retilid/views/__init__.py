"""Plotly figures. Each function draws what it is given and returns the figure."""

from retilid.views.charts import boxes, cloud, histograms, history, lines, scatter
from retilid.views.lessons import animation, atlas, decision, framework, pairs
from retilid.views.results import confusion, label_budget, reliability, roc_and_pr
from retilid.views.scans import annotated, gallery, heatmaps, overlay
from retilid.views.studies import forest, seeds, sweep
