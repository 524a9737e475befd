"""`kit.Session` when something is changed and the program is run again."""

import argparse
import dataclasses
from pathlib import Path

import clocks
import numpy as np
import pytest
import torch
from own_loops import digest
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

import kitlib as kit
from kitlib.kaggle.outcome import read_status
from kitlib.runs.checkpoint import Checkpoints

IMAGES = torch.rand(16, 1, 6, 6, generator=torch.Generator().manual_seed(0))


class Images(Dataset):
    def __init__(self, rows=range(16), shift=0, size=6, transform=lambda image: image, folder="here"):
        self.rows, self.shift, self.size, self.transform, self.folder = rows, shift, size, transform, folder

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return self.transform(IMAGES[row, :, : self.size]), (row + self.shift) % 2, f"{self.folder}/{row}.png"


def loading(batch_size=4, **data):
    return lambda epoch: DataLoader(Images(**data), batch_size, shuffle=True)


def cosine(optimizer, steps):
    return lr_scheduler.CosineAnnealingLR(optimizer, steps)


def fit(out, lr=0.1, width=4, kind=torch.optim.SGD, schedule=cosine, loader=None, epochs=3, **options):
    """One session. Returns it, with what it did as attributes."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, width, 2), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    optimizer, history = kind(model.parameters(), lr), []
    schedule = schedule and schedule(optimizer, 4 * epochs)
    usual = loading()(0)
    with kit.Session(out, **options) as session:
        session.rates, session.history = [], history
        session.keep(model=model, optimizer=optimizer, schedule=schedule, history=history)
        for epoch in session.epochs(epochs):
            for images, labels, _ in session.batches(loader(epoch) if loader else usual):
                session.rates.append(optimizer.param_groups[0]["lr"])
                session.step(torch.nn.functional.cross_entropy(model(images), labels), optimizer, schedule)
            history.append(epoch)
            clocks.spend(1)
    session.weights = digest(model)
    return session


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, manual_clock):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("steps", [5, None])
@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"lr": 0.01}, "lr was 0.1, and is now 0.01"),
        ({"width": 5}, r"shape of 0.weight was \(4, 1, 2, 2\)"),
        ({"kind": torch.optim.AdamW}, "was SGD"),
        ({"kind": lambda weights, lr: torch.optim.SGD(weights, lr, weight_decay=0.1)}, "weight_decay"),
        ({"schedule": None}, "CosineAnnealingLR, and is now absent"),
        ({"schedule": lambda optimizer, steps: cosine(optimizer, 5)}, "T_max was 12"),
        ({"seed": 1}, "seed was 0"),
        ({"settings": {"mixup": 0.2, "size": 6}}, "mixup was absent"),
    ],
)
def test_a_difference_is_named_and_the_run_is_left_alone(change, told, steps):
    fit("run", session_steps=steps, settings={"size": 6})
    before = {file: file.read_bytes() for file in Path("run").glob("*.ckpt")}
    with pytest.raises(kit.UserError, match=told) as refusal:
        fit("run", **change)
    assert len(str(refusal.value)) < 600 and before == {file: file.read_bytes() for file in Path("run").glob("*.ckpt")}
    assert fit("run").weights == fit("whole").weights


OTHER_DATA = {
    "labels": loading(shift=1),
    "rows": loading(rows=range(15, -1, -1)),
    "fewer rows": loading(rows=range(12)),
    "size": loading(size=4),
    "batch size": loading(batch_size=5),
    "augmentation": loading(transform=lambda image: image.flip(2)),
    "sampler": lambda epoch: DataLoader(Images(), 4, sampler=SubsetRandomSampler([*range(8)] * 2)),
}


@pytest.mark.parametrize(
    ("kind", "first"),
    [
        *((kind, {"session_steps": 5}) for kind in OTHER_DATA),
        *(("labels", first) for first in ({"session_steps": 8}, {"hours": 2.5}, {"epochs": 2})),
        ("augmentation", {"hours": 2.5}),
    ],
)
def test_other_data_is_refused(kind, first):
    fit("run", **first)
    with pytest.raises(kit.UserError, match="data: "):
        fit("run", loader=OTHER_DATA[kind])


UNSTEADY_DATA = {
    "growing images": lambda epoch: loading(size=3 + epoch)(epoch),
    "one late change": lambda epoch: loading(size=4 if epoch < 2 else 6)(epoch),
    "resampled rows": lambda epoch: loading(rows=np.random.permutation(16)[:12])(epoch),
}


@pytest.mark.parametrize("kind", UNSTEADY_DATA)
def test_data_that_changes_with_the_epoch_is_no_other_experiment(kind, inject):
    whole, budget = fit("whole", loader=UNSTEADY_DATA[kind]), [0]
    inject(clock=clocks.counting(iter(lambda: budget[0], None)))
    for pieces in range(5, 15):  # round the two places between epochs
        budget[0] = pieces
        fit(f"cut{pieces}", loader=UNSTEADY_DATA[kind])
        budget[0] = 99
        assert fit(f"cut{pieces}", loader=UNSTEADY_DATA[kind]).weights == whole.weights
    assert fit("whole", loader=UNSTEADY_DATA[kind], epochs=4).history == [0, 1, 2, 3]


def test_augmentation_that_cannot_be_seeded_is_no_other_experiment():
    loader = loading(transform=lambda image: image + np.random.default_rng().random())
    fit("run", loader=loader, session_steps=5)
    assert len(fit("run", loader=loader).rates) == 7


@dataclasses.dataclass
class Settings:
    epochs: int
    num_workers: int
    device: str
    table: str
    out_dir: str
    lr: float = 0.1


@pytest.mark.parametrize(
    "form",
    [
        lambda given: given,
        dataclasses.asdict,
        lambda given: argparse.Namespace(**vars(given)),
        lambda given: type("CFG", (), vars(given)),
        lambda given: {"train": given},
    ],
)
def test_more_epochs_and_other_workers_devices_and_paths_go_on(form):
    fit("run", epochs=2, settings=form(Settings(2, 0, "cuda", "/a/train.csv", "a")))
    moved = Settings(3, 2, "cpu", "/b/train.csv", "b")
    assert len(fit("run", loader=loading(folder="there"), settings=form(moved)).rates) == 4
    for change in ({"lr": 0.2}, {"table": "/b/more.csv"}):
        with pytest.raises(kit.UserError, match=next(iter(change))):
            fit("run", settings=form(dataclasses.replace(moved, **change)))


def test_another_version_of_a_library_may_augment_differently(monkeypatch):
    fit("run", session_steps=5)
    monkeypatch.setattr(np, "__version__", "9.9.9")
    assert fit("run", loader=OTHER_DATA["augmentation"], session_steps=1).rates
    with pytest.raises(kit.UserError, match="labels"):
        fit("run", loader=OTHER_DATA["labels"])


def test_a_cell_that_is_run_again_with_its_old_optimizer_goes_on():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def cell():
        with kit.Session("run", session_steps=1) as session:
            session.keep(model=model, optimizer=optimizer)
            for _ in session.epochs(9):
                session.step(model(torch.ones(1)).sum(), optimizer)
                optimizer.param_groups[0]["lr"] /= 2

    cell()
    cell()
    assert optimizer.param_groups[0]["lr"] == 0.025


def one_cycle(optimizer, steps):
    return lr_scheduler.OneCycleLR(optimizer, optimizer.param_groups[0]["lr"], total_steps=steps)


@pytest.mark.parametrize("schedule", [None, cosine, one_cycle, lambda o, n: lr_scheduler.LambdaLR(o, lambda i: i / n)])
def test_go_on_takes_a_lower_rate_in_the_middle(schedule):
    fit("run", schedule=schedule, session_steps=5)
    rates = fit("run", schedule=schedule, lr=0.01, if_changed="go_on", session_steps=3).rates
    rates += fit("run", schedule=schedule, lr=0.01).rates
    assert rates == pytest.approx(fit("low", schedule=schedule, lr=0.01).rates[5:])


def test_go_on_cannot_take_another_architecture_and_says_so_briefly():
    fit("run", session_steps=5)
    with pytest.raises(kit.UserError, match="does not fit `model`") as refusal:
        fit("run", width=5, if_changed="go_on")
    assert len(str(refusal.value)) < 400


def all_folds(pattern, folds=2, **options):
    sessions = []
    for fold in range(folds):
        sessions.append(fit(pattern.format(fold), if_changed="new_run", **options))
        if sessions[-1].paused:
            break
    return sessions


@pytest.mark.parametrize(
    ("pattern", "second"),
    [("exp/fold{}", "exp-exp2/fold{}"), ("b0_fold{}", "b0_fold{}-exp2"), ("{}", "{}-exp2")],
)
@pytest.mark.parametrize("with_settings", [False, True])
def test_new_run_starts_the_next_experiment_with_all_its_folds(pattern, second, with_settings):
    def run(lr, folds):
        return all_folds(pattern, folds, lr=lr, settings={"lr": lr} if with_settings else None)

    first, changed = run(0.1, 2), run(0.01, 3)
    assert [str(session.folder) for session in changed] == [second.format(fold) for fold in range(3)]
    assert {(session.weights, *session.history) for session in changed} == {(fit("fresh", lr=0.01).weights, 0, 1, 2)}
    assert not any(session.rates for session in run(0.01, 3))
    assert fit(pattern.format(1)).weights == first[1].weights and not fit(pattern.format(0)).rates


def test_a_checkpoint_from_before_experiments_were_recorded_goes_on():
    fit("run", session_steps=5)
    checkpoints = Checkpoints(Path("run"))
    checkpoints.save({key: checkpoints.latest()[key] for key in ("loop", "scaler", "kept", "toggled")})
    rest = fit("run", settings={"size": 6})
    assert (len(rest.rates), rest.weights) == (7, fit("whole").weights)


def test_other_data_in_a_paused_fold_takes_the_finished_folds_to_the_next_experiment_too(notebook):
    fit("exp/fold0")
    fit("exp/fold1", session_steps=5)
    notebook.next_version()
    sessions = all_folds("exp/fold{}", loader=OTHER_DATA["labels"])
    assert sessions[1].paused and not sessions[1].rates
    notebook.next_version()
    sessions = all_folds("exp/fold{}", loader=OTHER_DATA["labels"])
    assert [(str(s.folder), len(s.rates)) for s in sessions] == [("exp-exp2/fold0", 12), ("exp-exp2/fold1", 12)]
    assert read_status(notebook.working)["state"] == "finished" and any(Path("exp/fold1").glob("*.ckpt"))
