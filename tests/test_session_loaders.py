"""`session.batches` on the loaders that users have."""

import collections
import dataclasses
import itertools
import multiprocessing
import os
import signal

import numpy as np
import psutil
import pytest
import torch
from own_loops import ROWS, Noisy, Points, Rotating, assert_same, network, to_the_end, train
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Subset, WeightedRandomSampler

import kitlib as kit

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


class Batched(Noisy):
    def __getitem__(self, indices):
        return torch.utils.data.default_collate([Noisy.__getitem__(self, index) for index in indices])


LOADERS = {
    "shuffled": lambda **more: DataLoader(Noisy(), 4, shuffle=True, **more),
    "own generator": lambda **more: DataLoader(Noisy(), 4, True, generator=torch.Generator(), drop_last=True, **more),
    "weighted": lambda **more: DataLoader(Noisy(), 4, sampler=WeightedRandomSampler(range(ROWS), 18), **more),
    "batch sampler": lambda **more: DataLoader(Noisy(), batch_sampler=Rotating(), **more),
    "subset": lambda **more: DataLoader(Subset(Noisy(), range(3, 20)), 4, shuffle=True, **more),
    "own batches": lambda **more: DataLoader(
        Batched(), None, sampler=BatchSampler(RandomSampler(range(ROWS)), 4, False), **more
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_dataloader_resumes_bit_for_bit_with_any_number_of_workers(kind, tmp_path):
    whole, workers = train(tmp_path / "whole", LOADERS[kind]()), [0, 2, 1] if kind == "shuffled" else [0, 0, 2]
    steps = len(whole.seen) // 3 + 1  # three sessions, which end in the middle of epochs
    assert_same(to_the_end(tmp_path / "cut", lambda number: LOADERS[kind](num_workers=workers[number]), steps), whole)
    epochs = np.array_split(np.arange(len(whole.seen)), 3)
    assert len({str([whole.seen[step] for step in steps]) for steps in epochs}) == 3
    assert len(set(whole.inputs)) == len(whole.inputs)


@pytest.mark.slow
def test_spawned_and_persistent_workers_give_the_same_batches(tmp_path):
    whole = train(tmp_path / "whole", LOADERS["shuffled"]())
    options = [{"multiprocessing_context": "spawn"}, {}, {}]
    cut = to_the_end(
        tmp_path / "cut",
        lambda number: LOADERS["shuffled"](num_workers=1, persistent_workers=True, **options[number]),
        8,
    )
    assert_same(cut, whole)


@pytest.mark.parametrize("library", ["albumentations", "torchvision"])
def test_random_transforms_of_real_images_resume_and_never_repeat(library, shared, tmp_path):
    import albumentations
    from torchvision.transforms import v2

    images = kit.cached(sorted((shared / "flowers/roses").glob("*.jpg"))[:1], 24, tmp_path / "cache")

    def loader(number):
        steps = albumentations.Compose([albumentations.RandomResizedCrop((8, 8)), albumentations.GaussNoise(p=1)])
        others = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(8), v2.ColorJitter(0.5), v2.RandomRotation(30)])

        class Photo(Points):
            def __getitem__(self, index):
                pixels = steps(image=images[0])["image"] if library == "albumentations" else others(images[0])
                return torch.as_tensor(pixels).reshape(4, -1).float().mean(1) / 255, index

        return DataLoader(Photo(), 4, num_workers=2 if number == 1 else 0)

    whole = train(tmp_path / "whole", loader(0), epochs=2)
    assert_same(to_the_end(tmp_path / "cut", loader, 4, epochs=2), whole)
    assert len(set(whole.inputs)) == len(whole.inputs)


def test_resuming_loads_only_one_batch_that_was_trained_on(tmp_path):
    loaded = []

    class Counted(Points):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    cut = to_the_end(tmp_path, lambda number: DataLoader(Counted(), 4, shuffle=True), 4)
    assert collections.Counter(row for rows in cut.seen for row in rows) == dict.fromkeys(range(ROWS), 3)
    assert len(loaded) == 3 * ROWS + 4 * (cut.sessions - 1)  # to compare the data at each resumption


@pytest.mark.parametrize(("persistent", "starts"), [(False, 3), (True, 1)])
def test_workers_start_as_often_as_without_a_session_and_end_with_it(persistent, starts, tmp_path):
    def start(worker):
        assert isinstance(torch.utils.data.get_worker_info().dataset, Points)
        (tmp_path / f"worker-{os.getpid()}").touch()

    loader = DataLoader(Points(), 4, num_workers=1, worker_init_fn=start, persistent_workers=persistent)
    assert train(tmp_path / "run", loader, session_steps=14).paused
    workers = [int(path.name[7:]) for path in tmp_path.glob("worker-*")]
    assert len(workers) == starts
    assert not any(map(psutil.pid_exists, workers))


