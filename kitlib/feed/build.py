"""Find a cache, finish it, carry it over or build it."""

import contextlib
import fcntl
import hashlib
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, wait
from pathlib import Path
from typing import Any

import numpy as np

from kitlib import files, report
from kitlib.config import Config, Location, Size
from kitlib.data.dataset import Dataset
from kitlib.errors import UserError
from kitlib.feed import machine, threads
from kitlib.feed.cache import Cache
from kitlib.feed.shrink import Preprocess, Shrinker, size_name
from kitlib.feed.storage import HEADROOM, Budget, Plan, Probe, amount, choose, estimate, no_room
from kitlib.feed.store import ENTRY, VERSION, Record, Store, is_intact, pack

Tick = Callable[[int, int, bool], None]

READERS = 16  # network storage is slow per file and fast in parallel
PROBES = 32
LISTING_SECONDS = 30  # how long to look for more unreadable images after the first
PATIENCE = 0.1  # seconds between ticks while waiting


def prepare(
    data: Dataset,
    size: Size = 256,
    folder: Location | None = None,
    *,
    storage: str = "auto",
    preprocess: Preprocess | None = None,
    workers: int | None = None,
    memory: int | None = None,
    disk: int | None = None,
    scratch: tuple[Path, int] | None = None,
    reuse: Sequence[Path] = (),
    tick: Tick | None = None,
) -> Cache:
    """Decode and shrink every image once, into a subfolder of `folder`. Calling it again finds or finishes that work.

    size: the shorter side, or (height, width). storage: "raw", "jpeg", or "source" to read in place.
    preprocess: a function of an HxWx3 RGB image, run once before the final shrink.
    memory, disk: budgets in bytes. scratch: a folder and its budget, for a cache that exceeds `disk`.
    reuse: read-only folders whose matching cache is copied instead of decoding again.
    tick(done, total, kept): called often; it may raise to stop the build. `kept` is false in scratch space.
    """
    builder = _Builder(_shrinker(data, size, preprocess, storage), workers, tick)
    budget = _budget(folder, memory, disk, scratch)
    own = [budget.folder, *([scratch[0]] if scratch else [])]
    found = builder.find([*own, *map(Path, reuse)], storage)
    if found is not None and len(found) == len(data) and found.folder.parent in own:
        return builder.open(found, budget)

    if found is not None and len(found) >= min(PROBES, len(data)):
        needed = int((found.bytes / len(found) + ENTRY.itemsize) * len(data))
        chosen = Plan(found.storage, needed, f"{len(found):,} are taken from {found.folder}")
    else:
        chosen = builder.plan(storage if found is None else found.storage, budget)
    if disk is None and found is not None and found.folder.parent == budget.folder:
        budget.disk += found.bytes
    if chosen.storage == "source":
        report.say(f"Reading {len(data):,} images in place: {chosen.reason}.")
        block = budget.block(estimate(builder.probe(), len(data), "source"), len(data))
        return Cache(builder.shrinker, None, builder.describe(budget.folder / builder.name("source")), block)

    whole = found is not None and len(found) == len(data)
    place = budget.place(chosen.bytes * (1 if whole else HEADROOM)) or budget.place(chosen.bytes)
    if place is None:
        if found is not None and whole:
            return builder.open(found, budget)
        raise no_room(chosen.bytes, budget.folder, budget.disk)
    builder.kept = place[0] == budget.folder
    report.say(
        f"Caching {len(data):,} images at {size_name(builder.shrinker.size)} px as {chosen.storage} "
        f"(about {amount(chosen.bytes)}{'' if builder.kept else ', in scratch space'}): {chosen.reason}."
    )
    return builder.open(builder.fill(place[0] / builder.name(chosen.storage), chosen.storage, found, place[1]), budget)


def plan(
    data: Dataset,
    size: Size = 256,
    folder: Location | None = None,
    *,
    storage: str = "auto",
    preprocess: Preprocess | None = None,
    workers: int | None = None,
    memory: int | None = None,
    disk: int | None = None,
    scratch: tuple[Path, int] | None = None,
) -> Plan:
    """What `prepare` would build from nothing. Writes nothing."""
    builder = _Builder(_shrinker(data, size, preprocess, storage), workers, None)
    return builder.plan(storage, _budget(folder, memory, disk, scratch))


