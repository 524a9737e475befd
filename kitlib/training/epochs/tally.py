"""The figures of a fold's epochs: summed on the device, read rarely, and told when an epoch ends."""

import contextlib
import math
import time
from collections.abc import Generator

import torch

from kitlib.base.errors import UserError
from kitlib.base.report import duration, say, warn
from kitlib.config import Config
from kitlib.loading.loader import Loader
from kitlib.session import processes
from kitlib.session.batches import Portion, Stretch
from kitlib.session.core import SessionCore
from kitlib.training.epochs.figures import Figures
from kitlib.training.epochs.record import HISTORY, FoldRecord, Sums, Validated

READ_SECONDS = 5  # between reads from the device, each of which makes it wait


class Tally:
    def __init__(self, session: SessionCore, record: FoldRecord, fold: int, config: Config, metric: str) -> None:
        self.session, self.record, self.fold, self.epochs, self.metric = session, record, fold, config.epochs, metric
        self.one_of_several = config.folds > 1
        self.figures = Figures(session, record)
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

    def add(self, loss: torch.Tensor, rows: int) -> None:
        # As data rather than as a constant, the count leaves a compiled graph the same.
        (weight,) = self.session.device.put(torch.tensor([rows], dtype=torch.float32))
        value = loss.detach().float()
        finite = value.isfinite()
        self._losses = self._losses + torch.stack([torch.where(finite, value, 0.0), (~finite).float()]) * weight
        self.record.sums.rows += rows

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
        self.figures.drain()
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
            **self.figures.take_means(),
        }
        self._tell(row)
        self._watch_compilations()
        record.history.append(row)
        record.stale += record.validated is not None
        record.sums, record.validated, record.sampling, self._note = Sums(), None, None, ""

    def end_fold(self) -> None:
        """What was logged after the last epoch joins its row."""
        self.drain()
        means = self.figures.take_means()
        for row in self.record.history[-1:]:
            row |= means

    def _rate(self) -> float:
        optimizers = self.session.kept.of_type(torch.optim.Optimizer)
        rates = processes.gather([float(group["lr"]) for item in optimizers for group in item.param_groups])
        if any(own != rates[0] for own in rates):
            raise UserError(
                "The processes have different learning rates, so their models have drifted apart.\n"
                "Each sees its own training loss: drive the schedule by the score of fold.validate instead."
            )
        return rates[0][0] if optimizers else math.nan

    def _tell(self, row: dict[str, float]) -> None:
        scores = f", val loss {row['val_loss']:.4f}, {self.metric} {row['score']:.4f}" if self.record.validated else ""
        scores += "".join(f", {name} {value:.4g}" for name, value in row.items() if name not in HISTORY)
        pace = f"{duration(row['seconds'])}, {row['data_wait']:.0%} waiting for data"
        if epochs_left := self.epochs - self.session.state.epoch - 1:
            pace += f", {duration(row['seconds'] * epochs_left)} left" + " in this fold" * self.one_of_several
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


class Watched:
    """The training loader as a source that counts the time spent waiting for it, and each batch's real rows."""

    def __init__(self, loader: Loader, record: FoldRecord) -> None:
        self.loader, self.record = loader, record
        self.real_rows = 0  # of the last batch, counted before it goes to the device

    def __len__(self) -> int:
        return len(self.loader)

    def portions(self, stretch: Stretch) -> Generator[Portion, None, None]:
        with contextlib.closing(self.loader.portions(stretch)) as portions:
            asked = time.monotonic()
            for portion in portions:
                self.record.sums.wait += time.monotonic() - asked
                self.real_rows = int(portion.batch.valid.sum())
                yield portion
                asked = time.monotonic()
