"""Soft labels, several heads and partly missing labels: how they are read, trained on and tabulated."""

import json
import re
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from runs import PLAIN_MODEL, settings
from sklearn import metrics as sk
from torch.nn import functional

import kitlib as kit
from kitlib import UserError
from kitlib.data import reader as inspect
from kitlib.data.folds import Splitter
from kitlib.data.schema import Schema
from kitlib.tasks.kinds import fit_task, make_task
from kitlib.tasks.task import oof_table
from kitlib.training.experiment import read_data

NAN = np.nan
SHADES = ["dark", "grey", "light"]


def lay(root, sample, /, **columns):
    """A picture for each row, whose shade follows its number."""
    table = pd.DataFrame(columns)
    if "id" not in table:
        table.insert(0, "id", [f"{root.name[-1]}{at}" for at in range(len(table))])
    (root / "train").mkdir(parents=True)
    for at, name in enumerate(table["id"]):
        Image.new("L", (8, 8), at % 3 * 100 + at % 7).save(root / "train" / f"{name}.png")
    table.to_csv(root / "train.csv", index=False)
    if sample:
        (root / "sample_submission.csv").write_text(sample.replace(";", "\n"), encoding="utf-8")
    return root


@pytest.fixture
def new(tmp_path):
    folders = (tmp_path / letter for letter in "abcdefghijkl")
    return lambda sample=None, **columns: lay(next(folders), sample, **columns)


def task_of(data, **given):
    config = kit.Config(task=data.schema.task, **given)
    return make_task(data.schema, config, json.loads(json.dumps(fit_task(data, np.arange(len(data)), config))))


def with_plain_labels(root, task, targets, **given):
    """As a run of 0.1.0 reads it."""
    stored = Schema(task, "id", targets, plain_labels=True)
    return read_data(kit.Config(data=root, task=task, target=targets, **given), stored)


# Soft labels


def test_a_column_of_probabilities_is_a_soft_binary_target(new):
    chances = [0.1, 0.35, 0.8, 0.95]
    root = new(y=chances)
    data = kit.read(root, task="binary")
    assert data.schema.classes == ["0", "1"] and data.targets == pytest.approx(chances)
    with pytest.raises(UserError, match='task="regression" or task="binary"'):
        kit.read(root)

    task, logits = task_of(data, balance="sampling"), torch.tensor([[-1.0], [1], [0], [2]])
    expected = functional.binary_cross_entropy_with_logits(logits[:, 0], torch.tensor(chances))
    assert task.loss(logits, torch.tensor(data.targets)) == pytest.approx(expected.item())
    assert task.score(logits.numpy(), data.targets) == 0.75
    assert task.sampling_weights(data.targets).tolist() == [0.5] * 4
    assert list(oof_table(task, logits.numpy(), data.targets)) == ["target", "true_1", "prediction", "prob_1"]


def test_shares_and_votes_are_soft_classes(new):
    names, shares = ["p", "q", "r"], [[0.5, 0.25, 0.25], [0, 1, 0], [0.2, 0, 0.8]]
    root = new(**dict(zip(names, np.transpose(shares), strict=True)))
    votes = {"p": [2, 0, 1], "q": [1, 3, 0], "r": [1, 0, 4]}
    for data in (
        kit.read(root, target=names),
        kit.read(new(**votes), target=names, task="multiclass"),
    ):
        assert data.schema.task == "multiclass"
        np.testing.assert_allclose(data.targets, shares, rtol=1e-6)
    assert inspect.summarise(data)["classes"] == {"p": 1, "q": 1, "r": 1}

    task, logits = task_of(data, metric="log_loss"), torch.eye(3)
    expected = functional.cross_entropy(logits, torch.tensor(shares)).item()
    assert task.loss(logits, torch.tensor(data.targets)) == pytest.approx(expected)
    assert task.score(logits.numpy(), data.targets) == pytest.approx(expected)
    assert task_of(data, balance="weights").fitted["weights"] == pytest.approx([1, 1 / 1.25, 1 / 1.05])
    with pytest.raises(UserError, match="multilabel"):
        kit.read(new(p=[1, 1], q=[0, 1]), target=["p", "q"], task="multiclass")


