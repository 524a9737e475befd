"""The doctor: where the time goes, how long the run will take, and what would make it faster."""

import contextlib
import copy
import gc
import io
import math
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from kitlib import api, machine
from kitlib.base.checks import pair
from kitlib.config import Config, changed
from kitlib.errors import UserError
from kitlib.feed.augment import Augment
from kitlib.feed.loader import Batch
from kitlib.feed.storage import amount
from kitlib.kaggle import environment
from kitlib.locating import open_job
from kitlib.report import duration, say, warn
from kitlib.training import devices, launch
from kitlib.training.clock import Clock
from kitlib.training.continuing import attached_runs, open_run
from kitlib.training.job import Job
from kitlib.training.recipe import Recipe
from kitlib.training.run import Run
from kitlib.training.timing import Held, Pace, Trial, pace

SECONDS = 40.0  # remedies that would take longer to measure are left out
UNIT = 1.0  # seconds for one short measurement
SMALL_MODEL = "mobilenetv3_small_100.lamb_in1k"
STAGES = {
    "read_per_second": "reading files",
    "decode_per_second": "decoding and shrinking",
    "loader_per_second": "the loader alone",
    "model_per_second": "the model alone",
}


class _Forecast(NamedTuple):
    loader_per_second: float
    model_per_second: float
    epoch_seconds: float
    total_seconds: float


def doctor(config: Config | None = None, *, loader: Any = None, model: torch.nn.Module | None = None) -> dict[str, Any]:
    """Time the run that `config` describes, or a loader and a model of your own. It changes neither."""
    config = config or Config()
    if (loader is None) != (model is None):
        raise UserError("The doctor compares a loader with a model.\nPass both, or only the settings.")
    api.release_last_error()
    with _random_state_kept():
        report = _examine_run(config) if model is None else _examine_own(loader, model, config)
    if report:
        say(_describe(report))
    return report


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def _examine_run(config: Config) -> dict[str, Any]:
    job, unwatched = open_job(config), environment.saved_version()
    if unwatched and any(run.name == job.settings.name and run.has_trained() for run in attached_runs()):
        say("This run has begun, so the doctor spends no more of its time.")
        return {}
    processes = api.process_count(job.settings)
    with tempfile.TemporaryDirectory(prefix="kitlib-") as folder:
        settings = changed(job.settings, out=folder, name="doctor", resume="never", cache=job.cache_folder)
        with contextlib.redirect_stdout(io.StringIO()):
            open_run(settings, job.recipe.text)
        run = Run(folder)
        clock = Clock(min(config.hours / 2, 0.5), 0, time.time())
        if processes == 1 and not unwatched:
            trial = Job(run.config, job.recipe, run)
            trial.data = job.data
            return _Examination(trial, clock).report()
        try:  # apart from the notebook, which must stay alive and must leave the TPU free
            launch.supervise(__name__, run.folder, clock, processes)
        except (launch.Failed, UserError) as error:
            if not unwatched:
                raise
            warn(f"The doctor could not finish: {error}")
            return {}
        return run.read("report")


def work(folder: Path, clock: Clock) -> None:
    """What `launch.supervise` calls in each child process."""
    run = Run(folder)
    report = _Examination(Job(run.config, Recipe(run.recipe), run), clock).report()
    devices.on_first(lambda: run.write("report", report))


