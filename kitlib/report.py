"""Everything that kitlib prints goes through here."""

import os
import sys
import time

LOG_SECONDS = 60  # in a log every refresh becomes a line, so there are few
LIVE_SECONDS = 0.5


def say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def warn(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"Warning: {text}", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def is_live() -> bool:
    """Whether somebody watches the output, so that a line can be redrawn. Worker processes are told by their parent."""
    if "KITLIB_LIVE" in os.environ:
        return os.environ["KITLIB_LIVE"] == "1"
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch":
        return False
    return "ipykernel" in sys.modules or sys.stdout.isatty()


class Progress:
    """One line that is redrawn on a screen, and a line a minute in a log."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self.label, self.total, self.first = label, total, done
        self.live = is_live()
        self.started = self.shown = time.monotonic()
        self.width = 0

    def due(self) -> bool:
        return time.monotonic() - self.shown >= (LIVE_SECONDS if self.live else LOG_SECONDS)

    def update(self, done: int, note: str = "") -> None:
        if not self.due() or os.environ.get("RANK", "0") != "0":
            return
        self.shown = time.monotonic()
        left = (self.shown - self.started) / max(done - self.first, 1) * (self.total - done)
        line = f"{self.label}: {done:,} of {self.total:,}, {duration(left)} left{note and ', ' + note}"
        if self.live:
            self.width = max(self.width, len(line))
            print("\r" + line.ljust(self.width), end="", flush=True)
        else:
            say(line)

    def close(self) -> None:
        if self.width:
            print("\r" + " " * self.width + "\r", end="", flush=True)
            self.width = 0
