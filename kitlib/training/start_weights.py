"""The `weights` setting. A run keeps a copy, so that later folds and sessions need nothing attached."""

import hashlib
from pathlib import Path

from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.models.weights import read_weights, write_weights
from kitlib.runs.checkpoint import snapshot
from kitlib.training.experiment import Experiment
from kitlib.training.run import Run


def identity(weights: Location | None) -> str | None:
    if not weights:
        return None
    if Path(weights).is_dir():
        return Run(weights).run_id
    if not Path(weights).is_file():
        raise UserError(f"weights={weights!r} does not exist.\nGive a weights file, or the folder of another run.")
    with open(weights, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def store(experiment: Experiment, run: Run, began_with: str | None) -> None:
    """`began_with` is the identity of the first session's weights."""
    given = experiment.settings.weights
    unseen = experiment.split.only_fold
    if unseen is not None and experiment.chosen_folds != [unseen]:
        raise UserError(
            f"The starting weights of the run {run.name!r} were trained on all its folds but fold {unseen}.\n"
            "For more folds, start a new run with the folder of their run as `weights`."
        )
    lacking = [index for index in experiment.chosen_folds if began_with and not run.start_weights(index)]
    if not lacking:
        return
    if not given or not Path(given).exists():
        raise UserError(f"Fold {lacking[0]} needs the weights that this run began with.\nSet `weights` to them again.")
    if (path := Path(given)).is_file():
        return write_weights(run.folder / "start.safetensors", snapshot(read_weights(path)))
    from kitlib.training.trained import weights_of

    other = Run(given)
    trained = other.folds_with("best.safetensors")
    if absent := set(lacking) - set(trained):
        raise UserError(f"{given} has no weights for fold {min(absent)}.\nSet only_folds, or name one weights file.")
    for index in trained:
        if not run.start_weights(index):
            write_weights(run.folder / f"fold{index}" / "start.safetensors", weights_of(other, index))
