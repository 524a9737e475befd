"""What a scan of large packed files has found, kept beside the caches for other processes and later sessions."""

import contextlib
import functools
import io
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kitlib.base.errors import UserError
from kitlib.base.files import locked, write_whole
from kitlib.base.report import warn
from kitlib.loading.source import fingerprint_files, stat

T = TypeVar("T")
Scan = dict[str, Any]  # arrays of numbers, and whatever JSON can hold

VERSION = 1
REMEMBERED_BYTES = 16 << 20  # smaller files are quick to scan again


class Places(NamedTuple):
    own: Path
    others: Callable[[], list[Path]]
    goes_on: Callable[[], bool]


_places: ContextVar[Places | None] = ContextVar("places", default=None)


@contextlib.contextmanager
def kept_in(folder: Path, others: Callable[[], list[Path]], goes_on: Callable[[], bool]) -> Iterator[None]:
    """Within the block, scans are kept in this folder of caches, and are also looked for in the others.

    Only the files' times show an edit that the fingerprint misses, such as a few corrected labels, and they may differ
    from mount to mount. So only a run that `goes_on` borrows an index with other times: it keeps its labels anyway.
    """
    token = _places.set(Places(folder, others, goes_on))
    try:
        yield
    finally:
        _places.reset(token)


def index_once(scan: Callable[..., Scan], read: Callable[..., T], *paths: str | Path) -> T:
    """`read(scan(*paths), *paths)`, remembered while the files are unchanged."""
    names = tuple(map(str, paths))
    versions = tuple((found.st_size, found.st_ino, found.st_ctime_ns) for found in map(stat, names))
    small = sum(size for size, _, _ in versions) < REMEMBERED_BYTES
    return read(scan(*names), *names) if small else _remembered(scan, read, names, versions)


@functools.lru_cache(maxsize=4)
def _remembered(scan: Callable[..., Scan], read: Callable[..., Any], paths: tuple[str, ...], versions: tuple) -> Any:
    places = _places.get()
    return read(_kept(scan, paths, places) if places else scan(*paths), *paths)


def _kept(scan: Callable[..., Scan], paths: tuple[str, ...], places: Places) -> Scan:
    name = Path("indexes", f"kitlib-{fingerprint_files(paths)[:16]}.npz")
    own, times = places.own / name, [stat(path).st_mtime_ns for path in paths]

    def fits(index: Scan) -> bool:
        return index["scanned"] == times or places.goes_on()

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(UserError):  # a folder that cannot be written is named below
            stack.enter_context(locked(own.parent, waiting=lambda: None))  # one process scans for all
        found = _load(own)
        if found and found["times"] == times and fits(found):
            return found
        # An index of our own that no longer fits shows an edit, and then no attached one is borrowed.
        attached = [] if found else [folder / name for folder in places.others()]
        borrowed = next((other for other in map(_load, attached) if other and fits(other)), None)
        found = borrowed or scan(*paths) | {"scanned": times}
        try:
            write_whole(own, _encoded(found | {"version": VERSION, "times": times}))
        except UserError as error:
            warn(f"{paths[0]} will be scanned again, as its index cannot be kept. {error}")
    return found


def _encoded(found: Scan) -> bytes:
    arrays: Scan = {key: value for key, value in found.items() if isinstance(value, np.ndarray)}
    rest = json.dumps({key: value for key, value in found.items() if key not in arrays}).encode()
    file = io.BytesIO()
    np.savez_compressed(file, json=np.frombuffer(rest, np.uint8), **arrays)
    return file.getvalue()


def _load(path: Path) -> Scan | None:
    """None if it is absent, damaged or of another version: a scan finds the same again."""
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as stored:
            found = dict(stored)
        found |= json.loads(found.pop("json").tobytes())
        return found if found["version"] == VERSION else None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        return None
