"""Augmentation: the built-in one, which resamples once and straight into the batch, or an albumentations pipeline."""

import copy
import dataclasses
import functools
import math
import numbers
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from kitlib.base import report
from kitlib.base.errors import UserError
from kitlib.base.spelling import suggesting
from kitlib.loading.bands import ChannelStats, rescaled
from kitlib.loading.cache import Example
from kitlib.loading.pixels import CROP, resize, resize_masks, rgb, shrink_values
from kitlib.loading.source import random_key, uniform

LUMA = np.array([0.299, 0.587, 0.114])
TILES = (8, 8)  # that CLAHE equalises apart
NOISE_STARTS = 2**18  # places in the pool at which an image's noise may begin
POOL_MEAN, POOL_DEVIATION = 128, 32
WORTH_COMPILING = 2000  # warps in this process, for which a few seconds are spent on making them faster
_expected = 0

# How strong the changes are that are given as a probability. Paused runs depend on these figures.
HUE_DEGREES = 40
CLAHE_LIMITS = (1, 4)
BLUR_SIDES = np.array([3, 5, 7])
NOISE_DEVIATIONS = (0.02, 0.06)
GRID, STRETCH = 5, 0.3
STRONG: dict[str, Any] = {
    "scale": (0.6, 1.0),
    "hflip": 0.5,
    "rotate": 20,
    **dict.fromkeys(("brightness", "contrast", "saturation"), 0.2),
    **dict.fromkeys(("blur", "noise"), 0.35),
    **dict.fromkeys(("hue", "distort", "clahe", "cutout"), 0.7),
}

_RANGES = {"scale": 1, "ratio": 100}
_LIMITS = {"rotate": 180}


class Bends(NamedTuple):
    """A distortion: where each row and each column of the output would lie without it, in pixels."""

    rows: np.ndarray
    columns: np.ndarray


