"""From stored bytes to upright grey or RGB. The content decides the format, never the file's name."""

import contextlib
import io
import struct
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from kitlib.base.checks import Size, pair
from kitlib.base.errors import UserError, brief
from kitlib.loading import limits
from kitlib.loading.pixels import rgb, shrink, to_uint8
from kitlib.loading.source import Source

JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
SCAN, EXIF = 0xDA, 0xE1  # markers of a JPEG's segments
FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
SEQUENTIAL = (0xC0, 0xC1)
REDUCED = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000", "PPM", "AVIF")
BITS_PER_SAMPLE = 258  # a TIFF tag

# Pillow warns from 89 million pixels and refuses from twice that. There is one limit, and it is ours.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS)
# It also refuses a PNG with over 1 MiB of profile or text in one chunk, which image editors do write.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# Pillow warns of damaged tags. The filter is set once, because `catch_warnings` is not safe in threads.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


class Decoded(NamedTuple):
    pixels: np.ndarray  # upright and contiguous: HxWxC, in RGB order if it has colours, or a stack NxHxWxC
    original: tuple[int, int]  # upright height and width at full size


def plain(payload: bytes | np.ndarray, name: str, size: Size | None = None, skip_padding: bool = True) -> Decoded:
    """Grey or RGB at the file's own depth, perhaps at a reduced scale that still covers `size`."""
    if isinstance(payload, np.ndarray):
        pixels = channels(payload, name)
    elif is_dicom(payload):
        return decode_dicom(payload, name, size, skip_padding=skip_padding)
    elif payload.startswith(JPEG_START):
        return _decode_jpeg(payload, name, size)
    else:
        pixels = stored_values(payload, name)
    return Decoded(np.require(pixels, requirements=("C", "W")), pixels.shape[:2])


def decode(
    payload: bytes | np.ndarray, name: str, size: Size | None = None, span: tuple[float, float] | None = None
) -> Decoded:
    """8-bit grey or RGB of one image on its own. span: the range of the array that an image was cut from."""
    if span is not None and isinstance(payload, np.ndarray):
        payload = to_uint8(payload, name, span)
    pixels, original = plain(payload, name, size)
    return Decoded(to_uint8(pixels, name), original)


def load(source: Source, index: int, size: Size | None = None) -> np.ndarray:
    """One image as HxWx3 RGB, shrunk to `size`."""
    pixels = decode(source.fetch(index), source.name(index), size, source.span(index)).pixels
    return rgb(pixels if size is None else shrink(pixels, size))


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns what a decoder raises into a message that names the file."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except ImportError as error:
        raise UserError(f"{name} needs a package that is not installed ({error}).\nInstall it with pip.") from error
    except Exception as error:  # the decoders raise many kinds
        cause = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else brief(error)
        raise UserError(
            f"{name} is damaged, or is not an image that kitlib can decode ({cause}).\n"
            "Download it again, leave it out, or read it in a `load` of your own."
        ) from error


def _jpeg_header(data: bytes, name: str) -> tuple[int, int, int, int, bool]:
    """Height, width, channels, EXIF orientation, and whether one scan holds the whole image.

    Pillow would hold Python's lock for a third of the time that a small JPEG takes to decode.
    """
    at, turn, frame, height, width, bands = 2, 0, 0, 0, 0, 0
    while True:
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        if lead != 0xFF or marker in (0, 0xFF):  # padding between segments
            at = data.index(b"\xff", at + 1)
            continue
        if marker == SCAN:
            break
        if marker in FRAMES and not frame:
            frame = marker
            height, width, bands = struct.unpack_from(">HHB", data, at + 5)
        elif marker == EXIF and not turn and data.startswith(b"Exif\0\0", at + 4):
            turn = orientation(data[at + 4 : at + 2 + length])
        at += 2 if marker == 1 or 0xD0 <= marker <= 0xD9 else 2 + length  # some markers stand alone
    limits.check_pixels(name, height, width)
    # Huffman coding spends at least a bit on each block of 8 x 8 pixels.
    if data.rfind(JPEG_END, at) < 0 or (frame < 0xC8 and height * width > 64 * 8 * len(data)):
        raise ValueError("it is truncated")
    return height, width, bands, turn or 1, frame in SEQUENTIAL and data[at + 4] == bands


def _decode_jpeg(data: bytes, name: str, size: Size | None, turn: int | None = None) -> Decoded:
    with explained(name):
        height, width, bands, tagged_turn, one_scan = _jpeg_header(data, name)
        turn = turn or tagged_turn
        height, width = (width, height) if turn >= 5 else (height, width)
        if bands not in (1, 3):  # CMYK, which Pillow converts better
            return Decoded(np.array(stored_values(data, name)), (height, width))
        flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR if bands == 3 else cv2.IMREAD_GRAYSCALE)
        if size is not None:
            room = min(height // pair(size)[0], width // pair(size)[1])
            flags |= next((flag for factor, flag in REDUCED.items() if factor <= room), 0)
        pixels = _imdecode(data, flags)
        # Where the data stops early at an end marker, libjpeg fills the rest with grey. Without the marker it fails
        # instead, which tells such a file from an image with a grey corner. The padding is for its read-ahead.
        if one_scan and pixels[-1, -1].tobytes() == b"\x80" * bands:
            _imdecode(data[: data.rfind(JPEG_END)] + bytes(16), cv2.IMREAD_REDUCED_GRAYSCALE_8)
    pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels) if bands == 3 else pixels[..., None]
    return Decoded(pixels if turn == 1 else _upright(pixels, turn), (height, width))


