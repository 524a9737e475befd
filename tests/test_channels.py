"""Any channels, depth and stacks: through the cache, the loader and the model, and then through whole runs."""

import json
import shutil

import albumentations as A
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from feed_helpers import BrightMasks, Pictures, builder_for, dataset
from PIL import Image
from runs import results, settings

import kitlib as kit
from kitlib.data.export import export
from kitlib.host.local import Host
from kitlib.loading.augment import for_loader
from kitlib.loading.fingerprint import Loaded
from kitlib.loading.loader import Batch
from kitlib.loading.prepare import Builder, Shrinker
from kitlib.loading.views import Joined, Subset
from kitlib.models.backbones import Normalise
from kitlib.models.weights import load_start
from kitlib.session.devices import Device

LEVELS = (250, 1000, 4000, 16000)
GEOMETRY = {"scale": (0.3, 1.0), "hflip": 0.5, "vflip": 0.5, "transpose": 0.5}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def loaded(arrays, **more):
    return dataset(Loaded(list(range(len(arrays))), arrays.__getitem__), **more)


def seen_by_a_model(cache, augment=None, size=16):
    """All the rows, as a run normalises them."""
    loader = kit.Loader(cache, len(cache), size, for_loader(augment))
    loader.levels = None if cache.form.photographic else cache.levels
    return Normalise(torch.nn.Identity(), augment, Device(), loader.levels)(next(iter(loader))).images


def with_pixel(values, value):
    values[3, 3] = value
    return values


def with_holes(values):
    return np.where(noise(*values.shape, seed=99) > 1, np.nan, values)


VALUES = {  # from a class, 0 to 3, and some noise
    "tiny": lambda kind, noise: (kind + noise / 8) * 1e-20,
    "huge": lambda kind, noise: (kind + noise.astype(float) / 8) * 1e20,
    "an outlier in each": lambda kind, noise: with_pixel(kind + noise / 8, 1e30),
    "an outlier on a flat ground": lambda kind, noise: with_pixel(kind + 0 * noise, -1e9),
    "NaN": lambda kind, noise: with_pixel(with_holes(kind + noise / 8), -np.inf),
    "16-bit levels": lambda kind, noise: np.full(noise.shape, LEVELS[kind], np.uint16),
    "kelvin": lambda kind, noise: 280 + kind + noise / 8,
    "half": lambda kind, noise: (kind + noise / 8).astype(np.float16),
    "int64": lambda kind, noise: (10**7 * (kind + noise / 8)).astype(np.int64),
}


@pytest.mark.parametrize("case", VALUES)
def test_levels_stay_apart_and_reach_the_model_at_its_scale(case, tmp_path):
    cache = kit.prepare(loaded([VALUES[case](row % 4, noise(48, 48, seed=row)) for row in range(12)]), 24, tmp_path)
    images = seen_by_a_model(cache)
    middles = images.flatten(1).median(1).values.reshape(3, 4)
    assert images.shape == (12, 3, 16, 16) and images.abs().max() < 20
    assert (middles[:, 1:].amin(0) - middles[:, :-1].amax(0) > 0.1).all() and middles.abs().max() < 3
    assert len({int(np.median(cache.image(row))) for row in range(4)}) == 4


def test_one_wild_or_empty_row_moves_nothing(tmp_path):
    arrays = [noise(8, 8, 2, seed=row) for row in range(12)]
    arrays[3] *= 1e12
    arrays[5][..., 1] = np.nan
    images = seen_by_a_model(kit.prepare(loaded(arrays), 8, tmp_path), size=8)
    assert 0.8 < images[0].std() < 1.2 and images.abs().max() < 20 and not images[5, 1].any()


def test_values_that_float32_cannot_hold_are_refused(tmp_path):
    with pytest.raises(kit.UserError, match=r"item 0.*1e-60"):
        kit.prepare(loaded([np.full((8, 8), 1e-60)]), 8, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "size"), [("u1", 1), ("i1", 1), (">u2", 2), ("i4", 2), ("i8", 4), ("f2", 2), ("f8", 4)]
)
def test_the_cache_is_exact_and_as_small_as_planned(dtype, size, tmp_path):
    arrays = [(20 * np.abs(noise(3, 8, 8, 5, seed=row))).astype(dtype) for row in range(4)]
    builder = builder_for(loaded(arrays), 8, tmp_path, memory=0)
    assert builder.plan()[:2] == ("raw", 4 * (arrays[0].size * size + 64))
    (batch,) = kit.Loader(builder.build(), 4, 8)
    np.testing.assert_array_equal(batch.images.movedim(2, -1), np.array(arrays, np.float32))


