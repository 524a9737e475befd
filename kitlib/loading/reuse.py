"""Finding pixels that are stored already: a cache of this very data, or single images in caches of other data.

A fingerprint only names a candidate. What it cannot see, such as a file that was edited in place or a library's inner
state, shows in the images' stamps and in a recheck of a few images.
"""

import contextlib
import enum
import functools
import hashlib
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kitlib.base import report
from kitlib.base.checks import Size
from kitlib.loading import order
from kitlib.loading.form import FIRST_REVISION
from kitlib.loading.shrinker import Data, Example, Preprocess, Shrinker, Shrunk, size_name
from kitlib.loading.source import checksum, spread
from kitlib.loading.store import VERSION, Description, Store, described_in, is_intact, pack, unpack
from kitlib.loading.survey import PROBES, Decoder

STORED = ("raw", "jpeg")
RECHECKED = 8  # images on which `preprocess` or `load` is run again, to compare with a cache
REPEATS = 48  # further calls in which chance may show itself, before a cache is called stale
# The mean and the largest difference in grey levels that another OpenCV's rounding explains. JPEG magnifies it.
ROUNDING = {"raw": (0.5, 16), "jpeg": (1.0, 40)}
REMOUNT_SECONDS = 5  # spent on looking for edits when every file seems new, as on another mount


class Verdict(enum.Enum):
    SAME = enum.auto()
    STALE = enum.auto()
    UNKNOWN = enum.auto()  # the function is random, or the images cannot be made


def stored_sizes(data: Data, folders: Sequence[Path], preprocess: Preprocess | None = None) -> list[Size]:
    """The sizes at which these folders hold this data."""
    shrinker = Shrinker(data, 0, preprocess)
    found = [
        cache.size
        for cache in described_in(folders)
        if cache.storage in STORED
        and (cache.fingerprint == shrinker.fingerprint(cache.form) or _may_be_released(cache, shrinker))
    ]
    return list(dict.fromkeys(found))


def _may_be_released(cache: Description, shrinker: Shrinker) -> bool:
    """Before kitlib 0.3.0 a user's function had another fingerprint, so only the pixels can tell such a cache."""
    return (
        cache.method is None
        and shrinker.user_function is not None
        and cache.images == len(shrinker.data)
        and cache.fingerprint != shrinker.fingerprint_without_preprocess()
    )


