"""The run that some settings describe, as a patient."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kitlib.base import machine, ranks
from kitlib.base.compound import pair
from kitlib.base.host import Host
from kitlib.checkup.examination import Remedy, Report, examine, unit
from kitlib.checkup.paces import Paces, Workload
from kitlib.checkup.trial import Held, Trial
from kitlib.feed.augment import Augment
from kitlib.handover.account import Account
from kitlib.session.clock import Clock
from kitlib.session.devices import Device
from kitlib.training import hardware
from kitlib.training.experiment import Experiment
from kitlib.training.recipes.recipe import Recipe
from kitlib.training.room import Room, first_model, measure_model
from kitlib.training.run import Run

SMALL_MODEL = "mobilenetv3_small_100.lamb_in1k"
LIGHT_AUGMENT = "augment = kit.Augment(scale=(0.6, 1.0), hflip=0.5)"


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
        self.unit = unit(self.config)
        account = Account(experiment.host, self.config.output_gb)
        model_bytes = measure_model(first_model(experiment, pretrained=False))
        room = Room(experiment, account, model_bytes, experiment.chosen_folds)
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
        trial = self._trial()
        with hardware.advising_on_batch_size(self.config, self.device):
            paces: dict[str, Any] = {**trial.loader_paces(self.unit), **trial.model_paces(5 * self.unit, self.clock)}
        return Paces(self.config.batch_size, **paces)

    def remedies(self, now: Paces) -> Iterator[Remedy]:
        config, cores = self.config, machine.cores()
        by_workers = {
            count: _with(now, self._trial(workers=count).loader_paces(self.unit / 3))
            for count in sorted({1, max(cores // 2, 1), cores, 2 * cores})
        }
        self.details["workers"] = {str(count): now.batch_size / then.loading.wall for count, then in by_workers.items()}
        best = min(by_workers, key=lambda count: by_workers[count].loading.wall)
        if best != (cores if config.workers is None else config.workers):
            yield Remedy("workers", f"workers={best}", lambda: by_workers[best])
        yield Remedy("augment", LIGHT_AUGMENT, lambda: self._lightly_augmented(now))

        height, width = (max(round(side * 0.7 / 16) * 16, 16) for side in pair(config.size))
        size = height if height == width else (height, width)
        changes = {"size": size, "freeze": 0.5, "model": SMALL_MODEL, "batch_size": 2 * config.batch_size}
        for name, value in changes.items():
            if value != getattr(config, name):
                measure = functools.partial(self._with_setting, now, name, value)
                yield Remedy(name, f"{name}={value!r}", measure, cost=2 if name == "batch_size" else 1)

    def _trial(self, **changes: Any) -> Trial:
        return Trial(self.experiment, self.held, self.device, **changes)

    def _lightly_augmented(self, now: Paces) -> Paces:
        trial = self._trial()
        trial.recipe = copy.copy(trial.recipe)
        trial.recipe.augment = Augment(scale=(0.6, 1.0), hflip=0.5)
        return _with(now, trial.loader_paces(self.unit))

    def _with_setting(self, now: Paces, name: str, value: Any) -> Paces:
        trial = self._trial(**{name: value})
        if name in ("size", "batch_size"):
            now = _with(now, {"batch_size": trial.settings.batch_size, **trial.loader_paces(self.unit / 2)})
        return _with(now, trial.model_paces(2 * self.unit, self.clock))


def _with(paces: Paces, changes: dict[str, Any]) -> Paces:
    return dataclasses.replace(paces, **changes)
