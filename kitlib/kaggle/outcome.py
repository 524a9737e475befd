"""How a saved version ended, read from the status files in its output. rehearse and relay go by this."""

import contextlib
import json
from pathlib import Path
from typing import Any

from kitlib.host import status
from kitlib.host.mounts import listing

STATES = ("failed", "running", "paused", "finished")


def read_status(output: Path) -> dict[str, Any]:
    """That of the least finished run which the version worked on, with the progress of all. Empty if there is none."""
    found = []
    for file in listing(output):
        if file.name in (status.OF_RUN, status.OF_SESSION):
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):  # somebody else's file
                content = json.loads((output / file).read_bytes())
                if content["state"] in STATES and isinstance(content["progress"], str):
                    found.append(content)
    worked_on = [content for content in found if not content.get("carried")] or found
    if any(content.get("sweep") for content in found):  # it goes on past an experiment that fails
        worked_on = [content for content in worked_on if content["state"] != "failed"]
    if not worked_on:
        return {}
    return {**min(worked_on, key=_urgency), "overall": [content["progress"] for content in worked_on]}


def _urgency(content: dict[str, Any]) -> tuple[int, int]:
    """The least finished first. Among equals a sweep speaks for its runs, and the furthest sweep for the others."""
    return STATES.index(content["state"]), -1 - content["step"] if content.get("sweep") else 0


def made_progress(before: dict[str, Any], now: dict[str, Any]) -> bool:
    return now["overall"] != before.get("overall", [before.get("progress")])


def is_done(found: dict[str, Any], epochs: int) -> bool:
    """Whether another session with these settings would add nothing. With epochs=0 only the cache is wanted."""
    cached = found.get("state") == "paused" and found.get("cached", False)
    return found.get("state") == "finished" or (epochs == 0 and cached)
