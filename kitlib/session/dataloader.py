"""The user's loader as a source of batches that can go on in the middle of an epoch. `open_source` chooses how.

Random state follows from the place in the run. None is stored, so any device and any number of workers can go on.
"""

import contextlib
import functools
import itertools
import random
import signal
import sys
import types
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.files import is_users_file
from kitlib.base.report import say
from kitlib.runs.checkpoint import map_tensors
from kitlib.session.state import GENERATORS, has_state

LOADING, ORDERING = 1, 2  # these end a seed's place, so that it differs from every seed of the loop itself
STEPS_AT_ONCE = 256  # drawn from the sampler under one seed; it may be endless, so it is never listed whole
_OPTIONS = ("pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")
MOST_ITEMS, MOST_OBJECTS = 256, 20_000  # in a search for generators. What is larger is data rather than a transform
_PLAIN = (str, bytes, int, float, np.ndarray, np.generic, torch.Tensor, type(None))


class EpochSlice(NamedTuple):
    """What is left of an epoch."""

    seed: tuple[int, ...]
    epoch: int
    first: int  # the number of the first batch that is wanted
    accumulate: int  # batches in an optimizer step


class MicroBatch(NamedTuple):
    """This process's part of one of the batches in an optimizer step."""

    batch: Any
    share: float  # of its optimizer step's loss, over all processes
    updates: bool  # whether it is the last of its optimizer step
    exhausts: bool = False  # whether the loader was read to its end for it, and must not be asked again


class BatchSource(Protocol):
    """`kit.Loader` is one as it stands. The classes below make one of any other loader."""

    def micro_batches(self, part: EpochSlice, /) -> Generator[MicroBatch, None, None]: ...


def open_source(loader: Any, earlier: BatchSource | None) -> BatchSource:
    """`earlier` is the source of the epoch before."""
    if hasattr(loader, "micro_batches"):
        return loader
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        if type(loader).__name__ == "DataLoaderShard":
            return AccelerateLoader(loader, earlier)
        if type(loader).__iter__ is DataLoader.__iter__ and not has_state(loader):  # else a twin would leave that out
            return SeekableLoader(loader, earlier)
    if ranks.world() > 1 or not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise UserError(f"batches() got a {type(loader).__name__}.\nPass a DataLoader over a map-style Dataset.")
    source = IteratedLoader(loader)
    if earlier is None and not source.is_stateful:
        say(f"This {type(loader).__name__} cannot seek, so after a pause its epoch is read again up to that batch.")
    return source


def length_of(loader: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):  # a DataLoader has __len__ also where its data has none
        return len(loader)
    return None


def peek(source: BatchSource, part: EpochSlice) -> MicroBatch | None:
    """Load an epoch's first batch on the side. None if there is none, or if that would change the batches to come."""
    if isinstance(source, SeekableLoader):
        return source.peek(part._replace(first=0))
    if isinstance(source, IteratedLoader) and (source.is_stateful or isinstance(source.loader, Iterator)):
        return None
    with contextlib.closing(source.micro_batches(part._replace(first=0))) as batches:
        return next(batches, None)


class _Request(NamedTuple):
    """Asks a worker to load one batch."""

    indices: Any
    place: tuple[int, ...]  # decides its seed
    share: float
    updates: bool


