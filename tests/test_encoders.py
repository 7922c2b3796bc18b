"""timm's networks as encoders. The answers come from timm's own forward pass; nothing is downloaded."""

import json
import shutil
import subprocess
import sys
from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from safetensors import safe_open
from safetensors.torch import save_file

import retilid
from retilid import RetilidError, summary
from retilid.analysis.gradcam import gradcam
from retilid.config import PRESETS, adapt
from retilid.methods.base import Clock
from retilid.methods.encoders import Classifier, Encoder
from retilid.methods.weights import starting_encoder
from retilid.training.pretraining import Pretraining

DINO = "vit_small_patch14_dinov2.lvd142m"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """What the hub would hold, by name. Asking for anything else fails."""
    held = {}
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda name, **_: dict(held[name]))
    torch.manual_seed(0)
    return held


def made_up(name, **options):
    """A timm network in which every weight counts, as zeros and tiny layer scales would hide a mistake."""
    model = timm.create_model(name, **options).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight)
    return model


def timm_features(model, views, normalisation):
    mean, std = (torch.tensor(values)[:, None, None] for values in normalisation)
    return model.forward_head(model.forward_features((views - mean) / std), pre_logits=True)


def retfound_file(model, path, **more):
    """As MAE's script saves it: encoder and decoder in one state dict, beside the training's state."""
    state = {name: value for name, value in model.state_dict().items() if not name.startswith("head.")}
    state |= {"mask_token": torch.ones(1, 1, 32), "decoder_pos_embed": torch.ones(1, 101, 32)}
    for layer in ("decoder_embed", "decoder_blocks.0.attn.qkv", "decoder_norm", "decoder_pred"):
        state |= {f"{layer}.weight": torch.ones(32, 32), f"{layer}.bias": torch.ones(32)}
    optimizer = torch.optim.AdamW(model.parameters()).state_dict()
    arguments = Namespace(model="mae_vit_large_patch16", output_dir=Path("out"), lr=1e-4)
    training = {"optimizer": optimizer, "epoch": 800, "scaler": {"scale": 2.0}, "args": arguments}
    torch.save({"model": state} | training | more, path)
    return path


def same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["test_vit", "test_vit2", "test_convnext"])
def test_published_weights_give_timm_s_features_on_another_size_of_view(name, hub):
    hub[f"timm/{name}.r160_in1k"] = made_up(name).state_dict()
    config = retilid.preset("fast", encoder=name)
    size = {"img_size": (96, 224)} if "vit" in name else {}
    expected, views = timm.create_model(name, pretrained=True, **size).eval(), torch.rand(2, 1, 96, 224)
    normalisation = expected.pretrained_cfg["mean"], expected.pretrained_cfg["std"]
    same(starting_encoder(config).eval()(views), timm_features(expected, views, normalisation))


def test_a_failed_download_names_the_way_out():
    with pytest.raises(RetilidError, match=r"Cannot download.*weights=FILE"):
        starting_encoder(retilid.preset("fast", encoder="test_vit"))


def test_a_file_in_retfound_s_layout_brings_imagenet_s_normalisation(tmp_path):
    model = made_up("test_vit")  # timm has 0.5 for this name, as for vit_large_patch16_224
    config = retilid.preset("fast", encoder="test_vit", weights=retfound_file(model, tmp_path / "oct.pth"))
    model.set_input_size((96, 224))
    views = torch.rand(2, 1, 96, 224)
    same(starting_encoder(config).eval()(views), timm_features(model, views, IMAGENET))


@pytest.mark.parametrize(
    ("file", "wrap"),
    [
        ("w.safetensors", lambda state: state),
        ("w.pt", lambda state: state),
        ("w.pth.tar", lambda state: {"state_dict": {f"module.{k}": x for k, x in state.items()}, "epoch": 3}),
        ("w.PTH", lambda state: {"teacher": {f"backbone.{k}": x for k, x in state.items()}}),
    ],
)
def test_weights_load_however_they_were_wrapped(file, wrap, tmp_path):
    model, views = made_up("test_vit", num_classes=7), torch.rand(2, 1, 160, 160)
    (save_file if file == "w.safetensors" else torch.save)(wrap(model.state_dict()), tmp_path / file)
    config = retilid.preset("fast", encoder="test_vit", weights=tmp_path / file, height=160, width=160)
    same(starting_encoder(config).eval()(views), timm_features(model, views, HALVES))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"depth": 5}, "lacks blocks.5"), ({"depth": 7}, "also has blocks.6"), ({"embed_dim": 32}, "sizes")],
)
def test_weights_of_another_network_are_refused(options, message, tmp_path):
    file = retfound_file(made_up("test_vit", **options), tmp_path / "w.pth")
    with pytest.raises(RetilidError, match=message):
        starting_encoder(retilid.preset("fast", encoder="test_vit", weights=file))


