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
# # Your own training loop, across Kaggle's sessions
#
# This is an ordinary PyTorch starter, with its own Dataset, model, loop and validation. The ten lines marked `# kitlib`
# add fast loading and mixed precision. They also stop training before Kaggle's time limit, and let the next session go
# on at the next batch. Copy them into any notebook of yours. Only the last cell uses more of kitlib.
#
# 1. **Add Input**: your competition, and the model `timm/tf-efficientnet` (variation `tf-efficientnet-b0`).
#    With no data attached, it practises on scikit-learn's digits, from scratch.
# 2. **Settings > Accelerator > GPU T4 x2**. One GPU is used, and the internet can stay off.
# 3. **Save Version > Save & Run All**. If it pauses, it prints the clicks that start the next session.

# %%
import kitlib as kit  # kitlib

# %% [markdown]
# ## Settings
#
# The names of the files and columns are those of the SIIM-ISIC Melanoma competition. Change them for yours.

# %%
settings = dict(
    name="first",  # the same settings go on with the same run; a changed one starts first-exp2, first-exp3 and so on
    data=None,  # the folder with train.csv and test.csv; None takes the attached one
    picture="jpeg/{split}/{id}.jpg",  # where an image lies in that folder; split is train or test
    id="image_name",  # the column that names the image
    target="target",  # the column with its class
    meta=["sex", "age_approx"],  # columns that the model sees beside the image; or None
    group="patient_id",  # rows that share this are never split between training and validation; or None
    model="tf_efficientnet_b0.aa_in1k",  # a timm model
    pretrained=True,  # start from what the model has learned on other images
    size=224,  # the model sees squares of this many pixels
    batch_size=32,  # images in one step; lower it if the GPU runs out of memory
    epochs=5,  # passes over the training images
    lr=1e-3,  # the learning rate: how far each step moves the model
    folds=3,  # models to train, each validated on another part of the images; 1 holds back a fifth
    hours=9,  # this session's limit; training pauses before it
    session_steps=None,  # to try out pausing: pause after this many steps of a fold
    resume="auto",  # "require" makes it an error if no earlier session is attached
)

# %%
import json
import math
import tempfile
import zlib
from pathlib import Path

import albumentations as A
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import timm
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

INPUT = Path("/kaggle/input")

# %% [markdown]
# ## The data
#
# So that there is always something to train on, this writes scikit-learn's handwritten digits as a small competition.
# You can delete it once you have data.


# %%
def write_digits():
    folder, digits = Path(tempfile.mkdtemp()), load_digits()
    table = pd.DataFrame({"id": range(len(digits.target)), "digit": digits.target, "ink": digits.data.sum(1)})
    for number, pixels in enumerate(digits.images):
        Image.fromarray((pixels * 15).astype(np.uint8)).resize((32, 32)).save(folder / f"{number}.png")
    table[:1500].to_csv(folder / "train.csv", index=False)
    table[1500:].drop(columns="digit").to_csv(folder / "test.csv", index=False)
    return folder


# %%
if settings["data"] is None:
    found = [file.parent for top in ("*", "competitions/*", "datasets/*/*") for file in INPUT.glob(f"{top}/train.csv")]
    if len(found) > 1:
        raise ValueError(f"Several inputs hold a train.csv. Set data to one of: {', '.join(map(str, found))}")
    if found:
        settings["data"] = found[0]
    else:
        print("No input holds a train.csv. PRACTISING on scikit-learn's digits, at 32 pixels and from scratch.")
        settings |= dict(name="practice", data=write_digits(), picture="{id}.png", id="id", target="digit")
        settings |= dict(meta=["ink"], group=None, size=32, pretrained=False)

# %%
data, ID, TARGET = Path(settings["data"]), settings["id"], settings["target"]
META = [settings["meta"]] if isinstance(settings["meta"], str) else list(settings["meta"] or [])
GROUP = [settings["group"]] if settings["group"] else []


def read_table(name, **wanted):
    if not (data / name).exists():
        raise FileNotFoundError(f"There is no {name} in {data}. Set data to the folder that holds it.")
    table = pd.read_csv(data / name, dtype={ID: str})  # as text, or the id 007 would become 7
    for setting, columns in wanted.items():
        for column in set(columns) - set(table):
            raise ValueError(f"{name} has no column {column!r}. Change the setting {setting}: it has {list(table)}.")
    return table


