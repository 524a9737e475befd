import sys
from pathlib import Path

import numpy as np
import pytest
from feed_helpers import dataset
from PIL import Image
from writers import write_dicom

import kitlib as kit
from kitlib.base.errors import UserError
from kitlib.loading.cache import Form
from kitlib.loading.decode import decode
from kitlib.loading.prepare import Builder, Shrinker

pydicom = pytest.importorskip("pydicom")


def shown(path, size=None):
    return decode(path.read_bytes(), path.name, size).pixels


def reference(path):
    """pydicom's own pipeline, scaled by the range that its windowing can give."""
    from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

    file = pydicom.dcmread(path)
    pixels = file.pixel_array[0] if file.get("NumberOfFrames", 1) > 1 else file.pixel_array
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(pixels, file) / 257
    if pixels.ndim == 3:
        return pixels
    pixels = apply_voi_lut(apply_modality_lut(pixels, file), file).astype(float)
    if "VOILUTSequence" in file:
        low, high = 0, 2 ** file.VOILUTSequence[0].LUTDescriptor[2] - 1
    elif "WindowCenter" in file:
        low, high = apply_voi_lut(np.array([-1e9, 1e9]), file)
    else:
        low, high = pixels.min(), pixels.max()
    pixels = (pixels[..., None] - low) / (high - low) * 255
    return 255 - pixels if file.PhotometricInterpretation == "MONOCHROME1" else pixels


def test_every_sample_file_matches_pydicom(shared):
    paths = sorted((shared / "formats/dicom").glob("*.dcm"))
    assert len(paths) == 13
    for path in paths:
        if not pydicom.pixels.get_decoder(pydicom.dcmread(path).file_meta.TransferSyntaxUID).is_available:
            assert path.name == "JPEG-LL.dcm"
            continue
        pixels, expected = shown(path), reference(path)
        assert pixels.shape == expected.shape and pixels.dtype == np.uint8
        assert np.abs(pixels - expected.astype(float)).max() <= 1, path.name


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({}, [0, 102, 122, 255]),
        ({"PhotometricInterpretation": "MONOCHROME1"}, [255, 153, 133, 0]),
        ({"WindowCenter": 0, "WindowWidth": 801}, [0, 128, 191, 255]),
        ({"WindowCenter": [0, 50], "WindowWidth": [801, 9]}, [0, 128, 191, 255]),
        ({"WindowCenter": 100, "WindowWidth": 1601, "RescaleSlope": 2, "RescaleIntercept": 100}, [0, 128, 191, 255]),
        ({"WindowCenter": 0, "WindowWidth": 800, "VOILUTFunction": "SIGMOID"}, [2, 128, 186, 255]),
        ({"WindowCenter": "", "WindowWidth": ""}, [0, 102, 122, 255]),
        ({"syntax": "1.2.840.10008.1.2.1.99"}, [0, 102, 122, 255]),
    ],
)
def test_signed_pixels_are_rescaled_windowed_and_inverted(tmp_path, tags, expected):
    path = write_dicom(tmp_path / "a.dcm", np.array([[-1000, 0], [200, 1500]], np.int16), **tags)
    assert shown(path).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("padding", "tags", "expected"),
    [
        ([-32768, -32768], {0x00280120: ("SS", -32768)}, [0, 0, 0, 51, 255]),
        ([-2000, -2000], {0x00280120: ("US", 63536)}, [0, 0, 0, 51, 255]),
        ([9000, 9500], {0x00280120: ("SS", 9999), 0x00280121: ("SS", 9000)}, [0, 0, 0, 51, 255]),
        (
            [-900, -900],
            {0x00280120: ("SS", -900), 0x00281052: ("DS", -1024), 0x00281053: ("DS", 2)},
            [0, 0, 0, 51, 255],
        ),
        ([-900, -900], {0x00280120: ("SS", -900), 0x00280004: ("CS", "MONOCHROME1")}, [0, 0, 255, 204, 0]),
    ],
)
def test_declared_padding_is_black_and_stays_out_of_the_range(tmp_path, padding, tags, expected):
    path = padded(tmp_path, padding, tags)
    assert kit.cached([path], 8, tmp_path / "own")[0][0, :, 0].tolist() == expected
    assert kit.prepare(dataset([path]), 8, tmp_path / "run").image(0)[0, :, 0].tolist() == expected