class Retouch(NamedTuple):
    """One image's draws. From `hue` on, a 0 leaves that change out."""

    brightness: float
    contrast: float
    saturation: float
    hue: float  # radians
    clahe: float  # the clip limit
    blur: float  # the box's side in pixels
    noise: float  # the deviation, as a share of the range of values
    noise_start: float  # from 0 to 1

    @property
    def recolours(self) -> bool:
        return (self.brightness, self.contrast, self.saturation, self.hue) != (1, 1, 1, 0)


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
    hue: the probability of turning the colours round the colour wheel, by up to 40 degrees either way.
    clahe: the probability of raising local contrast by CLAHE, with a clip limit from 1 to 4.
    blur: the probability of averaging over a box of 3, 5 or 7 pixels.
    noise: the probability of Gaussian noise, with a deviation of 2 to 6% of the range of values.
    distort: the probability of stretching and squeezing the rows and columns of a 5 x 5 grid, by up to 30%.
    cutout: the probability of one black box.
    cutout_size: that box's share of each side.

    Example: augment = kit.Augment(scale=(0.6, 1.0), hflip=0.5, rotate=15, brightness=0.2)

    All channels and slices get the same changes. Where values are not 8-bit photographs, a channel's black is 0, or
    its nearest value to 0, and brightness scales the distance from that. Saturation and hue need three channels.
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
    hue: float = 0.0
    clahe: float = 0.0
    blur: float = 0.0
    noise: float = 0.0
    distort: float = 0.0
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

    @classmethod
    def strong(cls, **changes: Any) -> "Augment":
        """What winners use for long runs: crop, mirror, rotation, colour, blur, noise, distortion, CLAHE and cutout.

        changes: any settings of `Augment`, in place of those.

        Example: augment = kit.Augment.strong(vflip=0.5)
        """
        return cls(**STRONG | changes)

    def draw(self, seeds: np.ndarray, size: tuple[int, int]) -> list[Any]:
        """One entry for `apply` per seed. All the arithmetic is done here, for the whole batch at once.

        Each change has its own counters, for good: one that is added leaves the draws of the others as they were.
        0-6 crop and flips, 7-9 cutout, 10-12 rotation and shift, 13-15 colour, 16-24 retouches, from 25 distortion.
        """
        counters = 26 + 2 * GRID if self.distort else 26
        draws = uniform(seeds, np.arange(counters)[:, None])
        geometry = self._geometry(draws[:7], 2 * draws[10:13] - 1, size)
        bends = _bends(draws[25] < self.distort, draws[26:], size) if self.distort else [None] * len(seeds)
        retouches = self._retouches(2 * draws[13:16] - 1, draws[16:25])
        return list(zip(geometry, bends, retouches, self._boxes(draws[7:10], size), strict=True))

    @property
    def warps(self) -> bool:
        return bool(self.rotate or self.shift or self.distort)

    def _geometry(self, draws: np.ndarray, moves: np.ndarray, size: tuple[int, int]) -> list[list[float]]:
        area, aspect, left, top, mirror, upend, swap = draws
        mirror, upend, swap = mirror < self.hflip, upend < self.vflip, swap < self.transpose

        # The crop, in shares of the image. It keeps its area, so a large one has less freedom of shape.
        area = self.scale[0] + area * (self.scale[1] - self.scale[0])
        aspect = np.clip(self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** aspect, area, 1 / area)
        extent = np.minimum(np.sqrt([area * aspect, area / aspect]), 1)
        corner = np.array([left, top]) * (1 - extent)
        if not self.warps:
            return np.array([*corner, *extent, mirror, upend, swap]).T.tolist()

        # From a pixel of the output back to shares of the image: undo rotation, flips, transposition, crop.
        (height, width), (angle, right, down) = size, moves
        cos, sin = np.cos(np.radians(angle * self.rotate)), np.sin(np.radians(angle * self.rotate))
        linear = np.array([[cos / width, -sin / width], [sin / height, cos / height]])
        linear *= np.where([mirror, upend], -1, 1)[:, None]
        linear = np.where(swap, linear[::-1], linear) * extent[:, None]
        centre = corner + extent * (0.5 + self.shift * np.array([right, down]))
        origin = centre - linear[:, 0] * ((width - 1) / 2) - linear[:, 1] * ((height - 1) / 2)
        return np.concatenate([linear, origin[:, None]], axis=1).reshape(6, -1).T.tolist()

    def _retouches(self, signed: np.ndarray, draws: np.ndarray) -> list[Retouch]:
        factors = 1 + signed * np.array([[self.brightness], [self.contrast], [self.saturation]])
        chosen = draws[:4] < np.array([[self.hue], [self.clahe], [self.blur], [self.noise]])
        hue, clahe, blur, noise, noise_starts = draws[4:]
        strengths = [
            np.radians(HUE_DEGREES * (2 * hue - 1)),
            _between(CLAHE_LIMITS, clahe),
            BLUR_SIDES[(blur * len(BLUR_SIDES)).astype(int)],
            _between(NOISE_DEVIATIONS, noise),
        ]
        return list(map(Retouch._make, np.array([*factors, *chosen * strengths, noise_starts]).T.tolist()))

    def _boxes(self, draws: np.ndarray, size: tuple[int, int]) -> list[list[int]]:
        cut, across, down = draws
        sides = np.round(np.array(size) * self.cutout_size)[:, None]
        starts = np.floor(np.array([down, across]) * (np.array(size)[:, None] - sides + 1))
        return (np.concatenate([starts, starts + sides]) * (cut < self.cutout)).astype(int).T.tolist()

    def apply(self, example: Example, draw: Any, image: np.ndarray, masks: np.ndarray | None) -> None:
        """Write the changed example into `image` and `masks`."""
        geometry, bends, retouch, (top, left, bottom, right) = draw
        canvas = image if example.pixels.ndim == 3 else np.empty(image.shape[:2], np.uint8)
        if self.warps:
            _warp(example, geometry, bends, canvas, masks)
        else:
            _crop(example, geometry, canvas, masks)
        _retouch_bytes(canvas, retouch, image)
        if bottom:
            image[top:bottom, left:right] = 0

    def apply_to_values(
        self, example: Example, draw: Any, image: np.ndarray, masks: np.ndarray | None, levels: ChannelStats
    ) -> None:
        """The same for float32 values in any number of channels."""
        geometry, bends, retouch, (top, left, bottom, right) = draw
        if not self.warps:
            _crop(example, geometry, image, masks)
        elif levels.black.any():  # OpenCV fills what lies outside with 0
            _warp(example._replace(pixels=rescaled(example.pixels, 1, -levels.black)), geometry, bends, image, masks)
            rescaled(image, 1, levels.black, image)
        else:
            _warp(example, geometry, bends, image, masks)
        _retouch_values(image, retouch, levels)
        if bottom:
            image[top:bottom, left:right] = levels.black