def test_a_checkpoint_that_needs_code_or_is_cut_short_is_refused(tmp_path):
    file = retfound_file(made_up("test_vit"), tmp_path / "w.pth", share=Fraction(1, 3))
    config = retilid.preset("fast", encoder="test_vit", weights=file)
    for contents in (file.read_bytes(), file.read_bytes()[:1000], b""):
        file.write_bytes(contents)
        with pytest.raises(RetilidError, match="damaged, or holds more than weights"):
            starting_encoder(config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "convnext_tinny"}, "Did you mean 'convnext_tiny'"),
        ({"encoder": "resnet5O"}, "Did you mean 'resnet50'"),
        ({"encoder": "vit_small_patch14_dinov2.lvd124m"}, f"Did you mean '{DINO}'"),
        ({"encoder": "zzzzzz"}, r"^.{,200}list_models\(\)\.$"),
        ({"encoder": "hf-hub:timm/resnet18.a1_in1k"}, "weights=FILE"),
        ({"encoder": "local-dir:models"}, "weights=FILE"),
        ({"encoder": DINO, "height": 96}, "patches of 14"),
        ({"encoder": "gmlp_s16_224", "height": 96}, "only views of"),
        ({"encoder": "test_convnext", "method": "ijepa"}, "works on patches"),
    ],
)
def test_bad_encoders_get_one_line(settings, message):
    with pytest.raises(RetilidError, match=message):
        retilid.preset("fast", **settings)


def test_the_view_adapts_unless_it_was_set():
    def size(**settings):
        config = retilid.preset("fast", **settings)
        return config.height, config.width

    assert size(encoder=DINO) == (98, 224)
    assert size(encoder=DINO, width=448) == (98, 448)
    assert size(encoder="test_convnext", height=100) == (100, 224)
    assert size(encoder="gmlp_s16_224") == (224, 224)


def test_a_tag_asks_for_its_weights_and_a_bare_name_starts_as_the_preset_does():
    def start(name, **settings):
        config = retilid.preset(name, **settings)
        return config.encoder, config.weights

    assert start("fast", encoder="vit_small_patch14_dinov2") == (DINO, "pretrained")
    assert start("demo", encoder="vit_small_patch14_dinov2") == (DINO, "random")
    assert start("demo", encoder=DINO) == start("fast", encoder=DINO, method="aim") == (DINO, "pretrained")
    assert start("fast", encoder="resnet18") == ("resnet18", "imagenet")
    assert retilid.Config(encoder="test_vit").encoder == "test_vit.r160_in1k"


def test_a_trained_vit_gets_lower_rates_once():
    def rates(config):
        return config.base_lr, config.finetune_lr

    fast, vit = retilid.preset("fast"), retilid.preset("fast", encoder=DINO)
    assert vit.base_lr <= fast.base_lr / 10 and vit.finetune_lr <= fast.finetune_lr / 10
    assert rates(adapt(vit, seed=1)) == rates(adapt(vit, encoder=DINO)) == rates(vit)
    assert rates(adapt(vit, encoder="resnet18")) == rates(adapt(vit, weights="random")) == rates(fast)
    assert retilid.preset("fast", encoder=DINO, finetune_lr=0.5).finetune_lr == 0.5
    large = PRESETS["large"]
    assert large.finetune_lr == retilid.preset("fast", encoder=large.encoder).finetune_lr


def test_the_presets_load_neither_timm_nor_torch():
    script = (
        "import sys, retilid.cli; retilid.preset('fast'); assert not {'timm', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("name", "layer", "as_grid"),
    [
        ("test_convnext", "stages.2", None),
        ("test_mambaout", "stages.2", lambda x: x.permute(0, 3, 1, 2)),
        ("test_vit", "blocks.4", lambda x: x[:, 1:].reshape(-1, 6, 14, 64).permute(0, 3, 1, 2)),
        ("test_vit2", "blocks.6", lambda x: x[:, 1:].reshape(-1, 6, 14, 64).permute(0, 3, 1, 2)),
    ],
)
def test_heat_maps_agree_with_pytorch_grad_cam(name, layer, as_grid):
    model = made_up(name, num_classes=0, **{"img_size": (96, 224)} if "vit" in name else {})
    encoder = Encoder(retilid.preset("fast", encoder=name, weights="random"))
    encoder.backbone.load_state_dict(model.state_dict())
    classifier = Classifier(encoder, 2)
    torch.nn.init.normal_(classifier.head.weight)
    views, targets = F.interpolate(torch.rand(4, 1, 6, 14), (96, 224)), [0, 1, 0, 1]
    plain = torch.nn.Sequential(model.requires_grad_(), classifier.head)
    with GradCAM(plain, [model.get_submodule(layer)], as_grid) as oracle:
        expected = oracle((views - encoder.mean) / encoder.std, list(map(ClassifierOutputTarget, targets)))
    ours = gradcam(classifier, views, torch.tensor(targets))
    floor = ours.amin((1, 2), keepdim=True)  # the oracle stretches each map down to 0
    assert expected.std() > 0.1
    torch.testing.assert_close((ours - floor) / (1 - floor), torch.tensor(expected), atol=0.02, rtol=0)


