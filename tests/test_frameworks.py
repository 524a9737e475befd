"""Runs docs/frameworks.md on real images."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import kitlib as kit

pytestmark = [pytest.mark.frameworks, pytest.mark.slow]

PAGE = (Path(__file__).parent.parent / "docs" / "frameworks.md").read_text()
SETUP, *EXAMPLES = re.findall(r"```py(?:thon)?\n(.*?)```", PAGE, re.DOTALL)


def example(framework):
    if not find_spec(framework):
        pytest.skip(f"needs {framework}: see requirements-frameworks.txt")
    return next(code for code in EXAMPLES if re.search(rf"^(import|from) {framework}", code, re.MULTILINE))


@pytest.fixture
def page(shared, tmp_path, monkeypatch):
    """The page's names after its first block. `seen` gathers the rows of the training batches that are handed out."""
    (tmp_path / "images").mkdir()
    for name in ("roses", "sunflowers"):
        (tmp_path / "images" / name).symlink_to(shared / "flowers" / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    # Beside torch_xla, Lightning asks for the kind of TPU before it counts the chips, also when there are none.
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    monkeypatch.setenv("USE_TORCH_XLA", "0")  # for accelerate, under Catalyst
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
