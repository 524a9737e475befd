"""From the bytes of one file to an array: JPEG through OpenCV, other image formats through Pillow, and plain arrays."""

import io
import math
import struct
import zipfile
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from kitlib.base.checks import Size
from kitlib.base.errors import UserError
from kitlib.loading import limits
from kitlib.loading.pixels import Decoded, orientation, upright

START, END = b"\xff\xd8\xff", b"\xff\xd9"
SCAN, EXIF = 0xDA, 0xE1
FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
SEQUENTIAL = (0xC0, 0xC1)
REDUCED = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}


class JpegHeader(NamedTuple):
    height: int
    width: int
    channels: int
    turn: int  # EXIF orientation
    one_scan: bool


def _damaged_jpeg(name: str) -> UserError:
    return UserError(f"{name} is a truncated or damaged JPEG.\nCopy or download it again, or leave it out.")


def jpeg_header(data: bytes, name: str) -> JpegHeader:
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
    if data.rfind(END, at) < 0 or (frame < 0xC8 and height * width > 64 * 8 * len(data)):
        raise _damaged_jpeg(name)
    return JpegHeader(height, width, channels, turn or 1, one_scan)


def decode_jpeg(data: bytes, header: JpegHeader, name: str, size: Size | None) -> Decoded:
    height, width = (header.width, header.height) if header.turn >= 5 else (header.height, header.width)
    flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR if header.channels == 3 else cv2.IMREAD_GRAYSCALE)
    if size is not None:
        room = (
            min(height // size[0], width // size[1]) if isinstance(size, tuple | list) else min(height, width) // size
        )
        flags |= next((flag for factor, flag in REDUCED.items() if factor <= room), 0)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise _damaged_jpeg(name)
    pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels) if header.channels == 3 else pixels[..., None]

    # Where the data stops early at an end marker, libjpeg fills the rest with grey. Without the marker it fails
    # instead, which tells such a file from an image with a grey corner. The padding is for its read-ahead.
    if header.one_scan and pixels[-1, -1].tobytes() == b"\x80" * header.channels:
        unmarked = np.frombuffer(data[: data.rfind(END)] + bytes(16), np.uint8)
        if cv2.imdecode(unmarked, cv2.IMREAD_REDUCED_GRAYSCALE_8) is None:
            raise _damaged_jpeg(name)
    return Decoded(pixels if header.turn == 1 else upright(pixels, header.turn), (height, width))


PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000", "PPM", "AVIF")
BITS_PER_SAMPLE = 258  # a TIFF tag
PNG = b"\x89PNG"
PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
PNG_DEEP_GREY_AND_ALPHA = b"\x10\x04"  # the depth and the colour type, from byte 24

# Pillow warns from 89 million pixels and refuses from twice that. There is one limit, and it is ours.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS)
# It also refuses a PNG with over 1 MiB of profile or text in one chunk, which image editors do write.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, limits.MAX_METADATA_BYTES)
PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, limits.MAX_METADATA_BYTES)


def read_image(data: bytes, name: str, indices: bool = False) -> tuple[np.ndarray, int]:
    """The stored pixels, and the EXIF orientation to undo. With `indices`, a palette is not looked up."""
    with Image.open(io.BytesIO(data), formats=PILLOW_FORMATS) as image:
        limits.check_pixels(name, image.height, image.width)
        pixels = with_opencv(data) if _has_deep_colour(image, data) else with_pillow(image, indices)
        # Both decoders turn a TIFF upright themselves.
        return pixels, 1 if image.format == "TIFF" else orientation(image.info.get("exif", b""))


def read_bands(data: bytes, name: str) -> np.ndarray:
    """Upright grey or RGB as HxWxC, and after them the alpha channel if there is one."""
    pixels, turn = read_image(data, name)
    if data.startswith(PNG) and data.startswith(PNG_DEEP_GREY_AND_ALPHA, 24):  # OpenCV repeats the grey
        pixels = pixels[..., 2:]
    elif pixels.dtype == np.int32:  # how Pillow holds a 16-bit PGM
        pixels = pixels.astype(np.uint16)
    return upright(np.atleast_3d(pixels), turn)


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


