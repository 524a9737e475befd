"""Validation and test images go through augment["valid"], and a predicted mask comes back to the image's own frame."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from runs import settings

import kitlib as kit
from kitlib.data import rle
from kitlib.inference.models import RunModels, unwarping
from kitlib.training.recipe import Recipe

A = pytest.importorskip("albumentations")

LETTERBOX = """
import albumentations as A

letterbox = A.Compose([A.LongestMaxSize(64), A.PadIfNeeded(64, 64)])
"""
# It marks what is bright, and fails on a square that was squashed.
SEES_SQUARES = """
import torch

augment = {"train": letterbox, "valid": letterbox}

class Bright(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(9.0))

    def forward(self, images):
        bright = images[:, 0] > 0
        assert (bright.any(1).sum(1) - bright.any(2).sum(1)).abs().max() <= 1
        return images[:, :1] * self.gain

def build_model(config, task):
    return Bright()
"""


def square(number):
    mask = np.zeros((48, 128) if number % 2 else (96, 64), np.uint8)
    mask[number : number + 32, 2 * number : 2 * number + 32] = 255
    return mask


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squares")
    for part, numbers in ("train/images", range(8)), ("train/masks", range(8)), ("test", range(8, 12)):
        (folder / part).mkdir(parents=True)
        for number in numbers:
            Image.fromarray(square(number)).save(folder / part / f"{number}.png")
    return folder


@pytest.mark.parametrize("size", [64, (64, 64)])
def test_a_letterbox_holds_in_validation_and_prediction(squares, tmp_path, size):
    run = kit.train(settings(squares, tmp_path / "run", LETTERBOX + SEES_SQUARES, size=size, epochs=1, folds=1, tta=2))
    assert run.status["score"] > 0.9
    submission = pd.read_csv(run.folder / "submission.csv", dtype=str)
    assert len(submission) == 4
    for name, runs in submission.itertuples(index=False):
        true = square(int(name.removesuffix(".png"))) > 0
        said = rle.decode(runs, true.shape).astype(bool)
        assert (said & true).sum() / (said | true).sum() > 0.85


@pytest.mark.parametrize(
    "steps",
    [
        [A.LongestMaxSize(64), A.PadIfNeeded(64, 64, border_mode=4)],
        [A.LongestMaxSize(64), A.PadIfNeeded(64, 64, position="top_left", fill_mask=1)],
        [A.PadIfNeeded(100, 100), A.Resize(64, 64), A.HorizontalFlip(p=1), A.Transpose(p=1)],
    ],
)
def test_a_mask_comes_back_from_any_padding(steps):
    mask = np.zeros((30, 90), np.uint8)
    mask[3:15, 10:40] = 1
    moved = A.Compose(steps)(image=np.zeros((30, 90, 3), np.uint8), mask=mask)["mask"]
    run = mock.Mock(transform=A.Compose(steps), unwarping=lambda shape: unwarping(A.Compose(steps), shape))
    back = RunModels.on_whole_image(run, torch.tensor(moved)[None, None], [mock.Mock(shape=(30, 90, 3))])
    back = torch.nn.functional.interpolate(back, (30, 90), mode="bilinear")[0, 0].numpy() > 0.5
    assert (back & (mask > 0)).sum() / (back | (mask > 0)).sum() > 0.85


@pytest.mark.parametrize(
    ("step", "message"), [("A.CenterCrop(32, 32)", "crops"), ("A.PadIfNeeded(200, 200, position='random')", "random")]
)
def test_what_cannot_be_undone_is_refused_before_training(squares, tmp_path, step, message):
    recipe = LETTERBOX + f"augment = {{'train': letterbox, 'valid': letterbox, 'test': A.Compose([{step}])}}"
    with pytest.raises(kit.UserError, match=message):
        kit.train(settings(squares, tmp_path / "run", recipe, size=64, test=squares / "test"))
    assert not list(tmp_path.glob("run/fold*/*.ckpt"))


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        ("{'train': None, 'eval': letterbox}", r"has the keys \['train', 'eval'\]"),
        ("{'train': None, 'valid': kit.Augment(hflip=0.5)}", "random"),
        ("{'train': None, 'valid': A.Compose([A.Normalize()])}", "Normalize"),
    ],
)
def test_a_wrong_dict_is_explained(augment, message):
    with pytest.raises(kit.UserError, match=message):
        Recipe(f"{LETTERBOX}augment = {augment}")
