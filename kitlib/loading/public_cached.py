"""`kit.cached`: the decode-once cache for the user's own Dataset, on this host and under its clock."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from kitlib.base import checks, ranks
from kitlib.base.checks import Location, Size
from kitlib.base.report import say
from kitlib.host import status
from kitlib.host.current import current_host
from kitlib.loading.cached import CachedImages, cache_images
from kitlib.runs.quota import GIB, DiskQuota
from kitlib.session.clock import open_clock, start_clock

CACHES = "kitlib-cache"
SCRATCH_GB = 55  # what Kaggle allows there


def cached(
    paths: Iterable[Any],
    size: Size = 256,
    folder: Location = CACHES,
    load: Callable[[Any], np.ndarray] | None = None,
    *,
    hours: float = 9.0,
) -> CachedImages:
    """Decode and shrink each image once. `images[i]` is then an RGB array, height x width x 3, in any worker.

    paths: the image files, in the order of your table.
    size: the shorter side in pixels, or (height, width).
    folder: where the cache is kept. On Kaggle, one among the inputs is copied rather than built again.
    load: for what is not a picture file: a function from an item of `paths` to an array.
    hours: this session's time limit; inside a `kit.Session`, that one's. At the limit the work so far is kept, and
        the other images are decoded when they are asked for.

    Example: images = kit.cached(table["path"], size=256, folder="cache")
    """
    host, folder = current_host(), Path(checks.path("folder", folder)).expanduser()
    clock = open_clock.get() or start_clock(host, min(checks.number("hours", hours, 1e-9), host.hours))

    def stop(done: int, total: int) -> bool:
        return clock.interrupted or clock.left() <= 0

    account = DiskQuota(host, host.output_gb)
    room: dict[str, Any] = {}
    if host.keeps(folder):  # checkpoints push a cache out of the output when they need its room
        room = {"disk": int(max(account.free(), 0)), "scratch": (host.scratch() / CACHES, SCRATCH_GB * GIB)}
    images = cache_images(paths, size, folder, load, stop=stop, reuse=host.caches(), **room)
    note = folder / "kitlib-unfinished" / status.OF_SESSION  # so that rehearse and relay see the progress
    if images.stored < len(images):
        say(f"Caching paused at {images.stored:,} of {len(images):,} images. The next session goes on with it.")
        if host.output and ranks.is_first():
            status.note(note, progress=f"{images.stored} images cached")
    elif ranks.is_first():
        shutil.rmtree(note.parent, ignore_errors=True)
    return images
