"""What the values in masks mean, and the scores of masks."""

import numpy as np
import pytest
import torch
from feed_helpers import Pictures
from PIL import Image
from sklearn.metrics import f1_score, jaccard_score

import kitlib as kit
from kitlib.data.export import export
from kitlib.data.masks import mask_files
from kitlib.data.schema import Schema
from kitlib.loading.loader import Batch
from kitlib.tasks.kinds import make_task
from kitlib.tasks.task import oof_table
from kitlib.training.experiment import read_data

SHAPE = (24, 48)


def stripes(*values):
    return np.array([[0, *values]]).repeat(2, axis=0)


def from_arrays(*masks, **options):
    found, classes = mask_files(Pictures(list(masks)), **options)
    return classes, [found.load(at, mask.shape[:2], mask.shape[:2]) for at, mask in enumerate(masks)]


def lay(root, masks, colour=lambda value: 200 * (value > 0)):
    random = np.random.default_rng(0)
    (root / "images").mkdir(), (root / "masks").mkdir()
    for number, mask in enumerate(masks):
        pixels = colour(mask.astype(int)) + random.integers(0, 40, mask.shape)
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"images/{number:02}.png")
        Image.fromarray(mask).save(root / f"masks/{number:02}.png")
    return root


def as_stored(root, *classes):
    return read_data(kit.Config(data=root), Schema("segmentation", "id", ["mask"], list(classes)))


def objects(*values):
    mask = np.zeros(SHAPE, np.uint8)
    for place, value in enumerate(values):
        mask[4:18, 1 + 8 * place : 7 + 8 * place] = value
    return mask


def task_of(metric="dice", void=False, own=None):
    return make_task(Schema("segmentation", "id", classes=["a", "b"], void=void), kit.Config(), {"metric": metric}, own)


def outputs_and_targets():
    """Two classes, and a last plane for the right third, which is not labelled."""
    random = torch.Generator().manual_seed(0)
    targets = (torch.rand(4, 3, 6, 9, generator=random) < torch.linspace(0.1, 0.9, 4)[:, None, None, None]).byte()
    targets[:, :2, :, 6:], targets[:, 2, :, :6], targets[:, 2, :, 6:] = 0, 0, 1
    return torch.randn(4, 2, 6, 9, generator=random), targets


@pytest.mark.parametrize(
    ("masks", "classes", "void"),
    [
        ([(1, 255), (2,)], "1 2", True),
        ([(1, 2), (255,)], "1 2", True),
        ([(1, 255)], "1", True),
        ([(8, 15, 255)], "8 15", True),
        ([(3, 65535)], "3", True),
        ([(1, -1)], "1", True),
        ([(255,)], "255", False),
        ([(128, 255)], "128 255", False),
        ([(85, 170, 255)], "85 170 255", False),
        ([(1,), (255,)], "1", False),
    ],
)
def test_a_value_far_from_the_classes_is_not_labelled(masks, classes, void):
    names, planes = from_arrays(*(stripes(*values) for values in masks))
    assert names == classes.split() and planes[0].shape[2] == len(names) + void
    assert all(
        np.array_equal(own.sum(axis=2), stripes(*values) != 0) for own, values in zip(planes, masks, strict=True)
    )


def test_the_border_of_pascal_masks_is_not_labelled_in_colour_too():
    names, (planes,) = from_arrays(np.array([[(0, 0, 0), (128, 0, 0), (224, 224, 192)]], np.uint8))
    assert names == ["#800000"] and planes.tolist() == [[[0, 0], [1, 0], [0, 1]]]


