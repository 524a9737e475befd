"""A run as the member of an ensemble: what it has kept of its validation, its test data, and its models."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.config import Config, changed
from kitlib.data import layout
from kitlib.data.image_table import ImageTable
from kitlib.data.labels import LabelSets
from kitlib.data.reader import Reader
from kitlib.data.tables import listed
from kitlib.host.current import current_host
from kitlib.inference.models import RunModels
from kitlib.runs.checkpoint import read_state, write_state
from kitlib.tasks import kinds
from kitlib.tasks.task import Task
from kitlib.training import hardware, predictions
from kitlib.training.experiment import Experiment
from kitlib.training.recipe import Recipe
from kitlib.training.run import Run

TRUTH_VERSION, TRUTH_FILE = 1, "truth.ckpt"


@dataclasses.dataclass
class Truth:
    """A run's validation rows, in the order of its folds' records. Blends and comparisons need no more than these."""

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

    @cached_property
    def keys(self) -> pd.MultiIndex:
        """They name a row in any run."""
        return pd.MultiIndex.from_arrays([self.ids, self.repeats])


def _truth_of(experiment: Experiment, task: Task, rows: np.ndarray) -> Truth:
    data, plain = experiment.data, task.without_recipe()
    together = data.groups if experiment.split.groups is None else experiment.split.groups
    return Truth(
        rows=rows,
        folds=experiment.folds[rows],
        ids=data.ids.iloc[rows].tolist(),
        repeats=data.ids.groupby(data.ids).cumcount().to_numpy()[rows],
        targets=task.stored_targets(experiment.targets(rows)),
        together=None if together is None else together[rows],
        averaged=experiment.score_groups(rows),
        kind=type(plain).__name__ if plain else None,
        own_metric=task.own_metric is not None,
        own_test=experiment.recipe.reader(experiment.settings).defines("table", "load", "submission"),
    )


def store_truth(folder: Path, experiment: Experiment, task: Task, rows: np.ndarray) -> None:
    truth = _truth_of(experiment, task, rows)
    truth.targets = vars(truth.targets) if isinstance(truth.targets, LabelSets) else truth.targets
    write_state(folder / TRUTH_FILE, {"version": TRUTH_VERSION, "truth": vars(truth)})


@dataclasses.dataclass(frozen=True)
class Request:
    """What a prediction is asked for. None is as the run had it."""

    locate: Callable[[Run], Config]  # a run's settings, with the paths of this machine
    data: Location | None = None
    sample: Location | None = None
    weights: str = "best"
    tta: int | None = None
    device: str = "auto"
    processes: int | None = None
    stored: bool = False  # whether the predictions that a run has kept serve, where they are of this test data
    models: bool = True  # whether a run's models may predict
    shown: set[str] = dataclasses.field(default_factory=set)  # what has been shown of the runs' recipes


class Member:
    """Its recipe and its data are opened only if something is needed that the run has not stored."""

    def __init__(self, run: Run, request: Request) -> None:
        if not run.folds_with("task.json"):
            raise UserError(f"The run in {run.folder} has not trained yet.\nResume it until a fold has finished.")
        self.run, self.request, self.name, self.run_id = run, request, run.name, str(run.run_id)
        self.schema, self.status, self.has_truth = run.schema, run.status, (run.folder / TRUTH_FILE).is_file()
        # While its first fold is still training, that predicts with what it has.
        self.folds = run.folds_with("result.ckpt") or run.folds_with("best.safetensors")
        self.fitted = run.read(f"fold{run.folds_with('task.json')[0]}/task")["fitted"]
        score, metric = self.status.get("score"), self.status.get("metric")
        self.sign = 1 if self.status.get("higher_is_better", metric not in metric_names.LOWER_IS_BETTER) else -1
        self.merit = -np.inf if score is None else self.sign * score

    def __reduce__(self) -> tuple[type, tuple[Run, Request]]:
        """Another device's process opens the recipe and the data for itself."""
        return Member, (self.run, self.request)

    @cached_property
    def config(self) -> Config:
        request, config = self.request, self.request.locate(self.run)
        precision = "fp32" if config.precision == "fp32" else "auto"  # a run that asked for fp32 may overflow in less
        config = changed(config, device=request.device, processes=request.processes, precision=precision, compile=False)
        return config if request.tta is None else changed(config, tta=request.tta)

    @cached_property
    def recipe(self) -> Recipe:
        self.run.show_recipe(self.request.shown)
        return self.run.load_recipe()

    def models(self, folds: list[int] | None = None) -> RunModels:
        if self.status.get("added"):
            fix = f"Supply its predictions for them, as in kit.add_run({self.name!r}, predictions=...)."
            raise UserError(f"The run {self.name!r} has no model to predict these images with.\n{fix}")
        if not self.request.models:
            raise UserError(f"the run {self.name!r} has kept no predictions for this test data.")
        if not self.folds:
            raise UserError(f"The run in {self.run.folder} has no weights yet.\nResume it until a fold has finished.")
        if self.status["state"] != "finished":
            warn(f"The run {self.name!r} is {self.status['state']}, not finished. It predicts with what it has so far.")
        self.run.show_recipe(self.request.shown)
        device = hardware.device_for(self.config, [self.run])
        return RunModels(self.run, self.config, device, folds or self.folds, self.request.weights)

    @cached_property
    def experiment(self) -> Experiment:
        # Under 0.1.0 a recipe had no say in the data, and its metric was a function of that name.
        needless = self.schema.photographs and "metric" not in self.run.recipe
        experiment = Experiment(self.config, Recipe(None) if needless else self.recipe, self.run.host, self.run)
        now = experiment.identity()["fingerprint"]
        if any(now.get(part) != value for part, value in self.run.read("data")["fingerprint"].items()):
            raise UserError(f"{self.config.data} is not the data that {self.name!r} trained on.\nBring that back.")
        return experiment

    @cached_property
    def truth(self) -> Truth:
        """As of the last time that the run was finished. It may have gone on to more folds since."""
        if not self.has_truth:  # a run of 0.1.0, or one that has never finished: its data gives the same
            folds = self.run.folds_with("result.ckpt")
            if not (folds and self.run.config.folds):
                raise UserError(f"The run {self.name!r} has validated no fold.\nResume it, or leave it out.")
            rows = np.concatenate([self.experiment.rows(fold)[1] for fold in folds])
            return _truth_of(self.experiment, self.experiment.task(folds[0]), rows)
        state = read_state(self.run.folder / TRUTH_FILE, TRUTH_VERSION)
        truth = Truth(**state["truth"])
        truth.targets = LabelSets(**truth.targets) if isinstance(truth.targets, dict) else truth.targets
        return truth

    @cached_property
    def records(self) -> np.ndarray:
        """What validation kept of each row of `truth`."""
        files = [self.run.folder / f"fold{fold}" / "result.ckpt" for fold in np.unique(self.truth.folds)]
        return np.concatenate([read_state(file)["best"]["records"][:, 1:] for file in files])

    def task(self, metric: str | None = None, kind: str | None = "whole") -> Task:
        """A built-in one: of this `kind`, or the one that takes whole predictions. With None it is the recipe's."""
        task = self.run.task(self.run.folds_with("task.json")[0], kinds.BY_NAME.get(kind or ""), metric)
        if kind is None:
            return kinds.make_task(task.schema, task.config, task.fitted, self.recipe.metric, self.recipe.task)
        return task

    def as_of(self, lead: "Member", values: np.ndarray) -> np.ndarray:
        """Predictions in the columns of `lead`: by the classes' names, or as the expected value for a regression."""
        classes, wanted = self.schema.classes, lead.schema.classes
        if (self.schema.task, classes) == (lead.schema.task, wanted):
            return values
        if self.schema.task == "binary":  # two classes share one output
            values = np.hstack([1 - values, values])
        if self.schema.kind != lead.schema.kind:
            return values @ np.array(classes, np.float32)[:, None]
        columns = pd.Index(classes).get_indexer(pd.Index(wanted))
        return values[:, columns[-1:] if lead.schema.task == "binary" else columns]

    @property
    def needs_recipe(self) -> bool:
        """Whether the run's test rows or its answers may be other than the built-in ones."""
        return not self.has_truth or self.truth.own_test or self.truth.kind is None

    @cached_property
    def test(self) -> ImageTable:
        request, config, locate = self.request, self.config, current_host().locate
        reader = self.recipe.reader(config) if self.needs_recipe else Reader(config)
        path = locate(Path(request.data or config.test or config.data or "").expanduser())
        sample = request.sample or (None if request.data else config.sample)
        # A sample is looked for beside the training data, and beside a folder whose name says that it is the test set.
        places = [path, path.parent, layout.start(path, "test")[0]] if "test" in path.name.lower() else []
        if not request.data and Path(config.data or "").exists():
            places.insert(0, layout.start(config.data or "", "data")[0])
        for place in filter(Path.is_dir, places):
            sample = sample or layout.find_sample(place)
        # Without any sign of a test set, the reader would take the training images for one.
        is_training_data = not (sample or request.data or config.test) and reader.training(self.schema).test is None
        test = None if is_training_data else reader.test(path, self.schema, sample and locate(Path(sample)))
        if test is None:
            raise UserError(f"No test images were found in {path}.\nAttach them, or set `data` to those to predict.")
        return test

    def kept_predictions(self, lead: "Member") -> predictions.Raw | None:
        """Those that the run has stored, if they are of the lead's test data and may serve."""
        is_added = self.status.get("added")
        raw = predictions.read(self.run) if self.request.stored or is_added else None
        if raw is None or not set(raw.ids) >= set(lead.test.ids):
            return None
        # A recipe's rows have a fingerprint of their own, which only that recipe could give again.
        if self is not lead and not is_added and (self.needs_recipe or lead.needs_recipe):
            return raw
        return raw if raw.images == (self if is_added else lead).test.source.fingerprint() else None


