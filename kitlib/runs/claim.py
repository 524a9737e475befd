"""One session's hold on a run's folder. It is the same for `kit.train` and for a `kit.Session`."""

import contextlib
import traceback
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kitlib.base import ranks
from kitlib.base.files import locked
from kitlib.base.report import shout, warn
from kitlib.host.local import Host

if TYPE_CHECKING:
    from kitlib.runs.quota import DiskQuota

INTERACTIVE = "An interactive session ends when idle and cannot be attached. For long training, use Save & Run All."
FAILED = "TRAINING FAILED. The notebook goes on only so that its output is kept."


def warn_if_not_kept(path: Path, host: Host) -> None:
    if host.output and not host.keeps(path):
        warn(f"{path} is not in {host.output}, so it is gone when this session ends.\nChoose a folder in there.")


class Claim:
    """Locks the folder, brings the furthest copy of its run there, carries the other runs, and shields the output.

    `name` is that of a recipe's run, and None for a `kit.Session`. What only Kaggle needs is imported when it is used,
    so that a loop on your own machine loads little.
    """

    def __init__(self, folder: Path, host: Host, name: str | None = None, output_gb: float | None = None) -> None:
        self.folder, self.host, self.name = folder, host, name
        self.output_gb = host.output_gb if output_gb is None else output_gb
        self.lock: int | None = None  # its handle, for child processes to share
        self.shielded = False

    @cached_property
    def quota(self) -> "DiskQuota":
        from kitlib.runs.quota import DiskQuota

        return DiskQuota(self.host, self.output_gb, self.folder if self.name else None)

    @contextlib.contextmanager
    def held(self, quiet: bool = False) -> Iterator["Claim"]:
        """Keep other processes out of the folder. Among several that train together, the first holds it."""
        with contextlib.ExitStack() as stack:
            if ranks.is_first():
                self.lock = stack.enter_context(locked(self.folder))
                stack.callback(setattr, self, "lock", None)
            # A recipe's trainer checks its own writes, since it may be another process.
            if self.host.output and self.name is None:
                stack.enter_context(self.quota.checking_writes())
            if not quiet:
                self.warn_of_losses()
            yield self

    def warn_of_losses(self) -> None:
        if self.host.interactive:
            warn(INTERACTIVE)
        warn_if_not_kept(self.folder, self.host)

    def bring(self, resume: str, source: Path | None = None) -> None:
        """Put the copy that goes on into the folder: the furthest one, or the `source` that the user chose."""
        if self.name is None and resume == "auto" and not self.host.output:
            return
        from kitlib.runs import store

        with locked(self.folder) if self.lock is None else contextlib.nullcontext():
            if self.name is None:
                store.bring_session(self.folder, resume, self.quota)
            else:
                store.bring_run(self.folder, self.name, resume, source, self.quota)

    def carry_others(self) -> None:
        """This version will hide the one that is attached, so it must hold all of that one's work."""
        if self.host.output and not self.host.scoring:
            from kitlib.runs import store

            store.carry_others(self.folder, self.name, self.quota)

    def shield(self) -> None:
        """From now on, no error in a later cell may fail a saved version."""
        if self.host.shields_errors:
            self.shielded = True
            self.host.shield_later_cells(self.quota.settle)

    def swallows(self, error: BaseException) -> bool:
        """Show an error of the user's loop rather than raise it, if the output holds work: this fold's or another's."""
        if not (isinstance(error, Exception) and self.host.shields_errors and self.host.output):
            return False
        if not (self.shielded or any(self.host.output.rglob("checkpoint-*.ckpt"))):
            return False
        self.shield()
        shout("".join(traceback.format_exception(error)) + FAILED)
        return True