def test_void_is_said_and_can_be_a_class_as_it_is_in_a_released_run(tmp_path):
    (root := tmp_path / "data").mkdir()
    data = kit.read(lay(root, [objects(1, 255), objects(255, 2)]))
    assert data.schema.classes == ["1", "2"] and "255 in the masks count as not labelled" in data.notes[-1]
    each, released = kit.read(root, mask_classes="each"), as_stored(root, "1", "2", "255")
    assert each.schema.classes == released.schema.classes == ["1", "2", "255"] and not released.schema.void

    export(one := kit.read(root, mask_classes="one"), 24, tmp_path / "out")
    again = kit.read(tmp_path / "out")
    assert np.array_equal(again.masks.load(1, SHAPE, SHAPE), one.masks.load(1, SHAPE, SHAPE))
    assert np.array_equal(one.masks.load(1, SHAPE, SHAPE), objects(255, 2)[..., None] == [2, 255])


@pytest.mark.parametrize("library", ["kitlib", "albumentations"])
def test_void_follows_the_image_through_the_cache_and_augmentation(tmp_path, library):
    (root := tmp_path / "data").mkdir()
    data = kit.read(
        lay(root, [objects(1, 255, 255, 255), objects(255, 255, 255, 2)], lambda value: (value == 255) * 200)
    )
    augment = kit.Augment(rotate=20, hflip=0.5)
    if library == "albumentations":
        A = pytest.importorskip("albumentations")
        augment = A.Compose([A.Rotate(20, p=1), A.HorizontalFlip()])
    (batch,) = kit.Loader(kit.prepare(data, 24, tmp_path / "cache"), 2, SHAPE, augment)
    assert batch.targets.shape == (2, 3, *SHAPE) and batch.targets.sum(1).max() == 1
    assert (batch.targets[:, 2] != (batch.images[:, 0] > 120)).float().mean() < 0.01


@pytest.mark.parametrize("metric", ["dice", "iou", "global_dice", lambda truth, guess: np.abs(truth - guess).mean()])
def test_void_pixels_count_as_if_they_were_cut_off(metric):
    outputs, targets = outputs_and_targets()
    whole, cut = (task_of(void=void, **{"own" if callable(metric) else "metric": metric}) for void in (True, False))
    for method in "losses", "record":
        expected = getattr(cut, method)(outputs[..., :6], targets[:, :2, :, :6])
        torch.testing.assert_close(getattr(whole, method)(outputs, targets), expected)


@pytest.mark.parametrize("method", ["mixup", "cutmix"])
def test_a_blend_learns_nothing_from_void_pixels(method):
    outputs, targets = outputs_and_targets()
    targets[:2, :2], targets[:2, 2] = 0, 1  # each labelled image is blended with one that is not
    np.random.seed(0)
    batch = Batch(targets[:, 2:].float(), targets, [], None, np.arange(4), torch.ones(4))
    mixed = kit.mix(batch, task := task_of(void=True), **{method: 1.0})
    task.loss(outputs.requires_grad_(), mixed.targets).backward()
    assert torch.equal(outputs.grad == 0, (mixed.images == 1).expand_as(outputs))


def test_iou_is_a_mean_over_images_and_global_dice_is_of_all_pixels():
    outputs, targets = outputs_and_targets()
    targets, truth, guess = targets[:, :2], targets[:, :2].numpy().reshape(8, -1), (outputs > 0).numpy().reshape(8, -1)
    expected = {
        "iou": jaccard_score(truth, guess, average="samples"),
        "global_dice": f1_score(truth.ravel(), guess.ravel()),
    }
    for metric, score in expected.items():
        task = task_of(metric)
        records = task.record(outputs, targets).numpy()
        assert task.score(records, None) == pytest.approx(score) and records.shape[1] == task.record_width()
        assert task.score(task.record(-outputs.abs(), targets * 0).numpy(), None) == 1
    assert list(oof_table(task, records)) == ["dice_a", "dice_b", "pixels_a", "pixels_b"]


@pytest.mark.parametrize("most", [2, 6])
def test_numbered_objects_are_asked_about_and_can_be_one_class(tmp_path, most):
    masks = [objects(*range(1, 2 + number % most)) for number in range(12)]
    with pytest.raises(kit.UserError, match=r'(?s)number the objects.*mask_classes="one"'):
        kit.read(lay(tmp_path, masks))
    one = kit.read(tmp_path, mask_classes="one")
    assert one.schema.classes == ["1"] and np.array_equal(one.masks.load(1, SHAPE, SHAPE)[..., 0], masks[1] > 0)
    assert not one.problems and not kit.read(tmp_path, mask_classes="each").problems
    assert len(as_stored(tmp_path, *"123456"[:most]).schema.classes) == most


