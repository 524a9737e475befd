"""A DICOM file's first frame, as a viewer shows it. It is imported when the first such file is met."""

import io
import tempfile
import zlib
from typing import Any

import numpy as np
import pydicom
from pydicom.pixels import apply_modality_lut, apply_voi

from kitlib.loading import limits
from kitlib.loading.pixels import stretch

LAYOUT_TAGS = ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")
META_START = 144  # after the preamble, the magic word and the length of the meta group


def first_frame(data: bytes, name: str, window: bool, skip_padding: bool) -> np.ndarray | bytes:
    """HxWxC, or the JPEG that a photograph is stored as, which can be decoded faster at a reduced scale."""
    if pydicom.uid.DeflatedExplicitVRLittleEndian.encode() in data[:1024]:
        _check_deflated(data, name)
    file = pydicom.dcmread(io.BytesIO(data), force=True)
    limits.check_pixels(name, file.Rows, file.Columns)
    if "TransferSyntaxUID" not in file.file_meta:
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    syntax, colours = file.file_meta.TransferSyntaxUID, file.PhotometricInterpretation
    frames = int(file.get("NumberOfFrames") or 1)
    if syntax == pydicom.uid.JPEGBaseline8Bit and colours.startswith("YBR_FULL"):
        return pydicom.encaps.get_frame(file.PixelData, 0, number_of_frames=frames)
    try:
        pixels = pydicom.pixels.pixel_array(file, index=0)
    except RuntimeError:  # no plugin is installed, or none could read it
        if not syntax.is_compressed:
            raise
        pixels = _with_simpleitk(file, pydicom.encaps.get_frame(file.PixelData, 0, number_of_frames=frames))
    if colours == "PALETTE COLOR":
        pixels = pydicom.pixels.apply_color_lut(pixels, file)[..., :3]
        return stretch(pixels, 0, 255 if pixels.max() < 256 else 65535)
    if pixels.ndim == 3:
        return stretch(pixels, 0, 2**file.BitsStored - 1)
    return (_shown(pixels, file, skip_padding) if window else pixels)[..., None]


def _check_deflated(data: bytes, name: str) -> None:
    """pydicom inflates such a file without a limit, so it is measured first."""
    start = META_START + int.from_bytes(data[META_START - 4 : META_START], "little")
    inflater, total = zlib.decompressobj(-zlib.MAX_WBITS), 0
    for at in range(start, len(data), 1 << 14):
        total += len(inflater.decompress(data[at : at + (1 << 14)]))
        limits.check_expansion(name, len(data), total)
    if not inflater.eof:
        raise ValueError("its deflated data is truncated")


def _with_simpleitk(file: Any, frame: bytes) -> np.ndarray:
    """For JPEG Lossless and JPEG-LS, for which Kaggle's images hold no plugin of pydicom."""
    import SimpleITK

    # SimpleITK would rescale and invert the values, so it gets the first frame without the tags that ask for that.
    bare = pydicom.Dataset()
    bare.SOPClassUID, bare.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1"
    for tag in LAYOUT_TAGS:
        setattr(bare, tag, file[tag].value)
    bare.PhotometricInterpretation = "MONOCHROME2"
    if file.SamplesPerPixel > 1:
        bare.PhotometricInterpretation, bare.PlanarConfiguration = file.PhotometricInterpretation, 0
    bare.PixelData = pydicom.encaps.encapsulate([frame])
    bare.file_meta = pydicom.dataset.FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = file.file_meta.TransferSyntaxUID
    with tempfile.NamedTemporaryFile(suffix=".dcm") as copy:  # it reads only files
        bare.save_as(copy.name, enforce_file_format=True)
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(copy.name, imageIO="GDCMImageIO"))[0]


def _shown(stored: np.ndarray, file: Any, skip_padding: bool) -> np.ndarray:
    """8-bit grey, through the file's window, or else stretched over the image's own range."""
    values, padding = apply_modality_lut(stored, file), None
    shown = _windowed(values, file)
    if shown is None and values.dtype == np.uint8:
        shown = values
    elif shown is None:
        padding = _padding(stored, file) if skip_padding else None
        tissue = values if padding is None or padding.all() else values[~padding]
        shown = stretch(values, float(tissue.min()), float(tissue.max()))
    if file.PhotometricInterpretation == "MONOCHROME1":
        shown = 255 - shown
    if padding is not None:
        shown[padding] = 0
    return shown


def _windowed(values: np.ndarray, file: Any) -> np.ndarray | None:
    """None if the file has no window."""
    if file.get("VOILUTSequence"):
        shown = apply_voi(np.rint(values).astype(np.int64), file)
        return stretch(shown, 0, 2 ** file.VOILUTSequence[0].LUTDescriptor[2] - 1)
    centre, width = (np.ravel(file.get(key) or 0)[0].astype(float) for key in ("WindowCenter", "WindowWidth"))
    if width <= 0:
        return None
    function = file.get("VOILUTFunction")
    if function == "SIGMOID":
        return stretch(np.tanh(2 * (values - centre) / width), -1, 1)
    return stretch(values, centre - width / 2, centre + width / 2 - (function != "LINEAR_EXACT"))


def _padding(stored: np.ndarray, file: Any) -> np.ndarray | None:
    """Where the stored values are the declared padding: one value, or all from it to its range limit."""
    value = file.get("PixelPaddingValue")
    if value is None:
        return None
    # Scanners also write a negative value as unsigned, such as 63536 for -2000. The cast undoes that.
    ends = np.array([value, file.get("PixelPaddingRangeLimit", value)]).astype(stored.dtype)
    return (stored >= ends.min()) & (stored <= ends.max())
