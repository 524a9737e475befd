"""What a recipe's `fit` gets: the loop that saves itself, with one fold's batches, validation and history round it."""

import contextlib
import copy
import hashlib
import math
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
from kitlib.config import Config, as_given, changed
from kitlib.loading.augment import for_loader, require_same_normalize
from kitlib.loading.loader import Batch, Loader
from kitlib.models.backbones import Normalise
from kitlib.models.weights import load_start, unwrap, write_weights
from kitlib.runs.checkpoint import Checkpoint, snapshot
from kitlib.session import distributed
from kitlib.session.dataloader import EpochSlice, MicroBatch
from kitlib.session.loop import OUTSIDE_THE_LOOP, TrainLoop
from kitlib.tasks.task import Task
from kitlib.training.experiment import Experiment
from kitlib.training.record import HISTORY, Best, FoldRecord, Sums, Validated

AFTER_VALIDATION = 2**31  # plus the step: a moment at which the generators are seeded
COLLECT_EVERY = 64  # validation batches whose results wait on the device
# The settings that act only if the recipe reads them, or calls the method that does.
RECIPE_SETTINGS = ("model", "lr", "weight_decay", "mixup", "cutmix", "ema", "freeze", "label_smoothing", "accumulate")


class Fold:
    """One fold of a run, as the recipe's `fit` sees it. docs/recipes.md has the rest.

    `config`, `task`, `index`, `total_steps` and `steps_per_epoch` describe it. `train_rows` and `validation_rows` are
    positions in its `table`.
    """

    def __init__(self, experiment: Experiment, index: int, loop: TrainLoop, train: Loader, validation: Loader) -> None:
        self.index, self._experiment, self._loop = index, experiment, loop
        self._start = experiment.run.start_weights(index) if experiment.run else None
        self._config = changed(experiment.config, pretrained=False) if self._start else experiment.config
        self.config: Config = _WatchedConfig(**as_given(self._config))
        self._read: set[str] = set()  # the settings that the recipe has used
        vars(self.config)["_read"] = self._read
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
        self._validation_work = "first validation"  # which may compile, and is timed apart
        self._validated_last: torch.nn.Module | None = None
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
        for name, value in figures.items():
            self._meter.log(name, value)

    # Training

    def epochs(self) -> Iterator[int]:
        """The numbers of the epochs that are left, from 0. Example: for epoch in fold.epochs(): ..."""
        if not (self._loop.placed and self._loop.kept.of_type(torch.nn.Module)):
            raise UserError("The model is not ready.\nCall fold.place(model) and fold.keep(model=...) before the loop.")
        self._meter.lap = time.monotonic()
        untrained = None if self._loop.found else self._weight_sum()
        for epoch in self._loop.epochs(self._config.epochs, self._out_of_patience):
            yield epoch
            self._loop.leave_batches()
            if epoch == 0 and untrained is not None:
                self._check_first_epoch(untrained)
            self._meter.end_epoch()

    def batches(self, *, size: Size | None = None, augment: Any = ..., weights: Any = None) -> Iterator[Batch]:
        """This epoch's remaining batches, on the device and normalised, each with `images`, `targets` and `meta`.

        size: this epoch's side in pixels, or (height, width). Validation and prediction keep to `config.size`.
        augment: in place of the recipe's, for this epoch. None is no augmentation.
        weights: how often to draw each row of `fold.table` in this epoch, relatively. The epoch keeps its length.

        Example: for batch in fold.batches(size=128 if epoch < 3 else 224): ...
        """
        self._source.loader = self._epoch_loader(size, augment, weights)
        first = (self._loop.state.position or 0) * self._config.accumulate
        progress = Progress(self._meter.label(), len(self._source), first)
        batches = self._loop.batches(self._source, self._config.accumulate)
        try:
            for number, batch in enumerate(batches, first):
                progress.update(number)
                self._valid = batch.valid.float()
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
        self._loop.train_step(loss, optimizer, followers)
        self._meter.add_loss(loss, self._source.real_rows)
        self._read.add("accumulate")

    def _out_of_patience(self) -> bool:
        return 0 < self._config.patience <= self._record.stale

    def _check_first_epoch(self, untrained: float) -> None:
        """A recipe that never steps, or never reads a setting, would give another result than was asked for."""
        has_optimizer = self._loop.kept.of_type(torch.optim.Optimizer)
        if has_optimizer and "accumulate" not in self._read and self._weight_sum() == untrained:
            raise UserError("The recipe's loop never steps.\nFor each batch, call fold.step(loss, optimizer).")
        run, given, usual = self._experiment.run, self._experiment.settings, Config()
        for name in RECIPE_SETTINGS:
            value = run.given_lr if run and name == "lr" else getattr(given, name)
            if name not in self._read and value != getattr(usual, name):
                warn(f"{name}={value!r} has no effect: the recipe does not use it.\nUse it there, or leave it out.")

    def _weight_sum(self) -> float:
        """Tells whether a recipe updates its weights without `step`."""
        made = [weight for weight in self._loop.placed[0].parameters() if not torch.nn.parameter.is_lazy(weight)]
        return sum(float(weight.detach().cpu().abs().sum(dtype=torch.float64)) for weight in made)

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
        self._validated_last = model
        self._record.validated_model = next((at for at, own in enumerate(self._models()) if own is model), None)
        distributed.share(model.buffers(), loop.device.group)
        if not self._config.folds:  # all rows are trained on
            self._keep_weights(model, math.nan, math.nan, np.zeros((0, 1), np.float32), last=True)
            return math.nan
        modes = {module: module.training for module in model.modules()}  # frozen layers have their own
        records = self._evaluate(model)
        for module, training in modes.items():
            module.training = training
        loop.seed(AFTER_VALIDATION + loop.state.steps)  # the same draws follow, however much of it ran here
        score = experiment.score(self._task, records[:, 1:], self._validation_loader.rows)
        loss = float(records[:, 0].mean(dtype=np.float64))
        self._record.validated = Validated(loss, score)
        self._keep_weights(model, loss, score, records, last)
        return score

    @torch.no_grad()
    def _evaluate(self, model: torch.nn.Module) -> np.ndarray:
        """Every validation row's record, from all processes."""
        loop, loader = self._loop, self._validation_loader
        model.eval()
        done: list[np.ndarray] = []
        pending: list[torch.Tensor] = []
        progress = Progress(self._meter.label("validation"), len(loader))
        with contextlib.closing(progress), contextlib.closing(loader.batches_from(0, 0)) as batches:
            for number, batch in enumerate(batches, 1):
                self._begin(self._validation_work)
                self._validation_work = "validation"
                pending.append(self._validation_step(model, batch))
                loop.device.flush()
                if len(pending) == COLLECT_EVERY or number == len(loader):
                    gathered = distributed.gather([part.cpu().numpy() for part in pending])
                    done += [np.concatenate(parts) for parts in zip(*gathered, strict=True)]
                    pending.clear()
                progress.update(number)
        self._begin("scoring")
        return np.concatenate(done)[: len(loader.rows)]  # padding comes last

    def _begin(self, work: str) -> None:
        """Or pause. That saves the state from before the validation, and the next session goes on from there."""
        loop, reason = self._loop, self._loop.clock.objection(work)
        # Without a state to return to, as in the middle of an epoch, only the time limit stops a validation.
        if distributed.agree(bool(reason) and (loop.after_batches or loop.clock.left() < 0)):
            if loop.after_batches and loop.fallback:
                loop.write(loop.fallback)
            raise distributed.shared_pause(reason)

    def _validation_step(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """Each row's record: its loss, and then what the task keeps of it."""
        batch = self._normalise(self._loop.device.send(batch))
        assert batch.targets is not None
        with self.autocast():
            outputs = self._experiment.recipe.forward(model, batch)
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

    # Checkpoints

    def _extend_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        self._meter.drain()
        return checkpoint | {"loop": checkpoint["loop"] | self._record.stored()}

    def finish(self) -> None:
        """The trainer calls this once `fit` has returned: the last weights, and a checkpoint that is marked as done."""
        loop, record = self._loop, self._record
        if not loop.loops_begun:
            raise UserError("The recipe's fit returned without training.\nIt needs a loop over fold.epochs().")
        if loop.asked_for_batches:  # the recipe broke out of the loop
            loop.leave_batches()
            self._meter.end_epoch()
            loop.end_epoch()
        early = self._out_of_patience() or loop.state.epoch < self._config.epochs
        keeps_last = self._experiment.default_keep == "last" and not record.picks
        if record.best is None or (keeps_last and record.best.step != loop.state.steps):
            self.validate(self._last_model())  # the recipe did not validate its last steps
        loop.clock.begin("save")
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
        return getattr(object.__getattribute__(self, "_task"), name)  # a copy is asked before it has a task

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The mean over the batch's real rows. Targets are hard, or soft as mixup makes them."""
        self._read.add("label_smoothing")
        return self._task.step_loss(outputs, targets, self._valid())


class _WatchedConfig(Config):
    """The settings, as a recipe gets them. The name of each that is read goes into `_read`, once there is that set."""

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "__dict__").get("_read", set()).add(name)
        return super().__getattribute__(name)


