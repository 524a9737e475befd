"""The one way to a submission: each run yields chunks of predictions, and a mean, a tuner and a writer follow."""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.base import machine
from kitlib.base.errors import UserError, brief
from kitlib.base.report import Progress, say, shout, warn
from kitlib.data.image_table import ImageTable
from kitlib.data.reader import NoTestImages
from kitlib.data.tables import Sample, as_text, listed
from kitlib.host.current import current_host
from kitlib.inference import workers
from kitlib.inference.member import Member, lead_of, unlike
from kitlib.inference.models import Effort, Feed
from kitlib.inference.workers import Helper, Job, Pace, Result, Worker
from kitlib.loading.limits import Unreadable
from kitlib.loading.source import Files
from kitlib.session import devices
from kitlib.session.clock import Clock
from kitlib.tasks.submission import as_submitted, task_for, warn_of_formulas, write_submission
from kitlib.tasks.task import Task
from kitlib.tasks.thresholds import Tuning, tuner_for
from kitlib.training import hardware, predictions
from kitlib.training.experiment import averaging_groups
from kitlib.training.predictions import Chunk, Collector

CHUNK_NUMBERS = 2**22  # that are taken from stored predictions at a time
MOST_CLASSES = 10_000  # whose probabilities a Competition's `submission` is given; more do not fit in memory


class Groups:
    """The test rows that share one answer: the images of a product, or of one `average_by`. Mostly a row each."""

    def __init__(self, test: ImageTable, average_by: str | None) -> None:
        shared = averaging_groups(test, average_by)
        self.ids = test.ids
        self.of_row = np.arange(len(test)) if shared is None else shared
        self.count = int(self.of_row.max()) + 1
        first = ~test.ids.duplicated().to_numpy()
        self.unique_ids, self.of_id = test.ids[first], self.of_row[first]

    def of_other_rows(self, ids: pd.Series, run: str) -> np.ndarray:
        """The group of each test row as another run lists them, or -1 for a row that is not asked for."""
        if ids.equals(self.ids):
            return self.of_row
        absent = self.unique_ids[~self.unique_ids.isin(ids)]
        if len(absent):
            raise UserError(
                f"The run {run!r} has no prediction for {len(absent):,} of the {len(self.unique_ids):,} test ids "
                f"(first: {brief(absent.iloc[0])}).\nCombine only runs whose recipes list the same test rows."
            )
        places = pd.Index(self.unique_ids).get_indexer(pd.Index(ids))
        return np.where(places < 0, -1, self.of_id[places])

    def places_among(self, ids: list[str]) -> np.ndarray:
        """For each group, where its first id is among these."""
        firsts = np.unique(self.of_row, return_index=True)[1]
        return pd.Index(ids).get_indexer(pd.Index(self.ids.iloc[firsts]))


def weighted_mean(weights: Sequence[float] | np.ndarray, values: Sequence[np.ndarray]) -> np.ndarray:
    """The weights sum to 1. Masks are brought to the size of the largest."""
    largest = max(own.shape[2:] for own in values)
    return np.asarray(sum(weight * resized(own, largest) for weight, own in zip(weights, values, strict=True)))


def resized(masks: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    if masks.shape[2:] == size:
        return masks
    return torch.nn.functional.interpolate(torch.tensor(masks), size, mode="bilinear").numpy()


def tuned(task: Task, values: np.ndarray, tuning: Tuning | None) -> np.ndarray:
    tuner = tuner_for(task) if tuning else None
    return tuner.apply(values, tuning) if tuner and tuning else values


def filled_in(chunks: Iterator[tuple[range, Chunk | None]]) -> Iterator[Chunk]:
    """Groups without a prediction get NaN. Those at the very start wait for a chunk that shows the shape."""
    like, waiting = None, 0
    for groups, chunk in chunks:
        if chunk is None:
            waiting += len(groups)
        else:
            like = chunk.values
        if waiting and like is not None:
            pixel = (1, 1) if like.ndim == 4 else ()
            yield Chunk(np.full((waiting, like.shape[1], *pixel), np.nan, np.float32), [(1, 1)] * waiting)
            waiting = 0
        if chunk is not None:
            yield chunk


@dataclasses.dataclass
class Answers:
    """What a writer has so far. A paused prediction stores it."""

    tables: list[dict[str, list[Any]]] = dataclasses.field(default_factory=list)  # of each chunk
    done: int = 0  # groups
    waiting: list[int] = dataclasses.field(default_factory=list)  # the groups that get the fallback
    total: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))  # of the other groups' predictions


