"""The doctor: whether the loader or the model is slower, and how long a run will take."""

import contextlib
import copy
import gc
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kitlib.base import machine, ranks
from kitlib.base.errors import UserError
from kitlib.base.report import amount, duration, say
from kitlib.config import Config
from kitlib.host.local import Host
from kitlib.loading.loader import Batch
from kitlib.runs.quota import DiskQuota
from kitlib.session import devices
from kitlib.session import distributed as processes
from kitlib.session.clock import Clock
from kitlib.session.dataloader import length_of
from kitlib.session.devices import Device
from kitlib.training import hardware
from kitlib.training.experiment import Experiment
from kitlib.training.recipe import Recipe
from kitlib.training.room import Room, first_model, measure_model
from kitlib.training.rounds import can_train_alone
from kitlib.training.run import Run
from kitlib.training.trial import Pace, Paces, SampleCache, Trial, pace

UNIT = 1.0  # seconds for one short measurement
NOISE = 0.05  # a smaller share of the time cannot be told from chance in so short a measurement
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


class Workload(NamedTuple):
    """All that is to be done, and on what."""

    config: Config
    device: str  # in words
    kind: str  # "cpu", "cuda" or "xla"
    splits: list[tuple[int, int]]  # the training and the validation images of each fold
    padded: bool = False  # a short batch costs as much as a whole one
    cache_seconds: float = 0.0

    def forecast(self, paces: Paces) -> Report:
        size = paces.batch_size
        batches = math.ceil if self.padded else float
        step = self._together(paces.loading, paces.step)
        validation_step = self._together(paces.validation_loading, paces.validation_step)
        epochs = [batches(train / size) * step + batches(rest / size) * validation_step for train, rest in self.splits]
        fold_seconds = sum(epoch * self.config.epochs + paces.start for epoch in epochs) / len(epochs)
        rounds, shared = divmod(len(epochs), paces.folds_at_once)  # a shared fold is at worst as slow as one alone
        total = self.cache_seconds + fold_seconds * (rounds + shared)
        session_seconds = Clock(self.config.hours, self.config.margin_minutes, 0).deadline
        return {
            "bottleneck": "loader" if paces.loading.wall > paces.step else "model",
            "device": self.device,
            "accelerator_used": self.kind != "cpu",
            "accelerator_present": devices.resolve("auto") != "cpu",
            "loader_per_second": size / paces.loading.wall,
            "model_per_second": size / paces.step,
            "epoch_seconds": epochs[0],
            "total_seconds": total,
            "sessions": max(math.ceil(total / session_seconds), 1),
            "remedies": [],
            "not_measured": [],
        }

    def _together(self, loading: Pace, model: float) -> float:
        """An accelerator works beside the loader. On the CPU, the two share the cores."""
        return max(loading.wall, model + (loading.cpu / machine.cores() if self.kind == "cpu" else 0))


def _unit(config: Config) -> float:
    """A session of less than a quarter of an hour has less time to spare."""
    return UNIT * min(1, 4 * config.hours)


def work(folder: Path, clock: Clock, host: Host) -> None:
    """What the launcher calls in each child process. The report is left in the folder."""
    run = Run(folder, host)
    device = hardware.device_for(run.config)
    experiment = Experiment(run.config, Recipe(run.recipe), host, run)
    for report in Examination(experiment, device, clock).reports():
        if ranks.is_first():
            run.write("report", report)


