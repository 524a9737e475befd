"""For images that are read in place: how far they have been tried, and which of them could not be read."""

import contextlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kitlib.base import files
from kitlib.base.errors import UserError

VERSION = 1
NAME = "checked.json"


@dataclass
class Checked:
    done: int = 0
    unreadable: list[int] = field(default_factory=list)

    @classmethod
    def furthest(cls, folders: Iterable[Path]) -> "Checked":
        found = [cls()]
        for folder in folders:
            with contextlib.suppress(UserError, TypeError):  # absent or damaged: the images are tried again
                found.append(cls(**files.read_json(folder / NAME, VERSION)))
        return max(found, key=lambda checked: checked.done)

    def write(self, folder: Path) -> None:
        files.write_json(folder / NAME, asdict(self), VERSION)