class SeekableLoader:
    """A DataLoader over a map-style Dataset.

    Its sampler is run here, under the epoch's seed, and the batches that are done are skipped as lists of indices. A
    twin DataLoader with the user's workers loads the rest, each under a seed of its own, by whichever worker.
    """

    def __init__(self, loader: DataLoader[Any], earlier: object = None) -> None:
        self.loader = loader
        self._batched = loader.batch_sampler is not None
        self._sampler: Any = loader.batch_sampler if self._batched else loader.sampler
        self._samplers: list[Any] = [self._sampler]  # a batch sampler wraps another, and Accelerate's wraps that
        for name in ("batch_sampler", "sampler"):
            if getattr(self._samplers[-1], name, None) is not None:
                self._samplers.append(getattr(self._samplers[-1], name))
        self._sharded = any(
            isinstance(sampler, DistributedSampler) or type(sampler).__name__ == "BatchSamplerShard"
            for sampler in self._samplers
        )
        if ranks.world() > 1 and not (self._batched or self._sharded):
            raise UserError("With batch_size=None, batches cannot be cut between processes.\nUse a DistributedSampler.")
        # A hand-written sampler may count its passes or shuffle in place, so it makes each pass exactly once.
        self._hand_written = not all(
            type(item).__module__.startswith(("torch.", "builtins")) for item in self._samplers
        )
        self._requests = _Requests()
        self.twin: DataLoader[Any] | None = None
        self._next_epoch = 0  # the one that the sampler would give next
        self._peeked: Iterator[_Request] | None = None  # the pass before that one, if `peek` has begun it
        # A loop may make a new DataLoader for each epoch, round the same sampler.
        if isinstance(earlier, SeekableLoader) and (
            loader.sampler is earlier.loader.sampler or self._sampler is earlier._sampler
        ):
            self._next_epoch, self._peeked = earlier._next_epoch, earlier._peeked

    def micro_batches(self, part: EpochSlice) -> Generator[MicroBatch, None, None]:
        self._requests.pending = itertools.islice(self._begin_pass(part), part.first, None)
        if self.twin is None or not self.loader.persistent_workers:
            self.twin = self._make_twin(self._requests, self.loader.num_workers)
        yield from self.twin

    def peek(self, part: EpochSlice) -> MicroBatch | None:
        earliest = self._next_epoch - 1 if self._peeked else self._next_epoch  # a hand-written sampler cannot go back
        if isinstance(self._sampler, Iterator) or (self._hand_written and part.epoch < earliest):
            return None
        requests = self._begin_pass(part)
        first = list(itertools.islice(requests, 1))
        self._peeked = itertools.chain(first, requests) if self._hand_written else None
        loaded = list(self._make_twin(first, workers=min(self.loader.num_workers, 1)))
        return loaded[0] if loaded else None

    def _make_twin(self, requests: Iterable[_Request], workers: int) -> DataLoader[Any]:
        return DataLoader(
            _SeededDataset(self.loader.dataset, self.loader.collate_fn, self._batched),
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=functools.partial(_start_worker, self.loader.worker_init_fn),
            generator=torch.Generator(),
            **{name: getattr(self.loader, name) for name in _OPTIONS},
        )

    def _begin_pass(self, part: EpochSlice) -> Iterator[_Request]:
        """All of the epoch's batches. A hand-written sampler first makes the passes that it missed."""
        peeked, self._peeked = self._peeked, None
        if peeked and part.epoch == self._next_epoch - 1:
            return peeked
        length = length_of(self._sampler)
        if self._hand_written and length is not None:
            missed = (self._draw(part._replace(epoch=epoch)) for epoch in range(self._next_epoch, part.epoch))
            for requests in (peeked or (), *missed):
                for _ in itertools.islice(requests, length + 1):
                    pass
        self._next_epoch = part.epoch + 1
        return self._draw(part)

    def _draw(self, part: EpochSlice) -> Iterator[_Request]:
        rank, world, number = ranks.rank(), ranks.world(), 0
        for step in self._steps(part):
            sizes = [len(indices) if self._batched else 1 for indices in step]
            for count, (indices, size) in enumerate(zip(step, sizes, strict=True), 1):
                share = size / sum(sizes) / world
                if world > 1 and not self._sharded:
                    own = indices[rank::world]
                    share = len(own) / sum(sizes)
                    indices = own or indices[:2]  # every process must step; at a share of 0 this changes nothing
                yield _Request(indices, (*part.seed, part.epoch, number, rank, LOADING), share, count == len(step))
                number += 1

    def _steps(self, part: EpochSlice) -> Iterator[list[Any]]:
        """The epoch's batches of indices, in groups of one optimizer step."""
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(part.epoch)
        generators, batches = Generators(self._sampler), None
        for turn in itertools.count():
            generators.seed(*part.seed, part.epoch, turn, 0, ORDERING)
            batches = iter(self._sampler) if batches is None else batches
            wanted = itertools.islice(batches, STEPS_AT_ONCE * part.accumulate)
            # Copied, because a sampler may fill the same list again.
            drawn = [list(indices) if self._batched else indices for indices in wanted]
            if not drawn:
                return
            for start in range(0, len(drawn), part.accumulate):
                yield drawn[start : start + part.accumulate]


class _Requests:
    """The twin's sampler. It stays the same object from epoch to epoch, as persistent workers need."""

    pending: Iterator[_Request]

    def __iter__(self) -> Iterator[_Request]:
        yield from self.pending


class _SeededDataset(torch.utils.data.Dataset[MicroBatch]):
    """The twin's data set. An item is a whole batch, loaded and collated as the user's DataLoader would."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool) -> None:
        self.dataset, self.collate, self.batched = dataset, collate, batched

    @functools.cached_property
    def generators(self) -> "Generators":
        """Searched for in each worker, after the user's worker_init_fn."""
        return Generators(self.dataset, self.collate)

    def __getitem__(self, request: _Request) -> MicroBatch:
        self.generators.seed(*request.place)
        if not self.batched:
            items = self.dataset[request.indices]
        elif getattr(self.dataset, "__getitems__", None):
            items = self.dataset.__getitems__(request.indices)
        else:
            items = [self.dataset[index] for index in request.indices]
        return MicroBatch(self.collate(items), request.share, request.updates)


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # an interrupt reaches the workers too, and the loop still needs them
    about: Any = get_worker_info()
    object.__setattr__(about, "dataset", about.dataset.dataset)  # the user's code expects to find its own there
    if users_init:
        users_init(worker)


