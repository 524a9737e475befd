"""kit.Competition: what a recipe says of the table, the pixels, the masks and the submission is what happens."""

import json
import shutil
import textwrap

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from runs import command, flags, results, settings

import kitlib as kit
from kitlib.cli import main

HEAD = "import cv2\nimport numpy as np\nimport pandas as pd\nimport kitlib as kit\n\nclass Mine(kit.Competition):\n"
LOAD = """
def load(self, row, split):
    return cv2.imread(f"{self.folder}/{split}/{row.id}.png", 0)
"""
COUNTED = """
def load(self, row, split):
    with open(self.folder / "calls.log", "a") as log:
        print(split, row.id, file=log)
    return cv2.imread(f"{self.folder}/{split}/{row.id}.png", 0)
"""


def recipe(*methods):
    return HEAD + "".join(textwrap.indent(method.lstrip("\n"), "    ") for method in methods)


@pytest.fixture
def data(digits, tmp_path):
    return shutil.copytree(digits, tmp_path / "data")


def config(data, *methods, name="run", **changes):
    return settings(data, data.parent / name, recipe(*methods), **{"epochs": 1, "folds": 1, **changes})


def training_calls(data):
    log = data / "calls.log"
    calls = [line for line in log.read_text().splitlines() if line.startswith("train")]
    log.write_text("")
    return calls


def test_a_load_that_gives_the_files_own_pixels_gives_the_built_in_run(data):
    plain = kit.train(settings(data, data.parent / "plain", epochs=1, folds=1))
    through_super = "def load(self, row, split):\n    return super().load(row, split)\n"
    for name, method in ("own", LOAD), ("super", through_super):
        assert results(kit.train(config(data, method, name=name)).folder) == results(plain.folder)


def test_load_fills_the_cache_and_only_an_edit_to_it_fills_another(data, capsys):
    kit.train(config(data, COUNTED, epochs=0))
    first = training_calls(data)
    assert len(set(first)) == 42
    assert len(first) < 42 * 1.5  # a few rows are looked at beforehand, for the form and size of the data
    capsys.readouterr()

    answers = "def submission(self, predictions, sample):\n    return predictions  # changes no pixel\n"
    kit.train(config(data, COUNTED, answers, name="same", epochs=0))
    assert "Caching" not in capsys.readouterr().out
    kit.train(config(data, COUNTED.replace(", 0)", ", 0) // 2"), name="edited", epochs=0))
    assert "Caching" in capsys.readouterr().out
    assert len(list((data.parent / "kitlib-cache").glob("*/cache.json"))) == 2


def test_a_paused_run_goes_on_with_an_accepted_edit_of_load(data, capsys):
    kit.train(config(data, LOAD, session_steps=2))
    edited = LOAD.replace(", 0)", ", 0) // 2")
    with pytest.raises(kit.UserError, match="accept_edits"):
        kit.train(config(data, edited))
    capsys.readouterr()
    assert kit.train(config(data, edited, accept_edits=True)).state == "finished"
    assert "Caching" in capsys.readouterr().out


def test_the_cache_is_found_when_the_data_has_moved_and_not_when_it_has_changed(data, capsys):
    kit.train(config(data, LOAD, epochs=0))
    moved = data.rename(data.with_name("moved"))
    capsys.readouterr()
    kit.train(config(moved, LOAD, name="second", epochs=0))
    assert "Caching" not in capsys.readouterr().out
    shutil.copy(moved / "train/001.png", moved / "train/000.png")
    kit.train(config(moved, LOAD, name="third", epochs=0))
    assert "Caching" in capsys.readouterr().out


def test_an_error_in_load_names_the_row_and_the_line_and_can_be_skipped(data):
    failing = LOAD.replace("    return", '    assert row.id != "007", "a bad one"\n    return')
    with pytest.raises(kit.UserError) as error:
        kit.train(config(data, failing))
    assert "Mine.load failed on the train row 007, at line 8 of the recipe, `assert row.id" in str(error.value)
    assert "AssertionError: a bad one" in str(error.value)
    assert "007" not in set(kit.train(config(data, failing, folds=2, missing="skip")).oof["id"])


def test_a_load_that_cannot_read_the_test_data_is_found_before_training(data, capsys):
    with pytest.raises(kit.UserError, match=r"Mine\.load returned no array for the test row"):
        kit.train(config(data, LOAD.replace("{split}", "train"), epochs=0))


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("def load_image(self, row, split):\n    return 0\n", "never call Mine.load_image.\nName it 'load'"),
        ("def table(self, split):\n    return [1]\n", r'Mine.table\("train"\) returned no rows'),
        ("def table(self, split):\n    return pd.DataFrame()\n", "returned no rows"),
        ("def table(self, split):\n    return pd.read_csv('absent.csv')\n", "at line 8 of the recipe.*FileNotFound"),
    ],
)
def test_a_mistake_in_the_class_is_named(data, method, message):
    with pytest.raises(kit.UserError, match=message):
        kit.inspect(config(data, method))


