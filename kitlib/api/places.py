"""From what the user wrote to what is meant on this machine: the data, a run, and the experiment of a series."""

import dataclasses
import functools
import glob
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.report import say
from kitlib.config import Config, as_given, changed
from kitlib.data.image_table import ImageTable
from kitlib.data.layout import lies_in_data
from kitlib.data.reader import write_practice_data
from kitlib.host.current import current_host
from kitlib.host.local import Host
from kitlib.host.status import PRACTICE_DATA
from kitlib.runs.store import RunFolder, attached_runs, each_once, furthest, known_runs, runs_folder, runs_in
from kitlib.training.diff import Diff, other_data
from kitlib.training.experiment import Experiment, read_data
from kitlib.training.recipe import Recipe, chosen_text
from kitlib.training.run import Run

PATHS = [field.name for field in dataclasses.fields(Config) if field.metadata["kind"] in ("path", "table")]
DETACHED = "The run {!r} trains on {}, and no data is attached or set now.\nAdd that input again, or set `data`."
NUMBERED = re.compile(r"(.+)-exp([2-9]|[1-9][0-9]+)")


def open_experiment(config: Config, host: Host, anew: bool = False) -> Experiment:
    """For cells that only look at the data. Unless `anew`, they share one reading of it."""
    if anew:
        _data_of.cache_clear()
    config = resolved(config, host, quiet=not anew)
    return experiment_of(config, chosen_text(config.recipe), host)


def experiment_of(config: Config, text: str | None, host: Host) -> Experiment:
    """Of settings that are resolved, and the text of their recipe."""
    experiment = Experiment(config, Recipe(text), host)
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
    name = config.name or (RunFolder(out).name if RunFolder(out).exists() else out.resolve().name)
    name = re.sub(r"[^\w .+-]", "_", name).lstrip(" .+-") or "run"
    found: dict[str, Any] = {"name": name, "out": out, "data": config.data or host.data()}
    if found["data"] is None:
        for run in known_runs(host):  # a run on real data must not be compared with the built-in sample
            data = Path(run.read("settings")["config"]["data"] or "")
            if run.name == name and run.has_trained() and data.name != PRACTICE_DATA:
                raise UserError(DETACHED.format(name, data))
        if not quiet:
            say("No data is set or attached, so this uses the built-in sample of digits: at 32 px, from scratch.")
        folder = host.scratch() if host.output else out.parent
        found |= {"data": folder / PRACTICE_DATA, "pretrained": False, "size": 32}
    return located(changed(config, **found), host)


def located(config: Config, host: Host) -> Config:
    """With paths that hold in any later session's working folder, and under either layout of Kaggle's inputs."""

    def whole(path: Location) -> Location:
        found = absolute(host.locate(Path(path)))
        return found if found.exists() else path  # else it may lie inside the data, or be a name

    given = {name: getattr(config, name) for name in PATHS}
    paths = {name: whole(path) for name, path in given.items() if isinstance(path, str)}
    for name in "labels", "images":  # as in kit.read, the data comes before the working folder
        if name in paths and "data" in paths and lies_in_data(paths["data"], given[name]):
            paths[name] = given[name]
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
        raise UserError(DETACHED.format(stored.name, old))

    def moved(path: Any) -> Any:
        """The longest end of the path that the input holds."""
        if not (isinstance(path, str) and os.path.isabs(path)) or host.locate(Path(path)).exists():
            return path
        parts = Path(path).parts
        ends = (mount.joinpath(*parts[cut:]) for cut in range(1, len(parts)))
        return next((end for end in ends if end.exists()), mount if path == stored.data else path)

    paths = {name: moved(getattr(stored, name)) for name in ("data", "labels", "images", "test", "sample")}
    say(f"{old} is not here, so this tries {paths['data']}, the only data that is attached.")
    return changed(stored, **paths, external=[moved(path) for path in stored.external or ()], cache=None)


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
    if name:
        fitting = [run for run in runs if run.name == name]
    else:
        fitting = [run for run in each_once(runs) if not run.status.get("carried")] or each_once(runs)
        fitting = [run for run in fitting if run.has_trained() and run.state != "finished"] or fitting
    if len({run.name for run in fitting}) == 1:
        return Run(furthest(fitting).folder, host)
    listing = "".join(f"\n    {run.name!r}: {run.standing()}, in {run.folder}" for run in runs)
    problem = "There are several runs" if fitting else f"No run{f' named {name!r}' if name else ''} is here or attached"
    raise UserError(
        f"{problem}.{listing}\nGive a run's name or folder. On Kaggle, attach one by Add Input > Your Work."
    )


