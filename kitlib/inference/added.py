"""Predictions from anywhere as a run. Its folder is that of an ordinary run, without weights."""

import contextlib
import dataclasses
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.base.files import write_whole
from kitlib.base.report import say
from kitlib.config import as_given
from kitlib.data.reader import NoTestImages
from kitlib.data.tables import Sample, as_text, listed, read_table
from kitlib.host.current import current_host
from kitlib.inference.ensemble import Ensemble
from kitlib.inference.member import Member, Truth
from kitlib.inference.submitter import questions
from kitlib.loading.source import digest
from kitlib.runs.checkpoint import write_state
from kitlib.runs.store import RunFolder
from kitlib.tasks import kinds, metrics
from kitlib.tasks.task import Task
from kitlib.training import oof, predictions
from kitlib.training.diff import store_tables
from kitlib.training.experiment import Experiment
from kitlib.training.predictions import Chunk, Collector
from kitlib.training.run import Run

NOT_PREDICTIONS = ("fold", "loss")  # columns of `run.oof`


class Given:
    """The user's table: its ids, and its predictions in the task's columns."""

    def __init__(self, table: Any, argument: str, task: Task) -> None:
        is_frame = isinstance(table, pd.DataFrame)
        if not (is_frame or isinstance(table, str | Path)):
            raise UserError(f"{argument} is a {type(table).__name__}.\nGive a DataFrame or a CSV file, with the ids.")
        self.where = f"`{argument}`" if is_frame else str(table)
        self.text = as_text(table, self.where) if is_frame else read_table(current_host().locate(Path(table)))
        key = task.schema.id if task.schema.id in self.text else self.text.columns[0]
        self.ids = pd.Index(self.text[key])
        if self.ids.has_duplicates:
            repeated = self.ids[self.ids.duplicated()].unique()
            raise UserError(f"{self.where} repeats {_some(repeated)}.\nGive each id one row, with its mean prediction.")
        cells = self.text[self._columns(task, [name for name in self.text if name != key])]
        self.values = cells.apply(pd.to_numeric, errors="coerce").to_numpy(np.float64, copy=True)
        wanted, valid = "a number", np.isfinite(self.values)
        if not task.schema.kind.numbers:
            wanted, valid = "a probability from 0 to 1", (self.values >= 0) & (self.values <= 1)
        if not valid.all():
            row, column = np.argwhere(~valid)[0]
            raise UserError(
                f"{self.where} has {brief(cells.iat[row, column])!r} in the column {brief(cells.columns[column])!r} "
                f"for the id {brief(self.ids[row])}.\nGive {wanted} in each cell."
            )

    def _columns(self, task: Task, columns: list[str]) -> list[str]:
        """Those of `run.oof`, or those named after the classes. A single prediction may have any name."""
        schema, classes = task.schema, task.classes[-task.width :]
        usual = list(task.table(task.blank()))[-task.width :]
        if set(usual) <= set(columns):
            return usual
        if task.width > 1 and set(classes) <= set(columns):
            return classes
        others = [name for name in columns if name not in NOT_PREDICTIONS]
        if len(others) > 1:  # then a column that is named like the target holds the truth
            others = [name for name in others if name not in ("target", *schema.targets)]
        if task.width == len(others) == 1:
            return others
        raise UserError(
            f"{self.where} has the columns {listed(columns, 6)} beside its ids.\n"
            f"Name the predictions {listed(usual, 6)}, as in `run.oof`."
        )

    def require_among(self, ids: pd.Series, what: str) -> None:
        unknown = self.ids[~self.ids.isin(ids)]
        if len(unknown):
            raise UserError(
                f"{self.where} has {_some(unknown)} that {what} does not have.\n"
                f"Spell them as it does: {listed(ids, 3)}. pandas keeps an id such as 007 only with dtype=str."
            )

    def require_all(self, ids: pd.Series, what: str, fix: str) -> None:
        missing = ids[~ids.isin(self.ids)].unique()
        if len(missing):
            raise UserError(f"{self.where} lacks {_some(missing)} of {what}.\n{fix}")

    def at(self, ids: pd.Series, task: Task) -> np.ndarray:
        values = self.values[self.ids.get_indexer(pd.Index(ids))]
        if task.schema.kind.one_class and task.width > 1:  # the classes' shares sum to 1, as a model's do
            values = np.maximum(values, 1e-15)
            values /= values.sum(axis=1, keepdims=True)
        return values


def _some(ids: Any) -> str:
    return f"{len(ids):,} {'id' if len(ids) == 1 else 'ids'} ({listed(ids, 5)})"


