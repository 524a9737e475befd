"""One session's work on a run: check the data, get the cache, train the folds that are left, and write their results.

Several processes train in rounds: a fold for each, which is then what a single device would train, or one that all
share. Every file here follows from the folds' checkpoints, so a kill loses nothing: the next session writes it again.
"""

import copy
import functools
import gc
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.files import locked
from kitlib.base.report import Progress, duration, say, warn
from kitlib.data.folds import copies_among, first_of_each
from kitlib.loading.limits import Unreadable
from kitlib.loading.prepare import Cache
from kitlib.models.optim import default_lr
from kitlib.models.weights import read_own_weights, read_weights, write_weights
from kitlib.runs.checkpoint import Checkpoint, Checkpoints, Damaged, read_state, snapshot, write_state
from kitlib.runs.quota import DiskQuota
from kitlib.session import devices, distributed
from kitlib.session.clock import Clock, Paused
from kitlib.session.devices import Device
from kitlib.session.distributed import on_first
from kitlib.session.loop import LoopState
from kitlib.training import hardware, oof
from kitlib.training.diff import has_work_left, other_data
from kitlib.training.doctor import Doctor
from kitlib.training.experiment import Experiment, weights_identity
from kitlib.training.fold import Fold
from kitlib.training.probe import Probe
from kitlib.training.record import HISTORY, Best, FoldRecord, SavedFold
from kitlib.training.room import Room, first_model, measure_model
from kitlib.training.run import Run


