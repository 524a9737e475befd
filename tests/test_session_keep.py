"""`kit.Session` keeps all of an object's state or refuses it, and ordinary habits are safe."""

import collections
import copy
import random
import warnings

import clocks
import numpy as np
import pytest
import torch
from own_loops import Points, digest, network
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader

import kitlib as kit

LOADER = DataLoader(Points(), 8, shuffle=True)  # three steps an epoch


class Outer(torch.optim.Optimizer):
    """Shares its groups with an inner optimizer, as SAM does."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.05})
        self.inner = torch.optim.AdamW(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        self.inner.step()


class Lookahead(torch.optim.Optimizer):
    """Skips its base class's __init__, and answers with its inner optimizer's state, as timm's does."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state, self.count = inner.state, 0

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        for weight in self.param_groups[0]["params"] if self.count % 2 else ():
            slow = self.state[weight].setdefault("slow", weight.detach().clone())
            weight.data.copy_(slow.lerp_(weight.data, 0.5))


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.after.step()


def adamw(module):
    return torch.optim.AdamW(module.parameters(), 0.05)


def loop(session, model, optimizer, schedule=None, top=lambda epoch: None, each=lambda loss: loss, **more):
    session.keep(model=model, optimizer=optimizer, schedule=schedule, **more)
    for epoch in session.epochs(3):
        top(epoch)
        for x, _ in session.batches(LOADER):
            session.step(each(model(x).square().mean()), optimizer, schedule)


def inner_optimizer(session, model):
    optimizer = Outer(model.parameters())
    loop(session, model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.8))


def lookahead(session, model):
    loop(session, model, Lookahead(adamw(model)))


def swa(session, model):
    optimizer = adamw(model)
    loop(session, model, optimizer, swa_utils.SWALR(optimizer, 0.01, anneal_epochs=6))


def warm_up(session, model):
    optimizer = adamw(model)
    loop(session, model, optimizer, WarmUp(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 9)))


def thawing(is_due):
    def program(session, model):
        model[0].requires_grad_(False)
        optimizer = adamw(model[-1])

        def thaw(epoch):
            if is_due(epoch, optimizer):
                optimizer.add_param_group({"params": list(model[0].requires_grad_().parameters()), "lr": 0.01})

        loop(session, model, optimizer, top=thaw)

    return program


def generators(session, model):
    kept = {"a": np.random.default_rng(0), "b": np.random.RandomState(0), "c": random.Random(0)}
    own = torch.Generator().manual_seed(0)

    def weighted(loss):
        return loss * (torch.rand((), generator=own) + sum(generator.random() for generator in kept.values()))

    loop(session, model, adamw(model), each=weighted, own=own, **kept)


def loose_weight(session, model):
    scale = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.AdamW([*model.parameters(), scale], 0.05)
    loop(session, model, optimizer, each=lambda loss: loss * scale, loose=torch.nn.ParameterList([scale]))


def metrics(session, model):
    torchmetrics = pytest.importorskip("torchmetrics")
    both = torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric(), "all": torchmetrics.CatMetric()})

    def weighted(loss):
        both.update(loss.detach())
        return loss * both["mean"].compute() / both["all"].compute().sum()

    loop(session, model, adamw(model), each=weighted, metrics=both)


PROGRAMS = [inner_optimizer, lookahead, swa, warm_up, generators, loose_weight, metrics]
PROGRAMS += [thawing(lambda epoch, _: epoch == 1), thawing(lambda epoch, o: epoch >= 1 and len(o.param_groups) == 1)]


