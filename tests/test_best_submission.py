"""submission.csv at the top of the output, and kit.predict(), are both the best that the user has."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from hosts import Notebook
from readings import recipe, write_grades

import kitlib as kit

GOOD, ALSO_GOOD, POOR = range(3)  # the channel that a run reads


@pytest.fixture(scope="module")
def grades(tmp_path_factory):
    folder = tmp_path_factory.mktemp("best") / "data"
    truth = write_grades(folder)
    truth[["id"]].assign(sick=0).to_csv(folder / "sample_submission.csv", index=False)
    table = pd.read_csv(folder / "train.csv", dtype=str)
    table[["id", "sick"]].assign(any=(table["grade"] > "1").astype(int)).to_csv(folder / "train.csv", index=False)
    return folder


@pytest.fixture
def notebook(grades, tmp_path, inject, monkeypatch):
    return Notebook(tmp_path / "kaggle", grades, inject, monkeypatch)


def train(notebook, name, channel, answer="grade - 2.5", **changes):
    given = {"target": "sick", "size": 8, "batch_size": 64, "epochs": 1, "workers": 0, "storage": "raw"} | changes
    return kit.train(notebook.config(name, recipe(channel, answer), **given))


def on_top():
    return Path("submission.csv").read_text()


def predicted():
    kit.predict(out="predicted.csv")
    return Path("predicted.csv").read_text()


def test_a_worse_a_paused_and_an_unscored_run_leave_the_best_in_place(notebook, capsys):
    train(notebook, "good", GOOD)
    best = on_top()
    notebook.next_version()
    run = train(notebook, "poor", POOR)
    assert on_top() == best != (run.folder / "submission.csv").read_text()
    assert "is from the run 'good'" in repr(run) and best.splitlines()[1][:4] in repr(run)
    notebook.next_version(zipped=True)
    train(notebook, "all", ALSO_GOOD, folds=0)
    train(notebook, "paused", ALSO_GOOD, session_steps=1)
    assert on_top() == best
    notebook.next_version()
    capsys.readouterr()
    assert predicted() == best
    said = capsys.readouterr().out
    assert "is from the run 'good'" in said


def test_a_run_of_another_target_is_never_submitted(notebook):
    poor = train(notebook, "sick", POOR)
    with pytest.raises(kit.UserError, match="asks for sick"):
        train(notebook, "any", GOOD, "grade - 1.5", target="any")
    other = train(notebook, "any", GOOD, "grade - 1.5", target="any", test=False)
    assert other.status["score"] > poor.status["score"]
    assert on_top() == predicted() == (poor.folder / "submission.csv").read_text()
    assert list(kit.blend().weights) == ["sick"]
    with pytest.raises(kit.UserError, match="cannot be blended"):
        kit.predict([poor, other])


def test_runs_of_other_metrics_are_ranked_and_written_by_the_latest(notebook):
    good = train(notebook, "good", GOOD, metric="log_loss")
    poor = train(notebook, "poor", POOR, metric="accuracy")
    assert good.status["score"] < poor.status["score"]
    assert on_top() == predicted()
    assert pd.read_csv("submission.csv")["sick"].tolist() == good.predictions["prediction"].astype(int).tolist()


def test_a_blend_stays_on_top_until_a_run_beats_it(notebook):
    train(notebook, "poor", POOR)
    good = train(notebook, "good", GOOD, "grade - 2.5 + 0.4 * torch.sin(40 * grade)")
    train(notebook, "also", ALSO_GOOD)
    blend = kit.blend()
    assert blend.score > max(blend.scores.values())
    blended = on_top()
    assert blended != (good.folder / "submission.csv").read_text()
    notebook.next_version()
    train(notebook, "useless", POOR, "grade * 0")
    assert on_top() == predicted() == blended

    train(notebook, "poor", POOR, epochs=2)
    kit.blend(["poor", "useless"])
    best = kit.compare().iloc[0]
    assert on_top() == predicted() == Path(best["folder"], "submission.csv").read_text()


def test_while_scoring_the_best_run_predicts_the_hidden_images(notebook, tmp_path):
    train(notebook, "good", GOOD)
    train(notebook, "poor", POOR)
    public = on_top()
    notebook.next_version(KAGGLE_IS_COMPETITION_RERUN="1")
    shutil.rmtree(notebook.data / "test")
    hidden = write_grades(tmp_path / "hidden", train=0, test=50, seed=1)
    shutil.move(tmp_path / "hidden/test", notebook.data / "test")
    hidden[["id"]].assign(sick=0).to_csv(notebook.data / "sample_submission.csv", index=False)
    train(notebook, "poor", POOR)
    kit.predict("good", out="good.csv")
    assert on_top() == Path("good.csv").read_text() != public


def test_the_practice_run_does_not_answer_for_real_data(notebook, tmp_path):
    away = notebook.data.rename(tmp_path / "away")
    kit.train(notebook.config("practice", epochs=1, folds=1, batch_size=512))
    assert on_top().startswith("id,digit")
    away.rename(notebook.data)
    train(notebook, "real", POOR, session_steps=1)
    assert not Path("submission.csv").exists()
    real = train(notebook, "real", POOR)
    assert on_top() == predicted() == (real.folder / "submission.csv").read_text()
