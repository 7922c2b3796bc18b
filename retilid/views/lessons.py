"""Figures that explain an idea, where the others report a result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from retilid.views.charts import scatter
from retilid.views.scans import data_uri
from retilid.views.theme import GREY, INK, PALETTE, colours, finish, text


def animation(
    clouds: Sequence[np.ndarray], lids: Sequence[np.ndarray], steps: Sequence[int], title: str
) -> go.Figure:
    """The first two coordinates of a moving cloud, coloured by LID. It rests on its last frame."""
    top = float(np.percentile(lids[-1], 90))
    frames = []
    for cloud, values, step in zip(clouds, lids, steps, strict=True):
        x, y = cloud[:, :2].T.astype(np.float32)
        marker = {
            "size": 5,
            "color": values.astype(np.float32),
            "cmin": 0,
            "cmax": top,
            "colorbar_title": "LID",
        }
        frames.append(go.Frame(data=[go.Scatter(x=x, y=y, mode="markers", marker=marker)], name=str(step)))
    pace = {"frame": {"duration": 250, "redraw": False}, "transition": {"duration": 200}, "mode": "immediate"}
    play = {"label": "Play", "method": "animate", "args": [[frame.name for frame in frames], pace]}
    stops = [{"label": frame.name, "method": "animate", "args": [[frame.name], pace]} for frame in frames]
    reach = 1.1 * float(np.abs(np.stack(clouds)[..., :2]).max())
    figure = go.Figure(frames[-1].data, frames=frames)
    figure.update_xaxes(visible=False, range=[-reach, reach])
    figure.update_yaxes(visible=False, range=[-reach, reach])
    slider = {"steps": stops, "active": len(stops) - 1, "x": 0.1, "len": 0.9, "currentvalue_prefix": "step "}
    button = {"type": "buttons", "buttons": [play], "x": 0.07, "y": -0.12, "showactive": False}
    return finish(figure, title, 480, sliders=[slider], updatemenus=[button])


def pairs(values: np.ndarray, title: str, lowest: float) -> go.Figure:
    """A number up to 1 for each pair of 2N views, in which rows i and i + N are views a and b of scan i."""
    names = [f"{scan + 1}{view}" for view in "ab" for scan in range(len(values) // 2)]
    trace = go.Heatmap(
        z=values.round(3), x=names, y=names, zmin=lowest, zmax=1, colorscale="Blues", texttemplate="%{z:.2f}"
    )
    figure = go.Figure(trace).update_xaxes(title="the other view", showline=False)
    figure.update_yaxes(title="the view that picks", autorange="reversed", showline=False)
    return finish(figure, title, 440, width=660)


def decision(positives: Any, negatives: Any, threshold: float, name: str, title: str) -> go.Figure:
    """Each scan's probability of a class, on an axis that is stretched near 0 and 1, and the threshold."""

    def logit(p: Any) -> Any:
        p = np.clip(p, 1e-3, 1 - 1e-3)
        return np.log(p / (1 - p)).astype(np.float32)

    figure, ticks = go.Figure(), np.array([0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999])
    for row, (p, colour) in enumerate([(negatives, GREY), (positives, colours([name])[name])]):
        spread = np.random.default_rng(0).uniform(-0.35, 0.35, len(p)).astype(np.float32)
        figure.add_scatter(
            x=logit(p), y=row + spread, mode="markers", marker_color=colour, opacity=0.7, hoverinfo="skip"
        )
    line = {"x0": float(logit(threshold)), "x1": float(logit(threshold)), "y0": -0.5, "y1": 1.5}
    figure.update_xaxes(
        title=f"probability of {text(name)}", tickvals=logit(ticks), ticktext=[f"{100 * t:g}%" for t in ticks]
    )
    figure.update_yaxes(tickvals=[0, 1], ticktext=["other scans", text(name)], showgrid=False)
    return finish(figure, title, 320, showlegend=False, shapes=[{"type": "line", "line_color": INK, **line}])


