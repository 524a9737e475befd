"""TFRecord shards of tf.train.Example, without TensorFlow. One pass checks every record and notes where it lies."""

import contextlib
import functools
import itertools
import threading
import zlib
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base import report
from kitlib.base.errors import UserError, brief
from kitlib.base.report import Progress
from kitlib.data.formats.indexes import Scan, index_once
from kitlib.loading import limits
from kitlib.loading.source import Source, Stream, chunks, digest, looks_like_image, read_at

SUFFIXES = tuple(name + packing for name in (".tfrec", ".tfrecord", ".tfrecords") for packing in ("", ".gz"))
IMAGE_NAMES = ("image", "image/encoded", "image_raw", "img", "encoded")
HEAD_BYTES = 12  # a record's length, and the checksum of that
VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5  # protocol buffers' wire types
BYTES_LIST, FLOAT_LIST, INT_LIST = 1, 2, 3

BLOCK_BYTES = 4 << 20  # of a compressed shard; the inflater's state, about 70 kB, is kept for each block
STEP_BYTES = 32 << 10  # a kept state holds on to the unused part of its last input
GZIP_OR_ZLIB = zlib.MAX_WBITS | 32

POLYNOMIAL = 0x82F63B78  # of CRC-32C
# x^209 + x^144 + x^54 + x^39 + x^14 + 1 is a multiple of the polynomial, and stays one when all exponents are doubled.
# So bytes can be dropped from the front of a message if they are XORed into five later places, at these distances
# in units of any power of two bytes.
DISTANCES = (209 - 144, 209 - 54, 209 - 39, 209 - 14, 209)
SHORT = 418  # below this, one byte at a time is quicker than more calls to NumPy

Features = dict[str, list]  # of ints, of floats, or of slices where the record holds bytes


def read_tfrecords(paths: Sequence[str | Path]) -> tuple[pd.DataFrame, Source]:
    """The features other than the image, one row a record, and the images."""
    table, source = index_once(_scan, _read, *paths)
    return table.copy(), source


def _scan(*paths: str) -> Scan:
    shards = [Shard(path) for path in paths]
    rows, places, checksums, image = [], [], bytearray(), ""
    unused: set[str] = set()
    progress = Progress("Checking TFRecord shards", len(shards))
    for part, shard in enumerate(shards):
        for number, (offset, record, checksum) in enumerate(shard.records()):
            where = shard.name(number)
            features = _parse_example(record, where)
            image = image or _image_feature(features, record, where)
            found = features.pop(image, [])
            if len(found) != 1 or not isinstance(found[0], slice):
                raise UserError(
                    f"{where} has no image in {brief(image)!r}.\nGive shards with one image in each record."
                )
            row = {key: _cell(values, record) for key, values in features.items()}
            unused.update(key for key, cell in row.items() if cell is None)
            length = found[0].stop - found[0].start
            rows.append(row)
            places.append((part, number, offset + found[0].start, length, *_raw_shape(row, length)))
            checksums += checksum
            progress.update(part)
    progress.close()
    if not rows:
        raise UserError(f"{', '.join(paths[:3])}: there are no records.\nGive shards that hold images.")
    # A blank is "", as in a CSV. NaN would turn the long integer ids beside it into floats.
    columns = sorted({key for row in rows for key in row} - unused)
    return {
        "columns": {key: [row.get(key, "") for row in rows] for key in columns},
        "places": np.array(places, np.int64),
        "fingerprint": digest(bytes(checksums)),
        "image": image,
        "unused": sorted(unused),
    }


def _read(found: Scan, *paths: str) -> tuple[pd.DataFrame, Source]:
    if found["unused"]:
        image, unused = brief(found["image"]), brief(found["unused"])
        report.warn(f"{paths[0]}: the image is {image!r}; other binary features are not used: {unused}.")
    table = pd.DataFrame(found["columns"], index=range(len(found["places"])))
    return table, Records([Shard(path) for path in paths], found["places"], found["fingerprint"])


