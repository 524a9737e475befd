"""Find a cache, finish it, carry it over or build it."""

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Generator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from kitlib.base import checks, compound, files, machine, report
from kitlib.base.checks import Location
from kitlib.base.compound import Size, pair
from kitlib.base.errors import UserError
from kitlib.base.machine import amount
from kitlib.base.progress import Progress
from kitlib.feed.dataset import Dataset
from kitlib.loading.budget import HEADROOM, Budget, Plan, Probe, choose, estimate, no_room
from kitlib.loading.cache import Cache
from kitlib.loading.form import PHOTOGRAPHS
from kitlib.loading.reuse import RECHECKED, Finder, Verdict, compare
from kitlib.loading.shrinker import Preprocess, Shrinker, size_name
from kitlib.loading.store import (
    ENTRY,
    GAP,
    Checked,
    Record,
    Store,
    is_intact,
    matching,
    pack,
    write_description,
)
from kitlib.loading.survey import PROBES, Decoder, Survey, survey
from kitlib.loading.unreadable import Unreadable, cause, most_passed_over, refusal

STORAGES = ("auto", "raw", "jpeg", "source")
LISTING_SECONDS = 30  # how long to look for more unreadable images after the first
NAMED = 10  # skipped images that a warning names


def prepare(
    data: Dataset,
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


def stream(data: Dataset, size: Size, preprocess: Preprocess | None = None, slices: int | None = None) -> Cache:
    """The pixels of a raw cache, decoded on demand. For data that is seen once."""
    shrinker = Shrinker(data, compound.size("size", size), preprocess)
    shrinker.form = survey(shrinker, (), machine.cores(), slices).form
    return Cache(shrinker)


def stored_size_for(size: Size) -> Size:
    """A seventh more than the model's input, which leaves room to crop."""
    height, width = (math.ceil(side * 8 / 7) for side in pair(size))
    return height if isinstance(size, int) else (height, width)


def stored_sizes(data: Dataset, folders: Sequence[Path], preprocess: Preprocess | None = None) -> list[Size]:
    """The sizes at which these folders hold this data."""
    found = matching(Shrinker(data, 0, preprocess), folders)
    return list(dict.fromkeys(cache.size for cache in found if cache.storage != "source"))


class Builder:
    """What is behind `prepare`, with the further options that a run needs.

    disk: bytes that may still be written to `folder`. scratch: a folder and its budget, for a cache that exceeds that.
    reuse: read-only folders whose matching cache is copied instead of decoding again.
    tick(done, total, kept): called often; it may raise to stop the build. `kept` is false in scratch space.
    surveyed: the form of the rows, if that is settled already.
    verify: false in a process that only opens what another one has just built or compared with `preprocess`.
    """

    def __init__(
        self,
        data: Dataset,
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
    ) -> None:
        if not isinstance(data, Dataset):
            raise UserError(f"A cache is made from a data set, not a {type(data).__name__}.\nCall kit.read(...) first.")
        if not len(data):
            raise UserError("The data has no images, so there is nothing to cache.\nCheck its path and its table.")
        if preprocess is not None and (not callable(preprocess) or hasattr(preprocess, "set_random_state")):
            raise UserError(
                f"preprocess cannot be of the type {type(preprocess).__name__}.\n"
                "Give a function from an image to an image. Random changes belong in `augment`."
            )
        if memory is None:
            memory = machine.memory() // 2  # the other half is the model's
        elif not isinstance(memory, numbers.Real) or not memory >= 0:
            raise UserError(f"memory={memory!r} cannot be used.\nGive a number of bytes, such as 8 * 2**30.")
        self.shrinker, self.count = Shrinker(data, compound.size("size", size), preprocess), len(data)
        self.missing = data.missing
        self.storage = checks.choice("storage", storage, STORAGES)
        workers = machine.cores() if workers is None else max(1, checks.whole("workers", workers))
        home = Path(checks.path("folder", folder or "runs/cache"))
        self.budget = Budget(home, memory, int(machine.free_disk(home) * 0.9) if disk is None else disk, scratch)
        self.own = [home, *([scratch[0]] if scratch else [])]
        self.reuse, self.verify = [Path(parent) for parent in reuse], verify
        surveyed = surveyed or survey(self.shrinker, [*self.own, *self.reuse], workers)
        self.shrinker.form, self.form = surveyed.form, surveyed.form or PHOTOGRAPHS
        if self.storage == "jpeg" and self.form != PHOTOGRAPHS:
            raise UserError(
                f'storage="jpeg" holds only 8-bit photographs, and {self.form.like} is {self.form}.\n'
                'Leave `storage` out, or set it to "raw" or "source". A smaller size makes the cache smaller.'
            )
        self.finder = Finder(self.shrinker, self.storage, self.own, self.reuse, verify)
        self.found = self.finder.found
        if self.found is not None:  # what is in place already needs no more room
            self.budget.disk += Store(self.finder.folder(home, self.found.storage), self.found.storage).bytes
        self.done, self.kept = 0, True
        self.target: tuple[Path, str] | None = None  # the folder and storage that are being filled
        self.tick = lambda: tick(self.done, self.count, self.kept)
        self.decoder = Decoder(self.shrinker, workers, self.tick, surveyed.probes)

    @cached_property
    def _probes(self) -> list[Probe]:
        probes, errors = self.decoder.probe()
        if not probes:
            raise refusal(errors, len(errors), self.count, self.missing)
        return list(probes.values())

    def plan(self) -> Plan:
        """What `build` will end with. Writes nothing."""
        found = self.found
        if found is not None and len(found) >= min(PROBES, self.count):
            needed = int((found.bytes / len(found) + ENTRY.itemsize) * self.count)
            return Plan(found.storage, needed, f"{len(found):,} are taken from {found.folder}")
        storage = self.storage if found is None else found.storage
        return choose(self._probes, self.count, storage, self.budget, self.shrinker.data.source.seekable, self.form)

    def build(self) -> Cache:
        budget, found = self.budget, self.found
        whole = found if found is not None and len(found) == self.count else None
        if whole and whole.folder.parent in self.own:
            return self._open(whole)
        storage, needed, reason = self.plan()
        if storage == "source":
            report.say(f"Reading {self.count:,} images in place: {reason}.")
            self._describe(folder := budget.folder / self.finder.name(storage), storage)
            block = budget.block(estimate(self._probes, self.count, storage), self.count)
            cache = Cache(self.shrinker, None, folder, block)
            if self.missing == "skip":
                cache.unreadable = self._still_unreadable(self._check_in_place(folder))
            return cache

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
        self.target = self.finder.folder(parent, storage), storage
        self._fill(*self.target, limit)
        store = Store(*self.target)
        if self.verify and self.shrinker.preprocess and found is None:
            self._check_new(store)
        return self._open(store)

    def so_far(self) -> Cache:
        """After `tick` has stopped the build: the cache as far as it got, which decodes the rest on demand."""
        assert self.target is not None, "stopped before the storage was chosen"
        return Cache(self.shrinker, Store(*self.target), self.target[0])

    def _check_new(self, store: Store) -> None:
        if compare(self.shrinker, store, RECHECKED) is Verdict.STALE:
            raise UserError(
                f"preprocess gave other pixels while {store.folder} was built than it gives now.\n"
                "It runs in several threads: create the objects that it changes inside it, or set workers=1. "
                "Then delete that folder."
            )

    def _describe(self, folder: Path, storage: str, gaps: bool = False) -> None:
        write_description(folder, self.shrinker, storage, gaps, self.tick)

    def _open(self, store: Store) -> Cache:
        with contextlib.suppress(UserError):  # only for finding it; a read-only cache works without
            self._describe(store.folder, store.storage, bool(store.gaps()))
        cache = Cache(self.shrinker, store, store.folder, self.budget.block(store.bytes, self.count))
        cache.unreadable = self._still_unreadable(store.gaps())
        return cache

    def _still_unreadable(self, rows: list[int]) -> dict[int, str]:
        """They are tried again, because a read from a network may fail just once."""
        errors = self.decoder.errors(rows)
        if not errors:
            return {}
        if not self._may_skip(list(errors.values())):
            raise refusal(list(errors.values()), self.count, self.count, self.missing)
        causes = {row: cause(error) for row, error in errors.items()}
        shown = [*causes.values()][:NAMED] + [f"... and {len(causes) - NAMED:,} more."] * (len(causes) > NAMED)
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
        donor = self.found

        def record(index: int) -> Record:
            if donor is not None and index < len(donor) and is_intact(copy := donor.read(index, mapped=False)):
                return copy  # a gap too: it is tried again when the cache is opened
            return pack(self.decoder.decode(index).example, storage)

        self._describe(folder, storage, donor is not None and bool(donor.gaps()))
        with files.locked(folder, self.tick), files.writing(folder), contextlib.ExitStack() as stack:
            store = Store(folder, storage)  # another process may have gone on while we waited
            self.done, gaps = len(store), len(store.gaps())
            skipped: list[UserError] = []
            append = stack.enter_context(store.appending())
            progress = stack.enter_context(contextlib.closing(Progress("Caching", self.count, self.done)))
            parts = stack.enter_context(contextlib.closing(self.decoder.results(record, range(self.done, self.count))))
            for part in parts:
                if errors := [result for result in part if isinstance(result, UserError)]:
                    skipped += errors
                    if not self._may_skip(skipped, gaps):
                        raise self._all_unreadable(skipped, self.done + len(part), parts, store.gaps())
                held = append([GAP if isinstance(result, UserError) else result for result in part])
                self.done += len(part)
                if held > limit:
                    raise no_room(held * self.count / self.done, folder.parent, limit, self.form)
                progress.update(self.done)
            self.tick()

    def _all_unreadable(
        self, errors: list[UserError], seen: int, rest: Generator[list[Any], None, None], gaps: list[int]
    ) -> UserError:
        deadline = time.monotonic() + LISTING_SECONDS
        while time.monotonic() < deadline and (part := next(rest, None)):
            errors += [result for result in part if isinstance(result, UserError)]
            seen += len(part)
        rest.close()
        return refusal([*self.decoder.errors(gaps).values(), *errors], seen, self.count, self.missing)
