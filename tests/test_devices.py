"""What can be shown of the GPU paths without a GPU. tests/test_cuda.py needs a real one."""

from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from simulated_gpu import simulated_gpu
from torch import nn

import retilid
from retilid import Run, distributed
from retilid.architectures import BUILT_IN
from retilid.devices import pick_device
from retilid.methods.encoders import Encoder
from retilid.recipes import METHODS
from retilid.training.feed import Feed
from retilid.training.loop import train
from retilid.training.pretraining import Pretraining, pretraining_recipe

SMALL = {"height": 32, "width": 48, "batch_size": 8, "k": 4, "queue_size": 8, "precision": "float32"}
DEFAULT_ENCODER = {"encoder": "regnety_002"}


def test_the_simulated_gpu_refuses_what_a_real_one_does():
    with simulated_gpu():
        here, there = torch.ones(3), torch.ones(3, device="cuda")
        assert (there * here.sum())[here.long()].is_cuda and (there.cpu() + here).is_cpu
        for mistake in (
            lambda: there.exp() + here,
            lambda: here[there.long()],
            lambda: nn.Linear(3, 1)(there),
            lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        ):
            with pytest.raises(RuntimeError, match="mixes devices"):
                mistake()
        with pytest.raises(TypeError):
            there.numpy()


def two_steps(scans, config, device, checkpoint=None):
    objective = Pretraining(config)
    feed = Feed(scans.images(config), np.arange(0, 64, 8), torch.device(device))
    history = train(objective, feed, pretraining_recipe(config), checkpoint)
    return [row[name] for row in history for name in ("loss", "lid")]


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": method} for method in METHODS),
        {"augment": "simclr", "optimizer": "sgd", "lid_skip_partner": True},
    ],
    ids=str,
)
def test_pretraining_keeps_to_the_gpu(scans, quick, settings):
    config = quick(**SMALL, **settings)
    with simulated_gpu() as gpu:
        there = two_steps(scans, config, "cuda")
    assert "backward" in gpu.used and there == pytest.approx(two_steps(scans, config, "cpu"))


def test_a_checkpoint_from_the_cpu_resumes_on_the_gpu(scans, quick, tmp_path):
    two_steps(scans, quick(**SMALL), "cpu", tmp_path / "checkpoint")
    with simulated_gpu() as gpu:
        figures = two_steps(scans, quick(**SMALL, epochs=3), "cuda", tmp_path / "checkpoint")
    assert "backward" in gpu.used and len(figures) == 6


@pytest.mark.parametrize("classifier", ["finetune", "linear", "probe"])
def test_a_whole_run_and_a_new_fit_keep_to_the_gpu(scans, quick, tmp_path, classifier):
    settings = {"epochs": 1, "linear_epochs": 1, "finetune_steps": 0, "finetune_augment": "scanners"}
    config = quick(**SMALL, **settings, classifier=classifier, device="auto")
    with simulated_gpu() as gpu:
        run = retilid.pretrain(scans, config, tmp_path, evaluate=False)
        gpu.used.clear()
        run = retilid.fit(run)
    assert "conv2d" in gpu.used and run.finished


def test_a_run_predicts_explains_embeds_and_exports_on_the_gpu(run, folder, tmp_path):
    scan = min(folder.rglob("*.png"))
    with simulated_gpu():
        there = Run.open(run.folder)
        table, explanation, features = there.predict(scan), there.explain(scan), there.embed(scan)
        encoder, classifier = (there.export(tmp_path / name) for name in ("a.safetensors", "a.onnx"))
        assert all(weight.is_cuda for weight in there.classifier.parameters())
    expected = run.predict(scan).filter(like="p_")
    np.testing.assert_allclose(table.filter(like="p_"), expected, atol=1e-5)
    np.testing.assert_allclose(explanation.heat, run.explain(scan).heat, atol=1e-4)
    np.testing.assert_allclose(features, run.embed(scan), atol=1e-5)
    torch.testing.assert_close(load_file(encoder), dict(run.encoder.backbone.state_dict()))
    (exported,) = onnxruntime.InferenceSession(classifier).run(None, {"scans": run.prepare(scan)})
    np.testing.assert_allclose(exported, expected, atol=1e-4)


def test_lid_stays_on_the_gpu():
    points = torch.rand(100, 12, generator=torch.Generator().manual_seed(0))
    with simulated_gpu():
        lids = retilid.lid(points.to("cuda"))
        assert lids.is_cuda
    torch.testing.assert_close(lids, retilid.lid(points))


def test_auto_leaves_mps_alone():
    with simulated_gpu("mps"):
        assert [pick_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]


@pytest.mark.parametrize("settings", [DEFAULT_ENCODER, {"method": "ijepa"}], ids=str)
def test_mps_gets_no_channels_last_batchnorm_and_no_unsafe_copy(scans, quick, settings):
    def check(module, inputs):
        if isinstance(module, nn.BatchNorm2d):
            assert inputs[0].is_contiguous()

    with simulated_gpu("mps") as gpu, nn.modules.module.register_module_forward_pre_hook(check):
        two_steps(scans, quick(**SMALL, **settings), "mps")
    assert "backward" in gpu.used


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in ("vit_small", "vit_base")])
def test_synchronised_batchnorm_changes_no_output(quick, monkeypatch, name):
    """The two ViTs left out are vit_tiny, wider."""
    monkeypatch.setattr(distributed, "processes", lambda: 2)
    monkeypatch.setattr(nn.parallel, "DistributedDataParallel", lambda model, **_: model)
    plain = Encoder(quick(**SMALL, encoder=name))
    shared = distributed.replicated(deepcopy(plain), torch.device("cuda"))
    assert not any(isinstance(part, nn.BatchNorm2d) for part in shared.modules())
    assert shared.state_dict().keys() == plain.state_dict().keys()
    views = torch.rand(4, 1, 32, 48, generator=torch.Generator().manual_seed(0))
    for training in (True, False):
        torch.testing.assert_close(shared.train(training)(views), plain.train(training)(views))