def test_jpeg_is_refused(tmp_path):
    data = loaded([noise(8, 8, 3)] * 2)
    with pytest.raises(kit.UserError, match='storage="jpeg" holds only 8-bit photographs'):
        kit.prepare(data, 8, tmp_path, storage="jpeg")


def test_a_loaded_photograph_is_a_photograph_also_beside_files(tmp_path):
    pictures = [np.random.default_rng(row).integers(0, 255, (20, 20, 3), np.uint8) for row in range(4)]
    mixed = dataset(Joined([Subset(loaded(pictures).source, [0, 1]), Pictures(pictures[2:])]))
    ours, theirs = (kit.prepare(data, 16, tmp_path, storage="jpeg") for data in (mixed, dataset(Pictures(pictures))))
    assert (ours.folder / "images.bin").read_bytes() == (theirs.folder / "images.bin").read_bytes()


@pytest.mark.parametrize("odd", [noise(8, 8, 5), noise(2, 8, 8, 6), np.zeros((8, 8, 6), np.uint8)])
def test_a_row_of_another_form_is_named_beside_one_that_fits(odd, tmp_path):
    with pytest.raises(kit.UserError, match=r"\(item 2\) is .*, but 0 \(item 0\) is one image in 6 channels"):
        kit.prepare(loaded([noise(8, 8, 6), noise(8, 8, 6), odd]), 8, tmp_path)


def test_a_stray_photograph_is_brought_to_the_depth_of_the_others(tmp_path):
    images = [np.full((8, 8), 4000, np.uint16)] * 100
    images[1] = np.full((8, 8, 3), 51, np.uint8)  # in a row that the first look passes over
    cache = kit.prepare(dataset(Pictures(images)), 8, tmp_path)
    assert [cache.example(row).pixels.max() for row in (0, 1)] == [4000, 819]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bands", [2, 4])
def test_a_band_is_kept_also_in_a_file_where_it_looks_like_transparency(bands, suffix, tmp_path):
    arrays = [np.random.default_rng(row).integers(0, 200, (8, 8, bands), np.uint8) for row in range(5)]
    arrays[0][..., -1], arrays[1][..., -1] = 255, 0
    for row, array in enumerate(arrays):
        Image.fromarray(array).save(tmp_path / f"{row}{suffix}")
    (batch,) = kit.Loader(kit.prepare(dataset(sorted(tmp_path.iterdir())), 8, tmp_path / "cache"), 5, 8)
    np.testing.assert_array_equal(batch.images.movedim(1, -1), arrays)


def test_one_array_or_table_of_all_rows_keeps_its_values(tmp_path):
    np.save(tmp_path / "x_train.npy", values := noise(6, 6, 8, 8) * 1e-20)
    np.save(tmp_path / "y_train.npy", np.arange(6) % 2)
    np.testing.assert_array_equal(
        kit.prepare(kit.read(tmp_path), 8, tmp_path / "a").example(1).pixels, values[1].transpose(1, 2, 0)
    )
    pd.DataFrame(values[:, 0].reshape(6, 64)).add_prefix("pixel").assign(label=[0, 1] * 3).to_csv(
        tmp_path / "t.csv", index=False
    )
    np.testing.assert_allclose(
        kit.prepare(kit.read(tmp_path / "t.csv"), 8, tmp_path / "b").example(1).pixels[..., 0], values[1, 0], rtol=1e-6
    )


def test_what_load_gives_is_exported(tmp_path):
    arrays = [noise(8, 8, 6, seed=row % 3) for row in range(4)]
    with pytest.raises(kit.UserError, match="--format npy"):
        export(loaded(arrays), 8, tmp_path / "bands")
    export(loaded(arrays), 8, tmp_path / "bands", "npy")
    np.testing.assert_array_equal(np.load(tmp_path / "bands/b/001.npy"), arrays[1])
    export(loaded([np.full((8, 8), level, np.uint16) for level in LEVELS]), 8, tmp_path / "grey", "png")
    assert sorted(np.max(Image.open(path)) for path in tmp_path.glob("grey/*/*.png")) == [4, 16, 62, 249]