class Trainer:
    """Every process makes one, and calls `check_data`, `prepare` and `train`. Only the first writes the run's files."""

    def __init__(self, run: Run, clock: Clock) -> None:
        self.run, self.clock = run, clock
        config = run.config
        trains = has_work_left(run, config)
        self.device = hardware.device_for(config if trains else hardware.without_absent_device(config), [run])
        self.experiment = Experiment(config, run.load_recipe(), run.host, run)
        self.quota = DiskQuota(run.host, config.output_gb, run.folder)
        self.folds: dict[int, SavedFold] = {}  # as far as they are known, without their weights
        self.probe: Probe | None = None
        if run.status.get("device") == self.device.kind:
            clock.recall(run.status["durations"])
        hardware.allow_for_compiling(clock, self.device)

    def note(self, **fields: Any) -> None:
        """Write these into status.json, with how long each kind of work takes, for the next session's clock."""
        if ranks.is_first():
            learned = {"device": self.device.kind, "durations": self.clock.expected}
            self.run.note(**learned, compilations=self.device.compilations(), **fields)

    # The data

    def check_data(self, show_summary: Callable[[str], None]) -> None:
        """Store what a new run has read, and refuse other data for one that goes on."""
        self.experiment.data  # noqa: B018  (every process reads it, side by side)
        on_first(lambda: self._pin_data(show_summary))

    def _pin_data(self, show_summary: Callable[[str], None]) -> None:
        experiment, run = self.experiment, self.run
        now = experiment.identity()
        if not run.has("data"):
            show_summary(experiment.describe())
            form = experiment.surveyed.form
            run.store_split(experiment.split)
            start = weights_identity(experiment.settings.weights)
            run.write("data", {**now, "form": form.stored(), "start": start})
        if not run.has_trained():
            run.write("validation", {"keep": "last"})
        objection = other_data(run, now, experiment.settings.data)
        if objection:
            raise UserError(objection)
        if run.read("data")["start"]:
            self._copy_start_weights()
        for index in experiment.chosen_folds:
            if not run.has(f"fold{index}/task"):
                run.write(f"fold{index}/task", {"fitted": experiment.fit_task(index)})

    def _copy_start_weights(self) -> None:
        """The run keeps a copy of its `weights`, so that later folds and sessions need nothing attached."""
        experiment, run = self.experiment, self.run
        given, unseen = experiment.settings.weights, experiment.split.only_fold
        if unseen is not None and experiment.chosen_folds != [unseen]:
            raise UserError(f"The starting weights were trained on all folds but {unseen}.\nSet only_folds=[{unseen}].")
        for index in experiment.chosen_folds:
            if run.start_weights(index):
                continue
            # Each fold starts from its namesake in another run, and all of them from one file.
            file, kept = Path(given or ""), run.folder / "start.safetensors"
            if file.is_dir():
                file, kept = file / f"fold{index}" / "best.safetensors", run.folder / f"fold{index}" / kept.name
            if not (given and file.is_file()):
                raise UserError(f"{given} has no weights for fold {index}.\nSet `weights` again, or `only_folds`.")
            write_weights(kept, snapshot(read_weights(file)))

    # Before the first step

    def prepare(self) -> tuple[list[int], Cache | None]:
        """The folds that are left to train, and the cache for them."""
        left = on_first(self._load_folds)
        if not left:
            say("Nothing was trained: this run had finished.")
            return left, None
        settings, device, time_left = self.experiment.settings, self.device, duration(max(self.clock.left(), 0))
        say(f"Training on {device.describe()} in {device.precision}, with {time_left} left in this session.")
        self.experiment.recipe.warn_of_misspelt_hooks()
        if settings.probe:
            self.probe = Probe(self.experiment, self.run)
            say("This is a probe: only the last layer is fitted, so epochs, lr and augmentation play no part.")
        elif settings.budget_hours and settings.epochs and not on_first(lambda: self.run.has("budget")):
            self._choose_epochs(settings.budget_hours)
        limits = on_first(lambda: self._plan(left))
        built: list[Cache] = []  # by the first process; the others then find it
        on_first(lambda: built.append(self._build_cache(limits)))
        if settings.epochs == 0:
            raise Paused("epochs=0 only builds the cache")
        self.experiment.reload(self.run)
        return left, built[0] if built else self.experiment.builder(**limits).build()

    def _choose_epochs(self, hours: float) -> None:
        """Turn `budget_hours` into epochs, once. From then on this is a run that was given that many."""
        clock = copy.copy(self.clock)  # the trial's steps are not the session's, and teach its clock nothing
        clock.expected = dict(clock.expected)
        doctor = Doctor(self.experiment, self.device, clock)
        epochs, seconds = doctor.fit_budget(doctor.measure())
        if seconds > hours * 3600:
            warn(f"Even one epoch does not fit into budget_hours={hours:g}. It is trained, in {duration(seconds)}.")
        say(f"Chose epochs={epochs} for budget_hours={hours:g}. The whole run should take {duration(seconds)}.")
        on_first(lambda: self.run.write("budget", {"epochs": epochs}))
        self.experiment.reload(self.run)
        self.experiment.recipe = self.run.load_recipe()  # the trial may have changed the recipe's own variables

    def _plan(self, left: list[int]) -> dict[str, Any]:
        """Choose the rate, and return the cache's limits. This early, a wrong model or missing weights cost nothing."""
        experiment, config = self.experiment, self.experiment.config
        begins = config.epochs > 0 and not self.run.has_trained()
        if self.probe and config.epochs:
            model = self.probe.model(left[0])
        else:
            model = first_model(experiment, config.pretrained and begins and not self.run.start_weights(left[0]))
        if begins and experiment.settings.lr is None and not self.probe:
            lr = default_lr(model, config, experiment.steps(left[0]))
            self.run.write("rate", {"lr": lr})
            say(f"Chose lr={lr:g} for this model. Set `lr` to use another.")
        room = Room(experiment, self.quota, measure_model(model), left)
        room.require()
        return room.for_cache()

    def _build_cache(self, limits: dict[str, Any]) -> Cache:
        """Before the first step, the run also pins how the cache is stored, and which rows cannot be read."""
        experiment, run = self.experiment, self.run
        cache = experiment.builder(tick=self._while_caching, **limits).build()
        self.clock.begin(None)
        skipped = experiment.pinned.get("skipped", [])
        if not run.has_trained():
            self._split_again(cache)
            skipped = sorted(cache.unreadable)
            used = {"size": experiment.cache_size, "storage": cache.storage, "block": cache.block}
            run.write("cache-used", used | {"skipped": skipped})
            self._write_status(progress="all images cached")
        elif cache.storage == "source" and cache.unreadable.keys() - skipped and run.history.empty:
            # Without a cache it is the first epoch that meets such an image, and nothing is validated yet.
            skipped = sorted({*skipped, *cache.unreadable})
            run.write("cache-used", experiment.pinned | {"skipped": skipped})
        for row in sorted(set(cache.unreadable) - set(skipped)):  # the order and the validations go by row
            raise Unreadable(f"{cache.unreadable[row]}\nThe run {run.name!r} has used that image. Attach it again.")
        if skipped:
            folds = set(np.delete(experiment.folds, skipped).tolist())
            if experiment.settings.folds and (len(folds) < 2 or not folds.issuperset(experiment.chosen_folds)):
                raise UserError("So many images cannot be read that a fold is empty.\nMend them, or use fewer folds.")
            say(f"{len(skipped):,} of {len(cache):,} rows are skipped: they are neither trained on nor validated.")
        self.note(cached=True, cache=cache.folder and str(cache.folder.resolve()), skipped=len(skipped))
        return cache

    def _while_caching(self, done: int, total: int, kept: bool) -> None:
        """`kept` is whether the cache will outlast this session."""
        reason = self.clock.objection("cache")
        if not reason:
            return
        if kept:
            self.note(progress=f"{done} images cached")
        fix = "" if kept else '. They do not fit into the output: set a smaller cache_size, or storage="source"'
        raise Paused(f"{reason}, with {done:,} of {total:,} images cached{fix}")

    def _split_again(self, cache: Cache) -> None:
        """If the cache shows identical images that the files did not."""
        experiment, checksums = self.experiment, cache.checksums()
        if checksums is None:
            return
        copies = copies_among(checksums, lambda row: cache.example(row).pixels)
        together = np.arange(len(copies)) if experiment.split.groups is None else experiment.split.groups
        if (together == together[first_of_each(copies)]).all():
            return
        split = experiment.new_split(copies)
        say("\n".join(note for note in split.notes if note not in experiment.split.notes))
        experiment.split = split
        self.run.store_split(split)
        for index in experiment.chosen_folds:
            self.run.write(f"fold{index}/task", {"fitted": experiment.fit_task(index)})

    # Training

    def train(self, left: list[int], cache: Cache) -> None:
        """Train these folds, round by round, until all are done or the clock raises `Paused`."""
        if not cache.form.photographic:
            on_first(lambda: self._pin_levels(left, cache))
        if self.probe:
            return on_first(functools.partial(self._fit_probe, self.probe, left, cache))
        rounds = on_first(lambda: rounds_of(self.run, left))
        while left:
            reason = self.clock.objection("fold start")
            if distributed.agree(bool(reason)):
                raise distributed.shared_pause(reason)
            folds = next(folds for folds in rounds if set(folds) & set(left))
            if len(folds) == 1:
                self._train_fold(folds[0], cache, self.device, beside_others=False)
            else:
                self._train_side_by_side([index for index in folds if index in left], cache)
            left = distributed.gather([index for index in left if not self._is_done(index)])[0]
            if left and ranks.is_first() and any(fold.record.ended for fold in self.folds.values()):
                self.write_oof()

    def _pin_levels(self, folds: list[int], cache: Cache) -> None:
        """What is no photograph is normalised by the statistics of each fold's training rows."""
        for index in folds:
            if not self.run.has(f"fold{index}/levels"):
                self.clock.begin(None)  # a sign of life
                # The folds of a probe share one pass of the backbone, and so one scale.
                levels = cache.levels if self.probe else cache.levels_of(self.experiment.rows(index)[0])
                self.run.write(f"fold{index}/levels", levels.stored())

    def _train_fold(self, index: int, cache: Cache, device: Device, beside_others: bool) -> None:
        def written(checkpoint: Checkpoint) -> None:
            self._publish(index, SavedFold.of(checkpoint["loop"]), beside_others)

        experiment = self.experiment
        loop = experiment.train_loop(index, self.run.folder / f"fold{index}", self.clock, device, written=written)
        fold = Fold(experiment, index, loop, *experiment.loaders(index, cache, device))
        try:
            experiment.recipe.fit(fold)
            fold.finish()
        finally:
            del fold, loop
            if device.kind != "cpu":  # a fold, its loop and its optimizer refer to each other, and hold the memory
                gc.collect()

    def _train_side_by_side(self, folds: list[int], cache: Cache) -> None:
        """Each process takes one of these folds, as if it were alone."""
        self.folds |= distributed.gather({index: self.folds[index] for index in folds if index in self.folds})[0]
        config, pause = self.experiment.settings, None
        own = folds[ranks.rank() :][:1]  # none, if one fold of this round is done already
        Progress.hidden = not ranks.is_first()  # the screen has room for one bar
        try:
            with ranks.alone():
                for index in own:
                    device = devices.select(config.device, config.precision, config.compile)
                    self._train_fold(index, cache, device, beside_others=True)
        except Paused as error:
            pause = str(error)
        Progress.hidden = False
        self.clock.begin(None)  # waiting for the others is no part of any work
        for saved in distributed.gather({index: self.folds[index] for index in own if index in self.folds}):
            self.folds |= saved
        on_first(self._write_status)
        if distributed.agree(bool(pause)):
            raise distributed.shared_pause(pause)

    # Results

    def _fit_probe(self, probe: Probe, left: list[int], cache: Cache) -> None:
        """Its folds are fitted without a loop. They have no checkpoint, and no more epochs reopen them."""
        experiment = self.experiment
        for index in left:
            began = self.clock.now()
            try:
                weights, records = probe.fit(index, cache, self.device, self.clock)
            except Paused as pause:
                self.note(progress=str(pause))  # it says how many images are embedded
                raise
            loss = score = math.nan
            if len(records):
                loss = float(records[:, 0].mean(dtype=np.float64))
                score = experiment.score(experiment.task(index), records[:, 1:], experiment.rows(index)[1])
            seconds = round(self.clock.now() - began, 3)
            row = {"fold": index, "epoch": 0, "step": 1, "val_loss": loss, "score": score, "seconds": seconds}
            record = FoldRecord([row], Best(math.nan, loss, score, records, weights, 1), stopped_early=True)
            self._publish(index, SavedFold(LoopState((experiment.settings.seed, index), epoch=1, steps=1), record))

    def _load_folds(self) -> list[int]:
        """Read what is stored, and return the folds that are left to train."""
        for index in self.run.folds_with("*.ckpt"):
            folder = self.run.folder / f"fold{index}"
            if (folder / "result.ckpt").exists():
                try:
                    read_own_weights(folder / "best.safetensors")
                    self.folds[index] = SavedFold.of(read_state(folder / "result.ckpt"))
                except Damaged as error:
                    warn(f"{error} It is made again from the fold's checkpoint.")
            if not self._is_done(index):
                checkpoint = Checkpoints(folder).latest()
                if checkpoint is None:
                    raise UserError(
                        f"{folder} has no checkpoint: it was lost, or given up for room when the fold had finished.\n"
                        "Use an earlier copy of the run, or start a new one with this run's folder as `weights`."
                    )
                self._publish(index, SavedFold.of(checkpoint["loop"]))
        self._write_status()
        return [index for index in self.experiment.chosen_folds if not self._is_done(index)]

    def _is_done(self, index: int) -> bool:
        return index in self.folds and self.folds[index].record.covers(self.experiment.config.epochs)

    def _publish(self, index: int, saved: SavedFold, beside_others: bool = False) -> None:
        """Bring the run's files up to a fold's checkpoint."""
        run, best = self.run, saved.record.best
        new_steps = saved.state.steps - (self.folds[index].state.steps if index in self.folds else 0)
        if best and best.weights is not None:
            write_weights(run.folder / f"fold{index}" / "best.safetensors", best.weights)
        self.folds[index] = saved.without_weights()
        if saved.record.ended:
            write_state(run.folder / f"fold{index}" / "result.ckpt", self.folds[index].stored())
        progress = f"fold {index}, step {saved.state.steps}, epoch {saved.state.epoch}"
        if not beside_others:
            self._write_status(progress=progress)
            return
        # Of the other processes' folds only the file knows. The whole status follows when all have stopped.
        with locked(run.folder / f"fold{min(self.experiment.chosen_folds)}", waiting=lambda: None):
            run.note(step=run.status["step"] + new_steps, progress=progress)

    def _write_status(self, **fields: Any) -> None:
        """history.csv and status.json. The checkpoints of the `finished_folds` may be given up for room."""
        experiment, folds = self.experiment, dict(sorted(self.folds.items()))
        rows = [row for fold in folds.values() for row in fold.record.history]
        logged = sorted({name for row in rows for name in row}.difference(HISTORY))
        self.run.write_table("history.csv", pd.DataFrame(rows, columns=HISTORY + logged))
        fields["finished_folds"] = [f"fold{index}" for index in folds if self._is_done(index)]
        scores = [fold.record.best.score for fold in folds.values() if fold.record.best]
        if scores and experiment.settings.folds:  # until write_oof has the score of all rows together
            task = experiment.task(min(folds))
            picked = {str(index): fold.record.picked_epoch() for index, fold in folds.items()}
            fields |= {
                "metric": task.metric_name,
                "higher_is_better": task.higher_is_better,
                "score": float(np.mean(scores)),
                "picked_epochs": {index: epoch for index, epoch in picked.items() if epoch},
            }
        step = sum(fold.state.steps for fold in folds.values())
        self.note(step=step, total_steps=sum(map(experiment.steps, {*experiment.chosen_folds, *folds})), **fields)

    def write_oof(self) -> None:
        """The out-of-fold predictions of the folds that have ended, and their score together."""
        experiment = self.experiment
        if not experiment.settings.folds:
            return
        ids, parts = experiment.data.ids.to_numpy(), []
        for index, fold in sorted(self.folds.items()):
            if fold.record.ended and fold.record.best:
                rows, task = experiment.rows(index)[1], experiment.task(index)
                parts.append(
                    oof.FoldRows(index, task, rows, ids[rows], experiment.targets(rows), fold.record.best.records)
                )
        task, rows = parts[0].task, np.concatenate([part.rows for part in parts])
        records = np.concatenate([part.records[:, 1:] for part in parts])
        self.run.note(metric=task.metric_name, score=experiment.score(task, records, rows))
        del records  # the table needs the memory
        oof.write(self.run, parts)


def rounds_of(run: Run, left: list[int]) -> list[list[int]]:
    """The folds of each round. A run keeps them while it has as many processes, so that a pause changes no result."""
    if run.has_trained():
        if not run.has("rounds"):  # it began under a kitlib that shared every fold
            return [[fold] for fold in left]
        stored = run.read("rounds")
        if stored["processes"] == ranks.world() and set(left) <= {fold for folds in stored["rounds"] for fold in folds}:
            return stored["rounds"]
    width = ranks.world()
    whole = len(left) - len(left) % width
    rounds = [left[first : first + width] for first in range(0, whole, width)] + [[fold] for fold in left[whole:]]
    run.write("rounds", {"processes": ranks.world(), "rounds": rounds})
    return rounds