@pytest.fixture
def new_workers():
    """Gives those that this test has started. Earlier tests may have left processes, alive or not."""
    before = set(multiprocessing.active_children())
    return lambda: set(multiprocessing.active_children()) - before


def test_workers_that_outlive_the_block_do_not_hold_its_folder(tmp_path, new_workers):
    validation = [DataLoader(Points(), 4, num_workers=1, persistent_workers=True)]
    train(tmp_path, DataLoader(Points(), 4), validate=lambda *_: not list(*validation), session_steps=7)
    assert len(new_workers()) == 1
    assert not train(tmp_path, DataLoader(Points(), 4)).paused
    validation.clear()  # or its worker would end at some moment of a later test
    assert not new_workers()


def test_an_interrupt_that_reaches_the_workers_too_pauses_after_the_step(tmp_path, new_workers):
    def interrupt_all(batch):
        if batch[1][0] == 8:
            (worker,) = new_workers()
            os.kill(worker.pid, signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return batch

    result = train(tmp_path, DataLoader(Points(), 4, num_workers=1), unpack=interrupt_all)
    assert (result.paused, len(result.seen)) == (True, 3)


def test_an_error_in_a_worker_is_raised_in_the_loop(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, DataLoader(Points(), 4, num_workers=1, collate_fn=lambda items: 1 / 0))


def test_a_sampler_without_an_end_is_not_listed_whole(tmp_path):
    endless = ([number % ROWS] for number in itertools.count())
    assert train(tmp_path, DataLoader(Points(), batch_sampler=endless), session_steps=3).seen == [[0], [1], [2]]


def test_a_new_dataloader_in_each_epoch_leaves_its_sampler_in_step(tmp_path):
    def orders(out, rebuilt):
        sampler, seen = Rotating(), []
        loader = DataLoader(Points(), batch_sampler=sampler)
        with kit.Session(out) as session:
            session.keep(seen=seen)
            for _ in session.epochs(3):
                loader = DataLoader(Points(), batch_sampler=sampler) if rebuilt else loader
                seen += [rows.tolist() for _, rows in session.batches(loader)]
        return seen

    assert orders(tmp_path / "rebuilt", True) == orders(tmp_path / "once", False)


Pair = collections.namedtuple("Pair", "x names")


@dataclasses.dataclass
class Boxes:
    corners: list


def test_batches_keep_their_form_on_the_way_to_the_device(tmp_path):
    def collate(items):
        ragged = [x[: 1 + index % 3] for x, index in items]
        return {"pair": Pair(torch.stack([x for x, _ in items]), ("a", None)), "boxes": (Boxes(ragged), np.ones(2))}

    loader = DataLoader(Points(), 4, collate_fn=collate)
    with kit.Session(tmp_path) as session:
        session.keep(model=session.place(network()))
        for _ in session.epochs(1):
            assert repr(list(session.batches(loader))) == repr(list(loader))


def test_accumulating_equals_one_large_batch_also_in_a_short_last_step(tmp_path):
    large = train(tmp_path / "large", DataLoader(Points(), 12), random_layers=False)
    parts = to_the_end(tmp_path / "parts", lambda _: DataLoader(Points(), 4), 1, accumulate=3, random_layers=False)
    torch.testing.assert_close(parts.model.state_dict(), large.model.state_dict())


class Tape:
    """A loader that keeps its own place, and has no length."""

    def __init__(self):
        self.passes = self.place = self.read = 0

    def state_dict(self):
        return {"passes": self.passes, "place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)

    def __iter__(self):
        while self.place < 5:
            self.place, self.read = self.place + 1, self.read + 1
            yield torch.rand(2, 4), torch.tensor([self.passes, self.place])
        self.passes, self.place = self.passes + 1, 0


@pytest.mark.parametrize(("steps", "accumulate"), [(1, 1), (4, 1), (1, 2)])
def test_a_loader_with_its_own_state_is_asked_for_it(steps, accumulate, tmp_path):
    tapes = collections.defaultdict(Tape)
    cut = to_the_end(tmp_path / "cut", tapes.__getitem__, steps, accumulate=accumulate)
    assert_same(cut, train(tmp_path / "whole", Tape(), accumulate=accumulate))
    assert sum(tape.read for tape in tapes.values()) == 15


@pytest.mark.parametrize("steps", [3, 4])
def test_torchdatas_stateful_dataloader_goes_on(steps, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader(number):
        torch.manual_seed(0)
        return StatefulDataLoader(Points(), 4, shuffle=True)

    assert_same(to_the_end(tmp_path / "cut", loader, steps), train(tmp_path / "whole", loader(0)))


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.rand(4), index) for index in np.random.permutation(ROWS).tolist())


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, rows) for x, rows in super().__iter__())


