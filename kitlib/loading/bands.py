"""Data that is not 8-bit photographs: files with their own bands, depth and slices, and where their values lie."""

import dataclasses
import io
import zipfile
from collections.abc import Iterable
from functools import cached_property
from typing import IO, Any

import numpy as np
from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag

from kitlib.base.checks import Size, pair
from kitlib.base.errors import UserError
from kitlib.loading import limits
from kitlib.loading.decode import JPEG_START, Decoded, channels, explained, is_dicom, plain, read_image, with_opencv
from kitlib.loading.source import random_bits, random_key

NPY, NPZ, PARQUET = b"\x93NUMPY", b"PK\3\4", b"PAR1"
TIFF, BIG_TIFF = (b"II*\0", b"MM\0*"), (b"II+\0", b"MM\0+")
GREY, RGB, PALETTE, CMYK = 1, 2, 3, 5  # a TIFF's kinds of colour
UNSIGNED, SIGNED, FLOAT = 1, 2, 3
OPENCV_TYPES = {(UNSIGNED, 16), (SIGNED, 16), (SIGNED, 32), (FLOAT, 32), (FLOAT, 64)}
COLOUR_BANDS = {0: 1, GREY: 1, PALETTE: 1, CMYK: 4}  # the other kinds have three
LARGEST = 1e35  # what float32 holds, with room to take differences and to divide
PIXELS = 2048  # that are looked at in each image, for its statistics
FENCE = 25  # a value is an outlier beyond so many usual spreads
WHITES = (1, 255, 1023, 4095, 16383, 65535)  # of floats, and of 8 to 16 bits


def values(
    payload: bytes | np.ndarray,
    name: str,
    size: Size | None = None,
    keep_alpha: bool = False,
    skip_padding: bool = True,
) -> Decoded:
    """HxWxC or a stack NxHxWxC, with the file's own bands and depth. Of a photograph, what `plain` gives.

    size: the pixels may come at a reduced scale that still covers it.
    keep_alpha: also where it looks like transparency, because in the other files it is a band.
    """
    if isinstance(payload, np.ndarray):
        pixels = arranged(payload, name)
    elif is_dicom(payload) or payload.startswith(JPEG_START):
        return plain(payload, name, size, skip_padding)
    else:
        with explained(name):
            if payload.startswith(TIFF + BIG_TIFF):
                return _read_tiff(payload, name, size, keep_alpha)
            if payload.startswith((NPY, NPZ, PARQUET)):
                pixels = arranged(_read_array(payload, name), name)
            else:
                pixels = read_image(payload, name)
                pixels = pixels if keep_alpha else _without_transparency(pixels, name)
    return Decoded(storable(pixels), pixels.shape[-3:-1])


def _without_transparency(pixels: np.ndarray, name: str) -> np.ndarray:
    """From HxWxC whose second or fourth band, if there is one, is declared as alpha. One that holds data stays."""
    if pixels.shape[2] in (1, 3):
        return pixels
    shown, alpha = channels(pixels, name), pixels[..., -1]
    is_drawing = pixels.dtype == np.uint8 and np.shares_memory(shown[0, 0], pixels[0, 0, -1:])  # in one colour
    # A cut-out is opaque but for its edges, wherever it shows at all. A measurement seldom stays at its limit.
    greatest = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    opaque = np.count_nonzero((alpha >= 0.98 * greatest) & (alpha <= greatest))
    return shown if is_drawing or 2 * opaque >= np.count_nonzero(alpha) else pixels


def arranged(array: np.ndarray, name: str) -> np.ndarray:
    """HxWxC or a stack NxHxWxC, from an array that does not say which axis is which."""
    if array.dtype.kind not in "buif" or not 2 <= array.ndim <= 4 or not array.size:
        raise UserError(
            f"{name} is not an image: it holds {array.dtype} of shape {array.shape}.\n"
            "Define load(self, row, split) in a kit.Competition, and return numbers as HxW, HxWxC or NxHxWxC."
        )
    array = np.atleast_3d(array)
    first, middle, last = array.shape[-3:]
    is_volume = min(first, last) > limits.MAX_CHANNELS and middle in (first, last)  # of square slices
    planes_come_first = middle == last if is_volume else first < last
    return _stacked_if_many(np.moveaxis(array, -3, -1) if last > 4 and planes_come_first else array, name)


