"""What earlier releases stored, brought up to date as it is read. The rest of kitlib knows only today's formats."""

import dataclasses
from pathlib import Path
from typing import Any

from kitlib.base import files

VERSION = 1  # of the JSON files in a run's folder
SEARCH_DEPTH = 4  # of the folders in which releases before 0.3.0 looked for images
FOR_PREDICTION = "recipe_for_prediction.py"  # where 0.2.0 kept an edit that came after all training


def read_json(path: Path) -> dict[str, Any]:
    """One of a run's JSON files, as this release would have written it."""
    content = files.read_json(path, VERSION)
    if path.name == "data.json" and "literal" not in content["schema"]:
        rules = content["schema"].pop("rules", 1)  # 0.2.0 stored 2, and 0.1.0 nothing
        content["schema"]["literal"] = rules <= 2
        content["schema"] |= dict.fromkeys(("photographs", "plain_labels", "listed_only"), rules == 1)
        # The labels' hash covered the code of a `mask` method, in a way that is gone. The recipe itself is compared.
        if rules == 2 and b"def mask(" in (path.parent / "recipe.py").read_bytes():
            content["fingerprint"].pop("labels", None)
    return content


def fold_record(loop: dict[str, Any]) -> dict[str, Any]:
    """What a fold remembers, in a checkpoint or in result.ckpt."""
    best = loop["best"]
    # Before 0.3.0 a fold kept its best epoch unless told otherwise, and then its merit was its score.
    picks = bool(best) and abs(best["merit"]) == abs(best["score"])
    return {"picks": picks, "validated_model": None, "logged": {}, "sampling": None} | loop


def recipe_file(folder: Path) -> str:
    edit = folder / FOR_PREDICTION
    return edit.name if edit.is_file() and edit.stat().st_size else "recipe.py"


def earlier_default(recipe: str) -> str:
    """The default recipe of 0.1.0 and 0.2.0, from today's. It flipped the images."""
    return recipe.replace("brightness=0.2)", "hflip=0.5, brightness=0.2)")


def given_lr(stored: float | None, is_of_first_release: bool) -> float | None:
    """0.1.0 stored its default rate as if the user had given it."""
    return None if is_of_first_release and stored == 2e-3 else stored


def keeps_best_epoch(folder: Path) -> bool:
    """A run that began before 0.3.0 has no validation.json, and goes on keeping its best epoch."""
    return not (folder / "validation.json").is_file()


def augment(folder: Path, given: Any, kind: type) -> Any:
    """0.2.0 took the flip out of its default `kit.Augment` where classes mirrored each other, and noted that."""
    path, default = folder / "augment.json", kind(scale=(0.6, 1.0), hflip=0.5, brightness=0.2)
    return dataclasses.replace(given, **read_json(path)) if path.is_file() and given == default else given
