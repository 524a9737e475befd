"""inspect, train, resume and predict, and the guard around a session that turns a failure into a record."""

import contextlib
import gc
import shutil
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from kitlib.api import hosting
from kitlib.api.locating import absolute, chosen_run, every_run, located, open_experiment, resolved, sample_beside
from kitlib.base import ranks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import locked, write_whole
from kitlib.base.host import Host
from kitlib.base.report import say, shout, warn
from kitlib.config import Config, changed
from kitlib.feed.dataset import Dataset
from kitlib.readers import testset
from kitlib.session import devices, processes
from kitlib.session.checkpoint import Checkpoints, Damaged
from kitlib.session.clock import Clock
from kitlib.training import hardware, launch
from kitlib.training.continuing import open_run
from kitlib.training.experiment import CACHES
from kitlib.training.recipe import chosen_text, default_text, difference
from kitlib.training.run import Run


def inspect(config: Config) -> Dataset:
    """Print what was understood of the data."""
    experiment = open_experiment(config, hosting.current(), anew=True)
    say(experiment.describe())
    return experiment.data


def train(config: Config) -> Run:
    """Start the run, or go on with it, until it is finished or this session's time is nearly up."""
    host = hosting.current()
    config = resolved(config, host)
    return _session(config, chosen_text(config.recipe), host)


def resume(run: Run | Location | None = None, out: Location | None = None, **settings: Any) -> Run:
    """Go on with a run's own settings and recipe. With `out`, or among Kaggle's inputs, its folder is only read."""
    host = hosting.current()
    source = chosen_run(run, host)
    old = source.config
    if out is None:
        out = host.output / source.name if host.output and not host.keeps(source.folder) else source.folder
    this_session = {"out": out, "resume": "require", "session_steps": None, "accept_edits": False, "recipe": None}
    if old.labels == str(source.folder / "labels.csv"):
        this_session["labels"] = absolute(out) / "labels.csv"  # the copy, which stays when the source is gone
    config = located(changed(old, **{**this_session, **_machine(old, host), **settings}), host)
    text = (chosen_text(config.recipe) if config.recipe or config.accept_edits else None) or source.recipe
    _show_recipe(source)
    return _session(config, text, host, source)


