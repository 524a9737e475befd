"""`kit.prepare`: the cache of a data set. To `kit.cached` it adds masks, `preprocess`, any channels and skipping."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kitlib.base import checks, files, machine, report, threads
from kitlib.base.checks import Location, Size, pair
from kitlib.base.errors import UserError
from kitlib.loading.bands import WHITES, ChannelStats, compact, storable, values
from kitlib.loading.builder import STORED, DecodePool, StoreBuilder
from kitlib.loading.cache import (
    FIRST_FORM,
    FIRST_REVISION,
    PHOTOGRAPHS,
    REVISION,
    Decoder,
    Example,
    Fetched,
    Form,
    ImageCache,
    Shrunk,
    Store,
    described_in,
    size_name,
)
from kitlib.loading.fingerprint import Identified, identify
from kitlib.loading.limits import MAX_CHANNELS, MAX_SLICES, Unreadable, cause, checked_size, reading
from kitlib.loading.pixels import Span, grey_if_colourless, rgb, shrink_values
from kitlib.loading.source import random_key, shuffled

Preprocess = Callable[[np.ndarray], np.ndarray]
Data = Any  # what `kit.read` returns, from a layer above: it has a `source`, `masks`, `missing`, `targets` and `ids`

STORAGES = ("auto", *STORED, "source")
UNSETTLED = Form(channels=0, revision=REVISION)  # for looking at rows as they are found
MOST_CHOSEN_SLICES = 32  # where depths differ. A model's memory grows with the slices, so more must be asked for
LEVEL_ROWS = 256  # that channel statistics are fitted on, at most
FEWEST_MIXED, MOST_MIXED = 64, 1024  # blocks whose images are shuffled together, where data exceeds memory
BLOCK_BYTES = 1 << 20  # long enough for a disk to stream
CHECKED, CHECKED_VERSION = "checked.json", 1  # which images have been tried, where there is no cache


def prepare(
    data: Data,
    size: Size = 256,
    folder: Location | None = None,
    *,
    storage: str = "auto",
    preprocess: Preprocess | None = None,
    workers: int | None = None,
    memory: int | None = None,
) -> "Cache":
    """Decode and shrink every image once, for a `kit.Loader`. Calling it again finds or finishes that work.

    data: what `kit.read` returned.
    size: the shorter side in pixels, or (height, width).
    folder: gets the cache as a subfolder; by default runs/cache.
    storage: "auto", "raw", "jpeg" (for 8-bit photographs), or "source" to read in place.
    preprocess: a function of an HxWx3 RGB image (or of HxWxC, for other bands), run once before the final shrink.
    workers: decoding threads; by default one for each core.
    memory: bytes that the cache may keep in memory.

    Example: cache = kit.prepare(kit.read("images"), size=256, folder="cache")
    """
    if not hasattr(data, "source") or not len(data):
        raise UserError("A cache is made from a data set that has images.\nCall kit.read(...) first.")
    memory = None if memory is None else int(checks.number("memory", memory))
    folder = Path(checks.path("folder", folder or "runs/cache"))
    storage = checks.choice("storage", storage, STORAGES)
    workers = None if workers is None else checks.whole("workers", workers)
    shrinker = survey(data, checked_size("size", size), preprocess, [folder], workers)
    builder = Builder(shrinker, folder, storage=storage, workers=workers, memory=memory)
    builder.follow_released_cache()
    return builder.build()


def stream(data: Data, size: Size, preprocess: Preprocess | None = None, slices: int | None = None) -> "Cache":
    """The pixels of a raw cache, decoded on demand. For data that is seen once."""
    return Cache(survey(data, checks.size("size", size), preprocess, slices=slices))


def stored_size_for(size: Size) -> Size:
    """A seventh more than the model's input, which leaves room to crop."""
    height, width = (math.ceil(side * 8 / 7) for side in pair(size))
    return height if isinstance(size, int) else (height, width)