def _stacked_if_many(planes: np.ndarray, name: str) -> np.ndarray:
    """From an array with its planes last. More of them than an image has channels become a stack of grey slices."""
    if planes.shape[-1] <= limits.MAX_CHANNELS:
        return planes
    if planes.ndim == 4:
        raise UserError(f"{name} is a stack of over {limits.MAX_CHANNELS} channels.\nChoose among them in `load`.")
    return np.moveaxis(planes, -1, 0)[..., None]


def storable(pixels: np.ndarray) -> np.ndarray:
    """A contiguous, writable array of a type that OpenCV and the cache can work with, in this machine's byte order."""
    if pixels.dtype.kind == "b":
        pixels = pixels * np.uint8(255)
    dtype = np.dtype(np.float64) if pixels.dtype.itemsize >= 8 else pixels.dtype.newbyteorder("=")
    return np.require(pixels, dtype, ("C", "W"))


def _read_array(data: bytes, name: str) -> np.ndarray:
    if data.startswith(PARQUET):
        return _read_parquet(data, name)
    file: IO[bytes] = io.BytesIO(data)
    if data.startswith(NPZ):
        archive = zipfile.ZipFile(file)
        if len(archive.filelist) != 1:
            raise ValueError("it is an archive of more than one array")
        limits.check_expansion(name, len(data), archive.filelist[0].file_size)
        file = archive.open(archive.filelist[0])
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, _, dtype = read_header(file)
    limits.check_array(name, shape, dtype.itemsize)  # first, because NumPy takes the memory that a header claims
    file.seek(0)
    return formats.read_array(file, allow_pickle=False)


def _read_parquet(data: bytes, name: str) -> np.ndarray:
    """A row of pixels for each row of the table. A gap becomes NaN."""
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
    limits.check_pixels(name, file.metadata.num_rows, file.metadata.num_columns)
    table = file.read(use_threads=False).to_pandas(use_threads=False)  # files are decoded side by side already
    types = {getattr(dtype, "numpy_dtype", dtype) for dtype in table.dtypes}  # a nullable type wraps one of NumPy's
    if any(dtype.kind not in "buif" for dtype in types):
        return table.to_numpy()  # which `arranged` refuses
    if table.isna().to_numpy().any():
        return table.to_numpy(np.result_type(np.float32, *types), na_value=np.nan)
    return table.to_numpy(np.result_type(*types))


def _read_tiff(data: bytes, name: str, size: Size | None, keep_alpha: bool) -> Decoded:
    """Pillow and OpenCV know every usual compression, but mix up the bands of all but a few layouts."""
    if data.startswith(BIG_TIFF):
        return _with_tifffile(data, name, size)
    tags, stream = TiffImagePlugin.ImageFileDirectory_v2(data[:8]), io.BytesIO(data)
    stream.seek(tags.next)
    tags.load(stream)
    bands, colours = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.PhotometricInterpretation, 0)
    kind, bits = tags.get(Tag.SampleFormat, (UNSIGNED,))[0], tags.get(Tag.BitsPerSample, (1,))[0]
    has_alpha = tags.get(Tag.ExtraSamples) in ((1,), (2,))
    planar = bands > 1 and tags.get(Tag.PlanarConfiguration) == 2
    if planar or Tag.SubIFDs in tags or (tags.next and not _has_thumbnail(data)):
        return _with_tifffile(data, name, size)
    only_colours = bands == COLOUR_BANDS.get(colours, 3) + has_alpha
    if kind == UNSIGNED and only_colours and (bits <= 8 or (bands, bits) == (1, 16)):
        pixels = read_image(data, name)
    elif (colours, bands) in ((GREY, 1), (RGB, 3), (RGB, 4)) and (kind, bits) in OPENCV_TYPES:
        limits.check_pixels(name, tags[Tag.ImageLength], tags[Tag.ImageWidth])
        pixels = with_opencv(data)
    else:
        return _with_tifffile(data, name, size)
    pixels = _without_transparency(pixels, name) if has_alpha and not keep_alpha else pixels
    return Decoded(storable(pixels), pixels.shape[:2])


