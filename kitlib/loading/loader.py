"""Batches from a cache, made ahead by workers. A batch is a pure function of seed, fold, epoch and position."""

import contextlib
import copy
import functools
import gc
import itertools
import math
import mmap
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from kitlib.base import checks, machine, ranks, report, threads
from kitlib.base.checks import Size, pair
from kitlib.base.errors import UserError
from kitlib.loading import order
from kitlib.loading.augment import Augment, expect_warps
from kitlib.loading.cache import PHOTOGRAPHS, Example, Form
from kitlib.loading.limits import checked_size
from kitlib.loading.normalize import ChannelStats
from kitlib.loading.pipeline import Pipeline, for_loader, normalisation, normalize_step
from kitlib.loading.prepare import Cache
from kitlib.session.dataloader import EpochSlice, MicroBatch, seed_globals

VERSION = 1
MOST_WORKERS = 32  # by default; more would only queue for the batches' one reader
MOST_THREADS = 4  # on a cache; more would only take Python's lock from the training step
# Images of the usual size, in one pass, that repay one fork. A pipeline runs more Python for each.
WORTH_A_PROCESS, WORTH_A_PROCESS_WITH_PIPELINE, USUAL_PIXELS = 1024, 256, 224 * 224
SMALLEST_SHARE = 8  # images that are worth waking a worker for
PATIENCE_SECONDS, SLOWER_THAN_USUAL = 30, 100  # a fork can inherit a lock that nobody will release
NICENESS = 10  # where cores are few, the training step goes first


@dataclass
class Batch:
    images: torch.Tensor  # NCHW, or N x slices x CHW, laid out channels-last: uint8 RGB, or the values as float32
    targets: torch.Tensor | None  # as ImageTable.targets, or uint8 NCHW masks
    ids: list[str]
    meta: torch.Tensor | None
    rows: np.ndarray  # of the data set
    valid: torch.Tensor  # False where a row only fills the batch


class Share(NamedTuple):
    """Some neighbouring places of a batch, and what belongs in them."""

    rows: np.ndarray
    seeds: np.ndarray
    images: np.ndarray
    masks: np.ndarray | None

    def part(self, start: int, stop: int) -> "Share":
        return Share._make(None if field is None else field[start:stop] for field in self)


