"""Writing the pictures, tables and archives of a stand-in."""

import io
import shutil
import struct
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from writers import write_dicom

from stand_ins.drawing import RATE, TEST, TRAIN


def put(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def encoded(pixels: np.ndarray, suffix: str) -> bytes:
    stream = io.BytesIO()
    if suffix == ".npy":
        np.save(stream, pixels)
    else:
        Image.fromarray(pixels).save(stream, Image.registered_extensions()[suffix])
    return stream.getvalue()


def save(path: Path, pixels: np.ndarray) -> None:
    if path.suffix == ".dcm":
        write_dicom(path, pixels.astype(np.uint16) * 16, WindowCenter=2048, WindowWidth=4096)
    else:
        put(path, encoded(pixels, path.suffix))


def record(path: Path, sound: np.ndarray) -> None:
    import soundfile

    path.parent.mkdir(parents=True, exist_ok=True)
    with soundfile.SoundFile(path, "w", RATE, channels=1) as file:
        for second in np.array_split(sound, len(sound) // RATE):  # the Vorbis encoder keeps each write on the stack
            file.write(second)


def pictures(train: Path, test: Path, name: Callable[[int], str], draw: Callable[[int], np.ndarray]) -> None:
    for folder, numbers in (train, TRAIN), (test, TEST):
        for number in numbers:
            save(folder / name(number), draw(number))


def table(path: Path | None, numbers: Sequence, **columns) -> pd.DataFrame:
    """A row for each of `numbers`. A column is a function of the number, or one value for all rows."""
    frame = pd.DataFrame(
        {name: [cell(n) if callable(cell) else cell for n in numbers] for name, cell in columns.items()}
    )
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        frame.to_csv(path, index=False)
    return frame


def sample(root: Path, filler, numbers: Sequence = TEST, file: str = "sample_submission.csv", **columns):
    """Write the sample submission, with `filler` for every value, and return the answers."""
    names = list(columns)
    table(root / file, numbers, **columns | dict.fromkeys(names[1:], filler))
    return table(None, numbers, **columns)


def one_hot(names: Sequence[str]) -> dict[str, Callable[[int], int]]:
    return {name: lambda n, at=at: int(n % len(names) == at) for at, name in enumerate(names)}


def zipped(*folders: Path, flat: bool = False) -> None:
    """Replace each folder by an archive, which holds the folder or, if `flat`, only what is in it."""
    for folder in folders:
        shutil.make_archive(str(folder), "zip", *((folder,) if flat else (folder.parent, folder.name)))
        shutil.rmtree(folder)


def seven_zip(path: Path, member: str, content: bytes) -> None:
    """A 7z archive of one uncompressed member."""
    size, name = b"\xff" + struct.pack("<Q", len(content)), b"\0" + (member + "\0").encode("utf-16-le")
    header = b"\1\4\6\0\1\x09" + size + b"\0\7\x0b\1\0\1\1\0\x0c" + size + b"\0\x08\0\0\5\1\x11"
    header += bytes([len(name)]) + name + b"\0\0"
    start = struct.pack("<QQI", len(content), len(header), zlib.crc32(header))
    put(path, b"7z\xbc\xaf\x27\x1c\0\4" + struct.pack("<I", zlib.crc32(start)) + start + content + header)


def pyramid(pixels: np.ndarray, sides: Sequence[int]) -> bytes:
    """A tiled TIFF with a square page for each side. All tiles are the same bytes, so a huge page is a small file."""
    tile = np.resize(pixels, (512, 512, 3)).tobytes()
    packed = zlib.compress(tile)
    body = b"\x08\0" * 3 + packed + b"\0" * (len(packed) % 2)
    file = b"II*\0" + struct.pack("<I", 8 + len(body)) + body
    for at, side in enumerate(sides):
        count, lists = (-(-side // 512)) ** 2, len(file) + 2 + 10 * 12 + 4
        entries = [(256, 4, 1, side), (257, 4, 1, side), (258, 3, 3, 8), (259, 3, 1, 8), (262, 3, 1, 2), (277, 3, 1, 3)]
        entries += [(322, 4, 1, 512), (323, 4, 1, 512), (324, 4, count, lists), (325, 4, count, lists + 4 * count)]
        file += struct.pack("<H", 10) + b"".join(struct.pack("<HHII", *entry) for entry in entries)
        file += struct.pack("<I", lists + 8 * count if at < len(sides) - 1 else 0)
        file += struct.pack("<I", 14) * count + struct.pack("<I", len(packed)) * count
    return file
