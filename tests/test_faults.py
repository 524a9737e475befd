"""Each fault ends in recovery from the last good state, or in a refusal that names it."""

import errno
import os
import resource
import shutil
import signal

import pytest
import torch
from PIL import Image
from runs import PLAIN_MODEL, plain, results, settings

import kitlib as kit
from kitlib.base.files import locked
from kitlib.loading.prepare import Builder, Shrinker
from kitlib.training.run import Run


@pytest.fixture(scope="module")
def whole(digits, tmp_path_factory):
    return results(kit.train(settings(digits, tmp_path_factory.mktemp("whole") / "run", plain())).folder)


@pytest.fixture(scope="module")
def first_session(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paused")
    kit.train(settings(digits, folder / "run", plain(), session_steps=4, save_minutes=0))
    return folder


@pytest.fixture
def paused(first_session, tmp_path):
    return Run(shutil.copytree(first_session, tmp_path, dirs_exist_ok=True) / "run")


def checkpoints(run, fold=0):
    return sorted((run.folder / f"fold{fold}").glob("checkpoint-*"), key=lambda path: int(path.stem.split("-")[1]))


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip, cut])
def test_a_damaged_checkpoint_falls_back_on_the_one_before(damage, paused, whole, capsys):
    older, newest = checkpoints(paused)
    damage(newest)
    assert results(kit.resume(paused).folder) == whole
    assert f"Going on from {older.name}" in capsys.readouterr().err


def test_without_a_good_checkpoint_the_run_does_not_restart(paused):
    for path in checkpoints(paused):
        flip(path)
    with pytest.raises(kit.UserError, match="No good checkpoint is left"):
        kit.resume(paused)
    assert (paused.state, len(checkpoints(paused))) == ("failed", 2)


@pytest.mark.parametrize(
    "name", ["fold0/result.ckpt", "fold0/best.safetensors", "history.csv", "status.json", "oof.csv"]
)
def test_what_follows_from_a_checkpoint_is_made_again(name, digits, tmp_path, whole):
    run = kit.train(settings(digits, tmp_path / "run", plain(), session_steps=8))
    cut(run.folder / name)
    run = kit.resume(run)
    assert results(run.folder) == whole
    assert len(run.history) == 4


@pytest.mark.parametrize("name", ["settings.json", "data.json", "folds.ckpt", "fold0/task.json", "cache-used.json"])
def test_other_damaged_files_are_named(name, paused):
    cut(paused.folder / name)
    with pytest.raises(kit.UserError, match=name):
        kit.resume(paused.folder)


def test_a_damaged_cache_is_mended(paused, whole):
    flip(next(paused.folder.parent.glob("kitlib-cache/*/images.bin")))
    assert results(kit.resume(paused).folder) == whole


