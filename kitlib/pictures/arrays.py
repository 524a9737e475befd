"""Pictures that are stored as plain numbers: which axis is which, and the bytes of .npy, .npz and Parquet files."""

import io
import math
import zipfile
from typing import IO

import numpy as np

from kitlib.base.errors import UserError
from kitlib.pictures import limits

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
    """From an array with its planes last. More of them than a picture has channels become a stack of grey slices."""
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
            f"{name} is not a picture: it holds {dtype} of shape {shape}.\n"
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
            raise UserError(f"{name} is an archive of {listed}, not of one array.\n{OWN_LOAD} the picture from it.")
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
                f"{name} is not a picture: its column {column!r} holds {table[column].dtype}, not numbers.\n"
                f"{OWN_LOAD} the columns that make the picture."
            )
    if table.isna().to_numpy().any():
        return arranged(table.to_numpy(np.result_type(np.float32, *set(types)), na_value=np.nan), name)
    return arranged(table.to_numpy(np.result_type(*set(types))), name)
