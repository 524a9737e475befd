"""The run that some settings describe, as a patient."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from kitlib.base import machine, ranks
from kitlib.base.compound import pair
from kitlib.base.host import Host
from kitlib.checkup.examination import Remedy, Report, examine, unit
from kitlib.checkup.paces import Paces, Workload
from kitlib.checkup.trial import Held, Trial
from kitlib.handover.account import Account
from kitlib.loading.augment import Augment
from kitlib.session import devices, processes
from kitlib.session.clock import Clock
from kitlib.session.devices import Device
from kitlib.training import hardware, side_by_side
from kitlib.training.experiment import Experiment
from kitlib.training.recipes.recipe import Recipe
from kitlib.training.room import Room, first_model, measure_model
from kitlib.training.run import Run

SMALL_MODEL = "mobilenetv3_small_100.lamb_in1k"
LIGHT_AUGMENT = "augment = kit.Augment(scale=(0.6, 1.0), hflip=0.5)"
WORTH_COMPILING = 2 * 3600  # seconds of a run; the trial itself takes minutes


def work(folder: Path, clock: Clock, host: Host) -> None:
    """What `launch.supervise` calls in each child process. The report is left in the folder."""
    run = Run(folder, host)
    device = hardware.device_for(run.config)
    patient = RunPatient(Experiment(run.config, Recipe(run.recipe), host, run), device, clock)

    def leave(report: Report) -> None:
        if ranks.is_first():
            run.write("report", report)

    leave(examine(patient, run.config, leave))


class RunPatient:
    def __init__(self, experiment: Experiment, device: Device, clock: Clock) -> None:
        self.experiment, self.config, self.device, self.clock = experiment, experiment.config, device, clock
        self.unit, self.processes = unit(self.config), ranks.world()
        account = Account(experiment.host, self.config.output_gb)
        model_bytes = measure_model(first_model(experiment, pretrained=False))
        room = Room(experiment, account, model_bytes, experiment.chosen_folds)
        self.may_be_alone = side_by_side.suits(experiment.recipe)
        enough_folds = 1 < self.processes <= len(experiment.chosen_folds)
        self.apart = self.may_be_alone and enough_folds and room.fits(folds_at_once=self.processes)
        builder = experiment.builder(**room.for_cache())
        plan = builder.plan()
        self.held = Held(experiment, plan.storage, 2 * self.unit)
        uncached = 0 if plan.storage == "source" else len(experiment.data) - len(builder.found or ())
        build_seconds = uncached * max(self.held.read_seconds, self.held.decode_seconds)

        splits = [(len(train), len(rest)) for train, rest in map(experiment.rows, experiment.chosen_folds)]
        self.workload = Workload(
            device.describe(), device.kind, splits, self.config.epochs, device.static, build_seconds
        )
        self.details: Report = {
            "read_per_second": 1 / self.held.read_seconds,
            "decode_per_second": 1 / self.held.decode_seconds,
            "output": {"bytes": room.needed(room.checkpoint), "fits": room.fits()},
            "cache": {**plan._asdict(), "seconds": build_seconds},
        }

    def measure(self) -> Paces:
        if self.apart and (paces := self._alone(self._measure_on)):
            return dataclasses.replace(paces, folds_at_once=ranks.world())
        self.apart = False
        with hardware.advising_on_batch_size(self.config, self.device):
            return self._measure_on(self.device)

    def _measure_on(self, device: Device, units: float = 5, **changes: Any) -> Paces:
        trial = Trial(self.experiment, self.held, device, **changes)
        loading = trial.loader_paces(units * self.unit / 5)
        paces: dict[str, Any] = {**loading, **trial.model_paces(units * self.unit, self.clock)}
        return Paces(trial.settings.batch_size, **paces)

    def remedies(self, now: Paces) -> Iterator[Remedy]:
        config, cores, accelerated = self.config, machine.cores(), self.device.kind != "cpu"
        larger = self._setting(now, "batch_size", 2 * config.batch_size, cost=0 if accelerated else 2)
        if accelerated:  # there it is the likeliest to help
            yield larger
        if ranks.world() > 1:
            yield Remedy("processes", "processes=1", lambda: self._in_one_process(now))

        by_workers = {
            count: _with(now, self._loader_paces(self.unit / 3, workers=count))
            for count in sorted({1, max(cores // 2, 1), cores, 2 * cores})
        }
        self.details["workers"] = {str(count): now.batch_size / then.loading.wall for count, then in by_workers.items()}
        best = min(by_workers, key=lambda count: by_workers[count].loading.wall)
        if best != (cores if config.workers is None else config.workers):
            yield Remedy("workers", f"workers={best}", lambda: by_workers[best])
        light = Augment(scale=(0.6, 1.0), hflip=0.5)
        yield Remedy("augment", LIGHT_AUGMENT, lambda: _with(now, self._loader_paces(self.unit, light)))

        height, width = (max(round(side * 0.7 / 16) * 16, 16) for side in pair(config.size))
        changes = {"size": height if height == width else (height, width), "freeze": 0.5, "model": SMALL_MODEL}
        for name, value in changes.items():
            if value != getattr(config, name):
                yield self._setting(now, name, value, cost=1)
        if not accelerated:
            yield larger
        is_long = self.workload.forecast(now).total_seconds > WORTH_COMPILING
        if self.device.kind == "cuda" and not config.compile and processes.agree(is_long):
            yield self._setting(now, "compile", True, cost=0)

    def _loader_paces(self, seconds: float, augment: Augment | None = None, **changes: Any) -> dict[str, Any]:
        with self._as_it_trains():
            trial = Trial(self.experiment, self.held, self._device(), **changes)
            if augment:
                trial.recipe = copy.copy(trial.recipe)
                trial.recipe.augment = augment
            return trial.loader_paces(seconds)

    def _setting(self, now: Paces, name: str, value: Any, cost: int) -> Remedy:
        def measure(device: Device) -> Paces:
            then = self._measure_on(self._device(compile=True) if name == "compile" else device, 2, **{name: value})
            if name in ("size", "batch_size"):
                return dataclasses.replace(then, folds_at_once=now.folds_at_once)
            return dataclasses.replace(now, step=then.step, validation_step=then.validation_step, start=then.start)

        def measure_if_it_fits() -> Paces | None:
            if self.apart:
                return self._alone(measure)
            # Among several processes an error ends the examination, so each first tries its own part of the batch.
            if name == "batch_size" and ranks.world() > 1 and self.may_be_alone:
                part = functools.partial(self._measure_on, units=0, batch_size=value // ranks.world())
                return self._alone(part) and measure(self.device)
            return measure(self.device)

        return Remedy(name, f"{name}={value!r}", measure_if_it_fits, cost)

    def _in_one_process(self, now: Paces) -> Paces | None:
        if self.apart:
            return dataclasses.replace(now, folds_at_once=1)
        return self._alone(functools.partial(self._measure_on, units=2)) if self.may_be_alone else None

    def _alone(self, measure: Callable[[Device], Paces]) -> Paces | None:
        """In every process by itself. None if any ran out of memory."""
        paces = None
        with ranks.alone(), contextlib.suppress(torch.OutOfMemoryError):
            paces = measure(self._device())
        return None if processes.agree(paces is None) else paces

    def _as_it_trains(self) -> contextlib.AbstractContextManager[None]:
        return ranks.alone() if self.apart else contextlib.nullcontext()

    def _device(self, compile: bool = False) -> Device:
        """For as many processes as there are just now."""
        if not compile and ranks.world() == self.processes:
            return self.device
        return devices.select(self.config.device, self.config.precision, compile or self.config.compile)


def _with(paces: Paces, changes: dict[str, Any]) -> Paces:
    return dataclasses.replace(paces, **changes)
