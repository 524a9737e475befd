"""The warning of classes that a flip turns into each other: where it must come, and where it must not."""

import albumentations as A
import numpy as np
import pandas as pd
import pytest
from feed_helpers import BrightMasks, Pictures, dataset
from PIL import Image, ImageDraw, ImageFont
from runs import plain, settings
from sklearn.datasets import load_digits

import kitlib as kit
from kitlib.feed.dataset import Schema
from kitlib.feed.pipeline import for_loader
from kitlib.training.mirrors import warn_of_mirrored_classes

MIRROR, EVERY_FLIP = kit.Augment(hflip=0.5), kit.Augment(hflip=0.5, vflip=0.5, transpose=0.5)


@pytest.fixture
def warning(tmp_path, capsys):
    def warning(data, augment=MIRROR):
        cache = kit.prepare(data, 48, tmp_path / "cache")
        capsys.readouterr()
        warn_of_mirrored_classes(cache, np.arange(len(data)), for_loader(augment))
        return capsys.readouterr().err

    return warning


def letter(text, number):
    """Of any size and anywhere, on noise."""
    random = np.random.default_rng(number)
    image = Image.fromarray(random.integers(0, 60, (48, 48), np.uint8))
    font = ImageFont.load_default(int(random.integers(20, 32)))
    ImageDraw.Draw(image).text(tuple(random.integers(0, (28, 12))), text, int(random.integers(180, 255)), font)
    return np.asarray(image)


def letters(texts, each=30):
    labels = np.arange(each * len(texts)) % len(texts)
    data = dataset(Pictures([letter(texts[label], row) for row, label in enumerate(labels)], texts), targets=labels)
    data.schema.classes = list(texts)
    return data


def ramp(number):
    values = np.random.default_rng(number).integers(0, 40, (32, 32)) + np.arange(32) * 6
    return values[:, :: 1 if number % 2 else -1].astype(np.uint8)


@pytest.mark.parametrize(
    ("texts", "augment", "words"),
    [
        ("x<o>", MIRROR, ["'<'", "'>'", "hflip=0"]),
        ("/x\\", kit.Augment(vflip=0.1), ["'/'", "vflip=0"]),
        ("679", EVERY_FLIP, ["'6'", "'9'", "hflip with vflip"]),
        ("<>", A.Compose([A.OneOf([A.ColorJitter(), A.HorizontalFlip()])]), ["out of the pipeline"]),
    ],
)
def test_letters_that_a_flip_confuses_are_named(texts, augment, words, warning):
    said = warning(letters(texts), augment)
    assert all(word in said for word in words), said


@pytest.mark.parametrize("augment", [None, kit.Augment(vflip=0.5), A.Compose([A.HorizontalFlip(p=0), A.Blur()])])
def test_a_recipe_without_that_flip_is_left_alone(augment, warning):
    assert not warning(letters("<>"), augment)


@pytest.mark.parametrize(
    ("task", "targets", "word"),
    [("regression", [[-0.4], [0.3]], "a high 'a'"), ("multilabel", [[1, 0], [0, 1]], "without 'a'")],
)
def test_numbers_and_labels_can_mirror_too_at_any_depth(task, targets, word, warning):
    data = dataset(Pictures([ramp(row) * 1e-20 for row in range(60)]), targets=np.float32(targets * 30))
    data.schema = Schema(task, "id", classes=["a", "b"][: len(targets[0])])
    assert word in warning(data)


@pytest.mark.parametrize("sides", [True, False])
def test_masks_of_a_left_and_a_right_thing_are_named(sides, warning):
    pictures = np.zeros((20, 32, 32, 3), np.uint8)
    for row, picture in enumerate(pictures):
        left = int(sides or row % 2)
        picture[5:25, 3:13, left] = picture[5:25, 19:29, 1 - left] = 255
    assert (
        "the mask 'a' look like the mask 'b'" in warning(dataset(Pictures(pictures), masks=BrightMasks(pictures)))
    ) == sides


def test_the_digits_raise_no_alarm(warning):
    digits = load_digits()
    for count in 150, len(digits.target):
        data = dataset(Pictures(np.uint8(15 * digits.images[:count]), str(count)), targets=digits.target[:count])
        data.schema.classes = list("0123456789")
        assert not warning(data)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flowers", "retina", "chest"])
def test_real_photographs_raise_no_alarm(name, shared, warning):
    table = pd.read_csv(shared / "chest/data.csv", dtype=str)[["image_id", "sex"]]
    given = {"retina": {"target": "Retinopathy grade"}, "chest": {"labels": table}}.get(name, {})
    assert not warning(kit.read(shared / name, **given), EVERY_FLIP)


def test_a_new_run_drops_the_default_flip_and_only_warns_of_one_that_the_user_wrote(tmp_path, capsys):
    for number in range(80):
        (folder := tmp_path / "data" / ("left", "right")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(ramp(number)).save(folder / f"{number}.png")

    def weights(run):
        return (run.folder / "fold0/last.safetensors").read_bytes()

    def train(name, flip=None, **changes):
        own = "" if flip is None else f"import kitlib as kit\naugment = kit.Augment(scale=(0.6, 1.0), {flip})"
        run = kit.train(settings(tmp_path / "data", tmp_path / name, plain() + own, folds=1, epochs=1, **changes))
        return run.state == "finished" and weights(run), capsys.readouterr().err

    assert "this run trains with hflip=0" in train("default", session_steps=1)[1]
    resumed, warned = train("default")
    assert "hflip" not in warned
    unflipped, warned = train("unflipped", "brightness=0.2")
    assert resumed == unflipped and "hflip" not in warned
    flipped, warned = train("flipped", "brightness=0.2, hflip=0.6")
    assert flipped != unflipped and "In the recipe, set hflip=0" in warned
