"""Real processes: several ranks, kills and signals."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
from runs import RANDOM_MODEL, flags, plain, results, settings, torchrun

import kitlib as kit
from kitlib.training.launcher import Failed
from kitlib.training.run import Run

pytestmark = pytest.mark.slow
NOTE_PID = "open(fold.config.out + f'/../pid-{os.getpid()}', 'w').close()\n"
SECOND_RANK_WATCHED = """
import clocks, os, sys

def note_writes(event, arguments):
    if event == "os.rename" and "__pycache__" not in str(arguments[1]):
        print("SECOND RANK WROTE", arguments[1])

def preprocess(image):
    print(f"DECODED BY {os.environ['RANK']}")
    return image

if os.environ.get("RANK") == "1":
    sys.addaudithook(note_writes)
"""


def survivors(folder):
    processes = [int(path.name[4:]) for path in folder.glob("pid-*")]
    assert len(processes) == 2
    _, alive = psutil.wait_procs([psutil.Process(pid) for pid in processes if psutil.pid_exists(pid)], timeout=0)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_sigkill_at_random_moments_changes_no_byte():
    script = Path(__file__).with_name("crash.py")
    output = subprocess.check_output([sys.executable, script, "--kills=25", "--each=1"], text=True)
    assert "each ended with the bytes of the uninterrupted run" in output


def test_two_ranks_resume_bit_for_bit_under_any_launcher(digits, tmp_path, monkeypatch, capsys):
    """Of three folds, two train side by side and the last is shared. Each kind is paused."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    given = {"ema": 0.9, "folds": 3}
    whole = kit.train(settings(digits, tmp_path / "whole", RANDOM_MODEL, processes=2, **given))
    assert "2 processes" in capsys.readouterr().out and whole.read("rounds")["rounds"] == [[0, 1], [2]]
    torchrun(
        "-m", "kitlib", "train", *flags(settings(digits, tmp_path / "cut", RANDOM_MODEL, session_steps=3, **given))
    )
    assert kit.resume(tmp_path / "cut", processes=2, session_steps=8).status["step"] == 19
    torchrun("-m", "kitlib", "resume", tmp_path / "cut", nodes=2)
    assert results(tmp_path / "cut") == results(whole.folder)


def test_two_ranks_match_one_process_to_rounding(digits, tmp_path):
    # The last batch has one image, so one rank holds only padding.
    shape = {"batch_size": 4, "accumulate": 4, "only_folds": [1]}
    one = kit.train(settings(digits, tmp_path / "one", plain(), **shape))
    two = kit.train(settings(digits, tmp_path / "two", plain(), processes=2, **shape))
    weights = [safetensors.torch.load_file(run.folder / "fold1" / "last.safetensors") for run in (one, two)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)
    assert list(two.oof["id"]) == list(one.oof["id"])
    assert list(two.oof["prob_one"]) == pytest.approx(list(one.oof["prob_one"]), abs=1e-4)
    assert list(two.history["train_loss"]) == pytest.approx(list(one.history["train_loss"]), abs=1e-4)


def test_one_ranks_clock_pauses_all_and_only_the_first_writes(digits, tmp_path, capsys, manual_clock):
    late = "if epoch and os.environ['RANK'] == '1':\n    clocks.spend(100)"
    text = SECOND_RANK_WATCHED + plain(late)
    run = kit.train(settings(digits, tmp_path / "run", text, processes=2, save_minutes=0, only_folds=[0]))  # shared
    assert (run.state, run.status["step"]) == ("paused", 4) and "time is nearly up" in run.summary()
    said = capsys.readouterr().out
    assert "DECODED BY 0" in said and "SECOND RANK WROTE" not in said
    assert said.count("DECODED BY 1") <= 8  # it only rechecks the cache


@pytest.mark.parametrize(
    ("fault", "told"), [("os.kill(os.getpid(), 9)", "process 1 was ended by SIGKILL"), ("1 / 0", "ZeroDivisionError")]
)
def test_a_dead_rank_ends_the_rest_with_its_error(fault, told, digits, tmp_path):
    text = "import os\n" + plain(NOTE_PID + f"if epoch and os.environ.get('RANK') == '1':\n    {fault}")
    with pytest.raises(Failed, match=told):
        kit.train(settings(digits, tmp_path / "run", text, processes=2, save_minutes=0))
    assert not survivors(tmp_path)
    assert told in Run(tmp_path / "run").status["error"]
    run = kit.resume(tmp_path / "run", processes=1)
    assert (run.state, run.status["step"]) == ("finished", 12)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_follow_their_parent(number, digits, tmp_path):
    shared = {"only_folds": [0]} if number == signal.SIGKILL else {}
    config = settings(digits, tmp_path / "run", "import os\n" + plain(NOTE_PID), processes=2, epochs=10**5, **shared)
    parent = subprocess.Popen([sys.executable, "-m", "kitlib", "train", *flags(config)], stdout=subprocess.DEVNULL)
    while len(list(tmp_path.glob("pid-*"))) < 2:
        assert parent.poll() is None
        time.sleep(0.1)
    parent.send_signal(number)
    code = parent.wait(120)
    for _ in range(300):
        if not survivors(tmp_path):
            break
        time.sleep(0.1)
    assert not survivors(tmp_path)
    if number == signal.SIGINT:
        status = json.loads((tmp_path / "run" / "status.json").read_text())
        assert (code, status["state"]) == (0, "paused") and status["step"] > 0


def test_gradients_are_summed_whatever_a_loop_freezes_skips_or_reuses(tmp_path):
    torchrun(Path(__file__).with_name("gradient_ranks.py"), tmp_path)
    assert json.loads((tmp_path / "kitlib-status.json").read_text())["state"] == "finished"
