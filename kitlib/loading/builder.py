"""Find a cache, finish it, carry it over or build it."""

import contextlib
import dataclasses
import math
import numbers
import time
from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kitlib.base import checks, files, machine, report
from kitlib.base.checks import Location, Size, pair
from kitlib.base.errors import UserError
from kitlib.base.report import Progress, amount
from kitlib.loading.budget import HEADROOM, Budget, Plan, choose, estimate, no_room
from kitlib.loading.cache import Cache
from kitlib.loading.form import FIRST_REVISION, PHOTOGRAPHS
from kitlib.loading.pixels import Span
from kitlib.loading.reuse import RECHECKED, Donor, Finder, Verdict, recheck
from kitlib.loading.shrinker import Data, Preprocess, Shrinker, Shrunk, size_name
from kitlib.loading.source import checksum
from kitlib.loading.store import GAP, OVERHEAD, Checked, Description, Key, Record, Store, is_intact, pack, with_masks
from kitlib.loading.survey import PROBES, Decoder, Survey, survey
from kitlib.loading.unreadable import Unreadable, cause, most_passed_over, refusal

STORAGES = ("auto", "raw", "jpeg", "source")
LISTING_SECONDS = 30  # how long to look for more unreadable images after the first
NAMED = 10  # skipped images that a warning names


def prepare(
    data: Data,
    size: Size = 256,
    folder: Location | None = None,
    *,
    storage: str = "auto",
    preprocess: Preprocess | None = None,
    workers: int | None = None,
    memory: int | None = None,
) -> Cache:
    """Decode and shrink every image once, for a `kit.Loader`. Calling it again finds or finishes that work.

    data: what `kit.read` returned.
    size: the shorter side in pixels, or (height, width).
    folder: gets the cache as a subfolder. Without one, nothing is written.
    storage: "auto", "raw", "jpeg" (for 8-bit photographs), or "source" to read in place.
    preprocess: a function of an HxWx3 RGB image (or of HxWxC, for other bands), run once before the final shrink.
    workers: decoding threads; by default one for each core.
    memory: bytes that the cache may keep in memory.

    Example: cache = kit.prepare(kit.read("images"), size=256, folder="cache")
    """
    return Builder(data, size, folder, storage, preprocess, workers, memory).build()


def stream(data: Data, size: Size, preprocess: Preprocess | None = None, slices: int | None = None) -> Cache:
    """The pixels of a raw cache, decoded on demand. For data that is seen once."""
    shrinker = Shrinker(data, checks.size("size", size), preprocess)
    shrinker.form = survey(shrinker, (), machine.cores(), slices).form
    return Cache(shrinker)


def stored_size_for(size: Size) -> Size:
    """A seventh more than the model's input, which leaves room to crop."""
    height, width = (math.ceil(side * 8 / 7) for side in pair(size))
    return height if isinstance(size, int) else (height, width)


class Brighter(Exception):
    """A file lies outside the span that the others were scaled by. `kit.cached` begins again with a wider one."""

    def __init__(self, span: Span) -> None:
        self.span = span


