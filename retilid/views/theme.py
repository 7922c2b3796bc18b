"""One look for every figure."""

from collections.abc import Iterable
from html import escape
from itertools import cycle

import plotly.graph_objects as go

# Okabe and Ito's palette, which stays distinct under colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31")
GREY, INK = "#8A939C", "#1F2933"
DASHED = {"dash": "dash", "color": GREY}  # a line to compare with
FIXED = dict(zip(["NORMAL", "CNV", "DME", "DRUSEN"], PALETTE, strict=False)) | {"": GREY}

_AXIS = {"gridcolor": "#E8EBEE", "zeroline": False, "showline": True, "linecolor": GREY, "automargin": True}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": INK},
        "title": {"x": 0, "xref": "paper", "font": {"size": 15}},
        "colorway": PALETTE,
        "colorscale": {"sequential": "Viridis"},
        "hovermode": "closest",
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "margin": {"l": 60, "r": 20, "t": 50, "b": 50},
    }
)


def text(value: object) -> str:
    """Plotly reads tags in labels, so users' names are escaped."""
    return escape(str(value), quote=False) or "unlabelled"


def colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each name. The four usual classes keep theirs in every figure."""
    ordered = list(dict.fromkeys(names))
    taken = {FIXED.get(name) for name in ordered}
    spare = cycle(colour for colour in PALETTE if colour not in taken)
    return {name: FIXED.get(name) or next(spare) for name in ordered}


def finish(figure: go.Figure, title: str, height: int = 380, **layout: object) -> go.Figure:
    return figure.update_layout(template=TEMPLATE, title_text=text(title), height=height, **layout)
