"""What each study compares. A study is a few tables, and a table is a list of arms. This loads no torch."""

import tomllib
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from retilid.config import Config
from retilid.errors import RetilidError, check_choice
from retilid.recipes import METHODS, own_method

STUDIES = {
    "methods": ["methods", "ldreg"],
    "sensitivity": ["k", "beta", "pairs"],
    "ablation": ["forms"],
    "all": ["methods", "ldreg", "k", "beta", "pairs", "forms"],
    "claim": ["conditions"],
    "confirm": ["final"],
}
KS, BETAS = (16, 32, 64, 128), (5e-6, 0.001, 0.005, 0.01, 0.05, 0.1)  # section 4.4
PAIRS = ((32, 0.005), (64, 0.001), (128, 0.001), (16, 0.05), (16, 0.1))  # Figure 8
STRONG = 0.1  # the paper's largest beta, which gives the term its best chance to show
OFF = "no LID term"
AND = "; "  # joins the names of arms that come to the same run
BRIEF = {"epochs": "2", "finetune_steps": "60"}  # on phantoms, with no preset named


@dataclass(frozen=True)
class Arm:
    """A row of a table. It is set `against` another arm, by default the table's first."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    control: str = ""  # "untrained" or "supervised", in place of pre-training
    against: str = ""


Tables = dict[str, list[Arm]]


def method_label(method: str) -> str:
    """For tables: a user's own method without the folder of its file."""
    own = own_method(method)
    return f"{own[0].name}:{own[1]}" if own else method


def located(method: str, folder: Path) -> str:
    """A user's own method with its file's whole path, counted from this folder."""
    own = own_method(method)
    return f"{(folder / own[0].expanduser()).absolute()}:{own[1]}" if own else method


def located_arm(arm: Arm, folder: Path) -> Arm:
    if "method" not in arm.settings:
        return arm
    return replace(arm, settings=arm.settings | {"method": located(arm.settings["method"], folder)})


def _neighbours(k: int) -> dict[str, int]:
    return {"k": k, "queue_size": 8 * k}


def _methods() -> dict[str, Arm]:
    def arm(name: str, method: str, control: str = "", **settings: float) -> Arm:
        return Arm(name, {"method": method, "weights": "random"} | settings, control)

    arms = [arm(name, name, beta=0) for name in METHODS] + [arm("ldreg", "simsiam"), arm("retilid", "simclr")]
    arms += [arm(control, "simclr", control, beta=0) for control in ("supervised", "untrained")]
    return {arm.name: arm for arm in arms}


def _own_arms(method: str) -> list[Arm]:
    """For the `methods` table: a user's own method, without the LID term and with it."""
    settings, name = {"method": method, "weights": "random"}, method_label(method)
    return [Arm(name, settings | {"beta": 0}), Arm(f"{name} with the term", settings)]


def _conditions(base: Config) -> list[Arm]:
    """Where might the term help? Each condition is set against itself without the term."""
    arms = [Arm(OFF, {"beta": 0}), Arm("plain", {"beta": STRONG})]
    options: dict[str, dict[str, Any]] = {
        "delayed start": {"lid_delay": max(base.epochs // 3, 1)},
        "normalised features": {"lid_normalize": True},
        "partner left out": {"lid_skip_partner": True},
    }
    arms += [Arm(name, {"beta": STRONG} | option) for name, option in options.items()]
    regimes: dict[str, dict[str, Any]] = {
        "batch 16": {"batch_size": 16} | _neighbours(base.k),
        "3 times as long": {"epochs": 3 * base.epochs},
        "SimSiam": {"method": "simsiam"},
    }
    for name, regime in regimes.items():
        off = f"{name}, {OFF}"
        arms += [
            Arm(off, regime | {"beta": 0}, against=off),
            Arm(name, regime | {"beta": STRONG}, against=off),
        ]
    return arms


def built_in(base: Config) -> Tables:
    off, methods = Arm(OFF, {"beta": 0}), _methods()
    return {
        "methods": list(methods.values()),
        "ldreg": [methods[name] for name in ("ldreg", "simsiam", "retilid")],
        "k": [off, *(Arm(f"k={k}", _neighbours(k)) for k in KS)],
        "beta": [off, *(Arm(f"beta={beta:g}", {"beta": beta}) for beta in BETAS)],
        "pairs": [Arm(f"k={k}, beta={beta:g}", _neighbours(k) | {"beta": beta}) for k, beta in PAIRS],
        "forms": [off, *(Arm(form, {"form": form}) for form in ("direct", "mean_abs", "rms"))],
        "conditions": _conditions(base),
        "final": [  # the strength that `fast` has, and the best of those conditions on training patients
            off,
            Arm("beta=0.01", {"beta": 0.01}),
            Arm(f"beta={STRONG}, partner left out", {"beta": STRONG, "lid_skip_partner": True}),
        ],
    }


def grid(settings: dict[str, Any]) -> list[Arm]:
    """Every combination of the settings that are lists, with the others fixed."""
    varied = {name: values for name, values in settings.items() if isinstance(values, list)}
    if "seed" in settings:
        raise RetilidError("Every arm of a grid runs with every seed. Give the seeds with --seeds.")
    if not varied or not all(varied.values()):
        raise RetilidError("A grid needs a list of values for each setting that varies, as in k = [16, 32].")
    choices = [dict(zip(varied, values, strict=True)) for values in product(*varied.values())]
    names = [", ".join(f"{key}={value}" for key, value in choice.items()) for choice in choices]
    return [Arm(name, settings | choice) for name, choice in zip(names, choices, strict=True)]


def tables_of(name: str, base: Config, method: str = "simclr") -> Tables:
    """The tables of a built-in study, or of a .toml file. A user's own `method` joins that of the methods."""
    if not name.lower().endswith(".toml"):
        check_choice("study", name, [*STUDIES, "FILE.toml"])
        tables = {table: built_in(base)[table] for table in STUDIES[name]}
        if "methods" in tables and own_method(method):
            tables["methods"] += _own_arms(method)
        elif "methods" in tables and method != "simclr":
            raise RetilidError(f"The {name} study runs every method. Leave out --set method={method}.")
        return tables
    file = Path(name).expanduser()
    try:
        arms = grid(tomllib.loads(file.read_text("utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise RetilidError(
            f'{name} is not TOML in UTF-8 ({error}). Text needs quotes, as in "rms".'
        ) from error
    return {"grid": [_beside_grid(arm, file.parent) for arm in arms]}


def _beside_grid(arm: Arm, folder: Path) -> Arm:
    """A method's file is sought from the grid's folder first, and else from the working folder."""
    own = own_method(arm.settings.get("method", "simclr"))
    return located_arm(arm, folder) if own and (folder / own[0]).is_file() else arm