@pytest.mark.parametrize(
    "make",
    [lambda: DataLoader(Stream(), 4), lambda: list(DataLoader(Points(), 4)), lambda: Doubling(Points(), 4, True)],
    ids=["stream", "list", "own __iter__"],
)
def test_any_other_iterable_is_read_again_and_says_so(make, tmp_path, capsys):
    assert_same(to_the_end(tmp_path / "cut", lambda _: make(), 4), train(tmp_path / "whole", make()))
    assert "cannot seek" in capsys.readouterr().out


def test_a_generator_that_is_used_up_is_refused(tmp_path):
    with pytest.raises(kit.UserError, match="gave no batch in epoch 2"):
        train(tmp_path, iter(DataLoader(Points(), 4)), epochs=2)


def test_a_batch_larger_than_the_data_is_refused(tmp_path):
    with pytest.raises(kit.UserError, match="lower batch_size"):
        train(tmp_path, DataLoader(Points(), 64, drop_last=True))


@pytest.mark.parametrize("stateful", [False, True])
def test_accelerates_loaders_resume_exactly(stateful, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_TORCH_XLA", "0")
    accelerate = pytest.importorskip("accelerate")
    options = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful)
    accelerator, ends = accelerate.Accelerator(cpu=True, dataloader_config=options), []

    def loader(number):
        return accelerator.prepare(DataLoader(Noisy(), 4, shuffle=True))

    def noting_the_end(batch):
        ends.append(accelerator.gradient_state.end_of_dataloader)
        return batch

    assert_same(to_the_end(tmp_path / "cut", loader, 4, unpack=noting_the_end), train(tmp_path / "whole", loader(0)))
    assert ends == ([False] * 5 + [True]) * 3


def test_batches_have_a_length_and_numbers_that_go_on_after_a_pause(tmp_path):
    lengths, numbers, paused = [], [], True
    while paused:
        with kit.Session(tmp_path, session_steps=2) as session:
            session.keep(notes={})
            for _ in session.epochs(2):
                batches = session.batches(DataLoader(Points(), 4), accumulate=2, numbered=True)
                lengths.append(len(batches))
                for number, (_, rows) in batches:
                    numbers.append((number, int(rows[0]) // 4))
        paused = session.paused
    assert numbers == [(number, number) for number in range(6)] * 2
    assert lengths == [6, 2, 6, 4, 0]


def test_what_is_no_loader_is_refused(tmp_path):
    with pytest.raises(kit.UserError, match="got a int"):
        train(tmp_path, 5)


def plain_loop(cache, out, steps=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(0.3), torch.nn.Linear(3 * 16 * 16, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = kit.Loader(cache, 8, 16, kit.Augment(rotate=10), shuffle=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=3 * len(loader))
    seen = []
    with kit.Session(out, session_steps=steps) as session:
        session.keep(model=model, optimizer=optimizer, schedule=schedule)
        for _ in session.epochs(3):
            for batch in session.batches(loader):
                torch.nn.functional.cross_entropy(model(batch.images / 255), batch.targets).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                seen += batch.ids
    return session.paused, model.state_dict(), seen


@pytest.mark.parametrize("steps", [4, 6])
def test_a_kit_loader_in_a_loop_that_steps_by_itself_resumes_bit_for_bit(steps, digits, tmp_path):
    cache = kit.prepare(kit.read(digits), 20, tmp_path / "cache")
    _, whole, order = plain_loop(cache, tmp_path / "whole")
    paused, seen, sessions = True, [], 0
    while paused:
        paused, weights, more = plain_loop(cache, tmp_path / "cut", steps)
        seen, sessions = seen + more, sessions + 1
    assert (seen, sessions) == (order, 18 // steps + 1)
    torch.testing.assert_close(weights, whole, atol=0, rtol=0)
    _, again, nothing = plain_loop(cache, tmp_path / "cut")
    assert not nothing
    torch.testing.assert_close(again, whole, atol=0, rtol=0)