@contextlib.contextmanager
def replacing(out: Path) -> Iterator[None]:
    """A table that is refused leaves the folder as it was."""
    with tempfile.TemporaryDirectory() as scratch:
        before = Path(shutil.copytree(out, Path(scratch, "run"))) if out.exists() else None
        try:
            yield
        except BaseException:
            shutil.rmtree(out, ignore_errors=True)
            if before:
                shutil.copytree(before, out)
            raise


def write_validation(out: Path, like: Experiment, table: Any, required: pd.Series | None) -> None:
    """Make `out` a finished run with these out-of-fold predictions. It must have those of the `required` ids."""
    data, own = like.data, like.task(like.chosen_folds[0])
    if data.schema.kind.masks or own.without_recipe() is None:
        what = "masks" if data.schema.kind.masks else "those of a recipe's own task"
        raise UserError(f"kit.add_run takes probabilities or values, not {what}.\nLet `like` name another run.")
    # Whole predictions are kept, also of very many classes: there is no model to make them again.
    task = own if own.own_metric else kinds.BUILT_IN[data.schema.task](data.schema, own.config, own.fitted)
    given = Given(table, "oof", task)
    given.require_among(data.ids, "the training data")
    if required is not None:
        fix = "Give a prediction for each. To enter only some of the rows, pass the settings: like=run.config."
        given.require_all(required, "those that the run validated", fix)
    rows = np.flatnonzero(data.ids.isin(given.ids).to_numpy() & (like.folds >= 0))
    if not len(rows):
        raise UserError(f"{given.where} has no row that is validated.\nGive predictions for the training table's ids.")
    if len(rows) < (like.folds >= 0).sum():
        absent = data.ids[(like.folds >= 0) & ~data.ids.isin(given.ids)]
        say(f"{given.where} covers {len(rows):,} rows, and not {_some(absent)}.")
    rows = rows[np.argsort(like.folds[rows], kind="stable")]
    truth = Truth.of(like, task, rows)
    records = task.records_of(given.at(data.ids.iloc[rows], task))
    score = like.score(task, records, rows)

    run = RunFolder(out, like.host)
    before = run.status if run.exists() else {}
    # Other predictions are another step, so that a blend which was fitted on the old ones is known for stale.
    checksum = digest(rows, records)
    is_same = before and (before.get("oof") == checksum or like.host.scoring)
    step = before.get("step", 0) + (0 if is_same else 1)
    run_id = run.run_id if before else uuid.uuid4().hex
    run.remove("fold*/*.ckpt", "fold*/task.json", "submission.csv", predictions.FILE)
    parts = []
    for fold in np.unique(truth.folds).tolist():
        in_fold = truth.folds == fold
        kept = np.column_stack([np.full(in_fold.sum(), np.nan), records[in_fold]])  # no loss is known
        write_state(out / f"fold{fold}" / "result.ckpt", {"best": {"records": kept}})
        run.write(f"fold{fold}/task", {"fitted": task.fitted})
        ids = data.ids.to_numpy()[rows[in_fold]]
        parts.append(oof.Part(fold, task, rows[in_fold], ids, like.targets(rows[in_fold]), kept))
    write_whole(out / oof.TABLE, oof.table(parts, data.schema.id).to_csv(index=False, lineterminator="\n").encode())
    write_state(out / "folds.ckpt", vars(like.split))
    run.write("data", like.identity())
    run.write("cache-used", {})
    write_whole(out / "recipe_defaults.py", like.recipe.defaults.encode())
    write_whole(out / "recipe.py", like.recipe.text.encode())
    config = dataclasses.replace(like.config, name=out.name, out=out)
    run.write("settings", {"run_id": run_id, "config": as_given(config) | store_tables(config, out)})
    run.note(name=out.name, run_id=run_id, added=True, oof=checksum, state="finished", step=step, answers=None)
    run.note(metric=task.metric_name, higher_is_better=task.higher_is_better, score=score)
    run.note(began=before.get("began", time.time()))
    truth.store(Run(out, like.host))


def write_test(member: Member, table: Any) -> None:
    """Store the predictions for the test data that is here now, and write the run's own submission."""
    run, ensemble = member.run, Ensemble({member: 1.0}, member)
    try:
        test = member.test
    except NoTestImages as absent:  # until a submission is scored
        run.note(answers=questions(Sample.read(absent.sample), None))
    else:
        task, groups = member.built_in_task(), ensemble.groups
        given = Given(table, "predictions", task)
        given.require_among(test.ids, "the test data")
        given.require_all(test.ids, "the test data", "Give a prediction for each.")
        collector = Collector()
        collector.add(Chunk(metrics.pool_mean(given.at(groups.unique_ids, task), groups.of_id)))
        predictions.store(run, collector.raw(groups.unique_ids.tolist(), groups.of_id, True, test.source.fingerprint()))
        run.note(answers=questions(Sample.read(test.sample), test))
    ensemble.submit(run.folder / "submission.csv")
