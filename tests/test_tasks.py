import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from torch.nn import functional

from kitlib import Config, UserError
from kitlib.data import rle
from kitlib.data.image_table import ImageTable
from kitlib.data.schema import Schema
from kitlib.tasks.kinds import fit_task, make_task
from kitlib.tasks.task import oof_table


def task_for(kind, classes, targets=None, *, own=None, separator=None, columns=None, rows=None, **settings):
    """A task fitted on `targets`, after the trip through JSON that a run makes."""
    if targets is not None:
        targets = np.asarray(targets, np.int64 if kind in ("binary", "multiclass") else np.float32)
    count = 1 if targets is None else len(targets)
    schema = Schema(kind, "id", ["label"], list(classes), separator)
    schema.ordered, schema.literal = settings.pop("ordered", True), settings.pop("literal", False)
    data = ImageTable(pd.DataFrame({"id": list(map(str, range(count))), **(columns or {})}), None, schema, targets)
    config = Config(task=kind, **settings)
    fitted = json.loads(json.dumps(fit_task(data, np.arange(count) if rows is None else rows, config)))
    return make_task(schema, config, fitted, own)


def score(task, outputs, targets, groups=None):
    outputs, targets = torch.as_tensor(outputs), np.asarray(targets)
    return task.score(task.record(outputs, torch.as_tensor(targets)).numpy(), targets, groups)


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


def test_each_task_has_its_outputs_and_default_metric():
    tasks = [
        task_for("binary", "ab", [0, 1]),
        task_for("multiclass", "abc", [0, 1]),
        task_for("multilabel", "ab", [[0, 1]]),
        task_for("regression", "a", [[1]]),
        task_for("segmentation", "abcd"),
    ]
    assert [(task.outputs, task.metric_name, task.higher_is_better) for task in tasks] == [
        (1, "auc", True),
        (3, "accuracy", True),
        (2, "auc", True),
        (1, "rmse", False),
        (4, "dice", True),
    ]


def test_a_setting_that_does_not_suit_the_task_is_refused():
    with pytest.raises(UserError, match=r"(?s)'dice' cannot score a binary.*auc"):
        task_for("binary", "ab", [0, 1], metric="dice")
    with pytest.raises(UserError, match="balance"):
        task_for("regression", "a", [[1]], balance="weights")


def test_losses_equal_torchs_own_with_label_smoothing(rng):
    logits, labels = torch.randn(6, 3), torch.tensor([0, 1, 2, 2, 1, 0])
    task = task_for("multiclass", "abc", labels, label_smoothing=0.1)
    expected = functional.cross_entropy(logits, labels, label_smoothing=0.1).item()
    assert task.loss(logits, labels) == pytest.approx(expected)
    assert task.loss(logits, functional.one_hot(labels).float()) == pytest.approx(expected)
    task = task_for("binary", "ab", labels % 2, label_smoothing=0.1)
    expected = functional.binary_cross_entropy_with_logits(logits[:, 0], labels % 2 * 0.9 + 0.05).item()
    assert task.loss(logits[:, :1], labels % 2) == task.loss(logits[:, 0], labels % 2) == pytest.approx(expected)


def test_half_precision_outputs_give_an_fp32_loss_and_record():
    task, logits = task_for("binary", "ab", [0, 1]), torch.tensor([[6e4], [6e4]]).half()
    assert task.loss(logits, torch.tensor([0, 0])) == 6e4
    assert task.record(logits, torch.tensor([0, 0])).dtype == torch.float32


def test_padding_rows_add_nothing_to_the_loss_or_its_gradient(rng):
    task, labels = task_for("multiclass", "abc", [0, 1, 2]), torch.tensor([0, 1, 2, 0])
    logits = torch.randn(4, 3, requires_grad=True)
    expected = task.loss(logits[:3], labels[:3]).item()
    (loss := task.step_loss(logits, labels, torch.tensor([1.0, 1, 1, 0]))).backward()
    assert loss.item() == pytest.approx(expected) and not logits.grad[3].any()
    assert task.step_loss(logits, labels, torch.zeros(4)) == 0


