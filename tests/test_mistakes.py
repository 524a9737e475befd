"""What a beginner sees after each common mistake, in one real kernel."""

import dataclasses
import re

import pytest
from runs import PLAIN_MODEL, plain

pytestmark = pytest.mark.slow

TINY = "size=32, batch_size=16, epochs=1, folds=1, lr=0.01, pretrained=False, device='cpu', workers=0"


@dataclasses.dataclass
class Shown:
    ok: bool = True
    out: str = ""
    warnings: str = ""
    error: str = ""


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, source):
        shown = Shown()

        def collect(message):
            content = message["content"]
            if message["msg_type"] == "error":
                shown.error += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif content.get("name") == "stderr":
                shown.warnings += content["text"]
            else:
                shown.out += content.get("text") or content.get("data", {}).get("text/plain", "")

        reply = self.client.execute_interactive(source, output_hook=collect, timeout=600, stop_on_error=False)
        shown.ok = reply["content"]["status"] == "ok"
        return shown

    def train(self, name, more=""):
        return self.run(f"run = kit.train(kit.Config(data=DATA, name={name!r}, {TINY}, {more}))")

    def recipe(self, text):
        cell = f"%%recipe\n{text}"
        assert self.run(cell).ok
        return cell


def line_of(words, cell):
    (number,) = (number for number, line in enumerate(cell.splitlines(), 1) if words in line)
    return number


@pytest.fixture(scope="module")
def started(tmp_path_factory, digits):
    """The kernel, and what it showed when the recipe was run before the import."""
    from jupyter_client.manager import start_new_kernel

    folder = tmp_path_factory.mktemp("kernel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        manager, client = start_new_kernel(startup_timeout=300, cwd=folder)
    try:
        kernel = Kernel(client)
        kernel.run(f"%%recipe\n{PLAIN_MODEL}")
        imported = kernel.run(f"import os, kitlib as kit\nDATA = {str(digits)!r}")
        yield kernel, imported, kernel.train("early")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(started):
    return started[0]


def test_a_recipe_that_ran_before_the_import_is_taken_up(started):
    kernel, imported, trained = started
    assert "It is the recipe now" in imported.out
    assert "The recipe is the %%recipe cell as it last ran, with your edits." in trained.out
    assert "nn.Tanh()" in kernel.run("print(kit.find_run('early').recipe)").out


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("kit.Config(learning_rate=0.1)", "Did you mean 'lr'?"),
        ("%%time\nkit.Config(img_size=64)", "Did you mean 'size'?"),
        ("config = kit.Config()\nconfig.epoch = 3", "Did you mean 'epochs'?"),
        ("kit.Config().batchsize", "Did you mean 'batch_size'?"),
        ("kit.Config(DATA)", "Write them as in kit.Config(data=...)."),
        ("kit.Config(epochs='3')", "Give a whole number."),
        ("kit.Augment(rotation=15)", "Did you mean 'rotate'?"),
        ("kit.Train(kit.Config())", "Did you mean 'train'?"),
        ("kit.plots.curve", "Did you mean 'curves'?"),
        ("kit.find_run('early').histroy", "Did you mean 'history'?"),
        ("kit.resume('early', **dict(num_epochs=3))", "Did you mean 'epochs'?"),
    ],
)
def test_a_mistake_shows_its_cause_and_its_fix_and_nothing_else(kernel, cell, advice):
    assert kernel.run(cell).error.splitlines()[1:] == [advice]


def test_a_mistake_deep_in_kitlib_fails_its_cell_and_keeps_its_traceback_for_those_who_ask(kernel):
    shown = kernel.run("kit.inspect(kit.Config(data=DATA, target='lable'))")
    assert not shown.ok
    assert shown.error == kernel.run("import sys; print(sys.last_value, end='')").out
    assert "api/train.py" in kernel.run("%tb").error


def test_a_fault_of_kitlib_and_an_error_that_is_none_of_its_business_keep_their_tracebacks(kernel):
    kernel.recipe(plain())
    broken = "with mock.patch('kitlib.training.fold.duration', None):"
    fault = kernel.run(f"from unittest import mock\n{broken}\n    kit.train(kit.Config(data=DATA, name='bug', {TINY}))")
    assert "Traceback" in fault.error and "training/fold.py" in fault.error
    assert "Traceback" in kernel.run("def train(x): pass\ntrain(1, epochs=2)").error
    assert "Traceback" in kernel.run("[].histroy").error


@pytest.mark.parametrize("above", ["", "# my first try\n\n", "\n\n", "import math\n"])
@pytest.mark.parametrize(
    "wrong", ["size = 1 / 0", "size = = 1", "return 1", "size = unknown", "augment = kit.Augment(rotation=1)"]
)
def test_a_recipe_that_cannot_load_names_the_line_as_the_cell_numbers_it(kernel, above, wrong):
    cell = f"{above}%%recipe\nimport kitlib as kit\n\n{wrong}\n"
    error = kernel.run(cell).error
    assert re.findall(r"line (\d+)", error) == [str(line_of(wrong, cell))]
    assert f"\n    {wrong}" in error and len(error.splitlines()) <= 4


def test_a_recipe_under_a_comment_trains_and_the_word_in_a_string_is_left_alone(kernel):
    assert kernel.run(f"# a small model\n\n%%recipe\n{plain('marked = 1')}").ok
    assert kernel.run("print('''\n%%recipe\n''')").out == "\n%%recipe\n\n"
    shown = kernel.train("commented")
    assert shown.ok and "%%recipe" not in shown.warnings
    assert "marked = 1" in kernel.run("print(run.recipe)").out


