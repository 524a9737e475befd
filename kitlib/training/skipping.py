"""The rows that a run leaves out because they cannot be read. They are settled once, and hold in every session."""

import numpy as np

from kitlib.base.errors import UserError
from kitlib.base.report import say, warn
from kitlib.loading.cache import Cache
from kitlib.loading.unreadable import Unreadable
from kitlib.training.experiment import Experiment
from kitlib.training.run import Run


def settle(experiment: Experiment, run: Run, cache: Cache) -> list[int]:
    """The rows to leave out, which are stored beside the cache's size. A row that was left out once stays out."""
    earlier = experiment.pinned.get("skipped", [])
    new = sorted(set(cache.unreadable) - set(earlier))
    rows = sorted([*earlier, *new])
    if new:
        if run.folds_with("best.safetensors"):  # its validations are stored row by row
            raise Unreadable(
                f"{cache.unreadable[new[0]]}\nThe run {run.name!r} has used that image, and cannot go on without it. "
                "Attach the data again, or choose another `name` (or `out`) for a new run."
            )
        _require_rows(experiment, rows)
        if run.has_trained():
            warn("The run has begun with those images in its order, so the rest of this epoch is dealt anew.")
        run.write("cache-used", experiment.pinned | {"skipped": rows})
    if rows:
        say(f"{len(rows):,} of {len(experiment.data):,} rows are skipped: they are neither trained on nor validated.")
        run.note(skipped=len(rows))
    return rows


def _require_rows(experiment: Experiment, skipped: list[int]) -> None:
    folds = np.delete(experiment.folds, skipped)
    for fold in experiment.chosen_folds:
        if (folds == fold).all() or (experiment.settings.folds and not (folds == fold).any()):
            raise UserError(
                f"Without the images that cannot be read, fold {fold} has none to train on or none to validate.\n"
                "Mend those files, or use fewer folds."
            )