def _has_thumbnail(data: bytes) -> bool:
    """Whether the file is one plain image and a small copy of it."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        pages: Any = file.pages
        return len(pages) == 2 and not pages[0].is_tiled and pages[1].size < pages[0].size


def _with_tifffile(data: bytes, name: str, size: Size | None) -> Decoded:
    """It knows every layout, but needs imagecodecs for LZW and JPEG. Of a slide, the smallest level that will do."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        full = file.series[0]
        first: Any = full.keyframe
        is_coded = first.bitspersample <= 8 and first.photometric in (0, PALETTE, CMYK)
        if is_coded or first.tags.valueof("Orientation", 1) != 1:
            raise ValueError("it is a TIFF of a rare kind")
        least = pair(size) if size and first.is_tiled else np.inf  # a smaller page of another file is its thumbnail
        enough = [level for level in full.levels if np.all(np.array(level.keyframe.shaped[2:4]) >= least)]
        level: Any = min([full, *enough], key=lambda level: level.size)
        planes, _, height, width, interleaved = level.keyframe.shaped
        limits.check_pixels(name, height, width)
        # Pages that were written one by one are a series each.
        parts = [part for series in file.series for part in series.levels if part.shape == level.shape]
        limits.check_array(name, (len(parts), *level.shape), level.dtype.itemsize)
        arrays = [part.asarray(maxworkers=1) for part in parts]  # files are decoded side by side already
    pixels = arrays[0] if len(arrays) == 1 else np.stack(arrays)
    if planes * interleaved > 1:  # the file says which axis holds the bands
        pages = np.moveaxis(pixels.reshape(-1, planes, height, width, interleaved), 1, -1)
        pages = pages.reshape(-1, height, width, planes * interleaved)
        pixels = _stacked_if_many(pages[0] if len(pages) == 1 else pages, name)
    elif len(arrays) > 1:
        pixels = _stacked_if_many(np.moveaxis(pixels.reshape(-1, height, width), 0, -1), name)
    else:
        pixels = arranged(pixels, name)
    return Decoded(storable(pixels), pixels.shape[-3:-1] if level is full else first.shaped[2:4])


def compact(pixels: np.ndarray, name: str) -> np.ndarray:
    """In 16 bits or fewer where the type or the integers allow it, and otherwise in a model's own float32."""
    if pixels.dtype.kind == "f":
        pixels = _without_holes(pixels)
    if pixels.dtype.itemsize <= 2:
        return pixels
    low, high = (float(extreme.reduce(pixels, axis=None)) for extreme in (np.fmin, np.fmax))
    if pixels.dtype.kind != "f":
        for dtype in (np.uint16, np.int16):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return pixels.astype(dtype)
    peak = max(-low, high)
    if pixels.dtype == np.float64 and 0 < peak < 1 / LARGEST:
        raise UserError(f"{name} holds values around {peak:.0e}, too small for float32.\nMultiply them in `load`.")
    return (pixels.clip(-LARGEST, LARGEST) if peak > LARGEST else pixels).astype(np.float32, copy=False)


def _without_holes(pixels: np.ndarray) -> np.ndarray:
    """Resizing would spread NaN, so it becomes its channel's median, and infinity its least or greatest value."""
    finite = np.isfinite(pixels)
    if finite.all():
        return pixels
    pixels = pixels.copy()
    for channel in range(pixels.shape[-1]):
        plane = pixels[..., channel]
        known = plane[finite[..., channel]]
        if known.size:
            middle = np.percentile(known, 50, method="lower")
            np.nan_to_num(plane, copy=False, nan=middle, neginf=known.min(), posinf=known.max())
        else:
            plane[...] = np.nan  # normalising makes it the mean of the training images
    return pixels


