import copy
import itertools
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from test_tasks import task_for

import kitlib as kit
from kitlib.loading.loader import Batch
from kitlib.runs.checkpoint import snapshot


def small(task="multiclass", **more):
    torch.manual_seed(0)
    return kit.backbone(kit.Config(model="test_resnet", task=task, pretrained=False), 3, **more)


def batch_of(images, targets, meta=None):
    count = len(images)
    return Batch(images, targets, ids=[""] * count, meta=meta, rows=np.arange(count), valid=torch.ones(count) > 0)


def learn(model, steps, *stepped):
    for step in steps:
        model.train().zero_grad()
        model(torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        for thing in stepped:
            thing.step()


@pytest.mark.parametrize(
    ("build", "new"),
    [
        (small, ("fc.",)),
        (lambda: small(meta=2), ("meta.", "head.")),
        (lambda: small("segmentation"), ("stages.", "head.")),
        (lambda: torch.nn.Sequential(small(), torch.nn.Linear(3, 3)), ("0.fc.", "1.")),
        (lambda: torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)), ()),
    ],
)
def test_new_layers_learn_faster_and_norms_and_biases_do_not_decay(build, new):
    model = build()
    groups = kit.adamw(model, lr=1, weight_decay=0.5).param_groups
    given = {parameter: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert given[parameter] == (10 if name.startswith(new) else 1, 0.5 if parameter.ndim > 1 else 0), name


@pytest.mark.parametrize(("steps", "stale"), [(4, 0.07), (15, 0.01)])
def test_batchnorm_forgets_its_pretraining_within_a_short_run(steps, stale):
    layer = torch.nn.BatchNorm2d(1)
    kit.adapt_batchnorm(layer, steps)
    for _ in range(steps):
        layer(torch.ones(2, 1, 2, 2))
    assert 0 < 1 - layer.running_mean.item() < stale < 0.9**steps


def test_batchnorm_stays_as_it_is_in_a_long_run_or_with_a_plain_average():
    layers = torch.nn.Sequential(torch.nn.BatchNorm2d(1), torch.nn.BatchNorm1d(1, momentum=None))
    kit.adapt_batchnorm(layers, 50)
    assert [layer.momentum for layer in layers] == [0.1, None]


def test_optimizer_schedule_and_average_resume_exactly():
    def start():
        model = small()
        optimizer = kit.adamw(model, 1e-3, 0.01)
        return model, optimizer, kit.cosine(optimizer, 4), kit.EMA(model, 0.9)

    whole, resumed = start(), start()
    learn(whole[0], range(2), *whole[1:])
    saved = [snapshot(thing.state_dict()) for thing in whole]
    for thing, state in zip(resumed, saved, strict=True):
        thing.load_state_dict(state)
    for model, *rest in (whole, resumed):
        learn(model, range(2, 4), *rest)
    for one, other in ((whole[0], resumed[0]), (whole[3].module, resumed[3].module)):
        torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def rates(total, steps, state=None):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    schedule, seen = kit.cosine(optimizer, total), []
    if state:
        schedule.load_state_dict(state)
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return seen, schedule.state_dict()


def test_the_rate_rises_then_falls_and_is_never_zero():
    seen, _ = rates(100, 103)
    assert seen[:11] == sorted(seen[:11]) and seen[10:] == sorted(seen[10:], reverse=True)
    assert [seen[0], seen[10], seen[55], seen[102]] == pytest.approx([1 / 11, 1, 0.505, 0.01])
    assert rates(0, 1)[0] == rates(1, 1)[0] == [1]


def test_a_longer_run_goes_on_along_the_longer_curve():
    assert rates(200, 5, rates(100, 100)[1])[0] == rates(200, 105)[0][100:]


def test_the_average_soon_forgets_the_start_and_then_follows_its_decay():
    model = torch.nn.BatchNorm1d(1)
    ema = kit.EMA(model, 0.9)
    for value, steps, expected in ((0, 1, 0.1), (0, 200, 0), (10, 1, 1)):
        model.weight.data[:] = model.running_var[:] = value
        for _ in range(steps):
            ema.step()
        assert ema.module.weight.item() == ema.module.running_var.item() == pytest.approx(expected, abs=1e-6)
    assert not ema.module.training and model.training and model.weight.requires_grad


@pytest.mark.parametrize("alphas", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 0.4, "cutmix": 1}])
def test_mixed_targets_and_metadata_have_the_shares_of_the_pixels(alphas):
    task, labels = task_for("multiclass", "abcd", [0]), torch.arange(4)
    batch = batch_of(torch.eye(4)[:, :, None, None].repeat(1, 1, 12, 20), labels, torch.eye(4))
    shares = set()
    for seed in range(9):
        np.random.seed(seed)
        mixed = kit.mix(batch, task, **alphas)
        torch.testing.assert_close(mixed.images.mean((2, 3)), mixed.targets)
        torch.testing.assert_close(mixed.meta, mixed.targets)
        assert "mixup" in alphas or set(mixed.images.unique().tolist()) == {0, 1}
        np.random.seed(seed)
        assert torch.equal(kit.mix(batch, task, **alphas).images, mixed.images)
        shares.add(mixed.targets[0, 0].item())
    assert len(shares) > 5 and batch.targets is labels and kit.mix(batch, task) is batch


