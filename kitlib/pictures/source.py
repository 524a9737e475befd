"""The one interface behind every format: pictures by position."""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from itertools import accumulate

import numpy as np


def digest(*parts: str | bytes | np.ndarray) -> str:
    """A fingerprint of the parts and of where one ends and the next begins."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            part = part.encode(errors="surrogatepass")
        total.update(hashlib.sha256(part if isinstance(part, bytes) else np.ascontiguousarray(part).data).digest())
    return total.hexdigest()[:32]


class Source(ABC):
    """Reading and decoding are apart, so that many slow reads can overlap. Both are safe to call from threads."""

    seekable = True  # whether reading in a shuffled order is cheap
    loads = False  # whether any of its pictures come from a function of the user's

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, index: int) -> bytes | np.ndarray:
        """The picture as it is stored, for `decode.values`: encoded bytes, or an array of pixels."""

    def load(self, index: int) -> np.ndarray | None:
        """What the user's function gives for this picture. None for one that is fetched and decoded."""
        return None

    def span(self, index: int) -> tuple[float, float] | None:
        """The least and greatest value of the array that holds this picture, so that all come to 8 bits alike."""
        return None

    @abstractmethod
    def name(self, index: int) -> str:
        """Where the picture is, for messages."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the pictures or their order, but not with the mount point or modification times."""


class Masks(ABC):
    """Segmentation targets, in the order of their source."""

    @abstractmethod
    def load(self, index: int, original: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        """A uint8 array of 0 and 1, `size` x classes, for a picture whose upright (height, width) is `original`."""

    @abstractmethod
    def fingerprint(self) -> str: ...


class Subset(Source):
    """Some pictures of a source, in any order."""

    def __init__(self, source: Source, rows: np.ndarray) -> None:
        self.source, self.rows = source, np.asarray(rows, np.int64)
        self.seekable, self.loads, self._fingerprint = source.seekable, source.loads, ""

    def __len__(self) -> int:
        return len(self.rows)

    def fetch(self, index: int) -> bytes | np.ndarray:
        return self.source.fetch(int(self.rows[index]))

    def load(self, index: int) -> np.ndarray | None:
        return self.source.load(int(self.rows[index]))

    def span(self, index: int) -> tuple[float, float] | None:
        return self.source.span(int(self.rows[index]))

    def name(self, index: int) -> str:
        return self.source.name(int(self.rows[index]))

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or digest(self.source.fingerprint(), self.rows)
        return self._fingerprint


class Joined(Source):
    """Several sources, one after another."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources, self.seekable = sources, all(source.seekable for source in sources)
        self.loads = any(source.loads for source in sources)
        self.starts = [0, *accumulate(len(source) for source in sources)]

    def __len__(self) -> int:
        return self.starts[-1]

    def _find(self, index: int) -> tuple[Source, int]:
        index = range(len(self))[index]
        part = bisect_right(self.starts, index) - 1
        return self.sources[part], index - self.starts[part]

    def fetch(self, index: int) -> bytes | np.ndarray:
        source, index = self._find(index)
        return source.fetch(index)

    def load(self, index: int) -> np.ndarray | None:
        source, index = self._find(index)
        return source.load(index)

    def span(self, index: int) -> tuple[float, float] | None:
        source, index = self._find(index)
        return source.span(index)

    def name(self, index: int) -> str:
        source, index = self._find(index)
        return source.name(index)

    def fingerprint(self) -> str:
        return digest(*(source.fingerprint() for source in self.sources))
