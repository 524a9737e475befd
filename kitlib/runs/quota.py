"""The cap on the output, which counts the user's own files too. Past it, Kaggle keeps none of the output."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kitlib.base import files
from kitlib.base.errors import UserError
from kitlib.base.report import amount, say, warn
from kitlib.host import status
from kitlib.host.local import Host
from kitlib.runs import migrate
from kitlib.runs.checkpoint import Checkpoints, Damaged, read_state

GIB = 2**30
# Kept free for status files, which are written whatever happens, and for what Kaggle adds: the notebook and its page.
RESERVE_SHARE, RESERVE_BYTES = 0.01, 16_000
ELSEWHERE = "It is still in the output of the version that was attached: attach that version to use it."


class OutputFull(UserError):
    """Nothing more can be given up."""


class Spare(NamedTuple):
    """Something that may be given up when the output is full."""

    paths: list[Path]
    words: str = ""  # what its loss means to the user
    is_work: bool = False  # trained work, rather than something that can be made again or is not needed

    def remove(self) -> None:
        for path in self.paths:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)  # another fold's process may be at it too
            else:
                path.unlink(missing_ok=True)


class DiskQuota:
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
                self.report(item)
                if self.free() >= needed:
                    break
        return self.free() >= needed

    def report(self, given_up: Spare) -> None:
        if given_up.words:
            tell = warn if given_up.is_work else say
            tell(f"To keep the output under {self.output_gb:g} GiB, {given_up.words}")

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
                older_checkpoints(path.parent).remove()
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
        return _spare_in(self.host.output, self.own, drop_runs) if self.host.output else []


def size_of(*paths: Path) -> int:
    """Of files and folders, each counted once. A link counts as itself, not as what it leads to."""
    found = {os.fspath(path) for path in paths if not path.is_dir()}
    found |= {os.path.join(parent, name) for path in paths for parent, _, names in os.walk(path) for name in names}
    total = 0
    for file in found:
        with contextlib.suppress(OSError):  # removed meanwhile
            total += os.lstat(file).st_size
    return total


def _spare_in(output: Path, own: Path | None, drop_runs: bool) -> list[Spare]:
    """From the least missed to the most."""
    folders = [(Path(parent), set(names)) for parent, _, names in os.walk(output)]
    in_use = Path(status.read(own / status.OF_RUN).get("cache") or "").name if own else None
    caches = [folder for folder, names in folders if {"cache.json", "images.bin", "index.bin"} <= names]
    runs = [folder for folder, _ in folders if status.is_run(folder)]
    sessions = [folder for folder, names in folders if status.OF_SESSION in names]

    found = [
        Spare([cache], f"the cache {cache.name} is given up. A session that needs it builds it again.")
        for cache in sorted(caches, key=lambda cache: cache.name == in_use)
    ]
    found += [item for run in sorted(runs, key=lambda run: run == own) for item in spare_of_run(run)]
    found += [
        older_checkpoints(folder) for folder in [*sessions, *(fold for run in runs for fold in run.glob("fold*"))]
    ]
    if drop_runs:
        statuses = {run: status.read(run / status.OF_RUN) for run in runs}
        # The folder of a `kit.Session` may be a fold that this notebook has yet to open, so it stays.
        for run in sorted(runs, key=lambda run: statuses[run]["state"] != "finished"):
            if statuses[run].get("carried"):
                found.append(Spare([run], f"the run {run.name!r} is left out. {ELSEWHERE}", is_work=True))
    return [item for item in found if item.paths]


def spare_of_run(run: Path) -> list[Spare]:
    """What a recipe's run can go on and predict without."""
    now = status.read(run / status.OF_RUN)
    found = []
    for fold in sorted(path.parent for path in run.glob("fold*/result.ckpt")):
        if migrate.fold_is_finished(now, fold.name):
            words = f"the optimizer's state of the finished {run.name}/{fold.name} is given up. Its weights stay, "
            found.append(Spare(sorted(fold.glob("checkpoint-*.ckpt")), words + "but it can be given no more epochs."))
    if now["state"] == "finished":
        found.append(Spare(list(run.glob("pretrained/*")), f"the pretrained weights in {run.name} are given up."))
    found.append(Spare(list(run.glob("test_predictions.ckpt")), f"the raw predictions of {run.name} are given up."))
    if (run / "oof.ckpt").is_file():
        found.append(Spare(list(run.glob("oof.csv")), f"{run.name}/oof.csv is given up. `run.oof` still has it."))
    return [item for item in found if item.paths]


def older_checkpoints(folder: Path) -> Spare:
    """Those that are only there in case the newest is damaged, if it is not."""
    paths = [path for _, path in Checkpoints(folder).numbered()]
    try:
        if paths[1:]:
            read_state(paths[0])
    except Damaged:
        return Spare([])
    return Spare(paths[1:])
