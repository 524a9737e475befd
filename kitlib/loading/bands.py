"""Files with their own bands, depth and slices: arrays, images with a fourth band, and TIFFs.

For TIFF, Pillow and OpenCV know every usual compression, but drop or mix up the bands of all but a few layouts.
tifffile knows every layout, but needs imagecodecs for LZW and JPEG. So a page's tags decide which of them reads it.
"""

import io
import math
import zipfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from kitlib.base.checks import Size, pair
from kitlib.base.errors import UserError
from kitlib.loading import limits
from kitlib.loading.decode import (
    PNG,
    Decoded,
    channels,
    dicom_or_jpeg,
    explained,
    read_image,
    upright,
    with_opencv,
    with_pillow,
)

NPY, NPZ, PARQUET = b"\x93NUMPY", b"PK\3\4", b"PAR1"
OWN_LOAD = "Define load(self, row, split) in a kit.Competition, and return"
PNG_DEEP_GREY_AND_ALPHA = b"\x10\x04"  # the depth and the colour type, from byte 24
OPAQUE = 0.98  # of the greatest value; resampling and editors leave 254

BIG = (b"II+\0", b"MM\0+")  # BigTIFF, whose offsets have 8 bytes
TIFF = (b"II*\0", b"MM\0*", *BIG)
WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK = 0, 1, 2, 3, 5
COLOUR_BANDS = {WHITE_IS_ZERO: 1, GREY: 1, PALETTE: 1, CMYK: 4}  # other kinds of colour have three
UNSIGNED, SIGNED, FLOAT = 1, 2, 3
OPENCV_TYPES = {(UNSIGNED, 8), (UNSIGNED, 16), (SIGNED, 16), (SIGNED, 32), (FLOAT, 32), (FLOAT, 64)}
ALPHA = ((1,), (2,))  # as the tag ExtraSamples declares it, multiplied into the colours or not


def values(
    payload: bytes | np.ndarray,
    name: str,
    size: Size | None = None,
    keep_alpha: bool = False,
    skip_padding: bool = True,
) -> Decoded:
    """HxWxC or a stack NxHxWxC, with the file's own bands and depth. For a photograph it is what `decode` gives.

    size: the pixels may come at a reduced scale that still covers it.
    keep_alpha: also where it looks like transparency, because in the other files it is a band.
    """
    if isinstance(payload, np.ndarray):
        pixels = arranged(payload, name)
    else:
        image = dicom_or_jpeg(payload, name, size, skip_padding)
        if image is not None:
            return image
        with explained(payload, name):
            if payload.startswith(TIFF):
                return _read_tiff(payload, name, size, keep_alpha)
            pixels = _read_other(payload, name, keep_alpha)
    return Decoded(storable(pixels), (pixels.shape[-3], pixels.shape[-2]))


def _read_other(data: bytes, name: str, keep_alpha: bool) -> np.ndarray:
    if data.startswith(NPY):
        return _read_npy(io.BytesIO(data), len(data), name)
    if data.startswith(NPZ):
        return _read_npz(data, name)
    if data.startswith(PARQUET):
        return _read_parquet(data, name)
    pixels, turn = read_image(data, name)
    if data.startswith(PNG) and data.startswith(PNG_DEEP_GREY_AND_ALPHA, 24):  # OpenCV repeats the grey
        pixels = pixels[..., 2:]
    elif pixels.dtype == np.int32:  # how Pillow holds a 16-bit PGM
        pixels = pixels.astype(np.uint16)
    pixels = upright(np.atleast_3d(pixels), turn)
    return pixels if keep_alpha else _without_transparency(pixels, name)


def _without_transparency(pixels: np.ndarray, name: str) -> np.ndarray:
    """From HxWxC whose second or fourth band, if there is one, is declared as alpha. One that holds data stays."""
    if pixels.shape[2] in (1, 3):
        return pixels
    shown = channels(pixels, name)
    is_drawing = pixels.dtype == np.uint8 and np.shares_memory(shown[0, 0], pixels[0, 0, -1:])  # in one colour
    return shown if is_drawing or _is_transparency(pixels[..., -1]) else pixels


def _is_transparency(alpha: np.ndarray) -> bool:
    """A cut-out is opaque but for its edges, wherever it shows at all. A measurement seldom stays at its limit."""
    greatest = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    opaque = (alpha >= OPAQUE * greatest) & (alpha <= greatest)
    return bool(2 * np.count_nonzero(opaque) >= np.count_nonzero(alpha))


def arranged(array: np.ndarray, name: str) -> np.ndarray:
    """HxWxC or a stack NxHxWxC, from an array that does not say which axis is which."""
    _check(name, array.shape, array.dtype)
    if array.ndim == 2:
        return array[..., None]
    if _planes_come_first(*array.shape[-3:]):
        array = np.moveaxis(array, -3, -1)
    return _stacked_if_many(array, name)


def _planes_come_first(first: int, middle: int, last: int) -> bool:
    if last <= 4:
        return False
    if min(first, last) > limits.MAX_CHANNELS and middle in (first, last):  # a volume of square slices
        return middle == last
    return first < last