def padded(folder, padding, tags):
    file = pydicom.dcmread(write_dicom(folder / "a.dcm", np.array([[*padding, 0, 400, 2000]], np.int16)))
    for tag, (kind, value) in tags.items():
        file.add_new(tag, kind, value)
    file.save_as(folder / "a.dcm")
    return folder / "a.dcm"


@pytest.mark.parametrize("form", [None, Form(channels=3, slices=None, deep=False, white=None)])
def test_a_stored_run_keeps_the_padding_that_it_began_with_beside_a_new_run(tmp_path, form):
    data = dataset([padded(tmp_path, [-32768] * 2, {0x00280120: ("SS", -32768)})])
    new = kit.prepare(data, 8, tmp_path / "cache")
    old = Builder(Shrinker(data, 8, form=form), tmp_path / "cache").build()
    assert old.image(0)[0, :, 0].tolist() == [0, 0, 240, 243, 255]
    assert kit.prepare(data, 8, tmp_path / "cache").folder == new.folder != old.folder


@pytest.mark.parametrize(
    "tags", [{}, {"RescaleSlope": 2, "RescaleIntercept": -700}, {"PhotometricInterpretation": "MONOCHROME1"}]
)
def test_jpeg_ls_gives_what_the_uncompressed_file_gives(tmp_path, tags):
    pytest.importorskip("SimpleITK")
    for name in "MR_small.dcm", "MR_small_jpeg_ls_lossless.dcm":  # pydicom's wheel holds both
        file = pydicom.dcmread(Path(pydicom.__file__).parent / "data/test_files" / name)
        file.update(tags)
        file.save_as(tmp_path / name)
    assert np.array_equal(*kit.cached(sorted(tmp_path.iterdir()), 64, tmp_path / "cache"))


def test_jpeg_lossless_is_read_through_simpleitk_or_names_it(shared, monkeypatch):
    itk, path = pytest.importorskip("SimpleITK"), shared / "formats/dicom/JPEG-LL.dcm"
    stored = itk.GetArrayFromImage(itk.ReadImage(path))[0]
    assert np.abs(shown(path)[..., 0] - stored / stored.max() * 255).max() <= 0.51
    if not pydicom.pixels.get_decoder(pydicom.uid.JPEGLosslessSV1).is_available:
        monkeypatch.setitem(sys.modules, "SimpleITK", None)
        with pytest.raises(UserError, match=r"(?s)JPEG-LL\.dcm .*SimpleITK.*pip"):
            shown(path)


def test_a_photograph_is_rgb_and_decoded_at_reduced_scale(shared, tmp_path):
    with Image.open(shared / "formats/pillow/hopper.bmp") as image:
        path = write_dicom(tmp_path / "a.dcm", np.asarray(image), jpeg=True)
        assert np.abs(shown(path) - np.asarray(image, float)).mean() < 3
    assert shown(path, 32).shape == (32, 32, 3)


def test_a_file_without_its_preamble_is_read(shared):
    path = shared / "formats/dicom/MR_small.dcm"
    assert np.array_equal(decode(path.read_bytes()[132:], "x").pixels, shown(path))


def test_a_cut_off_file_is_named(shared):
    with pytest.raises(UserError, match=r"cut\.dcm is damaged"):
        decode((shared / "formats/dicom/CT_small.dcm").read_bytes()[:20000], "cut.dcm")


def test_without_pydicom_the_message_says_how_to_get_it(shared, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    monkeypatch.delitem(sys.modules, "kitlib.loading.dicom", raising=False)  # another test may have imported it
    monkeypatch.delattr("kitlib.loading.dicom", raising=False)
    with pytest.raises(UserError, match=r"(?s)MR_small\.dcm .*pydicom.*pip"):
        shown(shared / "formats/dicom/MR_small.dcm")
