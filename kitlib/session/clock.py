"""This session's clock: it learns how long each kind of work takes, and says when to stop."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from kitlib.base.machine import has_tpu
from kitlib.base.report import say, warn
from kitlib.host.local import Host

RING_AGAIN_SECONDS = 1  # the alarm may come during a save, or be swallowed by a bare `except`
MOST_FREE_STEPS, MOST_FREE_SECONDS = 49, 20  # for which several processes may leave an interrupt unanswered
FAR_SECONDS = 10**8  # the system's timer takes no infinite limit
OUT_OF_TIME = "the session's time is nearly up"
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
    """`started` is when the limit of `hours` began to count. `steps` limits this session's optimizer steps as well."""

    def __init__(self, hours: float, margin_minutes: float, started: float, steps: int | None = None) -> None:
        self.started, self.limit = started, hours * 3600
        # Even with no margin, processes have to exit and the notebook's last cells have to run.
        spare = min(margin_minutes * 60, self.limit / 10) + min(self.limit * 0.03, 60)
        self.deadline = started + self.limit - spare
        self.alarm_at = self.deadline + spare / 4  # when code that has not come back to the clock is interrupted
        self.kill_at = self.deadline + spare / 2  # when a supervisor gives up on a process that has not stopped
        self.steps_left = steps
        self.expected: dict[str, float] = {}
        self.interrupted = False
        self.on_begin: Callable[[str | None], None] | None = None  # a heartbeat
        self._work: str | None = None
        self._began = 0.0

    def recall(self, expected: dict[str, float]) -> None:
        """Start from earlier measurements, capped so that one bad figure cannot block every later session."""
        self.expected |= {work: min(seconds, self.limit / 3) for work, seconds in expected.items()}

    @staticmethod
    def now() -> float:
        return time.time()

    def left(self) -> float:
        return self.deadline - self.now()

    def count_step(self) -> None:
        if self.steps_left is not None:
            self.steps_left -= 1

    def learn(self, work: str, seconds: float) -> None:
        """A slow piece of work is believed at once, and a fast one only by degrees."""
        self.expected[work] = max(seconds, 0.8 * self.expected.get(work, 0) + 0.2 * seconds)

    def begin(self, work: str | None) -> None:
        """The piece of work before has ended, and one of this kind begins."""
        now = self.now()
        if self._work is not None:
            self.learn(self._work, now - self._began)
        self._work, self._began = work, now
        if self.on_begin:
            self.on_begin(work)

    def objection(self, work: str, then: str | None = None) -> str | None:
        """Begin a piece of work, or return why the session has to pause before it. `then` must fit after it."""
        self.begin(None)
        if self.interrupted:
            return "it was interrupted"
        if self.steps_left is not None and self.steps_left <= 0:
            return "session_steps was reached"
        unmeasured = self.expected.get("first step", 0)  # the slowest piece as a rule: it includes compilation
        needed = self.expected.get(work, unmeasured) + (self.expected.get(then, 0) if then else 0)
        if self.left() <= 1.5 * needed + 2 * self.expected.get("save", 0):
            return OUT_OF_TIME
        self.begin(work)
        return None

    def lacks_time_for_an_epoch(self) -> bool:
        """Whether a short epoch would be cut. A long one is begun anyway, or much of the session would go unused."""
        epoch = self.expected.get("epoch", 0)
        last_pieces = self.expected.get("step", 0) + self.expected.get("epoch end", 0)
        reserve = last_pieces / 2 + 2 * self.expected.get("save", 0)  # what `objection` will want to spare at its end
        return 0 < epoch < self.limit / 4 and self.left() <= 1.1 * epoch + reserve

    def free_steps(self, seconds: float) -> int:
        """How many steps may follow this one without a look at the clock, if they are to end within `seconds`."""
        seconds = min(seconds, self.left() / 4 - self.expected.get("save", 0), MOST_FREE_SECONDS)
        steps = min(int(seconds / max(self.expected.get("step", FAR_SECONDS), 1e-6)), MOST_FREE_STEPS)
        return max(steps if self.steps_left is None else min(steps, self.steps_left - 1), 0)

    def require(self, work: str) -> None:
        reason = self.objection(work)
        if reason:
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

        with _handling(signal.SIGINT, handle), _handling(signal.SIGTERM, handle):
            yield

    @contextlib.contextmanager
    def alarm(self, overdue: Callable[[], None]) -> Iterator[None]:
        """Call `overdue` amid code that runs past the deadline, such as a validation that was never timed before."""

        def ring(number: int, frame: object) -> None:
            if self.now() >= self.alarm_at:
                overdue()

        with _handling(signal.SIGALRM, ring) as handled, contextlib.ExitStack() as stack:
            if handled and self.left() > 0:  # with no time at all, the first piece of work is refused anyway
                seconds = min(self.alarm_at - self.now(), FAR_SECONDS)
                before = signal.setitimer(signal.ITIMER_REAL, seconds, RING_AGAIN_SECONDS)
                stack.callback(signal.setitimer, signal.ITIMER_REAL, *before)
            yield


# The clock of the `with kit.Session(...)` block that is running, if any. `kit.cached` keeps to it.
open_clock: ContextVar[Clock | None] = ContextVar("open_clock", default=None)


def start_clock(host: Host, hours: float, margin_minutes: float = 10.0, steps: int | None = None) -> Clock:
    most = host.tpu_hours if has_tpu() else host.hours
    if hours > most:
        warn(f"hours={hours:g}, but this session ends after {most:g}. The run pauses before that.")
    return Clock(min(hours, most), margin_minutes, host.session_start(process_start()), steps)


@contextlib.contextmanager
def _handling(number: int, handler: Callable[[int, object], None]) -> Iterator[bool]:
    """Yields whether the handler is in place: only the main thread receives signals."""
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    before = signal.signal(number, handler)
    try:
        yield True
    finally:
        signal.signal(number, before)
