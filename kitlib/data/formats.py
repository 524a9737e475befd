"""Files that hold many images each: a .npy array, a table of pixels, HDF5, Cdiscount's BSON, and TFRecord shards."""

import contextlib
import functools
import io
import json
import math
import os
import re
import struct
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.base.files import write_whole
from kitlib.base.report import Progress, tracked
from kitlib.data.shards import Shard
from kitlib.loading import limits
from kitlib.loading.bands import arranged
from kitlib.loading.pixels import to_uint8
from kitlib.loading.scanning import Stream, chunks, looks_like_image
from kitlib.loading.source import Source, digest, fingerprint_files, spread, stat, unreadable

HDF5_SUFFIXES = (".h5", ".hdf5")
TFRECORD_SUFFIXES = (".tfrec", ".tfrecord", ".tfrecords", ".tfrec.gz", ".tfrecord.gz", ".tfrecords.gz")
PIXEL_NAME = re.compile(r"(?:pixel|pix|px)[ _.]?(\d{1,9})|(\d{1,4})x(\d{1,4})", re.IGNORECASE)  # pixel7, or 1x8
SPAN_BYTES = 128 << 20  # how much of an array is read to find the range of its values
INDEX_VERSION = 1
REMEMBERED_BYTES = 16 << 20  # smaller files of records are quick to scan again

Index = dict[str, Any]  # what a scan of records has found: arrays of numbers, and whatever JSON can hold


