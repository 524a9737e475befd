"""A bounded look at what a folder holds, for when the reader cannot make out its layout."""

import collections
import re
from dataclasses import dataclass
from pathlib import Path

from kitlib.base.errors import UserError, brief
from kitlib.data.tables import listed
from kitlib.readers.finding import layout, tree

# Inputs are network-backed and may hold millions of files.
TOPS, FOLDERS, ENTRIES = 24, 64, 1000  # folders at the top, folders opened in each, and entries read in each of those
_SUFFIX = re.compile(r"\.(?:(?:tar|csv|nii)\.)?[a-z0-9]{1,8}$")


@dataclass
class Place:
    name: str  # a folder or zip file in the root; "" for the root's own files
    files: list[str]  # some of its files, as paths from the root
    whole: bool  # whether those are all


def suffix(name: str) -> str:
    found = _SUFFIX.search(name.lower())
    return found[0] if found else ""


def look(root: Path) -> list[Place]:
    """The root's own files, and then each folder's. Those of the training split come first."""
    folders, files = tree.entries(root, ENTRIES)
    folders += [name for name in files if suffix(name) == ".zip"]
    folders.sort(key=lambda name: (layout.split_of(name) != "train", not layout.split_of(name)))
    own = Place("", [name for name in files if name not in folders], len(folders) + len(files) < ENTRIES)
    return [own, *(_inside(root, name) for name in folders[:TOPS])]


def describe(places: list[Place]) -> list[str]:
    """A line for each extension, the commonest first."""
    totals = collections.Counter(suffix(name) for place in places for name in place.files)
    lines = []
    for ending, _ in totals.most_common(8):
        found = []
        for place in places:
            names = [name for name in place.files if suffix(name) == ending]
            count = f"{'' if place.whole else 'at least '}{len(names):,}"
            if not place.name and len(names) <= 4:
                found += names
            elif names:
                example = "" if any(" in " in text for text in found) else f", such as {brief(names[0])}"
                found.append(f"{count} in {brief(place.name) or 'the top folder'}{example}")
        more = f"; and {len(found) - 6} more" if len(found) > 6 else ""
        lines.append(f"{ending or 'no extension'}: {'; '.join(found[:6])}{more}")
    if rest := [ending or "no extension" for ending, _ in totals.most_common()[8:]]:
        lines.append(f"also {listed(rest, 10)}")
    return lines


def _inside(root: Path, top: str) -> Place:
    """Depth first, so that files are reached however many folders there are."""
    place, pending = Place(top, [], True), [top]
    for _ in range(FOLDERS):
        if not pending or len(place.files) >= ENTRIES:
            break
        folder = pending.pop()
        try:
            folders, files = tree.entries(root / folder, ENTRIES)
        except UserError:  # a damaged archive or a closed folder must not hide the message that this look is for
            place.whole = False
            continue
        place.whole &= len(folders) + len(files) < ENTRIES
        place.files += [f"{folder}/{name}" for name in files]
        pending += [f"{folder}/{name}" for name in reversed(folders)]
    place.whole &= not pending
    return place
