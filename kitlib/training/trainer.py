"""Training a run in one session: check the data, get the cache, and train the folds that are left."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.report import duration, say, warn
from kitlib.config import USUAL_LR, changed
from kitlib.loading.cache import Cache
from kitlib.loading.reuse import stored_sizes
from kitlib.loading.unreadable import Unreadable
from kitlib.models.optim import default_lr
from kitlib.runs.quota import DiskQuota
from kitlib.session import distributed as processes
from kitlib.session.clock import Clock, Paused
from kitlib.session.distributed import on_first
from kitlib.training import diff, hardware, start_weights
from kitlib.training.experiment import Experiment
from kitlib.training.results import Results
from kitlib.training.room import Room, first_model, measure_model
from kitlib.training.rounds import FoldRunner
from kitlib.training.run import Run


class Trainer:
    def __init__(self, run: Run, clock: Clock) -> None:
        self.run, self.clock, self.host = run, clock, run.host
        self.device = hardware.device_for(run.config, [run])
        self.experiment = Experiment(run.config, run.load_recipe(), run.host, run)
        self.quota = DiskQuota(run.host, run.config.output_gb, run.folder)
        self.results = Results(self.experiment, run)
        self.has_room = False  # for a fold in each process; only the first one knows
        status = run.status
        first_steps = dict.fromkeys(
            ("first step", "first validation"), min(self.device.compile_seconds, clock.limit / 10)
        )
        clock.recall(status["durations"] if status.get("device") == self.device.kind else first_steps)

    def note(self, **fields: Any) -> None:
        if ranks.is_first():
            learned = {"device": self.device.kind, "durations": self.clock.expected}
            self.run.note(**learned, compilations=self.device.compilations(), **fields)

    def _note_finished_folds(self) -> None:
        """Their checkpoints may be given up for room."""
        self.note(finished_folds=[f"fold{index}" for index in self.results.folds if self.results.is_done(index)])

    def check_data(self, show_summary: Callable[[str], None]) -> None:
        """Store what a new run has read, and refuse other data for one that goes on."""
        self.experiment.data  # noqa: B018  (every process reads it, side by side)
        on_first(lambda: self._pin_data(show_summary))

    def prepare(self) -> tuple[list[int], Cache | None]:
        """The folds that are left to train, and the cache for them."""
        left = on_first(self.results.take_stock)
        self._note_finished_folds()
        if left:
            time_left = duration(max(self.clock.left(), 0))
            device = self.device
            say(f"Training on {device.describe()} in {device.precision}, with {time_left} left in this session.")
            self.experiment.recipe.warn_of_slips()
        else:
            say("Nothing was trained: this run had finished.")
        cache = self._prepare_cache(left) if left or self._hands_on_cache() else None
        if self.experiment.config.epochs == 0:
            raise Paused("epochs=0 only builds the cache")
        return left, cache

    def train(self, left: list[int], cache: Cache) -> None:
        runner = FoldRunner(self.results, self.clock, self.device, cache, self._note_finished_folds)
        runner.train(left, self.has_room)

    def _hands_on_cache(self) -> bool:
        """A finished run, too, copies its cache into the output, for the next experiment."""
        if self.host.output is None or self.host.scoring:
            return False
        experiment = self.experiment
        return experiment.cache_size in stored_sizes(
            experiment.data, experiment.other_caches, experiment.recipe.preprocess
        )

    def _pin_data(self, show_summary: Callable[[str], None]) -> None:
        experiment, run = self.experiment, self.run
        now = experiment.identity()
        if not run.has("data"):
            show_summary(experiment.describe())
            form = experiment.surveyed.form
            run.store_split(experiment.split)
            run.write(
                "data",
                {**now, "form": form and form.stored(), "start": start_weights.identity(experiment.settings.weights)},
            )
        if not run.has_trained():
            run.write("validation", {"keep": "last"})
        objection = diff.other_data(run, now, experiment.settings.data)
        if objection:
            raise UserError(objection)
        start_weights.store(experiment, run, run.read("data")["start"])
        for index in experiment.chosen_folds:
            if not run.has(f"fold{index}/task"):
                run.write(f"fold{index}/task", {"fitted": experiment.fit_task(index)})

    def _prepare_cache(self, left: list[int]) -> Cache:
        experiment = self.experiment
        budgets = on_first(lambda: self._share_out_room(left))
        experiment.config = changed(experiment.config, lr=self.run.config.lr or USUAL_LR)  # it may be chosen just now
        built: list[Cache] = []
        on_first(lambda: built.append(experiment.builder(tick=self._cache_timer(), **budgets).build()))
        self.clock.begin(None)
        cache = built[0] if built else experiment.builder(verify=False, **budgets).build()
        if not experiment.pinned:
            experiment.pinned = processes.gather(
                {"size": experiment.cache_size, "storage": cache.storage, "block": cache.block}
            )[0]
            on_first(lambda: self.run.write("cache-used", experiment.pinned))
            self.note(progress="all images cached")
        if on_first(lambda: self._split_again(cache)):
            experiment.split = self.run.split
        skipped = on_first(lambda: self._rows_to_skip(cache))
        if skipped:
            experiment.pinned |= {"skipped": skipped}
        experiment.surveyed.probes.clear()
        self.note(cached=True, cache=cache.folder and str(cache.folder.resolve()))
        return cache

    def _cache_timer(self) -> Callable[[int, int, bool], None]:
        """What the builder calls as it goes. `kept` is whether its work will outlast this session."""
        clock = self.clock
        first: tuple[float, int] | None = None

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
            _require_rows(experiment, rows)
            if run.has_trained():
                warn("The run has begun with those images in its order, so the rest of this epoch is dealt anew.")
            run.write("cache-used", experiment.pinned | {"skipped": rows})
        if rows:
            total = len(experiment.data)
            say(f"{len(rows):,} of {total:,} rows are skipped: they are neither trained on nor validated.")
            run.note(skipped=len(rows))
        return rows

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

    def _share_out_room(self, left: list[int]) -> dict[str, Any]:
        """Returns the cache's budgets. Building the model this early also finds a wrong name or missing weights."""
        experiment, config = self.experiment, self.experiment.config
        model_bytes = self.run.status.get("model_bytes")
        if not (model_bytes and self.run.has_trained()):
            first = experiment.chosen_folds[0]
            pretrained = config.pretrained and config.epochs > 0 and not self.run.start_weights(first)
            model = first_model(experiment, pretrained)
            model_bytes = measure_model(model)
            self.note(model_bytes=model_bytes)
            if experiment.settings.lr is None and config.epochs:
                self._pin_rate(model, experiment.steps(first))
        room = Room(experiment, self.quota, model_bytes, left)
        room.require()
        self.has_room = room.fits(folds_at_once=ranks.world())
        return room.for_cache()

    def _pin_rate(self, model: torch.nn.Module, steps: int) -> None:
        lr, why = default_lr(model, self.experiment.config, steps)
        self.run.write("rate", {"lr": lr})
        self.experiment.rate_note = f"Chose the learning rate lr={lr:g}, because {why}. Set `lr` to use another."


def _require_rows(experiment: Experiment, skipped: list[int]) -> None:
    folds = np.delete(experiment.folds, skipped)
    for fold in experiment.chosen_folds:
        if (folds == fold).all() or (experiment.settings.folds and not (folds == fold).any()):
            raise UserError(
                f"Without the images that cannot be read, fold {fold} has none to train on or none to validate.\n"
                "Mend those files, or use fewer folds."
            )