def test_pseudo_labels_stand_beside_hard_ones(new):
    two, three = new(y=["cat", "dog"]), new(y=SHADES)
    for extra in new(y=[0.2, 0.7, 0.9]), new(y=["cat", "dog", "dog"], prob_dog=[0.2, 0.7, 0.9]):
        data = kit.read(two, external=extra)
        assert data.schema.classes == ["cat", "dog"] and data.targets == pytest.approx([0, 1, 0.2, 0.7, 0.9])
    numbered, soft = new(y=[0, 1]), new(y=[0.2, 0.7])
    assert len(with_plain_labels(numbered, "multiclass", ["y"], external=soft).schema.classes) == 4
    assert kit.read(numbered, external=soft).schema.task == "binary"

    data = kit.read(three, external=new(light=[0.5], dark=[0.125], grey=[0.375]))
    assert data.targets.tolist() == [*np.eye(3).tolist(), [0.125, 0.375, 0.5]]
    with pytest.raises(UserError, match="prob_dark"):
        kit.read(three, external=soft)
    with pytest.raises(UserError, match="its share"):
        kit.read(three, external=new(light=[0.5], dark=[0.5], grey=[0.5]))

    tags = kit.read(new(y=["a|b", "a"]), external=new(prob_a=[0.25], prob_b=[0.75]))
    columns = kit.read(new(a=[1, 1], b=[1, 0]), target=["a", "b"], external=new(prob_a=[0.25], prob_b=[0.75]))
    assert tags.targets.tolist() == columns.targets.tolist() == [[1, 1], [1, 0], [0.25, 0.75]]


# Several heads


def test_columns_of_classes_are_heads(new):
    root = new(root=[0, 5, 2, 2, 0, 5], side=["L", "R", "L", "", "R", "L"])
    data = kit.read(root, target=["root", "side"])
    assert (data.schema.task, data.schema.heads) == ("multihead", [["0", "2", "5"], ["L", "R"]])
    assert data.targets.tolist() == [[0, 0], [2, 1], [1, 0], [1, -1], [0, 1], [2, 0]]
    assert inspect.summarise(data)["classes"] == {"root_0": 2, "root_2": 2, "root_5": 2, "side_L": 3, "side_R": 2}

    task, targets = task_of(data, label_smoothing=0.1), torch.tensor(data.targets)
    parts = torch.randn(6, 5, generator=torch.Generator().manual_seed(0)).split([3, 2], dim=1)
    each = [
        functional.cross_entropy(part, truth, reduction="none", ignore_index=-1, label_smoothing=0.1)
        for part, truth in zip(parts, targets.T, strict=True)
    ]
    expected = sum(each) / (targets >= 0).sum(1)
    for outputs in torch.cat(parts, dim=1), parts, {"side": parts[1], "root": parts[0]}:
        torch.testing.assert_close(task.losses(outputs, targets), expected)
        torch.testing.assert_close(task.losses(outputs, task.soft(targets)), expected)
    with pytest.raises(UserError, match="multihead task needs"):
        task.losses(parts[::-1], targets)

    records = task.soft(targets).numpy() * 9
    records[0, 3:] = 0, 9
    assert task.score(records, data.targets) == pytest.approx((1 + 4 / 5) / 2)
    table = oof_table(task, records, data.targets)
    assert list(table)[:5] == ["target_root", "target_side", "prediction_root", "prediction_side", "prob_root_0"]
    assert table.prediction_root.tolist() == list("052205") and table.target_side.isna().sum() == 1


# Partly missing labels


def test_blanks_and_minus_ones_are_left_out(new):
    root = new(p=[1, NAN, 0, -1, NAN, 1], q=[NAN, 1, 0, 1, NAN, 0])
    data = kit.read(root, target=["p", "q"])
    np.testing.assert_equal(data.targets.T, [[1, NAN, 0, NAN, NAN, 1], [NAN, 1, 0, 1, NAN, 0]])
    assert re.search(r"5 of 12 target cells are blank or -1.*fillna\(0\)", data.problems[0])
    assert len(kit.read(root, target=["p", "q"], missing="skip")) == 5
    with pytest.raises(UserError):
        with_plain_labels(root, "multilabel", ["p", "q"])

    task, targets = task_of(data, balance="weights"), torch.tensor(data.targets)
    logits = torch.linspace(-1, 2, 12).reshape(6, 2).requires_grad_()
    task.loss(logits, targets).backward()
    assert torch.equal(logits.grad == 0, targets.isnan()) and logits.grad.isfinite().all()
    assert task.fitted["weights"] == [[1.5, 1], [0.75, 1]]
    areas = [sk.roc_auc_score([1, 0, 1], [0, 2, 5]), sk.roc_auc_score([1, 0, 1, 0], [1, 2, 3, 5])]
    assert task.score(logits.detach().numpy(), data.targets) == pytest.approx(np.mean(areas))
    with pytest.raises(UserError, match="nothing to learn"):
        kit.read(new(p=[1, NAN], q=[NAN, 1]), target=["p", "q"])


