"""A run as the member of an ensemble: what it has kept of its validation, its test data, and its models."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import require_version
from kitlib.base.report import warn
from kitlib.config import Config, changed
from kitlib.data import layout
from kitlib.data.image_table import ImageTable
from kitlib.data.labels import LabelSets
from kitlib.data.reader import NoTestImages, Reader
from kitlib.data.schema import Schema
from kitlib.data.tables import Sample, listed
from kitlib.host.current import current_host
from kitlib.inference.models import RunModels
from kitlib.runs.checkpoint import Damaged, read_state, write_state
from kitlib.runs.quota import DiskQuota
from kitlib.tasks import kinds
from kitlib.tasks.submission import target_mismatch
from kitlib.tasks.task import Task
from kitlib.training import hardware, predictions
from kitlib.training.experiment import Experiment
from kitlib.training.recipe import Recipe
from kitlib.training.run import Run

TRUTH_VERSION, TRUTH_FILE = 1, "truth.ckpt"
TRUTH_BYTES_A_ROW = 200  # beside its targets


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

    @classmethod
    def of(cls, experiment: Experiment, task: Task, rows: np.ndarray) -> "Truth":
        data, plain = experiment.data, task.without_recipe()
        together = data.groups if experiment.split.groups is None else experiment.split.groups
        return cls(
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

    @classmethod
    def of_folds(cls, experiment: Experiment, folds: list[int]) -> "Truth":
        rows = np.concatenate([experiment.rows(fold)[1] for fold in folds])
        return cls.of(experiment, experiment.task(folds[0]), rows)

    def store(self, run: Run) -> None:
        """Only into free room, since the data gives it again."""
        stored = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        numbers = self.targets
        if isinstance(self.targets, LabelSets):
            stored["targets"], numbers = vars(self.targets), self.targets.labels
        (run.folder / TRUTH_FILE).unlink(missing_ok=True)
        size = TRUTH_BYTES_A_ROW * len(self.rows) + getattr(numbers, "nbytes", 0)
        if size < DiskQuota(run.host, run.config.output_gb).free() / 3:
            write_state(run.folder / TRUTH_FILE, {"version": TRUTH_VERSION, "truth": stored})

    @classmethod
    def read(cls, run: Run) -> "Truth | None":
        """As of the last time that the run was finished. It may have gone on to more folds since."""
        try:
            state = read_state(run.folder / TRUTH_FILE)
        except Damaged:  # or absent
            return None
        require_version(run.folder / TRUTH_FILE, state["version"], TRUTH_VERSION)
        truth = cls(**state["truth"])
        if isinstance(truth.targets, dict):
            truth.targets = LabelSets(**truth.targets)
        return truth if set(np.unique(truth.folds)) <= set(run.folds_with("result.ckpt")) else None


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

    def __post_init__(self) -> None:
        if self.weights not in ("best", "last"):
            raise UserError(f'weights={self.weights!r} is not known.\nUse "best" or "last".')


class Member:
    """Its recipe and its data are opened only if something is needed that the run has not stored."""

    def __init__(self, run: Run, request: Request, name: str | None = None) -> None:
        self.run, self.request, self.name = run, request, name or run.name
        self.schema, self.run_id, self.status = run.schema, str(run.run_id), run.status
        self.is_added = bool(self.status.get("added"))  # by kit.add_run: it has predictions, and no models
        self.folds = run.folds_with("result.ckpt")
        if not self.folds and request.weights == "best":  # its first fold is still training
            self.folds = run.folds_with("best.safetensors")

    def __reduce__(self) -> tuple[type, tuple[Run, Request, str]]:
        """Another device's process opens the recipe and the data for itself."""
        return Member, (self.run, self.request, self.name)

    @cached_property
    def config(self) -> Config:
        request, config = self.request, self.request.locate(self.run)
        precision = "fp32" if config.precision == "fp32" else "auto"  # a run that asked for fp32 may overflow in less
        tta = config.tta if request.tta is None else request.tta
        machine = {"device": request.device, "processes": request.processes, "precision": precision, "compile": False}
        return changed(config, tta=tta, **machine)

    @cached_property
    def recipe(self) -> Recipe:
        self.run.show_recipe(self.request.shown)
        return self.run.load_recipe()

    def models(self, folds: list[int] | None = None) -> RunModels:
        self.run.show_recipe(self.request.shown)
        device = hardware.device_for(self.config, [self.run])
        return RunModels(self.run, self.config, device, folds or self.folds, self.request.weights)

    # Its validation

    @property
    def higher_is_better(self) -> bool:
        return self.status.get("higher_is_better", self.status.get("metric") not in metric_names.LOWER_IS_BETTER)

    @property
    def merit(self) -> float:
        """Its score, turned so that higher is better. The lowest of all without one."""
        score = self.status.get("score")
        if score is None:
            return -np.inf
        return score if self.higher_is_better else -score

    @cached_property
    def experiment(self) -> Experiment:
        # Under 0.1.0 a recipe had no say in the data, and its metric was a function of that name.
        needless = self.schema.photographs and "metric" not in self.run.recipe
        experiment = Experiment(self.config, Recipe(None) if needless else self.recipe, self.run.host, self.run)
        now = experiment.identity()["fingerprint"]
        if any(now.get(part) != value for part, value in self.run.read("data")["fingerprint"].items()):
            raise UserError(
                f"{self.config.data} is not the data that the run {self.name!r} trained on.\nBring back that data."
            )
        return experiment

    @cached_property
    def stored_truth(self) -> Truth | None:
        return Truth.read(self.run)

    @cached_property
    def truth(self) -> Truth:
        return self.stored_truth or Truth.of_folds(self.experiment, self.folds)

    def records(self) -> np.ndarray:
        """What validation kept of each row of `truth`."""
        files = [self.run.folder / f"fold{fold}" / "result.ckpt" for fold in np.unique(self.truth.folds)]
        return np.concatenate([read_state(file)["best"]["records"][:, 1:] for file in files])

    # Its task

    @cached_property
    def fitted(self) -> dict[str, Any]:
        return self.run.read(f"fold{(self.folds or self.run.folds_with('task.json'))[0]}/task")["fitted"]

    def task(self, metric: str | None = None) -> Task:
        """One that reads its records: a built-in one where that can. `metric` replaces the run's built-in one."""
        kind = self.truth.kind
        return self.own_task(metric) if kind is None else kinds.BY_NAME[kind](*self._task_arguments(metric))

    def built_in_task(self, metric: str | None = None) -> Task:
        """The one that takes whole predictions, also where the run's own records hold only the likeliest classes."""
        return kinds.BUILT_IN[self.schema.task](*self._task_arguments(metric))

    def own_task(self, metric: str | None = None) -> Task:
        return kinds.make_task(*self._task_arguments(metric), self.recipe.metric, self.recipe.task)

    def _task_arguments(self, metric: str | None) -> tuple[Schema, Config, dict[str, Any]]:
        fitted = self.fitted | {"metric": metric or self.fitted["metric"]}
        return self.schema, changed(self.run.config, task=self.schema.task), fitted

    def as_of(self, lead: "Member", values: np.ndarray) -> np.ndarray:
        """Predictions in the columns of `lead`: by the classes' names, or as the expected value for a regression."""
        classes, wanted = self.schema.classes, lead.schema.classes
        if (self.schema.task, classes) == (lead.schema.task, wanted):
            return values
        if values.shape[1] == 1 and len(classes) == 2:  # two classes share one output
            values = np.hstack([1 - values, values])
        if values.shape[1] != len(classes):
            raise unlike(self, lead, "the predictions of its own task do not go by class")
        if self.schema.kind != lead.schema.kind:
            return values @ _numbers(classes)[:, None].astype(np.float32)
        columns = pd.Index(classes).get_indexer(pd.Index(wanted))
        return values[:, columns[-1:] if lead.schema.task == "binary" else columns]

    # Its test data

    @property
    def needs_recipe(self) -> bool:
        """Whether the run's test rows or its answers may be other than the built-in ones."""
        known = self.stored_truth if self.status["state"] == "finished" else None
        return known is None or known.own_test or known.kind is None

    @cached_property
    def test_path(self) -> Path:
        place = self.request.data or self.config.test or self.config.data or ""
        return current_host().locate(Path(place).expanduser())

    @cached_property
    def sample_path(self) -> Path | None:
        request, config, test = self.request, self.config, self.test_path
        if request.sample:
            return current_host().locate(Path(request.sample))
        if config.sample and not request.data:
            return Path(config.sample)
        folders = []
        if config.data and not request.data and Path(config.data).exists():
            folders.append(layout.start(config.data, "data")[0])
        if "test" in test.name.lower():  # other images are not the sample's
            folders += [test, test.parent, layout.start(test, "test")[0]]
        samples = (layout.find_sample(folder) for folder in folders if folder.is_dir())
        return next(filter(None, samples), None)

    @cached_property
    def test(self) -> ImageTable:
        path, sample, config = self.test_path, self.sample_path, self.config
        reader = self.recipe.reader(config) if self.needs_recipe else Reader(config)
        if not (sample or config.test) and self._has_only_training_images():
            if not self.request.data:
                raise UserError(
                    f"No test images were found in {path}, so there is nothing to submit.\n"
                    "Attach the test data, or set `data` to the images to predict."
                )
            warn(f"{path} has no test images, so its training images are predicted. That is no submission.")
        test = read_test(reader, path, self.schema, sample)
        if test is None:
            raise UserError(
                f"The recipe of {self.name!r} finds no test data in {path}.\nLet its table list the test rows."
            )
        return test

    def _has_only_training_images(self) -> bool:
        """Whether the test path is the run's own data, and training finds no test images in it."""
        if self.test_path.resolve() != Path(self.config.data or "").resolve():
            return False
        reader = self.recipe.reader(self.config) if self.needs_recipe else Reader(self.config)
        try:
            return reader.training(self.schema).test is None
        except UserError:  # the training data is no longer there
            return False

    def kept_predictions(self, lead: "Member") -> predictions.Raw | None:
        """Those that the run has stored, if they are of the lead's test data and may serve."""
        raw = predictions.read(self.run) if self.request.stored or self.is_added else None
        if raw is None or not set(raw.ids) >= set(lead.test.ids):
            return None
        # A recipe's rows have a fingerprint of their own, which only that recipe could give again.
        comparable = self is lead or not (self.needs_recipe or lead.needs_recipe)
        test = lead.test if comparable else self.test if self.is_added else None
        return raw if test is None or raw.images == test.source.fingerprint() else None

    def mismatch(self, sample: Sample, other_targets: list[str]) -> str | None:
        """Why this run's target is not what the sample asks for. Early runs did not store their table's columns."""
        columns = [name for name in self.fitted.get("columns", other_targets) if name not in self.schema.targets]
        return target_mismatch(self.schema, sample, columns)


