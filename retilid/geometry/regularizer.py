"""The LID term, for any training loop."""

import math
from typing import get_args

import torch
from torch import Tensor, nn

from retilid.config import Form
from retilid.errors import RetilidError, check_choice
from retilid.geometry.estimators import fisher_rao, moments
from retilid.geometry.neighbours import training_distances


class LIDRegularizer(nn.Module):
    """Features (n, d) in, the scalar R out. Train on `loss - beta * R` (Eq. 11).

    `form` is "rms" (Eq. 6: root mean square of |ln LID|), "mean_abs" (their mean) or "direct" (mean LID).
    Neighbours come from the batch and from a queue of the last `queue_size` rows seen in training mode,
    and carry no gradient. R is 0 when the two cannot supply k: while the queue fills, or for a short
    last batch. A k too large for the first batch and a full queue is refused, as R would always be 0.
    `lids` holds the last call's estimates.

    `normalize` scales the rows to unit length first. `skip_partner` takes the rows as two views of n / 2
    images, one view after the other, and keeps a row's partner out of its neighbours.
    """

    def __init__(
        self,
        k: int = 32,
        form: Form = "rms",
        queue_size: int = 0,
        *,
        normalize: bool = False,
        skip_partner: bool = False,
    ) -> None:
        super().__init__()
        check_choice("form", form, get_args(Form))
        if k < 2 or queue_size < 0:
            raise RetilidError(f"k must be 2 or more and queue_size 0 or more, not {k} and {queue_size}.")
        self.k, self.form, self.queue_size = k, form, queue_size
        self.normalize, self.skip_partner = normalize, skip_partner
        self.queue = torch.empty(0)
        self.lids = torch.empty(0)
        self.k_has_fitted = False

    def forward(self, features: Tensor) -> Tensor:
        if features.ndim != 2:
            raise RetilidError(f"features must have shape (rows, dimensions), not {tuple(features.shape)}.")
        if self.skip_partner and len(features) % 2:
            raise RetilidError(f"skip_partner needs two views of each image, not {len(features)} rows.")
        others = len(features) - (2 if self.skip_partner else 1)
        self.k_has_fitted |= self.k <= others + self.queue_size
        if not self.k_has_fitted:
            raise RetilidError(
                f"k={self.k} does not fit {len(features)} rows and queue_size={self.queue_size}. "
                "Lower k or raise queue_size."
            )
        y = features.to(torch.promote_types(features.dtype, torch.float32))
        y = nn.functional.normalize(y) if self.normalize else y
        queue = self.queue.to(y)
        enough = self.k <= others + len(queue)
        r = training_distances(y, self.k, queue, self.skip_partner) if enough else None
        if self.training and self.queue_size:
            rows = torch.cat([y.detach(), queue])[: self.queue_size]
            self.queue = queue.copy_(rows) if len(queue) == len(rows) else rows  # in place, for CUDA graphs
        if r is None:
            self.lids = y.new_empty(0)
            return y.abs().sum() * 0  # a zero that `backward` accepts

        lids = moments(r, floor=1e-6 * r[:, -1].detach() + 1e-12)  # a collapsed batch reads as LID 1
        self.lids = lids.detach()
        if self.form == "rms":  # unlike sqrt, a norm has a finite gradient at 0
            return torch.linalg.vector_norm(fisher_rao(lids)) / math.sqrt(len(lids))
        return (fisher_rao(lids) if self.form == "mean_abs" else lids).mean()

    # The queue's shape is unknown until the first batch, so it joins `state_dict` as extra state.
    def get_extra_state(self) -> Tensor:
        return self.queue.clone()

    def set_extra_state(self, state: Tensor) -> None:
        self.queue = state.clone()
