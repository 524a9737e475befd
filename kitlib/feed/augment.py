"""The built-in augmentation: one resampling that writes straight into the batch, and one pass for colour."""

import dataclasses
import numbers
from typing import Any

import cv2
import numpy as np

from kitlib.base.errors import UserError
from kitlib.feed import order
from kitlib.feed.caching.shrink import Example
from kitlib.feed.levels import Levels, rescaled
from kitlib.feed.warp import resize_image, resize_masks, warp
from kitlib.spelling import suggesting

LUMA = np.array([0.299, 0.587, 0.114])
_RANGES = {"scale": 1, "ratio": 100}
_LIMITS = {"rotate": 180}


@suggesting
@dataclasses.dataclass(frozen=True, kw_only=True)
class Augment:
    """Random changes to each image. What is not named is off. Masks follow the geometry and keep their values.

    scale: the lowest and highest share of the image's area in the random crop.
    ratio: the lowest and highest width to height of that crop, relative to the image's.
    hflip, vflip, transpose: the probability of mirroring left to right, top to bottom, and along the diagonal.
    rotate: the largest angle in degrees, either way. What lies outside the image is black.
    shift: the largest shift, as a share of each side.
    brightness, contrast, saturation: from 0 to 1; each is multiplied by a factor from 1 - this to 1 + this.
    cutout: the probability of one black box.
    cutout_size: that box's share of each side.

    Example: augment = kit.Augment(scale=(0.6, 1.0), hflip=0.5, rotate=15, brightness=0.2)

    All channels and slices get the same changes. Where values are not 8-bit photographs, a channel's black is 0, or
    its nearest value to 0, and brightness scales the distance from that. Saturation needs three channels.
    """

    scale: tuple[float, float] = (1.0, 1.0)
    ratio: tuple[float, float] = (1.0, 1.0)
    hflip: float = 0.0
    vflip: float = 0.0
    transpose: float = 0.0
    rotate: float = 0.0
    shift: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    saturation: float = 0.0
    cutout: float = 0.0
    cutout_size: float = 0.3

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _RANGES:
                ends = value if isinstance(value, (tuple, list)) and len(value) == 2 else (0, 0)
                good = all(isinstance(end, numbers.Real) for end in ends) and 0 < ends[0] <= ends[1] <= _RANGES[name]
                wanted = f"(lowest, highest), above 0 and up to {_RANGES[name]}"
            else:
                good = isinstance(value, numbers.Real) and 0 <= float(value) <= _LIMITS.get(name, 1)
                wanted = f"a number from 0 to {_LIMITS.get(name, 1)}"
            if not good:
                raise UserError(f"Augment({name}={value!r}) cannot be used.\nGive {wanted}.")

    def draw(self, seeds: np.ndarray, size: tuple[int, int]) -> list[Any]:
        """One entry for `apply` per seed. All the arithmetic is done here, for the whole batch at once."""
        draws = order.uniform(seeds, np.arange(16)[:, None])
        area, aspect, left, top, mirror, upend, swap, cut, cut_x, cut_y = draws[:10]
        angle, right, down, bright, contrast, saturation = 2 * draws[10:] - 1
        mirror, upend, swap = mirror < self.hflip, upend < self.vflip, swap < self.transpose

        # The crop, in shares of the image. It keeps its area, so a large one has less freedom of shape.
        area = self.scale[0] + area * (self.scale[1] - self.scale[0])
        aspect = np.clip(self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** aspect, area, 1 / area)
        extent = np.minimum(np.sqrt([area * aspect, area / aspect]), 1)
        corner = np.array([left, top]) * (1 - extent)

        geometry: list[Any]
        if self.rotate or self.shift:
            # From a pixel of the output back to shares of the image: undo rotation, flips, transposition, crop.
            height, width = size
            cos, sin = np.cos(np.radians(angle * self.rotate)), np.sin(np.radians(angle * self.rotate))
            linear = np.array([[cos / width, -sin / width], [sin / height, cos / height]])
            linear *= np.where([mirror, upend], -1, 1)[:, None]
            linear = np.where(swap, linear[::-1], linear) * extent[:, None]
            centre = corner + extent * (0.5 + self.shift * np.array([right, down]))
            origin = centre - linear[:, 0] * ((width - 1) / 2) - linear[:, 1] * ((height - 1) / 2)
            matrices = np.concatenate([linear, origin[:, None]], axis=1).reshape(6, -1)
            geometry = matrices.T.tolist()
        else:
            geometry = np.array([*corner, *extent, mirror, upend, swap]).T.tolist()

        colours = 1 + np.array([bright * self.brightness, contrast * self.contrast, saturation * self.saturation])
        sides = np.round(np.array(size) * self.cutout_size)[:, None]
        starts = np.floor(np.array([cut_y, cut_x]) * (np.array(size)[:, None] - sides + 1))
        boxes = (np.concatenate([starts, starts + sides]) * (cut < self.cutout)).astype(int)
        return list(zip(geometry, colours.T.tolist(), boxes.T.tolist(), strict=True))

    def apply(self, example: Example, draw: Any, image: np.ndarray, masks: np.ndarray | None) -> None:
        """Write the changed example into `image` and `masks`."""
        geometry, colour, (top, left, bottom, right) = draw
        canvas = image if example.pixels.ndim == 3 else np.empty(image.shape[:2], np.uint8)
        if self.rotate or self.shift:
            warp(example, geometry, canvas, masks)
        else:
            _crop(example, geometry, canvas, masks)
        if self.brightness or self.contrast or self.saturation:
            _recolour(canvas, *colour)
        if bottom:
            canvas[top:bottom, left:right] = 0
        if canvas is not image:
            cv2.cvtColor(canvas, cv2.COLOR_GRAY2RGB, image)

    def apply_to_values(
        self, example: Example, draw: Any, image: np.ndarray, masks: np.ndarray | None, levels: Levels
    ) -> None:
        """The same for float32 values in any number of channels."""
        geometry, colour, (top, left, bottom, right) = draw
        if self.rotate or self.shift:
            if levels.black.any():  # OpenCV fills what lies outside with 0
                warp(example._replace(pixels=rescaled(example.pixels, 1, -levels.black)), geometry, image, masks)
                rescaled(image, 1, levels.black, image)
            else:
                warp(example, geometry, image, masks)
        else:
            _crop(example, geometry, image, masks)
        if self.brightness or self.contrast or self.saturation:
            _relevel(image, levels, *colour)
        if bottom:
            image[top:bottom, left:right] = levels.black


