"""The LID of every layer of any network."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from retilid.errors import RetilidError, check_choice
from retilid.geometry.estimators import check_options, lid

MOST_COLUMNS = 8192  # a wider output is projected to so many
MOST_ELEMENTS = 2**27  # of the outputs that one pass over the inputs keeps: 512 MB in float32
WHOLE_MODEL = "(model)"
COLUMNS = ["layer", "call", "output", "type", "shape", "lid", "median", "note"]


class Key(NamedTuple):
    """One tensor that a forward pass makes."""

    layer: str
    call: int  # counted from 1, as a module can be used again
    output: str  # its place in a tuple or dict, as in "[0]"


@dataclass
class Inputs:
    """The arguments of a model. Every tensor among them has a row for each input."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        lengths = {len(x) for x in (*self.args, *self.kwargs.values()) if _has_rows(x)}
        if len(lengths) != 1:
            raise RetilidError(f"inputs must be tensors of one length, not of lengths {sorted(lengths)}.")
        return lengths.pop()

    def feed(self, model: nn.Module, rows: np.ndarray) -> Any:
        """The model's output for a copy of these rows, on its device and in its precision."""
        weight = next((x for x in model.parameters() if x.is_floating_point()), None)

        def batch(value: Any) -> Any:
            if not _has_rows(value):
                return value
            x = torch.as_tensor(value[rows])
            if weight is None:
                return x
            return x.to(weight) if x.is_floating_point() else x.to(weight.device)

        return model(*map(batch, self.args), **{name: batch(x) for name, x in self.kwargs.items()})


def lid_by_layer(
    model: nn.Module,
    inputs: Any,
    k: int = 32,
    *,
    layers: Iterable[str] | None = None,
    method: str = "mle",
    metric: str = "euclidean",
    batch_size: int = 32,
) -> pd.DataFrame:
    """The mean and median LID of what each module makes of the inputs, in the order in which they finish.

    `inputs` is a tensor or array, a tuple or dict of them as the model's arguments, or a DataLoader. Each
    input's whole feature map, or all of its tokens, is one point. `layers` picks modules by name. The model
    runs in eval mode, and is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise RetilidError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if batch_size < 1:
        raise RetilidError(f"batch_size must be 1 or more, not {batch_size}.")
    modules = {name or WHOLE_MODEL: module for name, module in model.named_modules()}
    wanted = [layers] if isinstance(layers, str) else list(modules if layers is None else layers)
    for name in wanted:
        check_choice("layer", name, modules)

    table = {}
    with _evaluating(model):
        data = _as_inputs(inputs)
        check_options(k, len(data), method, metric)
        layouts = _find_layouts(modules, wanted, data)
        for group in _groups_that_fit(layouts, len(data)):
            for key, points in _collect(modules, group, data, batch_size):
                table[key] = _summary(points, k, method, metric) | {"shape": group[key].shape}
    unmeasured = {"lid": math.nan, "median": math.nan, "note": "It has no row for each input."}
    rows = [
        key._asdict() | {"type": type(modules[key.layer]).__name__} | table.get(key, unmeasured)
        for key in layouts
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


@dataclass(frozen=True)
class Layout:
    """Where the inputs lie in an output: along `axis`, each with a block of this `shape`."""

    axis: int
    block: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.block[self.axis] == 1:
            return self.block[: self.axis] + self.block[self.axis + 1 :]
        return self.block

    def fits(self, x: Tensor, count: int) -> bool:
        return list(x.shape) == [n * count if i == self.axis else n for i, n in enumerate(self.block)]

    def rows(self, x: Tensor, count: int) -> Tensor:
        return x.movedim(self.axis, 0).reshape(count, -1).to(torch.promote_types(x.dtype, torch.float32))


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _as_inputs(inputs: Any) -> Inputs:
    if _has_rows(inputs):
        return Inputs((inputs,))
    if isinstance(inputs, tuple):
        return Inputs(inputs)
    if isinstance(inputs, Mapping):
        return Inputs(kwargs=dict(inputs))
    if isinstance(inputs, Dataset):
        raise RetilidError("inputs is a Dataset. Put it in a DataLoader.")
    try:  # a loader's batches, without any labels that follow them
        batches = [batch[0] if isinstance(batch, list | tuple) else batch for batch in inputs]
        if isinstance(batches[0], Mapping):
            return Inputs(kwargs={name: torch.cat([b[name] for b in batches]) for name in batches[0]})
        return Inputs((torch.cat(batches),))
    except (TypeError, RuntimeError, IndexError) as error:
        raise RetilidError(
            "inputs must be a tensor, an array, a tuple or dict of them, or a loader of tensors of one shape."
        ) from error


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradient. Afterwards every mode, buffer and random state is as before."""
    modes = {module: module.training for module in model.modules()}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    fused_attention = torch.backends.mha.get_fastpath_enabled()
    with torch.no_grad(), torch.random.fork_rng(devices=gpus):
        try:
            torch.backends.mha.set_fastpath_enabled(False)  # it would hide a Transformer's inner layers
            model.eval()
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fused_attention)
            for module, training in modes.items():
                module.training = training
            for name, buffer in model.named_buffers():
                if name in buffers and buffer.shape == buffers[name].shape:
                    buffer.data.copy_(buffers[name])


