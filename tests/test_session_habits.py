"""`kit.Session` under competitors' habits: stages, two optimizers, bare excepts, wrappers and cells that run again."""

import contextlib

import clocks
import pytest
import torch
from own_loops import Points, digest, network
from torch.utils.data import DataLoader

import kitlib as kit

LOADER = DataLoader(Points(), 8, shuffle=True)  # three steps an epoch


def epoch_of(session, model, *optimizers):
    for x, _ in session.batches(LOADER):
        session.step(model(x).square().mean(), *optimizers)


def sgd(module, rate=0.01):
    return torch.optim.SGD(module.parameters(), rate, momentum=0.9)


def lower_rate(session, model):
    session.keep(model=model, optimizer=(optimizer := sgd(model)))
    for _ in session.epochs(1):
        epoch_of(session, model, optimizer)
    optimizer.param_groups[0]["lr"] /= 10
    for _ in session.epochs(3):
        epoch_of(session, model, optimizer)


def head_first(session, model):
    session.keep(model=model, optimizer=(optimizer := sgd(model[-1])))
    for _ in session.epochs(9):
        epoch_of(session, model, optimizer)
        break
    session.keep(optimizer=(optimizer := sgd(model, 0.001)))
    for _ in session.epochs(3):
        epoch_of(session, model, optimizer)


def new_optimizer_in_the_last_epoch(session, model):
    session.keep(model=model, optimizer=(optimizer := sgd(model)))
    for epoch in session.epochs(2):
        if epoch == 1:
            session.keep(optimizer=(optimizer := sgd(model, 0.001)))
        epoch_of(session, model, optimizer)


def adversaries(session, model, accumulate=1, clear=False):
    body, head = sgd(model[0]), sgd(model[-1])
    session.keep(model=model, body=body, head=head)
    for _ in session.epochs(2):
        for x, _ in session.batches(LOADER, accumulate):
            if clear:
                head.zero_grad()
            session.step(model[-1](model[:-1](x).detach()).square().mean(), head)
            session.step(-model(x).mean(), body)


def except_round_an_epoch(session, model):
    session.keep(model=model, optimizer=(optimizer := sgd(model)))
    for _ in session.epochs(2):
        with contextlib.suppress(BaseException):
            epoch_of(session, model, optimizer)


def except_round_the_loop(session, model):
    with contextlib.suppress(BaseException):
        lower_rate(session, model)


def run(program, out, model=None, **options):
    model = model or network()
    with kit.Session(out, **options) as session:
        program(session, model)
    return session.paused, digest(model)


@pytest.mark.parametrize(
    "program",
    [
        lower_rate,
        head_first,
        new_optimizer_in_the_last_epoch,
        adversaries,
        except_round_an_epoch,
        except_round_the_loop,
    ],
)
def test_a_pause_at_each_place_changes_nothing(program, tmp_path, inject, capsys):
    whole, budget = run(program, tmp_path / "whole"), [0]
    inject(clock=clocks.counting(iter(lambda: budget[0], None)))
    for pieces in range(99):
        budget[0] = pieces
        if not run(program, tmp_path / str(pieces))[0]:
            break
        budget[0] = 99
        assert run(program, tmp_path / str(pieces)) == whole, pieces
    assert pieces >= 9 and run(program, tmp_path / "0") == whole
    assert not capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "clip": 0.1}])
def test_two_optimizers_on_one_loss_step_as_one(options, tmp_path):
    def with_optimizers(*layers):
        def program(session, model):
            optimizers = {f"optimizer{number}": sgd(model[layer]) for number, layer in enumerate(layers)}
            session.keep(model=model, **optimizers)
            for _ in session.epochs(1):
                epoch_of(session, model, *optimizers.values())

        return program

    one = run(with_optimizers(slice(None)), tmp_path / "one", **options)
    assert run(with_optimizers(0, -1), tmp_path / "two", **options) == one


