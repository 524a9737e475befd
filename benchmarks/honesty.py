"""Whether unseen images bear out the score that a run reports: `python -m benchmarks.honesty DATA`.

Each seed deals the flowers anew into a half that kitlib gets and a half that it never sees, and trains one split.
`patience` makes a second run pick its best epoch, for contrast. Both are then judged on the unseen half.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import kitlib as kit
from benchmarks.common import quietly

SIZE = 64


def write_competition(files, folder, seed):
    """Returns the labels of the unseen images, by id."""
    table = pd.DataFrame({"id": [f"{n}.png" for n in range(len(files))], "label": [f.parent.name for f in files]})
    seen = np.random.default_rng(seed).permutation(len(files)) < len(files) / 2
    for file, name, is_seen in zip(files, table["id"], seen, strict=True):
        part = folder / ("train" if is_seen else "test")
        part.mkdir(parents=True, exist_ok=True)
        Image.open(file).convert("RGB").resize((SIZE * 5 // 4,) * 2).save(part / name, compress_level=0)
    table[seen].to_csv(folder / "train.csv", index=False)
    table[~seen].assign(label=table["label"][0]).to_csv(folder / "sample_submission.csv", index=False)
    return table[~seen].set_index("id")["label"]


def scores(truth, **settings):
    """The accuracy that the run reports, and that of its submission."""
    with quietly():
        run = kit.train(kit.Config(size=SIZE, folds=1, metric="accuracy", device="cpu", **settings))
    submitted = pd.read_csv(run.folder / "submission.csv").set_index("id")["label"]
    return run.status["score"], (submitted[truth.index] == truth).mean()


def with_error(values):
    return f"{100 * np.mean(values):.1f} ± {100 * np.std(values, ddof=1) / np.sqrt(len(values)):.1f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.honesty", description=__doc__)
    parser.add_argument("data", type=Path, help="folder that holds flowers/<class>/*.jpg")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--model", default="mobilenetv3_small_100.lamb_in1k")
    args = parser.parse_args()
    files = sorted((args.data / "flowers").glob("*/*.jpg"))
    if args.seeds < 2 or not files:
        parser.error(f"{args.data} must hold flowers, and --seeds must be at least 2")

    rules = {"last epoch (the default)": 0, "best epoch (patience)": args.epochs}
    results = {rule: [] for rule in rules}
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "data")
            truth = write_competition(files, data, seed)
            for rule, patience in rules.items():
                given = {"model": args.model, "epochs": args.epochs, "seed": seed, "patience": patience}
                reported, unseen = scores(truth, data=data, out=Path(folder, f"run{patience}"), **given)
                results[rule].append((reported, unseen))
                print(f"Seed {seed}, {rule}: reported {reported:.3f}, unseen {unseen:.3f}", flush=True)

    print(f"\nAccuracy in percent: the mean of {args.seeds} seeds, and its standard error.\n")
    print("| | reported | unseen | reported less unseen |\n|---|---|---|---|")
    for rule, pairs in results.items():
        reported, unseen = np.array(pairs).T
        print(f"| {rule} | {with_error(reported)} | {with_error(unseen)} | {with_error(reported - unseen)} |")


if __name__ == "__main__":
    main()
