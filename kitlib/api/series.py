"""Of a starter's series of experiments, the one that some settings and a recipe mean."""

import glob
import re
from pathlib import Path
from typing import NamedTuple

from kitlib.api.places import experiment_of, resolved
from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.config import Config, changed
from kitlib.data.schema import RULES
from kitlib.host import status
from kitlib.host.local import Host
from kitlib.runs.store import attached_runs, furthest, not_found, runs_in
from kitlib.training.diff import Diff, other_data
from kitlib.training.experiment import Experiment
from kitlib.training.recipe import chosen_text
from kitlib.training.run import Run

NUMBERED = re.compile(r"(.+)-exp([2-9]|[1-9][0-9]+)")


class Chosen(NamedTuple):
    config: Config  # with the experiment's name and folder
    run: Run | None = None  # the one that goes on, if it has trained
    words: str = ""  # what to tell the user of the choice


def chosen_experiment(given: Config, host: Host, quiet: bool = False) -> Chosen:
    """With if_changed="new_run", a name stands for a series: first, first-exp2 and so on. Nothing is written here."""
    config = resolved(given, host, quiet)
    series = _series(config, host) if config.if_changed == "new_run" and config.resume != "never" else {}
    if not series:
        return Chosen(config)
    diffs = {number: _diff(run, config) for number, run in series.items()}
    objections = {number: diff.objection(as_experiment=True) or _to_data(diff) for number, diff in diffs.items()}
    fitting = [number for number in series if not objections[number]]
    if fitting:
        number = min(fitting, key=lambda number: _distance(diffs[number]))
        run = series[number]
        words = "" if run.name == config.name else f"These settings and this recipe belong to the run {run.name!r}."
        return Chosen(_numbered(config, number), run, words)
    # A slip of the hand must not leave a paused run behind and spend the quota on another.
    unfinished = [number for number, run in series.items() if run.state != "finished"]
    if unfinished:
        name = series[max(unfinished)].name
        raise UserError(f"{objections[max(unfinished)]}\nNone starts by itself until {name!r} is finished.")
    last, following = diffs[max(series)], _numbered(config, max(series) + 1)
    if config.resume == "require" and not _has_begun(following, host):
        raise UserError(f'{objections[max(series)]}\nNone starts by itself with resume="require".')
    words = f"This is a new experiment, {following.name!r}. The finished {last.run.name!r} has {last.contrast()}."
    return Chosen(following, None, words)


def foreseen(given: Config, host: Host) -> Chosen:
    """What training will do, for the doctor. Outside a series it may time any settings, so there it only warns."""
    config, run, _ = chosen = chosen_experiment(given, host, quiet=True)
    if config.if_changed == "new_run":
        if config.resume == "require" and not _has_begun(config, host):
            raise not_found(config.name or "", Path(config.out or ""))
        return chosen
    run = None if config.resume == "never" else _series(config, host).get(_split(config.name or "")[1])
    if run is None:
        return chosen
    diff = _diff(run, config)
    objection = diff.objection() or _to_data(diff)
    if objection:
        warn(f"Training will refuse this. {objection}")
        return chosen
    return Chosen(config, run)


def _diff(run: Run, config: Config) -> Diff:
    return Diff(run, config, chosen_text(config.recipe), trusted=not run.host.output)


def _to_data(diff: Diff) -> str | None:
    run, config = diff.run, diff.new
    opened = experiment_of(config, run.host)  # the reading that the notebook's other cells share
    experiment = Experiment(config, opened.recipe, run.host, run)
    if run.schema.rules == RULES:  # else it is read as the run's release read it
        experiment.data = opened.data
    return other_data(run, experiment.identity(), config.data)


def _distance(diff: Diff) -> tuple[int, ...]:
    """Of several runs that could go on, the closest does, and then the furthest."""
    return bool(diff.edits), len(diff.settings), -diff.run.status["step"]


def _series(config: Config, host: Host) -> dict[int, Run]:
    """The furthest copy of each experiment that has trained, by its number."""
    out = Path(config.out or "")
    here = [run for run in runs_in(out.parent, f"{glob.escape(_split(out.name)[0])}*/") if run.has_trained()]
    attached = [run for run in attached_runs(host, config.name) if run.has_trained()]
    series: dict[int, Run] = {}
    for name in sorted({run.name for run in here + attached}):
        stem, number = _split(name)
        if stem != _split(config.name or "")[0]:
            continue
        copies = [run for run in attached if run.name == name]
        for own in here:
            if (own.name, str(own.folder)) == (name, _numbered(config, number).out):
                copies = [own, *(run for run in copies if run.run_id == own.run_id)]  # it goes on, not a stranger
        if copies:
            series[number] = Run(furthest(copies).folder, host)
    return series


def _has_begun(config: Config, host: Host) -> bool:
    """It need not have trained: a first session may end while it builds the cache."""
    attached = attached_runs(host, config.name)
    return status.is_run(Path(config.out or "")) or any(run.name == config.name for run in attached)


def _split(name: str) -> tuple[str, int]:
    match = NUMBERED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, 1)


def _numbered(config: Config, number: int) -> Config:
    def renamed(name: str) -> str:
        return _split(name)[0] + (f"-exp{number}" if number > 1 else "")

    name, out = config.name or "", Path(config.out or "")
    if _split(name)[1] == number:
        return config
    return changed(config, name=renamed(name), out=out.with_name(renamed(out.name)))
