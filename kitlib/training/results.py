"""The files that follow from the folds' checkpoints. A kill in between loses nothing: they are written again."""

from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError
from kitlib.base.files import locked
from kitlib.base.report import warn
from kitlib.models.weights import read_own_weights, write_weights
from kitlib.runs.checkpoint import Checkpoint, Checkpoints, Damaged, read_state, write_state
from kitlib.session.clock import Clock
from kitlib.training import oof
from kitlib.training.experiment import Experiment
from kitlib.training.record import HISTORY, SavedFold
from kitlib.training.run import Run


class Results:
    def __init__(self, experiment: Experiment, run: Run) -> None:
        self.experiment, self.run = experiment, run
        self.folds: dict[int, SavedFold] = {}  # as far as they are known, without their weights

    def take_stock(self) -> list[int]:
        """Read what is stored, and return the folds that are left to train."""
        for index in self.run.folds_with("*.ckpt"):
            folder = self.run.folder / f"fold{index}"
            if (folder / "result.ckpt").exists():
                try:
                    read_own_weights(folder / "best.safetensors")
                    self.folds[index] = SavedFold.of(read_state(folder / "result.ckpt"))
                except Damaged as error:
                    warn(f"{error} It is made again from the fold's checkpoint.")
            if not self.is_done(index):
                checkpoint = Checkpoints(folder).latest()
                if checkpoint is None:
                    raise UserError(
                        f"{folder} has no checkpoint: it was lost, or given up for room when the fold had finished.\n"
                        "Use an earlier copy of the run, or start a new one with this run's folder as `weights`."
                    )
                self.publish(index, checkpoint)
        self.report()
        return [index for index in self.experiment.chosen_folds if not self.is_done(index)]

    def is_done(self, index: int) -> bool:
        return index in self.folds and self.folds[index].record.covers(self.experiment.config.epochs)

    def publish(self, index: int, checkpoint: Checkpoint, beside_others: bool = False) -> None:
        steps_before = self.folds[index].state.steps if index in self.folds else 0
        folder, saved = self.run.folder / f"fold{index}", SavedFold.of(checkpoint["loop"])
        best = saved.record.best
        published = self.folds[index].record.best if index in self.folds else None
        if (
            best
            and best.weights is not None
            and (not published or (published.step, published.loss) != (best.step, best.loss))
        ):
            write_weights(folder / "best.safetensors", best.weights)
        self.folds[index] = saved.without_weights()
        if saved.record.ended:
            write_state(folder / "result.ckpt", self.folds[index].stored())
        validated = sum(map(len, checkpoint["partial"].values()))
        progress = f"fold {index}, step {saved.state.steps}, epoch {saved.state.epoch}, {validated} validated"
        if not beside_others:
            self.report(progress=progress)
            return
        # Other processes train other folds, of which only the files know. `report` follows when all have stopped.
        with locked(self.run.folder / f"fold{min(self.experiment.chosen_folds)}", waiting=lambda: None):
            others = self.run.history.query(f"fold != {index}").to_dict("records")
            self._write_history(sorted([*others, *saved.record.history], key=lambda row: row["fold"]))
            self.run.note(step=self.run.status["step"] + saved.state.steps - steps_before, progress=progress)

    def _write_history(self, rows: list[dict[str, float]]) -> None:
        logged = sorted({name for row in rows for name in row}.difference(HISTORY))
        self.run.write_table("history.csv", pd.DataFrame(rows, columns=HISTORY + logged))

    def report(self, **changes: Any) -> None:
        experiment, folds = self.experiment, dict(sorted(self.folds.items()))
        self._write_history([row for fold in folds.values() for row in fold.record.history])
        scores = [fold.record.best.score for fold in folds.values() if fold.record.best]
        if scores and experiment.settings.folds:  # until write_oof has the score of all rows together
            task = experiment.task(min(folds))
            picked = {str(index): fold.record.picked_epoch() for index, fold in folds.items()}
            changes |= {
                "metric": task.metric_name,
                "higher_is_better": task.higher_is_better,
                "score": float(np.mean(scores)),
                "picked_epochs": {index: epoch for index, epoch in picked.items() if epoch},
            }
        step = sum(fold.state.steps for fold in folds.values())
        self.run.note(step=step, total_steps=sum(map(experiment.steps, {*experiment.chosen_folds, *folds})), **changes)

    def write_oof(self, clock: Clock) -> None:
        if not self.experiment.settings.folds:
            return
        experiment, ids = self.experiment, self.experiment.data.ids.to_numpy()
        parts = []
        for index, fold in sorted(self.folds.items()):
            if fold.record.ended and fold.record.best:
                rows, task = experiment.rows(index)[1], experiment.task(index)
                parts.append(oof.Part(index, task, rows, ids[rows], experiment.targets(rows), fold.record.best.records))
        task, rows = parts[0].task, np.concatenate([part.rows for part in parts])
        records = np.concatenate([part.records[:, 1:] for part in parts])
        self.run.note(metric=task.metric_name, score=experiment.score(task, records, rows))
        del records  # the table needs the memory
        oof.write(self.run, parts, clock)
