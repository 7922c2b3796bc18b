import numpy as np
import pytest
import timm
import torch
from lightly.loss import NTXentLoss
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import retilid
from retilid import RetilidError
from retilid.devices import pick_device
from retilid.methods.simclr import nt_xent
from retilid.methods.weights import starting_encoder
from retilid.recipes import METHODS
from retilid.training import loop
from retilid.training.feed import Feed
from retilid.training.pretraining import Pretraining, pretraining_recipe
from retilid.training.supervised import Supervised, train_classifier


@pytest.fixture
def feed(scans, quick):
    return Feed(scans.images(quick()), np.arange(len(scans)), torch.device("cpu"))


def fit(feed, config, checkpoint=None):
    objective = Pretraining(config)
    return objective, loop.train(objective, feed, pretraining_recipe(config), checkpoint)


def test_nt_xent_agrees_with_lightly():
    z = torch.randn(12, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, theirs = nt_xent(z, 0.1), NTXentLoss(0.1)(z[:6], z[6:])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, z)[0] for loss in (ours, theirs)))


def test_a_large_beta_raises_lid(feed, quick):
    def median_lid(beta, seed):
        """On fresh views, and by the estimator that the term does not use."""
        objective, _ = fit(feed, quick(beta=beta, epochs=25, seed=seed))
        with torch.no_grad():
            rng = torch.Generator().manual_seed(9)
            _, features = objective.eval().method(torch.tensor(feed.images), rng, objective.clock)
        return retilid.lid(features, 8, "mle").median()

    assert np.mean([median_lid(1, seed) / median_lid(0, seed) for seed in range(3)]) > 1.2


def test_history_records_both_terms_lid_and_rank(feed, quick):
    _, history = fit(feed, quick(epochs=60, beta=0.05, crop_scale=1))
    first, last = history[0], history[-1]
    assert last["loss"] == pytest.approx(last["ssl_loss"] - 0.05 * last["lid_term"], abs=1e-5)
    assert last["ssl_loss"] < 0.9 * first["ssl_loss"] and last["epoch"] == 60
    assert np.log(last["lid"]) == pytest.approx(last["lid_term"], rel=0.15)
    assert 1 < last["effective_rank"] < 128 and 0 <= last["lid_below_1"] < 0.5


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("stop", [4, 6])  # at the end of an epoch, and inside one
def test_resuming_ends_with_the_same_weights_and_history(feed, quick, tmp_path, monkeypatch, optimizer, stop):
    config = quick(epochs=3, queue_size=40, k=36, beta=1, optimizer=optimizer)
    whole, whole_history = fit(feed, config)
    monkeypatch.setattr("retilid.training.checkpoints.SAVE_EVERY", 0)
    monkeypatch.setattr("retilid.training.checkpoints.WORK_PER_SAVE", 0)
    steps = []

    def count(*_):
        steps.append(1)
        if len(steps) == stop + 1:
            raise KeyboardInterrupt

    first, resumed = Pretraining(config), Pretraining(config)
    for objective in (first, resumed):
        objective.register_forward_hook(count)
    with pytest.raises(KeyboardInterrupt):
        loop.train(first, feed, pretraining_recipe(config), tmp_path / "checkpoint")
    history = loop.train(resumed, feed, pretraining_recipe(config), tmp_path / "checkpoint")
    assert len(steps) == 3 * (72 // 16) + 1  # only the broken step is taken twice
    assert [row | {"seconds": 0} for row in history] == [row | {"seconds": 0} for row in whole_history]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("step", "cause"), [(6, "non-finite ssl_loss"), (8, "non-finite weights")])
def test_a_non_finite_step_stops_and_spares_the_checkpoint(feed, quick, tmp_path, step, cause):
    objective, calls = Pretraining(config := quick(epochs=3)), iter(range(1, 100))
    next(objective.parameters()).register_hook(lambda grad: grad * (torch.nan if next(calls) == step else 1))
    with pytest.raises(RetilidError, match=f"epoch 2, with {cause}.*last checkpoint is intact"):
        loop.train(objective, feed, pretraining_recipe(config), tmp_path / "checkpoint")
    assert all(value.isfinite().all() for value in load_file(tmp_path / "checkpoint").values())