def test_outputs_of_the_wrong_width_size_or_kind_are_refused():
    with pytest.raises(UserError, match=r"(?s)\(4, 2\).*task.outputs"):
        task_for("binary", "ab", [0, 1]).loss(torch.zeros(4, 2), torch.zeros(4))
    task, masks = task_for("segmentation", "a"), torch.zeros(4, 1, 8, 8)
    with pytest.raises(UserError, match=r"(?s)\(2, 2\).*\(8, 8\).*interpolate"):
        task.loss(torch.zeros(4, 1, 2, 2), masks)
    with pytest.raises(UserError, match=r"(?s)dict.*forward"):  # as torchvision's segmentation models return
        task.loss({"out": masks}, masks)


@pytest.mark.parametrize(
    ("kind", "classes", "targets"),
    [("binary", "ab", [0] * 9 + [1]), ("multiclass", "abc", [0] * 9 + [2]), ("multilabel", "a", [[0]] * 9 + [[1]])],
)
def test_a_rare_class_weighs_as_much_as_a_common_one(kind, classes, targets):
    task = task_for(kind, classes, targets, balance="weights")
    losses = task.losses(torch.zeros(10, task.outputs), torch.tensor(targets)).numpy()
    assert losses[:9].sum() == pytest.approx(losses[9], rel=1e-5)
    assert losses.mean() == pytest.approx(math.log(max(task.outputs, 2)), rel=1e-5)
    assert task.sampling_weights(np.array(targets)) is None
    chances = task_for(kind, classes, targets, balance="sampling").sampling_weights(np.array(targets))
    assert chances[:9].sum() == pytest.approx(chances[9])


@pytest.mark.parametrize(
    ("kind", "classes", "logits", "targets"),
    [
        ("binary", "ab", [[50.0], [60], [70], [80]], [0, 0, 1, 1]),
        ("multilabel", "a", [[50.0], [60], [70], [80]], [[0], [0], [1], [1]]),
        ("multiclass", "abc", [[0.0, 50, 0], [0, 60, 0], [0, 70, 0], [0, 80, 0]], [0, 0, 1, 1]),
    ],
)
def test_auc_keeps_the_order_where_probabilities_saturate(kind, classes, logits, targets):
    task = task_for(kind, classes, targets, metric="auc")
    assert score(task, logits, targets) == score(task, logits, targets, np.array([7, 7, 3, 3])) == 1


def test_auc_leaves_out_an_absent_class_and_is_nan_without_any():
    task = task_for("multilabel", "ab", [[0, 1]])
    assert score(task, [[1.0, 1], [2, 2], [3, 3]], [[0, 0], [1, 0], [0, 0]]) == 0.5
    assert math.isnan(score(task, [[1.0, 1], [2, 2]], [[0, 0], [0, 0]]))
    assert math.isnan(score(task, [[math.nan, 1], [2, 2]], [[0, 0], [1, 0]]))


