import re
from pathlib import Path

import pytest
import torch

import retilid
from retilid.augment import Policy, pretraining_policy
from retilid.config import PAPER_SEEDS, PRESETS, SETTINGS
from retilid.data.images import stored_shape
from retilid.training.pretraining import Pretraining, pretraining_recipe
from retilid.training.supervised import LINEAR_POLICY, linear_recipe


@pytest.mark.parametrize(
    ("name", "k", "beta", "rate"),
    [("paper-tmi", 32, 0.005, 1), ("paper-boe", 128, 0.01, 0.5), ("paper-cell", 32, 0.005, 2)],
)
def test_paper_presets_follow_table_2(name, k, beta, rate):
    config = retilid.preset(name)
    assert (config.k, config.beta, config.form, config.queue_size) == (k, beta, "rms", 8 * k)
    assert (config.height, config.width, config.flatten, config.weights) == (224, 224, False, "random")
    assert (config.encoder, config.temperature, config.seed) == ("resnet50", 0.1, 1228)
    assert pretraining_policy(config) == Policy(crop_scale=0.2, jitter=0.4, blur=0.5)

    recipe = pretraining_recipe(config)
    optimizer = recipe.make_optimizer(torch.nn.Linear(1, 1))
    assert (recipe.epochs, recipe.batch_size, type(optimizer)) == (150, 16, torch.optim.SGD)
    expected = {"lr": rate * 0.05 * 16 / 256, "momentum": 0.9, "weight_decay": 1e-4, "nesterov": False}
    assert {key: optimizer.defaults[key] for key in expected} == pytest.approx(expected)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    for epoch in range(150):
        rates = [recipe.rate(7 * epoch + step, 7) for step in range(7)]
        assert rates == pytest.approx(7 * schedule.get_last_lr())
        optimizer.step()
        schedule.step()


def test_paper_projector_follows_table_2():
    projector = Pretraining(retilid.preset("paper-tmi")).method.projector
    kinds = [type(layer).__name__ for layer in projector]
    assert kinds == ["Linear", "BatchNorm1d", "ReLU"] * 2 + ["Linear"]
    assert [tuple(layer.weight.shape) for layer in projector[::3]] == [
        (1024, 2048),
        (1024, 1024),
        (1024, 1024),
    ]


@pytest.mark.parametrize("name", ["paper-tmi", "paper-boe", "paper-cell"])
def test_paper_presets_follow_table_3(name):
    config = retilid.preset(name)
    recipe = linear_recipe(config)
    optimizer = recipe.make_optimizer(torch.nn.Linear(1, 1))
    expected = {"lr": 0.3, "momentum": 0.9, "weight_decay": 1e-4, "nesterov": True}
    assert {key: optimizer.defaults[key] for key in expected} == expected
    assert (recipe.epochs, recipe.batch_size, recipe.warmup) == (100, 1024, 0)
    assert (config.evaluation, config.classifier, PAPER_SEEDS) == ("paper", "linear", (1228, 1328, 1428))
    assert (stored_shape(config), 256 * config.centre_crop) == ((256, 256), 224)
    assert Policy(crop_scale=0.08) == LINEAR_POLICY


def test_every_preset_keeps_the_lid_term():
    assert list(PRESETS) == ["demo", "fast", "large", "study", "paper-tmi", "paper-boe", "paper-cell"]
    assert all(config.beta > 0 for config in PRESETS.values())


def test_text_is_parsed():
    config = retilid.preset("fast", flatten="False", beta="1e-3", epochs="20", weights=Path("w.safetensors"))
    assert (config.flatten, config.beta, config.epochs, config.weights) == (False, 0.001, 20, "w.safetensors")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": 2.5}, "whole number"),
        ({"epochs": True}, "whole number"),
        ({"epochs": -1}, "0 or more"),
        ({"beta": "nan"}, "finite number"),
        ({"flatten": "maybe"}, "true or false"),
        ({"form": "L1"}, "rms, mean_abs, direct"),
        ({"batch_size": 16, "k": 32}, "31 neighbours"),
        ({"encoder": "tiny"}, "weights=random"),
        ({"method": "aim", "height": 100}, "patches of 16"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(retilid.RetilidError, match=message):
        retilid.preset("fast", **settings)


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", page, re.M))
    assert set(SETTINGS) <= set(re.findall(r"`(\w+)`", first_cells))
