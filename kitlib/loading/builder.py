"""Building a cache. Each image is copied from a cache that holds it already, or else decoded.

A fingerprint only names a candidate. What it cannot see, such as a file that was edited in place or a library's inner
state, shows in the images' stamps and in a recheck of a few images.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, wait
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kitlib.base import files, machine, report, threads
from kitlib.base.errors import UserError
from kitlib.loading import cache
from kitlib.loading.cache import FIRST_REVISION, Decoder, Description, Example, Key, Record, Shrunk, Store, pack, unpack
from kitlib.loading.limits import Unreadable, most_passed_over, refusal
from kitlib.loading.pixels import Span
from kitlib.loading.source import checksum, random_key, shuffled, spread

STORED = ("raw", "jpeg")
PROBES = 32  # rows that stand for all the data
# The mean and the largest difference in grey levels that another OpenCV's rounding explains. JPEG magnifies it.
ROUNDING = {"raw": (0.5, 16), "jpeg": (1.0, 40)}
REMOUNT_SECONDS = 5  # spent on looking for edits when every file seems new, as on another mount
HEADROOM = 1.1  # sizes are estimates
SMALL_PIXELS = 256 * 256  # a source image up to this decodes as fast as a cached JPEG


class DecodePool:
    """Many threads read, and `workers` of them decode at a time. `tick` is called often, and may raise to stop."""

    def __init__(self, workers: int | None = None, tick: Callable[[], None] = lambda: None) -> None:
        self.workers, self.tick = machine.cores() if workers is None else max(workers, 1), tick
        self._decoding, self.stopped = threading.Semaphore(self.workers), threading.Event()

    def shrink(self, decoder: Decoder, row: int, fetched: cache.Fetched | None = None) -> Shrunk:
        if row in decoder.probes:
            return decoder.probes[row]
        fetched = fetched or decoder.fetch(row)
        with self._decoding:
            if self.stopped.is_set():  # a pause must not wait for every image that was read ahead
                raise CancelledError
            shrunk, payload = decoder.shrink(row, fetched), fetched.payload
            return shrunk._replace(source_bytes=getattr(payload, "nbytes", len(payload)), checksum=checksum(payload))

    def attempt(self, decoder: Decoder, rows: Sequence[int]) -> dict[int, Shrunk | UserError]:
        parts = self.parts(lambda row: self.shrink(decoder, row), rows)
        return dict(zip(rows, itertools.chain.from_iterable(parts), strict=True))

    def probe(self, decoder: Decoder) -> list[UserError]:
        """Fill `decoder.probes` with rows from all over the data. Returns the errors of those that fail."""
        results = self.attempt(decoder, spread(len(decoder), PROBES))
        decoder.probes = {row: result for row, result in results.items() if isinstance(result, Shrunk)}
        return [result for result in results.values() if isinstance(result, UserError)]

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
    """A cache of other rows, such as the table before it was cleaned. An image is known by its stamp or its bytes."""

    def __init__(self, store: Store) -> None:
        self.store, self.keys = store, store.keys()
        # 0 stands for a key that is unknown.
        self.places = {
            key: at for name in ("stamp", "checksum") for at, key in enumerate(self.keys[name].tolist()) if key
        }

    def agrees(self, probes: dict[int, Shrunk], stamps: np.ndarray) -> bool:
        """Whether it holds some of these freshly decoded images, and the same pixels for each."""
        found = {row: self.places.get(probe.checksum or int(stamps[row])) for row, probe in probes.items()}
        same = [_holds(self.store, at, probes[row].example) for row, at in found.items() if at is not None]
        return bool(same) and all(same)


def _may_be_released(described: Description, decoder: Decoder) -> bool:
    """Before kitlib 0.3.0 a user's function had another fingerprint, so only the pixels can tell such a cache."""
    if described.method is not None or decoder.user_function is None or described.images != len(decoder):
        return False
    return described.fingerprint != decoder.fingerprint(preprocessed=False)


def _holds(store: Store, row: int, example: Example) -> bool:
    """Whether a record has this example's image. A damaged one passes, because it is decoded again when needed."""
    record = store.read(row)
    if not record.is_intact():
        return True
    held, fresh = unpack(record).pixels, unpack(pack(example, store.storage)).pixels
    if held.shape != fresh.shape or held.dtype != fresh.dtype:
        return False
    if held.dtype.kind == "f":
        rounding = 8 * float(np.finfo(held.dtype).eps)
        return np.allclose(fresh, held, rounding, rounding * np.median(np.abs(np.nan_to_num(held))), equal_nan=True)
    difference = np.abs(fresh.astype(np.int64) - held)
    mean, largest = ROUNDING[store.storage]
    return bool(difference.mean() <= mean and difference.max() <= largest)