def chosen_run(run: Run | Location | None, host: Host) -> Run:
    """From a folder, a name, or nothing."""
    if run is None or isinstance(run, Run):
        return run or find_run()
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
        return [Run(run.folder, host) for run in each_once(known_runs(host))] or [find_run()]
    inside = each_once(runs_in(folder)) if folder else []
    return [Run(run.folder, host) for run in inside] or [chosen_run(given, host)]


class Chosen(NamedTuple):
    config: Config  # resolved, and with the experiment's name and folder
    run: Run | None = None  # that goes on, if it has trained
    words: str = ""  # what to tell the user of the choice


def chosen_experiment(config: Config, text: str | None, host: Host, in_sweep: bool = False) -> Chosen:
    """With if_changed="new_run", a name stands for a series: first, first-exp2 and so on. Nothing is written here."""
    series = _series(config, host) if config.if_changed == "new_run" and config.resume != "never" else {}
    if not series:
        return Chosen(config)
    diffs = {number: Diff(run, config, text, True, in_sweep) for number, run in series.items()}
    objections = {number: diff.objection() or _other_data(diff) for number, diff in diffs.items()}
    fitting = [number for number in series if not objections[number]]
    if fitting:  # the closest goes on, and of those the furthest
        number = min(fitting, key=lambda at: (bool(diffs[at].edits), len(diffs[at].settings), -series[at].step))
        return Chosen(_numbered(config, number), series[number])
    # A slip of the hand must not leave a paused run behind and spend the quota on another.
    for number, run in series.items():
        if run.state != "finished" and not (in_sweep and run.state == "failed"):
            raise UserError(f"{objections[number]}\nNone starts by itself until {run.name!r} is finished.")
    last, following = diffs[max(series)], _numbered(config, max(series) + 1)
    differences = [f"{name}={was!r}" for name, (was, _) in last.refused.items()]
    if last.edits:
        differences.append("another recipe")
    contrast = f"{last.run.name!r} has {', '.join(differences) or 'other data'}"
    return Chosen(following, None, f"This is a new experiment, {following.name!r}. The run {contrast}.")


def foreseen(given: Config, host: Host) -> Chosen:
    """What training will do, for the doctor."""
    config = resolved(given, host, quiet=True)
    return chosen_experiment(config, chosen_text(config.recipe), host)


def _other_data(diff: Diff) -> str | None:
    run = diff.run
    opened = experiment_of(diff.new, diff.text, run.host)  # the reading that the notebook's other cells share
    experiment = Experiment(diff.new, opened.recipe, run.host, run)
    if not run.schema.literal:  # else it is read as the run's release read it
        experiment.data = opened.data
    return other_data(run, experiment.identity(), diff.new.data)


def _series(config: Config, host: Host) -> dict[int, Run]:
    """The furthest copy of each experiment that has trained, by its number."""
    out, stem = Path(config.out or ""), _split(config.name or "")[0]
    here = runs_in(out.parent, f"{glob.escape(_split(out.name)[0])}*/")
    copies: dict[int, list[RunFolder]] = {}
    for run in here + attached_runs(host, config.name):
        its_stem, number = _split(run.name)
        is_misplaced = run in here and str(run.folder) != _numbered(config, number).out
        if its_stem == stem and run.has_trained() and not run.status.get("added") and not is_misplaced:
            copies.setdefault(number, []).append(run)
    return {number: Run(furthest(same).folder, host) for number, same in sorted(copies.items())}


def _split(name: str) -> tuple[str, int]:
    match = NUMBERED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, 1)


def _numbered(config: Config, number: int) -> Config:
    out, suffix = Path(config.out or ""), f"-exp{number}" if number > 1 else ""
    if _split(config.name or "")[1] == number:
        return config
    return changed(config, name=_split(config.name or "")[0] + suffix, out=out.with_name(_split(out.name)[0] + suffix))
