"""The one interface behind every format: pictures by position."""

from abc import ABC, abstractmethod

import numpy as np


class Source(ABC):
    """Reading and decoding are apart, so that many slow reads can overlap. Both are safe to call from threads."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, index: int) -> bytes | np.ndarray:
        """The picture as it is stored, for `decode.decode`: encoded bytes, or an array of pixels."""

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
