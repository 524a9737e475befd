"""The formats that Pillow opens, with all the bands and the depth that it, or OpenCV for 16-bit colour, can give."""

import io

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from kitlib.pictures import limits
from kitlib.pictures.pixels import orientation, upright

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


def read(data: bytes, name: str, indices: bool = False) -> tuple[np.ndarray, int]:
    """The stored pixels, and the EXIF orientation to undo. With `indices`, a palette is not looked up."""
    with Image.open(io.BytesIO(data), formats=PILLOW_FORMATS) as image:
        limits.check_pixels(name, image.height, image.width)
        pixels = with_opencv(data) if _has_deep_colour(image, data) else with_pillow(image, indices)
        # Both decoders turn a TIFF upright themselves.
        return pixels, 1 if image.format == "TIFF" else orientation(image.info.get("exif", b""))


def bands(data: bytes, name: str) -> np.ndarray:
    """Upright grey or RGB as HxWxC, and after them the alpha channel if there is one."""
    pixels, turn = read(data, name)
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
