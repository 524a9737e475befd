"""`kit.cached`: the cache as a plain sequence of arrays, for a Dataset of the user's own."""

import contextlib
import dataclasses
import functools
import operator
import os
import pickle
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kitlib.base import checks, ranks, report
from kitlib.base.checks import Location, Size
from kitlib.base.errors import UserError, brief
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.loading.builder import DecodePool, SpanTooNarrow, StoreBuilder
from kitlib.loading.cache import REVISION, Decoder, Form, ImageCache, Store, described_in, size_name
from kitlib.loading.limits import checked_size
from kitlib.loading.pixels import Span, rgb
from kitlib.loading.source import Files, Source
from kitlib.runs.quota import GIB, DiskQuota
from kitlib.session.clock import Clock, open_clock, start_clock

CACHES = "kitlib-cache"
SCRATCH_GB = 55  # what Kaggle allows outside the output folder
AS_RGB = Form(revision=REVISION, as_rgb=True)
NAMES = (str, os.PathLike, tuple)  # items by which an image can be asked for


def cached(
    paths: Iterable[Any],
    size: Size = 256,
    folder: Location = CACHES,
    load: Callable[[Any], np.ndarray] | None = None,
    *,
    hours: float = 9.0,
) -> "CachedImages":
    """Decode and shrink each image once. `images[i]` is then an RGB array, height x width x 3, in any worker.

    paths: the image files, in the order of your table.
    size: the shorter side in pixels, or (height, width).
    folder: where the cache is kept. On Kaggle, one among the inputs is copied rather than built again.
    load: for what is not an image file: a function from an item of `paths` to an array.
    hours: this session's time limit; inside a `kit.Session`, that one's. At the limit the work so far is kept, and
        the other images are decoded when they are asked for.

    Example: images = kit.cached(table["path"], size=256, folder="cache")
    """
    host, folder = current_host(), Path(checks.path("folder", folder)).expanduser().absolute()
    clock = open_clock.get() or start_clock(host, min(checks.number("hours", hours, 1e-9), host.hours))

    size, items = checked_size("size", size), _checked_items(paths, load)
    budgets: dict[str, Any] = {"reuse": host.caches()}
    folders = [folder, *host.caches()]
    if host.keeps(folder):  # checkpoints push a cache out of the output when they need its room
        budgets["disk"] = int(max(DiskQuota(host, host.output_gb).free(), 0))
        budgets["scratch"] = host.scratch() / CACHES, SCRATCH_GB * GIB
        folders.append(host.scratch() / CACHES)
    if load is None:
        decoder = _on_one_scale(Decoder(Files([Path(item).absolute() for item in items]), size, AS_RGB), folders)
    else:
        from kitlib.loading.fingerprint import Loaded  # it brings pandas

        decoder = Decoder(Loaded(items, load), size, AS_RGB)
    cache = _build(decoder, folder, folders, clock, budgets)
    if cache.form.span:
        low, high, _ = cache.form.span
        report.say(f"Values from {low:,} to {high:,} become 0 to 255, in all files of more than 8 bits.")
        _require_one_scale(cache.form.span, folder, folders, host.scoring)

    images = CachedImages(cache, items)
    note = folder / "kitlib-unfinished" / status.OF_SESSION  # so that rehearse and relay see the progress
    if images.stored < len(images):
        report.say(f"Caching paused at {images.stored:,} of {len(images):,} images. The next session goes on with it.")
        if host.output and ranks.is_first():
            status.note(note, progress=f"{images.stored} images cached")
    elif ranks.is_first():
        shutil.rmtree(note.parent, ignore_errors=True)
    return images


def _checked_items(paths: Iterable[Any], load: Callable[[Any], Any] | None) -> list[Any]:
    wrong = (str, bytes, os.PathLike, Mapping, set, frozenset)
    is_list = isinstance(paths, Iterable) and not isinstance(paths, wrong) and not hasattr(paths, "columns")
    items = list(paths) if is_list else []
    if not items:
        raise UserError(f"paths={brief(paths)} lists no images.\nGive a list of files, or one column of a table.")
    if load is not None and not callable(load):
        raise UserError(f"load={load!r} cannot be used.\nGive a function from an item of `paths` to an array.")
    for index, item in enumerate(items):
        if load is None and not isinstance(item, (str, os.PathLike)):
            raise UserError(f"paths[{index}] is {item!r}, not a path.\nGive image files, or a `load` that reads it.")
    return items


def _on_one_scale(decoder: Decoder, folders: list[Path]) -> Decoder:
    """With one span for any files that are deeper than 8 bits. Files that have been cached before keep theirs."""
    alike = [cache for cache in described_in(folders) if cache.form.as_rgb and cache.form.revision == REVISION]
    known = [cache.form.span for cache in alike if cache.fingerprint == decoder.fingerprint(cache.form)]
    if known:
        return _scaled(decoder, known)
    DecodePool().probe(decoder)
    span = Span.covering(probe.span for probe in decoder.probes.values())
    return decoder if span is None else _scaled(decoder, [span, *_spans_beside(span, folders)])


