"""From a run and test files to the submission: what is read, averaged, kept over a pause and said early."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from runs import plain, results, settings
from safetensors.numpy import save_file

import kitlib as kit
from kitlib.data import rle
from kitlib.session import devices
from kitlib.session.clock import Clock
from kitlib.training.experiment import averaging_groups


@pytest.fixture(scope="module")
def trained(digits, tmp_path_factory):
    return kit.train(settings(digits, tmp_path_factory.mktemp("trained") / "run", plain(), folds=1))


@pytest.fixture
def data(digits, tmp_path):
    return shutil.copytree(digits, tmp_path / "data")


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def write(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


@pytest.fixture
def pause_in_prediction(inject):
    """The next session that predicts pauses after its first batch."""
    asked = []

    class Impatient(Clock):
        def objection(self, work, then=None):
            asked.append(work)
            return "time is up" if work == "prediction" and asked.count(work) == 2 else super().objection(work, then)

    inject(clock=Impatient)


@pytest.mark.parametrize("spelling", ["{}", "{}.png", "{}.JPG", "test\\{}.png"])
def test_the_sample_decides_the_rows_their_order_and_their_spelling(spelling, trained, digits, tmp_path):
    every = kit.predict(trained, digits, tmp_path / "all.csv").set_index("id")["label"]
    wanted = ["047", "042", "050", "043"]
    assert every[wanted].nunique() > 1
    sample = write(tmp_path / "form.csv", id=[spelling.format(name) for name in wanted], label="zero")
    written = kit.predict(trained, digits / "test", tmp_path / "out.csv", sample)
    assert written.to_dict("list") == {"id": list(read(sample)["id"]), "label": list(every[wanted])}


def test_the_class_order_comes_from_the_run_and_counts_two_before_ten(data, tmp_path):
    table = read(data / "train.csv").replace({"label": {"zero": "10", "one": "2", "two": "1"}})
    table.to_csv(data / "train.csv", index=False)
    run = kit.train(settings(data, tmp_path / "run", plain(), folds=1))
    assert run.schema.classes == ["1", "2", "10"]
    tens = run.oof.query("target == 10")
    (folder := tmp_path / "labelled" / "10").mkdir(parents=True)  # data that has only one of the classes
    for name in tens["id"]:
        shutil.copy(data / "train" / f"{name}.png", folder)
    np.testing.assert_allclose(kit.predict(run, folder.parent, tmp_path / "out.csv")["prob_10"], tens["prob_10"], 1e-4)


def test_runs_of_other_classes_and_weights_of_another_model_are_refused(trained, data, tmp_path):
    (data / "train.csv").write_text((data / "train.csv").read_text().replace("zero", "nought"))
    other = kit.train(settings(data, tmp_path / "run", plain(), folds=1, epochs=1))
    with pytest.raises(kit.UserError, match=r"they predict.*nought"):
        kit.predict([trained, other], data, tmp_path / "out.csv")
    save_file({"other.weight": np.zeros(1)}, other.folder / "fold0" / "best.safetensors")
    with pytest.raises(kit.UserError, match="do not fit the recipe's build_model"):
        kit.predict(other, data, tmp_path / "out.csv")


@pytest.mark.parametrize(
    "wrap", ["torch.compile(model, backend='eager')", "torch.optim.swa_utils.AveragedModel(model)"]
)
def test_a_model_that_was_validated_inside_a_wrapper_predicts(wrap, trained, digits, tmp_path):
    text = plain().replace("fold.validate(model)", f"fold.validate({wrap})")
    run = kit.train(settings(digits, tmp_path / "run", text, folds=1))
    assert results(run.folder) == results(trained.folder)  # the weights keep their plain names, too


def test_a_hidden_test_set_under_the_same_names_gets_nothing_of_the_public_one(data, tmp_path, pause_in_prediction):
    write(data / "sample_submission.csv", id=read(data / "sample_submission.csv")["id"], zero=0, one=0, two=0)
    run = kit.train(settings(data, tmp_path / "run", plain(), folds=1))
    assert (run.folder / "prediction.ckpt").exists()
    for angle in (90, 180):  # over a prediction that was paused, then over a finished one
        for path in (data / "test").iterdir():
            Image.open(path).rotate(angle).save(path)
        assert kit.resume(run).state == "finished"
        kit.predict(run, data, tmp_path / "fresh.csv")
        assert (run.folder / "submission.csv").read_text() == (tmp_path / "fresh.csv").read_text()


def test_an_edited_recipe_predicts_from_the_start(digits, tmp_path, pause_in_prediction):
    assert kit.train(settings(digits, tmp_path / "run", plain(), folds=1)).state == "paused"
    edited = plain() + "\ndef forward(model, batch):\n    return model(batch.images) * 0\n"
    run = kit.train(settings(digits, tmp_path / "run", edited, folds=1, accept_edits=True))
    assert set(read(run.folder / "submission.csv")["label"]) == {"one"}
    assert "edited after it had trained" in run.summary()


def with_forward(expression):
    """The recipe goes wrong on one test image only."""
    return f"{plain()}\nforward = lambda model, batch: {expression} if '044' in batch.ids else model(batch.images)"


def test_a_batch_that_overflows_in_fp16_is_predicted_in_fp32(digits, tmp_path):
    text = with_forward("model(batch.images) * 1e9 / 1e9")
    run = kit.train(settings(digits, tmp_path / "run", text, folds=1, precision="fp16"))
    expected = kit.predict(run, digits, tmp_path / "fp32.csv", device="cpu")
    assert list(read(run.folder / "submission.csv")["label"]) == list(expected["label"])


def test_a_prediction_that_is_no_number_names_its_image(digits, tmp_path):
    text = with_forward("model(batch.images) / torch.tensor([[name != '044'] for name in batch.ids])")
    with pytest.raises(kit.UserError, match=r"044\.png.*NaN"):
        kit.train(settings(digits, tmp_path / "run", text, folds=1))
    assert not (tmp_path / "run" / "submission.csv").exists()


@pytest.mark.parametrize("setting", ["meta", "average_by"])
def test_a_column_that_the_test_data_lacks_shows_before_training(setting, data, tmp_path):
    table = read(data / "train.csv")
    table.assign(site=table.index // 6).to_csv(data / "train.csv", index=False)
    (data / "sample_submission.csv").unlink()
    with pytest.raises(kit.UserError, match="no column 'site'"):
        kit.train(settings(data, tmp_path / "run", test=data / "test", **{setting: "site"}))
    assert not list((tmp_path / "run").glob("fold*/*.ckpt"))


def test_a_groups_images_are_averaged_across_batches_and_a_pause(data, tmp_path, pause_in_prediction):
    table = read(data / "train.csv")
    table.assign(site=table.index // 6).to_csv(data / "train.csv", index=False)
    (data / "sample_submission.csv").unlink()
    sites = write(data / "test.csv", id=[f"{number:03d}" for number in range(42, 51)], site=list("abcabcbbc"))
    run = kit.train(settings(data, tmp_path / "run", plain(), folds=1, batch_size=4, group="site", average_by="site"))
    assert run.state == "paused"
    averaged = pd.read_csv(kit.resume(run).folder / "submission.csv")["prob_one"]
    sites = read(sites)["site"]
    read(data / "test.csv").assign(site=range(9)).to_csv(data / "test.csv", index=False)
    alone = kit.predict(run, data, tmp_path / "alone.csv")["prob_one"]
    np.testing.assert_allclose(averaged, alone.groupby(sites).transform("mean"), atol=1e-6)
    assert abs(averaged - alone).max() > 0.01
    read(data / "test.csv").assign(site=sites).to_csv(data / "test.csv", index=False)
    by_site = write(tmp_path / "form.csv", site=list("cab"), zero=0, one=0, two=0)
    written = kit.predict(run, data, tmp_path / "sites.csv", by_site)
    np.testing.assert_allclose(written["one"], alone.groupby(sites).mean()[list("cab")], atol=1e-6)


def test_every_view_of_a_mask_turns_back_and_it_gets_its_images_size(tmp_path):
    mask = np.zeros((48, 80), np.uint8)
    mask[6:18, 10:50] = 1
    for name in (*(f"train/{number}" for number in range(10)), "test/a"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask * 255).save(tmp_path / "data" / f"{name}.png")
    write(tmp_path / "data" / "train.csv", id=range(10), rle=rle.encode(mask))
    write(tmp_path / "data" / "sample_submission.csv", id=["a"], rle="")
    text = "import torch\nbuild_model = lambda config, task: torch.nn.Conv2d(3, 1, 1)\n"
    text += "forward = lambda model, batch: model(batch.images) * 0 + batch.images[:, :1]"  # light is the object
    run = kit.train(settings(tmp_path / "data", tmp_path / "run", text, folds=0, epochs=1, tta=8))
    written = rle.decode(read(run.folder / "submission.csv")["rle"][0], mask.shape)
    assert (written & mask).sum() / (written | mask).sum() > 0.85


def test_a_model_that_flattens_its_input_takes_every_view(digits, tmp_path):
    text = "import torch\nbuild_model = lambda config, task: torch.nn.Linear(3 * 32 * 32, task.outputs)\n"
    text += "forward = lambda model, batch: model(batch.images.view(len(batch.ids), -1))"
    assert kit.train(settings(digits, tmp_path / "run", text, folds=1, epochs=1, tta=8)).state == "finished"


def test_a_sample_with_a_row_for_each_image_and_label_is_read_and_filled(data, tmp_path):
    table = read(data / "train.csv")
    write(data / "train.csv", id=table["id"], round=table["label"] == "zero", odd=table["label"] == "one")
    rows = [(name, label) for name in ("044", "042") for label in ("odd", "round")]
    sample = write(tmp_path / "form.csv", row=["_".join(row) for row in rows], chance=0.5)
    (data / "sample_submission.csv").unlink()
    run = kit.train(settings(data, tmp_path / "run", plain(), folds=1, target=["round", "odd"], sample=sample))
    wide = kit.predict(run, data / "test", tmp_path / "wide.csv")
    wide = wide.set_index(wide["id"].str.removesuffix(".png"))
    expected = [wide.loc[name, f"prob_{label}"] for name, label in rows]
    np.testing.assert_allclose(pd.read_csv(run.folder / "submission.csv")["chance"], expected, atol=1e-5)


def test_rows_that_are_averaged_stay_in_one_fold(data, tmp_path):
    table = read(data / "train.csv")
    table.assign(site=table.index // 6).to_csv(data / "train.csv", index=False)
    shutil.rmtree(data / "test")
    oof = kit.train(settings(data, tmp_path / "run", plain(), epochs=1, average_by="site")).oof
    assert oof["fold"].nunique() == 2 and (oof.groupby(oof["id"].astype(int) // 6)["fold"].nunique() == 1).all()


def test_rows_of_two_files_that_share_a_number_are_not_averaged(tmp_path):
    for part in ("train", "val"):
        np.save(tmp_path / f"x_{part}.npy", np.random.default_rng(len(part)).integers(0, 255, (6, 16, 16), np.uint8))
        np.save(tmp_path / f"y_{part}.npy", np.arange(6) % 2)
    data = kit.read(tmp_path)
    assert data.ids.duplicated().any() and averaging_groups(data, None) is None


def test_a_submission_from_before_more_training_is_not_passed_off_as_its_result(data, tmp_path):
    before = (kit.train(settings(data, tmp_path / "run", plain(), folds=1)).folder / "submission.csv").read_text()
    shutil.rmtree(data / "test")
    run = kit.resume(tmp_path / "run", epochs=3)
    assert run.state == "finished" and "There is no submission" in run.summary()
    assert (run.folder / "earlier_submission.csv").read_text() == before


def test_test_images_that_are_left_out_are_counted(trained, data, tmp_path, capsys):
    (data / "sample_submission.csv").unlink()
    write(data / "test.csv", id=["042", "043"])
    kit.train(settings(data, tmp_path / "run", plain(), folds=1, epochs=1))
    assert "Test data: " in "".join(capsys.readouterr())
    assert len(kit.predict(trained, data, tmp_path / "out.csv")) == 2
    assert "Test data: " in "".join(capsys.readouterr())


def test_a_run_in_fp32_predicts_in_fp32_where_the_device_would_choose_less(digits, tmp_path, monkeypatch):
    run = kit.train(settings(digits, tmp_path / "run", plain(), folds=1, epochs=1, precision="fp32"))
    asked, select = [], devices.select
    monkeypatch.setattr(devices, "select", lambda *given: asked.append(given[1]) or select(*given))
    kit.predict(run, digits, tmp_path / "out.csv")
    assert asked == ["fp32"]
