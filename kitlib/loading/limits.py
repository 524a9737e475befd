"""What kitlib refuses to unpack. Each limit is checked from a header, before the memory is taken."""

import math

from kitlib.base.errors import UserError

MAX_PIXELS = 300_000_000  # the largest cameras give 200 million
MAX_CHANNELS = 16
MAX_ARRAY_BYTES = 1 << 31  # all the bands or slices of one image, unpacked
MAX_RECORD_BYTES = 1 << 30  # one image file, zip member, gzipped table, TFRecord record or BSON document
MAX_METADATA_BYTES = 64 << 20  # a PNG's colour profile, and all its text, when unpacked
MAX_RLE_CHARACTERS = 50_000_000
MAX_MASK_CLASSES = 255
# Masks compress several hundred times, so the ratio counts only beyond a size that no ordinary mask has.
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 256 << 20


def check_pixels(name: str, height: int, width: int) -> None:
    if height < 1 or width < 1:
        raise UserError(f"{name} has no pixels ({width} x {height}).\nReplace it or leave it out.")
    if height * width > MAX_PIXELS:
        raise UserError(
            f"{name} claims {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,}.\n"
            "If the size is real, cut the image into tiles first; otherwise the file is damaged."
        )


def check_array(name: str, shape: tuple[int, ...], itemsize: int) -> None:
    if (length := math.prod(shape) * itemsize) > MAX_ARRAY_BYTES:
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