def _between(ends: tuple[float, float], shares: np.ndarray) -> np.ndarray:
    return ends[0] + shares * (ends[1] - ends[0])


def _bends(chosen: np.ndarray, draws: np.ndarray, size: tuple[int, int]) -> list[Bends | None]:
    """A grid whose rows and columns are each stretched or squeezed, while its outer edges stay."""
    sides = []
    for length, cells in zip(size, 1 + STRETCH * (2 * draws.reshape(2, GRID, -1) - 1), strict=True):
        ends = np.cumsum(cells, axis=0)
        cell, within = np.divmod(np.linspace(0, GRID * (1 - 1e-9), length), 1)
        cell = cell.astype(int)
        places = (ends[cell] - cells[cell] * (1 - within[:, None])) * ((length - 1) / ends[-1])
        sides.append(np.ascontiguousarray(places.T, np.float32))
    return [Bends(rows, columns) if bent else None for bent, rows, columns in zip(chosen, *sides, strict=True)]


def _crop(example: Example, geometry: list[float], image: np.ndarray, masks: np.ndarray | None) -> None:
    """Without rotation the warp is a resize, which OpenCV 4 does in under half the time."""
    left, top, across, down, mirror, upend, swap = geometry
    height, width = example.pixels.shape[:2]
    x, y = int(left * width), int(top * height)
    rows, columns = slice(y, y + max(1, round(down * height))), slice(x, x + max(1, round(across * width)))
    pixels = example.pixels[rows, columns]
    if swap:  # OpenCV is faster, but knows only some numbers of channels
        pixels = cv2.transpose(pixels) if pixels.dtype == np.uint8 else np.ascontiguousarray(pixels.swapaxes(0, 1))
    resize(pixels, image, whole=across == down == 1)
    planes = [image]
    if example.masks is not None and masks is not None:
        part = example.masks[:, rows, columns]
        resize_masks(part.transpose(0, 2, 1) if swap else part, masks)
        planes.extend(masks)
    if mirror or upend:
        for plane in planes:
            cv2.flip(plane, -1 if mirror and upend else int(mirror), plane)


def expect_warps(count: int) -> None:
    """Before a pass of so many warps, and before any fork, whose children would each compile again."""
    global _expected
    _expected += count
    if _expected >= WORTH_COMPILING:
        _fastest_colour_warp()


def _warp(
    example: Example, matrix: list[float], bends: Bends | None, image: np.ndarray, masks: np.ndarray | None
) -> None:
    """`matrix` is 2x3, flat. It leads from a pixel of the output to shares of the example's width and height."""
    pixels, size = example.pixels, image.shape[1::-1]
    down, across = math.hypot(*matrix[3:5]) * pixels.shape[0], math.hypot(*matrix[:2]) * pixels.shape[1]
    if max(down, across) > CROP.average_above:
        height = max(1, round(pixels.shape[0] / max(down, 1)))
        width = max(1, round(pixels.shape[1] / max(across, 1)))
        pixels = shrink_values(pixels, (height, width))
    fitted = _in_pixels(matrix, pixels)
    if pixels.dtype != np.uint8:
        _resample(pixels, fitted, bends, size, image, cv2.INTER_LINEAR)
    elif pixels.ndim == 2:  # slanted reads would each wait for memory, so a copy brings it into the processor's cache
        _resample(pixels.copy(), fitted, bends, size, image, cv2.INTER_LINEAR)
    else:
        colour_warp = _fastest_colour_warp() if _expected >= WORTH_COMPILING else _by_opencv
        cv2.cvtColor(colour_warp(pixels, fitted, bends, size), cv2.COLOR_RGBA2RGB, image)
    if example.masks is not None and masks is not None:
        exact = _in_pixels(matrix, example.pixels)
        for mask, plane in zip(example.masks, masks, strict=True):
            _resample(mask, exact, bends, size, plane, cv2.INTER_NEAREST)


