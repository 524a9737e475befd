"""Making values that are no photograph fit for the cache: a compact type, no holes, and one depth of stack."""

import numpy as np

from kitlib.base.errors import UserError

SMALLEST, LARGEST = 1e-35, 1e35  # what float32 holds, with room to take differences and to divide


def compact(values: np.ndarray, name: str) -> np.ndarray:
    """In 16 bits or fewer where the type or the integers allow it, and otherwise in a model's own float32."""
    if values.dtype.kind == "f":
        values = _without_holes(values)
    if values.dtype.itemsize <= 2:
        return values
    low, high = (float(extreme.reduce(values, axis=None)) for extreme in (np.fmin, np.fmax))
    if values.dtype.kind != "f":
        for dtype in (np.uint16, np.int16):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return values.astype(dtype)
    peak = max(-low, high)
    if values.dtype == np.float64 and (0 < peak < SMALLEST or (peak > LARGEST and np.abs(values).min() > LARGEST)):
        raise UserError(
            f"{name} holds values around {peak:.0e}, and a model's float32 cannot work with those.\n"
            "Multiply them, or take their logarithm, in the `load` of a kit.Competition."
        )
    return (values.clip(-LARGEST, LARGEST) if peak > LARGEST else values).astype(np.float32, copy=False)


def _without_holes(values: np.ndarray) -> np.ndarray:
    """Resizing would spread NaN, so it becomes its channel's median, and infinity its least or greatest value."""
    finite = np.isfinite(values)
    if finite.all():
        return values
    values = values.copy()
    for channel in range(values.shape[-1]):
        plane = values[..., channel]
        known = plane[finite[..., channel]]
        if known.size:
            middle = np.percentile(known, 50, method="lower")
            np.nan_to_num(plane, copy=False, nan=middle, neginf=known.min(), posinf=known.max())
        else:
            plane[...] = np.nan  # normalising makes it the mean of the training images
    return values


def with_depth(stack: np.ndarray, slices: int) -> np.ndarray:
    """Evenly spaced slices, in their order. Those of a shallower stack repeat."""
    return stack if len(stack) == slices else stack[(2 * np.arange(slices) + 1) * len(stack) // (2 * slices)]
