"""Two gloo processes on loopback against one process."""

import os
import socket
import subprocess
import sys
from dataclasses import replace

import forks
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import retilid
from retilid import distributed
from retilid.config import adapt
from retilid.recipes import METHODS
from retilid.training import checkpoints, loop
from retilid.training.feed import Feed
from retilid.training.pretraining import Pretraining, pretraining_recipe

CPU = torch.device("cpu")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
CONFIG = retilid.preset(
    "demo",
    epochs=2,
    batch_size=16,
    k=20,
    queue_size=24,
    beta=1,
    finetune_steps=0,
    finetune_epochs=1,
    device="cpu",
    precision="float32",
)


def gradients(folder, method):
    """Of two steps, the second with a full queue. BatchNorm is set aside, as only CUDA synchronises it."""
    config = adapt(replace(CONFIG, height=32, width=48), method=method)
    objective, found = Pretraining(config), {}
    for module in objective.modules():
        if hasattr(module, "running_mean"):
            scale, shift = (module.weight, module.bias) if module.affine else (1, 0)
            module.forward = lambda x, a=scale, b=shift: (x.movedim(1, -1) * a + b).movedim(-1, 1)

    def record(*_):
        weights = ((name, weight) for name, weight in objective.named_parameters() if weight.grad is not None)
        found.update({name: weight.grad.contiguous().clone() for name, weight in weights})

    feed = Feed(retilid.load_scans(folder).images(config), np.arange(0, 64, 4), CPU)
    recipe = loop.Recipe(**vars(pretraining_recipe(config)) | {"lr": 0})
    with register_optimizer_step_pre_hook(record), distributed.together(CPU):
        loop.train(objective, feed, recipe)
    return found


def two_processes(folder, out):
    for method in METHODS:
        save_file(gradients(folder, method), f"{out}/{method}-{os.environ['RANK']}")
    retilid.pretrain(folder, CONFIG, f"{out}/whole", evaluate=False)

    checkpoints.SAVE_EVERY = checkpoints.WORK_PER_SAVE = 0
    steps, forward = iter(range(99)), Pretraining.forward
    Pretraining.forward = lambda *call: forward(*call) if next(steps) != 4 else sys.exit()  # inside epoch 2
    retilid.pretrain(folder, CONFIG, f"{out}/broken")


def torchrun(*words):
    start = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    start += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [*start, *map(str, words)],
        capture_output=True,
        text=True,
        env=os.environ | LOOPBACK,
        timeout=200,
        check=False,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result


@pytest.fixture(scope="module")
def out(folder, tmp_path_factory):
    """What two processes leave, that get the variables which torchrun would set."""
    out = tmp_path_factory.mktemp("two")
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    ranks = [os.environ | LOOPBACK | meeting | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    processes = [forks.start(two_processes, folder, out, env=environment) for environment in ranks]
    assert [forks.finish(process) for process in processes] == [0, 0]
    return out


@pytest.mark.parametrize("method", METHODS)
def test_two_processes_find_the_gradients_of_one(folder, out, method):
    expected = gradients(folder, method)
    rounding = 1e-5 * max(alone.norm() for alone in expected.values())  # some gradients are truly zero
    for shared in (load_file(out / f"{method}-{rank}") for rank in range(2)):
        for name, alone in expected.items():
            assert (shared[name] - alone).norm() < 0.01 * alone.norm() + rounding, name


def test_the_command_resumes_two_processes_to_the_same_weights(folder, out):
    assert (out / "broken/checkpoint.safetensors").exists()
    settings = [f"--set={name}={value}" for name, value in vars(CONFIG).items()]
    result = torchrun("-m", "retilid", "pretrain", folder, "--out", out / "broken", *settings)
    assert result.stdout.count("Accuracy") == 1 and " 4/6 " in result.stderr and " 0/6 " not in result.stderr
    assert (out / "broken/encoder.safetensors").read_bytes() == (
        out / "whole/encoder.safetensors"
    ).read_bytes()


def test_an_uneven_share_is_refused(scans, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(retilid.RetilidError, match="3 processes cannot share batch_size=16"):
        retilid.pretrain(scans, CONFIG, tmp_path)