def test_a_few_deep_files_among_photographs_are_read_as_before(tmp_path):
    pictures = [np.full((8, 8, 3), 9, np.uint8)] * 3 + [np.full((8, 8), 4095, np.uint16)]
    cache = kit.prepare(dataset(Pictures(pictures)), 8, tmp_path)
    assert (cache.image(0) == 9).all() and (cache.image(3) == 255).all()


def test_stacks_of_differing_depth_are_spread_evenly(tmp_path, capsys):
    stacks = [np.arange(depth, dtype=np.float32).reshape(-1, 1, 1, 1) * np.ones((8, 8, 1)) for depth in (2, 4, 64)]
    (batch,) = kit.Loader(kit.prepare(loaded(stacks), 8, tmp_path), 3, 8)
    assert batch.images[:, :, 0, 0, 0].tolist() == [[0] * 16 + [1] * 16, sorted([0, 1, 2, 3] * 8), [*range(1, 64, 2)]]
    assert "2 to 64 slices" in capsys.readouterr().out


def test_preprocess_gets_bands_as_they_are_and_deep_grey_as_it_was_promised(tmp_path):
    bands = kit.prepare(dataset(Pictures([noise(20, 20, 6)])), 20, tmp_path, preprocess=lambda image: image[..., 4:])
    np.testing.assert_array_equal(bands.example(0).pixels, noise(20, 20, 6)[..., 4:])
    grey = dataset(Pictures([np.full((8, 8), 4095, np.uint16)], "grey"))
    assert (kit.prepare(grey, 8, tmp_path, preprocess=lambda image: image[..., 2] - 5).image(0) == 250).all()


def first_rules(data, folder):
    """As a run of kitlib 0.1.0 asks for it."""
    return Builder(Shrinker(data, 8), folder).build()


def test_preprocess_gets_deep_files_on_one_scale(tmp_path):
    data = dataset(Pictures([np.full((8, 8), level, np.uint16) for level in LEVELS]))
    cache = kit.prepare(data, 8, tmp_path, preprocess=lambda image: image)
    assert [cache.image(row).max() for row in range(4)] == [4, 16, 62, 249]


def test_a_cache_of_the_first_rules_serves_only_those(tmp_path):
    old, new = (dataset(Pictures([np.full((8, 8), level, np.uint16) for level in LEVELS])) for _ in range(2))
    before, now, again = first_rules(old, tmp_path), kit.prepare(new, 8, tmp_path), first_rules(old, tmp_path)
    assert [now.example(row).pixels.max() for row in range(4)] == list(LEVELS)
    assert again.folder == before.folder and {again.image(row).max() for row in range(4)} == {249, 250}
    (batch,) = kit.Loader(now, 4, 8)  # as released programs expect it, but on one scale
    assert batch.images.dtype == torch.uint8 and batch.images[:, :, 0, 0].T.tolist() == [[4, 16, 62, 249]] * 3


def test_a_cache_of_photographs_is_shared_by_both_rules_and_left_alone(tmp_path):
    old, new = (dataset(Pictures([np.full((8, 8), 7, np.uint8)])) for _ in range(2))
    described = first_rules(old, tmp_path).folder / "cache.json"
    before = described.read_bytes()
    assert kit.prepare(new, 8, tmp_path).folder == described.parent and described.read_bytes() == before


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.parametrize("channels", [1, 2, 5, 16])
@pytest.mark.parametrize(
    "augment",
    [
        kit.Augment(**GEOMETRY),
        kit.Augment(**GEOMETRY, rotate=30, shift=0.1),
        A.Compose([A.RandomCrop(28, 28), A.D4(), A.Rotate(30)]),
    ],
    ids=["crop", "warp", "albumentations"],
)
def test_channels_slices_and_masks_get_one_geometry(augment, channels, size, tmp_path):
    picture = np.zeros((32, 32, 3), np.uint8)
    picture[4:22, 12:] = 255
    stack = np.broadcast_to(picture[..., :1], (3, 32, 32, channels)) / 255 * 40 + 500
    cache = kit.prepare(loaded([stack] * 6, masks=BrightMasks([picture] * 6)), 32, tmp_path)
    (batch,) = kit.Loader(cache, 6, size, augment)
    first = batch.images[:, :1, :1]
    torch.testing.assert_close(batch.images, first.expand_as(batch.images), atol=0.05, rtol=0)
    assert ((first[:, 0] > 520) == batch.targets).float().mean() > 0.9
    assert 499.9 < first.min() < first.max() < 540.1 and not torch.equal(first[0], first[1])


