"""The weights that an encoder starts from: random, published, or in a file."""

import inspect
import json
import warnings
from argparse import Namespace
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from retilid.architectures import IMAGENET_TAGS, PUBLISHED, timm_record
from retilid.config import Config
from retilid.errors import RetilidError
from retilid.methods.encoders import Encoder

State = dict[str, Tensor]

TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".tar")
# Training scripts save their arguments beside the weights. These classes only hold data.
HARMLESS: list[Any] = [
    Namespace,
    (PurePosixPath, "pathlib.PosixPath"),
    (PurePosixPath, "pathlib._local.PosixPath"),
]
# Parts of a checkpoint that served its training, and are no part of an encoder.
SCAFFOLDING = ("head.", "decoder_", "mask_token", "dino_head.", "ibot_head.")
MAE_NORMALISATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}  # ImageNet's


def starting_encoder(config: Config) -> Encoder:
    """The encoder before pre-training. Random weights come from torch's global generator."""
    if config.weights == "random":
        return Encoder(config)
    with warnings.catch_warnings():
        # timm warns about its own insides as it resizes a Swin's position tables.
        warnings.filterwarnings("ignore", module="timm.layers.interpolate")
        return _from_hub(config) if config.weights in PUBLISHED else _from_file(config)


def _from_hub(config: Config) -> Encoder:
    tag = IMAGENET_TAGS.get(config.encoder)  # any other name holds its tag
    if not tag and not timm_record(config.encoder).has_weights:
        raise RetilidError(f"timm has no weights for {config.encoder}. Set weights=random or weights=FILE.")
    try:
        return Encoder(config, pretrained=True, pretrained_cfg=tag)
    except RetilidError:
        raise
    except Exception as error:  # the hub's client raises many unrelated types
        raise RetilidError(
            f"Cannot download and load the weights of {config.encoder} ({type(error).__name__}). "
            "Set weights=random for a random start, or weights=FILE for a local .safetensors or .pth file."
        ) from error


def _from_file(config: Config) -> Encoder:
    """Strictly: timm's own loader would leave missing layers random without a word."""
    file = Path(config.weights).expanduser()
    if not file.is_file():
        raise RetilidError(
            f"weights must be pretrained, imagenet, random or a file, and there is no file {file}."
        )
    state, about = _read(file)
    encoder = Encoder(config, pretrained_cfg_overlay=about)
    backbone, record = encoder.backbone, encoder.backbone.pretrained_cfg
    misfit = f"{file} does not hold timm weights for {config.encoder}"
    try:
        found = backbone.load_state_dict(_converted(state, backbone), strict=False)
    except (AssertionError, KeyError, RuntimeError, ValueError) as error:
        raise RetilidError(f"{misfit}: its layers have other sizes. Check both.") from error
    if found.missing_keys:
        raise RetilidError(f"{misfit}: it lacks {found.missing_keys[0]}. Check both.")
    heads = [f"{name}." for name in _names(record.get("classifier"))]
    if extra := [name for name in found.unexpected_keys if not name.startswith((*SCAFFOLDING, *heads))]:
        raise RetilidError(f"{misfit}: it also has {extra[0]}. Check both.")
    return encoder


def _read(file: Path) -> tuple[State, dict[str, Any]]:
    """The tensors, and what the file tells of the pictures that they were trained on, in timm's words."""
    try:
        if file.suffix.lower() in TORCH_SUFFIXES:
            state, about = _read_checkpoint(file), {}
        else:
            state, about = load_file(file), _exported_notes(file)
    except Exception as error:  # a damaged pickle raises many unrelated types
        raise RetilidError(
            f"{file} is damaged, or holds more than weights and plain data, which could run code. "
            "Copy it again, or save its state dict alone as .safetensors."
        ) from error
    for wrapper in ("_orig_mod.", "module.", "backbone."):
        state = {name.removeprefix(wrapper): value for name, value in state.items()}
    if "decoder_pos_embed" in state:  # MAE's layout, which RETFound has
        return state, MAE_NORMALISATION
    return state, about


def _read_checkpoint(file: Path) -> State:
    with torch.serialization.safe_globals(HARMLESS):
        checkpoint = torch.load(file, "cpu", weights_only=True)
    for part in ("model", "state_dict", "teacher"):
        checkpoint = checkpoint.get(part, checkpoint)
    return {name: value for name, value in checkpoint.items() if isinstance(value, Tensor)}


def _exported_notes(file: Path) -> dict[str, Any]:
    """Of a colour encoder that `retilid export` wrote, and nothing for any other file."""
    with safe_open(file, "pt") as opened:
        notes = opened.metadata() or {}
    if "timm" not in notes or json.loads(notes["timm"]).get("in_chans") == 1:
        return {}
    mean, std, height, width = (json.loads(notes[name]) for name in ("mean", "std", "height", "width"))
    return {"mean": mean, "std": std, "input_size": (len(mean), height, width)}


def _converted(state: State, backbone: Any) -> State:
    """In the backbone's own names and sizes, as far as they can be made so."""
    own = backbone.state_dict()
    if "norm.weight" in own and "norm.weight" not in state:  # fine-tuning by MAE's script renames it
        state = {name.replace("fc_norm.", "norm."): value for name, value in state.items()}
    # timm keeps one beside each kind of network. It renames layers and resizes position embeddings.
    if convert := getattr(inspect.getmodule(type(backbone)), "checkpoint_filter_fn", None):
        state = convert(state, backbone)
    for layer in _names(backbone.pretrained_cfg.get("first_conv")):
        name = f"{layer}.weight"
        if name in state and state[name].shape[1] != own[name].shape[1]:
            channels = own[name].shape[1]
            grey = state[name].sum(1, keepdim=True)  # every colour of a scan is the same
            state[name] = grey.expand(-1, channels, -1, -1) / channels
    return state


def _names(layers: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """timm gives the name of a layer, or several, or none."""
    return (layers,) if isinstance(layers, str) else layers or ()
