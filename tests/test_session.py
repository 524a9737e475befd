"""`kit.Session` in a loop of your own: what it keeps, its step, its clock, and leaving a loop early."""

import collections
import itertools
import json
import time
from pathlib import Path

import clocks
import numpy as np
import pytest
import torch
from own_loops import ROWS, Noisy, Points, Result, assert_same, digest, network, to_the_end, train
from runs import torchrun
from torch.utils.data import DataLoader

import kitlib as kit
from kitlib.runs.checkpoint import Checkpoints
from kitlib.session.clock import Clock


def loader(number=0):
    return DataLoader(Noisy(), 4, shuffle=True)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), loader())


def test_a_pause_at_each_place_changes_nothing(whole, tmp_path, inject):
    budget, stops = [0], set()
    inject(clock=clocks.counting(iter(lambda: budget[0], None), stops))
    for pieces in itertools.count():
        budget[0] = pieces
        if not (cut := train(tmp_path / str(pieces), loader())).paused:
            break
        budget[0] = 1000
        train(tmp_path / str(pieces), loader(), cut)
        assert (cut.seen, cut.notes, cut.weights) == (whole.seen, whole.notes, whole.weights)
    assert stops == {"epoch start", "first step", "step", "epoch end"}


def test_dicts_and_lists_come_back_in_place_and_at_once(tmp_path):
    with kit.Session(tmp_path) as session:
        notes, scores = {"best": 0.0, "curves": {"loss": []}, "todo": 1}, []
        session.keep(notes=notes, scores=scores)
        for epoch in session.epochs(2):
            notes["curves"]["loss"].append(np.float32(epoch))
            notes |= {"best": torch.tensor(0.5), "oof": np.eye(2)}
            scores.append((epoch, "fine"))
        del notes["todo"]  # after the loop, and so not saved

    curves = collections.defaultdict(list, loss=(losses := []))
    notes, scores = {"best": 0.0, "curves": curves, "never saved": 1}, ["old"] * 3
    with kit.Session(tmp_path) as session:
        session.keep(notes=notes, scores=scores)
    assert (list(notes), notes["best"], notes["oof"].tolist()) == (
        ["best", "curves", "todo", "oof"],
        0.5,
        [[1, 0], [0, 1]],
    )
    assert notes["curves"] is curves and losses == [0, 1] and scores == [(0, "fine"), (1, "fine")]


@pytest.mark.parametrize(
    ("objects", "told"),
    [({"best": 0.0}, r'notes = \{"best": \.\.\.\}'), ({"notes": {"rule": len}}, "without pickling")],
)
def test_what_cannot_be_kept_is_refused_with_the_way_to_keep_it(objects, told, tmp_path):
    with pytest.raises(kit.UserError, match=told), kit.Session(tmp_path) as session:
        session.keep(**objects)


@pytest.mark.parametrize("option", [{"hours": 0}, {"clip": -1}, {"precision": "half"}, {"resume": True}, {"seed": 0.5}])
def test_a_wrong_argument_is_named(option, tmp_path):
    with pytest.raises(kit.UserError, match=next(iter(option))):
        kit.Session(tmp_path, **option)


@pytest.mark.parametrize("clip", [0, 0.1])
def test_step_is_the_plain_step_and_clips_only_when_asked(clip, tmp_path):
    model, batches = network(random_layers=False), DataLoader(Points(), 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    for x, rows in batches:
        (model(x)[:, 0] - rows / ROWS).square().mean().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert train(tmp_path, batches, epochs=1, clip=clip, random_layers=False).weights == digest(model)


def test_fp16_scales_and_its_scaler_goes_on(whole, tmp_path):
    half = train(tmp_path / "whole", loader(), precision="fp16")
    assert_same(to_the_end(tmp_path / "cut", loader, 5, precision="fp16"), half)
    scalers = [Checkpoints(tmp_path / name).latest()["scaler"] for name in ("whole", "cut")]
    assert scalers[0] == scalers[1] and 1 < scalers[0]["scale"] < 65536
    assert half.weights != whole.weights


@pytest.mark.parametrize("steps", [None, 5])
def test_after_an_early_stop_a_rerun_restores_the_state_and_trains_no_further(steps, tmp_path, capsys):
    stopped = to_the_end(tmp_path, loader, steps, epochs=9, validate=lambda epoch, notes: epoch == 1)
    again = train(tmp_path, loader(), epochs=20)
    assert (again.paused, again.seen, again.notes, again.weights) == (False, [], stopped.notes, stopped.weights)
    assert len(again.notes["losses"]) == 2 and "stopped early" in capsys.readouterr().out


@pytest.mark.parametrize("held", [False, True])
def test_a_loop_after_one_that_was_broken_out_of_still_runs_and_only_once(held, tmp_path):
    def run():
        with kit.Session(tmp_path) as session:
            session.keep(done=(done := []))
            epochs = session.epochs(5) if held else None  # as a progress bar holds it
            for epoch in epochs or session.epochs(5):
                done += [epoch for _ in session.batches([0])]
                if epoch == 1:
                    break
            for epoch in session.epochs(4):
                done.append(f"later {epoch}")
        return done

    assert run() == [0, 1, "later 2", "later 3"]
    assert Checkpoints(tmp_path).latest()["loop"]["epoch"] == 4
    assert run() == [0, 1, "later 2", "later 3"]


def test_an_error_is_not_taken_for_an_early_stop(whole, tmp_path):
    result = Result()
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, loader(), result, validate=lambda epoch, notes: 1 / (1 - epoch) < 0)
    train(tmp_path, loader(), result)
    assert (result.seen, result.notes, result.weights) == (whole.seen, whole.notes, whole.weights)