class Builder:
    """What is behind `kit.cached` and `prepare`, with the further options that a run needs.

    disk: bytes that may still be written to `folder`. scratch: a folder and its budget, for a cache that exceeds that.
    reuse: read-only folders whose matching images are copied instead of being decoded again.
    tick(done, total, kept): called often; it may raise to stop the build. `kept` is false in scratch space.
    verify: false in a process that only opens what another one has just built or rechecked.
    surveyed: the form of the rows, if that is settled already.
    pinned: whether that form is a run's own. Otherwise a cache that an earlier kitlib began keeps its rules.
    """

    def __init__(
        self,
        data: Data,
        size: Size,
        folder: Location | None,
        storage: str = "auto",
        preprocess: Preprocess | None = None,
        workers: int | None = None,
        memory: int | None = None,
        *,
        disk: int | None = None,
        scratch: tuple[Path, int] | None = None,
        reuse: Sequence[Path] = (),
        tick: Callable[[int, int, bool], None] = lambda done, total, kept: None,
        verify: bool = True,
        surveyed: Survey | None = None,
        pinned: bool = True,
    ) -> None:
        _check_arguments(data, preprocess, memory)
        self.count, self.missing, self.verify = len(data), data.missing, verify
        self.storage = checks.choice("storage", storage, STORAGES)
        self.workers = machine.cores() if workers is None else max(1, checks.whole("workers", workers))
        home = Path(checks.path("folder", folder or "runs/cache"))
        if memory is None:
            memory = machine.memory() // 2  # the other half is the model's
        self.budget = Budget(home, memory, int(machine.free_disk(home) * 0.9) if disk is None else disk, scratch)
        self.own = [home, scratch[0]] if scratch else [home]
        self.reuse = [Path(parent) for parent in reuse]
        self.done, self.kept = 0, True
        self.target: tuple[Path, str] | None = None  # the folder and storage that are being filled
        self.tick = lambda: tick(self.done, self.count, self.kept)

        shrinker = Shrinker(data, checks.size("size", size), preprocess)
        self.pinned = pinned and surveyed is not None
        surveyed = surveyed or survey(shrinker, [*self.own, *self.reuse], self.workers)
        shrinker.form = surveyed.form
        if self.storage == "jpeg" and shrinker.rules != PHOTOGRAPHS:
            raise UserError(
                f'storage="jpeg" holds only 8-bit photographs, and {shrinker.rules.like} is {shrinker.rules}.\n'
                'Leave `storage` out, or set it to "raw" or "source". A smaller size makes the cache smaller.'
            )
        self._use(Decoder(shrinker, self.workers, self.tick, surveyed.probes))

    def _use(self, decoder: Decoder) -> None:
        self.decoder, self.shrinker, self.form = decoder, decoder.shrinker, decoder.shrinker.rules
        self.finder = Finder(decoder, self.storage, self.own, self.reuse, self.verify)

    @cached_property
    def found(self) -> Store | None:
        """The cache of this very data that has got furthest, if there is one."""
        found = self.finder.furthest()
        if found is None and not self.pinned:
            found = self._begun_under_first_rules()
        if found is not None:  # what is in place already needs no more room
            in_place = self.finder.folder(self.budget.folder, found.storage, found)
            self.budget.disk += Store(in_place, found.storage).bytes
        return found

    def _begun_under_first_rules(self) -> Store | None:
        """A loop of the user's own may be paused on such a cache, and nothing here can tell. So its pixels stay."""
        current = self.decoder
        form = dataclasses.replace(self.form, revision=FIRST_REVISION, span=None)
        decoder = Decoder(dataclasses.replace(self.shrinker, form=form), self.workers, self.tick)
        found = Finder(decoder, self.storage, self.own, self.reuse, self.verify).furthest(same_rules=True)
        if found is not None:
            self._use(decoder)
            if not self.shrinker.is_exclusive and recheck(current.shrinker, found, PROBES) is Verdict.STALE:
                report.warn(
                    f"{found.folder} is from an earlier kitlib, which scaled each 16-bit file by itself and counted "
                    "DICOM's padding.\nIt is used, so that a paused run goes on unchanged. For a new run, delete or "
                    "detach that folder."
                )
        return found

    @cached_property
    def _probes(self) -> dict[int, Shrunk]:
        probes, errors = self.decoder.probe()
        if not probes:
            raise refusal(errors, len(errors), self.count, self.missing)
        return probes

    @cached_property
    def _donors(self) -> dict[Donor, int]:
        """Other caches that hold some of these images, each with its share of the probes. The largest comes first."""
        donors = (Donor(store, self.finder.stamps["key"]) for store in self.finder.others(self.found))
        shares = [(donor, donor.confirmed(self._probes)) for donor in donors]
        return {donor: share for donor, share in sorted(shares, key=lambda pair: -pair[1]) if share}

    @cached_property
    def _ready(self) -> Store | None:
        """What serves as it is: this data's whole cache, or the rows of a larger one, in a folder of our own."""
        if self.found is not None:
            return self.found if len(self.found) == self.count and self.found.folder.parent in self.own else None
        for donor in self._donors if self.shrinker.data.masks is None else ():
            store, rows = donor.store, donor.rows
            has_masks = (store.entries["length"] != store.entries["image_length"]).any()
            streams = store.bytes <= self.budget.memory or (np.diff(rows) >= 0).all()  # as a shuffle by blocks needs
            if store.folder.parent in self.own and (rows >= 0).all() and streams and not has_masks:
                return store.take(rows)
        return None

    def plan(self) -> Plan:
        """What `build` will end with. Writes nothing."""
        found = self._ready or self.found
        if found is not None and len(found) >= min(PROBES, self.count):
            needed = int((found.bytes / len(found) + OVERHEAD) * self.count)
            return Plan(found.storage, needed, f"{len(found):,} are taken from {found.folder}")
        probes, storage = list(self._probes.values()), self.storage if found is None else found.storage
        for donor, share in self._donors.items():
            if storage in ("auto", donor.store.storage) and 2 * share > len(probes):
                needed = estimate(probes, self.count, donor.store.storage)
                if needed <= self.budget.disk:
                    return Plan(donor.store.storage, needed, f"most are taken from {donor.store.folder}")
        return choose(probes, self.count, storage, self.budget, self.shrinker.data.source.seekable, self.form)

    def build(self) -> Cache:
        if self._ready is not None:
            return self._open(self._ready)
        storage, needed, reason = self.plan()
        if storage == "source":
            report.say(f"Reading {self.count:,} images in place: {reason}.")
            return self._in_place()

        budget, found = self.budget, self.found
        whole = found if found is not None and len(found) == self.count else None
        place = budget.place(needed * (1 if whole else HEADROOM)) or budget.place(needed)
        if place is None:
            if whole:
                return self._open(whole)
            raise no_room(needed, budget.folder, budget.disk, self.form)
        parent, limit = place
        self.kept = parent == budget.folder
        report.say(
            f"Caching {self.count:,} images at {size_name(self.shrinker.size)} px as {storage} "
            f"(about {amount(needed)}{'' if self.kept else ', in scratch space'}): {reason}."
        )
        self.target = self.finder.folder(parent, storage, found), storage
        self._fill(*self.target, limit)
        store = Store(*self.target)
        is_new = self.verify and self.shrinker.preprocess and found is None
        if is_new and recheck(self.shrinker, store, RECHECKED) is Verdict.STALE:
            raise UserError(
                f"preprocess gave other pixels while {store.folder} was built than it gives now.\n"
                "It runs in several threads: create the objects that it changes inside it, or set workers=1. "
                "Then delete that folder."
            )
        return self._open(store)

    def so_far(self) -> Cache:
        """After `tick` has stopped the build: the cache as far as it got, which decodes the rest on demand."""
        assert self.target is not None, "stopped before the storage was chosen"
        return Cache(self.shrinker, Store(*self.target), self.target[0])

    def _in_place(self) -> Cache:
        folder = self.budget.folder / self.finder.name("source")
        with files.locked(folder, self.tick):
            Description.of(folder, self.shrinker, "source", gaps=False).write()
        block = self.budget.block(estimate(list(self._probes.values()), self.count, "source"), self.count)
        cache = Cache(self.shrinker, None, folder, block)
        if self.missing == "skip":
            cache.unreadable = self._still_unreadable(self._check_in_place(folder))
        return cache

    def _open(self, store: Store) -> Cache:
        if self.verify and store.rows is None and store.folder.parent in self.own:
            with contextlib.suppress(UserError), files.locked(store.folder, self.tick):  # it works read-only too
                self._label(store)
        cache = Cache(self.shrinker, store, store.folder, self.budget.block(store.bytes, self.count))
        cache.unreadable = self._still_unreadable(store.gaps())
        return cache

    def _label(self, store: Store) -> None:
        """Note whose images these are, so that later sessions need not read them again to know."""
        gaps = bool(store.gaps() or (self.found and self.found.gaps()))
        wanted, there = Description.of(store.folder, self.shrinker, store.storage, gaps), Description.read(store.folder)
        if there and there.method and len(store):  # the rules that made it stay its own
            wanted = there._replace(gaps=gaps)
        if wanted != there or not len(store):
            wanted.write()
        store.restamp(self.finder.stamps["key"])

    def _still_unreadable(self, rows: list[int]) -> dict[int, str]:
        """They are tried again, because a read from a network may fail just once."""
        errors = self.decoder.errors(rows)
        if not errors:
            return {}
        if not self._may_skip(list(errors.values())):
            raise refusal(list(errors.values()), self.count, self.count, self.missing)
        causes = {row: cause(error) for row, error in errors.items()}
        shown = list(causes.values())[:NAMED]
        if len(causes) > NAMED:
            shown.append(f"... and {len(causes) - NAMED:,} more.")
        report.warn("\n".join([f"Skipping {len(causes):,} of {self.count:,} images, which cannot be read:", *shown]))
        return causes

    def _may_skip(self, errors: Sequence[UserError], earlier: int = 0) -> bool:
        few = earlier + len(errors) <= most_passed_over(self.count)
        return self.missing == "skip" and few and all(isinstance(error, Unreadable) for error in errors)

    def _check_in_place(self, folder: Path) -> list[int]:
        """Without a cache to build, only trying each image finds those to skip before training meets them."""
        checked = Checked.furthest(parent / folder.name for parent in (*self.own, *self.reuse))
        self.done = checked.done
        with contextlib.ExitStack() as stack:
            if self.verify:
                stack.callback(checked.write, folder)  # also at a pause
            progress = stack.enter_context(contextlib.closing(Progress("Checking images", self.count, self.done)))
            for part in stack.enter_context(
                contextlib.closing(self.decoder.results(self.decoder.attempt, range(self.done, self.count)))
            ):
                checked.unreadable += [row for row, error in enumerate(part, self.done) if error is not None]
                self.done = checked.done = self.done + len(part)
                progress.update(self.done)
                if len(checked.unreadable) > most_passed_over(self.count):
                    break
        if self.done < self.count:
            errors = self.decoder.errors(checked.unreadable)
            if len(errors) > most_passed_over(self.count):
                raise refusal(list(errors.values()), self.done, self.count, self.missing)
            Checked(self.done, list(errors)).write(folder)  # some reads had failed only once
            return self._check_in_place(folder)
        return checked.unreadable

    def _fill(self, folder: Path, storage: str, limit: int) -> None:
        make = self._maker(storage)
        with files.locked(folder, self.tick), files.writing(folder), contextlib.ExitStack() as stack:
            store = Store(folder, storage)  # another process may have gone on while we waited
            self._label(store)
            self.done, gaps = len(store), len(store.gaps())
            skipped: list[UserError] = []
            stack.push(lambda kind, *_: _discard(folder) if kind is Brighter else None)
            append = stack.enter_context(store.appending())
            progress = stack.enter_context(contextlib.closing(Progress("Caching", self.count, self.done)))
            parts = stack.enter_context(contextlib.closing(self.decoder.results(make, range(self.done, self.count))))
            for part in parts:
                errors = [result for result in part if isinstance(result, UserError)]
                skipped += errors
                if errors and not self._may_skip(skipped, gaps):
                    raise self._all_unreadable(skipped, self.done + len(part), parts, store.gaps())
                made = [(GAP, (0, 0, 0, 0)) if isinstance(result, UserError) else result for result in part]
                held = append([record for record, _ in made], [key for _, key in made])
                self.done += len(part)
                if held > limit:
                    raise no_room(held * self.count / self.done, folder.parent, limit, self.form)
                progress.update(self.done)
            self.tick()

    def _maker(self, storage: str) -> Callable[[int], tuple[Record, Key]]:
        """A function from a row to its record, by the cheapest way: a copy, a read and a copy, or decoding."""
        found, stamps = self.found, self.finder.stamps["key"]
        found_keys = found.keys() if found else None
        is_whole = found is not None and len(found) == self.count
        donors = [] if is_whole else [donor for donor in self._donors if donor.store.storage == storage]

        def make(row: int) -> tuple[Record, Key]:
            stamp = int(stamps[row])
            if found is not None and found_keys is not None and row < len(found):
                record = found.read(row, mapped=False)
                if is_intact(record):  # a gap too: it is tried again when the cache is opened
                    _, known, height, width = found_keys.item(row)
                    return record, (stamp, known, height, width)
            payload = None
            borrowed = self._borrowed(donors, row, stamp)
            if donors and not borrowed and row not in self.decoder.known:
                payload = self.shrinker.fetch(row)
                borrowed = self._borrowed(donors, row, stamp, checksum(payload))
            if borrowed:
                return borrowed
            shrunk = self.decoder.decode(row, payload)
            widest = Span.covering([self.form.span, shrunk.span])
            if widest is not None and widest != self.form.span and self.form.as_rgb:
                raise Brighter(widest)
            return pack(shrunk.example, storage), (stamp, shrunk.checksum, *shrunk.original)

        return make

    def _borrowed(self, donors: list[Donor], row: int, stamp: int, file_checksum: int = 0) -> tuple[Record, Key] | None:
        """Masks are labels, which may have changed, so they are always made anew."""
        for donor in donors:
            at = donor.find(row, file_checksum)
            if at < 0:
                continue
            record, (_, known, height, width) = donor.store.read(at, mapped=False), donor.keys.item(at)
            if is_intact(record) and (height or self.shrinker.data.masks is None):
                masks = self.shrinker.masks(row, (height, width), (record.height, record.width))
                return with_masks(record, masks), (stamp, known, height, width)
        return None

    def _all_unreadable(
        self, errors: list[UserError], seen: int, rest: Generator[list[Any], None, None], gaps: list[int]
    ) -> UserError:
        deadline = time.monotonic() + LISTING_SECONDS
        for part in rest:
            errors += [result for result in part if isinstance(result, UserError)]
            seen += len(part)
            if time.monotonic() > deadline:
                break
        rest.close()
        return refusal([*self.decoder.errors(gaps).values(), *errors], seen, self.count, self.missing)


def _check_arguments(data: Any, preprocess: Any, memory: Any) -> None:
    if not isinstance(data, Data):
        raise UserError(f"A cache is made from a data set, not a {type(data).__name__}.\nCall kit.read(...) first.")
    if not len(data):
        raise UserError("The data has no images, so there is nothing to cache.\nCheck its path and its table.")
    if preprocess is not None and (not callable(preprocess) or hasattr(preprocess, "set_random_state")):
        raise UserError(
            f"preprocess cannot be of the type {type(preprocess).__name__}.\n"
            "Give a function from an image to an image. Random changes belong in `augment`."
        )
    if memory is not None and not (isinstance(memory, numbers.Real) and float(memory) >= 0):
        raise UserError(f"memory={memory!r} cannot be used.\nGive a number of bytes, such as 8 * 2**30.")


def _discard(folder: Path) -> None:
    """The folder itself stays, because another process may be waiting for its lock."""
    for path in folder.iterdir():
        path.unlink()
