"""Models named as "hf-hub:owner/name", with the internet off."""

import json
import shutil
import socket

import pytest
import safetensors.torch
import timm
import torch

import kitlib as kit
from kitlib.models import backbones

DESCRIPTION = {
    "architecture": "test_resnet",
    "num_classes": 7,
    "model_args": {"stem_width": 8},
    "pretrained_cfg": {"mean": [0.1] * 3, "std": [0.2] * 3, "first_conv": "conv1.0", "classifier": "fc"},
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(*arguments, **options):
        raise socket.gaierror("offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def repository(folder, description=DESCRIPTION):
    folder.mkdir(parents=True)
    weights = timm.create_model("test_resnet", num_classes=7, stem_width=8).state_dict()
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(description))
    return weights


def downloaded(tmp_path, name, revision="main", **options):
    home = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
    weights = repository(home / "snapshots" / ("0" * 40), **options)
    (home / "refs").mkdir()
    (home / "refs" / revision).write_text("0" * 40)
    return weights


def build(name, **settings):
    return kit.backbone(kit.Config(model=name, task="multiclass", size=32, **settings), 3)


@pytest.mark.parametrize(("name", "revision"), [("hf_hub:ada/cells", "main"), ("hf-hub:ada/cells@v2", "v2")])
def test_a_downloaded_repository_gives_its_weights_shape_and_normalisation(tmp_path, name, revision):
    weights, model = downloaded(tmp_path, "ada/cells", revision), build(name)
    assert torch.equal(model.conv1[0].weight, weights["conv1.0.weight"])
    assert backbones.normalisation(model) == ((0.1,) * 3, (0.2,) * 3)
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 3)


def test_a_repository_of_timm_itself_is_the_listed_model():
    model = build("hf_hub:timm/test_resnet.r160_in1k", pretrained=False)
    assert (model.pretrained_cfg["architecture"], model.pretrained_cfg["tag"]) == ("test_resnet", "r160_in1k")


def test_a_description_cannot_name_other_files_to_load(tmp_path):
    card = DESCRIPTION["pretrained_cfg"] | {"file": "other.pth"}
    arguments = {"stem_width": 8, "checkpoint_path": "other.pth"}
    weights = downloaded(
        tmp_path, "ada/cells", description=DESCRIPTION | {"pretrained_cfg": card, "model_args": arguments}
    )
    assert torch.equal(build("hf-hub:ada/cells").conv1[0].weight, weights["conv1.0.weight"])


@pytest.mark.slow
def test_a_run_goes_on_and_predicts_once_the_repository_is_detached(notebook):
    repository(attached := notebook.root / "input/datasets/ada/weights/cells")
    config = notebook.config(recipe="augment = None", model="hf-hub:ada/cells", pretrained=True, epochs=1)
    config.session_steps = 1
    assert kit.train(config).state == "paused"
    shutil.rmtree(attached.parent)
    notebook.next_version()
    run = kit.resume()
    assert run.state == "finished" and run.folds_with("result.ckpt") == [0, 1]
    assert len(kit.predict(run, out="again.csv")) == 9


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf-hub:ada/absent", "could not be downloaded(.|\n)*in a folder named absent"),
        ("hf-hub:ada/bert", "holds no model of timm"),
        ("ada/cells", "hf-hub:owner/name"),
    ],
)
def test_a_name_that_leads_nowhere_is_explained(tmp_path, name, message):
    downloaded(tmp_path, "ada/bert", description={"architectures": ["BertModel"]})
    with pytest.raises(kit.UserError, match=message):
        build(name)