class Plan(NamedTuple):
    storage: str
    bytes: int  # on disk


class SpanTooNarrow(Exception):
    """A file needs the wider span in `args[0]`. `kit.cached` begins again with that."""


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
        self.free = {self.folder: int(machine.free_disk(self.folder) * 0.9) if disk is None else disk}
        if scratch:
            self.free.setdefault(*scratch)
        self.folders = [*self.free, *map(Path, reuse)]
        self.done, self.kept = 0, True
        self.target: Store | None = None  # that is being filled, as it was at the start
        self.pool = DecodePool(workers, lambda: tick(self.done, self.count, self.kept))
        self._storages = [kind for kind in STORED if storage in ("auto", kind)]
        alike = [one for one in cache.described_in(self.folders) if one.size == decoder.size]
        self._described = {one.folder: one for one in alike if one.storage in self._storages}
        self._current: dict[tuple[Path, str], bool] = {}  # by folder and method

    @cached_property
    def _stamps(self) -> np.ndarray:
        return self.decoder.source.stamps()

    def _name(self, storage: str) -> str:
        digest = hashlib.sha256(f"{cache.VERSION} {self.decoder.fingerprint()}".encode()).hexdigest()
        return f"{cache.size_name(self.decoder.size)}-{storage}-{digest[:16]}"

    @cached_property
    def found(self) -> Store | None:
        """The cache of this very data that had got furthest. Among equals, one that need not be copied."""
        stores = [Store(folder, one.storage) for folder, one in self._described.items() if self._may_be_ours(one)]
        stores.sort(key=len, reverse=True)
        return next((store for store in stores if len(store) and self._is_current(store)), None)

    def follow_released_cache(self) -> None:
        """A loop of the user's own may be paused on a cache from before today's rules. If so, its pixels stay."""
        if self.found or all(one.form.revision != FIRST_REVISION for one in self._described.values()):
            return
        current = self.decoder
        self.decoder = current.with_form(dataclasses.replace(current.form, revision=FIRST_REVISION, span=None))
        del self.found  # so that it is looked for again, under those rules
        if self.found is None:
            self.decoder = current
        else:
            report.warn(f"{self.found.folder} has an earlier kitlib's pixels. Delete it unless a paused run needs it.")

    def _may_be_ours(self, one: Description) -> bool:
        is_guess = one.form == self.decoder.form and _may_be_released(one, self.decoder)
        return one.fingerprint == self.decoder.fingerprint() or is_guess

    def _is_current(self, store: Store) -> bool:
        question = store.folder, self.decoder.method
        if question not in self._current:
            self._current[question] = self.passes_recheck(store) and not self._has_edited_image(store)
        return self._current[question]

    def passes_recheck(self, store: Store) -> bool:
        """Under other rules, or through a function of the user's, some images are made again and compared."""
        decoder, one = self.decoder, Description.read(store.folder)
        if one is None or not self._may_be_ours(one):
            return False
        is_guess = one.fingerprint != decoder.fingerprint()
        if one.form.revision == decoder.form.revision and not decoder.user_function:
            return True
        is_doubtful = is_guess or one.method != decoder.method
        rows = [row for row in spread(len(store), PROBES if is_doubtful else 8) if store.entries["length"][row]]
        try:
            fresh = {row: decoder.load(row) for row in rows}  # one at a time, so that threads play no part
        except UserError:  # a cache is of use without its source, and the fault shows when an image is needed
            return not is_guess
        same = [_holds(store, row, example) for row, example in fresh.items()]
        # kitlib 0.1.0 let threads share an OpenCV object of `preprocess`, which spoiled some of the images.
        may_have_raced = decoder.form.revision == FIRST_REVISION and decoder.preprocess and decoder.preprocess.exclusive
        if all(same) or (may_have_raced and any(same)):
            return True
        if is_guess or all(decoder.load(row).pixels.tobytes() == fresh[row].pixels.tobytes() for row in rows):
            return False
        report.warn(f"{decoder.user_function} is random, and one draw is frozen in the cache. Move that to `augment`.")
        return True

    def _has_edited_image(self, store: Store) -> bool:
        """Each image with another stamp is read again. On another mount that is all of them, so time is limited."""
        keys = store.keys()
        unchanged = keys["stamp"] == self._stamps[: len(store)]
        suspects = shuffled(np.flatnonzero(~unchanged & (store.entries["length"] > 0)), random_key("suspects"))

        def is_edited(row: int) -> bool:
            if keys["checksum"][row]:
                return checksum(self.decoder.fetch(row).payload) != int(keys["checksum"][row])
            # Without stamps it is an earlier kitlib's, and its function has just been rechecked.
            is_judged = not keys["stamp"][row] and self.decoder.user_function
            return not is_judged and not _holds(store, row, self.pool.shrink(self.decoder, row).example)

        began = time.monotonic()
        with contextlib.closing(self.pool.parts(is_edited, suspects.tolist())) as parts:
            for part in parts:
                if any(edited is True for edited in part):  # an error is no edit: a cache is of use without its source
                    return True
                if not unchanged.any() and time.monotonic() - began > REMOUNT_SECONDS:
                    break
        return False

    @cached_property
    def _donors(self) -> list[Donor]:
        if self.found and len(self.found) == self.count:
            return []
        ours = self.found and self.found.folder
        alike = [one for one in self._described.values() if one.method == self.decoder.method and one.folder != ours]
        donors = [Donor(Store(one.folder, one.storage)) for one in alike]
        return [donor for donor in donors if donor.agrees(self._probes, self._stamps)]

    @cached_property
    def _probes(self) -> dict[int, Shrunk]:
        errors = self.pool.probe(self.decoder)
        if not self.decoder.probes:
            raise refusal(errors, len(errors), self.count, None)
        return self.decoder.probes

    def estimate(self, storage: str) -> int:
        """Bytes of all the images."""
        probes = self._probes.values()
        if storage == "source":
            return int(self.count * np.mean([probe.source_bytes for probe in probes]))
        return int(self.count * (np.mean([len(pack(one.example, storage).payload) for one in probes]) + cache.OVERHEAD))

    def plan(self) -> Plan:
        """What the build will end with. Writes nothing."""
        found = self.found
        if found and len(found) >= min(PROBES, self.count):
            return Plan(found.storage, int((found.bytes / len(found) + cache.OVERHEAD) * self.count))
        storage = found.storage if found else self.storage
        storage = self._choose_storage() if storage == "auto" else storage
        return Plan(storage, 0 if storage == "source" else self.estimate(storage))

    def _choose_storage(self) -> str:
        for parent, storage in itertools.product(self.folders, (*STORED, "source")):
            if Description.read(parent / self._name(storage)):  # other budgets must not change a later session's pixels
                return storage
        raw, disk, seekable = self.estimate("raw") * HEADROOM, self.free[self.folder], self.decoder.source.seekable
        if self.decoder.form != cache.PHOTOGRAPHS:
            return "source" if seekable and raw > max(self.free.values()) else "raw"
        if raw <= min(self.memory, disk) and all(donor.store.storage == "raw" for donor in self._donors):
            return "raw"
        is_small = np.median([np.prod(probe.original) for probe in self._probes.values()]) <= SMALL_PIXELS
        return "source" if seekable and is_small and self.estimate("jpeg") * HEADROOM > disk else "jpeg"

    def _store_in(self, parent: Path, storage: str) -> Store:
        """A cache goes on under the name that it has. Where other pixels stand there, it goes beside them."""
        name = self._name(storage)
        names = [self.found.folder.name, name] if self.found else [name]
        beside = (f"{name}-{edition}" for edition in itertools.count(2))
        stores = (Store(parent / choice, storage) for choice in itertools.chain(names, beside))
        return next(store for store in stores if not len(store) or self._is_current(store))

    def build_store(self) -> Store:
        whole = self.found if self.found and len(self.found) == self.count else None
        if whole and whole.folder.parent in self.free:
            return self._labelled(whole)
        storage, needed = self.plan()
        if storage == "source":
            report.say(f"Reading {self.count:,} images in place, without a cache.")
            return self._labelled(self._store_in(self.folder, storage))
        # A folder with room to spare is taken before one in which the estimate only just fits.
        for headroom, (parent, free) in itertools.product((1 if whole else HEADROOM, 1), self.free.items()):
            target = self._store_in(parent, storage)
            room = free + target.bytes  # what is in place already needs no more
            if needed * headroom <= room:
                self.target, self.kept = target, parent == self.folder
                images = f"{self.count:,} images at {cache.size_name(self.decoder.size)} px"
                report.say(f"Caching {images} as {storage} (about {report.amount(needed)}) in {parent}.")
                with files.locked(target.folder, self.pool.tick), files.writing(target.folder):
                    self._fill(Store(target.folder, storage), room)  # another process may have gone on meanwhile
                return self._labelled(Store(target.folder, storage))
        if whole:  # an attached cache is read where it is
            return whole
        raise _no_room(needed, self.folder, self.free[self.folder])

    def _labelled(self, store: Store) -> Store:
        with contextlib.suppress(UserError), files.locked(store.folder, self.pool.tick):  # it works read-only too
            self._label(store)
        return store

    def _label(self, store: Store) -> None:
        """Note whose images these are, so that later sessions need not read them again to know."""
        decoder, there = self.decoder, Description.read(store.folder)
        how = decoder.fingerprint(), decoder.method, self.count, decoder.size, store.storage, decoder.form
        wanted = Description(store.folder, *how, gaps=bool(store.gaps()))
        if there and there.method and len(store):  # the rules that made it stay its own
            wanted = there._replace(gaps=wanted.gaps)
        if wanted != there or not len(store):
            wanted.write()
        if len(store):
            store.restamp(self._stamps)

    def _fill(self, store: Store, room: int) -> None:
        self._label(store)
        self.done, gaps = len(store), len(store.gaps())
        errors: list[UserError] = []
        with (
            store.appending() as append,
            contextlib.closing(report.Progress("Caching", self.count, self.done)) as progress,
            contextlib.closing(self.pool.parts(self._maker(store.storage), range(self.done, self.count))) as parts,
        ):
            for part in parts:
                errors += [result for result in part if isinstance(result, UserError)]
                self.require_skippable(errors, self.done + len(part), gaps)
                held = append([(cache.GAP, (0, 0, 0, 0)) if isinstance(made, UserError) else made for made in part])
                self.done += len(part)
                if held > room:
                    raise _no_room(held * self.count / self.done, store.folder.parent, room)
                progress.update(self.done)
        self.pool.tick()

    def _maker(self, storage: str) -> Callable[[int], tuple[Record, Key]]:
        """A function from a row to its record, by the cheapest way: a copy, a read and a copy, or decoding."""
        decoder, stamps, found = self.decoder, self._stamps, self.found
        found_keys = found.keys() if found else np.empty(0, cache.KEY)
        donors = [donor for donor in self._donors if donor.store.storage == storage]

        def borrowed(row: int, key: int) -> tuple[Record, Key] | None:
            for donor in donors:
                if key in donor.places:
                    record = donor.store.read(donor.places[key], mapped=False)
                    _, known, height, width = donor.keys.item(donor.places[key])
                    if record.payload and record.is_intact() and (height or decoder.masks is None):
                        # Masks are labels, which may have changed, so they are made anew.
                        masks = decoder.masks_of(row, (height, width), (record.height, record.width))
                        return record.with_masks(masks), (int(stamps[row]), known, height, width)
            return None

        def make(row: int) -> tuple[Record, Key]:
            if found and row < len(found):
                record = found.read(row, mapped=False)
                if record.is_intact():  # a gap too: it is tried again when the cache is opened
                    _, known, height, width = found_keys[row]
                    return record, (int(stamps[row]), known, height, width)
            fetched, copy = None, borrowed(row, int(stamps[row]))
            if donors and not copy and row not in decoder.probes:
                fetched = decoder.fetch(row)
                copy = borrowed(row, checksum(fetched.payload))
            if copy:
                return copy
            shrunk = self.pool.shrink(decoder, row, fetched)
            widest = Span.covering([decoder.form.span, shrunk.span])
            if decoder.form.as_rgb and widest != decoder.form.span:
                raise SpanTooNarrow(widest)
            return pack(shrunk.example, storage), (int(stamps[row]), shrunk.checksum, *shrunk.original)

        return make

    def require_skippable(self, errors: Sequence[UserError], seen: int, earlier: int = 0) -> None:
        may_skip = self.decoder.missing == "skip" and earlier + len(errors) <= most_passed_over(self.count)
        if errors and not (may_skip and all(isinstance(error, Unreadable) for error in errors)):
            raise refusal(errors, seen, self.count, self.decoder.missing)


def _no_room(needed: float, folder: Path, room: int) -> UserError:
    return UserError(
        f"The cache needs about {report.amount(needed)}, and {folder} has room for {report.amount(room)}.\n"
        "Free some space, or choose a smaller size or another folder."
    )
