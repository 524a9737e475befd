"""What a recipe's `fit` gets: the loop that saves itself, with one fold's batches, validation and history round it."""

import contextlib
import copy
import hashlib
import math
import numbers
import re
import time
from collections.abc import Callable, Generator, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from kitlib.base import checks, ranks
from kitlib.base.checks import Size, pair
from kitlib.base.errors import UserError
from kitlib.base.report import Progress, duration, say, warn
from kitlib.config import Config, changed
from kitlib.loading.loader import Batch, Loader
from kitlib.loading.pipeline import for_loader, require_same_normalize
from kitlib.models.backbones import Normalise
from kitlib.models.weights import load_start, unwrap, write_weights
from kitlib.runs.checkpoint import Checkpoint, snapshot
from kitlib.session import distributed
from kitlib.session.dataloader import EpochSlice, MicroBatch
from kitlib.session.loop import OUTSIDE_THE_LOOP, TrainLoop
from kitlib.tasks.task import Task
from kitlib.training.experiment import Experiment
from kitlib.training.recipe import Watched, WatchedConfig, warn_of_unread
from kitlib.training.record import HISTORY, Best, FoldRecord, Sums, Validated

AFTER_VALIDATION = 2**31  # plus the step: a moment at which the generators are seeded
COLLECT_EVERY = 64  # validation batches whose results wait on the device
READ_SECONDS = 5  # between reads from the device, each of which makes it wait
READ_EVERY = 256  # logged values that may wait on the device
HOW_TO_STEP = "In the loop over fold.batches(), call fold.step(loss, optimizer)."