def test_brightness_contrast_and_cutout_suit_each_channel(tmp_path):
    cache = kit.prepare(loaded([noise(16, 16, 2) * [1e-9, 2] + [0, 280]] * 8), 16, tmp_path)
    plain, bright, contrasted, cut = (
        next(iter(kit.Loader(cache, 8, 16, kit.Augment(**change)))).images
        for change in ({}, {"brightness": 0.5}, {"contrast": 0.5}, {"cutout": 1, "cutout_size": 1})
    )
    for changed in (bright, contrasted):
        gains = changed.std((2, 3)) / plain.std((2, 3))
        torch.testing.assert_close(gains[:, 0], gains[:, 1], atol=1e-3, rtol=0)
        assert gains.std() > 0.1 and (changed[:, 1].mean((1, 2)) - 280).abs().max() < 5
    assert not cut[:, 0].any() and (cut[:, 1] == plain[:, 1].min()).all()


def test_a_pipelines_normalize_is_honoured_or_refused(tmp_path):
    values = np.random.default_rng(0).integers(0, 4096, (16, 16, 2), np.uint16)
    cache, expected = kit.prepare(loaded([values]), 16, tmp_path), (values / 4095 - [0.1, 0.2]) / 0.5
    for step in A.Normalize((0.1, 0.2), 0.5), A.Normalize((409.5, 819), 2047.5, max_pixel_value=1):
        np.testing.assert_allclose(seen_by_a_model(cache, A.Compose([step]))[0].movedim(0, -1), expected, atol=1e-4)
    for step, message in (A.Normalize(), "images of 2 channels"), (A.Normalize(normalization="image"), "by itself"):
        with pytest.raises(kit.UserError, match=message):
            seen_by_a_model(cache, A.Compose([step]))


def test_cutmix_cuts_all_slices_alike():
    images = torch.arange(2.0).view(2, 1, 1, 1, 1).expand(2, 3, 2, 8, 6)
    np.random.seed(1)
    task = type("Task", (), {"soft": staticmethod(lambda targets: targets)})
    mixed = kit.mix(Batch(images, torch.arange(2.0)[:, None], [], None, np.arange(2), None), task, cutmix=1.0)
    assert set(mixed.images.unique().tolist()) == {0, 1} and (mixed.images == mixed.images[:, :1, :1]).all()
    torch.testing.assert_close(mixed.images.flatten(1).mean(1), mixed.targets[:, 0])


def model_config(**more):
    return kit.Config(**{"model": "test_resnet.r160_in1k", "pretrained": False, "size": 32, "channels": 6, **more})


@pytest.mark.parametrize("more", [{}, {"slices": 2}, {"task": "segmentation"}], ids=str)
def test_a_stem_from_a_file_is_adapted_to_the_channels(more, tmp_path, inject):
    def stem(model):
        return next(model.parameters()).detach()

    torch.save((donor := timm.create_model("test_resnet")).state_dict(), path := tmp_path / "weights.pth")
    inject(host=type("Attached", (Host,), {"weights": lambda self, model: path})())
    pretrained, started = kit.backbone(model_config(pretrained=True, **more), 2), kit.backbone(model_config(**more), 2)
    load_start(started, path)
    for model in (pretrained, started):
        torch.testing.assert_close(stem(model), stem(donor).repeat(1, 2, 1, 1) / 2)
        assert model(torch.zeros(3, *[2] * ("slices" in more), 6, 32, 32)).shape[:2] == (3, 2)


def test_a_stack_takes_metadata_and_no_unet():
    assert kit.backbone(model_config(slices=3), 4, meta=2)(torch.zeros(2, 3, 6, 32, 32), torch.zeros(2, 2)).shape == (
        2,
        4,
    )
    with pytest.raises(kit.UserError, match="slices as channels"):
        kit.backbone(model_config(slices=3, task="segmentation"), 1)


