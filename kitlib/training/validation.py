"""One fold's validation passes. A pause keeps the rows that are done, so a validation may outlast a session."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch

from kitlib.base.report import Progress
from kitlib.loading.loader import Batch, Loader
from kitlib.runs.checkpoint import snapshot
from kitlib.session import distributed as processes
from kitlib.session.loop import TrainLoop

COLLECT_EVERY = 64  # batches whose results wait on the device

# The batches that are done, by the validation's number in its epoch and the batch size.
Partial = dict[tuple[int, int], list[np.ndarray]]


class Validator:
    def __init__(self, session: TrainLoop, loader: Loader, label: str) -> None:
        self.session, self.loader, self.label = session, loader, label
        self.partial: Partial = session.found.get("partial", {}) if session.found else {}
        self._passes = 0  # since this epoch's batches
        self._warm = False

    def end_epoch(self) -> None:
        self.partial, self._passes = {}, 0

    @torch.no_grad()
    def evaluate(self, validation_step: Callable[[Batch], torch.Tensor]) -> np.ndarray:
        """What `validation_step` gives for each validation row, from all processes, in order."""
        device, loader = self.session.device, self.loader
        done: list[np.ndarray] = []
        if self.session.after_batches:
            self._passes += 1
            done = self.partial.setdefault((self._passes, loader.batch_size), [])
        pending: list[torch.Tensor] = []

        def collect() -> None:
            for parts in zip(*processes.gather([part.cpu().numpy() for part in pending]), strict=True):
                done.append(np.concatenate(parts))
            pending.clear()

        progress = Progress(self.label, len(loader), len(done))
        with contextlib.closing(progress), contextlib.closing(loader.batches_from(0, len(done))) as batches:
            for number in range(len(done), len(loader)):
                self._keep_time("validation" if self._warm else "first validation", collect)
                self._warm = True
                pending.append(device.whole(validation_step(device.send(next(batches)))))
                device.flush()
                if len(pending) == COLLECT_EVERY:
                    collect()
                progress.update(number + 1)
            collect()
            self._keep_time("scoring", collect)
        return np.concatenate(done)[: len(loader.rows)]  # padding comes last

    def _keep_time(self, work: str, collect: Callable[[], None]) -> None:
        """A pause saves the state from before the validation, so code after the batch loop runs again from there."""
        session = self.session
        reason = session.clock.objection(work)
        # Without a state to return to, as in the middle of an epoch, only the time limit stops a validation.
        if processes.agree(bool(reason) and (session.after_batches or session.clock.left() < 0)):
            collect()
            if session.after_batches and session.fallback:
                session.write(session.fallback | {"partial": snapshot(self.partial)})
            raise processes.shared_pause(reason)


@contextlib.contextmanager
def eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each layer's own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
