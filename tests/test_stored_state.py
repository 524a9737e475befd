"""The checkpoint format, the recipe as text, and the clock."""

import collections
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kitlib as kit
from kitlib.runs import checkpoint
from kitlib.runs.checkpoint import Checkpoints, Damaged, read_state, snapshot, write_state
from kitlib.session import clock
from kitlib.training.recipe import Recipe


def test_state_comes_back_with_its_types(tmp_path):
    plain = {0: [1, (2.5, None, True)], ("a", 1): {"b"}, "far": -math.inf, "counts": collections.Counter({3: 1})}
    state = {**plain, "half": torch.ones(2, 3, dtype=torch.bfloat16).T, "array": np.eye(2)[:0], "best": np.float32(0.1)}
    write_state(tmp_path / "s", snapshot(state))
    back = read_state(tmp_path / "s")
    assert {key: back[key] for key in plain} == plain and isinstance(back["counts"], collections.Counter)
    torch.testing.assert_close(back["half"], state["half"])
    assert (back["array"].shape, back["best"], type(back["best"])) == ((0, 2), np.float32(0.1), np.float32)


def test_an_object_is_refused_by_name_rather_than_pickled():
    with pytest.raises(kit.UserError, match=r"schedule\['rule'\] holds a function"):
        snapshot({"rule": lambda: 0}, "schedule")


def test_a_pickle_is_never_loaded(tmp_path):
    class Creates:
        def __reduce__(self):
            return open, (tmp_path / "ran", "w")

    (tmp_path / "checkpoint-1.ckpt").write_bytes(pickle.dumps(Creates()))
    with pytest.raises(Damaged):
        Checkpoints(tmp_path).latest()
    assert not (tmp_path / "ran").exists()


def test_every_flipped_byte_is_noticed(tmp_path):
    write_state(tmp_path / "s", {"weights": torch.ones(4)})
    good = (tmp_path / "s").read_bytes()
    for place in range(len(good)):
        (tmp_path / "s").write_bytes(good[:place] + bytes([good[place] ^ 4]) + good[place + 1 :])
        with pytest.raises(Damaged):
            read_state(tmp_path / "s")


def test_a_newer_format_is_refused_rather_than_skipped(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoint, "VERSION", 2)
        Checkpoints(tmp_path).save({})
    with pytest.raises(kit.UserError, match="newer kitlib"):
        Checkpoints(tmp_path).latest()


def test_ten_follows_nine_and_the_last_good_one_outlives_a_damaged_one(tmp_path):
    store = Checkpoints(tmp_path)
    for step in range(1, 11):
        store.save({"step": step})
    (tmp_path / "checkpoint-9.ckpt").touch()
    assert Checkpoints(tmp_path).latest() == {"step": 10}
    (tmp_path / "checkpoint-10.ckpt").write_bytes(b"")
    store = Checkpoints(tmp_path)
    assert store.latest() == {"step": 9}
    store.save({"step": 10})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-11.ckpt", "checkpoint-9.ckpt"]


@pytest.mark.parametrize(
    "text", ["def fit(fold):\n    return [RATE for _ in fold]", "augment = RATE", "class A:\n    def f(self): RATE"]
)
def test_a_name_from_another_cell_fails_before_training(text):
    with pytest.raises(kit.UserError, match="uses RATE"):
        Recipe(text)


def test_a_recipe_that_is_not_python_names_the_line():
    with pytest.raises(kit.UserError, match=r"line 2(.|\n)*!pip"):
        Recipe("x = 1\n!pip install x")


@given(
    step=st.floats(1, 60),
    validation=st.floats(1, 600),
    save=st.floats(0.1, 120),
    jitter=st.lists(st.floats(1, 1.4), min_size=1),
)
def test_the_clock_stops_late_but_in_time(step, validation, save, jitter):
    now = [0.0]
    session = clock.Clock(hours=2, margin_minutes=0, started=0)
    session.now = lambda: now[0]
    for number in range(10**6):
        work, seconds = ("validation", validation) if number % 7 == 6 else ("step", step)
        stop = session.objection(work)
        if stop or number % 50 == 3:
            session.begin("save")
            now[0] += save
            session.begin(work)
        if stop:
            break
        now[0] += seconds * jitter[number % len(jitter)]
    assert 7200 - 60 - 2.1 * max(step, validation) - 2 * save <= now[0] <= 7200 - 60


def test_one_bad_measurement_cannot_block_later_sessions():
    session = clock.Clock(hours=1, margin_minutes=10, started=clock.time.time())
    session.recall({"step": 10**6})
    assert session.objection("step") is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_clock_counts_from_the_start_of_the_process_not_of_the_import():
    code = "import time; began = time.time(); time.sleep(0.5)\n"
    code += "from kitlib.session.clock import process_start; print(process_start() - began)"
    assert float(subprocess.check_output([sys.executable, "-c", code])) < 0.1
