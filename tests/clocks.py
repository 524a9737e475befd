"""Clocks to inject, so that no test depends on how fast this machine is."""

import itertools
import os
import signal

from kitlib.session.clock import Clock


def counting(allowed, stops=None):
    """A class of clocks whose time is up after the next of these numbers of pieces of work.

    So sessions end at every kind of place, the same each time. `stops` gathers the kinds of work that were refused.
    """

    class Counting(Clock):
        pieces = None

        def objection(self, work, then=None):
            self.pieces = (next(allowed) if self.pieces is None else self.pieces) - 1
            if self.pieces < 0:
                self.deadline = 0
                if stops is not None:
                    stops.add(work)
            return super().objection(work, then)

    return Counting


class Manual(Clock):
    """Time passes only with `spend`, which a recipe or another process may call too. Each session begins now."""

    def __init__(self, hours, margin_minutes, started, steps=None):
        super().__init__(hours, margin_minutes, self.now(), steps)

    @staticmethod
    def now():
        return 3600 * float(os.environ.get("HOURS_SPENT", 0))


def spend(hours):
    os.environ["HOURS_SPENT"] = str(Manual.now() / 3600 + hours)


def overrun():
    """Go far past the limit in code that never comes back to the clock, and let the system's timer ring."""
    spend(100)
    signal.raise_signal(signal.SIGALRM)
    raise AssertionError("the alarm did not interrupt this")


class Late(Clock):
    """The cells before training took all the time."""

    def __init__(self, hours, margin_minutes, started, steps=None):
        super().__init__(hours, margin_minutes, started - hours * 3600, steps)


class Shared(Manual):
    """For several processes: the hours spent are the size of the file in $HOURS_FILE, to which any of them may add."""

    @staticmethod
    def now():
        return 3600.0 * os.path.getsize(os.environ["HOURS_FILE"])


class Timer:
    """Stands for the `time` module. A reading takes a millisecond, and no other time passes except with `take`."""

    def __init__(self):
        self.readings = itertools.count()

    def perf_counter(self):
        return (next(self.readings) + os.path.getsize(os.environ["TIMER_FILE"])) / 1000

    def process_time(self):
        return 0.0


def take(milliseconds):
    """In a file, so that it counts from a loader's helper process too."""
    with open(os.environ["TIMER_FILE"], "ab") as file:
        file.write(bytes(milliseconds))
