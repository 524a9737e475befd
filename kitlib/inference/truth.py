"""What a blend must know of a run's validation rows. With it, neither the data nor the recipe is needed."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.files import require_version
from kitlib.data.label_sets import LabelSets
from kitlib.runs.checkpoint import Damaged, read_state, write_state
from kitlib.runs.quota import DiskQuota
from kitlib.training.experiment import Experiment
from kitlib.training.run import Run

VERSION, FILE = 1, "truth.ckpt"
BYTES_A_ROW = 200  # beside its targets


@dataclasses.dataclass
class Truth:
    """The rows are in the order of the folds' records."""

    rows: np.ndarray  # of the table
    folds: np.ndarray
    ids: list[str]
    repeats: np.ndarray  # how many earlier rows of the table have the same id
    targets: Any
    together: np.ndarray | None  # the groups that share a fold
    averaged: np.ndarray | None  # the groups that are scored as one
    kind: str | None  # the built-in task that reads the records; None if only the recipe's own can
    own_metric: bool
    own_test: bool  # whether the recipe lists the test rows or makes the submission

    @property
    def keys(self) -> pd.MultiIndex:
        """They name a row in any run."""
        return pd.MultiIndex.from_arrays([self.ids, self.repeats])


def of(experiment: Experiment, folds: list[int]) -> Truth:
    data, task = experiment.data, experiment.task(folds[0])
    rows, plain = np.concatenate([experiment.rows(fold)[1] for fold in folds]), task.without_recipe()
    return Truth(
        rows=rows,
        folds=experiment.folds[rows],
        ids=data.ids.iloc[rows].tolist(),
        repeats=data.ids.groupby(data.ids).cumcount().to_numpy()[rows],
        targets=task.stored_targets(experiment.targets(rows)),
        together=None if data.groups is None else data.groups[rows],
        averaged=experiment.score_groups(rows),
        kind=type(plain).__name__ if plain else None,
        own_metric=task.own_metric is not None,
        own_test=experiment.recipe.reader(experiment.settings).defines("table", "load", "submission"),
    )


def store(experiment: Experiment, run: Run) -> None:
    """Only into free room, since the data gives it again."""
    truth = of(experiment, run.folds_with("result.ckpt"))
    targets = vars(truth.targets) if isinstance(truth.targets, LabelSets) else truth.targets
    (run.folder / FILE).unlink(missing_ok=True)
    size = BYTES_A_ROW * len(truth.rows) + getattr(getattr(truth.targets, "labels", targets), "nbytes", 0)
    if size < DiskQuota(run.host, run.config.output_gb).free() / 3:
        write_state(run.folder / FILE, {"version": VERSION, "truth": vars(truth) | {"targets": targets}})


def read(run: Run) -> Truth | None:
    try:
        state = read_state(run.folder / FILE)
    except Damaged:  # or absent
        return None
    require_version(run.folder / FILE, state["version"], VERSION)
    truth = Truth(**state["truth"])
    if isinstance(truth.targets, dict):
        truth.targets = LabelSets(**truth.targets)
    return truth if set(truth.folds.tolist()) == set(run.folds_with("result.ckpt")) else None
