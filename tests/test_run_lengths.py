"""Run lengths are read, and submitted, as the competition writes them."""

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from stand_ins import LAYOUTS

import kitlib as kit
from kitlib.data import rle
from kitlib.data.reader import read_training
from kitlib.data.schema import Options, Schema
from kitlib.data.tables import Sample
from kitlib.tasks.kinds import make_task
from kitlib.tasks.submission import as_submitted
from kitlib.training.experiment import read_data

ORDERS = pytest.mark.parametrize("order", ["columns", "rows"])
TINY = {"model": "test_efficientnet", "pretrained": False, "size": 32, "folds": 1}


def written(mask, order="columns"):
    flat = np.r_[0, (mask.T if order == "columns" else mask).ravel(), 0]
    return " ".join(f"{start + 1} {end - start}" for start, end in np.flatnonzero(np.diff(flat)).reshape(-1, 2))


def blobs(shape, count=12):
    random = np.random.default_rng(0)
    centres = random.integers(7, np.array(shape[::-1]) - 7, (count, 2)).tolist()
    return [cv2.ellipse(np.zeros(shape, np.uint8), centre, (6, 4), centre[0] * 9, 0, 360, 1, -1) for centre in centres]


def save(folder, pictures):
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(folder / f"p{number}.png", compress_level=0)


def lay(root, masks, order="columns", cells=None):
    """Noisy images, and the table of their masks."""
    random = np.random.default_rng(1)
    save(root / "train", [random.integers(0, 60, mask.shape, np.uint8) for mask in masks])
    cells = cells or [(number, written(mask, order)) for number, mask in enumerate(masks)]
    table = pd.DataFrame([(f"p{number}", cell) for number, cell in cells], columns=["id", "rle"])
    table.to_csv(root / "train.csv", index=False)
    return root


def as_stored(root, **fields):
    return read_data(kit.Config(data=root), Schema("segmentation", "id", ["rle"], ["rle"], **fields))


def loaded(data, shape):
    return [data.masks.load(row, shape, shape)[..., 0] for row in range(len(data))]


def submitted(schema, masks, **sample):
    task = make_task(schema, kit.Config(), {"metric": "dice"})
    table = task.table(np.array(masks, np.float32))
    table.insert(0, "id", list("ab")[: len(masks)])
    form = Sample("sample.csv", pd.DataFrame(sample, dtype=object)) if sample else None
    return as_submitted(task, schema, table, form).to_numpy().tolist()


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 3)), st.booleans())
def test_every_form_of_run_lengths_round_trips(numbers, by_rows):
    order, mask = "rows" if by_rows else "columns", numbers > 0
    text = rle.encode(mask, order)
    assert text == written(mask, order) == rle.from_relative(rle.encode(mask, order, relative=True))
    assert np.array_equal(rle.decode(text, mask.shape, order=order), mask)
    assert rle.encode_objects(numbers, order) == [written(numbers == n + 1, order) for n in range(numbers.max())]


@ORDERS
@pytest.mark.parametrize("shape", [(32, 48), (48, 32), (24, 48), (31, 36)])
def test_the_reading_that_keeps_masks_whole_is_chosen(tmp_path, shape, order):
    data = kit.read(lay(tmp_path, masks := blobs(shape), order))
    assert np.array_equal(loaded(data, shape), masks) and data.schema.rle_order == order


def test_a_horizon_is_not_taken_for_a_wall(tmp_path):
    masks = [(np.indices((32, 48))[0] < depth).astype(np.uint8) for depth in range(4, 28, 2)]
    with pytest.raises(kit.UserError, match="does not show which way"):
        kit.read(lay(tmp_path, masks, "rows"))


def test_in_square_images_the_order_is_asked_for_but_a_stored_run_goes_on(tmp_path):
    lay(tmp_path, masks := blobs((40, 40)), "rows")
    with pytest.raises(kit.UserError, match='rle_order="rows"'):
        kit.read(tmp_path)
    assumed, told = as_stored(tmp_path), kit.read(tmp_path, rle_order="rows")
    assert assumed.schema.rle_order == "columns"
    assert np.array_equal(loaded(told, (40, 40)), masks) and not told.problems
    assert told.masks.fingerprint() != assumed.masks.fingerprint()