def test_named_metrics_equal_scikit_learns(rng):
    truth = rng.integers(0, 4, 200)
    logits = torch.randn(200, 4) + 1.5 * functional.one_hot(torch.tensor(truth))
    chosen, chances = logits.argmax(1), logits.double().softmax(1)
    marks, yes, odds = np.eye(4)[truth], truth == 0, logits[:, 0].double()
    cases = {
        "multiclass": {
            "accuracy": sk.accuracy_score(truth, chosen),
            "f1": sk.f1_score(truth, chosen, average="macro"),
            "kappa": sk.cohen_kappa_score(truth, chosen, weights="quadratic"),
            "log_loss": sk.log_loss(truth, chances),
            "auc": sk.roc_auc_score(truth, chances, multi_class="ovr"),
        },
        "binary": {
            "accuracy": sk.accuracy_score(yes, odds > 0),
            "f1": sk.f1_score(yes, odds > 0),
            "kappa": sk.cohen_kappa_score(yes, odds > 0),
            "log_loss": sk.log_loss(yes, odds.sigmoid()),
            "auc": sk.roc_auc_score(yes, odds),
            "rmse": sk.root_mean_squared_error(yes, odds.sigmoid()),
        },
        "multilabel": {
            "auc": sk.roc_auc_score(marks, logits),
            "f1": sk.f1_score(marks, logits > 0, average="macro"),
            "accuracy": (marks == (logits > 0).numpy()).mean(),
            "log_loss": functional.binary_cross_entropy_with_logits(logits, torch.tensor(marks).float()).item(),
            "rmse": sk.root_mean_squared_error(marks, logits.sigmoid()),
        },
    }
    given = {"multiclass": (logits, truth), "binary": (logits[:, :1], yes * 1), "multilabel": (logits, marks)}
    for kind, expected in cases.items():
        outputs, targets = given[kind]
        for name, value in expected.items():
            task = task_for(kind, "ab" if kind == "binary" else "abcd", targets * 0, metric=name)
            assert score(task, outputs, targets) == pytest.approx(value, rel=1e-5), (kind, name)


def test_log_loss_takes_soft_labels_as_they_are():
    logits, votes = torch.tensor([[2.0, -1], [0.5, 3]]), torch.tensor([[0.6, 0.4], [0.1, 0.9]])
    expected = functional.binary_cross_entropy_with_logits(logits, votes).item()
    assert score(task_for("multilabel", "ab", votes, metric="log_loss"), logits, votes) == pytest.approx(expected)


def test_kappa_keeps_the_distance_across_a_grade_that_is_absent():
    task, truth, chosen = task_for("multiclass", "01234", [0], metric="kappa"), [0, 1, 4, 4], [0, 1, 4, 1]
    expected = sk.cohen_kappa_score(truth, chosen, labels=range(5), weights="quadratic")
    assert score(task, np.eye(5)[chosen], truth) == pytest.approx(expected)


def test_regression_is_standardised_by_the_training_rows_and_reported_in_its_own_units():
    task = task_for("regression", "y", [[1000], [3000], [9e9]], rows=np.array([0, 1]))
    outputs, targets = torch.tensor([[-1.0], [0.5]]), torch.tensor([[1000.0], [3000]])
    assert task.losses(outputs, targets).tolist() == [0, 0.25]
    assert score(task, outputs, targets) == pytest.approx(500 / 2**0.5)
    table = oof_table(task, task.record(outputs, targets).numpy(), targets.numpy())
    assert table.to_dict("list") == {"target": [1000, 3000], "prediction": [1000, 2500]}
    assert task_for("regression", "y", [[5], [5]]).loss(torch.zeros(1, 1), torch.tensor([[5.0]])) == 0


def test_regression_is_rounded_into_range_for_kappa():
    truth = np.arange(5.0)[:, None]
    task = task_for("regression", "y", truth, metric="kappa")
    assert task.score(np.array([[-3], [1.4], [1.6], [3.2], [9]]), truth) == 1


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20), st.integers(0, 99))
def test_a_groups_probabilities_are_averaged_before_the_recipes_metric_sees_them(groups, seed):
    seen, groups = [], np.array(groups)
    logits = torch.tensor(np.random.default_rng(seed).normal(0, 3, (len(groups), 3)))
    task = task_for("multiclass", "abc", [0], own=lambda *given: seen.extend(given) or 0)
    score(task, logits, groups % 3, groups)
    assert seen[0].tolist() == (np.unique(groups) % 3).tolist()
    np.testing.assert_allclose(seen[1], pd.DataFrame(logits.softmax(1).numpy()).groupby(groups).mean(), atol=1e-5)


