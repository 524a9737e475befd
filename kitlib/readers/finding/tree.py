"""Folders and zip archives, listed alike. A path may lead through an archive: data.zip/train/cat/1.jpg."""

import functools
import itertools
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kitlib.base import listings, threads
from kitlib.base.errors import UserError, brief
from kitlib.loading.source import IMAGE_SUFFIXES, Files, Source, is_junk, looks_like_image, unreadable
from kitlib.readers.formats import archive

DEPTH = 4  # inputs are network-backed, so no search goes deeper than this
_DOCUMENTS = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".py", ".ipynb", ".zip", ".gz")
ARRAY_SUFFIXES = (".npy", ".npz", ".parquet")


def in_zip(path: Path) -> tuple[Path, str] | None:
    """The archive that `path` is or leads into, and the name inside it."""
    for outer in (path, *path.parents):
        if outer.suffix.lower() == ".zip" and outer.is_file():
            return outer, "/".join(path.parts[len(outer.parts) :])
    return None


def is_folder(path: Path) -> bool:
    if not (zipped := in_zip(path)):
        return path.is_dir()
    return not path.name.lower().endswith(".csv.zip") and zipped[1] in _index(zipped[0]).folders


def exists(path: Path) -> bool:
    return path.exists() or (
        in_zip(path.parent) is not None and any(path.name in kind for kind in entries(path.parent))
    )


def entries(folder: Path, limit: int | None = None) -> tuple[list[str], list[str]]:
    """The names of the folders and of the files in `folder`. A `limit` gives a glance at a huge one."""
    if zipped := in_zip(folder):
        found = list(itertools.islice(_index(zipped[0]).folders.get(zipped[1], {}).items(), limit))
    else:
        try:
            found = listings.entries(folder, limit)
        except OSError as error:
            raise unreadable(folder, error) from error
    found = sorted(entry for entry in found if not is_junk(entry[0]))
    return [name for name, nested in found if nested], [name for name, nested in found if not nested]


def walk(folder: Path, skip: Callable[[str], bool] | None = None, depth: int = DEPTH) -> list[str]:
    """The files under `folder` as relative names, without the top folders that `skip` names.

    A folder that lies too deep to be opened is listed as a name that ends in a slash.
    """
    folders, files = entries(folder)
    if not depth:
        return files + [f"{name}/" for name in folders]
    wanted = [name for name in folders if not (skip and skip(name))]

    def inside(number: int) -> list[str]:
        return [f"{wanted[number]}/{inner}" for inner in walk(folder / wanted[number], depth=depth - 1)]

    # Each listing waits for the network. Only the first level that branches gets threads.
    branches = len(wanted) > 1 and not threads.is_worker()
    found = threads.overlapped(inside, len(wanted)) if branches else map(inside, range(len(wanted)))
    return files + list(itertools.chain.from_iterable(found))


def read_bytes(path: Path, size: int = -1) -> bytes:
    """The file's content, or at least its first `size` bytes."""
    if (zipped := in_zip(path)) and zipped[1]:
        return _open_members(zipped[0], [zipped[1]]).fetch(0)
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError as error:
        raise unreadable(path, error) from error


def is_picture(folder: Path, name: str) -> bool:
    """By the extension where there is a known one, and otherwise by the first bytes."""
    suffix = name[name.rfind(".") :].lower()
    if suffix in IMAGE_SUFFIXES or suffix in _DOCUMENTS or suffix in ARRAY_SUFFIXES:
        return suffix in IMAGE_SUFFIXES
    return looks_like_image(read_bytes(folder / name, 132))


def open_files(folder: Path, names: Sequence[str]) -> Source:
    if zipped := in_zip(folder):
        return _open_members(zipped[0], [f"{zipped[1]}/{name}".lstrip("/") for name in names])
    base = os.path.abspath(folder)
    return Files([os.path.join(base, name) for name in names])


def _open_members(path: Path, names: Sequence[str]) -> archive.Archive:
    members = _index(path).members
    if absent := [name for name in names if name not in members]:
        raise UserError(f"{path} holds no file named {brief(absent[0])!r}.\nCheck the name, with its folders.")
    return archive.Archive(path, [members[name] for name in names])


class _Index(NamedTuple):
    folders: dict[str, dict[str, bool]]  # each folder's entries, and whether they are folders
    members: dict[str, zipfile.ZipInfo]


def _index(path: Path) -> _Index:
    status = path.stat()
    return _read_index(path.resolve(), status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=4)
def _read_index(path: Path, *version: int) -> _Index:
    index = _Index({"": {}}, archive.members(path))
    for name in sorted(index.members):
        parts = name.split("/")
        for level, part in enumerate(parts[: 4 * DEPTH]):
            index.folders.setdefault("/".join(parts[:level]), {})[part] = level < len(parts) - 1
    return index
