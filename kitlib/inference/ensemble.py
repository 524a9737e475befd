"""The one way to a submission: each run yields chunks of predictions, and a mean, a tuner and a writer follow."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.base import machine
from kitlib.base.errors import UserError
from kitlib.base.report import Progress, say, shout, warn
from kitlib.data.image_table import ImageTable
from kitlib.data.reader import NoTestImages
from kitlib.data.tables import Sample
from kitlib.host.current import current_host
from kitlib.inference import models
from kitlib.inference.member import Member, store_truth
from kitlib.inference.models import Pacer, Result, RunModels
from kitlib.loading.augment import steps_of
from kitlib.loading.limits import LIMIT, Unreadable, cause, most_passed_over
from kitlib.loading.source import digest, spread
from kitlib.runs.checkpoint import Damaged, read_state, snapshot, write_state
from kitlib.runs.quota import DiskQuota
from kitlib.session import devices
from kitlib.session.clock import Clock, Paused
from kitlib.session.devices import Device
from kitlib.tasks.submission import as_submitted, target_mismatch, task_for, warn_of_formulas, write_submission
from kitlib.tasks.task import Task
from kitlib.tasks.thresholds import Tuning, tuner_for
from kitlib.training import hardware, predictions
from kitlib.training.experiment import Experiment, averaging_groups
from kitlib.training.predictions import Chunk, Collector
from kitlib.training.run import Run

CHUNK_NUMBERS = 2**22  # that are taken from stored predictions at a time
MOST_CLASSES = 10_000  # whose probabilities a Competition's `submission` is given; more do not fit in memory
TRIED = 8  # test images that are decoded before training
PARTIAL, PARTIAL_VERSION = "prediction.ckpt", 2


def weighted_mean(weights: Sequence[float] | np.ndarray, values: Sequence[np.ndarray]) -> np.ndarray:
    """The weights sum to 1. Masks are brought to the size of the largest."""
    largest = max(own.shape[2:] for own in values)
    return np.asarray(sum(weight * resized(own, largest) for weight, own in zip(weights, values, strict=True)))


def resized(masks: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    if masks.shape[2:] == size:
        return masks
    return torch.nn.functional.interpolate(torch.tensor(masks), size, mode="bilinear").numpy()


def tuned(task: Task, chunk: Chunk, tuning: Tuning | None) -> Chunk:
    tuner = tuner_for(task) if tuning else None
    return chunk._replace(values=tuner.apply(chunk.values, tuning)) if tuner and tuning else chunk


def nothing(task: Task, count: int) -> Chunk:
    """For groups that have no prediction."""
    if not task.knows_blank():
        raise UserError("A whole batch of test images is unreadable, or out of time.\nMend them, or raise `hours`.")
    return Chunk(np.full_like(task.blank(), np.nan).repeat(count, axis=0), [(1, 1)] * count)


def require_few(unreadable: set[str], count: int) -> None:
    if len(unreadable) > most_passed_over(count):
        raise Unreadable(
            f"At least {len(unreadable):,} of {count:,} test images cannot be read, such as:\n{min(unreadable)}\n"
            f"Download the test data again, or name a sound copy. A fallback covers up to {LIMIT}."
        )


def warn_of_fallback(unreadable: set[str]) -> None:
    if unreadable:
        named = "\n".join(sorted(unreadable)[:10])
        warn(f"{len(unreadable):,} test images cannot be read. Their fallback is the mean, or an empty mask:\n{named}")


class Groups:
    """The test rows that share one answer: the images of a product, or of one `average_by`. Mostly a row each."""

    def __init__(self, test: ImageTable, average_by: str | None) -> None:
        shared = averaging_groups(test, average_by)
        self.of_row = np.arange(len(test)) if shared is None else shared
        self.count = int(self.of_row.max()) + 1
        first = ~test.ids.duplicated().to_numpy()
        self.ids, self.of_id = test.ids[first].tolist(), self.of_row[first]


class Writer:
    """Turns chunks into answers as they come, so that only those are held, and writes them in the sample's form.

    Nobody can mend a hidden test set, so a group without a prediction gets the mean of the others, or an empty mask.
    """

    def __init__(self, task: Task, test: ImageTable, groups: Groups, tuning: Tuning | None = None) -> None:
        self.test, self.groups, self.tuning = test, groups, tuning
        self.sample = Sample.read(test.sample, test.questions)
        if test.submission and task.width <= MOST_CLASSES:
            self.task = copy.copy(task)
            self.task.each_class = True
        else:
            self.task = task_for(task, test.schema, test.ids, self.sample)
        # A paused prediction stores this: the answers, the groups that get the fallback, and the sum of the others.
        self.state: dict[str, Any] = {"tables": [], "done": 0, "waiting": [], "total": np.zeros(1)}

    def columns(self, chunk: Chunk) -> dict[Any, list[Any]]:
        chunk = tuned(self.task, chunk._replace(values=np.nan_to_num(chunk.values)), self.tuning)
        return self.task.table(chunk.values, chunk.sizes).to_dict("list")

    def add(self, chunk: Chunk) -> None:
        state = self.state
        if chunk.values.ndim == 2:
            absent = np.isnan(chunk.values[:, 0])
            state["waiting"] += (state["done"] + np.flatnonzero(absent)).tolist()
            state["total"] = state["total"] + chunk.values[~absent].sum(axis=0, dtype=np.float64)
        state["tables"].append(self.columns(chunk))
        state["done"] += len(chunk.values)

    def write(self, out: Path) -> None:
        tables, waiting = self.state["tables"], self.state["waiting"]
        columns = {name: [cell for part in tables for cell in part[name]] for name in tables[0]}
        if waiting:
            mean = self.state["total"] / (self.groups.count - len(waiting))
            for name, (cell,) in self.columns(Chunk(mean[None].astype(np.float32))).items():
                for group in waiting:
                    columns[name][group] = cell
        write_submission(out, self.submission(pd.DataFrame(columns)))
        say(f"Wrote {out}.")

    def submission(self, table: pd.DataFrame) -> pd.DataFrame:
        """From the task's table, which has a row for each group."""
        table = table.iloc[self.groups.of_id].reset_index(drop=True)
        table.insert(0, self.test.ids.name, self.groups.ids, allow_duplicates=True)
        table, fill = self.task.answered(table), functools.partial(as_submitted, self.task, self.test.schema)
        return self.test.submission(table, self.sample, fill) if self.test.submission else fill(table, self.sample)


