"""Forked processes that fill batches. Threads would take Python's lock from the training step many times in each.

A share of a batch is the same wherever it is made. So whatever goes wrong in a helper, the loader does that work
itself, and an error is then raised in the loop with its own traceback.
"""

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
from typing import NoReturn

import numpy as np
import torch

from kitlib.base import report
from kitlib.feed.filling import Share
from kitlib.session.randomness import seed_globals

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
