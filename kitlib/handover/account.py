"""One account of all that is in the output, the user's own files too. Past its cap, none of it is kept."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kitlib.base import files
from kitlib.base.errors import UserError
from kitlib.base.host import Host
from kitlib.base.machine import amount
from kitlib.base.report import say, warn
from kitlib.handover import spare

GIB = 2**30
# Kept free for status files, which are written whatever happens, and for what Kaggle adds: the notebook and its page.
RESERVE_SHARE, RESERVE_BYTES = 0.01, 16_000


class OutputFull(UserError):
    """Nothing more can be given up."""


class Account:
    """On a host without a cap there is always room. `own` is the run at work, whose cache is given up last."""

    def __init__(self, host: Host, output_gb: float, own: Path | None = None) -> None:
        self.host, self.output_gb, self.own = host, output_gb, own

    def free(self) -> float:
        if self.host.output is None:
            return float("inf")
        return self.output_gb * GIB * (1 - RESERVE_SHARE) - RESERVE_BYTES - size_of(self.host.output)

    def most_free(self, drop_runs: bool) -> float:
        """What would be free after giving up all that may go."""
        return self.free() + size_of(*(path for item in self._spare(drop_runs) for path in item.paths))

    def make_room(self, needed: int, drop_runs: bool = True) -> bool:
        """Give up as little as it takes, and nothing if that would not be enough. Returns whether there is room."""
        if self.free() < needed and self.most_free(drop_runs) >= needed:
            for item in self._spare(drop_runs):
                item.remove()
                if item.words:
                    (warn if item.is_work else say)(f"To keep the output under {self.output_gb:g} GiB, {item.words}")
                if self.free() >= needed:
                    break
        return self.free() >= needed

    def settle(self) -> None:
        """After the user's code, which may have written anything."""
        reserve = int(self.output_gb * GIB * RESERVE_SHARE) + RESERVE_BYTES if self.host.output else 0
        if not (self.make_room(0) or self.make_room(-reserve)):  # at the least, get under the cap itself
            warn(f"The output is over {self.output_gb:g} GiB, and none of it will be kept.\n{self.largest()}")

    @contextlib.contextmanager
    def checking_writes(self) -> Iterator[None]:
        """Within the block, each whole file that kitlib writes into the output is checked first."""

        def check(path: Path, size: int) -> None:
            if path.suffix == ".json" or not self.host.keeps(path):
                return
            if path.match("checkpoint-*.ckpt") and self.free() < size:  # this save would delete it a moment later
                spare.older_checkpoints(path.parent).remove()
            if not self.make_room(size):
                raise OutputFull(
                    f"{path} ({amount(size)}) does not fit in the output's {self.output_gb:g} GiB. All that was saved "
                    f"before is kept.\n{self.largest()}"
                )

        with files.checking(check if self.host.output else None):
            yield

    def largest(self) -> str:
        sizes = sorted(((size_of(path), path.name) for path in Path(self.host.output or "").iterdir()), reverse=True)
        listing = ", ".join(f"{name} ({amount(size)})" for size, name in sizes[:3])
        return f"The largest are {listing}. Write fewer files of your own, or train fewer folds or a smaller model."

    def _spare(self, drop_runs: bool) -> list[spare.Spare]:
        return spare.in_output(self.host.output, self.own, drop_runs) if self.host.output else []


def size_of(*paths: Path) -> int:
    """Of files and folders, each counted once. A link counts as itself, not as what it leads to."""
    found = {os.fspath(path) for path in paths if not path.is_dir()}
    found |= {os.path.join(parent, name) for path in paths for parent, _, names in os.walk(path) for name in names}
    total = 0
    for file in found:
        with contextlib.suppress(OSError):  # removed meanwhile
            total += os.lstat(file).st_size
    return total