def test_an_error_in_training_shows_the_recipes_lines_alone(kernel):
    cell = kernel.recipe(plain("wrong(batch)") + "\ndef wrong(batch):\n    return nn.Linear(5, 1)(batch.images)\n")
    lines = kernel.train("shapes").error.splitlines()
    assert lines[:4] == [
        f"The recipe, line {line_of('  wrong(batch)', cell)}, in fit:",
        "    wrong(batch)",
        f"The recipe, line {line_of('nn.Linear(5, 1)', cell)}, in wrong:",
        "    return nn.Linear(5, 1)(batch.images)",
    ]
    assert [line[:27] for line in lines[4:]] == ["RuntimeError: mat1 and mat2"]


def test_an_augmentation_that_does_not_fit_the_images_is_the_users_mistake(kernel):
    kernel.recipe(plain() + "import albumentations as A\naugment = A.Compose([A.RandomCrop(500, 500)])")
    _place, _line, cause, note = kernel.train("cropped").error.splitlines()
    assert "Crop size" in cause and note.startswith("augment raised this")


def test_a_wrong_name_inside_the_recipe_gets_the_right_one(kernel):
    kernel.recipe(plain("fold.config.learning_rate"))
    assert kernel.train("names").error.splitlines()[1::2] == ["    fold.config.learning_rate", "Did you mean 'lr'?"]


def test_a_function_of_the_recipe_with_no_result_is_named(kernel):
    kernel.recipe("def build_model(config, task): pass")
    assert kernel.train("nothing").error.startswith("The recipe's build_model returned nothing.")


def test_a_competitions_method_is_blamed_by_the_cells_line(kernel):
    cell = kernel.recipe("import kitlib as kit\nclass Mine(kit.Competition):\n  def table(self, split):\n    1 / 0")
    error = kernel.run("kit.inspect(kit.Config(data=DATA))").error
    assert f"failed, at line {line_of('1 / 0', cell)} of the recipe" in error


def test_an_interrupt_shows_where_the_recipe_was_and_no_traceback(kernel):
    kernel.recipe(plain("import signal; signal.raise_signal(2); signal.raise_signal(2)"))
    _place, line, said = kernel.train("interrupted").error.splitlines()
    assert "raise_signal" in line and said.startswith("Interrupted.")


def test_a_recipe_cell_that_was_not_run_or_lost_its_first_line_is_not_ignored_in_silence(kernel):
    kernel.run("from kitlib.training import recipe; recipe._cell = None  # as in a new kernel")
    kernel.run("augment = kit.Augment(rotate=5)\ndef fit(fold): pass")
    shown = kernel.train("forgotten", "model='test_resnet.r160_in1k', session_steps=1")
    kernel.run("del augment, fit")
    assert "No %%recipe cell has run in this kernel" in shown.warnings
    assert "does not use the fit, augment that you defined outside the recipe" in shown.warnings
    assert "The recipe is the default one." in shown.out


def test_when_the_hours_are_used_up_the_advice_is_one_that_works(kernel):
    kernel.recipe(plain())
    kernel.train("late", "hours=1e-6")
    late = kernel.run("run").out
    assert "restart it and run all cells" in late and "same cell" not in late
    kernel.train("late", "session_steps=1")
    assert "run the same cell" in kernel.run("run").out


def test_the_data_is_summarised_once_and_a_finished_run_says_that_nothing_was_trained(kernel):
    kernel.recipe(plain())
    inspected = kernel.run(f"data = kit.inspect(kit.Config(data=DATA, name='once', {TINY}))")
    first, again = kernel.train("once").out, kernel.train("once").out
    assert "Classes:" in inspected.out and "Classes:" not in first and "Training on the CPU" in first
    assert "Nothing was trained: this run had finished" in again and "Training on" not in again


def test_one_split_is_called_validation(started):
    said = started[2].out
    assert "is finished, with validation accuracy" in said
    assert not re.search("fold(?!er)", said.replace("/fold", ""), re.IGNORECASE)


def test_a_saved_version_shows_the_childs_mistake_alone_and_still_keeps_its_output(kernel, tmp_path):
    (tmp_path / "working").mkdir()
    variables = {"KAGGLE_KERNEL_RUN_TYPE": "Batch", "KITLIB_KAGGLE_ROOT": str(tmp_path)}
    kernel.run(f"os.environ.update({variables!r}); usual = get_ipython()._showtraceback")
    try:
        cell = kernel.recipe(plain("assert epoch < 0 or not os.path.exists('stop')\nopen('stop', 'w')") + "import os")
        place = f"The recipe, line {line_of('assert epoch', cell)}, in fit:"
        refused = kernel.train("saved", "target='lable'")
        assert not refused.ok and "'lable'" in refused.error and len(refused.error.splitlines()) == 2
        failed = kernel.train("saved", "save_minutes=0")  # after its first checkpoint
        assert failed.ok and "TRAINING FAILED" in failed.warnings
        assert place in failed.out and "Traceback" not in failed.out
        later = kernel.run("kit.Augment(rotation=1)")
        assert later.ok and later.warnings.startswith("kit.Augment has no setting 'rotation'.\nDid you mean 'rotate'?")
    finally:
        kernel.run(
            f"for name in {list(variables)}: del os.environ[name]\n"
            "get_ipython()._showtraceback = usual; get_ipython().events.callbacks['post_run_cell'].pop()"
        )
