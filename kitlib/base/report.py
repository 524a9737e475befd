"""Everything that kitlib prints goes through here."""

import sys

from kitlib.base import ranks


def say(text: str) -> None:
    if ranks.is_first():
        print(text, flush=True)


def warn(text: str) -> None:
    if ranks.is_first():
        print(f"Warning: {text}", file=sys.stderr, flush=True)


def shout(text: str) -> None:
    """For an error that is not raised, and must not be overlooked in a long log."""
    rule = "!" * 80
    warn(f"\n{rule}\n{text}\n{rule}")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