def _unchanged(micro_batch: Any) -> Any:
    return micro_batch


class AccelerateLoader(SeekableLoader):
    """What `Accelerator.prepare` made of a DataLoader. The inner one is sought, and the wrapper's work done here."""

    def __init__(self, wrapper: Any, earlier: object) -> None:
        super().__init__(getattr(wrapper, "base_dataloader", wrapper), earlier)
        self._wrapper = wrapper

    def micro_batches(self, part: EpochSlice) -> Generator[MicroBatch, None, None]:
        wrapper = self._wrapper
        wrapper.set_epoch(part.epoch)
        wrapper.begin()
        try:
            for number, micro_batch in enumerate(super().micro_batches(part), part.first + 1):
                wrapper.end_of_dataloader = number == length_of(wrapper)  # `accelerator.accumulate` then updates
                batch = map_tensors(micro_batch.batch, lambda tensor: tensor.to(wrapper.device))
                yield micro_batch._replace(batch=batch)
        finally:
            wrapper.end()


class IteratedLoader:
    """Any other iterable. One with a state_dict has been put back where it was. Others are read again up to there."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        # Accelerate's have the methods also where those do not work.
        self.is_stateful = has_state(loader) and type(loader).__module__ != "accelerate.data_loader"

    def micro_batches(self, part: EpochSlice) -> Generator[MicroBatch, None, None]:
        """A step's batches are read together: only so is a short last step known without a length."""
        batches = None
        for number in itertools.count(part.first if self.is_stateful else 0, part.accumulate):
            seed_globals(seed_at(*part.seed, part.epoch, number, 0, LOADING))
            batches = iter(self.loader) if batches is None else batches
            step = list(itertools.islice(batches, part.accumulate))
            short = len(step) < part.accumulate
            for count, batch in enumerate(step if number >= part.first else (), 1):
                last = count == len(step)
                yield MicroBatch(batch, 1 / len(step), updates=last, exhausts=short and last)
            if short:
                return


# Seeds


def seed_at(*place: int) -> int:
    return int(np.random.SeedSequence(place).generate_state(1)[0])


def seed_globals(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Generators:
    """The generators that some objects draw from: the global ones, and those that they hold or their code names."""

    def __init__(self, *owners: Any) -> None:
        self.own = list(_search(owners))

    def seed(self, *place: int) -> None:
        first, *others = np.random.SeedSequence(place).generate_state(1 + len(self.own)).tolist()
        seed_globals(first)
        for generator, seed in zip(self.own, others, strict=True):
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            elif isinstance(generator, (np.random.RandomState, random.Random)):
                generator.seed(seed)
            else:  # albumentations' set_random_seed would give all the steps of a pipeline the same draws
                generator.set_random_state(np.random.default_rng(seed), random.Random(seed))


def _search(owners: Iterable[Any]) -> Iterator[Any]:
    """Nearest first, in an order that is the same in every process."""
    queue, seen = list(owners), set()
    for item in itertools.islice(queue, MOST_OBJECTS):  # grows while it is read
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, GENERATORS) or hasattr(type(item), "set_random_state"):
                yield item
            else:
                queue += [part for part in _parts(item) if not isinstance(part, _PLAIN)]


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, (list, tuple, dict)):
        return itertools.islice(item.values() if isinstance(item, dict) else item, MOST_ITEMS)
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, (types.MethodType, types.BuiltinMethodType)):
        return item.__self__, getattr(item, "__func__", None)
    if isinstance(item, (staticmethod, classmethod)):
        return [item.__func__]
    if isinstance(item, types.FunctionType):
        return _named_by(item) if _is_users(item.__module__) else ()
    if isinstance(item, types.ModuleType):
        return vars(item).values() if _is_users(item.__name__) else ()
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__] if _is_users(item.__module__) else ()
    return [*getattr(item, "__dict__", {}).values(), type(item)]


def _named_by(function: types.FunctionType) -> list[Any]:
    """Its defaults, its closure and the globals that it uses, such as a `transform` from another cell."""
    codes, names = [function.__code__], list[str]()
    for code in codes:  # grows while it is read
        names += code.co_names
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    return [function.__defaults__, function.__kwdefaults__, *cells, *map(function.__globals__.get, names)]


def _is_users(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return is_users_file(path) and module not in sys.builtin_module_names
