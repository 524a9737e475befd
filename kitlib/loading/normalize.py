"""Where each channel's values lie, in data that is not 8-bit photographs. Outliers and NaN do not move that."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kitlib.loading import order

PIXELS = 2048  # that are looked at in each image
FENCE = 25  # a value is an outlier beyond so many usual spreads
WHITES = (1, 255, 1023, 4095, 16383, 65535)  # of floats, and of 8 to 16 bits


@dataclass
class ChannelStats:
    """Each field has a number for each channel, taken without the outliers."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def fit(cls, images: Iterable[np.ndarray], channels: int) -> "ChannelStats":
        samples = np.stack([_sample(pixels, number, channels) for number, pixels in enumerate(images)])
        return cls(*np.array([_fit_channel(samples[..., channel]) for channel in range(channels)]).T)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "ChannelStats":
        return cls(**{name: np.array(values, np.float64) for name, values in stored.items()})

    def stored(self) -> dict[str, list[float]]:
        return {name: values.tolist() for name, values in dataclasses.asdict(self).items()}

    @cached_property
    def black(self) -> np.ndarray:
        """What stands for nothing: 0, or the nearest value to it in a channel such as temperatures in kelvin."""
        return np.clip(0, self.low, self.high).astype(np.float32)

    @cached_property
    def span(self) -> np.ndarray:
        return np.maximum(self.high - self.low, self.std)  # a constant channel, too, has a deviation

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Outliers are cut to these. They leave room for what the sample lacked, and for a change of brightness."""
        return self.low - self.span, self.high + self.span

    @cached_property
    def window(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and the width of what counts as 0 to 1: a usual range such as 12 bits, if the data fills it."""
        white = next((white for white in WHITES if self.high.max() <= white), np.inf)
        used = self.span.max() if len(self.span) <= 3 else self.span.min()  # colours keep their proportions
        if self.low.min() >= 0 and used > white / 8:
            return np.zeros_like(self.low), np.full_like(self.low, white)
        return self.low, self.span

    def to_unit(self, pixels: np.ndarray) -> np.ndarray:
        """float32, from 0 to 1 within the window."""
        (start, width), (lowest, highest) = self.window, self.limits
        unit = rescaled(np.broadcast_to(pixels, (*pixels.shape[:-1], len(width))), 1 / width, -start / width)
        flat = np.nan_to_num(unit, copy=False).reshape(-1, unit.shape[-2] * unit.shape[-1])
        flat.clip(*(_along_rows((limit - start) / width, unit) for limit in (lowest, highest)), out=flat)
        return unit

    def to_bytes(self, pixels: np.ndarray) -> np.ndarray:
        return np.rint(255 * self.to_unit(pixels).clip(0, 1)).astype(np.uint8)


def rescaled(pixels: np.ndarray, gain: Any, offset: Any, out: np.ndarray | None = None) -> np.ndarray:
    """pixels * gain + offset in float32, for HxWxC. Either may have a number for each channel."""
    out = np.empty(pixels.shape, np.float32) if out is None else out
    shape = -1, pixels.shape[-2] * pixels.shape[-1]  # along whole rows, NumPy is several times as fast
    flat = out.reshape(shape)
    with np.errstate(over="ignore", invalid="ignore"):  # an outlier may become infinite, and is cut later
        np.multiply(pixels.reshape(shape), _along_rows(gain, pixels), out=flat)
        flat += _along_rows(offset, pixels)
    return out


def _along_rows(values: Any, pixels: np.ndarray) -> np.ndarray:
    row = np.empty(pixels.shape[-2:], np.float32)
    row[:] = values
    return row.reshape(-1)


def _sample(pixels: np.ndarray, number: int, channels: int) -> np.ndarray:
    flat = pixels.reshape(-1, pixels.shape[-1])
    places = order.bits(order.key("levels", number), np.arange(PIXELS)) % np.uint64(len(flat))
    return np.broadcast_to(flat[places].astype(np.float32), (PIXELS, channels))


def _fit_channel(samples: np.ndarray) -> tuple[float, float, float, float]:
    """`samples` has a row for each image. The cache leaves NaN only where an image has nothing else in a channel."""
    samples = samples[np.isfinite(samples).all(axis=1)].astype(np.float64)
    if not samples.size:
        return 0, 0, 0, 1
    # Classes may differ in their whole level, so the usual spread is that between images plus that within one.
    lower, middle, upper = np.percentile(samples, (5, 50, 95), axis=1)
    darkest, brightest = sorted([np.percentile(middle, 2, method="higher"), np.percentile(middle, 98, method="lower")])
    spread = brightest - darkest + np.median(upper - lower)
    if not spread and (samples != darkest).any():  # a few marks on a flat ground
        spread = np.median(np.abs(samples[samples != darkest] - darkest))
    usual = samples[(samples >= darkest - FENCE * spread) & (samples <= brightest + FENCE * spread)]
    low, high = usual.min(), usual.max()
    return low, high, usual.mean(), usual.std() if low < high else abs(low) or 1
