"""The doctor: whether the loader or the model is slower, and how long a run will take.

It times a run in miniature: a few real images held in memory, on which the recipe's own loop takes some steps.
"""

import contextlib
import copy
import gc
import itertools
import math
import os
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kitlib.base import machine, ranks
from kitlib.base.errors import UserError
from kitlib.base.report import amount, duration, say
from kitlib.base.threads import READERS
from kitlib.config import Config, changed
from kitlib.host.local import Host
from kitlib.loading.cache import Example, pack, unpack
from kitlib.loading.limits import Unreadable, refusal
from kitlib.loading.loader import Batch
from kitlib.loading.normalize import ChannelStats
from kitlib.loading.prepare import Cache, Shrinker
from kitlib.runs.quota import DiskQuota
from kitlib.session import devices, distributed
from kitlib.session.clock import Clock, Paused
from kitlib.session.dataloader import EpochSlice, MicroBatch, length_of
from kitlib.session.devices import Device
from kitlib.training import hardware
from kitlib.training.experiment import Experiment
from kitlib.training.fold import Fold, eval_mode
from kitlib.training.recipe import Recipe
from kitlib.training.room import Room, first_model, measure_model
from kitlib.training.stored import StoredRun

UNIT = 1.0  # seconds for one short measurement
NOISE = 0.05  # a smaller share of the time cannot be told from chance in so short a measurement
MOST_IMAGES, MOST_BATCHES = 128, 200
STAGES = {
    "read_per_second": "reading files",
    "decode_per_second": "decoding and shrinking",
    "loader_per_second": "the loader alone",
    "model_per_second": "the model alone",
}
IF_SLOW = {
    "loader": "Lighter augmentation or a smaller size would be faster.",
    "model": "A smaller size, a smaller model or frozen layers would be faster, and may cost accuracy.",
}

Report = dict[str, Any]


class TooLate(UserError):
    """The time ran out before a step was timed."""


class Pace(NamedTuple):
    """Seconds for one batch of a loader."""

    wall: float
    cpu: float = 0.0


class Paces(NamedTuple):
    """Each stage alone. A loop whose validation is not known has only the first three."""

    batch_size: int
    loading: Pace
    step: float  # seconds, on a batch that is in memory
    validation_loading: Pace = Pace(0)
    validation_step: float = 0.0
    start: float = 0.0  # seconds before a fold's first steps run at their pace
    folds_at_once: int = 1  # if each device has a fold of its own


class Workload(NamedTuple):
    """All that is to be done, and on what."""

    config: Config
    device: str  # in words
    kind: str  # "cpu", "cuda" or "xla"
    splits: list[tuple[int, int]]  # the training and the validation images of each fold
    padded: bool = False  # a short batch costs as much as a whole one
    cache_seconds: float = 0.0

    def epoch_seconds(self, paces: Paces, train: int, validation: int) -> float:
        def seconds(images: int, loading: Pace, model: float) -> float:
            batches = math.ceil(images / paces.batch_size) if self.padded else images / paces.batch_size
            # An accelerator works beside the loader. On the CPU, the two share the cores.
            shared = loading.cpu / machine.cores() if self.kind == "cpu" else 0
            return batches * max(loading.wall, model + shared)

        training = seconds(train, paces.loading, paces.step)
        return training + seconds(validation, paces.validation_loading, paces.validation_step)

    def total_seconds(self, paces: Paces, epochs: int) -> float:
        epoch = sum(self.epoch_seconds(paces, *split) for split in self.splits) / len(self.splits)
        rounds, shared = divmod(len(self.splits), paces.folds_at_once)  # a shared fold is at worst as slow as one alone
        return self.cache_seconds + (paces.start + epoch * epochs) * (rounds + shared)

    def epochs_within(self, paces: Paces, seconds: float) -> int:
        """The most that fit, and at least one."""
        fixed = self.total_seconds(paces, 0)
        return max(int((seconds - fixed) / (self.total_seconds(paces, 1) - fixed)), 1)

    def forecast(self, paces: Paces) -> Report:
        config = self.config
        total = self.total_seconds(paces, config.epochs)
        session_seconds = Clock(config.hours, config.margin_minutes, 0).deadline
        return {
            "bottleneck": "loader" if paces.loading.wall > paces.step else "model",
            "device": self.device,
            "accelerator_used": self.kind != "cpu",
            "accelerator_present": devices.resolve("auto") != "cpu",
            "loader_per_second": paces.batch_size / paces.loading.wall,
            "model_per_second": paces.batch_size / paces.step,
            "epochs": config.epochs,
            "epoch_seconds": self.epoch_seconds(paces, *self.splits[0]),
            "total_seconds": total,
            "sessions": max(math.ceil(total / session_seconds), 1),
            "remedies": [],
            "not_measured": [],
        }


