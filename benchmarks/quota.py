"""The score on unseen images against the time that it takes: `python -m benchmarks.quota DATA`.

The overnight notebook and the starter, beside fastai's fine_tune and AutoGluon's MultiModalPredictor. Each job is a
process of one thread that starts from the original files. Imports are not timed. A job that is already in --results is
not run again. AutoGluon needs an environment of its own: pip install autogluon.multimodal "setuptools<80"
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
from sklearn.metrics import accuracy_score, cohen_kappa_score
from sklearn.model_selection import StratifiedGroupKFold

ROOT = Path(__file__).resolve().parent.parent
EFFICIENTNET, DINO = "tf_efficientnet_b0.ns_jft_in1k", "vit_small_patch14_dinov2.lvd142m"
METRICS = {"flowers": "accuracy", "retina": "kappa", "chest": "accuracy"}
# Each peer with its learning rates. AutoGluon runs DINOv2 only at 518 px, which takes hours on a CPU.
PEERS = {
    ("fastai", EFFICIENTNET): (2e-3, 6e-3, 2e-2),
    ("fastai", DINO): (2e-3, 6e-3, 2e-2),
    ("autogluon", EFFICIENTNET): (2e-3, 8e-3, 3e-2),
}
STAGES = {"first probe": 0, "large probe": 1, "blend": -1}  # among the overnight notebook's submissions


def labelled(data, name):
    """The files, their labels, and the groups that must not be split."""
    if name == "flowers":
        files = sorted((data / name).glob("*/*.jpg"))
        return pd.DataFrame({"file": files, "label": [file.parent.name for file in files], "group": range(len(files))})
    if name == "retina":
        table = pd.read_csv(data / name / "train.csv", dtype=str)
        files = [data / name / "train" / f"{image}.jpg" for image in table["Image name"]]
        sizes = [file.stat().st_size for file in files]  # two of the files are copies of each other
        return pd.DataFrame({"file": files, "label": table["Retinopathy grade"], "group": sizes})
    table = pd.read_csv(data / name / "data.csv", dtype=str)
    files = [data / name / "images" / f"{image}.png" for image in table["image_id"]]
    return pd.DataFrame({"file": files, "label": table["projection"], "group": table["patient_id"]})


def write_competition(data, name, seed, folder):
    """Half of the images to train on, and half unseen. Returns the true labels of the latter."""
    table = labelled(data, name)
    table["id"] = [f"{row:04}{file.suffix}" for row, file in enumerate(table["file"])]
    halves = next(StratifiedGroupKFold(2, shuffle=True, random_state=seed).split(table, table["label"], table["group"]))
    train, test = (table.iloc[rows] for rows in halves)
    for split, rows in (("train", train), ("test", test)):
        (folder / split).mkdir(parents=True)
        for row in rows.itertuples():
            (folder / split / row.id).symlink_to(row.file)
    columns = ["id", "label", "patient_id"] if name == "chest" else ["id", "label"]
    train.rename(columns={"group": "patient_id"})[columns].to_csv(folder / "train.csv", index=False)
    test[["id"]].assign(label=train["label"].iloc[0]).to_csv(folder / "sample_submission.csv", index=False)
    return list(test["label"])


def run_notebook(job):
    """The notebook's cells that train, in one shell. Notes the time and the submission after each."""
    from IPython.core.interactiveshell import InteractiveShell

    Path("working").mkdir()
    os.environ.update(KAGGLE_KERNEL_RUN_TYPE="Interactive", KITLIB_KAGGLE_ROOT=os.getcwd())
    os.chdir("working")
    shell = InteractiveShell.instance()
    import sklearn.metrics  # noqa: F401  (imports are not timed, as for the peers)
    import torch._dynamo  # noqa: F401

    import kitlib as kit
    from kitlib.kaggle.notebook import Notebook

    kit.train, kit.sweep, kit.blend  # noqa: B018
    folder, notebook = Path(job["folder"]), Notebook(ROOT / "notebooks" / f"{job['contender']}.ipynb")
    settings = {"data": str(folder), "size": job["size"], "seed": job["seed"], "metric": METRICS[job["set"]]}
    if "budget" in job:
        settings["budget_hours"] = job["budget"] / 3600
    for name, value in (settings | {"batch_size": 32, "workers": 0}).items():
        notebook.set(name, value)
    answers, began = [], time.perf_counter()
    for cell in notebook.code():
        source = cell["source"].replace("tf_efficientnet_b0.aa_in1k", EFFICIENTNET)
        if "kit.plots." in source or "kit.doctor" in source:
            continue
        shell.run_cell(source).raise_error()
        submission = Path("submission.csv")
        if submission.exists():
            labels = list(pd.read_csv(submission, dtype=str)["label"])
            answers.append({"seconds": time.perf_counter() - began, "labels": labels})
    (folder / "answers.json").write_text(json.dumps(answers))


