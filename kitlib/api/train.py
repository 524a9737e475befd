"""inspect, train, resume and sweep. Each session of a run is guarded: a failure is recorded, and no work is lost."""

import contextlib
import copy
import dataclasses
import gc
import hashlib
import os
import re
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.api import kernel
from kitlib.api.inference import compare, put_best_on_top
from kitlib.api.places import PATHS, chosen_experiment, chosen_run, located, open_experiment, relocated, resolved
from kitlib.base import ranks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.base.machine import cores
from kitlib.base.report import say, shout
from kitlib.base.tracebacks import describe
from kitlib.config import Config, changed, seed_of_folds
from kitlib.data.image_table import ImageTable
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.host.local import Host
from kitlib.inference.blend import carry_blends
from kitlib.inference.ensemble import Submitter
from kitlib.loading.limits import Unreadable
from kitlib.runs.claim import FAILED, Claim
from kitlib.runs.store import RunFolder, carry_caches, runs_in
from kitlib.session import devices, distributed
from kitlib.session.clock import Clock, Paused, start_clock
from kitlib.training import hardware, launcher
from kitlib.training.diff import Backup, open_run, trains_further
from kitlib.training.experiment import CACHES
from kitlib.training.recipe import chosen_text, default_text
from kitlib.training.run import Run
from kitlib.training.split import trained_folds

OF_THE_SWEEP = ("out", "resume", "if_changed", "hours", "margin_minutes", "session_steps", "processes")
UNNAMED = ("folds", "only_folds", "accept_edits")  # with these changed, it is still the same experiment


def inspect(config: Config) -> ImageTable:
    """Print what was understood of the data and what looks wrong with it. Returns the data, with its `table`.

    config: the settings that name the data.

    Example: data = kit.inspect(config)
    """
    experiment = open_experiment(config, current_host(), anew=True)
    kernel.say_and_remember(experiment.describe())
    return experiment.data


def train(config: Config) -> Run:
    """Start the run, or go on with it, until it is finished or this session's time is nearly up. Returns the run.

    config: the settings. The model and the loop are those of the %%recipe cell that ran last, or of `config.recipe`.

    Example: run = kit.train(kit.Config(data="images", epochs=10, folds=1))
    """
    host = current_host()
    if isinstance(config, Config) and not config.recipe:  # first, as a cell that was not run may explain a refusal
        kernel.warn_of_an_unseen_recipe()
    config = resolved(config, host)
    text = chosen_text(config.recipe)
    config, _, words = chosen_experiment(config, text, host)
    if words:
        say(words)
    return _run_session(config, text, host)


def resume(run: Run | Location | None = None, out: Location | None = None, **settings: Any) -> Run:
    """Go on with a run's own settings and recipe. Returns the run.

    run: a run, its name or its folder. None takes the one that `kit.find_run` finds.
    out: the folder to go on in. With it, or among Kaggle's inputs, the run's own folder is only read.
    settings: those of `kit.Config` that are to change, such as `hours`, more `epochs`, or where the `data` is now.

    Example: run = kit.resume("first", epochs=20)
    """
    host = current_host()
    source = chosen_run(run, host)
    old = source.config if settings.get("data") else relocated(source.config, host)
    if out is None:
        out = host.output / source.name if host.output and not host.keeps(source.folder) else source.folder
    anew = _not_inherited(old, host) | {"out": out, "lr": source.given_lr}  # one that has not trained chooses again
    if old.labels == str(source.folder / "labels.csv"):
        anew["labels"] = Path(out).expanduser().absolute() / "labels.csv"  # the copy outlasts its source
    if "epochs" in settings:
        anew["budget_hours"] = None
    config = located(changed(old, **anew | settings), host)
    edited = chosen_text(config.recipe) if config.recipe or config.accept_edits else None
    source.show_recipe()
    return _run_session(config, edited or source.recipe, host, source)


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
    _require_a_kept_folder(changed(shared, out=queue.entries[0].folder), queue.host)
    with kernel.shown_once(open_experiment(shared, queue.host).describe()):
        queue.work()
    return queue.table()


def _not_inherited(old: Config, host: Host) -> dict[str, Any]:
    """The settings that belonged to the last session, or to its machine."""
    anew: dict[str, Any] = {"resume": "require", "session_steps": None, "accept_edits": False, "recipe": None}
    if not host.output:  # a limit on Kaggle may be a competition's rule, which holds for every session
        anew["hours"] = Config().hours
    found = devices.resolve("auto")
    if found != "cpu" and old.device != "cpu":
        anew["processes"] = None
        if not devices.available(old.device):
            anew |= {"device": found, "precision": "auto"}
    return anew


