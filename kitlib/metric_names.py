"""The names of metrics: how they are spelled, and which tasks they suit. `tasks/metrics.py` computes them."""

import re
from typing import Any, NamedTuple

from kitlib.base import checks
from kitlib.base.errors import UserError, brief

MAP, F_BETA = "map@5", "f1"  # each stands for its family
_COMMON = (F_BETA, "log_loss", "kl", "pauc", "pf1")  # they suit every kind of classification
_ONE_OF_SEVERAL = ("accuracy", "auc", *_COMMON, "kappa", MAP)
# The first of each task is its default.
ALLOWED = {
    "binary": ("auc", "accuracy", *_COMMON, "kappa", "rmse", "mae", "r2"),
    "multiclass": _ONE_OF_SEVERAL,
    "multihead": _ONE_OF_SEVERAL,
    "multilabel": ("auc", "accuracy", *_COMMON, "rmse", "mae", "r2", MAP),
    "regression": ("rmse", "mae", "r2", "kappa", "accuracy"),
    "segmentation": ("dice", "iou", "global_dice"),
}
FAMILIES = tuple(dict.fromkeys(name for names in ALLOWED.values() for name in names))
LOWER_IS_BETTER = ("log_loss", "kl", "rmse", "mae")
_VARIANTS = {MAP: "map@5 (or map@3 and so on)", F_BETA: "f1 (or f2, f0.5, f1_macro, f1_micro, f2_samples and so on)"}
_OWN = "or define metric(targets, predictions) in the recipe."


class Name(NamedTuple):
    family: str
    k: int = 0  # how many ranked labels count
    beta: float = 1.0
    average: str | None = None


def parse(name: str) -> Name:
    ranked = re.fullmatch(r"map@([1-9][0-9]{0,2})", name)  # up to map@999
    if ranked:
        return Name(MAP, k=int(ranked[1]))
    score = re.fullmatch(r"f((?:0|[1-9][0-9]?)(?:\.[0-9]+)?)(?:_(macro|micro|samples))?", name)
    if score and float(score[1]) > 0:
        return Name(F_BETA, beta=float(score[1]), average=score[2])
    return Name(name)


def on_labels(name: str) -> bool:
    """Whether it scores decisions, rather than probabilities or values."""
    return parse(name).family in ("accuracy", "kappa", F_BETA)


def known(setting: str, value: Any) -> str:
    """The check of the setting. "MAP@5" is "map@5"."""
    name = checks.text(setting, value).lower()
    if parse(name).family not in FAMILIES:
        raise UserError(f"{setting}={brief(value)!r} is not known.\nUse one of: {spelled(FAMILIES)}; {_OWN}")
    return name


def choose(task: str, name: str | None) -> str:
    if name is not None and parse(name).family not in ALLOWED[task]:
        raise UserError(f"metric={name!r} cannot score a {task} task.\nUse one of: {spelled(ALLOWED[task])}; {_OWN}")
    return name or ALLOWED[task][0]


def spelled(families: tuple[str, ...]) -> str:
    return ", ".join(_VARIANTS.get(name, name) for name in families)
