"""What a recipe logs. Every value is kept until its epoch ends, so the mean does not depend on where a run paused."""

import math
import numbers
import re
from typing import Any

import numpy as np
import torch

from kitlib.base.errors import UserError
from kitlib.session import processes
from kitlib.session.core import SessionCore
from kitlib.training.epochs.record import HISTORY, FoldRecord

READ_EVERY = 256  # values that wait on the device, since each read makes it wait


class Figures:
    def __init__(self, session: SessionCore, record: FoldRecord) -> None:
        self.session, self.record = session, record
        self._waiting: list[tuple[str, Any]] = []
        self._read: dict[str, list[float]] = {}  # of this process, since the last checkpoint

    def add(self, figures: dict[str, Any]) -> None:
        session = self.session
        if not session.loops_begun:
            raise UserError("fold.log was called before the first epoch.\nCall it in the loop over fold.epochs().")
        if session.state.position is not None and not session.asked_for_batches:
            return  # the top of a resumed epoch runs again, and the checkpoint has its figures
        if len(self._waiting) >= READ_EVERY:
            self._read_waiting()
        self._waiting += [(name, _checked(name, value)) for name, value in figures.items()]

    def drain(self) -> None:
        """From every process into the record."""
        self._read_waiting()
        logged = self.record.logged
        for read in processes.gather(self._read):
            logged |= {name: np.append(logged.get(name, []), values) for name, values in read.items()}
        self._read = {}

    def take_means(self) -> dict[str, float]:
        """Of what was drained since the last time. A value that overflowed is left out, as for the loss."""
        finite = {name: values[np.isfinite(values)] for name, values in sorted(self.record.logged.items())}
        self.record.logged = {}
        return {name: math.fsum(values) / len(values) if len(values) else math.nan for name, values in finite.items()}

    def _read_waiting(self) -> None:
        for name, value in self._waiting:
            self._read.setdefault(name, []).append(float(value.cpu() if torch.is_tensor(value) else value))
        self._waiting = []


def _checked(name: str, value: Any) -> Any:
    if name in HISTORY or not re.fullmatch(r"\w[\w /@.+-]*", name):
        raise UserError(f"fold.log cannot name a figure {name!r}.\nUse a plain name other than {', '.join(HISTORY)}.")
    if torch.is_tensor(value) and value.numel() == 1:
        return value.detach().clone()  # the recipe may go on to change it in place
    if isinstance(value, (numbers.Real, np.bool_)) or (isinstance(value, np.ndarray) and value.size == 1):
        return np.asarray(value).item()
    found = f"has the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
    raise UserError(f"fold.log({name}=...) {found}.\nGive one number, such as the mean.")
