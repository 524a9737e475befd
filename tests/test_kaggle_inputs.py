import os
import shutil
import zipfile
from pathlib import Path

import pytest

from kitlib.base.errors import UserError
from kitlib.host import inputs, mounts
from kitlib.host.current import current_host
from kitlib.host.kaggle import ROOT_VARIABLE
from kitlib.kaggle.outcome import read_status

B0, B0_FILE = "tf_efficientnet_b0.aa_in1k", "tf_efficientnet_b0_aa-827b6e33.pth"
OUTPUT = [
    "run/status.json",
    "run/settings.json",
    "run/recipe_defaults.py",
    "run/fold0/best.safetensors",
    "cache/0a1b/cache.json",
]
LAYOUTS = {
    "old": ("melanoma", "starter", "tf-efficientnet"),
    "new": ("competitions/melanoma", "notebooks/ada/starter", "models/timm/tf-efficientnet"),
}


def runs():
    return [attached.folder for attached in current_host().runs()]


@pytest.fixture
def attach(tmp_path, monkeypatch):
    monkeypatch.setenv(ROOT_VARIABLE, str(tmp_path))
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")

    def attach(mount, *names, zipped=False):
        folder = tmp_path / "input" / mount
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            if zipped:
                with zipfile.ZipFile(folder / "_output_.zip", "a") as archive:
                    archive.writestr(name, f"content of {name}")
            else:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(f"content of {name}")
        return folder

    return attach


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_finds_data_runs_caches_and_weights(attach, layout, zipped):
    data = attach(LAYOUTS[layout][0], "train.csv", "jpeg/train/a.jpg")
    attach(LAYOUTS[layout][1], *OUTPUT, zipped=zipped)
    model = attach(LAYOUTS[layout][2], f"pytorch/tf-efficientnet-b0/1/{B0_FILE}")
    (run,), (caches,) = runs(), current_host().caches()
    assert run.name == "run"
    assert (run / "fold0/best.safetensors").read_text() == "content of run/fold0/best.safetensors"
    assert (caches / "0a1b/cache.json").is_file()
    assert runs() == [run]
    assert current_host().data() == data
    assert current_host().weights(B0) == model / "pytorch/tf-efficientnet-b0/1" / B0_FILE


def test_nothing_is_found_off_kaggle(attach, monkeypatch):
    attach("starter", *OUTPUT, B0_FILE)
    attach("flowers", "daisy/a.jpg")
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE")
    assert (runs(), current_host().caches(), current_host().data()) == ([], [], None)
    assert current_host().weights(B0) is None


def test_a_notebook_without_inputs_finds_nothing(attach):
    assert (runs(), current_host().data(), current_host().weights(B0)) == ([], None, None)
    assert "tf-efficientnet-b0" in inputs.weights_clicks(B0)
    assert "resnet18.a1_in1k.safetensors" in inputs.weights_clicks("resnet18.a1_in1k")


@pytest.mark.parametrize(
    ("model", "file", "fits"),
    [
        (B0, "tf_efficientnet_b0_ns-c0e6a31c.pth", False),
        (B0, f"run/pretrained/{B0}.safetensors", True),
        ("resnet18", "resnet18.a1_in1k.safetensors", True),
        ("resnet18.a1_in1k", "resnet18-a1-in1k/model.safetensors", True),
        ("resnet18.a1_in1k", "resnet18d.ra2_in1k.safetensors", False),
        ("resnet18.a1_in1k", "resnet18.a1_in1k/config.json", False),
        ("resnet18.no_such_tag", "resnet18.a1_in1k.safetensors", False),
    ],
)
def test_only_the_very_weights_of_a_model_are_taken(attach, model, file, fits):
    folder = attach("models", "README.md", file)  # a dataset may be named like a folder of the newer layout
    assert current_host().weights(model) == (folder / file if fits else None)


def test_several_data_sets_are_listed_and_an_empty_output_is_none(attach):
    attach("notebooks/ada/quick-saved", "__results__.html", "custom.css")
    assert current_host().data() is None
    first, second = attach("competitions/a", "train.csv"), attach("datasets/ada/b", "daisy/a.jpg")
    with pytest.raises(UserError, match=f'2 inputs.*\n.*\n    data="{first}"\n    data="{second}"'):
        current_host().data()


def test_data_that_comes_with_a_weights_file_is_still_data(attach):
    attach("hub-copy", "model.safetensors", "config.json", "README.md", "figure.png")
    data = attach("flowers", "baseline.pth", *[f"daisy/{number}.jpg" for number in range(30)])
    assert current_host().data() == data


def test_another_programs_status_is_not_a_runs(tmp_path):
    (tmp_path / "status.json").write_text('{"state": "paused"}')
    assert read_status(tmp_path) == {}


@pytest.mark.parametrize(
    "written",
    [
        "/kaggle/input/melanoma/train.csv",
        "/kaggle/input/competitions/melanoma/train.csv",
        "/runs/earlier/kaggle-root/input/melanoma/train.csv",
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_path_written_for_either_layout_is_found(attach, layout, written):
    data = attach(LAYOUTS[layout][0], "train.csv")
    assert current_host().locate(Path(written)) == data / "train.csv"
    assert str(current_host().locate(Path("/kaggle/input/other/train.csv"))) == "/kaggle/input/other/train.csv"


def test_a_large_input_is_not_walked(attach, monkeypatch):
    attach("products", *[f"train/{number}/a.jpg" for number in range(300)])
    attach("deep", "a/b/c/d/e/status.json", "a/b/c/d/e/settings.json")
    attach("starter", *OUTPUT)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(mounts, "MAX_FOLDERS", 20)
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    assert [run.parent.name for run in runs()] == ["starter"]
    assert len(listed) < 40


def test_only_what_was_asked_for_is_unpacked(attach, tmp_path):
    attach("starter", *OUTPUT, zipped=True)
    runs()
    assert not list((tmp_path / "temp").rglob("cache.json"))


@pytest.mark.parametrize("name", ["../escaped/status.json", "run/../../escaped"])
def test_a_member_name_cannot_choose_where_it_is_written(attach, tmp_path, name):
    attach("starter", *OUTPUT, name, zipped=True)
    with pytest.raises(UserError, match="points outside"):
        runs()
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("fault", ["cut off", "flipped", "too large"])
def test_a_bad_zip_is_named_and_leaves_nothing_half_unpacked(attach, tmp_path, monkeypatch, fault):
    archive = attach("starter", *OUTPUT, zipped=True) / "_output_.zip"
    whole = archive.read_bytes()
    archive.write_bytes(
        {"cut off": whole[:99], "flipped": whole.replace(b"of run/fold0", b"of run/fold1")}.get(fault, whole)
    )
    if fault == "too large":
        monkeypatch.setattr(mounts, "MAX_UNPACKED", 10)
    with pytest.raises(UserError, match=r"_output_\.zip is damaged"):
        runs()
    assert not list(tmp_path.glob("temp/*"))


def test_restarting_the_kernel_does_not_restart_an_interactive_sessions_limit(attach, tmp_path, monkeypatch):
    assert [current_host().session_start(start) for start in (100.0, 200.0)] == [100.0, 200.0]
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert [current_host().session_start(start) for start in (100.0, 200.0)] == [100.0, 100.0]
    shutil.rmtree(tmp_path / "temp")  # a new session
    assert current_host().session_start(300.0) == 300.0
