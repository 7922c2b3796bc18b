"""The table of self-supervised methods, and what a method or an encoder needs changed in a preset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retilid.architectures import BUILT_IN, architecture, full_name, nearest_size, rate_factor
from retilid.errors import RetilidError, check_choice


@dataclass(frozen=True)
class Entry:
    home: str  # module:class, under retilid.methods
    views: int = 2  # of each scan, in a step
    rate: float = 1.0  # multiplies the preset's base_lr
    adamw: bool = False  # it cannot use a preset's SGD
    projector: int = 1  # multiplies the preset's projector_width
    vit: str = ""  # if it works on patches: the timm architecture of its encoder


METHODS = {
    "simclr": Entry("simclr:SimCLR"),
    "simsiam": Entry("simsiam:SimSiam", projector=2),
    "barlow": Entry("barlow:BarlowTwins", rate=1 / 3, adamw=True, projector=4),
    "lfr": Entry("lfr:LFR", views=1, rate=1 / 3, adamw=True),
    "ijepa": Entry("ijepa:IJEPA", views=1, rate=1 / 3, adamw=True, vit="vit_base_patch16_224"),
    "aim": Entry("aim:AIM", views=1, rate=1 / 3, adamw=True, vit="aimv2_large_patch14_224"),
}

VIT_FOR = {
    "tiny": "vit_micro",
    "regnety_002": "vit_tiny",
    "resnet18": "vit_tiny",
    "resnet50": "vit_base",
    "seresnet50": "vit_base",
}
SGD_TO_ADAMW = 0.08  # the ratio of their usual rates


def own_method(method: str) -> tuple[Path, str] | None:
    """The file and the class of "my_file.py:MyMethod", and None for a method of the table."""
    method = str(method)
    if ":" not in method and not method.endswith(".py"):
        check_choice("method", method, METHODS)
        return None
    file, _, name = method.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise RetilidError(f"Name your own method as my_file.py:MyMethod, not as {method!r}.")
    return Path(file), name


def method_entry(method: str) -> Entry:
    """A method's row. A user's own method takes a preset as it is, and its file is not read here."""
    return Entry(method) if own_method(method) else METHODS[method]


def recipe(method: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The changes that suit settings made for SimCLR to another method."""
    entry = method_entry(method)
    changes = {
        "base_lr": entry.rate * settings["base_lr"],
        "projector_width": entry.projector * settings["projector_width"],
    }
    if entry.adamw and settings["optimizer"] == "sgd":
        rate = SGD_TO_ADAMW * changes["base_lr"]
        changes |= {"optimizer": "adamw", "base_lr": rate, "weight_decay": 0.05, "warmup": 0.1}
    if entry.views == 1:  # as many neighbours on offer as two views would give
        changes["queue_size"] = settings["queue_size"] + settings["batch_size"]
    if entry.vit and not architecture(settings["encoder"]).plain_vit:
        changes |= {"encoder": VIT_FOR.get(settings["encoder"], "vit_tiny"), "weights": "random"}
    elif entry.vit and settings["encoder"] in BUILT_IN:
        changes["weights"] = "random"
    return changes | {"base_lr": float(f"{changes['base_lr']:.12g}")}


def start_of(encoder: str, weights: str) -> dict[str, str]:
    """The `encoder` and `weights` for a name that the user gave, under a preset with these `weights`."""
    names_its_weights = "." in encoder
    if encoder not in BUILT_IN and (names_its_weights or weights == "imagenet"):
        weights = "pretrained"
    return {"encoder": full_name(encoder), "weights": weights}


def encoder_recipe(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The view and rates for the encoder and weights of `after`, which has those made for `before`."""
    changes: dict[str, Any] = {}
    if after["encoder"] != before["encoder"]:
        changes["height"], changes["width"] = nearest_size(after["encoder"], after["height"], after["width"])
    old, new = (rate_factor(x["encoder"], x["weights"]) for x in (before, after))
    if new != old:
        changes |= {name: float(f"{after[name] * new / old:.3g}") for name in ("base_lr", "finetune_lr")}
    return changes
