"""Reading by offset from a gzip or zlib file, which by itself can only be read from the start."""

import functools
import itertools
import threading
import zlib
from collections.abc import Generator
from typing import Any

from kitlib.base.errors import UserError
from kitlib.loading import limits
from kitlib.loading.source import read_at

BLOCK_BYTES = 4 << 20  # the inflater's state, about 70 kB, is kept for each block
STEP_BYTES = 32 << 10  # a kept state holds on to the unused part of its last input
EITHER_HEADER = zlib.MAX_WBITS | 32


class Gzipped:
    """A read in any order inflates only the blocks that it touches, once those before them have been passed."""

    def __init__(self, path: str) -> None:
        self.path = path
        # The inflater and the file position before each block that has been reached.
        self.marks: dict[int, tuple[Any, int, threading.Lock]] = {
            0: (zlib.decompressobj(EITHER_HEADER), 0, threading.Lock())
        }

    def scan(self) -> Generator[bytes, None, None]:
        for number in itertools.count():
            block = self.inflate(number)
            yield block
            if len(block) < BLOCK_BYTES:
                return

    def inflate(self, number: int) -> bytes:
        """A block that has been reached. The next one then has been."""
        start, position, _ = self.marks[number]
        inflater, parts, wanted, packed = start.copy(), [], BLOCK_BYTES, memoryview(b"")
        try:
            while wanted:
                packed = packed or memoryview(read_at(self.path, position, BLOCK_BYTES))
                if inflater.eof:
                    if not packed:
                        break
                    inflater = zlib.decompressobj(EITHER_HEADER)  # several gzip files in one
                step = packed[:STEP_BYTES]
                parts.append(inflater.decompress(step, wanted))
                if not (step or parts[-1] or inflater.eof):
                    raise zlib.error("it ends early")
                used = len(step) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
                packed, position, wanted = packed[used:], position + used, wanted - len(parts[-1])
        except zlib.error as error:
            raise UserError(f"{self.path} is a damaged gzip file ({error}).\nCopy or download it again.") from error
        limits.check_expansion(self.path, position, (number + 1) * BLOCK_BYTES - wanted)
        self.marks.setdefault(number + 1, (inflater, position, threading.Lock()))
        return b"".join(parts)

    def read(self, offset: int, length: int) -> bytes:
        parts = []
        for number in range(min(offset // BLOCK_BYTES, len(self.marks) - 1), -(-(offset + length) // BLOCK_BYTES)):
            with self.marks[number][2]:  # threads that want the same block wait for the first
                block = _block(self, number)
            start = offset - number * BLOCK_BYTES
            parts.append(block[max(start, 0) : start + length])
        return b"".join(parts)


@functools.lru_cache(maxsize=32)
def _block(file: Gzipped, number: int) -> bytes:
    return file.inflate(number)
