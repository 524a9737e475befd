"""Small files that claim to be huge are refused in a process that could not hold what they claim."""

import re
import struct
import subprocess
import sys
import warnings
import zipfile
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image
from writers import encoded, with_checksum, write_dicom

from kitlib.data import tree
from kitlib.loading import limits
from kitlib.loading.decode import decode

CAPPED = """
import os, pathlib, resource, sys
import pydicom
from kitlib.data import rle, tree
from kitlib.data import formats
from kitlib.loading import decode, limits, source as disk
from kitlib.base.errors import UserError

readers = {
    ".zip": lambda path: tree.read_bytes(path / "a"),
    ".tfrec": lambda path: formats.read_tfrecords([path]),
    ".bson": formats.read_bson,
    ".npy": formats.read_npy,
    ".rle": lambda path: rle.decode(path.read_text() or "1" * (limits.MAX_RLE_CHARACTERS + 1), (9, 9), path.name),
}
used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmData")) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (300 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        readers.get(path.suffix, lambda path: decode.load(disk.Files([path]), 0))(path)
    except UserError as error:
        print(path.name, "|", str(error).splitlines()[0])
"""
SMALL = np.zeros((8, 8, 3), np.uint8)


def png_claiming(side):
    data = encoded(SMALL)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def png_with(kind, content, count=1):
    """A white PNG with `count` such chunks before its pixels."""
    data = cv2.imencode(".png", np.full((8, 8, 3), 255, np.uint8))[1].tobytes()
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
    return data[:33] + chunk * count + data[33:]


def jpeg_claiming(side):
    return encoded(SMALL, "JPEG").replace(b"\x08\0\x08\0\x08\3", b"\x08" + struct.pack(">HH", side, side) + b"\3")


def deflated_zeros(megabytes):
    packer = zlib.compressobj(wbits=-15)
    return (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH)) * megabytes + packer.flush()


def write_zip_claiming(path, packed, size):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("a", packed)
        file.getinfo("a").compress_type, file.getinfo("a").file_size = zipfile.ZIP_DEFLATED, size


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_huge_claims_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    pytest.importorskip("pydicom")
    zeros = deflated_zeros(900)
    (tmp_path / "large.png").write_bytes(png_claiming(20_000))
    (tmp_path / "huge.png").write_bytes(png_claiming(100_000))
    (tmp_path / "profile.png").write_bytes(png_with(b"iCCP", b"name\0\0\x78\x9c" + zeros))
    (tmp_path / "text.png").write_bytes(png_with(b"zTXt", b"name\0\0" + zlib.compress(bytes(20 << 20)), count=40))
    (tmp_path / "huge.jpg").write_bytes(jpeg_claiming(65_000))
    (tmp_path / "hollow.jpg").write_bytes(jpeg_claiming(17_000))
    write_dicom(tmp_path / "huge.dcm", SMALL, Rows=65_000, Columns=65_000)
    meta = write_dicom(tmp_path / "zeros.dcm", SMALL, syntax="1.2.840.10008.1.2.1.99").read_bytes()
    (tmp_path / "zeros.dcm").write_bytes(meta[: 144 + meta[140]] + zeros)
    write_zip_claiming(tmp_path / "zeros.zip", zeros, 900 << 20)
    write_zip_claiming(tmp_path / "lying.zip", zeros, 1000)
    (tmp_path / "huge.tfrec").write_bytes(with_checksum(struct.pack("<Q", 1 << 40)))
    (tmp_path / "hollow.tfrec").write_bytes(with_checksum(struct.pack("<Q", 1 << 29)))
    (tmp_path / "hollow.bson").write_bytes(b"\xff\xff\xff\x7f\0")
    with open(tmp_path / "hollow.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (10**5,) * 3})
    with open(tmp_path / "sparse.jpg", "wb") as file:
        file.truncate(limits.MAX_RECORD_BYTES + 1)
    (tmp_path / "long.rle").write_text("")
    (tmp_path / "far.rle").write_text("1 99999999999")

    result = subprocess.run([sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    refusals = dict(line.split(" | ") for line in result.stdout.splitlines())
    assert set(refusals) == {path.name for path in tmp_path.iterdir()}
    assert all(name in message for name, message in refusals.items())
    within = ("hollow", "lying", "far", "long.rle")  # these are only damaged
    unexplained = {name: text for name, text in refusals.items() if not re.search("limit|too large|Too much", text)}
    assert not {name: text for name, text in unexplained.items() if not name.startswith(within)}


@pytest.mark.parametrize(
    ("kind", "flags", "pack"),
    [
        (b"iCCP", b"\0", zlib.compress),
        (b"zTXt", b"\0", zlib.compress),
        (b"iTXt", b"\1\0\0\0", zlib.compress),
        (b"iTXt", b"\0\0\0\0", bytes),
        (b"tEXt", b"", bytes),
    ],
)
def test_a_png_with_much_metadata_is_read_without_a_word(kind, flags, pack, capfd):
    data = png_with(kind, b"name\0" + flags + pack(b"a" * 10_000_000))
    assert np.array_equal(decode(data, "x").pixels, SMALL + 255)
    assert capfd.readouterr().err == ""


def test_a_mask_that_compresses_a_thousand_times_is_within_the_limits(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("a", bytes(12_000_000))
    assert len(tree.read_bytes(tmp_path / "a.zip/a")) == 12_000_000


@pytest.mark.slow
def test_an_image_beyond_pillows_own_limit_is_read_without_a_warning():
    data = encoded(Image.new("1", (16_000, 12_500)))
    with warnings.catch_warnings(action="error"):
        assert decode(data, "x").original == (12_500, 16_000)
