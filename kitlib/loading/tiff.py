"""TIFFs of any bands, pages and levels.

Pillow and OpenCV know every usual compression, but drop or mix up the bands of all but a few layouts. tifffile knows
every layout, but needs imagecodecs for LZW and JPEG. So a page's tags decide which of them reads it.
"""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from kitlib.base.checks import Size
from kitlib.base.errors import UserError
from kitlib.loading import codecs, limits
from kitlib.loading.pixels import Decoded, without_transparency

BIG = (b"II+\0", b"MM\0+")  # BigTIFF, whose offsets have 8 bytes
STARTS = (b"II*\0", b"MM\0*", *BIG)
WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK = 0, 1, 2, 3, 5
COLOUR_BANDS = {WHITE_IS_ZERO: 1, GREY: 1, PALETTE: 1, CMYK: 4}  # other kinds of colour have three
UNSIGNED, SIGNED, FLOAT = 1, 2, 3
OPENCV_TYPES = {(UNSIGNED, 8), (UNSIGNED, 16), (SIGNED, 16), (SIGNED, 32), (FLOAT, 32), (FLOAT, 64)}
ALPHA = ((1,), (2,))  # as the tag ExtraSamples declares it, multiplied into the colours or not


class Page(NamedTuple):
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


def read(data: bytes, name: str, size: Size | None, keep_alpha: bool) -> Decoded:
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
        pixels = without_transparency(pixels, name)
    height, width = first.shape[1::-1] if first.turn >= 5 else first.shape[:2]
    return Decoded(pixels, (height, width) if first.tiled or first.has_levels else pixels.shape[-3:-1])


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
        return codecs.with_opencv
    return None


def _with_pillow(data: bytes) -> np.ndarray:
    with Image.open(io.BytesIO(data), formats=["TIFF"]) as image:
        return codecs.with_pillow(image)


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
    least = size if isinstance(size, tuple | list) else (size, size)
    least_height, least_width = least[::-1] if first.turn >= 5 else least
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
    """As `pixels.upright`, for the bands and types that OpenCV does not take."""
    flipped = {2: (2,), 3: (1, 2), 4: (1,), 6: (2,), 7: (1, 2), 8: (1,)}.get(turn, ())
    return np.flip(pages.swapaxes(1, 2) if 5 <= turn <= 8 else pages, flipped)


def _assembled(pages: np.ndarray, parts: list[Any], name: str) -> np.ndarray:
    """HxWxC or NxHxWxC from pages x H x W x bands."""
    series = parts[0]
    if len(pages) == 1:
        return codecs.stacked_if_many(pages[0], name)
    if pages.shape[3] > 1:
        return codecs.stacked_if_many(pages, name)
    if len(parts) == 1 and "Q" in series.axes:  # an array as it was given to tifffile, which makes HxWxC into H pages
        return codecs.arranged(pages.reshape(*series.shape[: series.axes.index("Y")], *pages.shape[1:3]), name)
    planes = pages[..., 0]
    if len(parts) == 1 and "C" in series.axes and series.ndim > 3:  # a microscope's slices, each of several stains
        planes = np.moveaxis(planes.reshape(*series.shape[:-2], *planes.shape[1:]), series.axes.index("C"), -3)
        planes = planes.reshape(-1, *planes.shape[-3:])
    return codecs.stacked_if_many(np.moveaxis(planes, -3, -1), name)
