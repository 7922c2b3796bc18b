"""Charts of points, distributions and curves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

from retilid.views.theme import DASHED, PALETTE, colours, finish, text


def _colour_scale(values: Any) -> dict[str, Any]:
    """Marker colours on a scale that a few extreme values cannot stretch."""
    values = np.asarray(values, np.float32)
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [2, 98]) if len(finite) else (0, 1)
    return {"color": values, "cmin": low, "cmax": high, "colorscale": "Viridis", "colorbar_title": "LID"}


def cloud(
    points: np.ndarray, lids: np.ndarray, title: str, scale: tuple[float, float] | None = None
) -> go.Figure:
    """Points in three coordinates, coloured by LID."""
    x, y, z = points.T.astype(np.float32)
    trace = go.Scatter3d(x=x, y=y, z=z, mode="markers", marker={"size": 2, **_colour_scale(lids)})
    if scale:
        trace.marker.cmin, trace.marker.cmax = scale
    camera_distance = 1.3 if np.ptp(x) > 2 * np.ptp(z) else 1.75  # a row of shapes can be seen from closer
    eye = {"x": 0.1, "y": -camera_distance, "z": camera_distance / 4}
    scene = {"aspectmode": "data", "camera_eye": eye} | {f"{axis}axis_visible": False for axis in "xyz"}
    return finish(go.Figure(trace), title, 340, scene=scene, uirevision=1, margin_b=0)


def scatter(table: pd.DataFrame, colour: str, title: str) -> go.Figure:
    """A run's UMAP, coloured by `lid` or by a column of names. Points carry their position in the table."""
    figure, table = go.Figure(), table.reset_index(drop=True)
    groups = {"": table} if colour == "lid" else dict(list(table.groupby(colour)))
    highlights = colour not in ("lid", "label")  # a chosen few, in front of the rest
    for name, shade in colours(groups).items():
        rows = groups[name]
        faint = highlights and name == ""
        marker = _colour_scale(rows[colour]) if colour == "lid" else {"color": shade}
        marker |= {"size": 11 if highlights and not faint else 6, "opacity": 0.2 if faint else 0.8}
        figure.add_scatter(
            x=rows["umap_x"].astype(np.float32),
            y=rows["umap_y"].astype(np.float32),
            customdata=rows.index,
            name="others" if faint else text(name),
            mode="markers",
            marker=marker,
            hovertext=rows["file"].map(text).to_numpy() if "file" in rows else None,
            hoverinfo="text",
        )
    return finish(figure, title, 460).update_xaxes(visible=False).update_yaxes(visible=False)


def histograms(samples: Mapping[str, Any], title: str, x_title: str = "LID") -> go.Figure:
    """Outlines of distributions on shared bins. Values that are not finite are left out."""
    finite = {name: np.asarray(values, float)[np.isfinite(values)] for name, values in samples.items()}
    edges, figure = np.histogram_bin_edges(np.concatenate(list(finite.values())), 45), go.Figure()
    for name, colour in colours(samples).items():
        shares = 100 * np.histogram(finite[name], edges)[0] / max(len(finite[name]), 1)
        figure.add_scatter(
            x=[edges[0], *edges],
            y=[0, *shares, 0],
            name=text(name),
            mode="lines",
            line={"color": colour, "shape": "hv"},
            fill="tozeroy",
            fillcolor="rgba({}, {}, {}, 0.15)".format(*hex_to_rgb(colour)),
        )
    return finish(figure, title, showlegend=True, xaxis_title=x_title, yaxis_title="% of points")


def boxes(samples: Mapping[str, Any], title: str, y_title: str = "LID") -> go.Figure:
    """Distributions side by side: quartiles, whiskers and outliers."""
    traces = [
        go.Box(y=np.asarray(samples[name], np.float32), name=text(name), marker={"color": colour, "size": 3})
        for name, colour in colours(samples).items()
    ]
    return finish(go.Figure(traces), title, showlegend=False, xaxis_type="category", yaxis_title=y_title)


def lines(
    table: pd.DataFrame, title: str, y_title: str, log_x: bool = False, log_share: bool = False
) -> go.Figure:
    """Each column against the index. A column named "truth" is a dashed reference."""
    figure = go.Figure()
    for name in table:
        style = {"mode": "lines", "line": DASHED} if name == "truth" else {}
        figure.add_scatter(x=table.index, y=table[name], name=text(name), **style)
    if log_x:
        figure.update_xaxes(type="log", tickvals=table.index)
    if log_share:
        figure.update_yaxes(type="log", dtick=1, tickformat="~%")
    return finish(figure, title, showlegend=True, xaxis_title=table.index.name, yaxis_title=y_title)


def history(table: pd.DataFrame, title: str) -> go.Figure:
    """A run's two loss terms, LID and effective rank, by epoch."""
    panels = {
        "ssl_loss": "Self-supervised loss",
        "lid_term": "LID term R",
        "lid": "LID in the batch (geometric mean)",
        "effective_rank": "Effective rank",
    }
    figure = make_subplots(
        2, 2, shared_xaxes=True, subplot_titles=list(panels.values()), vertical_spacing=0.14
    )
    for index, column in enumerate(panels):
        trace = go.Scatter(
            x=table.get("epoch"), y=table.get(column), name=column, line_color=PALETTE[0], marker_size=4
        )
        figure.add_trace(trace, index // 2 + 1, index % 2 + 1)
    figure.update_xaxes(title="epoch", row=2).update_annotations(font_size=13)
    return finish(figure, title, 480, showlegend=False, margin_t=80)
