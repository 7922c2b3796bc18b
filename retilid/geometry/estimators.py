"""Local intrinsic dimensionality (LID) and the quantities derived from it."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from retilid.errors import RetilidError, check_choice
from retilid.geometry.neighbours import exact_distances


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


def lid(points: Any, k: int = 32, method: str = "mle") -> Any:
    """The LID around each row, from its k nearest others: (n, d) -> (n,).

    An array gives an array and a tensor gives a tensor, without gradient. `method` is "mle" (Eq. 2) or
    "moments" (Eq. 4). A row with an exact duplicate has no LID: it gets NaN, and a warning counts them.
    Near copies make the estimates far too low, and get a warning too.
    A row whose k neighbours are all equally far gets infinity.
    """
    check_choice("method", method, ESTIMATORS)
    if isinstance(points, Tensor):
        x = points.detach().to(points.device if points.is_cuda else "cpu").double()  # MPS has no float64
    else:
        x = torch.from_numpy(np.array(points, dtype=np.float64, order="C"))
    if x.ndim != 2 or x.shape[1] == 0:
        raise RetilidError(f"points must have shape (rows, dimensions), not {tuple(x.shape)}.")
    if not isinstance(k, int | np.integer) or not 2 <= k < len(x):
        raise RetilidError(f"k must be a whole number from 2 to one less than the {len(x)} rows, not {k}.")
    if not x.isfinite().all():
        raise RetilidError("points hold NaN or infinity. Remove those rows first.")

    r = exact_distances(x, k)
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
