"""Batches from a cache, made ahead by workers. A batch is a pure function of seed, fold, epoch and position."""

import contextlib
import copy
import gc
import math
import mmap
import multiprocessing
import os
import queue
import signal
import time
import warnings
from collections.abc import Callable, Generator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np
import torch

from kitlib.base import checks, machine, ranks, report, threads
from kitlib.base.checks import Size, pair
from kitlib.base.errors import UserError
from kitlib.loading.augment import Augment, Pipeline, expect_warps, for_loader, normalize_step
from kitlib.loading.bands import ChannelStats
from kitlib.loading.cache import PHOTOGRAPHS, Example, Form
from kitlib.loading.limits import checked_size
from kitlib.loading.prepare import FEWEST_MIXED, MOST_MIXED, Cache
from kitlib.loading.source import random_bits, random_key, shuffled, uniform
from kitlib.session.dataloader import EpochSlice, MicroBatch, seed_globals

VERSION = 1
MOST_WORKERS = 32  # by default; more would only queue for the batches' one reader
MOST_THREADS = 4  # on a cache; more would only take Python's lock from the training step
# Images of the usual size, in one pass, that repay one fork. A pipeline runs more Python for each.
WORTH_A_PROCESS, WORTH_A_PROCESS_WITH_PIPELINE, USUAL_PIXELS = 1024, 256, 224 * 224
PATIENCE_SECONDS = 120  # for one batch: a fork can inherit a lock that nobody will release
NICENESS = 10  # where cores are few, the training step goes first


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
    workers: the most processes or threads; 0 works in the calling thread. The batches do not depend on it.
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
        size, batch_size = checked_size("size", size), checks.whole("batch_size", batch_size, low=1)
        workers = None if workers is None else checks.whole("workers", workers)
        pad, world, rank = checks.whole("pad", pad, 1), checks.whole("world", world, 1), checks.whole("rank", rank)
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
        if normalize_step(augment):  # a run passes a ready `Pipeline`, which shows none, and normalises on the device
            report.warn("The loader leaves out the pipeline's Normalize. Apply its mean and std on the device.")
        per_core = 2 if cache.storage == "source" else 1  # there, threads also wait for reads
        self.workers = min(per_core * machine.cores(), MOST_WORKERS) if workers is None else workers
        self.pin = torch.cuda.is_available() if pin is None else pin
        self.rows = np.arange(len(cache)) if rows is None else _checked_rows(rows, len(cache))
        self.weights = None if weights is None else _checked_weights(weights, len(self.rows))
        if cache.unreadable:
            readable = ~np.isin(self.rows, list(cache.unreadable))
            self.rows, self.weights = self.rows[readable], None if self.weights is None else self.weights[readable]
            if self.weights is not None and readable.any() and not self.weights.any():
                raise UserError("Only images that cannot be read have a sampling weight.\nGive the others one too.")
        self.meta = None if meta is None else _checked_meta(meta, len(cache))
        self.epoch = 0
        self.waited = 0.0  # seconds, in the current pass
        self._start = self._position = 0  # batches: where a pass begins, and how far the last one has got

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, and so its order and its augmentation.

        epoch: counted from 0. A position that was loaded for this same epoch is kept.

        Example: loader.set_epoch(3)
        """
        if epoch != self.epoch:
            self._start = 0
        self._position = self._start
        self.epoch = int(epoch)

    def state_dict(self) -> dict[str, int]:
        """The epoch and the number of its batches that were taken. Example: state = loader.state_dict()"""
        return {"version": VERSION, "epoch": self.epoch, "position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Let the next pass go on at the batch after the last that was taken.

        state: what `state_dict` returned, with the same data and batch size.

        Example: loader.load_state_dict(state)
        """
        if self.state_dict().keys() - state.keys() or state["version"] > VERSION or state["position"] > len(self):
            raise UserError(f"The state {state} does not fit this loader.\nUse the data and batch size that saved it.")
        self.epoch = int(state["epoch"])
        self._start = self._position = int(state["position"])

    def batches_from(self, epoch: int, first: int) -> Generator[Batch, None, None]:
        self.load_state_dict({"version": VERSION, "epoch": epoch, "position": min(first, len(self))})
        return iter(self)

    def micro_batches(self, part: EpochSlice) -> Generator[MicroBatch, None, None]:
        """What a session reads. A batch's share follows its real rows, also in a short last step."""
        loader, size, accumulate = self._own_part(), self.batch_size, part.accumulate
        with contextlib.closing(loader.batches_from(part.epoch, part.first)) as batches:
            for number, batch in enumerate(batches, part.first):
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
        own = copy.copy(self)
        own.rank, own.world, own.pad = ranks.rank(), ranks.world(), self.pad * ranks.world()
        return own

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
        seed = random_key(self.seed, self.fold, self.epoch)
        positions = range(self._start, len(self))
        if not positions:
            return
        rows = self.rows if self.weights is None else _resample(self.rows, self.weights, seed)
        count = len(positions) * self.batch_size // self.world
        ahead = rows[:0]
        mixes = self.shuffle or self.weights is not None
        if mixes and self.block:
            reading, rows, window = _shuffled_blocks(rows, self.block, seed)
            ahead = reading[window:]
        elif mixes:
            rows = shuffled(rows, seed)
        maker = _BatchMaker(self, rows, ahead, random_key(seed, "draws"), count)
        workers, forks = self._choose_workers(count)
        if not workers:
            yield from map(maker.make, positions)
            return
        with threads.pool(workers) as pool, contextlib.closing(maker):
            if forks:  # before any thread starts
                maker.start_helpers(workers)
            for future in threads.ahead(pool, maker.make, positions, workers + 1):
                yield future.result()

    def _choose_workers(self, count: int) -> tuple[int, bool]:
        """How many make a pass of so many images, and whether they are processes. The work decides, not the host."""
        if self.cache.storage == "source":  # its open files and its locks may not survive a fork
            return self.workers, False
        work = count * max(1, math.prod(self.size) * (self.cache.form.slices or 1) / USUAL_PIXELS)
        worth = WORTH_A_PROCESS_WITH_PIPELINE if isinstance(self.augment, Pipeline) else WORTH_A_PROCESS
        processes, few_threads = min(self.workers, int(work / worth)), min(self.workers, MOST_THREADS)
        return (processes, True) if processes >= few_threads > 0 else (few_threads, False)