def _scaled(decoder: Decoder, spans: Iterable[Span | None]) -> Decoder:
    return decoder.with_form(dataclasses.replace(AS_RGB, span=Span.covering(spans)))


def _spans_beside(span: Span, folders: list[Path]) -> list[Span]:
    """Training and test images are often cached by two calls, and a model must see both on one scale."""
    forms = [cache.form for cache in described_in(folders)]
    return [form.span for form in forms if form.as_rgb and form.span and form.span.floats == span.floats]


def _require_one_scale(span: Span, folder: Path, folders: list[Path], scoring: bool) -> None:
    """An attached cache cannot be deleted, and nobody can be asked while a submission is scored."""
    others = set(_spans_beside(span, folders)) - {span}
    for other in described_in(folders):
        if not (other.form.as_rgb and other.form.span in others):
            continue
        problem = f"The images in {other.folder} have another scale than these."
        if other.folder.parent == folder and not scoring:
            raise UserError(
                f"{problem}\nIf one model sees both, delete that folder and give all the paths to one kit.cached. "
                "If not, give these another `folder`."
            )
        report.warn(f"{problem} If one model sees both, cache them in one call.")


class _Stopped(Exception):
    """Time is up, or the user interrupted. What is stored so far is kept."""


def _build(decoder: Decoder, folder: Path, folders: list[Path], clock: Clock, budgets: Any) -> ImageCache:
    stopping = False

    def tick(done: int, total: int, kept: bool) -> None:
        nonlocal stopping
        if builder.target is None:  # the storage decides the pixels, so it is chosen even when time is up
            return
        stopping = stopping or clock.interrupted or clock.left() <= 0
        # Images that only an earlier session's output holds are copied first, because this session's will hide it.
        to_carry = len(builder.found) if builder.found and builder.found.folder.parent not in builder.free else 0
        if stopping and done >= to_carry:
            raise _Stopped

    builder = StoreBuilder(decoder, folder, storage="raw" if decoder.source.loads else "auto", tick=tick, **budgets)
    builder.follow_released_cache()
    try:
        return ImageCache(builder.decoder, builder.build_store())
    except _Stopped:
        assert builder.target is not None
        return ImageCache(builder.decoder, Store(builder.target.folder, builder.target.storage))
    except SpanTooNarrow as error:
        assert builder.target is not None
        shutil.rmtree(builder.target.folder, ignore_errors=True)
        (needed,) = error.args
        wider = _scaled(decoder, [needed, *_spans_beside(needed, folders)])
        return _build(wider, folder, folders, clock, budgets)


class CachedImages(Sequence[np.ndarray]):
    """`images[i]` is a new array: HxWx3 RGB uint8, or what `load` returned, resized. A slice is a list of them.

    `images[path]` is the image of that path, or of any other item of `paths` that is not a whole number.
    """

    def __init__(self, cache: ImageCache, items: Sequence[Any]) -> None:
        self._cache, self._loads = cache, cache.decoder.source.loads
        self._working_folder = os.getcwd()  # a worker, or a later cell, may have another
        self._names = {row: item for row, item in enumerate(items) if isinstance(item, NAMES)}

    @property
    def stored(self) -> int:
        """How many images are in the cache. Any others are decoded when they are asked for, to the same pixels."""
        return len(self) if self._cache.storage == "source" else len(self._cache.store or ())

    def __len__(self) -> int:
        return len(self._cache)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = self._rows.get(self._address(index)) if isinstance(index, NAMES) else operator.index(index)
        if row is None:
            raise KeyError(f"{brief(index)} is not among the {len(self):,} paths that kit.cached was given.")
        if not -len(self) <= row < len(self):
            raise IndexError(f"There is no image {row:,} among {len(self):,}.")
        pixels = self._cache.example(row % len(self)).pixels
        return pixels.copy() if self._loads else rgb(pixels)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, NAMES) and self._address(name) in self._rows

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {self._address(name): row for row, name in self._names.items()}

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
                source = pickle.dumps(cache.decoder.source)
        how = str(cache.folder), cache.storage, cache.size, cache.form.stored(), len(self), source
        return {"_cache": how, "_loads": self._loads, "_working_folder": self._working_folder, "_names": self._names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        folder, storage, size, form, count, pickled = state["_cache"]
        source: Source = _OutOfReach(folder, count)
        if pickled is not None:
            with contextlib.suppress(AttributeError, ImportError):  # a notebook's function is known only to its kernel
                source = pickle.loads(pickled)
        self._cache = ImageCache(Decoder(source, size, Form(**form)), Store(Path(folder), storage))


class _OutOfReach(Files):
    """Stands for the source in a process that has only the cache."""

    def __init__(self, folder: str, count: int) -> None:
        super().__init__([folder] * count)

    def fetch(self, index: int) -> bytes:
        raise UserError(
            f"Image {index:,} is missing or damaged in {self.paths[0]}, and a spawned worker cannot make it again.\n"
            "Let kit.cached finish the cache, or read that image once in the main process, or use forked workers."
        )