class Fold:
    """One fold of a run, as the recipe's `fit` sees it. docs/recipes.md has the rest.

    `config`, `task`, `index`, `total_steps` and `steps_per_epoch` describe it. `train_rows` and `validation_rows` are
    positions in its `table`.
    """

    def __init__(self, experiment: Experiment, index: int, loop: TrainLoop, train: Loader, validation: Loader) -> None:
        self.index, self._experiment, self._loop = index, experiment, loop
        self._start = experiment.run.start_weights(index) if experiment.run else None
        self._config = changed(experiment.config, pretrained=False) if self._start else experiment.config
        self._read: set[str] = set()  # the settings that the recipe has used, itself or through a method
        self.config: Config = WatchedConfig.of(self._config, self._read)
        self.steps_per_epoch = math.ceil(len(train) / self._config.accumulate)
        self.total_steps = self.steps_per_epoch * self._config.epochs
        self.train_rows, self.validation_rows = experiment.rows(index)

        self._task = experiment.task(index).to(loop.device.where)
        self._valid: torch.Tensor | None = None  # of the training batch that the recipe holds
        self.task = _TaskInFold(self._task, lambda: self._valid, self._read)

        self._record = FoldRecord.of(loop.found["loop"]) if loop.found else FoldRecord()
        self._record.finished_at, self._record.stopped_early = None, False
        self._meter = _Meter(loop, self._record, index, self._config, self._task.metric_name)
        self._train_loader, self._validation_loader = train, validation
        self._source = _TimedLoader(train, self._record)
        # This epoch's validation batches that are done, by the validation's number and the batch size.
        self._partial: dict[tuple[int, int], list[np.ndarray]] = loop.found.get("partial", {}) if loop.found else {}
        self._validations = 0  # since this epoch's batches
        self._validation_work = "first validation"  # which may compile, and is timed apart
        self._validated_last: torch.nn.Module | None = None
        self._first_weights: list[float] | None = None  # their sums, when this session's first epoch began
        self._had_batches = False  # in this session
        loop.extend = self._extend_checkpoint
        loop.seed(OUTSIDE_THE_LOOP, epoch=0)  # code before the loop draws the same in every session

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each image of the data, in every fold. Example: fold.table.iloc[batch.rows]"""
        return self._experiment.typed_table.copy()

    def place(self, model: torch.nn.Module) -> torch.nn.Module:
        """Put a model on the device, and return it.

        model: any torch module. The first one placed gets the starting weights, and decides the normalisation.

        Example: model = fold.place(build_model(fold.config, fold.task))
        """
        if not self._loop.placed:
            if self._start and not self._loop.found:
                load_start(model, self._start)
            augment = self._experiment.recipe.augment
            self._normalise = Normalise(model, augment, self._loop.device, self._train_loader.levels)
        return self._loop.place(model)

    def keep(self, **objects: Any) -> None:
        """Save these with every checkpoint, and restore them in place on resume.

        objects: each has state_dict and load_state_dict, or is None, or a dict or list of numbers, text and arrays.

        Example: fold.keep(model=model, optimizer=optimizer, schedule=schedule)
        """
        self._loop.keep(objects)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Mixed precision, as the device does it best. Example: with fold.autocast(): outputs = model(batch.images)"""
        return self._loop.device.autocast()

    def log(self, **figures: Any) -> None:
        """Add figures of your own to the history and the curves, each as its mean over the epoch's calls.

        figures: numbers, or tensors of one number, which may stay on the device.

        Example: fold.log(aux_loss=aux_loss)
        """
        self._meter.log(figures)

    # Training

    def epochs(self) -> Iterator[int]:
        """The numbers of the epochs that are left, from 0. Example: for epoch in fold.epochs(): ..."""
        if not (self._loop.placed and self._loop.kept.of_type(torch.nn.Module)):
            raise UserError("The model is not ready.\nCall fold.place(model) and fold.keep(model=...) before the loop.")
        if self._experiment.rate_note and "lr" in self._read:  # else the recipe has a rate of its own
            say(self._experiment.rate_note)
        self._experiment.rate_note = None
        self._meter.lap = time.monotonic()
        for epoch in self._loop.epochs(self._config.epochs, self._out_of_patience):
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
        self._source.loader = self._epoch_loader(size, augment, weights)
        first = (self._loop.state.position or 0) * self._config.accumulate
        progress = Progress(self._meter.label, len(self._source), first)
        batches = self._loop.batches(self._source, self._config.accumulate)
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

    def _epoch_loader(self, size: Size | None, augment: Any, weights: Any) -> Any:
        """The training loader, with what the recipe asks for in this epoch."""
        experiment, loader = self._experiment, copy.copy(self._train_loader)
        if size is not None:
            loader.size = pair(checks.size("size", size))
            stored = np.maximum(pair(experiment.cache_size), pair(self._config.size))
            if (loader.size > stored).any() and loader.size != self._source.loader.size:  # said once for a size
                warn(
                    f"fold.batches(size={size}) enlarges images that are cached at {experiment.cache_size}, and adds "
                    "no detail.\nMake the setting `size` the largest that the recipe uses."
                )
        if augment is not ... and augment is not experiment.recipe.names["augment"]:
            require_same_normalize(augment, experiment.recipe.augment, "The augment of fold.batches")
            loader.augment = for_loader(augment)
        # The checkpoint holds those of an epoch under way: they may follow from what has changed since it began.
        if weights is not None and self._record.sampling is None:
            self._record.sampling = _sampling_weights(weights, len(experiment.data), self.train_rows)
        if self._record.sampling is not None:
            balancing = 1 if loader.weights is None else loader.weights
            loader.weights = self._record.sampling[loader.rows] * balancing
        return loader

    def step(self, loss: torch.Tensor, optimizer: torch.optim.Optimizer, *followers: Any) -> None:
        """Backward, and after every `config.accumulate` batches one update, clipped to `config.clip`.

        loss: the batch's mean loss.
        optimizer: makes the update.
        followers: stepped after each update: a schedule, an EMA. None is skipped.

        Example: fold.step(loss, optimizer, schedule)
        """
        self._loop.step(loss, optimizer, followers)
        self._meter.add_loss(loss, self._source.real_rows)
        self._record.has_learned = True
        self._read.update(("accumulate", "clip"))

    def _out_of_patience(self) -> bool:
        return 0 < self._config.patience <= self._record.stale

    def _end_epoch(self) -> None:
        self._loop.leave_batches()
        epoch = self._loop.state.epoch
        if epoch == 0 and self._had_batches and self.index == self._experiment.chosen_folds[0]:
            self._warn_of_unread_settings()
        self._meter.end_epoch()
        self._partial, self._validations = {}, 0
        if epoch > 0:  # the first epoch may only gather statistics
            self._require_learning()
        elif not self._has_learned():
            warn(f"The recipe's loop has not stepped in an epoch: no weight of the model has changed.\n{HOW_TO_STEP}")

    def _warn_of_unread_settings(self) -> None:
        experiment = self._experiment
        given = changed(experiment.settings, lr=experiment.run.given_lr) if experiment.run else experiment.settings
        if self._record.validated is None:  # only a validation watches what `forward` takes from a batch
            self._read.add("meta")
        warn_of_unread(given, self._read, self.config.extra)

    # Validation

    def validate(self, model: torch.nn.Module, *, keep: str | None = None) -> float:
        """The score on this fold's validation rows. These weights are kept, and give the run's score and submission.

        model: the one that is trained, or its moving average.
        keep: "best" keeps them only if they beat the earlier ones, which flatters the score. None is "best" with the
            setting `patience`, and otherwise "last".

        Example: score = fold.validate(model)
        """
        loop, experiment = self._loop, self._experiment
        last = checks.choice("keep", experiment.default_keep if keep is None else keep, ("best", "last")) == "last"
        self._read.add("patience")
        self._validated_last = model
        self._record.validated_model = next((at for at, own in enumerate(self._models()) if own is model), None)
        distributed.share(model.buffers(), loop.device.group)
        if not self._config.folds:  # all rows are trained on
            self._keep_weights(model, math.nan, math.nan, np.zeros((0, 1), np.float32), last=True)
            return math.nan
        with eval_mode(model):
            records = self._evaluate(model)
        loop.seed(AFTER_VALIDATION + loop.state.steps)  # the same draws follow, however much of it ran here
        score = experiment.score(self._task, records[:, 1:], self._validation_loader.rows)
        loss = float(records[:, 0].mean(dtype=np.float64))
        self._record.validated = Validated(loss, score)
        self._keep_weights(model, loss, score, records, last)
        return score

    def _evaluate(self, model: torch.nn.Module) -> np.ndarray:
        """Every validation row's record, from all processes. A pause keeps those that are done."""
        loop, loader = self._loop, self._validation_loader
        done: list[np.ndarray] = []
        pending: list[torch.Tensor] = []
        if loop.after_batches:
            self._validations += 1
            done = self._partial.setdefault((self._validations, loader.batch_size), [])

        def collect() -> None:
            for parts in zip(*distributed.gather([part.cpu().numpy() for part in pending]), strict=True):
                done.append(np.concatenate(parts))
            pending.clear()

        def begin(work: str) -> None:
            reason = loop.clock.objection(work)
            # Without a state to return to, as in the middle of an epoch, only the time limit stops a validation.
            if distributed.agree(bool(reason) and (loop.after_batches or loop.clock.left() < 0)):
                collect()
                if loop.after_batches and loop.fallback:  # the code after the batch loop runs again from there
                    loop.write(loop.fallback | {"partial": snapshot(self._partial)})
                raise distributed.shared_pause(reason)

        progress = Progress(self._meter.titled("validation"), len(loader), len(done))
        with contextlib.closing(progress), contextlib.closing(loader.batches_from(0, len(done))) as batches:
            for number in range(len(done), len(loader)):
                begin(self._validation_work)
                self._validation_work = "validation"
                pending.append(self._validation_step(model, next(batches)))
                loop.device.flush()
                if len(pending) == COLLECT_EVERY:
                    collect()
                progress.update(number + 1)
            collect()
            begin("scoring")
        return np.concatenate(done)[: len(loader.rows)]  # padding comes last

    def _validation_step(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """Each row's record: its loss, and then what the task keeps of it."""
        batch = self._normalise(self._loop.device.send(batch))
        assert batch.targets is not None
        with self.autocast():
            outputs = self._experiment.recipe.forward(model, _WatchedBatch(**vars(batch)).noting(self._read))
        losses = self._task.validation_losses(outputs, batch.targets)
        kept = self._experiment.scoring(self._task, batch.rows).record(outputs, batch.targets)
        return self._loop.device.whole(torch.cat([losses[:, None], kept], 1))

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
        self._loop.require_finite("model", weights)
        self._record.best = Best(merit, loss, score, records, weights, self._loop.state.steps)

    def _models(self) -> list[torch.nn.Module]:
        """Those that a recipe may validate, in an order that is the same in every session."""
        kept = self._loop.kept.of_type(object)
        found = [*self._loop.placed, *kept, *(getattr(item, "module", None) for item in kept)]
        return [item for item in found if isinstance(item, torch.nn.Module)]

    def _last_model(self) -> torch.nn.Module:
        """The one that was validated last, which may have been in an earlier session."""
        if self._validated_last is not None:
            return self._validated_last
        return dict(enumerate(self._models())).get(self._record.validated_model or 0, self._loop.placed[0])

    # A loop that forgets to step

    def _has_learned(self) -> bool:
        """Goes by the weights, since a recipe may update them without `step`."""
        if not self._record.has_learned and self._first_weights is not None:
            self._record.has_learned = self._weight_sums() != self._first_weights
        return self._record.has_learned

    def _require_learning(self) -> None:
        """Without an optimizer or gradients, the recipe may well mean to only score, or to fill buffers."""
        if self._has_learned():
            return
        if self._loop.kept.of_type(torch.optim.Optimizer) or any(p.grad is not None for p in self._parameters()):
            raise UserError(f"The recipe's loop never steps: the weights are still as they began.\n{HOW_TO_STEP}")

    def _parameters(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = [parameter for model in self._models() for parameter in model.parameters()]
        for optimizer in self._loop.kept.of_type(torch.optim.Optimizer):
            found += [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return [parameter for parameter in dict.fromkeys(found) if not torch.nn.parameter.is_lazy(parameter)]

    def _weight_sums(self) -> list[float]:
        return [float(parameter.detach().cpu().abs().sum(dtype=torch.float64)) for parameter in self._parameters()]

    # Checkpoints

    def _extend_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        self._meter.drain()
        self._has_learned()  # the next session cannot tell what this one changed
        return checkpoint | {"loop": checkpoint["loop"] | self._record.stored(), "partial": snapshot(self._partial)}

    def finish(self) -> None:
        """The trainer calls this once `fit` has returned: the last weights, and a checkpoint that is marked as done."""
        loop, record = self._loop, self._record
        if not loop.loops_begun:
            raise UserError("The recipe's fit returned without training.\nIt needs a loop over fold.epochs().")
        if loop.asked_for_batches:  # the recipe broke out of the loop
            self._end_epoch()
            loop.end_epoch()
        self._require_learning()
        self._meter.end_fold()
        early = self._out_of_patience() or loop.state.epoch < self._config.epochs
        if record.best is None:
            if self._config.folds:
                say("The recipe never called fold.validate, so its last model is validated now.")
            self.validate(loop.placed[0])
        elif self._experiment.default_keep == "last" and not record.picks and record.best.step != loop.state.steps:
            say("The recipe trained on after its last fold.validate, so its last model is validated now.")
            self.validate(self._last_model())
        loop.clock.begin("save")
        self._partial = {}
        record.finished_at, record.stopped_early = self._config.epochs, early
        checkpoint = loop.snapshot()
        if ranks.is_first():
            last = snapshot(unwrap(self._last_model()).state_dict())
            write_weights(loop.checkpoints.folder / "last.safetensors", last)
        loop.write(checkpoint, final=True)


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


class _WatchedBatch(Watched, Batch):
    """A validation batch, as the recipe's `forward` gets it."""


class _Meter:
    """The figures of a fold's epochs: summed on the device, read rarely, and a row in the history when each ends."""

    def __init__(self, loop: TrainLoop, record: FoldRecord, fold: int, config: Config, metric: str) -> None:
        self.loop, self.record, self.fold = loop, record, fold
        self.epochs, self.metric = config.epochs, metric
        self.one_of_several = config.folds > 1
        self._unread: list[tuple[str, Any]] = []  # logged values, which may still be on the device
        self._logged: dict[str, list[float]] = {}  # by this process, since the last checkpoint
        self.lap = time.monotonic()  # when the seconds were last counted
        self._losses = loop.device.put(torch.zeros(2))  # their sum over real rows, and the rows that overflowed
        self._note, self._read_at = "", 0.0
        self._compiled: list[int] = []

    @property
    def label(self) -> str:
        return self.titled(f"epoch {self.loop.state.epoch + 1} of {self.epochs}")

    def titled(self, work: str) -> str:
        """A single split is not called a fold."""
        return f"Fold {self.fold}, {work}" if self.one_of_several else work.capitalize()

    def add_loss(self, loss: torch.Tensor, rows: int) -> None:
        # As data rather than as a constant, the count leaves a compiled graph the same.
        (weight,) = self.loop.device.put(torch.tensor([rows], dtype=torch.float32))
        value = loss.detach().float()
        finite = value.isfinite()
        self._losses = self._losses + torch.stack([torch.where(finite, value, 0.0), (~finite).float()]) * weight
        self.record.sums.rows += rows

    def log(self, figures: dict[str, Any]) -> None:
        """Every value is kept until its epoch ends, so that the mean does not depend on where a run paused."""
        if not self.loop.loops_begun:
            raise UserError("fold.log was called before the first epoch.\nCall it in the loop over fold.epochs().")
        if self.loop.state.position is not None and not self.loop.asked_for_batches:
            return  # the top of a resumed epoch runs again, and the checkpoint has its figures
        if len(self._unread) >= READ_EVERY:
            self._read_logged()
        self._unread += [(name, _checked_figure(name, value)) for name, value in figures.items()]

    def note(self) -> str:
        """For the progress bar."""
        sums = self.record.sums
        if time.monotonic() - self._read_at > READ_SECONDS and sums.rows:
            mean = (sums.loss + float(self._losses.cpu()[0])) / (sums.all_rows + sums.rows)
            self._note, self._read_at = f"loss {mean:.4f}", time.monotonic()
        return self._note

    def drain(self) -> None:
        """Move the running figures from every process's device into the record."""
        sums, device = self.record.sums, self.loop.device
        device.flush()
        for (loss, overflowed), rows in distributed.gather((self._losses.cpu().tolist(), sums.rows)):
            sums.loss += loss
            sums.overflowed += overflowed
            sums.all_rows += rows
        sums.rows = 0
        self._read_logged()
        for logged in distributed.gather(self._logged):
            for name, values in logged.items():
                self.record.logged[name] = np.append(self.record.logged.get(name, []), values)
        self._logged = {}
        self._losses = device.put(torch.zeros(2))
        sums.seconds += time.monotonic() - self.lap
        self.lap = time.monotonic()
        if sums.overflowed and not self.loop.stepper.scaler.is_enabled():  # a scaler skips the update, and goes on
            raise self.loop.diverged("the loss is NaN or infinite")

    def end_epoch(self) -> None:
        self.drain()
        record, sums, state = self.record, self.record.sums, self.loop.state
        if 0 < sums.overflowed == sums.all_rows:
            raise self.loop.diverged("the loss is NaN or infinite at every step")
        row = {
            "fold": self.fold,
            "epoch": state.epoch,
            "step": state.steps,
            "train_loss": sums.loss / (sums.all_rows - sums.overflowed) if sums.all_rows else math.nan,
            **vars(record.validated or Validated()),
            "lr": self._rate(),
            "seconds": round(sums.seconds, 3),
            "data_wait": round(sums.wait / sums.seconds, 4),
            **self._take_logged_means(),
        }
        self._print(row)
        self._watch_compilations()
        record.history.append(row)
        if record.validated:
            record.stale += 1
        record.sums, record.validated, record.sampling, self._note = Sums(), None, None, ""

    def end_fold(self) -> None:
        """What was logged after the last epoch joins its row."""
        self.drain()
        means = self._take_logged_means()
        for row in self.record.history[-1:]:
            row |= means

    def _read_logged(self) -> None:
        for name, value in self._unread:
            self._logged.setdefault(name, []).append(float(value.cpu() if torch.is_tensor(value) else value))
        self._unread = []

    def _take_logged_means(self) -> dict[str, float]:
        """A value that overflowed is left out, as for the loss."""
        finite = {name: values[np.isfinite(values)] for name, values in sorted(self.record.logged.items())}
        self.record.logged = {}
        return {name: math.fsum(values) / len(values) if len(values) else math.nan for name, values in finite.items()}

    def _rate(self) -> float:
        optimizers = self.loop.kept.of_type(torch.optim.Optimizer)
        rates = distributed.gather([float(group["lr"]) for item in optimizers for group in item.param_groups])
        if any(own != rates[0] for own in rates):
            raise UserError(
                "The processes have different learning rates, so their models have drifted apart.\n"
                "Each sees its own training loss: drive the schedule by the score of fold.validate instead."
            )
        return rates[0][0] if optimizers else math.nan

    def _print(self, row: dict[str, float]) -> None:
        scores = f", val loss {row['val_loss']:.4f}, {self.metric} {row['score']:.4f}" if self.record.validated else ""
        scores += "".join(f", {name} {value:.4g}" for name, value in row.items() if name not in HISTORY)
        pace = f"{duration(row['seconds'])}, {row['data_wait']:.0%} waiting for data"
        epochs_left = self.epochs - self.loop.state.epoch - 1
        if epochs_left:
            left = "left in this fold" if self.one_of_several else "left"
            pace += f", {duration(row['seconds'] * epochs_left)} {left}"
        say(f"{self.label}: loss {row['train_loss']:.4f}{scores} ({pace})")

    def _watch_compilations(self) -> None:
        count = self.loop.device.compilations()
        if count is not None:
            self._compiled.append(count)
            say(f"XLA has compiled {count} graphs.")
            if len(self._compiled) >= 3 and self._compiled[-3] < self._compiled[-2] < count:
                warn(
                    "XLA compiles new graphs in every epoch, which is very slow. Look in the recipe for shapes that "
                    "change, an `if` on a tensor, or `.item()`."
                )


def _checked_figure(name: str, value: Any) -> Any:
    if name in HISTORY or not re.fullmatch(r"\w[\w /@.+-]*", name):
        raise UserError(f"fold.log cannot name a figure {name!r}.\nUse a plain name other than {', '.join(HISTORY)}.")
    if torch.is_tensor(value) and value.numel() == 1:
        return value.detach().clone()  # the recipe may go on to change it in place
    if isinstance(value, (numbers.Real, np.bool_)) or (isinstance(value, np.ndarray) and value.size == 1):
        return np.asarray(value).item()
    found = f"has the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
    raise UserError(f"fold.log({name}=...) {found}.\nGive one number, such as the mean.")


class _TimedLoader:
    """Counts the time spent waiting for the training loader, and each batch's real rows."""

    def __init__(self, loader: Loader, record: FoldRecord) -> None:
        self.loader, self.record = loader, record
        self.real_rows = 0  # of the last batch, counted before it goes to the device

    def __len__(self) -> int:
        return len(self.loader)

    def micro_batches(self, part: EpochSlice) -> Generator[MicroBatch, None, None]:
        with contextlib.closing(self.loader.micro_batches(part)) as micro_batches:
            asked = time.monotonic()
            for micro_batch in micro_batches:
                self.record.sums.wait += time.monotonic() - asked
                self.real_rows = int(micro_batch.batch.valid.sum())
                yield micro_batch
                asked = time.monotonic()


def _sampling_weights(given: Any, count: int, rows: np.ndarray) -> np.ndarray:
    """One for each of the table's `count` rows. Only those of the training `rows` matter."""
    wanted = f"Give a number for each of the {count:,} rows of fold.table."
    try:
        given = given.reindex(range(count)) if isinstance(given, pd.Series) else given
        weights = np.array(given.tolist() if torch.is_tensor(given) else given, np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"The sampling weights cannot be used ({error}).\n{wanted}") from None
    if weights.shape != (count,):
        raise UserError(f"The sampling weights have the shape {weights.shape}.\n{wanted}")
    bad = rows[~(np.isfinite(weights[rows]) & (weights[rows] >= 0))]
    if len(bad):
        raise UserError(f"The sampling weight of row {bad[0]} is {weights[bad[0]]}.\n{wanted} None may be negative.")
    if not weights[rows].any():
        raise UserError("The sampling weights of this fold's training rows are all 0.\nLet some be above 0.")
    if len(set(distributed.gather(hashlib.sha256(weights[rows]).digest()))) > 1:
        raise UserError(
            "The processes have different sampling weights, and each batch is shared out among them.\n"
            "Compute the weights from what all of them know, such as fold.table, or set processes=1."
        )
    return weights


@contextlib.contextmanager
def eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode without gradients, and afterwards each layer's own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