def test_a_helper_may_be_called_in_any_way(data):
    methods = """
def mask_path(self, name):
    return name
def table(self, split):
    table = super().table(split)
    return table.assign(id=table.id.map(lambda name: self.mask_path(name)))
"""
    assert len(kit.inspect(config(data, methods))) == 42


def test_the_class_may_state_the_target_and_the_task_and_the_settings_come_first(data):
    table = pd.read_csv(data / "train.csv", dtype=str)
    table.assign(age=range(42)).to_csv(data / "train.csv", index=False)
    stated = 'target = "age"\ntask = "regression"\n'
    schema = kit.inspect(config(data, stated)).schema
    assert (schema.targets, schema.task) == (["age"], "regression")
    assert kit.inspect(config(data, stated, target="label", task="multiclass")).schema.targets == ["label"]
    with pytest.raises(kit.UserError, match=r"Mine\.task"):
        kit.inspect(config(data, 'task = "boxes"\n'))


def test_a_recipe_has_one_competition_which_may_build_on_another(data):
    two = settings(data, data.parent / "run", recipe(LOAD) + "class Other(kit.Competition):\n    pass\n")
    with pytest.raises(kit.UserError, match="Mine and Other"):
        kit.inspect(two)
    fewer = "class Other(Mine):\n    def table(self, split):\n        return super().table(split)[:30]\n"
    assert len(kit.inspect(settings(data, data.parent / "run", recipe(LOAD) + fewer))) == 30
    assert len(kit.inspect(config(data, LOAD))) == 42  # the cells' shared reading follows the recipe


def test_rows_keep_ids_as_text_and_give_numbers_as_numbers(tmp_path):
    (tmp_path / "train.csv").write_text("id,frame,depth,code,name,label\n12,3,0.5,007,a,x\n13,4,,1e5,b,y\n")
    table = kit.Competition(tmp_path).table("train")
    assert table.drop(columns="depth").to_numpy().tolist() == [["12", 3, "007", "a", "x"], ["13", 4, "1e5", "b", "y"]]
    seen = "def load(self, row, split):\n    raise ValueError([row.id, row.frame, row.depth, row.name])\n"
    with pytest.raises(kit.UserError, match=r"\['12', 3, 0.5, 'a'\]"):
        kit.inspect(settings(tmp_path, tmp_path / "runs/run", recipe(seen), folds=2, fold_column="code")).source.load(0)


def test_labels_that_the_table_would_pass_over_are_refused(data):
    own = "def table(self, split):\n    return pd.read_csv(self.folder / 'train.csv', dtype=str)\n"
    with pytest.raises(kit.UserError, match="`labels` is set"):
        kit.inspect(config(data, own, labels=data / "train.csv"))


def test_mask_gives_the_targets_for_the_built_in_pictures(data):
    mask = 'def mask(self, row):\n    return super().load(row, "train")[..., 0] > 100\n'
    found = kit.inspect(config(data, mask, rle_order="columns"))
    assert (found.schema.task, len(found.schema.classes)) == ("segmentation", 1)
    batch = next(iter(kit.Loader(kit.prepare(found, 40), 8, 40)))
    assert (batch.targets[:, 0].bool() == (batch.images[:, 0] > 100)).all()


def test_submission_gets_raw_predictions_and_may_build_on_the_built_in_one(data):
    answers = """
def submission(self, predictions, sample):
    table = super().submission(predictions, sample)
    return table.assign(sure=predictions.set_index("id").filter(like="prob_").max(axis=1)[table.id].to_numpy())
"""
    run = kit.train(config(data, answers))
    written = pd.read_csv(run.folder / "submission.csv", dtype={"id": str})
    assert list(written["id"]) == list(pd.read_csv(data / "sample_submission.csv", dtype=str)["id"])
    assert set(written["label"]) <= {"zero", "one", "two"}
    assert written["sure"].between(1 / 3, 1).all()
    pd.testing.assert_frame_equal(kit.predict(run, data / "test", data.parent / "again.csv"), written)


def test_an_error_in_submission_is_found_before_training(data):
    with pytest.raises(kit.UserError, match=r"Mine\.submission failed, at line 8 of the recipe") as error:
        kit.train(config(data, "def submission(self, predictions, sample):\n    return sample.absent\n", epochs=0))
    assert "`predictions` has the columns id, prediction, prob_one" in str(error.value)