def stream(data: Dataset, size: Size, preprocess: Preprocess | None = None) -> Cache:
    """The pixels of a raw cache, decoded on demand. For data that is seen once."""
    return Cache(_shrinker(data, size, preprocess, "source"))


def stored_size_for(size: Size) -> Size:
    """A seventh more than the model's input, which leaves room to crop."""
    return (
        math.ceil(size * 8 / 7) if isinstance(size, int) else (math.ceil(size[0] * 8 / 7), math.ceil(size[1] * 8 / 7))
    )


def stored_sizes(data: Dataset, folders: Sequence[Path], preprocess: Preprocess | None = None) -> list[Size]:
    """The sizes at which these folders hold this data."""
    fingerprint, sizes = Shrinker(data, 0, preprocess).fingerprint, []
    for path in (path for folder in folders for path in sorted(Path(folder).glob("*/cache.json"))):
        with contextlib.suppress(UserError, KeyError):  # another kitlib's, or damaged
            found = files.read_json(path, VERSION)
            if found["fingerprint"] == fingerprint and found["storage"] != "source":
                sizes.append(Config(size=found["size"]).size)
    return list(dict.fromkeys(sizes))


def _shrinker(data: Dataset, size: Size, preprocess: Preprocess | None, storage: str) -> Shrinker:
    if not isinstance(data, Dataset):
        raise UserError(f"A cache is made from a data set, not from {type(data).__name__}.\nCall kit.read(...) first.")
    return Shrinker(data, Config(size=size, storage=storage).size, preprocess)


def _budget(folder: Location | None, memory: int | None, disk: int | None, scratch: tuple[Path, int] | None) -> Budget:
    path = Path(folder or "runs/cache")
    memory = machine.memory() // 2 if memory is None else memory  # the other half is the model's
    return Budget(path, memory, int(machine.free_disk(path) * 0.9) if disk is None else disk, scratch)


