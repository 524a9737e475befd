"""What the tests of CUDA share with the processes that they start."""

import contextlib
import json

import device_loops
import pytest
import torch
import torch.distributed as dist
from runs import results, settings

import kitlib as kit
from kitlib.base import ranks
from kitlib.runs.checkpoint import Checkpoints
from kitlib.session import devices
from kitlib.session import distributed as processes
from kitlib.training.hardware import Flags
from kitlib.training.run import Run

# The default loop. Waiting for the GPU is an error in each step.
WATCHED = """
import cuda_steps

default_fit = fit

def fit(fold):
    batches = fold.batches

    def watched():
        for batch in batches():
            with cuda_steps.no_waiting():
                yield batch

    fold.batches = watched
    default_fit(fold)
"""
SMALL_MODEL = """
from torch import nn

def build_model(config, task):
    layers = nn.Conv2d(3, 8, 5, 4), nn.BatchNorm2d(8), nn.Dropout(0.3), nn.Flatten(), nn.Linear(8 * 7 * 7, task.outputs)
    return nn.Sequential(*layers)
"""
# Every pass through the model leaves the flags that it ran under.
NOTING_FLAGS = """
import cuda_steps

def forward(model, batch):
    cuda_steps.note_flags({path!r})
    return model(batch.images)
"""


@contextlib.contextmanager
def no_waiting(*_):
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def note_flags(path):
    with open(path, "a") as file:
        print(json.dumps(Flags.now()), file=file)


def noted_flags(path):
    """Those since the last call."""
    lines = path.read_text().splitlines()
    path.unlink()
    return {Flags(*json.loads(line)) for line in lines}


def check_a_run_resumes(data, folder, text, **changes):
    changes |= {"device": "cuda", "deterministic": True, "only_folds": [0]}
    folder.mkdir(exist_ok=True)
    configs = processes.on_first(lambda: [settings(data, folder / name, text + WATCHED, **changes) for name in "ab"])
    whole = kit.train(configs[0])
    configs[1].session_steps = 4
    assert kit.train(configs[1]).status["step"] == 4
    cut = kit.train(configs[1])
    processes.gather(None)  # the first process has written all
    assert (cut.state, cut.status["device"]) == ("finished", "cuda")
    assert len(results(whole.folder)) == 4
    assert results(cut.folder) == results(whole.folder)


def check_a_session_resumes(folder):
    """Returns the weights."""
    whole, cut = device_loops.whole_and_cut(folder, "cuda", watch=no_waiting, precision="fp16")
    assert whole[0] == cut[0]
    if ranks.is_first():  # the notes that are saved are its own
        assert whole[1] == cut[1]
        scalers = [Checkpoints(folder / name).latest()["scaler"] for name in ("whole", "cut")]
        assert scalers[0] == scalers[1]
        assert scalers[0]["_growth_tracker"] > 2 or scalers[0]["scale"] < 2**16  # not what the last session alone gives
    return whole[0]


def work(run_folder, clock, host):
    """What each of two ranks does. It uses the data of the given run, and works beside it."""
    folder = run_folder.parent
    check_a_run_resumes(Run(run_folder).config.data, folder / "runs", SMALL_MODEL, ema=0.9)
    assert len(set(processes.gather(check_a_session_resumes(folder / "sessions")))) == 1

    device = devices.select("cuda")
    assert device.where == torch.device("cuda", ranks.rank())
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(2), group=device.group)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")
    (folder / f"done-{ranks.rank()}").touch()
