"""The doctor: whether the loader or the model is slower, and how long a run will take.

It times a run in miniature: a few real images held in memory, on which the recipe's own loop takes some steps.
"""

import contextlib
import copy
import gc
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kitlib.base import machine, ranks
from kitlib.base.errors import UserError
from kitlib.base.report import amount, duration, say
from kitlib.base.threads import READERS
from kitlib.config import Config
from kitlib.host.local import Host
from kitlib.loading.cache import Example, pack, unpack
from kitlib.loading.limits import Unreadable
from kitlib.loading.loader import Batch
from kitlib.loading.prepare import Cache
from kitlib.runs.quota import DiskQuota
from kitlib.session import devices, distributed
from kitlib.session.clock import Clock, Paused
from kitlib.session.dataloader import length_of
from kitlib.session.devices import Device
from kitlib.training import hardware
from kitlib.training.experiment import Experiment
from kitlib.training.fold import Fold
from kitlib.training.recipe import Recipe
from kitlib.training.room import Room, first_model, measure_model
from kitlib.training.stored import StoredRun

UNIT = 1.0  # seconds for one short measurement
NOISE = 0.05  # a smaller share of the time cannot be told from chance in so short a measurement
FORWARD = 1 / 3  # validating an image, as a share of training on it
WARM_STEPS = 3  # that may compile or tune
MOST_IMAGES, MOST_BATCHES = 128, 200
STAGES = {
    "read_per_second": "reading files",
    "decode_per_second": "decoding and shrinking",
    "loader_per_second": "the loader alone",
    "model_per_second": "the model alone",
}

Report = dict[str, Any]


class Pace(NamedTuple):
    """Seconds for each image, of the loader and of the model alone."""

    loader: float
    model: float
    kind: str  # of the device
    start: float = 0.0  # seconds before a fold's steps run at that pace
    folds_at_once: int = 1  # if each device has a fold of its own

    def epoch_seconds(self, train: int, validation: int) -> float:
        together = sum if self.kind == "cpu" else max  # an accelerator works beside the loader
        return train * together((self.loader, self.model)) + validation * together((self.loader, self.model * FORWARD))


def work(folder: Path, clock: Clock, host: Host) -> None:
    """Examine the run in this folder, in each of its processes. The report is left there."""
    run = StoredRun(folder, host)
    device = hardware.device_for(run.config)
    with hardware.advising_on_batch_size(run.config, device), contextlib.suppress(Paused):  # its time may run out
        Doctor(Experiment(run.config, Recipe(run.recipe), host, run), device, clock).examine(run)