def _require_a_kept_folder(config: Config, host: Host) -> None:
    """Nobody reads a saved version's warnings in time. A folder that `tempfile` made is meant to be thrown away."""
    out = Path(config.out or "")
    if not (host.output and host.shields_errors and config.epochs) or host.keeps(out):
        return
    temporary = Path(tempfile.gettempdir()), host.scratch()
    if not any(one.parent in temporary and re.fullmatch(r"tmp\w{8}", one.name) for one in (out, *out.parents)):
        raise UserError(
            f"{out} is not in {host.output}, so the run would be gone when this version ends.\n"
            "Leave `out` unset. For a run that you do not want to keep, set out=tempfile.mkdtemp()."
        )


@hardware.flags_restored()
def _run_session(config: Config, text: str | None, host: Host, source: Run | None = None) -> Run:
    """`text` is the recipe, and `source` the run that the user chose to resume."""
    _require_a_kept_folder(config, host)
    release_last_error()
    clock = start_clock(host, config.hours, config.margin_minutes, config.session_steps)
    count = hardware.process_count(config)
    distributed.join()
    with Claim(Path(config.out or ""), host, config.name, config.output_gb).held() as claim:
        backup = distributed.on_first(lambda: _begin_session(config, text, claim, source))
        if source is None:  # `resume` has shown the run's own
            say(kernel.which_recipe(config.recipe))
        run = Run(claim.folder, host)
        try:
            _guarded_work(run, clock, count, claim, backup)
        except Exception as error:
            # An unreadable image is found by building the cache, which may have taken hours.
            if not (host.shields_errors and (run.has_trained() or isinstance(error, Unreadable))):
                raise
            shout(FAILED)
        claim.shield()
        if host.output and ranks.is_first():
            run.note(on_top=_end_session(claim, clock, run))
    summary = run.summary()
    # A notebook's last cell shows all of it. An error, or how a saved version goes on, is not left for that.
    is_urgent = run.state == "failed" or (run.state == "paused" and host.unattended)
    if kernel.current() is not None and not is_urgent:
        summary = f"{summary.splitlines()[0]} Show the run in a cell to see what comes next."
    say(summary)
    return run


def _begin_session(config: Config, text: str | None, claim: Claim, source: Run | None = None) -> Backup:
    """Bring the run that goes on into the claimed folder, give it these settings, and carry the other runs."""
    host = claim.host
    claim.bring(config.resume, source.folder if source else None)
    # On Kaggle this run may be a stranger's output, whose code only `resume` may run, after showing it.
    backup = open_run(config, text, trusted=source is not None or not host.output)
    run = Run(claim.folder, host)
    last = run.status
    # A typo leaves a finished run finished. In a saved version, though, the status is all that tells of a failure.
    if last["state"] != "finished" or host.unattended:
        backup.pop(run.status_file, None)
    run.note(state="running", error=None, reason=None, on_top=None, sessions=last["sessions"] + 1)
    claim.carry_others()
    carry_blends(host)
    if config.epochs and (not run.has_trained() or trains_further(run, config)):
        hardware.warn_of_an_idle_accelerator(config, "trains", bool(host.output))
    return backup


def _guarded_work(
    run: Run, clock: Clock, count: int, claim: Claim, backup: Backup, lane: launcher.Lane | None = None
) -> None:
    """Have `work` done, here or in `count` processes. A failure is recorded in the run, and raised."""
    step = run.step
    try:
        with clock.listening():
            if distributed.on_first(lambda: clock.left() <= 0):
                distributed.on_first(lambda: run.note(state="paused", reason="the session's time is used up"))
            elif count > 1 or lane or run.host.trains_apart:
                launcher.work_apart(__name__, run, clock, count, claim.lock, lane)
            else:
                work(run.folder, clock, run.host)
    except BaseException as error:
        if ranks.is_first():
            with contextlib.suppress(UserError, OSError):  # on a full disk the first error is the one to show
                if isinstance(error, KeyboardInterrupt):
                    run.note(state="paused", reason="it was interrupted twice")
                else:
                    run.note(state="failed", error=describe(error))
                for path, content in backup.items() if run.step == step else ():
                    write_whole(path, content)
        raise


