"""This checkout against an earlier commit, on the same work: `python -m benchmarks.against COMMIT DATA`.

Each has a process of its own, and they take turns. The work goes through public names alone.
"""

import argparse
import contextlib
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def workloads(data, scratch):
    """A function for each kind of work."""
    import albumentations as A
    import numpy as np
    import pandas as pd
    import torch

    import kitlib as kit

    folders = (scratch / str(number) for number in itertools.count())
    retina = kit.read(data / "retina", target="Retinopathy grade")
    flowers = kit.read(data / "flowers")
    raw, jpeg = (kit.prepare(flowers, 256, next(folders), storage=kind) for kind in ("raw", "jpeg"))
    for number in range(64):
        (scratch / f"bands/{number % 2}").mkdir(parents=True, exist_ok=True)
        np.save(scratch / f"bands/{number % 2}/{number}.npy", np.random.rand(256, 256, 6).astype(np.float32))
    bands = kit.prepare(kit.read(scratch / "bands"), 256, next(folders))
    files = sorted((data / "flowers").glob("*/*.jpg"))
    cached = kit.cached(files, 256, next(folders))
    (scratch / "many/train").mkdir(parents=True)
    for number in range(20_000):
        (scratch / f"many/train/{number}.jpg").symlink_to(files[number % len(files)])
    pd.DataFrame({"id": range(20_000), "label": np.arange(20_000) % 7}).to_csv(scratch / "many/train.csv", index=False)

    def one_pass(cache, augment, count=4096):
        rows = np.arange(count) % len(cache)
        return lambda: sum(1 for _ in kit.Loader(cache, 64, 224, augment, shuffle=True, rows=rows))

    def session():
        with kit.Session(next(folders)) as session:
            model = session.place(torch.nn.Linear(8, 1))
            optimizer = torch.optim.SGD(model.parameters())
            session.keep(model=model, optimizer=optimizer)
            for _ in session.epochs(2):
                for batch in session.batches(torch.utils.data.DataLoader(torch.ones(2000, 8), 4)):
                    session.step(model(batch).mean(), optimizer)

    def train():
        small = {"model": "test_efficientnet", "pretrained": False, "size": 64, "epochs": 2, "folds": 1}
        return kit.train(kit.Config(data=data / "flowers", out=next(folders) / "run", **small))

    run, crop, turn = train(), {"scale": (0.6, 1.0), "hflip": 0.5}, {"rotate": 15, "brightness": 0.2}
    pipeline = A.Compose([A.RandomResizedCrop((224, 224), (0.6, 1.0)), A.Rotate(15)])
    return {
        "Reading a table of 20,000 images": lambda: kit.read(scratch / "many"),
        "Caching 12-megapixel photographs": lambda: kit.prepare(retina, 256, next(folders)),
        "The loader: crop and flip": one_pass(raw, kit.Augment(**crop)),
        "With rotation and brightness": one_pass(raw, kit.Augment(**crop, **turn)),
        "From a compressed cache": one_pass(jpeg, kit.Augment(**crop, **turn), 2048),
        "`kit.Augment.strong`": one_pass(raw, kit.Augment.strong(), 2048),
        "An albumentations pipeline": one_pass(raw, pipeline, 1024),
        "Six channels of float32": one_pass(bands, kit.Augment(**crop), 512),
        "`images[i]` of `kit.cached`": lambda: [cached[row % len(cached)].shape for row in range(8000)],
        "1,000 tiny steps under `kit.Session`": session,
        "A whole small run": train,
        "Predicting 12-megapixel photographs": lambda: kit.predict(run, data / "retina/train", scratch / "out.csv"),
    }


def serve(data):
    """Prints the names of the workloads, and then the seconds of each one that is asked for."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        work = workloads(data, Path(scratch))
        print(*work, sep="\t", file=sys.__stdout__, flush=True)
        for line in sys.stdin:
            began = time.perf_counter()
            work[line.rstrip("\n")]()
            print(time.perf_counter() - began, file=sys.__stdout__, flush=True)


def started(code, data):
    variables = os.environ | {"PYTHONPATH": str(code), "NO_ALBUMENTATIONS_UPDATE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, __file__, "serve", data], env=variables, **pipes)


def seconds(process, name):
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("data", type=Path, help="folder that holds retina/ and flowers/")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if args.commit == "serve":
        return serve(args.data)
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", args.commit, "kitlib"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        with started(ROOT, args.data.resolve()) as new, started(earlier, args.data.resolve()) as old:
            names, _ = (process.stdout.readline().rstrip("\n").split("\t") for process in (new, old))
            print(f"| | time, as a share of that at {args.commit} |\n|---|---|")
            for name in names:
                ratios = [seconds(new, name) / seconds(old, name) for _ in range(args.repeats + 1)][1:]  # one warms up
                print(
                    f"| {name} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |", flush=True
                )
    return None


if __name__ == "__main__":
    main()
