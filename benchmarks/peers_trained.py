"""fastai and AutoGluon on one split, for benchmarks/quota.py. This file imports no kitlib, so any environment runs it.

Each function trains on `folder`'s train.csv, and returns a label for each row of its sample_submission.csv.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd

EPOCHS, BATCH = 10, 32


def tables(folder):
    train, test = (pd.read_csv(folder / name, dtype=str) for name in ("train.csv", "sample_submission.csv"))
    train["file"] = [str(folder / "train" / name) for name in train["id"]]
    test["file"] = [str(folder / "test" / name) for name in test["id"]]
    return train[["file", "label"]], test[["file"]]


def with_fastai(folder, model, size, lr, seed, epochs):
    import fastai.vision.all as fastai
    import torch

    began = time.perf_counter()
    train, test = tables(folder)
    fastai.set_seed(seed)
    transforms = {"item_tfms": fastai.Resize(size), "batch_tfms": fastai.aug_transforms()}
    loaders = fastai.ImageDataLoaders.from_df(train, "/", seed=seed, bs=BATCH, num_workers=0, **transforms)
    shape = {"img_size": size} if model.startswith("vit") else {}
    learner = fastai.vision_learner(loaders, model, path=folder / "fastai", **shape)
    learner.model.to(memory_format=torch.channels_last)
    learner.fine_tune(epochs - 1, lr)  # after its one frozen epoch
    chances, _ = learner.get_preds(dl=loaders.test_dl(test))
    return [loaders.vocab[index] for index in chances.argmax(1)], time.perf_counter() - began


def with_autogluon(folder, model, size, lr, seed, epochs):
    from autogluon.multimodal import MultiModalPredictor

    began = time.perf_counter()
    train, test = tables(folder)
    settings = {
        "model.names": ["timm_image"],
        "model.timm_image.checkpoint_name": model,
        "model.timm_image.image_size": size,
        "optim.lr": lr,
        "optim.max_epochs": epochs,
        "env.batch_size": BATCH,  # with its default of 128, an epoch of these sets is one or two steps
        "env.per_gpu_batch_size": BATCH,
        "env.num_workers": 0,
        "env.num_workers_inference": 0,
    }
    kind = "binary" if train["label"].nunique() == 2 else "multiclass"
    predictor = MultiModalPredictor("label", kind, path=str(folder / "autogluon"), verbosity=0)
    predictor.fit(train, hyperparameters=settings, seed=seed)
    return list(predictor.predict(test)), time.perf_counter() - began


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    train = {"fastai": with_fastai, "autogluon": with_autogluon}[job["contender"]]
    settings = job["model"], job["size"], job["lr"], job["seed"], job.get("epochs", EPOCHS)
    labels, seconds = train(Path(job["folder"]), *settings)
    Path(job["folder"], "answers.json").write_text(json.dumps([{"seconds": seconds, "labels": list(map(str, labels))}]))
