"""Sources that are made of other sources, for the data reader."""

from abc import abstractmethod
from bisect import bisect_right
from itertools import accumulate

import numpy as np

from kitlib.loading.source import Source, digest


class _View(Source):
    """A source whose images are those of other sources."""

    @abstractmethod
    def _locate(self, index: int) -> tuple[Source, int]: ...

    def fetch(self, index: int) -> bytes | np.ndarray:
        source, index = self._locate(index)
        return source.fetch(index)

    def glimpse(self, index: int) -> bytes | np.ndarray:
        source, index = self._locate(index)
        return source.glimpse(index)

    def load(self, index: int) -> np.ndarray | None:
        source, index = self._locate(index)
        return source.load(index)

    def span(self, index: int) -> tuple[float, float] | None:
        source, index = self._locate(index)
        return source.span(index)

    def name(self, index: int) -> str:
        source, index = self._locate(index)
        return source.name(index)


class Subset(_View):
    """Some images of a source, in any order."""

    def __init__(self, source: Source, rows: np.ndarray) -> None:
        self.source, self.rows = source, np.asarray(rows, np.int64)
        self.seekable, self.loads, self._fingerprint = source.seekable, source.loads, ""

    def __len__(self) -> int:
        return len(self.rows)

    def _locate(self, index: int) -> tuple[Source, int]:
        return self.source, int(self.rows[index])

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or digest(self.source.fingerprint(), self.rows)
        return self._fingerprint

    def stamps(self) -> np.ndarray:
        return self.source.stamps()[self.rows]


class Joined(_View):
    """Several sources, one after another."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources, self.seekable = sources, all(source.seekable for source in sources)
        self.loads = any(source.loads for source in sources)
        self.starts = [0, *accumulate(len(source) for source in sources)]

    def __len__(self) -> int:
        return self.starts[-1]

    def _locate(self, index: int) -> tuple[Source, int]:
        index = range(len(self))[index]
        part = bisect_right(self.starts, index) - 1
        return self.sources[part], index - self.starts[part]

    def fingerprint(self) -> str:
        return digest(*(source.fingerprint() for source in self.sources))

    def stamps(self) -> np.ndarray:
        return np.concatenate([source.stamps() for source in self.sources])
