"""`kit.sweep`: a queue of experiments, each an ordinary run, across as many sessions as they take."""

import contextlib
import copy
import dataclasses
import gc
import hashlib
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.api import kernel
from kitlib.api.inference import compare
from kitlib.api.places import chosen_experiment, experiment_of, resolved
from kitlib.api.train import begin_session, end_session, guarded_work, in_words, release_last_error
from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.machine import cores
from kitlib.base.report import say, shout
from kitlib.config import Config, changed, seed_of_folds
from kitlib.host.current import current_host
from kitlib.host.local import Host
from kitlib.host.status import is_run
from kitlib.inference.blend import carry_blends
from kitlib.runs.claim import Claim
from kitlib.runs.store import known_runs, not_found
from kitlib.session.clock import start_clock
from kitlib.training import hardware
from kitlib.training.diff import Diff
from kitlib.training.launcher import Lane
from kitlib.training.recipe import chosen_text, default_text
from kitlib.training.run import Run
from kitlib.training.split import trained_folds

OF_THE_SWEEP = ("out", "resume", "if_changed", "hours", "margin_minutes", "session_steps", "processes")
UNNAMED = ("folds", "only_folds", "accept_edits")  # with these changed, it is still the same experiment
LONGEST_NAME = 80


@dataclasses.dataclass
class Entry:
    """One experiment of the list, and how it stands."""

    name: str
    changes: Mapping[str, Any]
    folder: Path
    state: str = "waiting"
    error: str | None = None