class Doctor:
    """Times the run that an experiment describes. Every process of the run makes one."""

    def __init__(self, experiment: Experiment, device: Device, clock: Clock) -> None:
        say("Timing the loader and some steps of the model.")
        self.experiment, self.config, self.device, self.clock = experiment, experiment.config, device, clock
        self.began, self.unit = clock.now(), _unit(self.config)
        self.splits = [(len(train), len(rest)) for train, rest in map(experiment.rows, experiment.chosen_folds)]
        model_bytes = measure_model(first_model(experiment, pretrained=False))
        quota = DiskQuota(experiment.host, self.config.output_gb)
        self.room = Room(experiment, quota, model_bytes, experiment.chosen_folds)
        self.apart = 1 < ranks.world() <= len(self.splits)  # a fold for each device

        builder = experiment.builder(**self.room.for_cache())
        self.plan = builder.plan()
        self.sample = SampleCache(experiment, self.plan.storage, 2 * self.unit)
        uncached = 0 if self.plan.storage == "source" else len(experiment.data) - len(builder.found or ())
        self.file_seconds = max(self.sample.read_seconds, self.sample.decode_seconds)
        self.cache_seconds, self.test_images = uncached * self.file_seconds, 0
        if self.config.test is not False:
            with contextlib.suppress(UserError):  # training says what is wrong with them
                self.test_images = len(experiment.test or ())

    def total_seconds(self, pace: Pace, epochs: int) -> float:
        epoch = sum(pace.epoch_seconds(*split) for split in self.splits) / len(self.splits)
        rounds, shared = divmod(len(self.splits), pace.folds_at_once)  # a shared fold is at worst as slow as one alone
        # Each test image comes from its file, and passes through every fold.
        predicting = pace._replace(loader=self.file_seconds, model=pace.model * len(self.splits) * self.config.tta)
        once = self.cache_seconds + predicting.epoch_seconds(0, self.test_images)
        return once + (pace.start + epoch * epochs) * (rounds + shared)

    def fit_budget(self, pace: Pace) -> tuple[int, float]:
        """The most epochs that `budget_hours` allows, but at least one, and the seconds of the whole run with them."""
        fixed = self.total_seconds(pace, 0)
        epoch = self.total_seconds(pace, 1) - fixed
        fixed += self.clock.now() - self.began  # this measurement is a part of the run
        epochs = max(int((3600 * (self.config.budget_hours or 0) - fixed) / epoch), 1)
        return epochs, fixed + epochs * epoch

    def examine(self, run: StoredRun) -> None:
        """The report is written before each trial, since one that runs out of memory may end the processes."""
        config, now = self.config, self.measure()
        epochs = self.fit_budget(now)[0] if config.budget_hours else config.epochs
        total = self.total_seconds(now, epochs)
        report = _forecast(config, self.device.describe(), now, epochs, now.epoch_seconds(*self.splits[0]), total)
        report |= {
            "read_per_second": 1 / self.sample.read_seconds,
            "decode_per_second": 1 / self.sample.decode_seconds,
            "workers": {str(machine.cores() if config.workers is None else config.workers): 1 / now.loader},
            "output": {"bytes": self.room.needed(self.room.checkpoint), "fits": self.room.fits()},
            "cache": {**self.plan._asdict(), "seconds": self.cache_seconds},
        }
        trials = {"processes": 1} if ranks.world() > 1 else {}
        trials["batch_size"] = 2 * config.batch_size
        report["not_measured"] = list(trials)
        for name, value in trials.items():
            distributed.on_first(lambda: run.write("report", report))
            try:
                then = self.measure(**{name: value})
            except Exception:  # out of memory, or a recipe that is written for one batch size
                if ranks.world() > 1:  # the others are waiting for this one, and only its end frees them
                    raise
                continue
            report["not_measured"].remove(name)
            saved = total - self.total_seconds(then, epochs)
            if saved > total * NOISE:
                report["remedies"].append({"change": f"{name}={value}", "saves_seconds": saved})
        distributed.on_first(lambda: run.write("report", report))

    def measure(self, **changes: Any) -> Pace:
        """The pace of the run with these settings changed."""
        config, one_process = self.config, "processes" in changes
        if not (self.apart or one_process):
            return self._measure(self.device, changes)
        with ranks.alone():
            pace = self._measure(devices.select(config.device, config.precision, config.compile), changes)
        return pace if one_process else pace._replace(folds_at_once=ranks.world())

    def _measure(self, device: Device, changes: dict[str, Any]) -> Pace:
        """Times the loader, and then the recipe's own loop, whose folder is thrown away."""
        trial, index = self.experiment.trial(**changes), self.experiment.chosen_folds[0]
        size = trial.settings.batch_size
        rows = np.intersect1d(self.sample.rows, trial.rows(index)[0])  # a recipe may look them up among its own
        rows = np.resize(rows if len(rows) else self.sample.rows, MOST_BATCHES * size)
        train, validation = trial.loaders(index, self.sample, device, rows)
        train.levels = None if self.sample.form.photographic else self.sample.levels_of(self.sample.rows)
        loading = _seconds_for_each(train, self.unit)

        began = time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="kitlib-") as folder:
            fold = TrialFold(trial, index, trial.train_loop(index, Path(folder), self.clock, device), train, validation)
            step, warmed_at = fold.time_steps(2 * self.unit)
        del fold
        gc.collect()  # the model, before the next one is built
        return Pace(loading / size, step / size, device.kind, start=max(warmed_at - began - WARM_STEPS * step, 0))


class SampleCache(Cache):
    """A few of the images in memory, stored as the real cache will store them."""

    def __init__(self, experiment: Experiment, storage: str, seconds: float) -> None:
        data = experiment.data
        super().__init__(experiment.shrinker_for(data))
        self.storage = storage
        rows = np.random.default_rng(0).permutation(len(data))[:MOST_IMAGES].tolist()
        fetched, self.read_seconds = _timed(self.shrinker.fetch, rows, READERS, seconds)
        examples, self.decode_seconds = _timed(self.shrinker.load, list(fetched), machine.cores(), seconds)
        self.rows = np.array(list(examples))
        kind = "raw" if storage == "source" else storage
        self._records = {row: pack(example, kind) for row, example in examples.items()}

    def example(self, index: int) -> Example:
        return super().example(index) if self.storage == "source" else unpack(self._records[index])


class TrialFold(Fold):
    """Its batches cost nothing: the same one, again and again."""

    def time_steps(self, seconds: float) -> tuple[float, float]:
        """The seconds of a step, and when the warm ones ended."""
        self._seconds, self._marks = seconds, list[float]()
        hardware.allow_for_compiling(self._loop.clock, self._loop.device)  # each trial compiles anew
        try:
            self._experiment.recipe.fit(self)
            raise UserError("No step could be timed.\nThe recipe's fit must loop over fold.batches().")
        except Paused:
            if not self._marks:  # the time was up
                raise
        return (self._marks[-1] - self._marks[0]) / 2 ** (len(self._marks) - 2), self._marks[0]

    def batches(self, **options: Any) -> Iterator[Batch]:
        device, batch, marks = self._loop.device, next(iter(self._train_loader)), self._marks
        self._loop.clock.begin("first step")
        for count in (WARM_STEPS, 1, 1, 2, 4, 8, 16, 32, 64):  # each mark makes the device catch up, so they are few
            for _ in range(count):
                yield self._normalise(device.send(batch))
            device.wait()
            marks.append(time.perf_counter())
            if distributed.agree(marks[-1] - marks[0] > self._seconds):
                break
        raise Paused("the steps are timed")


