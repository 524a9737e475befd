"""Cdiscount's BSON: products with `_id`, `category_id` and `imgs`, indexed in one pass and then read in place."""

import contextlib
import os
import struct
import weakref
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError
from kitlib.base.report import Progress
from kitlib.data.formats.indexes import Scan, index_once
from kitlib.loading import limits
from kitlib.loading.source import Source, Stream, chunks, digest, fingerprint_files, stat, unreadable

DOUBLE, TEXT, DOCUMENT, LIST, BINARY, OBJECT_ID, NULL, INT32, INT64 = 1, 2, 3, 4, 5, 7, 10, 16, 18
FIXED_BYTES = {DOUBLE: 8, OBJECT_ID: 12, 8: 1, 9: 8, NULL: 0, INT32: 4, 17: 8, INT64: 8, 19: 16}
EXTRA_BYTES = {TEXT: 4, DOCUMENT: 0, LIST: 0, BINARY: 5}  # beyond the length that the value starts with
length_at = struct.Struct("<I").unpack_from


def read_bson(path: str | Path) -> tuple[pd.DataFrame, Source]:
    """One row an image, with its product's `_id` and `category_id` as text."""
    table, source = index_once(_scan, _read, path)
    return table.copy(), source


def _scan(path: str) -> Scan:
    ids, categories, counts, offsets, lengths = [], [], array("i"), array("q"), array("i")
    known: dict[str, str] = {}  # one string a category, not one a product
    for offset, document in _documents(path):
        try:
            product, category, images = _parse_product(document)
        except (ValueError, KeyError, IndexError, struct.error):
            raise UserError(
                f"{path}: the document at byte {offset - 4:,} is damaged, or lacks `_id` or a `picture` in `imgs`.\n"
                "Copy or download the file again, and check that it holds products with images."
            ) from None
        ids.append(product)
        categories.append(known.setdefault(category, category))
        counts.append(len(images))
        for start, end in images:
            offsets.append(offset + start)
            lengths.append(end - start)
    if not ids:
        raise UserError(f"{path} is empty.\nCopy or download it again.")
    columns = {"_id": ids, "category_id": categories} if any(known) else {"_id": ids}
    numbers = {"counts": counts, "offsets": offsets, "lengths": lengths}
    return {"columns": columns, **{name: np.asarray(values) for name, values in numbers.items()}}


def _read(found: Scan, path: str) -> tuple[pd.DataFrame, Source]:
    columns = {key: np.repeat(np.array(cells, object), found["counts"]) for key, cells in found["columns"].items()}
    return pd.DataFrame(columns), Products(path, found["offsets"], found["lengths"])


def _documents(path: str) -> Iterator[tuple[int, bytes]]:
    """Each document without its length, and where those bytes start."""
    offset, size = 0, stat(path).st_size
    progress = Progress(f"Indexing {os.path.basename(path)}, MB", size // 10**6)
    with contextlib.closing(Stream(chunks(path))) as stream, contextlib.closing(progress):
        while head := stream.read(4):
            length = int.from_bytes(head, "little")
            if not 5 <= length <= size - offset:
                raise UserError(
                    f"{path} is cut off or is not BSON: the document at byte {offset:,} claims {length:,} bytes.\n"
                    "Copy or download the file again."
                )
            limits.check_record(path, length)
            yield offset + 4, stream.read(length - 4)
            offset += length
            progress.update(offset // 10**6)


def _parse_product(document: bytes) -> tuple[str, str, list[tuple[int, int]]]:
    fields = _fields(document, 0, len(document))
    kind, start, end = fields[b"imgs"]
    images = []
    for inner, first, last in _fields(document, start + 4, end).values():
        if inner == DOCUMENT:
            inner, first, last = _fields(document, first + 4, last)[b"picture"]
        if inner != BINARY:
            raise ValueError("not an image")
        images.append((first + EXTRA_BYTES[BINARY], last))
    if kind != LIST or not images:
        raise ValueError("no images")
    return _text(document, *fields[b"_id"]), _text(document, *fields.get(b"category_id", (NULL, 0, 0))), images


def _fields(document: bytes, at: int, stop: int) -> dict[bytes, tuple[int, int, int]]:
    """The type, start and end of each value, up to the zero byte before `stop`."""
    fields = {}
    while at < stop - 1:
        kind, start = document[at], document.index(0, at + 1) + 1
        end = start + (FIXED_BYTES[kind] if kind in FIXED_BYTES else length_at(document, start)[0] + EXTRA_BYTES[kind])
        fields[document[at + 1 : start - 1]] = kind, start, end
        at = end
    if at != stop - 1 or document[at]:
        raise ValueError("the lengths do not add up")
    return fields


def _text(document: bytes, kind: int, start: int, end: int) -> str:
    if kind in (INT32, INT64):
        return str(int.from_bytes(document[start:end], "little", signed=True))
    if kind == TEXT:
        return document[start + 4 : end - 1].decode()
    if kind == DOUBLE:
        return str(struct.unpack_from("<d", document, start)[0]).removesuffix(".0")
    if kind in (OBJECT_ID, NULL):
        return document[start:end].hex()
    raise ValueError("not a number or text")


class Products(Source):
    """Training reads from here, so the file stays open and an image costs one system call."""

    def __init__(self, path: str, offsets: np.ndarray, lengths: np.ndarray) -> None:
        self.path, self.offsets, self.lengths = path, offsets, lengths
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._fingerprint = ""

    def __len__(self) -> int:
        return len(self.offsets)

    def fetch(self, index: int) -> bytes:
        try:
            return os.pread(self.descriptor, self.lengths[index], self.offsets[index])
        except OSError as error:
            raise unreadable(self.path, error) from error

    def name(self, index: int) -> str:
        return f"{self.path}, image {index + 1} at byte {self.offsets[index]}"

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or digest(fingerprint_files([self.path]), self.offsets)
        return self._fingerprint