class Shrinker(Decoder):
    """Brings every row to one form. Training and prediction both get their pixels here, so they cannot differ.

    form: None for a run of kitlib 0.1.0, which stored none.
    """

    def __init__(self, data: Data, size: Size, preprocess: Preprocess | None = None, form: Form | None = None) -> None:
        super().__init__(data.source, size, form or FIRST_FORM)
        if preprocess is not None and (not callable(preprocess) or hasattr(preprocess, "set_random_state")):
            raise UserError(
                f"preprocess cannot be of the type {type(preprocess).__name__}.\n"
                "Give a function from an image to an image. Random changes belong in `augment`."
            )
        self.data, self.masks, self.missing = data, data.masks, data.missing
        if preprocess is not None:
            self.preprocess = preprocess if isinstance(preprocess, Identified) else identify(preprocess)

    @property
    def decoded_size(self) -> Size:
        """`preprocess` may crop, and what is left must still cover the stored size."""
        if not self.preprocess:
            return self.size
        return 2 * self.size if isinstance(self.size, int) else (2 * self.size[0], 2 * self.size[1])

    def fetch(self, row: int) -> Fetched:
        return Fetched(self.source, row, self.decoded_size)

    def shrink(self, row: int, fetched: Fetched | None = None) -> Shrunk:
        fetched = fetched or self.fetch(row)
        name, loaded = fetched.name, fetched.loaded()
        if loaded is None:
            with reading():
                pixels, original, span = self._decoded(fetched)
        else:
            pixels = _as_image(loaded, name, "load")
            original, span = (pixels.shape[-3], pixels.shape[-2]), None
        if self.preprocess:
            pixels = self._preprocessed(pixels, name)
        pixels = grey_if_colourless(shrink_values(compact(pixels, name), self.size))
        masks = self.masks_of(row, original, np.atleast_3d(pixels).shape[-3:-1])
        return self.conformed(row, Shrunk(Example(pixels, masks), original, span))

    def conformed(self, row: int, shrunk: Shrunk) -> Shrunk:
        """With the form's number of slices. A row that would not fit into a batch of the others is refused."""
        form, (pixels, masks) = self.form, shrunk.example
        if form.as_rgb or form is UNSETTLED:
            return shrunk
        if not form.admits(Form.of(pixels)):
            raise Unreadable(
                f"{self.source.name(row)} is {Form.of(pixels)}, but {form.like} is {form}.\n"
                "Give all rows the same channels and type of values, in their files or in a kit.Competition's `load`."
            )
        return shrunk._replace(example=Example(with_depth(pixels, form.slices), masks)) if form.slices else shrunk

    def _decoded(self, fetched: Fetched) -> tuple[np.ndarray, tuple[int, int], Span | None]:
        """Grey and colour come to 8 bits for `preprocess`, and so does a stray file among photographs."""
        form = self.form
        if form.as_rgb:
            return self._in_eight_bits(fetched)
        keep_alpha, skip_padding = form.channels in (2, 4), form.revision != FIRST_REVISION
        pixels, original = fetched.decoded(values, keep_alpha, skip_padding)
        found = Form.of(pixels)
        if found == PHOTOGRAPHS and form.white:  # a stray one among 16-bit files gets their scale
            pixels = pixels.mean(axis=2, keepdims=True) if form.channels == 1 else pixels
            return np.rint(pixels * (form.white / 255)).astype(np.uint16), original, None
        if found == PHOTOGRAPHS:
            return pixels, original, None
        if (self.preprocess and found.plain) or (form == PHOTOGRAPHS and found.channels <= 4 and not found.slices):
            pixels, _, span = self._in_eight_bits(fetched, pixels)
            return pixels, original, span
        return pixels, original, Span.of(pixels) if form is UNSETTLED and found.plain else None

    def _preprocessed(self, pixels: np.ndarray, name: str) -> np.ndarray:
        if pixels.ndim == 4:
            slices = [self._preprocessed(image, name) for image in pixels]
            if len({image.shape for image in slices}) > 1:
                raise UserError(f"{name}: preprocess gave its slices different shapes.\nCrop a stack whole, in `load`.")
            return np.stack(slices)
        photograph = Form.of(pixels) == PHOTOGRAPHS
        try:  # on a copy, which it may change
            result = np.atleast_3d(self.preprocess(rgb(pixels) if photograph else pixels.copy()))
        except Exception as error:
            error.add_note(f"preprocess raised this on {name}")
            raise
        if photograph and (result.dtype != np.uint8 or result.shape[2:] not in ((1,), (3,)) or not result.size):
            raise UserError(
                f"{name}: preprocess returned {result.dtype} of shape {result.shape}.\n"
                "Return a uint8 array, HxWx3 or HxW, that is not empty."
            )
        if self.masks is not None and result.shape[:2] != pixels.shape[:2]:
            raise UserError(
                f"{name}: preprocess changed the image's shape, so its mask would no longer fit.\n"
                "In segmentation, change only the colours."
            )
        return np.ascontiguousarray(result) if photograph else _as_image(result, name, "preprocess")


def shrink_for_all(shrinkers: Sequence[Shrinker], row: int) -> list[Shrunk]:
    """For shrinkers of one source: the row is read once, and decoded once at a scale that is enough for each."""
    heights, widths = zip(*(pair(shrinker.size) for shrinker in shrinkers), strict=True)
    fetched, results = shrinkers[0].fetch(row), []
    for shrinker in shrinkers:
        # `preprocess` may count in pixels, so it must see the scale that it saw in training.
        fetched.size = pair(shrinker.decoded_size) if shrinker.preprocess else (max(heights), max(widths))
        results.append(shrinker.shrink(row, fetched))
    return results


