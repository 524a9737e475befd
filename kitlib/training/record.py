"""What a fold remembers beside its weights. A checkpoint stores it in "loop", next to the session's own state."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from kitlib.runs import migrate
from kitlib.session.loop import LoopState

# The columns of history.csv, before those that a recipe logs.
HISTORY = ["fold", "epoch", "step", "train_loss", "val_loss", "score", "lr", "seconds", "data_wait"]


@dataclass
class Sums:
    """An epoch's running figures, of all processes together."""

    loss: float = 0.0  # times each batch's real rows
    overflowed: float = 0.0  # rows whose loss was NaN or infinite
    all_rows: float = 0.0
    rows: float = 0.0  # of this process, whose losses are still on its device
    seconds: float = 0.0
    wait: float = 0.0  # seconds, for data


@dataclass
class Validated:
    val_loss: float = math.nan
    score: float = math.nan


@dataclass(frozen=True)
class Best:
    """The validation whose weights are kept: the last, or the best if the user asks for that."""

    merit: float  # the best score so far, turned so that higher is better
    loss: float
    score: float
    records: np.ndarray  # each validation row's loss, and then what the task keeps of it
    weights: dict[str, torch.Tensor] | None
    step: int | None = None  # not stored before 0.3.0


@dataclass
class FoldRecord:
    history: list[dict[str, float]] = field(default_factory=list)  # the rows of history.csv
    best: Best | None = None
    picks: bool = False  # whether `best` is chosen by its score
    validated_model: int | None = None  # the place of the last one among the fold's models
    stale: int = 0  # validated epochs since the score was last bettered
    sums: Sums = field(default_factory=Sums)
    validated: Validated | None = None  # in this epoch
    logged: dict[str, np.ndarray] = field(default_factory=dict)  # in this epoch: each figure's values
    sampling: np.ndarray | None = None  # in this epoch: the recipe's weight for each row of the table
    finished_at: int | None = None  # the setting of `epochs` under which the fold ended; more reopen it
    stopped_early: bool = False  # then no number of epochs reopens it

    @property
    def ended(self) -> bool:
        return self.stopped_early or self.finished_at is not None

    def covers(self, epochs: int) -> bool:
        return self.stopped_early or (self.finished_at is not None and self.finished_at >= epochs)

    def picked_epoch(self) -> int | None:
        """Counted from 1, if the kept weights were chosen by their score."""
        if not (self.picks and self.best):
            return None
        for row in self.history:
            if row["val_loss"] == self.best.loss if self.best.step is None else row["step"] >= self.best.step:
                return int(row["epoch"]) + 1
        return None

    def stored(self) -> dict[str, Any]:
        """A copy. The best and the arrays are shared, as they are replaced rather than changed."""
        return {
            "history": [dict(row) for row in self.history],
            "best": self.best and dict(vars(self.best)),
            "picks": self.picks,
            "validated_model": self.validated_model,
            "stale": self.stale,
            "sums": dataclasses.asdict(self.sums),
            "validated": self.validated and dataclasses.asdict(self.validated),
            "logged": dict(self.logged),
            "sampling": self.sampling,
            "done": math.inf if self.stopped_early else self.finished_at,
        }

    @classmethod
    def of(cls, loop: dict[str, Any]) -> "FoldRecord":
        loop = migrate.fold_record(loop)
        stopped_early = loop["done"] == math.inf
        best = loop["best"] and Best(**loop["best"])
        return cls(
            history=list(loop["history"]),
            best=best,
            picks=loop["picks"],
            validated_model=loop["validated_model"],
            stale=loop["stale"],
            sums=Sums(**loop["sums"]),
            validated=loop["validated"] and Validated(**loop["validated"]),
            logged=dict(loop["logged"]),
            sampling=loop["sampling"],
            finished_at=None if stopped_early else loop["done"],
            stopped_early=stopped_early,
        )


class SavedFold(NamedTuple):
    """A fold as its checkpoint or its result.ckpt has it."""

    state: LoopState
    record: FoldRecord

    @classmethod
    def of(cls, loop: dict[str, Any]) -> "SavedFold":
        return cls(LoopState.of(loop), FoldRecord.of(loop))

    def stored(self) -> dict[str, Any]:
        return dataclasses.asdict(self.state) | self.record.stored()

    def without_weights(self) -> "SavedFold":
        best = self.record.best and dataclasses.replace(self.record.best, weights=None)
        return self._replace(record=dataclasses.replace(self.record, best=best))
