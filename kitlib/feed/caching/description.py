"""A cache's cache.json, by which it is found."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kitlib.base import compound, files
from kitlib.base.compound import Size
from kitlib.base.errors import UserError
from kitlib.feed.caching.records import VERSION, VERSION_WITH_GAPS, VERSION_WITH_VALUES
from kitlib.feed.caching.shrink import Shrinker
from kitlib.feed.form import PHOTOGRAPHS, Form

NAME = "cache.json"


class Described(NamedTuple):
    size: Size
    storage: str
    form: Form | None  # None if it was made under the first rules, which read anything as a photograph


def read(folder: Path) -> dict[str, Any]:
    """Empty if it is absent, damaged or a newer kitlib's."""
    with contextlib.suppress(UserError):
        return files.read_json(folder / NAME, VERSION_WITH_VALUES)
    return {}


def write(folder: Path, shrinker: Shrinker, storage: str, gaps: bool, tick: Callable[[], None]) -> None:
    size, form = shrinker.size if isinstance(shrinker.size, int) else list(shrinker.size), shrinker.form
    content = {"fingerprint": shrinker.fingerprint, "images": len(shrinker.data), "size": size, "storage": storage}
    content |= {"gaps": True} if gaps else {}
    if {key: value for key, value in read(folder).items() if key != "form"} == content:
        return
    content |= {"form": form.stored()} if form else {}
    version = VERSION_WITH_VALUES if form not in (None, PHOTOGRAPHS) else VERSION_WITH_GAPS if gaps else VERSION
    with files.locked(folder, tick):
        files.write_json(folder / NAME, content, version)


def matching(shrinker: Shrinker, parents: Sequence[Path]) -> Iterator[Described]:
    """The caches of this data and `preprocess` within these folders, at any size and in any form."""
    for path in (path for parent in parents for path in sorted(Path(parent).glob(f"*/{NAME}"))):
        found = read(path.parent)
        with contextlib.suppress(UserError, KeyError, TypeError):
            form = Form(**found["form"]) if "form" in found else None
            if found["fingerprint"] in shrinker.fingerprints(form):
                yield Described(compound.size("size", found["size"]), found["storage"], form)