def run(program, out, **options):
    model = network()
    with kit.Session(out, **options) as session:
        program(session, model)
    return session.paused, digest(model)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_run_that_is_paused_again_and_again_ends_as_a_whole_one(program, steps, tmp_path):
    ends = [run(program, tmp_path / "cut", session_steps=steps) for _ in range(9 // steps + 2)]
    assert ends[0][0] and ends[-1] == run(program, tmp_path / "whole")


def test_a_wrapper_whose_state_dict_may_leave_out_its_own_state_is_refused(tmp_path):
    optimizer = Lookahead(adamw(network()))
    optimizer.state = collections.defaultdict(dict)
    with pytest.raises(kit.UserError, match="beside its inner"), kit.Session(tmp_path) as session:
        session.keep(optimizer=optimizer)


def test_an_optimizer_with_state_that_cannot_be_saved_is_refused_by_its_name(tmp_path):
    optimizer = Outer(network().parameters())
    optimizer.recent = collections.deque([1.0])
    with pytest.raises(kit.UserError, match=r"optimizer\.recent"), kit.Session(tmp_path) as session:
        session.keep(optimizer=optimizer)


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda weights: {key: item.clone() for key, item in weights.items()}]
)
def test_a_copy_of_the_weights_is_refused_with_the_way_to_keep_the_best(copied, tmp_path):
    model = network()
    with pytest.raises(kit.UserError, match=r"session\.best"), kit.Session(tmp_path) as session:
        session.keep(model=model, best=copied(model.state_dict()))


@pytest.mark.parametrize(("higher_is_better", "best_epoch"), [(True, 1), (False, 2)])
def test_the_best_weights_are_the_same_in_every_later_session(higher_is_better, best_epoch, tmp_path):
    scores, weights = [float("nan"), 0.9, 0.2, 0.9], {}
    for _ in range(7):
        model = network()
        optimizer = adamw(model)
        with kit.Session(tmp_path, session_steps=4) as session:
            session.keep(model=model, optimizer=optimizer)
            for epoch in session.epochs(4):
                for x, _ in session.batches(LOADER):
                    session.step(model(x).square().mean(), optimizer)
                weights[epoch] = digest(model)
                session.best(np.float64(scores[epoch]), model, higher_is_better=higher_is_better)
    model.load_state_dict(session.best_weights)
    assert (session.best_score, digest(model)) == (scores[best_epoch], weights[best_epoch])


@pytest.mark.parametrize("clear", [lambda o, m: o.zero_grad(), lambda o, m: m.zero_grad(set_to_none=False)])
def test_a_leftover_zero_grad_drops_no_accumulated_batch(clear, tmp_path):
    def program(session, model, clear=lambda o, m: None):
        session.keep(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.01)))
        for _ in session.epochs(2):
            for x, _ in session.batches(LOADER, accumulate=3):
                clear(optimizer, model)
                session.step(model(x).square().mean(), optimizer)

    assert run(lambda *both: program(*both, clear), tmp_path / "leftover") == run(program, tmp_path / "plain")


def test_a_warning_in_the_loop_shows_once(tmp_path):
    def warning(loss):
        warnings.warn("old news", stacklevel=1)
        return loss

    def program(session, model):
        optimizer = adamw(model)
        loop(session, model, optimizer, lr_scheduler.StepLR(optimizer, 1), each=warning)

    adamw(network()).step()  # the first optimizer imports modules, which add filters of their own
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        run(program, tmp_path, precision="fp16")
    assert [str(item.message) for item in shown] == ["old news"]


def test_short_epochs_are_never_cut_so_enumerate_and_plain_sums_stay_exact(tmp_path, manual_clock):
    def sessions(name, hours):
        sums, trained = [], []
        for fold in (0, 1):
            while True:
                model, began = network(), manual_clock.now()
                optimizer, picks = adamw(model), np.random.default_rng(0)
                schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 7)
                with kit.Session(tmp_path / name / f"fold{fold}", hours=hours) as session:
                    clocks.spend(hours * 0.8 if fold and len(sums) == 7 and len(trained) < 3 else 0)
                    session.keep(model=model, optimizer=optimizer, schedule=schedule, picks=picks)
                    for epoch in session.epochs(7):
                        total = picks.random()
                        for i, (x, _) in enumerate(session.batches(LOADER)):
                            session.step(loss := model(x).square().mean(), optimizer)
                            schedule.step(epoch + i / len(LOADER))
                            total += loss.item()
                            clocks.spend(0.6)
                        sums.append(total)
                trained.append((manual_clock.now() - began) / 3600)
                if not session.paused:
                    break
        return sums, digest(model), trained

    *cut, hours = sessions("cut", 9)
    assert cut == list(sessions("whole", 1000)[:2])
    assert hours == pytest.approx([7.2, 5.4, 7.2, 7.2, 5.4])  # the third began late, and trained nothing
