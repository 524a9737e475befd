"""The cap on the output, which counts the user's own files too. Past it, Kaggle keeps none of the output."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from kitlib.base import files
from kitlib.base.errors import UserError
from kitlib.base.files import size_of
from kitlib.base.report import amount, say, warn
from kitlib.host import status
from kitlib.host.local import Host
from kitlib.runs.checkpoint import Checkpoints, Damaged, read_state

GIB = 2**30
# Kept free for status files, which are written whatever happens, and for what Kaggle adds: the notebook and its page.
RESERVE_SHARE, RESERVE_BYTES = 0.01, 16_000
ELSEWHERE = "It is still in the output of the version that was attached: attach that version to use it."

Spare = tuple[list[Path], str]  # files that may be given up, and what their loss means to the user


class OutputFull(UserError):
    """Nothing more can be given up."""


class DiskQuota:
    """On a host without a cap there is always room. `own` is the run at work, which gives up its checkpoints last."""

    def __init__(self, host: Host, output_gb: float, own: Path | None = None) -> None:
        self.host, self.output_gb, self.own = host, output_gb, own

    def free(self) -> float:
        if self.host.output is None:
            return float("inf")
        return self.output_gb * GIB * (1 - RESERVE_SHARE) - RESERVE_BYTES - size_of(self.host.output)

    def most_free(self, drop_runs: bool) -> float:
        """What would be free after giving up all that may go."""
        return self.free() + size_of(*(path for paths, _ in self._spare(drop_runs) for path in paths))

    def make_room(self, needed: int, drop_runs: bool = True) -> bool:
        """Give up as little as it takes, and nothing if that would not be enough. Returns whether there is room."""
        if self.free() < needed and self.most_free(drop_runs) >= needed:
            for paths, words in self._spare(drop_runs):
                _remove(paths)
                if words:
                    say(f"To keep the output under {self.output_gb:g} GiB, {words}")
                if self.free() >= needed:
                    break
        return self.free() >= needed

    def settle(self) -> None:
        """After the user's code, which may have written anything."""
        # Short of its reserve, it should at the least be under the cap itself.
        if not (self.make_room(0) or self.make_room(-int(self.output_gb * GIB * RESERVE_SHARE) - RESERVE_BYTES)):
            warn(f"The output is over {self.output_gb:g} GiB, and none of it will be kept.\n{self.largest()}")

    @contextlib.contextmanager
    def checking_writes(self) -> Iterator[None]:
        """Within the block, each whole file that kitlib writes into the output is checked first."""

        def check(path: Path, size: int) -> None:
            if path.suffix == ".json" or not self.host.keeps(path):
                return
            if path.match("checkpoint-*.ckpt") and self.free() < size:  # this save would delete it a moment later
                _remove(_older_checkpoints(path.parent))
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

    def _spare(self, drop_runs: bool) -> list[Spare]:
        """From the least missed to the most."""
        if self.host.output is None:
            return []
        folders = [(Path(parent), set(names)) for parent, _, names in os.walk(self.host.output)]
        runs = {folder: status.read(folder / status.OF_RUN) for folder, _ in folders if status.is_run(folder)}
        caches = [folder for folder, names in folders if {"cache.json", "images.bin", "index.bin"} <= names]
        found = [([cache], f"the cache {cache.name} is given up until it is needed.") for cache in caches]
        for run in sorted(runs, key=lambda run: run == self.own):
            for fold in sorted(path.parent for path in run.glob("fold*/result.ckpt")):
                if fold.name in runs[run].get("finished_folds", ()):
                    words = f"the optimizer's state of the finished {run.name}/{fold.name} is given up."
                    found.append((list(fold.glob("checkpoint-*.ckpt")), words))
        found += [(_older_checkpoints(folder), "") for folder, names in folders if status.OF_SESSION in names]
        found += [(_older_checkpoints(fold), "") for run in runs for fold in run.glob("fold*")]
        # The folder of a `kit.Session` may be a fold that this notebook has yet to open, so it stays.
        for run in sorted(runs, key=lambda run: runs[run]["state"] != "finished"):
            if drop_runs and runs[run].get("carried"):
                found.append(([run], f"the run {run.name!r} is left out. {ELSEWHERE}"))
        return [(paths, words) for paths, words in found if paths]


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # another fold's process may be at it too
            (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _older_checkpoints(folder: Path) -> list[Path]:
    """Those that are only there in case the newest is damaged, if it is not."""
    paths = [path for _, path in Checkpoints(folder).numbered()]
    try:
        if paths[1:]:
            read_state(paths[0])
    except Damaged:
        return []
    return paths[1:]