class _Builder:
    def __init__(self, shrinker: Shrinker, workers: int | None, tick: Tick | None) -> None:
        self.shrinker, self.count = shrinker, len(shrinker.data)
        if not self.count:
            raise UserError("The data has no images, so there is nothing to cache.\nCheck its path and its table.")
        self.workers = machine.cores() if workers is None else max(1, workers)
        self.decoding, self.stop = threading.Semaphore(self.workers), threading.Event()
        self.probes: dict[int, Probe] = {}
        self.done, self.kept = 0, True
        self.tick = lambda: tick and tick(self.done, self.count, self.kept)

    def name(self, storage: str) -> str:
        digest = hashlib.sha256(f"{VERSION} {self.shrinker.fingerprint}".encode()).hexdigest()
        return f"{size_name(self.shrinker.size)}-{storage}-{digest[:16]}"

    def find(self, folders: Sequence[Path], storage: str) -> Store | None:
        """The matching cache that has got furthest."""
        kinds = [kind for kind in ("raw", "jpeg") if storage in ("auto", kind)]
        stores = (Store(folder / self.name(kind), kind) for folder in folders for kind in kinds)
        return max(filter(len, stores), key=len, default=None)

    def describe(self, folder: Path) -> Path:
        path, storage = folder / "cache.json", folder.name.split("-")[1]
        size = self.shrinker.size if isinstance(self.shrinker.size, int) else list(self.shrinker.size)
        content = {"fingerprint": self.shrinker.fingerprint, "images": self.count, "size": size, "storage": storage}
        with contextlib.suppress(UserError):
            if files.read_json(path, VERSION) == content:
                return folder
        with self.locked(folder):
            files.write_json(path, content, VERSION)
        return folder

    def open(self, store: Store, budget: Budget) -> Cache:
        with contextlib.suppress(UserError):  # only for finding it; a read-only cache works without
            self.describe(store.folder)
        return Cache(self.shrinker, store, store.folder, budget.block(store.bytes, self.count))

    def plan(self, storage: str, budget: Budget) -> Plan:
        return choose(self.probe(), self.count, storage, budget, self.shrinker.data.source.seekable)

    def probe(self) -> list[Probe]:
        """A few images from all over the data. They are kept, so that none is decoded twice."""
        if not self.probes:
            rows = np.unique(np.linspace(0, self.count - 1, PROBES).astype(int)).tolist()
            results = [result for part in self.results(self.decode, rows) for result in part]
            self.probes = {row: probe for row, probe in zip(rows, results, strict=True) if isinstance(probe, Probe)}
            if not self.probes:
                raise _unreadable(results, len(rows), self.count)
        return list(self.probes.values())

    def decode(self, index: int) -> Probe:
        payload = self.shrinker.data.source.fetch(index)
        with self.decoding:
            if self.stop.is_set():  # a pause must not wait for every image that was read ahead
                raise CancelledError
            return Probe(*self.shrinker.shrink(index, payload), getattr(payload, "nbytes", len(payload)))

    def fill(self, folder: Path, storage: str, donor: Store | None, limit: int) -> Store:
        def record(index: int) -> Record:
            if donor is not None and index < len(donor) and is_intact(copy := donor.read(index, mapped=False)):
                return copy
            return pack((self.probes.get(index) or self.decode(index)).sample, storage)

        with self.locked(self.describe(folder)), files.writing(folder), contextlib.ExitStack() as stack:
            store = Store(folder, storage)  # another process may have gone on while we waited
            self.done = len(store)
            append = stack.enter_context(store.appending())
            progress = stack.enter_context(contextlib.closing(report.Progress("Caching", self.count, self.done)))
            parts = stack.enter_context(contextlib.closing(self.results(record, range(self.done, self.count))))
            for part in parts:
                if any(isinstance(result, UserError) for result in part):
                    raise self.all_unreadable(part, parts)
                held = append(part)
                self.done += len(part)
                if held > limit:
                    raise no_room(held * self.count / self.done, folder.parent, limit)
                progress.update(self.done)
            self.tick()
        return Store(folder, storage)

    def all_unreadable(self, results: list[Any], rest: Iterator[list[Any]]) -> UserError:
        errors, seen = [result for result in results if isinstance(result, UserError)], self.done + len(results)
        deadline = time.monotonic() + LISTING_SECONDS
        while time.monotonic() < deadline and (part := next(rest, None)):
            errors += [result for result in part if isinstance(result, UserError)]
            seen += len(part)
        return _unreadable(errors, seen, self.count)

    def results(self, work: Callable[[int], Any], rows: Sequence[int]) -> Generator[list[Any], None, None]:
        """Lists of what `work` returns, or the UserError it raises, in the order of `rows`."""
        step, stop = int(np.clip(len(rows) // 256, 1, 32)), self.stop
        stop.clear()

        def attempt(index: int) -> Any:
            try:
                return work(index)
            except UserError as error:
                return error.with_traceback(None)

        def several(first: int) -> list[Any]:
            return [attempt(index) for index in rows[first : first + step] if not stop.is_set()]

        with threads.pool(self.workers + READERS) as pool:
            try:
                for future in threads.ahead(pool, several, range(0, len(rows), step), 2 * self.workers + READERS):
                    self.tick()
                    while wait([future], PATIENCE).not_done:
                        self.tick()
                    yield future.result()
            finally:
                stop.set()

    @contextlib.contextmanager
    def locked(self, folder: Path) -> Iterator[None]:
        """One writer at a time. The system releases the lock when its holder is killed."""
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            handle = os.open(folder, os.O_RDONLY)
        try:
            while not _took_lock(handle):
                self.tick()
                time.sleep(PATIENCE)
            yield
        finally:
            os.close(handle)


def _took_lock(handle: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _unreadable(errors: Sequence[UserError], seen: int, count: int) -> UserError:
    if len(errors) == 1 and seen == count:
        return errors[0]
    causes, _, fixes = zip(*(str(error).partition("\n") for error in errors), strict=True)
    among = f"{count:,} images" if seen == count else f"the {seen:,} images tried so far"
    more = [f"... and {len(causes) - 50:,} more."] if len(causes) > 50 else []
    lines = [f"{len(errors):,} of {among} cannot be used:", *causes[:50], *more, *list(dict.fromkeys(fixes))[:3]]
    return UserError("\n".join(lines))
