"""Batches from a cache, made ahead by workers. A batch is a pure function of seed, fold, epoch and position."""

import contextlib
import copy
import functools
import math
import numbers
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kitlib.base import checks, machine, ranks, report, threads
from kitlib.base.checks import Size, pair
from kitlib.base.errors import UserError
from kitlib.loading import order
from kitlib.loading.cache import Cache
from kitlib.loading.form import Form
from kitlib.loading.normalize import ChannelStats
from kitlib.loading.pipeline import Pipeline, for_loader, normalisation, normalize_step
from kitlib.loading.workers import Filler, Share, Spread, helped
from kitlib.session.dataloader import EpochSlice, MicroBatch

VERSION = 1
MOST_WORKERS = 32  # by default; more would only queue for the batches' one reader
SMALLEST_SHARE = 8  # images that are worth waking a worker for


@dataclass
class Batch:
    images: torch.Tensor  # NCHW, or N x slices x CHW, laid out channels-last: uint8 RGB, or the values as float32
    targets: torch.Tensor | None  # as ImageTable.targets, or uint8 NCHW masks
    ids: list[str]
    meta: torch.Tensor | None
    rows: np.ndarray  # of the data set
    valid: torch.Tensor  # False where a row only fills the batch


class Loader:
    """Iterate over it for one epoch. Without `set_epoch`, each full pass is the next epoch.

    A batch's images are uint8, N x 3 x H x W, for grey or colour at any depth. Other channels come with their own
    values as float32, N x C x H x W. Stacks have an axis more, after the first, and are uint8 only if their files are.

    cache: what `kit.prepare` returned.
    batch_size: images in a batch, over all processes together.
    size: the side of the batch's images in pixels, or (height, width).
    augment: an `Augment` or an albumentations `Compose`; without one, the whole image is resized.
    shuffle: whether each epoch has another order.
    seed: decides that order and the augmentation.
    workers: processes, or threads for a short pass; 0 works in the calling thread. The batches do not depend on it.
    rows: the rows of the data to use, less those that the cache has skipped.
    weights: how often to draw each of them, relatively.
    meta: features beside the images, one row for each.
    rank, world: this process gets part `rank` of `world` equal parts of each batch.
    pad: a short batch is filled with repeats up to a multiple of this.
    pin: page-lock the batches; by default where there is a GPU.

    Example: loader = kit.Loader(cache, batch_size=32, size=224, augment=kit.Augment(hflip=0.5), shuffle=True)
    """

    def __init__(
        self,
        cache: Cache,
        batch_size: int = 64,
        size: Size = 224,
        augment: Any = None,
        shuffle: bool = False,
        seed: int = 0,
        workers: int | None = None,
        *,
        rows: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        meta: np.ndarray | None = None,
        rank: int = 0,
        world: int = 1,
        pad: int = 1,
        pin: bool | None = None,
    ) -> None:
        if not isinstance(cache, Cache):
            raise UserError(f"A loader reads a cache, not a {type(cache).__name__}.\nCall kit.prepare(data) first.")
        size, batch_size = checks.size("size", size), checks.whole("batch_size", batch_size, low=1)
        workers = None if workers is None else checks.whole("workers", workers)
        for name, value, least in ("pad", pad, 1), ("world", world, 1), ("rank", rank, 0):
            if not isinstance(value, numbers.Integral) or value < least:
                raise UserError(f"{name}={value!r} cannot be used.\nGive a whole number from {least}.")
        if pin and not torch.cuda.is_available():
            raise UserError("pin=True needs a GPU, and there is none.\nLeave `pin` out.")
        if batch_size % world or rank >= world:
            raise UserError(
                f"batch_size={batch_size} has no part {rank} of {world} equal ones.\nUse a multiple of {world}."
            )
        self.cache, self.batch_size, self.size = cache, batch_size, pair(size)
        self.shuffle, self.seed = shuffle, seed
        self.fold, self.block = 0, cache.block  # a run sets its own
        self.levels: ChannelStats | None = None  # and these, for data that is not photographs
        self.rank, self.world, self.pad = rank, world, math.lcm(pad, world)
        self.augment = for_loader(augment)
        _warn_of_normalize(augment, cache.form)
        per_core = 2 if cache.storage == "source" else 1  # there, threads also wait for reads
        self.workers = min(per_core * machine.cores(), MOST_WORKERS) if workers is None else workers
        self.pin = torch.cuda.is_available() if pin is None else pin
        self.rows = np.arange(len(cache)) if rows is None else _checked_rows(rows, len(cache))
        self.weights = None if weights is None else _checked_weights(weights, len(self.rows))
        if cache.unreadable:
            readable = ~np.isin(self.rows, list(cache.unreadable))
            self.rows, self.weights = self.rows[readable], None if self.weights is None else self.weights[readable]
        self.meta = None if meta is None else _checked_meta(meta, len(cache))
        self.epoch = 0
        self.waited = 0.0  # seconds, in the current pass
        self._start = self._position = 0  # batches: where a pass begins, and how far the last one has got
        self._ids = cache.data.ids.array

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, and so its order and its augmentation.

        epoch: counted from 0. A position that was loaded for this same epoch is kept.

        Example: loader.set_epoch(3)
        """
        self._start = self._position = self._start if epoch == self.epoch else 0
        self.epoch = int(epoch)

    def state_dict(self) -> dict[str, int]:
        """The epoch and the number of its batches that were taken. Example: state = loader.state_dict()"""
        return {"version": VERSION, "epoch": self.epoch, "position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Let the next pass go on at the batch after the last that was taken.

        state: what `state_dict` returned, with the same data and batch size.

        Example: loader.load_state_dict(state)
        """
        if (
            self.state_dict().keys() - state.keys()
            or state["version"] > VERSION
            or not 0 <= state["position"] <= len(self)
        ):
            raise UserError(
                f"The state {state} does not fit this loader (version {VERSION}, {len(self)} batches).\n"
                "Use the data, the batch size and the kitlib that saved it."
            )
        self.epoch = int(state["epoch"])
        self._start = self._position = int(state["position"])

    def batches_from(self, epoch: int, first: int) -> Generator[Batch, None, None]:
        self.load_state_dict({"version": VERSION, "epoch": epoch, "position": min(first, len(self))})
        return iter(self)

    def micro_batches(self, stretch: EpochSlice) -> Generator[MicroBatch, None, None]:
        """What a session reads. A batch's share follows its real rows, also in a short last step."""
        loader, size, accumulate = self._own_part(), self.batch_size, stretch.accumulate
        with contextlib.closing(loader.batches_from(stretch.epoch, stretch.first)) as batches:
            for number, batch in enumerate(batches, stretch.first):
                rows_of_step = min(accumulate * size, len(self.rows) - (number - number % accumulate) * size)
                updates = (number + 1) % accumulate == 0 or number + 1 == len(self)
                yield MicroBatch(batch, int(batch.valid.sum()) / rows_of_step, updates)

    def _own_part(self) -> "Loader":
        """Among several processes, a loader that was not told its part takes that of its process."""
        if self.world > 1 or ranks.world() == 1:
            return self
        if self.batch_size % ranks.world():
            raise UserError(
                f"batch_size={self.batch_size} has no {ranks.world()} equal parts.\nUse a multiple of that."
            )
        part = copy.copy(self)
        part.rank, part.world, part.pad = ranks.rank(), ranks.world(), self.pad * ranks.world()
        return part

    def __iter__(self) -> Generator[Batch, None, None]:
        if self._start < self._position == len(self):  # every batch was taken, by a caller that counts them itself
            self.set_epoch(self.epoch + 1)
        self._position, self.waited = self._start, 0.0
        epoch, asked = self.epoch, time.perf_counter()
        with contextlib.closing(self._batches()) as batches:
            for position, batch in enumerate(batches, self._start + 1):
                self._position = position
                self.waited += time.perf_counter() - asked
                yield batch
                asked = time.perf_counter()
        self.set_epoch(epoch + 1)

    def _batches(self) -> Generator[Batch, None, None]:
        seed = order.key(self.seed, self.fold, self.epoch)
        positions = range(self._start, len(self))
        if not positions:
            return
        rows = self.rows if self.weights is None else order.resample(self.rows, self.weights, seed)
        filler = Filler(self.cache, self.augment, self.levels, int(rows[0]))
        mixes = self.shuffle or self.weights is not None
        filler.expect(images := len(positions) * self.batch_size // self.world)
        threads.quiet_opencv()
        with contextlib.ExitStack() as stack:
            # A source is read in this process alone: its open files and its locks may not survive a fork.
            forks = self.cache.storage != "source" and 0 < self.workers * self._worth_a_process() <= images
            helpers = stack.enter_context(self._helpers(filler)) if forks else None  # before any thread starts
            if mixes and self.block:
                reading, rows, window = order.shuffled_blocks(rows, self.block, seed)
                stack.enter_context(self._reading_ahead(reading, window))
            elif mixes:
                rows = order.shuffled(rows, seed)
            device = torch.cuda.current_device() if self.pin else None
            begin = functools.partial(self._begin, filler, rows, order.key(seed, "draws"), device)
            if not self.workers:
                yield from (_finished(*begin(functools.partial(map, filler), position)) for position in positions)
                return
            # The workers share each batch, so that the first comes soon and many cores need only a few batches' memory.
            spread = helpers or functools.partial(stack.enter_context(threads.pool(self.workers)).map, filler)
            begun = threads.early((begin(spread, position) for position in positions), self._depth())
            courier = stack.enter_context(threads.pool(1))  # hands out the work and collects it, in order
            for future in threads.ahead(courier, lambda _: _finished(*next(begun)), positions, 1):
                yield future.result()

    def _worth_a_process(self) -> int:
        """Images of a pass that repay one fork. A pipeline runs more Python for each."""
        return 256 if isinstance(self.augment, Pipeline) else 1024

    def _share(self) -> int:
        part = self.batch_size // self.world
        return min(part, max(SMALLEST_SHARE, math.ceil(part / max(1, self.workers))))

    def _depth(self) -> int:
        """How many batches are begun ahead."""
        return max(2, math.ceil(2 * self.workers * self._share() * self.world / self.batch_size))

    def _helpers(self, filler: Filler) -> contextlib.AbstractContextManager[Spread]:
        share = self._share()
        example, _, _ = self._places(filler, np.resize(self.rows, share), np.arange(share, dtype=np.uint64))
        shares_of_batch = math.ceil(self.batch_size // self.world / share)
        return helped(filler, example, self.workers, most_begun=(self._depth() + 1) * shares_of_batch)

    def _begin(
        self, filler: Filler, epoch: np.ndarray, seed: np.uint64, device: int | None, spread: Spread, position: int
    ) -> tuple[Batch, Iterator[None]]:
        """A batch, and an iterator that ends once its pixels are there."""
        if device is not None:
            torch.cuda.set_device(device)  # or this thread would pin through the first GPU, and take memory there
        first = position * self.batch_size
        real = min(self.batch_size, len(epoch) - first)
        count = min(self.batch_size, math.ceil(real / self.pad) * self.pad) // self.world
        slots = np.arange(self.rank * count, (self.rank + 1) * count)
        places = first + slots % real
        rows, share = epoch[places], self._share()
        whole, images, masks = self._places(filler, rows, order.bits(seed, places))
        filling = spread([whole.part(start, start + share) for start in range(0, count, share)])
        targets = self._take(self.cache.data.targets, rows) if masks is None else masks
        ids, valid = self._ids.take(rows).tolist(), torch.from_numpy(slots < real)
        return Batch(images.movedim(-1, -3), targets, ids, self._take(self.meta, rows), rows, valid), filling

    def _places(
        self, filler: Filler, rows: np.ndarray, seeds: np.ndarray
    ) -> tuple[Share, torch.Tensor, torch.Tensor | None]:
        """Every batch has memory of its own: the user, or a copy to the device, may still hold the last one."""
        masks = None
        images = self._empty(len(rows), *filler.stack, *self.size, filler.channels, dtype=filler.dtype)
        if filler.mask_planes:
            masks = self._empty(len(rows), filler.mask_planes, *self.size)
        return Share(rows, seeds, images.numpy(), None if masks is None else masks.numpy()), images, masks

    def _empty(self, *shape: int, dtype: str = "uint8") -> torch.Tensor:
        if self.pin:
            return torch.empty(shape, dtype=getattr(torch, dtype), pin_memory=True)
        return torch.from_numpy(np.empty(shape, dtype))  # NumPy asks for huge pages, which fault far less often

    def _take(self, values: Any, rows: np.ndarray) -> torch.Tensor | None:
        if values is None:
            return None
        tensor = torch.from_numpy(values[rows])
        return tensor.pin_memory() if self.pin else tensor

    @contextlib.contextmanager
    def _reading_ahead(self, reading: np.ndarray, window: int) -> Iterator[None]:
        """Read block after block, a window ahead of training, so that the workers find their images in memory."""

        def read() -> None:
            place = 0
            while not stop.is_set():
                now = self._position * self.batch_size
                place = max(place, now - window)
                if place < min(now + window, len(reading)):
                    self.cache.warm(int(reading[place]))
                    place += 1
                else:
                    stop.wait(0.02)

        stop = threading.Event()
        reader = threading.Thread(target=read, name="kitlib", daemon=True)  # an open iterator must not keep Python up
        reader.start()
        try:
            yield
        finally:
            stop.set()
            if reader is not threading.current_thread():
                reader.join()


def _finished(batch: Batch, filling: Iterator[None]) -> Batch:
    list(filling)
    return batch


def _warn_of_normalize(augment: Any, form: Form) -> None:
    """A run normalises on the device, and passes a ready `Pipeline`, which shows no `Normalize`."""
    if normalize_step(augment) and not (form.plain or form.photographic):
        report.warn(
            "The loader leaves out the pipeline's Normalize: its images hold the files' own values.\n"
            "Normalise them on the device, and remove Normalize from the pipeline."
        )
    elif found := normalisation(augment):
        mean, std = (", ".join(f"{value:.6g}" for value in values) for values in found)
        report.warn(
            "The loader leaves out the pipeline's Normalize: its images are uint8, from 0 to 255.\n"
            f"On the device, take (images / 255 - mean) / std, with mean=({mean}) and std=({std}) for the channels. "
            "Then remove Normalize from the pipeline."
        )


def _checked_rows(rows: np.ndarray, count: int) -> np.ndarray:
    rows = np.asarray(rows).reshape(-1)
    try:
        return np.arange(count)[rows if rows.size else slice(0)]
    except IndexError as error:
        raise UserError(
            f"The rows cannot be used ({error}).\nGive positions from 0 to {count - 1:,}, or a mask of {count:,} flags."
        ) from None


def _checked_weights(weights: np.ndarray, count: int) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        weights = np.asarray(weights, np.float64)
        if weights.shape == (count,) and np.isfinite(weights).all() and (weights >= 0).all() and weights.any():
            return weights
    raise UserError(f"The sampling weights cannot be used.\nGive {count:,} numbers, none negative and not all 0.")


def _checked_meta(meta: np.ndarray, count: int) -> np.ndarray:
    meta = np.asarray(meta)
    if meta.shape[:1] != (count,) or meta.dtype.kind not in "buif":
        raise UserError(
            f"meta holds {meta.dtype} of shape {meta.shape}.\n"
            f"Give numbers, with a row for each of the cache's {count:,} images, also where `rows` uses only some."
        )
    return meta