def _tensors_in(value: Any, place: str = "") -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors of an output, however nested, each with its place."""
    if isinstance(value, Tensor) and value.is_floating_point():
        yield place, value
    elif isinstance(value, Mapping):
        for name, part in value.items():
            yield from _tensors_in(part, f"{place}[{name!r}]")
    elif isinstance(value, tuple | list):
        for index, part in enumerate(value):
            yield from _tensors_in(part, f"{place}[{index}]")
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors_in(vars(value), place)


def _watch(
    modules: dict[str, nn.Module],
    data: Inputs,
    rows: np.ndarray,
    keep: Callable[[Key, Tensor], Tensor | None],
) -> dict[Key, Tensor]:
    """Run these rows, and copy what `keep` makes of each output before an in-place layer can change it."""
    kept: dict[Key, Tensor] = {}
    calls: Counter[str] = Counter()

    def record(name: str, _module: Any, _args: Any, output: Any) -> None:
        calls[name] += 1
        for place, tensor in _tensors_in(output):
            key = Key(name, calls[name], place)
            if (x := keep(key, tensor)) is not None:
                kept[key] = x.to("cpu", copy=True)

    with ExitStack() as hooks:
        for name, module in modules.items():
            if name != WHOLE_MODEL and not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        record(WHOLE_MODEL, None, None, data.feed(modules[WHOLE_MODEL], rows))
    return kept


def _find_layouts(modules: dict[str, nn.Module], wanted: list[str], data: Inputs) -> dict[Key, Layout | None]:
    """From batches of two and of three. Inputs are not always on the first axis, as in an LSTM's state."""

    def keep(key: Key, x: Tensor) -> Tensor | None:
        return x if key.layer in wanted else None

    twos, threes = (_watch(modules, data, np.arange(count), keep) for count in (2, 3))
    return {key: _layout(twos[key], three) if key in twos else None for key, three in threes.items()}


def _layout(two: Tensor, three: Tensor) -> Layout | None:
    for axis, size in enumerate(two.shape):
        layout = Layout(axis, (*two.shape[:axis], size // 2, *two.shape[axis + 1 :]))
        if two.numel() and layout.fits(two, 2) and layout.fits(three, 3):
            if size == 2:
                return layout
            # The axis is shared, as with Swin's windows. Each input's part must stay together.
            a, b = layout.rows(two, 2), layout.rows(three, 3)[:2]
            return layout if (a - b).norm() <= 0.01 * a.norm() else None
    return None


def _groups_that_fit(layouts: dict[Key, Layout | None], count: int) -> Iterator[dict[Key, Layout]]:
    group: dict[Key, Layout] = {}
    held = 0
    for key, layout in layouts.items():
        if layout is None:
            continue
        size = count * min(math.prod(layout.block), MOST_COLUMNS)
        if group and held + size > MOST_ELEMENTS:
            yield group
            group, held = {}, 0
        group[key] = layout
        held += size
    if group:
        yield group


def _collect(
    modules: dict[str, nn.Module], group: dict[Key, Layout], data: Inputs, batch_size: int
) -> Iterator[tuple[Key, Tensor]]:
    """One pass: the points (n, columns) of each output in the group that kept its layout throughout."""
    points: dict[Key, Tensor] = {}
    filled: Counter[Key] = Counter()
    project = _Projection()

    def keep(count: int, key: Key, x: Tensor) -> Tensor | None:
        return project(group[key].rows(x, count)) if key in group and group[key].fits(x, count) else None

    # Even batches, since a last one of a single row trips a model that squeezes.
    for rows in np.array_split(np.arange(len(data)), math.ceil(len(data) / batch_size)):
        for key, x in _watch(modules, data, rows, partial(keep, len(rows))).items():
            if key not in points:
                points[key] = x.new_empty(len(data), x.shape[1])
            points[key][rows] = x
            filled[key] += len(rows)
    for key in list(points):
        if filled[key] == len(data):
            yield key, points.pop(key)


class _Projection:
    """A count sketch, which keeps distances to about 1%: each column is added to a random one of
    `MOST_COLUMNS`, with a random sign.
    """

    def __init__(self) -> None:
        self.draws: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        count, width = x.shape
        if width <= MOST_COLUMNS:
            return x
        if width not in self.draws:
            rng = torch.Generator().manual_seed(0)
            signs = torch.randint(2, (width,), generator=rng) * 2.0 - 1
            self.draws[width] = torch.randint(MOST_COLUMNS, (width,), generator=rng), signs
        columns, signs = (draw.to(x.device) for draw in self.draws[width])
        return x.new_zeros(count, MOST_COLUMNS).scatter_add_(1, columns.expand(count, -1), x * signs)


def _summary(points: Tensor, k: int, method: str, metric: str) -> dict[str, Any]:
    """One layer's trouble is noted in its row, and spoils no other."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            lids = lid(points, k, method, metric=metric).numpy()
        except RetilidError as error:
            return {"lid": math.nan, "median": math.nan, "note": str(error)}
    notes = [str(warning.message) for warning in caught]
    if count := int(np.isinf(lids).sum()):
        notes.append(f"{count} of {len(lids)} rows have all their neighbours equally far, and are left out.")
    finite = pd.Series(lids[np.isfinite(lids)], dtype=float)
    return {"lid": finite.mean(), "median": finite.median(), "note": " ".join(notes)}
