"""The caches that hold these very pixels already: their names, and which of them goes on."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kitlib.base import report
from kitlib.feed.caching import description
from kitlib.feed.caching.comparing import RECHECKED, Stale, Verdict, compare
from kitlib.feed.caching.decoding import PROBES
from kitlib.feed.caching.records import VERSION, Store
from kitlib.feed.caching.shrink import Shrinker, size_name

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
            edited = self._has_released_name(store) and description.read(store.folder).get("fingerprint") not in (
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
