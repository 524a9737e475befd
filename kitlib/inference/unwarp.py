"""A mask that was predicted on a padded or turned test image, put back where the image's own pixels are."""

import copy
import random
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch

from kitlib.base.errors import UserError
from kitlib.loading.pipeline import Pipeline, steps_of

POINTS = 32  # along each side, from which the map is fitted
FIX = 'For masks, give augment["valid"] only steps that resize and pad, such as LongestMaxSize and PadIfNeeded.'


class Unwarp:
    """Where a pipeline puts each pixel is found by sending the pixels' coordinates through it, as a mask."""

    def __init__(self, transform: Any) -> None:
        self.compose = copy.deepcopy(Pipeline(transform).compose)
        for step in steps_of(self.compose):
            if hasattr(step, "border_mode"):  # mirrored padding would pass for the image
                step.border_mode, step.fill_mask = cv2.BORDER_CONSTANT, 0
            step.mask_interpolation = cv2.INTER_NEAREST
        self.maps: dict[tuple[int, ...], np.ndarray] = {}

    def __call__(self, masks: torch.Tensor, shapes: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """`shapes` are those of the images that went into the pipeline. The masks keep their size."""
        maps = torch.from_numpy(np.stack([self.map(shape) for shape in shapes])).to(masks.device)
        with torch.autocast(masks.device.type, enabled=False):  # half precision cannot tell one pixel from the next
            grid = torch.nn.functional.affine_grid(maps[..., :3], list(masks.shape), align_corners=False)
            grid = grid.clamp(maps[:, None, None, :, 3], maps[:, None, None, :, 4])  # padding must not blend in
            return torch.nn.functional.grid_sample(masks.float(), grid, padding_mode="border", align_corners=False)

    def map(self, shape: tuple[int, ...]) -> np.ndarray:
        """2x5: the matrix from a place in the image to that in the output, both from -1 to 1, and the two limits."""
        if shape not in self.maps:
            self.maps[shape] = self._fitted(shape)
        return self.maps[shape]

    def _fitted(self, shape: tuple[int, ...]) -> np.ndarray:
        moved = self._moved(shape, seed=0)
        if not all(np.array_equal(moved, self._moved(shape, seed)) for seed in (1, 2, 3)):
            raise UserError(f"The test transform moves pixels at random, so a predicted mask has no place.\n{FIX}")
        inside = np.argwhere(moved[..., 2] == 1)
        rows, columns = inside[np.random.default_rng(0).integers(len(inside), size=POINTS**2)].T
        output = _coordinates(moved.shape[:2])[..., :2]
        origins, places = moved[rows, columns], output[rows, columns]
        matrix = np.linalg.lstsq(origins, places, rcond=None)[0]
        pixel = 2 / min(moved.shape[:2]) + 2 / min(shape[:2])  # one of each, for rounding
        corners = np.array([[-1, -1, 1], [-1, 1, 1], [1, -1, 1], [1, 1, 1]]) @ matrix
        if np.abs(origins @ matrix - places).max() > pixel or np.abs(corners).max() > 1 + pixel:
            raise UserError(
                f"The test transform crops or bends an image of {shape[0]}x{shape[1]} pixels, so its whole mask "
                f"cannot be predicted.\n{FIX}"
            )
        limits = output[tuple(inside.min(0))], output[tuple(inside.max(0))]
        return np.vstack([matrix, *limits]).T.astype(np.float32)

    def _moved(self, shape: tuple[int, ...], seed: int) -> np.ndarray:
        self.compose.set_random_state(np.random.default_rng(seed), random.Random(seed))
        channels = 3 if shape[2:] in ((), (1,)) else shape[2]  # as the loader passes them
        return self.compose(image=np.zeros((*shape[:2], channels), np.uint8), mask=_coordinates(shape[:2]))["mask"]


def _coordinates(size: tuple[int, ...]) -> np.ndarray:
    """x, y and 1 for the centre of each pixel."""
    y, x = np.meshgrid(*((2 * np.arange(side) + 1) / side - 1 for side in size), indexing="ij")
    return np.dstack([x, y, np.ones(size)]).astype(np.float32)
