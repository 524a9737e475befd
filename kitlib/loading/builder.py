"""Building a cache. Each image is copied from a cache that holds it already, or else decoded.

A fingerprint only names a candidate. What it cannot see, such as a file that was edited in place or a library's inner
state, shows in the images' stamps and in a recheck of a few images.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, wait
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kitlib.base import files, machine, report, threads
from kitlib.base.errors import UserError
from kitlib.base.report import Progress, amount
from kitlib.loading import order
from kitlib.loading.cache import (
    FIRST_REVISION,
    GAP,
    OVERHEAD,
    PHOTOGRAPHS,
    VERSION,
    Decoder,
    Description,
    Example,
    Fetched,
    Key,
    Record,
    Shrunk,
    Store,
    described_in,
    pack,
    size_name,
    unpack,
)
from kitlib.loading.limits import Unreadable, most_passed_over, refusal
from kitlib.loading.pixels import Span
from kitlib.loading.source import checksum, spread

STORED = ("raw", "jpeg")
PROBES = 32  # rows that stand for all the data
RECHECKED = 8  # images on which `preprocess` or `load` is run again, to compare with a cache
REPEATS = 48  # further calls in which chance may show itself, before a cache is called stale
# The mean and the largest difference in grey levels that another OpenCV's rounding explains. JPEG magnifies it.
ROUNDING = {"raw": (0.5, 16), "jpeg": (1.0, 40)}
REMOUNT_SECONDS = 5  # spent on looking for edits when every file seems new, as on another mount
LISTING_SECONDS = 30  # spent on looking for more unreadable images after the first
HEADROOM = 1.1  # sizes are estimates
SMALL_PIXELS = 256 * 256  # a source image up to this decodes as fast as a cached JPEG


class DecodePool:
    """Many threads read, and `workers` of them decode at a time. `tick` is called often, and may raise to stop."""

    def __init__(self, workers: int | None = None, tick: Callable[[], None] = lambda: None) -> None:
        self.workers = machine.cores() if workers is None else max(workers, 1)
        self.tick = tick
        self._decoding, self.stopped = threading.Semaphore(self.workers), threading.Event()

    def shrink(self, decoder: Decoder, row: int, fetched: Fetched | None = None) -> Shrunk:
        if row in decoder.probes:
            return decoder.probes[row]
        fetched = fetched or decoder.fetch(row)
        with self._decoding:
            if self.stopped.is_set():  # a pause must not wait for every image that was read ahead
                raise CancelledError
            shrunk, payload = decoder.shrink(row, fetched), fetched.payload
            return shrunk._replace(source_bytes=getattr(payload, "nbytes", len(payload)), checksum=checksum(payload))

    def probe(self, decoder: Decoder) -> list[UserError]:
        """Fill `decoder.probes` with rows from all over the data. Returns the errors of those that fail."""
        rows = spread(len(decoder), PROBES)
        results = list(itertools.chain.from_iterable(self.parts(lambda row: self.shrink(decoder, row), rows)))
        decoder.probes = {row: result for row, result in zip(rows, results, strict=True) if isinstance(result, Shrunk)}
        return [result for result in results if isinstance(result, UserError)]

    def errors(self, decoder: Decoder, rows: Sequence[int]) -> dict[int, UserError]:
        results = itertools.chain.from_iterable(self.parts(lambda row: self.shrink(decoder, row), rows))
        return {row: result for row, result in zip(rows, results, strict=True) if isinstance(result, UserError)}

    def parts(self, work: Callable[[int], Any], rows: Sequence[int]) -> Generator[list[Any], None, None]:
        """Lists of what `work` returns, or the UserError that it raises, in the order of `rows`."""
        step = min(max(len(rows) // 256, 1), 32)
        self.stopped.clear()

        def result(row: int) -> Any:
            try:
                return work(row)
            except UserError as error:
                return error.with_traceback(None)  # whose frames would keep the image in memory

        def several(first: int) -> list[Any]:
            return [result(row) for row in rows[first : first + step] if not self.stopped.is_set()]

        with threads.pool(self.workers + threads.READERS) as pool:
            try:
                depth = 2 * self.workers + threads.READERS
                for future in threads.ahead(pool, several, range(0, len(rows), step), depth):
                    self.tick()
                    while wait([future], timeout=0.1).not_done:
                        self.tick()
                    yield future.result()
            finally:
                self.stopped.set()


class Donor:
    """A cache to copy from. In a cache of other data, an image is known by its stamp or by its file's bytes."""

    def __init__(self, store: Store, stamps: np.ndarray, same_data: bool = False) -> None:
        self.store, self.keys, self.stamps, self.same_data = store, store.keys(), stamps, same_data
        self._sorted = {}
        for name in () if same_data else ("stamp", "checksum"):
            rows = np.argsort(self.keys[name])
            self._sorted[name] = self.keys[name][rows], rows

    def find(self, row: int, file_checksum: int = 0) -> int | None:
        """The place of the record that holds this row's image."""
        if self.same_data:
            return row if row < len(self.store) else None
        for name, wanted in ("stamp", self.stamps[row]), ("checksum", np.uint64(file_checksum)):
            known, rows = self._sorted[name]
            at = known.searchsorted(wanted)
            if wanted and at < len(known) and known[at] == wanted and self.store.entries["length"][rows[at]]:
                return int(rows[at])
        return None

    def copy(self, decoder: Decoder, row: int, file_checksum: int = 0) -> tuple[Record, Key] | None:
        at = self.find(row, file_checksum)
        if at is None:
            return None
        record = self.store.read(at, mapped=False)
        _, known, height, width = self.keys.item(at)
        if not record.is_intact():
            return None
        if not self.same_data:  # masks are labels, which may have changed
            if decoder.masks is not None and not height:
                return None
            record = record.with_masks(decoder.masks_of(row, (height, width), (record.height, record.width)))
        return record, (int(self.stamps[row]), known, height, width)

    def confirmed(self, probes: dict[int, Shrunk]) -> int:
        """How many of these freshly decoded images it holds; none if it has other pixels for any."""
        places = {row: self.find(row, probe.checksum) for row, probe in probes.items()}
        same = [_holds(self.store, at, probes[row].example) for row, at in places.items() if at is not None]
        return len(same) if all(same) else 0