@pytest.mark.parametrize("method", ["ijepa", "aim"])
def test_patch_methods_train_a_vit_with_a_class_token(method, quick):
    objective = Pretraining(quick(method=method, encoder="test_vit", height=32, width=48))
    encoder, views = objective.encoder, torch.rand(2, 1, 32, 48, requires_grad=True)
    same(encoder.tokens(views).mean(1), encoder(views))
    causal = torch.full((6, 6), -torch.inf).triu(1)
    (gradient,) = torch.autograd.grad(encoder.tokens(views, mask=causal)[0, 2, 0], views)
    assert F.unfold(gradient, 16, stride=16)[0].any(0).tolist() == [True] * 3 + [False] * 3
    scans = torch.randint(256, (4, 37, 55), dtype=torch.uint8)
    objective.method(scans, torch.Generator(), Clock())[0].backward()
    assert all(weight.grad is not None for weight in encoder.parameters())


@pytest.fixture(scope="module")
def frozen(scans, quick, tmp_path_factory):
    """A run without pre-training from a file in RETFound's layout, which is then gone; and timm's network."""
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("frozen"), made_up("test_vit")
    file = retfound_file(model, folder / "oct.pth")
    config = quick(encoder="test_vit", weights=file, epochs=0, classifier="probe")
    run = retilid.pretrain(scans, config, folder / "run")
    file.unlink()
    model.set_input_size((48, 112))
    return retilid.Run.open(run.folder), model


def test_without_pretraining_the_features_are_timm_s(frozen, scans):
    run, model = frozen
    views = F.interpolate(
        torch.tensor(run.prepare(scans.paths[:4]))[:, None] / 255, (48, 112), mode="bilinear"
    )
    expected = timm_features(model, views, IMAGENET)
    for features in (run.embed(scans.paths[:4]), run.features()[:4], run.features("untrained")[:4]):
        same(torch.tensor(features), expected)
    assert run.history.empty and run.history["seconds"].sum() == 0
    assert "not pre-trained here" in summary.controls(run)
    assert "before pre-training" not in summary.results_table(run).to_string()


def test_an_empty_history_has_the_usual_columns(frozen, run):
    assert list(frozen[0].history) == list(run.history)


def test_a_run_predicts_explains_and_refits_without_its_weights_file(frozen, scans, tmp_path):
    run = retilid.fit(shutil.copytree(frozen[0].folder, tmp_path / "run"))
    tested = frozen[0].test_predictions[:4]
    predicted = run.predict([scans.folder / file for file in tested["file"]])
    np.testing.assert_allclose(predicted.filter(like="p_"), tested.filter(like="p_"), atol=1e-3)
    assert max(run.explain(scans.paths[0], label).heat.std() for label in run.classes) > 0.05


@pytest.mark.parametrize("name", ["hf-hub:timm/test_vit.r160_in1k", "local-dir:."])
def test_a_run_cannot_name_something_to_fetch(frozen, name, tmp_path):
    file = shutil.copytree(frozen[0].folder, tmp_path / "run") / "config.json"
    file.write_text(file.read_text().replace("test_vit.r160_in1k", name))
    with pytest.raises(RetilidError, match="encoder takes a name"):
        retilid.Run.open(file.parent)


def test_an_exported_encoder_serves_timm_and_another_run(frozen, quick, tmp_path):
    run, model = frozen
    file, views = run.export(tmp_path / "encoder.safetensors"), torch.rand(2, 1, 48, 112)
    notes = {name: json.loads(safe_open(file, "pt").metadata()[name]) for name in ("timm", "mean", "std")}
    rebuilt = timm.create_model(**notes["timm"], checkpoint_path=str(file)).eval()
    expected = timm_features(model, views, IMAGENET)
    same(timm_features(rebuilt, views, (notes["mean"], notes["std"])), expected)
    same(starting_encoder(quick(encoder="test_vit", weights=file)).eval()(views), expected)
