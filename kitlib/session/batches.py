"""What the loop asks of a source of batches, and how a loader that knows nothing of it is made to answer."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, Protocol

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.report import say
from kitlib.session.randomness import seed_at, seed_globals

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


class Source(Protocol):
    """`kit.Loader` is one. The classes below, and dataloader.py, make one of any other loader."""

    def portions(self, stretch: Stretch) -> Generator[Portion, None, None]: ...


def length_of(loader: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):  # a DataLoader has __len__ also where its data has none
        return len(loader)
    return None


class Stateful:
    """A loader with its own state_dict. It has been put back where it was, and is simply read on."""

    def __init__(self, loader: Iterable[Any]) -> None:
        _require_one_process(loader)
        self.loader = loader

    def portions(self, stretch: Stretch) -> Generator[Portion, None, None]:
        return _in_groups(self.loader, stretch, stretch.first)


class Replayed:
    """Any other iterable. It can only be read again up to the place, which `keep_time` may cut short."""

    def __init__(self, loader: Iterable[Any], keep_time: Callable[[], None]) -> None:
        _require_one_process(loader)
        self.loader, self.keep_time = loader, keep_time

    def portions(self, stretch: Stretch) -> Generator[Portion, None, None]:
        with contextlib.closing(_in_groups(self.loader, stretch, 0)) as portions:
            for _ in itertools.islice(portions, stretch.first):
                self.keep_time()
            yield from portions

    def explain(self) -> None:
        say(
            f"A {type(self.loader).__name__} like this cannot seek. After a pause, its epoch is read again up to that "
            "batch, without training. That is exact only if it draws from no generator but the global ones."
        )


def _in_groups(loader: Iterable[Any], stretch: Stretch, first: int) -> Generator[Portion, None, None]:
    """A step's batches are read together: only so is a short last group known without a length."""
    batches = None
    for number in itertools.count(first, stretch.accumulate):
        seed_globals(seed_at(*stretch.seed, stretch.epoch, number, 0, LOADING))
        batches = iter(loader) if batches is None else batches
        group = list(itertools.islice(batches, stretch.accumulate))
        for count, batch in enumerate(group, 1):
            yield Portion(batch, 1 / len(group), count == len(group))
        if len(group) < stretch.accumulate:
            return


def _require_one_process(loader: Any) -> None:
    if ranks.world() > 1:
        raise UserError(
            f"The batches of this {type(loader).__name__} cannot be shared out among {ranks.world()} processes.\n"
            "Pass a plain DataLoader over a map-style Dataset, or a kit.Loader."
        )
