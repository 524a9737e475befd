"""The `Cuda` class. Where there is no GPU, test_pretend_gpu.py runs this file on pretend ones."""

import gc
import itertools

import pytest
import readings
import safetensors.torch
import torch
from cuda_steps import (
    NOTING_FLAGS,
    SMALL_MODEL,
    WATCHED,
    check_a_run_resumes,
    check_a_session_resumes,
    no_waiting,
    noted_flags,
)
from device_loops import train as own_loop
from runs import RANDOM_MODEL, WINNERS, plain, settings
from torch.utils.data import DataLoader, TensorDataset

import kitlib as kit
from kitlib.config import changed
from kitlib.host.kaggle import ROOT_VARIABLE, Kaggle
from kitlib.session import devices
from kitlib.session.clock import Clock
from kitlib.training import doctor, launcher
from kitlib.training.hardware import Flags, flags_restored

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
ONE = {"device": "cuda", "processes": 1, "only_folds": [0]}
# In the recipe, so that child processes have it too.
BRIEF_DOCTOR = """
from kitlib.training import doctor

doctor.UNIT = 0.01
"""

DEFAULT = Flags(benchmark=False, deterministic_cudnn=False, deterministic_algorithms=False, warn_only=False)
REPEATABLE = Flags(benchmark=False, deterministic_cudnn=True, deterministic_algorithms=True, warn_only=True)
CUDNN_ONLY = DEFAULT._replace(deterministic_cudnn=True)
STRICT = DEFAULT._replace(deterministic_algorithms=True)
FAST = DEFAULT._replace(benchmark=True)


