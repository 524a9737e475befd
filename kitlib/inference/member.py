"""Runs as the members of an ensemble, on the test data that a prediction is asked for."""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.report import Progress, shout, warn
from kitlib.config import Config, changed
from kitlib.data import layout
from kitlib.data.image_table import ImageTable
from kitlib.data.reader import NoTestImages, Reader
from kitlib.data.schema import FIRST_RULES, Schema
from kitlib.data.tables import Sample, listed
from kitlib.host.local import Host
from kitlib.inference import truth
from kitlib.inference.ensemble import Chunk, Groups, StoredStream, Stream, Writer, chunks, weighted_mean
from kitlib.runs.checkpoint import read_state
from kitlib.tasks import kinds
from kitlib.tasks.submission import target_mismatch, warn_of_formulas, write_submission
from kitlib.tasks.task import Task
from kitlib.tasks.thresholds import Tuning
from kitlib.training import hardware, predictions
from kitlib.training.experiment import Experiment
from kitlib.training.recipe import Recipe
from kitlib.training.run import Run

if TYPE_CHECKING:
    from kitlib.inference.predict import RunModels


@dataclasses.dataclass(frozen=True)
class Request:
    """What a prediction is asked for. None is as the run had it."""

    host: Host
    locate: Callable[[Run], Config]  # a run's settings, with the paths of this machine
    data: Location | None = None
    sample: Location | None = None
    weights: str = "best"
    tta: int | None = None
    device: str = "auto"
    stored: bool = False  # whether the predictions that a run has kept serve, where they are of this test data
    before_models: Callable[[Config], None] = lambda config: None  # called before a run's models predict
    shown: set[str] = dataclasses.field(default_factory=set)  # what has been shown of the runs' recipes

    def __post_init__(self) -> None:
        if self.weights not in ("best", "last"):
            raise UserError(f'weights={self.weights!r} is not known.\nUse "best" or "last".')


class Member:
    """Its recipe and its data are opened only if something is needed that the run has not stored."""

    def __init__(self, run: Run, request: Request, name: str | None = None) -> None:
        self.run, self.request, self.name = run, request, name or run.name
        self.schema, self.run_id = run.schema, run.read("settings")["run_id"]
        self.folds = run.folds_with("result.ckpt")

    @cached_property
    def config(self) -> Config:
        request, config = self.request, self.request.locate(self.run)
        precision = "fp32" if config.precision == "fp32" else "auto"  # a run that asked for fp32 may overflow in less
        tta = config.tta if request.tta is None else request.tta
        return changed(config, device=request.device, precision=precision, compile=False, tta=tta)

    @cached_property
    def recipe(self) -> Recipe:
        self.run.show_recipe(self.request.shown)
        return self.run.load_recipe()

    @cached_property
    def experiment(self) -> Experiment:
        # Under the first rules a recipe had no say in the data, and its metric was a function of that name.
        needless = self.schema.rules == FIRST_RULES and "metric" not in self.run.recipe
        experiment = Experiment(self.config, Recipe(None) if needless else self.recipe, self.run.host, self.run)
        now = experiment.identity()["fingerprint"]
        if any(now.get(part) != value for part, value in self.run.read("data")["fingerprint"].items()):
            raise UserError(
                f"{self.config.data} is not the data that the run {self.name!r} trained on.\nBring back that data."
            )
        return experiment

    @cached_property
    def stored_truth(self) -> truth.Truth | None:
        return truth.read(self.run)

    @cached_property
    def truth(self) -> truth.Truth:
        return self.stored_truth or truth.of(self.experiment, self.folds)

    @cached_property
    def fitted(self) -> dict[str, Any]:
        return self.run.read(f"fold{(self.folds or self.run.folds_with('task.json'))[0]}/task")["fitted"]

    def task(self, metric: str | None = None, kind: type[Task] | None = None) -> Task:
        """A built-in one where that reads the records as the run does. `metric` replaces the run's built-in one."""
        if self.truth.kind is None:
            return self.own_task(metric)
        return (kind or kinds.BY_NAME[self.truth.kind])(*self._task_arguments(metric))

    def own_task(self, metric: str | None = None) -> Task:
        return kinds.make_task(*self._task_arguments(metric), self.recipe.metric, self.recipe.task)

    def _task_arguments(self, metric: str | None) -> tuple[Schema, Config, dict[str, Any]]:
        fitted = self.fitted | {"metric": metric or self.fitted["metric"]}
        return self.schema, changed(self.run.config, task=self.schema.task), fitted

    def records(self) -> np.ndarray:
        """What validation kept of each row of `truth`."""
        results = (read_state(self.run.folder / f"fold{fold}" / "result.ckpt") for fold in self.folds)
        return np.concatenate([result["best"]["records"][:, 1:] for result in results])

    def models(self, data: ImageTable, config: Config, folds: list[int] | None = None) -> "RunModels":
        from kitlib.inference.predict import RunModels  # it imports timm, which stored predictions do without

        self.run.show_recipe(self.request.shown)
        device = hardware.device_for(config, [self.run])
        return RunModels(self.run, data, config, device, self.request.weights, folds)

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

    @property
    def needs_recipe(self) -> bool:
        """Whether the run's test rows or its answers may be other than the built-in ones."""
        known = self.stored_truth if self.request.stored else None
        return known is None or known.own_test or known.kind is None

    @cached_property
    def test_path(self) -> Path:
        place = self.request.data or self.config.test or self.config.data or ""
        return self.request.host.locate(Path(place).expanduser())

    @cached_property
    def sample_path(self) -> Path | None:
        request, config = self.request, self.config
        if request.sample:
            return request.host.locate(Path(request.sample))
        if request.data:
            return _sample_beside(self.test_path, None)
        return Path(config.sample) if config.sample else _sample_beside(self.test_path, config.data)

    @cached_property
    def test(self) -> ImageTable:
        path, sample, config = self.test_path, self.sample_path, self.config
        reader = self.recipe.reader(config) if self.needs_recipe else Reader(config)
        if not (sample or config.test) and self._has_only_training_images(reader):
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

    def _has_only_training_images(self, reader: Reader) -> bool:
        """Whether the test path is the run's own data, and training finds no test images in it."""
        if self.test_path.resolve() != Path(self.config.data or "").resolve():
            return False
        try:
            return reader.training(self.schema).test is None
        except UserError:  # the training data is no longer there
            return False

    def mismatch(self, sample: Sample, other_targets: list[str]) -> str | None:
        """Why this run's target is not what the sample asks for. Early runs did not store their table's columns."""
        columns = [name for name in self.fitted.get("columns", other_targets) if name not in self.schema.targets]
        return target_mismatch(self.schema, sample, columns)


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


