"""`bands.values`: a file's own bands and depth, and for photographs the pixels of `decode.decode`."""

import io
import struct
import subprocess
import sys

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from writers import encoded

from kitlib.base.errors import UserError
from kitlib.loading.bands import values
from kitlib.loading.decode import decode
from kitlib.loading.pixels import shrink, shrink_values

TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]


def numbers(shape, dtype="u2"):
    """Over the type's whole range; floats are tiny."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        return (rng.normal(size=shape) * (1e-3 if dtype.itemsize == 2 else 1e-20)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def written(write, *args, **options):
    write(stream := io.BytesIO(), *args, **options)
    return stream.getvalue()


def tiff(array, **options):
    return written(tifffile.imwrite, array, **options)


def assert_read_as(data, expected, size=None, original=None):
    picture = values(data, "x", size)
    assert picture.pixels.dtype == expected.dtype and picture.pixels.shape == expected.shape
    np.testing.assert_array_equal(picture.pixels, expected)
    assert picture.original == (original or expected.shape[-3:-1])
    assert picture.pixels.flags.c_contiguous and picture.pixels.flags.writeable


def test_real_photographs_and_dicom_give_the_pixels_of_decode(shared):
    compared = 0
    for path in sorted((shared / "formats").glob("*/*")):
        data = path.read_bytes()
        try:
            expected = decode(data, "x", 16)
        except UserError:
            continue
        found = values(data, "x", 16)
        if "16" in path.stem or path.name == "i_trns.png":
            assert found.original == expected.original
            continue
        if found.pixels.shape[2] in (2, 4):  # translucent all over
            assert np.array_equal(found.pixels[..., :-1], expected.pixels)
            continue
        assert_read_as(data, expected.pixels, 16, expected.original)
        compared += 1
    assert compared > 50


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "jpeg"])
@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "CMYK", "YCbCr", "LA", "RGBA"])
def test_a_photograph_as_tiff_gives_the_pixels_of_decode(mode, compression):
    if (compression == "jpeg" and mode not in ("L", "RGB", "YCbCr")) or (mode, compression) == ("YCbCr", None):
        compression = "packbits"
    image = Image.fromarray(numbers((20, 24, 3), "u1")).convert(mode)
    for thumbnails in [], [image.resize((12, 10))]:
        data = encoded(image, "TIFF", compression=compression, save_all=True, append_images=thumbnails)
        assert_read_as(data, decode(data, "x").pixels, 8)


def test_a_thumbnail_is_not_taken_for_the_image():
    image = Image.fromarray(numbers((20, 24, 3), "u1"))
    assert_read_as(encoded(image, "TIFF", save_all=True, append_images=[image.resize((12, 10))]), np.asarray(image), 8)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("level", [250, 1000, 4000, 16000])
def test_16_bit_files_keep_their_brightness(suffix, level):
    for bands in 1, 3, 4:
        pixels = np.full((5, 6, bands), level, np.uint16) + np.arange(bands, dtype=np.uint16)
        stored = pixels[..., [2, 1, 0, 3][:bands]] if bands > 1 else pixels
        assert_read_as(cv2.imencode(suffix, stored)[1].tobytes(), pixels)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 5, 13, 16])
def test_a_tiff_keeps_its_bands_however_they_are_stored(bands, dtype):
    pixels = numbers((20, 24, bands), dtype)
    planes = pixels.transpose(2, 0, 1)
    if bands == 1:
        layouts = [(pixels[..., 0], {}), (pixels, {})]
    else:
        layouts = [
            (pixels, {"photometric": "minisblack", "planarconfig": "contig"}),
            (planes, {"photometric": "minisblack", "planarconfig": "separate"}),
            (planes, {"photometric": "minisblack", "metadata": None}),  # a page for each band
            (pixels, {"photometric": "rgb" if bands in (3, 4) else None}),  # which calls a fourth band alpha
            (planes, {"photometric": "rgb", "planarconfig": "separate"} if bands in (3, 4) else {}),
        ]
    for array, layout in layouts:
        for storage in {}, {"compression": "zlib", "byteorder": ">"}:
            assert_read_as(tiff(array, **layout, **storage), pixels)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("bands", [3, 6])
def test_bigtiff_is_read(bands, byteorder):
    pixels = numbers((20, 24, bands), "u1")
    assert_read_as(tiff(pixels, bigtiff=True, byteorder=byteorder, compression="zlib"), pixels)


def test_a_fourth_band_that_is_not_declared_alpha_is_data():
    for level in 0, 40, 255:
        pixels = np.dstack([numbers((20, 24, 3), "u1"), np.full((20, 24), level, np.uint8)])
        assert_read_as(encoded(Image.frombytes("RGBX", (24, 20), pixels.tobytes()), "TIFF"), pixels)


@pytest.mark.parametrize("bands", [2, 4])
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_an_alpha_that_holds_data_is_kept(bands, format):
    pixels = numbers((20, 24, bands), "u1")
    assert_read_as(encoded(pixels, format), pixels)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_true_transparency_is_dropped(format):
    colour, outline = numbers((20, 24, 3), "u1"), np.zeros((20, 24, 1), np.uint8)
    outline[4:16, 4:16], outline[5:15, 5:15] = 128, 255
    assert_read_as(encoded(np.dstack([colour, outline]), format), colour)
    assert_read_as(encoded(np.dstack([0 * colour, outline // 2]), format), outline // 2)
    for unused in 0, 254:
        assert_read_as(encoded(np.dstack([colour, 0 * outline + unused]), format), colour)


def test_pages_are_bands_or_a_stack():
    slices = numbers((18, 20, 24))
    first, *others = map(Image.fromarray, slices)
    for count, expected in (5, slices[:5].transpose(1, 2, 0)), (18, slices[..., None]):
        pages = {"save_all": True, "append_images": others[: count - 1]}
        assert_read_as(encoded(first, "TIFF", **pages), expected)
        with tifffile.TiffWriter(stream := io.BytesIO()) as writer:
            for plane in slices[:count]:
                writer.write(plane)
        assert_read_as(stream.getvalue(), expected)
    tiles = numbers((5, 20, 24, 3), "u1")
    assert_read_as(tiff(tiles, photometric="rgb"), tiles)
    stained = numbers((5, 2, 20, 24))
    assert_read_as(tiff(stained, imagej=True, metadata={"axes": "ZCYX"}), stained.transpose(0, 2, 3, 1))
    assert_read_as(tiff(slices, photometric="minisblack", planarconfig="separate"), slices[..., None])


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize(("bands", "dtype"), [(1, "u2"), (1, "f4"), (3, "u2"), (3, "u1"), (6, "u2")])
def test_every_tiff_is_turned_upright_once_or_refused(bands, dtype, turn):
    pixels, tag = numbers((20, 24, bands), dtype), [(274, "H", 1, turn)]
    places = values(tiff(np.arange(480, dtype="u2").reshape(20, 24), extratags=tag), "x").pixels[..., 0]
    assert places[0, 0] == {1: 0, 2: 23, 3: 479, 4: 456, 5: 0, 6: 456, 7: 479, 8: 23}[turn]
    layout = {"photometric": "rgb" if bands in (3, 4) else "minisblack", "extratags": tag}
    if bands > 3 and turn > 1:
        with pytest.raises(UserError, match="rare kind"):
            values(tiff(pixels, planarconfig="contig", **layout), "x")
    else:
        assert_read_as(tiff(pixels.squeeze(), **layout), pixels.reshape(480, bands)[places])


@pytest.mark.parametrize("hanging", [False, True])
@pytest.mark.parametrize("bands", [3, 5])
def test_a_slide_is_read_at_the_smallest_level_that_covers_the_size(bands, hanging, monkeypatch):
    levels = [numbers((side, 2 * side, bands), "u1") for side in (256, 64, 16)]
    layout = {"tile": (16, 16), "compression": "zlib", "planarconfig": "contig", "metadata": None}
    layout["photometric"] = "rgb" if bands == 3 else "minisblack"
    with tifffile.TiffWriter(stream := io.BytesIO()) as writer:
        writer.write(levels[0], subifds=2 if hanging else None, **layout)
        for level in levels[1:]:
            writer.write(level, subfiletype=int(hanging), **layout)
        writer.write(numbers((32, 32, bands), "u1"), **layout)  # its label
    slide = stream.getvalue()
    for size, level in (None, 0), (300, 0), (65, 0), (64, 1), (17, 1), ((16, 33), 1), (16, 2):
        assert_read_as(slide, levels[level], size, (256, 512))
    monkeypatch.setattr("kitlib.loading.limits.MAX_PIXELS", 10_000)
    assert_read_as(slide, levels[1], 32, (256, 512))
    with pytest.raises(UserError, match="claims 131,072 pixels"):
        values(slide, "x", 65)


def test_a_missing_codec_or_reader_is_named(monkeypatch):
    data = tiff(numbers((20, 24, 6)), photometric="minisblack", planarconfig="contig")
    uncompressed, lzw = (struct.pack("<HHIH", 259, 3, 1, code) for code in (1, 5))
    if "imagecodecs" not in sys.modules:
        with pytest.raises(UserError, match=r"LZW.*imagecodecs"):
            values(data.replace(uncompressed, lzw), "x")
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(UserError, match=r"tifffile.*\n.*pip"):
        values(data, "x")


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((20, 24), (0, 1, 2)),
        ((20, 24, 6), (0, 1, 2)),
        ((6, 20, 24), (1, 2, 0)),
        ((16, 20, 24), (1, 2, 0)),
        ((8, 8, 8), (0, 1, 2)),
        ((2, 24, 3), (0, 1, 2)),
        ((17, 20, 24), (0, 1, 2, 3)),
        ((20, 24, 17), (2, 0, 1, 3)),
        ((30, 20, 20), (0, 1, 2, 3)),
        ((20, 20, 30), (2, 0, 1, 3)),
        ((5, 20, 24, 3), (0, 1, 2, 3)),
        ((5, 3, 20, 24), (0, 2, 3, 1)),
    ],
)
def test_the_axes_of_an_array_are_told_by_their_lengths(shape, axes):
    array = numbers(shape, "f2")
    expected = (array if len(axes) == array.ndim else array[..., None]).transpose(axes)
    files = written(np.save, array), written(np.save, np.asfortranarray(array)), written(np.savez_compressed, array)
    for payload in array, *files:
        assert_read_as(payload, expected)


def test_an_array_keeps_its_values():
    odd = np.array([[[1e-20], [np.nan]], [[-np.inf], [1e30]]], np.float32)
    whole = np.array([[[0], [1]], [[-5], [1 << 40]]])
    for array, expected in (odd, odd), (odd.astype(">f4"), odd), (whole, whole.astype(float)):
        assert_read_as(written(np.save, array), expected)
    for array in whole > 0, numbers((20, 24), "u1"), numbers((3, 20, 24), "u1"):
        assert_read_as(array, decode(array, "x").pixels)


@pytest.mark.parametrize(
    "array",
    [np.zeros(9), np.zeros((4, 4), complex), np.full((2, 2), None), np.zeros((2,) * 5), np.zeros((2, 17, 18, 19))],
)
def test_an_array_that_is_no_picture_points_to_load(array):
    for payload in array, written(np.save, array), written(np.savez, array):
        with pytest.raises(UserError, match=r"^a\.npy .*\n.*load"):
            values(payload, "a.npy")


def test_an_archive_of_several_arrays_is_refused():
    with pytest.raises(UserError, match="more than one array"):
        values(written(np.savez, image=np.zeros((4, 4)), mask=np.zeros((4, 4))), "x")


@pytest.mark.parametrize(
    ("shape", "cause"), [((10**5, 10**5), "limit"), ((10**4, 10**4, 16), "limit"), ((10**4, 10**4), "damaged")]
)
def test_a_header_that_claims_too_much_is_refused(shape, cause):
    header = written(np.lib.format.write_array_header_1_0, {"shape": shape, "descr": "<f4", "fortran_order": False})
    with pytest.raises(UserError, match=cause):
        values(header + bytes(64), "x")


def test_a_parquet_table_is_a_picture_of_one_channel():
    array = numbers((20, 24), "f4")
    array[3, 4] = np.nan
    table = pd.DataFrame(array, index=[f"row {row}" for row in range(20)]).add_prefix("hz_")
    assert_read_as(table.to_parquet(), array[..., None])
    gaps = pd.DataFrame({"a": pd.array([1, None], "Int16"), "b": np.array([3, 4], "u1")})
    assert_read_as(gaps.to_parquet(), np.array([[[1], [3]], [[np.nan], [4]]], "f4"))
    assert_read_as(gaps[:1].to_parquet(), np.array([[[1], [3]]], "i2"))
    with pytest.raises(UserError, match=r"not an image.*\n.*kit\.Competition"):
        values(table.assign(note="text").to_parquet(), "x")


def test_a_file_that_was_cut_is_named():
    array = numbers((6, 20, 24))
    files = [written(np.save, array), written(np.savez, array), pd.DataFrame(array[0]).add_prefix("c").to_parquet()]
    files += [tiff(array, photometric="minisblack", planarconfig="separate")]
    for data in files:
        for end in range(8, len(data) - 200, len(data) // 25):
            try:
                pixels = values(data[:end], "cut").pixels
            except UserError as error:
                assert str(error).startswith("cut ")
            else:  # only what describes the pixels again was lost
                assert np.array_equal(pixels, array.transpose(1, 2, 0)), (files.index(data), end)


@pytest.mark.parametrize("dtype", TYPES)
def test_any_values_are_shrunk_by_averaging(dtype):
    for shape in (2, 8, 12, 1), (2, 8, 12, 5), (2, 8, 12, 16):
        stack = numbers(shape, dtype)
        expected = stack.astype(float).reshape(2, 4, 2, 6, 2, -1).mean(axis=(2, 4))
        small = shrink_values(stack, 4)
        assert small.dtype == stack.dtype and np.array_equal(small[1], shrink_values(stack[1], (4, 6)))
        np.testing.assert_allclose(small, expected, atol=max(np.abs(expected).max() / 500, stack.dtype.kind != "f"))


def test_a_photograph_is_shrunk_to_the_same_bytes():
    for shape in (37, 50), (37, 50, 1), (37, 50, 3):
        pixels = numbers(shape, "u1")
        assert np.array_equal(shrink_values(pixels, 16), shrink(pixels, 16))


def test_ordinary_tiffs_need_no_optional_reader():
    code = """
import sys, cv2, numpy as np
from kitlib.loading.bands import values
for shape, dtype in ((8, 8, 3), "u1"), ((8, 8), "u2"), ((8, 8, 3), "u2"), ((8, 8), "f4"):
    values(cv2.imencode(".tif", np.ones(shape, dtype))[1].tobytes(), "x")
assert not {"tifffile"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
