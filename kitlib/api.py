"""train, resume and predict: where the settings meet Kaggle's inputs, and where a failure becomes a record."""

import contextlib
import dataclasses
import os
import shutil
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from kitlib.config import Config, Location, changed
from kitlib.data import reader
from kitlib.data.dataset import Dataset
from kitlib.data.sample import write_sample
from kitlib.errors import UserError
from kitlib.files import locked, write_whole
from kitlib.kaggle import environment, inputs
from kitlib.report import say, warn
from kitlib.training import devices, launch
from kitlib.training.checkpoint import Checkpoints, Damaged
from kitlib.training.clock import Clock
from kitlib.training.continuing import attached_runs, furthest, open_run
from kitlib.training.job import CACHES, Job
from kitlib.training.recipe import Recipe, chosen_text, default_text, difference
from kitlib.training.run import Run
from kitlib.training.session import start_clock

_job: Job | None = None  # cells that look at the data share one reading of it


def inspect(config: Config) -> Dataset:
    """Print what was understood of the data."""
    global _job
    _job = None
    job = open_job(config, quiet=False)
    say(job.describe())
    return job.data


def open_job(given: Config | Run, quiet: bool = True) -> Job:
    """For looking only: it builds no cache and writes no run."""
    global _job
    if isinstance(given, Run):
        return Job(_located(given.config), given.load_recipe(), given)
    config, recipe = _resolved(given, quiet), Recipe(chosen_text(given.recipe))
    job = Job(config, recipe)
    if _job and not hasattr(config.labels, "to_csv") and repr(_job.settings) == repr(config) and "data" in vars(_job):
        job.data = _job.data
    _job = job
    return job


def train(config: Config) -> Run:
    """Start the run, or go on with it, until it is finished or this session's time is nearly up."""
    return _session(_resolved(config, quiet=False), chosen_text(config.recipe))


def resume(run: Run | Location | None = None, out: Location | None = None, **settings: Any) -> Run:
    """Go on with a run's own settings and recipe. With `out`, or among Kaggle's inputs, its folder is only read."""
    source = _run(run)
    old = source.config
    if out is None:
        attached = environment.on_kaggle() and not source.folder.resolve().is_relative_to(environment.working())
        out = environment.working() / source.name if attached else source.folder
    this_session = {"out": out, "resume": "require", "session_steps": None, "accept_edits": False, "recipe": None}
    if old.labels == str(source.folder / "labels.csv"):
        this_session["labels"] = Path(out, "labels.csv")  # the copy, which stays when the source is gone
    config = _located(changed(old, **{**this_session, **_machine(old), **settings}))
    text = (chosen_text(config.recipe) if config.recipe or config.accept_edits else None) or source.recipe
    _show_recipe(source)
    return _session(config, text, source)


def find_run(name: str | None = None) -> Run:
    """The run in the output folder or among the inputs, as of its furthest session."""
    local = [Run(path.parent) for path in sorted(_runs_folder().glob("*/settings.json"))]
    runs = local + attached_runs()
    names = sorted({run.name for run in runs})
    if name in names or (name is None and len(names) == 1):
        return furthest([run for run in runs if run.name == (name or names[0])])
    listing = "".join(f"\n    {run.name!r}: {run.state}, step {run.status['step']:,}, in {run.folder}" for run in runs)
    if name is None and runs:
        raise UserError(f"There are several runs:{listing}\nChoose one by its name.")
    raise UserError(
        f"No run{f' named {name!r}' if name else ''} is in {_runs_folder()} or among the inputs.{listing}\n"
        "On Kaggle, choose Add Input > Your Work, and attach the notebook that trained it."
    )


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
    """Average the folds of one run or several (by default all that are attached), and write `out`."""
    from kitlib.training import prediction  # it imports timm, which a process that only supervises can do without

    if weights not in ("best", "last"):
        raise UserError(f'weights={weights!r} is not known.\nUse "best" or "last".')
    if Path(out).is_dir():
        raise UserError(f"out={os.fspath(out)!r} is a folder.\nGive a file, such as submission.csv.")
    if runs is None:
        sessions: dict[str, list[Run]] = {}
        for run in attached_runs():
            sessions.setdefault(run.read("settings")["run_id"], []).append(run)
        runs = [furthest(same) for same in sessions.values()] or [find_run()]
    chosen = [_run(run) for run in ([runs] if isinstance(runs, (Run, str, os.PathLike)) else runs)]
    for run in chosen:
        _show_recipe(run)
        if run.state != "finished":
            warn(f"The run {run.name!r} is {run.state}, not finished. It predicts with what it has so far.")
    config = _located(chosen[0].config)
    config = changed(config, device=device, precision="auto", compile=False, tta=config.tta if tta is None else tta)
    path = inputs.locate(data or config.test or config.data or "")
    places = (path, path.parent) if "test" in path.name.lower() else (path,)  # other pictures are not the sample's
    beside = [folder / "sample_submission.csv" for folder in places]
    sample = inputs.locate(sample) if sample else next(filter(Path.is_file, beside), None)
    sample = sample or (config.sample if data is None else None)
    test = reader.read_test(path, chosen[0].schema, Path(sample) if sample else None, config.images)
    prediction.submit(chosen, test, Path(out), sample or test.sample, devices.select(config), which=weights)
    return pd.read_csv(out, converters={0: str}, keep_default_na=False)