train = read_table("train.csv", id=[ID], target=[TARGET], meta=META, group=GROUP)
if (data / "test.csv").exists():
    test = read_table("test.csv", id=[ID], meta=META)
else:
    test = train[:0]
    print(f"There is no test.csv in {data}, so this trains and validates, and makes no submission.")
classes, labels = np.unique(train[TARGET], return_inverse=True)
METRIC = "AUC" if len(classes) == 2 else "accuracy"
train.head()

# %% [markdown]
# A model takes only numbers. So each kind of text becomes a column of 0 and 1, every column is brought to the same
# scale, and a blank becomes the average.

# %%
meta = pd.concat([train, test])[META]
meta = pd.get_dummies(meta).astype(float) if META else meta
meta = ((meta - meta[: len(train)].mean()) / (meta[: len(train)].std() + 1e-6)).fillna(0).to_numpy(np.float32)
train_meta, test_meta = meta[: len(train)], meta[len(train) :]

# %% [markdown]
# Opening a large photograph takes far longer than training on it. `kit.cached` opens and shrinks each one once, and
# then `images[i]` gives it as an array. The next session finds that cache in this one's output.


# %%
def load_images(table, split):
    paths = [data / settings["picture"].format(split=split, id=name) for name in table[ID]]
    return kit.cached(paths, size=settings["size"], folder=f"cache-{split}", hours=settings["hours"])  # kitlib


train_images = load_images(train, "train")
test_images = load_images(test, "test") if len(test) else []

# %% [markdown]
# ## The Dataset
#
# Augmentation shows the model another version of each image in every epoch, so that it cannot learn them by heart.

# %%
size, card = settings["size"], timm.get_pretrained_cfg(settings["model"])
changes = [A.RandomResizedCrop((size, size), scale=(0.7, 1.0)), A.Rotate(15), A.RandomBrightnessContrast()]
finish = [A.Normalize(card.mean, card.std), ToTensorV2()]  # the scale of colours that the model was pretrained on
train_transform = A.Compose([*changes, *finish])
plain_transform = A.Compose([A.CenterCrop(size, size), *finish])


# %%
class Images(Dataset):
    def __init__(self, rows, images, meta, labels, transform):
        self.rows, self.images, self.meta, self.labels, self.transform = rows, images, meta, labels, transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return self.transform(image=self.images[row])["image"], self.meta[row], self.labels[row]


# %% [markdown]
# Here is one image, augmented six times. If you could no longer tell its label, make `changes` milder.

# %%
for axis in plt.subplots(1, 6, figsize=(12, 2))[1]:
    axis.imshow(A.Compose(changes)(image=train_images[0])["image"])
    axis.axis("off")

# %% [markdown]
# ## The model
#
# With the internet off, the pretrained weights must be an input, in every session. If they cannot be had, the notebook
# stops: from random weights, hours of training would give a much worse score.


# %%
def pretrained_network(name):
    file = Path(card.url).name or f"{name}.pth"
    for folder in ("*", "datasets/*/*", "*/pytorch/*/*", "models/*/*/pytorch/*/*"):
        for path in INPUT.glob(f"{folder}/{file}"):
            return timm.create_model(name, checkpoint_path=path)  # an error unless every layer fits
    try:
        return timm.create_model(name, pretrained=True)
    except Exception as error:
        raise RuntimeError(
            f"No input holds {file}, the pretrained weights of {name}, and they could not be downloaded.\n"
            "Choose Add Input and attach that model, or switch the internet on, or set pretrained=False."
        ) from error


# %%
class Net(nn.Module):
    def __init__(self, pretrained):
        super().__init__()
        self.body = pretrained_network(settings["model"]) if pretrained else timm.create_model(settings["model"])
        self.body.reset_classifier(0)  # its own last layer names ImageNet's classes
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(self.body.head_hidden_size + meta.shape[1], len(classes)))

    def forward(self, images, meta):
        return self.head(torch.cat([self.body(images), meta], dim=1))


# %% [markdown]
# ## Validation
#
# A score means something only on images that the model has not trained on. Each fold holds back another part of them.

