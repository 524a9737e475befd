"""From what the user wrote to places on this machine: the data, the output folder, and runs among Kaggle's inputs."""

import dataclasses
import os
import re
from pathlib import Path

from kitlib.base.checks import Location
from kitlib.config import Config, changed
from kitlib.data import layout
from kitlib.data.sample import write_sample
from kitlib.errors import UserError
from kitlib.kaggle import environment, inputs
from kitlib.report import say
from kitlib.training.continuing import attached_runs, furthest
from kitlib.training.job import Job
from kitlib.training.recipe import Recipe, chosen_text
from kitlib.training.run import Run

SAMPLE = "kitlib-sample"

_last_job: Job | None = None


def open_job(given: Config, anew: bool = False) -> Job:
    """For cells that only look at the data. Unless `anew`, they share one reading of it."""
    global _last_job
    config = resolved(given, quiet=not anew)
    last, _last_job = _last_job, Job(config, Recipe(chosen_text(config.recipe)))
    comparable = not hasattr(config.labels, "to_csv")  # a DataFrame may have been changed in place
    if last and not anew and comparable and repr(last.settings) == repr(config) and "data" in vars(last):
        _last_job.data = last.data
    return _last_job


def resolved(config: Config, quiet: bool = False) -> Config:
    """With a name, an output folder and data."""
    if not isinstance(config, Config):
        raise UserError(f"Expected settings, but got a {type(config).__name__}.\nPass kit.Config(data=..., out=...).")
    config = changed(config)  # fields may have been assigned since
    out = absolute(config.out or _runs_folder() / (config.name or "run"))
    from_folder = re.sub(r"[^\w .+-]", "_", out.resolve().name).lstrip(" .+-") or "run"
    name = config.name or (Run(out).name if (out / "settings.json").is_file() else from_folder)
    config = changed(config, name=name, out=out, data=config.data or inputs.find_data())
    if config.data is None:
        if not quiet:
            say("No data is set or attached, so this uses the built-in sample of digits: at 32 px, from scratch.")
        folder = environment.scratch() if environment.on_kaggle() else out.parent
        config = changed(config, data=folder / SAMPLE, pretrained=False, size=32)
    return located(config)


def located(config: Config) -> Config:
    """With paths that hold in any later session's working folder, and under either layout of Kaggle's inputs."""

    def whole(path: Location) -> Location:
        found = absolute(inputs.locate(path))
        return found if found.exists() else path  # else it may lie inside the data, or be a name

    fields = [field.name for field in dataclasses.fields(config) if field.metadata["kind"] in ("path", "table")]
    paths = {name: whole(value) for name in fields if isinstance(value := getattr(config, name), str)}
    paths |= {name: absolute(value) for name in ("out", "cache") if (value := getattr(config, name))}
    config = changed(config, **paths, external=[whole(path) for path in config.external or ()])
    if config.data and Path(config.data).name == SAMPLE:  # in every session, because scratch space does not last
        write_sample(Path(config.data))
    by_name = config.weights and not Path(config.weights).exists()
    if by_name and (named := [run for run in _known_runs() if run.name == config.weights]):
        return changed(config, weights=absolute(furthest(named).folder))
    return config


def absolute(path: Location) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def find_run(name: str | None = None) -> Run:
    """The run in the output folder or among the inputs, as of its furthest session."""
    runs = _known_runs()
    fitting = [run for run in runs if name in (None, run.name)]
    if len({run.name for run in fitting}) == 1:
        return furthest(fitting)
    listing = "".join(f"\n    {run.name!r}: {run.state}, step {run.status['step']:,}, in {run.folder}" for run in runs)
    if fitting:
        raise UserError(f"There are several runs:{listing}\nChoose one by its name.")
    raise UserError(
        f"No run{f' named {name!r}' if name else ''} is in {_runs_folder()} or among the inputs.{listing}\n"
        "Give its folder. On Kaggle, choose Add Input > Your Work, and attach the notebook that trained it."
    )


def chosen_run(run: Run | Location | None) -> Run:
    """From a folder, a name, or nothing."""
    if isinstance(run, Run):
        return run
    if run is None:
        return find_run()
    if not isinstance(run, (str, os.PathLike)):
        raise UserError(f"Expected a run, but got a {type(run).__name__}.\nPass a run, its folder or its name.")
    folder = inputs.locate(os.path.expanduser(run))
    return Run(folder) if folder.exists() or len(folder.parts) > 1 else find_run(str(run))


def every_run() -> list[Run]:
    """On Kaggle, the furthest session of each run that has trained. Elsewhere, the only run."""
    sessions: dict[str, list[Run]] = {}
    for run in _known_runs() if environment.on_kaggle() else ():
        if run.has_trained():
            sessions.setdefault(run.read("settings")["run_id"], []).append(run)
    return [furthest(same) for same in sessions.values()] or [find_run()]


def sample_beside(test: Path, training: Location | None) -> Path | None:
    """The sample submission of the `training` data, else the one that lies with test data."""
    folders = [layout.start(training, "data")[0]] if training and Path(training).exists() else []
    if "test" in test.name.lower():  # other pictures are not the sample's
        folders += [test, test.parent, layout.start(test, "test")[0]]
    return next(filter(None, (layout.find_sample(folder) for folder in folders if folder.is_dir())), None)


def _known_runs() -> list[Run]:
    return [Run(path.parent) for path in sorted(_runs_folder().glob("*/settings.json"))] + attached_runs()


def _runs_folder() -> Path:
    return environment.working() if environment.on_kaggle() else Path("runs")