def test_mask_files_alone_ask_for_the_order_where_there_is_a_sample(tmp_path):
    save(tmp_path / "train", masks := blobs((32, 48), 4))
    save(tmp_path / "train_masks", masks)
    assert not kit.read(tmp_path).problems
    (tmp_path / "sample_submission.csv").write_text("id,rle\na,1 1\n")
    with pytest.raises(kit.UserError, match='rle_order="rows"'):
        kit.read(tmp_path)
    assert not kit.read(tmp_path, rle_order="rows").problems


def test_external_data_in_the_other_order_is_refused(tmp_path):
    masks = blobs((32, 48))
    with pytest.raises(kit.UserError, match="does not show which way"):
        kit.read(lay(tmp_path / "main", masks), external=lay(tmp_path / "other", masks, "rows"))


def test_relative_runs_are_read_and_submitted_with_their_mark_for_nothing(tmp_path):
    masks = blobs((40, 40))
    cells = [(n, rle.encode(mask, relative=True)) for n, mask in enumerate(masks)]
    masks += [masks[0] * 0, masks[1] | masks[2]]
    data = kit.read(
        lay(tmp_path, masks, cells=[*cells, (12, " -1"), (13, cells[1][1]), (13, cells[2][1])]), rle_order="columns"
    )
    assert np.array_equal(loaded(data, (40, 40)), masks)
    guesses = [[[[0, 0, 1], [1, 0, 1]]], np.zeros((1, 2, 3))]
    assert submitted(data.schema, guesses, id=["a", "b"], rle="1 1") == [["a", "1 1 2 2"], ["b", "-1"]]


def test_an_empty_mask_is_written_as_the_sample_shows_it():
    schema = Schema("segmentation", "id", ["mask"], ["1"])
    guesses = [np.zeros((1, 2, 2)), np.ones((1, 2, 2))]
    assert submitted(schema, guesses, id=["a", "b"], pixels=["1 3 10 5", "-"]) == [["a", "-"], ["b", "1 4"]]


def test_a_row_for_each_object_is_submitted_as_it_was_given(tmp_path):
    LAYOUTS["airbus-ship"](tmp_path)
    data = kit.read(tmp_path)
    guesses = [[[[1, 0, 0, 1], [0, 1, 0, 1]]], np.zeros((1, 2, 4))]
    rows = [["a", "1 1 4 1"], ["a", "7 2"], ["b", ""]]
    assert submitted(data.schema, guesses) == rows
    assert submitted(data.schema, guesses, id=["b", "a", "a"], rle="1 2") == [rows[2], *rows[:2]]


def test_one_stray_row_is_not_the_form_of_the_table(tmp_path):
    masks = blobs((16, 24), 60)
    data = kit.read(lay(tmp_path, masks, cells=[*enumerate(map(written, masks)), (0, "1 2")]))
    assert not data.schema.row_per_object


def test_objects_of_several_classes_get_rows_only_where_a_row_has_one_class():
    schema = Schema("segmentation", "id", ["rle"], ["x", "y"], row_per_object=True)
    guesses = [[[[1, 0, 1]], [[0, 0, 0]]]]
    assert submitted(schema, guesses, id=["a_x", "a_y"], rle="") == [["a_x", "1 1"], ["a_x", "3 1"], ["a_y", ""]]
    assert submitted(schema, guesses, id=["a"], x="", y="") == [["a", "1 1 3 1", ""]]


def test_images_without_a_row_are_asked_about_where_the_table_has_no_empty_mask(tmp_path):
    LAYOUTS["severstal"](tmp_path)
    with pytest.raises(kit.UserError, match=r'(?s)16 of 48 images have no row.*missing="empty"'):
        kit.read(tmp_path)
    data = kit.read(tmp_path, missing="empty")
    assert (len(data), data.schema.classes, data.present.any(axis=1).sum()) == (48, ["1", "2", "3", "4"], 32)
    assert data.ids.tolist() == [data.source.name(row).rpartition("/")[2] for row in range(48)]
    skipping = kit.read(tmp_path, missing="skip")
    assert [len(read_data(kit.Config(data=tmp_path), own.schema)) for own in (data, skipping)] == [48, 32]

    table = pd.read_csv(tmp_path / "train.csv")
    assert len(kit.read(tmp_path, table[:20])) == 20  # the user's choice of rows
    table.assign(EncodedPixels=["", *table.EncodedPixels[1:]]).to_csv(tmp_path / "train.csv", index=False)
    assert len(kit.read(tmp_path)) == 32


