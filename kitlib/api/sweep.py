"""`kit.sweep`: a queue of experiments that goes on across sessions, with one for each GPU at a time."""

import contextlib
import copy
import dataclasses
import gc
import hashlib
import os
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.api import kernel
from kitlib.api.inference import compare
from kitlib.api.places import PATHS, chosen_experiment, experiment_of, open_experiment, resolved
from kitlib.api.train import begin_session, end_session, guarded_work, release_last_error, require_a_kept_folder
from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.machine import cores
from kitlib.base.report import say, shout
from kitlib.base.tracebacks import describe
from kitlib.config import Config, changed, seed_of_folds
from kitlib.data.reader import NoTestImages
from kitlib.data.tables import Sample
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.inference.blend import carry_blends
from kitlib.inference.ensemble import questions
from kitlib.runs.claim import Claim
from kitlib.runs.store import RunFolder, known_runs, runs_in
from kitlib.session import devices
from kitlib.session.clock import start_clock
from kitlib.training import hardware, launcher
from kitlib.training.diff import trains_further
from kitlib.training.recipe import chosen_text, default_text
from kitlib.training.run import Run
from kitlib.training.split import trained_folds

OF_THE_SWEEP = ("out", "resume", "if_changed", "hours", "margin_minutes", "session_steps", "processes")
UNNAMED = ("folds", "only_folds", "accept_edits")  # with these changed, it is still the same experiment


