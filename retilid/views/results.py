"""Figures of a classifier's scores."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from retilid.summary import FEATURE_NAMES, PROTOCOL_NAMES
from retilid.views.theme import DASHED, PALETTE, colours, finish, text


def label_budget(table: list[dict[str, Any]], title: str) -> go.Figure:
    """Accuracy and its interval against the number of labels, from the `table` of a run's metrics."""
    rows = pd.DataFrame(table)
    chance = rows["accuracy"][rows["protocol"] == "chance"].item()
    rows = rows[~rows["protocol"].isin(["knn", "chance"])]
    names = PROTOCOL_NAMES | {"delivered": "delivered classifier"}
    figure = go.Figure()
    for (features, protocol), line in rows.groupby(["features", "protocol"], sort=False):
        low, high = zip(*line["accuracy_interval"], strict=True)
        delivered = protocol == "delivered"
        figure.add_scatter(
            x=line["labels"],
            y=line["accuracy"],
            error_y={"array": high - line["accuracy"], "arrayminus": line["accuracy"] - low, "thickness": 1},
            name=f"{FEATURE_NAMES[features]}: {names[protocol]}",
            marker={"size": 12, "symbol": "star", "color": "black"} if delivered else {"size": 7},
            line_color="black" if delivered else PALETTE[len(figure.data) - 1],
        )
    figure.add_hline(chance, line=DASHED, annotation_text="chance")
    figure.update_xaxes(type="log", title="labelled training scans", tickvals=rows["labels"].unique())
    return finish(figure.update_yaxes(title="test accuracy", tickformat=".0%", range=[0, 1.03]), title, 420)


def confusion(counts: list[list[int]], classes: list[str], title: str) -> go.Figure:
    names = [text(name) for name in classes]
    trace = go.Heatmap(z=counts, x=names, y=names, texttemplate="%{z}", colorscale="Blues", showscale=False)
    figure = go.Figure(trace).update_xaxes(title="predicted", type="category", showline=False)
    figure.update_yaxes(title="true", type="category", autorange="reversed", showline=False)
    return finish(figure, title, 160 + 55 * len(names), width=max(560, 260 + 60 * len(names)), margin_l=110)


def roc_and_pr(curves: pd.DataFrame, title: str) -> go.Figure:
    """From the table that `analysis.metrics.curves` returns."""
    figure = make_subplots(1, 2, horizontal_spacing=0.12)
    shades = colours(curves["label"])
    for (name, kind), points in curves.groupby(["label", "curve"]):
        figure.add_scatter(
            x=points["x"].round(4),
            y=points["y"].round(4),
            name=text(name),
            legendgroup=text(name),
            showlegend=kind == "ROC",
            mode="lines",
            line={"color": shades[name], "shape": "linear" if kind == "ROC" else "hv"},
            row=1,
            col=1 if kind == "ROC" else 2,
        )
    figure.update_xaxes(range=[-0.02, 1.02]).update_yaxes(range=[-0.02, 1.02])
    axes = {"xaxis_title": "1 - specificity", "yaxis_title": "sensitivity"}
    return finish(figure, title, 420, xaxis2_title="recall", yaxis2_title="precision", **axes)


def reliability(bands: pd.DataFrame, title: str) -> go.Figure:
    """From the table that `analysis.calibration.reliability` returns."""
    figure = go.Figure()
    figure.add_scatter(x=[0, 1], y=[0, 1], mode="lines", line=DASHED, name="calibrated")
    figure.add_scatter(
        x=bands["confidence"],
        y=bands["accuracy"],
        error_y={"array": bands["high"] - bands["accuracy"], "arrayminus": bands["accuracy"] - bands["low"]},
        text=[f"{count:,} " for count in bands["scans"]],
        textposition="top left",
        mode="markers+text",
        marker={"size": 9, "color": PALETTE[0]},
        name="scans (counted), with a 95% interval",
    )
    figure.update_traces(error_y={"thickness": 1, "color": PALETTE[0]}, selector=1)
    figure.update_xaxes(title="probability given to the predicted class", tickformat=".0%", range=[0, 1.03])
    figure.update_yaxes(title="share that is right", tickformat=".0%", range=[-0.02, 1.08])
    return finish(figure, title, 440)
