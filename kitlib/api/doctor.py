"""`kit.doctor`: the examination, on this host, and apart from the notebook where that must stay alive."""

import contextlib
import io
import tempfile
from typing import Any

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
from kitlib.training.doctor import Report, describe, examine_own, work
from kitlib.training.launcher import Failed, work_apart
from kitlib.training.run import Run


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
    with hardware.flags_restored():
        report = _examine_run(config, current_host()) if model is None else examine_own(loader, model, config)
    if report:
        say(describe(report))
    return report


def _examine_run(config: Config, host: Host) -> Report:
    chosen = foreseen(config, host)
    name = chosen.config.name
    finished = chosen.run and not trains_further(chosen.run, chosen.config)
    begun = host.unattended and any(run.name == name and run.has_trained() for run in attached_runs(host, name))
    if finished or begun or config.probe:
        say("The doctor has nothing to time: this run is finished, has begun in a saved version, or is a probe.")
        return {}
    if config.epochs:
        devices.resolve(config.device)  # a run that cannot have its device stops before any work
    else:
        config = hardware.without_absent_device(config)
    experiment = open_experiment(config, host)
    session = start_clock(host, min(config.hours, host.hours), config.margin_minutes)
    hours = min(config.hours / 2, 0.5)
    if host.unattended:  # elsewhere the kernel may be old, and the training still to come in a new one
        hours = min(hours, session.left() / 3600 / 2)
    if hours <= 0:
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
            work(run.folder, clock, host)
        else:  # apart from the notebook, which must stay alive and must leave the TPU free
            try:
                work_apart(work.__module__, run, clock, count)
            except (Failed, UserError) as error:
                if not (host.unattended or run.has("report")):
                    raise
                warn(f"The doctor could not finish: {error}")
        return run.read("report") if run.has("report") else {}
