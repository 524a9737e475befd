"""The small file that says how a run stands. It is only a report: the checkpoints hold the truth."""

import math
from pathlib import Path
from typing import Any

from kitlib.base.errors import UserError
from kitlib.base.files import read_json, write_json
from kitlib.host.local import Host

VERSION = 1
OF_RUN = "status.json"
OF_SESSION = "kitlib-status.json"  # that folder is the user's, who may have a status.json of their own
RUN_FILES = ("settings.json", "recipe_defaults.py")  # the first alone is a common name
PRACTICE_DATA = "kitlib-sample"  # the folder of the built-in data, by which a run on it is known
NEW = {"state": "paused", "step": 0, "total_steps": None, "sessions": 0, "error": None, "progress": ""}


def is_run(folder: Path) -> bool:
    return all((folder / name).is_file() for name in RUN_FILES)


def read(path: Path) -> dict[str, Any]:
    try:
        return NEW | read_json(path, VERSION)
    except UserError:  # the next save writes it again
        return dict(NEW)


def note(path: Path, **changes: Any) -> None:
    for key, value in changes.items():
        if isinstance(value, float) and not math.isfinite(value):  # JSON has no word for these
            changes[key] = None
    write_json(path, read(path) | changes, VERSION)


def going_on(name: str, status: dict[str, Any]) -> str:
    """The first words of the session after the one that left `status`."""
    return f"Going on with the run {name!r}: session {status['sessions'] + 1}, step {status['step']:,}"


def next_steps(name: str, status: dict[str, Any], host: Host) -> str | None:
    """How to go on with a paused run on a host that ends sessions, and how to see that it worked."""
    clicks = host.how_to_go_on()
    check = f'Its log must show "{going_on(name, status)}". If {name!r} starts anew instead, cancel that version.'
    return clicks and f"{clicks}\n{check}"
