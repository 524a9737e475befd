import json
import os
import struct

import clocks
import pytest
import torch
from runs import PLAIN_MODEL, flags, plain, results, settings

import kitlib as kit
from kitlib.cli import main
from kitlib.session.clock import Clock
from kitlib.training import doctor
from kitlib.training.launcher import _start_heartbeat

SLOW_LOADER = """
import albumentations as A
import clocks

def slowly(image, **options):
    clocks.take(20)
    return image

augment = A.Compose([A.Lambda(image=slowly), A.Resize(32, 32)])
"""
SLOW_MODEL = """
import clocks

def forward(model, batch):
    clocks.take(200 * batch.images.shape[-1] ** 2 // 64**2)
    return model(batch.images)
"""


@pytest.fixture(autouse=True)
def brief(monkeypatch, request):
    monkeypatch.setattr(doctor, "UNIT", 0.1 if "manual_timer" in request.fixturenames else 0.01)


@pytest.mark.slow
def test_a_slow_loader_is_named(digits, tmp_path, manual_timer):
    pytest.importorskip("albumentations")
    report = kit.doctor(settings(digits, tmp_path / "run", PLAIN_MODEL + SLOW_LOADER, workers=1, epochs=50))
    assert report["bottleneck"] == "loader"
    assert report["workers"] == {"1": report["loader_per_second"]}
    assert not report["accelerator_used"]


@pytest.mark.slow
def test_a_slow_model_is_named(digits, tmp_path, capsys, manual_timer):
    config = settings(digits, tmp_path / "run", SLOW_MODEL, size=64, epochs=10**5)
    assert main(["doctor", *flags(config), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["bottleneck"] == "model"
    assert report["model_per_second"] == pytest.approx(config.batch_size / 0.2, rel=0.05)
    assert [remedy["change"] for remedy in report["remedies"]] == ["batch_size=16"]  # a step costs the same
    assert report["total_seconds"] == pytest.approx(2 * 10**5 * report["epoch_seconds"], rel=0.01)
    assert report["sessions"] > report["total_seconds"] / (9 * 3600) > 1


def test_the_doctor_changes_nothing(digits, tmp_path):
    untouched = kit.train(settings(digits, tmp_path / "untouched", plain()))
    config = settings(digits, tmp_path / "apart" / "run", plain())
    kit.doctor(config)
    assert [path.name for path in (tmp_path / "apart").iterdir()] == ["run.py"]
    assert results(kit.train(config).folder) == results(untouched.folder)


def test_the_forecast_counts_the_images_that_the_cache_still_lacks(digits, tmp_path):
    cache = kit.prepare(kit.read(digits), 37, tmp_path / "cache")
    os.truncate(cache.folder / "index.bin", (cache.folder / "index.bin").stat().st_size // 3)
    report = kit.doctor(settings(digits, tmp_path / "run", plain(), cache=tmp_path / "cache"))
    slowest = min(report["read_per_second"], report["decode_per_second"])
    assert report["cache"]["seconds"] * slowest == pytest.approx(28)


@pytest.mark.slow
def test_a_recipe_that_fits_only_its_own_batch_size_is_still_examined(digits, tmp_path):
    recipe = PLAIN_MODEL.replace("    return", "    {8: 1}[config.batch_size]\n    return")
    assert "batch_size" in kit.doctor(settings(digits, tmp_path / "run", recipe))["not_measured"]


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        clocks.take(20)
        return torch.ones(3, 16, 16), 0


def test_it_takes_a_users_own_loader_and_model(manual_timer):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.BatchNorm2d(2))
    report = kit.doctor(loader=torch.utils.data.DataLoader(Slow(), 4), model=model)
    assert report["bottleneck"] == "loader"
    assert report["loader_per_second"] == pytest.approx(1 / 0.02, rel=0.05)
    assert model[1].num_batches_tracked == 0 and model[0].weight.grad is None


class Named(torch.nn.Conv2d):
    def forward(self, images):
        return {"out": super().forward(images)}


@pytest.mark.parametrize(("present", "told"), [("cuda", "The accelerator is idle"), ("cpu", "No accelerator")])
def test_a_model_that_is_on_no_accelerator_is_said(monkeypatch, capsys, present, told):
    monkeypatch.setattr(doctor.devices, "resolve", lambda kind: present)
    kit.doctor(loader=[{"image": torch.ones(2, 3, 8, 8)}] * 4, model=Named(3, 2, 3))
    assert told in capsys.readouterr().out


@pytest.mark.parametrize(("loader", "model"), [([], Named(3, 2, 3)), ([torch.ones(2, 3, 8, 8)], torch.nn.Identity())])
def test_what_cannot_be_timed_is_refused(loader, model):
    with pytest.raises(kit.UserError, match="The doctor needs"):
        kit.doctor(loader=loader, model=model)


def test_a_step_that_compiles_is_no_hang_although_earlier_steps_were_fast(digits, tmp_path, monkeypatch, inject):
    """In the doctor's second trial, and in a session that follows an uncompiled one."""
    allowed = []

    class Watched(Clock):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            _start_heartbeat(tmp_path / "beat", self)

        def begin(self, work):
            super().begin(work)
            if work in ("first step", "first validation"):
                allowed.append(struct.unpack("d", (tmp_path / "beat").read_bytes())[0] - self.now())

    monkeypatch.setattr(torch.nn.Module, "compile", lambda model: None)
    monkeypatch.setattr("kitlib.api.doctor.Clock", Watched)
    kit.doctor(settings(digits, tmp_path / "timed", plain(), compile=True))
    in_the_doctor = len(allowed)
    inject(clock=Watched)
    run = kit.train(settings(digits, tmp_path / "run", plain(), session_steps=3))
    del allowed[in_the_doctor:]
    kit.resume(run, compile=True, hours=100 / 60, session_steps=2)
    assert 0 < in_the_doctor < len(allowed) and min(allowed) > 600


@pytest.mark.parametrize("work", [kit.train, kit.doctor])
def test_a_run_that_gets_no_gpu_stops_before_any_work(work, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(kit.UserError, match="verified by phone"):
        work(settings(digits, tmp_path / "run", plain(), device="cuda"))
    assert not list(tmp_path.rglob("images.bin")) and not list(tmp_path.rglob("data.json"))


def test_what_trains_nothing_needs_no_gpu(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = settings(digits, tmp_path / "run", plain(), device="cuda", epochs=0)
    assert kit.doctor(config)["cache"] and kit.train(config).status["cached"]
    finished = results(kit.train(settings(digits, tmp_path / "run", plain(), epochs=1)).folder)
    again = kit.train(settings(digits, tmp_path / "run", plain(), epochs=1, device="cuda"))
    assert again.state == "finished" and results(again.folder) == finished
