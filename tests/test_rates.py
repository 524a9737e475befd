"""The learning rate that a run chooses and keeps."""

import pytest
import timm
import torch
from runs import PLAIN_LOOP, PLAIN_MODEL, settings

import kitlib as kit
from kitlib.models import optim

# Whatever `model` says, this builds a small network with a LayerNorm that has learned something.
OWN_TRANSFORMER = """
import torch
from torch import nn

def build_model(config, task):
    norm = nn.LayerNorm(48)
    norm.weight.data = torch.linspace(0.5, 1.5, 48)
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), norm, nn.Linear(48, task.outputs))
"""


def learned(name):
    model = timm.create_model(name)
    for parameter in model.parameters():
        parameter.data += torch.rand_like(parameter)
    return model


def start(digits, out, **changes):
    return kit.train(settings(digits, out, OWN_TRANSFORMER, **{"only_folds": [0], **changes}))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("resnet18", optim.RESNETS),
        ("seresnext26d_32x4d", optim.RESNETS),
        ("tf_efficientnet_b0", optim.MOBILE),
        ("mobilenetv3_small_050", optim.MOBILE),
        ("test_convnext", optim.CONVNEXTS),
        ("convnextv2_atto", optim.CONVNEXTS),
        ("pvt_v2_b0", optim.TRANSFORMERS),  # it has a ConvNeXt's depthwise convolutions and norms
        ("test_vit", optim.TRANSFORMERS),
        ("swin_tiny_patch4_window7_224", optim.TRANSFORMERS),
        ("vit_small_patch14_dinov2", optim.DINO),
        ("test_nfnet", None),
    ],
)
def test_the_family_is_told_from_the_layers(name, family):
    with torch.device("meta"):
        assert optim.family_rate(timm.create_model(name)) == family


def test_a_new_decoder_does_not_change_the_family():
    config = kit.Config(model="test_convnext", task="segmentation", pretrained=False)
    assert optim.family_rate(kit.backbone(config, 1)) == optim.CONVNEXTS


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_only_layers_that_have_learned_get_a_lower_rate(name):
    new, old = timm.create_model(name), learned(name)
    assert optim.default_lr(new, kit.Config(), 5000) == 2e-3
    assert optim.default_lr(old, kit.Config(freeze=1), 5000) == 2e-3
    assert optim.default_lr(new, kit.Config(weights="start.pth"), 5000) == optim.default_lr(old, kit.Config(), 5000)
    assert optim.default_lr(old, kit.Config(), 5000) < 2e-3


def test_the_rate_falls_with_the_length_and_rises_with_the_batch_within_bounds():
    model = learned("test_efficientnet")

    def rate(steps, **changes):
        return optim.default_lr(model, kit.Config(**changes), steps)

    assert 2e-3 == rate(1) > rate(500) > rate(3000) == rate(10**7) > 1e-4
    assert rate(2000, batch_size=8) < rate(2000) == rate(2000, batch_size=8, accumulate=4)
    assert rate(2000) < rate(2000, batch_size=256) == rate(2000, batch_size=4096)


def test_the_rate_is_chosen_for_the_recipes_model_printed_and_kept(digits, tmp_path, capsys):
    run = start(digits, tmp_path / "run", session_steps=2)
    lr, said = run.config.lr, capsys.readouterr().out
    assert lr < 4e-4 and f"lr={lr:g}" in said
    start(digits, tmp_path / "run", lr=lr, session_steps=1)
    with pytest.raises(kit.UserError, match=f"lr: {lr} then, 0.002 now"):
        start(digits, tmp_path / "run", lr=2e-3)
    kit.resume(run, session_steps=1)
    start(digits, tmp_path / "run", epochs=100, session_steps=3)
    assert run.config.lr == lr and "Chose" not in capsys.readouterr().out
    assert lr / 100 < run.history.lr.max() <= lr
    (run.folder / "rate.json").unlink()
    with pytest.raises(kit.UserError, match=r"rate\.json"):
        kit.resume(run)


def test_a_given_rate_is_kept_even_if_it_is_the_usual_one(digits, tmp_path, capsys):
    run = start(digits, tmp_path / "run", lr=2e-3, session_steps=4)
    assert run.config.lr == 2e-3 and run.history.lr[0] > 5e-4 and "Chose" not in capsys.readouterr().out
    with pytest.raises(kit.UserError, match=r"lr: 0\.002 then, None now"):
        start(digits, tmp_path / "run")


def test_a_run_that_has_not_trained_chooses_anew(digits, tmp_path):
    broken = settings(digits, tmp_path / "run", OWN_TRANSFORMER + "\ndef fit(fold):\n    1 / 0\n")
    with pytest.raises(ZeroDivisionError):
        kit.train(broken)
    (tmp_path / "mended.py").write_text(PLAIN_MODEL + PLAIN_LOOP)
    assert kit.resume(broken.out, recipe=tmp_path / "mended.py", session_steps=1).config.lr == 2e-3