def _stacked_if_many(planes: np.ndarray, name: str) -> np.ndarray:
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


def _read_npy(file: IO[bytes], length: int, name: str) -> np.ndarray:
    """The header is checked first, because numpy takes the memory that it claims."""
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, _, dtype = read_header(file)
    _check(name, shape, dtype)
    if file.tell() + math.prod(shape) * dtype.itemsize > length:
        raise OSError(f"it is too short for {dtype} of shape {shape}")
    file.seek(0)
    return arranged(formats.read_array(file, allow_pickle=False), name)


def _read_npz(data: bytes, name: str) -> np.ndarray:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        if len(members) != 1 or not members[0].filename.endswith(".npy"):
            listed = ", ".join(member.filename for member in members[:5])
            raise UserError(f"{name} is an archive of {listed}, not of one array.\n{OWN_LOAD} the image from it.")
        limits.check_expansion(name, len(data), members[0].file_size)
        with archive.open(members[0]) as file:
            return _read_npy(file, members[0].file_size, name)


def _read_parquet(data: bytes, name: str) -> np.ndarray:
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


class Page(NamedTuple):
    """Of a TIFF."""

    offset: int
    shape: tuple[int, int, int]  # height, width and bands, as stored
    number: tuple[int, int]  # the kind of number, and its bits
    colours: int
    alpha: bool
    planar: bool
    tiled: bool
    turn: int
    has_levels: bool  # smaller copies that hang from this page
    following: int  # the next page's offset, or 0


def _read_tiff(data: bytes, name: str, size: Size | None, keep_alpha: bool) -> Decoded:
    """Of a slide's levels, the smallest that covers `size` is read."""
    first = _page(data)
    if first.following >= len(data) and first.number[1] > 8:  # after a photograph, it would be a thumbnail
        raise OSError("it ends before its second page")
    decoder = _decoder(data, first)
    if decoder and _stands_alone(data, first):
        limits.check_pixels(name, *first.shape[:2])
        limits.check_array(name, first.shape, first.number[1] // 8)
        pixels = np.atleast_3d(decoder(data))
    else:
        pixels = _with_tifffile(data, name, size, first)
    if first.alpha and not keep_alpha and pixels.ndim == 3 and pixels.shape[2] == first.shape[2]:
        pixels = _without_transparency(pixels, name)
    height, width = first.shape[1::-1] if first.turn >= 5 else first.shape[:2]
    return Decoded(storable(pixels), (height, width) if first.tiled or first.has_levels else pixels.shape[-3:-1])


def _page(data: bytes, offset: int | None = None) -> Page:
    # Pillow looks for BigTIFF's mark where a little-endian file has it.
    tags = TiffImagePlugin.ImageFileDirectory_v2(BIG[0] + data[4:16] if data.startswith(BIG) else data[:8], data[:2])
    stream = io.BytesIO(data)
    offset = stream.seek(offset or tags.next)
    tags.load(stream)
    if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
        raise OSError("a page has no size")
    bands, colours = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.PhotometricInterpretation, WHITE_IS_ZERO)
    return Page(
        offset,
        shape=(tags[Tag.ImageLength], tags[Tag.ImageWidth], bands),
        number=(tags.get(Tag.SampleFormat, (UNSIGNED,))[0], tags.get(Tag.BitsPerSample, (1,))[0]),
        colours=colours,
        alpha=tags.get(Tag.ExtraSamples) in ALPHA and bands == COLOUR_BANDS.get(colours, 3) + 1 <= 4,
        planar=bands > 1 and tags.get(Tag.PlanarConfiguration) == 2,
        tiled=Tag.TileWidth in tags,
        turn=tags.get(Tag.Orientation, 1),
        has_levels=Tag.SubIFDs in tags,
        following=tags.next,
    )


def _stands_alone(data: bytes, first: Page) -> bool:
    """Whether the first page is the whole image. What follows a photograph at another size is its thumbnail."""
    if first.has_levels or (first.tiled and first.following):
        return False
    return not 0 < first.following < len(data) or _page(data, first.following).shape != first.shape


def _decoder(data: bytes, page: Page) -> Callable[[bytes], np.ndarray] | None:
    """Pillow or OpenCV, where one of them reads such a page right."""
    (kind, bits), bands = page.number, page.shape[2]
    if data.startswith(BIG[1]):
        return None
    only_colours = bands == COLOUR_BANDS.get(page.colours, 3) + page.alpha
    if kind == UNSIGNED and only_colours and (bits <= 8 or (bands == 1 and bits in (12, 16))):
        return None if page.planar and page.alpha and bands == 2 else _with_pillow
    if page.number in OPENCV_TYPES and not page.planar and (page.colours, bands) in ((GREY, 1), (RGB, 3), (RGB, 4)):
        return with_opencv
    return None


def _with_pillow(data: bytes) -> np.ndarray:
    with Image.open(io.BytesIO(data), formats=["TIFF"]) as image:
        return with_pillow(image)