def test_one_class_takes_more_objects_than_there_can_be_classes():
    cells = np.arange(600).reshape(20, 30)
    with pytest.raises(kit.UserError, match='set mask_classes="one"'):
        from_arrays(cells)
    assert np.array_equal(from_arrays(cells, classes="one")[1][0], cells[..., None] > 0)


@pytest.mark.parametrize("masks", [[objects(1), objects(2), objects(1, 2)], [objects(1, 2)] * 3], ids=["any", "all"])
def test_classes_are_not_taken_for_numbered_objects(tmp_path, masks):
    assert kit.read(lay(tmp_path, masks * 4)).schema.classes == ["1", "2"]


def test_masks_of_1_and_masks_of_255_are_one_class_except_in_a_released_run(tmp_path):
    data = kit.read(lay(tmp_path, [objects(1), objects(255), objects()]))
    assert data.schema.classes == ["1"] and not data.problems
    assert [data.masks.load(row, SHAPE, SHAPE).sum() for row in range(3)] == [84, 84, 0]
    assert kit.read(tmp_path, mask_classes="each").schema.classes == ["1", "255"]
    assert as_stored(tmp_path, "1", "255").schema.classes == ["1", "255"]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 7])
def test_arrays_of_planes_are_classes_that_may_overlap(count, dtype):
    some = (np.random.default_rng(0).random((3, 9, count)) > 0.5).astype(dtype)
    masks = [some, np.ones_like(some), np.zeros_like(some)]
    names, planes = from_arrays(*masks, np.zeros((3, 9), dtype))
    assert names == [str(at + 1) for at in range(count)] and np.array_equal(planes, [*masks, masks[2]])


def test_three_channels_that_are_an_image_are_no_planes():
    assert from_arrays(np.dstack([stripes(1)] * 3))[0] == ["1"]
    assert from_arrays(np.dstack([stripes(255, 0), stripes(0, 255), stripes(0, 0)]))[0] == ["#00ff00", "#ff0000"]


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ([np.full((4, 4, 2), 7)], "planes of 0 and 1"),
        ([np.full((4, 4, 2), 255)], "planes of 0 and 1"),
        ([np.ones((4, 4, 2)), np.ones((4, 4, 4))], "not all 4 planes"),
        ([np.ones((4, 4, 2)), np.ones((4, 4))], "not all 2 planes"),
        ([np.ones((2, 4, 4, 2))], "is not a mask"),
    ],
)
def test_arrays_that_are_no_masks_are_refused(masks, cause):
    with pytest.raises(kit.UserError, match=cause):
        from_arrays(*masks)


@pytest.mark.slow
def test_a_run_with_void_pixels_learns_its_classes(tmp_path):
    (root := tmp_path / "data").mkdir()
    masks = [objects(*np.random.default_rng(number).permutation([0, 1, 1, 2, 255])) for number in range(40)]
    lay(root, masks, lambda value: np.where(value == 255, 200, 100 * value))  # what is not labelled looks like 2
    tiny = {"model": "test_efficientnet", "pretrained": False, "size": (32, 64), "folds": 1, "batch_size": 8}
    config = kit.Config(data=root, out=tmp_path / "run", epochs=15, cutmix=1.0, metric="global_dice", **tiny)
    run = kit.train(config)
    assert run.status["score"] > 0.85
    kit.plots.samples(config), kit.plots.balance(config), kit.plots.mistakes(run)


def test_void_in_one_plane_is_void_in_all():
    _, (planes,) = from_arrays(np.dstack([stripes(1, 255), stripes(0, 1)]))
    assert planes[0].tolist() == [[0, 0, 0], [1, 0, 0], [0, 0, 1]]
