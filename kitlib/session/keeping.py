"""What a `kit.Session` does on a host that ends sessions, so that its output is kept and holds all the work."""

import contextlib
from pathlib import Path

from kitlib.base.report import warn
from kitlib.host.local import Host
from kitlib.runs.claim import FAILED, INTERACTIVE, Claim  # noqa: F401


class Keeper(Claim):
    def __init__(self, folder: Path, host: Host) -> None:
        super().__init__(folder, host)

    def bring(self, resume: str, source: Path | None = None) -> None:
        if self.host.output and not self.host.keeps(self.folder):
            warn(f"{self.folder} is not in {self.host.output}, so it is gone when this session ends.")
        super().bring(resume)
        self.carry_others()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        if self.host.interactive:
            warn(INTERACTIVE)
        return self.quota.checking_writes()