def predict(
    runs: Run | Location | Sequence[Run | Location] | None = None,
    data: Location | None = None,
    out: Location = "submission.csv",
    sample: Location | None = None,
    *,
    weights: str = "best",
    tta: int | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Average the folds of one run or several (on Kaggle by default all that are attached or made), and write `out`."""
    from kitlib.training import prediction  # it imports timm, which a process that only supervises can do without

    if weights not in ("best", "last"):
        raise UserError(f'weights={weights!r} is not known.\nUse "best" or "last".')
    if (out := Path(out).expanduser()).is_dir():
        raise UserError(f"out={str(out)!r} is a folder.\nGive a file, such as submission.csv.")
    host = hosting.current()
    chosen = _runs_to_average(runs, host)
    config = located(chosen[0].config, host)
    precision = "fp32" if config.precision == "fp32" else "auto"  # a run that asked for fp32 may overflow in less
    config = changed(config, device=device, precision=precision, compile=False, tta=config.tta if tta is None else tta)
    _warn_of_an_idle_accelerator(config, "predicts", bool(host.output))
    path = host.locate(Path(data or config.test or config.data or "").expanduser())
    if sample:
        sample = host.locate(Path(sample))
    elif data:
        sample = sample_beside(path, None)
    else:  # the one that training followed
        sample = config.sample or sample_beside(path, config.data)
    test = testset.read_test(path, chosen[0].schema, sample, config.images)
    for problem in test.problems:
        warn(f"Test data: {problem}")
    with hardware.flags_restored():
        prediction.submit(chosen, test, out, test.sample, config, hardware.device_for(config, chosen), which=weights)
    return pd.read_csv(out, converters={0: str}, keep_default_na=False)


def release_last_error() -> None:
    """A notebook keeps its last error for the debugger, and with it the failed loop's model on the device."""
    if error := getattr(sys, "last_value", None):
        while error:
            traceback.clear_frames(error.__traceback__)
            for frame, _ in traceback.walk_tb(error.__traceback__):
                frame.f_locals  # noqa: B018  (before Python 3.13, only this refreshes a frame's copy of its names)
            error = error.__context__
        gc.collect()


@hardware.flags_restored()
def _session(config: Config, text: str | None, host: Host, source: Run | None = None) -> Run:
    release_last_error()
    clock, out = (
        hosting.start_clock(host, config.hours, config.margin_minutes, config.session_steps),
        Path(config.out or ""),
    )
    count = hardware.process_count(config)
    processes.join()
    with locked(out) if ranks.is_first() else contextlib.nullcontext() as lock:
        before = processes.on_first(lambda: _begin(config, text, host, source))
        run = Run(out, host)
        step = run.status["step"]
        try:
            with clock.listening():
                _work(run, clock, count, lock)
        except BaseException as error:
            if lock is not None:
                with contextlib.suppress(UserError, OSError):  # on a full disk the first error is the one to show
                    _record_failure(run, error, before if run.status["step"] == step else {})
            if not (isinstance(error, Exception) and host.unattended and _has_checkpoint(run)):
                raise
            shout("TRAINING FAILED. The notebook goes on only so that its output is kept.")
        if host.output and run.state == "finished" and (out / "submission.csv").is_file():
            with contextlib.suppress(shutil.SameFileError):
                shutil.copyfile(out / "submission.csv", host.output / "submission.csv")  # where Kaggle looks
    say(run.summary())
    return run


def _begin(config: Config, text: str | None, host: Host, source: Run | None) -> dict[Path, bytes]:
    """Returns the files to put back if this session gets nowhere."""
    before = open_run(config, text, host, source)
    run = Run(config.out or "", host)
    status = run.status
    # A typo leaves a finished run finished. In a saved version, though, the status is all that tells of a failure.
    if status["state"] == "finished" and not host.unattended:
        before[run.folder / "status.json"] = (run.folder / "status.json").read_bytes()
    run.note(state="running", error=None, reason=None, sessions=status["sessions"] + 1)
    if config.epochs:
        _warn_of_an_idle_accelerator(config, "trains", bool(host.output) or status.get("device", "cpu") != "cpu")
    if host.interactive:
        warn("An interactive session ends when idle and cannot be attached. For long training, use Save & Run All.")
    return before


def _work(run: Run, clock: Clock, count: int, lock: int | None) -> None:
    if processes.on_first(lambda: clock.left() <= 0):
        reason = "`hours` counts from the kernel's start and is used up: restart it, or raise `hours`"
        processes.on_first(lambda: run.note(state="paused", reason=reason))
    elif count > 1 or run.host.unattended:
        hardware.give_back_memory()
        launch.supervise("kitlib.training.trainer", run.folder, clock, run.host, count, lock)
    else:
        from kitlib.training import trainer

        trainer.work(run.folder, clock, run.host)


def _record_failure(run: Run, error: BaseException, before: dict[Path, bytes]) -> None:
    if isinstance(error, KeyboardInterrupt):
        run.note(state="paused", reason="it was interrupted twice")
    else:
        worded = isinstance(error, (UserError, launch.Failed))
        run.note(state="failed", error=str(error) if worded else traceback.format_exc())
    for path, content in before.items():
        write_whole(path, content)
    if run.host.unattended:
        _hand_on_cache(run)


def _hand_on_cache(run: Run) -> None:
    """This version will hide the one before, also if it failed before it had copied that one's cache."""
    cache = Path(run.status.get("cache") or "")
    copy = run.folder.parent / CACHES / cache.name
    for folder in run.host.caches() if cache.parent.name == CACHES else ():
        if (folder / cache.name).is_dir() and not copy.exists():
            copy.mkdir(parents=True)
            for path in (folder / cache.name).iterdir():
                shutil.copyfile(path, copy / path.name)


def _has_checkpoint(run: Run) -> bool:
    for index in run.folds_with("checkpoint-*.ckpt"):
        with contextlib.suppress(Damaged):
            return Checkpoints(run.folder / f"fold{index}").latest() is not None
    return False


def _warn_of_an_idle_accelerator(config: Config, does: str, expected: bool) -> None:
    if config.device == "cpu" and torch.cuda.is_available():
        warn('This machine has a GPU, but device="cpu" leaves it idle.')
    elif config.device == "auto" and devices.resolve("auto") == "cpu" and expected:
        clicks = devices.CLICKS.format("GPU T4 x2")
        warn(f"The accelerator is off, so this {does} on the CPU, many times slower.\n{clicks}")


def _machine(old: Config, host: Host) -> dict[str, Any]:
    """What a resumed run takes from this session's machine rather than from the last one's."""
    found = devices.resolve("auto")
    moved = not devices.available(old.device) and found != "cpu"
    changes: dict[str, Any] = {"device": found, "precision": "auto"} if moved else {}
    if found != "cpu" and old.device != "cpu":
        changes["processes"] = None
    # A limit on Kaggle may be a competition's rule, which holds for every session.
    return {**changes, "hours": old.hours if host.output else Config().hours}


def _runs_to_average(runs: Any, host: Host) -> list[Run]:
    several = isinstance(runs, Iterable) and not isinstance(runs, str)
    chosen = every_run(host) if runs is None else [chosen_run(run, host) for run in (runs if several else [runs])]
    if not chosen:
        raise UserError("The list of runs is empty.\nName at least one, or leave `runs` out.")
    for run in chosen:
        if not run.has_trained() and not run.folds_with("*.safetensors"):
            raise UserError(f"The run in {run.folder} has not trained yet.\nResume it until a fold has finished.")
        _show_recipe(run)
        if run.state != "finished":
            warn(f"The run {run.name!r} is {run.state}, not finished. It predicts with what it has so far.")
    return chosen


def _show_recipe(run: Run) -> None:
    """A saved recipe is code, so it is shown before it runs."""
    for name in ("recipe_defaults.py", "recipe.py"):
        if difference(default_text(), text := run.text(name)):
            say(f"{run.folder / name} is about to run:\n\n{text.strip()}\n")