def _imdecode(data: bytes, flags: int) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise ValueError("its pixels are truncated or cannot be read")
    return pixels


def stored_values(data: bytes, name: str, indices: bool = False) -> np.ndarray:
    """Upright grey or RGB values at the file's own depth. With `indices`, a palette is not looked up."""
    with explained(name):
        return channels(read_image(data, name, indices), name)


def read_image(data: bytes, name: str, indices: bool = False) -> np.ndarray:
    """Upright HxWxC: grey or RGB, and after them the alpha channel if there is one."""
    with Image.open(io.BytesIO(data), formats=PILLOW_FORMATS) as image:
        limits.check_pixels(name, image.height, image.width)
        depth = data[24:25] if image.format == "PNG" else getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, ())
        # Pillow keeps only the high byte of 16-bit colour, which is nearly black where 10 or 12 bits are used.
        pixels = with_opencv(data) if image.mode in ("RGB", "RGBA") and 16 in depth else _with_pillow(image, indices)
        # Both decoders turn a TIFF upright themselves.
        turn = 1 if image.format == "TIFF" else orientation(image.info.get("exif", b""))
    return _upright(np.atleast_3d(pixels), turn)


def with_opencv(data: bytes) -> np.ndarray:
    pixels = np.atleast_3d(_imdecode(data, cv2.IMREAD_UNCHANGED))
    return pixels if pixels.shape[2] == 1 else pixels.take([2, 1, 0, 3][: pixels.shape[2]], axis=2)  # from BGR


def _with_pillow(image: Image.Image, indices: bool) -> np.ndarray:
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode == "P" and not indices:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif image.mode not in ("L", "LA", "P", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        image = image.convert("RGB")
    pixels = np.asarray(image)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def channels(pixels: np.ndarray, name: str) -> np.ndarray:
    """HxWx1 or HxWx3, from an array with its channels last, first or absent."""
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4 or pixels.dtype.kind not in "buif":
        raise UserError(
            f"{name} is not an image: it holds {pixels.dtype} of shape {pixels.shape}.\n"
            "Give numbers as height x width, with 1 to 4 channels first or last."
        )
    limits.check_pixels(name, *pixels.shape[:2])
    if pixels.shape[2] in (1, 3):
        return pixels
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    # Alpha is dropped, as other decoders do, unless it is all there is: a drawing in one colour on nothing.
    if (alpha.min() != alpha.max() or not alpha.any()) and (colour == colour[0, 0]).all():
        return alpha
    return colour


def orientation(exif: bytes) -> int:
    """The EXIF orientation, 1 to 8. A damaged block counts as upright, as it does in viewers."""
    if b"\x01\x12" not in exif and b"\x12\x01" not in exif:  # the tag's number, in either byte order
        return 1
    tags = Image.Exif()
    try:
        # Pillow stops at a value that lies beyond the end, such as the camera's name in a block that was cut short.
        tags.load(exif.ljust(1 << 16, b"\0"))
        turn = tags.get(ExifTags.Base.Orientation)
    except Exception:  # Pillow raises many kinds
        return 1
    return turn if isinstance(turn, int) and 1 <= turn <= 8 else 1


def _upright(pixels: np.ndarray, turn: int) -> np.ndarray:
    """Undo an EXIF orientation. OpenCV does it several times faster than a strided copy."""
    shape = pixels.shape[2:]
    if turn >= 5:
        pixels = cv2.transpose(pixels)
    if turn not in (1, 5):
        pixels = cv2.flip(pixels, {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}[turn])
    return pixels.reshape(pixels.shape[:2] + shape)


def is_dicom(data: bytes) -> bool:
    """Old files have no preamble, and start with an element of group 2 or 8."""
    return data.startswith(b"DICM", 128) or (data.startswith((b"\2\0", b"\x08\0")) and data[3:4] == b"\0")


def decode_dicom(data: bytes, name: str, size: Size | None, window: bool = True, skip_padding: bool = True) -> Decoded:
    """The first frame as a viewer shows it: rescaled, windowed, with white for dense tissue, in RGB if coloured.

    window: without it, grey values stay as they are stored, as a mask needs them.
    skip_padding: false only for a run that began when declared padding still counted towards an image's range.
    """
    with explained(name):
        from kitlib.loading import dicom  # here, so that a missing pydicom is explained

        frame = dicom.first_frame(data, name, window, skip_padding)
    if isinstance(frame, bytes):
        return _decode_jpeg(frame, name, size, turn=1)
    return Decoded(np.ascontiguousarray(frame), frame.shape[:2])
