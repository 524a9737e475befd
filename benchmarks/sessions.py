"""How much of a session goes into training, and whether any overruns its limit, with no safety margin.

    python -m benchmarks.sessions DATA [--minutes 5]

Each session is a new process in a saved version's mode, timed from outside. The model waits instead of computing, as
the host does while an accelerator works, so the three cases run side by side.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kitlib.base.files import read_json
from kitlib.base.machine import cores

RECIPE = """
import os, time

def forward(model, batch):
    time.sleep({step} if model.training else {validation})
    return model(batch.images)

def preprocess(image):
    time.sleep({decoding})
    return image

default_fit = fit

def fit(fold):
    batches, validate = fold.batches, fold.validate

    def count(began):
        with open(os.environ["WORK_LOG"], "a") as log:
            print(time.time() - began, file=log)

    def timed_batches():
        for batch in batches():
            began = time.time()
            yield batch
            count(began)

    def timed_validate(model):
        began = time.time()
        try:
            return validate(model)
        finally:
            count(began)

    fold.batches, fold.validate = timed_batches, timed_validate
    default_fit(fold)
"""


def run_case(name, waits, data, limit):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "working").mkdir()
        (root / "recipe.py").write_text(RECIPE.format(**waits))
        line = [
            sys.executable,
            "-m",
            "kitlib",
            "train",
            data / "flowers",
            f"--recipe={root / 'recipe.py'}",
            "--folds=1",
        ]
        line += ["--model=test_efficientnet", "--no-pretrained", "--size=32", "--batch-size=8", "--epochs=1000"]
        line += ["--device=cpu", f"--hours={limit / 3600}", "--margin-minutes=0", "--save-minutes=1"]
        rows = []
        for session in (1, 2):
            log = root / f"work{session}"
            log.touch()
            saved_version = {"KAGGLE_KERNEL_RUN_TYPE": "Batch", "KITLIB_KAGGLE_ROOT": folder, "WORK_LOG": str(log)}
            began = time.time()
            subprocess.run(
                line, env={**os.environ, **saved_version, "OMP_NUM_THREADS": "1"}, check=True, stdout=subprocess.DEVNULL
            )
            took, work = time.time() - began, sum(map(float, log.read_text().split()))
            status = read_json(root / "working" / "run" / "status.json", 1)
            over = "no" if took <= limit else "YES"
            rows.append(
                f"| {name} | {session} | {took:.0f} s | {over} | {work / limit:.1%} | "
                f"{status['state']}: {status['progress']} |"
            )
        return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder that holds flowers/<class>/*.jpg")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--only", default="", help="run only the cases whose names begin with this")
    args = parser.parse_args()
    limit, images = args.minutes * 60, len(list(args.data.glob("flowers/*/*.jpg")))
    cases = {
        "ordinary": {"step": 0.5, "validation": 0.2, "decoding": 0},
        "validation longer than a session": {"step": 0.5, "validation": 1.1 * limit / (images / 5 / 8), "decoding": 0},
        "cache longer than a session": {"step": 0.5, "validation": 0.2, "decoding": 1.3 * limit / images * cores()},
    }
    cases = {name: waits for name, waits in cases.items() if name.startswith(args.only)}
    print(
        "| case | session | took | overran | training and validation, of the limit | ended |\n|---|---|---|---|---|---|"
    )
    with ThreadPoolExecutor(len(cases)) as pool:
        futures = []
        for name, waits in cases.items():
            futures.append(pool.submit(run_case, name, waits, args.data, limit))
            time.sleep(limit / 10)  # so that they do not start up on the same cores at the same time
        for future in futures:
            print("\n".join(future.result()), flush=True)


if __name__ == "__main__":
    main()
