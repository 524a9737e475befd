"""The cache: how a row becomes a small image, how that is stored, and how it is read back.

A cache is a folder. `images.bin` holds records that are only ever appended, and `index.bin` a sealed entry for each, so
a build that was killed and a file that was cut off look alike: a shorter cache. `keys.bin` says which image each record
holds, and `cache.json` how they were made.
"""

import contextlib
import copy
import hashlib
import mmap
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from kitlib.base import checks, files
from kitlib.base.checks import Size
from kitlib.base.errors import UserError
from kitlib.loading.decode import Decoded, decode, plain
from kitlib.loading.limits import MAX_CHANNELS, reading
from kitlib.loading.pixels import Span, grey_if_colourless, shrink_values, to_uint8
from kitlib.loading.source import Masks, Source, random_bits

# A cache has the lowest version that describes it, so that an earlier kitlib can open it wherever that is safe.
VERSION, VERSION_WITH_GAPS, VERSION_WITH_VALUES = 1, 2, 3
KEYS_VERSION = 1
# Of the rules by which files become pixels. Under the first, DICOM's padding counts towards an image's range, and each
# file is brought to 8 bits by its own brightest value. A run keeps to those that it began with.
FIRST_REVISION, REVISION = 1, 2
JPEG_QUALITY = 90
GREY_OR_COLOUR = (1, 3)
# A type is stored as its place in this list, so add only at the end.
DTYPES = [np.dtype(name) for name in ("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f2", "<f4", "<f8")]


@dataclass(frozen=True)
class Form:
    """What all the images of a data set have in common. Two forms are equal if their images make one batch."""

    channels: int = 3  # with 3, a grey image counts as three equal channels
    slices: int | None = None  # of a stack
    deep: bool = False  # whether the values are of any other type than uint8
    white: int | None = None  # of 16-bit image files; it is part of their cache's name
    like: str = field(default="each training image", compare=False)  # a row that has this form, for messages
    # How files are read. The defaults are what a stored form without these fields means.
    revision: int = field(default=FIRST_REVISION, compare=False)
    span: Span | None = field(default=None, compare=False)  # of deeper files, where they are brought to 8 bits
    as_rgb: bool = field(default=False, compare=False)  # every file becomes a photograph

    def __post_init__(self) -> None:
        if self.span is not None:  # JSON gives a list
            object.__setattr__(self, "span", Span(*self.span))

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Form":
        """`pixels` is HxW, HxWxC or a stack NxHxWxC."""
        channels = pixels.shape[-1] if pixels.ndim > 2 else 1
        deep = pixels.dtype != np.uint8
        return cls(3 if channels == 1 and not deep else channels, len(pixels) if pixels.ndim == 4 else None, deep)

    @property
    def photographic(self) -> bool:
        """8-bit grey or RGB, perhaps in a stack. It is normalised as the pretrained model's photographs were."""
        return self.channels == 3 and not self.deep

    @property
    def plain(self) -> bool:
        """One image in grey or colour, at any depth."""
        return self.channels in GREY_OR_COLOUR and not self.slices

    @property
    def model_channels(self) -> int:
        """Grey reaches a model as three equal channels at any depth, which is what pretrained stems take."""
        return 3 if self.channels == 1 else self.channels

    def admits(self, row: "Form") -> bool:
        same_channels = row.channels == self.channels or (row.channels, self.channels) == GREY_OR_COLOUR
        return same_channels and row.deep == self.deep and bool(row.slices) == bool(self.slices)

    def layout(self) -> dict[str, Any]:
        return {"channels": self.channels, "slices": self.slices, "deep": self.deep, "white": self.white}

    def stored(self) -> dict[str, Any]:
        """For JSON. `Form(**stored)` reads it back."""
        return self.layout() | {"revision": self.revision, "span": self.span and list(self.span), "as_rgb": self.as_rgb}

    def __str__(self) -> str:
        image = f"{self.channels} channels of {'wide integers or floats' if self.deep else '8 bits'}"
        return f"a stack of {self.slices} slices in {image}" if self.slices else f"one image in {image}"


PHOTOGRAPHS = Form()
FIRST_FORM = Form(as_rgb=True)  # of the runs and caches of kitlib 0.1.0, which stored none


class Example(NamedTuple):
    pixels: np.ndarray  # a photograph is uint8, HxWx3 RGB or HxW grey; all else is HxWxC or a stack NxHxWxC
    masks: np.ndarray | None = None  # uint8, classes x H x W


