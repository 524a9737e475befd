import dataclasses
import importlib.util

import albumentations as A
import cv2
import numpy as np
import pytest
from albumentations.pytorch import ToTensorV2
from feed_helpers import BrightMasks, Pictures, dataset, flowers, psnr
from PIL import Image

from benchmarks.strong import strengths
from kitlib.base.errors import UserError
from kitlib.loading import augment as built_in
from kitlib.loading.augment import Augment, normalisation
from kitlib.loading.loader import Loader
from kitlib.loading.prepare import prepare, stream

TINY = 1e-9  # an angle that changes nothing but takes the path through the warp


@pytest.fixture(scope="module")
def flower(shared):
    return np.asarray(Image.open(flowers(shared)[9]).resize((64, 48)))


def views(picture, augment, count=1, size=None, epoch=0, **options):
    cache = stream(dataset(Pictures([picture] * count)), 999)
    loader = Loader(cache, count, size or picture.shape[:2], augment, **options)
    loader.set_epoch(epoch)
    return next(iter(loader)).images.permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize("rotate", [0, TINY])
@pytest.mark.parametrize("hflip", [0, 1])
@pytest.mark.parametrize("vflip", [0, 1])
@pytest.mark.parametrize("transpose", [0, 1])
def test_flips_and_transposition_move_pixels_exactly(flower, rotate, hflip, vflip, transpose):
    expected = (flower.transpose(1, 0, 2) if transpose else flower)[:: 1 - 2 * vflip, :: 1 - 2 * hflip]
    augment = Augment(rotate=rotate, hflip=hflip, vflip=vflip, transpose=transpose)
    assert np.array_equal(views(flower, augment, size=expected.shape[:2])[0], expected)


@pytest.mark.parametrize("rotate", [0, TINY])
def test_crops_cover_the_asked_areas_shapes_and_places(rotate):
    ramps = np.dstack([*np.meshgrid(np.arange(256), np.arange(256)), np.zeros((256, 256))]).astype(np.uint8)
    crops = views(ramps, Augment(scale=(0.2, 0.6), ratio=(0.75, 1.33), rotate=rotate), 200, (128, 128)).astype(int)
    near, far = crops[:, 1, 1, :2], crops[:, -2, -2, :2]
    width, height = (far - near).T / 250
    assert [min(width * height), max(width * height)] == pytest.approx([0.2, 0.6], abs=0.02)
    assert [min(width / height), max(width / height)] == pytest.approx([0.75, 1.33], abs=0.04)
    assert near.min() < 5 and far.max() > 250


def test_rotation_is_rigid_and_reaches_the_asked_angle_and_so_does_shift():
    def places(augment):
        weights = views(dot, augment, 200)[..., 0].astype(float)
        return (np.einsum("nyx,cyx->cn", weights, np.indices((61, 101))) / weights.sum((1, 2))) - [[30], [50]]

    dot = np.zeros((61, 101), np.uint8)
    dot[29:32, 74:77] = 255
    down, right = places(Augment(rotate=30))
    assert np.hypot(down, right) == pytest.approx(25, abs=0.1)
    assert np.degrees(np.sort(np.arctan2(down, right))[[0, -1]]) == pytest.approx([-30, 30], abs=1.5)
    down, right = places(Augment(shift=0.1))
    assert [min(down), max(down), min(right), max(right)] == pytest.approx([-6.1, 6.1, 14.9, 35.1], abs=0.5)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_colour_changes_blend_with_black_the_mean_or_grey(flower, name):
    flower = flower // 2 + 20
    grey = (flower @ [0.299, 0.587, 0.114])[..., None]
    base = {"brightness": 0.0, "contrast": grey[::4].mean(), "saturation": grey}[name]
    factors = []
    for view in views(flower, Augment(**{name: 0.2}), 60):
        factors.append(((view - base) * (flower - base)).sum() / ((flower - base) ** 2.0).sum())
        assert abs(view - (base + factors[-1] * (flower - base))).max() < 1.5
    assert [min(factors), max(factors)] == pytest.approx([0.8, 1.2], abs=0.03)


def test_strong_contrast_clips_and_never_wraps():
    ramp = np.tile(np.arange(256, dtype=np.uint8), (8, 1))
    assert (np.diff(views(ramp, Augment(contrast=0.9, brightness=0.5), 30).astype(int), axis=2) >= 0).all()


