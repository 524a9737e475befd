"""An albumentations pipeline in the place of `Augment`. It is known by its methods: albumentations is not imported."""

import copy
import random
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np

from kitlib.base import report
from kitlib.base.errors import UserError
from kitlib.loading.augment import Augment
from kitlib.loading.cache import Example
from kitlib.loading.normalize import ChannelStats, rescaled
from kitlib.loading.pixels import resize, resize_masks, rgb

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
        pixels = self._changed(rgb(example.pixels), example.masks, draw, image.shape[:2], masks)
        if pixels.shape[2:] not in ((), (1,), (3,)):
            raise UserError(
                f"The albumentations pipeline returns an image of shape {pixels.shape}.\n"
                "Return HxWx3 or HxW. The loader puts the channels first itself."
            )
        resize(pixels if pixels.shape[2:] == (3,) else rgb(pixels), image)

    def apply_to_values(
        self, example: Example, draw: Any, image: np.ndarray, masks: np.ndarray | None, levels: ChannelStats
    ) -> None:
        """albumentations takes floats from 0 to 1, so the values go there and back. Grey goes as RGB, as in 8 bits."""
        if _first_step(self.compose, _is_normalize):
            raise UserError(
                "The pipeline normalises each image by itself, and validation and test images would not be.\n"
                "Remove that Normalize. For the same effect on all images, do it in `preprocess` or `load`."
            )
        grey, unit = image.shape[2] == 1, levels.to_unit(example.pixels)
        given = rgb(unit) if grey else unit
        unit = np.atleast_3d(self._changed(given, example.masks, draw, image.shape[:2], masks))
        if unit.shape[2] != given.shape[2]:
            raise UserError(
                f"The albumentations pipeline turns {given.shape[2]} channels into an image of shape {unit.shape}.\n"
                "Keep the channels, and leave them last. Choose among them in `preprocess` or `load`."
            )
        resize(cv2.cvtColor(unit, cv2.COLOR_RGB2GRAY) if grey else unit, image)
        start, width = levels.window
        rescaled(image, width, start, image)

    def _changed(
        self, pixels: np.ndarray, planes: np.ndarray | None, draw: Any, size: tuple[int, ...], masks: np.ndarray | None
    ) -> np.ndarray:
        """What the pipeline makes of the pixels. What it makes of the mask's `planes` is written into `masks`."""
        if not hasattr(self.copies, "compose"):
            self.copies.compose = copy.deepcopy(self.compose)
        self.copies.compose.set_random_state(np.random.default_rng(draw), random.Random(draw))
        extra = {} if planes is None else {"mask": planes.transpose(1, 2, 0).copy()}
        try:
            result = self.copies.compose(image=pixels, **extra)
        except Exception as error:
            error.add_note(f"augment raised this on an image that the cache holds at {pixels.shape[:2]} pixels")
            raise
        changed = result["image"]
        if not isinstance(changed, np.ndarray) or changed.dtype != pixels.dtype:
            raise UserError(
                f"The albumentations pipeline returns {changed.dtype}, and the loader passes on {pixels.dtype}.\n"
                "Remove ToFloat, FromFloat and any normalisation per image: images are normalised on the device."
            )
        if changed.shape[:2] not in (size, pixels.shape[:2]) and not self.warned:
            self.warned = True
            report.warn(f"The pipeline gives {changed.shape[:2]} pixels; they are resized to size={size}.")
        if masks is not None:
            # With another type, OpenCV would return a new array and leave the batch unwritten.
            resize_masks(np.atleast_3d(result["mask"]).astype(np.uint8, copy=False).transpose(2, 0, 1), masks)
        return changed


def for_loader(augment: Any) -> Augment | Pipeline:
    """What a loader applies, from whatever `augment` may be."""
    if augment is None:
        return Augment()
    return augment if isinstance(augment, (Augment, Pipeline)) else Pipeline(augment)


def normalisation(augment: Any) -> tuple[Channels, Channels] | None:
    """Mean and deviation, for values from 0 to 1, of a pipeline's `Normalize`. The loader leaves that step out."""
    step = normalize_step(augment)
    if step is None:
        return None
    mean, std = (part * (step.max_pixel_value / 255) for part in mean_and_std(step, 3))
    return tuple(mean.tolist()), tuple(std.tolist())


def normalize_step(augment: Any) -> Any:
    """The pipeline's `Normalize` with a fixed mean and deviation, if it has one."""
    return _first_step(augment, _normalises)


def mean_and_std(step: Any, channels: int) -> tuple[np.ndarray, np.ndarray]:
    if not {np.size(step.mean), np.size(step.std)} <= {1, channels}:
        raise UserError(
            f"The pipeline's Normalize has mean={step.mean} and std={step.std}, for images of {channels} channels.\n"
            "Remove it, and a run fits those on its training images. Or give a number for each channel."
        )
    return np.broadcast_to(step.mean, channels), np.broadcast_to(step.std, channels)


def _first_step(compose: Any, wanted: Callable[[Any], bool]) -> Any:
    for step in getattr(compose, "transforms", ()):
        found = step if wanted(step) else _first_step(step, wanted)
        if found is not None:
            return found
    return None


def _is_normalize(step: Any) -> bool:
    return type(step).__name__ == "Normalize"


def _normalises(step: Any) -> bool:
    return _is_normalize(step) and getattr(step, "normalization", None) == "standard"


def _strip(compose: Any) -> None:
    kept = [step for step in compose.transforms if not _normalises(step) and type(step).__name__ != "ToTensorV2"]
    compose.transforms = kept
    for step in kept:
        if hasattr(step, "transforms"):
            _strip(step)


KEYS = {"train": "train", "valid": "valid", "val": "valid", "validation": "valid", "test": "test"}
FORM = 'Write augment = {"train": ..., "valid": ...}. Test images follow "valid", unless there is a "test" too.'


class Transforms(NamedTuple):
    """None resizes the whole image."""

    train: Any
    valid: Any = None
    test: Any = None

    @classmethod
    def of(cls, augment: Any) -> "Transforms":
        if not isinstance(augment, Mapping):
            return cls(augment)
        given = {KEYS.get(key): value for key, value in augment.items()}
        if None in given or len(given) < len(augment) or not {"train", "valid"} <= given.keys():
            raise UserError(f"augment has the keys {list(augment)}.\n{FORM}")
        transforms = cls(given["train"], given["valid"], given.get("test", given["valid"]))
        for name, transform in ("valid", transforms.valid), ("test", transforms.test):
            if isinstance(transform, Augment) and transform != Augment():
                raise UserError(
                    f'augment["{name}"] is a kit.Augment, whose changes are random.\n'
                    "Give an albumentations.Compose, or None. For flipped views of test images, set `tta`."
                )
            require_same_normalize(transform, transforms.train, f'augment["{name}"]')
        return transforms


def require_same_normalize(other: Any, training: Any, name: str) -> None:
    """All images are normalised on the device, in one way."""
    own, usual = normalize_step(other), normalize_step(training)
    fields = "mean", "std", "max_pixel_value"
    if own and not (usual and all(np.array_equal(getattr(own, field), getattr(usual, field)) for field in fields)):
        raise UserError(
            f"{name} has a Normalize that the recipe's training augmentation does not have.\n"
            "Remove it, or give both the same: a model must see all its images alike."
        )


def steps_of(transform: Any) -> list[Any]:
    """Those of an albumentations pipeline, at any depth."""
    steps = [step for step in getattr(transform, "transforms", ()) if hasattr(step, "p")]  # ColorJitter lists functions
    return [inner for step in steps for inner in (step, *steps_of(step))]