class Finder:
    """Looks in `folders` for pixels that are stored already. Among equals, the earlier folder wins."""

    def __init__(self, decoder: Decoder, pool: DecodePool, folders: list[Path], storage: str) -> None:
        self.decoder, self.pool, self.folders = decoder, pool, folders
        self.storages = [kind for kind in STORED if storage in ("auto", kind)]
        self._current: dict[Path, bool] = {}

    @cached_property
    def stamps(self) -> np.ndarray:
        return self.decoder.source.stamps()

    @cached_property
    def described(self) -> list[Description]:
        caches = described_in(self.folders)
        return [cache for cache in caches if cache.size == self.decoder.size and cache.storage in self.storages]

    def name(self, storage: str) -> str:
        digest = hashlib.sha256(f"{VERSION} {self.decoder.fingerprint()}".encode()).hexdigest()
        return f"{size_name(self.decoder.size)}-{storage}-{digest[:16]}"

    def begun_storage(self) -> str | None:
        """The storage that an earlier build chose, also if it has stored nothing."""
        places = itertools.product(self.folders, (*STORED, "source"))
        return next((kind for parent, kind in places if Description.read(parent / self.name(kind))), None)

    @cached_property
    def found(self) -> Store | None:
        """The cache of this very data that has got furthest."""
        # A cache under its usual name needs no description, which may be damaged.
        places = [(parent / self.name(kind), kind) for parent in self.folders for kind in self.storages]
        places += [(cache.folder, cache.storage) for cache in self.described]
        stores = [Store(folder, kind) for folder, kind in dict.fromkeys(places) if self._is_of_this_data(folder)]
        stores.sort(key=lambda one: (-len(one), not self._has_same_rules(one), self.folders.index(one.folder.parent)))
        return next((store for store in stores if len(store) and self._is_current(store)), None)

    @cached_property
    def others(self) -> dict[Donor, int]:
        """Other caches that hold some of these images, each with its share of the probes. The largest comes first."""
        taken = self.found and self.found.folder
        alike = [cache for cache in self.described if cache.method == self.decoder.method and cache.folder != taken]
        if alike:
            self.pool.probe(self.decoder)
        donors = [Donor(Store(cache.folder, cache.storage), self.stamps["key"]) for cache in alike]
        shares = [(donor, donor.confirmed(self.decoder.probes)) for donor in donors]
        return {donor: share for donor, share in sorted(shares, key=lambda pair: -pair[1]) if share}

    def store_in(self, parent: Path, storage: str) -> Store:
        """A cache goes on under the name that it has. Where other pixels stand there, it goes beside them."""
        name = self.name(storage)
        names = [self.found.folder.name, name] if self.found else [name]
        beside = (f"{name}-{edition}" for edition in itertools.count(2))
        stores = (Store(parent / name, storage) for name in itertools.chain(names, beside))
        return next(store for store in stores if not len(store) or self._is_current(store))

    def _is_of_this_data(self, folder: Path) -> bool:
        cache = Description.read(folder)
        if cache is None or cache.fingerprint == self.decoder.fingerprint():
            return True
        return cache.form == self.decoder.form and may_be_released(cache, self.decoder)

    def _has_same_rules(self, store: Store) -> bool:
        cache = Description.read(store.folder)
        if cache is None or cache.method is None:
            return self.decoder.form.revision == FIRST_REVISION
        return cache.method == self.decoder.method

    def _is_current(self, store: Store) -> bool:
        if store.folder not in self._current:
            self._current[store.folder] = self._is_of_this_data(store.folder) and self._passes_recheck(store)
        return self._current[store.folder]

    def _passes_recheck(self, store: Store) -> bool:
        decoder, function, cache = self.decoder, self.decoder.user_function, Description.read(store.folder)
        if self._has_same_rules(store) and not function:
            return not self._has_edited_image(store)
        is_guess = cache is not None and cache.fingerprint != decoder.fingerprint()  # it may be of other data
        # kitlib 0.1.0 let threads share an OpenCV object of `preprocess`, which spoiled some of the images.
        may_have_raced = decoder.form.revision == FIRST_REVISION and decoder.preprocess and decoder.preprocess.exclusive
        is_doubtful = is_guess or may_have_raced or not self._has_same_rules(store)
        try:
            same = recheck(decoder, store, PROBES if is_doubtful else RECHECKED)
            if all(same):
                return not self._has_edited_image(store)
            if may_have_raced and any(same):
                _warn_of_released(store)
                return True
            if is_guess or not function:
                return False
            if is_random(decoder, store):
                return True
        except Exception as error:  # a cache is of use without its source, and a fault shows when an image is needed
            if function and not is_guess:
                cause = str(error).partition("\n")[0] or type(error).__name__
                report.warn(
                    f"{store.folder} is used without being compared with {function}, which failed: {cause}\n"
                    "If something that it uses has changed, delete that folder."
                )
            return not is_guess
        report.say(f"{function} no longer gives the pixels in {store.folder}, so it is not used.")
        return False

    def _has_edited_image(self, store: Store) -> bool:
        """Each image with another stamp is read again, the newest first.

        On another mount that would be all of them, and reading them all is what a cache is there to avoid. So if no
        stamp is the same, the search has a time limit.
        """
        keys, stamps = store.keys(), self.stamps[: len(store)]
        unchanged = keys["stamp"] == stamps["key"]
        suspects = order.shuffled(np.flatnonzero(~unchanged & (store.entries["length"] > 0)), order.key("suspects"))
        suspects = suspects[np.argsort(-stamps["time"][suspects], kind="stable")].tolist()

        def is_edited(row: int) -> bool:
            if keys["checksum"][row]:
                return checksum(self.decoder.fetch(row).payload) != int(keys["checksum"][row])
            return not _holds(store, row, self.pool.shrink(self.decoder, row).example)

        deadline = math.inf if unchanged.any() else time.monotonic() + REMOUNT_SECONDS
        with contextlib.closing(self.pool.parts(is_edited, suspects)) as parts:
            for seen, result in enumerate(itertools.chain.from_iterable(parts)):
                if result is True:  # an error is no edit: a cache is of use without its source
                    name = self.decoder.source.name(suspects[seen])
                    report.say(f"{name} has changed since {store.folder} was built.")
                    return True
                if seen >= RECHECKED and time.monotonic() > deadline:
                    break
        return False