def atlas(
    space: pd.DataFrame,
    ringed: list[int],
    pictures: Sequence[np.ndarray],
    captions: Sequence[str],
    title: str,
) -> go.Figure:
    """A UMAP by class with some rows ringed, the first most boldly, and up to six pictures beside it."""
    figure, rings = scatter(space, "label", title), space.loc[ringed]
    marker = {"symbol": "circle-open", "color": INK, "size": [20] + [11] * (len(rings) - 1), "line_width": 2}
    figure.add_scatter(
        x=rings["umap_x"],
        y=rings["umap_y"],
        mode="markers",
        marker=marker,
        showlegend=False,
        hoverinfo="skip",
    )
    images, notes = [], []
    for at, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        place = {
            "x": 0.64 + 0.24 * (at % 2),
            "y": 0.96 - at // 2 / 3,
            "xref": "paper",
            "yref": "paper",
            "xanchor": "center",
        }
        images.append(
            {"source": data_uri(picture, 240), "sizex": 0.23, "sizey": 0.28, "yanchor": "top", **place}
        )
        notes.append(
            {"text": text(caption), "showarrow": False, "yanchor": "bottom", "font_size": 11, **place}
        )
    legend = {"orientation": "h", "y": 0, "yanchor": "top"}
    return figure.update_layout(
        images=images,
        annotations=notes,
        xaxis_domain=[0, 0.5],
        height=560,
        legend=legend,
        margin={"l": 10, "r": 10},
    )


def framework(scan: np.ndarray, first: np.ndarray, second: np.ndarray) -> go.Figure:
    """The path of one scan through pre-training, on a canvas of 100 by 40."""
    figure = go.Figure()
    blue, red = PALETTE[:2]

    def label(x: float, y: float, words: str, colour: str | None = None) -> None:
        frame = (
            {"bordercolor": colour, "borderwidth": 2, "borderpad": 8, "bgcolor": "white"} if colour else {}
        )
        figure.add_annotation(x=x, y=y, text=words, showarrow=False, font_size=12, **frame)

    def arrow(x0: float, y0: float, x1: float, y1: float, colour: str = GREY) -> None:
        figure.add_annotation(
            ax=x0, ay=y0, x=x1, y=y1, axref="x", ayref="y", arrowhead=2, arrowcolor=colour, text=""
        )

    for picture, x, y, name in [
        (scan, 8, 24, "a scan"),
        (first, 29, 33, "view a"),
        (second, 29, 15, "view b"),
    ]:
        place = {"x": x, "y": y, "xref": "x", "yref": "y", "xanchor": "center", "yanchor": "middle"}
        figure.add_layout_image(source=data_uri(picture, 200), sizex=15, sizey=9, **place)
        label(x, y + 5.5, name)
    for y in (33, 15):
        arrow(16, 24 + (y - 24) / 4, 21, y)
        arrow(37, y, 42, 24 + (y - 24) / 3)
    label(47, 24, "<b>encoder</b><br>kept", INK)
    arrow(53, 24, 63, 24)
    label(58, 26, "features Y")
    label(69, 24, "<b>projector</b><br>thrown away", GREY)
    arrow(76, 24, 83, 24, blue)
    label(79.5, 26, "Z")
    label(91, 24, "<b>contrastive loss</b><br>match a with b", blue)
    arrow(58, 24, 58, 11, red)
    label(58, 7, "<b>LID term R</b><br>keep neighbourhoods rich", red)
    arrow(70, 7, 83, 7, red)
    arrow(91, 20, 91, 11, blue)
    label(91, 7, "<b>minimise</b><br>loss \N{MINUS SIGN} \N{GREEK SMALL LETTER BETA} R", INK)
    figure.update_xaxes(visible=False, range=[0, 100]).update_yaxes(visible=False, range=[1, 41])
    return finish(
        figure, "One step of pre-training", 380, width=900, margin={"l": 0, "r": 0, "t": 40, "b": 0}
    )
