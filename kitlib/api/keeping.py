"""What a `kit.Session` does on a host that ends sessions, so that its output is kept and holds all the work."""

import contextlib
import traceback
from pathlib import Path

from kitlib.base.files import locked
from kitlib.base.host import Host
from kitlib.base.report import shout, warn
from kitlib.handover.account import Account
from kitlib.handover.carrying import bring_session
from kitlib.kaggle.cells import shield_later_cells

INTERACTIVE = "An interactive session ends when idle and cannot be attached. For long training, use Save & Run All."
FAILED = "TRAINING FAILED. The notebook goes on only so that its output is kept."


class Keeper:
    def __init__(self, folder: Path, host: Host) -> None:
        self.folder, self.host, self.account = folder, host, Account(host, host.output_gb)
        self.shielded = False

    def bring(self, resume: str) -> None:
        with locked(self.folder):
            bring_session(self.folder, self.account, resume)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        if self.host.interactive:
            warn(INTERACTIVE)
        return self.account.checking_writes()

    def shield(self) -> None:
        """Once there is a checkpoint, no error may fail a saved version."""
        if self.host.shields_errors:
            self.shielded = True
            shield_later_cells(self.account.settle)

    def swallows(self, error: BaseException) -> bool:
        """Show an error of the user's loop rather than raise it, if the output holds work: this fold's or another's."""
        has_work = self.shielded or (self.host.output and any(self.host.output.rglob("checkpoint-*.ckpt")))
        if not (isinstance(error, Exception) and self.host.shields_errors and has_work):
            return False
        self.shield()
        shout("".join(traceback.format_exception(error)) + FAILED)
        return True
