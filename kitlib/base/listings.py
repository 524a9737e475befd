"""What folders hold, remembered while they are unchanged. On a network, listing a large one takes minutes."""

import itertools
import os
import time
from typing import NamedTuple

LEAST_ENTRIES = 2001  # that a glance reads, so that it serves all other glances
SETTLED_SECONDS = 2  # a folder's times may be this coarse, and then do not show a second change
MOST_NAMES = 20_000_000  # that are remembered


class Listing(NamedTuple):
    version: tuple[int, ...]
    names: list[str]  # in the order of the file system
    folders: frozenset[str]
    whole: bool


known: dict[str, Listing] = {}  # child processes are given their parent's
_names_read = 0


def entries(folder: str | os.PathLike[str], limit: int | None = None) -> list[tuple[str, bool]]:
    """Up to `limit` names, each with whether it is a folder."""
    path, status = os.path.abspath(folder), os.stat(folder)
    version = status.st_dev, status.st_ino, status.st_size, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns
    found = known.get(path)
    if not (found and found.version == version and (found.whole or (limit and limit <= len(found.names)))):
        settled = time.time() - status.st_ctime > SETTLED_SECONDS
        found = _read(path, version, limit and max(limit, LEAST_ENTRIES))
        if settled:
            _remember(path, found)
    return [(name, name in found.folders) for name in found.names[:limit]]


def _read(path: str, version: tuple[int, ...], limit: int | None) -> Listing:
    with os.scandir(path) as scan:
        kinds = {entry.name: entry.is_dir() for entry in itertools.islice(scan, limit)}
    folders = frozenset(name for name, is_folder in kinds.items() if is_folder)
    return Listing(version, list(kinds), folders, whole=len(kinds) != limit)


def _remember(path: str, listing: Listing) -> None:
    global _names_read
    _names_read += len(listing.names)
    if _names_read > MOST_NAMES:
        known.clear()
        _names_read = len(listing.names)
    known[path] = listing