Fill = Callable[[Share], None]
Spread = Callable[[list[Share]], Iterator[None]]  # begins the shares, and returns what ends once they are filled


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
        largest = min(batch_size, len(cache) if rows is None else np.size(rows)) // world
        batch_bytes = largest * math.prod(pair(size)) * cache.form.channels * (cache.form.slices or 1)
        if batch_bytes > machine.memory():
            raise UserError(
                f"A batch of {batch_size:,} images at size={size} takes {report.amount(batch_bytes)}, more than this "
                "machine's memory.\nChoose a smaller size or batch_size."
            )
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
        seed = order.key(self.seed, self.fold, self.epoch)
        positions = range(self._start, len(self))
        if not positions:
            return
        rows = self.rows if self.weights is None else order.resample(self.rows, self.weights, seed)
        images = len(positions) * self.batch_size // self.world
        workers, forks = self._choose_workers(images)
        maker = _BatchMaker(self, workers)
        maker.filler.expect(images)
        threads.quiet_opencv()
        with contextlib.ExitStack() as stack:
            spread: Spread = functools.partial(map, maker.fill)
            if forks:  # before any thread starts
                spread = stack.enter_context(_in_processes(maker.fill, maker.example(), workers, maker.most_begun))
            elif workers:
                spread = functools.partial(stack.enter_context(threads.pool(workers)).map, maker.fill)
            mixes = self.shuffle or self.weights is not None
            if mixes and self.block:
                reading, rows, window = order.shuffled_blocks(rows, self.block, seed)
                stack.enter_context(self._reading_ahead(reading, window))
            elif mixes:
                rows = order.shuffled(rows, seed)
            begun = (maker.begin(spread, rows, order.key(seed, "draws"), position) for position in positions)
            if not workers:
                yield from itertools.starmap(_finished, begun)
                return
            early = threads.early(begun, maker.depth)
            courier = stack.enter_context(threads.pool(1))  # hands out the work and collects it, in order
            for future in threads.ahead(courier, lambda _: _finished(*next(early)), positions, 1):
                yield future.result()

    def _choose_workers(self, images: int) -> tuple[int, bool]:
        """How many make a pass of so many images, and whether they are processes. The work decides, not the host."""
        if self.cache.storage == "source":  # its open files and its locks may not survive a fork
            return self.workers, False
        work = images * max(1, math.prod(self.size) * (self.cache.form.slices or 1) / USUAL_PIXELS)
        worth = WORTH_A_PROCESS_WITH_PIPELINE if isinstance(self.augment, Pipeline) else WORTH_A_PROCESS
        processes, few_threads = min(self.workers, int(work / worth)), min(self.workers, MOST_THREADS)
        return (processes, True) if processes >= few_threads > 0 else (few_threads, False)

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

    def expect(self, images: int) -> None:
        if isinstance(self.augment, Augment) and self.augment.warps and self.dtype == "uint8":
            expect_warps(images)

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
    """For one pass. The workers share each batch, so that the first comes soon and memory does not grow with them."""

    def __init__(self, loader: Loader, workers: int) -> None:
        self.loader, self.cache = loader, loader.cache
        form, levels = self.cache.form, loader.levels
        outside_a_run = levels is None and not form.photographic  # there, grey or colour comes as 8-bit RGB
        levels = self.cache.levels if outside_a_run else levels
        self.filler = Filler(form, loader.size, loader.augment, levels, as_bytes=outside_a_run and form.plain)
        masks = None if self.cache.data.masks is None else self.cache.example(int(loader.rows[0])).masks
        self.mask_planes = 0 if masks is None else len(masks)
        self.ids = self.cache.data.ids.array
        self.device = torch.cuda.current_device() if loader.pin else None

        part = loader.batch_size // loader.world
        self.share = min(part, max(SMALLEST_SHARE, math.ceil(part / max(workers, 1))))  # images for one worker
        self.depth = max(2, math.ceil(2 * workers * self.share / part))  # batches that are begun ahead
        self.most_begun = (self.depth + 1) * math.ceil(part / self.share)  # shares

    def example(self) -> Share:
        return self._places(np.resize(self.loader.rows, self.share), np.arange(self.share, dtype=np.uint64))[0]

    def fill(self, share: Share) -> None:
        masks = [None] * len(share.rows) if share.masks is None else share.masks
        draws = self.filler.augment.draw(share.seeds, self.filler.size)
        for row, draw, image, planes in zip(share.rows.tolist(), draws, share.images, masks, strict=True):
            self.filler.fill(self.cache.example(row), draw, image, planes)

    def begin(self, spread: Spread, epoch: np.ndarray, seed: np.uint64, position: int) -> tuple[Batch, Iterator[None]]:
        """A batch from the rows of an `epoch`, and an iterator that ends once its pixels are there."""
        loader = self.loader
        if self.device is not None:
            torch.cuda.set_device(self.device)  # or this thread would pin through the first GPU, and take memory there
        first = position * loader.batch_size
        real = min(loader.batch_size, len(epoch) - first)
        count = min(loader.batch_size, math.ceil(real / loader.pad) * loader.pad) // loader.world
        slots = np.arange(loader.rank * count, (loader.rank + 1) * count)
        places = first + slots % real
        rows = epoch[places]
        whole, images, masks = self._places(rows, order.bits(seed, places))
        filling = spread([whole.part(start, start + self.share) for start in range(0, count, self.share)])
        targets = self._take(self.cache.data.targets, rows) if masks is None else masks
        ids, valid = self.ids.take(rows).tolist(), torch.from_numpy(slots < real)
        return Batch(images.movedim(-1, -3), targets, ids, self._take(loader.meta, rows), rows, valid), filling

    def _places(self, rows: np.ndarray, seeds: np.ndarray) -> tuple[Share, torch.Tensor, torch.Tensor | None]:
        """Every batch has memory of its own: the user, or a copy to the device, may still hold the last one."""
        images = self._empty(len(rows), *self.filler.shape, dtype=self.filler.dtype)
        masks = self._empty(len(rows), self.mask_planes, *self.filler.size) if self.mask_planes else None
        return Share(rows, seeds, images.numpy(), None if masks is None else masks.numpy()), images, masks

    def _empty(self, *shape: int, dtype: str = "uint8") -> torch.Tensor:
        if self.loader.pin:
            return torch.empty(shape, dtype=getattr(torch, dtype), pin_memory=True)
        return torch.from_numpy(np.empty(shape, dtype))  # NumPy asks for huge pages, which fault far less often

    def _take(self, values: Any, rows: np.ndarray) -> torch.Tensor | None:
        if values is None:
            return None
        tensor = torch.from_numpy(values[rows])
        return tensor.pin_memory() if self.loader.pin else tensor


