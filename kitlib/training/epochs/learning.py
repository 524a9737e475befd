"""Notices a loop that trains nothing. It goes by the weights, since a recipe may update them in a way of its own."""

import torch

from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.session.core import SessionCore
from kitlib.training.epochs.record import FoldRecord

PATIENT_BATCHES = 100  # more than any loop accumulates by itself
PATIENT_EPOCHS = 2  # the first may only gather statistics
FIX = "In the loop over fold.batches(), call fold.step(loss, optimizer)."


class Learning:
    """It costs nothing once the recipe has called `fold.step`, or a weight has changed."""

    def __init__(self, session: SessionCore, record: FoldRecord) -> None:
        self.session, self.record = session, record
        self._first: list[float] | None = None  # the weights' sums when this session's first epoch began
        self._batches, self._warned = 0, False

    def begin_epoch(self) -> None:
        if not self.record.has_learned and self._first is None:
            self._first = self._sums()

    def look(self) -> bool:
        if not self.record.has_learned and self._first is not None:
            self.record.has_learned = self._sums() != self._first
        return self.record.has_learned

    def end_batch(self) -> None:
        self._batches += 1
        if self._batches == PATIENT_BATCHES and not self.look():
            self._warn(f"{PATIENT_BATCHES} batches")

    def end_epoch(self) -> None:
        if self.session.state.epoch + 1 >= PATIENT_EPOCHS:
            self.require()
        if not self.look():
            self._warn("an epoch")

    def require(self) -> None:
        """Without an optimizer or gradients, the recipe may well mean to only score, or to fill buffers."""
        if self.look():
            return
        if self.session.kept.of_type(torch.optim.Optimizer) or any(p.grad is not None for p in self._parameters()):
            raise UserError(f"The recipe's loop never steps: the model's weights are still as they began.\n{FIX}")

    def _warn(self, span: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"The recipe's loop has not stepped in {span}: no weight of the model has changed.\n{FIX}")

    def _parameters(self) -> list[torch.Tensor]:
        kept = self.session.kept
        modules = [*self.session.placed, *kept.of_type(torch.nn.Module)]
        groups = [group for item in kept.of_type(torch.optim.Optimizer) for group in item.param_groups]
        found = [p for module in modules for p in module.parameters()] + [p for g in groups for p in g["params"]]
        return [parameter for parameter in dict.fromkeys(found) if not torch.nn.parameter.is_lazy(parameter)]

    def _sums(self) -> list[float]:
        return [float(parameter.detach().cpu().abs().sum(dtype=torch.float64)) for parameter in self._parameters()]
