import argparse
import dataclasses
import re
import socket

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import kitlib as kit
from kitlib.host.kaggle import ROOT_VARIABLE, Kaggle
from kitlib.host.local import Host
from kitlib.models import backbones
from kitlib.models.weights import load_start, read_weights

SMALL = "test_efficientnet.r160_in1k"
VIT = "test_vit.r160_in1k"
DINO = "vit_small_patch14_dinov2.lvd142m"


def config(model=SMALL, **settings):
    return kit.Config(**{"model": model, "task": "multiclass", "pretrained": False, "size": 64, **settings})


@pytest.fixture(autouse=True)
def lookups(monkeypatch, tmp_path):
    """No network and no earlier downloads. Holds the hosts that were asked for."""
    asked = []

    def refuse(host, *rest, **more):
        asked.append(host)
        raise socket.gaierror("offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return asked


@pytest.fixture
def attach(inject, tmp_path):
    class WithWeights(Host):
        def weights(self, model):
            return tmp_path / "attached.pth"

    def attach(weights):
        torch.save(weights, tmp_path / "attached.pth")
        inject(host=WithWeights())
        return weights

    return attach


def test_a_plain_model_loads_in_timm_alone_and_starts_with_small_logits(lookups):
    model = kit.backbone(config(), 1, drop_path_rate=0.1)
    timm.create_model(SMALL, num_classes=1).load_state_dict(model.state_dict())
    assert model(torch.randn(8, 3, 64, 64)).abs().max() < 1
    assert not lookups


def test_an_unknown_model_gets_suggestions():
    with pytest.raises(kit.UserError, match="Did you mean resnet18"):
        kit.backbone(config("resnet18.a9"), 2)
    with pytest.raises(kit.UserError, match=r"Did you mean .*efficientnet_b0"):
        kit.backbone(config("efficientnet-b0"), 2)


@pytest.mark.parametrize("name", [SMALL, VIT, "test_convnext", "mobilenetv3_small_050"])
def test_metadata_changes_the_output(name):
    model, images = kit.backbone(config(name), 3, meta=4).eval(), torch.zeros(2, 3, 64, 64)
    outputs = model(images, torch.eye(2, 4))
    assert outputs.shape == (2, 3) and not torch.equal(outputs[0], outputs[1])
    with pytest.raises(kit.UserError, match=r"batch\.meta"):
        model(images)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (SMALL, {}),
        ("test_resnet", {}),
        ("test_convnext", {}),
        (VIT, {}),
        (VIT, {"dynamic_img_size": False}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": (1, 1, 1, 1)}),
    ],
)
def test_the_unet_fits_any_encoder_at_an_odd_size(name, arguments):
    model = kit.backbone(config(name, task="segmentation", size=(70, 105)), 4, **arguments)
    assert model(torch.randn(2, 3, 70, 105)).shape == (2, 4, 70, 105)


def test_the_resize_for_xla_equals_interpolation():
    x = torch.randn(1, 2, 5, 7)
    torch.testing.assert_close(
        backbones._blend(5, 9, x) @ x @ backbones._blend(7, 14, x).T, backbones._resize(x, (9, 14))
    )


def test_a_model_is_normalised_as_it_was_pretrained():
    for model in (kit.backbone(config(VIT), 2, meta=1), kit.backbone(config(VIT, task="segmentation"), 2)):
        assert backbones.normalisation(model) == ((0.5,) * 3, (0.5,) * 3)
    assert backbones.normalisation(torch.nn.Linear(1, 1))[0] == (0.485, 0.456, 0.406)


def test_attached_weights_are_kept_with_the_run_and_need_no_network(attach, tmp_path, inject, lookups):
    weights = attach(timm.create_model(SMALL).state_dict())
    settings = config(pretrained=True, out=tmp_path / "run")
    kit.backbone(settings, 2)
    assert not (tmp_path / "run").exists()  # no run has begun there
    (tmp_path / "run").mkdir()
    (tmp_path / "run/settings.json").touch()
    torch.manual_seed(0)
    first = kit.backbone(settings, 2).state_dict()
    assert torch.equal(first["conv_stem.weight"], weights["conv_stem.weight"])
    inject(host=Host())
    torch.manual_seed(0)
    torch.testing.assert_close(kit.backbone(settings, 2).state_dict(), first, rtol=0, atol=0)
    assert not lookups


@pytest.mark.parametrize("name", [SMALL, VIT, "test_convnext.r160_in1k"])
@pytest.mark.parametrize(("task", "meta"), [("multiclass", 0), ("multiclass", 2), ("segmentation", 0)])
def test_pretrained_weights_reach_every_kind_of_model_at_another_size(attach, name, task, meta):
    kernel = next(value for value in attach(timm.create_model(name).state_dict()).values() if value.ndim == 4)
    model = kit.backbone(config(name, task=task, pretrained=True, size=(64, 96)), 2, meta=meta)
    assert torch.equal(next(value for value in model.parameters() if value.ndim == 4), kernel)


@pytest.mark.parametrize("other", ["test_resnet", "test_efficientnet_gn", "renamed"])
def test_a_pretrained_file_that_does_not_match_is_refused(attach, other):
    if other == "renamed":
        attach({f"net.{key}": value for key, value in timm.create_model(SMALL).state_dict().items()})
    else:
        attach({k: v for k, v in timm.create_model(other).state_dict().items() if not k.startswith("blocks.2")})
    with pytest.raises(kit.UserError, match=r"attached\.pth does not hold the weights"):
        kit.backbone(config(pretrained=True), 2)


