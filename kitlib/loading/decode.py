"""From stored bytes to pixels. The content decides the format, never the file's name."""

import contextlib
import io
from collections.abc import Iterator

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from kitlib.base.checks import Size
from kitlib.base.errors import UserError, brief
from kitlib.loading import codecs, dicom, limits, tiff
from kitlib.loading.pixels import Decoded, channels, to_uint8, upright, without_transparency
from kitlib.loading.resize import shrink
from kitlib.loading.source import Source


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
        pixels = codecs.arranged(payload, name)
    elif image := _dicom_or_jpeg(payload, name, size, skip_padding):
        return image
    else:
        with _explained(payload, name):
            if payload.startswith(tiff.STARTS):
                pixels, original = tiff.read(payload, name, size, keep_alpha)
                return Decoded(codecs.storable(pixels), original)
            pixels = _stored(payload, name, keep_alpha)
    return Decoded(codecs.storable(pixels), (pixels.shape[-3], pixels.shape[-2]))


def _stored(data: bytes, name: str, keep_alpha: bool) -> np.ndarray:
    if data.startswith(codecs.NPY):
        return codecs.read_npy(io.BytesIO(data), len(data), name)
    if data.startswith(codecs.NPZ):
        return codecs.read_npz(data, name)
    if data.startswith(codecs.PARQUET):
        return codecs.read_parquet(data, name)
    pixels = codecs.read_bands(data, name)
    return pixels if keep_alpha else without_transparency(pixels, name)


def plain(payload: bytes | np.ndarray, name: str, size: Size | None = None, skip_padding: bool = True) -> Decoded:
    """Grey or RGB at the file's own depth, whatever else it holds."""
    if isinstance(payload, np.ndarray):
        pixels = channels(payload, name)
    elif image := _dicom_or_jpeg(payload, name, size, skip_padding):
        return image
    else:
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


def _dicom_or_jpeg(data: bytes, name: str, size: Size | None, skip_padding: bool) -> Decoded | None:
    """None for other formats, and for the rare JPEG in CMYK."""
    if dicom.is_dicom(data):
        return dicom.decode_dicom(data, name, size, skip_padding=skip_padding)
    if data.startswith(codecs.START) and (header := codecs.jpeg_header(data, name)).channels in (1, 3):
        return codecs.decode_jpeg(data, header, name, size)
    return None


def stored_values(data: bytes, name: str, indices: bool = False) -> np.ndarray:
    """Upright grey or RGB values at the file's own depth. With `indices`, a palette is not looked up."""
    with _explained(data, name):
        pixels, turn = codecs.read_image(data, name, indices)
        return upright(channels(pixels, name), turn)


@contextlib.contextmanager
def _explained(data: bytes, name: str) -> Iterator[None]:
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


def load(source: Source, index: int, size: Size | None = None) -> np.ndarray:
    """One image as HxWx3 RGB, shrunk to `size`."""
    pixels = decode(source.fetch(index), source.name(index), size, source.span(index)).pixels
    if size is not None:
        pixels = shrink(pixels, size)
    return pixels if pixels.shape[2] == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