@hardware.flags_restored()
def sweep(config: Config, experiments: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Train several experiments in order, on the same folds. Returns the table of `kit.compare`, the best first.

    When the session's time is nearly up it pauses, and the same call goes on in the next session. An experiment that
    fails is in the table with its `error`. The column `experiment` has each row's place in the list.

    config: the settings that all experiments share.
    experiments: a dict for each, of the settings that it changes. `name` names its run. `recipe` is a Python file, or
        lines of code to add to the shared recipe.

    Example:
        table = kit.sweep(config, [{}, dict(size=384), dict(name="flip", recipe="augment = kit.Augment(hflip=0.5)")])
    """
    host = current_host()
    if ranks.world() > 1:
        raise UserError("kit.sweep starts its own processes.\nRun it without torchrun.")
    if isinstance(config, Config) and not config.recipe:
        kernel.warn_of_an_unseen_recipe()
    release_last_error()
    queue = Queue(config, experiments, host)
    with queue.quiet:
        queue.work()
    return queue.table()


class Queue:
    """One call of `sweep`. A lane trains one experiment at a time, and there is a lane for each GPU."""

    def __init__(self, given: Config, experiments: Sequence[Mapping[str, Any]], host: Host) -> None:
        self.config, self.host = resolved(given, host), host
        self.home = Path(self.config.out or "").parent
        self.entries = _entries(self.config.name or "", experiments, self.home)
        if given.resume == "never":
            raise UserError(
                'A sweep always goes on with what it has trained.\nLeave out resume="never", and rename it.'
            )
        if given.resume == "require" and not (known_runs(host) or any(is_run(each.folder) for each in self.entries)):
            raise not_found(self.entries[0].name, self.home)
        self.clock = start_clock(host, given.hours, given.margin_minutes, given.session_steps)
        self.count = hardware.process_count(given)
        # An experiment that starts from another's weights has to wait for it.
        names = {entry.name for entry in self.entries}
        is_chained = any(Path(str(entry.changes.get("weights"))).name in names for entry in self.entries)
        self.lanes = 1 if is_chained else min(self.count, len(self.entries))
        self.turn = threading.Lock()  # one lane at a time reads recipes and copies runs
        self.quiet = contextlib.ExitStack()  # while it is open, no run repeats the summary of the data
        self.is_paused = False
        self.last: Run | None = None  # that this session has worked on

    def work(self) -> None:
        host, claim = self.host, Claim(self.home / ".sweep", self.host, "", self.config.output_gb)
        claim.warn_of_losses()
        claim.carry_others()  # also if nothing is left to train, this version hides the one before
        carry_blends(host)
        claim.shield()
        waiting = iter(self.entries)
        if self.lanes == 1:
            self._take_entries(waiting, None)
        else:
            self._side_by_side(waiting)
        runs = [Run(entry.folder, host) for entry in self.entries if is_run(entry.folder)]
        if host.output and runs:
            # While scoring, a run that was not worked on holds the answers for other images.
            whose = end_session(claim, runs, self.clock, self.last or (None if host.scoring else runs[0]))
            if whose:
                say(whose)
        left = sum(entry.state in ("paused", "waiting") for entry in self.entries)
        if left:
            again = host.how_to_go_on() or "To go on, run the same again."
            say(f"The sweep is paused, with {left} of {len(self.entries)} experiments left.\n{again}")

    def _side_by_side(self, waiting: Iterator[Entry]) -> None:
        """A thread for each lane supervises its process. Interrupts arrive here, and reach them through the clock."""
        with ThreadPoolExecutor(self.lanes) as pool, self.clock.listening():
            try:
                list(pool.map(lambda lane: self._take_entries(waiting, lane), range(self.lanes)))
            except BaseException:
                self.clock.interrupted, self.clock.kill_at = True, 0  # the lanes end their processes at once
                raise

    def _take_entries(self, waiting: Iterator[Entry], lane: int | None) -> None:
        for entry in waiting:
            try:
                with hardware.flags_restored():
                    self._train(entry, lane)
            except Exception as error:
                entry.state, entry.error = "failed", in_words(error)
                shout(f"The experiment {entry.name!r} failed, and the others go on.\n{entry.error}")
            if entry.error:
                gc.collect()  # the error has held on to its model

    def _train(self, entry: Entry, lane: int | None) -> None:
        with contextlib.ExitStack() as stack:
            with self.turn:
                config, text = self._settings_of(entry)
                config, diff, words = chosen_experiment(config, text, self.host, in_sweep=True)
                entry.name, entry.folder = config.name or "", Path(config.out or "")
                if diff and _is_done(diff):
                    entry.state, entry.folder = "finished", diff.run.folder
                    return
                if self._is_over():
                    entry.state = "paused" if diff else "waiting"
                    return
                say(f"\nExperiment {self.entries.index(entry) + 1} of {len(self.entries)}. {words}".rstrip())
                if diff is None and self.last is None:  # once, rather than by each new run
                    self.quiet.enter_context(kernel.shown_once(experiment_of(config, text, self.host).describe()))
                claim = Claim(entry.folder, self.host, entry.name, config.output_gb)
                backup = begin_session(config, text, stack.enter_context(claim.held(quiet=True)))
            run = self.last = Run(entry.folder, self.host)
            step = run.step
            if lane is None:  # a clock learns the pace of one model, so each experiment has a copy
                clock = copy.deepcopy(self.clock)
                guarded_work(run, clock, self.count, claim, backup)
                self.clock.interrupted = clock.interrupted
            else:
                guarded_work(run, self.clock, 1, claim, backup, Lane(lane, self.lanes, entry.name))
        entry.state = run.state
        self.is_paused |= run.state == "paused"
        if self.clock.steps_left is not None:
            self.clock.steps_left -= run.step - step

    def _is_over(self) -> bool:
        clock = self.clock
        is_out_of_steps = clock.steps_left is not None and clock.steps_left <= 0
        return self.is_paused or clock.interrupted or clock.left() <= 0 or is_out_of_steps

    def _settings_of(self, entry: Entry) -> tuple[Config, str | None]:
        """The experiment's settings, and the text of its recipe."""
        shared, changes = self.config, dict(entry.changes)
        code = changes.pop("recipe") if _is_code(changes.get("recipe")) else None
        if isinstance(changes.get("extra"), Mapping):
            changes["extra"] = shared.extra | dict(changes["extra"])
        if "seed" in changes:  # the folds would follow it
            changes.setdefault("fold_seed", seed_of_folds(shared))
        if self.lanes > 1:
            changes["processes"] = 1
            changes.setdefault("workers", max(cores() // self.lanes, 1) if shared.workers is None else shared.workers)
        changes |= {"name": entry.name, "out": entry.folder, "if_changed": "new_run", "resume": "auto"}
        config = resolved(changed(shared, **changes), self.host, quiet=True)
        text = chosen_text(config.recipe)
        return config, f"{text or default_text()}\n{code}\n" if code else text

    def table(self) -> pd.DataFrame:
        """What `compare` makes of the runs, and then a row for each experiment that has none."""
        place = {entry.name: number for number, entry in enumerate(self.entries)}
        folders = [entry.folder for entry in self.entries if is_run(entry.folder) and not entry.error]
        folders = [folder for folder in folders if Run(folder).has_trained()]
        table = compare(folders) if folders else pd.DataFrame(columns=["name", "score", "metric", "state", "folder"])
        others = [entry for entry in self.entries if entry.name not in set(table["name"])]
        table = table.reindex(range(len(table) + len(others)))
        table["name"] = [*table["name"].dropna(), *(entry.name for entry in others)]
        entries = [self.entries[place[name]] for name in table["name"]]
        table["state"] = [entry.state for entry in entries]
        table["folder"] = [str(entry.folder) for entry in entries]
        table.insert(1, "experiment", [place[entry.name] for entry in entries])
        if any(entry.error for entry in entries):
            table["error"] = [entry.error or "" for entry in entries]
        return table


def _is_done(diff: Diff) -> bool:
    """Whether the run holds all that is asked for, so that it need not even predict again."""
    if diff.trains_further:
        return False
    folds = diff.run.split.folds
    if set(trained_folds(diff.old, folds)) > set(trained_folds(diff.new, folds)):  # a screen's winner has gone on
        return True
    answers_alike = all(getattr(diff.old, name) == getattr(diff.new, name) for name in ("metric", "tta", "mask_size"))
    return diff.run.state == "finished" and answers_alike and not diff.edits


def _entries(stem: str, experiments: Sequence[Mapping[str, Any]], home: Path) -> list[Entry]:
    is_list = isinstance(experiments, Sequence) and all(isinstance(each, Mapping) for each in experiments)
    if not (is_list and experiments):
        raise UserError("kit.sweep takes a list with a dict for each experiment.\nWrite: [{}, dict(size=384)]")
    entries: dict[str, Entry] = {}
    for changes in experiments:
        for setting in changes.keys() & OF_THE_SWEEP:
            raise UserError(f"`{setting}` holds for the whole sweep.\nSet it in the shared settings.")
        name = Config(name=changes.get("name") or _name_of(stem, changes)).name or ""
        if name in entries:
            raise UserError(f"Two experiments are named {name!r}.\nLeave one out, or give it another `name`.")
        entries[name] = Entry(name, changes, home / name)
    return list(entries.values())


def _name_of(stem: str, changes: Mapping[str, Any]) -> str:
    """From this experiment's changes alone, so that it stays when the list is edited: first-model_resnet18-probe."""
    parts = [stem]
    for setting, value in sorted(changes.items()):
        if setting == "extra" and isinstance(value, Mapping):
            parts += [_word(key, value[key]) for key in sorted(value, key=str)]
        elif setting not in UNNAMED:
            parts.append(_word(setting, value))
    name = "-".join(parts)
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 7]}-{_digest(name)}"


def _word(setting: str, value: Any) -> str:
    if setting == "recipe" and _is_code(value):
        value = _digest(value)
    elif setting in ("data", "labels", "images", "external", "weights", "recipe"):
        # Inputs lie elsewhere in each session, and a DataFrame has no name.
        value = Path(value).stem if isinstance(value, (str, os.PathLike)) else True
    return re.sub(r"[^\w.+-]+", "_", str(setting) if value is True else f"{setting}_{value}").rstrip("_")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]


def _is_code(recipe: Any) -> bool:
    return isinstance(recipe, str) and not recipe.endswith(".py")