def test_a_generators_loss_is_not_accumulated_in_the_discriminator(tmp_path):
    cleared = run(lambda *both: adversaries(*both, accumulate=3, clear=True), tmp_path / "cleared")
    assert run(lambda *both: adversaries(*both, accumulate=3), tmp_path / "plain") == cleared


def test_a_pause_after_a_step_whose_last_batch_was_skipped_changes_nothing(tmp_path):
    def skipping(session, model):
        session.keep(model=model, optimizer=(optimizer := sgd(model)))
        for _ in session.epochs(1):
            for number, (x, _) in session.batches(LOADER, accumulate=2, numbered=True):
                if number != 1:
                    session.step(model(x).square().mean(), optimizer)

    assert run(skipping, tmp_path / "cut", session_steps=1)[0]
    assert run(skipping, tmp_path / "cut") == run(skipping, tmp_path / "whole")


def test_a_run_goes_on_with_and_without_data_parallel(tmp_path):
    assert run(lower_rate, tmp_path / "cut", torch.nn.DataParallel(network()), session_steps=2)[0]
    assert run(lower_rate, tmp_path / "cut", session_steps=2)[0]
    assert run(lower_rate, tmp_path / "cut", torch.nn.DataParallel(network())) == run(lower_rate, tmp_path / "whole")


def test_a_cell_that_is_run_again_with_the_same_model_changes_nothing(tmp_path):
    def freezing(session, model, fail=False):
        session.keep(model=model, optimizer=(optimizer := sgd(model)))
        for epoch in session.epochs(4):
            if epoch == 0:
                model[0].requires_grad_(False)
            epoch_of(session, model, optimizer)
            if fail:
                model(torch.ones(4)).backward()
                raise MemoryError

    model = network()
    with pytest.raises(MemoryError):
        run(lambda session, model: freezing(session, model, fail=True), tmp_path / "cut", model)
    assert run(freezing, tmp_path / "cut", model, session_steps=4)[0]
    assert run(freezing, tmp_path / "cut") == run(freezing, tmp_path / "whole")


def test_a_session_works_without_its_block_as_released_but_not_again_after_a_pause(tmp_path):
    bare = kit.Session(tmp_path / "bare")
    bare.keep(done=(done := []))
    for epoch in bare.epochs(2):
        done.append(epoch)
    assert done == [0, 1]
    with kit.Session(tmp_path / "late", hours=1e-9) as session:
        session.keep(done=[])
        list(session.epochs(1))
    with pytest.raises(kit.UserError, match="used already"), session:
        pass


def test_folds_that_share_a_session_or_a_folder_are_told_that_nothing_is_trained(tmp_path, capsys):
    with pytest.raises(kit.UserError, match=r"epochs\(2\) trains nothing"):
        run(lambda session, model: [adversaries(session, network()) for _ in range(2)], tmp_path / "session")
    for told in (False, True):
        run(adversaries, tmp_path / "folder")
        assert ("Nothing was trained" in capsys.readouterr().out) == told


@pytest.mark.parametrize(("forgotten", "told"), [("head", "trains weights"), ("schedule", "The schedule")])
def test_what_was_forgotten_in_keep_is_refused_before_the_first_step(forgotten, told, tmp_path):
    model = network()
    optimizer = sgd(model)
    objects = {"body": model[0], "head": model[-1], "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1)}
    with pytest.raises(kit.UserError, match=told), kit.Session(tmp_path) as session:
        session.keep(optimizer=optimizer, **objects | {forgotten: None})
        for _ in session.epochs(2):
            epoch_of(session, model, optimizer)


def test_a_rate_that_is_set_by_hand_needs_no_schedule(tmp_path):
    def program(session, model):
        optimizer = sgd(model)
        optimizer.param_groups[0]["initial_lr"] = 0.01
        session.keep(model=model, optimizer=optimizer)
        for epoch in session.epochs(2):
            optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["initial_lr"] / (1 + epoch)
            epoch_of(session, model, optimizer)

    assert run(program, tmp_path / "cut", session_steps=4)[0]
    assert run(program, tmp_path / "cut") == run(program, tmp_path / "whole")
