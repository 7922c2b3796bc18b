"""Every setting of a run, checked on creation, and the presets."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral, Real
from os import PathLike
from typing import Any, Literal, get_args

from retilid.architectures import BUILT_IN, IMAGENET_TAGS, check_fit, full_name
from retilid.errors import RetilidError, check_choice
from retilid.recipes import encoder_recipe, method_entry, recipe, start_of

Form = Literal["rms", "mean_abs", "direct"]
PAPER_SEEDS = (1228, 1328, 1428)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are the `fast` preset. docs/settings.md explains each field."""

    # Scans
    height: int = 96
    width: int = 224
    flatten: bool = True
    frame: float = 0.0125
    centre_crop: float = 0.875
    test_share: float = 0.2
    drop_leaks: bool = True
    # Model
    method: str = "simclr"
    encoder: str = "regnety_002"
    weights: str = "imagenet"
    projector_width: int = 512
    temperature: float = 0.25
    # LID term
    k: int = 16
    beta: float = 0.01
    form: Form = "rms"
    queue_size: int = 0
    lid_delay: int = 0
    lid_normalize: bool = False
    lid_skip_partner: bool = False
    # Pre-training
    augment: Literal["oct", "simclr"] = "oct"
    crop_scale: float = 0.5
    epochs: int = 6
    epoch_scans: int = 640
    batch_size: int = 32
    optimizer: Literal["adamw", "sgd"] = "adamw"
    base_lr: float = 8e-3
    weight_decay: float = 0.05
    warmup: float = 0.05
    # Evaluation
    classifier: Literal["finetune", "linear", "probe"] = "finetune"
    evaluation: Literal["quick", "paper"] = "quick"
    finetune_epochs: int = 16
    finetune_steps: int = 300
    finetune_lr: float = 1e-3
    finetune_augment: Literal["scanners", "oct"] = "scanners"
    self_training: bool = True
    linear_epochs: int = 100
    # Execution
    seed: int = PAPER_SEEDS[0]
    precision: Literal["auto", "float32"] = "auto"
    device: str = "auto"
    cuda_graph: bool = False

    def __post_init__(self) -> None:
        for name, kind in SETTINGS.items():
            object.__setattr__(self, name, typed(name, getattr(self, name), kind))
        for names, allowed, expected in _RANGES:
            for name in names.split():
                value = getattr(self, name)
                if not allowed(value):
                    raise RetilidError(f"{name} must be {expected}, not {value}.")
        object.__setattr__(self, "encoder", full_name(self.encoder))
        self._check_neighbours()
        if self.encoder in BUILT_IN:  # timm takes seconds to load, so its networks are checked on use
            check_fit(self.encoder, self.height, self.width, self.patch_method)
            if self.encoder not in IMAGENET_TAGS and self.weights != "random":
                raise RetilidError(
                    f"The {self.encoder} encoder always starts at random. Set weights=random, or set encoder "
                    "to a timm name such as vit_small_patch16_224."
                )

    def _check_neighbours(self) -> None:
        if self.lid_skip_partner and self.views == 1:
            raise RetilidError(f"{self.method} has one view, and no partner. Set lid_skip_partner=false.")
        available = self.views * self.batch_size - 1 - self.lid_skip_partner + self.queue_size
        if self.k > available:
            raise RetilidError(
                f"k={self.k} does not fit: {'two views' if self.views == 2 else 'one view'} of "
                f"batch_size={self.batch_size} and queue_size={self.queue_size} give {available} neighbours. "
                "Lower k or raise one of them."
            )

    @property
    def patch_method(self) -> str | None:
        """The method, if it works on a ViT's patches."""
        return self.method if method_entry(self.method).vit else None

    @property
    def views(self) -> int:
        """Of each scan, in a step of pre-training."""
        return method_entry(self.method).views

    @property
    def lr(self) -> float:
        """The peak learning rate of pre-training (Table 2)."""
        return self.base_lr * self.batch_size / 256


SETTINGS: dict[str, Any] = {field.name: field.type for field in fields(Config)}

