"""The hot path: grey and colour JPEGs, decoded by OpenCV at the smallest scale that covers the wanted size."""

import struct
from typing import NamedTuple

import cv2
import numpy as np

from kitlib.base.compound import Size
from kitlib.base.errors import UserError
from kitlib.pictures import limits
from kitlib.pictures.pixels import Picture, orientation, upright

START, END = b"\xff\xd8\xff", b"\xff\xd9"
SCAN, EXIF = 0xDA, 0xE1
FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
SEQUENTIAL = (0xC0, 0xC1)
REDUCED = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    turn: int  # EXIF orientation
    one_scan: bool


def damaged(name: str) -> UserError:
    return UserError(f"{name} is a truncated or damaged JPEG.\nCopy or download it again, or leave it out.")


def read_header(data: bytes, name: str) -> Header:
    at, turn, frame, height, width, channels = 2, 0, 0, 0, 0, 0
    try:
        while True:
            lead, marker, length = struct.unpack_from(">BBH", data, at)
            if lead != 0xFF or marker in (0, 0xFF):  # padding between segments
                at = data.index(b"\xff", at + 1)
                continue
            if marker == SCAN:
                break
            if marker in FRAMES and not frame:
                frame = marker
                height, width, channels = struct.unpack_from(">HHB", data, at + 5)
            elif marker == EXIF and not turn and data.startswith(b"Exif\0\0", at + 4):
                turn = orientation(data[at + 4 : at + 2 + length])
            at += 2 if marker == 1 or 0xD0 <= marker <= 0xD9 else 2 + length  # some markers stand alone
        one_scan = frame in SEQUENTIAL and data[at + 4] == channels
    except (struct.error, ValueError, IndexError):
        raise damaged(name) from None
    limits.check_pixels(name, height, width)
    # Huffman coding spends at least a bit on each block of 8 x 8 pixels.
    if data.rfind(END, at) < 0 or (frame < 0xC8 and height * width > 64 * 8 * len(data)):
        raise damaged(name)
    return Header(height, width, channels, turn or 1, one_scan)


def decode_jpeg(data: bytes, header: Header, name: str, size: Size | None) -> Picture:
    height, width = (header.width, header.height) if header.turn >= 5 else (header.height, header.width)
    flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR if header.channels == 3 else cv2.IMREAD_GRAYSCALE)
    if size is not None:
        room = (
            min(height // size[0], width // size[1]) if isinstance(size, tuple | list) else min(height, width) // size
        )
        flags |= next((flag for factor, flag in REDUCED.items() if factor <= room), 0)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise damaged(name)
    pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels) if header.channels == 3 else pixels[..., None]

    # Where the data stops early at an end marker, libjpeg fills the rest with grey. Without the marker it fails
    # instead, which tells such a file from a picture with a grey corner. The padding is for its read-ahead.
    if header.one_scan and pixels[-1, -1].tobytes() == b"\x80" * header.channels:
        unmarked = np.frombuffer(data[: data.rfind(END)] + bytes(16), np.uint8)
        if cv2.imdecode(unmarked, cv2.IMREAD_REDUCED_GRAYSCALE_8) is None:
            raise damaged(name)
    return Picture(pixels if header.turn == 1 else upright(pixels, header.turn), (height, width))