def test_a_full_disk_keeps_the_last_checkpoint(paused, whole):
    before, limits = checkpoints(paused), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (before[-1].stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(kit.UserError, match="disk is full"):
            kit.resume(paused)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(paused) == before
    assert results(kit.resume(paused).folder) == whole


def test_a_read_only_output_is_named(paused, monkeypatch):
    def refuse(*arguments, **options):  # permissions do not bind root, who often runs tests
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr("kitlib.base.files.open", refuse, raising=False)
    with pytest.raises(kit.UserError, match=f"{paused.folder}(.|\n)*read-only"):
        kit.resume(paused)


@pytest.mark.parametrize("what", ["images", "labels"])
def test_changed_data_is_refused(what, digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data")
    run = kit.train(settings(data, tmp_path / "run", plain(), session_steps=1))
    if what == "images":
        Image.open(data / "train" / "003.png").rotate(90).save(data / "train" / "003.png")
    else:
        (data / "train.csv").write_text((data / "train.csv").read_text().replace("zero", "one", 1))
    with pytest.raises(kit.UserError, match=f"What differs: {what}"):
        kit.resume(run)


def test_two_processes_cannot_share_a_run_folder(paused, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with locked(paused.folder), pytest.raises(kit.UserError, match="in use by another process"):
        kit.resume(paused)
    assert paused.state == "paused"


@pytest.mark.parametrize(
    ("poison", "told"),
    [("loss = loss * float('nan')", "loss is NaN"), ("model[0].weight.data[0, 0, 0, 0] = float('inf')", "NaN")],
)
def test_a_diverged_state_never_replaces_a_good_one(poison, told, digits, tmp_path, whole, monkeypatch):
    monkeypatch.setenv("POISON", "1")
    text = "import os\n" + plain(f"if epoch == 1 and 'POISON' in os.environ:\n    {poison}")
    with pytest.raises(kit.UserError, match=f"diverged in epoch 2.*{told}"):
        kit.train(settings(digits, tmp_path / "run", text, save_minutes=0))
    monkeypatch.delenv("POISON")
    assert results(kit.resume(tmp_path / "run").folder) == whole


def test_an_overflow_that_poisons_batchnorm_is_not_saved(digits, tmp_path):
    text = "def forward(model, batch):\n    return model(batch.images * (1e9 if '000' in batch.ids else 1))\n"
    with pytest.raises(kit.UserError, match=r"running_(mean|var) holds NaN(.|\n)*fp32"):
        kit.train(settings(digits, tmp_path / "run", text, precision="fp16", folds=5, save_minutes=0))


@pytest.mark.parametrize("signals", [1, 2])
def test_an_interrupted_cell_is_run_again(signals, digits, tmp_path, whole, monkeypatch):
    monkeypatch.setenv("SIGNALS", str(signals))
    send = "for _ in range(int(os.environ.pop('SIGNALS', 0)) if epoch else 0):\n    signal.raise_signal(signal.SIGINT)"
    config, handler = (
        settings(digits, tmp_path / "run", "import os, signal\n" + plain(send)),
        signal.getsignal(signal.SIGINT),
    )
    if signals == 1:
        assert kit.train(config).status["step"] == 4
    else:
        with pytest.raises(KeyboardInterrupt):
            kit.train(config)
    assert signal.getsignal(signal.SIGINT) is handler
    assert results(kit.train(config).folder) == whole


def test_an_error_in_the_recipe_is_raised_and_recorded(digits, tmp_path):
    with pytest.raises(ZeroDivisionError):
        kit.train(settings(digits, tmp_path / "run", plain("loss = loss + 0 / (1 - epoch)"), save_minutes=0))
    status = Run(tmp_path / "run").status
    assert (status["state"], status["step"]) == ("failed", 3)
    assert "loss = loss + 0 / (1 - epoch)" in status["error"]


def test_running_out_of_device_memory_gives_the_settings_to_use(digits, tmp_path):
    with pytest.raises(kit.UserError, match="batch_size=4 and accumulate=2"):
        kit.train(settings(digits, tmp_path / "run", plain("raise torch.OutOfMemoryError()")))


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("model=model, optimizer=optimizer", "model=model", "SGD would be lost"),
        ("optimizer=optimizer)", "optimizer=optimizer, count=3)", "needs state_dict"),
        ("fold.place(build_model(fold.config, fold.task))", "build_model(fold.config, fold.task)", "fold.place"),
        ("        fold.validate(model)", "        list(fold.batches())", "twice"),
    ],
)
def test_a_loop_that_could_not_resume_is_refused(old, new, told, digits, tmp_path):
    with pytest.raises(kit.UserError, match=told):
        kit.train(settings(digits, tmp_path / "run", plain().replace(old, new)))


def test_no_step_reads_from_the_device(digits, tmp_path, monkeypatch):
    from kitlib.training.fold import Fold

    step, steps = Fold.step, []

    def watched(*arguments):
        with torch.profiler.profile() as profile:
            step(*arguments)
        steps.append({event.name for event in profile.events()})

    monkeypatch.setattr(Fold, "step", watched)
    kit.train(settings(digits, tmp_path / "run", plain().replace(PLAIN_MODEL, "import torch\n"), session_steps=2))
    assert "aten::convolution_backward" in steps[1] and "aten::item" not in steps[1]


def test_a_pause_in_the_cache_does_not_decode_what_was_read_ahead(digits, tmp_path):
    decoded, at_pause = [], []

    def preprocess(image):
        decoded.append(1)
        assert builder.pool.stopped.wait(60)  # as a slow image would, it lasts until the pause
        return image

    def tick(done, total, kept):
        if decoded:
            at_pause.append(len(decoded))
            raise KeyboardInterrupt

    builder = Builder(Shrinker(kit.read(digits), 16, preprocess), tmp_path, workers=1, tick=tick)
    with pytest.raises(KeyboardInterrupt):
        builder.build()
    assert len(decoded) == at_pause[0]  # more than 16 are waiting
