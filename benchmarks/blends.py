"""Blends and tuned cut points on held-out real images: `python -m benchmarks.blends`.

Each seed deals the images anew into a competition whose test labels no run and no blend sees. A finished seed is a line
of --results, and is not run again. The weights come as in benchmarks/rates.py.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path

import pandas as pd
from PIL import Image
from sklearn.metrics import accuracy_score, cohen_kappa_score
from sklearn.model_selection import train_test_split

import kitlib as kit
from benchmarks.rates import MODELS, ROOT, start_of

CHEAP = {"freeze": 0.6, "workers": 0}
MEMBERS = ("resnet", "lite", "dino")


def flower_table(data):
    files = sorted((data / "flowers").glob("*/*.jpg"))
    return pd.DataFrame({"file": files, "label": [file.parent.name for file in files]})


def retina_table(data):
    tables = []
    for split in ("train", "test"):
        table = pd.read_csv(data / "retina" / f"{split}.csv").query("`Image name` != 'IDRiD_279'")  # a copy of 079
        files = [data / "retina" / split / f"{name}.jpg" for name in table["Image name"]]
        tables.append(pd.DataFrame({"file": files, "label": table["Retinopathy grade"]}))
    return pd.concat(tables, ignore_index=True)


def deal(table, folder, share, seed):
    """Writes the competition, and returns the test labels by id."""
    table = table.assign(id=[f"image{number}" for number in range(len(table))])
    train, test = train_test_split(table, test_size=share, stratify=table["label"], random_state=seed)
    for split, rows in (("train", train), ("test", test)):
        (folder / split).mkdir(parents=True)
        for row in rows.itertuples():
            with Image.open(row.file) as image:
                image.thumbnail((256, 256))
                image.save(folder / split / f"{row.id}.jpg", quality=95)
    train[["id", "label"]].to_csv(folder / "train.csv", index=False)
    test[["id"]].assign(label=train["label"].iloc[0]).to_csv(folder / "sample_submission.csv", index=False)
    return test.set_index("id")["label"]


def scored(metric, truth, submission, **options):
    table = pd.read_csv(submission)
    return metric(truth[table["id"]], table["label"], **options)


def flowers(data, scratch, weights, seed):
    truth, runs = deal(flower_table(data), scratch / "data", 0.5, seed), {}
    for name in MEMBERS:
        settings = {"folds": 2, "epochs": 3, "seed": seed, **CHEAP, **MODELS[name], **start_of(name, weights)}
        runs[name] = kit.train(kit.Config(data=scratch / "data", out=scratch / name, **settings))
    alone = {name: scored(accuracy_score, truth, run.folder / "submission.csv") for name, run in runs.items()}
    blend = kit.blend(list(runs.values()), save=scratch / "blend.json")
    blend.write(scratch / "blend.csv")
    after = scored(accuracy_score, truth, scratch / "blend.csv")
    return {**alone, "before": max(alone.values()), "after": after, "reported": blend.score}


def retina(data, scratch, weights, seed):
    truth = deal(retina_table(data), scratch / "data", 0.4, seed)
    settings = {"task": "regression", "metric": "kappa", "folds": 3, "epochs": 6, "seed": seed, **CHEAP}
    settings |= MODELS["resnet"] | {"size": 96, "batch_size": 8}
    run = kit.train(kit.Config(data=scratch / "data", out=scratch / "run", **settings))
    blend = kit.blend(run, save=scratch / "blend.json")
    blend.write(scratch / "blend.csv")
    before, after = (
        scored(cohen_kappa_score, truth, file, labels=range(5), weights="quadratic")
        for file in (run.folder / "submission.csv", scratch / "blend.csv")
    )
    return {"before": before, "after": after, "reported": blend.score}


TRIALS = {"flowers": flowers, "retina": retina}  # "before" is the best member on the test images, or rounding


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.getenv("KITLIB_TEST_DATA", ROOT.parent / "shared" / "data"))
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    parser.add_argument("--results", type=Path, default=ROOT / "runs" / "blends.jsonl")
    args = parser.parse_args()

    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    done = [json.loads(line) for line in args.results.read_text().splitlines()]
    for trial in ({"trial": name, "seed": seed} for seed in range(args.seeds) for name in args.trials):
        if any(trial.items() <= earlier.items() for earlier in done):
            continue
        began = time.process_time()
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            trial |= TRIALS[trial["trial"]](args.data.resolve(), Path(scratch), args.results.parent, trial["seed"])
        done.append(trial | {"seconds": time.process_time() - began})
        print(done[-1], flush=True)
        with args.results.open("a") as file:
            file.write(json.dumps(done[-1]) + "\n")
    for name, rows in pd.DataFrame(done).groupby("trial"):
        rows = rows.drop(columns=["trial", "seed"]).dropna(axis=1).assign(gain=rows["after"] - rows["before"])
        print(f"\n{name}: better in {(rows['gain'] > 0).sum()} of {len(rows)} seeds")
        print(rows.agg(["mean", "sem"]).round(3).to_string())


if __name__ == "__main__":
    main()