def _in_pixels(matrix: list[float], pixels: np.ndarray) -> np.ndarray:
    (a, b, c, d, e, f), (height, width) = matrix, pixels.shape[:2]
    return np.array([[a * width, b * width, c * width - 0.5], [d * height, e * height, f * height - 0.5]])


def _places(matrix: np.ndarray, bends: Bends | None, size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """What each row and each column of the output adds to its x and y in the image, as OpenCV 4 counts them.

    That is in 1024ths of a pixel. The rows' part has 16 more, so that cutting the sum to 32nds rounds it.
    """
    rows, columns = bends or (np.arange(size[1]), np.arange(size[0]))
    of_rows, of_columns = (matrix[:, 1:2] * rows + matrix[:, 2:]) * 1024, matrix[:, :1] * columns * 1024
    return np.rint(of_rows).astype(np.int32) + 16, np.rint(of_columns).astype(np.int32)


def _resample(
    pixels: np.ndarray, matrix: np.ndarray, bends: Bends | None, size: Sequence[int], out: np.ndarray | None, how: int
) -> np.ndarray:
    if bends is None:
        return cv2.warpAffine(pixels, matrix, size, out, how | cv2.WARP_INVERSE_MAP)
    of_rows, of_columns = (part.astype(np.float32) / 1024 for part in _places(matrix, bends, size))
    x, y = (of_rows - 15.5 / 1024)[:, :, None] + of_columns[:, None]  # `remap` rounds by itself, and meets no tie
    return cv2.remap(pixels, x, y, how, out)


def _by_opencv(pixels: np.ndarray, matrix: np.ndarray, bends: Bends | None, size: Sequence[int]) -> np.ndarray:
    """To RGBA: four channels are warped faster than three."""
    return _resample(cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA), matrix, bends, size, None, cv2.INTER_LINEAR)


@functools.cache
def _fastest_colour_warp() -> Callable[..., np.ndarray]:
    """OpenCV 4's takes twice as long as ours. Ours needs numba, and serves only where it gives OpenCV's bytes."""
    try:
        from kitlib.loading import compiled_warp
    except (ImportError, RuntimeError):  # no numba, or no folder in which it may keep what it compiles
        return _by_opencv

    def compiled(pixels: np.ndarray, matrix: np.ndarray, bends: Bends | None, size: Sequence[int]) -> np.ndarray:
        return compiled_warp.warp(pixels, *_places(matrix, bends, size))

    pixels, rows = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8), np.arange(32.0) ** 1.1
    trials = [
        (pixels, np.array([[1.21, -0.37, 5.3], [0.29, 1.13, -4.7]]), bends, (32, 32))
        for bends in (None, Bends(rows, rows))
    ]
    same = all(np.array_equal(compiled(*trial)[..., :3], _by_opencv(*trial)[..., :3]) for trial in trials)
    return compiled if same else _by_opencv


def _retouch_bytes(image: np.ndarray, draw: Retouch, colour: np.ndarray) -> None:
    """`image` is grey, or else it is `colour` itself. Either way `colour` holds the result."""
    if draw.recolours:
        _recolour(image, draw)
    if draw.clahe:
        _equalise(image, draw.clahe)
    if draw.blur:
        _blur(image, int(draw.blur))
    if image is not colour:
        cv2.cvtColor(image, cv2.COLOR_GRAY2RGB, colour)
    if draw.noise:
        gain = 255 * draw.noise / POOL_DEVIATION
        cv2.addWeighted(colour, 1, _noise(colour, draw.noise_start), gain, -gain * POOL_MEAN, colour)


def _retouch_values(image: np.ndarray, draw: Retouch, levels: ChannelStats) -> None:
    if draw.recolours:
        _relevel(image, draw, levels)
    if draw.clahe:
        _equalise_values(image, levels, draw.clahe)
    if draw.blur:
        np.clip(image, *levels.limits, out=image)  # or an outlier would flood its neighbours
        _blur(image, int(draw.blur))
    if draw.noise:
        gain = levels.span * draw.noise / POOL_DEVIATION
        image += rescaled(_noise(image, draw.noise_start), gain, -gain * POOL_MEAN)