class Shrunk(NamedTuple):
    """An example, and what was learned of its source on the way."""

    example: Example
    original: tuple[int, int]  # the image's height and width at full size
    span: Span | None = None  # of its values, if they were deeper than 8 bits
    source_bytes: int = 0  # these two are noted only while a cache is built
    checksum: int = 0


class Fetched:
    """A row as its source holds it, to be decoded at a scale that covers `size`. Several decoders may share it."""

    def __init__(self, source: Source, row: int, size: Size) -> None:
        self.source, self.row, self.name = source, row, source.name(row)
        self.size: Size = checks.pair(size)
        with reading():
            self.payload = source.fetch(row)
        self._made: dict[Any, Any] = {}

    def loaded(self) -> np.ndarray | None:
        """What the user's `load` gives. None for a row that is decoded."""
        if "loaded" not in self._made:
            self._made["loaded"] = self.source.load(self.row)
        return self._made["loaded"]

    def decoded(self, reader: Callable[..., Decoded], *options: Any) -> Decoded:
        way = reader, self.size, options
        if way not in self._made:
            self._made[way] = reader(self.payload, self.name, self.size, *options)
        return self._made[way]


class Decoder:
    """From a row of a source to its small image: a file becomes 8-bit grey or RGB, and what `load` gives is resized."""

    masks: Masks | None = None
    missing: str | None = None  # "error" or "skip", for images that cannot be read; None where there is no choice
    preprocess: Any = None

    def __init__(self, source: Source, size: Size, form: Form) -> None:
        self.source, self.size, self.form = source, size, form
        self.probes: dict[int, Shrunk] = {}  # rows that were decoded to look at the data, and need not be again
        self._data: tuple[int, str, str | None] | None = None

    def __len__(self) -> int:
        return len(self.source)

    def with_form(self, form: Form) -> Self:
        other = copy.copy(self)
        other.form, other.probes = form, {}
        return other

    @property
    def user_function(self) -> str | None:
        """What the user calls the function of theirs that the pixels go through, if there is one."""
        if self.source.loads:
            return "load"
        return "preprocess" if self.preprocess else None

    def fetch(self, row: int) -> Fetched:
        return Fetched(self.source, row, self.size)

    def load(self, row: int) -> Example:
        return self.shrink(row).example

    def shrink(self, row: int, fetched: Fetched | None = None) -> Shrunk:
        fetched = fetched or self.fetch(row)
        values = fetched.loaded()
        if values is not None:
            return Shrunk(Example(shrink_values(_checked_copy(values, fetched.name), self.size)), values.shape[:2])
        with reading():
            pixels, original, span = self._in_eight_bits(fetched)
        return Shrunk(Example(grey_if_colourless(shrink_values(pixels, self.size))), original, span)

    def _in_eight_bits(
        self, fetched: Fetched, values: np.ndarray | None = None
    ) -> tuple[np.ndarray, tuple[int, int], Span | None]:
        """Of the row, or of `values` that were decoded from it. The span is that which this image would need."""
        name, of_array = fetched.name, self.source.span(fetched.row)
        if of_array is not None:  # all the images of one array are on its scale
            return *decode(fetched.payload if values is None else values, name, fetched.size, of_array), None
        skip_padding = self.form.revision != FIRST_REVISION
        pixels, original = fetched.decoded(plain, skip_padding) if values is None else plain(values, name)
        if pixels.dtype == np.uint8 or self.form.revision == FIRST_REVISION:
            return to_uint8(pixels, name), original, None
        own = Span.of(pixels)
        return (self.form.span or own).to_uint8(pixels, name), original, own

    def masks_of(self, row: int, original: tuple[int, int], size: tuple[int, int]) -> np.ndarray | None:
        if self.masks is None:
            return None
        with reading():
            return np.ascontiguousarray(self.masks.load(row, original, size).transpose(2, 0, 1))

    @property
    def method(self) -> str:
        """A fingerprint of how an image becomes pixels, apart from the size. Caches that share it can share images."""
        form, function = self.form, self.preprocess and self.preprocess.identity
        only_resizes = form.as_rgb and self.source.loads
        return _hashed(function, form.layout(), form.revision, form.span and list(form.span), only_resizes)

    def fingerprint(self, form: Form | None = None, preprocessed: bool = True) -> str:
        """Of this very data, in this form or its own. It names the cache, so stored caches depend on each part."""
        if self._data is None:
            self._data = len(self), self.source.fingerprint(), None if self.masks is None else self.masks.fingerprint()
        form = form or self.form
        fingerprint = _hashed(*self._data, self.preprocess.identity if self.preprocess and preprocessed else None)
        if form != PHOTOGRAPHS:
            fingerprint = _hashed(fingerprint, form.layout())
        return _hashed(fingerprint, list(form.span)) if form.span else fingerprint


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _checked_copy(values: np.ndarray, name: str) -> np.ndarray:
    """With the same type and axes. `load` may fill the same buffer again."""
    dtype, channels = values.dtype.newbyteorder("<"), np.atleast_3d(values).shape[2]
    if dtype not in DTYPES or values.ndim not in (2, 3) or not values.size or channels > MAX_CHANNELS:
        raise UserError(
            f"load returned {values.dtype} of shape {values.shape} for {name}.\nReturn HxW or HxWxC, with 1 to "
            f"{MAX_CHANNELS} channels last. With astype, make it floats or integers of up to 32 bits."
        )
    return np.array(values, dtype, order="C")


