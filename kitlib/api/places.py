"""From what the user wrote to places on this machine: the data, the run's folder, and other runs."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.report import say
from kitlib.config import Config, as_given, changed
from kitlib.data.digits import write_practice_data
from kitlib.data.image_table import ImageTable
from kitlib.host.current import current_host
from kitlib.host.local import Host
from kitlib.host.status import PRACTICE_DATA
from kitlib.runs.store import RunFolder, attached_runs, each_once, furthest, known_runs, runs_folder, runs_in
from kitlib.training.experiment import Experiment, read_data
from kitlib.training.recipe import Recipe, chosen_text
from kitlib.training.run import Run

PATHS = [field.name for field in dataclasses.fields(Config) if field.metadata["kind"] in ("path", "table")]


def open_experiment(config: Config, host: Host, anew: bool = False) -> Experiment:
    """For cells that only look at the data. Unless `anew`, they share one reading of it."""
    if anew:
        _data_of.cache_clear()
    return experiment_of(resolved(config, host, quiet=not anew), host)


def experiment_of(config: Config, host: Host) -> Experiment:
    """Of settings that are resolved."""
    experiment = Experiment(config, Recipe(chosen_text(config.recipe)), host)
    tables = config.labels, *(config.external or ())
    if not any(hasattr(table, "to_csv") for table in tables):  # a DataFrame may have been changed in place
        with experiment.keeping_indexes():
            experiment.data = _data_of(json.dumps(as_given(config)), experiment.recipe.text)
    return experiment


@functools.lru_cache(maxsize=1)
def _data_of(settings: str, recipe: str) -> ImageTable:
    return read_data(Config(**json.loads(settings)), recipe=Recipe(recipe))


def resolved(config: Config, host: Host, quiet: bool = False) -> Config:
    """With a name, an output folder and data."""
    if not isinstance(config, Config):
        raise UserError(f"Expected settings, but got a {type(config).__name__}.\nPass kit.Config(data=..., out=...).")
    config = changed(config)  # fields may have been assigned since
    out = absolute(config.out or runs_folder(host) / (config.name or "run"))
    name = config.name or _name_of(out)
    found: dict[str, Any] = {"name": name, "out": out, "data": config.data or host.data()}
    if found["data"] is None:
        _require_no_earlier_data(name, out, host)
        if not quiet:
            say("No data is set or attached, so this uses the built-in sample of digits: at 32 px, from scratch.")
        folder = host.scratch() if host.output else out.parent
        found |= {"data": folder / PRACTICE_DATA, "pretrained": False, "size": 32}
    return located(changed(config, **found), host)


def _name_of(out: Path) -> str:
    if RunFolder(out).exists():
        return RunFolder(out).name
    return re.sub(r"[^\w .+-]", "_", out.resolve().name).lstrip(" .+-") or "run"


def located(config: Config, host: Host) -> Config:
    """With paths that hold in any later session's working folder, and under either layout of Kaggle's inputs."""

    def whole(path: Location) -> Location:
        found = absolute(host.locate(Path(path)))
        return found if found.exists() else path  # else it may lie inside the data, or be a name

    given = {name: getattr(config, name) for name in PATHS}
    paths = {name: whole(path) for name, path in given.items() if isinstance(path, str)}
    paths |= {name: absolute(given[name]) for name in ("out", "cache") if given[name]}
    if config.data and Path(config.data).name == PRACTICE_DATA:  # in every session, because scratch space does not last
        write_practice_data(Path(paths["data"]))
    if config.weights and not (Path(paths["weights"]).is_file() or RunFolder(paths["weights"]).exists()):
        named = [run for run in known_runs(host) if run.name == config.weights]
        if named:
            paths["weights"] = absolute(furthest(named).folder)
    external = [whole(path) if isinstance(path, str) else path for path in config.external or ()]
    return changed(config, **paths, external=external)


def relocated(stored: Config, host: Host) -> Config:
    """A run's settings, with data that is no longer where it was looked for in the only input that holds data.

    Its slug may have changed, or the run may come from another machine. Training compares the data itself.
    """
    old = Path(stored.data or "")
    if not host.output or old.name == PRACTICE_DATA or host.locate(old).exists():
        return stored
    mount = host.data()
    if mount is None:
        raise _detached(stored.name, old)

    def moved(path: Any) -> Any:
        """The longest end of the path that the input holds."""
        if not (isinstance(path, str) and os.path.isabs(path)) or host.locate(Path(path)).exists():
            return path
        ends = (mount.joinpath(*Path(path).parts[cut:]) for cut in range(1, len(Path(path).parts)))
        return next((end for end in ends if end.exists()), mount if path == stored.data else path)

    paths = {name: moved(getattr(stored, name)) for name in ("data", "labels", "images", "test", "sample")}
    say(f"{old} is not here, so this tries {paths['data']}, the only data that is attached.")
    cache = stored.cache if stored.cache and host.keeps(Path(stored.cache)) else None
    return changed(stored, **paths, external=[moved(path) for path in stored.external or ()], cache=cache)


def _require_no_earlier_data(name: str, out: Path, host: Host) -> None:
    """A run that began on real data must not be compared with the built-in sample."""
    here = [RunFolder(out)] if RunFolder(out).exists() else []
    for run in here + attached_runs(host, name):
        if run.name == name and run.has_trained():
            data = Path(Run(run.folder).config.data or "")
            if data.name != PRACTICE_DATA:
                raise _detached(name, data)


def _detached(name: str | None, data: Path) -> UserError:
    return UserError(
        f"The run {name!r} trains on {data}, and no data is attached or set now.\n"
        "Add that input again (on Kaggle: Add Input), or give its place as `data`."
    )


def absolute(path: Location) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def find_run(name: str | None = None) -> Run:
    """A run in the output folder or among the inputs, as of its furthest session.

    name: the run's name. None takes the only run, or the only one that the last session worked on, or of several the
        only one that is unfinished.

    Example: run = kit.find_run("first")
    """
    host = current_host()
    runs = known_runs(host)
    fitting = [run for run in runs if run.name == name] if name else _likeliest(runs)
    if len({run.name for run in fitting}) == 1:
        return Run(furthest(fitting).folder, host)
    listing = "".join(f"\n    {run.name!r}: {run.standing()}, in {run.folder}" for run in runs)
    if fitting:
        example = f"kit.find_run({fitting[0].name!r})"
        raise UserError(f"There are several runs:{listing}\nChoose one by its name, as in {example}.")
    raise UserError(
        f"No run{f' named {name!r}' if name else ''} is in {runs_folder(host)} or among the inputs.{listing}\n"
        "Give its folder. On Kaggle, choose Add Input > Your Work, and attach the notebook that trained it."
    )


def chosen_run(run: Run | Location | None, host: Host) -> Run:
    """From a folder, a name, or nothing."""
    if isinstance(run, Run):
        return run
    if run is None:
        return find_run()
    if not isinstance(run, (str, os.PathLike)):
        raise UserError(f"Expected a run, but got a {type(run).__name__}.\nPass a run, its folder or its name.")
    folder = host.locate(Path(run).expanduser())
    is_a_path = len(folder.parts) != 1 or folder.name == ".."
    # A folder that merely has a run's name, as the data's may, does not hide that run.
    return Run(folder, host) if is_a_path or RunFolder(folder).exists() else find_run(str(run))


def runs_at(given: Any, host: Host) -> list[Run]:
    """From a run, its name or folder, a folder of runs, or a list of those. None is all that are here or attached."""
    if "folder" in getattr(given, "columns", ()):  # the table of kit.compare
        given = given["folder"]
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list({run.folder.resolve(): run for part in given for run in runs_at(part, host)}.values())
    folder = absolute(host.locate(Path(given))) if isinstance(given, (str, os.PathLike)) else None
    if given is None or folder == absolute(runs_folder(host)):
        copies = known_runs(host)
    else:
        copies = runs_in(folder) if folder else []
    if copies:
        return [Run(run.folder, host) for run in each_once(copies)]
    return [find_run() if folder == absolute(runs_folder(host)) else chosen_run(given, host)]


def _likeliest(runs: list[RunFolder]) -> list[RunFolder]:
    """Not those that a session only carried forward beside its own. Of several, the only one that could go on."""
    worked_on = {run.name for run in runs if not run.carried}
    runs = [run for run in runs if run.name in worked_on] or runs
    latest = {run.name: run for run in sorted(runs, key=lambda run: run.progress)}
    # One that failed before it trained was a mistake in the settings.
    unfinished = [
        name for name, run in latest.items() if run.state == "paused" or (run.has_trained() and run.state != "finished")
    ]
    return [run for run in runs if run.name in unfinished] if len(unfinished) == 1 else runs
