"""Real torch_xla on eight virtual CPU devices. Each session is a process of its own, since XLA cannot be unloaded."""

import collections
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from runs import RANDOM_MODEL, command, flags, plain, results, settings
from test_own_task import EXAMPLES

import kitlib as kit
from kitlib.training.run import Run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xla,
    pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla"),
]

WATCHED = """
import json
import torch_xla
import torch_xla.debug.metrics as counters

default_fit = fit

def fit(fold):
    batches = fold.batches

    def watched():
        for batch in batches():
            sharding = torch_xla._XLAC._get_xla_sharding_spec(batch.targets)
            reads = (counters.metric_data("TransferFromDeviceTime") or [0])[0]
            yield batch
            reads = (counters.metric_data("TransferFromDeviceTime") or [0])[0] - reads
            fallbacks = [name for name in counters.counter_names() if name.startswith("aten::")]
            compiled = (counters.metric_data("CompileTime") or [0])[0]
            print("STEP", json.dumps([sharding, list(batch.images.shape), reads, fallbacks, compiled]))

    fold.batches = watched
    default_fit(fold)
"""
NOTE_IDS = """
real = [name for name, valid in zip(batch.ids, batch.valid.cpu().tolist()) if valid]
with open(fold.config.out + "/../seen", "a") as seen:
    seen.write("".join(f"{epoch} {name}\\n" for name in real))
"""


@pytest.fixture(autouse=True)
def jax_is_not_imported(tmp_path_factory, monkeypatch):
    """The TPU image has a JAX of any version, which would be a second claimant to the chips."""
    folder = tmp_path_factory.mktemp("stand-in")
    (folder / "jax.py").write_text("raise SystemExit('JAX was imported')")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def succeed(*arguments):
    done = command(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_steps_are_sharded_static_and_stay_on_the_device(digits, tmp_path):
    changes = {"device": "xla", "only_folds": [0], "epochs": 8, "batch_size": 16, "lr": 3e-3}
    output = succeed("train", *flags(settings(digits, tmp_path / "run", RANDOM_MODEL + WATCHED, **changes)))
    steps = [json.loads(line[5:]) for line in output.splitlines() if line.startswith("STEP")]
    assert len(steps) == 16
    for sharding, shape, reads, fallbacks, _ in steps:
        assert "devices=[8]" in sharding
        assert (shape, reads, fallbacks) == ([16, 3, 32, 32], 0, [])
    assert steps[-1][4] == steps[2][4]  # the count of compilations at the end, and after the first epoch
    loss = Run(tmp_path / "run").history["train_loss"]
    assert loss.iloc[-1] < 0.7 * loss.iloc[0]


def test_the_steps_own_operations_compute_what_pytorchs_do_and_gather_no_batch(tmp_path):
    script = Path(__file__).with_name("xla_operations.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    gathers = json.loads(done.stdout.splitlines()[-1])
    assert gathers["own"] == 0 < gathers["native"]


@pytest.mark.long  # .ci/run always runs it on the TPU image's versions
def test_a_small_run_ends_in_a_submission(digits, tmp_path):
    succeed("train", *flags(settings(digits, tmp_path / "run", plain(), device="xla", only_folds=[0], epochs=1)))
    submission, sample = (
        pd.read_csv(path) for path in (tmp_path / "run/submission.csv", digits / "sample_submission.csv")
    )
    assert list(submission["id"]) == list(sample["id"])


def test_a_session_resumes_bit_for_bit_with_a_short_last_batch(tmp_path):
    script = Path(__file__).with_name("device_loops.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "8 virtual XLA devices on the CPU (not a TPU) in bf16" in done.stdout
    seen = json.loads(done.stdout.splitlines()[-1])
    epoch = [{"rows": rows, "sharded": rows == 16, "reads": 0} for rows in (16, 16, 5)]
    assert seen["steps"] == epoch * 4  # two epochs, whole and in three sessions
    assert seen["notes"]["rows"] == 2 * 37


@pytest.mark.long
def test_a_run_moves_between_devices_and_sees_each_sample_once_an_epoch(digits, tmp_path):
    text = plain(NOTE_IDS).replace(
        "torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)", "kit.adamw(model, 3e-3)"
    )
    run = kit.train(settings(digits, tmp_path / "run", text, only_folds=[0], epochs=3, session_steps=2))
    assert "8 virtual XLA devices" in succeed("resume", run.folder, "--device=xla", "--session-steps=3")
    assert kit.resume(run, device="cpu", processes=2, session_steps=2).status["step"] == 7
    assert kit.resume(run, processes=1).state == "finished"
    seen = collections.Counter((tmp_path / "seen").read_text().splitlines())
    training = {f"{number:03d}" for number in range(42)} - set(run.oof["id"])
    assert seen == {f"{epoch} {name}": 1 for epoch in range(3) for name in training}
    assert run.status["score"] > 0.8


@pytest.mark.long
def test_dropout_resumes_bit_for_bit_and_predictions_are_the_cpus(digits, tmp_path):
    text = plain().replace("nn.Tanh()", "nn.Dropout(0.5)")
    changes = {"device": "xla", "only_folds": [0], "tta": 8, "sample": tmp_path / "form.csv"}
    form = pd.read_csv(digits / "sample_submission.csv", dtype=str)[["id"]]
    form.assign(zero=0, one=0, two=0).to_csv(changes["sample"], index=False)
    succeed("train", *flags(settings(digits, tmp_path / "whole", text, **changes)))
    succeed("train", *flags(settings(digits, tmp_path / "cut", text, session_steps=4, **changes)))
    succeed("resume", tmp_path / "cut")
    assert results(tmp_path / "cut") == results(tmp_path / "whole")
    kit.predict(tmp_path / "cut", digits, tmp_path / "cpu.csv", changes["sample"], device="cpu")
    tables = [pd.read_csv(path) for path in (tmp_path / "cut" / "submission.csv", tmp_path / "cpu.csv")]
    pd.testing.assert_frame_equal(*tables, atol=0.02)  # bf16


@pytest.mark.long
def test_a_recipes_task_of_embeddings_steps_without_reading_from_the_device(digits, tmp_path):
    text = EXAMPLES["ArcFace embeddings"] + WATCHED
    output = succeed("train", *flags(settings(digits, tmp_path / "run", text, device="xla", folds=1, epochs=1)))
    steps = [json.loads(line[5:]) for line in output.splitlines() if line.startswith("STEP")]
    assert [(reads, fallbacks) for _, _, reads, fallbacks, _ in steps] == [(0, [])] * 5
    assert len(pd.read_csv(tmp_path / "run/submission.csv").label[0].split()) == 128
