"""kit.embed, probe=True and kit.plots.duplicates."""

import shutil

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from runs import PLAIN_MODEL, settings, write_competition

import kitlib as kit
from kitlib.config import changed
from kitlib.session.clock import OUT_OF_TIME, Clock
from kitlib.training import probe
from kitlib.training.features import most_alike

ROWS = np.arange(60)
COLOUR = ROWS % 3
NAMES = np.array(["red", "green", "blue"])
MODEL = {"model": "test_vit", "pretrained": False, "size": 32, "batch_size": 8, "folds": 3, "device": "cpu"}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Noise, in which one channel is brighter. The last nine are the test images."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("colours")
    pixels = random.integers(0, 150, (69, 32, 32, 3)) + 100 * np.eye(3)[np.arange(69) % 3, None, None]
    write_competition(folder, list(map(Image.fromarray, pixels.astype(np.uint8))), NAMES[np.arange(69) % 3])
    return folder


@pytest.fixture
def config(colours, tmp_path):
    return kit.Config(data=colours, out=tmp_path / "run", probe=True, **MODEL)


@pytest.fixture
def seen(monkeypatch):
    """The size of each batch that has gone through the backbone."""
    sizes, forward = [], timm.models.VisionTransformer.forward
    monkeypatch.setattr(
        timm.models.VisionTransformer, "forward", lambda model, x: sizes.append(len(x)) or forward(model, x)
    )
    return sizes


def labelled(config, **columns):
    table = pd.DataFrame({"id": [f"{row:03d}" for row in ROWS], **columns})
    return changed(config, labels=table, test=False)


def pause_after(monkeypatch, batches):
    left, objection = [batches - 1], Clock.objection

    def counted(clock, work, then=None):
        left[0] -= work == "embedding"
        return OUT_OF_TIME if left[0] == -1 and work == "embedding" else objection(clock, work, then)

    monkeypatch.setattr(Clock, "objection", counted)


def test_a_probe_is_an_ordinary_run_that_a_fine_tuning_can_start_from(config, colours, tmp_path, capsys):
    run = kit.train(config)
    assert run.state == "finished" and run.status["score"] == 1
    submitted = pd.read_csv(run.folder / "submission.csv")
    assert (submitted.label == NAMES[submitted.id % 3]).all()
    assert kit.train(config).oof.equals(run.oof)

    tuned = kit.train(changed(config, probe=False, weights=run.folder, out=tmp_path / "tuned", epochs=1, lr=1e-9))
    columns = [f"prob_{name}" for name in NAMES]
    np.testing.assert_allclose(tuned.oof[columns], run.oof[columns], atol=1e-3)  # so the weights hold the head
    assert len(kit.compare([run, tuned])) == 2


def test_all_folds_and_later_experiments_share_one_pass(config, tmp_path, seen):
    config = changed(config, test=False)
    kit.train(config)
    assert sum(size for size in seen if size > 1) == len(ROWS)
    seen.clear()
    kit.train(changed(config, out=tmp_path / "other", folds=2, metric="log_loss"))
    assert max(seen) == 1


def test_test_images_pass_the_backbone_once_for_all_folds(config, seen):
    run = kit.train(changed(config, tta=2))
    assert sum(seen) == 2 + len(ROWS) + 2 * 9  # two single images show that the model ends in its last layer
    assert all(
        torch.equal(*pair) for pair in zip(*(run.model(1, w).parameters() for w in ("best", "last")), strict=True)
    )


@pytest.mark.parametrize("model", ["test_vit", "test_efficientnet"])
@pytest.mark.parametrize("meta", [None, "site"])
def test_shared_features_predict_what_each_folds_whole_model_does(config, colours, tmp_path, model, meta):
    sites = np.where(ROWS == 0, "rare", NAMES[ROWS % 2])  # one fold does not see it, and so has a narrower head
    config = changed(labelled(config, y=COLOUR, site=sites), target="y", meta=meta, model=model, tta=2, freeze=1)
    run = kit.train(config)
    tuned = kit.train(changed(config, probe=False, weights=run.folder, out=tmp_path / "tuned", epochs=1, lr=1e-9))
    images, table = sorted(colours.glob("test/*")), pd.DataFrame({"site": ["rare", "red", "green"] * 3})
    shared, whole = (kit.Predictor(one, weights="last")(images, table).filter(like="prob_") for one in (run, tuned))
    np.testing.assert_allclose(shared, whole, atol=1e-3)