# %%
parts = settings["folds"] if settings["folds"] > 1 else 5
splitter = (StratifiedGroupKFold if settings["group"] else StratifiedKFold)(parts, shuffle=True, random_state=0)
splits = list(splitter.split(train, labels, train[settings["group"]] if settings["group"] else None))


# %%
@torch.no_grad()
def predict(model, dataset):
    device = next(model.eval().parameters()).device
    loader = DataLoader(dataset, settings["batch_size"], num_workers=2)
    return torch.cat([model(x.to(device), m.to(device)).softmax(1).cpu() for x, m, _ in loader]).numpy()


def validate(model, rows):
    chances = predict(model, Images(rows, train_images, train_meta, labels, plain_transform))
    if METRIC == "AUC":
        return roc_auc_score(labels[rows], chances[:, 1])
    return accuracy_score(labels[rows], chances.argmax(1))


# %% [markdown]
# ## Train
#
# | Line | Why |
# |---|---|
# | `kit.Session(folder)` | Finds this folder in an attached output, and leaves the `with` block before time is up. |
# | `settings`, `if_changed` | What differs from the stored run starts the next experiment, in a folder of its own. |
# | `place` | Puts the model, and then each batch, on the GPU. |
# | `keep` | Names all that a pause must not lose. A plain variable is lost, so scores and losses are in lists. |
# | `epochs`, `batches` | Give only the epochs and batches that are left, and save every few minutes. |
# | `autocast`, `step` | Mixed precision, for speed. `step` calls `backward`, the optimizer and the schedule. |
#
# Files that you write into the folder are carried from session to session too. Each fold ends with its last weights,
# because the best of several scores is partly luck. If you want the best ones, see `best` in kitlib's manual.


# %%
def prepare_fold(fold):
    torch.manual_seed(fold)  # the same first weights every time
    dataset = Images(splits[fold][0], train_images, train_meta, labels, train_transform)
    loader = DataLoader(dataset, settings["batch_size"], shuffle=True, drop_last=True, num_workers=2)
    return Net(settings["pretrained"]), loader


def optimizer_and_schedule(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings["lr"])
    # The learning rate falls along a cosine: large moves at first, and fine ones at the end.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: (1 + math.cos(math.pi * n / max(steps, 1))) / 2)
    return optimizer, schedule


# %%
# All that makes this experiment what it is. Add to it whatever else you are going to vary.
table_checksum = zlib.crc32(train.to_csv().encode())
experiment = settings | dict(data=data, table=table_checksum, augmentation=str(changes))


def train_fold(fold):
    model, loader = prepare_fold(fold)
    # Only the first fold is sure to have begun in an earlier session.
    resume = "auto" if fold > 0 and settings["resume"] == "require" else settings["resume"]
    options = dict(hours=settings["hours"], session_steps=settings["session_steps"], seed=fold, resume=resume)
    folder, scores, losses = Path(settings["name"], f"fold{fold}"), [], []
    with kit.Session(folder, settings=experiment, if_changed="new_run", **options) as session:  # kitlib
        model = session.place(model)  # kitlib
        optimizer, schedule = optimizer_and_schedule(model, settings["epochs"] * len(loader))
        session.keep(model=model, optimizer=optimizer, schedule=schedule, scores=scores, losses=losses)  # kitlib
        for epoch in session.epochs(settings["epochs"]):  # kitlib
            model.train()
            title = f"Fold {fold}, epoch {epoch + 1}"
            progress = tqdm(session.batches(loader), title, leave=False, mininterval=10, maxinterval=60)  # kitlib
            for x, m, y in progress:
                with session.autocast():  # kitlib
                    loss = nn.functional.cross_entropy(model(x, m), y)
                session.step(loss, optimizer, schedule)  # kitlib
                losses.append(loss.item())
                progress.set_postfix(loss=np.mean(losses[-100:]), refresh=False)
            scores.append(validate(model, splits[fold][1]))
            print(f"{title}: loss {np.mean(losses):.4f}, validation {METRIC} {scores[-1]:.4f}")
            losses.clear()
    return model, scores, session.folder, session.paused  # kitlib


# %% [markdown]
# Each fold has a folder of its own. A fold that an earlier session finished trains no further, and one that pauses ends
# this session's training.

