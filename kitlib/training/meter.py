"""The figures of a fold's epochs: summed on the device, read rarely, and told when an epoch ends."""

import contextlib
import math
import numbers
import re
import time
from collections.abc import Generator
from typing import Any

import numpy as np
import torch

from kitlib.base.errors import UserError
from kitlib.base.report import duration, say, warn
from kitlib.config import Config
from kitlib.loading.loader import Loader
from kitlib.session import distributed as processes
from kitlib.session.dataloader import EpochSlice, MicroBatch
from kitlib.session.loop import TrainLoop
from kitlib.training.record import HISTORY, FoldRecord, Sums, Validated

READ_SECONDS = 5  # between reads from the device, each of which makes it wait
READ_EVERY = 256  # logged values that may wait on the device


class EpochMeter:
    """Measures one epoch after another, and gives each its row in the history."""

    def __init__(self, session: TrainLoop, record: FoldRecord, fold: int, config: Config, metric: str) -> None:
        self.session, self.record, self.fold = session, record, fold
        self.epochs, self.metric = config.epochs, metric
        self.one_of_several = config.folds > 1
        self._unread: list[tuple[str, Any]] = []  # logged values, which may still be on the device
        self._logged: dict[str, list[float]] = {}  # by this process, since the last checkpoint
        self.lap = time.monotonic()  # when the seconds were last counted
        self._losses = session.device.put(torch.zeros(2))  # their sum over real rows, and the rows that overflowed
        self._note, self._read_at = "", 0.0
        self._compiled: list[int] = []

    @property
    def label(self) -> str:
        return self.titled(f"epoch {self.session.state.epoch + 1} of {self.epochs}")

    def titled(self, work: str) -> str:
        """A single split is not called a fold."""
        return f"Fold {self.fold}, {work}" if self.one_of_several else work.capitalize()

    def add_loss(self, loss: torch.Tensor, rows: int) -> None:
        # As data rather than as a constant, the count leaves a compiled graph the same.
        (weight,) = self.session.device.put(torch.tensor([rows], dtype=torch.float32))
        value = loss.detach().float()
        finite = value.isfinite()
        self._losses = self._losses + torch.stack([torch.where(finite, value, 0.0), (~finite).float()]) * weight
        self.record.sums.rows += rows

    def log(self, figures: dict[str, Any]) -> None:
        """Every value is kept until its epoch ends, so that the mean does not depend on where a run paused."""
        session = self.session
        if not session.loops_begun:
            raise UserError("fold.log was called before the first epoch.\nCall it in the loop over fold.epochs().")
        if session.state.position is not None and not session.asked_for_batches:
            return  # the top of a resumed epoch runs again, and the checkpoint has its figures
        if len(self._unread) >= READ_EVERY:
            self._read_logged()
        self._unread += [(name, _checked(name, value)) for name, value in figures.items()]

    def note(self) -> str:
        """For the progress bar."""
        sums = self.record.sums
        if time.monotonic() - self._read_at > READ_SECONDS and sums.rows:
            mean = (sums.loss + float(self._losses.cpu()[0])) / (sums.all_rows + sums.rows)
            self._note, self._read_at = f"loss {mean:.4f}", time.monotonic()
        return self._note

    def drain(self) -> None:
        """Move the running figures from every process's device into the record."""
        sums, device = self.record.sums, self.session.device
        device.flush()
        for (loss, overflowed), rows in processes.gather((self._losses.cpu().tolist(), sums.rows)):
            sums.loss += loss
            sums.overflowed += overflowed
            sums.all_rows += rows
        sums.rows = 0
        self._read_logged()
        for logged in processes.gather(self._logged):
            for name, values in logged.items():
                self.record.logged[name] = np.append(self.record.logged.get(name, []), values)
        self._logged = {}
        self._losses = device.put(torch.zeros(2))
        sums.seconds += time.monotonic() - self.lap
        self.lap = time.monotonic()
        if sums.overflowed and not self.session.stepper.scaler.is_enabled():  # a scaler skips the update, and goes on
            raise self.session.diverged("the loss is NaN or infinite")

    def end_epoch(self) -> None:
        self.drain()
        record, sums, state = self.record, self.record.sums, self.session.state
        if 0 < sums.overflowed == sums.all_rows:
            raise self.session.diverged("the loss is NaN or infinite at every step")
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
        optimizers = self.session.kept.of_type(torch.optim.Optimizer)
        rates = processes.gather([float(group["lr"]) for item in optimizers for group in item.param_groups])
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
        epochs_left = self.epochs - self.session.state.epoch - 1
        if epochs_left:
            left = "left in this fold" if self.one_of_several else "left"
            pace += f", {duration(row['seconds'] * epochs_left)} {left}"
        say(f"{self.label}: loss {row['train_loss']:.4f}{scores} ({pace})")

    def _watch_compilations(self) -> None:
        count = self.session.device.compilations()
        if count is not None:
            self._compiled.append(count)
            say(f"XLA has compiled {count} graphs.")
            if len(self._compiled) >= 3 and self._compiled[-3] < self._compiled[-2] < count:
                warn(
                    "XLA compiles new graphs in every epoch, which is very slow. Look in the recipe for shapes that "
                    "change, an `if` on a tensor, or `.item()`."
                )


def _checked(name: str, value: Any) -> Any:
    if name in HISTORY or not re.fullmatch(r"\w[\w /@.+-]*", name):
        raise UserError(f"fold.log cannot name a figure {name!r}.\nUse a plain name other than {', '.join(HISTORY)}.")
    if torch.is_tensor(value) and value.numel() == 1:
        return value.detach().clone()  # the recipe may go on to change it in place
    if isinstance(value, (numbers.Real, np.bool_)) or (isinstance(value, np.ndarray) and value.size == 1):
        return np.asarray(value).item()
    found = f"has the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
    raise UserError(f"fold.log({name}=...) {found}.\nGive one number, such as the mean.")


class TimedLoader:
    """The training loader as a source that counts the time spent waiting for it, and each batch's real rows."""

    def __init__(self, loader: Loader, record: FoldRecord) -> None:
        self.loader, self.record = loader, record
        self.real_rows = 0  # of the last batch, counted before it goes to the device

    def __len__(self) -> int:
        return len(self.loader)

    def micro_batches(self, stretch: EpochSlice) -> Generator[MicroBatch, None, None]:
        with contextlib.closing(self.loader.micro_batches(stretch)) as portions:
            asked = time.monotonic()
            for portion in portions:
                self.record.sums.wait += time.monotonic() - asked
                self.real_rows = int(portion.batch.valid.sum())
                yield portion
                asked = time.monotonic()