def test_cutout_blanks_one_box_with_the_asked_chance():
    blank = (views(np.full((20, 40), 9, np.uint8), Augment(cutout=0.25, cutout_size=0.5), 200) == 0).sum((1, 2, 3))
    assert set(blank) == {0, 10 * 20 * 3}
    assert np.mean(blank > 0) == pytest.approx(0.25, abs=0.08)


CHANCES = ["hue", "clahe", "blur", "noise", "distort"]


@pytest.mark.parametrize("name", CHANCES)
def test_a_change_comes_with_the_asked_chance(flower, name):
    changed = (views(flower, Augment(**{name: 0.3}), 300) != flower).any((1, 2, 3))
    assert changed.mean() == pytest.approx(0.3, abs=0.08)


def test_each_change_is_as_strong_as_its_albumentations_counterpart(shared):
    pictures = [np.asarray(Image.open(path).resize((128, 128))) for path in flowers(shared, 10)]
    for name, (ours, theirs) in strengths(pictures, 12).items():
        assert ours == pytest.approx(theirs, rel=0.2), name


def test_hue_leaves_greys_and_distortion_leaves_the_corners():
    ramps = np.dstack([*np.meshgrid(np.arange(100), np.arange(60)), np.zeros((60, 100))]).astype(np.uint8)
    bent = views(ramps, Augment(distort=1), 50).astype(int)
    assert (bent[:, ::59, ::99] == ramps[::59, ::99]).all()
    assert (np.diff(bent[..., 0], axis=2) >= 0).all() and (np.diff(bent[..., 1], axis=1) >= 0).all()
    greys = ramps[..., :1].repeat(3, 2)
    assert abs(views(greys, Augment(hue=1), 20).astype(int) - greys).max() <= 1


@pytest.mark.parametrize("name", ["clahe", "blur", "noise", "distort"])
def test_six_channels_of_any_unit_change_as_a_grey_photograph_does(flower, name):
    grey = np.ascontiguousarray(flower[..., 1])
    grey[:4], grey[-4:] = 0, 255
    values = np.dstack([grey * np.float32(1e-3 / 255)] * 6)
    usual, deep = views(grey, Augment(**{name: 1}), 20) / 255, views(values, Augment(**{name: 1}), 20) / 1e-3
    assert abs(deep - grey[..., None] / 255).mean() == pytest.approx(
        abs(usual - grey[..., None] / 255).mean(), rel=0.15
    )


@pytest.mark.parametrize("augment", [Augment(rotate=180, shift=1, scale=(0.01, 1)), Augment(distort=0.8, rotate=30)])
@pytest.mark.parametrize("shape", [(1, 1), (37, 90), (300, 200)])
def test_the_compiled_warp_changes_no_byte_and_gives_way_where_it_would(augment, shape, monkeypatch):
    picture, made = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8), []
    for after in 10**18, 0:
        monkeypatch.setattr(built_in, "WORTH_COMPILING", after)
        made.append(views(picture, augment, 50, (45, 131)))
    assert np.array_equal(*made)
    expected = bool(importlib.util.find_spec("numba")) and cv2.__version__.startswith("4.13")
    assert not expected or built_in._fastest_colour_warp().__name__ == "compiled"


def test_strong_pixels_follow_from_the_sample_alone_and_take_other_settings(flower):
    cache = stream(dataset(Pictures([flower] * 21)), 999)
    whole, parts = (
        np.concatenate([batch.images for batch in Loader(cache, size, 40, Augment.strong(), workers=workers)])
        for size, workers in ((21, 0), (4, 3))
    )
    assert np.array_equal(whole, parts) and len({view.tobytes() for view in whole}) == 21
    assert Augment.strong(hflip=0) == dataclasses.replace(Augment.strong(), hflip=0)
    with pytest.raises(UserError, match="Did you mean 'rotate'"):
        Augment.strong(rotation=5)


@pytest.mark.parametrize(
    "options", [{"scale": 0.5}, {"scale": (1, 0.5)}, {"hflip": 2}, {"rotate": (-5, 5)}, {"brightness": float("nan")}]
)
def test_bad_values_are_named(options):
    with pytest.raises(UserError, match=rf"Augment\({next(iter(options))}="):
        Augment(**options)