def test_the_recipes_metric_gives_its_name_and_direction():
    def brier(targets, predictions):
        return ((targets - predictions) ** 2).mean()

    brier.higher_is_better = False
    task = task_for("binary", "ab", [0, 1], own=brier)
    assert (task.metric_name, task.higher_is_better, score(task, [[0.0], [0.0]], [0, 1])) == ("brier", False, 0.25)


def test_thousands_of_classes_keep_small_records_and_still_average_by_product():
    task, logits = task_for("multiclass", [f"c{n}" for n in range(5270)], [0]), torch.zeros(3, 5270)
    logits[0, 5269], logits[0, 7], logits[1, 9], logits[1, 7], logits[2, 3] = 20, 19.9, 20, 19.9, 20
    truth = np.array([7, 7, 3])
    records = task.record(logits, torch.tensor(truth)).numpy()
    assert records.shape == (3, 10)
    assert task.score(records, truth) == pytest.approx(1 / 3)
    assert task.score(records, truth, np.array([0, 0, 1])) == 1
    assert oof_table(task, records, truth).prediction.tolist() == ["c5269", "c9", "c3"]
    assert list(task.table(task.predictions(logits).numpy())) == ["prediction", "confidence"]


def test_out_of_fold_rows_name_the_classes():
    table = oof_table(task_for("binary", ["cat", "dog"], [0, 1]), np.array([[0.0], [99]]), np.array([1, 1]))
    assert table.to_dict("list") == {"target": ["dog", "dog"], "prediction": ["cat", "dog"], "prob_dog": [0.5, 1]}
    task = task_for("multilabel", ["rust", "scab"], [[1, 1]], separator=" ")
    table = oof_table(task, np.array([[1.0, 1], [-2, -1]]), np.array([[1, 1], [1, 0]]))
    assert table.target.tolist() == ["rust scab", "rust"]
    assert table.prediction.tolist() == ["rust scab", "scab"]  # no training image was without a label


def test_metadata_is_fitted_on_the_training_rows_alone():
    def encoded(age, site):
        columns = {"age": ["20", "40", "", age], "site": ["arm", "leg", "", site]}
        task = task_for("binary", "ab", [0, 1, 0, 1], columns=columns, rows=np.arange(3), meta=["age", "site"])
        values = task.meta(pd.DataFrame(columns))
        assert values.shape == (4, task.meta_features) and np.isfinite(values).all()
        return values[:3]

    np.testing.assert_array_equal(encoded("30", "arm"), encoded("9000", "unseen"))


def test_dice_is_per_image_and_class_and_empty_against_empty_is_one():
    truth, logits = torch.zeros(1, 4, 4, 4, dtype=torch.uint8), torch.full((1, 4, 4, 4), -9.0)
    truth[0, 0, :2] = truth[0, 1] = 1
    logits[0, 0, 1:3] = logits[0, 2, 0, 0] = 9
    task = task_for("segmentation", "abcd")
    records = task.record(logits, truth).numpy()
    assert records[0] == pytest.approx([0.5, 0, 0, 1], abs=1e-6)
    assert task.score(records, None) == pytest.approx(0.375)
    assert task.loss(truth * 40.0 - 20, truth) < 1e-5 < 1 < task.loss(logits, truth)
    own = task_for("segmentation", "abcd", own=lambda truth, chances: (truth == (chances > 0.5)).mean())
    assert own.record(logits, truth).tolist() == [[0.5, 0, 15 / 16, 1]]


def test_masks_are_encoded_at_the_size_asked_for():
    chances = np.zeros((2, 1, 8, 8), np.float32)
    chances[0, 0, :4, 6:] = 1
    table = task_for("segmentation", ["Fish"]).table(chances, [(16, 24), (350, 525)])
    expected = np.zeros((16, 24))
    expected[:8, 18:] = 1
    assert (rle.decode(table.rle_Fish[0], (16, 24)) != expected).sum() <= 1  # the corner is rounded
    assert table.rle_Fish[1] == ""
