"""One session's work on a run: check the data, get the cache, train the folds that are left, and write their results.

Several processes train in rounds: a fold for each, which is then what a single device would train, or one that all
share. Every file here follows from the folds' checkpoints, so a kill loses nothing: the next session writes it again.
"""

import copy
import gc
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.files import locked
from kitlib.base.report import Progress, duration, say, warn
from kitlib.config import USUAL_LR, changed
from kitlib.loading.limits import Unreadable
from kitlib.loading.prepare import Cache, stored_sizes
from kitlib.models.optim import default_lr
from kitlib.models.weights import read_own_weights, read_weights, write_weights
from kitlib.runs.checkpoint import Checkpoint, Checkpoints, Damaged, read_state, snapshot, write_state
from kitlib.runs.quota import DiskQuota
from kitlib.session import devices, distributed
from kitlib.session.clock import OUT_OF_STEPS, OUT_OF_TIME, Clock, Paused
from kitlib.session.devices import Device
from kitlib.session.distributed import on_first
from kitlib.session.loop import LoopState
from kitlib.training import hardware, oof, probe
from kitlib.training.diff import other_data, trains_further
from kitlib.training.doctor import Doctor, TooLate
from kitlib.training.experiment import Experiment, weights_identity, weights_of
from kitlib.training.fold import Fold
from kitlib.training.record import HISTORY, Best, FoldRecord, SavedFold
from kitlib.training.room import Room, first_model, measure_model
from kitlib.training.run import Run

SMALL_MODEL_BYTES = 10**7  # not worth a garbage collection after each fold

Rounds = list[list[int]]  # each has a fold for every process, or one that all of them share


class Outcome(NamedTuple):
    """Of one process's part in a round."""

    saved: SavedFold | None = None
    steps: int = 0
    pause: str | None = None
    out_of_memory: bool = False


