"""The doctor: where the time goes, how long the run will take, and what would make it faster."""

import contextlib
import copy
import gc
import io
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from kitlib import api
from kitlib.config import Config, changed, pair
from kitlib.errors import UserError
from kitlib.feed import machine
from kitlib.feed.augment import Augment
from kitlib.feed.build import plan, stored_sizes
from kitlib.feed.loader import Loader
from kitlib.feed.storage import amount
from kitlib.kaggle import environment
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


def doctor(config: Config | None = None, *, loader: Any = None, model: torch.nn.Module | None = None) -> dict[str, Any]:
    """Time the run that `config` describes, or a loader and a model of your own. It changes neither."""
    config = config or Config()
    if (loader is None) != (model is None):
        raise UserError("The doctor compares a loader with a model.\nPass both, or only the settings.")
    with torch.random.fork_rng(devices=[]):
        report = _examine_run(config) if model is None else _examine_own(loader, model, config)
    if report:
        say(_describe(report))
    return report


def _examine_run(config: Config) -> dict[str, Any]:
    job = api.open_job(config)
    if environment.saved_version() and any(
        run.name == job.settings.name and run.has_trained() for run in attached_runs()
    ):
        say("This run has begun, so the doctor spends no more of its time.")
        return {}
    processes = api.process_count(job.settings)
    with tempfile.TemporaryDirectory(prefix="kitlib-") as folder:
        settings = changed(job.settings, out=folder, name="doctor", resume="never", cache=job.cache_folder)
        with contextlib.redirect_stdout(io.StringIO()):
            open_run(settings, job.recipe.text)
        run = Run(folder)
        clock = Clock(min(config.hours / 2, 0.5), 0, time.time())
        if processes == 1 and not environment.saved_version():
            trial = Job(run.config, job.recipe, run)
            trial.data = job.data
            return _examine(trial, clock)
        try:  # apart from the notebook, which must stay alive and must leave the TPU free
            launch.supervise(__name__, run.folder, clock, processes)
        except (launch.Failed, UserError) as error:
            if not environment.saved_version():
                raise
            warn(f"The doctor could not finish: {error}")
            return {}
        return run.read("report")


def work(folder: Path, clock: Clock) -> None:
    run = Run(folder)
    report = _examine(Job(run.config, Recipe(run.recipe), run), clock)
    devices.on_first(lambda: run.write("report", report))