def test_the_manuals_polygons_fill_a_sample_that_names_its_classes(data):
    square = [[4, 4], [30, 4], [30, 30], [4, 30]]
    shapes = {file.stem: [{"class": "water", "points": square}] for file in sorted(data.glob("train/*.png"))}
    shapes["000"].append({"class": "building", "points": [[0, 0], [9, 0], [0, 9]]})
    (data / "train_polygons.json").write_text(json.dumps(shapes))
    (data / "train.csv").unlink()
    sample = "id,class,rle\n042,water,1 1\n042,building,1 1\n050,water,1 1\n050,building,1 1\n"
    (data / "sample_submission.csv").write_text(sample)
    with pytest.raises(kit.UserError, match=r"(?s)train_polygons\.json.*class MyData"):
        kit.inspect(settings(data, data.parent / "none"))

    manual = (ROOT / "docs/data.md").read_text()
    text = manual.partition("**`mask`**")[2].partition("```py\n")[2].partition("```")[0].replace("512", "40")
    with pytest.raises(kit.UserError, match="which class each cell is for"):
        kit.train(
            settings(
                data, data.parent / "unnamed", text.partition("    def submission")[0], epochs=0, rle_order="columns"
            )
        )
    run = kit.train(settings(data, data.parent / "run", text, epochs=3, patience=3, folds=1, rle_order="columns"))
    written = pd.read_csv(run.folder / "submission.csv", dtype=str, keep_default_na=False)
    assert written.iloc[:, :2].equals(pd.read_csv(data / "sample_submission.csv", dtype=str).iloc[:, :2])
    areas = [sum(map(int, cell.split()[1::2])) for cell in written["rle"]]
    assert areas[0] > areas[1] and areas[2] > areas[3]


def test_load_gets_the_examples_of_a_sample_with_a_row_for_each_target(data):
    wide = pd.read_csv(data / "train.csv", dtype=str)
    long = [(id, name, int(name == label)) for id, label in wide.to_numpy() for name in ("one", "two")]
    pd.DataFrame(long, columns=["id", "digit", "present"]).to_csv(data / "train.csv", index=False)
    (data / "sample_submission.csv").write_text("row_id,present\n042_one,0.5\n042_two,0.5\n050_one,0.5\n050_two,0.5\n")
    written = pd.read_csv(kit.train(config(data, LOAD, target=["one", "two"])).folder / "submission.csv")
    assert list(written["row_id"]) == ["042_one", "042_two", "050_one", "050_two"] and written["present"].is_unique


def test_runs_that_load_differently_each_see_their_own_pixels(data):
    (data / "sample_submission.csv").write_text("id,zero,one,two\n042,0,0,0\n050,0,0,0\n")
    runs = [
        kit.train(config(data, LOAD, name="plain")),
        kit.train(config(data, LOAD.replace("return", "return 255 -"), name="inverted")),
    ]
    alone = [pd.read_csv(run.folder / "submission.csv").iloc[:, 1:] for run in runs]
    np.testing.assert_allclose(kit.predict(runs, data, data.parent / "both.csv").iloc[:, 1:], sum(alone) / 2, atol=1e-6)


def test_the_plots_the_doctor_and_the_commands_use_it(data, monkeypatch, capsys):
    (data / "train").rename(data / "elsewhere")
    for file in (data / "elsewhere").iterdir():
        file.rename(file.with_suffix(".scan.txt"))
    method = LOAD.replace("{split}/{row.id}.png", "elsewhere/{row.id}.scan.txt")
    given = config(
        data, method, "def table(self, split):\n    return super().table(split) if split == 'train' else None\n"
    )
    monkeypatch.setattr("kitlib.training.doctor.UNIT", 0.02)
    assert kit.doctor(given)["sessions"] == 1
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(any(axes.images for axes in plt.gcf().axes)))
    kit.plots.samples(given)
    kit.plots.mistakes(kit.train(given))
    assert shown == [True, True]
    for name, more in ("inspect", []), ("export", [f"--out={data.parent / 'exported'}", "--size=16"]):
        assert main([name, str(data), f"--recipe={given.recipe}", *more]) == 0
    assert len(list((data.parent / "exported").rglob("*.jpg"))) == 42


@pytest.mark.slow
def test_two_processes_read_through_it(data):
    done = command("train", *flags(config(data, LOAD, processes=2)))
    assert done.returncode == 0, done.stderr
    assert len(pd.read_csv(data.parent / "run/submission.csv")) == 9