NPY, NPZ, PARQUET = b"\x93NUMPY", b"PK\3\4", b"PAR1"
OWN_LOAD = "Define load(self, row, split) in a kit.Competition, and return"


def arranged(array: np.ndarray, name: str) -> np.ndarray:
    """HxWxC or a stack NxHxWxC, from an array that does not say which axis is which."""
    _check(name, array.shape, array.dtype)
    if array.ndim == 2:
        return array[..., None]
    if _planes_come_first(*array.shape[-3:]):
        array = np.moveaxis(array, -3, -1)
    return stacked_if_many(array, name)


def _planes_come_first(first: int, middle: int, last: int) -> bool:
    if last <= 4:
        return False
    if min(first, last) > limits.MAX_CHANNELS and middle in (first, last):  # a volume of square slices
        return middle == last
    return first < last


def stacked_if_many(planes: np.ndarray, name: str) -> np.ndarray:
    """From an array with its planes last. More of them than an image has channels become a stack of grey slices."""
    if planes.shape[-1] <= limits.MAX_CHANNELS:
        return planes
    if planes.ndim == 4:
        raise UserError(
            f"{name} holds a stack with {planes.shape[-1]} channels, and the limit is {limits.MAX_CHANNELS}.\n"
            f"{OWN_LOAD} the channels that matter."
        )
    return np.moveaxis(planes, -1, 0)[..., None]


def storable(pixels: np.ndarray) -> np.ndarray:
    """A contiguous, writable array of a type that OpenCV and the cache can work with, in this machine's byte order."""
    if pixels.dtype.kind == "b":
        pixels = pixels * np.uint8(255)
    dtype = np.dtype(np.float64) if pixels.dtype.itemsize >= 8 else pixels.dtype.newbyteorder("=")
    return np.require(pixels, dtype, ("C", "W"))


def _check(name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "buif" or not 2 <= len(shape) <= 4 or min(shape) < 1:
        raise UserError(
            f"{name} is not an image: it holds {dtype} of shape {shape}.\n"
            f"{OWN_LOAD} real numbers as HxW, HxWxC or NxHxWxC, such as a signal's spectrogram."
        )
    limits.check_pixels(name, *sorted(shape)[-2:])
    limits.check_array(name, shape, dtype.itemsize)


def read_npy(file: IO[bytes], length: int, name: str) -> np.ndarray:
    """The header is checked first, because numpy takes the memory that it claims."""
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, _, dtype = read_header(file)
    _check(name, shape, dtype)
    if file.tell() + math.prod(shape) * dtype.itemsize > length:
        raise OSError(f"it is too short for {dtype} of shape {shape}")
    file.seek(0)
    return arranged(formats.read_array(file, allow_pickle=False), name)


def read_npz(data: bytes, name: str) -> np.ndarray:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        if len(members) != 1 or not members[0].filename.endswith(".npy"):
            listed = ", ".join(member.filename for member in members[:5])
            raise UserError(f"{name} is an archive of {listed}, not of one array.\n{OWN_LOAD} the image from it.")
        limits.check_expansion(name, len(data), members[0].file_size)
        with archive.open(members[0]) as file:
            return read_npy(file, members[0].file_size, name)


def read_parquet(data: bytes, name: str) -> np.ndarray:
    """The table as it is printed: a row of pixels for each row. Its index is left out."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(
            f"{name} is a Parquet file, and its reader pyarrow is not installed.\nRun `pip install pyarrow`."
        ) from None
    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
    about = file.metadata
    limits.check_pixels(name, about.num_rows, about.num_columns)
    unpacked = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
    limits.check_expansion(name, len(data), unpacked)
    table = file.read(use_threads=False).to_pandas(use_threads=False)  # files are decoded side by side already
    types = [getattr(dtype, "numpy_dtype", dtype) for dtype in table.dtypes]
    for column, dtype in zip(table.columns, types, strict=True):
        if dtype.kind not in "buif":
            raise UserError(
                f"{name} is not an image: its column {column!r} holds {table[column].dtype}, not numbers.\n"
                f"{OWN_LOAD} the columns that make the image."
            )
    if table.isna().to_numpy().any():
        return arranged(table.to_numpy(np.result_type(np.float32, *set(types)), na_value=np.nan), name)
    return arranged(table.to_numpy(np.result_type(*set(types))), name)