class Gzipped:
    """Reading by offset from a compressed file: a read inflates only its own blocks, once they have been reached."""

    def __init__(self, path: str) -> None:
        self.path = path
        # The inflater and the file position before each block that has been reached.
        self.marks: dict[int, tuple[Any, int, threading.Lock]] = {
            0: (zlib.decompressobj(GZIP_OR_ZLIB), 0, threading.Lock())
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
                    inflater = zlib.decompressobj(GZIP_OR_ZLIB)  # several gzip files in one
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


class Records(Source):
    def __init__(self, shards: list[Shard], places: np.ndarray, fingerprint: str) -> None:
        self.shards, self.places, self._fingerprint = shards, places, fingerprint
        self.seekable = not any(shard.gzipped for shard in shards)

    def __len__(self) -> int:
        return len(self.places)

    def fetch(self, index: int) -> bytes | np.ndarray:
        part, _, offset, length, height, width = self.places[index].tolist()
        data = self.shards[part].read(offset, length)
        if len(data) < length:
            raise UserError(f"{self.name(index)} is cut off: the file changed while in use.\nRestore it and run again.")
        raw = height and not data.startswith((b"\xff\xd8\xff", b"\x89PNG"))  # a file may have just that length
        return np.frombuffer(data, np.uint8).reshape(height, width, -1) if raw else data

    def name(self, index: int) -> str:
        part, number = self.places[index, :2].tolist()
        return self.shards[part].name(number)

    def fingerprint(self) -> str:
        return self._fingerprint


# The features of a record, which is a protocol buffer


def _image_feature(features: Features, record: bytes, where: str) -> str:
    blobs = {key: record[values[0]] for key, values in features.items() if values and isinstance(values[0], slice)}
    named = [key for key in IMAGE_NAMES if key in blobs and _text(blobs[key]) is None]
    found = named[:1] or [key for key, blob in blobs.items() if looks_like_image(blob) and _text(blob) is None]
    if len(found) != 1:
        raise UserError(
            f"{where} has {len(found) or 'no'} features that hold an image, among {brief(sorted(features))}.\n"
            "Write the records with the encoded image in a feature named 'image'."
        )
    return found[0]


def _raw_shape(row: dict, length: int) -> tuple[int, int]:
    """Height and width if the image can be bare uint8 pixels, else zeros."""
    height, width = (row.get(key, row.get(f"image/{key}")) for key in ("height", "width"))
    if isinstance(height, int) and isinstance(width, int) and height > 0 and width > 0:
        return (height, width) if length in (height * width, 3 * height * width, 4 * height * width) else (0, 0)
    return 0, 0


def _text(blob: bytes) -> str | None:
    try:
        return None if b"\0" in blob else blob.decode()
    except UnicodeDecodeError:
        return None


def _cell(values: list, record: bytes) -> str | int | float | None:
    """One value as it is, several with spaces between them, and None for binary data."""
    values = [_text(record[value]) if isinstance(value, slice) else value for value in values]
    if None in values:
        return None
    return values[0] if len(values) == 1 else " ".join(map(str, values))


def _parse_example(record: bytes, where: str) -> Features:
    features: Features = {}
    try:
        for group in _messages(record, slice(0, len(record)), 1):
            for entry in _messages(record, group, 1):
                (key,) = _messages(record, entry, 1)
                features[record[key].decode()] = [
                    value for feature in _messages(record, entry, 2) for value in _values(record, feature)
                ]
    except (ValueError, IndexError):
        raise UserError(f"{where} is not a tf.train.Example.\nWrite the records in that form.") from None
    return features


def _values(record: bytes, feature: slice) -> Iterator[slice | int | float]:
    for kind, values in _fields(record, feature):
        for span in _messages(record, values, 1):  # packed or one by one, the numbers look the same
            if kind == BYTES_LIST:
                yield span
            elif kind == FLOAT_LIST:  # by way of text, so that 0.1 stays 0.1
                yield from (float(str(value)) for value in np.frombuffer(record[span], "<f4"))
            elif kind == INT_LIST:
                at = span.start
                while at < span.stop:
                    value, at = _varint(record, at)
                    yield (value + 2**63) % 2**64 - 2**63


def _messages(record: bytes, span: slice, wanted: int) -> list[slice]:
    return [inner for number, inner in _fields(record, span) if number == wanted]


def _fields(record: bytes, span: slice) -> Iterator[tuple[int, slice]]:
    """The number and the place of each field of a message."""
    at = span.start
    while at < span.stop:
        tag, start = _varint(record, at)
        if tag & 7 == SIZED:
            length, start = _varint(record, start)
            at = start + length
        elif tag & 7 == VARINT:
            at = _varint(record, start)[1]
        elif tag & 7 in (FIXED32, FIXED64):
            at = start + (4 if tag & 7 == FIXED32 else 8)
        else:
            raise ValueError("unknown wire type")
        if at > span.stop:
            raise ValueError("a field is longer than its message")
        yield tag >> 3, slice(start, at)


def _varint(record: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = record[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("a number has no end")


# Checksums


def _crc_table() -> list[int]:
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * POLYNOMIAL
    return table.tolist()


CRC_TABLE = _crc_table()


def crc32c(data: bytes) -> int:
    """The checksum of TFRecords, at NumPy's speed without a compiled package."""
    crc = 0xFFFFFFFF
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
        crc = CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def masked_crc(data: bytes) -> bytes:
    """The four bytes that a TFRecord file stores for `data`."""
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