class Writer:
    """Turns chunks into answers as they come, so that only those are held, and writes them in the sample's form.

    Nobody can mend a hidden test set, so a group with no readable image gets the mean of the others, or an empty mask.
    """

    def __init__(self, task: Task, test: ImageTable, groups: Groups, tuning: Tuning | None = None) -> None:
        self.test, self.groups, self.tuning = test, groups, tuning
        self.sample = Sample.read(test.sample, test.questions)
        if test.submission and task.width <= MOST_CLASSES:
            self.task = copy.copy(task)
            self.task.each_class = True
        else:
            self.task = task_for(task, test.schema, test.ids, self.sample)
        self.answers = Answers()

    def columns(self, chunk: Chunk) -> dict[Any, list[Any]]:
        values = tuned(self.task, np.nan_to_num(chunk.values), self.tuning)
        return self.task.table(values, chunk.sizes).to_dict("list")

    def add(self, chunk: Chunk) -> None:
        answers = self.answers
        unreadable = np.isnan(chunk.values.reshape(len(chunk.values), -1)[:, 0])
        answers.waiting += (answers.done + np.flatnonzero(unreadable)).tolist()
        if chunk.values.ndim == 2:
            answers.total = answers.total + chunk.values[~unreadable].sum(axis=0, dtype=np.float64)
        answers.tables.append(self.columns(chunk))
        answers.done += len(chunk.values)

    def write(self, out: Path) -> None:
        answers = self.answers
        columns = {name: [cell for part in answers.tables for cell in part[name]] for name in answers.tables[0]}
        if answers.waiting and not self.test.schema.kind.masks:
            mean = answers.total / (answers.done - len(answers.waiting))
            for name, (cell,) in self.columns(Chunk(mean[None].astype(np.float32))).items():
                for group in answers.waiting:
                    columns[name][group] = cell
        write_submission(out, self.submission(pd.DataFrame(columns)))
        form = f", in the form of {self.test.sample}" if self.test.sample and not self.test.submission else ""
        say(f"Wrote {out}{form}.")

    def submission(self, table: pd.DataFrame) -> pd.DataFrame:
        """From the task's table, which has a row for each group."""
        table = table.iloc[self.groups.of_id].reset_index(drop=True)
        table.insert(0, self.test.ids.name, self.groups.unique_ids.to_numpy(), allow_duplicates=True)
        table = self.task.answered(table)
        fill = functools.partial(as_submitted, self.task, self.test.schema)
        return self.test.submission(table, self.sample, fill) if self.test.submission else fill(table, self.sample)


def copy_sample(path: Path, out: Path) -> Sample:
    """A saved version can be submitted only if it has written the file, even where there is nothing to predict."""
    sample = Sample.read(path)
    assert sample
    write_submission(out, sample.cells)
    shout(
        f"{out} is only a copy of {path.name}, because there are no test images here.\n"
        "If the competition adds them for scoring, submit this version: it then predicts them. "
        "If not, attach the test images."
    )
    return sample


