import json
import time

import pytest
import torch
from runs import PLAIN_MODEL, flags, plain, results, settings

import kitlib as kit
from kitlib import checkup
from kitlib.cli import main

SLOW_LOADER = """
import time
import albumentations as A

def slowly(image, **options):
    time.sleep(0.02)
    return image

augment = A.Compose([A.Lambda(image=slowly), A.Resize(32, 32)])
"""
SLOW_MODEL = """
import time

def forward(model, batch):
    time.sleep(batch.images.shape[-1] ** 2 / 64**2 / 5)
    return model(batch.images)
"""


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(checkup, "UNIT", 0.1)


def test_a_slow_loader_is_named_with_its_remedy(digits, tmp_path):
    pytest.importorskip("albumentations")
    report = kit.doctor(settings(digits, tmp_path / "run", PLAIN_MODEL + SLOW_LOADER, workers=1, epochs=50))
    assert report["bottleneck"] == "loader"
    assert report["remedies"][0]["change"].startswith("augment = ")
    assert not report["accelerator_used"]


def test_a_slow_model_is_named_with_its_remedy(digits, tmp_path, capsys):
    config = settings(digits, tmp_path / "run", SLOW_MODEL, size=64, epochs=10**5)
    assert main(["doctor", *flags(config), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["bottleneck"] == "model"
    assert "size=48" in [remedy["change"] for remedy in report["remedies"]]
    assert report["total_seconds"] == pytest.approx(2 * 10**5 * report["epoch_seconds"], rel=0.01)
    assert report["sessions"] > report["total_seconds"] / (9 * 3600) > 1


def test_the_doctor_changes_nothing(digits, tmp_path):
    untouched = kit.train(settings(digits, tmp_path / "untouched", plain()))
    config = settings(digits, tmp_path / "apart" / "run", plain())
    kit.doctor(config)
    assert [path.name for path in (tmp_path / "apart").iterdir()] == ["run.py"]
    assert results(kit.train(config).folder) == results(untouched.folder)


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(3, 16, 16), 0


def test_it_takes_a_users_own_loader_and_model():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.BatchNorm2d(2))
    report = kit.doctor(loader=torch.utils.data.DataLoader(Slow(), 4), model=model)
    assert report["bottleneck"] == "loader"
    assert model[1].num_batches_tracked == 0 and model[0].weight.grad is None
