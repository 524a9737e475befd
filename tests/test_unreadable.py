"""Files that cannot be read: skipped in training if the user says so, and given a fallback in a test set."""

import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from clocks import counting
from PIL import Image
from runs import PLAIN_LOOP, plain, results, settings

import kitlib as kit
from kitlib import plots
from kitlib.base.errors import UserError
from kitlib.config import changed
from kitlib.host.local import Host
from kitlib.loading.limits import Unreadable
from kitlib.loading.source import Files

BROKEN = ["000", "020", "041"]


@pytest.fixture
def broken(digits, tmp_path):
    root = shutil.copytree(digits, tmp_path / "data")
    empty, cut, page = (root / "train" / f"{name}.png" for name in BROKEN)
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:120])
    page.write_text("<html>Not found</html>")
    return root


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["raw", "source"])
def test_skipped_rows_are_in_no_batch_or_score_and_the_run_resumes_exactly(broken, tmp_path, capsys, storage):
    text = plain(f"assert not set(batch.ids) & set({BROKEN})")
    options = {"missing": "skip", "storage": storage}
    run = kit.train(settings(broken, tmp_path / "a" / "run", text, **options))
    said = capsys.readouterr()
    assert "Skipping 3 of 42 images" in said.err
    assert all(f"{name}.png" in said.err for name in BROKEN)
    assert set(run.oof["id"]) == {f"{number:03d}" for number in range(42)} - set(BROKEN)
    assert run.status["skipped"] == 3
    assert run.status["score"] == pytest.approx((run.oof["target"] == run.oof["prediction"]).mean())

    cut = settings(broken, tmp_path / "b" / "run", text, **options, session_steps=5)
    while kit.train(cut).state != "finished":
        shutil.rmtree(tmp_path / "b" / "kitlib-cache")
    assert results(tmp_path / "b" / "run") == results(run.folder)


def test_the_error_offers_to_skip_and_the_cache_so_far_is_used(digits, tmp_path, monkeypatch):
    root = shutil.copytree(digits, tmp_path / "data")
    (root / "train" / "040.png").write_bytes(b"")
    with pytest.raises(Unreadable, match=r'(?s)040\.png.*missing="skip"'):
        kit.prepare(kit.read(root), 32, tmp_path / "cache", storage="raw")
    (description,) = tmp_path.glob("cache/*/cache.json")
    assert json.loads(description.read_text())["version"] == 1

    fetched, fetch = set(), Files.fetch
    monkeypatch.setattr(Files, "fetch", lambda self, index: fetched.add(index) or fetch(self, index))
    cache = kit.prepare(kit.read(root, missing="skip"), 32, tmp_path / "cache", storage="raw")
    assert fetched == {40, 41}
    assert [row for batch in kit.Loader(cache, 16, 32) for row in batch.rows] == [*range(40), 41]
    assert json.loads(description.read_text())["version"] == 2
    with pytest.raises(Unreadable, match='missing="skip"'):  # the gap is not passed over unasked
        kit.prepare(kit.read(root), 32, tmp_path / "cache", storage="raw")


def test_a_run_that_reads_in_place_goes_on_once_it_may_skip(digits, tmp_path):
    root = shutil.copytree(digits, tmp_path / "data")
    image = root / "train" / "040.png"
    image.write_bytes(bytes(image.stat().st_size))
    config = settings(root, tmp_path / "run", plain(), storage="source", save_minutes=0, workers=0)
    with pytest.raises(Unreadable, match=r"040\.png"):
        kit.train(config)
    assert kit.resume(tmp_path / "run", missing="skip").oof["id"].nunique() == 41


@pytest.mark.parametrize("storage", ["raw", "source"])
def test_many_unreadable_files_are_still_an_error(broken, tmp_path, storage):
    for number in range(1, 9):
        (broken / "train" / f"{number:03d}.png").write_bytes(b"")
    with pytest.raises(Unreadable, match=r"(?s)11 of the.*too many.*10 images or 1%"):
        kit.prepare(kit.read(broken, missing="skip"), 32, tmp_path / "cache", storage=storage)


def test_a_fault_of_preprocess_is_never_skipped(digits, tmp_path):
    data = kit.read(digits, missing="skip")
    first = kit.prepare(data, 40, tmp_path / "cache").image(0)

    def preprocess(image):
        return image / 2 if np.array_equal(image, first) else image

    with pytest.raises(UserError, match="preprocess returned float64") as raised:
        kit.prepare(data, 32, tmp_path / "cache", preprocess=preprocess)
    assert "skip" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.slow