def may_be_released(cache: Description, decoder: Decoder) -> bool:
    """Before kitlib 0.3.0 a user's function had another fingerprint, so only the pixels can tell such a cache."""
    if cache.method is not None or decoder.user_function is None or cache.images != len(decoder):
        return False
    return cache.fingerprint != decoder.fingerprint(preprocessed=False)


def _warn_of_released(store: Store) -> None:
    report.warn(
        f"{store.folder} is from an earlier kitlib, and some of its images are not what this one would make.\n"
        "It is used, so that a paused run goes on unchanged. For a new run, delete or detach that folder."
    )


def _rows_to_recheck(store: Store, count: int) -> list[int]:
    return [row for row in spread(len(store), count) if store.entries["length"][row]]


def recheck(decoder: Decoder, store: Store, count: int) -> list[bool]:
    """Whether each of `count` images is still made as it is stored. One at a time, so that threads play no part."""
    return [_holds(store, row, decoder.load(row), masks=True) for row in _rows_to_recheck(store, count)]


def is_random(decoder: Decoder, store: Store) -> bool:
    """Whether the user's function gives other pixels from call to call. If so, the user is told."""
    first = {row: decoder.load(row).pixels for row in _rows_to_recheck(store, RECHECKED)}
    repeated = itertools.islice(itertools.cycle(first), REPEATS)
    if all(_alike(decoder.load(row).pixels, first[row], "raw") for row in repeated):
        return False
    report.warn(
        f"{decoder.user_function} gives other pixels each time, and one draw is frozen in {store.folder}.\n"
        "Take what is random out of it, and move it to `augment` or to your Dataset."
    )
    return True


