"""Everything that kitlib prints goes through here."""

import contextlib
import functools
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from kitlib.base import ranks

Item = TypeVar("Item")
LOG_SECONDS = 60  # in a log every refresh becomes a line, so there are few
LIVE_SECONDS = 0.5


def say(text: str) -> None:
    if Progress.hidden and is_live():  # wipe the other process's bar off the line
        text = f"\r{'':120}\r{text}"
    if ranks.is_first():
        print(text, flush=True)


def warn(text: str) -> None:
    if ranks.is_first():
        print(f"Warning: {text}", file=sys.stderr, flush=True)


def shout(text: str) -> None:
    """For an error that is not raised, and must not be overlooked in a long log."""
    rule = "!" * 80
    warn(f"\n{rule}\n{text}\n{rule}")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def amount(count: float) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.1f} {name}"


def is_live() -> bool:
    """Whether the output is a screen, where a line can be redrawn. Worker processes are told by their parent."""
    if "KITLIB_LIVE" in os.environ:
        return os.environ["KITLIB_LIVE"] == "1"
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch":  # a kernel whose output is a log
        return False
    return "ipykernel" in sys.modules or sys.stdout.isatty()


class Progress:
    """A bar on a screen, and a line a minute in a log. Work that is over at once shows nothing."""

    hidden = False  # while another process has the screen

    def __init__(self, label: str, total: int, done: int = 0, now: Callable[[], float] = time.monotonic) -> None:
        self.label, self.total, self.first, self.now = label, total, done, now
        self.live = is_live()
        self.started = self.shown = now()
        self.bar: Any = None

    def due(self) -> bool:
        return not self.hidden and self.now() - self.shown >= (LIVE_SECONDS if self.live else LOG_SECONDS)

    def update(self, done: int) -> None:
        if not self.due() or not ranks.is_first():
            return
        tqdm = _tqdm()
        self.shown = self.now()
        if not self.live:
            elapsed = self.shown - self.started
            say(tqdm.format_meter(done, self.total, elapsed, 0, self.label, initial=self.first))
            return
        if self.bar is None:
            self.bar = tqdm(desc=self.label, total=self.total, initial=done, leave=False, file=sys.stdout, miniters=1)
        self.bar.update(done - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.leave = False
            self.bar.total = self.bar.n  # a notebook's bar that is closed short of its total stays, in red
            self.bar.close()
            self.bar = None


def tracked(label: str, items: Iterable[Item], total: int) -> Iterator[Item]:
    """The same items, with their progress shown."""
    with contextlib.closing(Progress(label, total)) as progress:
        for done, item in enumerate(items, 1):
            yield item
            progress.update(done)


@functools.cache  # each `catch_warnings` makes Python show again the warnings that it has shown once
def _tqdm() -> Any:
    with warnings.catch_warnings(action="ignore"):  # without ipywidgets it warns, and draws its bars as text
        from tqdm.auto import tqdm
    return tqdm