class Finder:
    """Looks in the `own` folders, which may be written to, and in those to `reuse`. See `Builder` for the rest."""

    def __init__(self, decoder: Decoder, storage: str, own: list[Path], reuse: list[Path], verify: bool) -> None:
        self.decoder, self.shrinker = decoder, decoder.shrinker
        self.own, self.reuse, self.verify = own, reuse, verify
        self.kinds = [kind for kind in STORED if storage in ("auto", kind)]
        self._current: dict[Path, bool] = {}

    @functools.cached_property
    def stamps(self) -> np.ndarray:
        return self.shrinker.data.source.stamps()

    def name(self, storage: str) -> str:
        digest = hashlib.sha256(f"{VERSION} {self.shrinker.fingerprint()}".encode()).hexdigest()
        return f"{size_name(self.shrinker.size)}-{storage}-{digest[:16]}"

    def begun_storage(self) -> str | None:
        """The storage that an earlier build chose, also if it has stored nothing."""
        places = itertools.product((*self.own, *self.reuse), (*STORED, "source"))
        return next((kind for parent, kind in places if Description.read(parent / self.name(kind))), None)

    def folder(self, parent: Path, storage: str, found: Store | None) -> Path:
        """A cache goes on under the name that it has. Where other pixels stand there, it goes beside them."""
        name = self.name(storage)
        beside = (f"{name}-{edition}" for edition in itertools.count(2))
        names = itertools.chain([found.folder.name] if found else [], [name], beside)
        stores = (Store(parent / name, storage) for name in names)
        return next(store.folder for store in stores if not len(store) or self._is_current(store))

    def furthest(self, same_rules: bool = False) -> Store | None:
        """The cache of this data that has got furthest. Among equals, one that need not be copied.

        same_rules: pass over what was made under other rules, even if a recheck would find the same pixels.
        """
        stores = [store for store in self._candidates() if self._has_same_rules(store) or not same_rules]
        own = [store for store in stores if store.folder.parent in self.own]
        if not self.verify and len(own) == 1 and len(own[0]) == len(self.shrinker.data):
            self._current[own[0].folder] = True
            return own[0]
        stores.sort(key=lambda store: (-len(store), not self._has_same_rules(store)))
        return next((store for store in stores if self._is_current(store)), None)

    def _at_this_size(self) -> list[Description]:
        caches = described_in([*self.own, *self.reuse])
        return [cache for cache in caches if cache.size == self.shrinker.size and cache.storage in self.kinds]

    def _candidates(self) -> list[Store]:
        # A cache under its usual name needs no description, which may be damaged.
        named = [(parent / self.name(kind), kind) for parent in (*self.own, *self.reuse) for kind in self.kinds]
        described = [(cache.folder, cache.storage) for cache in self._at_this_size()]
        places = sorted(dict.fromkeys(named + described), key=lambda place: place[0].parent not in self.own)
        return list(filter(len, (Store(*place) for place in places if self._is_of_this_data(place[0]))))

    def _is_of_this_data(self, folder: Path) -> bool:
        cache = Description.read(folder)
        if cache is None or cache.fingerprint == self.shrinker.fingerprint():
            return True
        return cache.form == self.shrinker.rules and _may_be_released(cache, self.shrinker)

    def _has_same_rules(self, store: Store) -> bool:
        cache = Description.read(store.folder)
        if cache is None or cache.method is None:
            return self.shrinker.rules.revision == FIRST_REVISION
        return cache.method == self.shrinker.method

    def _is_current(self, store: Store) -> bool:
        if store.folder not in self._current:
            self._current[store.folder] = self._is_of_this_data(store.folder) and self._passes_recheck(store)
        return self._current[store.folder]

    def _passes_recheck(self, store: Store) -> bool:
        shrinker, cache = self.shrinker, Description.read(store.folder)
        is_guess = cache is not None and cache.fingerprint != shrinker.fingerprint()  # it may be of other data
        may_have_raced = shrinker.rules.revision == FIRST_REVISION and shrinker.is_exclusive
        if is_guess or may_have_raced:
            same, rechecked = _count_same(shrinker, store, spread(len(store), PROBES))
            if may_have_raced and 0 < same < rechecked:
                report.warn(
                    f"{rechecked - same} of {rechecked} images in {store.folder} are not what preprocess gives: "
                    "kitlib 0.1.0 let threads share its OpenCV object.\nThe cache is used, so that a paused run goes "
                    "on unchanged. Delete or detach that folder to get sound images."
                )
                return True
            if is_guess:
                return 0 < same == rechecked and not self._has_edited_image(store)

        verdict = Verdict.SAME
        if not self._has_same_rules(store):
            verdict = recheck(shrinker, store, PROBES)
        elif shrinker.user_function:
            verdict = recheck(shrinker, store, RECHECKED)
            if verdict is Verdict.STALE:
                report.say(f"{shrinker.user_function} no longer gives the pixels in {store.folder}, so it is not used.")
        return verdict is Verdict.UNKNOWN or (verdict is Verdict.SAME and not self._has_edited_image(store))

    def _has_edited_image(self, store: Store) -> bool:
        """Each image with another stamp is read again, the newest first.

        On another mount that would be all of them, and reading them all is what a cache is there to avoid. So if no
        stamp is the same, the search has a time limit.
        """
        keys, stamps = store.keys(), self.stamps[: len(store)]
        unchanged = keys["stamp"] == stamps["key"]
        suspects = order.shuffled(np.flatnonzero(~unchanged & (store.entries["length"] > 0)), order.key("suspects"))
        suspects = suspects[np.argsort(-stamps["time"][suspects], kind="stable")].tolist()
        if not suspects:
            return False

        def is_edited(row: int) -> bool:
            payload = self.shrinker.fetch(row)
            if keys["checksum"][row]:
                return checksum(payload) != int(keys["checksum"][row])
            return not _holds(store, row, self.decoder.decode(row, payload).example)

        deadline = np.inf if unchanged.any() else time.monotonic() + REMOUNT_SECONDS
        with contextlib.closing(self.decoder.results(is_edited, suspects)) as parts:
            for seen, result in enumerate(itertools.chain.from_iterable(parts)):
                if result is True:  # an error is no edit: a cache is of use without its source
                    name = self.shrinker.data.source.name(suspects[seen])
                    report.say(f"{name} has changed since {store.folder} was built.")
                    return True
                if seen >= RECHECKED and time.monotonic() > deadline:
                    break
        return False

    def others(self, found: Store | None) -> list[Store]:
        """The caches whose images were made as these would be, whichever images those are."""
        caches = [cache for cache in self._at_this_size() if cache.method == self.shrinker.method]
        stores = (Store(cache.folder, cache.storage) for cache in caches if not found or cache.folder != found.folder)
        return list(filter(len, stores))


