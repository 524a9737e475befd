"""The cache as a plain sequence of arrays, for a Dataset of the user's own."""

import contextlib
import operator
import os
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base import checks, compound
from kitlib.base.compound import Size
from kitlib.base.errors import UserError
from kitlib.feed.dataset import FIRST_RULES, Dataset, Schema
from kitlib.loading.budget import NoRoom
from kitlib.loading.builder import Builder
from kitlib.loading.cache import Cache
from kitlib.loading.reuse import Stale
from kitlib.loading.shrinker import Loaded, Shrinker, rgb, size_name
from kitlib.loading.source import Files, Source
from kitlib.loading.store import Store


class CachedImages(Sequence[np.ndarray]):
    """`images[i]` is a new array: HxWx3 RGB uint8, or what `load` returned, resized. A slice is a list of them."""

    def __init__(self, cache: Cache, images: bool) -> None:
        self._cache, self._images = cache, images

    @property
    def stored(self) -> int:
        """How many images are in the cache. Any others are decoded when they are asked for, to the same pixels."""
        return self._cache.stored

    def __len__(self) -> int:
        return len(self._cache)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"There is no image {row:,} among {len(self):,}.")
        pixels = self._cache.example(row % len(self)).pixels
        return rgb(pixels) if self._images else pixels.copy()

    def __repr__(self) -> str:
        part = "" if self.stored == len(self) else f", {self.stored:,} stored"
        return f"<{len(self):,} cached images at {size_name(self._cache.size)} px, {self._cache.storage}{part}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker opens the files again. It is sent the source only if there is something left to decode."""
        cache, source = self._cache, None
        if self.stored < len(self) or cache.storage == "source":
            with contextlib.suppress(Exception):  # pickle raises many kinds; `_OutOfReach` explains, if it matters
                source = pickle.dumps(cache.data.source)
        return _reopen, (cache.folder, cache.storage, cache.size, len(self), self._images, source)


def cache_images(
    paths: Iterable[Any],
    size: Size,
    folder: Path,
    load: Callable[[Any], Any] | None = None,
    *,
    stop: Callable[[int, int], bool] = lambda done, total: False,
    **builder_options: Any,
) -> CachedImages:
    """Find, finish or build the cache of `paths` in `folder`.

    load: makes an array of each item of `paths`, where those are not image files.
    stop(done, total): asked often. Once it is true the build ends, though not before a cache in `reuse` is copied.
    builder_options: the `disk`, `scratch`, `reuse` and `memory` of `Builder`.
    """
    size = compound.size("size", size)
    folder = Path(checks.path("folder", folder)).absolute()  # workers may have another working directory
    source = _source(paths, load)
    stopping = False

    def tick(done: int, total: int, kept: bool) -> None:
        nonlocal stopping
        if builder.target is None:  # the storage decides the pixels, so it is chosen even when time is up
            return
        stopping = stopping or stop(done, total)
        if stopping and done >= _to_carry(builder):
            raise _Stopped

    builder = _builder(source, size, folder, tick=tick, **builder_options)
    try:
        cache = builder.build()
    except _Stopped:
        cache = builder.so_far()
    except NoRoom as error:  # its advice is about `storage`, which is no argument here
        problem = str(error).partition("\n")[0]
        raise UserError(f"{problem}\nFree some space, or choose a smaller size or another folder.") from None
    return CachedImages(cache, images=load is None)


class _Stopped(Exception):
    pass


def _source(paths: Iterable[Any], load: Callable[[Any], Any] | None) -> Source:
    if isinstance(paths, (str, bytes, os.PathLike)):
        raise UserError(f"paths={paths!r} is a single path.\nGive a list, such as sorted(Path(folder).glob('*.jpg')).")
    if not isinstance(paths, Iterable) or isinstance(paths, (pd.DataFrame, Mapping, set, frozenset)):
        raise UserError(f"paths cannot be a {type(paths).__name__}.\nGive a list, or one column of a table.")
    items = list(paths)
    if not items:
        raise UserError("paths is empty, so there is nothing to cache.\nCheck the folder and the pattern it came from.")
    if load is not None:
        if not callable(load):
            raise UserError(f"load={load!r} cannot be used.\nGive a function from an item of `paths` to an array.")
        return Loaded(items, load)
    for index, item in enumerate(items):
        if not isinstance(item, (str, os.PathLike)):
            raise UserError(f"paths[{index}] is {item!r}, not a path.\nGive image files, or a `load` that reads it.")
    return Files([Path(item).absolute() for item in items])


def _builder(source: Source, size: Size, folder: Path, **options: Any) -> Builder:
    if not isinstance(source, Loaded):
        builder = Builder(_dataset(source), size, folder, **options)
        if builder.found is None:  # other budgets must not change the pixels between sessions
            builder.storage = builder.finder.begun_storage() or builder.storage
        return builder
    while True:
        try:
            return Builder(_dataset(source), size, folder, "raw", **options)
        except Stale:  # that cache may be in use for other data with the same ids, so this one goes beside it
            source.edition += 1


def _to_carry(builder: Builder) -> int:
    """Images that only an earlier session's output holds. This session's output will hide it."""
    found = builder.found
    return len(found) if found is not None and found.folder.parent not in builder.own else 0


def _dataset(source: Source) -> Dataset:
    """The user's Dataset is promised RGB images, or just what `load` gave: that is what the first rules do."""
    return Dataset(pd.DataFrame(index=range(len(source))), source, Schema(None, "id", rules=FIRST_RULES))


def _reopen(folder: Path, storage: str, size: Size, count: int, images: bool, pickled: bytes | None) -> CachedImages:
    source: Source = _OutOfReach(folder, count)
    if pickled is not None:
        with contextlib.suppress(AttributeError, ImportError):  # a notebook's function is known only to its kernel
            source = pickle.loads(pickled)
    store = None if storage == "source" else Store(folder, storage)
    return CachedImages(Cache(Shrinker(_dataset(source), size), store, folder), images)


class _OutOfReach(Source):
    """Stands for the source in a process that has only the cache."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder, self.count = folder, count

    def __len__(self) -> int:
        return self.count

    def fetch(self, index: int) -> bytes:
        raise UserError(
            f"Image {index:,} is missing or damaged in {self.folder}, and a spawned worker cannot make it again.\n"
            "Let kit.cached finish the cache, or read that image once in the main process, or use forked workers."
        )

    def name(self, index: int) -> str:
        return f"image {index:,}"

    def fingerprint(self) -> str:
        return str(self.folder)
