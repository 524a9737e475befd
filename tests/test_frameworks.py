"""Runs the frameworks of docs/own-loop.md and the examples in frameworks/ on real images."""

import itertools
import re
import shutil
import signal
from importlib.util import find_spec
from pathlib import Path

import clocks
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import kitlib as kit

pytestmark = [pytest.mark.frameworks, pytest.mark.slow]

PAGE = (Path(__file__).parent.parent / "docs" / "own-loop.md").read_text().partition("## Other models")[2]
*IN_SESSION, SETUP = re.findall(r"```py(?:thon)?\n(.*?)```", PAGE, re.DOTALL)
WITH_LOADER = [file.read_text() for file in Path(__file__).with_name("frameworks").glob("with_*.py")]


def example(framework, examples=WITH_LOADER):
    if not find_spec(framework):
        pytest.skip(f"needs {framework}: see requirements-frameworks.txt")
    return next(code for code in examples if re.search(rf"^(import|from) {framework}", code, re.MULTILINE))


@pytest.fixture(autouse=True)
def beside_torch_xla(monkeypatch):
    # Lightning asks for the kind of TPU before it counts the chips, also when there are none.
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    monkeypatch.setenv("USE_TORCH_XLA", "0")  # for accelerate, under Catalyst


@pytest.fixture
def version(shared, tmp_path, monkeypatch):
    """Runs code as a saved version, with the last one's output attached. Gives its names, and its optimizer steps."""
    root = tmp_path / "kaggle"
    (root / "input").mkdir(parents=True)
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(root))
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    for name in ("roses", "sunflowers"):
        (root / "input/flowers" / name).mkdir(parents=True)
        for photograph in sorted((shared / "flowers" / name).glob("*.jpg"))[:12]:
            shutil.copy(photograph, root / "input/flowers" / name)

    def run(code, attach=True, on_step=lambda count: None):
        last, working, steps = root / "input/last", root / "working", []
        shutil.rmtree(last, ignore_errors=True)
        if working.exists():
            working.rename(last)
        if not attach:
            shutil.rmtree(last, ignore_errors=True)
        working.mkdir()
        monkeypatch.chdir(working)

        def witness(optimizer, *arguments):
            steps.append(float(optimizer.param_groups[0]["params"][0].detach().double().sum()))
            on_step(len(steps))

        names = {"__name__": "page"}
        with register_optimizer_step_post_hook(witness):
            exec(code.replace('"images"', repr(str(root / "input/flowers"))), names)
        return names, steps

    return run


@pytest.mark.parametrize(
    ("framework", "pieces", "expected"),
    [("torchvision", 7, [4, 4, 1]), ("fastai", 1, [2, 2, 2]), ("lightning", 1, [3, 3, 3])],
)
def test_the_example_goes_on_in_the_next_kaggle_session(version, inject, framework, pieces, expected):
    code = example(framework, IN_SESSION)
    whole, all_steps = version(code)
    inject(clock=clocks.counting(itertools.repeat(pieces)))
    sessions = [version(code, attach=number > 0) for number in range(3)]
    assert [names["session"].paused for names, _ in sessions] == [True, True, False]
    assert [len(steps) for _, steps in sessions] == expected
    assert [step for _, steps in sessions for step in steps] == all_steps
    torch.testing.assert_close(sessions[-1][0]["model"].state_dict(), whole["model"].state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("framework", ["fastai", "lightning"])
def test_an_epoch_that_overruns_is_cut_off_and_done_again(version, manual_clock, framework):
    code = example(framework, IN_SESSION)
    whole, all_steps = version(code)
    epoch = len(all_steps) // 3

    def overrun(count):
        if count == epoch + 1:
            clocks.spend(9)
            signal.raise_signal(signal.SIGALRM)

    first, steps = version(code, attach=False, on_step=overrun)
    assert (first["session"].paused, steps) == (True, all_steps[: epoch + 1])
    second, steps = version(code)
    assert (second["session"].paused, steps) == (False, all_steps[epoch:])
    torch.testing.assert_close(second["model"].state_dict(), whole["model"].state_dict(), atol=0, rtol=0)


@pytest.fixture
def page(shared, tmp_path, monkeypatch):
    """The names after the loader's first block. `seen` gathers the rows of the training batches that are handed out."""
    (tmp_path / "images").mkdir()
    for name in ("roses", "sunflowers"):
        (tmp_path / "images" / name).symlink_to(shared / "flowers" / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    torch.manual_seed(0)
    names = {"__name__": "page", "seen": []}
    exec(SETUP, names)
    names["epochs"] = [[batch.rows.tolist() for batch in names["train"]] for _ in range(5)]
    names["train"].set_epoch(0)
    batches = kit.Loader.__iter__

    def watched(loader):
        for batch in batches(loader):
            if loader.shuffle:
                names["seen"].append(batch.rows.tolist())
            yield batch

    monkeypatch.setattr(kit.Loader, "__iter__", watched)
    return names


@pytest.mark.parametrize("framework", ["lightning", "fastai", "catalyst", "keras"])
def test_the_framework_learns_from_each_epochs_own_batches(page, framework):
    page["train"].set_epoch(1)  # as a second session would
    exec(example(framework), page)
    expected = [rows for epoch in page["epochs"][1:] for rows in epoch]
    assert page["seen"][: len(expected)] == expected
    assert page["accuracy"] > 0.75


@pytest.mark.parametrize("stop", [5, 16, 21])
def test_lightning_goes_on_at_the_next_batch(page, stop):
    exec(example("lightning").split("trainer = ")[0], page)
    lightning, module = page["lightning"], page["Classifier"](page["model"])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    first = lightning.Trainer(max_steps=stop, **quiet)
    first.fit(module, page["train"])
    first.save_checkpoint("stopped.ckpt")
    exec(SETUP, page)
    lightning.Trainer(max_steps=32, **quiet).fit(module, page["train"], ckpt_path="stopped.ckpt")
    assert page["seen"] == page["epochs"][0] + page["epochs"][1]


def test_lightning_goes_on_from_its_checkpoint_at_an_epochs_end(page):
    exec(example("lightning").split("trainer = ")[0], page)
    lightning, module = page["lightning"], page["Classifier"](page["model"])
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    first = lightning.Trainer(max_epochs=1, **quiet)
    first.fit(module, page["train"])
    exec(SETUP, page)
    saved = first.checkpoint_callback.best_model_path
    lightning.Trainer(max_epochs=2, **quiet).fit(module, page["train"], ckpt_path=saved)
    assert page["seen"] == page["epochs"][0] + page["epochs"][1]