def _unit(config: Config) -> float:
    """A session or a budget of less than a quarter of an hour has less time to spare."""
    return UNIT * min(1, 4 * config.hours, 4 * (config.budget_hours or math.inf))


def _seconds_for_each(batches: Iterable[Any], seconds: float) -> float:
    """Without the first, which waits for the workers to start."""
    marks = [time.perf_counter()]
    for _ in batches:
        marks.append(time.perf_counter())
        spent = marks[-1] - marks[1]
        if spent > 5 * seconds or (spent > seconds and len(marks) > 10):  # the first few may have been made at once
            break
    marks = marks[1:] if len(marks) > 2 else marks
    return (marks[-1] - marks[0]) / (len(marks) - 1)


def _timed(work: Callable[[int], Any], rows: list[int], threads: int, seconds: float) -> tuple[dict[int, Any], float]:
    """The results for as many rows as fit into `seconds`, and the seconds for one. Unreadable ones are left out."""
    results: dict[int, Any] = {}
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(rows), 4 * threads):
            tried = {row: pool.submit(work, row) for row in rows[first : first + 4 * threads]}
            readable = {row: job for row, job in tried.items() if not isinstance(job.exception(), Unreadable)}
            results |= {row: job.result() for row, job in (readable or tried).items()}  # raises if none is readable
            if time.perf_counter() - began > seconds:
                break
    return results, (time.perf_counter() - began) / len(results)


def examine_own(loader: Any, model: torch.nn.Module, config: Config) -> Report:
    """Time a loader and a model of the user's own. Copies are timed, so both stay as they are."""
    if not length_of(loader) or not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The doctor needs a loader that has batches and a len(), and a model with weights to train.")
    loader, model = copy.copy(loader), copy.deepcopy(model).train()
    weight = next(model.parameters())
    images = _first_tensor(next(iter(loader))).to(weight.device, weight.dtype)

    def steps() -> Iterator[float]:
        while True:
            loss = _first_tensor(model(images)).float().mean()
            loss.backward()
            yield loss.item()

    loading, step = (_seconds_for_each(batches, 2 * _unit(config)) for batches in (loader, steps()))
    pace = Pace(loading / len(images), step / len(images), weight.device.type)
    epoch = pace.epoch_seconds(len(loader) * len(images), 0)
    return _forecast(config, str(weight.device), pace, config.epochs, epoch, epoch * config.epochs)


def _first_tensor(item: Any) -> torch.Tensor:
    item = item.images if isinstance(item, Batch) else item
    while isinstance(item, (dict, list, tuple)):
        item = next(iter(item.values() if isinstance(item, dict) else item))
    return torch.as_tensor(item)


def _forecast(config: Config, device: str, pace: Pace, epochs: int, epoch: float, total: float) -> Report:
    return {
        "bottleneck": "loader" if pace.loader > pace.model else "model",
        "device": device,
        "accelerator_used": pace.kind != "cpu",
        "accelerator_present": devices.resolve("auto") != "cpu",
        "loader_per_second": 1 / pace.loader,
        "model_per_second": 1 / pace.model,
        "epochs": epochs,
        "epoch_seconds": epoch,
        "total_seconds": total,
        "sessions": max(math.ceil(total / Clock(config.hours, config.margin_minutes, 0).deadline), 1),
        "remedies": [],
        "not_measured": [],
    }


def describe(report: Report) -> str:
    lines = [f"The model runs on {report['device']}."]
    if not report["accelerator_used"]:
        lines[0] += " The accelerator is idle!" if report["accelerator_present"] else " No accelerator is switched on."
    lines.append("Images a second:")
    lines += [f"  {text:24}{report[key]:10,.0f}" for key, text in STAGES.items() if key in report]
    if "cache" in report:
        cache, output = amount(report["cache"]["bytes"]), amount(report["output"]["bytes"])
        verdict = "fits" if report["output"]["fits"] else "does not fit"
        lines.append(f"The cache takes {cache}. The run takes about {output}, which {verdict} into the output.")
    sessions = "1 session" if report["sessions"] == 1 else f"{report['sessions']} sessions"
    epoch, total = duration(report["epoch_seconds"]), duration(report["total_seconds"])
    lines.append(f"The bottleneck is the {report['bottleneck']}.")
    lines.append(f"Forecast: {epoch} an epoch, {total} in all with epochs={report['epochs']}, {sessions}.")
    lines += [f"{remedy['change']} would save {duration(remedy['saves_seconds'])}." for remedy in report["remedies"]]
    return "\n".join(lines)
