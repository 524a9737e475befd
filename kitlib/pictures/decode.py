"""From stored bytes to pixels. The content decides the format, never the file's name."""

import io

import cv2
import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from kitlib.base.compound import Size
from kitlib.base.errors import UserError, brief
from kitlib.pictures import dicom, jpeg, limits
from kitlib.pictures.pixels import Picture, channels, orientation, to_uint8, upright
from kitlib.pictures.resize import shrink
from kitlib.pictures.source import Source

PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000", "PPM", "AVIF")
BITS_PER_SAMPLE = 258  # a TIFF tag
PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")

# Pillow warns from 89 million pixels and refuses from twice that. There is one limit, and it is ours.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS)
# It also refuses a PNG with over 1 MiB of profile or text in one chunk, which image editors do write.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, limits.MAX_METADATA_BYTES)
PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, limits.MAX_METADATA_BYTES)


def decode(payload: bytes | np.ndarray, name: str, size: Size | None = None) -> Picture:
    """With `size`, the pixels may come at a reduced scale that still covers it."""
    if isinstance(payload, np.ndarray):
        pixels = channels(payload, name)
    elif dicom.is_dicom(payload):
        return dicom.decode_dicom(payload, name, size)
    elif payload.startswith(jpeg.START) and (header := jpeg.read_header(payload, name)).channels in (1, 3):
        return jpeg.decode_jpeg(payload, header, name, size)
    else:
        pixels = stored_values(payload, name)
    return Picture(np.require(to_uint8(pixels, name), requirements=("C", "W")), (pixels.shape[0], pixels.shape[1]))


def stored_values(data: bytes, name: str, indices: bool = False) -> np.ndarray:
    """Upright grey or RGB values at the file's own depth. With `indices`, a palette is not looked up."""
    try:
        with Image.open(io.BytesIO(data), formats=PILLOW_FORMATS) as image:
            limits.check_pixels(name, image.height, image.width)
            deep = _has_deep_colour(image, data)
            pixels = _with_opencv(data) if deep else _with_pillow(image, indices)
            # Both decoders turn a TIFF upright themselves.
            turn = 1 if image.format == "TIFF" else orientation(image.info.get("exif", b""))
            return upright(channels(pixels, name), turn)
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


def _has_deep_colour(image: Image.Image, data: bytes) -> bool:
    """Pillow keeps only the high byte of 16-bit colour, which is nearly black where 10 or 12 bits are used."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    return data[24] == 16 if image.format == "PNG" else 16 in getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, ())


def _with_opencv(data: bytes) -> np.ndarray:
    if data.startswith(b"\x89PNG"):
        data = _without_metadata(data)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise OSError("its pixels cannot be read")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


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


def _with_pillow(image: Image.Image, indices: bool) -> np.ndarray:
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode == "P" and not indices:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif image.mode not in ("L", "LA", "P", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        image = image.convert("RGB")
    pixels = np.asarray(image)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def load(source: Source, index: int, size: Size | None = None) -> np.ndarray:
    """One picture as HxWx3 RGB, shrunk to `size`."""
    pixels = decode(source.fetch(index), source.name(index), size).pixels
    if size is not None:
        pixels = shrink(pixels, size)
    return pixels if pixels.shape[2] == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
