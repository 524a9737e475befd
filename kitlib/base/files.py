"""Files that are written whole or not at all, and JSON that carries a format version."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from kitlib.base.errors import UserError

PACKAGE = str(Path(__file__).parent.parent) + os.sep
STDLIB = sysconfig.get_path("stdlib")
_check: ContextVar[Callable[[Path, int], None] | None] = ContextVar("check", default=None)
_locks: set[int] = set()  # the handles of the folders that this process holds


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a message that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            fix = "The disk is full: free some space and run again. What was saved before is intact."
        elif error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            fix = "The folder is read-only: choose an output folder that you can write to."
        elif error.errno in (errno.ENOTDIR, errno.EEXIST, errno.EISDIR):
            fix = "A file stands where a folder should be, or the reverse: choose another path."
        else:
            raise
        raise UserError(f"{path} cannot be written ({error.strerror}).\n{fix}") from error


@contextlib.contextmanager
def checking(check: Callable[[Path, int], None] | None) -> Iterator[None]:
    """Within the block, `check(path, bytes)` is called before each `write_whole`, and may refuse it."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def write_whole(path: Path, *parts: bytes) -> None:
    """Replace `path` in one step, so that a kill or a full disk leaves the old file as it was."""
    if check := _check.get():
        check(path, sum(map(len, parts)))
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def write_json(path: Path, content: dict[str, Any], version: int) -> None:
    write_whole(path, json.dumps({"version": version, **content}, indent=1).encode() + b"\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Read what `write_json` wrote, in any format up to `version`."""
    try:
        content = json.loads(path.read_bytes())
        found = int(content.pop("version"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise UserError(f"{path} is missing or damaged ({error}).\nRestore it from an earlier copy.") from error
    require_version(path, found, version)
    return content


def require_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise UserError(f"{path} has format {found}, and this kitlib reads up to {known}.\nUse a newer kitlib.")


@contextlib.contextmanager
def locked(folder: Path, waiting: Callable[[], None] | None = None) -> Iterator[int]:
    """Hold a folder for this process. The system lets go when the process ends, however it ends.

    A folder that another process holds is refused, or with `waiting`, waited for: it is called often and may raise.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    _locks.add(handle)
    try:
        attempts = itertools.count()
        while _held_elsewhere(handle):
            if waiting:
                waiting()
            elif next(attempts) == 30:  # the children of a killed process take a moment to follow it
                raise UserError(
                    f"{folder} is in use by another process.\nStop that one, or choose another output folder."
                )
            time.sleep(0.1)
        yield handle
    finally:
        _locks.discard(handle)
        os.close(handle)


def _forget_locks() -> None:
    """A forked worker of a DataLoader would otherwise hold the folder for as long as it lives."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_forget_locks)


def _held_elsewhere(handle: int) -> bool:
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks, and there the work goes on without one
        return isinstance(error, BlockingIOError)
    return False


def size_of(*paths: Path) -> int:
    """Of files and folders, each counted once. A link counts as itself, not as what it leads to."""
    found = {os.fspath(path) for path in paths if not path.is_dir()}
    found |= {os.path.join(parent, name) for path in paths for parent, _, names in os.walk(path) for name in names}
    total = 0
    for file in found:
        with contextlib.suppress(OSError):  # removed meanwhile
            total += os.lstat(file).st_size
    return total


def is_users_file(path: str) -> bool:
    """Whether it is a notebook's cell or a file of the user's, rather than Python's, a library's or kitlib's."""
    is_installed = "site-packages" in path or "dist-packages" in path
    return not is_installed and not path.startswith((PACKAGE, STDLIB, "<frozen"))
