"""What may be given up when the output is full, from the least missed to the most."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from kitlib.base import status
from kitlib.base.status import is_run
from kitlib.session.checkpoint import Checkpoints, Damaged, read_state

ELSEWHERE = "It is still in the output of the version that was attached: attach that version to use it."


class Spare(NamedTuple):
    paths: list[Path]
    words: str = ""  # what its loss means to the user
    is_work: bool = False  # trained work, rather than something that can be made again or is not needed

    def remove(self) -> None:
        for path in self.paths:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)  # another fold's process may be at it too
            else:
                path.unlink(missing_ok=True)


def in_output(output: Path, own: Path | None, drop_runs: bool) -> list[Spare]:
    folders = [(Path(parent), set(names)) for parent, _, names in os.walk(output)]
    in_use = Path(status.read(own / status.OF_RUN).get("cache") or "").name if own else None
    caches = [folder for folder, names in folders if {"cache.json", "images.bin", "index.bin"} <= names]
    runs = [folder for folder, _ in folders if is_run(folder)]
    sessions = [folder for folder, names in folders if status.OF_SESSION in names]

    found = [
        Spare([cache], f"the cache {cache.name} is given up. A session that needs it builds it again.")
        for cache in sorted(caches, key=lambda cache: cache.name == in_use)
    ]
    found += [item for run in sorted(runs, key=lambda run: run == own) for item in of_run(run)]
    found += [
        older_checkpoints(folder) for folder in [*sessions, *(fold for run in runs for fold in run.glob("fold*"))]
    ]
    if drop_runs:
        statuses = {run: status.read(run / status.OF_RUN) for run in runs}
        # The folder of a `kit.Session` may be a fold that this notebook has yet to open, so it stays.
        for run in sorted(runs, key=lambda run: statuses[run]["state"] != "finished"):
            if statuses[run].get("carried"):
                found.append(Spare([run], f"the run {run.name!r} is left out. {ELSEWHERE}", is_work=True))
    return [item for item in found if item.paths]


def of_run(run: Path) -> list[Spare]:
    """What a recipe's run can go on and predict without."""
    now = status.read(run / status.OF_RUN)
    found = []
    for fold in sorted(path.parent for path in run.glob("fold*/result.ckpt")):
        # The first release did not list its finished folds.
        if fold.name in now["finished_folds"] if "finished_folds" in now else now["state"] == "finished":
            words = f"the optimizer's state of the finished {run.name}/{fold.name} is given up. Its weights stay, "
            found.append(Spare(sorted(fold.glob("checkpoint-*.ckpt")), words + "but it can be given no more epochs."))
    if now["state"] == "finished":
        found.append(Spare(list(run.glob("pretrained/*")), f"the pretrained weights in {run.name} are given up."))
    found.append(Spare(list(run.glob("test_predictions.ckpt")), f"the raw predictions of {run.name} are given up."))
    if (run / "oof.ckpt").is_file():
        found.append(Spare(list(run.glob("oof.csv")), f"{run.name}/oof.csv is given up. `run.oof` still has it."))
    return [item for item in found if item.paths]


def older_checkpoints(folder: Path) -> Spare:
    """Those that are only there in case the newest is damaged, if it is not."""
    paths = [path for _, path in Checkpoints(folder).numbered()]
    try:
        if paths[1:]:
            read_state(paths[0])
    except Damaged:
        return Spare([])
    return Spare(paths[1:])
