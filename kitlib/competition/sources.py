"""A Competition's `load` and `mask` as sources of pictures, with fingerprints that change when they would."""

import inspect
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kitlib.base.errors import brief
from kitlib.competition import calling
from kitlib.competition.contract import HOOKS, Competition
from kitlib.competition.rows import Rows
from kitlib.loading.fingerprint import Identified, fingerprint_items, identify
from kitlib.loading.source import Source, digest, fingerprint_files, spread
from kitlib.loading.unreadable import Unreadable
from kitlib.readers.finding import layout, tree

LOOKED_AT = 8  # entries of a folder whose content counts


class _Method(Source):
    """One method of the competition, called on a row. `labels` name the rows in messages."""

    hook: str

    def __init__(
        self, competition: Competition, rows: Rows, labels: list[str], split: str, texts: Mapping[str, str]
    ) -> None:
        self.competition, self.rows, self.labels, self.split = competition, rows, labels, split
        self.method = f"{type(competition).__name__}.{self.hook}"
        known = identify(_reachable(competition, self.hook), texts)  # now, before a call can change the object
        self.function = Identified(self._on_row, known.identity, known.exclusive)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return f"the {self.split} row {brief(self.labels[index])}"

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    @abstractmethod
    def _fingerprint(self) -> str: ...

    @abstractmethod
    def _on_row(self, row: Any) -> Any: ...

    def _result(self, index: int) -> np.ndarray:
        row = self.name(index)
        result = calling.call(self.function, self.rows[index], name=self.method, on=row, raised=Unreadable)
        if not hasattr(result, "__array_interface__") and not hasattr(result, "__array__"):
            raise Unreadable(calling.returned(self.method, result, "a NumPy array. Can its file be read?", row))
        return np.asarray(result)


class LoadedRows(_Method):
    hook, seekable, loads = "load", False, True

    def fetch(self, index: int) -> bytes:
        return b""  # `load` reads and decodes in one

    def load(self, index: int) -> np.ndarray:
        return self._result(index)

    def _on_row(self, row: Any) -> Any:
        return self.competition.load(row, self.split)

    @cached_property
    def _fingerprint(self) -> str:
        files = _glance_at(self.competition.folder, self.split)
        return digest(self.split, self.function.identity, fingerprint_items([self.rows.table]), *files)


class MaskRows(_Method):
    hook = "mask"

    def fetch(self, index: int) -> np.ndarray:
        return self._result(index)

    def _on_row(self, row: Any) -> Any:
        return self.competition.mask(row)

    @cached_property
    def _fingerprint(self) -> str:
        """Masks are labels, so a run goes on only with the same code, and the same masks as far as a few show."""
        return digest(*self.labels, self.function.identity, *map(self._checksum, spread(len(self), LOOKED_AT)))

    def _checksum(self, index: int) -> np.ndarray | str:
        try:
            return self.fetch(index)
        except Unreadable:  # said, or skipped, where the masks are read
            return ""


def _reachable(competition: Competition, hook: str) -> Any:
    """What decides a hook's results. Other hooks count only if it may call them: a new `submission` keeps the cache."""
    classes = [kind for kind in type(competition).__mro__ if kind not in (Competition, object)]
    members = [(name, member) for kind in classes for name, member in sorted(vars(kind).items()) if name[:2] != "__"]
    helpers = [(name, member) for name, member in members if name == hook or name not in HOOKS]
    called = {name for _, member in helpers if inspect.isfunction(member) for name in member.__code__.co_names}
    held = [(name, value) for name, value in sorted(vars(competition).items()) if name not in ("folder", "_built_in")]
    return [*helpers, *((name, member) for name, member in members if name in called and name in HOOKS), *held]


def _glance_at(folder: Path, split: str) -> Iterator[str]:
    """Nothing tells which files `load` reads. Those named for the split are the likeliest, and a few of them count."""
    folders, files = tree.entries(folder)
    for name in folders + files:
        if layout.split_of(name) == split and not layout.is_table(Path(name)):
            inside = [entry for kind in tree.entries(folder / name) for entry in kind] if name in folders else [""]
            chosen = [_first_file(folder / name / inside[at]) for at in spread(len(inside), LOOKED_AT)]
            yield digest(name, *inside, fingerprint_files([str(path) for path in chosen if path.is_file()]))


def _first_file(path: Path) -> Path:
    for _ in range(tree.DEPTH):
        if path.is_dir():
            folders, files = tree.entries(path)
            path = path.joinpath(*(files + folders)[:1])
    return path
