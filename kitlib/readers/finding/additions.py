"""Test pictures in several folders, as when a second stage or an addition came later."""

import posixpath
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.data.tables import listed
from kitlib.loading.source import Joined
from kitlib.readers.finding import layout, row_arrays, tree
from kitlib.readers.finding.matching import ABSENT, Finder, Pictures, find_id, locate, open_pictures
from kitlib.readers.parts import Reading


def other_folders(place: Path) -> list[Path]:
    """The test folders that lie with `place` beside the training data, those that continue its name first."""
    while place.parent.stem == place.name != "":  # an archive is often unpacked into a folder of its own name
        place = place.parent
    if layout.split_of(place.name) != "test" or not layout.named_for(place.parent, "train"):
        return []
    others = [path for path in layout.named_for(place.parent, "test") if path.parent == place.parent and path != place]
    others = [path for path in others if tree.is_folder(path) and layout.kind(path) == layout.kind(place)]
    others = [path for path in others if layout.kind(path) or row_arrays.holds_arrays(path)]
    return sorted(others, key=lambda path: not path.name.startswith(place.stem))


def completed(pictures: Pictures, others: list[Path], wanted: pd.DataFrame | None, reading: Reading) -> Pictures:
    """With those pictures of the other folders that the `wanted` rows name and do not find."""
    if not others or pictures.names is None:
        return pictures
    if wanted is None:
        reading.notes.append(
            f"Only {pictures.place.name} is predicted, not {listed(path.name for path in others)}. "
            "Set `sample` to a table that names all the images, or `test` (for predict, `data`) to another folder."
        )
        return pictures
    for other in others:
        finder = Finder(pictures.names or [])
        if id := find_id(wanted, finder, reading.asked, "The test table"):
            wanted = wanted[[id]][locate(wanted[id], finder)[0] == ABSENT]
        if not len(wanted):
            break
        pictures = _with_wanted(pictures, other, wanted, reading)
    return pictures


def _with_wanted(pictures: Pictures, other: Path, wanted: pd.DataFrame, reading: Reading) -> Pictures:
    more = open_pictures(layout.descend(other), "test")
    # Ids may tell the folders apart, as in test_stg2/1.jpg.
    wrapper = len(posixpath.commonprefix(more.names or []).rpartition("/")[0])
    names = [f"{other.name.removesuffix('.zip')}/{name[wrapper:].lstrip('/')}" for name in more.names or ()]
    finder = Finder(names)
    if not (id := find_id(wanted, finder, reading.asked, "The test table")):
        return pictures
    found = locate(wanted[id], finder)[0]
    found = np.unique(found[found >= 0])
    source = Joined([pictures.take(np.arange(len(pictures))), more.take(found)])
    return Pictures(pictures.place, [*(pictures.names or ()), *(names[at] for at in found)], packed=source)