def test_validation_pictures_in_the_same_folder_are_no_empty_training_masks(tmp_path):
    table = pd.read_csv(lay(tmp_path, blobs((32, 48))) / "train.csv")
    table[:6].to_csv(tmp_path / "train.csv", index=False)
    table[6:].to_csv(tmp_path / "val.csv", index=False)
    data = kit.read(tmp_path)
    assert len(data) == 12 and data.present.all() and not data.problems


def test_a_stored_run_keeps_its_order_and_its_form(tmp_path):
    masks = blobs((32, 48))
    cells = [(number // 2, written(mask, "rows")) for number, mask in enumerate(masks)]
    data = as_stored(lay(tmp_path, masks, cells=cells), listed_only=True)
    assert (len(data), data.schema.rle_order, data.schema.row_per_object) == (6, "columns", False)
    assert np.array_equal(loaded(data, (32, 48))[0], (masks[0] | masks[1]).reshape(48, 32).T)


@pytest.mark.slow
def test_the_order_is_pinned_for_later_sessions_and_for_prediction(tmp_path):
    (root := tmp_path / "data").mkdir()
    expected = LAYOUTS["carvana"](root)
    config = kit.Config(
        data=root, labels="train_masks.zip", rle_order="rows", out=tmp_path / "run", epochs=30, session_steps=5, **TINY
    )
    assert kit.train(config).state == "paused"
    config.session_steps = None
    run = kit.train(config)
    assert expected.check(run.folder / "submission.csv") is None
    assert expected.agreement(run.folder / "submission.csv") > 0.8


@ORDERS
def test_in_square_images_the_edges_decide(tmp_path, order):
    lay(tmp_path, masks := blobs((40, 40)), order)
    save(tmp_path / "train", [np.random.default_rng(1).integers(0, 60, (40, 40), np.uint8) + 90 * own for own in masks])
    assert kit.read(tmp_path).schema.rle_order == order


def test_edges_that_all_images_share_are_no_evidence(tmp_path):
    masks = [np.pad(np.ones((4 + n % 3, 9), np.uint8), ((6, 30 - n % 3), (22 + n % 5, 9 - n % 5))) for n in range(24)]
    lay(tmp_path, [masks[0].T] * 24, cells=[(n, written(mask)) for n, mask in enumerate(masks)])
    save(tmp_path / "train", [masks[0].T * 90] * 24)
    with pytest.raises(kit.UserError, match="does not show which way"):
        kit.read(tmp_path)


@pytest.mark.slow
@ORDERS
def test_real_optic_discs_in_square_images_show_the_order(shared, tmp_path, order):
    real, side = kit.read(shared / "segmentation"), (96, 96)
    images, masks = [], []
    for row in range(12):
        images.append(cv2.resize(cv2.imread(real.source.name(row), cv2.IMREAD_REDUCED_COLOR_8), side))
        masks.append(real.masks.load(row, (2848, 4288), side)[..., 0])
    lay(tmp_path, masks, order)
    save(tmp_path / "retinas", images)
    data = kit.read(tmp_path, images="retinas")
    assert data.schema.rle_order == order and not data.problems


@ORDERS
@pytest.mark.parametrize("labels", [None, "train_masks"])
def test_mask_files_and_a_table_beside_each_other_show_the_order(tmp_path, labels, order):
    lay(tmp_path, masks := blobs((40, 40)), order)
    save(tmp_path / "train_masks", masks)
    assert kit.read(tmp_path, labels).schema.rle_order == order


def test_a_competition_builds_on_the_usual_masks(tmp_path):
    class Inverted(kit.Competition):
        def mask(self, row):
            return 1 - super().mask(row)

    root = lay(tmp_path, masks := blobs((32, 48)), "rows")
    data = read_training(Options(data=root, competition=Inverted))
    again = read_training(Options(data=root, competition=Inverted), data.schema)
    assert np.array_equal(loaded(data, (32, 48)), 1 - np.array(masks))
    assert again.masks.fingerprint() == data.masks.fingerprint()
