"""The `weights` setting. A run keeps a copy, so that later folds and sessions need nothing attached."""

import hashlib
from pathlib import Path

import numpy as np

from kitlib.config import Location
from kitlib.errors import UserError
from kitlib.report import warn
from kitlib.training.checkpoint import snapshot, write_weights
from kitlib.training.job import Job
from kitlib.training.prediction import weights_of
from kitlib.training.run import Run
from kitlib.training.weights import read_weights


def identity(weights: Location | None) -> str | None:
    if not weights:
        return None
    if Path(weights).is_dir():
        return Run(weights).read("settings")["run_id"]
    if not Path(weights).is_file():
        raise UserError(f"weights={weights!r} does not exist.\nGive a weights file, or the folder of another run.")
    with open(weights, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def store(job: Job, run: Run, began_with: str | None) -> None:
    """`began_with` is the identity of the first session's weights."""
    given = job.settings.weights
    if given and (Path(given).exists() or not began_with) and identity(given) != began_with:
        raise UserError(
            f"weights={given!r} are not what the run {run.name!r} began with.\n"
            "To go on with it, set that back. For a new experiment, choose another `name` (or `out`)."
        )
    lacking = [index for index in job.chosen_folds if began_with and not run.start_weights(index)]
    if not lacking:
        return
    if not given or not Path(given).exists():
        raise UserError(f"Fold {lacking[0]} needs the weights that this run began with.\nSet `weights` to them again.")
    if Path(given).is_file():
        return write_weights(run.folder / "start.safetensors", snapshot(read_weights(Path(given))))
    other = Run(given)
    trained = other.folds_with("best.safetensors")
    if absent := set(lacking) - set(trained):
        raise UserError(f"{given} has no weights for fold {min(absent)}.\nSet only_folds, or name one weights file.")
    if not np.array_equal(other.stored_folds(), job.folds):  # type: ignore[arg-type]
        warn(f"{given} has other folds. If it trained on this run's validation images, the scores will be too good.")
    for index in trained:
        if not run.start_weights(index):
            write_weights(run.folder / f"fold{index}" / "start.safetensors", weights_of(other, index))