@pytest.mark.parametrize(
    "settings", [{"augment": "simclr"}, *({"method": name} for name in METHODS)], ids=str
)
def test_a_step_never_reads_a_value_back(quick, settings):
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.__name__.split(".")[0])
            return function(*args, **kwargs or {})

    seen, config = set(), quick(queue_size=16, finetune_augment="scanners", **settings)
    scans, positions = torch.randint(256, (16, 55, 128), dtype=torch.uint8), torch.arange(16)
    pretraining = Pretraining(config)
    pretraining.clock = loop.Clock(2)  # LFR's first step chooses its targets
    supervised = Supervised(pretraining.encoder, np.arange(16) % 2, config, frozen=False, balance=1)
    with Operations():
        for objective in (pretraining, pretraining, supervised):
            terms = objective(scans, positions, torch.Generator())
            terms["loss"].backward()
            assert {value.dtype for value in terms.values()} == {torch.float32}
    assert "convolution_backward" in seen and not seen & {"_local_scalar_dense", "nonzero", "equal"}


@pytest.mark.parametrize("protocol", ["linear", "finetune"])
def test_only_fine_tuning_moves_the_encoder_and_only_its_copy(feed, quick, protocol):
    encoder = Pretraining(config := quick(linear_epochs=2, classifier=protocol)).encoder
    before = {name: value.clone() for name, value in encoder.state_dict().items()}
    classifier = train_classifier(encoder, feed, np.arange(72) // 18, config, balance=0)
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0, check_stride=False)
    same = [torch.equal(value, before[name]) for name, value in classifier.encoder.state_dict().items()]
    assert set(same) == {protocol == "linear"} and classifier.head.weight.any()


@pytest.mark.parametrize(("balanced", "expected"), [(True, 0.5), (False, 0.1)])
def test_balancing_removes_the_class_prior(quick, balanced, expected):
    config, labels = quick(finetune_steps=60, finetune_lr=0.003), (np.arange(30) < 3).astype(int)
    feed = Feed(
        np.zeros((30, 55, 128), np.uint8), np.arange(30), torch.device("cpu")
    )  # nothing to learn from
    classifier = train_classifier(Pretraining(config).encoder, feed, labels, config, balanced)
    views = torch.rand(64, 1, 48, 112) * 0.03
    assert classifier.train()(views).softmax(1)[:, 1].mean().item() == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("name", ["regnety_002", "resnet18"])
def test_local_colour_weights_load_into_one_channel(tmp_path, name):
    colour = timm.create_model(name).eval()
    save_file(colour.state_dict(), tmp_path / "w.safetensors")
    encoder = starting_encoder(
        retilid.preset("fast", encoder=name, weights=tmp_path / "w.safetensors")
    ).eval()
    views = torch.rand(1, 1, 64, 64)
    expected = colour.forward_features(((views - 0.449) / 0.226).expand(1, 3, 64, 64)).mean((2, 3))
    torch.testing.assert_close(encoder(views), expected, rtol=1e-3, atol=1e-5)
    with pytest.raises(RetilidError, match="does not hold timm weights for resnet50"):
        starting_encoder(retilid.preset("fast", encoder="resnet50", weights=tmp_path / "w.safetensors"))


def test_incomplete_weights_are_refused(tmp_path):
    save_file({"stem.conv.weight": torch.ones(32, 3, 3, 3)}, tmp_path / "w.safetensors")
    with pytest.raises(RetilidError, match="does not hold timm weights"):
        starting_encoder(retilid.preset("fast", weights=tmp_path / "w.safetensors"))


def test_a_gpu_that_cannot_run_is_passed_over(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device().type != "cuda"


def test_a_small_set_is_repeated_within_an_epoch_and_never_within_a_batch(feed, quick, monkeypatch):
    seen, forward = [], Pretraining.forward
    monkeypatch.setattr(Pretraining, "forward", lambda *call: seen.append(call[2].tolist()) or forward(*call))
    _, history = fit(feed, quick(epochs=1, epoch_scans=160))
    assert len(history) == 1 and [len(set(batch)) for batch in seen] == [16] * 10
    assert np.bincount(np.ravel(seen)).max() == 3  # two and a half passes