def _examine(job: Job, clock: Clock) -> dict[str, Any]:
    config, began = job.config, time.perf_counter()
    budget = min(SECONDS, config.hours * 3600 / 20)
    device, unit = devices.select(config), UNIT * budget / SECONDS
    options = {"preprocess": job.recipe.preprocess, **job.budgets(0)}
    planned = plan(job.data, job.cache_size, job.cache_folder, **options)
    cache = Held(job, planned.storage, 2 * unit)
    cached = job.cache_size in stored_sizes(job.data, [job.cache_folder, *job.other_caches], job.recipe.preprocess)
    build = len(job.data) * max(cache.read_seconds, cache.decode_seconds)
    build = 0.0 if cached or planned.storage == "source" else build

    def trial(**changes: Any) -> Trial:
        quick = {"pretrained": False, "weights": None, "epochs": max(config.epochs, 1), "accumulate": 1}
        return Trial(job, changed(config, **quick, **changes), cache, device)

    def forecast(loaders: tuple[Pace, Pace], model: dict[str, float], batch_size: int) -> tuple[float, float]:
        """Seconds for one epoch, and for the whole run."""
        step, check = (
            _together(loader, model[part], device.kind)
            for loader, part in zip(loaders, ("step", "validation"), strict=True)
        )
        count = math.ceil if device.static else float
        epochs = [
            count(len(train) / batch_size) * step + count(len(rest) / batch_size) * check
            for train, rest in map(job.rows, job.chosen_folds)
        ]
        return epochs[0], build + sum(epoch * config.epochs + model["start"] for epoch in epochs)

    cores = machine.cores()
    loaders = trial().loader_paces(unit)
    counts = sorted({1, max(cores // 2, 1), cores, 2 * cores})
    by_workers = {count: trial(workers=count).loader_paces(unit / 3) for count in counts}
    modelled = time.perf_counter()
    with device.advising_on_memory():
        model = trial().model_paces(5 * unit, clock)
    cost = time.perf_counter() - modelled
    epoch, total = forecast(loaders, model, config.batch_size)

    remedies, skipped = {}, []
    best = min(by_workers, key=lambda count: by_workers[count][0].wall)
    if best != (cores if config.workers is None else config.workers):
        remedies[f"workers={best}"] = forecast(by_workers[best], model, config.batch_size)[1]
    cheap = trial()
    cheap.recipe = copy.copy(job.recipe)
    cheap.recipe.augment = Augment(scale=(0.6, 1.0), hflip=0.5)
    remedies["augment = kit.Augment(scale=(0.6, 1.0), hflip=0.5)"] = forecast(
        cheap.loader_paces(unit), model, config.batch_size
    )[1]
    height, width = (max(round(side * 0.7 / 16) * 16, 16) for side in pair(config.size))
    others: list[tuple[str, Any]] = [("size", height if height == width else (height, width)), ("freeze", 0.5)]
    for name, value in [*others, ("model", SMALL_MODEL), ("batch_size", 2 * config.batch_size)]:
        needed = cost * (2 if name == "batch_size" else 1)
        if device.agree(time.perf_counter() - began + needed > budget):
            skipped.append(name)
        elif value != getattr(config, name):
            gc.collect()
            try:
                other = trial(**{name: value})
                paces = other.loader_paces(unit / 2) if name in ("size", "batch_size") else loaders
                remedies[f"{name}={value!r}"] = forecast(
                    paces, other.model_paces(2 * unit, clock), other.settings.batch_size
                )[1]
            except (RuntimeError, ValueError, AssertionError):  # out of memory, or a model made for one size
                skipped.append(name)
    gc.collect()
    return _report(
        config, device.describe(), device.kind, config.batch_size, loaders[0], model["step"], epoch, total, remedies
    ) | {
        "read_per_second": 1 / cache.read_seconds,
        "decode_per_second": 1 / cache.decode_seconds,
        "workers": {str(count): config.batch_size / paces[0].wall for count, paces in by_workers.items()},
        "cache": {**planned._asdict(), "seconds": build},
        "not_measured": skipped,
    }


def _together(loader: Pace, model: float, kind: str) -> float:
    """An accelerator works beside the loader. On the CPU, the two share the cores."""
    return max(loader.wall, model + (loader.cpu / machine.cores() if kind == "cpu" else 0))


def _examine_own(loader: Any, model: torch.nn.Module, config: Config) -> dict[str, Any]:
    loader, model = copy.copy(loader), copy.deepcopy(model).train()
    batch = next(iter(loader))
    images = batch.images if isinstance(loader, Loader) else batch
    while isinstance(images, (dict, list, tuple)):
        images = next(iter(images.values() if isinstance(images, dict) else images))
    where = next(model.parameters()).device
    images = images.to(where, next(model.parameters()).dtype)

    def step(images: torch.Tensor) -> float:
        def steps() -> Any:
            while True:
                (loss := model(images).float().mean()).backward()
                yield loss.item()

        return pace(steps(), 2 * UNIT).wall

    def total(loader_pace: Pace, model_seconds: float) -> float:
        return len(loader) * _together(loader_pace, model_seconds, where.type) * config.epochs

    loading, stepping, remedies = pace(loader, 3 * UNIT), step(images), {}
    if isinstance(loader, torch.utils.data.DataLoader) and loader.num_workers < machine.cores():
        options = {"batch_sampler": loader.batch_sampler, "collate_fn": loader.collate_fn}
        more = torch.utils.data.DataLoader(loader.dataset, num_workers=machine.cores(), **options)  # type: ignore[arg-type]
        remedies[f"num_workers={machine.cores()}"] = total(pace(more, 3 * UNIT), stepping)
    with contextlib.suppress(RuntimeError, ValueError, AssertionError):  # a model made for one size
        smaller = torch.nn.functional.interpolate(images, scale_factor=0.7)
        remedies[f"images of {smaller.shape[-2]} x {smaller.shape[-1]}"] = total(loading, step(smaller))
    epoch = len(loader) * _together(loading, stepping, where.type)
    return _report(
        config, str(where), where.type, len(images), loading, stepping, epoch, epoch * config.epochs, remedies
    )


def _report(
    config: Config,
    device: str,
    kind: str,
    size: int,
    loader: Pace,
    model: float,
    epoch: float,
    total: float,
    remedies: dict[str, float],
) -> dict[str, Any]:
    usable = Clock(config.hours, config.margin_minutes, 0).deadline
    saved = sorted(((total - then, change) for change, then in remedies.items()), reverse=True)
    return {
        "bottleneck": "loader" if loader.wall > model else "model",
        "device": device,
        "accelerator_used": kind != "cpu",
        "accelerator_present": devices.resolve("auto") != "cpu",
        "loader_per_second": size / loader.wall,
        "model_per_second": size / model,
        "epoch_seconds": epoch,
        "total_seconds": total,
        "sessions": max(math.ceil(total / usable), 1),
        # Less than a twentieth is within the noise of so short a measurement.
        "remedies": [{"change": change, "saves_seconds": seconds} for seconds, change in saved if seconds > total / 20],
    }


def _describe(report: dict[str, Any]) -> str:
    idle = "The accelerator is idle!" if report["accelerator_present"] else "No accelerator is switched on."
    lines = [f"The model runs on {report['device']}. {'' if report['accelerator_used'] else idle}", "Images a second:"]
    stages = {
        "read": "reading files",
        "decode": "decoding and shrinking",
        "loader": "the loader alone",
        "model": "the model alone",
    }
    lines += [
        f"  {text:24}{report[f'{key}_per_second']:10,.0f}"
        for key, text in stages.items()
        if f"{key}_per_second" in report
    ]
    if "cache" in report:
        cache = report["cache"]
        lines.append(
            "The loader by workers: " + ", ".join(f"{count}: {rate:,.0f}" for count, rate in report["workers"].items())
        )
        lines.append(
            f"The cache: {cache['storage']}, {amount(cache['bytes'])}, {duration(cache['seconds'])} still to build."
        )
    lines.append(f"The bottleneck is the {report['bottleneck']}.")
    lines.append(
        f"Forecast: {duration(report['epoch_seconds'])} an epoch, {duration(report['total_seconds'])} in all, "
        f"{report['sessions']} session{'s' * (report['sessions'] > 1)}."
    )
    lines.append(
        "Each of these was measured to save time; some cost accuracy:"
        if report["remedies"]
        else "Nothing that was tried saves time."
    )
    lines += [f"  {duration(remedy['saves_seconds']):>8}  {remedy['change']}" for remedy in report["remedies"]]
    if report.get("not_measured"):
        lines.append(f"Not measured, for lack of time or memory: {', '.join(report['not_measured'])}.")
    return "\n".join(lines)
