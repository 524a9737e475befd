"""From what the user wrote to places on this machine: the data, the output folder, and runs among Kaggle's inputs."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kitlib.api import hosting
from kitlib.base import status
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.host import Host
from kitlib.base.report import say, warn
from kitlib.base.status import PRACTICE_DATA
from kitlib.config import Config, as_given, changed
from kitlib.data.dataset import Dataset
from kitlib.data.digits import write_practice_data
from kitlib.handover import carrying, choosing
from kitlib.handover.choosing import Standing
from kitlib.training.experiment import Experiment, read_data
from kitlib.training.recipe import Recipe, chosen_text
from kitlib.training.run import Run


def open_experiment(config: Config, host: Host, anew: bool = False) -> Experiment:
    """For cells that only look at the data. Unless `anew`, they share one reading of it."""
    config = resolved(config, host, quiet=not anew)
    experiment = Experiment(config, Recipe(chosen_text(config.recipe)), host)
    if anew:
        _data_of.cache_clear()
    tables = config.labels, *(config.external or ())
    if not any(hasattr(table, "to_csv") for table in tables):  # a DataFrame may have been changed in place
        with experiment.keeping_indexes():
            experiment.data = _data_of(json.dumps(as_given(config)), experiment.recipe.text)
    return experiment


@functools.lru_cache(maxsize=1)
def _data_of(settings: str, recipe: str) -> Dataset:
    return read_data(Config(**json.loads(settings)), recipe=Recipe(recipe))


def resolved(config: Config, host: Host, quiet: bool = False) -> Config:
    """With a name, an output folder and data."""
    if not isinstance(config, Config):
        raise UserError(f"Expected settings, but got a {type(config).__name__}.\nPass kit.Config(data=..., out=...).")
    config = changed(config)  # fields may have been assigned since
    out = absolute(config.out or runs_folder(host) / (config.name or "run"))
    from_folder = re.sub(r"[^\w .+-]", "_", out.resolve().name).lstrip(" .+-") or "run"
    name = config.name or (Run(out).name if (out / "settings.json").is_file() else from_folder)
    config = changed(config, name=name, out=out, data=config.data or host.data())
    if config.data is None:
        _require_no_earlier_data(name, out, host)
        if not quiet:
            say("No data is set or attached, so this uses the built-in sample of digits: at 32 px, from scratch.")
        folder = host.scratch() if host.output else out.parent
        config = changed(config, data=folder / PRACTICE_DATA, pretrained=False, size=32)
    return located(config, host)


def located(config: Config, host: Host) -> Config:
    """With paths that hold in any later session's working folder, and under either layout of Kaggle's inputs."""

    def whole(path: Location) -> Location:
        found = absolute(host.locate(Path(path)))
        return found if found.exists() else path  # else it may lie inside the data, or be a name

    fields = [field.name for field in dataclasses.fields(config) if field.metadata["kind"] in ("path", "table")]
    paths = {name: whole(value) for name in fields if isinstance(value := getattr(config, name), str)}
    paths |= {name: absolute(value) for name in ("out", "cache") if (value := getattr(config, name))}
    external = [whole(path) if isinstance(path, str) else path for path in config.external or ()]
    config = changed(config, **paths, external=external)
    if config.data and Path(config.data).name == PRACTICE_DATA:  # in every session, because scratch space does not last
        write_practice_data(Path(config.data))
    by_name = config.weights and not Path(config.weights).exists()
    if by_name and (named := [run for run in known_runs(host) if run.name == config.weights]):
        return changed(config, weights=absolute(choosing.furthest(named).folder))
    return config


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
    here = [choosing.of_run(out)] if (out / "settings.json").is_file() else []
    for run in here + carrying.attached_runs(host, name):
        if run.name == name and run.trained and (data := Path(Run(run.folder).config.data or "")).name != PRACTICE_DATA:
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
    host = hosting.current()
    runs = known_runs(host)
    fitting = [run for run in runs if run.name == name] if name else _worked_on(runs)
    if not name and len(unfinished := _unfinished(fitting)) == 1:
        fitting = [run for run in fitting if run.name in unfinished]
    if len({run.name for run in fitting}) == 1:
        return Run(choosing.furthest(fitting).folder, host)
    listing = "".join(f"\n    {run.name!r}: {run.state}, step {run.step:,}, in {run.folder}" for run in runs)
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
    return Run(folder, host) if folder.exists() or len(folder.parts) > 1 else find_run(str(run))


def runs_at(given: Any, host: Host) -> list[Run]:
    """From a run, its name or folder, a folder of runs, or a list of those. None is all that are here or attached."""
    if "folder" in getattr(given, "columns", ()):  # the table of kit.compare
        given = given["folder"]
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list({run.folder.resolve(): run for part in given for run in runs_at(part, host)}.values())
    folder = absolute(host.locate(Path(given))) if isinstance(given, (str, os.PathLike)) else None
    if given is None or folder == absolute(runs_folder(host)):
        return _each_once(known_runs(host), host) or [find_run()]
    return (folder and _each_once(runs_in(folder), host)) or [chosen_run(given, host)]


def _each_once(runs: list[Standing], host: Host) -> list[Run]:
    copies: dict[str | None, list[Standing]] = {}
    for run in runs:
        copies.setdefault(run.run_id, []).append(run)
    return [Run(choosing.furthest(same).folder, host) for same in copies.values()]


def _unfinished(runs: list[Standing]) -> set[str]:
    """The names of those that could go on. One that failed before it trained was a mistake in the settings."""
    latest = {run.name: run for run in sorted(runs, key=lambda run: run.reach)}
    return {name for name, run in latest.items() if run.state == "paused" or (run.trained and run.state != "finished")}


def _worked_on(runs: list[Standing]) -> list[Standing]:
    """Without the runs that a session only carried forward beside its own."""
    names = {run.name for run in runs if not run.carried}
    return [run for run in runs if run.name in names] or runs


def known_runs(host: Host) -> list[Standing]:
    return runs_in(runs_folder(host), "**/" if host.output else "*/") + carrying.attached_runs(host)


def runs_in(folder: Path, pattern: str = "*/") -> list[Standing]:
    """One that is damaged does not hide the others."""
    found = []
    for place in sorted(filter(status.is_run, folder.glob(pattern))):
        try:
            found.append(choosing.of_run(place))
        except UserError as error:
            warn(f"A run is passed over: {error}")
    return found


def runs_folder(host: Host) -> Path:
    return host.output or Path("runs")
