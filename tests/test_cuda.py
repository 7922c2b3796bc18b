"""CUDA against the CPU. Run with `pytest -m cuda`; it needs no Jupyter stack and no download.

RETILID_TEST_DEVICE=cpu runs the same comparisons without a GPU, which checks the tests themselves.
"""

import os
from copy import deepcopy

import numpy as np
import pytest
import torch

import retilid
from retilid import augment
from retilid.devices import place
from retilid.methods.simclr import nt_xent
from retilid.recipes import METHODS
from retilid.training.feed import Feed
from retilid.training.loop import train
from retilid.training.pretraining import Pretraining, pretraining_recipe
from retilid.training.supervised import train_classifier

DEVICE = os.environ.get("RETILID_TEST_DEVICE", "cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
pytestmark = [pytest.mark.cuda, *[needs_gpu] * (DEVICE == "cuda")]


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["nt_xent", "rms", "mean_abs", "direct"])
def test_losses_and_their_gradients(name):
    results = []
    for device in ("cpu", DEVICE):
        x = random(64, 512).to(device).requires_grad_()
        loss = nt_xent(x, 0.1) if name == "nt_xent" else retilid.LIDRegularizer(16, name)(x)
        results.append((loss.cpu(), torch.autograd.grad(loss, x)[0].cpu()))
    (loss, gradient), (other_loss, other_gradient) = results
    torch.testing.assert_close(other_loss, loss, rtol=1e-3, atol=0)
    assert (other_gradient - gradient).norm() < 0.01 * gradient.norm()


def test_lid():
    points = random(3000, 64)
    torch.testing.assert_close(retilid.lid(points.to(DEVICE)).cpu(), retilid.lid(points))


