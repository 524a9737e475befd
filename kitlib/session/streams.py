"""Loaders that cannot be sought by index, as sources of batches."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.report import say
from kitlib.session.batches import LOADING, Portion, Stretch
from kitlib.session.randomness import seed_at, seed_globals


class Stateful:
    """A loader with its own state_dict. It has been put back where it was, and is simply read on."""

    def __init__(self, loader: Iterable[Any]) -> None:
        _require_one_process(loader)
        self.loader = loader

    def portions(self, stretch: Stretch) -> Generator[Portion, None, None]:
        return _in_groups(self.loader, stretch, stretch.first)


class Replayed:
    """Any other iterable. It can only be read again up to the place, which `keep_time` may cut short."""

    def __init__(self, loader: Iterable[Any], keep_time: Callable[[], None], explain: bool) -> None:
        kind = type(loader).__name__
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise UserError(f"batches() got a {kind}.\nPass a DataLoader, or any iterable of batches.")
        _require_one_process(loader)
        self.loader, self.keep_time = loader, keep_time
        if explain:
            say(
                f"This {kind} cannot seek. After a pause, its epoch is read again up to that batch, without training. "
                "That is exact only if it draws from no random generator but the global ones. If it wraps a "
                "DataLoader, as tqdm or enumerate does, wrap session.batches(loader) instead."
            )

    def portions(self, stretch: Stretch) -> Generator[Portion, None, None]:
        with contextlib.closing(_in_groups(self.loader, stretch, 0)) as portions:
            for _ in itertools.islice(portions, stretch.first):
                self.keep_time()
            yield from portions


def _in_groups(loader: Iterable[Any], stretch: Stretch, first: int) -> Generator[Portion, None, None]:
    """A step's batches are read together: only so is a short last group known without a length."""
    batches = None
    for number in itertools.count(first, stretch.accumulate):
        seed_globals(seed_at(*stretch.seed, stretch.epoch, number, 0, LOADING))
        batches = iter(loader) if batches is None else batches
        group = list(itertools.islice(batches, stretch.accumulate))
        for count, batch in enumerate(group, 1):
            yield Portion(batch, 1 / len(group), count == len(group), count == len(group) < stretch.accumulate)
        if len(group) < stretch.accumulate:
            return


def _require_one_process(loader: Any) -> None:
    if ranks.world() > 1:
        raise UserError(
            f"The batches of this {type(loader).__name__} cannot be shared out among {ranks.world()} processes.\n"
            "Pass a plain DataLoader over a map-style Dataset, or a kit.Loader."
        )