def _recolour(image: np.ndarray, draw: Retouch) -> None:
    gain, offset = draw.brightness * draw.contrast, 0.0
    if draw.contrast != 1:
        means = cv2.mean(image[::4])
        offset = (draw.brightness - gain) * (means[0] if image.ndim == 2 else float(LUMA @ means[:3]))
    if (draw.saturation != 1 or draw.hue) and image.ndim == 3:
        matrix = np.full((3, 4), offset)
        matrix[:, :3] = gain * (1 - draw.saturation) * LUMA
        matrix.flat[::5] += gain * draw.saturation
        cv2.transform(image, _hue_turn(draw.hue) @ matrix if draw.hue else matrix, image)
    elif offset < 0:
        cv2.addWeighted(image, gain, image, 0, offset, image)
    else:  # the quickest of the three, but it would mirror negative values
        cv2.convertScaleAbs(image, image, gain, offset)


def _relevel(image: np.ndarray, draw: Retouch, levels: ChannelStats) -> None:
    """Contrast turns about each channel's own mean, since channels need share no unit."""
    gain = draw.brightness * draw.contrast
    offset = (1 - draw.brightness) * levels.black
    if draw.contrast != 1:
        means = image[::8, ::8].clip(*levels.limits).mean(axis=(0, 1))
        offset = offset + (draw.brightness - gain) * means
    rescaled(image, gain, offset, image)
    if (draw.saturation != 1 or draw.hue) and image.shape[2] == 3:
        matrix = (1 - draw.saturation) * LUMA + draw.saturation * np.eye(3)
        matrix = _hue_turn(draw.hue) @ matrix if draw.hue else matrix
        cv2.transform(image, np.column_stack([matrix, levels.black - matrix @ levels.black]), image)


def _hue_turn(angle: float) -> np.ndarray:
    """A turn of the colours about the axis of greys."""
    return cv2.Rodrigues(np.full(3, angle / 3**0.5))[0]


def _equalise(image: np.ndarray, limit: float) -> None:
    clahe = cv2.createCLAHE(limit, TILES)  # it has state, so threads cannot share one
    if image.ndim == 2:
        clahe.apply(image, image)
        return
    parted = cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb)
    cv2.insertChannel(clahe.apply(cv2.extractChannel(parted, 0)), parted, 0)
    cv2.cvtColor(parted, cv2.COLOR_YCrCb2RGB, image)


def _equalise_values(image: np.ndarray, levels: ChannelStats, limit: float) -> None:
    """Each channel moves as its 8-bit image does, and so keeps its finer steps."""
    clahe, coarse = cv2.createCLAHE(limit, TILES), levels.to_bytes(image)
    for channel, width in enumerate(levels.window[1]):
        before = np.ascontiguousarray(coarse[..., channel])
        image[..., channel] += (clahe.apply(before).astype(np.float32) - before) * np.float32(width / 255)


def _blur(image: np.ndarray, side: int) -> None:
    cv2.blur(image, (side, side), image)


def _noise(image: np.ndarray, start: float) -> np.ndarray:
    """Cut from a pool, since drawing it anew would take longer than all other changes together."""
    first = int(start * NOISE_STARTS)
    return _pool(image.size)[first : first + image.size].reshape(image.shape)


@functools.lru_cache(maxsize=2)
def _pool(size: int) -> np.ndarray:
    counters = np.arange(size + NOISE_STARTS)
    radius, turn = (uniform(random_key("noise", part), counters) for part in (0, 1))
    normal = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * turn)
    return np.rint(POOL_MEAN + POOL_DEVIATION * normal).clip(0, 255).astype(np.uint8)