@pytest.mark.parametrize("before", [False, True])
def test_the_step_at_a_break_in_the_batch_loop_counts_if_it_was_taken(before, tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    with kit.Session(tmp_path) as session:
        session.keep(model=model, optimizer=optimizer)
        for _ in session.epochs(2):
            for x, rows in session.batches(DataLoader(Points(), 4)):
                if before and rows[0] == 8:
                    break
                session.step(model(x).mean(), optimizer)
                if rows[0] == 8:
                    break
    assert Checkpoints(tmp_path).latest()["loop"]["steps"] == (4 if before else 6)


def spending(hours):
    return lambda batch: clocks.spend(hours) or batch


def test_the_users_validation_counts_and_is_remembered_for_the_next_session(whole, tmp_path, manual_clock):
    result, ends = Result(), [0]
    while not ends[1:] or result.paused:
        before = len(result.seen)
        train(tmp_path, loader(), result, hours=5, unpack=spending(0.3), validate=lambda *_: clocks.spend(1.5))
        ends.append(manual_clock.now() / 3600)
        assert len(result.seen) % 6 or not result.paused or len(result.seen) == 6 * len(result.notes["losses"])
        assert len(result.seen) > before
    assert all(end - start < 5 for start, end in itertools.pairwise(ends))
    assert_same(result, whole)


def test_a_validation_that_runs_past_the_limit_is_cut_and_no_step_is_lost(whole, tmp_path, manual_clock, capsys):
    result = train(tmp_path, loader(), validate=lambda epoch, notes: epoch == 1 and clocks.overrun())
    assert result.paused and "Paused at step 12: the session's time is up" in capsys.readouterr().out
    train(tmp_path, loader(), result)
    assert (result.seen, result.notes, result.weights) == (whole.seen, whole.notes, whole.weights)


def epochs_only(out, during, **options):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    with kit.Session(out, **options) as session:
        session.keep(model=model, optimizer=optimizer)
        for epoch in session.epochs(4):
            for x, _ in DataLoader(Points(), 4, shuffle=True):
                session.step(model(x).square().mean(), optimizer)
            during(epoch)
    return session.paused, digest(model)


def test_a_loop_of_epochs_alone_pauses_between_them_or_goes_back_to_the_last_whole_one(tmp_path, manual_clock):
    begun = []
    _, expected = epochs_only(tmp_path / "whole", lambda epoch: None)
    assert epochs_only(tmp_path / "cut", lambda epoch: begun.append(epoch) or clocks.spend(2), hours=4)[0]
    assert epochs_only(tmp_path / "cut", lambda epoch: begun.append(epoch) or (epoch == 2 and clocks.overrun()))[0]
    assert epochs_only(tmp_path / "cut", begun.append) == (False, expected)
    assert begun == [0, 1, 2, 2, 3]


def test_the_systems_timer_interrupts_code_that_would_never_return(tmp_path, inject):
    class Brief(Clock):
        """The limit is a moment away until the loop begins, and has passed from then on."""

        moment = 0.0

        def __init__(self, *terms):
            super().__init__(0.05 / 3600, 0, 0.0)

        def now(self):
            return Brief.moment

    def stuck(epoch):
        Brief.moment = 1.0
        time.sleep(3600)

    inject(clock=Brief)
    assert epochs_only(tmp_path, stuck)[0]


def test_the_next_fold_begins_alike_whether_or_not_this_session_trained_the_last(tmp_path):
    train(tmp_path, loader())
    after_training = torch.rand(1)
    train(tmp_path, loader())
    assert torch.rand(1) == after_training


def test_a_process_that_nobody_seeded_starts_from_the_sessions_seed(tmp_path):
    drawn = []
    for name, seed in (("a", None), ("b", None), ("c", 1), ("d", 2)):
        torch.seed() if seed is None else torch.manual_seed(seed)
        with kit.Session(tmp_path / name):
            drawn.append(torch.rand(1).item())
    assert drawn[0] == drawn[1] and len(set(drawn)) == 3


def test_caching_stops_at_the_sessions_limit_and_goes_on_in_the_next(digits, tmp_path, manual_clock, capsys):
    paths, loaded = sorted(digits.glob("train/*")) * 10, collections.Counter()

    def load(row):
        clocks.spend(0.02)
        return np.full((8, 8), row % 256, np.uint8)

    for session_number in itertools.count(1):
        with kit.Session(tmp_path / "run", hours=4) as session:
            images = kit.cached(range(len(paths)), 8, tmp_path / "cache", load=load)
            session.keep(loaded=loaded)
            for _ in session.epochs(1):
                loaded.update(int(image[0, 0]) for image in images)
        if not session.paused:
            break
        assert session_number < 9
    assert session_number > 1 and "Caching paused" in capsys.readouterr().out
    assert loaded == collections.Counter(row % 256 for row in range(len(paths)))


@pytest.mark.slow
def test_under_torchrun_the_batches_are_shared_out_and_resume_bit_for_bit(tmp_path):
    torchrun(Path(__file__).with_name("own_loops.py"), tmp_path)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first["weights"] == second["weights"]
    alone = train(tmp_path / "alone", DataLoader(Points(), 7, shuffle=True), random_layers=False, accumulate=3)
    for rows, *parts in zip(alone.seen, first["seen"], second["seen"], strict=True):
        assert sorted(rows * (2 if len(rows) == 1 else 1)) == sorted(parts[0] + parts[1])
    torch.testing.assert_close(torch.tensor(first["plain"]), alone.model[0].weight.detach())
    assert sorted(row for rows in first["own"][:3] + second["own"][:3] for row in rows) == list(range(ROWS))
    assert first["own"][:3] != first["own"][3:]