TRUTHS = {"true": True, "false": False}
_RANGES: list[tuple[str, Any, str]] = [
    ("height width", lambda x: 32 <= x <= 2048, "from 32 to 2048"),
    ("k batch_size projector_width", lambda x: x >= 2, "2 or more"),
    ("finetune_epochs linear_epochs", lambda x: x >= 1, "1 or more"),
    ("temperature base_lr finetune_lr", lambda x: x > 0, "above 0"),
    (
        "epochs epoch_scans beta queue_size lid_delay weight_decay finetune_steps",
        lambda x: x >= 0,
        "0 or more",
    ),
    ("centre_crop crop_scale", lambda x: 0 < x <= 1, "above 0 and at most 1"),
    ("frame", lambda x: 0 <= x <= 0.25, "from 0 to 0.25"),
    ("warmup test_share", lambda x: 0 <= x < 1, "at least 0 and below 1"),
    ("seed", lambda x: 0 <= x < 2**32, "from 0 to 4294967295"),
]


def typed(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`. Text is parsed, since the shell and papermill pass "false" and "1e-3" as text."""
    if choices := get_args(kind):
        check_choice(name, value, choices)
        return value
    if isinstance(value, str | PathLike):
        with suppress(KeyError, TypeError, ValueError):
            value = TRUTHS[str(value).lower()] if kind is bool else kind(value)
    accepted, expected = {
        bool: (bool, "true or false"),
        int: (Integral, "a whole number"),
        float: (Real, "a finite number"),
        str: (str, "text"),
    }[kind]
    right_type = isinstance(value, accepted) and isinstance(value, bool) == (kind is bool)
    if not right_type or (kind is float and not math.isfinite(value)):
        raise RetilidError(f"{name} must be {expected}, not {value!r}.")
    return kind(value)


def _paper(k: int, beta: float, rate: float) -> Config:
    """Tables 2 and 3 and section 4.2.2; docs/method.md lists what the paper leaves open."""
    return Config(
        height=224,
        width=224,
        flatten=False,
        frame=0.0,
        centre_crop=224 / 256,
        drop_leaks=False,
        encoder="resnet50",
        weights="random",
        projector_width=1024,
        temperature=0.1,
        k=k,
        beta=beta,
        form="rms",
        queue_size=8 * k,
        augment="simclr",
        crop_scale=0.2,
        epochs=150,
        epoch_scans=0,
        batch_size=16,
        optimizer="sgd",
        base_lr=0.05 * rate,
        weight_decay=1e-4,
        warmup=0.0,
        classifier="linear",
        evaluation="paper",
        finetune_epochs=10,
        finetune_lr=3e-4,
        finetune_augment="oct",
        linear_epochs=100,
    )


_DEMO = Config(
    height=48,
    width=112,
    frame=0.0,
    centre_crop=1.0,
    encoder="tiny",
    weights="random",
    projector_width=128,
    epochs=40,
    epoch_scans=0,
    base_lr=0.024,
    finetune_epochs=6,
    finetune_lr=2e-3,
    finetune_augment="oct",
)
PRESETS = {
    "demo": _DEMO,
    "fast": Config(),
    "large": Config(
        height=196,
        width=448,
        encoder="vit_base_patch14_dinov2.lvd142m",
        weights="pretrained",
        k=32,
        batch_size=64,
        base_lr=4e-4,
        finetune_lr=5e-5,
    ),
    "study": replace(_DEMO, epochs=12, k=32, beta=0.005, queue_size=256, classifier="probe"),
    "paper-tmi": _paper(k=32, beta=0.005, rate=1),
    "paper-boe": _paper(k=128, beta=0.01, rate=0.5),
    "paper-cell": _paper(k=32, beta=0.005, rate=2),
}


def adapt(config: Config, /, **settings: Any) -> Config:
    """Settings made for SimCLR, with some changed.

    A method and an encoder each bring a recipe, which the other `settings` overrule.
    """
    for name, value in settings.items():
        check_choice("setting", name, SETTINGS)
        settings[name] = typed(name, value, SETTINGS[name])
    values = asdict(config)
    if "encoder" in settings:
        values |= start_of(settings["encoder"], config.weights)
        settings["encoder"] = values["encoder"]
    values |= recipe(settings.get("method", "simclr"), values)
    values |= encoder_recipe(asdict(config), values | settings)
    adapted = Config(**values | settings)
    check_fit(adapted.encoder, adapted.height, adapted.width, adapted.patch_method)
    return adapted


def preset(name: str, /, **settings: Any) -> Config:
    """The named preset with some settings changed, as in `preset("fast", epochs=20)`."""
    check_choice("preset", name, PRESETS)
    return adapt(PRESETS[name], **settings)


def default_preset(own_data: bool) -> str:
    return "fast" if own_data else "demo"
