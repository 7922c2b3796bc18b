import json

import numpy as np
import pytest
import timm
import torch
from lightly.loss import BarlowTwinsLoss, NegativeCosineSimilarity
from safetensors import safe_open
from safetensors.torch import load_file

import retilid
from retilid import RetilidError
from retilid.methods import aim, ijepa, lfr
from retilid.methods.barlow import barlow_loss
from retilid.methods.base import Clock
from retilid.methods.encoders import MEAN, STD, Encoder
from retilid.methods.simsiam import negative_cosine
from retilid.recipes import METHODS
from retilid.training import loop
from retilid.training.feed import Feed
from retilid.training.pretraining import Pretraining, pretraining_recipe

SMALL = {"height": 32, "width": 48, "precision": "float32"}
NEW = [name for name in METHODS if name != "simclr"]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


@pytest.fixture
def build(quick):
    return lambda method, **changes: Pretraining(quick(method=method, **SMALL | changes)).method


@pytest.fixture
def batch():
    return torch.randint(256, (16, 37, 55), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_barlow_twins_agrees_with_lightly():
    z = normal(64, 9)
    ours, theirs = barlow_loss(z), BarlowTwinsLoss(0.005)(z[:32], z[32:])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, z)[0] for loss in (ours, theirs)))


def test_simsiam_agrees_with_lightly_and_stops_the_gradient():
    p, z, cosine = normal(12, 7), normal(12, 7, seed=1), NegativeCosineSimilarity()
    loss = negative_cosine(p, z)
    torch.testing.assert_close(loss, (cosine(p[:6], z[6:]) + cosine(p[6:], z[:6])) / 2)
    loss.backward()
    assert z.grad is None and p.grad.any()


def test_simsiam_s_predictor_keeps_its_rate(quick, batch, monkeypatch):
    objective, made = Pretraining(config := quick(method="simsiam", epochs=3, **SMALL)), []
    make = loop.Recipe.make_optimizer
    monkeypatch.setattr(loop.Recipe, "make_optimizer", lambda *args: made.append(make(*args)) or made[0])
    loop.train(objective, Feed(batch.numpy(), np.arange(16), torch.device("cpu")), pretraining_recipe(config))
    rest, predictor = made[0].param_groups
    assert set(predictor["params"]) == set(objective.method.predictor.parameters())
    assert predictor["lr"] == config.lr and rest["lr"] == pytest.approx(config.lr / 4)


def test_lfr_takes_turns_and_never_trains_its_targets(build, batch):
    method = build("lfr")
    for step, trained in enumerate(["encoder", "predictors", "encoder"]):
        method.zero_grad()
        method(batch, torch.Generator(), Clock(step))[0].backward()
        assert {name.split(".")[0] for name, p in method.named_parameters() if p.grad is not None} == {
            trained
        }
    losses = [method(batch, torch.Generator().manual_seed(seed), Clock(2))[0] for seed in (0, 1)]
    assert len(method.targets) == 6 and losses[0] == losses[1]  # no augmentation


def test_lfr_passes_over_candidates_that_repeat_another():
    a, b, c = (normal(10, 4, seed=seed).detach() for seed in range(3))
    chosen = lfr.most_diverse(torch.stack([a, 2 * a, b, a.flip(1), -b, c]), 3)
    assert sorted("aababc"[index] for index in chosen) == ["a", "b", "c"]


@pytest.mark.parametrize("grid", [(2, 2), (2, 9), (3, 7), (6, 14), (14, 14)])
def test_ijepa_s_context_holds_no_target_and_targets_are_blocks(grid):
    for seed in range(10):
        contexts, targets = ijepa.draw_masks(8, grid, np.random.default_rng(seed))
        for context, blocks in zip(contexts, targets, strict=True):
            assert len(set(context)) == len(context) > 0 and not set(context) & set(blocks.flat)
            for rows, columns in (np.unravel_index(block, grid) for block in blocks):
                assert (np.ptp(rows) + 1) * (np.ptp(columns) + 1) == len(rows)
        assert targets.shape[1] == 4 and (min(grid) < 6 or 0.1 < targets.shape[2] / np.prod(grid) < 0.25)


def test_ijepa_s_encoder_sees_only_the_context_and_its_target_only_follows(build, batch):
    method, x = build("ijepa"), normal(1, 1, 32, 48)
    (gradient,) = torch.autograd.grad(method.encoder.tokens(x, keep=torch.tensor([[1, 8]]))[..., 0].sum(), x)
    assert torch.nn.functional.unfold(gradient, 8, stride=8)[0].any(0).nonzero().flatten().tolist() == [1, 8]

    slow, quick = method.target.backbone.pos_embed, method.encoder.backbone.pos_embed
    quick.data += 1
    method(batch, torch.Generator(), Clock())[0].backward()
    torch.testing.assert_close(quick - slow, torch.full_like(slow, 0.996))
    assert quick.grad.any() and all(p.grad is None for p in method.target.parameters())


@pytest.mark.parametrize(("guess", "last_read"), [(4, 4), (5, 5), (17, 17), (0, 4)])
def test_aim_reads_no_patch_after_its_own_beyond_the_prefix(build, guess, last_read):
    x, prefix = normal(1, 1, 32, 48), torch.arange(24)[None] < 5
    (gradient,) = torch.autograd.grad(build("aim").predict(x, prefix)[0][0, guess].square().sum(), x)
    read = torch.nn.functional.unfold(gradient, 8, stride=8)[0].any(0)
    assert read.tolist() == [patch <= last_read for patch in range(24)]