@dataclasses.dataclass
class Ensemble:
    """One run, several with given weights, or a fitted blend."""

    weights: dict[Member, float]  # all above 0
    lead: Member  # whose test rows and task the submission has
    metric: str | None = None  # it decides the form of the answers, in place of the lead's own
    tuning: Tuning | None = None
    is_blend: bool = False  # a blend takes predictions as runs store them, so that it repeats its file exactly
    failed: set[str] = dataclasses.field(default_factory=set)  # the runs that have been reported

    def submit(self, out: Path, clock: Clock | None = None) -> None:
        if self._sample_instead(out):
            return
        writer = Writer(self.task, self.lead.test, self.groups, self.tuning)
        self._require_target(writer.sample)
        with contextlib.closing(self._means(clock)) as means:
            for chunk in filled_in(means):
                writer.add(chunk)
        writer.write(out)
        warn_of_formulas(self.lead.schema, [self.lead.test.ids], out.name)

    def raw(self, out: Path, clock: Clock | None = None) -> pd.DataFrame:
        """In the columns of `run.predictions`. `out` is written only where there are no test images yet."""
        sample = self._sample_instead(out)
        if sample:  # the cells after this one must run, too
            ids = sample.cells.iloc[:, 0].unique().tolist()
            return self.table([Chunk(self.task.blank(), [(1, 1)])], ids, np.zeros(len(ids), int))
        with contextlib.closing(self._means(clock)) as means:
            return self.table(filled_in(means), self.groups.unique_ids.tolist(), self.groups.of_id)

    def table(self, chunks: Iterator[Chunk] | list[Chunk], ids: list[str], groups: np.ndarray) -> pd.DataFrame:
        collector = Collector()
        for chunk in chunks:
            collector.add(chunk._replace(values=tuned(self.task, chunk.values, self.tuning)))
        raw = collector.raw(ids, groups, usual=self.task.without_recipe() is not None)
        return predictions.as_table(raw, self._built_in_task)

    def mean(self, chunks: dict[Member, Chunk | None], errors: dict[Member, Exception]) -> Chunk | None:
        """Of the members that have predicted some groups. None if none of their images can be read."""
        for member, error in errors.items():
            self.excuse(member, error, others_remain=bool(chunks))
        found = {member: chunk for member, chunk in chunks.items() if chunk is not None}
        members = [member for member in self.weights if member in found]  # the order decides the last digits
        if not members:
            return None
        values = [found[member].values for member in members]
        if self.is_blend:
            values = list(map(predictions.as_stored, values))
        values = [member.as_of(self.lead, own) for member, own in zip(members, values, strict=True)]
        total = sum(self.weights[member] for member in members)
        shares = [self.weights[member] / total for member in members]
        return Chunk(weighted_mean(shares, values), found[members[0]].sizes)

    def excuse(self, member: Member, error: Exception, others_remain: bool) -> None:
        """While a submission is scored nobody can mend a failure, so it costs only that member. Else it is raised."""
        if not (current_host().scoring and others_remain):
            raise error
        if member.name not in self.failed:
            self.failed.add(member.name)
            shout(f"The run {member.name!r} has failed. Wherever it does, the other runs predict without it.\n{error}")

    @cached_property
    def task(self) -> Task:
        lead = self.lead
        return lead.own_task(self.metric) if lead.needs_recipe else lead.task(self.metric)

    @cached_property
    def _built_in_task(self) -> Task:
        return self.lead.built_in_task(self.metric)

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.lead.test, self.lead.config.average_by)

    def _sample_instead(self, out: Path) -> Sample | None:
        """Read the test data. Where a saved version has none until it is scored, the sample is written and returned."""
        host, lead = current_host(), self.lead
        try:
            doubts = lead.test.problems
        except Exception as error:
            if isinstance(error, NoTestImages) and host.output and not host.scoring:
                return copy_sample(error.sample, out)
            others = {member: weight for member, weight in self.weights.items() if member is not lead}
            self.excuse(lead, error, others_remain=bool(others) and not isinstance(error, NoTestImages))
            self.weights, self.lead = others, lead_of(list(others))
            if (self.lead.schema.task, self.lead.schema.classes) != (lead.schema.task, lead.schema.classes):
                self.metric = self.tuning = None  # they were for the other's columns
            return self._sample_instead(out)
        for doubt in doubts:
            warn(f"Test data: {doubt}")
        return None

    def _require_target(self, sample: Sample | None) -> None:
        """The writer answers for the lead. A run of another target would hide behind it."""
        if sample is None or self.lead.test.submission:
            return
        for member in self.weights:
            if member.schema.targets != self.lead.schema.targets:
                mismatch = member.mismatch(sample, self.lead.schema.targets)
                if mismatch:
                    raise unlike(member, self.lead, mismatch.partition("\n")[0].rstrip("."))

    def _means(self, clock: Clock | None) -> Generator[tuple[range, Chunk | None], None, None]:
        """The weighted mean for all groups in order, a few at a time."""
        groups, members = self.groups, list(self.weights)
        kept = {member: member.kept_predictions(self.lead) for member in members}
        stored = {member: (raw, groups.places_among(raw.ids)) for member, raw in kept.items() if raw}
        unreadable: set[str] = set()
        done = 0
        with contextlib.ExitStack() as stack:
            results = self._results([member for member in members if member not in stored], clock, stack)
            progress = stack.enter_context(contextlib.closing(Progress("Predicting", groups.count)))
            for result in results:
                unreadable |= result.unreadable
                workers.require_few(unreadable, len(groups.ids))
                chunks = {members[at]: chunk for at, chunk in result.chunks.items()}
                chunks |= {member: raw.take(places[result.groups]) for member, (raw, places) in stored.items()}
                yield result.groups, self.mean(chunks, {members[at]: error for at, error in result.errors.items()})
                done = result.groups.stop
                progress.update(done)
        workers.warn_of_fallback(unreadable, self.lead.schema.kind.masks)
        if done < groups.count:
            shout(f"The time is over, so the last {groups.count - done:,} rows get the mean answer of the others.")
            yield range(done, groups.count), None

    def _results(self, live: list[Member], clock: Clock | None, stack: contextlib.ExitStack) -> Iterator[Result]:
        """From the models of the `live` members, on every device. `stack` ends what is started for that."""
        members, edges = list(self.weights), np.append(0, np.bincount(self.groups.of_row).cumsum())
        feeds: dict[int, Feed] = {}
        if live:
            config = live[0].config
            spans = workers.batches(edges, max(member.config.batch_size for member in live))
            places = [members.index(member) for member in live]
            # The first device would be through with a few batches before another had loaded its models.
            count = _device_count(config.device, config.processes) if len(spans) > workers.AHEAD else 1
            stack.enter_context(hardware.flags_restored())
            if count > 1:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(max(machine.cores() // count, 1))
            opener = functools.partial(_open_worker, members, self.lead, places, count, hardware.Flags.now())
            helpers = [stack.enter_context(contextlib.closing(Helper(at, count, opener))) for at in range(1, count)]
            feeds = self._feeds(places)
        if not feeds:
            size = 1 if self.lead.schema.kind.masks else max(CHUNK_NUMBERS // self.task.width, 1)
            return (Result(span, {}, {}, set(), {}) for span in workers.batches(edges, size))
        for at, feed in feeds.items():
            feed.announce(members[at].name, members[at].folds)
        hardware.warn_of_an_idle_accelerator(config, "predicts", bool(current_host().output))
        whole: dict[int, Effort] = {at: feed.models.effort for at, feed in feeds.items()}
        plans = workers.ever_smaller(whole, list(self.weights.values()), [member.merit for member in members])
        pace = Pace(plans, [member.name for member in members], clock)
        worker = stack.enter_context(contextlib.closing(Worker(feeds, config.workers, count)))
        return workers.in_order(spans, worker, pace, helpers)

    def _feeds(self, places: list[int]) -> dict[int, Feed]:
        members, feeds = list(self.weights), {}
        for at in places:
            member = members[at]
            try:
                require_models(member)
                feeds[at] = Feed(member.models(), member.test, self.groups.of_other_rows(member.test.ids, member.name))
            except Exception as error:
                self.excuse(
                    member, error, others_remain=any(one.name not in {member.name, *self.failed} for one in members)
                )
        return feeds


def require_models(member: Member) -> None:
    if member.is_added:
        raise UserError(
            f"The run {member.name!r} has no model, and no predictions for these test images.\n"
            f"Supply them first: kit.add_run({member.name!r}, predictions=...)."
        )
    if not member.request.models:
        raise UserError(f"the run {member.name!r} has kept no predictions for this test data.")


def _device_count(device: str, processes: int | None) -> int:
    kind = devices.resolve(device)
    if kind != "cuda":
        return 1 if kind == "xla" else processes or 1  # one process drives all of a TPU
    if (processes or 1) > torch.cuda.device_count():
        raise UserError(f"There are more processes than GPUs.\nSet processes={torch.cuda.device_count()}.")
    return processes or torch.cuda.device_count()


def _open_worker(members: list[Member], lead: Member, places: list[int], count: int, flags: hardware.Flags) -> Worker:
    """In the process of another device."""
    flags.apply()
    feeds = Ensemble(dict.fromkeys(members, 1.0), lead)._feeds(places)
    return Worker(feeds, members[places[0]].config.workers, count)


# Single examples


class GivenImages(Files):
    """Paths and arrays. With `loads`, the arrays stand for what a recipe's `load` returns."""

    def __init__(self, images: list[Any], loads: bool) -> None:
        self.arrays = {at: image for at, image in enumerate(images) if isinstance(image, np.ndarray)}
        for at, image in enumerate(images):
            if at not in self.arrays and (loads or not isinstance(image, str | os.PathLike)):
                wanted = "the array that the recipe's `load` would return" if loads else "a path or a NumPy array"
                raise UserError(f"Image {at} is a {type(image).__name__}.\nGive {wanted}.")
        super().__init__([str(at) if at in self.arrays else image for at, image in enumerate(images)])
        self.loads = loads

    def fetch(self, index: int) -> Any:
        return self.arrays[index] if index in self.arrays else super().fetch(index)

    def load(self, index: int) -> np.ndarray | None:
        return self.arrays[index] if self.loads else None

    def name(self, index: int) -> str:
        return f"Image {index}" if index in self.arrays else self.paths[index]

    def fingerprint(self) -> str:
        return ""


class Server:
    """An ensemble whose models stay loaded."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble, self.members = ensemble, list(ensemble.weights)
        for member in self.members:
            if member.is_added:
                raise UserError(f"The run {member.name!r} has no model to predict with.\nName other runs in `runs`.")
        with hardware.flags_restored():
            self.models = [member.models() for member in self.members]
            self.flags = hardware.Flags.now()
        self.loads = [member.recipe.reader(member.config).defines("load") for member in self.members]
        self.blank = ensemble.task.blank()

    def answer(self, images: list[Any], meta: pd.DataFrame | None) -> pd.DataFrame:
        if meta is not None and len(meta) != len(images):
            raise UserError(f"meta has {len(meta)} rows, for {len(images)} images.\nGive a row for each.")
        table = pd.DataFrame() if meta is None else as_text(meta, "meta")
        rows, feeds = np.arange(len(images)), {}
        for at, member in enumerate(self.members):
            if member.config.meta and meta is None:
                raise UserError(f"The run {member.name!r} also reads {listed(member.config.meta)}.\nGive `meta`.")
            source = GivenImages(images, self.loads[at])
            if member.schema.id not in table or not at:
                table[member.schema.id] = source.paths
            feeds[at] = Feed(self.models[at], ImageTable(table, source, member.schema), rows)
        plan = {at: models.effort for at, models in enumerate(self.models)}
        threads = 0 if len(images) == 1 else self.members[0].config.workers
        with contextlib.closing(Worker(feeds, threads)) as worker, hardware.flags_restored():
            self.flags.apply()
            result = worker.finish(worker.begin(Job(range(len(images)), plan)))
        if result.unreadable and not current_host().scoring:
            raise Unreadable(f"{min(result.unreadable)}\nGive a sound image file, or its pixels as an array.")
        chunks = {self.members[at]: chunk for at, chunk in result.chunks.items()}
        chunk = self.ensemble.mean(chunks, {self.members[at]: error for at, error in result.errors.items()})
        if result.unreadable:  # nobody can mend a hidden image, and an error would cost the submission
            warn(f"{min(result.unreadable)} It gets a prediction of 0.")
            chunk = chunk or Chunk(self.blank.repeat(len(images), axis=0), [(1, 1)] * len(images))
            chunk = chunk._replace(values=np.nan_to_num(chunk.values))
        assert chunk
        return self.ensemble.table([chunk], source.paths, rows)