def _holds(store: Store, row: int, example: Example, masks: bool = False) -> bool:
    """Whether a record is this example. A damaged one passes, because it is decoded again when it is needed."""
    record = store.read(row)
    if not record.is_intact():
        return True
    held, fresh = unpack(record), unpack(pack(example, store.storage))
    if masks and not np.array_equal(held.masks, fresh.masks):  # type: ignore[arg-type]
        return False
    return _alike(fresh.pixels, held.pixels, store.storage)


def _alike(first: np.ndarray, second: np.ndarray, storage: str) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.dtype.kind == "f":
        typical = np.abs(second[np.isfinite(second)], dtype=np.float64)
        rounding = 8 * float(np.finfo(first.dtype).eps)
        floor = rounding * float(np.median(typical)) if typical.size else 0
        return np.allclose(first, second, rtol=rounding, atol=floor, equal_nan=True)
    difference = np.abs(first.astype(np.int64) - second)
    mean, largest = ROUNDING[storage]
    return bool(difference.mean() <= mean and difference.max() <= largest)


class Plan(NamedTuple):
    storage: str
    bytes: int  # on disk
    reason: str


class Brighter(Exception):
    """A file lies outside the span that the others were scaled by. `kit.cached` begins again with a wider one."""

    def __init__(self, span: Span) -> None:
        self.span = span