def work(folder: Path, clock: Clock, host: Host) -> None:
    """One session's work on a run, in each process that trains. It leaves the run paused or finished, or raises."""
    from kitlib.training.trainer import Trainer  # it imports timm, which a process that only supervises can do without

    run = Run(folder, host)
    trainer = Trainer(run, clock)
    try:
        with trainer.quota.checking_writes(), hardware.advising_on_batch_size(run.config, trainer.device):
            trainer.check_data(show_summary=kernel.say_unless_shown)
            # It tries the test data and the sample now, and not after hours of training.
            submitter = Submitter(trainer.experiment, run) if ranks.is_first() else None
            left, cache = trainer.prepare()
            if left and cache is not None:
                if submitter:
                    submitter.set_aside_earlier()
                trainer.train(left, cache)
            if submitter:
                trainer.write_oof()
                submitter.finish(trainer.device, clock)
        trainer.note(state="finished", reason=None)
    except Paused as pause:
        trainer.note(state="paused", reason=str(pause))


def _end_session(claim: Claim, clock: Clock, present: Run | None) -> str | None:
    """On Kaggle, put the best submission on top and hand on the caches. Returns whose submission it is."""
    whose = put_best_on_top(claim.quota, present)
    if claim.host.output and not claim.host.scoring:
        carry_caches(claim.quota, claim.host.output / CACHES, lambda: clock.now() < clock.kill_at)
    return whose


def release_last_error() -> None:
    """A notebook keeps its last error for the debugger, and with it the failed loop's model on the device."""
    last = error = getattr(sys, "last_value", None)
    while error:
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            frame.f_locals  # noqa: B018  (before Python 3.13, only this refreshes a frame's copy of its names)
        error = error.__context__
    if last:
        gc.collect()


@dataclasses.dataclass(eq=False)
class Entry:
    """One experiment of the list, and how it stands."""

    changes: dict[str, Any]
    folder: Path  # named after its run
    state: str = "waiting"
    error: str = ""


class Queue:
    """One call of `sweep`. A lane trains one experiment at a time, and there is a lane for each GPU."""

    def __init__(self, shared: Config, entries: list[Entry]) -> None:
        self.shared, self.entries, self.host = shared, entries, current_host()
        self.clock = start_clock(self.host, shared.hours, shared.margin_minutes, shared.session_steps)
        self.count = hardware.process_count(shared)
        # An experiment that starts from another's weights has to wait for it.
        sources = {Path(str(entry.changes.get("weights"))).name for entry in entries}
        self.lanes = 1 if sources & {entry.folder.name for entry in entries} else min(self.count, len(entries))
        self.turn = threading.Lock()  # one lane at a time reads recipes and copies runs
        self.is_paused = False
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
            say(_end_session(claim, self.clock, self.last) or "There is no submission yet.")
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
            if found and _is_done(found, config):
                entry.state, entry.folder = "finished", found.folder
                if not self.host.scoring:  # then it holds the answers for other images
                    self.last = found
                return
            if self.is_paused or self.clock.interrupted or self.clock.left() <= 0:
                entry.state = "paused" if found else "waiting"
                return
            say(f"\nExperiment {self.entries.index(entry) + 1} of {len(self.entries)}. {words}".rstrip())
            claim = stack.enter_context(Claim(entry.folder, self.host, config.name, config.output_gb).held(quiet=True))
            backup = _begin_session(config, text, claim)
        run = self.last = Run(entry.folder, self.host)
        step, is_alone = run.step, self.lanes == 1
        clock = copy.deepcopy(self.clock) if is_alone else self.clock  # one in this process learns a model's pace
        own_lane = None if is_alone else launcher.Lane(lane, self.lanes, run.name)
        _guarded_work(run, clock, self.count if is_alone else 1, claim, backup, own_lane)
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


def _is_done(run: Run, config: Config) -> bool:
    """Whether the run holds all that is asked for, so that it need not even predict again."""
    if trains_further(run, config):
        return False
    old, folds = run.config, run.split.folds
    has_gone_on = set(trained_folds(old, folds)) > set(trained_folds(config, folds))  # as a screen's winner does
    answers_alike = all(getattr(old, name) == getattr(config, name) for name in ("metric", "tta", "mask_size"))
    return has_gone_on or (run.state == "finished" and answers_alike)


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
        entries[name] = Entry(changes, Path(shared.out or "").with_name(name))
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
