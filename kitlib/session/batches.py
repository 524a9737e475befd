"""What the loop asks of a source of batches."""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

LOADING, ORDERING = 1, 2  # these end a seed's place, so that it differs from every seed of the loop itself


class Stretch(NamedTuple):
    """What is left of an epoch."""

    seed: tuple[int, ...]
    epoch: int
    first: int  # the number of the first batch that is wanted
    accumulate: int  # batches in an optimizer step


class Portion(NamedTuple):
    """This process's part of a batch."""

    batch: Any
    share: float  # of its optimizer step's loss, over all processes
    updates: bool  # whether it is the last of its optimizer step
    exhausts: bool = False  # whether the loader was read to its end for it, and must not be asked again


class Source(Protocol):
    """`kit.Loader` is one. dataloader.py and streams.py make one of any other loader."""

    def portions(self, stretch: Stretch) -> Generator[Portion, None, None]: ...


def length_of(loader: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):  # a DataLoader has __len__ also where its data has none
        return len(loader)
    return None
