"""An albumentations pipeline in the place of `Augment`. It is known by its methods: albumentations is not imported."""

import copy
import random
import threading
from typing import Any

import numpy as np

from kitlib.base import report
from kitlib.base.errors import UserError
from kitlib.feed.augment import Augment
from kitlib.feed.caching.shrink import Example, rgb
from kitlib.feed.warp import resize_masks
from kitlib.pictures.resize import resize

Channels = tuple[float, ...]


class Pipeline:
    def __init__(self, compose: Any) -> None:
        if not (hasattr(compose, "transforms") and hasattr(compose, "set_random_state")):
            raise UserError(
                f"augment is a {type(compose).__module__}.{type(compose).__name__}, which the loader cannot seed.\n"
                "Use kit.Augment(...), or Compose([...]) from albumentations 2."
            )
        self.compose = copy.deepcopy(compose)
        _strip(self.compose)
        self.copies = threading.local()  # a pipeline keeps its generators and its last draws in itself
        self.warned = False

    def draw(self, seeds: np.ndarray, size: tuple[int, int]) -> list[Any]:
        return seeds.tolist()

    def apply(self, example: Example, draw: Any, image: np.ndarray, masks: np.ndarray | None) -> None:
        if not hasattr(self.copies, "compose"):
            self.copies.compose = copy.deepcopy(self.compose)
        self.copies.compose.set_random_state(np.random.default_rng(draw), random.Random(draw))
        extra = {} if example.masks is None else {"mask": example.masks.transpose(1, 2, 0).copy()}
        try:
            result = self.copies.compose(image=rgb(example.pixels), **extra)
        except Exception as error:
            error.add_note(f"augment raised this on an image that the cache holds at {example.pixels.shape[:2]} pixels")
            raise
        pixels = result["image"]
        if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8:
            raise UserError(
                f"The albumentations pipeline returns {pixels.dtype}, and the loader passes on uint8.\n"
                "Remove ToFloat and any normalisation per image: images are normalised on the device."
            )
        if pixels.shape[2:] not in ((), (1,), (3,)):
            raise UserError(
                f"The albumentations pipeline returns an image of shape {pixels.shape}.\n"
                "Return HxWx3 or HxW. The loader puts the channels first itself."
            )
        if pixels.shape[:2] not in (image.shape[:2], example.pixels.shape[:2]) and not self.warned:
            self.warned = True
            report.warn(f"The pipeline gives {pixels.shape[:2]} pixels; they are resized to size={image.shape[:2]}.")
        resize(pixels if pixels.shape[2:] == (3,) else rgb(pixels), image)
        if masks is not None:
            # With another type, OpenCV would return a new array and leave the batch unwritten.
            resize_masks(np.atleast_3d(result["mask"]).astype(np.uint8, copy=False).transpose(2, 0, 1), masks)


def for_loader(augment: Any) -> Augment | Pipeline:
    """What a loader applies, from whatever `augment` may be."""
    if augment is None:
        return Augment()
    return augment if isinstance(augment, (Augment, Pipeline)) else Pipeline(augment)


def normalisation(augment: Any) -> tuple[Channels, Channels] | None:
    """Mean and deviation, for values from 0 to 1, of a pipeline's `Normalize`. The loader leaves that step out."""
    for step in getattr(augment, "transforms", ()):
        if _normalises(step):
            mean, std = (np.broadcast_to(part, 3) * (step.max_pixel_value / 255) for part in (step.mean, step.std))
            return tuple(mean.tolist()), tuple(std.tolist())
        if found := normalisation(step):
            return found
    return None


def _normalises(step: Any) -> bool:
    return type(step).__name__ == "Normalize" and getattr(step, "normalization", None) == "standard"


def _strip(compose: Any) -> None:
    kept = [step for step in compose.transforms if not _normalises(step) and type(step).__name__ != "ToTensorV2"]
    compose.transforms = kept
    for step in kept:
        if hasattr(step, "transforms"):
            _strip(step)
