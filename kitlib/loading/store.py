"""The cache's files: records that are only ever appended, and an index of them. docs/architecture.md gives the format.

The index seals each entry, so a build that was killed and a file that was cut off look alike: a shorter cache.
"""

import contextlib
import copy
import mmap
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from kitlib.base import checks, files
from kitlib.base.checks import Size
from kitlib.base.errors import UserError
from kitlib.loading import order
from kitlib.loading.form import FIRST_FORM, PHOTOGRAPHS, Form
from kitlib.loading.shrinker import DTYPES, Example, Shrinker

VERSION = 1
VERSION_WITH_GAPS = 2  # only of a cache that has any, so that all others stay as they were
VERSION_WITH_VALUES = 3  # only of a run's or `prepare`'s cache that holds no photographs
JPEG_QUALITY = 90
GREY_OR_RGB = (1, 3)  # the `channels` of 8-bit grey and RGB; see `_layout` for the others
LONE_AXIS = 1 << 16
SLICES_SHIFT = 17
ENTRY = np.dtype(
    [("offset", "<u8")]
    + [(name, "<u4") for name in ("length", "image_length", "height", "width", "channels", "crc")]
    + [("seal", "<u8")]
)
# Which image each record holds: its stamp and its file's checksum, and its size before shrinking. 0 is unknown.
KEY = np.dtype([("stamp", "<u8"), ("checksum", "<u8"), ("height", "<u4"), ("width", "<u4")])
Key = tuple[int, int, int, int]
OVERHEAD = ENTRY.itemsize + KEY.itemsize  # bytes of each image beside its record
DESCRIPTION, CHECKED = "cache.json", "checked.json"
KEYS_VERSION = CHECKED_VERSION = 1


class Record(NamedTuple):
    payload: bytes | memoryview  # the image, then its masks if it has any
    image_length: int
    height: int
    width: int
    channels: int
    crc: int


GAP = Record(b"", 0, 0, 0, 0, 0)  # holds the place of an image that could not be read


def pack(example: Example, storage: str) -> Record:
    image = example.pixels
    height, width = np.atleast_3d(image).shape[-3:-1]
    channels = _layout(image)
    if storage == "jpeg" and channels in GREY_OR_RGB and max(height, width) <= 65_000:
        ordered = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if channels == 3 else image
        jpeg = cv2.imencode(".jpg", ordered, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
        image = jpeg if jpeg.size < image.size else image  # a tiny image is smaller than a JPEG's header
    return with_masks(Record(image.tobytes(), image.nbytes, height, width, channels, 0), example.masks)


def with_masks(record: Record, masks: np.ndarray | None) -> Record:
    """The record's image with these masks, in place of any that it had."""
    payload = bytes(record.payload[: record.image_length])
    if masks is not None:
        payload += zlib.compress(masks.data, 1)
    return record._replace(payload=payload, crc=zlib.crc32(payload))


def unpack(record: Record) -> Example:
    payload, length, height, width, channels, _ = record
    pixels = np.frombuffer(payload, np.uint8, length)
    if channels not in GREY_OR_RGB:
        stack = (channels >> SLICES_SHIFT,) if channels >> SLICES_SHIFT else ()
        pixels = pixels.view(DTYPES[channels >> 8 & 0xFF]).reshape(*stack, height, width, channels & 0xFF)
        if pixels.shape[2:] == (1,) and not channels & LONE_AXIS:
            pixels = pixels[..., 0]
    elif length == height * width * channels:
        pixels = pixels.reshape((height, width, 3) if channels == 3 else (height, width))
    else:
        pixels = np.asarray(cv2.imdecode(pixels, cv2.IMREAD_UNCHANGED))
        if channels == 3:
            cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)
    if length == len(payload):
        return Example(pixels, None)
    return Example(pixels, np.frombuffer(zlib.decompress(payload[length:]), np.uint8).reshape(-1, height, width))


def _layout(pixels: np.ndarray) -> int:
    """An entry's `channels`: their number in the first byte, the type in the second, then HxWx1 and the slices."""
    count, slices = pixels.shape[-1] if pixels.ndim > 2 else 1, len(pixels) if pixels.ndim == 4 else 0
    lone = LONE_AXIS if pixels.shape[2:] == (1,) else 0
    return count | DTYPES.index(pixels.dtype) << 8 | lone | slices << SLICES_SHIFT