def measure(job, args):
    """The job's submissions, each with its score and the seconds until it was written."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "data")
        truth = write_competition(args.data.resolve(), job["set"], job["seed"], folder)
        python = args.autogluon if job["contender"] == "autogluon" else sys.executable
        script = [ROOT / "benchmarks/peers_trained.py"] if "lr" in job else ["-m", "benchmarks.quota", "--job"]
        variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "NO_ALBUMENTATIONS_UPDATE": "1"}
        variables |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}  # where torch_xla is installed, it seeks no TPU
        command = [python, *script, json.dumps(job | {"folder": str(folder)})]
        done = subprocess.run(command, cwd=scratch, env=os.environ | variables, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{job} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}")
        answers = json.loads((folder / "answers.json").read_text())
    return [{"seconds": one["seconds"], "score": score(job["set"], truth, one["labels"])} for one in answers]


def score(name, truth, labels):
    if METRICS[name] == "kappa":
        grades = [[int(float(label)) for label in column] for column in (truth, labels)]
        return cohen_kappa_score(*grades, labels=range(5), weights="quadratic")
    return accuracy_score(truth, labels)


def results_of(jobs, args):
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()
    stored = [json.loads(line) for line in args.results.read_text().splitlines()]

    def result(job):
        found = next((line for line in stored if line["job"] == job), None)
        if found is None:
            found = {"job": job, "points": measure(job, args)}
            print(found, flush=True)
            with args.results.open("a") as file:
                file.write(json.dumps(found) + "\n")
        return job | {"points": found["points"], "last": found["points"][-1]}

    with ThreadPoolExecutor(args.jobs) as pool:
        return list(pool.map(result, jobs))


def best_rates(name, args):
    """Each peer's rate with the best score on the unseen images of a further split."""
    base = {"set": name, "size": args.size, "seed": 100}
    jobs = [
        base | {"contender": peer, "model": model, "lr": lr} for (peer, model), rates in PEERS.items() for lr in rates
    ]
    tried = sorted(results_of(jobs, args), key=lambda result: result["last"]["score"])
    return {(result["contender"], result["model"]): result["lr"] for result in tried}


def peer_jobs(name, args):
    """The overnight notebook also looks at twice the size, so the strongest peer may too, for half of its epochs."""
    rates = best_rates(name, args)
    peers = [{"contender": peer, "model": model, "lr": rates[peer, model]} for peer, model in PEERS]
    peers.append(
        {"contender": "fastai", "model": DINO, "lr": rates["fastai", DINO], "size": 2 * args.size, "epochs": 5}
    )
    return [{"set": name, "size": args.size, "seed": seed} | peer for seed in args.seeds for peer in peers]


def compared(name, args):
    """A row for each contender and seed. The overnight notebook is given the time that the best peer took."""
    rows = [{"who": title(result), **result["last"]} for result in results_of(peer_jobs(name, args), args)]
    means = pd.DataFrame(rows).groupby("who").mean()
    budget = round(means.loc[means["score"].idxmax(), "seconds"])
    bases = [{"set": name, "size": args.size, "seed": seed} for seed in args.seeds]
    for result in results_of([base | {"contender": "gpu_starter"} for base in bases], args):
        rows.append({"who": "the starter", **result["last"]})
    for result in results_of([base | {"contender": "overnight", "budget": budget} for base in bases], args):
        rows += [{"who": f"overnight, {stage}", **result["points"][at]} for stage, at in STAGES.items()]
    return pd.DataFrame(rows).assign(set=name)


def title(result):
    peer = {"fastai": "fastai", "autogluon": "AutoGluon"}[result["contender"]]
    return f"{peer}, {'DINOv2' if result['model'] == DINO else 'EfficientNet'}, {result['size']} px"


def draw(summary, path):
    import matplotlib.pyplot as plt

    sets = list(summary.index.unique("set"))
    figure, row = plt.subplots(1, len(sets), figsize=(4 * len(sets), 3.8), layout="constrained", squeeze=False)
    for name, axes in zip(sets, row.flat, strict=True):
        for who, point in summary.loc[name].iterrows():
            marker = "o" if who.startswith(("overnight", "the starter")) else "s"
            axes.errorbar(point["seconds"], point["score"], point["error"], fmt=marker, capsize=3, label=who)
        night = summary.loc[name].filter(like="overnight", axis=0)
        axes.step(night["seconds"], night["score"], where="post", color="0.6", zorder=1)
        axes.set(title=name, xlabel="seconds on one core", ylabel=f"{METRICS[name]} on unseen images", xlim=0)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=80)


def main():
    if sys.argv[1:2] == ["--job"]:
        return run_notebook(json.loads(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder that holds flowers/, retina/ and chest/")
    parser.add_argument("--autogluon", default=ROOT / ".venv-autogluon/bin/python", help="the Python that has it")
    parser.add_argument("--sets", nargs="+", choices=METRICS, default=list(METRICS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2], help="none only finds the peers' rates")
    parser.add_argument("--size", type=int, default=56, help="a multiple of 14, for DINOv2")
    parser.add_argument("--jobs", type=int, default=1, help="how many run at once")
    parser.add_argument("--results", type=Path, default=ROOT / "runs/quota.jsonl")
    parser.add_argument("--chart", type=Path, default=ROOT / "benchmarks/quota.png")
    args = parser.parse_args()
    for name in args.sets:
        print(name, best_rates(name, args))
    if args.seeds:
        rows = pd.concat(compared(name, args) for name in args.sets).groupby(["set", "who"], sort=False)
        summary = rows.agg(score=("score", "mean"), error=("score", "sem"), seconds=("seconds", "mean"))
        print(summary.round(3).to_string())
        draw(summary, args.chart)
    return None


if __name__ == "__main__":
    main()
