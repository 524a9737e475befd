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
MAX_METADATA_BYTES = 64 << 20  # a PNG's colour profile, and all its text, when unpacked
MAX_RLE_CHARACTERS = 50_000_000
MAX_MASK_CLASSES = 255
# Masks compress several hundred times, so the ratio counts only beyond a size that no ordinary mask has.
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 256 << 20

OFFER = 'Or set missing="skip" to train without what cannot be read.'
LIMIT = "10 images or 1% of them, whichever is more, and never more than half"
MOST_LISTED = 50


def checked_size(name: str, value: Any) -> checks.Size:
    size = checks.size(name, value)
    if math.prod(checks.pair(size)) > MAX_SIDE**2:
        raise UserError(
            f"{name}={value!r} is too large: the limit is {MAX_SIDE:,} x {MAX_SIDE:,} pixels.\n"
            "Usual sizes are 224 to 1024. Cut larger images into tiles."
        )
    return size


def check_pixels(name: str, height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise UserError(f"{name} has no pixels ({width} x {height}).\nReplace it or leave it out.")
    if height * width > MAX_PIXELS:
        raise UserError(
            f"{name} claims {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,}.\n"
            "If the size is real, cut the image into tiles first; otherwise the file is damaged."
        )


def check_array(name: str, shape: tuple[int, ...], itemsize: int) -> None:
    length = math.prod(shape) * itemsize
    if length > MAX_ARRAY_BYTES:
        raise UserError(
            f"{name} claims values of shape {shape}, which take {length:,} bytes, "
            f"and the limit is {MAX_ARRAY_BYTES:,}.\n"
            "If the size is real, cut it into tiles first; otherwise the file is damaged."
        )


def check_record(name: str, length: int) -> None:
    if length > MAX_RECORD_BYTES:
        raise UserError(
            f"{name} claims {length:,} bytes, and the limit is {MAX_RECORD_BYTES:,}.\n"
            "If the size is real, shrink or tile the image first; otherwise the file is damaged."
        )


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
        if isinstance(error.__context__, MemoryError):  # nor is this
            raise
        raise Unreadable(str(error)) from error.__cause__


def most_passed_over(count: int) -> int:
    """More than this is no stray file, but a broken download or a format that nothing here decodes."""
    return min(max(10, count // 100), count // 2)


def cause(error: UserError) -> str:
    return str(error).partition("\n")[0]


def _listing(errors: Sequence[UserError], seen: int, count: int) -> str:
    """The errors of `seen` images out of `count`, with each fix once."""
    if len(errors) == 1 and seen == count:
        return str(errors[0])
    causes, _, fixes = zip(*(str(error).partition("\n") for error in errors), strict=True)
    among = f"{count:,} images" if seen == count else f"the {seen:,} images tried so far"
    listed = 3 if len(errors) == seen else MOST_LISTED  # where all fail, the fault is not in single files
    more = [f"... and {len(causes) - listed:,} more."] if len(causes) > listed else []
    head = f"{len(errors):,} of {among} cannot be used:"
    return "\n".join([head, *causes[:listed], *more, *list(dict.fromkeys(fixes))[:3]])


def refusal(errors: Sequence[UserError], seen: int, count: int, missing: str | None) -> UserError:
    """The error for training images. It offers to skip them only where that would help."""
    text = _listing(errors, seen, count)
    if not all(isinstance(error, Unreadable) for error in errors):
        return UserError(text)
    if missing is None:
        return Unreadable(text)
    if len(errors) > most_passed_over(count) or len(errors) == seen > 1:
        return Unreadable(f'{text}\nThese are too many for missing="skip", which leaves out up to {LIMIT}.')
    return Unreadable(f"{text}\n{OFFER}" if missing == "error" else text)
