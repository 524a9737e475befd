"""DICOM as a viewer shows it: the first frame, rescaled, windowed, with white for dense tissue, in RGB if coloured."""

import io
import zlib
from typing import Any

import numpy as np

from kitlib.base.compound import Size
from kitlib.base.errors import UserError, brief
from kitlib.loading import codecs, limits
from kitlib.loading.pixels import Decoded, stretch

DEFLATED = b"1.2.840.10008.1.2.1.99"
META_START = 144  # after the preamble, the magic word and the element that holds the meta group's length


def is_dicom(data: bytes) -> bool:
    """Old files have no preamble, and start with an element of group 2 or 8."""
    return data.startswith(b"DICM", 128) or (data.startswith((b"\2\0", b"\x08\0")) and data[3:4] == b"\0")


def decode_dicom(data: bytes, name: str, size: Size | None, window: bool = True) -> Decoded:
    """Without `window`, grey values stay as they are stored, at their own depth, as a mask needs them."""
    try:
        import pydicom
    except ImportError:
        raise UserError(
            f"{name} is a DICOM file, and its decoder pydicom is not installed.\n"
            "Run `pip install pydicom`, or use JPEG or PNG copies of the images."
        ) from None
    try:
        _check_deflated(data, name)
        file = pydicom.dcmread(io.BytesIO(data), force=True)
        if not any(key in file for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
            raise ValueError("it holds no pixels")
        limits.check_pixels(name, file.Rows, file.Columns)
        if "TransferSyntaxUID" not in file.file_meta:
            file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
        syntax, colours = file.file_meta.TransferSyntaxUID, file.PhotometricInterpretation
        if syntax == pydicom.uid.JPEGBaseline8Bit and colours.startswith("YBR_FULL"):  # photographs: the fast path
            frame = pydicom.encaps.get_frame(file.PixelData, 0, number_of_frames=int(file.get("NumberOfFrames") or 1))
            return codecs.decode_jpeg(frame, codecs.jpeg_header(frame, name)._replace(turn=1), name, size)

        pixels = _first_frame(file, name)
        if colours == "PALETTE COLOR":
            pixels = pydicom.pixels.apply_color_lut(pixels, file)[..., :3]
            pixels = stretch(pixels, 0, 255 if pixels.max() < 256 else 65535)
        elif pixels.ndim == 3:
            pixels = stretch(pixels, 0, 2**file.BitsStored - 1)
        else:
            if window:
                pixels = _window(pixels, file)
                pixels = 255 - pixels if colours == "MONOCHROME1" else pixels
            pixels = pixels[..., None]
        return Decoded(np.ascontiguousarray(pixels), (pixels.shape[0], pixels.shape[1]))
    except UserError:
        raise
    except Exception as error:  # pydicom raises many kinds
        raise UserError(f"{name} is a damaged DICOM file ({brief(error)}).\nCopy it again, or leave it out.") from error


def _check_deflated(data: bytes, name: str) -> None:
    """pydicom inflates such a file whole, so measure it first."""
    start = META_START + int.from_bytes(data[META_START - 4 : META_START], "little")
    if data.find(DEFLATED, 0, start) >= 0:
        inflater, total = zlib.decompressobj(-zlib.MAX_WBITS), 0
        for at in range(start, len(data), 1 << 14):
            total += len(inflater.decompress(data[at : at + (1 << 14)]))
            limits.check_expansion(name, len(data), total)


def _first_frame(file: Any, name: str) -> np.ndarray:
    from pydicom.pixels import get_decoder, pixel_array

    syntax = file.file_meta.TransferSyntaxUID
    try:
        return pixel_array(file, index=0)
    except RuntimeError as error:  # no plugin is installed, or none could read it
        missing = "; ".join(get_decoder(syntax).missing_dependencies) if get_decoder(syntax).is_encapsulated else ""
        cause = "no installed decoder reads it" if get_decoder(syntax).is_available else "its decoder is missing"
        raise UserError(
            f"{name} is compressed as {syntax.name}, and {cause} ({missing}).\n"
            "If the file is whole, run `pip install python-gdcm` or `pip install 'pylibjpeg[all]'`."
        ) from error


def _window(stored: np.ndarray, file: Any) -> np.ndarray:
    from pydicom.pixels import apply_modality_lut, apply_voi

    values = apply_modality_lut(stored, file)
    if file.get("VOILUTSequence"):
        shown = apply_voi(np.rint(values).astype(np.int64), file)
        return stretch(shown, 0, 2 ** file.VOILUTSequence[0].LUTDescriptor[2] - 1)
    centre, width = (np.ravel(file.get(key) or 0)[0].astype(float) for key in ("WindowCenter", "WindowWidth"))
    if width <= 0:
        return values if values.dtype == np.uint8 else stretch(values, float(values.min()), float(values.max()))
    function = file.get("VOILUTFunction")
    if function == "SIGMOID":
        return stretch(np.tanh(2 * (values - centre) / width), -1, 1)
    return stretch(values, centre - width / 2, centre + width / 2 - (function != "LINEAR_EXACT"))
