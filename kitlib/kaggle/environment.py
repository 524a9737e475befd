"""Whether this is a Kaggle session, of which kind, and where its folders are."""

import contextlib
import os
import tempfile
from pathlib import Path

from kitlib.errors import UserError
from kitlib.files import read_json, write_json

HOURS, TPU_HOURS = 12.0, 9.0  # a session is killed after these
ROOT_VARIABLE = "KITLIB_KAGGLE_ROOT"  # set by rehearse, where /kaggle is a temporary folder
REHEARSAL_ROOT = "kaggle-root"  # that folder's name


def on_kaggle() -> bool:
    return bool(os.environ.get("KAGGLE_KERNEL_RUN_TYPE"))


def saved_version() -> bool:
    """Whether this is "Save & Run All": nobody watches, and the output is kept only if the notebook completes."""
    return os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"


def interactive() -> bool:
    return os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Interactive"


def scoring() -> bool:
    """Whether a submission is being scored, so that the test files are the hidden ones."""
    return bool(os.environ.get("KAGGLE_IS_COMPETITION_RERUN"))


def root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE, "/kaggle"))


def working() -> Path:
    """The session's output. Off Kaggle, the current folder."""
    return root() / "working" if on_kaggle() else Path.cwd()


def scratch() -> Path:
    """Space that does not count as output and is gone after the session."""
    folder = root() / "temp" if on_kaggle() else Path(tempfile.gettempdir())
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def session_start(kernel_start: float) -> float:
    """When the time limit began to count. Restarting the kernel of an interactive session does not restart it."""
    if not interactive():
        return kernel_start
    note = scratch() / "kitlib-session.json"  # outlives a kernel but, unlike the output, never a session
    with contextlib.suppress(UserError):
        return min(float(read_json(note, 1)["start"]), kernel_start)
    write_json(note, {"start": kernel_start}, 1)
    return kernel_start
