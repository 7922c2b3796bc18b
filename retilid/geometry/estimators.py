"""Local intrinsic dimensionality (LID) and the quantities derived from it."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retilid.errors import RetilidError, check_choice
from retilid.geometry.neighbours import exact_distances, reference_distances


def mle(r: Tensor) -> Tensor:
    """Maximum-likelihood LID (Eq. 2) from sorted distances: (n, k) -> (n,)."""
    return 1 / (r[:, -1:] / r[:, :-1]).log().mean(1)


def moments(r: Tensor, floor: Tensor | float = 0.0) -> Tensor:
    """Method-of-moments LID (Eq. 3 and 4) from sorted distances: (n, k) -> (n,).

    Departure: `floor` is added above and below the line, so that training survives equal distances.
    """
    gap = (r[:, -1:] - r).mean(1)  # r_k - mu, in a form that rounding cannot make negative
    return (r.mean(1) + floor) / (gap + floor)


def fisher_rao(a: Tensor, b: Tensor | float = 1.0) -> Tensor:
    """Asymptotic Fisher-Rao distance between neighbourhoods of LID `a` and `b`; Eq. 5 has b = 1."""
    return (a / b).log().abs()


def count_near_twins(r: Tensor) -> int:
    """How many rows have near copies, from sorted distances (n, k); 0 if chance could account for them.

    Copies show as a leap from one distance to the next. Chance leaps most on a line, where about one row
    in `factor` has a leap of that factor.
    """
    leaps = (r[:, 1:] / r[:, :-1]).amax(1)
    for factor in (10, 1000):  # loose copies of many rows, or close copies of a few
        count = int((leaps > factor).sum())
        if count > 3 * len(r) / factor + 5:
            return count
    return 0


ESTIMATORS: dict[str, Any] = {"mle": mle, "moments": moments}
METRICS = ("euclidean", "cosine")
SAME_DIRECTION = 2**-23  # rounding to float32 can turn two multiples of one row this far apart


def check_options(k: int, rows: int, method: str, metric: str) -> None:
    """`rows` is how many points the neighbours come from."""
    check_choice("method", method, ESTIMATORS)
    check_choice("metric", metric, METRICS)
    if not isinstance(k, int | np.integer) or not 2 <= k < rows:
        raise RetilidError(f"k must be a whole number from 2 to one less than the {rows} rows, not {k}.")


def _as_float64(name: str, points: Any, metric: str) -> Tensor:
    """Checked rows (n, d). For the cosine metric they have length 1."""
    if isinstance(points, Tensor):
        x = points.detach().to(points.device if points.is_cuda else "cpu").double()  # MPS has no float64
    else:
        x = torch.from_numpy(np.array(points, dtype=np.float64, order="C"))
    if x.ndim != 2 or x.shape[1] == 0:
        raise RetilidError(f"{name} must have shape (rows, dimensions), not {tuple(x.shape)}.")
    if not x.isfinite().all():
        raise RetilidError(f"{name} hold NaN or infinity. Remove those rows first.")
    if metric != "cosine":
        return x
    lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    count = int((lengths == 0).sum())
    if count:
        raise RetilidError(
            f"{count} of the {name} are all zeros, and have no cosine. Remove those rows first."
        )
    return x / lengths


def _neighbour_distances(x: Tensor, reference: Tensor | None, k: int, rounding: float) -> Tensor:
    """Sorted, (n, k), with 0 for any distance that is no more than `rounding`."""
    r = exact_distances(x, k) if reference is None else reference_distances(x, reference, k + 1)
    r = r.masked_fill(r <= rounding, 0)
    if reference is None:
        return r
    return torch.where(r[:, :1] == 0, r[:, 1:], r[:, :-1])  # a first exact match is the point itself


def lid(
    points: Any, k: int = 32, method: str = "mle", reference: Any = None, metric: str = "euclidean"
) -> Any:
    """The LID around each row, from its k nearest others: (n, d) -> (n,).

    An array gives an array and a tensor gives a tensor, without gradient. `method` is "mle" (Eq. 2) or
    "moments" (Eq. 4). With `reference` (m, d), the neighbours are its rows; a point that is among them is
    not its own neighbour. `metric="cosine"` measures between the rows scaled to length 1, which is
    sqrt(2 - 2 cos): 1 - cos itself grows as a distance squared, and would halve every LID.

    A row with an exact duplicate has no LID: it gets NaN, and a warning counts them.
    Near copies make the estimates far too low, and get a warning too.
    A row whose k neighbours are all equally far gets infinity.
    """
    x, pool = _as_float64("points", points, metric), None
    if reference is not None:
        pool = _as_float64("reference points", reference, metric).to(x.device)
        if pool.shape[1] != x.shape[1]:
            raise RetilidError(f"reference must have the points' {x.shape[1]} columns, not {pool.shape[1]}.")
    check_options(k, len(x if pool is None else pool), method, metric)

    r = _neighbour_distances(x, pool, k, SAME_DIRECTION if metric == "cosine" else 0)
    duplicated = r[:, 0] == 0
    if count := int(duplicated.sum()):
        warnings.warn(f"{count} of {len(x)} rows have an exact duplicate; their LID is NaN.", stacklevel=2)
    if count := count_near_twins(r[~duplicated]):
        warnings.warn(
            f"{count} of {len(x)} rows have a near twin, which drags their LID down and makes it "
            "meaningless. Keep one row of each set of twins.",
            stacklevel=2,
        )
    values = ESTIMATORS[method](r).masked_fill(duplicated, torch.nan)
    if isinstance(points, Tensor):
        return values.to(torch.promote_types(points.dtype, torch.float32)).to(points.device)
    return values.numpy()


def effective_rank(points: Any) -> float:
    """A global count of directions: exp of the entropy of the centred rows' singular values."""
    x = torch.as_tensor(points).detach().cpu().double()
    spread = torch.linalg.svdvals(x - x.mean(0))
    return float(torch.special.entr(spread / spread.sum()).sum().exp()) if spread.any() else 0.0
