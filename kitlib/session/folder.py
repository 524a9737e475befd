"""The folder of a `kit.Session`: bringing it from an attached output, its status, and its place among experiments.

The experiments of one name form a series, each with all its folds: exp/fold0, exp/fold1, then exp-exp2/fold0 and so on.
"""

import contextlib
import re
import uuid
from pathlib import Path
from typing import Any

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.report import say
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.runs.claim import Claim
from kitlib.session import distributed
from kitlib.session.clock import Clock

_FOLD = re.compile(r"fold[-_ =]?\d+|^f?\d{1,2}(?=$|-exp)", re.IGNORECASE)  # as in fold0, b0_fold_1, f2 and 3


class SessionFolder:
    """`out` is the folder that the user named. With `follows`, `path` is that of the series' current experiment."""

    def __init__(self, out: Path, resume: str, follows: bool, clock: Clock) -> None:
        self._out, self._resume, self._follows, self._clock = out, resume, follows, clock
        self._host = current_host()
        self._tops = {Path.cwd(), (self._host.output or Path.cwd()).resolve()}  # no experiment may leave these
        self._nested = bool(_FOLD.match(out.name)) and out.parent.resolve() not in self._tops  # as in exp/fold0
        self._lock = contextlib.ExitStack()
        self._status_before: dict[str, Any] | None = None  # while the folder is held
        number = 1
        if follows and resume != "never":
            self._bring(1, "auto")  # with it come the other experiments of the series
            number = distributed.on_first(self._last_choice)[1]
            if number > 1 and self._status_file.exists():
                self.note(carried=True)
        self._bring(number, resume)

    def _bring(self, number: int, resume: str) -> None:
        """On a host that ends sessions, copy the folder from an attached output, and carry the other runs."""
        self._number, self.path = number, self.path_of(number)
        self._status_file = self.path.absolute() / status.OF_SESSION
        self.claim = Claim(self.path, self._host)
        distributed.on_first(lambda: self.claim.bring(resume))
        distributed.on_first(self.claim.carry_others)

    def hold(self, steps: int | None) -> None:
        """Lock the folder and begin a session in it. `steps` are those of its checkpoint, if it has one."""
        before = self.status()
        self._lock.enter_context(self.claim.held())
        self._status_before = before
        if steps is None:
            say(f"Starting a new run in {self.path}: no earlier session of it was found.")
        else:
            say(f"{status.going_on(str(self.path), before | {'step': steps})}.")
            self.claim.shield()
        if _FOLD.search(self._out.name):  # a fold that begins late learns from the others whether an epoch still fits
            folds = [found.get("durations", {}) for number, found in self._statuses() if number == self._number]
            self._clock.recall({"epoch": max((fold.get("epoch", 0) for fold in folds), default=0)})
        self._clock.recall(before.get("durations", {}))
        run = {"name": str(self.path), "run_id": before.get("run_id") or uuid.uuid4().hex}
        self.note(**run, sessions=before["sessions"] + 1, state="running", error=None, reason=None, carried=False)
        if self._follows:
            self.choose(self._number)

    def release(self) -> None:
        self._status_before = None
        self._lock.close()

    # The status

    def status(self) -> dict[str, Any]:
        return status.read(self._status_file)

    def note(self, **changes: Any) -> None:
        if self._status_before is not None:  # only then does the clock know this run's durations
            changes = {"durations": self._clock.expected} | changes
        if ranks.is_first():
            status.note(self._status_file, **changes)

    def undo_notes(self) -> None:
        """This session turned out to be none of this run's."""
        self.note(**self._status_before or {})

    def next_steps(self) -> str | None:
        """The clicks that start the next session, on a host that ends sessions."""
        return status.next_steps(str(self.path), self.status(), self._host)

    # The series

    def path_of(self, number: int) -> Path:
        if number == 1:
            return self._out
        if self._nested:
            return Path(f"{self._out.parent}-exp{number}", self._out.name)
        if self._out.resolve() in self._tops:
            raise UserError(f'The next experiment has no place beside {self._out}.\nName a folder: kit.Session("exp").')
        return Path(f"{self._out}-exp{number}")

    def numbers(self) -> list[int]:
        """Of the experiments that were begun, the newest first."""
        return sorted({self._last_choice()[1], *(number for number, _ in self._statuses())}, reverse=True)

    def move_to(self, number: int) -> None:
        """Leave this experiment as it was found, and open another."""
        self.undo_notes()
        self.note(carried=True)
        self.release()
        self._bring(number, self._resume)

    def choose(self, number: int) -> None:
        """Make this experiment the current one. The other folds follow, also those that see no change themselves."""
        self.note(chosen=[self._last_choice()[0] + 1, number])

    def _last_choice(self) -> list[int]:
        """How many choices the folds have made, and the experiment of the last."""
        return max((found["chosen"] for _, found in self._statuses() if "chosen" in found), default=[0, 1])

    def _statuses(self) -> list[tuple[int, dict[str, Any]]]:
        """Of every fold of every experiment, each with its experiment's number."""

        def name_of(folder: Path) -> str:
            return folder.name if self._nested else _FOLD.sub("fold", folder.name)

        root = self._out.parent if self._nested else self._out
        in_series = re.compile(re.escape(name_of(root)) + r"(?:-exp(\d+))?")
        files = f"*/{status.OF_SESSION}" if self._nested else status.OF_SESSION
        found = []
        for folder in root.parent.glob("*"):
            match = in_series.fullmatch(name_of(folder))
            if match:
                found += [(int(match[1] or 1), status.read(file)) for file in folder.glob(files)]
        return found
