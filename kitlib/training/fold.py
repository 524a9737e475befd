"""What a recipe's `fit` gets: a session, with one fold's batches, validation and record round it."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.base import checks, ranks
from kitlib.base.checks import Size
from kitlib.base.errors import UserError
from kitlib.base.report import Progress, say, warn
from kitlib.config import Config, changed
from kitlib.loading.loader import Batch, Loader
from kitlib.models.backbones import Normalise
from kitlib.models.weights import load_start, unwrap, write_weights
from kitlib.runs.checkpoint import Checkpoint, snapshot
from kitlib.session import distributed as processes
from kitlib.session.loop import OUTSIDE_THE_LOOP, TrainLoop
from kitlib.tasks.task import Task
from kitlib.training.experiment import Experiment
from kitlib.training.loaders import EpochLoaders
from kitlib.training.meter import EpochMeter, TimedLoader
from kitlib.training.record import Best, FoldRecord, Validated
from kitlib.training.unread import Reads
from kitlib.training.validation import Validator, eval_mode

AFTER_VALIDATION = 2**31  # plus the step: a moment at which the generators are seeded
HOW_TO_STEP = "In the loop over fold.batches(), call fold.step(loss, optimizer)."


class Fold:
    """One fold of a run, as the recipe's `fit` sees it. docs/recipes.md has the rest.

    `config`, `task`, `index`, `total_steps` and `steps_per_epoch` describe it. `train_rows` and `validation_rows` are
    positions in its `table`.
    """

    def __init__(self, experiment: Experiment, index: int, session: TrainLoop, loaders: tuple[Loader, Loader]) -> None:
        self.index, self._experiment, self._session = index, experiment, session
        self._start = experiment.run.start_weights(index) if experiment.run else None
        self._config = changed(experiment.config, pretrained=False) if self._start else experiment.config
        self._reads = Reads(self._config)
        self.config: Config = self._reads.config
        self.steps_per_epoch = math.ceil(len(loaders[0]) / self._config.accumulate)
        self.total_steps = self.steps_per_epoch * self._config.epochs
        self.train_rows, self.validation_rows = experiment.rows(index)

        self._task = experiment.task(index).to(session.device.where)
        self._valid: torch.Tensor | None = None  # of the training batch that the recipe holds
        self.task = _TaskInFold(self._task, lambda: self._valid, self._reads.names)

        self._record = FoldRecord.of(session.found["loop"]) if session.found else FoldRecord()
        self._record.finished_at, self._record.stopped_early = None, False
        self._train = TimedLoader(loaders[0], self._record)
        self._epoch_loaders = EpochLoaders(experiment, index, loaders[0], self._record)
        self._meter = EpochMeter(session, self._record, index, self._config, self._task.metric_name)
        self._validator = Validator(session, loaders[1], self._meter.titled("validation"))
        self._validated_last: torch.nn.Module | None = None
        self._first_weights: list[float] | None = None  # their sums, when this session's first epoch began
        self._had_batches = False  # in this session
        session.extend = self._extend
        session.seed(OUTSIDE_THE_LOOP, epoch=0)  # code before the loop draws the same in every session

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each image of the data, in every fold. Example: fold.table.iloc[batch.rows]"""
        return self._experiment.typed_table.copy()

    def place(self, model: torch.nn.Module) -> torch.nn.Module:
        """Put a model on the device, and return it.

        model: any torch module. The first one placed gets the starting weights, and decides the normalisation.

        Example: model = fold.place(build_model(fold.config, fold.task))
        """
        if not self._session.placed:
            if self._start and not self._session.found:
                load_start(model, self._start)
            augment, levels = self._experiment.recipe.augment, self._validator.loader.levels
            self._normalise = Normalise(model, augment, self._session.device, levels)
        return self._session.place(model)

    def keep(self, **objects: Any) -> None:
        """Save these with every checkpoint, and restore them in place on resume.

        objects: each has state_dict and load_state_dict, or is None, or a dict or list of numbers, text and arrays.

        Example: fold.keep(model=model, optimizer=optimizer, schedule=schedule)
        """
        self._session.keep(objects)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Mixed precision, as the device does it best. Example: with fold.autocast(): outputs = model(batch.images)"""
        return self._session.device.autocast()

    def epochs(self) -> Iterator[int]:
        """The numbers of the epochs that are left, from 0. Example: for epoch in fold.epochs(): ..."""
        if not (self._session.placed and self._session.kept.of_type(torch.nn.Module)):
            raise UserError("The model is not ready.\nCall fold.place(model) and fold.keep(model=...) before the loop.")
        if self._experiment.rate_note and "lr" in self._reads.names:  # else the recipe has a rate of its own
            say(self._experiment.rate_note)
        self._experiment.rate_note = None
        self._meter.lap = time.monotonic()
        for epoch in self._session.epochs(self._config.epochs, self._out_of_patience):
            if not self._record.has_learned and self._first_weights is None:
                self._first_weights = self._weight_sums()
            yield epoch
            self._end_epoch()

    def batches(self, *, size: Size | None = None, augment: Any = ..., weights: Any = None) -> Iterator[Batch]:
        """This epoch's remaining batches, on the device and normalised, each with `images`, `targets` and `meta`.

        size: this epoch's side in pixels, or (height, width). Validation and prediction keep to `config.size`.
        augment: in place of the recipe's, for this epoch. None is no augmentation.
        weights: how often to draw each row of `fold.table` in this epoch, relatively. The epoch keeps its length.

        Example: for batch in fold.batches(size=128 if epoch < 3 else 224): ...
        """
        self._train.loader = self._epoch_loaders.make(size, augment, weights)
        first = (self._session.state.position or 0) * self._config.accumulate
        progress = Progress(self._meter.label, len(self._train), first)
        batches = self._session.batches(self._train, self._config.accumulate)
        try:
            for number, batch in enumerate(batches, first):
                if progress.due() and self._experiment.run:  # the doctor's trial is no run, and has no epochs
                    progress.update(number, self._meter.note())
                self._valid = batch.valid.float()
                self._had_batches = True
                yield self._normalise(batch)
        finally:
            self._valid = None
            batches.close()
            progress.close()

    def step(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer, *followers: Any) -> None:
        """Backward, and after every `config.accumulate` batches one update, clipped to `config.clip`.

        loss: the batch's mean loss.
        optimizer: makes the update.
        followers: stepped after each update: a schedule, an EMA. None is skipped.

        Example: fold.step(loss, optimizer, schedule)
        """
        self._session.step(loss, optimizer, followers)
        self._meter.add_loss(loss, self._train.real_rows)
        self._record.has_learned = True
        self._reads.names.update(("accumulate", "clip"))

    def log(self, **figures: Any) -> None:
        """Add figures of your own to the history and the curves, each as its mean over the epoch's calls.

        figures: numbers, or tensors of one number, which may stay on the device.

        Example: fold.log(aux_loss=aux_loss)
        """
        self._meter.log(figures)

    def validate(self, model: torch.nn.Module, *, keep: str | None = None) -> float:
        """The score on this fold's validation rows. These weights are kept, and give the run's score and submission.

        model: the one that is trained, or its moving average.
        keep: "best" keeps them only if they beat the earlier ones, which flatters the score. None is "best" with the
            setting `patience`, and otherwise "last".

        Example: score = fold.validate(model)
        """
        session, experiment, rows = self._session, self._experiment, self._validator.loader.rows
        last = checks.choice("keep", experiment.default_keep if keep is None else keep, ("best", "last")) == "last"
        self._reads.names.add("patience")
        self._validated_last = model
        self._record.validated_model = next((at for at, own in enumerate(self._models()) if own is model), None)
        processes.share(model.buffers(), session.device.group)
        if not self._config.folds:  # all rows are trained on
            self._keep_weights(model, math.nan, math.nan, np.zeros((0, 1), np.float32), last=True)
            return math.nan
        with eval_mode(model):
            records = self._validator.evaluate(lambda batch: self._validation_step(model, batch))
        session.seed(AFTER_VALIDATION + session.state.steps)  # the same draws follow, however much of it ran here
        score = experiment.score(self._task, records[:, 1:], rows)
        loss = float(records[:, 0].mean(dtype=np.float64))
        self._record.validated = Validated(loss, score)
        self._keep_weights(model, loss, score, records, last)
        return score

    def _validation_step(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """Each row's loss, and then what the task keeps of it."""
        batch = self._normalise(batch)
        assert batch.targets is not None
        with self.autocast():
            outputs = self._experiment.recipe.forward(model, self._reads.batch(batch))
        losses = self._task.validation_losses(outputs, batch.targets)
        record = self._experiment.scoring(self._task, batch.rows).record(outputs, batch.targets)
        return torch.cat([losses[:, None], record], 1)

    def _keep_weights(self, model: torch.nn.Module, loss: float, score: float, records: np.ndarray, last: bool) -> None:
        merit = score if self._task.higher_is_better else -score
        if math.isnan(score):  # as for a fold without a rare class
            merit = -loss
        best = self._record.best
        self._record.picks = not last
        if best is None or math.isnan(best.merit) or merit > best.merit:
            self._record.stale = -1  # this epoch's end counts it up to 0
        elif last or (merit == best.merit and loss < best.loss):
            merit = best.merit
        else:
            return
        weights = snapshot(unwrap(model).state_dict())
        self._session.require_finite("model", weights)
        self._record.best = Best(merit, loss, score, records, weights, self._session.state.steps)

    def _models(self) -> list[torch.nn.Module]:
        """Those that a recipe may validate, in an order that is the same in every session."""
        kept = self._session.kept.of_type(object)
        found = [*self._session.placed, *kept, *(getattr(item, "module", None) for item in kept)]
        return [item for item in found if isinstance(item, torch.nn.Module)]

    def _last_model(self) -> torch.nn.Module:
        """The one that was validated last, which may have been in an earlier session."""
        if self._validated_last is not None:
            return self._validated_last
        return dict(enumerate(self._models())).get(self._record.validated_model or 0, self._session.placed[0])

    def _out_of_patience(self) -> bool:
        return 0 < self._config.patience <= self._record.stale

    def _end_epoch(self) -> None:
        self._session.leave_batches()
        if self._session.state.epoch == 0 and self._had_batches and self.index == self._experiment.chosen_folds[0]:
            self.warn_of_unread_settings()
        self._meter.end_epoch()
        self._validator.end_epoch()
        if self._session.state.epoch > 0:  # the first epoch may only gather statistics
            self._require_learning()
        elif not self._has_learned():
            warn(f"The recipe's loop has not stepped in an epoch: no weight of the model has changed.\n{HOW_TO_STEP}")

    def _has_learned(self) -> bool:
        """Goes by the weights, since a recipe may update them without `step`."""
        if not self._record.has_learned and self._first_weights is not None:
            self._record.has_learned = self._weight_sums() != self._first_weights
        return self._record.has_learned

    def _require_learning(self) -> None:
        """Without an optimizer or gradients, the recipe may well mean to only score, or to fill buffers."""
        if self._has_learned():
            return
        if self._session.kept.of_type(torch.optim.Optimizer) or any(p.grad is not None for p in self._parameters()):
            raise UserError(f"The recipe's loop never steps: the weights are still as they began.\n{HOW_TO_STEP}")

    def _parameters(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = [parameter for model in self._models() for parameter in model.parameters()]
        for optimizer in self._session.kept.of_type(torch.optim.Optimizer):
            found += [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return [parameter for parameter in dict.fromkeys(found) if not torch.nn.parameter.is_lazy(parameter)]

    def _weight_sums(self) -> list[float]:
        return [float(parameter.detach().cpu().abs().sum(dtype=torch.float64)) for parameter in self._parameters()]

    def _extend(self, checkpoint: Checkpoint) -> Checkpoint:
        self._meter.drain()
        self._has_learned()  # the next session cannot tell what this one changed
        loop = checkpoint["loop"] | self._record.stored()
        return checkpoint | {"loop": loop, "partial": snapshot(self._validator.partial)}

    def warn_of_unread_settings(self, unless: Collection[str] = ()) -> None:
        """For the trainer and the doctor, not for recipes."""
        experiment = self._experiment
        given = changed(experiment.settings, lr=experiment.run.given_lr) if experiment.run else experiment.settings
        unless = set(unless)
        if self._record.validated is None:  # only a validation watches `forward`
            unless.add("meta")
        if given.model in experiment.recipe.text:  # the recipe builds that very model
            unless.add("model")
        self._reads.warn_of_unread(given, unless)

    def run_recipe(self) -> None:
        """For the trainer, not for recipes."""
        self._experiment.recipe.fit(self)
        self._finish()

    def _finish(self) -> None:
        """The last weights, and then a checkpoint that is marked as done."""
        session, record = self._session, self._record
        if not session.loops_begun:
            raise UserError("The recipe's fit returned without training.\nIt needs a loop over fold.epochs().")
        if session.asked_for_batches:  # the recipe broke out of the loop
            self._end_epoch()
            session.end_epoch()
        self._require_learning()
        self._meter.end_fold()
        early = self._out_of_patience() or session.state.epoch < self._config.epochs
        if record.best is None:
            if self._config.folds:
                say("The recipe never called fold.validate, so its last model is validated now.")
            self.validate(session.placed[0])
        elif self._experiment.default_keep == "last" and not record.picks and record.best.step != session.state.steps:
            say("The recipe trained on after its last fold.validate, so its last model is validated now.")
            self.validate(self._last_model())
        session.clock.begin("save")
        self._validator.end_epoch()
        record.finished_at, record.stopped_early = self._config.epochs, early
        checkpoint = session.snapshot()
        if ranks.is_first():
            last = unwrap(self._last_model())
            write_weights(session.checkpoints.folder / "last.safetensors", snapshot(last.state_dict()))
        session.write(checkpoint, final=True)


class _TaskInFold:
    """The task as a recipe sees it: its loss leaves out the rows that only fill the batch at hand."""

    def __init__(self, task: Task, valid: Callable[[], torch.Tensor | None], read: set[str]) -> None:
        self._task, self._valid, self._read = task, valid, read

    def __getattr__(self, name: str) -> Any:
        task = object.__getattribute__(self, "_task")  # a copy is asked before it has a task
        self._read.add("label_smoothing" if name == "smoothing" else name)
        return getattr(task, name)

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The mean over the batch's real rows. Targets are hard, or soft as mixup makes them."""
        self._read.update(("label_smoothing", "balance"))
        return self._task.step_loss(outputs, targets, self._valid())