@pytest.fixture(autouse=True)
def default_flags_and_a_brief_doctor(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # strict determinism needs it
    monkeypatch.setattr(doctor, "UNIT", 0.01)
    with flags_restored():
        DEFAULT.apply()
        yield


@two_gpus
def test_a_notebook_leaves_the_gpus_to_its_children(digits, tmp_path, inject):
    """It stands first, since a process cannot close its context again."""
    if torch.cuda.is_initialized():
        pytest.skip("an earlier test has used the GPU")
    text = BRIEF_DOCTOR + SMALL_MODEL + NOTING_FLAGS.format(path=str(tmp_path / "flags"))
    config = settings(digits, tmp_path / "working" / "run", text, device="cuda", only_folds=[0], epochs=1)
    CUDNN_ONLY.apply()
    kit.inspect(config)
    kit.plots.samples(config)
    kit.plots.balance(config)
    assert kit.doctor(config)["device"].startswith("2 x ")
    assert noted_flags(tmp_path / "flags") == {CUDNN_ONLY}

    inject(host=Kaggle({ROOT_VARIABLE: str(tmp_path), "KAGGLE_KERNEL_RUN_TYPE": "Batch"}))
    config.processes = 1  # in a saved version even one is a child
    run = kit.train(config)
    kit.plots.curves(run)
    kit.plots.mistakes(run)
    assert (run.state, run.status["device"]) == ("finished", "cuda")
    assert noted_flags(tmp_path / "flags") == {CUDNN_ONLY}
    assert not torch.cuda.is_initialized()

    kit.predict(run, out=tmp_path / "predictions.csv")
    assert torch.cuda.is_initialized()


def test_every_gpu_is_seeded_as_data_parallel_needs(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    devices.select("cuda").seed(7)
    assert seeds == [7]


@pytest.mark.parametrize("work", [kit.train, kit.doctor])
def test_an_earlier_cells_memory_is_given_back_before_children_start(work, digits, tmp_path, monkeypatch):
    def start_children(*_):
        raise InterruptedError(torch.cuda.memory_reserved())

    monkeypatch.setattr(launcher, "_environment", start_children)
    cycle = [torch.empty(size := 2**28, dtype=torch.uint8, device="cuda")]
    cycle.append(cycle)  # as a model and its optimizer may refer to each other
    gc.collect()  # now it is old, and Python is in no hurry to look at it again
    del cycle
    assert torch.cuda.memory_reserved() >= size
    with pytest.raises(InterruptedError) as started:
        work(settings(digits, tmp_path / "run", plain(), device="cuda", processes=2))
    assert started.value.args[0] < size


def test_a_run_resumes_bit_for_bit_and_no_step_waits_for_the_gpu(digits, tmp_path):
    check_a_run_resumes(digits, tmp_path, RANDOM_MODEL, processes=1, **WINNERS)


def test_a_session_resumes_bit_for_bit_and_no_step_waits_for_the_gpu(tmp_path):
    check_a_session_resumes(tmp_path)


@two_gpus
def test_two_ranks_resume_bit_for_bit_and_no_step_waits_for_the_gpu(digits, tmp_path):
    run = kit.train(settings(digits, tmp_path / "run", plain(), session_steps=1, **ONE))  # ranks meet on its device
    launcher.work_apart("cuda_steps", run, Clock(0.2, 0, Clock.now()), 2)
    assert len(list(tmp_path.glob("done-*"))) == 2


def test_nothing_waits_for_the_gpu_between_steps(digits, tmp_path):
    loaders = {
        "theirs": DataLoader(TensorDataset(torch.rand(42, 3, 8, 8)), 8),
        "ours": kit.Loader(kit.prepare(kit.read(digits), 8, tmp_path / "cache"), 8, 8),
    }
    for name, loader in loaders.items():
        with kit.Session(tmp_path / name, device="cuda", precision="fp16") as session:
            model = session.place(torch.nn.Conv2d(3, 1, 8))
            optimizer = kit.adamw(model, 1e-3)
            session.keep(model=model, optimizer=optimizer)
            for _ in session.epochs(1):
                batches = session.batches(loader, accumulate=2)
                with no_waiting():  # to the last step. The epoch's end, which follows, may wait
                    for batch in itertools.islice(batches, len(loader)):
                        with session.autocast():
                            loss = model(batch.images / 255 if name == "ours" else batch[0]).float().mean()
                        session.step(loss, optimizer)
                assert not list(batches)


def test_a_run_moves_to_the_gpu_and_back(digits, tmp_path):
    whole = kit.train(settings(digits, tmp_path / "whole", plain(), only_folds=[0]))
    kit.train(settings(digits, tmp_path / "moved", plain(), only_folds=[0], session_steps=2))
    assert kit.resume(tmp_path / "moved", precision="fp32", session_steps=2, **ONE).status["device"] == "cuda"
    moved = kit.resume(tmp_path / "moved", device="cpu")
    weights = [safetensors.torch.load_file(run.folder / "fold0" / "last.safetensors") for run in (whole, moved)]
    torch.testing.assert_close(*weights, atol=5e-3, rtol=0)
    tables = [kit.predict(moved, out=tmp_path / "out.csv", device=device, tta=8) for device in ("cpu", "cuda")]
    assert tables[0].equals(tables[1])


@pytest.mark.parametrize(
    ("cell", "recipe", "deterministic", "expected"),
    [
        (DEFAULT, "", False, FAST),
        (DEFAULT, "", True, REPEATABLE),
        (CUDNN_ONLY, "", False, CUDNN_ONLY),
        (STRICT, "", True, REPEATABLE._replace(warn_only=False)),
        (DEFAULT, "torch.backends.cudnn.benchmark = False", False, DEFAULT),
        (DEFAULT, "torch.backends.cudnn.deterministic = True", False, CUDNN_ONLY),
        (DEFAULT, "torch.use_deterministic_algorithms(True)", False, STRICT),
        (DEFAULT, "torch.backends.cudnn.benchmark = True", True, REPEATABLE._replace(benchmark=True)),
    ],
)
def test_flags_of_determinism_are_not_overwritten(cell, recipe, deterministic, expected, digits, tmp_path):
    text = f"import torch\n{recipe}\n" + plain() + NOTING_FLAGS.format(path=str(tmp_path / "flags"))
    config = settings(digits, tmp_path / "run", text, epochs=1, batch_size=32, deterministic=deterministic, **ONE)
    cell.apply()
    for work in (
        lambda: kit.doctor(config),
        lambda: kit.train(config),
        lambda: kit.predict(config.out, out=tmp_path / "out.csv"),
    ):
        work()
        assert noted_flags(tmp_path / "flags") == {expected}
        assert Flags.now() == cell


@pytest.mark.parametrize("flags", [DEFAULT, FAST, CUDNN_ONLY, REPEATABLE])
def test_a_session_leaves_the_flags_alone(flags, tmp_path):
    flags.apply()
    own_loop(tmp_path, "cuda", precision="fp16", session_steps=1)
    assert Flags.now() == flags


def test_the_doctor_times_a_model_on_the_gpu():
    loader = DataLoader(TensorDataset(torch.rand(16, 3, 8, 8)), 8)
    report = kit.doctor(loader=loader, model=torch.nn.Conv2d(3, 1, 3).cuda())
    assert report["accelerator_used"]


@pytest.mark.parametrize(
    ("fault", "refusal"),
    [
        ("loss = loss * torch.ones(2)", "same device"),
        ("loss.detach().numpy()", "to numpy"),
        ("loss.item()", "synchronizing"),
        ("loss.cpu()", "synchronizing"),
        ("batch.targets.tolist()", "synchronizing"),
        ("batch.targets[batch.valid]", "synchronizing"),
        ("torch.tensor([1.0], device='cuda')", "synchronizing"),
        ("torch.ones(2).to('cuda')", "synchronizing"),
        ("batch.images.pin_memory()", "cannot pin"),
    ],
)
def test_a_planted_fault_is_refused(fault, refusal, digits, tmp_path):
    with pytest.raises((RuntimeError, TypeError), match=refusal):
        kit.train(settings(digits, tmp_path / "run", plain(fault) + WATCHED, **ONE))


def test_running_a_cell_again_holds_no_more_memory(digits, tmp_path):
    held = []
    for number in range(3):
        kit.train(settings(digits, tmp_path / str(number), SMALL_MODEL, epochs=1, **ONE))
        held.append(torch.cuda.memory_allocated())
    assert held[2] <= held[1]


def test_real_compilation_keeps_plain_weight_names(digits, tmp_path):
    run = kit.train(settings(digits, tmp_path / "run", plain(), compile=True, **ONE))
    assert "0.weight" in safetensors.torch.load_file(run.folder / "fold0" / "best.safetensors")


def test_real_out_of_memory_gives_the_settings_to_use(digits, tmp_path):
    with pytest.raises(kit.UserError, match="batch_size=4 and accumulate=2"):
        kit.train(settings(digits, tmp_path / "run", plain("torch.empty(2**42, device='cuda')"), **ONE))


def test_the_doctor_advises_a_larger_batch_that_gains(digits, tmp_path, manual_timer):
    text = "import clocks\n" + plain("clocks.take(100)")
    report = kit.doctor(settings(digits, tmp_path / "run", text, epochs=1000, **ONE))
    assert [remedy["change"] for remedy in report["remedies"]] == ["batch_size=16"]


@two_gpus
def test_every_gpu_predicts(tmp_path, monkeypatch):
    readings.write_grades(tmp_path / "data", train=20, test=200)
    given = {"more": readings.WATCHED, "batch_size": 8, "extra": {"name": "run"}, "test": False, "precision": "fp32"}
    run = readings.reading(tmp_path / "data", tmp_path / "run", 0, **given)
    readings.both_devices_predict(run, tmp_path, monkeypatch, {"cuda:0", "cuda:1"}, data=tmp_path / "data/test")


@two_gpus
def test_every_gpu_embeds_for_a_probe(digits, tmp_path):
    config = settings(digits, tmp_path / "run", RANDOM_MODEL, probe=True, batch_size=2, precision="fp32", test=False)
    used = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda layer, given, made: used.add(str(made.device))):
        assert kit.train(changed(config, device="cuda")).state == "finished"
    assert {"cuda:0", "cuda:1"} <= used
    on_gpus, on_cpu = (kit.embed(changed(config, device=kind, cache=tmp_path / kind)) for kind in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpus, on_cpu, rtol=1e-2, atol=1e-3)