class Pipeline:
    """An albumentations pipeline in the place of `Augment`. It is known by its methods, and not imported."""

    def __init__(self, compose: Any) -> None:
        if not (hasattr(compose, "transforms") and hasattr(compose, "set_random_state")):
            raise UserError(
                f"augment is a {type(compose).__module__}.{type(compose).__name__}, which the loader cannot seed.\n"
                "Use kit.Augment(...), or Compose([...]) from albumentations 2."
            )
        self.compose = copy.deepcopy(compose)
        _strip(self.compose)
        if any(type(step).__name__ == "Normalize" for step in steps_of(self.compose)):
            raise UserError("augment normalises each image by itself, and test images would not be.\nRemove that step.")
        self.copies = threading.local()  # a pipeline keeps its generators and its last draws in itself
        self.warned = False

    def draw(self, seeds: np.ndarray, size: tuple[int, int]) -> list[Any]:
        return seeds.tolist()

    def apply(self, example: Example, draw: Any, image: np.ndarray, masks: np.ndarray | None) -> None:
        resize(self._changed(rgb(example.pixels), example.masks, draw, image.shape[:2], masks), image)

    def apply_to_values(
        self, example: Example, draw: Any, image: np.ndarray, masks: np.ndarray | None, levels: ChannelStats
    ) -> None:
        """albumentations takes floats from 0 to 1, so the values go there and back. Grey goes as RGB, as in 8 bits."""
        grey, unit = image.shape[2] == 1, levels.to_unit(example.pixels)
        unit = self._changed(rgb(unit) if grey else unit, example.masks, draw, image.shape[:2], masks)
        resize(cv2.cvtColor(unit, cv2.COLOR_RGB2GRAY) if grey else unit, image)
        start, width = levels.window
        rescaled(image, width, start, image)

    def _changed(self, pixels: np.ndarray, planes: Any, draw: Any, size: tuple[int, ...], masks: Any) -> np.ndarray:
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
        changed = np.atleast_3d(result["image"])
        changed = rgb(changed) if changed.shape[2] == 1 and pixels.shape[2] == 3 else changed
        if changed.dtype != pixels.dtype or changed.shape[2] != pixels.shape[2]:
            raise UserError(
                f"augment turns {pixels.dtype} of shape {pixels.shape} into {changed.dtype} of shape {changed.shape}.\n"
                "Keep the type, and the channels last. Images are made floats and normalised on the device."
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


def normalisation(augment: Any) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Mean and deviation, for values from 0 to 1, of a pipeline's `Normalize`. The loader leaves that step out."""
    step = normalize_step(augment)
    if step is None:
        return None
    mean, std = (part * (step.max_pixel_value / 255) for part in mean_and_std(step, 3))
    return tuple(mean.tolist()), tuple(std.tolist())


def normalize_step(augment: Any) -> Any:
    """The pipeline's `Normalize` with a fixed mean and deviation, if it has one."""
    return next(filter(_normalises, steps_of(augment)), None)


def mean_and_std(step: Any, channels: int) -> tuple[np.ndarray, np.ndarray]:
    if not {np.size(step.mean), np.size(step.std)} <= {1, channels}:
        raise UserError(
            f"The pipeline's Normalize has mean={step.mean} and std={step.std}, for images of {channels} channels.\n"
            "Remove it, and a run fits those on its training images. Or give a number for each channel."
        )
    return np.broadcast_to(step.mean, channels), np.broadcast_to(step.std, channels)


def _normalises(step: Any) -> bool:
    return type(step).__name__ == "Normalize" and getattr(step, "normalization", None) == "standard"


def _strip(compose: Any) -> None:
    kept = [step for step in compose.transforms if not _normalises(step) and type(step).__name__ != "ToTensorV2"]
    compose.transforms = kept
    for step in kept:
        if hasattr(step, "transforms"):
            _strip(step)


class Transforms(NamedTuple):
    """None resizes the whole image."""

    train: Any
    valid: Any = None
    test: Any = None

    @classmethod
    def of(cls, augment: Any) -> "Transforms":
        if not isinstance(augment, Mapping):
            return cls(augment)
        given = {"valid" if key in ("val", "validation") else key: value for key, value in augment.items()}
        if not {"train", "valid"} <= given.keys() <= set(cls._fields) or len(given) < len(augment):
            raise UserError(f'augment has the keys {list(augment)}.\nGive "train" and "valid", and perhaps "test".')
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
