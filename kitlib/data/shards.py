"""The records in a TFRecord file, which may be compressed, and their checksums."""

import contextlib
import functools
import itertools
import threading
import zlib
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from kitlib.base.errors import UserError
from kitlib.loading import limits
from kitlib.loading.scanning import Stream, chunks
from kitlib.loading.source import read_at

BLOCK_BYTES = 4 << 20  # the inflater's state, about 70 kB, is kept for each block
STEP_BYTES = 32 << 10  # a kept state holds on to the unused part of its last input
EITHER_HEADER = zlib.MAX_WBITS | 32
HEAD_BYTES = 12  # a record's length, and the checksum of that

POLYNOMIAL = 0x82F63B78  # of CRC-32C
# x^209 + x^144 + x^54 + x^39 + x^14 + 1 is a multiple of the polynomial, and stays one when all exponents are doubled.
# So bytes can be dropped from the front of a message if they are XORed into five later places, at these distances
# in units of any power of two bytes.
DISTANCES = (209 - 144, 209 - 54, 209 - 39, 209 - 14, 209)
SHORT = 418  # below this, one byte at a time is quicker than more calls to NumPy


class Shard:
    def __init__(self, path: str) -> None:
        head = read_at(path, 0, HEAD_BYTES)
        compressed = masked_crc(head[:8]) != head[8:] and head.startswith((b"\x1f\x8b", b"\x78"))
        self.path, self.gzipped = path, Gzipped(path) if compressed else None

    def name(self, number: int) -> str:
        return f"{self.path}, record {number + 1:,}"

    def read(self, offset: int, length: int) -> bytes:
        return self.gzipped.read(offset, length) if self.gzipped else read_at(self.path, offset, length)

    def records(self) -> Iterator[tuple[int, bytes, bytes]]:
        """Each record's offset, bytes and checksum."""
        offset = number = 0
        with contextlib.closing(Stream(self.gzipped.scan() if self.gzipped else chunks(self.path))) as stream:
            while head := stream.read(HEAD_BYTES):
                if masked_crc(head[:8]) != head[8:]:
                    raise self._damaged(number, "has a bad header: the file is damaged or is not a TFRecord file")
                length = int.from_bytes(head[:8], "little")
                limits.check_record(self.name(number), length)
                record, checksum = stream.read(length), stream.read(4)
                if len(checksum) < 4:
                    raise self._damaged(number, "is cut off")
                if masked_crc(record) != checksum:
                    raise self._damaged(number, "does not match its checksum")
                yield offset + HEAD_BYTES, record, checksum
                offset, number = offset + HEAD_BYTES + length + 4, number + 1

    def _damaged(self, number: int, cause: str) -> UserError:
        return UserError(f"{self.name(number)} {cause}.\nCopy or download the file again.")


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


@functools.cache
def _crc_table() -> list[int]:
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * POLYNOMIAL
    return table.tolist()


def crc32c(data: bytes) -> int:
    """The checksum of TFRecords, at NumPy's speed without a compiled package."""
    crc, table = 0xFFFFFFFF, _crc_table()
    if len(data) > SHORT:
        rest = np.frombuffer(data, np.uint8).copy()
        rest[:4] ^= 0xFF  # takes the place of the initial value
        while len(rest) > SHORT:
            unit = 1 << ((len(rest) - 1) // DISTANCES[-1]).bit_length() - 1
            count = min(len(rest) - DISTANCES[-1] * unit, DISTANCES[0] * unit)
            front = rest[:count]
            for distance in DISTANCES:
                place = rest[distance * unit : distance * unit + count]
                place ^= front
            rest = rest[count:]
        crc, data = 0, rest.tobytes()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def masked_crc(data: bytes) -> bytes:
    """The four bytes that a TFRecord file stores for `data`."""
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