class StoreBuilder:
    """Finds, finishes, copies or builds the cache of a decoder's images, as a subfolder of `folder`.

    storage: "raw", "jpeg", "source" to store nothing, or "auto" to choose by the budgets.
    memory, disk: bytes that the cache may keep in memory, and that may still be written to `folder`.
    scratch: a folder and its budget, for a cache that exceeds `disk`.
    reuse: read-only folders whose images are copied instead of being decoded again.
    tick(done, total, kept): called often; it may raise to stop the build. `kept` is false in scratch space.
    """

    def __init__(
        self,
        decoder: Decoder,
        folder: Path,
        *,
        storage: str = "auto",
        workers: int | None = None,
        memory: int | None = None,
        disk: int | None = None,
        scratch: tuple[Path, int] | None = None,
        reuse: Sequence[Path] = (),
        tick: Callable[[int, int, bool], None] = lambda done, total, kept: None,
    ) -> None:
        self.decoder, self.count, self.folder, self.storage = decoder, len(decoder), Path(folder), storage
        self.memory = machine.memory() // 2 if memory is None else memory  # the other half is the model's
        self._free = {self.folder: int(machine.free_disk(self.folder) * 0.9) if disk is None else disk}
        if scratch:
            self._free.setdefault(*scratch)
        self.done, self.kept = 0, True
        self.target: Store | None = None  # that is being filled, as it was at the start
        self.pool = DecodePool(workers, lambda: tick(self.done, self.count, self.kept))
        self.finder = Finder(decoder, self.pool, [*self._free, *map(Path, reuse)], storage)

    @property
    def found(self) -> Store | None:
        return self.finder.found

    def is_own(self, store: Store) -> bool:
        return store.folder.parent in self._free

    def follow_released_cache(self) -> None:
        """A loop of the user's own may be paused on a cache from before today's rules. If so, its pixels stay."""
        if self.found is None and any(cache.form.revision == FIRST_REVISION for cache in self.finder.described):
            decoder = self.decoder.with_form(dataclasses.replace(self.decoder.form, revision=FIRST_REVISION, span=None))
            finder = Finder(decoder, self.pool, self.finder.folders, self.storage)
            if finder.found is not None:
                self.decoder, self.finder = decoder, finder
                _warn_of_released(finder.found)

    @cached_property
    def _room(self) -> dict[Path, int]:
        """Bytes that the whole cache may take, by folder. What is in place already needs no more."""
        in_place = self.finder.store_in(self.folder, self.found.storage).bytes if self.found else 0
        return self._free | {self.folder: self._free[self.folder] + in_place}

    def _place_for(self, needed: float) -> Path | None:
        return next((folder for folder, room in self._room.items() if needed <= room), None)

    @cached_property
    def _probes(self) -> list[Shrunk]:
        errors = self.pool.probe(self.decoder)
        if not self.decoder.probes:
            raise refusal(errors, len(errors), self.count, self.decoder.missing)
        return list(self.decoder.probes.values())

    def estimate(self, storage: str) -> int:
        """Bytes of all the images."""
        if storage == "source":
            return int(self.count * np.mean([probe.source_bytes for probe in self._probes]))
        lengths = [len(pack(probe.example, storage).payload) for probe in self._probes]
        return int(self.count * (np.mean(lengths) + OVERHEAD))

    def plan(self) -> Plan:
        """What the build will end with. Writes nothing."""
        found = self.found
        if found is not None and len(found) >= min(PROBES, self.count):
            needed = int((found.bytes / len(found) + OVERHEAD) * self.count)
            return Plan(found.storage, needed, f"{len(found):,} are taken from {found.folder}")
        storage = self.storage if found is None else found.storage
        for donor, share in self.finder.others.items():
            if storage in ("auto", donor.store.storage) and 2 * share > len(self._probes):
                needed = self.estimate(donor.store.storage)
                if needed <= self._room[self.folder]:
                    return Plan(donor.store.storage, needed, f"most are taken from {donor.store.folder}")
        storage, reason = self._choose_storage() if storage == "auto" else (storage, "as asked")
        return Plan(storage, 0 if storage == "source" else self.estimate(storage), reason)

    def _choose_storage(self) -> tuple[str, str]:
        raw, disk, seekable = self.estimate("raw"), self._room[self.folder], self.decoder.source.seekable
        if self.decoder.form != PHOTOGRAPHS:
            if seekable and self._place_for(raw) is None:
                return "source", f"their values would take {amount(raw)}, too much for {amount(disk)} of disk"
            return "raw", f"each is {self.decoder.form}"
        in_memory = raw * HEADROOM <= self.memory
        if in_memory and raw * HEADROOM <= disk:
            return "raw", "it fits in memory and on disk"
        jpeg = self.estimate("jpeg")
        if jpeg * HEADROOM <= disk:
            limit = f"{amount(disk)} of disk" if in_memory else f"{amount(self.memory)} of memory"
            return "jpeg", f"raw pixels would take {amount(raw)}, too much for {limit}"
        too_large = f"even JPEG would take {amount(jpeg)}, too much for {amount(disk)} of disk"
        if seekable and np.median([np.prod(probe.original) for probe in self._probes]) <= SMALL_PIXELS:
            return "source", f"the images are small already, and {too_large}"
        return "raw" if in_memory and self._place_for(raw * HEADROOM) else "jpeg", too_large

    def build_store(self) -> Store:
        whole = self.found if self.found is not None and len(self.found) == self.count else None
        if whole and self.is_own(whole):
            return self._labelled(whole)
        storage, needed, reason = self.plan()
        if storage == "source":
            report.say(f"Reading {self.count:,} images in place: {reason}.")
            store = Store(self.folder / self.finder.name(storage), storage)
            with files.locked(store.folder, self.pool.tick):
                self._label(store)
            return store

        parent = self._place_for(needed if whole else needed * HEADROOM) or self._place_for(needed)
        if parent is None:
            if whole:  # an attached cache is read where it is
                return whole
            raise self._no_room(needed, self.folder)
        self.kept = parent == self.folder
        size = amount(needed) if self.kept else f"{amount(needed)}, in scratch space"
        images = f"{self.count:,} images at {size_name(self.decoder.size)} px"
        report.say(f"Caching {images} as {storage} (about {size}): {reason}.")
        self.target = self.finder.store_in(parent, storage)
        self._fill(self.target.folder, storage)
        return self._labelled(Store(self.target.folder, storage))

    def _no_room(self, needed: float, folder: Path) -> UserError:
        problem = f"The cache needs about {amount(needed)}, and {folder} has room for {amount(self._room[folder])}."
        return UserError(f"{problem}\n{self._ways_to_save_room()}")

    def _ways_to_save_room(self) -> str:
        return "Free some space, or choose a smaller size or another folder."

    def _labelled(self, store: Store) -> Store:
        with contextlib.suppress(UserError), files.locked(store.folder, self.pool.tick):  # it works read-only too
            self._label(store)
        return store

    def _label(self, store: Store) -> None:
        """Note whose images these are, so that later sessions need not read them again to know."""
        decoder, there = self.decoder, Description.read(store.folder)
        gaps = bool(store.gaps() or (self.found and self.found.gaps()))
        if there and there.method and len(store):  # the rules that made it stay its own
            wanted = there._replace(gaps=gaps)
        else:
            how = decoder.fingerprint(), decoder.method, self.count, decoder.size, store.storage, decoder.form
            wanted = Description(store.folder, *how, gaps)
        if wanted != there or not len(store):
            wanted.write()
        if len(store):
            store.restamp(self.finder.stamps["key"])

    def _fill(self, folder: Path, storage: str) -> None:
        make = self._maker(storage)
        with files.locked(folder, self.pool.tick), files.writing(folder), _emptied_if_brighter(folder):
            store = Store(folder, storage)  # another process may have gone on while we waited
            self._label(store)
            self.done, gaps = len(store), store.gaps()
            errors: list[UserError] = []
            with (
                store.appending() as append,
                contextlib.closing(Progress("Caching", self.count, self.done)) as progress,
                contextlib.closing(self.pool.parts(make, range(self.done, self.count))) as parts,
            ):
                for part in parts:
                    failed = [result for result in part if isinstance(result, UserError)]
                    errors += failed
                    if failed and not self.may_skip(errors, len(gaps)):
                        raise self._all_unreadable(errors, self.done + len(part), parts, gaps)
                    held = append([(GAP, (0, 0, 0, 0)) if isinstance(made, UserError) else made for made in part])
                    self.done += len(part)
                    if held > self._room[folder.parent]:
                        raise self._no_room(held * self.count / self.done, folder.parent)
                    progress.update(self.done)
            self.pool.tick()

    def _maker(self, storage: str) -> Callable[[int], tuple[Record, Key]]:
        """A function from a row to its record, by the cheapest way: a copy, a read and a copy, or decoding."""
        decoder, stamps = self.decoder, self.finder.stamps["key"]
        same = [Donor(self.found, stamps, same_data=True)] if self.found else []
        is_whole = self.found is not None and len(self.found) == self.count
        others = [] if is_whole else [donor for donor in self.finder.others if donor.store.storage == storage]

        def copied(donors: list[Donor], row: int, file_checksum: int = 0) -> tuple[Record, Key] | None:
            return next(filter(None, (donor.copy(decoder, row, file_checksum) for donor in donors)), None)

        def make(row: int) -> tuple[Record, Key]:
            fetched, copy = None, copied(same + others, row)
            if others and not copy and row not in decoder.probes:
                fetched = decoder.fetch(row)
                copy = copied(others, row, checksum(fetched.payload))
            if copy:
                return copy
            shrunk = self.pool.shrink(decoder, row, fetched)
            widest = Span.covering([decoder.form.span, shrunk.span])
            if widest is not None and widest != decoder.form.span and decoder.form.as_rgb:
                raise Brighter(widest)
            return pack(shrunk.example, storage), (int(stamps[row]), shrunk.checksum, *shrunk.original)

        return make

    def may_skip(self, errors: Sequence[UserError], earlier: int = 0) -> bool:
        few = earlier + len(errors) <= most_passed_over(self.count)
        return self.decoder.missing == "skip" and few and all(isinstance(error, Unreadable) for error in errors)

    def _all_unreadable(
        self, errors: list[UserError], seen: int, rest: Generator[list[Any], None, None], gaps: list[int]
    ) -> UserError:
        """They are named together, so that the user need not run again for each."""
        deadline = time.monotonic() + LISTING_SECONDS
        for part in rest:
            errors += [result for result in part if isinstance(result, UserError)]
            seen += len(part)
            if time.monotonic() > deadline:
                break
        rest.close()
        earlier = self.pool.errors(self.decoder, gaps).values()
        return refusal([*earlier, *errors], seen, self.count, self.decoder.missing)


@contextlib.contextmanager
def _emptied_if_brighter(folder: Path) -> Iterator[None]:
    try:
        yield
    except Brighter:
        for path in folder.iterdir():  # the folder itself stays: another process may be waiting for its lock
            path.unlink()
        raise
