"""The default recipe beside fastai's fine_tune and a plain albumentations loop: `python -m benchmarks.accuracy`.

All get the same pretrained model, size, batch, epochs, split and memory layout, train in fp32 on the CPU, and start
from the original files. Each run appends a line to --results and is skipped when it is already there.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations
import cv2
import fastai.vision.all as fastai
import numpy as np
import pandas as pd
import timm
import torch

import kitlib as kit
from kitlib.api.train import train as train_run  # now, so that the import is not timed
from kitlib.base.machine import cores
from kitlib.data.folds import Splitter

MODEL, BATCH, EPOCHS = "resnet18.a1_in1k", 32, 5
SETS = {"flowers": None, "retina": "Retinopathy grade"}
ROOT = Path(__file__).resolve().parent.parent


def with_kitlib(config, files, labels, held_out):
    """Builds its cache and writes its checkpoints in every run. Like the others, it is scored after the last epoch."""
    return train_run(config).history.score.iloc[-1]


def with_fastai(config, files, labels, held_out):
    table = pd.DataFrame({"file": files, "label": labels, "is_valid": held_out})
    transforms = {"item_tfms": fastai.Resize(config.size), "batch_tfms": fastai.aug_transforms()}
    loaders = fastai.ImageDataLoaders.from_df(
        table, "/", valid_col="is_valid", bs=BATCH, num_workers=cores(), device="cpu", **transforms
    )
    learner = fastai.vision_learner(loaders, MODEL, metrics=fastai.accuracy, path=config.out)
    learner.model.to(memory_format=torch.channels_last)
    learner.fine_tune(EPOCHS - 1)  # after its one frozen epoch
    return learner.recorder.values[-1][-1]


class Images(torch.utils.data.Dataset):
    def __init__(self, files, labels, steps, seed):
        self.files, self.labels = files, labels
        self.pipeline = albumentations.Compose(
            [*steps, albumentations.Normalize(), albumentations.ToTensorV2()], seed=seed
        )

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = cv2.imread(self.files[index], cv2.IMREAD_COLOR_RGB)
        return self.pipeline(image=image)["image"], self.labels[index]


def with_plain_loop(config, files, labels, held_out):
    def loader(rows, steps, shuffle):
        images = Images(files[rows], labels[rows], steps, config.seed)
        return torch.utils.data.DataLoader(images, BATCH, shuffle, num_workers=cores(), persistent_workers=True)

    steps = [
        albumentations.RandomResizedCrop((config.size,) * 2, scale=(0.6, 1.0)),
        albumentations.HorizontalFlip(),
        albumentations.Rotate(15),
        albumentations.RandomBrightnessContrast(),
    ]
    train, valid = (
        loader(~held_out, steps, True),
        loader(held_out, [albumentations.Resize(config.size, config.size)], False),
    )
    model = timm.create_model(MODEL, pretrained=True, num_classes=int(labels.max()) + 1)
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(train))
    for _ in range(EPOCHS):
        model.train()
        for images, targets in train:
            torch.nn.functional.cross_entropy(model(images), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        model.eval()
        with torch.no_grad():
            right = sum((model(images).argmax(1) == targets).sum().item() for images, targets in valid)
    return right / held_out.sum()


CONTENDERS = {"kitlib": with_kitlib, "fastai": with_fastai, "plain": with_plain_loop}


def measure(folder, target, contender, seed, fold, size):
    data = kit.read(folder, target=target)
    files = np.array([data.source.name(row) for row in range(len(data))], dtype=object)
    held_out = Splitter(data).assign(5, seed) == fold
    fastai.set_seed(seed * 5 + fold)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        training = {"model": MODEL, "size": size, "batch_size": BATCH, "epochs": EPOCHS}
        split = {"seed": seed, "only_folds": [fold]}
        config = kit.Config(data=folder, target=target, out=Path(scratch, "run"), device="cpu", **training, **split)
        began = time.perf_counter()
        accuracy = CONTENDERS[contender](config, files, data.targets, held_out)
        return {"accuracy": float(accuracy), "seconds": time.perf_counter() - began}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.getenv("KITLIB_TEST_DATA", ROOT.parent / "shared" / "data"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--folds", nargs="+", type=int, choices=range(5), default=range(5))
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--results", type=Path, default=ROOT / "runs" / "accuracy.jsonl")
    args = parser.parse_args()

    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    done = [json.loads(line) for line in args.results.read_text().splitlines()]
    timm.create_model(MODEL, pretrained=True)  # the download is not timed
    for name in args.sets:
        for seed in args.seeds:
            for fold in args.folds:
                for contender in args.contenders:
                    run = {"set": name, "contender": contender, "seed": seed, "fold": fold, "size": args.size}
                    if not any(run.items() <= earlier.items() for earlier in done):
                        run |= measure(args.data.resolve() / name, SETS[name], contender, seed, fold, args.size)
                        done.append(run)
                        print(run, flush=True)
                        with args.results.open("a") as file:
                            file.write(json.dumps(run) + "\n")
    summary = {"runs": ("accuracy", "size"), "accuracy": ("accuracy", "mean"), "standard error": ("accuracy", "sem")}
    runs = pd.DataFrame(done).groupby(["set", "size", "contender"])
    print(runs.agg(**summary, seconds=("seconds", "median")).round(3).to_string())


if __name__ == "__main__":
    main()
