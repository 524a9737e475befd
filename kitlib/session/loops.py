"""The user's loops over epochs, one after another. Each may end by `break`, and a later session passes through all."""

import contextlib
from collections.abc import Iterator

from kitlib.base.report import say, warn
from kitlib.session.core import OUTSIDE_THE_LOOP, Checkpoint, SessionCore, Urgency


class Loops:
    def __init__(self, core: SessionCore) -> None:
        self.core = core
        self._open: int | None = None  # the number of a loop that has not come to its end
        self._at_break: Checkpoint | None = None
        self._reached = 0  # the count of the last loop that came to its end

    def epochs(self, count: int) -> Iterator[int]:
        core = self.core
        self.save_break()
        self._open = number = core.loops_begun + 1
        broken = core.state.broken_loops >= number
        self._explain_idleness(count, number)
        try:
            yield from core.epochs(0 if broken else count)
        except GeneratorExit:
            # A `break` or an error: only the block's end tells which, and by then the user may have changed things.
            if self._open == number and not core.raised:
                with contextlib.suppress(Exception):
                    self._at_break = self._snapshot_at_break()
            raise
        self._open, self._reached = None, 0 if broken else count
        core.agree(Urgency.GO_ON)
        core.save()
        core.seed(OUTSIDE_THE_LOOP)

    def _explain_idleness(self, count: int, number: int) -> None:
        state, run = self.core.state, f"The run in {self.core.checkpoints.folder}"
        if state.broken_loops == number:
            say(f"{run} was stopped early, after step {state.steps:,}, and trains no further.")
        elif 0 < count <= self._reached:
            warn(
                f"epochs({count}) trains nothing: it counts from the run's start, and {self._reached} are done.\n"
                "Give a second stage the total of both, and each fold a kit.Session with a folder of its own."
            )
        elif 0 < count <= state.epoch and state.loop <= number:
            say(f"{run} has done its {count} epochs, and is only restored. To train anew, choose another folder.")

    def save_break(self) -> None:
        """If the last loop was left by `break`, save that."""
        self.core.repeat_pause()
        if self._open:
            self.core.agree(Urgency.GO_ON)
            self.core.save(self._at_break or self._snapshot_at_break())
            self.forget()

    def forget(self) -> None:
        self._open = self._at_break = None

    def _snapshot_at_break(self) -> Checkpoint:
        if self.core.asked_for_batches:
            self.core.end_epoch()
        self.core.state.broken_loops = self.core.loops_begun
        return self.core.snapshot()
