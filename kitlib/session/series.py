"""The folders of one name's experiments, and of their folds: exp/fold0, exp/fold1, exp-exp2/fold0 and so on."""

import glob
import re
from pathlib import Path
from typing import Any

from kitlib.base.errors import UserError
from kitlib.host import status

_FOLD = re.compile(r"fold[-_ =]?\d+|^f?\d{1,2}$", re.IGNORECASE)


class Series:
    """`first` is the folder that the user named. `top` is the host's output, which no experiment may leave."""

    def __init__(self, first: Path, top: Path | None) -> None:
        self.first = first
        self._tops = {Path.cwd(), (top or Path.cwd()).resolve()}
        self.has_folds = bool(_FOLD.search(first.name))
        self._nested = bool(_FOLD.match(first.name)) and first.parent.resolve() not in self._tops

    def folder(self, number: int) -> Path:
        if number == 1:
            return self.first
        if self._nested:
            return Path(f"{self.first.parent}-exp{number}", self.first.name)
        if self.first.resolve() in self._tops:
            raise UserError(
                f'The next experiment has no place beside {self.first}.\nName a folder: kit.Session("exp").'
            )
        return Path(f"{self.first}-exp{number}")

    def statuses(self) -> list[tuple[int, dict[str, Any]]]:
        """Of every fold of every experiment, each with its experiment's number."""
        if self._nested:
            root, folds = self.first.parent, "*/"
            pieces = [root.name]
        else:
            root, folds = self.first, ""
            pieces = _FOLD.split(root.name)
        name = re.compile(f"(?i:{_FOLD.pattern.removesuffix('$')})".join(map(re.escape, pieces)) + r"(?:-exp(\d+))?")
        found = []
        for folder in root.parent.glob(f"{glob.escape(pieces[0])}*"):
            if match := name.fullmatch(folder.name):
                found += [(int(match[1] or 1), status.read(file)) for file in folder.glob(folds + status.OF_SESSION)]
        return found

    def numbers(self) -> list[int]:
        """Of the experiments that were begun, the newest first."""
        return sorted({self.current(), *(number for number, _ in self.statuses())}, reverse=True)

    def current(self) -> int:
        """The experiment that a fold chose last. The others follow it, also those that see no change themselves."""
        return self._last_choice()[1]

    def choice(self, number: int) -> list[int]:
        """What a status must hold as "chosen" to make this experiment the current one."""
        return [self._last_choice()[0] + 1, number]

    def _last_choice(self) -> list[int]:
        return max((found["chosen"] for _, found in self.statuses() if "chosen" in found), default=[0, 1])
