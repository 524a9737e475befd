"""Data sets, samplers and a loop as users write them. As a script, it is that loop under torchrun."""

import hashlib
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import kitlib as kit

ROWS = 22
JITTER = np.random.default_rng()  # a generator from another cell, never seeded


class Points(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return torch.tensor([index / ROWS, index % 3, index % 5, 1.0]), index


class Noisy(Points):
    """Draws from every global generator, from two of its own and from one that its code names."""

    def __init__(self):
        self.options = {"generators": [random.Random(), np.random.RandomState()]}

    def __getitem__(self, index):
        x, index = super().__getitem__(index)
        own = sum(generator.random() for generator in self.options["generators"]) + JITTER.random()
        return x + torch.rand(4) + np.random.rand() + random.random() + own, index


class Rotating:
    """A hand-written batch sampler whose order depends on all of its earlier passes."""

    def __init__(self):
        self.order = list(range(ROWS))

    def __len__(self):
        return 4

    def __iter__(self):
        random.shuffle(self.order)
        yield from (self.order[:2], self.order[2:9], self.order[9:15], self.order[15:])
        self.order.reverse()


def network(random_layers=True):
    torch.manual_seed(0)
    extras = [nn.Dropout(0.3)] * random_layers
    return nn.Sequential(nn.Linear(4, 8), *extras, nn.Tanh(), nn.Linear(8, 1))


def digest(model):
    return hashlib.sha256(b"".join(value.numpy().tobytes() for value in model.state_dict().values())).hexdigest()


class Result:
    def __init__(self):
        self.seen, self.inputs, self.sessions = [], [], 0


def train(out, loader, result=None, epochs=3, accumulate=1, unpack=lambda batch: batch, validate=None, **options):
    """One session. `validate(epoch, notes)` may return True to stop early."""
    result = result or Result()
    result.sessions += 1
    result.model = model = network(options.pop("random_layers", True))
    result.notes = notes = {"losses": [], "total": 0.0}
    with kit.Session(out, **options) as session:
        session.place(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        session.keep(model=model, optimizer=optimizer, schedule=schedule, notes=notes)
        for epoch in session.epochs(epochs):
            notes["total"] = 0.0
            for batch in session.batches(loader, accumulate):
                x, rows = unpack(batch)
                with session.autocast():
                    loss = (model(x)[:, 0] - rows / ROWS).square().mean()
                session.step(loss, optimizer, schedule)
                notes["total"] += loss.item()
                result.seen.append(rows.tolist())
                result.inputs.append(x.sum().item())
            notes["losses"].append(notes["total"])
            if validate and validate(epoch, notes):
                break
    result.paused, result.weights = session.paused, digest(model)
    return result


def to_the_end(out, make_loader, steps, **options):
    """Session after session, each with a new loader that is told the session's number."""
    result = train(out, make_loader(0), session_steps=steps, **options)
    while result.paused:
        assert result.sessions < 50
        train(out, make_loader(result.sessions), result, session_steps=steps, **options)
    return result


def assert_same(cut, whole):
    assert cut.sessions > 2
    assert (cut.seen, cut.inputs, cut.notes, cut.weights) == (whole.seen, whole.inputs, whole.notes, whole.weights)


def under_torchrun(folder):
    rank = int(os.environ["RANK"])

    def shuffled(data, **options):
        return DataLoader(data, 7, shuffle=True, **options)  # the last batch has one row, so one process has none

    whole = train(folder / "whole", shuffled(Noisy()))
    cut = to_the_end(folder / "cut", lambda number: shuffled(Noisy(), num_workers=number % 2), 3)
    assert (cut.sessions, cut.seen, cut.inputs, cut.weights) == (5, whole.seen, whole.inputs, whole.weights)
    plain = train(folder / "plain", shuffled(Points()), random_layers=False, accumulate=3)
    own = train(folder / "own", DataLoader(Points(), 4, sampler=DistributedSampler(Points())), epochs=2)
    told = {"weights": whole.weights, "seen": whole.seen, "own": own.seen, "plain": plain.model[0].weight.tolist()}
    (folder / f"rank{rank}.json").write_text(json.dumps(told))


if __name__ == "__main__":
    under_torchrun(Path(sys.argv[1]))
