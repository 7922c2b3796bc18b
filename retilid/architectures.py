"""The encoders that have a name, and what each needs changed in a preset. timm is loaded only if asked."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any

from retilid.errors import RetilidError

VITS = {  # patch side, width, depth, heads
    "vit_micro": (8, 96, 4, 3),
    "vit_tiny": (16, 192, 12, 3),
    "vit_small": (16, 384, 12, 6),
    "vit_base": (16, 768, 12, 12),
}
IMAGENET_TAGS = {
    "regnety_002": "pycls_in1k",
    "resnet18": "tv_in1k",
    "resnet50": "tv_in1k",
    "seresnet50": "a1_in1k",
}
BUILT_IN = ("tiny", *IMAGENET_TAGS, *VITS)  # they take one grey channel; any other name is timm's
PUBLISHED = ("pretrained", "imagenet")  # either word, as `weights`, asks for those that timm has for the name


@dataclass(frozen=True)
class Architecture:
    """What the settings must allow for in a network."""

    patch: int = 1  # the sides of a view are multiples of it
    only_size: tuple[int, int] | None = None  # of a view, if its weights fit no other
    plain_vit: bool = False  # its blocks can be given some patches alone, as I-JEPA and AIM need
    rate: float = 1.0  # multiplies a preset's learning rates, if the network starts from weights


def full_name(encoder: str) -> str:
    """With the tag that timm would choose today, so that a run does not change when timm's choice does."""
    if not re.fullmatch(r"\w+(\.[\w.-]+)?", encoder):  # timm would fetch or read what "hf-hub:..." names
        raise RetilidError(
            f"encoder takes a name such as convnext_tiny.fb_in22k, not {encoder!r}. "
            "For other weights, download their file and set weights=FILE."
        )
    if encoder in BUILT_IN or "." in encoder:
        return encoder
    record = timm_record(encoder)
    return f"{encoder}.{record.tag}" if record.tag and record.has_weights else encoder


@cache
def timm_record(encoder: str) -> Any:
    """timm's `PretrainedCfg` for a name: its weights, their normalisation and their size of picture."""
    import timm

    network, _, tag = encoder.partition(".")
    if not timm.is_model(network):
        raise _unknown(encoder, network, [*BUILT_IN, *timm.list_models()])
    tagged = timm.list_models(f"{network}.*", include_tags=True)
    if tag and encoder not in tagged:
        raise _unknown(encoder, encoder, tagged or [network])
    return timm.get_pretrained_cfg(encoder) or timm.models.PretrainedCfg()


def _unknown(encoder: str, mistyped: str, names: list[str]) -> RetilidError:
    if nearest := get_close_matches(mistyped.lower(), names, n=1):
        return RetilidError(f"Unknown encoder {encoder!r}. Did you mean {nearest[0]!r}?")
    return RetilidError(
        f"Unknown encoder {encoder!r}. Choose from {', '.join(BUILT_IN)}, or from timm.list_models()."
    )


@cache
def architecture(encoder: str) -> Architecture:
    if encoder in VITS:
        return Architecture(patch=VITS[encoder][0], plain_vit=True)
    if encoder in BUILT_IN:
        return Architecture()
    import timm
    import torch

    record = timm_record(encoder)
    with torch.device("meta"):  # shapes alone, with no memory behind them
        model = timm.create_model(encoder, num_classes=0)
    resizable = hasattr(model, "set_input_size")
    rigid = (record.fixed_input_size and not resizable) or record.min_input_size == record.input_size
    has_patches = resizable or getattr(model, "num_prefix_tokens", None) is not None
    plain_vit = (
        type(model) is timm.models.VisionTransformer
        and type(model.patch_embed) is timm.layers.PatchEmbed
        and model.attn_pool is None
    )
    return Architecture(
        patch=model.feature_info[-1]["reduction"] if has_patches and not rigid else 1,
        only_size=record.input_size[1:] if rigid else None,
        plain_vit=plain_vit,
        rate=_rate(model),
    )


def _rate(model: Any) -> float:
    """The presets' rates suit CNNs with BatchNorm, and would wipe out what the others have learnt.

    A step of Adam moves a layer's output in proportion to its width, so wider transformers get less still.
    """
    from torch import nn

    def has(kind: type) -> bool:
        return any(isinstance(layer, kind) for layer in model.modules())

    if has(nn.BatchNorm2d) and not has(nn.LayerNorm):
        return 1.0
    return 0.2 * min(192 / model.feature_info[0]["num_chs"], 1)


def check_fit(encoder: str, height: int, width: int, patch_method: str | None) -> None:
    """Refuse a view, or a method that works on patches, that the encoder cannot take."""
    network = architecture(encoder)
    if patch_method and not network.plain_vit:
        raise RetilidError(
            f"{patch_method} works on patches. Set encoder to a plain ViT, such as vit_tiny or "
            "vit_small_patch14_dinov2."
        )
    if network.only_size not in (None, (height, width)):
        raise RetilidError(
            f"{encoder} takes only views of {network.only_size} pixels. Leave height and width unset."
        )
    if height % network.patch or width % network.patch:
        raise RetilidError(
            f"{encoder} has patches of {network.patch}. Make height and width multiples of it."
        )


def nearest_size(encoder: str, height: int, width: int) -> tuple[int, int]:
    """The size of view nearest to this one that the encoder can take."""
    network = architecture(encoder)
    patch = network.patch
    return network.only_size or (max(round(height / patch), 1) * patch, max(round(width / patch), 1) * patch)


def rate_factor(encoder: str, weights: str) -> float:
    return 1.0 if weights == "random" else architecture(encoder).rate
