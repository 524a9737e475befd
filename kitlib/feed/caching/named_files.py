"""The files that a function's values name. They count by what they hold, and not by where they are mounted."""

import os
from collections.abc import Iterator
from pathlib import Path

from kitlib.base import threads
from kitlib.pictures.disk import fingerprint_files, is_junk
from kitlib.pictures.source import digest

LOGS = ("", ".log", ".txt")  # suffixes of files that a function more likely writes than reads
LONGEST = 4096  # characters of a path
BATCH = 256  # paths that one thread looks at in a row


class NamedFiles:
    """With `given`, the names are the data itself: every file counts, and so does every file in a folder."""

    def __init__(self, given: bool = False) -> None:
        self.given = given
        self.absolute: list[str] = []
        self.candidates: set[str] = set()

    def note(self, text: str) -> str:
        """What stands for a text in a description. An absolute path is kept back, until its mount point is known."""
        self.watch(text)
        if not os.path.isabs(text):
            return text
        self.absolute.append(text)
        return "/"

    def watch(self, text: str) -> None:
        if 0 < len(text) < LONGEST and (self.given or os.path.splitext(text)[1] not in LOGS):
            self.candidates.add(text)

    def fingerprint(self) -> str:
        here = set(os.listdir()) if self.candidates else set()  # one look settles ids, which are seldom files
        names = sorted(name for name in self.candidates if os.sep in name or name in here)
        batches = [names[first : first + BATCH] for first in range(0, len(names), BATCH)]
        found = threads.overlapped(lambda index: list(self._files(batches[index])), len(batches))
        files = [file for batch in found for file in batch]
        return digest(ascii(self._below_the_mount()), fingerprint_files(files) if files else "")

    def _files(self, names: list[str]) -> Iterator[str]:
        for name in names:
            if os.path.isfile(name):
                yield name
            elif self.given and name.strip("./") and os.path.isdir(name):
                inside = (path for path in Path(name).rglob("*") if not is_junk(str(path.relative_to(name))))
                yield from sorted(str(path) for path in inside if path.is_file())

    def _below_the_mount(self) -> list[str]:
        """The absolute paths without the folder that they share. Other text that begins with a slash stays whole."""
        if not self.absolute:
            return []
        shared = os.path.commonpath([os.path.dirname(path.rstrip("/")) or "/" for path in self.absolute])
        return [path.removeprefix(shared) for path in self.absolute] if os.path.isdir(shared) else self.absolute
