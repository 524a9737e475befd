"""Folders and zip archives, listed alike. A path may lead through an archive: data.zip/train/cat/1.jpg."""

import functools
import itertools
import lzma
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kitlib.base import listings, threads
from kitlib.base.errors import UserError, brief
from kitlib.loading import limits
from kitlib.loading.scanning import IMAGE_SUFFIXES, is_junk, looks_like_image
from kitlib.loading.source import Files, Source, digest, stat, unreadable

DEPTH = 16  # of folders; links may lead in a circle
_DOCUMENTS = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".py", ".ipynb", ".zip", ".gz")
_CUT_OFF = (zlib.error, lzma.LZMAError, struct.error, EOFError)
_DAMAGE = (*_CUT_OFF, zipfile.BadZipFile, OSError, ValueError, OverflowError, RuntimeError)
ARRAY_SUFFIXES = (".npy", ".npz", ".parquet")


def in_zip(path: Path) -> tuple[Path, str] | None:
    """The archive that `path` is or leads into, and the name inside it."""
    for outer in (path, *path.parents):
        if outer.suffix.lower() == ".zip" and outer.is_file():
            return outer, "/".join(path.parts[len(outer.parts) :])
    return None


def is_folder(path: Path) -> bool:
    zipped = in_zip(path)
    if not zipped:
        return path.is_dir()
    return not path.name.lower().endswith(".csv.zip") and zipped[1] in _index(zipped[0]).folders


def exists(path: Path) -> bool:
    zipped = in_zip(path.parent)
    return any(path.name in names for names in entries(path.parent)) if zipped else path.exists()


def entries(folder: Path, limit: int | None = None) -> tuple[list[str], list[str]]:
    """The names of the folders and of the files in `folder`. A `limit` gives a glance at a huge one."""
    zipped = in_zip(folder)
    if zipped:
        found = list(itertools.islice(_index(zipped[0]).folders.get(zipped[1], {}).items(), limit))
    else:
        try:
            found = listings.entries(folder, limit)
        except OSError as error:
            raise unreadable(folder, error) from error
    found = sorted(entry for entry in found if not is_junk(entry[0]))
    return [name for name, nested in found if nested], [name for name, nested in found if not nested]


def walk(folder: Path, skip: Collection[Path] = (), depth: int = DEPTH) -> list[str]:
    """The files under `folder` as relative names, without those in the folders to `skip`."""
    if not depth:
        raise UserError(f"{folder} lies over {DEPTH} folders deep.\nGive a folder further down, with images=.")
    folders, files = entries(folder)
    wanted = [name for name in folders if folder / name not in skip]

    def inside(number: int) -> list[str]:
        return [f"{wanted[number]}/{name}" for name in walk(folder / wanted[number], skip, depth - 1)]

    # Each listing waits for the network. Only the first level that branches gets threads.
    branches = len(wanted) > 1 and not threads.is_worker()
    found = threads.overlapped(inside, len(wanted)) if branches else map(inside, range(len(wanted)))
    return files + list(itertools.chain.from_iterable(found))


def read_bytes(path: Path, size: int = -1) -> bytes:
    """The file's content, or at least its first `size` bytes."""
    zipped = in_zip(path)
    if zipped and zipped[1]:
        return Archive(zipped[0], [zipped[1]]).fetch(0)
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError as error:
        raise unreadable(path, error) from error


def is_image(folder: Path, name: str) -> bool:
    """By the extension where there is a known one, and otherwise by the first bytes."""
    suffix = name[name.rfind(".") :].lower()
    if suffix in IMAGE_SUFFIXES or suffix in _DOCUMENTS or suffix in ARRAY_SUFFIXES:
        return suffix in IMAGE_SUFFIXES
    return looks_like_image(read_bytes(folder / name, 132))


def open_files(folder: Path, names: Sequence[str]) -> Source:
    zipped = in_zip(folder)
    if zipped:
        return Archive(zipped[0], [f"{zipped[1]}/{name}".lstrip("/") for name in names])
    base = os.path.abspath(folder)
    return Files([os.path.join(base, name) for name in names])


class Archive(Source):
    """Members of a zip file. Nothing is unpacked to disk, so a member's name never decides where anything goes."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        members = _index(path).members
        self.path, self.version, self.names = path, _version(path), names
        self.entries = [members.get(name) for name in names]

    def __len__(self) -> int:
        return len(self.entries)

    def fetch(self, index: int) -> bytes:
        entry, name = self.entries[index], self.name(index)
        if entry is None:
            raise UserError(f"{name} is missing.\nCheck that the archive is whole.")
        limits.check_record(name, max(entry.file_size, entry.compress_size))
        limits.check_expansion(name, entry.compress_size, entry.file_size)
        opened = _read_index(*self.version, os.getpid())
        try:
            with opened.lock, opened.file.open(entry) as member:
                return member.read(entry.file_size + 1)  # the stated size may be a lie
        except _DAMAGE as error:
            raise UserError(f"{name} is damaged or encrypted.\nCopy the archive again, or unpack it.") from error

    def name(self, index: int) -> str:
        return f"{self.path}/{brief(self.names[index])}"

    def fingerprint(self) -> str:
        return digest(np.array([(entry.CRC, entry.file_size) for entry in self.entries if entry], np.uint64))


class _Index(NamedTuple):
    file: zipfile.ZipFile
    lock: threading.Lock  # threads share the position in the file
    members: dict[str, zipfile.ZipInfo]
    folders: dict[str, dict[str, bool]]  # each folder's entries, and whether they are folders


def members(path: Path) -> list[str]:
    """The files in a zip file, without junk, under plain names: ./a\\b.jpg is a/b.jpg."""
    return list(_index(path).members)


def _version(path: Path) -> tuple[Path, int, int]:
    status = stat(path)
    return path.absolute(), status.st_size, status.st_ctime_ns


def _index(path: Path) -> _Index:
    return _read_index(*_version(path), os.getpid())  # a forked process must not move its parent's position


@functools.lru_cache(maxsize=16)
def _read_index(path: Path, *key: int) -> _Index:
    try:
        index = _Index(zipfile.ZipFile(path), threading.Lock(), {}, {"": {}})
    except _DAMAGE as error:
        raise UserError(f"{path} is not a whole zip file ({brief(error)}).\nCopy or download it again.") from error
    for entry in index.file.infolist():
        name = "/".join(part for part in entry.filename.replace("\\", "/").split("/") if part not in ("", ".", ".."))
        is_file = name and not entry.filename.endswith(("/", "\\")) and not is_junk(name)
        if is_file and index.members.setdefault(name, entry).CRC != entry.CRC:
            raise UserError(f"{path} holds two different files named {brief(name)}.\nMake the archive again.")
    for name in sorted(index.members):
        parts = name.split("/")
        for level, part in enumerate(parts[:DEPTH]):
            index.folders.setdefault("/".join(parts[:level]), {})[part] = level < len(parts) - 1
    return index