def _with_tifffile(data: bytes, name: str, size: Size | None, first: Page) -> np.ndarray:
    try:
        import tifffile
    except ImportError:
        raise UserError(
            f"{name} is a TIFF of several bands, pages or levels, and its reader tifffile is not installed.\n"
            "Run `pip install tifffile`."
        ) from None
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        if _page(data, file.pages[-1].offset).following:  # tifffile would give the pages that are left
            raise OSError("it ends before its last page")
        parts = _level(file, size, first)
        limits.check_pixels(name, *_sides(parts[0]))
        limits.check_array(name, (len(parts), *parts[0].shape), parts[0].dtype.itemsize)
        page = _page(data, parts[0].keyframe.offset)
        decoder = _decoder(data, page)
        stored_as_it_is = parts[0].dataoffset is not None and page.colours in (GREY, RGB)
        if decoder and not stored_as_it_is:
            pages = _each_page(data, [one.offset for part in parts for one in part.pages], decoder)
        else:
            pages = _upright(np.concatenate([_pages_of(part, name) for part in parts]), page.turn)
        return _assembled(pages, parts, name)


def _level(file: Any, size: Size | None, first: Page) -> list[Any]:
    """The series of pages that make up the image, at the smallest scale that covers `size`."""
    by_shape: dict[tuple[int, ...], list[Any]] = {}
    for series in file.series:
        for level in series.levels:
            by_shape.setdefault(level.shape, []).append(level)
    full, *others = by_shape.values()
    if size is None or not (first.tiled or first.has_levels):
        return full
    least_height, least_width = pair(size)[::-1] if first.turn >= 5 else pair(size)
    height, width = _sides(full[0])

    def serves(parts: list[Any]) -> bool:
        rows, columns = _sides(parts[0])
        same_view = abs(rows * width / (columns * height) - 1) < 0.02  # unlike the photograph of a slide's label
        same_bands = len(parts) * parts[0].size * height * width == len(full) * full[0].size * rows * columns
        return same_view and same_bands and rows >= least_height and columns >= least_width

    levels = [parts for parts in others if parts[0].keyframe.is_tiled or parts[0].keyframe.is_subifd]
    return min([full, *filter(serves, levels)], key=lambda parts: parts[0].size)


def _sides(series: Any) -> tuple[int, int]:
    return series.keyframe.imagelength, series.keyframe.imagewidth


def _each_page(data: bytes, offsets: list[int], decoder: Callable[[bytes], np.ndarray]) -> np.ndarray:
    """The decoders read a file's first page, so the header is pointed at each page in turn."""
    width = 8 if data.startswith(BIG) else 4  # of the first page's offset, and also where it is
    stream, pages = io.BytesIO(data), []
    for offset in offsets:
        stream.seek(width)
        stream.write(offset.to_bytes(width, "little" if data.startswith(b"II") else "big"))
        pages.append(np.atleast_3d(decoder(stream.getvalue())))
    return np.stack(pages)


def _pages_of(series: Any, name: str) -> np.ndarray:
    """Pages x H x W x bands."""
    page = series.keyframe
    try:
        values = series.asarray(maxworkers=1)  # files are decoded side by side already
    except (ValueError, ImportError, NotImplementedError) as error:
        if "imagecodecs" not in str(error) and not isinstance(error, ImportError):
            raise
        raise UserError(
            f"{name} is a TIFF with {page.samplesperpixel} bands of {page.dtype}, compressed as "
            f"{page.compression.name}, and tifffile needs the package imagecodecs for it.\n"
            "Run `pip install imagecodecs` (with the internet off, from an attached wheel), "
            "or save the files again with deflate and no predictor."
        ) from error
    planes, _, height, width, interleaved = page.shaped
    return np.moveaxis(values.reshape(-1, planes, height, width, interleaved), 1, -1).reshape(
        -1, height, width, planes * interleaved
    )


def _upright(pages: np.ndarray, turn: int) -> np.ndarray:
    """As `upright`, for the bands and types that OpenCV does not take."""
    flipped = {2: (2,), 3: (1, 2), 4: (1,), 6: (2,), 7: (1, 2), 8: (1,)}.get(turn, ())
    return np.flip(pages.swapaxes(1, 2) if 5 <= turn <= 8 else pages, flipped)


def _assembled(pages: np.ndarray, parts: list[Any], name: str) -> np.ndarray:
    """HxWxC or NxHxWxC from pages x H x W x bands."""
    series = parts[0]
    if len(pages) == 1:
        return _stacked_if_many(pages[0], name)
    if pages.shape[3] > 1:
        return _stacked_if_many(pages, name)
    if len(parts) == 1 and "Q" in series.axes:  # an array as it was given to tifffile, which makes HxWxC into H pages
        return arranged(pages.reshape(*series.shape[: series.axes.index("Y")], *pages.shape[1:3]), name)
    planes = pages[..., 0]
    if len(parts) == 1 and "C" in series.axes and series.ndim > 3:  # a microscope's slices, each of several stains
        planes = np.moveaxis(planes.reshape(*series.shape[:-2], *planes.shape[1:]), series.axes.index("C"), -3)
        planes = planes.reshape(-1, *planes.shape[-3:])
    return _stacked_if_many(np.moveaxis(planes, -3, -1), name)