class Store:
    """The intact records in a folder, as they were when it was opened."""

    def __init__(self, folder: Path, storage: str) -> None:
        self.folder, self.storage = folder, storage
        self.images, self.index = folder / "images.bin", folder / "index.bin"
        self.entries, self.bytes = np.empty(0, ENTRY), 0
        self.rows: np.ndarray | None = None  # of the folder's records, if this is only some of them
        self._map: memoryview | None = None
        if not (os.path.isfile(self.images) and os.path.isfile(self.index)):
            return
        self._file = os.open(self.images, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        entries = np.fromfile(self.index, ENTRY, self.index.stat().st_size // ENTRY.itemsize)
        ends = entries["offset"] + entries["length"]
        bad = (entries["seal"] != _seals(entries, 0)) | (ends > os.fstat(self._file).st_size)
        self.entries = entries[: bad.argmax()] if bad.any() else entries
        self.bytes = int(ends[len(self) - 1]) if len(self) else 0
        if storage == "raw" and self.bytes:  # mapped, so that a crop reads only its part, in place
            self._map = memoryview(mmap.mmap(self._file, self.bytes, access=mmap.ACCESS_READ))

    def __len__(self) -> int:
        return len(self.entries)

    def take(self, rows: np.ndarray) -> "Store":
        """Some of the records in any order, read from the same files."""
        part = copy.copy(self)
        part.rows, part.entries = rows, self.entries[rows]
        part.bytes = int(part.entries["length"].sum(dtype=np.int64))
        if len(self):
            part._file = os.dup(self._file)
            weakref.finalize(part, os.close, part._file)
        return part

    def keys(self) -> np.ndarray:
        """A `KEY` for each record. Caches from before kitlib 0.3.0 have none."""
        keys = np.zeros(len(self), KEY)
        with contextlib.suppress(OSError):
            stored = np.fromfile(self.folder / "keys.bin", KEY, len(self))
            keys[: len(stored)] = stored
        return keys

    def restamp(self, stamps: np.ndarray) -> None:
        """Once the records are known to hold these images. The caller holds the folder's lock."""
        keys = self.keys()
        if not np.array_equal(keys["stamp"], stamps[: len(self)]):
            keys["stamp"] = stamps[: len(self)]
            files.write_whole(self.folder / "keys.bin", keys.tobytes())

    def gaps(self) -> list[int]:
        return np.flatnonzero(self.entries["length"] == 0).tolist()

    def read(self, index: int, mapped: bool = True) -> Record:
        offset, length, image_length, height, width, channels, crc, _ = self.entries.item(index)
        payload = self._map[offset : offset + length] if mapped and self._map else os.pread(self._file, length, offset)
        return Record(payload, image_length, height, width, channels, crc)

    def overwrite(self, index: int, record: Record) -> None:
        with open(self.images, "r+b") as file:
            file.seek(int(self.entries["offset"][index]))
            file.write(record.payload)

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Sequence[Record], Sequence[Key]], int]]:
        """A function that adds records after the intact ones and returns the bytes held.

        It writes, and never maps: a full disk is then an error that can be handled, not a SIGBUS.
        """
        count, end = len(self), self.bytes

        def append(records: Sequence[Record], keys: Sequence[Key]) -> int:
            nonlocal count, end
            entries = np.empty(len(records), ENTRY)
            for number, record in enumerate(records):
                entries[number] = (end, len(record.payload), *record[1:], 0)
                end += images.write(record.payload)
            entries["seal"] = _seals(entries, count)
            images.flush()
            keys_file.write(np.array(keys, KEY).tobytes())
            keys_file.flush()
            index.write(entries.tobytes())
            index.flush()
            count += len(records)
            return end + count * OVERHEAD

        with (
            open(self.images, "ab") as images,
            open(self.index, "ab") as index,
            open(self.folder / "keys.bin", "ab") as keys_file,
        ):
            index.truncate(count * ENTRY.itemsize)
            keys_file.truncate(count * KEY.itemsize)
            images.truncate(end)
            yield append


def is_intact(record: Record) -> bool:
    return zlib.crc32(record.payload) == record.crc


def _seals(entries: np.ndarray, first: int) -> np.ndarray:
    """A checksum of each entry and its position."""
    seals = np.arange(first + 1, first + 1 + len(entries), dtype=np.uint64)
    for word in entries.view("<u8").reshape(-1, ENTRY.itemsize // 8).T[:-1]:
        seals = order.bits(word, seals)
    return seals


class Description(NamedTuple):
    """A cache's cache.json, by which it is found."""

    folder: Path
    fingerprint: str
    method: str | None  # None from before kitlib 0.3.0
    images: int
    size: Size
    storage: str
    form: Form
    gaps: bool

    @classmethod
    def of(cls, folder: Path, shrinker: Shrinker, storage: str, gaps: bool) -> "Description":
        count, size = len(shrinker.data), shrinker.size
        return cls(folder, shrinker.fingerprint(), shrinker.method, count, size, storage, shrinker.rules, gaps)

    @classmethod
    def read(cls, folder: Path) -> "Description | None":
        """None if it is absent, damaged or a newer kitlib's."""
        try:
            found = files.read_json(folder / DESCRIPTION, VERSION_WITH_VALUES)
            files.require_version(folder, found.get("keys", KEYS_VERSION), KEYS_VERSION)
            size, form = checks.size("size", found["size"]), Form(**found.get("form", FIRST_FORM.stored()))
            fingerprint, method, gaps = found["fingerprint"], found.get("method"), found.get("gaps", False)
            return cls(folder, fingerprint, method, found["images"], size, found["storage"], form, gaps)
        except (UserError, KeyError, TypeError):
            return None

    def write(self) -> None:
        content = self._asdict() | {"form": self.form.stored(), "keys": KEYS_VERSION}
        del content["folder"]
        version = VERSION_WITH_GAPS if self.gaps else VERSION
        files.write_json(
            self.folder / DESCRIPTION, content, version if self.form == PHOTOGRAPHS else VERSION_WITH_VALUES
        )


def described_in(parents: Iterable[Path]) -> list[Description]:
    """Every cache within these folders."""
    paths = [path for parent in dict.fromkeys(parents) for path in sorted(Path(parent).glob(f"*/{DESCRIPTION}"))]
    return list(filter(None, (Description.read(path.parent) for path in paths)))


@dataclass
class Checked:
    """For images that are read in place: how far they have been tried, and which of them could not be read."""

    done: int = 0
    unreadable: list[int] = field(default_factory=list)

    @classmethod
    def furthest(cls, folders: Iterable[Path]) -> "Checked":
        found = [cls()]
        for folder in folders:
            with contextlib.suppress(UserError, TypeError):  # absent or damaged: the images are tried again
                found.append(cls(**files.read_json(folder / CHECKED, CHECKED_VERSION)))
        return max(found, key=lambda checked: checked.done)

    def write(self, folder: Path) -> None:
        files.write_json(folder / CHECKED, asdict(self), CHECKED_VERSION)