def test_aim_scores_each_guess_against_the_next_patch_outside_the_prefix(build, batch, monkeypatch):
    def oracle(x, prefix):
        """Right about every next patch, but for those in the prefix."""
        answers = aim.standardised_patches(x, 8) + 9 * prefix[..., None]
        return answers.roll(-1, 1) + error, answers

    monkeypatch.setattr(method := build("aim"), "predict", oracle)
    for error in (0, 2):
        assert method(batch, torch.Generator(), Clock())[0] == pytest.approx(error**2)
    assert aim.standardised_patches(0.001 * normal(1, 1, 8, 8), 8).abs().max() < 0.1  # flat stays flat


@pytest.mark.parametrize("method", NEW)
def test_a_method_learns_and_the_lid_term_reaches_its_encoder(method, quick, scans):
    config = quick(method=method, epochs=12, crop_scale=1, **SMALL)
    feed = Feed(scans.images(config), np.arange(64), torch.device("cpu"))
    history = loop.train(objective := Pretraining(config), feed, pretraining_recipe(config))
    assert history[-1]["ssl_loss"] < history[0]["ssl_loss"] - 0.05 * abs(history[0]["ssl_loss"])
    objective.clock = Clock(2)
    objective(torch.tensor(feed.images[:16]), None, torch.Generator())["lid_term"].backward()
    assert next(objective.encoder.parameters()).grad.any()


@pytest.mark.parametrize("method", NEW)
def test_a_method_s_run_resumes_predicts_and_explains(method, quick, scans, tmp_path):
    def stop(history):
        raise KeyboardInterrupt

    config = quick(method=method, classifier="probe", **SMALL)
    whole = retilid.pretrain(scans, config, tmp_path / "whole", evaluate=False)
    with pytest.raises(KeyboardInterrupt):
        retilid.pretrain(scans, config, tmp_path / "run", on_epoch=stop)
    run = retilid.pretrain(scans, config, tmp_path / "run")
    np.testing.assert_array_equal(run.features(), whole.features())

    tested = run.test_predictions[:4]
    predicted = run.predict([scans.folder / file for file in tested["file"]])
    np.testing.assert_allclose(predicted.filter(like="p_"), tested.filter(like="p_"), atol=1e-3)
    maps = [run.explain(scans.paths[0], label).heat for label in run.classes]
    assert maps[0].shape == scans.read(0).shape and max(heat.std() for heat in maps) > 0.05


@pytest.mark.parametrize("method", ["ijepa", "aim"])
def test_a_vit_exports_to_plain_timm(method, quick, scans, tmp_path):
    run = retilid.pretrain(scans, quick(method=method, epochs=1, **SMALL), tmp_path / "run", evaluate=False)
    with safe_open(run.export(tmp_path / "vit.safetensors"), "pt") as file:
        model = timm.create_model(**json.loads(file.metadata()["timm"])).eval()
    model.load_state_dict(load_file(tmp_path / "vit.safetensors"))
    views = torch.rand(2, 1, 32, 48)
    torch.testing.assert_close(model((views - MEAN) / STD), run.encoder(views))
    torch.testing.assert_close(run.encoder.tokens(views).mean(1), run.encoder(views))  # as in training


@pytest.mark.parametrize(
    ("encoder", "millions"),
    [("resnet18", 11.2), ("resnet50", 23.5), ("seresnet50", 26.0), ("vit_small", 21.5), ("vit_base", 85.4)],
)
def test_encoders_have_their_published_sizes(encoder, millions):
    with torch.device("meta"):
        model = Encoder(retilid.preset("paper-tmi", encoder=encoder))
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.1)


def test_a_method_brings_its_recipe_and_settings_overrule_it():
    config = retilid.preset("paper-tmi", method="ijepa")
    assert (config.encoder, config.optimizer, config.queue_size) == ("vit_base", "adamw", 256 + 16)
    assert retilid.preset("paper-tmi", method="ijepa", base_lr=1).base_lr == 1
    with pytest.raises(RetilidError, match="works on patches"):
        retilid.preset("fast", method="aim", encoder="resnet18")


def test_the_lid_term_can_wait(quick, batch):
    objective = Pretraining(quick(lid_delay=2, beta=1, **SMALL))
    for epochs, weight in ((1.9, 0), (2, 1)):
        objective.clock = Clock(0, epochs)
        terms = objective(batch, None, torch.Generator())
        assert terms["lid_term"] > 0 and terms["loss"] == terms["ssl_loss"] - weight * terms["lid_term"]


def test_aim_gives_its_norms_float32_under_mixed_precision(quick, monkeypatch):
    monkeypatch.setattr("retilid.devices.has_bfloat16", lambda _: True)
    objective, kinds = Pretraining(quick(method="aim", k=2)), set()
    norm = objective.encoder.backbone.patch_embed.norm
    norm.register_forward_hook(lambda _, inputs, __: kinds.add(inputs[0].dtype))
    objective(torch.zeros(4, 55, 128, dtype=torch.uint8), None, torch.Generator())
    assert kinds == {torch.float32}