@dataclasses.dataclass
class Ensemble:
    """One run, several with given weights, or a fitted blend."""

    weights: dict[Member, float]  # all above 0
    lead: Member  # whose test rows and task the submission has
    metric: str | None = None  # it decides the form of the answers, in place of the lead's own
    tuning: Tuning | None = None
    is_blend: bool = False  # a blend takes predictions as runs store them, so that it repeats its file exactly

    def submit(self, out: Path) -> None:
        lead, host = self.lead, self.lead.request.host
        try:
            test = lead.test
        except NoTestImages as absent:
            if host.scoring or not host.output:
                raise
            copy_sample(absent.sample, out)
            return
        for doubt in test.problems:
            warn(f"Test data: {doubt}")
        groups = Groups(test, lead.config.average_by)
        task = lead.own_task(self.metric) if lead.needs_recipe else lead.task(self.metric)
        writer = Writer(task, test, groups, self.tuning)
        self._require_target(writer)
        total = sum(self.weights.values())
        shares = [weight / total for weight in self.weights.values()]
        with contextlib.ExitStack() as stack:
            stack.enter_context(hardware.flags_restored())
            streams = [self._stream(member, groups, stack) for member in self.weights]
            progress = stack.enter_context(contextlib.closing(Progress("Predicting", groups.count)))
            for parts in chunks(streams, groups.count):
                values = [self._values(member, part) for member, part in zip(self.weights, parts, strict=True)]
                writer.add(Chunk(weighted_mean(shares, values), parts[0].sizes))
                progress.update(writer.done)
        writer.write(out)
        warn_of_formulas(lead.schema, [test.ids], out.name)

    def _require_target(self, writer: Writer) -> None:
        """The writer answers for the lead. A run of another target would hide behind it."""
        if writer.sample is None or writer.test.submission:
            return
        for member in self.weights:
            if member.schema.targets != self.lead.schema.targets:
                mismatch = member.mismatch(writer.sample, self.lead.schema.targets)
                if mismatch:
                    raise unlike(member, self.lead, mismatch.partition("\n")[0].rstrip("."))

    def _stream(self, member: Member, groups: Groups, stack: contextlib.ExitStack) -> Stream:
        raw = predictions.read(member.run) if member.request.stored else None
        if raw and self._is_current(member, raw):
            return StoredStream(raw, groups)
        member.request.before_models(member.config)
        from kitlib.inference.predict import ModelStream, warn_of_fallback  # it imports timm

        stream = ModelStream(
            member.models(member.test, member.config), groups.of_other_rows(member.test.ids, member.name)
        )
        stack.callback(lambda: warn_of_fallback(stream.failed, member.schema.kind.masks))
        return stack.enter_context(contextlib.closing(stream))

    def _is_current(self, member: Member, raw: predictions.Raw) -> bool:
        test = self.lead.test
        if not set(raw.ids) >= set(test.ids):
            return False
        # A recipe's rows have a fingerprint of their own, which only that recipe could give again.
        comparable = member is self.lead or not (member.truth.own_test or self.lead.truth.own_test)
        return not comparable or raw.images == test.source.fingerprint()

    def _values(self, member: Member, chunk: Chunk) -> np.ndarray:
        return member.as_of(self.lead, predictions.as_stored(chunk.values) if self.is_blend else chunk.values)


def read_test(reader: Reader, path: Location | None, schema: Schema, sample: Location | None) -> ImageTable | None:
    """None if there is neither test data nor a sample. A sample alone raises NoTestImages."""
    test = reader.test(path, schema, sample) if path else None
    if test is None and sample:
        raise NoTestImages(Path(sample))
    return test


def copy_sample(sample: Path, out: Path) -> None:
    """A saved version can be submitted only if it has written the file, even where there is nothing to predict."""
    content = Sample.read(sample)
    assert content
    write_submission(out, content.cells)
    shout(
        f"{out} is only a copy of {sample.name}, because there are no test images here.\n"
        "If the competition adds them for scoring, submit this version: it then predicts them. "
        "If not, attach the test images."
    )


def _sample_beside(test: Path, training: Location | None) -> Path | None:
    """The sample submission of the `training` data, else the one that lies with test data."""
    folders = [layout.start(training, "data")[0]] if training and Path(training).exists() else []
    if "test" in test.name.lower():  # other images are not the sample's
        folders += [test, test.parent, layout.start(test, "test")[0]]
    samples = (layout.find_sample(folder) for folder in folders if folder.is_dir())
    return next(filter(None, samples), None)


def _numbers(classes: list[str]) -> np.ndarray:
    return pd.to_numeric(pd.Series(classes), errors="coerce").to_numpy(np.float64)
