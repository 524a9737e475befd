import io

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from writers import encoded, write_dicom

from kitlib.base.errors import UserError
from kitlib.data import rle, tree
from kitlib.data.masks import mask_files
from kitlib.data.rle import RleMasks
from kitlib.loading.decode import decode
from kitlib.loading.source import Files

LABELS = np.array([[0, 1, 1], [7, 0, 200]], np.uint8).repeat(20, 0).repeat(20, 1)


def stored(folder, *contents):
    for number, data in enumerate(contents):
        (folder / f"mask{number}").write_bytes(data)
    return Files([folder / f"mask{number}" for number in range(len(contents))])


def test_rle_counts_from_one_down_the_columns():
    mask = np.array([[1, 0, 1], [1, 1, 0]])
    assert rle.encode(mask) == "1 2 4 2"
    assert np.array_equal(rle.decode(" 1 2\t4 2\n", (2, 3)), mask)
    assert rle.encode(mask * 0) == ""
    assert not any(rle.decode(blank, (2, 3)).any() for blank in ("", " ", " -1", "NaN"))


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)))
def test_rle_round_trips_with_runs_that_never_touch(mask):
    text = rle.encode(mask)
    assert np.array_equal(rle.decode(text, mask.shape), mask)
    starts, lengths = np.array(text.split(), int).reshape(-1, 2).T
    assert (lengths > 0).all() and (starts[1:] > (starts + lengths)[:-1]).all()


@given(st.lists(st.tuples(st.integers(1, 25), st.integers(0, 11))))
def test_runs_in_any_order_give_their_union(runs):
    expected = np.zeros(35, np.uint8)
    for start, length in runs:
        expected[start - 1 : start - 1 + length] = 1
    text = " ".join(f"{start} {length}" for start, length in runs)
    assert np.array_equal(rle.decode(text, (5, 7)), expected.reshape(5, 7, order="F"))


@pytest.mark.parametrize("text", ["1", "0 2", "6 2", "1 -2", "1.5 2", "a b", "1 " + "9" * 30, f"{2**64 + 1} 1", "٣ 1"])
def test_a_bad_rle_names_its_image(text):
    with pytest.raises(UserError, match=r"^cloud\.jpg: "):
        RleMasks([[text]], ["cloud.jpg"]).load(0, (2, 3), (2, 3))


def test_rle_classes_may_overlap_and_are_resized_exactly():
    layers = np.dstack([LABELS > 0, LABELS == 7, LABELS == 9])
    cells = [rle.encode(layers[..., k]) for k in range(3)]
    masks = RleMasks([cells], ["a"])
    assert np.array_equal(masks.load(0, (40, 60), (8, 6)), layers[::5, ::10])
    assert masks.fingerprint() != RleMasks([cells[::-1]], ["a"]).fingerprint()


def test_zipped_palette_masks_are_read_as_indices(shared):
    path = shared / "segmentation/masks.zip"
    names = tree.walk(path)
    masks, classes = mask_files(tree.open_files(path, names[:2]))
    assert len(names) == 40 and classes == ["1"]
    expected = Image.open(io.BytesIO(tree.read_bytes(path / names[1]))).resize((536, 356), Image.Resampling.NEAREST)
    mask = masks.load(1, (2848, 4288), (356, 536))
    assert mask.dtype == np.uint8 and np.array_equal(mask[..., 0], expected) and 0.014 < mask.mean() < 0.028


def with_palette(labels):
    image = Image.fromarray(labels)
    image.putpalette(np.random.default_rng(0).bytes(768))
    return image


@pytest.mark.parametrize(
    "form", [np.asarray, with_palette, lambda a: np.dstack([a] * 3), lambda a: a.astype(np.uint16)]
)
def test_class_values_survive_exactly_and_a_rare_one_is_found(tmp_path, capsys, form):
    masks, classes = mask_files(stored(tmp_path, *[encoded(form(LABELS * (LABELS == 1)))] * 20, encoded(form(LABELS))))
    assert classes == ["1", "7", "200"] and not capsys.readouterr().err
    for size in (40, 60), (13, 17), (90, 90):
        expected = np.asarray(Image.fromarray(LABELS).resize(size[::-1], Image.Resampling.NEAREST))
        assert np.array_equal(masks.load(20, (80, 120), size), expected[..., None] == [1, 7, 200])


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_masks_whose_palettes_differ_are_asked_about(tmp_path, format):
    first, swapped = (Image.fromarray(np.minimum(LABELS, 1)) for _ in range(2))
    first.putpalette([0, 0, 0, 255, 0, 0])
    swapped.putpalette([255, 0, 0, 0, 0, 0])
    files = stored(tmp_path, *(encoded(image, format) for image in (first, first, swapped)))
    with pytest.raises(UserError, match=r'(?s)other colours.*mask_classes="each"'):
        mask_files(files)
    assert mask_files(files, classes="each")[1] == ["1"]