def _session(config: Config, text: str | None, source: Run | None = None) -> Run:
    clock, out = start_clock(config), Path(config.out or "")
    processes = process_count(config)
    devices.join()
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context(locked(out)) if os.environ.get("RANK", "0") == "0" else None
        before = devices.on_first(lambda: _begin(config, text, source))
        run = Run(out)
        step = run.status["step"]
        try:
            with clock.listening():
                if devices.on_first(lambda: _out_of_time(run, clock)):
                    pass
                elif processes > 1 or environment.saved_version():
                    launch.supervise("kitlib.training.engine", out, clock, processes, lock)
                else:
                    from kitlib.training import engine

                    engine.work(out, clock)
        except BaseException as error:
            if lock is not None:
                with contextlib.suppress(UserError, OSError):  # on a full disk the first error is the one to show
                    _record_failure(run, error, before if run.status["step"] == step else {})
            if not (isinstance(error, Exception) and environment.saved_version() and _has_checkpoint(run)):
                raise
            warn(f"\n{'!' * 80}\nTRAINING FAILED. The notebook goes on only so that its output is kept.\n{'!' * 80}")
        if environment.on_kaggle() and run.state == "finished" and (out / "submission.csv").is_file():
            with contextlib.suppress(shutil.SameFileError):
                shutil.copyfile(out / "submission.csv", environment.working() / "submission.csv")  # where Kaggle looks
    say(run.summary())
    return run


def _out_of_time(run: Run, clock: Clock) -> bool:
    if late := clock.left() <= 0:
        run.note(
            state="paused", reason="`hours` counts from the kernel's start and is used up: restart it, or raise `hours`"
        )
    return late


def _record_failure(run: Run, error: BaseException, before: dict[Path, bytes]) -> None:
    """A session that got nowhere leaves the run's settings as it found them, and its output still holds the cache."""
    for path, content in before.items():
        write_whole(path, content)
    if isinstance(error, KeyboardInterrupt):
        return run.note(state="paused", reason="it was interrupted twice")
    run.note(
        state="failed", error=str(error) if isinstance(error, (UserError, launch.Failed)) else traceback.format_exc()
    )
    cache = Path(run.status.get("cache") or "")
    if environment.saved_version() and cache.parent.name == CACHES:
        copy = run.folder.parent / CACHES / cache.name
        for attached in (folder / cache.name for folder in inputs.find_caches()):
            if attached.is_dir() and not copy.exists():
                copy.mkdir(parents=True)
                for path in attached.iterdir():
                    shutil.copyfile(path, copy / path.name)


def _begin(config: Config, text: str | None, source: Run | None) -> dict[Path, bytes]:
    before = open_run(config, text, source)
    run = Run(config.out or "")
    status = run.status
    run.note(state="running", error=None, reason=None, sessions=status["sessions"] + 1)
    if devices.resolve(config.device) == "cpu" and config.epochs:
        if config.device == "cpu" and torch.cuda.is_available():
            warn('This machine has a GPU, but device="cpu" leaves it idle.')
        elif config.device == "auto" and (environment.on_kaggle() or status.get("device", "cpu") != "cpu"):
            warn(
                "The accelerator is off, so this trains on the CPU, many times slower.\n"
                f"{devices.CLICKS.format('GPU T4 x2')}"
            )
    if environment.interactive():
        warn("An interactive session ends when idle and cannot be attached. For long training, use Save & Run All.")
    return before


