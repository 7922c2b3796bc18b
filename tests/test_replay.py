"""That a step can be captured, shown on the CPU. tests/test_cuda.py has the real graph."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from retilid.training import loop
from retilid.training.feed import Feed
from retilid.training.pretraining import Pretraining, pretraining_recipe
from retilid.training.steps import Replayed, Step


class Tape(TorchDispatchMode):
    """As a CUDA graph: the same operations, with the same numbers, on the same memory, and no Python."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert function.__name__.split(".")[0] not in ("_local_scalar_dense", "nonzero")
        if function.namespace == "aten":
            self.operations.append((function, args, kwargs or {}, tree_leaves(result)))
        return result

    @torch.no_grad()
    def play(self):
        for function, args, kwargs, places in self.operations:
            if not function.is_view:
                for place, value in zip(places, tree_leaves(function(*args, **kwargs)), strict=True):
                    if place is not None and place is not value:
                        assert place.shape == value.shape
                        place.data.copy_(value)


class Taped(Replayed):
    warm_up = Step.take

    def capture(self):
        tape, plays = Tape(), []
        tape.operations = []
        with tape:
            terms = self.take(*self.inputs)

        def replay():
            if plays:  # unlike a capture, taping has taken the first step already
                tape.play()
            plays.append(1)
            return terms

        return replay


@pytest.mark.parametrize(
    ("settings", "in_python"),
    [
        ({"augment": "simclr", "optimizer": "sgd", "queue_size": 64}, 6),  # two steps fill the queue
        ({"lid_delay": 1, "lid_skip_partner": True}, 8),
        ({"method": "simsiam"}, 4),
        ({"method": "barlow"}, 4),
        ({"method": "ijepa"}, 12),  # it reads the clock, so it is never captured
    ],
    ids=str,
)
def test_replayed_steps_train_as_plain_ones_do(scans, quick, monkeypatch, settings, in_python):
    config = quick(epochs=3, beta=0.5, base_lr=2**-4, precision="float32", **settings)
    feed, results = Feed(scans.images(config), np.arange(64), torch.device("cpu")), []
    monkeypatch.setattr(loop.Recipe, "rate", lambda self, step, _: 2.0 ** -(8 + step % 3))  # exact in float32
    for kind in (Step, Taped):
        monkeypatch.setattr(loop, "_kind_of_step", lambda *_, kind=kind: kind)
        objective, calls = Pretraining(config), []
        objective.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        history = loop.train(objective, feed, pretraining_recipe(config))
        results.append([row[name] for row in history for name in ("loss", "lid", "effective_rank")])
    assert results[1] == pytest.approx(results[0], rel=1e-3) and len(calls) == in_python