class _Meter:
    """The figures of a fold's epochs: summed on the device, read rarely, and a row in the history when each ends."""

    def __init__(self, loop: TrainLoop, record: FoldRecord, fold: int, config: Config, metric: str) -> None:
        self.loop, self.record, self.fold, self.config, self.metric = loop, record, fold, config, metric
        self.lap = time.monotonic()  # when the seconds were last counted
        self._losses = loop.device.put(torch.zeros(2))  # their sum over real rows, and the rows that overflowed
        self._logged: list[tuple[str, torch.Tensor]] = []  # since the last checkpoint, perhaps still on the device

    def label(self, work: str = "") -> str:
        work = work or f"epoch {self.loop.state.epoch + 1} of {self.config.epochs}"
        return f"Fold {self.fold}, {work}" if self.config.folds > 1 else work.capitalize()

    def add_loss(self, loss: torch.Tensor, rows: int) -> None:
        # As data rather than as a constant, the count leaves a compiled graph the same.
        (weight,) = self.loop.device.put(torch.tensor([rows], dtype=torch.float32))
        value = loss.detach().float()
        finite = value.isfinite()
        self._losses = self._losses + torch.stack([torch.where(finite, value, 0.0), (~finite).float()]) * weight
        self.record.sums.rows += rows

    def log(self, name: str, value: Any) -> None:
        """Every value is kept until its epoch ends, so that the mean does not depend on where a run paused."""
        if self.loop.state.position is not None and not self.loop.asked_for_batches:
            return  # the top of a resumed epoch runs again, and the checkpoint has its figures
        value = value.detach().clone() if torch.is_tensor(value) else torch.from_numpy(np.array(value, np.float64))
        if name in HISTORY or not re.fullmatch(r"\w[\w /@.+-]*", name) or value.numel() != 1:
            raise UserError(f"fold.log({name}=...) needs one number, and a plain name other than {', '.join(HISTORY)}.")
        self._logged.append((name, value))

    def drain(self) -> None:
        """Move the running figures from every process's device into the record."""
        sums, device = self.record.sums, self.loop.device
        device.flush()
        own: dict[str, list[float]] = {}
        for name, value in self._logged:
            own.setdefault(name, []).append(float(value.cpu()))
        for (loss, overflowed), rows, logged in distributed.gather((self._losses.cpu().tolist(), sums.rows, own)):
            sums.loss += loss
            sums.overflowed += overflowed
            sums.all_rows += rows
            for name, values in logged.items():
                self.record.logged[name] = np.append(self.record.logged.get(name, []), values)
        sums.rows, self._logged, self._losses = 0, [], device.put(torch.zeros(2))
        sums.seconds += time.monotonic() - self.lap
        self.lap = time.monotonic()
        if sums.overflowed and not self.loop.scaler.is_enabled():  # a scaler skips the update, and goes on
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
        }
        for name, values in sorted(record.logged.items()):
            finite = values[np.isfinite(values)]  # one that overflowed is left out, as for the loss
            row[name] = math.fsum(finite) / len(finite) if len(finite) else math.nan
        scores = f", val loss {row['val_loss']:.4f}, {self.metric} {row['score']:.4f}" if record.validated else ""
        scores += "".join(f", {name} {value:.4g}" for name, value in row.items() if name not in HISTORY)
        pace = f"{duration(row['seconds'])}, {row['data_wait']:.0%} waiting for data"
        say(f"{self.label()}: loss {row['train_loss']:.4f}{scores} ({pace})")
        record.history.append(row)
        if record.validated:
            record.stale += 1
        record.sums, record.validated, record.sampling, record.logged = Sums(), None, None, {}

    def _rate(self) -> float:
        optimizers = self.loop.kept.of_type(torch.optim.Optimizer)
        rates = [float(group["lr"]) for item in optimizers for group in item.param_groups]
        _require_same_in_all_processes("learning rates", rates)
        return rates[0] if rates else math.nan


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
    given = given.reindex(range(count)) if isinstance(given, pd.Series) else given
    weights = np.array(given.tolist() if torch.is_tensor(given) else given, np.float64)
    if weights.shape != (count,) or not (weights[rows].min() >= 0 and 0 < weights[rows].sum() < math.inf):
        raise UserError(f"fold.batches needs a weight of 0 or more for each of the {count:,} rows of fold.table.")
    _require_same_in_all_processes("sampling weights", hashlib.sha256(weights[rows]).digest())
    return weights


def _require_same_in_all_processes(what: str, value: Any) -> None:
    if any(other != value for other in distributed.gather(value)):
        raise UserError(f"The processes have different {what}.\nGo by what all know, such as fold.validate's score.")