class Examination:
    """Times the run that an experiment describes, then a larger batch, and one device against several."""

    def __init__(self, experiment: Experiment, device: Device, clock: Clock) -> None:
        say("The doctor times the loader and some steps of the model.")
        self.experiment, self.config, self.device, self.clock = experiment, experiment.config, device, clock
        quota = DiskQuota(experiment.host, self.config.output_gb)
        model_bytes = measure_model(first_model(experiment, pretrained=False))
        room = Room(experiment, quota, model_bytes, experiment.chosen_folds)
        self.may_be_alone = can_train_alone(experiment.recipe)
        enough_folds = 1 < ranks.world() <= len(experiment.chosen_folds)
        self.apart = self.may_be_alone and enough_folds and room.fits(folds_at_once=ranks.world())

        builder = experiment.builder(**room.for_cache())
        plan = builder.plan()
        self.sample = SampleCache(experiment, plan.storage, 2 * _unit(self.config))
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

    def reports(self) -> Iterator[Report]:
        """The report as it grows, since a trial that runs out of memory may end the process. The last one is whole."""
        now = self._as_it_is()
        report = self.workload.forecast(now) | self.details
        workers = machine.cores() if self.config.workers is None else self.config.workers
        report["workers"] = {str(workers): report["loader_per_second"]}

        trials: list[tuple[str, int, Callable[[Paces], Paces | None]]] = []
        if ranks.world() > 1:
            trials.append(("processes", 1, self._one_process))
        trials.append(("batch_size", 2 * self.config.batch_size, self._larger_batch))
        report["not_measured"] = [name for name, _, _ in trials]
        for name, value, measure in trials:
            yield report
            then = self._attempt(measure, now)
            if then:
                report["not_measured"].remove(name)
                saved = report["total_seconds"] - self.workload.forecast(then)["total_seconds"]
                if saved > report["total_seconds"] * NOISE:
                    report["remedies"].append({"change": f"{name}={value}", "saves_seconds": saved})
                    report["remedies"].sort(key=lambda remedy: -remedy["saves_seconds"])
        yield report

    def _as_it_is(self) -> Paces:
        paces = self._measure_alone(units=5) if self.apart else None
        if paces:
            return paces._replace(folds_at_once=ranks.world())
        self.apart = False
        with hardware.advising_on_batch_size(self.config, self.device):
            return self._measure(self.device, units=5)

    def _attempt(self, measure: Callable[[Paces], Paces | None], now: Paces) -> Paces | None:
        gc.collect()  # the last trial's model
        try:
            return measure(now)
        except Exception:  # out of memory, or a recipe that is written for one batch size
            if ranks.world() > 1:  # the others are waiting for this one's gradients, and only its end frees them
                raise
            return None

    def _one_process(self, now: Paces) -> Paces | None:
        if self.apart:
            return now._replace(folds_at_once=1)
        return self._measure_alone(units=2) if self.may_be_alone else None

    def _larger_batch(self, now: Paces) -> Paces | None:
        size = 2 * self.config.batch_size
        if self.apart:
            then = self._measure_alone(units=2, batch_size=size)
            return then._replace(folds_at_once=now.folds_at_once) if then else None
        # Among several processes an error ends the examination, so each first tries its own part of the batch.
        tries_its_part = ranks.world() > 1 and self.may_be_alone
        if tries_its_part and not self._measure_alone(units=0, batch_size=size // ranks.world()):
            return None
        return self._measure(self.device, units=2, batch_size=size)

    def _measure(self, device: Device, units: float, **changes: Any) -> Paces:
        trial = Trial(self.experiment, self.sample, device, **changes)
        return trial.measure(units * _unit(self.config), self.clock)

    def _measure_alone(self, units: float, **changes: Any) -> Paces | None:
        """In every process by itself. None if any ran out of memory."""
        config, paces = self.config, None
        with ranks.alone(), contextlib.suppress(torch.OutOfMemoryError):
            paces = self._measure(devices.select(config.device, config.precision, config.compile), units, **changes)
        return None if processes.agree(paces is None) else paces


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
    lines.append(f"Forecast: {epoch} an epoch, {total} in all, {sessions}.")
    lines += [f"{remedy['change']} would save {duration(remedy['saves_seconds'])}." for remedy in report["remedies"]]
    if report["not_measured"]:
        lines.append(f"Not tried, as the memory or the recipe ruled it out: {', '.join(report['not_measured'])}.")
    return "\n".join(lines)