def work(folder: Path, clock: Clock, host: Host) -> None:
    """What the launcher calls in each child process. The report is left in the folder."""
    run = StoredRun(folder, host)
    device = hardware.device_for(run.config)
    experiment = Experiment(run.config, Recipe(run.recipe), host, run)
    for report in Doctor(experiment, device, clock).reports():
        if ranks.is_first():
            run.write("report", report)


class Doctor:
    """Times the run that an experiment describes. Every process of the run makes one."""

    def __init__(self, experiment: Experiment, device: Device, clock: Clock) -> None:
        say("Timing the loader and some steps of the model.")
        self.experiment, self.config, self.device, self.clock = experiment, experiment.config, device, clock
        self.began, self.unit = clock.now(), _unit(self.config)
        quota = DiskQuota(experiment.host, self.config.output_gb)
        model_bytes = measure_model(first_model(experiment, pretrained=False))
        room = Room(experiment, quota, model_bytes, experiment.chosen_folds)
        enough_folds = 1 < ranks.world() <= len(experiment.chosen_folds)
        apart = enough_folds and experiment.recipe.can_train_alone and room.fits(folds_at_once=ranks.world())
        self.apart = distributed.gather(apart)[0]  # whether each device will have a fold of its own

        builder = experiment.builder(**room.for_cache())
        plan = builder.plan()
        self.sample = SampleCache(experiment, plan.storage, 2 * self.unit)
        uncached = 0 if plan.storage == "source" else len(experiment.data) - len(builder.found or ())
        cache_seconds = uncached * max(self.sample.read_seconds, self.sample.decode_seconds)

        splits = [(len(train), len(rest)) for train, rest in map(experiment.rows, experiment.chosen_folds)]
        self.workload = Workload(self.config, device.describe(), device.kind, splits, device.static, cache_seconds)
        self.details: Report = {
            "read_per_second": 1 / self.sample.read_seconds,
            "decode_per_second": 1 / self.sample.decode_seconds,
            "output": {"bytes": room.needed(room.checkpoint), "fits": room.fits()},
            "cache": {**plan._asdict(), "seconds": cache_seconds},
        }

    def fit_budget(self) -> tuple[int, float]:
        """The epochs that `budget_hours` allows, and the seconds of the whole run with them and this measurement."""
        paces = self._as_it_is(warns=False)  # the run itself will
        spent = self.clock.now() - self.began
        epochs = self.workload.epochs_within(paces, 3600 * (self.config.budget_hours or 0) - spent)
        return epochs, spent + self.workload.total_seconds(paces, epochs)

    def reports(self) -> Iterator[Report]:
        """The report as it grows, since a trial that runs out of memory may end the process. The last one is whole."""
        config, now = self.config, self._as_it_is(warns=True)
        if config.budget_hours and config.epochs:
            config = changed(config, epochs=self.workload.epochs_within(now, 3600 * config.budget_hours))
        report = self.workload._replace(config=config).forecast(now) | self.details
        workers = machine.cores() if config.workers is None else config.workers
        report["workers"] = {str(workers): report["loader_per_second"]}

        trials = [("processes", 1, self._one_process)] if ranks.world() > 1 else []
        trials.append(("batch_size", 2 * config.batch_size, self._larger_batch))
        report["not_measured"] = [name for name, _, _ in trials]
        for name, value, trial in trials:
            yield report
            try:
                then = trial(now)
            except Exception:  # out of memory, or a recipe that is written for one batch size
                if ranks.world() > 1:  # the others are waiting for this one's gradients, and only its end frees them
                    raise
                then = None
            if then:
                report["not_measured"].remove(name)
                saved = report["total_seconds"] - self.workload.total_seconds(then, config.epochs)
                if saved > report["total_seconds"] * NOISE:
                    report["remedies"].append({"change": f"{name}={value}", "saves_seconds": saved})
                    report["remedies"].sort(key=lambda remedy: -remedy["saves_seconds"])
        yield report

    def _as_it_is(self, warns: bool) -> Paces:
        paces = self._measure_alone(units=5, warns=warns) if self.apart else None
        if paces:
            return paces._replace(folds_at_once=ranks.world())
        self.apart = False
        with hardware.advising_on_batch_size(self.config, self.device):
            return self._measure(self.device, units=5, warns=warns)

    def _one_process(self, now: Paces) -> Paces | None:
        if self.apart:
            return now._replace(folds_at_once=1)
        return self._measure_alone(units=2) if self.experiment.recipe.can_train_alone else None

    def _larger_batch(self, now: Paces) -> Paces | None:
        size = 2 * self.config.batch_size
        if self.apart:
            then = self._measure_alone(units=2, batch_size=size)
            return then._replace(folds_at_once=now.folds_at_once) if then else None
        # Among several processes an error ends the examination, so each first tries its own part of the batch.
        tries_its_part = ranks.world() > 1 and self.experiment.recipe.can_train_alone
        if tries_its_part and not self._measure_alone(units=0, batch_size=size // ranks.world()):
            return None
        return self._measure(self.device, units=2, batch_size=size)

    def _measure_alone(self, **options: Any) -> Paces | None:
        """In every process by itself. None if any ran out of memory."""
        config, paces = self.config, None
        with ranks.alone(), contextlib.suppress(torch.OutOfMemoryError):
            paces = self._measure(devices.select(config.device, config.precision, config.compile), **options)
        return None if distributed.agree(paces is None) else paces

    def _measure(self, device: Device, units: float, warns: bool = False, **changes: Any) -> Paces:
        """Times the loaders, and then the recipe's own loop, whose folder is thrown away."""
        index, seconds = self.experiment.chosen_folds[0], units * self.unit
        trial = self.experiment.trial(**changes)
        rows = np.intersect1d(self.sample.rows, trial.rows(index)[0])  # a recipe may look them up among its own
        rows = np.resize(rows if len(rows) else self.sample.rows, MOST_BATCHES * trial.settings.batch_size)
        train, validation = trial.loaders(index, self.sample, device, rows)
        train.levels = validation.levels = None if self.sample.form.photographic else self.sample.levels
        loading, validation_loading = pace(train, seconds / 5), pace(validation, seconds / 10)

        hardware.allow_for_compiling(self.clock, device)  # each trial compiles anew
        began = time.perf_counter()
        watch = Stopwatch(next(iter(train)), device, seconds / 2)
        with tempfile.TemporaryDirectory(prefix="kitlib-") as folder:
            loop = trial.train_loop(index, Path(folder), self.clock, device)
            fold = TrialFold(trial, index, loop, train, validation)
            fold.time_steps(watch, warns)
        validation_step = fold.time_validation(watch.batch, seconds / 4)
        del fold, loop
        gc.collect()  # the model, before the next one is built
        start = max(watch.marks[0] - began - watch.warm * watch.step, 0)
        return Paces(trial.settings.batch_size, loading, watch.step, validation_loading, validation_step, start)


class SampleCache(Cache):
    """A few of the images in memory, stored as the real cache will store them."""

    def __init__(self, experiment: Experiment, storage: str, seconds: float) -> None:
        data, form = experiment.data, experiment.surveyed.form
        super().__init__(Shrinker(data, experiment.cache_size, experiment.recipe.preprocess, form))
        self.storage = storage
        rows = np.random.default_rng(0).permutation(len(data))[:MOST_IMAGES].tolist()
        fetched, self.read_seconds = _timed(self.shrinker.fetch, rows, READERS, seconds)
        tried, self.decode_seconds = _timed(self.shrinker.load, rows[: len(fetched)], machine.cores(), seconds)
        errors = [result for result in tried if isinstance(result, Unreadable)]
        examples = {row: result for row, result in zip(rows, tried, strict=False) if isinstance(result, Example)}
        if errors and not (examples and data.missing == "skip"):
            raise refusal(errors, len(tried), len(data), data.missing)
        self.rows = np.array(list(examples))
        kind = "raw" if storage == "source" else storage
        self._records = {row: pack(example, kind) for row, example in examples.items()}

    @cached_property
    def levels(self) -> ChannelStats:
        return self.levels_of(self.rows)

    def example(self, index: int) -> Example:
        return super().example(index) if self.storage == "source" else unpack(self._records[index])


class Stopwatch:
    """Stands for the training loader and costs nothing: one batch, again and again, until the steps are timed."""

    def __init__(self, batch: Batch, device: Device, seconds: float) -> None:
        self.batch, self.device, self.seconds = batch, device, seconds
        self.warm = 3 if device.static else 1  # steps that compile or tune
        self.marks: list[float] = []  # after 0, 1, 2, 4, 8... further steps: each mark makes the device catch up

    def __len__(self) -> int:
        return MOST_BATCHES

    @property
    def step(self) -> float:
        return (self.marks[-1] - self.marks[0]) / 2 ** (len(self.marks) - 2)

    def micro_batches(self, part: EpochSlice) -> Generator[MicroBatch, None, None]:
        micro_batch, self.marks = MicroBatch(self.batch, 1 / ranks.world(), updates=True), []
        for count in (self.warm, 1, 1, 2, 4, 8, 16, 32, 64):
            yield from itertools.repeat(micro_batch, count)
            self.device.wait()
            self.marks.append(time.perf_counter())
            if distributed.agree(self.marks[-1] - self.marks[0] > self.seconds):
                break
        raise Paused("the steps are timed")


class TrialFold(Fold):
    """A fold whose batches come from a stopwatch."""

    def time_steps(self, watch: Stopwatch, warns: bool) -> None:
        self._watch = watch
        try:
            self._experiment.recipe.fit(self)
        except Paused:
            if len(watch.marks) < 2:
                raise TooLate("The time ran out before a step could be timed.\nAllow more `hours`.") from None
        if len(watch.marks) < 2:
            raise UserError("No step could be timed.\nThe recipe's fit must loop over fold.batches().")
        if warns:
            self._read.add("patience")  # the loop was left before its first validation
            self._warn_of_unread_settings()

    def _epoch_loader(self, size: Any, augment: Any, weights: Any) -> Stopwatch:
        super()._epoch_loader(size, augment, weights)  # for its checks
        return self._watch

    def time_validation(self, batch: Batch, seconds: float) -> float:
        model, took = self._loop.placed[0], list[float]()
        self._loop.clock.begin("first validation")
        with eval_mode(model):
            # The first is not counted. Several processes take as many as each other.
            while len(took) < 2 or (sum(took) < seconds and len(took) < 10 and ranks.world() == 1):
                began = time.perf_counter()
                records = self._validation_step(model, batch)
                self._loop.device.flush()
                records.cpu()
                took.append(time.perf_counter() - began)
        self._loop.clock.begin(None)
        return float(np.median(took[1:]))


def _unit(config: Config) -> float:
    """A session or a budget of less than a quarter of an hour has less time to spare."""
    return UNIT * min(1, 4 * config.hours, 4 * (config.budget_hours or math.inf))


def pace(batches: Iterable[Any], seconds: float) -> Pace:
    """Without the time that it takes to start."""

    def cpu_seconds() -> float:  # with those of workers that have ended, as they do when their loop is left
        return time.process_time() + os.times().children_user + os.times().children_system

    began, used, count = time.perf_counter(), cpu_seconds(), 0
    for count, _ in enumerate(batches):
        if count == 0:
            first, began, used = time.perf_counter() - began, time.perf_counter(), cpu_seconds()
        elif time.perf_counter() - began > seconds and (count >= 8 or time.perf_counter() - began > 5 * seconds):
            break
    if count == 0:
        return Pace(first)
    # Batches that were made side by side with the first come at once, so the start is never left out altogether.
    wall = time.perf_counter() - began
    return Pace(max(wall / count, min(first + wall, 2 * wall) / (count + 1)), (cpu_seconds() - used) / count)


def _timed(work: Callable[[int], Any], rows: list[int], threads: int, seconds: float) -> tuple[list[Any], float]:
    """The result or the error for as many rows as fit into `seconds`, and the seconds for one."""

    def attempt(row: int) -> Any:
        try:
            return work(row)
        except Unreadable as error:
            return error

    results: list[Any] = []
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        while len(results) < len(rows) and (not results or time.perf_counter() - began < seconds):
            results += pool.map(attempt, rows[len(results) : len(results) + 4 * threads])
    return results, (time.perf_counter() - began) / len(results)


def examine_own(loader: Any, model: torch.nn.Module, config: Config) -> Report:
    """Time a loader and a model of the user's own. Copies are timed, so both stay as they are."""
    if not isinstance(model, torch.nn.Module) or not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The model has no weights to train.\nPass a torch.nn.Module that is not wholly frozen.")
    if not length_of(loader):
        raise UserError("The loader is empty or has no length.\nPass one whose len() is its number of batches.")
    loader, model = copy.copy(loader), copy.deepcopy(model).train()
    weight = next(model.parameters())
    images = _first_tensor(next(iter(loader)), "loader's batch").to(weight.device, weight.dtype)

    def steps() -> Iterator[float]:
        while True:
            loss = _first_tensor(model(images), "model's output").float().mean()
            loss.backward()
            yield loss.item()

    paces = Paces(len(images), pace(loader, 3 * _unit(config)), pace(steps(), 2 * _unit(config)).wall)
    workload = Workload(config, str(weight.device), weight.device.type, [(len(loader) * len(images), 0)])
    return workload.forecast(paces)


def _first_tensor(item: Any, what: str) -> torch.Tensor:
    item = item.images if isinstance(item, Batch) else item
    while isinstance(item, (dict, list, tuple)) and item:
        item = next(iter(item.values() if isinstance(item, dict) else item))
    if not torch.is_tensor(item):
        raise UserError(f"The {what} begins with a {type(item).__name__}.\nLet it be a tensor, or begin with one.")
    return item


def describe(report: Report) -> str:
    lines = [f"The model runs on {report['device']}."]
    if not report["accelerator_used"]:
        lines[0] += " The accelerator is idle!" if report["accelerator_present"] else " No accelerator is switched on."
    lines.append("Images a second:")
    lines += [f"  {text:24}{report[key]:10,.0f}" for key, text in STAGES.items() if key in report]
    if "cache" in report:
        cache, output = report["cache"], report["output"]
        lines += [
            f"The cache: {cache['storage']}, {amount(cache['bytes'])}, {duration(cache['seconds'])} still to build.",
            f"Weights and checkpoints: about {amount(output['bytes'])} of the output.",
        ]
        if not output["fits"]:
            lines.append("That does not fit! Train fewer folds in one run, or a smaller model.")
    sessions = "1 session" if report["sessions"] == 1 else f"{report['sessions']} sessions"
    epoch, total = duration(report["epoch_seconds"]), duration(report["total_seconds"])
    lines.append(f"The bottleneck is the {report['bottleneck']}. {IF_SLOW[report['bottleneck']]}")
    lines.append(f"Forecast: {epoch} an epoch, {total} in all with epochs={report['epochs']}, {sessions}.")
    lines += [f"{remedy['change']} would save {duration(remedy['saves_seconds'])}." for remedy in report["remedies"]]
    if report["not_measured"]:
        lines.append(f"Not tried, as the memory or the recipe ruled it out: {', '.join(report['not_measured'])}.")
    return "\n".join(lines)
