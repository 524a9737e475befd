"""How a row of the cache gets into its place in a batch: in which type and shape, and slice by slice in a stack."""

import contextlib
import gc
import itertools
import mmap
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from kitlib.base import report
from kitlib.loading import warp
from kitlib.loading.augment import Augment
from kitlib.loading.cache import Cache
from kitlib.loading.form import PHOTOGRAPHS
from kitlib.loading.normalize import ChannelStats
from kitlib.loading.pipeline import Pipeline
from kitlib.loading.shrinker import Example
from kitlib.session.seeds import seed_globals


class Share(NamedTuple):
    """Some neighbouring places of a batch, and what belongs in them."""

    rows: np.ndarray
    seeds: np.ndarray
    images: np.ndarray
    masks: np.ndarray | None

    def part(self, start: int, stop: int) -> "Share":
        return Share._make(None if field is None else field[start:stop] for field in self)


class Filler:
    """`levels` are a run's own. Without them, what is merely grey or colour comes as 8-bit RGB, whatever its depth."""

    def __init__(self, cache: Cache, augment: Augment | Pipeline, levels: ChannelStats | None, row: int) -> None:
        self.cache, self.augment, form = cache, augment, cache.form
        self.photographs = form == PHOTOGRAPHS
        reduces = form.plain and form.deep and levels is None
        self.to_bytes = cache.levels.to_bytes if reduces else None
        self.levels = None if form.photographic or reduces else levels or cache.levels
        self.dtype = "uint8" if self.levels is None else "float32"
        self.channels = 3 if self.levels is None else form.channels
        self.stack = (form.slices,) if form.slices else ()
        masks = None if cache.data.masks is None else cache.example(row).masks
        self.mask_planes = 0 if masks is None else len(masks)

    def expect(self, images: int) -> None:
        if isinstance(self.augment, Augment) and self.augment.warps and self.levels is None:
            warp.expect(images)

    def __call__(self, share: Share) -> None:
        masks = [None] * len(share.rows) if share.masks is None else share.masks
        draws = self.augment.draw(share.seeds, share.images.shape[-3:-1])
        for job in zip(share.rows.tolist(), draws, share.images, masks, strict=True):
            self._fill(*job)

    def _fill(self, row: int, draw: Any, image: np.ndarray, masks: np.ndarray | None) -> None:
        """Every slice gets the same draw."""
        example = self.cache.example(row)
        if self.photographs:
            return self.augment.apply(example, draw, image, masks)
        for pixels, place in zip(example.pixels, image, strict=True) if self.stack else [(example.pixels, image)]:
            if self.levels is None:
                pixels = self.to_bytes(pixels) if self.to_bytes else pixels
                pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
                self.augment.apply(Example(pixels, example.masks), draw, place, masks)
            else:
                values = np.broadcast_to(pixels, (*pixels.shape[:2], self.channels))  # grey among colour
                values = np.ascontiguousarray(values, np.float32)
                self.augment.apply_to_values(Example(values, example.masks), draw, place, masks, self.levels)


PATIENCE_SECONDS, SLOWER_THAN_USUAL = 30, 100  # a fork can inherit a lock that nobody will release
NICENESS = 10  # where cores are few, the training step goes first

Fill = Callable[[Share], None]
Spread = Callable[[list[Share]], Iterator[None]]  # begins the shares, and returns what ends once they are filled


@contextlib.contextmanager
def helped(fill: Fill, example: Share, count: int, most_begun: int) -> Iterator[Spread]:
    """`count` processes, which end with the block. Shares are as `example` or shorter, and end in the order begun."""
    began = time.perf_counter()
    fill(example.part(0, 1))  # its imports and its warnings come once, here
    patience = max(PATIENCE_SECONDS, SLOWER_THAN_USUAL * len(example.rows) * (time.perf_counter() - began))
    with contextlib.ExitStack() as stack:
        helpers = []
        for _ in range(count):
            helpers.append(Helper(fill, example, slots=-(-most_begun // count), patience=patience))
            stack.callback(helpers[-1].end)
        in_turn = itertools.cycle(helpers)

        def spread(shares: list[Share]) -> Iterator[None]:
            chosen = list(itertools.islice(in_turn, len(shares)))
            slots = list(map(Helper.begin, chosen, shares))
            return map(Helper.finish, chosen, slots, shares)

        yield spread


class Helper:
    """It works in slots of memory that has no name, and so takes nothing of /dev/shm. A batch gets a copy of that."""

    def __init__(self, fill: Fill, example: Share, slots: int, patience: float) -> None:
        self.fill, self.patience = fill, patience
        self.slots = [Share._make(map(_shared_like, example)) for _ in range(slots)]
        self.next_slots = itertools.cycle(range(slots))
        self.link, theirs = multiprocessing.Pipe()
        self.pid: int | None = None
        try:
            with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of other threads
                if not (pid := os.fork()):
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
                    link.send(False)
        finally:
            os._exit(0)


def _shared_like(array: np.ndarray | None) -> np.ndarray | None:
    return None if array is None else np.ndarray(array.shape, array.dtype, mmap.mmap(-1, array.nbytes))