def _resample(rows: np.ndarray, weights: np.ndarray, seed: np.uint64) -> np.ndarray:
    """As many rows again, in proportion to their weights. One draw per equal slice of weight keeps the counts even."""
    slices = np.arange(len(rows))
    edges = np.cumsum(weights)
    marks = (slices + uniform(random_key(seed, "resample"), slices)) * (edges[-1] / len(rows))
    return rows[np.searchsorted(edges, np.minimum(marks, np.nextafter(edges[-1], 0)), side="right")]


def _shuffled_blocks(rows: np.ndarray, block: int, seed: np.uint64) -> tuple[np.ndarray, np.ndarray, int]:
    """A shuffle for data that exceeds memory: blocks of neighbours in random order, mixed within windows of blocks.

    Returns the order to read in, the order to train in, and a window's length, which bounds how far the two differ.
    """
    rows = np.sort(rows)
    reading = rows[np.argsort(random_bits(random_key(seed, "blocks"), rows // block), kind="stable")]
    length = block * int(np.clip(len(rows) // block // 8, FEWEST_MIXED, MOST_MIXED))
    windows = np.array_split(reading, max(1, len(rows) // length))
    training = np.concatenate([shuffled(window, random_key(seed, number)) for number, window in enumerate(windows)])
    return reading, training, len(windows[0])


class Filler:
    """Writes examples into their places in a batch: resized or augmented, and slice by slice in a stack.

    levels: of data that is not photographs, whose values then come as float32, or as 8-bit RGB with `as_bytes`.
    """

    def __init__(
        self, form: Form, size: Size, augment: Any, levels: ChannelStats | None, as_bytes: bool = False
    ) -> None:
        self.form, self.size, self.augment = form, pair(size), for_loader(augment)
        self.levels, self._photographs = None if form.photographic else levels, form == PHOTOGRAPHS
        self.dtype = "uint8" if self.levels is None or as_bytes else "float32"
        stack = (form.slices,) if form.slices else ()
        self.shape = (*stack, *self.size, 3 if self.dtype == "uint8" else form.channels)

    def __call__(self, example: Example, seed: int = 0) -> tuple[np.ndarray, np.ndarray | None]:
        """One row of a batch, with its channels last, and its masks."""
        image = np.empty(self.shape, self.dtype)
        masks = None if example.masks is None else np.empty((len(example.masks), *self.size), np.uint8)
        (draw,) = self.augment.draw(np.array([seed], np.uint64), self.size)
        self.fill(example, draw, image, masks)
        return image, masks

    def fill(self, example: Example, draw: Any, image: np.ndarray, masks: np.ndarray | None) -> None:
        """Every slice gets the same draw."""
        if self._photographs:
            return self.augment.apply(example, draw, image, masks)
        slices = zip(example.pixels, image, strict=True) if self.form.slices else [(example.pixels, image)]
        for pixels, place in slices:
            if self.levels is None or self.dtype == "uint8":
                pixels = pixels if self.levels is None else self.levels.to_bytes(pixels)
                pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
                self.augment.apply(Example(pixels, example.masks), draw, place, masks)
            else:
                values = np.broadcast_to(pixels, (*pixels.shape[:2], self.form.channels))  # grey among colour
                values = np.ascontiguousarray(values, np.float32)
                self.augment.apply_to_values(Example(values, example.masks), draw, place, masks, self.levels)


class _BatchMaker:
    """Makes the batches of one pass. Each is made by one thread, or by a process for which that thread waits.

    order: the epoch's rows. ahead: those to read meanwhile, block by block, so that they are in memory in time.
    """

    def __init__(self, loader: Loader, order: np.ndarray, ahead: np.ndarray, seed: np.uint64, count: int) -> None:
        self.loader, self.cache, self.order, self.ahead, self.seed = loader, loader.cache, order, ahead, seed
        form = self.cache.form
        outside_a_run = loader.levels is None and not form.photographic  # there, grey or colour comes as 8-bit RGB
        levels = self.cache.levels if outside_a_run else loader.levels
        self.filler = Filler(form, loader.size, loader.augment, levels, as_bytes=outside_a_run and form.plain)
        threads.quiet_opencv()
        if isinstance(loader.augment, Augment) and loader.augment.warps and self.filler.dtype == "uint8":
            expect_warps(count)
        masks = None if self.cache.data.masks is None else self.cache.example(int(loader.rows[0])).masks
        self.mask_shape = (0 if masks is None else len(masks), *loader.size)
        self.ids = self.cache.data.ids.array
        self.device = torch.cuda.current_device() if loader.pin else None
        self._helpers: list[_Helper] = []
        self._idle: queue.SimpleQueue[_Helper] = queue.SimpleQueue()

    def start_helpers(self, count: int) -> None:
        self.filler(self.cache.example(int(self.loader.rows[0])))  # its imports and its warnings come once, here
        most = self.loader.batch_size // self.loader.world
        for _ in range(count):
            places = _shared((most, *self.filler.shape), self.filler.dtype), _shared((most, *self.mask_shape), "uint8")
            self._helpers.append(_Helper(self._fill, *places))
            self._idle.put(self._helpers[-1])

    def close(self) -> None:
        for helper in self._helpers:
            helper.end()

    def make(self, position: int) -> Batch:
        loader, order = self.loader, self.order
        if self.device is not None:
            torch.cuda.set_device(self.device)  # or this thread would pin through the first GPU, and take memory there
        first = position * loader.batch_size
        real = min(loader.batch_size, len(order) - first)
        count = min(loader.batch_size, math.ceil(real / loader.pad) * loader.pad) // loader.world
        slots = np.arange(loader.rank * count, (loader.rank + 1) * count)
        places = first + slots % real
        rows = order[places]
        for row in self.ahead[first : first + real].tolist():
            self.cache.warm(row)
        # Every batch has memory of its own: the user, or a copy to the device, may still hold the last one.
        images, masks = self._empty(count, self.filler.shape, self.filler.dtype), self._empty(count, self.mask_shape)
        job = rows, random_bits(self.seed, places), images.numpy(), masks.numpy()
        if self._helpers:
            helper = self._idle.get()
            try:
                helper.fill(*job)
            finally:
                self._idle.put(helper)
        else:
            self._fill(*job)
        targets = masks if self.mask_shape[0] else self._take(self.cache.data.targets, rows)
        ids, valid = self.ids.take(rows).tolist(), torch.from_numpy(slots < real)
        return Batch(images.movedim(-1, -3), targets, ids, self._take(loader.meta, rows), rows, valid)

    def _fill(self, rows: np.ndarray, seeds: np.ndarray, images: np.ndarray, masks: np.ndarray) -> None:
        draws = self.filler.augment.draw(seeds, self.filler.size)
        for row, draw, image, planes in zip(rows.tolist(), draws, images, masks, strict=False):
            self.filler.fill(self.cache.example(row), draw, image, planes if len(planes) else None)

    def _empty(self, count: int, shape: tuple[int, ...], dtype: str = "uint8") -> torch.Tensor:
        if self.loader.pin and all(shape):
            return torch.empty((count, *shape), dtype=getattr(torch, dtype), pin_memory=True)
        return torch.from_numpy(np.empty((count, *shape), dtype))  # NumPy asks for huge pages, which fault less often

    def _take(self, values: Any, rows: np.ndarray) -> torch.Tensor | None:
        if values is None:
            return None
        tensor = torch.from_numpy(values[rows])
        return tensor.pin_memory() if self.loader.pin else tensor


class _Helper:
    """A forked process. Unlike a DataLoader's, it takes nothing of /dev/shm, and the work goes on without it."""

    def __init__(self, fill: Callable[..., None], images: np.ndarray, masks: np.ndarray) -> None:
        self._fill, self._images, self._masks = fill, images, masks
        self._link, theirs = multiprocessing.Pipe()
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of other threads
            self._pid = os.fork()
            if self._pid == 0:
                self._serve(theirs)

    def fill(self, rows: np.ndarray, seeds: np.ndarray, images: np.ndarray, masks: np.ndarray) -> None:
        with contextlib.suppress(OSError, EOFError):
            self._link.send((rows, seeds))
            if self._link.poll(PATIENCE_SECONDS) and self._link.recv():
                images[:], masks[:] = self._images[: len(rows)], self._masks[: len(rows)]
                return
        # It failed, died or hangs. Done here, the work gives the same bytes, or an error with its traceback.
        self.end()
        self._fill(rows, seeds, images, masks)

    def end(self) -> None:
        pid, self._pid = self._pid, 0
        if pid:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _serve(self, link: Connection) -> NoReturn:
        """Until the work fails, or the parent ends this process or dies."""
        try:
            for number in signal.SIGINT, signal.SIGTERM:  # they reach a whole group, and the parent may go on to save
                signal.signal(number, signal.SIG_IGN)
            self._link.close()
            gc.freeze()  # the parent's garbage may hold tensors of a device that this process must not touch
            torch.set_num_threads(1)  # OpenMP's threads did not come along
            os.nice(NICENESS)
            while True:
                rows, seeds = link.recv()
                seed_globals(int(seeds[0]) % 2**32)  # or all helpers would repeat each other's draws from these
                self._fill(rows, seeds, self._images, self._masks)
                link.send(True)
        finally:
            os._exit(0)


def _shared(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """In memory that has no name, and that a forked process shares."""
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(1, math.prod(shape) * np.dtype(dtype).itemsize)))


def _checked_rows(rows: np.ndarray, count: int) -> np.ndarray:
    rows = np.asarray(rows).reshape(-1)
    try:
        return np.arange(count)[rows if rows.size else slice(0)]
    except IndexError:
        raise UserError(f"rows cannot be used.\nGive positions below {count:,}, or a mask of that length.") from None


def _checked_weights(weights: np.ndarray, count: int) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        weights = np.asarray(weights, np.float64)
        if weights.shape == (count,) and np.isfinite(weights).all() and (weights >= 0).all() and weights.any():
            return weights
    raise UserError(f"The sampling weights cannot be used.\nGive {count:,} numbers, none negative and not all 0.")


def _checked_meta(meta: np.ndarray, count: int) -> np.ndarray:
    meta = np.asarray(meta)
    if meta.shape[:1] != (count,) or meta.dtype.kind not in "buif":
        raise UserError(f"meta cannot be used.\nGive numbers, with a row for each of the cache's {count:,} images.")
    return meta
