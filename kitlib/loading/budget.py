"""Where and how a cache is held, from the budgets and a few of the images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kitlib.base.errors import UserError
from kitlib.base.report import amount
from kitlib.loading import order
from kitlib.loading.form import PHOTOGRAPHS, Form
from kitlib.loading.shrinker import Shrunk
from kitlib.loading.store import OVERHEAD, pack

HEADROOM = 1.1  # sizes are estimates
SMALL_PIXELS = 256 * 256  # a source image up to this decodes as fast as a cached JPEG
BLOCK_BYTES = 1 << 20  # long enough for a disk to stream


class Plan(NamedTuple):
    storage: str
    bytes: int  # on disk
    reason: str


@dataclass
class Budget:
    folder: Path
    memory: int
    disk: int
    scratch: tuple[Path, int] | None

    def place(self, needed: float) -> tuple[Path, int] | None:
        """The folder for so many bytes, and its limit."""
        places = [(self.folder, self.disk), *([self.scratch] if self.scratch else [])]
        return next((place for place in places if needed <= place[1]), None)

    def block(self, total: float, count: int) -> int:
        """Images per shuffled block. A window of blocks and the one being read ahead must fit in memory together."""
        if total <= self.memory:
            return 0
        return max(2, int(min(BLOCK_BYTES, self.memory / 4 / order.MOST_MIXED) * count / total))


def estimate(probes: Sequence[Shrunk], count: int, storage: str) -> int:
    if storage == "source":
        return int(count * np.mean([probe.source_bytes for probe in probes]))
    return int(count * (np.mean([len(pack(probe.example, storage).payload) for probe in probes]) + OVERHEAD))


def choose(probes: Sequence[Shrunk], count: int, storage: str, budget: Budget, seekable: bool, form: Form) -> Plan:
    if storage != "auto":
        return Plan(storage, 0 if storage == "source" else estimate(probes, count, storage), "as asked")
    raw = estimate(probes, count, "raw")
    if form != PHOTOGRAPHS:
        if seekable and not budget.place(raw):
            return Plan(
                "source", 0, f"their values would take {amount(raw)}, too much for {amount(budget.disk)} of disk"
            )
        return Plan("raw", raw, f"each is {form}")
    jpeg = estimate(probes, count, "jpeg")
    in_memory = raw * HEADROOM <= budget.memory
    if in_memory and raw * HEADROOM <= budget.disk:
        return Plan("raw", raw, "it fits in memory and on disk")
    if jpeg * HEADROOM <= budget.disk:
        limit = f"{amount(budget.disk)} of disk" if in_memory else f"{amount(budget.memory)} of memory"
        return Plan("jpeg", jpeg, f"raw pixels would take {amount(raw)}, too much for {limit}")
    too_large = f"even JPEG would take {amount(jpeg)}, too much for {amount(budget.disk)} of disk"
    if seekable and np.median([np.prod(probe.original) for probe in probes]) <= SMALL_PIXELS:
        return Plan("source", 0, f"the images are small already, and {too_large}")
    if in_memory and budget.place(raw * HEADROOM):
        return Plan("raw", raw, too_large)
    return Plan("jpeg", jpeg, too_large)


class NoRoom(UserError):
    """The cache fits nowhere."""


def no_room(needed: float, folder: Path, limit: int, form: Form) -> NoRoom:
    jpeg = 'storage="jpeg", or ' if form == PHOTOGRAPHS else ""
    return NoRoom(
        f"The cache needs about {amount(needed)}, and {folder} has room for {amount(limit)}.\n"
        f'Free some space, choose a smaller size, or set {jpeg}storage="source" to store nothing.'
    )
