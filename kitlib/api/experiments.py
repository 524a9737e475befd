"""Of a starter's series of experiments, the one that some settings and a recipe mean."""

import glob
import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from kitlib.api.locating import open_experiment, resolved, runs_in
from kitlib.base import status
from kitlib.base.errors import UserError
from kitlib.base.host import Host
from kitlib.base.report import warn
from kitlib.config import Config, as_given, changed
from kitlib.data.dataset import RULES
from kitlib.handover import carrying, choosing
from kitlib.handover.choosing import RENAME
from kitlib.runs.source import difference
from kitlib.training import changes, start_weights
from kitlib.training.experiment import Experiment
from kitlib.training.recipe import chosen_text
from kitlib.training.run import Run

NUMBERED = re.compile(r"(.+)-exp([2-9]|[1-9][0-9]+)")
# A paused run goes on without these as they were. A finished one would only report its old score for them.
STRICTER_WHEN_FINISHED = ("batch_size", "channels", "cache_size")
# A run may fit although these are not the same. Of several that fit, the closest goes on.
LOOSELY_COMPARED = ("epochs", "folds", "only_folds", "lr", "storage")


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
    wanted = _Wanted(given, config, chosen_text(config.recipe), host)
    objections = {number: wanted.objection(run) for number, run in series.items()}
    if fitting := [number for number in series if not objections[number]]:
        number = max(fitting, key=lambda number: wanted.closeness(series[number]))
        run = series[number]
        words = "" if run.name == config.name else f"These settings and this recipe belong to the run {run.name!r}."
        return Chosen(_numbered(config, number), run, words)
    # A slip of the hand must not leave a paused run behind and spend the quota on another.
    if unfinished := [number for number, run in series.items() if run.state != "finished"]:
        name = series[max(unfinished)].name
        raise UserError(f"{objections[max(unfinished)]}\nNone starts by itself until {name!r} is finished.")
    last, following = series[max(series)], _numbered(config, max(series) + 1)
    if config.resume == "require" and not _has_begun(following, host):
        raise UserError(f'{objections[max(series)]}\nNone starts by itself with resume="require".')
    words = f"This is a new experiment, {following.name!r}. The finished {last.name!r} has {wanted.contrast(last)}."
    return Chosen(following, None, words)


def foreseen(given: Config, host: Host) -> Chosen:
    """What training will do, for the doctor. Outside a series it may time any settings, so there it only warns."""
    config, run, _ = chosen = chosen_experiment(given, host, quiet=True)
    if config.if_changed == "new_run":
        if config.resume == "require" and not _has_begun(config, host):
            raise choosing.not_found(config.name or "", Path(config.out or ""))
        return chosen
    run = None if config.resume == "never" else _series(config, host).get(_split(config.name or "")[1])
    if run and (objection := _Wanted(given, config, chosen_text(config.recipe), host).refusal(run, config)):
        warn(f"Training will refuse this. {objection}")
        return chosen
    return Chosen(config, run)


class _Wanted:
    """This session's settings and recipe, held against one run after another."""

    def __init__(self, given: Config, config: Config, text: str | None, host: Host) -> None:
        self.given, self.config, self.text, self.host = given, config, text, host
        self.trusted = not host.output

    @cached_property
    def opened(self) -> Experiment:
        return open_experiment(self.given, self.host)  # the reading that the notebook's other cells share

    def objection(self, run: Run) -> str | None:
        """All that would refuse this run later, and for a finished one all that would leave its score as it is."""
        config = self.config
        if run.state == "finished" and (lacking := self._stricter(run)):
            return f"The run {run.name!r} has {', '.join(lacking)}.\n{RENAME}"
        if run.state == "finished" and changes.edits_training(run, self._text_for(run)):
            config = changed(config, accept_edits=False)
        return self.refusal(run, config)

    def refusal(self, run: Run, config: Config) -> str | None:
        found = changes.objection(run, config, self.text, self.trusted) or start_weights.objection(config.weights, run)
        if found:
            return found
        experiment = Experiment(config, self.opened.recipe, self.host, run)
        if run.schema.rules == RULES:  # else it is read as the run's release read it
            experiment.data = self.opened.data
        return changes.other_data(run, experiment.identity(), config.data)

    def closeness(self, run: Run) -> tuple[int, ...]:
        old, new = as_given(run.config) | {"lr": run.given_lr}, as_given(self.config)
        unedited = not difference(run.recipe, self._text_for(run))
        return unedited, sum(old[name] == new[name] for name in LOOSELY_COMPARED), run.status["step"]

    def contrast(self, run: Run) -> str:
        words = [f"{name}={was!r}" for name, (was, _) in changes.other_settings(run, self.config).items()]
        words += self._stricter(run)
        if difference(run.recipe, self._text_for(run)):
            words.append("another recipe")
        if start_weights.objection(self.config.weights, run):
            words.append("other starting weights")
        return ", ".join(dict.fromkeys(words)) or "other data, or another default recipe"

    def _stricter(self, run: Run) -> list[str]:
        old = as_given(run.config)
        words = [f"{name}={old[name]!r}" for name in STRICTER_WHEN_FINISHED if old[name] != getattr(self.config, name)]
        return words + ["starting weights"] * bool(old["weights"] and not self.config.weights)

    def _text_for(self, run: Run) -> str:
        return self.text or changes.defaults_for(run, self.trusted)


def _series(config: Config, host: Host) -> dict[int, Run]:
    """The furthest copy of each experiment that has trained, by its number."""
    out = Path(config.out or "")
    here = [run for run in runs_in(out.parent, f"{glob.escape(_split(out.name)[0])}*/") if run.trained]
    attached = [run for run in carrying.attached_runs(host, config.name) if run.trained]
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
            series[number] = Run(choosing.furthest(copies).folder, host)
    return series


def _has_begun(config: Config, host: Host) -> bool:
    """It need not have trained: a first session may end while it builds the cache."""
    attached = carrying.attached_runs(host, config.name)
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
