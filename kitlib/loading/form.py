"""What all the images of a data set have in common, so that they make one batch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kitlib.base.errors import UserError
from kitlib.loading.pixels import Span

GREY_OR_COLOUR = (1, 3)
# Of the rules by which files become pixels. Under the first, DICOM's padding counts towards an image's range, and each
# file is brought to 8 bits by its own brightest value. A run keeps to those that it began with.
FIRST_REVISION, REVISION = 1, 2


@dataclass(frozen=True)
class Form:
    """Two forms are equal if their images make one batch. A run stores its form, and so pins its pixels."""

    channels: int = 3  # with 3, a grey image counts as three equal channels
    slices: int | None = None  # of a stack
    deep: bool = False  # whether the values are of any other type than uint8
    white: int | None = None  # of 16-bit image files: where 255 lies, for an 8-bit file among them
    like: str = field(default="each training image", compare=False)  # a row that has this form, for messages
    # How files are read. The defaults are what a stored form without these fields means.
    revision: int = field(default=FIRST_REVISION, compare=False)
    span: Span | None = field(default=None, compare=False)  # of deeper files, where they are brought to 8 bits
    as_rgb: bool = field(default=False, compare=False)  # every file becomes a photograph; `load` is only resized

    def __post_init__(self) -> None:
        if self.span is not None:  # JSON gives a list
            object.__setattr__(self, "span", Span(*self.span))

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Form":
        """`pixels` is HxW, HxWxC or a stack NxHxWxC."""
        channels, deep = pixels.shape[-1] if pixels.ndim > 2 else 1, pixels.dtype != np.uint8
        if channels in GREY_OR_COLOUR and not deep and pixels.ndim < 4:
            return PHOTOGRAPHS
        return cls(3 if channels == 1 and not deep else channels, len(pixels) if pixels.ndim == 4 else None, deep)

    @property
    def photographic(self) -> bool:
        """8-bit grey or RGB, perhaps in a stack. It is normalised as the pretrained model's photographs were."""
        return self.channels == 3 and not self.deep

    @property
    def plain(self) -> bool:
        """One image in grey or colour, at any depth."""
        return self.channels in GREY_OR_COLOUR and not self.slices

    @property
    def model_channels(self) -> int:
        """Grey reaches a model as three equal channels at any depth, which is what pretrained stems take."""
        return 3 if self.channels == 1 else self.channels

    def admits(self, row: "Form") -> bool:
        same_channels = row.channels == self.channels or (row.channels, self.channels) == GREY_OR_COLOUR
        return same_channels and row.deep == self.deep and bool(row.slices) == bool(self.slices)

    def layout(self) -> dict[str, Any]:
        return {"channels": self.channels, "slices": self.slices, "deep": self.deep, "white": self.white}

    def stored(self) -> dict[str, Any]:
        """For JSON. `Form(**stored)` reads it back."""
        return self.layout() | {"revision": self.revision, "span": self.span and list(self.span), "as_rgb": self.as_rgb}

    def __str__(self) -> str:
        if self.photographic:
            image = "8-bit grey or colour"
        else:
            channels = "1 channel" if self.channels == 1 else f"{self.channels} channels"
            image = f"{channels} of wide integers or floats" if self.deep else f"{channels} of 8 bits"
        return f"a stack of {self.slices} slices in {image}" if self.slices else f"one image in {image}"


PHOTOGRAPHS = Form()
FIRST_FORM = Form(as_rgb=True)  # of the runs of kitlib 0.1.0, which stored none
UNSETTLED = Form(channels=0, revision=REVISION)  # for looking at rows as they are found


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