def read_test(reader: Reader, path: Location | None, schema: Schema, sample: Location | None) -> ImageTable | None:
    """None if there is neither test data nor a sample. A sample alone raises NoTestImages."""
    test = reader.test(path, schema, sample) if path else None
    if test is None and sample:
        raise NoTestImages(Path(sample))
    return test


def lead_of(members: list[Member]) -> Member:
    """The member whose task an ensemble takes. Runs that predict something else are refused."""
    lead = next((member for member in members if member.schema.kind.numbers), members[0])
    for member in members:
        own, other = member.schema, lead.schema
        odd = sorted(set(own.classes) ^ set(other.classes))
        if own.kind.one_class and other.kind.numbers and len(other.classes) == 1:
            if np.isnan(_numbers(own.classes)).any():
                cause = f"that is a regression, and the classes {listed(own.classes, 4)} are no numbers"
                raise unlike(member, lead, cause)
        elif own.kind != other.kind:
            raise unlike(member, lead, f"its task is {own.task}, and the other's is {other.task}")
        elif odd:
            raise unlike(member, lead, f"only one of them predicts {listed(odd, 4)}")
    return lead


def unlike(member: Member, lead: Member, cause: str) -> UserError:
    return UserError(
        f"The run {member.name!r} cannot be blended with {lead.name!r}: {cause}.\nLeave one of them out of `runs`."
    )


def units_of(places: dict[Member, np.ndarray]) -> np.ndarray:
    """A number in random order for each row, shared by rows that any of the runs keeps together.

    `places` says where the same rows are in each member's truth.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows = np.arange(len(next(iter(places.values()))))
    links = [rows]  # from each row to the first of its group
    for member, own in places.items():
        for groups in (member.truth.together, member.truth.averaged):
            if groups is not None:
                _, firsts, numbers = np.unique(groups[own], return_index=True, return_inverse=True)
                links.append(firsts[numbers])
    ends = np.tile(rows, len(links)), np.concatenate(links)
    count, units = connected_components(coo_array((np.ones(len(ends[0])), ends), (len(rows),) * 2), directed=False)
    return np.random.default_rng(0).permutation(count)[units]


def _numbers(classes: list[str]) -> np.ndarray:
    return pd.to_numeric(pd.Series(classes), errors="coerce").to_numpy(np.float64)
