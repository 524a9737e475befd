"""What is refused: input past a limit, before the memory is taken, and images that cannot be read."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from kitlib.base import checks
from kitlib.base.errors import UserError

MAX_PIXELS = 300_000_000  # the largest cameras give 200 million
MAX_CHANNELS = 16
MAX_SLICES = 4096
MAX_SIDE = 8192  # of the square that holds as many pixels as a cached image or a model's input may
MAX_ARRAY_BYTES = 1 << 31  # all the bands or slices of one image, unpacked
MAX_RECORD_BYTES = 1 << 30  # one image file, zip member, gzipped table, TFRecord record or BSON document
MAX_RLE_CHARACTERS = 50_000_000
MAX_MASK_CLASSES = 255
# Masks compress several hundred times, so the ratio counts only beyond a size that no ordinary mask has.
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 256 << 20
LIMIT = "10 images or 1% of them, whichever is more, and never more than half"  # that may be unreadable


def checked_size(name: str, value: Any) -> checks.Size:
    size = checks.size(name, value)
    if math.prod(checks.pair(size)) > MAX_SIDE**2:
        raise UserError(f"{name}={value!r} is too large: the limit is {MAX_SIDE:,} a side.\nUsual are 224 to 1024.")
    return size


def _check(name: str, amount: int, unit: str, limit: int) -> None:
    if amount > limit:
        raise UserError(
            f"{name} claims {amount:,} {unit}, and the limit is {limit:,}.\n"
            "If the size is real, unpack it or cut it into tiles first; otherwise the file is damaged."
        )


def check_pixels(name: str, height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise UserError(f"{name} has no pixels ({width} x {height}).\nReplace it or leave it out.")
    _check(name, height * width, "pixels", MAX_PIXELS)


def check_array(name: str, shape: tuple[int, ...], itemsize: int) -> None:
    _check(name, math.prod(shape) * itemsize, "bytes of values", MAX_ARRAY_BYTES)


def check_record(name: str, length: int) -> None:
    _check(name, length, "bytes", MAX_RECORD_BYTES)


def check_expansion(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise UserError(
            f"{name} expands from {packed:,} to {unpacked:,} bytes, and the limit is {MAX_EXPANSION} times.\n"
            "If you trust the file, unpack it yourself and give the result."
        )


class Unreadable(UserError):
    """An image or its mask is empty, cut off or not what it should be. What is cached so far stays of use."""


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Around fetching and decoding, and never around the user's own code: a fault in that is not the file's."""
    try:
        yield
    except UserError as error:
        raise Unreadable(str(error)) from error.__cause__


def most_passed_over(count: int) -> int:
    """More than this is no stray file, but a broken download or a format that nothing here decodes."""
    return min(max(10, count // 100), count // 2)


def cause(error: UserError) -> str:
    return str(error).partition("\n")[0]


def refusal(errors: Sequence[UserError], seen: int, count: int, missing: str | None) -> UserError:
    """For the errors of `seen` training images out of `count`. It offers to skip them only where that would help."""
    text = str(errors[0])
    if len(errors) > 1:
        text = f"{len(errors):,} of the {seen:,} images tried cannot be used. The first:\n{text}"
    if not all(isinstance(error, Unreadable) for error in errors):
        return UserError(text)
    if missing and len(errors) > most_passed_over(count):
        text += f'\nThese are too many for missing="skip", which leaves out up to {LIMIT}.'
    elif missing == "error":
        text += '\nOr set missing="skip" to train without what cannot be read.'
    return Unreadable(text)
