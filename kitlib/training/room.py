"""How much of the output a run's weights, checkpoints and submission take, and what that leaves for its cache."""

from pathlib import Path
from typing import Any

import torch

from kitlib.base.errors import UserError
from kitlib.base.files import size_of
from kitlib.base.machine import free_disk
from kitlib.base.report import amount
from kitlib.config import changed
from kitlib.loading.cached import CACHES
from kitlib.runs.checkpoint import Checkpoints
from kitlib.runs.quota import GIB, DiskQuota, OutputFull
from kitlib.training.experiment import Experiment

# As multiples of the model. A checkpoint holds the weights and the best weights, and as a rule Adam's two moments.
SMALLEST_CHECKPOINT, USUAL_CHECKPOINT = 2, 4
FINISHED_FOLD = 2  # its best and its last weights


def first_model(experiment: Experiment, pretrained: bool) -> torch.nn.Module:
    config, fold = changed(experiment.config, pretrained=pretrained), experiment.chosen_folds[0]
    model = experiment.recipe.build_model(config, experiment.task(fold))
    if model is None:
        raise UserError("The recipe's build_model returned nothing.\nEnd it with: return model")
    return model


def measure_model(model: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values() if torch.is_tensor(tensor))


def measure_records(experiment: Experiment, fold: int) -> int:
    """What a validation keeps: each row's loss and record. With thousands of labels that outweighs a small model."""
    return len(experiment.rows(fold)[1]) * (1 + experiment.task(fold).record_width()) * torch.float32.itemsize


def _counted_files(fold: Path) -> list[Path]:
    """What a fold has already of all that it needs. An older checkpoint is spare, and starting weights come on top."""
    newest = [path for _, path in Checkpoints(fold).numbered()[:1]]
    return [*newest, fold / "best.safetensors", fold / "last.safetensors", fold / "result.ckpt"]


class Room:
    """For the folds that are `left` to train, of a model of `model_bytes`. All sizes are in bytes."""

    def __init__(self, experiment: Experiment, quota: DiskQuota, model_bytes: int, left: list[int]) -> None:
        self.experiment, self.quota, self.model_bytes, self.left = experiment, quota, model_bytes, left
        given, run = experiment.settings, experiment.run
        records = [measure_records(experiment, fold) for fold in left]
        most_records = max(records, default=0)
        self.finished_folds = FINISHED_FOLD * model_bytes * len(left) + sum(records)
        self.smallest_checkpoint = SMALLEST_CHECKPOINT * model_bytes + most_records
        # A pause keeps the records of the validation under way beside the best ones.
        self.checkpoint = (USUAL_CHECKPOINT + bool(given.ema)) * model_bytes + 2 * most_records
        sample = given.sample or experiment.data.sample
        self.submission = size_of(Path(sample)) if sample else 0  # seldom smaller than its sample
        self.stored = sum(size_of(*_counted_files(run.folder / f"fold{fold}")) for fold in left) if run else 0

    def needed(self, checkpoint: int) -> int:
        """How much more the output holds at its fullest, when all that is spare is gone.

        That is at the last save, with the old checkpoint beside the new one, or once the submission has their room.
        """
        if not self.left:
            return 0
        at_the_end = self.finished_folds + max(2 * checkpoint, self.submission) - self.stored
        return max(at_the_end, checkpoint)  # folds that are given more epochs hold their most at the first save

    def fits(self) -> bool:
        return self.needed(self.checkpoint) <= self.quota.most_free(drop_runs=True)

    def require(self) -> None:
        """Before training: refuse what cannot fit."""
        most = self.quota.most_free(drop_runs=True)
        if self.needed(self.smallest_checkpoint) > most:
            raise OutputFull(
                f"The folds that are left need about {amount(self.needed(self.checkpoint))}, and the output has room "
                f"for {amount(max(most, 0))}.\nTrain fewer folds in one run (`only_folds`), or a smaller model."
            )

    def for_cache(self) -> dict[str, Any]:
        """What the cache may take without pushing anything out. These are options of `Experiment.builder`."""
        experiment, host = self.experiment, self.quota.host
        given, folder = experiment.settings, experiment.cache_folder.resolve()
        # Each fold keeps a checkpoint too, and during a save the one at work has three.
        comfortable = self.finished_folds + (len(self.left) + 2) * self.checkpoint + self.model_bytes
        free = min(free_disk(folder), self.quota.free()) if host.keeps(folder) else free_disk(folder)
        return {
            "memory": None if given.memory_gb is None else int(given.memory_gb * GIB),
            "disk": max(int(free) - max(comfortable - self.stored, 0), 0),
            "scratch": (host.scratch() / CACHES, int(given.scratch_gb * GIB)) if host.output else None,
            "storage": experiment.pinned.get("storage", given.storage),
        }