def write_arrays(root, make, count=24, tests=6):
    """`make(label, number)` gives each row. The true answers are the test ids' last bit."""
    for number in range(count + tests):
        (folder := root / ("train" if number < count else "test")).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", make(number % 2, number))
    table = pd.DataFrame({"id": range(count + tests), "label": np.arange(count + tests) % 2})
    table[:count].to_csv(root / "train.csv", index=False)
    table[count:].assign(label=0.5).to_csv(root / "sample_submission.csv", index=False)
    return root


def six_channels(label, number):
    values = noise(40, 40, 6, seed=number)
    values[..., 5] += label
    return values * np.float32([1e20, 1, 300, 1, 1, 1e-20])


def stack(label, number):
    """Of 2 to 4 slices, of which one is bright in the positive rows."""
    values = 30 + 5 * noise(2 + number % 3, 24, 24, 3, seed=number)
    values[number // 2 % 2] += 150 * label
    return values.astype(np.uint8)


def test_a_run_fits_on_training_rows_alone_and_pins_that(tmp_path, monkeypatch):
    data = write_arrays(tmp_path / "data", lambda label, number: np.full((24, 24, 2), number, np.float32), 12)
    run = kit.train(config := settings(data, tmp_path / "run", epochs=1, folds=1, tta=8))
    trained = sorted(set(range(12)) - set(run.oof["id"].astype(int)))
    assert json.loads((run.folder / "fold0/levels.json").read_text())["mean"] == pytest.approx([np.mean(trained)] * 2)
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(plt.gcf().axes[0].images[0].get_array().shape))
    kit.plots.samples(config, 1), kit.plots.mistakes(run, 1)
    assert shown == [(32, 64), (24, 48)]


@pytest.mark.parametrize("setting", [{"channels": 3}, {"slices": 4}], ids=str)
def test_a_setting_that_contradicts_the_data_is_refused(setting, tmp_path):
    with pytest.raises(kit.UserError, match=r"does not fit: .*6 channels"):
        kit.train(settings(write_arrays(tmp_path / "data", six_channels, 10, 2), tmp_path / "run", **setting))


@pytest.mark.slow
@pytest.mark.parametrize("make", [six_channels, stack])
def test_it_is_learned_with_augmentation_and_predicted(make, tmp_path):
    data = write_arrays(tmp_path / "data", make, 100, 12)
    run = kit.train(settings(data, tmp_path / "run", epochs=6, folds=1, tta=8))
    answers = pd.read_csv(run.folder / "submission.csv")
    assert run.history["val_loss"].iloc[-1] < 0.3 and ((answers["label"] > 0.5) == answers["id"] % 2).all()


@pytest.mark.slow
@pytest.mark.parametrize("make", [six_channels, stack])
def test_it_resumes_bit_for_bit_and_predicts_from_the_run_alone(make, tmp_path):
    data, methods = (
        write_arrays(tmp_path / "data", make),
        {"mixup": 0.4, "cutmix": 1.0, "slices": 3 if make is stack else None},
    )
    (data / "test/25.npy").write_bytes(b"")
    whole = kit.train(settings(data, tmp_path / "whole", **methods))
    assert kit.doctor(settings(data, tmp_path / "cut", hours=0.005, **methods))["cache"]["storage"] == "raw"
    while (cut := kit.train(settings(data, tmp_path / "cut", session_steps=3, **methods))).state == "paused":
        shutil.rmtree(tmp_path / "kitlib-cache")
    assert cut.status["sessions"] > 2 and results(cut.folder) == results(whole.folder)
    shutil.rmtree(data / "train")
    kit.predict(cut, data / "test", tmp_path / "again.csv", sample=data / "sample_submission.csv")
    assert (tmp_path / "again.csv").read_text() == (whole.folder / "submission.csv").read_text()


@pytest.mark.slow
def test_an_infrared_band_is_learned(tmp_path):
    for number in range(100):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        bands = np.random.default_rng(number).integers(0, 200, (32, 32, 4), np.uint8)
        bands[..., 3] = 40 + 180 * (number % 2)
        Image.frombytes("RGBX", (32, 32), bands.tobytes()).save(folder / f"{number}.tif")
    assert (
        kit.train(settings(tmp_path / "data", tmp_path / "run", epochs=6, folds=1)).history["val_loss"].iloc[-1] < 0.4
    )