def test_network_gradients(quick):
    original, views, gradients = Pretraining(quick()), random(32, 1, 48, 112), []
    for device in ("cpu", DEVICE):
        model = place(deepcopy(original), torch.device(device))
        y = model.encoder(views.to(device))
        (nt_xent(model.method.projector(y), 0.1) - 0.1 * model.regularizer(y)).backward()
        gradients.append(torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99  # outside the loop, cuDNN may convolve in TF32


@pytest.mark.parametrize("policy", augment.POLICIES.values())
def test_views_have_the_same_statistics(scans, quick, policy):
    batch, statistics = torch.tensor(scans.images(quick())).repeat(30, 1, 1), []
    for device in ("cpu", DEVICE):
        views = augment.random_views(
            batch.to(device), (48, 112), policy, torch.Generator(device).manual_seed(0)
        )
        statistics.append([views.mean().item(), views.std().item(), views.diff().abs().mean().item()])
    assert statistics[1] == pytest.approx(statistics[0], rel=0.05)


def test_a_short_run_learns_alike_and_predicts_on_the_cpu(scans, quick, tmp_path):
    on_cpu = retilid.pretrain(scans, quick(epochs=100, crop_scale=1), tmp_path / "a")
    on_gpu = retilid.pretrain(scans, quick(epochs=100, crop_scale=1, device=DEVICE), tmp_path / "b")
    ends = [run.history[["ssl_loss", "lid"]].tail(10).mean().tolist() for run in (on_cpu, on_gpu)]
    assert ends[1] == pytest.approx(ends[0], rel=0.25)  # the devices draw different views
    assert ends[1][0] < 0.9 * on_gpu.history["ssl_loss"][0]
    here, there = (retilid.Run.open(on_gpu.folder, name).predict(scans.folder) for name in ("cpu", DEVICE))
    np.testing.assert_allclose(here.filter(like="p_"), there.filter(like="p_"), atol=0.01)


def default_config(**settings):
    """The default preset and encoder, with no download. At this rate, rounding does not snowball."""
    gentle = {"weights": "random", "base_lr": 3e-6, "warmup": 0, "precision": "float32"}
    return retilid.preset("fast", **gentle | {"batch_size": 16, "k": 8, "epoch_scans": 0} | settings)


def weights_of(encoder):
    return torch.cat([weight.detach().cpu().flatten() for weight in encoder.parameters()])


def change_of_weights(scans, config, device):
    """What training adds to the encoder's weights, as one vector. An epoch is two steps."""
    objective = Pretraining(config)
    before = weights_of(objective.encoder)
    feed = Feed(scans.images(config), np.arange(0, 64, 2), torch.device(device))
    train(objective, feed, pretraining_recipe(config))
    return weights_of(objective.encoder) - before


def assert_alike(change, expected):
    """Two CPU kernels differ by up to 0.15 of the change. A graph that never updates misses by 0.6."""
    assert (change - expected).norm() < 0.3 * expected.norm()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_moves_the_weights_as_on_the_cpu(scans, monkeypatch, method):
    host = torch.Generator()  # each device's own generator would draw other views

    def draw(sampler, shape, rng):
        return sampler(shape, generator=host).to(rng.device)

    monkeypatch.setattr(augment, "_draw", draw)
    changes = []
    for device in (DEVICE, "cpu"):
        host.manual_seed(0)
        changes.append(change_of_weights(scans, default_config(method=method, epochs=1), device))
    assert_alike(*changes)


def test_the_default_encoder_runs_predicts_and_explains(scans, folder, tmp_path):
    config = default_config(epochs=1, finetune_epochs=1, finetune_steps=0, precision="auto", device=DEVICE)
    there = retilid.pretrain(scans, config, tmp_path)
    here, scan = retilid.Run.open(tmp_path, "cpu"), min(folder.rglob("*.png"))
    np.testing.assert_allclose(*(run.predict(scan).filter(like="p_") for run in (there, here)), atol=1e-3)
    np.testing.assert_allclose(*(run.explain(scan, "DME").heat for run in (there, here)), atol=0.05)
    features = here.embed(scan)
    np.testing.assert_allclose(there.embed(scan), features, atol=1e-3 * features.max())


@needs_gpu
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": "sgd", "base_lr": 1e-8, "queue_size": 32},
        {"method": "simsiam"},
        {"method": "barlow"},
    ],
    ids=str,
)
def test_a_cuda_graph_moves_the_weights_as_plain_steps_do(scans, settings):
    """Most of the 16 steps are replayed, so a graph that updates nothing falls far short."""
    configs = (default_config(epochs=8, cuda_graph=on, **settings) for on in (True, False))
    assert_alike(*(change_of_weights(scans, config, "cuda") for config in configs))


@needs_gpu
def test_a_cuda_graph_fine_tunes_as_plain_steps_do(scans):
    changes = []
    for on in (True, False):
        config = default_config(finetune_epochs=8, finetune_steps=0, finetune_lr=1e-5, cuda_graph=on)
        encoder = Pretraining(config).encoder
        feed = Feed(scans.images(config), np.arange(64), torch.device("cuda"))
        tuned = train_classifier(encoder, feed, np.arange(64) % 3, config, balance=1).encoder
        changes.append(weights_of(tuned) - weights_of(encoder))
    assert_alike(*changes)


@needs_gpu
@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("settings", [{}, {"augment": "simclr", "optimizer": "sgd", "queue_size": 64}])
def test_steps_never_wait_for_the_gpu(scans, quick, settings, resident):
    config, device = quick(**settings), torch.device("cuda")
    feed, rng = Feed(scans.images(config), np.arange(64), device), torch.Generator(device)
    assert feed.resident.is_cuda
    feed.resident = feed.resident if resident else None
    objective = place(Pretraining(config), device)
    optimizer = pretraining_recipe(config).make_optimizer(objective)
    try:
        for batch, positions in feed.batches(np.arange(64).reshape(4, 16)):
            objective(batch, positions, rng)["loss"].backward()
            optimizer.step()
            objective.observe()
            torch.cuda.set_sync_debug_mode("error")  # the first step may wait, while it sets things up
    finally:
        torch.cuda.set_sync_debug_mode("default")
