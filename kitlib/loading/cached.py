"""The cache as a plain sequence of arrays, for a Dataset of the user's own."""

import contextlib
import dataclasses
import functools
import operator
import os
import pickle
import reprlib
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base import checks, machine, report
from kitlib.base.checks import Size
from kitlib.base.errors import UserError, brief
from kitlib.loading.budget import NoRoom
from kitlib.loading.builder import Brighter, Builder
from kitlib.loading.cache import Cache
from kitlib.loading.fingerprint import Items, identify
from kitlib.loading.form import REVISION, Form
from kitlib.loading.pixels import Span
from kitlib.loading.shrinker import Shrinker, rgb, size_name
from kitlib.loading.source import Files, Masks, Source, digest
from kitlib.loading.store import Store, described_in
from kitlib.loading.survey import Decoder, Survey, known_forms, on_scale

AS_RGB = Form(revision=REVISION, as_rgb=True)


class CachedImages(Sequence[np.ndarray]):
    """`images[i]` is a new array: HxWx3 RGB uint8, or what `load` returned, resized. A slice is a list of them.

    `images[path]` is the image of that path, or of any other item of `paths` that is not a whole number.
    """

    def __init__(self, cache: Cache, items: Sequence[Any], loads: bool) -> None:
        self._cache, self._loads = cache, loads
        self._working_folder = os.getcwd()  # a worker, or a later cell, may have another
        self._names = [item if isinstance(item, (str, os.PathLike, tuple)) else None for item in items]
        if not any(self._names):
            self._names = []

    @property
    def stored(self) -> int:
        """How many images are in the cache. Any others are decoded when they are asked for, to the same pixels."""
        return self._cache.stored

    def __len__(self) -> int:
        return len(self._cache)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = self._row_of(index) if isinstance(index, (str, os.PathLike, tuple)) else operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"There is no image {row:,} among {len(self):,}.")
        pixels = self._cache.example(row % len(self)).pixels
        return pixels.copy() if self._loads else rgb(pixels)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, (str, os.PathLike, tuple)) and self._address(name) in self._rows

    def _row_of(self, name: Any) -> int:
        row = self._rows.get(self._address(name))
        if row is None:
            raise KeyError(f"{brief(name)} is not among the {len(self):,} paths that kit.cached was given.")
        return row

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {self._address(name): row for row, name in enumerate(self._names) if name is not None}

    def _address(self, name: Any) -> str:
        """The same for a Path and its text, and for the relative and the absolute path of a file."""
        if isinstance(name, tuple):
            return repr([str(part) for part in name])
        return os.path.normpath(os.path.join(self._working_folder, name))

    def __repr__(self) -> str:
        part = "" if self.stored == len(self) else f", {self.stored:,} stored"
        return f"<{len(self):,} cached images at {size_name(self._cache.size)} px, {self._cache.storage}{part}>"

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker opens the files again. It is sent the source only if there is something left to decode."""
        cache, source = self._cache, None
        if self.stored < len(self) or cache.storage == "source":
            with contextlib.suppress(Exception):  # pickle raises many kinds; `_OutOfReach` explains, if it matters
                source = pickle.dumps(cache.data.source)
        how = str(cache.folder), cache.storage, cache.rows_of_store, cache.size, cache.form.stored(), len(self), source
        return {"_cache": how, "_loads": self._loads, "_working_folder": self._working_folder, "_names": self._names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        folder, storage, rows, size, form, count, pickled = state["_cache"]
        source: Source = _OutOfReach(folder, count)
        if pickled is not None:
            with contextlib.suppress(AttributeError, ImportError):  # a notebook's function is known only to its kernel
                source = pickle.loads(pickled)
        store = None if storage == "source" else Store(Path(folder), storage)
        if store is not None and rows is not None:
            store = store.take(rows)
        self._cache = Cache(Shrinker(_Images(source), size, form=Form(**form)), store, Path(folder))


def cache_images(
    paths: Iterable[Any],
    size: Size,
    folder: Path,
    load: Callable[[Any], Any] | None = None,
    *,
    stop: Callable[[int, int], bool] = lambda done, total: False,
    **options: Any,
) -> CachedImages:
    """Find, finish or build the cache of `paths` in `folder`.

    load: makes an array of each item of `paths`, where those are not image files.
    stop(done, total): asked often. Once it is true the build ends, though not before a cache in `reuse` is copied.
    options: the `disk`, `scratch`, `reuse` and `memory` of `Builder`.
    """
    size = checks.size("size", size)
    folder = Path(checks.path("folder", folder)).absolute()  # workers may have another working directory
    items = _checked_items(paths, load)
    data = _Images(Files([Path(item).absolute() for item in items]) if load is None else Loaded(items, load))
    scratch = options.get("scratch")
    folders = [folder, *options.get("reuse", ()), *([scratch[0]] if scratch else [])]
    surveyed = _survey(Shrinker(data, size, form=AS_RGB), folders) if load is None else Survey(AS_RGB, {})
    while True:
        try:
            cache = _build(data, size, folder, surveyed, stop, options)
            break
        except Brighter as brighter:
            surveyed = Survey(dataclasses.replace(AS_RGB, span=_shared(brighter.span, folders)), {})
    if cache.form.span:
        _tell_scale(cache.form.span, folders)
    return CachedImages(cache, items, loads=load is not None)


def _checked_items(paths: Iterable[Any], load: Callable[[Any], Any] | None) -> list[Any]:
    if isinstance(paths, (str, bytes, os.PathLike)):
        raise UserError(f"paths={paths!r} is a single path.\nGive a list, such as sorted(Path(folder).glob('*.jpg')).")
    if not isinstance(paths, Iterable) or isinstance(paths, (pd.DataFrame, Mapping, set, frozenset)):
        raise UserError(f"paths cannot be a {type(paths).__name__}.\nGive a list, or one column of a table.")
    items = list(paths)
    if not items:
        raise UserError("paths is empty, so there is nothing to cache.\nCheck the folder and the pattern it came from.")
    if load is not None and not callable(load):
        raise UserError(f"load={load!r} cannot be used.\nGive a function from an item of `paths` to an array.")
    for index, item in enumerate(items):
        if load is None and not isinstance(item, (str, os.PathLike)):
            raise UserError(f"paths[{index}] is {item!r}, not a path.\nGive image files, or a `load` that reads it.")
    return items


def _survey(shrinker: Shrinker, folders: list[Path]) -> Survey:
    """The one scale of any files that are deeper than 8 bits. Files that have been cached before keep theirs."""
    known = [form.span for form in known_forms(shrinker, folders) if form.as_rgb]
    if known:
        return Survey(dataclasses.replace(AS_RGB, span=Span.covering(known)), {})
    probes, _ = Decoder(shrinker, machine.cores()).probe()
    span = Span.covering(probe.span for probe in probes.values())
    span = span and _shared(span, folders)
    return Survey(dataclasses.replace(AS_RGB, span=span), on_scale(probes, span))


def _spans_beside(span: Span, folders: list[Path]) -> list[Span]:
    forms = [cache.form for cache in described_in(folders)]
    return [form.span for form in forms if form.as_rgb and form.span and form.span.floats == span.floats]


def _shared(span: Span, folders: list[Path]) -> Span | None:
    """Training and test images are often cached by two calls, and a model must see both on one scale."""
    return Span.covering([span, *_spans_beside(span, folders)])


def _tell_scale(span: Span, folders: list[Path]) -> None:
    report.say(f"Values from {span} become 0 to 255, in all files of more than 8 bits.")
    others = sorted(set(_spans_beside(span, folders)) - {span})
    if others:
        report.warn(
            f"Other images in {folders[0]} are scaled from {others[0]}.\n"
            "If one model sees both, give all their paths to one call of kit.cached, and use images[path]."
        )


class _Stopped(Exception):
    pass


def _build(
    data: "_Images", size: Size, folder: Path, surveyed: Survey, stop: Callable[[int, int], bool], options: Any
) -> Cache:
    stopping = False

    def tick(done: int, total: int, kept: bool) -> None:
        nonlocal stopping
        if builder.target is None:  # the storage decides the pixels, so it is chosen even when time is up
            return
        stopping = stopping or stop(done, total)
        # Images that only an earlier session's output holds are copied first, because this session's will hide it.
        found = builder.found
        to_carry = len(found) if found is not None and found.folder.parent not in builder.own else 0
        if stopping and done >= to_carry:
            raise _Stopped

    storage = "raw" if data.source.loads else "auto"
    builder = Builder(data, size, folder, storage, tick=tick, surveyed=surveyed, pinned=False, **options)
    if builder.found is None:  # other budgets must not change the pixels between sessions
        builder.storage = builder.finder.begun_storage() or storage
    try:
        return builder.build()
    except _Stopped:
        return builder.so_far()
    except NoRoom as error:  # its advice is about `storage`, which is no argument here
        problem = str(error).partition("\n")[0]
        raise UserError(f"{problem}\nFree some space, or choose a smaller size or another folder.") from None


@dataclasses.dataclass
class _Images:
    """Data without labels."""

    source: Source
    masks: Masks | None = None
    missing: str | None = None
    targets: Any = None
    ids: Any = None

    def __len__(self) -> int:
        return len(self.source)


class Loaded(Source):
    """`load` reads and decodes in one, so it is called where images are decoded, and there is nothing to fetch."""

    seekable, loads = False, True

    def __init__(self, items: list[Any], load: Callable[[Any], Any]) -> None:
        self.items, self.function = items, identify(load)
        self._described = Items(items)
        self._fingerprint = digest("load", self.function.identity, self._described.fingerprint())

    def __len__(self) -> int:
        return len(self.items)

    def fetch(self, index: int) -> bytes:
        return b""

    def name(self, index: int) -> str:
        item = self.items[index]
        item = item.item() if isinstance(item, np.generic) else item
        shown = repr(os.fspath(item)[-200:]) if isinstance(item, (str, os.PathLike)) else reprlib.repr(item)
        return f"{shown} (item {index})"

    def fingerprint(self) -> str:
        return self._fingerprint

    def stamps(self) -> np.ndarray:
        return self._described.stamps(self.function)

    def load(self, index: int) -> np.ndarray:
        try:
            result = self.function(self.items[index])
            values = np.asarray(result)
        except Exception as error:
            raise UserError(
                f"load failed on {self.name(index)}{_place(error)}: {type(error).__name__}: {error}\n"
                "Call it on that item to see why, then mend it or leave the item out."
            ) from error
        if result is None:
            raise UserError(f"load returned None for {self.name(index)}.\nReturn an array. Can that item be read?")
        return values


def _place(error: Exception) -> str:
    """The line of `load` that raised. Errors are gathered from threads, and lose their tracebacks on the way."""
    here = os.path.dirname(__file__)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.dirname(frame.filename) != here]
    return f", at line {frames[0].lineno} of {os.path.basename(frames[0].filename)}" if frames else ""


class _OutOfReach(Source):
    """Stands for the source in a process that has only the cache."""

    def __init__(self, folder: str, count: int) -> None:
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
        return self.folder