def members_of(runs: Sequence[Run], request: Request) -> list[Member]:
    """Of the runs that have read their data. A damaged one does not hide the others."""
    members = []
    for run in runs:
        try:
            members += [Member(run, request)] if run.folds_with("task.json") else []
        except UserError as error:
            warn(f"A run is passed over: {error}")
    return members


def lead_of(members: Sequence[Member]) -> Member:
    """The member whose task an ensemble takes: a regression, if one goes with classifiers of its values."""
    lead = next((member for member in members if member.schema.kind.numbers), members[0])
    for member in members:
        own, other = member.schema, lead.schema
        alike = own.kind == other.kind and set(own.classes) == set(other.classes)
        grades = own.kind.one_class and other.kind.numbers  # of the same column, so the classes are its numbers
        same_groups = member.run.config.average_by == lead.run.config.average_by
        if not ((alike or grades) and set(own.targets) == set(other.targets) and same_groups):
            told = [f"{listed(one.targets, 4)} as {one.task} ({listed(one.classes, 4)})" for one in (own, other)]
            raise UserError(
                f"The run {member.name!r} cannot be blended with {lead.name!r}: they predict {' and '.join(told)}.\n"
                "Give `runs` that have the same target, classes and `average_by`."
            )
    return lead


def units_of(places: dict[Member, np.ndarray]) -> np.ndarray:
    """For rows at these places in each member's truth: numbers in random order, shared by the rows of a group."""
    units = np.arange(len(next(iter(places.values()))))
    for member, own in places.items():
        for groups in (member.truth.together, member.truth.averaged):
            if groups is not None and len(np.unique(groups[own])) < len(np.unique(units)):  # the coarsest counts
                units = np.unique(groups[own], return_inverse=True)[1]
    return np.random.default_rng(0).permutation(units.max() + 1)[units]
