"""Scans as pictures. They go in as small JPEGs, since one heatmap of a scan weighs as much as fifty."""

import base64
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import plotly.graph_objects as go
from PIL import Image

from retilid.views.theme import PALETTE, finish, text

if TYPE_CHECKING:
    from retilid.analysis.gradcam import Explanation

PAGE_WIDTH, CAPTION_HEIGHT = 900, 26


def overlay(scan: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """A grey scan as RGB, tinted from red to yellow where `heat` rises from 0 to 1."""
    heat = heat.astype(np.float32)[..., None]
    tint = (255, 40, 0) + heat**2 * (0, 190, 0)
    return (scan[..., None] * (1 - 0.5 * heat) + tint * 0.5 * heat).astype(np.uint8)


def data_uri(picture: np.ndarray, width: int, quality: int = 80) -> str:
    image, buffer = Image.fromarray(picture), io.BytesIO()
    size = (width, max(1, round(width * image.height / image.width)))
    image.resize(size, Image.Resampling.BICUBIC).save(buffer, "JPEG", quality=quality)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def gallery(
    pictures: Sequence[np.ndarray | None], captions: Sequence[str], title: str, columns: int = 4
) -> go.Figure:
    """A grid of uint8 pictures, grey or RGB, each under its caption and in its own proportions.

    None leaves a place empty.
    """
    width, rows = PAGE_WIDTH // columns, math.ceil(len(pictures) / columns)
    images, notes, top = [], [], 0.0  # added to the figure together, which is ten times quicker
    for row in range(rows):
        span = slice(row * columns, (row + 1) * columns)
        cells = [
            (column, p, captions[span][column]) for column, p in enumerate(pictures[span]) if p is not None
        ]
        height = width * min(max(picture.shape[0] / picture.shape[1] for _, picture, _ in cells), 1)
        top += CAPTION_HEIGHT if any(captions[span]) else 4
        for column, picture, caption in cells:
            place = {"x": column + 0.5, "y": top, "xref": "x", "yref": "y", "xanchor": "center"}
            source = data_uri(picture, min(round(1.3 * width), max(picture.shape[1], 224)))
            images.append({"source": source, "sizex": 0.98, "sizey": height, "yanchor": "top", **place})
            words = text(caption) if caption else ""
            notes.append({"text": words, "showarrow": False, "yanchor": "bottom", **place})
        top += height
    figure = go.Figure(layout={"images": images, "annotations": notes}).update_annotations(font_size=11)
    figure.update_xaxes(visible=False, range=[0, columns]).update_yaxes(visible=False, range=[top, 0])
    return finish(figure, title, round(top) + 45, margin={"l": 0, "r": 0, "t": 40, "b": 5})


def heatmaps(maps: Sequence[tuple[str, Explanation]], title: str) -> go.Figure:
    """Grad-CAMs by the name of their model, with a column for each model."""
    pictures: list[np.ndarray | None] = []
    captions, models = [], len(dict(maps))
    spare = max(4 - models, 0)  # empty places, so that a few models are not shown huge
    for start in range(0, len(maps), models):
        row = maps[start : start + models]
        pictures += [overlay(found.scan, found.heat) for _, found in row] + [None] * spare
        for name, found in row:
            verdict = f"{found.label} {found.probability:.0%}"
            captions.append(f"{name}: {verdict}" if start == 0 else verdict)
        captions += [""] * spare
    return gallery(pictures, captions, title, models + spare)


def annotated(scan: np.ndarray, depths: dict[str, float], column: int, title: str) -> go.Figure:
    """A scan with a name beside each of some depths, in pixels, of one column."""
    height, width = scan.shape
    place = {"x": 0, "y": 0, "sizex": width, "sizey": height, "xref": "x", "yref": "y", "sizing": "stretch"}
    figure = go.Figure().add_layout_image(source=data_uri(scan, 2 * width), **place)
    for (name, depth), y in zip(depths.items(), np.linspace(0.1, 0.9, len(depths)) * height, strict=True):
        pointer = {"x": column, "y": depth, "ax": 1.1 * width, "ay": y, "axref": "x", "ayref": "y"}
        figure.add_annotation(
            text=name, xanchor="left", arrowcolor=PALETTE[4], arrowhead=6, arrowwidth=1.2, **pointer
        )
    figure.update_xaxes(visible=False, range=[0, 1.6 * width]).update_yaxes(visible=False, range=[height, 0])
    return finish(figure, title, 440, width=PAGE_WIDTH, margin={"l": 0, "r": 0, "t": 40, "b": 5})
