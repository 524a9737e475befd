"""Damaged input gives a result or a UserError, and nothing else. KITLIB_FUZZ sets the rounds for each parser."""

import contextlib
import gzip
import io
import os
import random
import zipfile

import numpy as np
import pytest
from PIL import Image
from writers import bson_document, encoded, example, framed, write_dicom

from kitlib.base.errors import UserError
from kitlib.data import rle, tree
from kitlib.data.formats import read_bson, read_npy, read_tfrecords
from kitlib.data.masks import mask_files
from kitlib.loading.decode import decode, load
from kitlib.loading.source import Files

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDS = int(os.environ.get("KITLIB_FUZZ", "150"))
PIXELS = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
EXIF = Image.Exif()
EXIF[0x0112] = 6
RECORD = example({"image": encoded(PIXELS), "id": "a", "label": [1, -1], "age": 0.5, "height": 8, "width": 8})
PRODUCT = bson_document({"_id": 1, "category_id": "a", "imgs": [{"picture": b"one"}, {"picture": b"two"}]})


def mutants(data):
    draw = random.Random(0)
    for _ in range(ROUNDS):
        mutant = bytearray(data)
        for _ in range(draw.choice([1, 1, 2, 5])):
            at = draw.randrange(len(mutant) + 1)
            new = draw.choice([draw.randbytes(1), draw.randbytes(4), b"\0", b"\xff" * 4, b"\xff" * 11, b"9", b""])
            mutant[at : at + draw.choice([len(new)] * 6 + [0, 1, 8, len(mutant)])] = new
        yield bytes(mutant)


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for method in zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2:
            file.writestr(zipfile.ZipInfo(f"é/{method}"), b"picture", method)
    return buffer.getvalue()


def saved(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def read_framed(path):
    """With valid checksums, so that the damage reaches the parser behind them."""
    path.write_bytes(framed(path.read_bytes()))
    return read_tfrecords([path])[1]


@pytest.mark.parametrize(
    ("data", "read"),
    [
        pytest.param(framed(RECORD) * 2, lambda path: read_tfrecords([path])[1], id="tfrecord"),
        pytest.param(gzip.compress(framed(RECORD), mtime=0), lambda path: read_tfrecords([path])[1], id="gzip"),
        pytest.param(RECORD, read_framed, id="example"),
        pytest.param(PRODUCT * 2, lambda path: read_bson(path)[1], id="bson"),
        pytest.param(zipped(), lambda path: tree.Archive(path, tree.members(path)), id="zip"),
        pytest.param(saved(np.ones((2, 2, 2), np.float32)), read_npy, id="npy"),
    ],
)
def test_damaged_containers(tmp_path, data, read):
    for mutant in mutants(data):
        (tmp_path / "a").write_bytes(mutant)
        with contextlib.suppress(UserError):
            source = read(tmp_path / "a")
            source.fingerprint()
            for index in reversed(range(len(source))):
                with contextlib.suppress(UserError):
                    load(source, index)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "DICOM"])
def test_damaged_images(tmp_path, monkeypatch, format):
    monkeypatch.setattr("kitlib.loading.limits.MAX_PIXELS", 10**6)  # large claims would be slow to honour
    if format == "DICOM":
        pytest.importorskip("pydicom")
        data = write_dicom(tmp_path / "a", PIXELS[..., 0], WindowCenter=9, WindowWidth=50).read_bytes()
    else:
        data = encoded(PIXELS, format, exif=EXIF, optimize=True)
    for mutant in mutants(data):
        with contextlib.suppress(UserError):
            pixels = decode(mutant, "x", 4).pixels
            assert pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3) and pixels.size
            (tmp_path / "a").write_bytes(mutant)
            mask_files(Files([tmp_path / "a"]))


def test_damaged_rle():
    for mutant in mutants(b"1 3 10 5 40 12 70 1"):
        with contextlib.suppress(UserError):
            assert rle.decode(mutant.decode("latin-1"), (9, 8)).shape == (9, 8)