def test_masks_are_cut_with_their_images():
    masks = (torch.rand(4, 3, 12, 20) > 0.5).to(torch.uint8)
    np.random.seed(0)
    mixed = kit.mix(batch_of(masks.float(), masks), task_for("segmentation", "abc"), cutmix=1)
    assert torch.equal(mixed.images, mixed.targets) and not torch.equal(mixed.targets, masks.float())


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_frozen_layers_keep_their_weights_and_their_statistics(share):
    model = kit.freeze(small(), share)
    before = copy.deepcopy(model.state_dict())
    learn(model, range(2), kit.adamw(model, 1e-3, 0.01))
    moved = [not torch.equal(value, before[name]) for name, value in model.state_dict().items()]
    assert all(lower <= upper for lower, upper in itertools.pairwise(moved)) and moved[-1]
    assert 1 - np.mean(moved) == pytest.approx(share, abs=0.1)


@pytest.mark.xla
@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch_xla"), reason="needs torch_xla")
@pytest.mark.long
def test_xla_compiles_nothing_new_from_step_to_step_and_nothing_falls_back():
    script = Path(__file__).with_name("xla_steps.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for kind, seen in json.loads(done.stdout.splitlines()[-1]).items():
        assert seen["fallbacks"] == [], kind
        assert len(set(seen["compilations"][1:])) == 1, kind  # the first step also makes the optimizer's state
        assert seen["xla"] == pytest.approx(seen["cpu"], rel=0.01), kind


def rates_by_name(model, **options):
    groups = kit.adamw(model, 1.0, **options).param_groups
    rates = {id(parameter): group["lr"] for group in groups for parameter in group["params"]}
    return {name: rates[id(parameter)] for name, parameter in model.named_parameters()}


def test_layer_decay_follows_a_transformers_blocks():
    model = kit.backbone(kit.Config(model="test_vit", task="multiclass", pretrained=False, size=32), 3, meta=2)
    rates, top = rates_by_name(model, boost=3, layer_decay=0.5), len(model.encoder.blocks)
    assert [rates[f"encoder.blocks.{top - depth}.attn.qkv.weight"] for depth in (1, 2, 3)] == [1, 0.5, 0.25]
    assert (rates["encoder.pos_embed"], rates["head.weight"]) == (0.5**top, 3)


@pytest.mark.parametrize("task", ["multiclass", "segmentation", None])
def test_layer_decay_slows_the_lower_layers_of_any_model(task):
    model = small(task) if task else torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(4)))
    rates = list(rates_by_name(model, boost=1, layer_decay=0.5).values())
    assert rates == sorted(rates) and rates[0] <= 0.125 and rates[-1] == 1
    with pytest.raises(kit.UserError, match="layer_decay=75"):
        kit.adamw(model, 1.0, layer_decay=75)