def test_sampling_never_draws_a_row_of_which_nothing_is_known(new):
    labels, heads = {"p": [1, 1, 0, NAN], "q": [NAN, 0, 0, NAN]}, {"p": [*"xxy", ""], "q": ["", *"uv", ""]}
    for columns, expected in (labels, [0.5, 0.5, 1, 0]), (heads, [0.5, 1, 1, 0]):
        data = kit.read(new(**columns), target=["p", "q"])
        assert task_of(data, balance="sampling").sampling_weights(data.targets).tolist() == expected


def test_a_regression_leaves_out_blanks_and_a_minus_one_that_is_no_value(new):
    data = kit.read(new(p=[1.5, -1, 3.5, 2.5], q=[NAN, 10, 30, 20]), target=["p", "q"])
    task, targets = task_of(data), torch.tensor(data.targets)
    assert task.fitted["mean"] == [2.5, 20]
    assert task.losses(torch.zeros(4, 2), targets).tolist() == pytest.approx([1.5, 1.5, 1.5, 0])
    assert task.score(np.nan_to_num(data.targets, nan=99) + 1, data.targets) == pytest.approx(1)
    assert task.score(np.array([[1.5, 10]] * 2), data.targets[:2], np.zeros(2)) == 0
    assert set(Splitter(data).assign(2, 0)) == {0, 1}
    for p in [1.5, -1, -2], [-1, 0, 3]:
        assert kit.read(new(p=p, q=[1, 2, 3]), target=["p", "q"], task="regression").targets[:, 0].tolist() == p


# Names, columns and boxes


def test_labels_that_differ_in_unicode_form_are_one_class(new):
    one, two = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
    root = new(y=[two, one, "tea"])
    assert (kit.read(root).schema.classes, kit.read(root).targets.tolist()) == ([two, "tea"], [0, 0, 1])
    for sample in f"id,{one},tea;x,0,0", f"id,y;x,{one}":
        assert kit.read(new(sample, y=[two, one, "tea"])).schema.classes == [one, "tea"]
    assert kit.read(new(y=[f"{one}|tea", two])).schema.classes == [one, "tea"]


def test_boxes_are_refused_and_several_columns_of_whole_numbers_are_a_question(new):
    root = new(label=list("ppqp"), bbox=["[1, 2, 3, 4]"] * 4, a=[0, 1, 2, 2], b=[2, 0, 1, 1])
    with pytest.raises(UserError, match="object detection"):
        kit.read(root)
    with pytest.raises(UserError, match='task="multihead" or task="regression"'):
        kit.read(root, target=["a", "b"])
    assert kit.read(root, target="label").schema.task == "binary"


# Whole runs

ROWS = np.arange(36)
WHOLE = {
    "soft binary": {"soft": np.array([0.1, 0.2, 0.9])[ROWS % 3]},
    "shares": {name: np.where(at == ROWS % 3, 0.8, 0.1) for at, name in enumerate(SHADES)},
    "heads": {"shade": np.array(SHADES)[ROWS % 3], "lit": np.where(ROWS % 5, ROWS % 3 // 2, -1)},
    "gaps": {"dark": np.where(ROWS % 5, ROWS % 3 == 0, NAN), "lit": np.where(ROWS % 4, ROWS % 3 // 2, -1)},
}


@pytest.mark.slow
@pytest.mark.parametrize("columns", WHOLE.values(), ids=WHOLE)
def test_each_is_learned_with_mixup_and_plotted(new, tmp_path, monkeypatch, columns):
    methods = {"mixup": 0.2, "balance": "weights", "epochs": 8, "folds": 1, "target": list(columns)}
    config = settings(new(**columns), tmp_path / "run", PLAIN_MODEL + "augment = None", **methods)
    run = kit.train(config)
    assert run.status["score"] > 0.95
    for plot, given in (kit.plots.samples, config), (kit.plots.balance, config), (kit.plots.mistakes, run):
        plot(given)
    monkeypatch.setattr("kitlib.training.oof.NARROW", 0)
    monkeypatch.setattr("kitlib.training.oof.MOST_CELLS", 0)
    wide = kit.train(settings(config.data, tmp_path / "wide", PLAIN_MODEL + "augment = None", **methods))
    assert (wide.folder / "oof.ckpt").exists()
    pd.testing.assert_frame_equal(wide.oof, run.oof, rtol=1e-5, check_dtype=False)