GEOMETRY = Augment(scale=(0.4, 1), ratio=(0.8, 1.2), hflip=0.5, vflip=0.5, transpose=0.5)


@pytest.mark.parametrize(
    "augment",
    [
        None,
        GEOMETRY,
        dataclasses.replace(GEOMETRY, rotate=40, shift=0.1),
        dataclasses.replace(GEOMETRY, distort=1),
        dataclasses.replace(GEOMETRY, distort=0.5, rotate=40),
        A.Compose([A.HorizontalFlip(), A.Rotate(40, p=1), A.Normalize(), ToTensorV2()]),
    ],
)
@pytest.mark.parametrize("storage", ["raw", "jpeg"])
def test_masks_keep_their_values_and_follow_their_image(tmp_path, augment, storage):
    tiles = np.random.default_rng(0).integers(0, 2, (8, 3, 4, 3), np.uint8) * 255
    pictures = list(tiles.repeat(32, 1).repeat(32, 2))
    cache = prepare(dataset(Pictures(pictures), masks=BrightMasks(pictures)), 96, tmp_path, storage=storage)
    assert np.array_equal(cache.mask(5), pictures[5] // 255)
    (batch,) = Loader(cache, 8, (80, 87), augment)
    assert batch.targets.shape == (8, 3, 80, 87) and batch.targets.unique().tolist() == [0, 1]
    assert ((batch.images > 127) == batch.targets).float().mean() > 0.99


def test_a_preprocess_that_would_misplace_the_masks_is_refused(flower):
    data = dataset(Pictures([flower]), masks=BrightMasks([flower]))
    with pytest.raises(UserError, match="mask would no longer fit"):
        stream(data, 48, lambda image: image[5:]).mask(0)


def test_albumentations_is_seeded_per_sample_whatever_its_own_seed_and_the_workers(flower):
    noise = A.OneOf([A.GaussNoise(), A.CoarseDropout()], p=1)
    pipeline = A.Compose([A.RandomResizedCrop((32, 32)), A.Rotate(30, p=1), noise], seed=1)
    first = views(flower, pipeline, 32, (32, 32), workers=4)
    assert np.array_equal(first, views(flower, pipeline, 32, (32, 32), workers=0))
    second = views(flower, pipeline, 32, (32, 32), epoch=1)
    assert len({view.tobytes() for view in [*first, *second]}) == 64


def test_a_pasted_pipeline_is_not_normalised_twice_and_stays_as_it_was(flower):
    pipeline = A.Compose([A.HorizontalFlip(p=1), A.Normalize(mean=(0.1, 0.2, 0.3), std=0.5), ToTensorV2()])
    assert np.array_equal(views(flower, pipeline)[0], flower[:, ::-1])
    assert normalisation(pipeline) == ((0.1, 0.2, 0.3), (0.5, 0.5, 0.5))
    assert normalisation(Augment()) is normalisation(None) is None
    assert len(pipeline.transforms) == 3
    with pytest.raises(UserError, match="into float32"):
        views(flower, A.Compose([A.ToFloat()]))


@pytest.mark.filterwarnings("ignore:Using lambda")
def test_a_pipelines_float_masks_reach_the_batch_and_its_channels_must_come_last(flower):
    cache = stream(dataset(Pictures([flower]), masks=BrightMasks([flower])), 48)
    (batch,) = Loader(cache, 1, (48, 64), A.Compose([A.Lambda(mask=lambda mask, **_: np.float32(1) - mask)]))
    assert np.array_equal(batch.targets[0].permute(1, 2, 0), flower <= 127)
    with pytest.raises(UserError, match=r"shape \(3, 48, 64\)"):
        views(flower, A.Compose([A.Lambda(image=lambda image, **_: image.transpose(2, 0, 1))]))


def test_a_pipeline_is_no_preprocess(flower, tmp_path):
    pipeline = A.Compose([A.RandomCrop(512, 512)])
    with pytest.raises(UserError, match="Random changes belong in `augment`"):
        prepare(dataset(Pictures([flower])), 48, tmp_path, preprocess=pipeline)


def test_a_pipeline_of_another_size_is_resized_with_a_warning(flower, capsys):
    assert psnr(views(flower, A.Compose([A.Resize(96, 128)]))[0], flower) > 27
    assert "resized to size=(48, 64)" in capsys.readouterr().err
