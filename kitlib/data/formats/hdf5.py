"""An HDF5 file with a dataset for each image, named by its id. A dataset holds an image file's bytes, or pixels."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kitlib.base.errors import UserError, brief
from kitlib.loading import limits
from kitlib.loading.source import Source, digest, fingerprint_files

SUFFIXES = (".h5", ".hdf5")
DEPTH = 4  # groups that hold only one other group are stepped through, and a group can hold itself


class Datasets(Source):
    """Each process opens the file for itself. h5py lets one thread in at a time, so threads can share it."""

    def __init__(self, path: Path) -> None:
        self.path, self.inside, self._fingerprint = path, "", ""
        self._opened: dict[int, Any] = {}  # by process id, as a handle does not survive a fork
        with _explained(str(path)), _h5py(path).File(path, "r") as group:
            for _ in range(DEPTH):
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
        with _explained(name):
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
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # h5py raises many kinds
        raise UserError(f"{name} cannot be read as HDF5 ({brief(error)}).\nCopy or download it again.") from error
