"""This session's clock: it learns how long each kind of work takes, and says when to stop."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from kitlib.report import say

_IMPORTED = time.time()


class Paused(BaseException):
    """Leaves the user's loop. It is no Exception, so that an `except Exception` in a recipe lets it pass."""


def process_start() -> float:
    """When this process began. In a notebook that is the start of the kernel."""
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return _IMPORTED
    return time.time() - max(age, 0)


class Clock:
    def __init__(self, hours: float, margin_minutes: float, started: float, steps: int | None = None) -> None:
        self.terms = (hours, margin_minutes, started, steps)  # to make the same clock in another process
        self.started, self.limit = started, hours * 3600
        # Even with no margin, processes have to exit and the notebook's last cells have to run.
        spare = min(margin_minutes * 60, self.limit / 10) + min(self.limit * 0.03, 60)
        self.deadline = started + self.limit - spare
        self.kill_at = self.deadline + spare / 2  # when a supervisor gives up on a process that has not stopped
        self.steps_left = steps
        self.expected: dict[str, float] = {}
        self.interrupted = False
        self._work: str | None = None
        self._began = 0.0

    def recall(self, expected: dict[str, float]) -> None:
        """Start from earlier measurements, capped so that one bad figure cannot block every later session."""
        self.expected |= {work: min(seconds, self.limit / 3) for work, seconds in expected.items()}

    def left(self) -> float:
        return self.deadline - time.time()

    def begin(self, work: str | None) -> None:
        """The piece of work before has ended, and one of this kind begins."""
        now = time.time()
        if self._work is not None:
            took = now - self._began
            # Believe a slow piece at once, and a fast one only by degrees.
            self.expected[self._work] = max(took, 0.8 * self.expected.get(self._work, 0) + 0.2 * took)
        self._work, self._began = work, now

    def objection(self, work: str) -> str | None:
        """Begin a piece of work, or return why the session has to pause before it."""
        self.begin(None)
        if self.interrupted:
            return "it was interrupted"
        if self.steps_left is not None and self.steps_left <= 0:
            return "session_steps was reached"
        unmeasured = self.expected.get("first step", 0)  # the slowest piece as a rule: it includes compilation
        if self.left() <= 1.5 * self.expected.get(work, unmeasured) + 2 * self.expected.get("save", 0):
            return "the session's time is nearly up"
        self.begin(work)
        return None

    def require(self, work: str) -> None:
        if reason := self.objection(work):
            raise Paused(reason)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """A first interrupt only sets a flag, so that state is saved at a step's boundary. A second stops at once."""

        def handle(number: int, frame: object) -> None:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True
            with contextlib.suppress(RuntimeError):  # the signal may arrive inside another print
                say("\nSaving after this step. Interrupt again to stop at once.")

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
