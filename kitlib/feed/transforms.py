"""A recipe's `augment` as a dict: beside the augmentation, what validation and test images go through."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kitlib.base.errors import UserError
from kitlib.feed.augment import Augment
from kitlib.feed.pipeline import normalize_step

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