@hardware.flags_restored()
def sweep(config: Config, experiments: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Train several experiments in order, on the same folds. Returns the table of `kit.compare`, the best first.

    When the session's time is nearly up it pauses, and the same call goes on in the next session. An experiment that
    fails is in the table with its `error`. The column `experiment` has each row's place in the list.

    config: the settings that all experiments share.
    experiments: a dict for each, of the settings that it changes. `name` names its run. `recipe` is a Python file, or
        lines of code to add to the shared recipe.

    Example:
        table = kit.sweep(config, [{}, dict(size=384), dict(name="flip", recipe="augment = kit.Augment(hflip=0.5)")])
    """
    shared = resolved(config, current_host())
    if ranks.world() > 1 or shared.resume != "auto":
        raise UserError("kit.sweep goes on with whatever it finds, in its own processes.\nUse no `resume` or torchrun.")
    if not shared.recipe:
        kernel.warn_of_an_unseen_recipe()
    release_last_error()
    queue = Queue(shared, _entries(shared, experiments))
    require_a_kept_folder(changed(shared, out=queue.entries[0].folder), queue.host)
    if not known_runs(queue.host):  # with no work to carry forward, one error is better than one for each experiment
        devices.resolve(experiments[0].get("device", shared.device))
    with kernel.shown_once(open_experiment(shared, queue.host).describe()):
        queue.work()
    return queue.table()


@dataclasses.dataclass(eq=False)
class Entry:
    """One experiment of the list, and how it stands."""

    name: str
    changes: dict[str, Any]
    folder: Path  # named after its run, which may be NAME-exp2
    state: str = "waiting"
    error: str = ""


class Queue:
    """One call of `sweep`. A lane trains one experiment at a time, and there is a lane for each GPU."""

    def __init__(self, shared: Config, entries: list[Entry]) -> None:
        self.shared, self.entries, self.host = shared, entries, current_host()
        self.clock = start_clock(self.host, shared.hours, shared.margin_minutes, shared.session_steps)
        self.count = hardware.process_count(shared)
        # An experiment that starts from another's weights has to wait for it.
        sources = {part for entry in entries for part in Path(str(entry.changes.get("weights"))).parts}
        self.lanes = 1 if sources & {entry.name for entry in entries} else min(self.count, len(entries))
        self.turn = threading.Lock()  # one lane at a time reads recipes and copies runs
        self.has_begun = self.is_paused = False
        self.last: Run | None = None  # that this session has looked at

    def work(self) -> None:
        claim = Claim(Path(f"{self.entries[0].folder}.sweep"), self.host, "", self.shared.output_gb)
        claim.warn_of_losses()
        claim.carry_others()  # also if nothing is left to train, this version hides the one before
        carry_blends(self.host)
        claim.shield()
        waiting = iter(self.entries)
        if self.lanes == 1:
            self._take_entries(waiting, 0)
        else:  # a thread for each lane supervises its process; interrupts arrive here, and reach them by the clock
            with ThreadPoolExecutor(self.lanes) as pool, self.clock.listening():
                try:
                    list(pool.map(lambda lane: self._take_entries(waiting, lane), range(self.lanes)))
                except BaseException:
                    self.clock.interrupted, self.clock.kill_at = True, 0  # the lanes end their processes at once
                    raise
        state = "paused" if any(entry.state in ("paused", "waiting") for entry in self.entries) else "finished"
        if self.host.output:
            say(end_session(claim, self.clock, self.last) or "There is no submission yet.")
            # For relay and rehearse: a sweep may pause between two runs, and has not failed where one of them has.
            step = sum(run.step for run in runs_in(self.host.output, "**/"))
            standing = {"state": state, "step": step, "progress": f"step {step}", "sweep": True}
            status.note(claim.folder / status.OF_SESSION, name=self.shared.name, run_id=self.shared.name, **standing)
        if state == "paused":
            say(f"The sweep is paused. {self.host.how_to_go_on() or 'To go on, run the same again.'}")

    def _take_entries(self, waiting: Iterator[Entry], lane: int) -> None:
        for entry in waiting:
            try:
                with hardware.flags_restored(), contextlib.ExitStack() as stack:
                    self._train(entry, lane, stack)
            except Exception as error:
                entry.state, entry.error = "failed", describe(error)
                shout(f"The experiment {entry.folder.name!r} failed, and the others go on.\n{entry.error}")
            if entry.error:
                gc.collect()  # the error has held on to its model

    def _train(self, entry: Entry, lane: int, stack: contextlib.ExitStack) -> None:
        with self.turn:
            config, text = self._settings_of(entry)
            config, found, words = chosen_experiment(config, text, self.host, in_sweep=True)
            entry.folder = Path(config.out or "")
            has_gone_on = found is not None and _has_more_folds(found, config)
            if found and has_gone_on:  # a screen's winner keeps them, and only the sweep that asks for them trains them
                config = changed(config, folds=found.config.folds, only_folds=found.config.only_folds)
            if found and (_is_up_to_date(found, config, text) if found.state == "finished" else has_gone_on):
                entry.state, entry.folder = "finished", found.folder
                if not self.host.scoring:  # then it holds the answers for other images
                    self.last = found
                return
            if self.is_paused or self.clock.interrupted or self.clock.left() <= 0:
                entry.state = "paused" if found else "waiting"
                return
            say(f"\nExperiment {self.entries.index(entry) + 1} of {len(self.entries)}. {words}".rstrip())
            if not self.has_begun:
                hardware.warn_of_an_idle_accelerator(config, "trains", bool(self.host.output))
            self.has_begun = True
            claim = stack.enter_context(Claim(entry.folder, self.host, config.name, config.output_gb).held(quiet=True))
            backup = begin_session(config, text, claim)
        run = self.last = Run(entry.folder, self.host)
        step, is_alone = run.step, self.lanes == 1
        clock = copy.deepcopy(self.clock) if is_alone else self.clock  # one in this process learns a model's pace
        own_lane = None if is_alone else launcher.Lane(lane, self.lanes, run.name)
        guarded_work(run, clock, self.count if is_alone else 1, claim, backup, own_lane)
        entry.state = run.state
        if self.clock.steps_left is not None:
            self.clock.steps_left = max(self.clock.steps_left - (run.step - step), 0)
        self.is_paused |= run.state == "paused" or clock.interrupted or self.clock.steps_left == 0

    def _settings_of(self, entry: Entry) -> tuple[Config, str | None]:
        """The experiment's settings, and the text of its recipe."""
        shared, changes = self.shared, dict(entry.changes)
        code = changes.pop("recipe") if _is_code(changes.get("recipe")) else None
        if isinstance(changes.get("extra"), dict):
            changes["extra"] = shared.extra | changes["extra"]
        if "seed" in changes:  # the folds would follow it
            changes.setdefault("fold_seed", seed_of_folds(shared))
        for earlier in self.entries[: self.entries.index(entry)]:
            if changes.get("weights") == earlier.name:  # and not an older run of that name, with other shared settings
                changes["weights"] = earlier.folder
        if self.lanes > 1:
            changes["processes"] = 1
            changes.setdefault("workers", max(cores() // self.lanes, 1) if shared.workers is None else shared.workers)
        changes |= {"name": entry.folder.name, "out": entry.folder, "if_changed": "new_run"}
        config = resolved(changed(shared, **changes), self.host, quiet=True)
        text = chosen_text(config.recipe)
        return config, f"{text or default_text()}\n{code}\n" if code else text

    def table(self) -> pd.DataFrame:
        """What `compare` makes of the runs, and then a row for each experiment that has none."""
        trained = [entry.folder for entry in self.entries if RunFolder(entry.folder).has_trained() and not entry.error]
        table = compare(trained) if trained else pd.DataFrame(columns=["name", "score", "metric", "state", "folder"])
        places = {str(entry.folder): place for place, entry in enumerate(self.entries)}
        folders = list(dict.fromkeys([*table["folder"], *places]))
        entries = [self.entries[places[folder]] for folder in folders]
        table = table.reindex(range(len(folders))).assign(folder=folders, state=[entry.state for entry in entries])
        table["name"] = [entry.folder.name for entry in entries]
        table.insert(1, "experiment", [places[folder] for folder in folders])
        if any(entry.error for entry in entries):
            table["error"] = [entry.error for entry in entries]
        return table


def _has_more_folds(run: Run, config: Config) -> bool:
    """Whether the run has trained the folds that are asked for, and has gone on to others."""
    own, asked = (set(trained_folds(settings, run.split.folds)) for settings in (run.config, config))
    return own > asked and not trains_further(run, config)


def _is_up_to_date(run: Run, config: Config, text: str | None) -> bool:
    """Whether a finished run holds all that is asked for, so that it need not even predict again."""
    answers_alike = all(getattr(run.config, name) == getattr(config, name) for name in ("metric", "tta", "mask_size"))
    if trains_further(run, config) or not answers_alike:
        return False
    if config.test is False or run.host.scoring:  # a hidden test set is predicted by the best run alone
        return True
    try:
        test = experiment_of(config, text, run.host).test
    except NoTestImages:
        return True
    return test is None or run.status.get("answers") == questions(Sample.read(test.sample), test)


def _entries(shared: Config, experiments: Sequence[dict[str, Any]]) -> list[Entry]:
    if not (experiments and isinstance(experiments, Sequence) and all(isinstance(each, dict) for each in experiments)):
        raise UserError("kit.sweep takes a list with a dict for each experiment.\nWrite: [{}, dict(size=384)]")
    entries: dict[str, Entry] = {}
    for changes in experiments:
        for setting in changes.keys() & OF_THE_SWEEP:
            raise UserError(f"`{setting}` holds for the whole sweep.\nSet it in the shared settings.")
        # From these changes alone, so that it stays when the list is edited: first-model_resnet18-probe.
        words = [_word(setting, changes[setting]) for setting in sorted(changes.keys() - UNNAMED)]
        name = Config(name=changes.get("name") or "-".join([shared.name or "", *words])).name or ""
        if name in entries:
            raise UserError(f"Two experiments are named {name!r}.\nLeave one out, or give it another `name`.")
        entries[name] = Entry(name, changes, Path(shared.out or "").with_name(name))
    return list(entries.values())


def _word(setting: str, value: Any) -> str:
    if setting in PATHS and not (setting == "recipe" and _is_code(value)):
        # Inputs lie elsewhere in each session, and a DataFrame has no name.
        value = Path(value).stem if isinstance(value, (str, os.PathLike)) else True
    if not re.fullmatch(r"[\w.+-]{1,40}", str(value)):
        value = hashlib.sha256(str(value).encode()).hexdigest()[:6]
    return setting if value is True else f"{setting}_{value}"


def _is_code(recipe: Any) -> bool:
    return isinstance(recipe, str) and not recipe.endswith(".py")