def test_dicom_masks_keep_their_stored_values(tmp_path):
    pytest.importorskip("pydicom")
    both = LABELS.astype(np.uint16)
    masks, classes = mask_files(Files([write_dicom(tmp_path / "a", both), write_dicom(tmp_path / "b", both % 100)]))
    assert classes == ["1", "7", "200"]
    assert np.array_equal(masks.load(1, (40, 60), (40, 60)), (both % 100)[..., None] == [1, 7, 200])


def test_a_mask_that_is_all_transparent_is_empty(tmp_path):
    white = np.full((40, 60, 3), 255, np.uint8)
    drawn, blank = (encoded(np.dstack([white, alpha * np.uint8(255)])) for alpha in (LABELS == 7, LABELS == 9))
    masks = mask_files(stored(tmp_path, drawn, blank))[0]
    assert [masks.load(index, (40, 60), (40, 60)).sum() for index in range(2)] == [400, 0]


def test_colours_are_classes(tmp_path):
    colours = np.dstack([LABELS == 1, LABELS == 7, LABELS == 7]).astype(np.uint8) * 255
    masks, classes = mask_files(stored(tmp_path, encoded(colours)))
    assert classes == ["#00ffff", "#ff0000"]
    assert np.array_equal(masks.load(0, (40, 60), (40, 60)), LABELS[..., None] == [7, 1])


def test_jpeg_noise_and_soft_edges_do_not_become_classes(tmp_path):
    disc = cv2.circle(np.zeros((100, 100), np.uint8), (50, 50), 30, 255, -1)
    files = stored(tmp_path, encoded(disc, "JPEG"), encoded(cv2.GaussianBlur(disc, (5, 5), 1)), encoded(disc))
    masks, classes = mask_files(files)
    assert classes == ["255"]
    for index in range(3):
        assert (masks.load(index, disc.shape, disc.shape)[..., 0] != disc // 255).sum() <= 4


def test_a_small_object_among_soft_masks_adds_no_classes(tmp_path):
    large, small = (cv2.circle(np.zeros((100, 100), np.uint8), (50, 50), radius, 255, -1) for radius in (30, 2))
    large, small = cv2.GaussianBlur(large, (5, 5), 1), cv2.GaussianBlur(small, (3, 3), 1)
    masks, classes = mask_files(stored(tmp_path, *map(encoded, (large, large, small))))
    assert classes == ["255"] and np.array_equal(masks.load(2, small.shape, small.shape)[..., 0], small > 127)


def test_a_mask_turns_with_its_image_or_is_refused(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = decode(encoded(LABELS, "JPEG", exif=exif, quality=100), "x")
    masks = mask_files(stored(tmp_path, encoded(LABELS, exif=exif), encoded(np.rot90(LABELS, -1)), encoded(LABELS)))[0]
    for index in 0, 1:
        assert np.array_equal(masks.load(index, picture.original, (60, 40))[..., 2:], picture.pixels > 100)
    with pytest.raises(UserError, match="mask2 is 60 x 40, but its image is 40 x 60 when upright"):
        masks.load(2, picture.original, (60, 40))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encoded(LABELS * 0), "all empty"),
        (encoded(LABELS % 5, "JPEG"), "is a JPEG"),
        (encoded(LABELS / np.float32(255), "TIFF"), "fractions"),
        (encoded(np.random.default_rng(0).integers(0, 256, (30, 30, 3), np.uint8)), "over 255 values"),
    ],
    ids=["empty", "jpeg", "fractions", "photograph"],
)
def test_what_cannot_be_a_mask_is_refused(tmp_path, data, cause):
    with pytest.raises(UserError, match=cause):
        mask_files(stored(tmp_path, data))
