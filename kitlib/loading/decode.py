"""From stored bytes to upright grey or RGB. The content decides the format, never the file's name.

JPEG goes through OpenCV, at a reduced scale where that is enough, and the other formats through Pillow.
"""

import contextlib
import io
import re
import struct
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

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
EXIF_BYTES = 1 << 16  # the most that a JPEG's block holds
# Pillow takes a third as long over a camera's tags as OpenCV over a small JPEG. So it is asked only if the bytes hold
# tag 0x0112 with a value from 2 to 8 somewhere, in either byte order.
MAY_BE_TURNED = re.compile(rb"\x12(\x01.{6}|\0.{5}\0{1,3})[\x02-\x08]", re.DOTALL)

PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000", "PPM", "AVIF")
BITS_PER_SAMPLE = 258  # a TIFF tag
PNG = b"\x89PNG"
PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")

# Pillow warns from 89 million pixels and refuses from twice that. There is one limit, and it is ours.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS)
# It also refuses a PNG with over 1 MiB of profile or text in one chunk, which image editors do write.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, limits.MAX_METADATA_BYTES)
PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, limits.MAX_METADATA_BYTES)
# Pillow warns of damaged tags. The filter is set once, because `catch_warnings` is not safe in threads.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


class Decoded(NamedTuple):
    pixels: np.ndarray  # upright and contiguous: HxWxC, in RGB order if it has colours, or a stack NxHxWxC
    original: tuple[int, int]  # upright height and width at full size


def plain(payload: bytes | np.ndarray, name: str, size: Size | None = None, skip_padding: bool = True) -> Decoded:
    """Grey or RGB at the file's own depth, whatever else it holds."""
    if isinstance(payload, np.ndarray):
        pixels = channels(payload, name)
    else:
        image = dicom_or_jpeg(payload, name, size, skip_padding)
        if image is not None:
            return image
        pixels = stored_values(payload, name)
    return Decoded(np.require(pixels, requirements=("C", "W")), (pixels.shape[0], pixels.shape[1]))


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


def dicom_or_jpeg(data: bytes, name: str, size: Size | None, skip_padding: bool) -> Decoded | None:
    """None for other formats, and for the rare JPEG in CMYK."""
    if is_dicom(data):
        return decode_dicom(data, name, size, skip_padding=skip_padding)
    if not data.startswith(JPEG_START):
        return None
    header = jpeg_header(data, name)
    return decode_jpeg(data, header, name, size) if header.channels in (1, 3) else None


def is_dicom(data: bytes) -> bool:
    """Old files have no preamble, and start with an element of group 2 or 8."""
    return data.startswith(b"DICM", 128) or (data.startswith((b"\2\0", b"\x08\0")) and data[3:4] == b"\0")


def decode_dicom(data: bytes, name: str, size: Size | None, window: bool = True, skip_padding: bool = True) -> Decoded:
    from kitlib.loading.dicom import first_frame  # only now, since few data sets need it

    frame = first_frame(data, name, window, skip_padding)
    if isinstance(frame, bytes):
        return decode_jpeg(frame, jpeg_header(frame, name)._replace(turn=1), name, size)
    return Decoded(np.ascontiguousarray(frame), (frame.shape[0], frame.shape[1]))


class JpegHeader(NamedTuple):
    height: int
    width: int
    channels: int
    turn: int  # EXIF orientation
    one_scan: bool


def _damaged_jpeg(name: str) -> UserError:
    return UserError(f"{name} is a truncated or damaged JPEG.\nCopy or download it again, or leave it out.")


def jpeg_header(data: bytes, name: str) -> JpegHeader:
    """Read here, because Pillow would hold Python's lock for a third of the time that a small JPEG takes to decode."""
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
        raise _damaged_jpeg(name) from None
    limits.check_pixels(name, height, width)
    # Huffman coding spends at least a bit on each block of 8 x 8 pixels.
    if data.rfind(JPEG_END, at) < 0 or (frame < 0xC8 and height * width > 64 * 8 * len(data)):
        raise _damaged_jpeg(name)
    return JpegHeader(height, width, channels, turn or 1, one_scan)


def decode_jpeg(data: bytes, header: JpegHeader, name: str, size: Size | None) -> Decoded:
    height, width = (header.width, header.height) if header.turn >= 5 else (header.height, header.width)
    flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR if header.channels == 3 else cv2.IMREAD_GRAYSCALE)
    if size is not None:
        least_height, least_width = pair(size)
        room = min(height // least_height, width // least_width)
        flags |= next((flag for factor, flag in REDUCED.items() if factor <= room), 0)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise _damaged_jpeg(name)
    pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels) if header.channels == 3 else pixels[..., None]

    # Where the data stops early at an end marker, libjpeg fills the rest with grey. Without the marker it fails
    # instead, which tells such a file from an image with a grey corner. The padding is for its read-ahead.
    if header.one_scan and pixels[-1, -1].tobytes() == b"\x80" * header.channels:
        unmarked = np.frombuffer(data[: data.rfind(JPEG_END)] + bytes(16), np.uint8)
        if cv2.imdecode(unmarked, cv2.IMREAD_REDUCED_GRAYSCALE_8) is None:
            raise _damaged_jpeg(name)
    return Decoded(pixels if header.turn == 1 else upright(pixels, header.turn), (height, width))


