"""`kit.doctor`: the examination, on this host, and apart from the notebook where that must stay alive."""

import contextlib
import io
import random
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from kitlib.api.places import foreseen, open_experiment
from kitlib.api.train import release_last_error
from kitlib.base.errors import UserError
from kitlib.base.report import say, warn
from kitlib.config import Config, changed
from kitlib.host.current import current_host
from kitlib.host.local import Host
from kitlib.runs.store import attached_runs
from kitlib.session import devices
from kitlib.session.clock import Clock, start_clock
from kitlib.training import hardware
from kitlib.training.diff import open_run, trains_further
from kitlib.training.doctor import Doctor, Report, describe, examine_own
from kitlib.training.experiment import Experiment
from kitlib.training.launcher import Failed, work_apart
from kitlib.training.recipe import Recipe
from kitlib.training.run import Run

MOST_HOURS = 0.5


def doctor(config: Config | None = None, *, loader: Any = None, model: torch.nn.Module | None = None) -> dict[str, Any]:
    """Time a few steps, and say how long the run will take and what would make it faster. Returns the figures.

    config: the settings of the run to time. Nothing of the run is changed. A finished one is not timed, and gives {}.
    loader: a DataLoader of your own, to time together with `model` instead.
    model: a torch module of your own. Its weights stay as they are.

    Example: checkup = kit.doctor(config)
    """
    config = config or Config()
    if (loader is None) != (model is None):
        raise UserError("The doctor compares a loader with a model.\nPass both, or only the settings.")
    release_last_error()
    with _random_state_kept(), hardware.flags_restored():
        report = _examine_run(config, current_host()) if model is None else examine_own(loader, model, config)
    if report:
        say(describe(report))
    return report


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def _examine_run(config: Config, host: Host) -> Report:
    if config.probe:
        say("A probe passes over the images once and takes no training steps, so the doctor has nothing to time.")
        return {}
    chosen = foreseen(config, host)
    name = chosen.config.name
    if chosen.run and not trains_further(chosen.run, chosen.config):
        say(f"The run {name!r} has nothing left to train, so the doctor has nothing to time.")
        return {}
    if host.unattended and any(run.name == name and run.has_trained() for run in attached_runs(host, name)):
        say("This run has begun, so the doctor spends no more of its time.")
        return {}
    if config.epochs:
        devices.resolve(config.device)  # a run that cannot have its device stops before any work
    else:
        config = hardware.without_absent_device(config)
    experiment = open_experiment(config, host)
    experiment.recipe.warn_of_misspelt_hooks()
    session = start_clock(host, min(config.hours, host.hours), config.margin_minutes)
    hours = min(config.hours / 2, MOST_HOURS)
    if host.unattended:  # elsewhere the kernel may be old, and the training still to come in a new one
        hours = min(hours, session.left() / 3600 / 2)
    if hours <= 0:
        say("This session has no time left for the doctor.")
        return {}
    clock = Clock(hours, 0, Clock.now())
    count = hardware.process_count(experiment.settings)
    with tempfile.TemporaryDirectory(prefix="kitlib-") as folder:
        settings = changed(
            experiment.settings, out=folder, name="doctor", resume="never", cache=experiment.cache_folder
        )
        with contextlib.redirect_stdout(io.StringIO()):
            open_run(settings, experiment.recipe.text)
        run = Run(folder, host)
        if count == 1 and not host.trains_apart:
            device = hardware.device_for(run.config)
            inside = Experiment(run.config, Recipe(run.recipe), host, run)
            inside.data = experiment.data
            return list(Doctor(inside, device, clock).reports())[-1]
        try:  # apart from the notebook, which must stay alive and must leave the TPU free
            work_apart(Doctor.__module__, run, clock, count)
        except (Failed, UserError) as error:
            if not (host.unattended or run.has("report")):
                raise
            warn(f"The doctor could not finish: {error}")
        return run.read("report") if run.has("report") else {}