class _Examination:
    """Times a job as it is, and then with one change at a time."""

    def __init__(self, job: Job, clock: Clock) -> None:
        self.job, self.config, self.clock = job, job.config, clock
        budget = min(SECONDS, self.config.hours * 3600 / 20)
        self.until, self.unit = time.perf_counter() + budget, UNIT * budget / SECONDS
        self.device = devices.select(self.config)
        builder = job.builder(**job.budgets(0))
        self.plan = builder.plan()
        self.held = Held(job, self.plan.storage, 2 * self.unit)
        uncached = 0 if self.plan.storage == "source" else len(job.data) - len(builder.found or ())
        self.build_seconds = uncached * max(self.held.read_seconds, self.held.decode_seconds)

    def trial(self, **changes: Any) -> Trial:
        quick = {"pretrained": False, "weights": None, "epochs": max(self.config.epochs, 1), "accumulate": 1}
        return Trial(self.job, changed(self.config, **quick, **changes), self.held, self.device)

    def forecast(self, loaders: tuple[Pace, Pace], model: dict[str, float], batch_size: int) -> _Forecast:
        step = _together(loaders[0], model["step"], self.device.kind)
        check = _together(loaders[1], model["validation"], self.device.kind)
        count = math.ceil if self.device.static else float
        epochs = [
            count(len(train) / batch_size) * step + count(len(rest) / batch_size) * check
            for train, rest in map(self.job.rows, self.job.chosen_folds)
        ]
        total = self.build_seconds + sum(epoch * self.config.epochs + model["start"] for epoch in epochs)
        return _Forecast(batch_size / loaders[0].wall, batch_size / model["step"], epochs[0], total)

    def report(self) -> dict[str, Any]:
        config, cores, batch_size = self.config, machine.cores(), self.config.batch_size
        loaders = self.trial().loader_paces(self.unit)
        counts = sorted({1, max(cores // 2, 1), cores, 2 * cores})
        by_workers = {count: self.trial(workers=count).loader_paces(self.unit / 3) for count in counts}
        began = time.perf_counter()
        with self.device.advising_on_batch_size():
            model = self.trial().model_paces(5 * self.unit, self.clock)
        cost = time.perf_counter() - began

        remedies = {}
        best = min(by_workers, key=lambda count: by_workers[count][0].wall)
        if best != (cores if config.workers is None else config.workers):
            remedies[f"workers={best}"] = self.forecast(by_workers[best], model, batch_size)
        cheap = self.trial()
        cheap.recipe = copy.copy(self.job.recipe)
        cheap.recipe.augment = Augment(scale=(0.6, 1.0), hflip=0.5)
        change = "augment = kit.Augment(scale=(0.6, 1.0), hflip=0.5)"
        remedies[change] = self.forecast(cheap.loader_paces(self.unit), model, batch_size)
        tried, skipped = self.other_models(loaders, cost)
        now = self.forecast(loaders, model, batch_size)
        return _report(config, self.device.describe(), self.device.kind, now, remedies | tried) | {
            "read_per_second": 1 / self.held.read_seconds,
            "decode_per_second": 1 / self.held.decode_seconds,
            "workers": {str(count): batch_size / paces[0].wall for count, paces in by_workers.items()},
            "cache": {**self.plan._asdict(), "seconds": self.build_seconds},
            "not_measured": skipped,
        }

    def other_models(self, loaders: tuple[Pace, Pace], cost: float) -> tuple[dict[str, _Forecast], list[str]]:
        """The changes that need the model timed again, at `cost` seconds each, and those that were left out."""
        height, width = (max(round(side * 0.7 / 16) * 16, 16) for side in pair(self.config.size))
        size = height if height == width else (height, width)
        changes = {"size": size, "freeze": 0.5, "model": SMALL_MODEL, "batch_size": 2 * self.config.batch_size}
        tried, skipped = {}, []
        for name, value in changes.items():
            if self.device.agree(time.perf_counter() + cost * (2 if name == "batch_size" else 1) > self.until):
                skipped.append(name)
            elif value != getattr(self.config, name):
                gc.collect()
                try:
                    other = self.trial(**{name: value})
                    paces = other.loader_paces(self.unit / 2) if name in ("size", "batch_size") else loaders
                    model = other.model_paces(2 * self.unit, self.clock)
                    tried[f"{name}={value!r}"] = self.forecast(paces, model, other.settings.batch_size)
                except Exception:  # out of memory, or a recipe that is written for one size or one model
                    skipped.append(name)
        gc.collect()
        return tried, skipped


def _together(loader: Pace, model: float, kind: str) -> float:
    """An accelerator works beside the loader. On the CPU, the two share the cores."""
    return max(loader.wall, model + (loader.cpu / machine.cores() if kind == "cpu" else 0))


def _examine_own(loader: Any, model: torch.nn.Module, config: Config) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module) or not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The model has no weights to train.\nPass a torch.nn.Module that is not wholly frozen.")
    try:
        batches = len(loader)
    except TypeError:
        batches = 0
    if not batches:
        raise UserError("The loader is empty or has no length.\nPass one whose len() is its number of batches.")
    loader, model = copy.copy(loader), copy.deepcopy(model).train()
    weight = next(model.parameters())
    images = _first_tensor(next(iter(loader)), "loader's batch").to(weight.device, weight.dtype)

    def steps(images: torch.Tensor) -> Iterator[float]:
        while True:
            (loss := _first_tensor(model(images), "model's output").float().mean()).backward()
            yield loss.item()

    def forecast(loading: Pace, stepping: Pace) -> _Forecast:
        epoch = batches * _together(loading, stepping.wall, weight.device.type)
        return _Forecast(len(images) / loading.wall, len(images) / stepping.wall, epoch, epoch * config.epochs)

    loading, stepping, remedies = pace(loader, 3 * UNIT), pace(steps(images), 2 * UNIT), {}
    if isinstance(loader, DataLoader) and loader.num_workers < machine.cores():
        with contextlib.suppress(ValueError):  # a stream cannot be shared out by a sampler
            options: dict[str, Any] = {"batch_sampler": loader.batch_sampler, "collate_fn": loader.collate_fn}
            more = DataLoader(loader.dataset, num_workers=machine.cores(), **options)
            remedies[f"num_workers={machine.cores()}"] = forecast(pace(more, 3 * UNIT), stepping)
    with contextlib.suppress(RuntimeError, ValueError, AssertionError):  # a model made for one size
        smaller = torch.nn.functional.interpolate(images, scale_factor=0.7)
        change = f"images of {smaller.shape[-2]} x {smaller.shape[-1]}"
        remedies[change] = forecast(loading, pace(steps(smaller), 2 * UNIT))
    return _report(config, str(weight.device), weight.device.type, forecast(loading, stepping), remedies)


def _first_tensor(item: Any, what: str) -> torch.Tensor:
    item = item.images if isinstance(item, Batch) else item
    while isinstance(item, (dict, list, tuple)) and item:
        item = next(iter(item.values() if isinstance(item, dict) else item))
    if not torch.is_tensor(item):
        raise UserError(f"The {what} begins with a {type(item).__name__}.\nLet it be a tensor, or begin with one.")
    return item


def _report(config: Config, device: str, kind: str, now: _Forecast, remedies: dict[str, _Forecast]) -> dict[str, Any]:
    usable, total = Clock(config.hours, config.margin_minutes, 0).deadline, now.total_seconds
    saved = sorted(((total - then.total_seconds, change) for change, then in remedies.items()), reverse=True)
    return {
        "bottleneck": "loader" if now.loader_per_second < now.model_per_second else "model",
        "device": device,
        "accelerator_used": kind != "cpu",
        "accelerator_present": devices.resolve("auto") != "cpu",
        **now._asdict(),
        "sessions": max(math.ceil(total / usable), 1),
        # Less than a twentieth is within the noise of so short a measurement.
        "remedies": [{"change": change, "saves_seconds": seconds} for seconds, change in saved if seconds > total / 20],
    }


def _describe(report: dict[str, Any]) -> str:
    idle = " The accelerator is idle!" if report["accelerator_present"] else " No accelerator is switched on."
    lines = [f"The model runs on {report['device']}.{'' if report['accelerator_used'] else idle}", "Images a second:"]
    lines += [f"  {text:24}{report[key]:10,.0f}" for key, text in STAGES.items() if key in report]
    if cache := report.get("cache"):
        rates = ", ".join(f"{count}: {rate:,.0f}" for count, rate in report["workers"].items())
        lines += [
            f"The loader by workers: {rates}",
            f"The cache: {cache['storage']}, {amount(cache['bytes'])}, {duration(cache['seconds'])} still to build.",
        ]
    lines += [
        f"The bottleneck is the {report['bottleneck']}.",
        f"Forecast: {duration(report['epoch_seconds'])} an epoch, {duration(report['total_seconds'])} in all, "
        f"{report['sessions']} session{'s' * (report['sessions'] > 1)}.",
    ]
    if report["remedies"]:
        lines.append("Each of these was measured to save time; some cost accuracy:")
        lines += [f"  {duration(remedy['saves_seconds']):>8}  {remedy['change']}" for remedy in report["remedies"]]
    else:
        lines.append("Nothing that was tried saves time.")
    if report.get("not_measured"):
        lines.append(f"Not measured, as time, memory or the recipe ruled it out: {', '.join(report['not_measured'])}.")
    return "\n".join(lines)