# %%
history, finished_folders = {}, []
for fold in range(settings["folds"]):
    model, history[fold], folder, paused = train_fold(fold)
    if paused or not history[fold]:
        break
    torch.save(model.cpu().state_dict(), folder / "model.pt")
    result = experiment | dict(epochs=len(history[fold]), metric=METRIC, score=history[fold][-1])
    (folder / "result.json").write_text(json.dumps(result, default=str))
    finished_folders.append(folder)
finished = len(finished_folders) == settings["folds"]

# %% [markdown]
# ## Results
#
# The score is the AUC for two classes, and otherwise the share of right answers. If it still rises at the end, try more
# epochs. Cells from here on must also work when the run has paused, with some folds not begun.

# %%
for fold, scores in history.items():
    plt.plot(range(1, len(scores) + 1), scores, marker="o", label=f"fold {fold}")
plt.xlabel("epoch")
plt.ylabel(f"validation {METRIC}")
plt.legend()
plt.show()

# %% [markdown]
# ## The submission
#
# The average of the folds' models is usually better than any one of them. This cell is not under the clock, so leave it
# some time between `hours` and Kaggle's limit of 12.

# %%
Path("submission.csv").unlink(
    missing_ok=True
)  # it may be an earlier experiment's, whose folder has it as predictions.csv
if finished:
    print(f"{folder.parent} is finished, with a mean {METRIC} of {np.mean([s[-1] for s in history.values()]):.4f}.")
else:
    print("Not finished, so there is no submission yet. The end of the training log says how to go on.")
if finished:
    model = Net(pretrained=False).to("cuda" if torch.cuda.is_available() else "cpu")
    dataset = Images(range(len(test)), test_images, test_meta, np.zeros(len(test)), plain_transform)
    chances, held_out = np.zeros((len(test), len(classes))), []
    for folder, (_, rows) in zip(finished_folders, splits, strict=False):
        model.load_state_dict(torch.load(folder / "model.pt"))
        own_rows = Images(rows, train_images, train_meta, labels, plain_transform)
        held_out.append(pd.DataFrame(predict(model, own_rows), train[ID].iloc[rows]))
        if len(test):
            chances += predict(model, dataset) / len(finished_folders)
if finished and len(test):
    answers = chances[:, 1] if len(classes) == 2 else classes[chances.argmax(1)]
    for file in (folder.parent / "predictions.csv", "submission.csv"):
        pd.DataFrame({ID: test[ID], TARGET: answers}).to_csv(file, index=False)
    print("Its predictions are in submission.csv.")

# %% [markdown]
# ## Your experiments
#
# Change a setting and run again: the next experiment starts, and this one stays in the output. The table has each one's
# mean score over its finished folds, the main settings, and all others that differ.

# %%
results = pd.DataFrame(
    json.loads(file.read_text()) | {"experiment": file.parts[0]} for file in sorted(Path().glob("*/fold*/result.json"))
)
if len(results):
    by_experiment = results.groupby("experiment")
    table = by_experiment.first().assign(score=by_experiment["score"].mean(), finished_folds=by_experiment.size())
    main = ["metric", "score", "finished_folds", "model", "size", "epochs", "lr"]
    others = table.drop(columns=[*main, "data", "hours", "session_steps", "resume"]).astype(str)
    print(table[main].join(others.loc[:, others.nunique() > 1]).to_string())

# %% [markdown]
# ## Compare and blend
#
# This enters the experiment's predictions as a run of kitlib's, so that `kit.compare` and `kit.blend` take it beside
# any other. On Kaggle, `submission.csv` then becomes that of your best run. Delete the cell if you do not want that.


# %%
def as_table(probabilities):
    return probabilities.set_axis([f"prob_{name}" for name in classes], axis=1).reset_index()


if finished:
    image_folder = (data / settings["picture"].format(split="train", id="")).parent
    reading = dict(data=data, images=image_folder, id=ID, target=TARGET, group=settings["group"] or False)
    try:
        kit.add_run(
            f"{folder.parent.name}-run",
            like=kit.Config(**reading, metric=METRIC.lower(), test=None if len(test) else False),
            oof=as_table(pd.concat(held_out)),
            predictions=as_table(pd.DataFrame(chances, test[ID])) if len(test) else None,
        )
    except kit.UserError as question:
        print(f"The run was not entered. Answer this in `reading`, above:\n{question}")
