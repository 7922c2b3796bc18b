"""A figure that redraws itself when its controls move. It is a thin shell: `draw` does all the work."""

from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go


def show(live: go.FigureWidget, figure: go.Figure) -> None:
    """Turn a figure on the page into another with the same traces, in one message to the browser."""
    with live.batch_update():
        for old, new in zip(live.data, figure.data, strict=True):
            old.update({name: value for name, value in new.to_plotly_json().items() if name != "type"})
        for name, value in figure.layout.to_plotly_json().items():
            if name in ("images", "annotations", "shapes"):
                live.layout[name] = value
            elif name != "template":
                live.layout.update({name: value})


def slider(values: Iterable[Any], start: Any) -> widgets.SelectionSlider:
    return widgets.SelectionSlider(options=list(values), value=start, continuous_update=False)


def menu(values: Iterable[Any], start: Any = None) -> widgets.Dropdown:
    options = list(values)
    return widgets.Dropdown(options=options, value=options[0] if start is None else start)


class Explorer(widgets.VBox):
    """`draw` takes the controls' values by name, and returns a figure that always has the same traces."""

    def __init__(self, draw: Callable[..., go.Figure], **controls: widgets.ValueWidget) -> None:
        self.draw, self.controls = draw, controls
        self.figure = go.FigureWidget(self.snapshot())
        for name, control in controls.items():
            control.description = name.replace("_", " ")
            control.style.description_width = "100px"  # the default cuts longer names short
            control.observe(lambda _: show(self.figure, self.snapshot()), "value")
        super().__init__(
            [widgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"}), self.figure]
        )

    def snapshot(self) -> go.Figure:
        """What it shows now, as an ordinary figure that also appears where widgets do not."""
        return self.draw(**{name: control.value for name, control in self.controls.items()})