class Donor:
    """A cache of other rows, such as the table before it was cleaned. An image is known by its stamp or its bytes."""

    def __init__(self, store: Store, stamps: np.ndarray) -> None:
        self.store, self.keys = store, store.keys()
        self._readable = np.flatnonzero(store.entries["length"] > 0)
        self.rows = _look_up(*self._sorted_by("stamp"), stamps)  # for each wanted image its record, or -1
        self._by_checksum = self._sorted_by("checksum")

    def _sorted_by(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        rows = self._readable[np.argsort(self.keys[field][self._readable])]
        return self.keys[field][rows], rows

    def find(self, row: int, file_checksum: int = 0) -> int:
        if self.rows[row] >= 0 or not file_checksum:
            return int(self.rows[row])
        return int(_look_up(*self._by_checksum, np.array([file_checksum], np.uint64))[0])

    def confirmed(self, probes: dict[int, Shrunk]) -> int:
        """How many of these freshly decoded images it holds; none if it has other pixels for any."""
        places = {row: self.find(row, probe.checksum) for row, probe in probes.items()}
        same = [_holds(self.store, at, probes[row].example, masks=False) for row, at in places.items() if at >= 0]
        return len(same) if all(same) else 0


def _look_up(known: np.ndarray, rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each wanted value, the row of its equal among the sorted `known` ones, or -1."""
    if not len(known):
        return np.full(len(wanted), -1)
    places = np.searchsorted(known, wanted).clip(max=len(known) - 1)
    return np.where(known[places] == wanted, rows[places], -1)


def recheck(shrinker: Shrinker, store: Store, count: int) -> Verdict:
    """Make `count` images again, one at a time, so that threads cannot be what makes them differ."""
    function = shrinker.user_function
    rows = [row for row in spread(len(store), count) if store.entries["length"][row]]
    try:
        now = {row: shrinker.load(row) for row in rows}
        if all(_holds(store, row, example) for row, example in now.items()):
            return Verdict.SAME
        repeated = itertools.islice(itertools.cycle(rows), REPEATS if function else 0)
        if all(_alike(shrinker.load(row).pixels, now[row].pixels, "raw") for row in repeated):
            return Verdict.STALE
    except Exception as error:  # a cache is of use without its source, and a fault shows when an image is needed
        if function:
            cause = str(error).partition("\n")[0] or type(error).__name__
            report.warn(
                f"{store.folder} is used without being compared with {function}, which failed: {cause}\n"
                "If something that it uses has changed, delete that folder."
            )
        return Verdict.UNKNOWN
    report.warn(
        f"{function} gives other pixels each time, and one draw is frozen in {store.folder}.\n"
        "Take what is random out of it, and move it to `augment` or to your Dataset."
    )
    return Verdict.UNKNOWN


def _count_same(shrinker: Shrinker, store: Store, rows: list[int]) -> tuple[int, int]:
    """How many of the rows the store holds as they are made now, and how many could be compared."""
    same = []
    for row in rows:
        if store.entries["length"][row]:
            with contextlib.suppress(Exception):  # whoever needs the image reports it
                same.append(_holds(store, row, shrinker.load(row)))
    return sum(same), len(same)


def _holds(store: Store, row: int, example: Example, masks: bool = True) -> bool:
    """Whether a record is this example. A damaged one passes, because it is decoded again when it is needed."""
    record = store.read(row)
    if not is_intact(record):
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