def size_name(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"


ENTRY = np.dtype(
    [("offset", "<u8")]
    + [(name, "<u4") for name in ("length", "image_length", "height", "width", "channels", "crc")]
    + [("seal", "<u8")]
)
# An entry's `channels` has their number in its first byte and the type in its second. Then come these.
LONE_AXIS = 1 << 16  # the image is HxWx1, not HxW
SLICES_SHIFT = 17
# Which image a record holds: its stamp and its file's checksum, and its size before shrinking. 0 is unknown.
KEY = np.dtype([("stamp", "<u8"), ("checksum", "<u8"), ("height", "<u4"), ("width", "<u4")])
Key = tuple[int, int, int, int]
OVERHEAD = ENTRY.itemsize + KEY.itemsize  # bytes of each image beside its record


class Record(NamedTuple):
    payload: bytes | memoryview  # the image, then its masks if it has any
    image_length: int
    height: int
    width: int
    channels: int
    crc: int

    def is_intact(self) -> bool:
        return zlib.crc32(self.payload) == self.crc

    def with_masks(self, masks: np.ndarray | None) -> "Record":
        """In place of any that it had."""
        payload = bytes(self.payload[: self.image_length])
        if masks is not None:
            payload += zlib.compress(masks.data, 1)
        return self._replace(payload=payload, crc=zlib.crc32(payload))


GAP = Record(b"", 0, 0, 0, 0, 0)  # holds the place of an image that could not be read


def pack(example: Example, storage: str) -> Record:
    image = example.pixels
    height, width, channels = np.atleast_3d(image).shape[-3:]
    channels |= DTYPES.index(image.dtype) << 8
    if image.ndim == 4:
        channels |= len(image) << SLICES_SHIFT
    elif image.shape[2:] == (1,):
        channels |= LONE_AXIS
    if storage == "jpeg" and channels in GREY_OR_COLOUR and max(height, width) <= 65_000:
        ordered = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if channels == 3 else image
        jpeg = cv2.imencode(".jpg", ordered, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
        image = jpeg if jpeg.size < image.size else image  # a tiny image is smaller than a JPEG's header
    return Record(image.tobytes(), image.nbytes, height, width, channels, 0).with_masks(example.masks)


def unpack(record: Record) -> Example:
    payload, length, height, width, channels, _ = record
    pixels = np.frombuffer(payload, np.uint8, length)
    if channels not in GREY_OR_COLOUR:  # no photograph: the field also holds the type, a lone axis or slices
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
        return Example(pixels)
    return Example(pixels, np.frombuffer(zlib.decompress(payload[length:]), np.uint8).reshape(-1, height, width))


class Store:
    """The intact records in a folder, as they were when it was opened. With the storage "source" there are none."""

    def __init__(self, folder: Path, storage: str) -> None:
        self.folder, self.storage = folder, storage
        self.images, self._index, self._keys = folder / "images.bin", folder / "index.bin", folder / "keys.bin"
        self.entries, self.bytes = np.empty(0, ENTRY), 0
        self._map: memoryview | None = None
        if not (os.path.isfile(self.images) and os.path.isfile(self._index)):
            return
        self._file = os.open(self.images, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        entries = np.fromfile(self._index, ENTRY, self._index.stat().st_size // ENTRY.itemsize)
        ends = entries["offset"] + entries["length"]
        bad = (entries["seal"] != _seals(entries, 0)) | (ends > os.fstat(self._file).st_size)
        self.entries = entries[: bad.argmax()] if bad.any() else entries
        self.bytes = int(ends[len(self) - 1]) if len(self) else 0
        if storage == "raw" and self.bytes:  # mapped, so that a crop reads only its part, in place
            self._map = memoryview(mmap.mmap(self._file, self.bytes, access=mmap.ACCESS_READ))

    def __len__(self) -> int:
        return len(self.entries)

    def read(self, row: int, mapped: bool = True) -> Record:
        offset, length, image_length, height, width, channels, crc, _ = self.entries.item(row)
        payload = self._map[offset : offset + length] if mapped and self._map else os.pread(self._file, length, offset)
        return Record(payload, image_length, height, width, channels, crc)

    def gaps(self) -> list[int]:
        return np.flatnonzero(self.entries["length"] == 0).tolist()

    def keys(self) -> np.ndarray:
        """A `KEY` for each record. Caches from before kitlib 0.3.0 have none, and get zeros."""
        keys = np.zeros(len(self), KEY)
        with contextlib.suppress(OSError):
            stored = np.fromfile(self._keys, KEY, len(self))
            keys[: len(stored)] = stored
        return keys

    def restamp(self, stamps: np.ndarray) -> None:
        """Once the records are known to hold these images. The caller holds the folder's lock."""
        keys = self.keys()
        if not np.array_equal(keys["stamp"], stamps[: len(self)]):
            keys["stamp"] = stamps[: len(self)]
            files.write_whole(self._keys, keys.tobytes())

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Sequence[tuple[Record, Key]]], int]]:
        """A function that adds records after the intact ones and returns the bytes held.

        It writes, and never maps: a full disk is then an error that can be handled, not a SIGBUS.
        """
        count, end = len(self), self.bytes

        def append(added: Sequence[tuple[Record, Key]]) -> int:
            nonlocal count, end
            entries = np.empty(len(added), ENTRY)
            for number, (record, _) in enumerate(added):
                entries[number] = (end, len(record.payload), *record[1:], 0)
                end += images.write(record.payload)
            entries["seal"] = _seals(entries, count)
            keys.write(np.array([key for _, key in added], KEY).tobytes())
            images.flush()
            keys.flush()
            index.write(entries.tobytes())  # last, because it says that the others are there
            index.flush()
            count += len(added)
            return end + count * OVERHEAD

        with open(self.images, "ab") as images, open(self._index, "ab") as index, open(self._keys, "ab") as keys:
            index.truncate(count * ENTRY.itemsize)
            keys.truncate(count * KEY.itemsize)
            images.truncate(end)
            yield append


def _seals(entries: np.ndarray, first: int) -> np.ndarray:
    """A checksum of each entry and its position."""
    seals = np.arange(first + 1, first + 1 + len(entries), dtype=np.uint64)
    for word in entries.view("<u8").reshape(-1, ENTRY.itemsize // 8).T[:-1]:
        seals = random_bits(word, seals)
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
    def read(cls, folder: Path) -> "Description | None":
        """None if it is absent, damaged or a newer kitlib's."""
        try:
            found = files.read_json(folder / "cache.json", VERSION_WITH_VALUES)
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
        if self.form != PHOTOGRAPHS:
            version = VERSION_WITH_VALUES
        files.write_json(self.folder / "cache.json", content, version)


def described_in(parents: Iterable[Path]) -> list[Description]:
    """Every cache within these folders."""
    paths = [path for parent in dict.fromkeys(parents) for path in sorted(Path(parent).glob("*/cache.json"))]
    return list(filter(None, (Description.read(path.parent) for path in paths)))


class ImageCache:
    """Small images by row. One that is missing or damaged in the store is decoded when it is asked for."""

    def __init__(self, decoder: Decoder, store: Store | None = None) -> None:
        self.decoder, self.size, self.form, self.store = decoder, decoder.size, decoder.form, store
        self.folder = None if store is None else store.folder
        self.storage = "source" if store is None else store.storage
        # A record's checksum is verified when it is first used, so that opening a large cache reads none of it.
        # Forked workers share these flags, or each epoch's would verify all records again.
        self._verified = mmap.mmap(-1, len(store)) if store else bytearray()

    def __len__(self) -> int:
        return len(self.decoder)

    def example(self, row: int) -> Example:
        """As it is stored, and not to be written to."""
        store = self.store
        if store is None or store.storage == "source":
            return self.decoder.load(row)
        record = store.read(row) if row < len(store) else GAP
        if record.payload and (self._verified[row] or record.is_intact()):
            self._verified[row] = True
            return unpack(record)
        return unpack(pack(self.decoder.load(row), store.storage))  # so that it is what an intact cache would hold