def _finished(batch: Batch, filling: Iterator[None]) -> Batch:
    list(filling)
    return batch


@contextlib.contextmanager
def _in_processes(fill: Fill, example: Share, count: int, most_begun: int) -> Iterator[Spread]:
    """`count` processes, which end with the block. Shares are as `example` or shorter, and end in the order begun."""
    began = time.perf_counter()
    fill(example.part(0, 1))  # its imports and its warnings come once, here
    patience = max(PATIENCE_SECONDS, SLOWER_THAN_USUAL * len(example.rows) * (time.perf_counter() - began))
    with contextlib.ExitStack() as stack:
        helpers = []
        for _ in range(count):
            helpers.append(_Helper(fill, example, slots=-(-most_begun // count), patience=patience))
            stack.callback(helpers[-1].end)
        in_turn = itertools.cycle(helpers)

        def spread(shares: list[Share]) -> Iterator[None]:
            chosen = list(itertools.islice(in_turn, len(shares)))
            slots = list(map(_Helper.begin, chosen, shares))
            return map(_Helper.finish, chosen, slots, shares)

        yield spread


class _Helper:
    """A process. Unlike a DataLoader's, it takes nothing of /dev/shm, and what it fails to do is done without it."""

    def __init__(self, fill: Fill, example: Share, slots: int, patience: float) -> None:
        self.fill, self.patience = fill, patience
        # It works in slots of memory that has no name, and a batch gets a copy of that.
        self.slots = [Share._make(map(_shared_like, example)) for _ in range(slots)]
        self.next_slots = itertools.cycle(range(slots))
        self.link, theirs = multiprocessing.Pipe()
        self.pid: int | None = None
        try:
            with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of other threads
                pid = os.fork()
                if pid == 0:
                    self._serve(theirs)
                self.pid = pid
        except OSError as error:
            self._give_up(f"could not start ({error.strerror})")

    def begin(self, share: Share) -> int:
        slot, count = next(self.next_slots), len(share.rows)
        self.slots[slot].rows[:count], self.slots[slot].seeds[:count] = share.rows, share.seeds
        with contextlib.suppress(OSError):  # `finish` finds out
            self.link.send((slot, count))
        return slot

    def finish(self, slot: int, share: Share) -> None:
        if not (self.pid and self._has_done_the_next()):
            return self.fill(share)
        made = self.slots[slot].part(0, len(share.rows))
        share.images[:] = made.images
        if share.masks is not None:
            share.masks[:] = made.masks

    def _has_done_the_next(self) -> bool:
        try:
            if self.link.poll(self.patience):
                return self.link.recv()
            self._give_up(f"did not answer for {report.duration(self.patience)}")
        except (OSError, EOFError):
            self._give_up("was killed")
        return False

    def _give_up(self, what: str) -> None:
        self.end()
        report.warn(f"A process of the loader {what}. The same batches are made without it, more slowly.")

    def end(self) -> None:
        pid, self.pid = self.pid, None
        self.link.close()
        if pid:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _serve(self, link: Connection) -> NoReturn:
        """Until the parent closes the link or dies."""
        try:
            for number in signal.SIGINT, signal.SIGTERM:  # they reach a whole group, and the parent may go on to save
                signal.signal(number, signal.SIG_IGN)
            self.link.close()
            gc.freeze()  # the parent's garbage may hold tensors of a device that this process must not touch
            torch.set_num_threads(1)  # OpenMP's threads did not come along
            os.nice(NICENESS)
            while True:
                slot, count = link.recv()
                share = self.slots[slot].part(0, count)
                seed_globals(int(share.seeds[0]) % 2**32)  # or all helpers would repeat each other's draws from these
                try:
                    self.fill(share)
                    link.send(True)
                except Exception:
                    link.send(False)  # the parent does it again, and so raises the error with its traceback
        finally:
            os._exit(0)


def _shared_like(array: np.ndarray | None) -> np.ndarray | None:
    return None if array is None else np.ndarray(array.shape, array.dtype, mmap.mmap(-1, array.nbytes))


def _warn_of_normalize(augment: Any, form: Form) -> None:
    """A run normalises on the device, and passes a ready `Pipeline`, which shows no `Normalize`."""
    if normalize_step(augment) and not (form.plain or form.photographic):
        report.warn(
            "The loader leaves out the pipeline's Normalize: its images hold the files' own values.\n"
            "Normalise them on the device, and remove Normalize from the pipeline."
        )
        return
    found = normalisation(augment)
    if found:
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
