"""Images that are already numbers: a .npy file, a table with a column for each pixel, or an HDF5 file."""

import contextlib
import math
import os
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.loading import limits
from kitlib.loading.bands import arranged
from kitlib.loading.pixels import to_uint8
from kitlib.loading.source import Source, digest, fingerprint_files, spread, unreadable

PIXEL_NAME = re.compile(r"(?:pixel|pix|px)[ _.]?(\d{1,9})|(\d{1,4})x(\d{1,4})", re.IGNORECASE)  # pixel7, or 1x8
FEWEST_PIXELS = 16
HDF5_SUFFIXES = (".h5", ".hdf5")
HDF5_DEPTH = 4  # groups that hold only one other group are stepped through, and a group can hold itself
SPAN_BYTES = 128 << 20  # how much of an array is read to find the range of its values


class Arrays(Source):
    def __init__(self, images: np.ndarray, name: str, fingerprint: str) -> None:
        self.images, self.where, self._fingerprint = images, name, fingerprint
        arranged(images[0], self.name(0))

    def __len__(self) -> int:
        return len(self.images)

    def fetch(self, index: int) -> np.ndarray:
        return np.array(self.images[index])

    def span(self, index: int) -> tuple[float, float] | None:
        return None if self.images.dtype == np.uint8 else self._span

    @cached_property
    def _span(self) -> tuple[float, float]:
        sample = self.images[spread(len(self), SPAN_BYTES // self.images[0].nbytes + 1)]
        finite = np.isfinite(sample)  # `to_uint8` names the image that is not
        return float(sample.min(initial=0, where=finite)), float(sample.max(initial=0, where=finite))

    def name(self, index: int) -> str:
        return f"{self.where}, image {index + 1}"

    def fingerprint(self) -> str:
        return self._fingerprint


def read_npy(path: str | Path) -> Source:
    path = os.fspath(path)
    try:
        images = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, OverflowError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise UserError(
            f"{path} is damaged, or is not an array of numbers ({brief(error)}).\n"
            "Save the images as one array of one size, with numpy.save."
        ) from error
    if images.ndim < 2 or not images.size:
        raise UserError(f"{path} has shape {images.shape}.\nGive an array of images, such as N x height x width.")
    return Arrays(_unflatten(images, path) if images.ndim == 2 else images, path, fingerprint_files([path]))


def read_labels(path: Path, one_hot: bool) -> pd.DataFrame:
    """The column `label`, or label_0, label_1 and so on. With `one_hot`, such rows become their class's number."""
    try:
        values = np.load(path, allow_pickle=False)
        rows = values.reshape(len(values), -1)
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise UserError(
            f"{path} is not a plain array ({brief(error)}).\nSave the labels as numbers or as CSV."
        ) from None
    if rows.shape[1] > max(values.shape[1:], default=1):
        raise UserError(
            f"{path} has shape {values.shape}, as masks do, and masks cannot be read from an array.\n"
            "Save the images and the masks as files, in images/ and masks/."
        )
    if one_hot and rows.shape[1] > 1 and np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all():
        rows = rows.argmax(axis=1)[:, None]
    return pd.DataFrame(rows, columns=["label"]) if rows.shape[1] == 1 else pd.DataFrame(rows).add_prefix("label_")


def pixel_columns(columns: Iterable[str]) -> list[str]:
    """The columns that hold one pixel each, in the order of their numbers."""
    matches = {column: PIXEL_NAME.fullmatch(str(column).strip()) for column in columns}
    found = {column: list(map(int, filter(None, match.groups()))) for column, match in matches.items() if match}
    return sorted(found, key=found.__getitem__) if len(found) >= FEWEST_PIXELS else []


def from_pixels(table: pd.DataFrame, columns: Sequence[str], name: str, eight_bits: bool = False) -> Source:
    """Whole numbers from 0 to 255 are photographs. Others keep their values, unless they must have `eight_bits`."""
    if table.empty:
        raise UserError(f"{name} has no rows.\nGive a table with one image in each row.")
    values = np.empty((len(columns), len(table)), np.float32)
    for numbers, column in zip(values, columns, strict=True):
        codes, cells = pd.factorize(table[column], use_na_sentinel=False)  # so that each text is parsed once
        with np.errstate(over="ignore"):  # what is too large becomes infinite, and is named below
            numbers[:] = np.asarray(pd.to_numeric(cells, errors="coerce"), np.float32)[codes]
        if not np.isfinite(numbers).all():
            row = int(np.isfinite(numbers).argmin())
            raise UserError(
                f"{name}: {column} of image {row + 1} is {brief(table[column].iloc[row])!r}, not a number.\n"
                "Fill it in, or remove the row."
            )
    scaled = to_uint8(values, name)
    kept = scaled if eight_bits or np.array_equal(scaled, values) else values
    images = _unflatten(np.ascontiguousarray(kept.T), name)
    return Arrays(images, name, digest(str(images.shape), images))


def _unflatten(rows: np.ndarray, name: str) -> np.ndarray:
    for depth in (1, 3):
        side = math.isqrt(rows.shape[1] // depth)
        if side * side * depth == rows.shape[1]:
            return rows.reshape(len(rows), side, side, depth)
    raise UserError(
        f"{name} has {rows.shape[1]:,} values in each row, which make no square grey or RGB image.\n"
        "Save the images as a .npy array of N x height x width."
    )


class Hdf5Images(Source):
    """A dataset for each image, named by its id. It holds an image file's bytes, or pixels.

    Each process opens the file for itself. h5py lets one thread in at a time, so threads can share it.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.inside, self._fingerprint = path, "", ""
        self._opened: dict[int, Any] = {}  # by process id, as a handle does not survive a fork
        with _reading_hdf5(str(path)), _h5py(path).File(path, "r") as group:
            for _ in range(HDF5_DEPTH):
                only = self._member(group, next(iter(group))) if len(group) == 1 else None
                if not hasattr(only, "keys"):
                    break
                group = only
            self.inside, self.keys = group.name.rstrip("/"), [key for key in group if isinstance(key, str)]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": {}}

    def __len__(self) -> int:
        return len(self.keys)

    def fetch(self, index: int) -> bytes | np.ndarray:
        name = self.name(index)
        with _reading_hdf5(name):
            if os.getpid() not in self._opened:
                self._opened[os.getpid()] = _h5py(self.path).File(self.path, "r")[self.inside or "/"]
            dataset = self._member(self._opened[os.getpid()], self.keys[index])
            if hasattr(dataset, "keys"):
                raise UserError(
                    f"{name} is a group, not one image.\n"
                    "Define load(self, row, split) in a kit.Competition, and return the image from it."
                )
            if dataset.external or dataset.is_virtual:
                raise _elsewhere(name)
            limits.check_record(name, dataset.nbytes)
            values = dataset[...]
        if values.dtype == object and values.size == 1:  # a value of varying length
            values = np.asarray(values.item())
        is_file = values.dtype.kind in "SV" or (values.ndim == 1 and values.itemsize == 1)
        return values.tobytes() if is_file else values

    def name(self, index: int) -> str:
        return f"{self.path}{self.inside}/{brief(self.keys[index])}"

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or digest(fingerprint_files([str(self.path)]), "/".join(self.keys))
        return self._fingerprint

    def _member(self, group: Any, key: str) -> Any:
        """A soft link is refused too, because its path may pass through a link to another file."""
        if not isinstance(group.get(key, getlink=True), _h5py(self.path).HardLink):
            raise _elsewhere(f"{self.path}{group.name.rstrip('/')}/{brief(key)}")
        return group[key]


def _elsewhere(name: str) -> UserError:
    return UserError(f"{name} only points to data elsewhere, which is not followed.\nStore the image itself there.")


def _h5py(path: Path) -> Any:
    try:
        import h5py
    except ImportError:
        raise UserError(
            f"{path} is an HDF5 file, and its reader h5py is not installed.\nRun `pip install h5py`."
        ) from None
    return h5py


@contextlib.contextmanager
def _reading_hdf5(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # h5py raises many kinds
        raise UserError(f"{name} cannot be read as HDF5 ({brief(error)}).\nCopy or download it again.") from error
