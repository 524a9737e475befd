import io
import struct
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from writers import encoded

from kitlib.base.errors import UserError
from kitlib.loading.decode import decode, load, orientation
from kitlib.loading.source import Files


def gap(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(float) - b)


@pytest.fixture
def hopper(shared):
    with Image.open(shared / "formats/pillow/hopper.bmp") as image:
        return np.asarray(image)[:96]


def exif(orientation):
    block = Image.Exif()
    block[0x0112] = orientation
    return block


def test_every_sample_file_matches_pillow(shared):
    paths = [p for folder in ("png", "pillow", "exif") for p in sorted((shared / "formats" / folder).iterdir())]
    paths = [p for p in paths if p.name not in ("LICENSE.txt", "truncated_jpeg.jpg")]
    assert len(paths) == 43 + 13 + 8
    used = {"16bit.cropped.tif": 1023, "16bit.MM.cropped.tif": 1023, "i_trns.png": 255}
    for path in paths:
        with Image.open(path) as image:
            if image.mode.startswith("I"):
                expected = np.dstack([np.asarray(image) / used.get(path.name, 65535) * 255] * 3)
            else:
                expected = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., :3]
        pixels = load(Files([path]), 0)
        assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
        assert gap(pixels, expected).max() <= 1, path.name


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_the_same_at_reduced_scale(shared, orientation):
    first, turned = (
        decode((shared / f"formats/exif/Landscape_{n}.jpg").read_bytes(), "x", (150, 225)) for n in (1, orientation)
    )
    assert turned.original == (1200, 1800) and turned.pixels.shape == (150, 225, 3)
    assert gap(first.pixels, turned.pixels).mean() < 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "mode"),
    [("PNG", "RGB"), ("PNG", "L"), ("TIFF", "RGB"), ("WEBP", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK")],
)
def test_every_format_is_turned_upright_once(hopper, format, mode, orientation):
    data = encoded(Image.fromarray(hopper).convert(mode), format, exif=exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("L" if mode == "L" else "RGB")
    picture = decode(data, "x")
    assert picture.original == ((128, 96) if orientation >= 5 else (96, 128))
    assert gap(picture.pixels, np.atleast_3d(expected)).max() <= 1


def block(order, kind, value, name_at=38):
    """EXIF with the camera's name, which lies after the entries, and then an orientation of the type `kind`."""
    head = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, 2)
    name = struct.pack(order + "HHII", 0x010F, 2, 6, name_at)
    turn = struct.pack(order + "HHI" + {3: "H2x", 4: "I"}[kind], 0x0112, kind, 1, value)
    return b"Exif\0\0" + head + name + turn + bytes(4) + b"Canon\0"


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", [3, 4])
def test_an_orientation_is_read_in_each_spelling_and_from_a_block_cut_after_it(order, kind):
    for end in None, -10:
        turns = [orientation(block(order, kind, value)[:end]) for value in range(10)]
        assert turns == [1, 1, 2, 3, 4, 5, 6, 7, 8, 1]


def test_a_damaged_exif_block_is_upright_and_prints_nothing(hopper, tmp_path):
    sound = block("<", 3, 6)
    damaged = [
        sound[:20],
        sound.replace(b"II", b"??"),
        sound[:10] + b"\xff" * 4 + sound[14:],
        block("<", 3, 6, 1 << 30),
    ]
    for at, tags in enumerate(damaged):
        for format in "JPEG", "PNG":
            (tmp_path / f"{at}.{format}").write_bytes(encoded(hopper, format, exif=tags))
    # In a process of its own, because pytest resets the filters of warnings.
    code = """
import pathlib, sys
from kitlib.loading.decode import decode
print({decode(path.read_bytes(), "x").original for path in pathlib.Path(sys.argv[1]).iterdir()})
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("{(96, 128)}\n", "")


def test_a_deep_image_is_turned_upright_too(hopper):
    deep = hopper[..., 0].astype(np.uint16) * 257
    assert np.array_equal(decode(encoded(deep, exif=exif(6)), "x").pixels, np.rot90(hopper[..., :1], -1))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "JPEG2000", "PPM", "AVIF"])
def test_red_stays_red_whatever_the_file_is_called(format):
    red = np.full((16, 16, 3), (250, 10, 10), np.uint8)
    assert gap(decode(encoded(red, format), "x.jpg").pixels, red).max() <= 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_grey_stays_one_channel(hopper, format):
    assert decode(encoded(hopper[..., 0], format), "x").pixels.shape == (96, 128, 1)


def test_a_drawing_that_is_only_in_the_alpha_channel_is_kept(hopper):
    drawing = np.dstack([np.zeros_like(hopper), hopper[..., 0]])
    assert np.array_equal(decode(encoded(drawing), "x").pixels, hopper[..., :1])


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_deep_images_are_scaled_by_the_bits_in_use(hopper, bits, suffix):
    deep = np.rint(hopper / 255 * (2**bits - 1)).astype(np.uint16)
    for stored, expected in (deep[..., ::-1], hopper), (deep[..., 0], hopper[..., :1]):
        assert np.array_equal(decode(cv2.imencode(suffix, stored)[1].tobytes(), "x").pixels, expected)


@pytest.mark.parametrize(
    ("size", "shape"),
    [(None, (2848, 4288)), (256, (356, 536)), (357, (712, 1072)), ((100, 1100), (1424, 2144)), (3000, (2848, 4288))],
)
def test_the_reduced_scale_still_covers_the_size(shared, size, shape):
    picture = decode((shared / "retina/train/IDRiD_001.jpg").read_bytes(), "x", size)
    assert picture.pixels.shape == (*shape, 3) and picture.original == (2848, 4288)


def test_reduced_decoding_gives_the_picture_of_a_full_one(shared):
    for path in sorted((shared / "retina/train").iterdir())[::40]:
        full = cv2.resize(cv2.imread(str(path))[..., ::-1], (385, 256), interpolation=cv2.INTER_AREA)
        assert cv2.PSNR(load(Files([path]), 0, 256), full) >= 38


@pytest.mark.parametrize("size", [None, 16])
@pytest.mark.parametrize("name", ["hopper.jpg", "hopper_gray.jpg", "app13-multiple.jpg", "pil_sample_cmyk.jpg"])
def test_a_truncated_jpeg_is_named_wherever_it_was_cut(shared, name, size):
    data = (shared / "formats/pillow" / name).read_bytes()
    for end in [*range(3, len(data), len(data) // 40), len(data) - 3]:
        for tail in b"", bytes(len(data) - end):  # a download may have reserved its space
            with pytest.raises(UserError, match=r"^cut\.jpg "):
                decode(data[:end] + tail, "cut.jpg", size)


def test_the_published_truncated_jpeg_is_named(shared):
    with pytest.raises(UserError, match=r"truncated_jpeg\.jpg is damaged.*truncated"):
        load(Files([shared / "formats/pillow/truncated_jpeg.jpg"]), 0)


@pytest.mark.parametrize("size", [None, 12])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_half_grey_jpeg_is_refused_but_a_grey_border_is_not(hopper, mode, size):
    data = encoded(Image.fromarray(hopper).convert(mode), "JPEG")
    with pytest.raises(UserError, match="truncated"):
        decode(data[: len(data) * 2 // 3] + b"\xff\xd9", "x", size)
    boxed = Image.fromarray(np.vstack([hopper, np.full_like(hopper, 128)])).convert(mode)
    for options in {}, {"progressive": True}, {"optimize": True}, {"restart_marker_blocks": 1}:
        for tail in b"", b"trailer \xff\xd9 and more":
            assert (decode(encoded(boxed, "JPEG", **options) + tail, "x", size).pixels[-1] == 128).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", "GIF", "WEBP"])
def test_other_truncated_files_are_named(hopper, format):
    data = encoded(hopper, format)
    with pytest.raises(UserError, match=r"^cut "):
        decode(data[: len(data) // 2], "cut")


@pytest.mark.parametrize("data", [b"\n<!DOCTYPE html>", b"", b"hello"])
def test_what_is_no_image_is_named(data):
    with pytest.raises(UserError, match=r"cat\.jpg .*format is unknown"):
        decode(data, "cat.jpg")


def test_importing_the_decoder_loads_neither_torch_nor_pydicom():
    code = "import sys, kitlib.loading.decode; assert not {'torch', 'pydicom'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