def _crop(example: Example, geometry: list[float], image: np.ndarray, masks: np.ndarray | None) -> None:
    """Without rotation the warp is a resize, which OpenCV 4 does in under half the time."""
    left, top, across, down, mirror, upend, swap = geometry
    height, width = example.pixels.shape[:2]
    x, y = int(left * width), int(top * height)
    rows, columns = slice(y, y + max(1, round(down * height))), slice(x, x + max(1, round(across * width)))
    pixels = example.pixels[rows, columns]
    if swap:  # OpenCV is faster, but knows only some numbers of channels
        pixels = cv2.transpose(pixels) if pixels.dtype == np.uint8 else np.ascontiguousarray(pixels.swapaxes(0, 1))
    resize_image(pixels, image, whole=across == down == 1)
    planes = [image]
    if example.masks is not None and masks is not None:
        part = example.masks[:, rows, columns]
        resize_masks(part.transpose(0, 2, 1) if swap else part, masks)
        planes.extend(masks)
    if mirror or upend:
        for plane in planes:
            cv2.flip(plane, -1 if mirror and upend else int(mirror), plane)


def _recolour(image: np.ndarray, brightness: float, contrast: float, saturation: float) -> None:
    gain, offset = brightness * contrast, 0.0
    if contrast != 1:
        means = cv2.mean(image[::4])
        offset = (brightness - gain) * (means[0] if image.ndim == 2 else float(LUMA @ means[:3]))
    if saturation != 1 and image.ndim == 3:
        matrix = np.full((3, 4), offset)
        matrix[:, :3] = gain * (1 - saturation) * LUMA
        matrix.flat[::5] += gain * saturation
        cv2.transform(image, matrix, image)
    elif offset < 0:
        cv2.addWeighted(image, gain, image, 0, offset, image)
    else:  # the quickest of the three, but it would mirror negative values
        cv2.convertScaleAbs(image, image, gain, offset)


def _relevel(image: np.ndarray, levels: Levels, brightness: float, contrast: float, saturation: float) -> None:
    """Contrast turns about each channel's own mean, since channels need share no unit."""
    gain = brightness * contrast
    offset = (1 - brightness) * levels.black
    if contrast != 1:
        means = image[::8, ::8].clip(*levels.limits).mean(axis=(0, 1))
        offset = offset + (brightness - gain) * means
    rescaled(image, gain, offset, image)
    if saturation != 1 and image.shape[2] == 3:
        matrix = (1 - saturation) * LUMA + saturation * np.eye(3)
        cv2.transform(image, np.column_stack([matrix, levels.black - matrix @ levels.black]), image)
