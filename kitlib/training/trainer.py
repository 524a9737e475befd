"""One session's work on a run: check the data, get the cache, train the folds, record them, predict."""

from pathlib import Path
from typing import Any

import torch

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.host import Host
from kitlib.base.report import duration, say
from kitlib.config import USUAL_LR, changed
from kitlib.handover.account import Account
from kitlib.inference.submitter import Submitter
from kitlib.loading.builder import stored_sizes
from kitlib.loading.cache import Cache
from kitlib.models import rates
from kitlib.session import processes
from kitlib.session.clock import Clock, Paused
from kitlib.session.processes import on_first
from kitlib.training import changes, hardware, skipping, start_weights
from kitlib.training.experiment import Experiment
from kitlib.training.folds import Folds
from kitlib.training.recipes import heeding
from kitlib.training.recipes.recipe_uses import Uses
from kitlib.training.results import Results
from kitlib.training.room import Room, first_model, measure_model
from kitlib.training.run import Run


def work(folder: Path, clock: Clock, host: Host) -> None:
    """Leaves the run paused or finished, or raises."""
    run = Run(folder, host)
    trainer = Trainer(run, clock)
    try:
        with trainer.account.checking_writes(), hardware.advising_on_batch_size(run.config, trainer.device):
            trainer.work()
        trainer.note(state="finished", reason=None)
    except Paused as pause:
        trainer.note(state="paused", reason=str(pause))


class Trainer:
    def __init__(self, run: Run, clock: Clock) -> None:
        self.run, self.clock, self.host = run, clock, run.host
        self.device = hardware.device_for(run.config, [run])
        self.experiment = Experiment(run.config, run.load_recipe(), run.host, run)
        self.account = Account(run.host, run.config.output_gb, run.folder)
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

    def note_finished_folds(self) -> None:
        """Their checkpoints may be given up for room."""
        self.note(finished_folds=[f"fold{index}" for index in self.results.folds if self.results.is_done(index)])

    def work(self) -> None:
        experiment = self.experiment
        say(
            f"Training on {self.device.describe()} in {self.device.precision}, "
            f"with {duration(max(self.clock.left(), 0))} left in this session."
        )
        experiment.data  # noqa: B018  (every process reads it, side by side)
        on_first(self.check_data)
        submitter = Submitter(experiment, self.run) if ranks.is_first() else None  # now, not after hours of training
        left = on_first(self.results.take_stock)
        self.note_finished_folds()
        if left:
            heeding.warn_of_the_ignored(experiment.recipe, changed(experiment.settings, lr=self.run.given_lr))
        if left or self.hands_on_cache():
            cache = self.cache(left)
        if experiment.config.epochs == 0:
            raise Paused("epochs=0 only builds the cache")
        if left and submitter:
            submitter.set_aside_earlier()
        if left:
            Folds(self.results, self.clock, self.device, cache, self.note_finished_folds).train(left, self.has_room)
        if submitter:
            self.results.write_oof(self.clock)
            submitter.finish(self.device, self.clock)

    def hands_on_cache(self) -> bool:
        """A finished run, too, copies its cache into the output, for the next experiment."""
        if self.host.output is None or self.host.scoring:
            return False
        experiment = self.experiment
        return experiment.cache_size in stored_sizes(
            experiment.data, experiment.other_caches, experiment.recipe.preprocess
        )

    def check_data(self) -> None:
        experiment, run = self.experiment, self.run
        now = experiment.identity()
        if not run.has("data"):
            say(experiment.describe())
            form = experiment.surveyed.form
            run.store_split(experiment.split)
            run.write(
                "data",
                {**now, "form": form and form.stored(), "start": start_weights.identity(experiment.settings.weights)},
            )
        if not run.has_trained():
            run.write("validation", {"keep": "last"})
        if objection := changes.other_data(run, now, experiment.settings.data):
            raise UserError(objection)
        start_weights.store(experiment, run, run.read("data")["start"])
        for index in experiment.chosen_folds:
            if not run.has(f"fold{index}/task"):
                run.write(f"fold{index}/task", {"fitted": experiment.fit_task(index)})

    def cache(self, left: list[int]) -> Cache:
        experiment = self.experiment
        budgets = on_first(lambda: self.share_out_room(left))
        experiment.config = changed(experiment.config, lr=self.run.config.lr)  # it may have been chosen just now
        began: list[tuple[float, int]] = []

        def tick(done: int, total: int, kept: bool) -> None:
            if not began:
                began.append((self.clock.now(), done))
            spent = self.clock.now() - began[0][0]
            needed = spent / max(done - began[0][1], 1) * total
            if not kept and spent > min(30, self.clock.limit / 20) and needed > self.clock.limit:
                raise UserError(
                    f"This run could never make progress: its cache is too large for the output, and building it takes "
                    f'{duration(needed)}, more than a session.\nSet a smaller cache_size, or storage="source".'
                )
            if reason := self.clock.objection("cache"):
                self.note(**({"progress": f"{done} images cached"} if kept else {}))
                raise Paused(f"{reason}, with {done:,} of {total:,} images cached")

        built: list[Cache] = []
        on_first(lambda: built.append(experiment.builder(tick=tick, **budgets).build()))
        self.clock.begin(None)
        cache = built[0] if built else experiment.builder(verify=False, **budgets).build()
        if not experiment.pinned:
            experiment.pinned = processes.gather(
                {"size": experiment.cache_size, "storage": cache.storage, "block": cache.block}
            )[0]
            on_first(lambda: self.run.write("cache-used", experiment.pinned))
            self.note(progress="all images cached")
        if on_first(lambda: self.split_again(cache)):
            experiment.split = self.run.split
        if skipped := on_first(lambda: skipping.settle(experiment, self.run, cache)):
            experiment.pinned |= {"skipped": skipped}
        experiment.surveyed.probes.clear()
        self.note(cached=True, cache=cache.folder and str(cache.folder.resolve()))
        return cache

    def split_again(self, cache: Cache) -> bool:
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

    def share_out_room(self, left: list[int]) -> dict[str, Any]:
        """Returns the cache's budgets. Building the model this early also finds a wrong name or missing weights."""
        experiment, config = self.experiment, self.experiment.config
        model_bytes = self.run.status.get("model_bytes")
        if not (model_bytes and self.run.has_trained()):
            first = experiment.chosen_folds[0]
            pretrained = config.pretrained and config.epochs > 0 and not self.run.start_weights(first)
            model = first_model(experiment, pretrained)
            model_bytes = measure_model(model)
            self.note(model_bytes=model_bytes)
            if config.lr is USUAL_LR and config.epochs:
                self.pin_rate(model, experiment.steps(first))
        room = Room(experiment, self.account, model_bytes, left)
        room.require()
        self.has_room = room.fits(folds_at_once=ranks.world())
        return room.for_cache()

    def pin_rate(self, model: torch.nn.Module, steps: int) -> None:
        lr, why = rates.choose(model, self.experiment.config, steps)
        self.run.write("rate", {"lr": lr})
        if not Uses(self.experiment.recipe).none_of("config.lr"):
            say(f"Chose the learning rate lr={lr:g}, because {why}. Set `lr` to use another.")