def copy_sample(path: Path, out: Path) -> None:
    """A saved version can be submitted only if it has written the file, even where there is nothing to predict."""
    sample = Sample.read(path)
    assert sample
    write_submission(out, sample.cells)
    shout(
        f"{out} is only a copy of {path.name}, because there are no test images here.\n"
        "If the competition adds them for scoring, submit this version: it then predicts them. If not, attach them."
    )


@dataclasses.dataclass
class Ensemble:
    """One run, several with given weights, or a fitted blend."""

    weights: dict[Member, float]  # all above 0
    lead: Member  # whose test rows and task the submission has
    metric: str | None = None  # it decides the form of the answers, in place of the lead's own
    tuning: Tuning | None = None

    def __post_init__(self) -> None:
        self.members, self.failed = list(self.weights), set[int]()
        self._whole_task = self.lead.task(self.metric)

    @functools.cached_property
    def task(self) -> Task:
        return self.lead.task(self.metric, None if self.lead.needs_recipe else self.lead.truth.kind)

    @functools.cached_property
    def groups(self) -> Groups:
        return Groups(self.lead.test, self.lead.config.average_by)

    def submit(self, out: Path, clock: Clock | None = None) -> None:
        try:
            test = self.lead.test
        except NoTestImages as absent:
            if current_host().scoring or not current_host().output:
                raise
            copy_sample(absent.sample, out)
            return
        writer = Writer(self.task, test, self.groups, self.tuning)
        with contextlib.ExitStack() as stack:
            for chunk in self.chunks(clock, stack):
                writer.add(chunk)
        writer.write(out)
        warn_of_formulas(self.lead.schema, [test.ids], out.name)

    def table(self, chunks: Iterable[Chunk], ids: list[str], groups: np.ndarray) -> pd.DataFrame:
        """In the columns of `run.predictions`."""
        collector = Collector()
        for chunk in chunks:
            collector.add(tuned(self.task, chunk, self.tuning))
        usual = self.task.without_recipe() is not None
        return predictions.as_table(collector.raw(ids, groups, usual), self._whole_task)

    def mean(self, result: Result) -> Chunk:
        for at, error in result.errors.items():
            self._excuse(at, error, others_remain=bool(result.chunks))
        chunks = {self.members[at]: chunk for at, chunk in sorted(result.chunks.items())}
        if not chunks:
            return nothing(self.task, len(result.span.groups))
        total = sum(self.weights[member] for member in chunks)
        values = [member.as_of(self.lead, chunk.values) for member, chunk in chunks.items()]
        mean = weighted_mean([self.weights[member] / total for member in chunks], values)
        return Chunk(mean, next(iter(chunks.values())).sizes)

    def _excuse(self, at: int, error: Exception, others_remain: bool) -> None:
        """While a submission is scored nobody can mend a failure, so it costs only that run. Else it is raised."""
        if not (current_host().scoring and others_remain):
            raise error
        if at not in self.failed:
            self.failed.add(at)
            shout(f"The run {self.members[at].name!r} has failed. Where it does, the others predict alone.\n{error}")

    def chunks(self, clock: Clock | None, stack: contextlib.ExitStack) -> Iterator[Chunk]:
        """The weighted mean for all groups in order, a few at a time. `stack` ends what is started for that."""
        groups, unreadable, done = self.groups, set[str](), 0
        first_ids = pd.Index(self.lead.test.ids.iloc[np.unique(groups.of_row, return_index=True)[1]])
        kept = {at: member.kept_predictions(self.lead) for at, member in enumerate(self.members)}
        stored = {at: (raw, pd.Index(raw.ids).get_indexer(first_ids)) for at, raw in kept.items() if raw}
        progress = stack.enter_context(contextlib.closing(Progress("Predicting", groups.count)))
        for result in self._results([at for at in kept if at not in stored], clock, stack):
            unreadable |= result.unreadable
            require_few(unreadable, len(groups.of_row))
            result.chunks.update({at: raw.take(places[result.span.groups]) for at, (raw, places) in stored.items()})
            yield self.mean(result)
            done = result.span.groups.stop
            progress.update(done)
        warn_of_fallback(unreadable)
        if done < groups.count:
            shout(f"The time is over, so the last {groups.count - done:,} rows get the mean answer of the others.")
            yield nothing(self.task, groups.count - done)

    def _results(self, live: list[int], clock: Clock | None, stack: contextlib.ExitStack) -> Iterator[Result]:
        """From the models of the `live` members. The devices take the batches in turn."""
        count, config = 1, self.lead.config
        if live:
            stack.enter_context(hardware.flags_restored())
            hardware.warn_of_an_idle_accelerator(config, "predicts", bool(current_host().output))
            kind, size = devices.resolve(config.device), max(self.members[at].config.batch_size for at in live)
            if kind != "xla" and len(self.groups.of_row) > 4 * size:  # a few batches do not repay another process
                count = config.processes or (torch.cuda.device_count() if kind == "cuda" else 1)
        if count > 1:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(machine.cores() // count, 1))
        fresh = Ensemble(self.weights, self.lead)  # no recipe is loaded in it, so it can be sent to another process
        work = functools.partial(Ensemble._share, fresh, live, count, clock, hardware.Flags.now())
        others = [stack.enter_context(models.on_another_device(work, at, count, clock)) for at in range(1, count)]
        for share in itertools.cycle([stack.enter_context(contextlib.closing(work(0, 0))), *others]):
            result = next(share, None)
            if result:
                yield result
            if not result or result.span.groups.stop == self.groups.count:
                return

    def _share(self, live: list[int], count: int, clock: Clock | None, flags: Any, number: int, start: int) -> Any:
        """The results of one of `count` devices, from its batch `start` on."""
        flags.apply()
        runs: dict[int, RunModels] = {}
        for at in live:
            member = self.members[at]
            try:
                if not member.test.ids.equals(self.lead.test.ids):
                    raise UserError(f"{member.name!r} has other test rows than {self.lead.name!r}.\nGive one `sample`.")
                runs[at] = member.models().use(member.test)
                say(f"Predicting {len(self.lead.test):,} images with {member.name!r}, folds {member.folds}.")
            except Exception as error:
                self._excuse(at, error, others_remain=len(self.failed | {at}) < len(self.members))
        size = 1 if self.lead.schema.kind.masks else max(CHUNK_NUMBERS // len(self.lead.schema.classes), 1)
        size = max((self.members[at].config.batch_size for at in live), default=size)
        spans = models.spans_of(self.groups.of_row, size)[number::count][start:]
        worth = [(weight, member.merit) for member, weight in self.weights.items()]
        pace = Pacer(runs, worth, clock) if clock else None
        yield from models.predict_spans(runs, spans, self.lead.config.workers if runs else 0, pace)


def questions(sample: Sample | None, test: ImageTable | None) -> dict[str, str | None]:
    """Fingerprints of what a run's submission answers, by which it is known for current or stale."""
    # The fingerprint of a recipe's own `load` covers its code, so it would differ for the same files.
    images = test.source.fingerprint() if test and not test.source.loads else None
    return {"sample": digest(sample.cells.to_csv()) if sample else None, "images": images}


class Submitter:
    """A run's own submission. Making one raises whatever would stop that after hours of training."""

    def __init__(self, experiment: Experiment, run: Run) -> None:
        self.experiment, self.run, self.out = experiment, run, run.folder / "submission.csv"
        self.test: ImageTable | None = None
        self.sample_alone: Path | None = None  # where the test images exist only while a submission is scored
        problem, answers = None, None
        try:
            if experiment.settings.test is not False:
                answers = self._try_out()
        except NoTestImages as absent:
            if experiment.host.scoring or experiment.settings.test:
                raise
            problem = f"no test images were found, although there is {absent.sample}.\nSet `test` to their folder."
            warn(f"There will be no submission, because {problem}")
        except UserError as error:
            error.args = (f"{error}\nOr set test=False to train without making a submission.",)
            raise
        ids = [data.ids for data in (experiment.data, self.test) if data]
        warn_of_formulas(experiment.data.schema, ids, "oof.csv and the submission")
        run.note(no_submission=problem, answers=answers, began=run.status.get("began", time.time()), worked=time.time())

    def _try_out(self) -> dict[str, str | None] | None:
        """Read the test data, decode a few images, and fill the sample with blanks. Returns the `questions`."""
        experiment, given, data = self.experiment, self.experiment.settings, self.experiment.data
        reader, task = experiment.recipe.reader(given), experiment.task(experiment.chosen_folds[0])
        try:
            test = experiment.test
        except NoTestImages as absent:
            sample, is_own = Sample.read(absent.sample), experiment.recipe.task or reader.defines("submission")
            mismatch = sample and target_mismatch(data.schema, sample, task.fitted.get("columns", []))
            if mismatch and not is_own:
                raise UserError(mismatch) from None
            if experiment.host.scoring or not experiment.host.output:
                raise
            self.sample_alone = absent.sample
            return questions(sample, None)
        if test is None:
            return None
        models.require_views(given.tta, given.size)
        shrinker = experiment.shrinker_for(test)
        transform, rows, unreadable = experiment.recipe.transforms.test, spread(len(test), TRIED), set[str]()
        for row in rows:
            try:
                shape = shrinker.load(row).pixels.shape[-3:]
            except Unreadable as error:
                unreadable.add(cause(error))
                continue
            if test.schema.kind.masks and steps_of(transform):
                models.unwarping(transform, shape)
        require_few(unreadable, len(rows))
        task.meta(test.table)
        writer = Writer(task, test, Groups(test, given.average_by))
        if task.knows_blank():
            writer.submission(writer.task.table(task.blank()).iloc[np.zeros(writer.groups.count, int)])
        self.test = test
        return questions(writer.sample, test)

    def set_aside_earlier(self) -> None:
        """Before more training. With no test data now, the old submission would pass for its result."""
        if not (self.test or self.sample_alone) and self.out.is_file():
            self.out.replace(self.out.with_name("earlier_submission.csv"))

    def finish(self, device: Device, clock: Clock) -> None:
        """Write the submission, and what a blend needs."""
        experiment, folds = self.experiment, self.run.folds_with("result.ckpt")
        if self.test:
            clock.require("first validation")
            self._predict(RunModels(self.run, experiment.settings, device, folds).use(self.test), clock)
        elif self.sample_alone:
            copy_sample(self.sample_alone, self.out)
        if experiment.settings.folds:
            rows = np.concatenate([experiment.rows(fold)[1] for fold in folds])
            store_truth(self.run.folder, experiment, experiment.task(folds[0]), rows)

    def _predict(self, loaded: RunModels, clock: Clock) -> None:
        """A pause keeps what is predicted so far."""
        run, config, test, task = self.run, loaded.config, loaded.data, loaded.task
        groups, images, unreadable = Groups(test, config.average_by), test.source.fingerprint(), set[str]()
        # The raw predictions get only free room. A pause keeps them too, and the old file stays meanwhile.
        room = min(predictions.MOST_BYTES, DiskQuota(run.host, config.output_gb).free() / 3)
        writer, collector = Writer(task, test, groups), Collector(room)
        # Scoring swaps the images for a hidden set, perhaps under the same names.
        asked = questions(writer.sample, None), images, run.step, run.recipe, config.tta, config.mask_size
        key = digest(repr((PARTIAL_VERSION, asked)))
        with contextlib.suppress(Damaged):  # without a file that fits, prediction starts over
            earlier = read_state(run.folder / PARTIAL)
            if earlier["key"] == key:
                writer.state, collector = earlier["writer"], Collector(**earlier["raw"])
                unreadable.update(earlier["unreadable"])
        say(f"Predicting {len(test):,} images with {run.name!r}.")
        spans = models.spans_of(groups.of_row, config.batch_size, writer.state["done"])
        results = models.predict_spans({0: loaded}, spans, config.workers)
        with contextlib.closing(results), contextlib.closing(Progress("Predicting", groups.count)) as progress:
            for span in spans:
                reason = clock.objection("prediction")
                if reason:
                    state = {"writer": writer.state, "raw": vars(collector), "unreadable": sorted(unreadable)}
                    write_state(run.folder / PARTIAL, snapshot({"version": PARTIAL_VERSION, "key": key, **state}))
                    run.note(progress=f"{span.groups.start} rows predicted")
                    raise Paused(reason)
                result = next(results)
                if result.errors:
                    raise result.errors[0]
                unreadable |= result.unreadable
                require_few(unreadable, len(test))
                chunk = result.chunks.get(0) or nothing(task, len(span.groups))
                writer.add(chunk)
                collector.add(chunk)
                progress.update(span.groups.stop)
        writer.write(self.out)
        warn_of_fallback(unreadable)
        run.remove(PARTIAL, predictions.FILE)
        if collector.size + sum(map(len, groups.ids)) <= room:
            predictions.store(run, collector.raw(groups.ids, groups.of_id, task.without_recipe() is not None, images))