@dataclasses.dataclass
class ChannelStats:
    """Where each channel's values lie. Outliers and NaN do not move that."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def fit(cls, images: Iterable[np.ndarray], channels: int) -> "ChannelStats":
        samples = np.stack([_sample(pixels, number, channels) for number, pixels in enumerate(images)])
        return cls(*np.array([_fit_channel(samples[..., channel]) for channel in range(channels)]).T)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "ChannelStats":
        return cls(**{name: np.array(values, np.float64) for name, values in stored.items()})

    def stored(self) -> dict[str, list[float]]:
        return {name: values.tolist() for name, values in dataclasses.asdict(self).items()}

    @cached_property
    def black(self) -> np.ndarray:
        """What stands for nothing: 0, or the nearest value to it in a channel such as temperatures in kelvin."""
        return np.clip(0, self.low, self.high).astype(np.float32)

    @cached_property
    def span(self) -> np.ndarray:
        return np.maximum(self.high - self.low, self.std)  # a constant channel, too, has a deviation

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Outliers are cut to these. They leave room for what the sample lacked, and for a change of brightness."""
        return self.low - self.span, self.high + self.span

    @cached_property
    def window(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and the width of what counts as 0 to 1: a usual range such as 12 bits, if the data fills it."""
        white = next((white for white in WHITES if self.high.max() <= white), np.inf)
        used = self.span.max() if len(self.span) <= 3 else self.span.min()  # colours keep their proportions
        if self.low.min() >= 0 and used > white / 8:
            return np.zeros_like(self.low), np.full_like(self.low, white)
        return self.low, self.span

    def to_unit(self, pixels: np.ndarray) -> np.ndarray:
        """float32, from 0 to 1 within the window."""
        (start, width), (lowest, highest) = self.window, self.limits
        unit = rescaled(np.broadcast_to(pixels, (*pixels.shape[:-1], len(width))), 1 / width, -start / width)
        flat = np.nan_to_num(unit, copy=False).reshape(-1, unit.shape[-2] * unit.shape[-1])
        flat.clip(*(_along_rows((limit - start) / width, unit) for limit in (lowest, highest)), out=flat)
        return unit

    def to_bytes(self, pixels: np.ndarray) -> np.ndarray:
        return np.rint(255 * self.to_unit(pixels).clip(0, 1)).astype(np.uint8)


def rescaled(pixels: np.ndarray, gain: Any, offset: Any, out: np.ndarray | None = None) -> np.ndarray:
    """pixels * gain + offset in float32, for HxWxC. Either may have a number for each channel."""
    out = np.empty(pixels.shape, np.float32) if out is None else out
    shape = -1, pixels.shape[-2] * pixels.shape[-1]  # along whole rows, NumPy is several times as fast
    flat = out.reshape(shape)
    with np.errstate(over="ignore", invalid="ignore"):  # an outlier may become infinite, and is cut later
        np.multiply(pixels.reshape(shape), _along_rows(gain, pixels), out=flat)
        flat += _along_rows(offset, pixels)
    return out


def _along_rows(values: Any, pixels: np.ndarray) -> np.ndarray:
    row = np.empty(pixels.shape[-2:], np.float32)
    row[:] = values
    return row.reshape(-1)


def _sample(pixels: np.ndarray, number: int, channels: int) -> np.ndarray:
    flat = pixels.reshape(-1, pixels.shape[-1])
    places = random_bits(random_key("levels", number), np.arange(PIXELS)) % np.uint64(len(flat))
    return np.broadcast_to(flat[places].astype(np.float32), (PIXELS, channels))


def _fit_channel(samples: np.ndarray) -> tuple[float, float, float, float]:
    """`samples` has a row for each image. The cache leaves NaN only where an image has nothing else in a channel."""
    samples = samples[np.isfinite(samples).all(axis=1)].astype(np.float64)
    if not samples.size:
        return 0, 0, 0, 1
    # Classes may differ in their whole level, so the usual spread is that between images plus that within one.
    lower, middle, upper = np.percentile(samples, (5, 50, 95), axis=1)
    darkest, brightest = sorted([np.percentile(middle, 2, method="higher"), np.percentile(middle, 98, method="lower")])
    spread = brightest - darkest + np.median(upper - lower)
    if not spread and (samples != darkest).any():  # a few marks on a flat ground
        spread = np.median(np.abs(samples[samples != darkest] - darkest))
    usual = samples[(samples >= darkest - FENCE * spread) & (samples <= brightest + FENCE * spread)]
    low, high = usual.min(), usual.max()
    return low, high, usual.mean(), usual.std() if low < high else abs(low) or 1
