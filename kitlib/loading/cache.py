"""Small images by position."""

import contextlib
import functools
import mmap
from pathlib import Path
from typing import Any

import numpy as np

from kitlib.base import machine, report, threads
from kitlib.base.errors import UserError
from kitlib.loading import order
from kitlib.loading.normalize import ChannelStats
from kitlib.loading.shrinker import Example, Shrinker, rgb, size_name
from kitlib.loading.store import GAP, Record, Store, is_intact, pack, unpack
from kitlib.loading.unreadable import Unreadable, refusal

LEVEL_ROWS = 256  # that the levels are fitted on, at most


class _SharedFlags(mmap.mmap):
    """Forked processes set them for all, or each epoch's would verify all records again. A copy starts clear."""

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return type(self), (-1, len(self))


class Cache:
    """What `prepare` returns. An image that no store holds is decoded from its source when it is asked for."""

    def __init__(self, shrinker: Shrinker, store: Store | None = None, folder: Path | None = None, block: int = 0):
        self.data: Any = shrinker.data  # the caller's own object, which may hold more than a cache needs
        self.size, self.folder = shrinker.size, folder
        self.form = shrinker.rules
        self.storage = "source" if store is None else store.storage
        self.block = block  # images per shuffled block; 0 when everything fits in memory
        self.unreadable: dict[int, str] = {}  # the rows that missing="skip" leaves out, and why
        self._shrinker, self._store = shrinker, store
        # A record's checksum is verified when it is first used, so that opening a large cache reads none of it.
        self._verified = _SharedFlags(-1, len(store)) if store else bytearray()
        self._warned = False

    def __len__(self) -> int:
        return len(self.data)

    @property
    def stored(self) -> int:
        """How many images need no more work: all of them, unless the build was stopped."""
        return len(self if self._store is None else self._store)

    @property
    def rows_of_store(self) -> np.ndarray | None:
        """Where these images are only some of those in the folder."""
        return None if self._store is None else self._store.rows

    def __repr__(self) -> str:
        return f"<Cache of {len(self):,} images at {size_name(self.size)} px, {self.storage}, in {self.folder}>"

    def checksums(self) -> np.ndarray | None:
        """A number for each row, which rows with the same stored pixels share. None if nothing is stored."""
        return None if self._store is None else self._store.entries["crc"].astype(np.int64)

    def image(self, index: int) -> np.ndarray:
        """uint8, height x width x 3, RGB. Of other data, the first three channels of the middle slice, in 8 bits."""
        pixels = self.example(range(len(self))[index]).pixels
        pixels = pixels[len(pixels) // 2] if self.form.slices else pixels
        if self.form.photographic:
            return rgb(pixels)
        return self.levels.to_bytes(pixels).take(np.arange(3), axis=2, mode="clip")

    @functools.cached_property
    def levels(self) -> ChannelStats:
        """Of all the rows, for use outside a run."""
        return self.levels_of(np.arange(len(self)))

    def levels_of(self, rows: np.ndarray) -> ChannelStats:
        """Fitted on a sample of these rows, which is the same on any machine."""
        rows = order.shuffled(np.setdiff1d(rows, list(self.unreadable)), order.key("levels"))[:LEVEL_ROWS]
        images = threads.overlapped(lambda at: self.example(int(rows[at])).pixels, len(rows), machine.cores())
        return ChannelStats.fit(images, self.form.channels)

    def mask(self, index: int) -> np.ndarray | None:
        """uint8 of 0 and 1, height x width x classes."""
        masks = self.example(range(len(self))[index]).masks
        return None if masks is None else masks.transpose(1, 2, 0).copy()

    def example(self, index: int) -> Example:
        """As it is stored, and not to be written to."""
        if self._store is None:
            return self._decoded(index)
        record = self._store.read(index) if index < len(self._store) else GAP
        if not record.payload:  # through the encoding, so that it is what a finished cache will hold
            return unpack(pack(self._decoded(index), self.storage))
        if not self._verified[index]:
            if not is_intact(record):
                return unpack(self._mend(self._store, index, record))
            self._verified[index] = True
        return unpack(record)

    def _decoded(self, index: int) -> Example:
        try:
            return self._shrinker.load(index)
        except Unreadable as error:
            raise refusal([error], len(self), len(self), self.data.missing) from error.__cause__

    def warm(self, index: int) -> None:
        """Bring an image into the page cache. A failure is left for `example` to report."""
        with contextlib.suppress(OSError, UserError):
            if self._store is None:
                self.data.source.fetch(index)
            else:
                self._store.read(index, mapped=False)

    def _mend(self, store: Store, index: int, damaged: Record) -> Record:
        problem = f"{store.images} is damaged where it holds {self.data.source.name(index)}"
        record = pack(self._shrinker.load(index), store.storage)
        if record[1:] != damaged[1:]:
            raise UserError(
                f"{problem}, and decoding that again gives other pixels.\n"
                f"Delete or detach {store.folder}, and the cache is built again."
            )
        with contextlib.suppress(OSError):  # a read-only cache is mended each time, in memory
            store.overwrite(index, record)
        if not self._warned:
            self._warned = True
            report.warn(f"{problem}. Damaged images are decoded again, to the same pixels.")
        return record
