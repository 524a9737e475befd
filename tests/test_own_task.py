"""A recipe's subclass of kit.Task."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from runs import PLAIN_MODEL, command, flags, results, settings
from test_label_kinds import ROWS, SHADES, lay
from torch.nn import functional

import kitlib as kit
from kitlib import UserError
from kitlib.data.tables import Sample
from kitlib.host.local import Host
from kitlib.tasks.submission import as_submitted
from kitlib.tasks.task import oof_table
from kitlib.training.experiment import Experiment
from kitlib.training.recipe import Recipe
from kitlib.training.run import Run

PAGE = (Path(__file__).parent.parent / "docs" / "recipes.md").read_text()
EXAMPLES = dict(re.findall(r"^### (.*?)\n.*?^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
LOGITS, TARGETS = torch.tensor([[2.0, 0, 1], [0, 3, 0], [1, 1, 0], [0, 0, 0]]), torch.tensor([0, 1, 2, 0])
ENTROPY = functional.cross_entropy(LOGITS, TARGETS, reduction="none")


@pytest.fixture(scope="module")
def shades(tmp_path_factory):
    points = [f"{at % 3 * 2};{at % 3 / 2}" for at in ROWS]
    return lay(tmp_path_factory.mktemp("shades"), None, label=np.array(SHADES)[ROWS % 3], grade=ROWS % 3, point=points)


def recipe(body):
    return "import kitlib as kit, numpy as np, torch\nclass Mine(kit.Task):\n    " + body.replace("\n", "\n    ")


@pytest.fixture
def experiment(shades):
    return lambda body, **given: Experiment(kit.Config(data=shades, folds=2, **given), Recipe(recipe(body)), Host())


@pytest.fixture
def task(experiment):
    return lambda body, **given: experiment(body, **given).task(0)


@pytest.mark.parametrize(
    "body",
    [
        "def losses(self, outputs, targets): return 2 * super().losses(outputs, targets)",
        "def loss(self, outputs, targets): return 2 * super().loss(outputs, targets)",
        "def loss(self, outputs, targets): return 2 * self.losses(outputs, targets)",
        "def losses(self, o, t): return -6 * o.log_softmax(1) * self.soft(t)",
    ],
)
def test_either_loss_counts_in_training_and_in_validation_and_leaves_out_padding(task, body):
    own = task(body)
    assert own.step_loss(LOGITS, TARGETS, torch.tensor([1.0, 1, 1, 0])) == pytest.approx(2 * ENTROPY[:3].mean().item())
    losses = own.validation_losses(LOGITS, TARGETS)
    assert losses.shape == (4,) and losses.mean() == pytest.approx(2 * ENTROPY.mean().item())
    assert (own.name, own.classes, own.outputs, own.metric_name) == ("multiclass", SHADES, 3, "accuracy")


def test_a_loss_knows_whether_it_trains(task):
    own = task("def losses(self, outputs, targets): return super().losses(outputs, targets) * self.training")
    assert own.validation_losses(LOGITS, TARGETS).sum() == 0 < own.step_loss(LOGITS, TARGETS)


@pytest.mark.parametrize(
    "body", ["outputs = 6", "def outputs(self): return 6", "@property\ndef outputs(self): return 6"]
)
def test_the_number_of_outputs_however_it_is_written(task, body):
    assert task(body).outputs == 6


def test_own_predictions_are_what_is_scored_and_tabulated(task):
    turned = "def predictions(self, outputs): return super().predictions(outputs['logits']).roll(1, 1)"
    error = "\nhigher_is_better = False\ndef metric(self, t, p): return 1 - super().metric(t, p)"
    answer = "\ndef answers(self, p): return super().answers(p)['prediction'].str.upper()"
    for body, score, said in (turned, 0, "grey"), (turned + error, 1, "grey"), (turned + answer, 0, "GREY"):
        own = task(body)
        records = own.record({"logits": LOGITS[:2]}, TARGETS[:2]).numpy()
        assert (own.score(records, TARGETS[:2].numpy()), own.higher_is_better) == (score, not score)
        assert oof_table(own, records, TARGETS[:2].numpy()).loc[0, ["target", "prediction"]].tolist() == ["dark", said]


def test_an_own_loss_of_a_regression_is_in_the_targets_units(task):
    given, outputs, targets = {"target": "grade", "task": "regression"}, torch.tensor([[3.0]]), torch.tensor([[2.0]])
    plain, error = task("pass", **given), "def losses(self, o, t): return o - t\n"
    value = plain.predictions(outputs).item()
    assert value == pytest.approx(1 + 3 * (2 / 3) ** 0.5)
    for body, expected in (
        (error, value - 2),
        (error + "def loss(self, o, t): return self.losses(o, t) + super().loss(o, t)", 2 * (value - 2)),
        ("def losses(self, o, t): return super().losses(o, t)", plain.step_loss(outputs, targets).item()),
        (error + "def predictions(self, o): return super().predictions(o)", 1),
    ):
        own = task(body, **given)
        assert own.step_loss(outputs, targets).item() == pytest.approx(expected)
        assert own.validation_losses(outputs, targets).item() == pytest.approx(expected)
        assert own.predictions(outputs).item() == (3 if "predictions" in body else value)


def test_own_answers_fill_the_sample_by_name(experiment):
    def submitted(answers, **sample):
        own = experiment(f"def answers(self, p): return {answers}")
        task, table = own.task(0), own.task(0).table(np.eye(3, dtype=np.float32)[1:])
        table = task.answered(pd.concat([pd.Series(["a", "b"], name="id"), table], axis=1))
        cells = pd.DataFrame({"id": ["b", "a"], **sample})
        return as_submitted(task, own.data.schema, table, Sample("sample.csv", cells)).to_numpy().tolist()

    assert submitted("p.argmax(1)", label="dark") == [["b", 2], ["a", 1]]
    assert submitted("{'x': p[:, 1], 'y': ['u', 'v']}", y="", x="0") == [["b", "v", 0], ["a", "u", 1]]
    with pytest.raises(UserError, match=r"sample.csv.*z.*x, y"):
        submitted("{'x': p[:, 1], 'y': p[:, 2]}", x="0", z="0")


@pytest.mark.parametrize(
    ("returned", "given", "kind", "classes"),
    [
        ("table.grade > 0", {}, "binary", ["0", "1"]),
        ("table.grade * 2", {}, "multiclass", list("01234")),
        ("table.grade", {"task": "regression"}, "regression", ["0"]),
        ("table.grade / 2", {"task": "binary"}, "binary", ["0", "1"]),
        ("table.grade.to_numpy()[:, None] > [0, 1]", {}, "multilabel", ["0", "1"]),
        ("np.full((len(table), 2, 2), 0.5)", {}, "regression", list("0123")),
        ("table[['grade']].assign(b=table.grade // 2)", {"task": "multihead"}, "multihead", None),
        ("2 - super().targets(table)", {}, "multiclass", SHADES),
    ],
)
def test_own_targets_tell_the_task(experiment, returned, given, kind, classes):
    own = experiment(f"def targets(self, table): return {returned}", **given)
    schema = own.data.schema
    assert (schema.task, schema.classes) == (kind, classes or ["grade_0", "grade_1", "grade_2", "b_0", "b_1"])
    targets = torch.tensor(own.data.targets)
    assert own.task(0).loss(torch.zeros(len(targets), own.task(0).outputs), targets).isfinite()
    assert kind in own.describe() and json.dumps(own.identity())


def test_own_targets_see_the_settings_and_a_code_as_it_is_written(tmp_path):
    data = lay(tmp_path / "data", None, code=np.array(["001", "01", "1"])[ROWS % 3])
    body = "def targets(self, table): return table[self.config.extra['column']] == '001'"
    run = kit.train(settings(data, tmp_path / "run", PLAIN_MODEL + recipe(body), epochs=1, extra={"column": "code"}))
    assert run.oof.target.tolist() == (ROWS % 3 == 0).astype(int).tolist()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def prediction(self, outputs): pass", "Name it 'predictions'"),
        ("def compute_loss(self, outputs, targets): pass", "Name it 'losses'"),
        ("def predict(self, outputs): pass", "Name it 'predictions'"),
        ("num_outputs = 3", "Name it 'outputs'"),
        ("def table(self, split): pass", "cannot be defined"),
        ("smoothing = 0.1", "cannot be defined"),
        ("higher_is_better = False", "cannot be defined"),
        ("head = torch.nn.Linear(2, 2)", "neither trains nor saves"),
        ("def losses(self, outputs, targets): return outputs.mean()", "loss for each image"),
        ("def predictions(self, outputs): return outputs", "probabilities"),
        ("def predictions(self, outputs): return outputs[:, :2]", "metric and answers too"),
        ("def answers(self, predictions): return ['dark']", "row for each image"),
        ("def targets(self, table): return table.point", "do not fit the table"),
        ("def targets(self, table): return table.grade[1:]", "do not fit the table"),
        ("def targets(self, table): return table.grade.sort_values()", "do not fit the table"),
        ("def targets(self, table): return table.grade - 1", "from 0"),
        ("def targets(self, table): return table.grade.where(table.grade > 0)", "do not fit the table"),
    ],
)
def test_what_would_pass_unnoticed_is_refused(task, body, message):
    with pytest.raises(UserError, match=message):
        own = task(body)
        own.step_loss(LOGITS, TARGETS)
        oof_table(own, own.record(LOGITS, TARGETS).numpy(), TARGETS.numpy())


def test_a_helper_may_have_a_name_like_a_method_and_a_tuple_needs_a_task(task):
    own = task("def my_loss(self, o): return o[:, 0]\ndef losses(self, o, t): return self.my_loss(o[0])")
    assert own.step_loss((LOGITS, None), TARGETS) == 0.75
    with pytest.raises(UserError, match=r"(?s)tuple.*predictions"):
        own.record((LOGITS, None), TARGETS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("title", "given", "least"),
    [
        ("Focal loss", {"mixup": 0.2}, 0.9),
        ("Ordinal regression", {"target": "grade", "task": "regression", "metric": "kappa", "mixup": 0.2}, 0.9),
        ("An auxiliary output", {}, 0.9),
        ("Your own targets", {"metric": "r2"}, 0.8),
    ],
)
def test_the_manuals_examples_learn(shades, tmp_path, title, given, least):
    text = "augment = None\n" + PLAIN_MODEL + EXAMPLES[title]
    run = kit.train(settings(shades, tmp_path / "run", text, epochs=12, folds=1, **given))
    assert run.status["score"] > least
    assert len(kit.predict(run, shades / "train", tmp_path / "out.csv")) == len(ROWS)
    kit.plots.mistakes(run)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pandas.errors.PerformanceWarning")
def test_embeddings_go_through_the_doctor_a_pause_and_prediction(digits, tmp_path, monkeypatch):
    monkeypatch.setattr("kitlib.training.doctor.UNIT", 0.05)
    text = EXAMPLES["ArcFace embeddings"]
    whole = settings(digits, tmp_path / "whole", text, folds=1)
    kit.doctor(whole)
    kit.train(whole)
    assert kit.train(settings(digits, tmp_path / "cut", text, folds=1, session_steps=7)).state == "paused"
    run = kit.resume(tmp_path / "cut")
    assert results(tmp_path / "cut") == results(tmp_path / "whole")
    assert len(pd.read_csv(run.folder / "submission.csv").label[0].split()) == 128

    raw = text.partition("    def answers")[0]
    assert kit.train(settings(digits, tmp_path / "wide", raw, folds=1, test=False)).oof.shape[1] == 128 + 4


@pytest.mark.slow
@pytest.mark.long
def test_two_processes_train_a_tuple_and_score_it_with_the_tables_rows(shades, tmp_path):
    metric = "\ndef metric(targets, predictions, rows):\n    return (predictions.argmax(1) == rows.grade).mean()\n"
    text = "augment = None\n" + EXAMPLES["An auxiliary output"] + metric
    given = {"target": "label", "test": shades / "train", "epochs": 12, "processes": 2}
    done = command("train", *flags(settings(shades, tmp_path / "run", text, **given)))
    assert done.returncode == 0, done.stderr
    run = Run(tmp_path / "run")
    assert run.status["score"] == (run.oof.target == run.oof.prediction).mean() > 0.6
    assert len(pd.read_csv(run.folder / "submission.csv")) == len(ROWS)


@pytest.mark.slow
def test_a_picture_uses_a_recipe_that_reads_the_data_only_once_it_has_been_run(shades, tmp_path, monkeypatch, capsys):
    shown = []
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: shown.append(1))
    run = kit.train(settings(shades, tmp_path / "run", PLAIN_MODEL + EXAMPLES["Your own targets"], epochs=1, folds=1))
    kit.plots.mistakes(run, 1)
    (run.folder / "recipe.py").write_text(run.recipe + "raise SystemExit")
    kit.plots.mistakes(run, 1)
    assert shown == [1] and "never runs a saved one" in capsys.readouterr().out
