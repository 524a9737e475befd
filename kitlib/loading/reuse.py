"""Whether the user's function still gives the pixels that a cache holds."""

import enum
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kitlib.base import report
from kitlib.base.errors import UserError
from kitlib.loading.shrinker import Shrinker, size_name
from kitlib.loading.source import spread
from kitlib.loading.store import VERSION, Store, is_intact, pack, read_description, unpack
from kitlib.loading.survey import PROBES

RECHECKED = 8  # images on which `preprocess` or `load` is run again, to compare with a cache
REPEATS = 48  # further calls in which chance may show itself, before a cache is called stale
# The mean and the largest difference in grey levels that another OpenCV's rounding explains. JPEG magnifies it.
ROUNDING = {"raw": (0.5, 16), "jpeg": (1.0, 40)}


class Stale(UserError):
    """A cache holds other pixels than its function gives, and stands where the new one would."""


class Verdict(enum.Enum):
    SAME = enum.auto()
    STALE = enum.auto()
    UNKNOWN = enum.auto()  # the function is random or fails, or threads raced; the user has been warned


def compare(shrinker: Shrinker, store: Store, count: int, raced: bool = False) -> Verdict:
    """Look at `count` rows, one at a time, so that threads cannot be what makes them differ.

    raced: threads may have spoiled some rows as they were stored. Any row that is the same then speaks for the cache.
    """

    def fresh(row: int) -> np.ndarray:
        return unpack(pack(shrinker.load(row), store.storage)).pixels

    records = {row: store.read(row) for row in spread(len(store), count)}
    held = {row: unpack(record).pixels for row, record in records.items() if record.payload and is_intact(record)}
    try:
        now = {row: fresh(row) for row in held}
        spoiled = sum(not _alike(now[row], held[row], store.storage) for row in held)
        if not spoiled:
            return Verdict.SAME
        if raced and any(np.array_equal(now[row], held[row]) for row in held):
            report.warn(
                f"{spoiled} of {len(held)} images in {store.folder} are not what preprocess gives: an earlier kitlib "
                "let threads share its OpenCV object.\nThe cache is used, so that a paused run goes on unchanged. "
                "Delete or detach that folder to get sound images."
            )
            return Verdict.UNKNOWN
        repeated = itertools.islice(itertools.cycle(now), REPEATS)
        if all(_alike(fresh(row), now[row], store.storage) for row in repeated):
            return Verdict.STALE
    except Exception as error:  # a cache is of use without its source, and a fault shows when an image is needed
        cause = str(error).partition("\n")[0] or type(error).__name__
        report.warn(
            f"{store.folder} is used without being compared with {shrinker.user_function}, which failed: {cause}\n"
            "If something that it uses has changed, delete that folder."
        )
        return Verdict.UNKNOWN
    report.warn(
        f"{shrinker.user_function} gives other pixels each time, and one draw is frozen in {store.folder}.\n"
        "Take what is random out of it, and move it to `augment` or to your Dataset."
    )
    return Verdict.UNKNOWN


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


STORED = ("raw", "jpeg")


class Finder:
    """Looks in the `own` folders, which may be written to, and in those to `reuse`. See `Builder` for the rest."""

    def __init__(self, shrinker: Shrinker, storage: str, own: list[Path], reuse: list[Path], verify: bool) -> None:
        self.shrinker, self._asked, self.own, self.reuse, self.verify = shrinker, storage, own, reuse, verify
        self.found = self._furthest()

    def begun_storage(self) -> str | None:
        """The storage that an earlier build chose, also if it has stored nothing."""
        places = ((parent, kind) for parent in (*self.own, *self.reuse) for kind in (*STORED, "source"))
        return next((kind for parent, kind in places if (parent / self.name(kind) / "cache.json").exists()), None)

    def name(self, storage: str, fingerprint: str | None = None) -> str:
        digest = hashlib.sha256(f"{VERSION} {fingerprint or self.shrinker.fingerprint}".encode()).hexdigest()
        return f"{size_name(self.shrinker.size)}-{storage}-{digest[:16]}"

    def folder(self, parent: Path, storage: str) -> Path:
        """A cache goes on under the name that it has, unless other pixels stand there."""
        if self.found is not None and self._has_released_name(self.found):
            there = Store(parent / self.found.folder.name, storage)
            if np.array_equal(there.entries, self.found.entries[: len(there)]):
                return there.folder
        return parent / self.name(storage)

    def _furthest(self) -> Store | None:
        """The matching cache that has got furthest. Among equals, one that need not be copied."""
        own = list(self._stores(self.own))
        # Each of these may be added to, so a stale one is refused even where another cache has got further.
        current = [store for store in own if not self._has_released_name(store) and self._is_current(store)]
        stores = sorted([*own, *self._stores(self.reuse)], key=len, reverse=True)
        return next((store for store in stores if store in current or self._is_current(store)), None)

    def _has_released_name(self, store: Store) -> bool:
        return store.folder.name != self.name(store.storage)

    def _stores(self, parents: Sequence[Path]) -> Iterator[Store]:
        kinds = [kind for kind in STORED if self._asked in ("auto", kind)]
        fingerprints = dict.fromkeys(self.shrinker.fingerprints(self.shrinker.form))
        for fingerprint, parent, kind in itertools.product(fingerprints, parents, kinds):
            store = Store(parent / self.name(kind, fingerprint), kind)
            # Once opened, a cache with a released name records today's fingerprint, which sees every later edit.
            edited = self._has_released_name(store) and read_description(store.folder).get("fingerprint") not in (
                None,
                *fingerprints,
            )
            if len(store) and not edited:
                yield store

    def _is_current(self, store: Store) -> bool:
        """No fingerprint sees all that the user's function depends on. The pixels show the rest."""
        function = self.shrinker.user_function
        if function is None or not self.verify:
            return True
        released = self._has_released_name(store)
        # kitlib 0.1.0 let threads share an OpenCV object, which spoiled some images. Its paused runs must go on.
        raced = released and getattr(self.shrinker.preprocess, "exclusive", False)
        if compare(self.shrinker, store, PROBES if released else RECHECKED, raced) is not Verdict.STALE:
            return True
        problem = f"{function} no longer gives the pixels that {store.folder} holds"
        if store.folder.parent in self.own and not released:  # a new cache would need this very folder
            raise Stale(
                f"{problem}: something that it uses has changed.\n"
                "Undo that change, or delete that folder and the cache is built again."
            )
        report.say(f"{problem}, so that cache is not used.")
        return False
