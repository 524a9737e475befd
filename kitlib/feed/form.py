"""What all the images of a data set have in common, so that they make one batch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

GREY_OR_COLOUR = (1, 3)


@dataclass(frozen=True)
class Form:
    channels: int = 3  # with 3, a grey image counts as three equal channels
    slices: int | None = None  # of a stack
    deep: bool = False  # whether the values are of any other type than uint8
    white: int | None = None  # of 16-bit picture files: where 255 lies, for an 8-bit file among them
    like: str = field(default="each training image", compare=False)  # a row that has this form, for messages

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
        """One picture in grey or colour, at any depth."""
        return self.channels in GREY_OR_COLOUR and not self.slices

    @property
    def model_channels(self) -> int:
        """Grey reaches a model as three equal channels at any depth, which is what pretrained stems take."""
        return 3 if self.channels == 1 else self.channels

    def admits(self, row: "Form") -> bool:
        same_channels = row.channels == self.channels or (row.channels, self.channels) == GREY_OR_COLOUR
        return same_channels and row.deep == self.deep and bool(row.slices) == bool(self.slices)

    def stored(self) -> dict[str, Any]:
        return {"channels": self.channels, "slices": self.slices, "deep": self.deep, "white": self.white}

    def __str__(self) -> str:
        if self.photographic:
            picture = "8-bit grey or colour"
        else:
            values = "wide integers or floats" if self.deep else "8 bits"
            picture = f"{self.channels} channel{'s' * (self.channels > 1)} of {values}"
        return f"a stack of {self.slices} slices in {picture}" if self.slices else f"one picture in {picture}"


PHOTOGRAPHS = Form()
UNSETTLED = Form(channels=0)  # for looking at rows as they are found
