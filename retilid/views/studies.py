"""Figures of a study. They take what `studies.tables` returns, with shares as fractions."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from retilid.views.theme import DASHED, GREY, INK, PALETTE, finish, text


def seeds(scores: pd.DataFrame, title: str) -> go.Figure:
    """A dot for each seed of each arm, and their mean."""
    names, figure = [text(name) for name in scores.index], go.Figure()
    for seed in scores:
        figure.add_scatter(x=scores[seed], y=names, name=f"seed {seed}", mode="markers", marker_size=8)
    mark = {"symbol": "line-ns", "size": 16, "line": {"width": 2, "color": INK}}
    figure.add_scatter(x=scores.mean(axis=1), y=names, name="mean", mode="markers", marker=mark)
    figure.update_xaxes(title="test accuracy", tickformat=".0%")
    return finish(figure.update_yaxes(type="category", autorange="reversed"), title, 150 + 28 * len(names))


def forest(
    panels: Mapping[str, pd.DataFrame], title: str, unit: str = "gain in points", scale: float = 100
) -> go.Figure:
    """Paired differences and their intervals, a panel for each comparison of the same arms."""
    figure = make_subplots(1, len(panels), shared_yaxes=True, subplot_titles=list(panels))
    for column, compared in enumerate(panels.values(), 1):
        rows = compared[["difference", "low", "high"]].dropna(subset="difference") * scale
        clear = (rows["low"] > 0) | (rows["high"] < 0)
        figure.add_scatter(
            x=rows["difference"],
            y=[text(name) for name in rows.index],
            error_x={"array": rows["high"] - rows["difference"], "color": GREY, "thickness": 1.5},
            mode="markers",
            marker={
                "size": 9,
                "color": PALETTE[0],
                "symbol": ["circle" if c else "circle-open" for c in clear],
            },
            name="",
            row=1,
            col=column,
        )
    figure.update_xaxes(title=unit, zeroline=True, zerolinecolor=INK, rangemode="tozero")
    figure.update_yaxes(type="category", autorange="reversed").update_annotations(font_size=13)
    return finish(figure, title, 180 + 28 * len(rows), showlegend=False, margin_t=80)


def sweep(panels: Mapping[str, pd.DataFrame], title: str) -> go.Figure:
    """Mean and SD along the arms after the first, which is drawn as a dashed level."""
    figure = make_subplots(1, len(panels), subplot_titles=list(panels), horizontal_spacing=0.08)
    for column, compared in enumerate(panels.values(), 1):
        rows, place = compared[1:], {"row": 1, "col": column}
        values = [name.partition("=")[2] for name in rows.index]
        spread = {"array": rows["sd"], "thickness": 1}
        figure.add_scatter(x=values, y=rows["mean"], error_y=spread, line_color=PALETTE[0], name="", **place)
        figure.add_hline(compared["mean"].iloc[0], line=DASHED, **place)
    figure.update_xaxes(type="category", title=compared.index[-1].partition("=")[0])
    figure.update_yaxes(tickformat=".1~%").update_annotations(font_size=13)
    return finish(figure, title, showlegend=False, margin_t=80, yaxis_title="test accuracy")
