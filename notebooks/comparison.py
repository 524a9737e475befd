# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: -all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Does kitlib work on this machine, and how much faster is it?
#
# This notebook first checks pausing and resuming, fp16, both GPUs and prediction, with a pass or a fail for each.
# Then it trains one model twice, with the same augmentation and batch size: as a typical public starter does, and as
# kitlib's starter does. If something fails, paste the last cell's output into a bug report.
#
# 1. **Add Input**: a competition or dataset of image files with one label each. Without one it takes the built-in
#    digits, which are too small to tell anything. The model starts from random weights, which are just as fast.
# 2. **Settings > Accelerator > GPU T4 x2**, or none.
# 3. **Run All**.
#
# From a terminal: `python notebooks/comparison.py DATA`.

# %%
import contextlib
import io
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch

import kitlib as kit

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or it asks the internet for a newer version

# %%
settings = dict(
    data=None,  # None takes the attached data; or a path
    target=None,  # the column to predict; None works it out
    model="tf_efficientnet_b0.aa_in1k",
    size=224,
    batch_size=64,
    epochs=None,  # the first warms up and is left out; None takes enough others for 100 steps
    device="auto",
)

# %% [markdown]
# ## The images
#
# Everything below uses the same files: up to 2,000, drawn at random.

# %%
if "ipykernel" not in sys.modules and sys.argv[1:]:
    settings["data"] = sys.argv[1]
common = {name: value for name, value in settings.items() if name != "epochs"}
data = kit.inspect(kit.Config(**common))
if not hasattr(data.source, "paths") or data.schema.task not in ("binary", "multiclass"):
    raise kit.UserError("The typical starter needs image files with one class each.\nSet other `data` or `target`.")
table = pd.DataFrame({"file": data.source.paths, "label": data.targets}).sample(min(len(data), 2000), random_state=0)
table["id"] = [f"image{row}{Path(file).suffix}" for row, file in enumerate(table["file"])]

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)
(folder / "images").mkdir()
for row in table.itertuples():
    (folder / "images" / row.id).symlink_to(row.file)
(folder / "strong.py").write_text("import kitlib as kit\n\naugment = kit.Augment.strong()\n")


def train(name, rows, **changes):
    own = {"data": folder / "images", "labels": rows[["id", "label"]], "target": "label", "task": data.schema.task}
    own |= {"recipe": folder / "strong.py", "name": name, "out": folder / name, "pretrained": False, "folds": 1}
    return kit.train(kit.Config(**common | own | changes))


# %% [markdown]
# ## The checks
#
# Each trains for a few steps on small images. Without a GPU, two processes on the CPU stand in for two GPUs.

# %%
gpus = torch.cuda.device_count() if settings["device"] != "cpu" else 0


def brief_run(name, **changes):
    small = {"size": 32, "batch_size": 8, "epochs": 2, "folds": 2, "lr": 1e-3, "deterministic": True, "processes": 1}
    return train(name, table.head(64), **small | changes)


def require_the_same_weights(run, other):
    assert run.state == other.state == "finished", f"the runs are {run.state} and {other.state}"
    weights, others = run.model(0).state_dict(), other.model(0).state_dict()
    differing = [name for name in weights if not torch.equal(weights[name], others[name])]
    assert not differing, f"{len(differing)} tensors differ, first {differing[0]}"


def pausing_and_resuming(name="paused", **changes):
    assert brief_run(name, session_steps=3, **changes).state == "paused", "the run did not pause"
    require_the_same_weights(brief_run(name, **changes), brief_run(f"{name}-never", **changes))


def fp16():
    half, full = (brief_run(kind, precision=kind, only_folds=[0]).history["train_loss"] for kind in ("fp16", "fp32"))
    assert np.allclose(half, full, rtol=0.3), f"the losses are {list(half)}, and {list(full)} in fp32"


def a_fold_on_each_of_two_devices():
    require_the_same_weights(brief_run("two", processes=2), brief_run("paused-never"))


def one_fold_on_two_devices_paused_and_resumed():
    pausing_and_resuming("shared", processes=2, only_folds=[0])


def prediction():
    """The validation images, predicted as if they were a test set, get the answers that validation gave them."""
    run = brief_run("predicting", folds=1)
    (folder / "few").mkdir()
    for name in run.oof["id"]:
        (folder / "few" / name).symlink_to(folder / "images" / name)
    answers = kit.predict(run, data=folder / "few", out=folder / "raw.csv", raw=True, device=settings["device"])
    now, then = (frame.sort_values("id").filter(like="prob_").to_numpy() for frame in (answers, run.oof))
    assert now.size and np.allclose(now, then, atol=0.02), f"the probabilities differ by {abs(now - then).max():.3f}"


def verdict(check):
    if "two_devices" in check.__name__ and gpus == 1:
        return "not run: there is one GPU"
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            check()
    except Exception as error:
        return f"FAIL: {type(error).__name__}: {error}"
    return "pass"


verdicts = {}
two = [a_fold_on_each_of_two_devices, one_fold_on_two_devices_paused_and_resumed]
for check in (pausing_and_resuming, fp16, *two, prediction):
    name = check.__name__.replace("_", " ")
    verdicts[name] = verdict(check)
    print(f"{name}: {verdicts[name]}")

