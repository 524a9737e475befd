"""However a run is cut into sessions, it ends with the bytes of the uninterrupted one."""

import itertools
import shutil

import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
from clocks import counting
from runs import CASES, PLAIN_MODEL, plain, results, settings, write_flowers

import kitlib as kit
from kitlib.loading.prepare import Cache
from kitlib.runs.checkpoint import Checkpoints
from kitlib.session.devices import Device


@pytest.fixture(scope="module")
def flowers(shared, tmp_path_factory):
    return write_flowers(shared, tmp_path_factory.mktemp("flowers"))


@pytest.fixture
def short_sessions(inject):
    def install(allowed):
        inject(clock=counting(allowed, stops := set()))
        return stops

    return install


@pytest.mark.parametrize(
    "case", [case if case == "built-in" else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_many_sessions_equal_one(case, flowers, tmp_path, short_sessions):
    if case == "albumentations":
        pytest.importorskip("albumentations")
    text, changes = CASES[case]
    whole = kit.train(settings(flowers, tmp_path / "whole", text, **changes))
    stops = short_sessions(itertools.cycle([6, 5, 10, 4, 9]))
    for workers in itertools.islice(itertools.cycle([0, 1, 3]), 60):
        cut = kit.train(settings(flowers, tmp_path / "cut", text, workers=workers, **changes))
        if cut.state == "finished":
            break
    assert cut.status["sessions"] > 5
    assert results(cut.folder) == results(whole.folder)
    assert len(results(cut.folder)) == 6
    columns = ["fold", "epoch", "step", "train_loss", "val_loss", "score", "lr"]
    pd.testing.assert_frame_equal(cut.history[columns], whole.history[columns], rtol=1e-5)
    if case == "built-in":
        assert stops & {"step", "first step"} and stops & {"validation", "scoring"} and len(stops) > 3
    if case == "scaler":
        scalers = [Checkpoints(run.folder / "fold1").latest()["scaler"] for run in (whole, cut)]
        assert scalers[0] == scalers[1]
        assert scalers[0]["scale"] > 1 and (scalers[0]["_growth_tracker"] > 0 or scalers[0]["scale"] < 65536)


@pytest.mark.slow
def test_a_pause_at_each_place_of_a_run_changes_nothing(digits, tmp_path, short_sessions, monkeypatch):
    whole = kit.train(settings(digits, tmp_path / "whole", plain(), batch_size=16))
    budget = [0]
    stops = short_sessions(iter(lambda: budget[0], None))
    for pieces in range(100):
        budget[0], out = pieces, tmp_path / f"cut{pieces}"
        if kit.train(settings(digits, out, plain(), batch_size=16)).state == "finished":
            break
        budget[0] = 1000
        assert results(kit.resume(out).folder) == results(whole.folder)
    assert {"fold start", "epoch start", "epoch end", "validation", "scoring", "prediction"} <= stops


def test_resuming_reads_no_image_that_was_trained_on_already(digits, tmp_path, monkeypatch):
    run = kit.train(settings(digits, tmp_path / "run", plain(), epochs=1, only_folds=[0], session_steps=2))
    example, loaded = Cache.example, set()
    monkeypatch.setattr(Cache, "example", lambda cache, row: loaded.add((len(cache), row)) or example(cache, row))
    assert kit.resume(run).state == "finished"
    assert sum(images == 42 for images, _ in loaded) == 5 + 21  # the last batch, and the validation


def test_each_session_has_the_whole_limit_and_keeps_it(digits, tmp_path, manual_clock):
    """On a clock that only the recipe moves: each batch, trained or validated, takes an hour."""
    text = "import clocks\n" + plain() + "\ndef forward(model, batch):\n"
    text += "    clocks.spend(1)\n    return model(batch.images)\n"
    ends = [0]
    for _ in range(9):
        run = kit.train(settings(digits, tmp_path / "run", text, only_folds=[0], hours=5.9))
        ends.append(manual_clock.now() / 3600)
        if run.state == "finished":
            break
    assert run.state == "finished" and 14 <= ends[-1] <= 17  # a validation that was paused is repeated
    assert all(0 < end - start <= 5 for start, end in itertools.pairwise(ends))


def test_the_best_epoch_of_an_earlier_session_stays_the_best(digits, tmp_path):
    text = "import os\n" + plain() + "\ndef metric(targets, predictions):\n    return float(os.environ['SCORE'])\n"
    text = text.replace("fold.validate(model)", 'fold.validate(model, keep="best")')
    kept = []
    for score in ("0.9", "0.2", "0.5"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SCORE", score)
            run = kit.train(settings(digits, tmp_path / "run", text, epochs=len(kept) + 1, only_folds=[0]))
        kept.append([(run.folder / name).read_bytes() for name in ("oof.csv", "fold0/best.safetensors")])
    assert list(run.history["score"]) == [0.9, 0.2, 0.5]
    assert kept[0] == kept[1] == kept[2]


def test_the_metric_sees_the_whole_fold_once_and_no_padding(digits, tmp_path, monkeypatch, capsys):
    text = plain() + "\ndef metric(targets, predictions):\n    print('SCORED', len(targets))\n    return 0\n"
    loose = kit.train(settings(digits, tmp_path / "loose", text, only_folds=[0]))
    capsys.readouterr()
    monkeypatch.setattr(Device, "static", True)  # as on a TPU, every batch is filled up to 8
    padded = kit.train(settings(digits, tmp_path / "padded", text, only_folds=[0]))
    scored = [line for line in capsys.readouterr().out.splitlines() if line.startswith("SCORED")]
    assert scored == ["SCORED 21"] * 3  # each epoch, and the out-of-fold score
    columns = ["train_loss", "val_loss"]
    pd.testing.assert_frame_equal(padded.history[columns], loose.history[columns], rtol=1e-4)
    assert (padded.folder / "submission.csv").read_text() == (loose.folder / "submission.csv").read_text()


def test_accumulating_equals_one_large_batch_also_in_a_short_last_group(digits, tmp_path):
    weights = []
    for size, accumulate in ((16, 1), (4, 4)):
        run = kit.train(settings(digits, tmp_path / str(size), plain(), batch_size=size, accumulate=accumulate))
        weights.append(safetensors.torch.load_file(run.folder / "fold0" / "last.safetensors"))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)


def test_a_last_batch_of_one_image_trains_batchnorm_and_counts_once(digits, tmp_path):
    run = kit.train(settings(digits, tmp_path / "run", batch_size=10, epochs=1))
    assert sorted(run.oof["id"]) == sorted(pd.read_csv(digits / "train.csv", dtype=str)["id"])
    assert run.status["step"] == 6


def test_early_stopping_counts_across_sessions(digits, tmp_path):
    text = plain() + "\ndef metric(targets, predictions):\n    return 0.5\n"
    config = settings(digits, tmp_path / "run", text, epochs=9, patience=2, folds=1, session_steps=4)
    while (run := kit.train(config)).state == "paused":
        pass
    assert list(run.history["epoch"]) == [0, 1, 2]


def test_the_third_session_needs_only_the_seconds_output(digits, tmp_path):
    whole = kit.train(settings(digits, tmp_path / "whole"))
    first = kit.train(settings(digits, tmp_path / "1" / "run", session_steps=7))
    before = {path: path.read_bytes() for path in first.folder.rglob("*") if path.is_file()}
    second = kit.resume(first.folder, tmp_path / "2" / "run", session_steps=2)
    assert before == {path: path.read_bytes() for path in first.folder.rglob("*") if path.is_file()}
    shutil.rmtree(tmp_path / "1")
    third = kit.resume(second.folder, tmp_path / "3" / "run")
    assert results(third.folder) == results(whole.folder)
    model = timm.create_model("test_efficientnet", num_classes=3)
    model.load_state_dict(safetensors.torch.load_file(third.folder / "fold0" / "best.safetensors"))


def test_data_larger_than_the_memory_budget_resumes_exactly(digits, tmp_path):
    small = {"text": plain(), "memory_gb": 2e-6, "storage": "jpeg", "only_folds": [0]}
    whole = kit.train(settings(digits, tmp_path / "whole", **small))
    assert whole.read("cache-used")["block"] > 0
    kit.train(settings(digits, tmp_path / "cut", session_steps=2, **small))
    cut = kit.resume(tmp_path / "cut", memory_gb=8)  # a larger machine keeps the order
    assert results(cut.folder) == results(whole.folder)


def test_a_recipe_may_break_out_and_never_validate(digits, tmp_path):
    text = plain().replace("        fold.validate(model)", "        break")
    run = kit.train(settings(digits, tmp_path / "run", text))
    assert (run.state, len(run.oof), list(run.history["epoch"])) == ("finished", 42, [0, 0])


def test_a_hand_written_model_may_use_view(digits, tmp_path):
    text = (
        PLAIN_MODEL
        + "\ndef forward(model, batch):\n    x = model[:2](batch.images)\n    return model[3](x.view(len(x), -1))\n"
    )
    assert kit.train(settings(digits, tmp_path / "run", text, epochs=6, lr=3e-3)).status["score"] > 0.8


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_a_t4_gets_fp16_although_it_claims_bf16(capability, precision, monkeypatch):
    from kitlib.session.devices import Cuda

    answers = {"device_count": 1, "get_device_capability": capability, "is_bf16_supported": True}
    for name in (*answers, "set_device", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers.get(name))
    assert Cuda().precision == precision


def test_thawing_early_draws_and_validation_inside_an_epoch_resume_exactly(digits, tmp_path):
    text = plain("loss = loss * weight\nif epoch == 2:\n    fold.validate(model)")
    text = text.replace(
        "    optimizer =", "    weight = 1 + torch.rand(())\n    model[0].requires_grad_(False)\n    optimizer ="
    )
    text = text.replace("        model.train()", "        if epoch == 1:\n            model.requires_grad_(True)")
    changes = {"epochs": 4, "only_folds": [0]}
    whole = kit.train(settings(digits, tmp_path / "whole", text, **changes))
    while (cut := kit.train(settings(digits, tmp_path / "cut", text, session_steps=2, **changes))).state == "paused":
        pass
    assert results(cut.folder) == results(whole.folder)
    assert list(cut.history["val_loss"]) == list(whole.history["val_loss"])


def test_one_overflow_under_the_scaler_is_skipped(digits, tmp_path):
    text = (
        plain("if batch.rows[0] == first.setdefault(epoch, batch.rows[0]):\n    loss = loss * float('inf')")
        + "first = {}"
    )
    run = kit.train(settings(digits, tmp_path / "run", text, precision="fp16", save_minutes=0, only_folds=[0]))
    assert run.state == "finished" and run.history["train_loss"].notna().all()


def test_a_model_that_reads_its_state_dicts_version_resumes(digits, tmp_path):
    text = "import torchvision\nbuild_model = lambda config, task: torchvision.models.MNASNet(0.1, task.outputs)"
    kit.train(settings(digits, tmp_path / "run", text, session_steps=1, epochs=1, only_folds=[0]))
    assert kit.resume(tmp_path / "run").state == "finished"


@pytest.mark.slow
def test_a_block_shuffle_of_sorted_classes_learns_as_well_as_a_full_one(tmp_path):
    from sklearn.datasets import load_digits

    digits = load_digits()
    table = pd.DataFrame((digits.data * 15).astype(int)).add_prefix("pixel").assign(label=digits.target)
    table.sort_values("label").to_csv(tmp_path / "sorted.csv", index=False)
    scores = {}
    for memory in (None, 2e-5):
        changes = {"batch_size": 32, "folds": 1, "lr": 3e-3, "memory_gb": memory, "storage": "raw"}
        run = kit.train(
            settings(
                tmp_path / "sorted.csv", tmp_path / f"run{bool(memory)}", PLAIN_MODEL + "augment = None", **changes
            )
        )
        scores[run.read("cache-used")["block"] > 0] = run.status["score"]
    assert scores[True] >= scores[False] - 0.03 > 0.85