@pytest.mark.parametrize(
    ("columns", "given", "least"),
    [
        ({"y": COLOUR // 2}, {"balance": "sampling"}, 0.99),
        ({"y": 100 + 50.0 * COLOUR}, {"task": "regression", "metric": "r2"}, 0.9),
        ({"a": np.where(ROWS % 5, COLOUR == 0, np.nan), "b": COLOUR // 2}, {"task": "multilabel", "metric": "f1"}, 0.9),
        ({"a": NAMES[COLOUR], "b": np.where(ROWS % 4, COLOUR // 2, -1)}, {"task": "multihead"}, 0.9),
    ],
    ids=["binary", "regression", "multilabel", "multihead"],
)
def test_every_kind_of_label_is_learned(config, columns, given, least):
    assert kit.train(changed(labelled(config, **columns), target=list(columns), **given)).status["score"] > least


def test_metadata_joins_the_features_and_reaches_the_model(config, colours, tmp_path):
    age = np.random.default_rng(1).normal(size=len(ROWS))
    config = changed(labelled(config, y=age + COLOUR, age=age), target="y", meta="age", metric="r2", folds=1)
    run = kit.train(config)
    assert run.status["score"] > 0.8 > kit.train(changed(config, meta=None, out=tmp_path / "b")).status["score"]
    tuned = kit.train(changed(config, probe=False, weights=run.folder, out=tmp_path / "tuned", epochs=1, lr=1e-9))
    np.testing.assert_allclose(tuned.oof.prediction, run.oof.prediction, atol=1e-2)


def test_a_head_knows_nothing_of_its_validation_rows_and_claims_nothing_on_noise(config, tmp_path):
    noise = np.random.default_rng(2).integers(0, 2, len(ROWS))
    config = changed(config, target="y", fold_column="fold", metric="log_loss")
    first = kit.train(labelled(config, y=noise, fold=ROWS // 20))
    flipped = np.where(ROWS < 20, 1 - noise, noise)
    second = kit.train(labelled(changed(config, out=tmp_path / "flipped"), y=flipped, fold=ROWS // 20))
    assert first.oof.prob_1[:20].equals(second.oof.prob_1[:20])
    assert 0.6 < first.status["score"] < 0.8


def test_look_alikes_in_a_group_do_not_vote_for_learning_by_heart():
    from test_tasks import task_for

    generator, groups = torch.Generator().manual_seed(0), np.arange(240) // 4
    labels = np.random.default_rng(0).integers(0, 2, 60)[groups]
    features, unseen = torch.randn(60, 100, generator=generator)[groups], torch.randn(500, 100, generator=generator)
    task = task_for("binary", "ab", labels)
    heads = [probe.fit_head(task, [features], labels, np.arange(240), known) for known in (groups, None)]
    grouped, single = ((unseen @ weight.T).abs().mean() for weight, _ in heads)
    assert grouped < 0.5 and single > 4 * grouped


def test_a_pause_keeps_the_part_that_is_done_for_the_next_version(notebook, monkeypatch, seen):
    config = notebook.config(recipe="augment = None", probe=True, test=False, **MODEL)
    with monkeypatch.context() as patch:
        pause_after(patch, 2)
        run = kit.train(config)
    assert run.state == "paused" and "16 of 42 images embedded" in run.status["reason"]
    notebook.next_version()
    seen.clear()
    run = kit.resume()
    assert run.state == "finished" and sum(size for size in seen if size > 1) == 42 - 16
    whole = kit.train(changed(config, name="whole", out=None, cache=notebook.root / "temp/other"))
    assert run.oof.equals(whole.oof)


def test_features_are_the_backbones_and_are_made_once(config, colours, tmp_path, seen, monkeypatch):
    model = timm.create_model("test_vit", img_size=32, num_classes=0).eval()
    torch.save(model.state_dict(), tmp_path / "own.pt")
    config = changed(config, weights=tmp_path / "own.pt", cache_size=32)

    def expected(file):
        pixels = torch.tensor(np.array(Image.open(colours / file))).permute(2, 0, 1)[None]
        return model(pixels / 127.5 - 1)[0].detach()

    with monkeypatch.context() as patch, pytest.raises(kit.UserError, match="24 of 60 images embedded"):
        pause_after(patch, 3)
        kit.embed(config)
    features = kit.embed(config)
    assert np.array_equal(kit.embed(config), features) and sum(seen) == len(ROWS)
    np.testing.assert_allclose(features[41], expected("train/041.png"), atol=1e-4)
    np.testing.assert_allclose(kit.embed(config, split="test")[0], expected("test/068.png"), atol=1e-4)

    torch.save(timm.create_model("test_vit", img_size=32).state_dict(), tmp_path / "own.pt")
    other = kit.embed(config)
    assert not np.allclose(other, features) and not np.allclose(kit.embed(changed(config, size=48)), other)
    for file in tmp_path.rglob("features-*.ckpt"):
        file.write_bytes(file.read_bytes()[:-9])
    assert np.array_equal(kit.embed(config), other)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (PLAIN_MODEL + "def forward(model, batch): return model(batch.images).tanh() * 3", "does not end with that"),
        ("import kitlib as kit\nclass Mine(kit.Task):\n    outputs = 7", "cannot fit the outputs"),
    ],
)
def test_a_recipe_whose_last_layer_cannot_be_fitted_is_refused(colours, tmp_path, recipe, message):
    with pytest.raises(kit.UserError, match=message):
        kit.train(settings(colours, tmp_path / "run", recipe, probe=True))


def test_duplicates_are_shown_marked_and_kept_in_one_fold(config, colours, tmp_path, monkeypatch):
    data = shutil.copytree(colours, tmp_path / "data")
    for copy in "001", "002", "004", "005":  # not identical, which the folds would notice by themselves
        pixels = np.array(Image.open(data / "train/000.png"))
        pixels[0, int(copy)] ^= 7
        Image.fromarray(pixels).save(data / f"train/{copy}.png")
    titles = []
    monkeypatch.setattr(plt, "show", lambda: titles.extend(axes.get_title() for axes in plt.gcf().axes))
    config = changed(config, data=data, test=False)
    config.group = kit.plots.duplicates(config, count=10, similarity=0.9999)
    assert [list(ids) for ids in config.group] == [["000", "001", "002", "004", "005"]]
    assert sum("different labels" in title for title in titles) == 8 and "different folds" in "".join(titles)
    assert kit.train(config).oof.fold[[0, 1, 2, 4, 5]].nunique() == 1


def test_the_search_in_blocks_finds_what_the_matrix_of_all_pairs_shows(monkeypatch):
    monkeypatch.setattr("kitlib.training.features.CELLS", 7 * 7)
    features = np.random.default_rng(0).normal(size=(50, 16)).astype(np.float32)
    features[[20, 49]], features[9] = features[3] + 0.01 * features[[1, 2]], features[8]
    centred = features - features.mean(0)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    pairs, sets = most_alike(features, 12, 0.99)
    assert [value for value, *_ in pairs] == pytest.approx(np.sort(np.triu(unit @ unit.T, 1), None)[:-13:-1], 1e-4)
    assert all(value == pytest.approx(unit[first] @ unit[second], 1e-4) for value, first, second in pairs)
    assert sorted(rows.tolist() for rows in sets) == [[3, 20, 49], [8, 9]]


def test_a_recipes_model_that_computes_otherwise_gets_its_own_features(config, tmp_path):
    """The two have the same layers and weights."""
    for pool in "avg", "max":
        recipe = tmp_path / f"{pool}.py"
        call = f"kit.backbone(config, task.outputs, global_pool={pool!r})"
        recipe.write_text(f"def build_model(config, task):\n    return {call}\n")
        run = kit.train(changed(config, recipe=recipe, out=tmp_path / pool, folds=1, test=False))
    alone = kit.train(changed(run.config, out=tmp_path / "other/max"))
    pd.testing.assert_frame_equal(run.oof, alone.oof)


def test_a_skipped_test_image_gets_no_features(config, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    (data / "test/067.png").write_bytes(b"cut")
    features = kit.embed(changed(config, data=data, missing="skip"), "test")
    assert np.isnan(features).any(axis=1).tolist() == [False, True] + [False] * 7


def test_duplicates_keep_the_groups_of_a_column(config):
    config = changed(labelled(config, label=NAMES[COLOUR], site=ROWS // 2), target="label", group="site")
    config.group = kit.plots.duplicates(config, similarity=0.999)
    assert (kit.train(config).oof.groupby(ROWS // 2)["fold"].nunique() == 1).all()