def test_without_weights_or_internet_it_stops_at_once_with_the_clicks(monkeypatch, inject, tmp_path):
    inject(host=Kaggle({ROOT_VARIABLE: str(tmp_path)}))
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("waited to try again"))
    with pytest.raises(kit.UserError, match=r"(?s)could not be downloaded.*Add Input.*tf-efficientnet-b0"):
        kit.backbone(config("tf_efficientnet_b0.aa_in1k", pretrained=True), 2)


def test_an_attached_file_of_the_other_tag_is_named(inject, tmp_path):
    (folder := tmp_path / "input/models/timm/tf-efficientnet/pytorch/tf-efficientnet-b3/1").mkdir(parents=True)
    (folder / "tf_efficientnet_b3_aa-84b4657e.pth").touch()
    inject(host=Kaggle({ROOT_VARIABLE: str(tmp_path)}))
    with pytest.raises(kit.UserError, match=r'b3_aa-84b4657e.pth .* model="tf_efficientnet_b3.aa_in1k"'):
        kit.backbone(config("tf_efficientnet_b3", pretrained=True), 2)


def test_a_name_without_a_tag_is_told_the_one_that_kaggle_hosts(inject, tmp_path):
    inject(host=Kaggle({ROOT_VARIABLE: str(tmp_path)}))
    with pytest.raises(kit.UserError, match=r'(?s)model="tf_efficientnet_b7.ra_in1k".*variation tf-efficientnet-b7'):
        kit.backbone(config("tf_efficientnet_b7", pretrained=True), 2)


def in_transformers_naming(weights):
    """As in the pytorch_model.bin of Kaggle's DINOv2."""
    tops = {
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "norm": "layernorm",
        "blocks": "encoder.layer",
    }
    renamed = {"embeddings.mask_token": torch.zeros(1, 384)}
    for name, value in weights.items():
        name = next(new + name.removeprefix(old) for old, new in tops.items() if name.startswith(old))
        name = re.sub(r"ls(\d).gamma", r"layer_scale\1.lambda1", name).replace("attn.proj", "attention.output.dense")
        if "qkv" not in name:
            renamed[name] = value
            continue
        for part, third in zip(("query", "key", "value"), value.chunk(3), strict=True):
            renamed[name.replace("attn.qkv", f"attention.attention.{part}")] = third
    return renamed


@pytest.mark.parametrize("mount", ["models/metaresearch/dinov2/pytorch/small/1", "dinov2/pytorch/small/1"])
def test_kaggles_own_dinov2_is_found_and_converted(inject, tmp_path, mount):
    source = timm.create_model(DINO, img_size=28, depth=2).eval()
    (folder := tmp_path / "input" / mount).mkdir(parents=True)
    torch.save(in_transformers_naming(source.state_dict()), folder / "pytorch_model.bin")
    inject(host=Kaggle({ROOT_VARIABLE: str(tmp_path)}))
    images, model = torch.randn(2, 3, 28, 28), kit.backbone(config(DINO, pretrained=True, size=28), 0, depth=2)
    torch.testing.assert_close(model.eval()(images), source(images))
    assert kit.backbone(config(DINO, pretrained=True, size=45), 0, depth=2)(torch.randn(1, 3, 45, 45)).shape == (1, 384)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model.backbone."])
@pytest.mark.parametrize("holder", [None, "state_dict"])
def test_a_users_checkpoint_loads_through_its_wrappers(tmp_path, prefix, holder):
    source, model = kit.backbone(config(), 3).state_dict(), kit.backbone(config(), 3)
    weights = {prefix + key: value for key, value in source.items()}
    extras = {"args": argparse.Namespace(lr=1), "best": np.float64(0.9)}
    torch.save({holder: weights, **extras} if holder else weights, tmp_path / "own.pth")
    load_start(model, tmp_path / "own.pth")
    torch.testing.assert_close(model.state_dict(), source, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["test_convnext", VIT])
@pytest.mark.parametrize(("task", "meta"), [("multiclass", 0), ("multiclass", 2), ("segmentation", 0)])
def test_a_run_starts_from_another_at_a_larger_size_or_with_another_head(tmp_path, capsys, name, task, meta):
    larger = config(name, task=task, size=96, pretrained=True, weights=tmp_path / "best.safetensors")
    same = kit.backbone(dataclasses.replace(larger, size=64), 2, meta=meta)
    for source, complete in ((same, True), (kit.backbone(config(name), 7), False)):
        safetensors.torch.save_file(source.state_dict(), larger.weights)
        load_start(model := kit.backbone(larger, 2, meta=meta), larger.weights)
        assert torch.equal(*(next(p for p in m.parameters() if p.ndim == 4) for m in (model, source)))
        said = capsys.readouterr().out
        assert ("new: " not in said) == complete, said
        assert not complete or torch.equal(*(list(m.parameters())[-2] for m in (model, source)))


def test_weights_of_another_model_are_refused_and_change_nothing(tmp_path):
    model = kit.backbone(config(), 3)
    before = model.bn1.weight.clone()
    torch.save(
        {key: value + 1 for key, value in kit.backbone(config("test_resnet"), 3).state_dict().items()},
        tmp_path / "w.pt",
    )
    with pytest.raises(kit.UserError, match=r"w\.pt does not fit"):
        load_start(model, tmp_path / "w.pt")
    assert torch.equal(model.bn1.weight, before)


def test_pickled_objects_and_broken_files_are_refused_by_name(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pt")
    (tmp_path / "cut.safetensors").write_bytes(safetensors.torch.save({"a": torch.zeros(99)})[:-9])
    for name in "whole.pt", "cut.safetensors", "absent.pt":
        with pytest.raises(kit.UserError, match=f"{name} cannot be read"):
            read_weights(tmp_path / name)