class Trainer:
    """Every process makes one, and calls `check_data`, `prepare` and `train`. Only the first writes the run's files."""

    def __init__(self, run: Run, clock: Clock) -> None:
        self.run, self.clock, self.host = run, clock, run.host
        config = run.config
        trains = config.epochs > 0 and (not run.has_trained() or trains_further(run, config))
        self.device = hardware.device_for(config if trains else hardware.without_absent_device(config), [run])
        self.experiment = Experiment(config, run.load_recipe(), run.host, run)
        self.quota = DiskQuota(run.host, config.output_gb, run.folder)
        self.folds: dict[int, SavedFold] = {}  # as far as they are known, without their weights
        self.has_room = False  # for a fold in each process; only the first one knows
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
            raise UserError(
                f"The starting weights of the run {run.name!r} were trained on all its folds but fold {unseen}.\n"
                "For more folds, start a new run with the folder of their run as `weights`."
            )
        lacking = [index for index in experiment.chosen_folds if not run.start_weights(index)]
        if not lacking:
            return
        if not given or not Path(given).exists():
            raise UserError(f"Fold {lacking[0]} needs the weights that this run began with.\nSet `weights` to them.")
        if Path(given).is_file():
            write_weights(run.folder / "start.safetensors", snapshot(read_weights(Path(given))))
            return
        other = Run(given)
        trained = other.folds_with("best.safetensors")
        absent = set(lacking) - set(trained)
        if absent:
            raise UserError(f"{given} has no weights for fold {min(absent)}.\nSet only_folds, or name a weights file.")
        for index in trained:
            if not run.start_weights(index):
                write_weights(run.folder / f"fold{index}" / "start.safetensors", weights_of(other, index))

    # Before the first step

    def prepare(self) -> tuple[list[int], Cache | None]:
        """The folds that are left to train, and the cache for them."""
        left = on_first(self._load_folds)
        self._note_finished_folds()
        if left:
            device, time_left = self.device, duration(max(self.clock.left(), 0))
            if self.experiment.settings.epochs:
                say(f"Training on {device.describe()} in {device.precision}, with {time_left} left in this session.")
            self.experiment.recipe.warn_of_misspelt_hooks()
            if self.experiment.settings.probe:
                probe.require_suitable(self.experiment.task(left[0]))
                say("This is a probe: only the last layer is fitted, so epochs, lr and augmentation play no part.")
            else:
                self._choose_epochs()
        else:
            say("Nothing was trained: this run had finished.")
        cache = self._prepare_cache(left) if left or self._hands_on_cache() else None
        if self.experiment.config.epochs == 0:
            raise Paused("epochs=0 only builds the cache")
        return left, cache

    def _choose_epochs(self) -> None:
        """Turn `budget_hours` into epochs, once. From then on this is a run that was given that many."""
        experiment, hours = self.experiment, self.experiment.settings.budget_hours
        if not (hours and experiment.settings.epochs) or on_first(lambda: self.run.has("budget")):
            return
        clock = copy.copy(self.clock)  # the trial's steps are not the session's, and teach its clock nothing
        clock.steps_left, clock.expected = None, dict(clock.expected)
        try:
            epochs, seconds = distributed.gather(Doctor(experiment, self.device, clock).fit_budget())[0]
        except TooLate:
            raise Paused(OUT_OF_TIME) from None
        if seconds > hours * 3600:
            warn(f"Even one epoch does not fit into budget_hours={hours:g}. It is trained, in {duration(seconds)}.")
        say(f"Chose epochs={epochs} for budget_hours={hours:g}. The whole run should take {duration(seconds)}.")
        on_first(lambda: self.run.write("budget", {"epochs": epochs}))
        experiment.change(epochs=epochs)
        experiment.recipe = self.run.load_recipe()  # the trial may have changed the recipe's own variables
        on_first(self._write_status)

    def _hands_on_cache(self) -> bool:
        """A finished run, too, copies its cache into the output, for the next experiment."""
        if self.host.output is None or self.host.scoring:
            return False
        experiment = self.experiment
        attached = stored_sizes(experiment.data, experiment.other_caches, experiment.recipe.preprocess)
        return experiment.cache_size in attached

    def _prepare_cache(self, left: list[int]) -> Cache:
        experiment = self.experiment
        limits = on_first(lambda: self._share_out_room(left))
        experiment.config = changed(experiment.config, lr=self.run.config.lr or USUAL_LR)  # it may be chosen just now
        built: list[Cache] = []  # by the first process; the others then find it
        on_first(lambda: built.append(experiment.builder(tick=self._cache_timer(), **limits).build()))
        self.clock.begin(None)
        cache = built[0] if built else experiment.builder(**limits).build()
        if not experiment.pinned:
            used = {"size": experiment.cache_size, "storage": cache.storage, "block": cache.block}
            experiment.pinned = distributed.gather(used)[0]
            on_first(lambda: self.run.write("cache-used", experiment.pinned))
            self.note(progress="all images cached")
        if on_first(lambda: self._split_again(cache)):
            experiment.split = self.run.split
        skipped = on_first(lambda: self._rows_to_skip(cache))
        if skipped:
            experiment.pinned |= {"skipped": skipped}
        self.note(cached=True, cache=cache.folder and str(cache.folder.resolve()))
        return cache

    def _share_out_room(self, left: list[int]) -> dict[str, Any]:
        """Returns the cache's limits. Building the model this early also finds a wrong name or missing weights."""
        experiment, config = self.experiment, self.experiment.config
        model_bytes = self.run.status.get("model_bytes")
        if not (model_bytes and self.run.has_trained()):
            first = experiment.chosen_folds[0]
            pretrained = config.pretrained and config.epochs > 0 and not self.run.start_weights(first)
            model = first_model(experiment, pretrained)
            model_bytes = measure_model(model)
            self.note(model_bytes=model_bytes)
            if experiment.settings.lr is None and config.epochs and not config.probe:
                lr, why = default_lr(model, config, experiment.steps(first))
                self.run.write("rate", {"lr": lr})
                experiment.rate_note = f"Chose the learning rate lr={lr:g}, because {why}. Set `lr` to use another."
        room = Room(experiment, self.quota, model_bytes, left)
        room.require()
        self.has_room = room.fits(folds_at_once=ranks.world())
        return room.for_cache()

    def _cache_timer(self) -> Callable[[int, int, bool], None]:
        """What the builder calls as it goes. `kept` is whether its work will outlast this session."""
        clock = self.clock
        first: tuple[float, int] | None = None  # the time and the count at the first call

        def tick(done: int, total: int, kept: bool) -> None:
            nonlocal first
            first = first or (clock.now(), done)
            spent = clock.now() - first[0]
            needed = spent / max(done - first[1], 1) * total
            if not kept and spent > min(30, clock.limit / 20) and needed > clock.limit:
                raise UserError(
                    f"This run could never make progress: its cache is too large for the output, and building it takes "
                    f'{duration(needed)}, more than a session.\nSet a smaller cache_size, or storage="source".'
                )
            reason = clock.objection("cache")
            if reason:
                if kept:
                    self.note(progress=f"{done} images cached")
                raise Paused(f"{reason}, with {done:,} of {total:,} images cached")

        return tick

    def _split_again(self, cache: Cache) -> bool:
        """Before the first step, and only if the cache has shown more identical images."""
        experiment = self.experiment
        split = None if self.run.has_trained() else experiment.split_with_cached_copies(cache)
        if split is None:
            return False
        say("\n".join(note for note in split.notes if note not in experiment.split.notes))
        experiment.split = split
        self.run.store_split(split)
        for index in experiment.chosen_folds:
            self.run.write(f"fold{index}/task", {"fitted": experiment.fit_task(index)})
        return True

    def _rows_to_skip(self, cache: Cache) -> list[int]:
        """Those that cannot be read. They are stored, so a row that was left out once stays out in every session."""
        experiment, run = self.experiment, self.run
        earlier = experiment.pinned.get("skipped", [])
        new = sorted(set(cache.unreadable) - set(earlier))
        rows = sorted([*earlier, *new])
        if new:
            if run.folds_with("best.safetensors"):  # its validations are stored row by row
                raise Unreadable(
                    f"{cache.unreadable[new[0]]}\nThe run {run.name!r} has used that image, and cannot go on without "
                    "it. Attach the data again, or choose another `name` (or `out`) for a new run."
                )
            folds = np.delete(experiment.folds, rows)
            for fold in experiment.chosen_folds:
                if (folds == fold).all() or (experiment.settings.folds and not (folds == fold).any()):
                    raise UserError(
                        f"Without the images that cannot be read, fold {fold} has none to train on or none to "
                        "validate.\nMend those files, or use fewer folds."
                    )
            if run.has_trained():
                warn("The run has begun with those images in its order, so the rest of this epoch is dealt anew.")
            run.write("cache-used", experiment.pinned | {"skipped": rows})
        if rows:
            total = len(experiment.data)
            say(f"{len(rows):,} of {total:,} rows are skipped: they are neither trained on nor validated.")
            run.note(skipped=len(rows))
        return rows

    # Training

    def train(self, left: list[int], cache: Cache) -> None:
        """Train these folds, round by round, until all are done or the clock raises `Paused`."""
        if not cache.form.photographic:
            on_first(lambda: self._pin_levels(left, cache))
        if self.experiment.settings.probe:
            on_first(lambda: self._fit_probe(left, cache))
            return
        apart = self.has_room and self.experiment.recipe.can_train_alone
        rounds = on_first(lambda: rounds_of(self.run, left, apart))
        while left:
            reason = self.clock.objection("fold start")
            if distributed.agree(bool(reason)):
                raise distributed.shared_pause(reason)
            folds = next(folds for folds in rounds if set(folds) & set(left))
            if len(folds) == 1:
                self._train_fold(folds[0], cache, self.device, beside_others=False)
            elif not self._train_side_by_side([index for index in folds if index in left], cache):
                warn("A whole batch does not fit on one device, so the devices share each fold from here on.")
                rounds = on_first(lambda: _pin_rounds(self.run, left, apart=False))  # noqa: B023  (called at once)
            left = distributed.gather([index for index in left if not self._is_done(index)])[0]
            if left and ranks.is_first() and any(fold.record.ended for fold in self.folds.values()):
                self.write_oof()

    def _fit_probe(self, left: list[int], cache: Cache) -> None:
        try:
            for fitted in probe.fit_folds(self.experiment, left, cache, self.device, self.clock):
                self.store_fold(*fitted)
        except Paused as pause:
            self.note(progress=str(pause))  # it says how many images are embedded
            raise

    def _pin_levels(self, folds: list[int], cache: Cache) -> None:
        """What is no photograph is normalised by the statistics of each fold's training rows."""
        for index in folds:
            if not self.run.has(f"fold{index}/levels"):
                self.clock.begin(None)  # a sign of life
                # The folds of a probe share one pass of the backbone, and so one scale.
                shared = self.experiment.settings.probe
                levels = cache.levels if shared else cache.levels_of(self.experiment.rows(index)[0])
                self.run.write(f"fold{index}/levels", levels.stored())

    def _train_fold(self, index: int, cache: Cache, device: Device, beside_others: bool) -> None:
        def written(checkpoint: Checkpoint) -> None:
            self._publish(index, SavedFold.of(checkpoint["loop"]), checkpoint["partial"], beside_others)
            if not beside_others:
                self._note_finished_folds()

        experiment = self.experiment
        loop = experiment.train_loop(index, self.run.folder / f"fold{index}", self.clock, device, written=written)
        fold = Fold(experiment, index, loop, *experiment.loaders(index, cache, device))
        try:
            experiment.recipe.fit(fold)
            fold.finish()
        finally:
            # A fold, its loop and its optimizer refer to each other, and hold their memory until they are collected.
            del fold, loop
            if device.kind != "cpu" or self.run.status.get("model_bytes", 0) > SMALL_MODEL_BYTES:
                gc.collect()

    def _train_side_by_side(self, folds: list[int], cache: Cache) -> bool:
        """Returns whether the devices had the memory for it."""
        if len(folds) > 1:
            say(f"Folds {' and '.join(map(str, folds))} train side by side, each in a process of its own.")
        self.folds |= distributed.gather({index: self.folds[index] for index in folds if index in self.folds})[0]
        rank, steps_left = ranks.rank(), self.clock.steps_left
        if steps_left is not None:  # `session_steps` counts those of all folds together
            self.clock.steps_left = len(range(rank, steps_left, len(folds)))
        outcomes = distributed.gather(self._train_alone(folds[rank], cache) if rank < len(folds) else Outcome())
        if steps_left is not None:
            self.clock.steps_left = steps_left - sum(outcome.steps for outcome in outcomes)
        self.folds |= {index: outcome.saved for index, outcome in zip(folds, outcomes, strict=False) if outcome.saved}
        if ranks.is_first():
            self._write_status()
        self._note_finished_folds()
        for outcome in outcomes:
            if outcome.pause not in (None, OUT_OF_STEPS):  # steps that one fold did not need go to the others
                raise Paused(outcome.pause)
        return not any(outcome.out_of_memory for outcome in outcomes)

    def _train_alone(self, index: int, cache: Cache) -> Outcome:
        config, granted = self.experiment.settings, self.clock.steps_left or 0
        pause, out_of_memory = None, False
        Progress.hidden = not ranks.is_first()  # the screen has room for one bar
        try:
            with ranks.alone():
                self.clock.require("fold start")
                device = devices.select(config.device, config.precision, config.compile)
                self._train_fold(index, cache, device, beside_others=True)
        except Paused as error:
            pause = str(error)
        except torch.OutOfMemoryError:
            out_of_memory = True
        finally:
            Progress.hidden = False
        gc.collect()  # the error has held on to the fold until now
        self.clock.begin(None)  # waiting for the others is no part of any work
        return Outcome(self.folds.get(index), granted - (self.clock.steps_left or 0), pause, out_of_memory)

    # Results

    def store_fold(self, index: int, weights: dict[str, torch.Tensor], records: np.ndarray) -> None:
        """Finish a fold that was fitted without a loop. It has no checkpoint, and no more epochs reopen it."""
        experiment, folder = self.experiment, self.run.folder / f"fold{index}"
        loss = score = math.nan
        if len(records):
            loss = float(records[:, 0].mean(dtype=np.float64))
            score = experiment.score(experiment.task(index), records[:, 1:], experiment.rows(index)[1])
        row = dict.fromkeys(HISTORY, math.nan) | {
            "fold": index,
            "epoch": 0,
            "step": 1,
            "val_loss": loss,
            "score": score,
        }
        record = FoldRecord([row], Best(math.nan, loss, score, records, None, 1), stopped_early=True)
        write_weights(folder / "best.safetensors", weights)
        shutil.copyfile(folder / "best.safetensors", folder / "last.safetensors")
        self._publish(index, SavedFold(LoopState((experiment.settings.seed, index), epoch=1, steps=1), record), {})
        self._note_finished_folds()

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
                self._publish(index, SavedFold.of(checkpoint["loop"]), checkpoint["partial"])
        self._write_status()
        return [index for index in self.experiment.chosen_folds if not self._is_done(index)]

    def _is_done(self, index: int) -> bool:
        return index in self.folds and self.folds[index].record.covers(self.experiment.config.epochs)

    def _note_finished_folds(self) -> None:
        """Their checkpoints may be given up for room."""
        self.note(finished_folds=[f"fold{index}" for index in self.folds if self._is_done(index)])

    def _publish(self, index: int, saved: SavedFold, partial: dict[Any, Any], beside_others: bool = False) -> None:
        """Bring the run's files up to a fold's checkpoint. `partial` has the batches of a validation under way."""
        run, before = self.run, self.folds.get(index)
        best, published = saved.record.best, before.record.best if before else None
        is_published = best and published and (best.step, best.loss) == (published.step, published.loss)
        if best and best.weights is not None and not is_published:
            write_weights(run.folder / f"fold{index}" / "best.safetensors", best.weights)
        self.folds[index] = saved.without_weights()
        if saved.record.ended:
            write_state(run.folder / f"fold{index}" / "result.ckpt", self.folds[index].stored())
        validated = sum(map(len, partial.values()))
        progress = f"fold {index}, step {saved.state.steps}, epoch {saved.state.epoch}, {validated} validated"
        if not beside_others:
            self._write_status(progress=progress)
            return
        # Other processes train other folds, of which only the files know. The whole status follows when all stop.
        with locked(run.folder / f"fold{min(self.experiment.chosen_folds)}", waiting=lambda: None):
            others = run.history.query(f"fold != {index}").to_dict("records")
            self._write_history([*others, *saved.record.history])
            new_steps = saved.state.steps - (before.state.steps if before else 0)
            run.note(step=run.status["step"] + new_steps, progress=progress)

    def _write_history(self, rows: list[dict[str, float]]) -> None:
        logged = sorted({name for row in rows for name in row}.difference(HISTORY))
        rows = sorted(rows, key=lambda row: row["fold"])
        self.run.write_table("history.csv", pd.DataFrame(rows, columns=HISTORY + logged))

    def _write_status(self, **fields: Any) -> None:
        experiment, folds = self.experiment, dict(sorted(self.folds.items()))
        self._write_history([row for fold in folds.values() for row in fold.record.history])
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
        self.run.note(step=step, total_steps=sum(map(experiment.steps, {*experiment.chosen_folds, *folds})), **fields)

    def write_oof(self) -> None:
        """The out-of-fold predictions of the folds that have ended, and their score together."""
        experiment = self.experiment
        if not experiment.settings.folds:
            return
        ids, parts = experiment.data.ids.to_numpy(), []
        for index, fold in sorted(self.folds.items()):
            if fold.record.ended and fold.record.best:
                rows, task = experiment.rows(index)[1], experiment.task(index)
                parts.append(oof.Part(index, task, rows, ids[rows], experiment.targets(rows), fold.record.best.records))
        task, rows = parts[0].task, np.concatenate([part.rows for part in parts])
        records = np.concatenate([part.records[:, 1:] for part in parts])
        self.run.note(metric=task.metric_name, score=experiment.score(task, records, rows))
        del records  # the table needs the memory
        oof.write(self.run, parts, self.clock)


def rounds_of(run: Run, left: list[int], apart: bool) -> Rounds:
    """A run keeps its rounds while it has as many processes, so that a pause changes no result."""
    if not run.has_trained():
        return _pin_rounds(run, left, apart)
    if not run.has("rounds"):  # it began under a kitlib that shared every fold
        return [[fold] for fold in left]
    stored = run.read("rounds")
    if stored["processes"] == ranks.world() and set(left) <= {fold for folds in stored["rounds"] for fold in folds}:
        if apart or all(len(folds) == 1 for folds in stored["rounds"] if set(folds) & set(left)):
            return stored["rounds"]
        warn("The recipe or the output's room no longer allows a fold for each device, so the devices share each fold.")
    return _pin_rounds(run, left, apart)


def _pin_rounds(run: Run, left: list[int], apart: bool) -> Rounds:
    width = ranks.world() if apart else 1
    whole = len(left) - len(left) % width
    rounds = [left[first : first + width] for first in range(0, whole, width)] + [[fold] for fold in left[whole:]]
    run.write("rounds", {"processes": ranks.world(), "rounds": rounds})
    return rounds