def test_bad_masks_are_skipped_too(digits, tmp_path):
    shutil.copytree(digits / "train", tmp_path / "data" / "images")
    (masks := tmp_path / "data" / "masks").mkdir()
    for path in (digits / "train").iterdir():
        Image.open(path).point(lambda value: 255 * (value > 100)).save(masks / path.name)
    (masks / "003.png").write_bytes(b"")
    Image.new("L", (40, 9)).save(masks / "007.png")
    with pytest.raises(Unreadable, match=r'(?s)003\.png.*missing="skip"'):
        kit.read(tmp_path / "data")
    assert list(kit.prepare(kit.read(tmp_path / "data", missing="skip"), 32, tmp_path / "cache").unreadable) == [3, 7]
    plots.balance(settings(tmp_path / "data", tmp_path / "run", missing="skip"))


@pytest.mark.slow
def test_the_cells_before_training_pass_over_them(broken, tmp_path, capsys):

    config = settings(broken, tmp_path / "run", plain(), missing="skip")
    kit.inspect(config)
    plots.samples(config)
    assert "000.png" in capsys.readouterr().err
    assert kit.doctor(changed(config, hours=0.01))["loader_per_second"] > 0


def test_an_unreadable_test_image_gets_the_mean_of_the_others(digits, tmp_path, capsys, inject):
    root = shutil.copytree(digits, tmp_path / "data")
    (root / "test" / "042.png").write_bytes(b"")
    sample = pd.read_csv(root / "sample_submission.csv", dtype=str)[["id"]].assign(one=0.3, two=0.3, zero=0.4)
    sample.to_csv(root / "sample_submission.csv", index=False)
    host = Host()
    host.scoring = True
    inject(host=host)
    run = kit.train(settings(root, tmp_path / "run", plain(), epochs=1, batch_size=4))
    assert "fallback" in (said := capsys.readouterr().err) and "042.png" in said
    written = pd.read_csv(run.folder / "submission.csv", dtype={"id": str}).set_index("id")
    assert np.allclose(written.loc["042"], written.drop("042").mean())
    assert np.allclose(run.predictions.set_index("id").filter(like="prob_").loc[written.index], written)

    again = kit.predict(run, out=tmp_path / "again.csv").set_index("id")
    assert "fallback is the mean" in capsys.readouterr().err
    assert np.allclose(again, written)
    sound = kit.predict(run, digits / "test", tmp_path / "sound.csv", root / "sample_submission.csv").set_index("id")
    assert np.allclose(sound.drop("042"), written.drop("042"))

    for name in range(43, 47):
        (root / "test" / f"0{name}.png").write_bytes(b"")
    with pytest.raises(Unreadable, match="5 of 9 test images"):
        kit.predict(run, out=tmp_path / "again.csv")


@pytest.mark.slow
def test_a_prediction_with_a_fallback_pauses_and_goes_on(digits, tmp_path, inject):
    root = shutil.copytree(digits, tmp_path / "data")
    (root / "sample_submission.csv").unlink()
    (root / "test" / "043.png").write_bytes(b"")
    config = settings(root, tmp_path / "run", plain(), epochs=1, folds=1, batch_size=4)
    whole = (kit.train(config).folder / "submission.csv").read_bytes()
    raw, stops = (tmp_path / "run" / "test_predictions.ckpt").read_bytes(), set()
    inject(clock=counting(itertools.repeat(2), stops))
    assert any(kit.train(config).state == "finished" for _ in range(9))
    assert (tmp_path / "run" / "test_predictions.ckpt").read_bytes() == raw
    assert "prediction" in stops
    assert (tmp_path / "run" / "submission.csv").read_bytes() == whole


@pytest.mark.slow
def test_an_unreadable_test_image_gets_an_empty_mask(digits, tmp_path):
    root = shutil.copytree(digits, tmp_path / "data")
    pd.read_csv(root / "train.csv", dtype=str)[["id"]].assign(rle="1 1500").to_csv(root / "train.csv", index=False)
    (root / "sample_submission.csv").unlink()
    (root / "test" / "042.png").write_bytes(b"")
    model = "import torch\ndef build_model(config, task):\n    layer = torch.nn.Conv2d(3, 1, 1)\n"
    model += "    torch.nn.init.constant_(layer.bias, 9)\n    return layer\n"
    run = kit.train(settings(root, tmp_path / "run", model + PLAIN_LOOP, epochs=1, folds=1, rle_order="columns"))
    written = pd.read_csv(run.folder / "submission.csv", dtype=str, keep_default_na=False)
    assert written.iloc[:, 1].tolist() == [""] + ["1 1600"] * 8
    assert [np.asarray(cell).mean() > 0.9 for cell in run.predictions.iloc[:, 1]] == [False] + [True] * 8


def test_sampling_weights_on_unreadable_rows_alone_are_refused(broken, tmp_path):
    cache = kit.prepare(kit.read(broken, missing="skip"), 32, tmp_path / "cache", storage="raw")
    with pytest.raises(UserError, match="Only images that cannot be read have a sampling weight"):
        kit.Loader(cache, weights=np.arange(len(cache)) == 0)