# %% [markdown]
# ## kitlib's starter
#
# Its default recipe, with the strong augmentation. It uses every GPU, and builds its cache before the first epoch.

# %%
steps_in_an_epoch = max(int(0.8 * len(table)) // settings["batch_size"], 1)
began = time.perf_counter()
run = train("comparison", table, epochs=max(settings["epochs"] or 1 + math.ceil(100 / steps_in_an_epoch), 2))
our_seconds = time.perf_counter() - began
if run.state != "finished":
    raise kit.UserError(f"There is nothing to compare.\n{run.summary()}")
ours, used, device = run.history, run.config, run.status["device"]
held_out = table["id"].isin(run.oof["id"])
scratch.cleanup()


# %% [markdown]
# ## A typical starter
#
# A DataLoader that decodes the original files, albumentations, mixed precision, and `DataParallel` over the GPUs.


# %%
class Images(torch.utils.data.Dataset):
    def __init__(self, rows, training):
        import albumentations as A

        side = used.size
        strong = [
            A.RandomResizedCrop((side, side), (0.6, 1.0)),
            A.HorizontalFlip(),
            A.Rotate(20, p=1),
            A.RandomBrightnessContrast(0.2, 0.2, p=1),
            A.HueSaturationValue(20, 30, 0, p=0.7),
            A.OneOf([A.Blur((3, 7)), A.GaussNoise((0.02, 0.06))], p=0.7),
            A.GridDistortion(5, 0.3, p=0.7),
            A.CLAHE(4, p=0.7),
            A.CoarseDropout((1, 1), (0.3, 0.3), (0.3, 0.3), p=0.7),
        ]
        self.items = list(zip(rows["file"], rows["label"], strict=True))
        self.steps = A.Compose([*(strong if training else [A.Resize(side, side)]), A.Normalize(), A.ToTensorV2()])

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        import cv2

        path, label = self.items[index]
        return self.steps(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"], label


def typical_epochs():
    """Yields each epoch's seconds, with its validation, and the share of them in which training waited for a batch."""
    on_gpu = device == "cuda"
    model = timm.create_model(used.model, num_classes=len(data.schema.classes)).to(device)
    model = torch.nn.DataParallel(model) if on_gpu else model
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-3), torch.amp.GradScaler(enabled=on_gpu)
    options = {"batch_size": used.batch_size, "num_workers": len(os.sched_getaffinity(0)), "pin_memory": on_gpu}
    training = torch.utils.data.DataLoader(Images(table[~held_out], training=True), shuffle=True, **options)
    validation = torch.utils.data.DataLoader(Images(table[held_out], training=False), **options)
    for _ in range(used.epochs):
        began = asked = time.perf_counter()
        waited = 0.0
        model.train()
        for batch, labels in training:
            waited += time.perf_counter() - asked
            with torch.autocast(device, enabled=on_gpu):
                loss = torch.nn.functional.cross_entropy(model(batch.to(device)), labels.to(device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            loss.item()  # for its progress bar
            asked = time.perf_counter()
        model.eval()
        for batch, _ in validation:
            with torch.no_grad(), torch.autocast(device, enabled=on_gpu):
                model(batch.to(device)).cpu()
        seconds = time.perf_counter() - began
        yield {"seconds": seconds, "data_wait": waited / seconds}


if device == "xla":
    raise kit.UserError("The typical starter runs on GPUs or the CPU.\nChoose one of those as the accelerator.")
began = time.perf_counter()
with torch.backends.cudnn.flags(enabled=True, benchmark=True):
    theirs = pd.DataFrame(typical_epochs())
their_seconds = time.perf_counter() - began

# %% [markdown]
# ## Result
#
# - **Images a second** are the training and validation images of an epoch, over its time. The first epoch is left out.
#   This is what a long run gets.
# - **Waiting** is the share of those epochs in which the loop stood waiting for its next batch. A GPU may still be
#   finishing a step then, so it idles for at most that long.
# - **Whole time** counts everything: the first epoch, and for kitlib also starting its processes, building its cache
#   and writing its checkpoints. In a run as short as this one, those can outweigh faster epochs.

# %%
result = pd.DataFrame(
    {
        "images a second": len(table) / epochs["seconds"].iloc[1:].mean(),
        "waiting, %": 100 * epochs["data_wait"].iloc[1:].mean(),
        "whole time, s": seconds,
    }
    for epochs, seconds in ((ours, our_seconds), (theirs, their_seconds))
).set_axis(["kitlib", "typical starter"])
speeds = result["images a second"]
machine = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "the CPU"
print(f"kitlib {kit.__version__}, torch {torch.__version__}, timm {timm.__version__}, on {machine}\n")
print(*(f"{name:45}{said}" for name, said in verdicts.items()), sep="\n")
print(f"\n{len(table):,} images at {used.size} px, {used.model}, {used.epochs} epochs:\n{result.round(1)}\n")
print(f"After the first epoch, kitlib has {speeds['kitlib'] / speeds['typical starter']:.2f} times the other's speed.")
print(f"Counting everything, it took {our_seconds / their_seconds:.2f} times as long.")