@contextlib.contextmanager
def _parsing(name: object, form: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a damaged file can raise almost anything
        raise UserError(f"{name} cannot be read as {form} ({brief(error)}).\nCopy or save it again.") from error


# Arrays


class Arrays(Source):
    def __init__(self, images: np.ndarray, name: str, fingerprint: str) -> None:
        self.images, self.where, self._fingerprint = images, name, fingerprint
        arranged(images[0], self.name(0))  # refuses a shape that no image has

    def __len__(self) -> int:
        return len(self.images)

    def fetch(self, index: int) -> np.ndarray:
        return np.array(self.images[index])

    def span(self, index: int) -> tuple[float, float] | None:
        return None if self.images.dtype == np.uint8 else self._span

    @functools.cached_property
    def _span(self) -> tuple[float, float]:
        sample = self.images[spread(len(self), SPAN_BYTES // self.images[0].nbytes + 1)]
        finite = np.isfinite(sample)  # `to_uint8` names the image that is not
        return float(sample.min(initial=0, where=finite)), float(sample.max(initial=0, where=finite))

    def name(self, index: int) -> str:
        return f"{self.where}, image {index + 1}"

    def fingerprint(self) -> str:
        return self._fingerprint


def read_npy(path: Location) -> Source:
    name = os.fspath(path)
    with _parsing(name, "an array of numbers"):
        images = np.lib.format.open_memmap(name, mode="r")
    if images.ndim < 2 or not images.size:
        raise UserError(f"{name} has shape {images.shape}.\nGive an array of images, such as N x height x width.")
    return Arrays(_unflatten(images, name) if images.ndim == 2 else images, name, fingerprint_files([name]))


def read_labels(path: Path, one_hot: bool) -> pd.DataFrame:
    """The column `label`, or label_0, label_1 and so on. With `one_hot`, such rows become their class's number."""
    with _parsing(path, "an array of labels"):
        values = np.load(path, allow_pickle=False)
        rows = values.reshape(len(values), -1)
        if rows.shape[1] > max(values.shape[1:], default=1):
            raise ValueError("masks have to be files, in masks/")
    if one_hot and rows.shape[1] > 1 and np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all():
        rows = rows.argmax(axis=1)[:, None]
    return pd.DataFrame(rows, columns=["label"]) if rows.shape[1] == 1 else pd.DataFrame(rows).add_prefix("label_")


def pixel_columns(columns: Iterable[str]) -> list[str]:
    """The columns that hold one pixel each, in the order of their numbers."""
    matches = {column: PIXEL_NAME.fullmatch(str(column).strip()) for column in columns}
    found = {column: list(map(int, filter(None, match.groups()))) for column, match in matches.items() if match}
    return sorted(found, key=found.__getitem__) if len(found) >= 16 else []


def from_pixels(table: pd.DataFrame, columns: Sequence[str], name: str, eight_bits: bool = False) -> Source:
    """Whole numbers from 0 to 255 are photographs. Others keep their values, unless they must have `eight_bits`."""
    values = np.empty((len(columns), len(table)), np.float32)
    for numbers, column in zip(values, columns, strict=True):
        codes, cells = pd.factorize(table[column], use_na_sentinel=False)  # so that each text is parsed once
        with np.errstate(over="ignore"):  # what is too large becomes infinite, and is named below
            numbers[:] = np.asarray(pd.to_numeric(cells, errors="coerce"), np.float32)[codes]
        if table.empty or not np.isfinite(numbers).all():
            raise UserError(f"{name}: {column} does not hold a number for each image.\nFill it in, or remove the row.")
    scaled = to_uint8(values, name)
    kept = scaled if eight_bits or np.array_equal(scaled, values) else values
    images = _unflatten(np.ascontiguousarray(kept.T), name)
    return Arrays(images, name, digest(str(images.shape), images))


def _unflatten(rows: np.ndarray, name: str) -> np.ndarray:
    for depth in (1, 3):
        side = math.isqrt(rows.shape[1] // depth)
        if side * side * depth == rows.shape[1]:
            return rows.reshape(len(rows), side, side, depth)
    raise UserError(f"{name}: its rows make no square grey or RGB image.\nSave a .npy array of N x height x width.")


class Hdf5Images(Source):
    """A dataset for each image, named by its id. It holds an image file's bytes, or pixels."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._opened: dict[int, Any] = {}  # by process id, as a handle does not survive a fork
        with _parsing(path, "HDF5"):
            import h5py

            with h5py.File(path, "r") as group:
                for _ in range(4):  # step through groups that hold only another; a group can hold itself
                    only = _stored_in(group, next(iter(group))) if len(group) == 1 else None
                    if isinstance(only, h5py.Group):
                        group = only
                self.inside, self.keys = group.name, [key for key in group if isinstance(key, str)]

    def __len__(self) -> int:
        return len(self.keys)

    def fetch(self, index: int) -> bytes | np.ndarray:
        import h5py

        name, key = self.name(index), self.keys[index]
        with _parsing(name, "HDF5"):
            if os.getpid() not in self._opened:
                self._opened[os.getpid()] = h5py.File(self.path, "r")[self.inside]
            dataset = _stored_in(self._opened[os.getpid()], key)
            if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
                raise UserError(f"{name} is a group or a link, not one image.\nRead it in a kit.Competition's `load`.")
            limits.check_record(name, dataset.nbytes)
            values = dataset[...]
        if values.dtype == object and values.size == 1:  # a value of varying length
            values = np.asarray(values.item())
        is_file = values.dtype.kind in "SV" or (values.ndim == 1 and values.itemsize == 1)
        return values.tobytes() if is_file else values

    def name(self, index: int) -> str:
        return f"{self.path}{self.inside.rstrip('/')}/{brief(self.keys[index])}"

    def fingerprint(self) -> str:
        return digest(fingerprint_files([str(self.path)]), "/".join(self.keys))


def _stored_in(group: Any, key: str) -> Any:
    """None for a link, which may lead to any file on the machine."""
    import h5py

    return group[key] if isinstance(group.get(key, getlink=True), h5py.HardLink) else None


# Records are scanned once, and then read in place

_kept: ContextVar[tuple[Path, Callable[[], list[Path]], Callable[[], bool]] | None] = ContextVar("kept", default=None)


@contextlib.contextmanager
def kept_in(folder: Path, others: Callable[[], list[Path]], goes_on: Callable[[], bool]) -> Iterator[None]:
    """Within the block, indexes are kept in this folder of caches, and are also looked for in the others.

    Only the files' times show an edit that the fingerprint misses, such as a few corrected labels, and they may differ
    from mount to mount. So only a run that `goes_on` takes an index with other times: it keeps its labels anyway.
    """
    token = _kept.set((folder, others, goes_on))
    try:
        yield
    finally:
        _kept.reset(token)


def _index(scan: Callable[..., Index], *paths: str) -> Index:
    files = [stat(path) for path in paths]
    if sum(file.st_size for file in files) < REMEMBERED_BYTES:
        return scan(*paths)
    return _remembered(scan, paths, tuple((file.st_mtime_ns, file.st_ctime_ns) for file in files))


@functools.lru_cache(maxsize=4)
def _remembered(scan: Callable[..., Index], paths: tuple[str, ...], stamps: tuple[tuple[int, int], ...]) -> Index:
    kept = _kept.get()
    if kept is None:
        return scan(*paths)
    own, others, goes_on = kept
    name, times = Path("indexes", f"kitlib-{fingerprint_files(paths)[:16]}.npz"), [stamp[0] for stamp in stamps]
    for folder in own, *others():
        # An index that is absent or damaged only costs a scan.
        with contextlib.suppress(UserError), _parsing(name, "an index"), open(folder / name, "rb") as file:
            index = dict(np.load(file, allow_pickle=False))
            index |= json.loads(index.pop("json").tobytes())
            if index["version"] == INDEX_VERSION and (index["scanned"] == times or goes_on()):
                break
    else:
        folder, index = None, scan(*paths) | {"scanned": times, "version": INDEX_VERSION}
    if folder != own:
        arrays: Index = {key: value for key, value in index.items() if isinstance(value, np.ndarray)}
        rest = json.dumps({key: value for key, value in index.items() if key not in arrays}).encode()
        content = io.BytesIO()
        np.savez_compressed(content, json=np.frombuffer(rest, np.uint8), **arrays)
        with contextlib.suppress(UserError):  # so does one that cannot be written
            write_whole(own / name, content.getvalue())
    return index


# BSON

DOUBLE, TEXT, DOCUMENT, LIST, BINARY, OBJECT_ID, NULL, INT32, INT64 = 1, 2, 3, 4, 5, 7, 10, 16, 18
FIXED_BYTES = {DOUBLE: 8, OBJECT_ID: 12, 8: 1, 9: 8, NULL: 0, INT32: 4, 17: 8, INT64: 8, 19: 16}  # by type
EXTRA_BYTES = {TEXT: 4, DOCUMENT: 0, LIST: 0, BINARY: 5}  # beyond the length that the value starts with
length_at = struct.Struct("<I").unpack_from


class Products(Source):
    """Training may read from here, so the file stays open and an image costs one system call."""

    def __init__(self, path: str, offsets: np.ndarray, lengths: np.ndarray) -> None:
        self.path, self.offsets, self.lengths = path, offsets, lengths
        self._fingerprint = digest(fingerprint_files([path]), offsets)
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def __len__(self) -> int:
        return len(self.offsets)

    def fetch(self, index: int) -> bytes:
        try:
            return os.pread(self.descriptor, self.lengths[index], self.offsets[index])
        except OSError as error:
            raise unreadable(self.path, error) from error

    def name(self, index: int) -> str:
        return f"{self.path}, the image at byte {self.offsets[index]}"

    def fingerprint(self) -> str:
        return self._fingerprint


def read_bson(path: Location) -> tuple[pd.DataFrame, Source]:
    """One row an image, with its product's `_id` and `category_id` as text."""
    name = os.fspath(path)
    index = _index(_scan_bson, name)
    columns = {key: np.repeat(np.array(cells, object), index["counts"]) for key, cells in index["columns"].items()}
    return pd.DataFrame(columns), Products(name, index["offsets"], index["lengths"])


def _scan_bson(path: str) -> Index:
    ids, categories, counts, offsets, lengths = list[str](), [], array("i"), array("q"), array("i")
    known: dict[str, str] = {}  # one string a category, not one a product
    offset, size = 0, stat(path).st_size
    progress = Progress(f"Indexing {os.path.basename(path)}, MB", size // 10**6)
    with _parsing(path, "products with `_id` and `imgs`"), contextlib.closing(Stream(chunks(path))) as stream:
        while offset < size or not ids:
            length = int.from_bytes(stream.read(4), "little")
            if not 5 <= length <= size - offset:
                raise ValueError(f"it is cut off or damaged at byte {offset:,}")
            limits.check_record(path, length)
            document = stream.read(length - 4)
            fields = _bson_fields(document, 0, len(document))
            category = _bson_text(document, *fields.get(b"category_id", (NULL, 0, 0)))
            ids.append(_bson_text(document, *fields[b"_id"]))
            categories.append(known.setdefault(category, category))
            _, start, end = fields[b"imgs"]
            images = _bson_fields(document, start + 4, end).values()
            counts.append(len(images))
            for kind, first, last in images:
                if kind != BINARY:
                    _, first, last = _bson_fields(document, first + 4, last)[b"picture"]
                offsets.append(offset + 4 + first + EXTRA_BYTES[BINARY])
                lengths.append(last - first - EXTRA_BYTES[BINARY])
            if not images or lengths[-1] < 0:
                raise ValueError(f"the product at byte {offset:,} has no image")
            offset += length
            progress.update(offset // 10**6)
    progress.close()
    columns = {"_id": ids, "category_id": categories} if any(known) else {"_id": ids}
    return {"columns": columns, "counts": np.array(counts), "offsets": np.array(offsets), "lengths": np.array(lengths)}


def _bson_fields(document: bytes, at: int, stop: int) -> dict[bytes, tuple[int, int, int]]:
    """The type, start and end of each value, up to the zero byte before `stop`."""
    fields = {}
    while at < stop - 1:
        kind, start = document[at], document.index(0, at + 1) + 1
        end = start + (FIXED_BYTES[kind] if kind in FIXED_BYTES else length_at(document, start)[0] + EXTRA_BYTES[kind])
        fields[document[at + 1 : start - 1]] = kind, start, end
        at = end
    if at != stop - 1 or document[at]:
        raise ValueError("its lengths do not add up")
    return fields


def _bson_text(document: bytes, kind: int, start: int, end: int) -> str:
    if kind in (INT32, INT64):
        return str(int.from_bytes(document[start:end], "little", signed=True))
    if kind == TEXT:
        return document[start + 4 : end - 1].decode()
    if kind == DOUBLE:
        return str(struct.unpack_from("<d", document, start)[0]).removesuffix(".0")
    if kind in (OBJECT_ID, NULL):
        return document[start:end].hex()
    raise ValueError("an id is neither a number nor text")


# TFRecords, each of which is a protocol buffer

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5  # wire types
BYTES_LIST, FLOAT_LIST, INT_LIST = 1, 2, 3  # kinds of feature
IMAGE_NAMES = ["image", "image/encoded", "image_raw", "img", "encoded"]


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


def read_tfrecords(paths: Sequence[Location]) -> tuple[pd.DataFrame, Source]:
    """The features that are text or numbers, one row a record, and the images."""
    names = [os.fspath(path) for path in paths]
    index = _index(_scan_tfrecords, *names)
    table = pd.DataFrame(index["columns"], index=range(len(index["places"])))
    return table, Records(list(map(Shard, names)), index["places"], index["fingerprint"])


def _scan_tfrecords(*paths: str) -> Index:
    rows, places, checksums, image = list[dict](), [], bytearray(), ""
    for part, shard in enumerate(tracked("Checking TFRecord shards", map(Shard, paths), len(paths))):
        with _parsing(shard.path, "TFRecords"):
            for number, (offset, record, checksum) in enumerate(shard.records()):
                features = _features(record)
                image = image or _image_feature(features, record)
                (span,) = features.pop(image)
                rows.append({key: _cell(values, record) for key, values in features.items()})
                length = span.stop - span.start
                places.append((part, number, offset + span.start, length, *_raw_shape(rows[-1], length)))
                checksums += checksum
    if not rows:
        raise UserError(f"{paths[0]} holds no records.\nGive shards that hold images.")
    # A blank is "", as in a CSV. NaN would turn the long integer ids beside it into floats.
    columns = {key: [row.get(key, "") for row in rows] for key in sorted({key for row in rows for key in row})}
    columns = {key: cells for key, cells in columns.items() if None not in cells}
    return {"columns": columns, "places": np.array(places, np.int64), "fingerprint": digest(bytes(checksums))}


def _image_feature(features: dict[str, list], record: bytes) -> str:
    binary = [key for key, values in features.items() if _cell(values, record) is None]
    named = [key for key in IMAGE_NAMES if key in binary]
    found = named[:1] or [key for key in binary if looks_like_image(record[features[key][0]])]
    if len(found) != 1:
        raise ValueError("no single feature holds an image; name it `image`")
    return found[0]


def _raw_shape(row: dict, length: int) -> tuple[int, int]:
    """Height and width if the image can be bare uint8 pixels, else zeros."""
    height, width = (row.get(key, row.get(f"image/{key}")) for key in ("height", "width"))
    if isinstance(height, int) and isinstance(width, int) and height > 0 and width > 0:
        return (height, width) if length in (height * width, 3 * height * width, 4 * height * width) else (0, 0)
    return 0, 0


def _cell(values: list, record: bytes) -> str | int | float | None:
    """One value as it is, several with spaces between them, and None for binary data."""
    try:
        values = [record[value].decode() if isinstance(value, slice) else value for value in values]
    except UnicodeDecodeError:
        return None
    cell = values[0] if len(values) == 1 else " ".join(map(str, values))
    return None if "\0" in str(cell) else cell


def _features(record: bytes) -> dict[str, list]:
    """Of a tf.train.Example: ints, floats, or slices where the record holds bytes."""
    features: dict[str, list] = {}
    for _, group in _fields(record, slice(0, len(record))):
        for _, entry in _fields(record, group):
            parts = dict(_fields(record, entry))
            values = features[record[parts[1]].decode()] = []
            for kind, of_one_kind in _fields(record, parts[2]):
                for _, span in _fields(record, of_one_kind):  # packed or one by one, the numbers look the same
                    at = span.start
                    if kind == BYTES_LIST:
                        values.append(span)
                    elif kind == FLOAT_LIST:  # by way of text, so that 0.1 stays 0.1
                        values += [float(str(value)) for value in np.frombuffer(record[span], "<f4")]
                    while kind == INT_LIST and at < span.stop:
                        value, at = _varint(record, at)
                        values.append((value + 2**63) % 2**64 - 2**63)
    return features


def _fields(record: bytes, span: slice) -> Iterator[tuple[int, slice]]:
    """The number and the place of each field of a message."""
    at = span.start
    while at < span.stop:
        tag, start = _varint(record, at)
        if tag & 7 == SIZED:
            length, start = _varint(record, start)
            at = start + length
        else:
            at = _varint(record, start)[1] if tag & 7 == VARINT else start + {FIXED32: 4, FIXED64: 8}[tag & 7]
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
