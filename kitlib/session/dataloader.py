"""The user's DataLoader as a source that can be sought.

Its sampler is run here, under the epoch's seed, and the batches that are done are skipped as lists of indices. A twin
DataLoader with the user's workers loads the rest. Each batch is loaded under a seed of its own, by whichever worker.
"""

import functools
import itertools
import signal
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.session.batches import LOADING, ORDERING, Portion, Stretch, length_of
from kitlib.session.randomness import Generators

STEPS_AT_ONCE = 256  # drawn from the sampler under one seed; it may be endless, so it is never listed whole
_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")


class Order(NamedTuple):
    """A batch for a worker to load."""

    indices: Any
    place: tuple[int, ...]  # decides its seed
    share: float
    updates: bool


def can_seek(loader: Any) -> bool:
    """A subclass with an __iter__ of its own does something that a twin would leave out."""
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return plain and not isinstance(loader.dataset, IterableDataset)


class Sought:
    """`earlier` is the source of the epoch before."""

    def __init__(self, loader: DataLoader[Any], earlier: object = None) -> None:
        self.loader = loader
        self.batched = loader.batch_sampler is not None
        self.sampler: Any = loader.batch_sampler if self.batched else loader.sampler
        self.samplers: list[Any] = [
            self.sampler,
            getattr(self.sampler, "sampler", None),
        ]  # a batch sampler wraps another
        self.sharded = any(isinstance(sampler, DistributedSampler) for sampler in self.samplers)
        if ranks.world() > 1 and not (self.batched or self.sharded):
            raise UserError("With batch_size=None, batches cannot be cut between processes.\nUse a DistributedSampler.")
        self.orders = _Orders()
        self.twin: DataLoader[Any] | None = None
        self.next_epoch = 0  # the one that the sampler would give next
        # A loop may make a new DataLoader for each epoch, round the same sampler.
        if isinstance(earlier, Sought) and (
            loader.sampler is earlier.loader.sampler or self.sampler is earlier.sampler
        ):
            self.next_epoch = earlier.next_epoch

    def portions(self, stretch: Stretch) -> Generator[Portion, None, None]:
        self._catch_up(stretch)
        self.orders.make = functools.partial(self._orders, stretch)
        if self.twin is None or not self.loader.persistent_workers:
            self.twin = DataLoader(
                _Seeded(self.loader.dataset, self.loader.collate_fn, self.batched),
                batch_size=None,
                sampler=self.orders,
                collate_fn=_unchanged,
                worker_init_fn=functools.partial(_start_worker, self.loader.worker_init_fn),
                generator=torch.Generator(),
                **{name: getattr(self.loader, name) for name in _OPTIONS},
            )
        yield from self.twin

    def _catch_up(self, stretch: Stretch) -> None:
        """A hand-written sampler may count its passes or shuffle in place, so it first makes those that it missed."""
        modules = [type(sampler).__module__ for sampler in self.samplers if sampler is not None]
        length = length_of(self.sampler)
        if length is not None and not all(module.startswith(("torch.", "builtins")) for module in modules):
            for epoch in range(self.next_epoch, stretch.epoch):
                for _ in itertools.islice(self._steps(stretch._replace(epoch=epoch)), length + 1):
                    pass
        self.next_epoch = stretch.epoch + 1

    def _steps(self, stretch: Stretch) -> Iterator[list[Any]]:
        """The epoch's batches of indices, in groups of one optimizer step."""
        for sampler in self.samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(stretch.epoch)
        generators, batches = Generators(self.sampler), None
        for turn in itertools.count():
            generators.seed(*stretch.seed, stretch.epoch, turn, 0, ORDERING)
            batches = iter(self.sampler) if batches is None else batches
            # Copied, because a sampler may fill the same list again.
            wanted = itertools.islice(batches, STEPS_AT_ONCE * stretch.accumulate)
            drawn = [list(indices) if self.batched else indices for indices in wanted]
            if not drawn:
                return
            for start in range(0, len(drawn), stretch.accumulate):
                yield drawn[start : start + stretch.accumulate]

    def _orders(self, stretch: Stretch) -> Iterator[Order]:
        rank, world, number = ranks.rank(), ranks.world(), stretch.first
        for group in itertools.islice(self._steps(stretch), stretch.first // stretch.accumulate, None):
            sizes = [len(indices) if self.batched else 1 for indices in group]
            for count, (indices, size) in enumerate(zip(group, sizes, strict=True), 1):
                share = size / sum(sizes) / world
                if world > 1 and not self.sharded:
                    own = indices[rank::world]
                    share = len(own) / sum(sizes)
                    indices = own or indices[:2]  # every process must step; at a share of 0 this changes nothing
                yield Order(indices, (*stretch.seed, stretch.epoch, number, rank, LOADING), share, count == len(group))
                number += 1


class _Orders:
    """The twin's sampler. It stays the same object from epoch to epoch, as persistent workers need."""

    make: Callable[[], Iterator[Order]]

    def __iter__(self) -> Iterator[Order]:
        yield from self.make()


class _Seeded(torch.utils.data.Dataset[Portion]):
    """The twin's data set. An item is a whole batch, loaded and collated as the user's DataLoader would."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        self.dataset, self.collate, self.batched = dataset, collate, batched

    @functools.cached_property
    def generators(self) -> Generators:
        """Searched for in each worker, after the user's worker_init_fn."""
        return Generators(self.dataset, self.collate)

    def __getitem__(self, order: Order) -> Portion:
        self.generators.seed(*order.place)
        if not self.batched:
            items = self.dataset[order.indices]
        elif getattr(self.dataset, "__getitems__", None):
            items = self.dataset.__getitems__(order.indices)
        else:
            items = [self.dataset[index] for index in order.indices]
        return Portion(self.collate(items), order.share, order.updates)


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # an interrupt reaches the workers too, and the loop still needs them
    about: Any = get_worker_info()
    object.__setattr__(about, "dataset", about.dataset.dataset)  # the user's code expects to find its own there
    if users_init:
        users_init(worker)


def _unchanged(portion: Any) -> Any:
    return portion