def stored_values(data: bytes, name: str, indices: bool = False) -> np.ndarray:
    """Upright grey or RGB values at the file's own depth. With `indices`, a palette is not looked up."""
    with explained(data, name):
        pixels, turn = read_image(data, name, indices)
        return upright(channels(pixels, name), turn)


@contextlib.contextmanager
def explained(data: bytes, name: str) -> Iterator[None]:
    """Turns what a decoder raises into a message that names the file."""
    try:
        yield
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(
            f"{name} claims more pixels than the limit of {limits.MAX_PIXELS:,}.\n"
            "If the size is real, cut the image into tiles first; otherwise the file is damaged."
        ) from None
    except UnidentifiedImageError:
        found = (
            "a web page" if data.lstrip()[:1] == b"<" else f"it starts with {data[:12]!r}" if data else "it is empty"
        )
        raise UserError(
            f"{name} is not an image that kitlib can decode ({found}).\n"
            "Download it again, convert it to PNG or JPEG, or leave it out."
        ) from None
    except MemoryError:
        raise UserError(f"{name} needs more memory than is free.\nUse fewer workers, or shrink it first.") from None
    except Exception as error:  # the decoders raise many kinds
        if "MAX_TEXT_" in str(error):  # Pillow has no class for this error, but names the constant
            raise UserError(
                f"{name} holds more metadata than the limit of {limits.MAX_METADATA_BYTES:,} bytes.\n"
                "Save it again without its colour profile and text, or leave it out."
            ) from None
        raise UserError(
            f"{name} is truncated or damaged ({brief(error)}).\nCopy or download it again, or leave it out."
        ) from error


def read_image(data: bytes, name: str, indices: bool = False) -> tuple[np.ndarray, int]:
    """The stored pixels, and the EXIF orientation to undo. With `indices`, a palette is not looked up."""
    with Image.open(io.BytesIO(data), formats=PILLOW_FORMATS) as image:
        limits.check_pixels(name, image.height, image.width)
        pixels = with_opencv(data) if _has_deep_colour(image, data) else with_pillow(image, indices)
        # Both decoders turn a TIFF upright themselves.
        return pixels, 1 if image.format == "TIFF" else orientation(image.info.get("exif", b""))


def _has_deep_colour(image: Image.Image, data: bytes) -> bool:
    """Pillow keeps only the high byte of 16-bit colour, which is nearly black where 10 or 12 bits are used."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    return data[24] == 16 if image.format == "PNG" else 16 in getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, ())


def with_opencv(data: bytes) -> np.ndarray:
    if data.startswith(PNG):
        data = _without_metadata(data)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise OSError("its pixels cannot be read")
    return pixels if pixels.ndim == 2 else pixels.take([2, 1, 0, 3][: pixels.shape[2]], axis=2)  # from BGR


def _without_metadata(png: bytes) -> bytes:
    """OpenCV has a limit of its own for these chunks, 8 MB, and no use for them."""
    at = 8  # after the signature
    kept = [png[:at]]
    while at < len(png):
        end = at + 12 + int.from_bytes(png[at : at + 4])  # the length leaves out itself, the type and the checksum
        if png[at + 4 : at + 8] not in PNG_METADATA:
            kept.append(png[at:end])
        if png[at + 4 : at + 8] == b"IEND":
            break
        at = end
    return b"".join(kept)


def with_pillow(image: Image.Image, indices: bool = False) -> np.ndarray:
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
    tags = Image.Exif()
    try:
        if not MAY_BE_TURNED.search(exif):
            return 1
        # Pillow stops at a value that lies beyond the end, such as the camera's name in a block that was cut short.
        tags.load(exif.ljust(EXIF_BYTES, b"\0"))
        turn = tags.get(ExifTags.Base.Orientation)
    except Exception:  # Pillow raises many kinds
        return 1
    return turn if isinstance(turn, int) and 1 <= turn <= 8 else 1


def upright(pixels: np.ndarray, turn: int) -> np.ndarray:
    """Undo an EXIF orientation. OpenCV does it several times faster than a strided copy."""
    shape = pixels.shape[2:]
    if turn >= 5:
        pixels = cv2.transpose(pixels)
    if turn not in (1, 5):
        pixels = cv2.flip(pixels, {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}[turn])
    return pixels.reshape(pixels.shape[:2] + shape)
