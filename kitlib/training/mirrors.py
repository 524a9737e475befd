"""Classes that a flip turns into each other, such as left and right arrows, which the augmentation would then ruin.

The data plainly shows it where two classes lie apart, and the flip takes the mean image of one close to the other's.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from kitlib.base import machine, threads
from kitlib.base.errors import brief
from kitlib.base.report import warn
from kitlib.feed import order, targets
from kitlib.feed.augment import Augment
from kitlib.feed.caching.cache import Cache
from kitlib.feed.dataset import Dataset
from kitlib.feed.pipeline import Pipeline

MOST_ROWS, FEWEST_ROWS, MOST_BYTES = 1024, 64, 256 << 20  # that are read
SIDE, SMALL = 48, 16  # at which images are read, and compared
MOST_CLASSES = 64  # the commonest; in so small a sample, no more can have enough images
FEWEST_OF_A_CLASS = 8
CLOSER = 0.4  # the share of the distance between two means that the flip leaves, at most
OVERLAP = 0.1  # the share of each class that may lie on the other's side
FLIPS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "hflip": lambda images: images[..., ::-1],
    "vflip": lambda images: images[..., ::-1, :],
    "transpose": lambda images: images.swapaxes(-1, -2),
}
OF_ALBUMENTATIONS = {
    "HorizontalFlip": ["hflip"],
    "VerticalFlip": ["vflip"],
    "Transpose": ["transpose"],
    "D4": list(FLIPS),
    "SquareSymmetry": list(FLIPS),
}


def warn_of_mirrored_classes(cache: Cache, rows: np.ndarray, augment: Augment | Pipeline, chosen: bool = True) -> bool:
    """Returns whether it did. `rows` are those to train on, and an `augment` that is not `chosen` is the default."""
    flips = _flips_in(augment)
    if not flips:
        return False
    together = [some for count in (1, 2, 3) for some in itertools.combinations(flips, count)]  # two turn 6 into 9
    for classes, some in itertools.product(_views(cache, _sample(cache, rows)), together):
        if pair := _mirrored(classes, some):
            warn(
                f"The augmentation's {' with '.join(some)} makes {brief(pair[0])} look like {brief(pair[1])}, and "
                "leaves the label as it was. The model may never learn to tell them apart.\n"
                f"{_remedy(some[-1], augment, chosen)} Leave `tta` at 1, too."
            )
            return True
    return False


def _remedy(flip: str, augment: Augment | Pipeline, chosen: bool) -> str:
    if not chosen:
        return f"So this run trains with {flip}=0. Any `augment` but the default one is used as it is written."
    if isinstance(augment, Augment):
        return f"In the recipe, set {flip}=0 in kit.Augment."
    return "In the recipe, take that flip out of the pipeline."


def _flips_in(augment: Augment | Pipeline) -> list[str]:
    if isinstance(augment, Augment):
        return [name for name in FLIPS if getattr(augment, name)]
    used = {name for step in _steps(augment.compose) for name in OF_ALBUMENTATIONS.get(type(step).__name__, ())}
    return [name for name in FLIPS if name in used]


def _steps(compose: Any) -> Iterator[Any]:
    for step in getattr(compose, "transforms", ()):
        if getattr(step, "p", 0):  # ColorJitter lists functions
            yield step
            yield from _steps(step)


def _flipped(images: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    for name in names:
        images = FLIPS[name](images)
    return images


def _sample(cache: Cache, rows: np.ndarray) -> np.ndarray:
    affordable = 4 * FEWEST_ROWS if cache.storage == "source" else MOST_BYTES // cache.example(rows[0]).pixels.nbytes
    return order.shuffled(rows, order.key("mirrors"))[: np.clip(affordable, FEWEST_ROWS, MOST_ROWS)]


def _small(cache: Cache, row: int) -> np.ndarray:
    """The image in grey, or in segmentation a plane for each class."""
    masks = cache.mask(row)
    if masks is None:
        return _resized(cache.image(row), SIDE).mean(axis=2, dtype=np.float32)
    return np.array([_resized(plane, SMALL) for plane in masks.transpose(2, 0, 1)[: len(cache.data.schema.classes)]])


def _resized(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)


def _views(cache: Cache, rows: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    """Ways to look at the data: in each, the small pictures of every class."""
    images = np.array(list(threads.overlapped(lambda at: _small(cache, int(rows[at])), len(rows), machine.cores())))
    if cache.data.masks is not None:
        planes = zip(cache.data.schema.classes, images.swapaxes(0, 1), strict=True)
        yield {f"the mask {name!r}": _standard(own[own.any(axis=(1, 2))]) for name, own in planes}
        return
    members = _classes(cache.data, rows)
    for view in images, map(_object, images):
        small = _standard(np.array([_resized(image, SMALL) for image in view]))
        yield {name: small[member] for name, member in members.items()}


def _object(image: np.ndarray) -> np.ndarray:
    """The box round what stands out from the ground, wherever that is and however large."""
    contrast = np.abs(image - np.median(image))
    left, top, width, height = cv2.boundingRect((contrast >= contrast.max() / 2).astype(np.uint8))
    return cv2.resize(contrast[top : top + height, left : left + width], (SIDE, SIDE))


def _standard(images: np.ndarray) -> np.ndarray:
    return (images - images.mean(axis=(1, 2), keepdims=True)) / (images.std(axis=(1, 2), keepdims=True) + 1e-3)


def _mirrored(classes: dict[str, np.ndarray], flips: tuple[str, ...]) -> tuple[str, str] | None:
    names = [name for name, images in classes.items() if len(images) >= FEWEST_OF_A_CLASS]
    means = np.array([classes[name].mean(axis=0) for name in names]).reshape(-1, SMALL, SMALL)
    plain, flipped = (part.reshape(-1, SMALL * SMALL) for part in (means, _flipped(means, flips)))
    for one, other in np.argwhere(cdist(flipped, plain) < CLOSER * cdist(plain, plain)):
        if _lie_apart(classes[names[one]], classes[names[other]]):
            return names[one], names[other]
    return None


def _lie_apart(first: np.ndarray, second: np.ndarray) -> bool:
    """Means can mirror each other by chance, as where one class happens to have more left eyes."""
    direction = first.mean(axis=0) - second.mean(axis=0)
    high, low = (np.tensordot(images, direction) for images in (first, second))
    return np.quantile(high, OVERLAP) > np.quantile(low, 1 - OVERLAP)


def _classes(data: Dataset, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Which of the rows are of each class. A number, such as a steering angle, is high or low."""
    labels, classes = targets.plain(data, rows), data.schema.classes
    members: dict[str, np.ndarray] = {}
    if data.schema.kind.numbers:
        for name, values in zip(classes[:MOST_CLASSES], labels.reshape(len(rows), -1).T, strict=False):
            low, high = pd.Series(values).quantile([0.25, 0.75])
            members |= {f"a low {name!r}": values <= low, f"a high {name!r}": values >= high}
        return members
    counts = targets.class_counts(data, rows)
    assert counts is not None
    common = np.argsort(-counts, kind="stable")[:MOST_CLASSES]
    columns = labels[:, None] == common if labels.ndim == 1 else labels[:, common] > 0.5
    for number, member in zip(common, columns.T, strict=True):
        members[repr(classes[number])] = member
        if data.schema.kind.labels:
            members[f"an image without {classes[number]!r}"] = ~member
    return members