def process_count(config: Config) -> int:
    """How many processes to start. Under torchrun they are there already."""
    kind = devices.resolve(config.device)
    if "WORLD_SIZE" in os.environ:
        return 1
    return config.processes or (torch.cuda.device_count() if kind == "cuda" else 1)


def _has_checkpoint(run: Run) -> bool:
    for index in run.folds_with("checkpoint-*.ckpt"):
        with contextlib.suppress(Damaged):
            return Checkpoints(run.folder / f"fold{index}").latest() is not None
    return False


def _machine(old: Config) -> dict[str, Any]:
    """What a resumed run takes from this session's machine rather than from the last one's."""
    found = devices.resolve("auto")
    moved = not devices.available(old.device) and found != "cpu"
    changes: dict[str, Any] = {"device": found, "precision": "auto"} if moved else {}
    if found != "cpu" and old.device != "cpu":
        changes["processes"] = None
    # A limit on Kaggle may be a competition's rule, which holds for every session.
    return {**changes, "hours": old.hours if environment.on_kaggle() else Config().hours}


def _show_recipe(run: Run) -> None:
    """A saved recipe is code, so it is shown before it runs."""
    for name in ("recipe_defaults.py", "recipe.py"):
        if difference(default_text(), text := run.text(name)):
            say(f"{run.folder / name} is about to run:\n\n{text.strip()}\n")


def _run(run: Run | Location | None) -> Run:
    """From a folder, a name, or nothing."""
    if isinstance(run, Run):
        return run
    folder = inputs.locate(run) if run is not None else None
    return Run(folder) if folder and (folder.exists() or len(folder.parts) > 1) else find_run(str(run) if run else None)


def _runs_folder() -> Path:
    return environment.working() if environment.on_kaggle() else Path("runs")


def _resolved(config: Config, quiet: bool) -> Config:
    """With a name, an output folder and data."""
    if not isinstance(config, Config):
        raise UserError(f"Expected settings, but got a {type(config).__name__}.\nPass kit.Config(data=..., out=...).")
    config = changed(config)  # fields may have been assigned since
    out = Path(config.out or _runs_folder() / (config.name or "run"))
    name = config.name or (Run(out).name if (out / "settings.json").is_file() else _name_of(out))
    config = changed(config, name=name, out=out, data=config.data or inputs.find_data())
    if config.data is None:
        if not quiet:
            say("No data is set or attached, so this uses the built-in sample of digits: at 32 px, from scratch.")
        sample = write_sample((environment.scratch() if environment.on_kaggle() else out.parent) / "kitlib-sample")
        config = changed(config, data=sample, pretrained=False, size=32)
    return _located(config)


def _name_of(out: Path) -> str:
    return (
        "".join(letter if letter.isalnum() or letter in " .+-" else "_" for letter in out.resolve().name).lstrip(" .+-")
        or "run"
    )


def _located(config: Config) -> Config:
    """With paths that hold in any later session's working folder, and under either layout of Kaggle's inputs."""

    def whole(path: Location) -> Location:
        found = inputs.locate(path)
        return os.path.abspath(found) if found.exists() else path  # else it may lie inside the data, or be a name

    fields = [field.name for field in dataclasses.fields(config) if field.metadata["kind"] in ("path", "table")]
    paths = {name: whole(value) for name in fields if isinstance(value := getattr(config, name), str)}
    paths |= {name: os.path.abspath(value) for name in ("out", "cache") if (value := getattr(config, name))}
    config = changed(config, **paths, external=[whole(path) for path in config.external or ()])
    if Path(config.data or "").name == "kitlib-sample":  # scratch space does not last
        write_sample(Path(config.data or ""))
    for run in attached_runs() if config.weights and not Path(config.weights).exists() else ():
        if run.name == config.weights:
            return changed(config, weights=run.folder)
    return config
