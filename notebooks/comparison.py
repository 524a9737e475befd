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
# # How much faster is kitlib on this machine?
#
# This notebook trains one model twice, with the same augmentation and batch size: as a typical public starter does,
# and as kitlib's starter does. It reports images a second, and how long the device waited for them.
#
# 1. **Add Input**: a competition or dataset of image files with one label each. Without one it takes the built-in
#    digits, which are too small to tell anything. The model starts from random weights, which are just as fast.
# 2. **Settings > Accelerator > GPU T4 x2**, or none.
# 3. **Run All**.
#
# From a terminal: `python notebooks/comparison.py DATA`.

# %%
import os
import sys
import tempfile
import time
from pathlib import Path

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
    epochs=3,  # the first warms up, and is left out of the figures
    device="auto",
)

# %% [markdown]
# ## The images
#
# Both train on the same files: up to 2,000, drawn at random.

# %%
if "ipykernel" not in sys.modules and sys.argv[1:]:
    settings["data"] = sys.argv[1]
data = kit.inspect(kit.Config(**settings))
if not hasattr(data.source, "paths") or data.schema.task not in ("binary", "multiclass"):
    raise kit.UserError("The typical starter needs image files with one class each.\nSet other `data` or `target`.")
table = pd.DataFrame({"file": data.source.paths, "label": data.targets}).sample(min(len(data), 2000), random_state=0)
table["id"] = [f"image{row}{Path(file).suffix}" for row, file in enumerate(table["file"])]

# %% [markdown]
# ## kitlib's starter
#
# Its default recipe, with the strong augmentation. It uses every GPU, and builds its cache before the first epoch.

# %%
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "images").mkdir()
    for row in table.itertuples():
        (folder / "images" / row.id).symlink_to(row.file)
    (folder / "strong.py").write_text("import kitlib as kit\n\naugment = kit.Augment.strong()\n")
    own = {"data": folder / "images", "labels": table[["id", "label"]], "target": "label", "task": data.schema.task}
    own |= {
        "recipe": folder / "strong.py",
        "out": folder / "run",
        "name": "comparison",
        "pretrained": False,
        "folds": 1,
    }
    began = time.perf_counter()
    run = kit.train(kit.Config(**settings | own))
    our_seconds = time.perf_counter() - began
    if run.state != "finished":
        raise kit.UserError(f"There is nothing to compare.\n{run.summary()}")
    ours, used, device = run.history, run.config, run.status["device"]
    held_out = table["id"].isin(run.oof["id"])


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
# Images a second count the training and the validation images of an epoch. The whole time includes the first epoch, and
# for kitlib also its cache and its checkpoints. Waiting is the share of an epoch in which the training
# loop stood waiting for its next batch. A GPU may still be finishing a step then, so it idles for at most that long.

# %%
result = pd.DataFrame(
    {
        "images a second": len(table) / epochs["seconds"].tail(max(len(epochs) - 1, 1)).mean(),
        "waiting, %": 100 * epochs["data_wait"].tail(max(len(epochs) - 1, 1)).mean(),
        "whole time, s": seconds,
    }
    for epochs, seconds in ((ours, our_seconds), (theirs, their_seconds))
).set_axis(["kitlib", "typical starter"])
speeds = result["images a second"]
print(f"{len(table):,} images at {used.size} px, {used.model}, on {device}:\n{result.round(1)}")
print(f"kitlib trains {speeds['kitlib'] / speeds['typical starter']:.2f} times as fast.")
