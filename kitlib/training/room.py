"""How much of the output a run's weights and checkpoints take, and what that leaves for its cache."""

from typing import Any

import torch

from kitlib.base.machine import amount, free_disk
from kitlib.base.report import warn
from kitlib.config import changed
from kitlib.handover.account import GIB, Account, OutputFull, size_of
from kitlib.training.experiment import CACHES, Experiment

# As multiples of the model. A checkpoint holds the weights and the best weights, and as a rule Adam's two moments.
SMALLEST_CHECKPOINT, USUAL_CHECKPOINT = 2, 4
FINISHED_FOLD = 2  # its best and its last weights


def measure_model(experiment: Experiment, pretrained: bool) -> int:
    config, fold = changed(experiment.config, pretrained=pretrained), experiment.chosen_folds[0]
    model = experiment.recipe.build_model(config, experiment.task(fold))
    return sum(tensor.nbytes for tensor in model.state_dict().values() if torch.is_tensor(tensor))


class Room:
    """For the folds that are `left` to train, of a model of `model_bytes`."""

    def __init__(self, experiment: Experiment, account: Account, model_bytes: int, left: list[int]) -> None:
        self.experiment, self.account, self.model_bytes, self.left = experiment, account, model_bytes, left
        self.checkpoint = USUAL_CHECKPOINT + bool(experiment.settings.ema)
        run = experiment.run
        self.stored = size_of(*(run.folder / f"fold{fold}" for fold in left)) if run else 0

    def needed(self, checkpoint: int) -> int:
        """At the last save, when the old checkpoint and the new one stand side by side. All that is spare is gone."""
        return self.model_bytes * (FINISHED_FOLD * len(self.left) + 2 * checkpoint) - self.stored if self.left else 0

    def fits(self) -> bool:
        return self.needed(self.checkpoint) <= self.account.most_free(drop_runs=True)

    def require(self) -> None:
        """Before training: refuse what cannot fit, and warn of what probably will not."""
        if self.needed(self.checkpoint) <= self.account.free() or self.fits():
            return
        most = self.account.most_free(drop_runs=True)
        problem = (
            f"The folds that are left need about {amount(self.needed(self.checkpoint))} for weights and checkpoints, "
            f"and the output's {self.account.output_gb:g} GiB have room for {amount(max(most, 0))}."
        )
        advice = "Train fewer folds in one run (`only_folds`, under another `name` for the rest), or a smaller model."
        if self.needed(SMALLEST_CHECKPOINT) > most:
            raise OutputFull(f"{problem}\n{advice}")
        warn(f"{problem} When it is full, training stops and all that is saved is kept.\n{advice}")

    def for_cache(self) -> dict[str, Any]:
        """What the cache may take without pushing anything out. These are options of `Experiment.builder`."""
        experiment, host = self.experiment, self.account.host
        given, folder = experiment.settings, experiment.cache_folder.resolve()
        # Each fold keeps a checkpoint too, and during a save the one at work has three.
        comfortable = self.model_bytes * ((FINISHED_FOLD + self.checkpoint) * len(self.left) + 2 * self.checkpoint + 1)
        free = min(free_disk(folder), self.account.free()) if host.keeps(folder) else free_disk(folder)
        return {
            "memory": None if given.memory_gb is None else int(given.memory_gb * GIB),
            "disk": max(int(free) - max(comfortable - self.stored, 0), 0),
            "scratch": (host.scratch() / CACHES, int(given.scratch_gb * GIB)) if host.output else None,
            "storage": experiment.pinned.get("storage", given.storage),
        }