def _as_image(array: np.ndarray, name: str, function: str) -> np.ndarray:
    """A copy as HxWxC or NxHxWxC, of what the user's `function` returned. That may fill the same buffer again."""
    is_image = array.dtype.kind in "buif" and array.ndim in (2, 3, 4) and array.size
    if not is_image or np.atleast_3d(array).shape[-1] > MAX_CHANNELS or (array.ndim == 4 and len(array) > MAX_SLICES):
        raise UserError(
            f"{function} returned {array.dtype} of shape {array.shape} for {name}.\n"
            f"Return numbers as HxW, HxWxC or a stack NxHxWxC, with 1 to {MAX_CHANNELS} channels last. From planes "
            "that come first, np.moveaxis(planes, 0, -1) makes channels, and planes[..., None] makes a stack."
        )
    return storable(np.atleast_3d(array).copy())


def with_depth(stack: np.ndarray, slices: int) -> np.ndarray:
    """Evenly spaced slices, in their order. Those of a shallower stack repeat."""
    return stack if len(stack) == slices else stack[(2 * np.arange(slices) + 1) * len(stack) // (2 * slices)]


def survey(
    data: Data,
    size: Size,
    preprocess: Preprocess | None = None,
    folders: Sequence[Path] = (),
    workers: int | None = None,
    slices: int | None = None,
) -> Shrinker:
    """A shrinker with the form that a few rows from all over the data agree on.

    folders: a cache of this data in one of them knows the answer. slices: the depth that stacks are brought to.
    """
    looking = Shrinker(data, size, preprocess, UNSETTLED)
    for cache in described_in(folders):
        # A depth may have been asked for, and so says nothing of the data.
        was_surveyed = cache.form.revision == REVISION and not cache.form.as_rgb and not cache.form.slices
        if was_surveyed and cache.fingerprint == looking.fingerprint(cache.form):
            return looking.with_form(cache.form)

    DecodePool(workers).probe(looking)  # whoever needs a row that fails here will report it
    forms = {row: Form.of(probe.example.pixels) for row, probe in looking.probes.items()}
    form = dataclasses.replace(_agreed(list(forms.values()), slices, data.source.loads), revision=REVISION)
    fitting = {row: probe for row, probe in looking.probes.items() if form.admits(forms[row])}
    if fitting:
        form = dataclasses.replace(form, like=data.source.name(min(fitting)))
    if form == PHOTOGRAPHS:
        form = dataclasses.replace(form, span=Span.covering(probe.span for probe in looking.probes.values()))
        fitting = {row: probe for row, probe in fitting.items() if probe.span in (None, form.span)}
    elif form.plain and not data.source.loads:
        images = [probe.example.pixels for probe in fitting.values()]
        if all(pixels.dtype == np.uint16 for pixels in images):
            brightest = max(pixels.max() for pixels in images)
            form = dataclasses.replace(form, white=next(white for white in WHITES[1:] if brightest <= white))
    shrinker = looking.with_form(form)
    shrinker.probes = {row: shrinker.conformed(row, probe) for row, probe in fitting.items()}
    return shrinker


def _agreed(forms: list[Form], slices: int | None, loaded: bool) -> Form:
    """What most rows are. Decoded files of several depths share no scale, so there one photograph decides for all."""
    if not forms:
        return PHOTOGRAPHS
    kinds = [Form(form.model_channels, form.slices and 1, form.deep) for form in forms]
    commonest = statistics.mode(kinds)
    if commonest.plain and PHOTOGRAPHS in kinds and not loaded:
        return PHOTOGRAPHS
    alike = [form for form, kind in zip(forms, kinds, strict=True) if kind == commonest]
    depths = sorted({form.slices for form in alike if form.slices})
    if len(depths) > 1 and not slices:
        slices = min(depths[-1], MOST_CHOSEN_SLICES)
        report.say(f"Stacks have {depths[0]} to {depths[-1]} slices. {slices} are taken from each; see `slices`.")
    return Form(max(form.channels for form in alike), (slices or depths[0]) if depths else None, commonest.deep)


class Cache(ImageCache):
    """What `prepare` returns. Without a store, each image is decoded when it is asked for."""

    def __init__(self, shrinker: Shrinker, store: Store | None = None) -> None:
        super().__init__(shrinker, store)
        self.shrinker = shrinker
        self.data: Any = shrinker.data  # the caller's own object, which may hold more than a cache needs
        self.block = 0  # images per shuffled block; 0 when everything fits in memory
        self.unreadable: dict[int, str] = {}  # the rows that missing="skip" leaves out, and why

    def __repr__(self) -> str:
        return f"<Cache of {len(self):,} images at {size_name(self.size)} px, {self.storage}, in {self.folder}>"

    def image(self, index: int) -> np.ndarray:
        """uint8, height x width x 3, RGB. Of other data, the first three channels of the middle slice, in 8 bits."""
        pixels = self.example(range(len(self))[index]).pixels
        pixels = pixels[len(pixels) // 2] if self.form.slices else pixels
        if self.form.photographic:
            return rgb(pixels)
        return self.levels.to_bytes(pixels).take(np.arange(3), axis=2, mode="clip")

    def mask(self, index: int) -> np.ndarray | None:
        """uint8 of 0 and 1, height x width x classes."""
        masks = self.example(range(len(self))[index]).masks
        return None if masks is None else masks.transpose(1, 2, 0).copy()

    def checksums(self) -> np.ndarray | None:
        """A number for each row, which rows with the same stored pixels share. None if nothing is stored."""
        return self.store.entries["crc"].astype(np.int64) if self.store else None

    @functools.cached_property
    def levels(self) -> ChannelStats:
        """Of all the rows, for use outside a run."""
        return self.levels_of(np.arange(len(self)))

    def levels_of(self, rows: np.ndarray) -> ChannelStats:
        """Fitted on a sample of these rows, which is the same on any machine."""
        rows = shuffled(np.setdiff1d(rows, list(self.unreadable)), random_key("levels"))[:LEVEL_ROWS]
        images = threads.overlapped(lambda at: self.example(int(rows[at])).pixels, len(rows), machine.cores())
        return ChannelStats.fit(images, self.form.channels)

    def warm(self, row: int) -> None:
        """Bring an image into the page cache. A failure is left for `example` to report."""
        with contextlib.suppress(OSError, UserError):
            if self.store:
                self.store.read(row, mapped=False)
            else:
                self.shrinker.fetch(row)


class Builder(StoreBuilder):
    """Builds the `Cache` of a `Shrinker`, and finds the rows that missing="skip" leaves out."""

    decoder: Shrinker

    def build(self) -> Cache:
        shrinker = self.decoder
        if self.storage == "jpeg" and shrinker.form != PHOTOGRAPHS:
            raise UserError(f'storage="jpeg" holds only 8-bit photographs, not {shrinker.form}.\nLeave `storage` out.')
        store = self.build_store()
        if shrinker.preprocess and self.found is None and store and not self.passes_recheck(store):
            raise UserError(
                f"preprocess gave other pixels while {store.folder} was built than it gives now.\n"
                "It runs in several threads: create the objects that it changes inside it. Then delete that folder."
            )
        cache = Cache(shrinker, store)
        total = self.estimate("source") if store.storage == "source" else store.bytes
        if total > self.memory:  # a window of blocks and the one that is read ahead must fit in memory together
            cache.block = max(2, int(min(BLOCK_BYTES, self.memory / 4 / MOST_MIXED) * self.count / total))
        skips_in_place = store.storage == "source" and shrinker.missing == "skip"
        failed = self._try_all(store.folder) if skips_in_place else store.gaps()
        tried = self.pool.attempt(shrinker, failed)  # again, because a read from a network may fail just once
        errors = {row: result for row, result in tried.items() if isinstance(result, UserError)}
        self.require_skippable(list(errors.values()), self.count)
        cache.unreadable = {row: cause(error) for row, error in errors.items()}
        if errors:
            named = "\n".join(list(cache.unreadable.values())[:10])
            report.warn(f"Skipping {len(errors):,} of {self.count:,} images, which cannot be read:\n{named}")
        shrinker.probes = {}
        return cache

    def _try_all(self, folder: Path) -> list[int]:
        """The rows that fail. With no cache to build, only trying each finds them before training meets them."""
        failed: list[int] = []
        for parent in self.folders:  # an earlier session may have tried some
            with contextlib.suppress(UserError):
                earlier = files.read_json(parent / folder.name / CHECKED, CHECKED_VERSION)
                if earlier["done"] > self.done:
                    self.done, failed = earlier["done"], earlier["unreadable"]
        errors: list[UserError] = []
        parts = self.pool.parts(functools.partial(self.pool.shrink, self.decoder), range(self.done, self.count))
        progress = report.Progress("Checking images", self.count, self.done)
        try:
            for part in parts:
                new = {row: result for row, result in enumerate(part, self.done) if isinstance(result, UserError)}
                errors += new.values()
                self.require_skippable(errors, self.done + len(part))
                failed += new
                self.done += len(part)
                progress.update(self.done)
        finally:  # also at a pause
            parts.close()
            progress.close()
            with contextlib.suppress(UserError, OSError):  # it only saves time
                files.write_json(folder / CHECKED, {"done": self.done, "unreadable": failed}, CHECKED_VERSION)
        return failed
