"""`kit.add_run`: predictions from anywhere, stored as an ordinary run that has no model."""

import dataclasses
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.api.inference import SUBMISSION, carry_inputs, put_best_on_top, request_for
from kitlib.api.places import absolute, chosen_run, open_experiment
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.config import Config, as_given, changed
from kitlib.data.tables import Sample, as_text, listed, numbers, read_table
from kitlib.host.current import current_host
from kitlib.inference.ensemble import Ensemble, questions
from kitlib.inference.member import Member, store_truth
from kitlib.loading.source import digest
from kitlib.runs.checkpoint import write_state
from kitlib.runs.quota import DiskQuota
from kitlib.runs.store import RunFolder, bring_run, known_runs, runs_folder
from kitlib.tasks import kinds, metrics
from kitlib.tasks.classification import Binary
from kitlib.tasks.task import Task
from kitlib.training import oof as oof_files
from kitlib.training.diff import store_tables
from kitlib.training.experiment import Experiment
from kitlib.training.predictions import Raw, store
from kitlib.training.run import Run


def add_run(name: str, like: Run | Location | Config | None = None, oof: Any = None, predictions: Any = None) -> Run:
    """Enter predictions from anywhere as a run, so that they are compared, blended and submitted like any other.

    name: what to call the run. An added run of that name is replaced.
    like: a run with the same data, target and metric, or the `kit.Config` that names them.
    oof: its out-of-fold predictions, as a DataFrame or a CSV file: the ids, and the columns of `run.oof`.
    predictions: those for the test set, in the same form. On a hidden test set, give them again, alone.

    Example:
        kit.add_run("lgbm", like="first", oof=validated, predictions=predicted)
    """
    host = current_host()
    out = absolute(runs_folder(host) / str(Config(name=name).name))
    earlier = [run for run in known_runs(host) if run.name == name]
    if not all(run.status.get("added") for run in earlier) or (any(out.glob("*")) and not earlier):
        raise UserError(f"The name {name!r} is taken, by a run that has trained or by {out}.\nChoose another.")
    if (like is None) != (oof is None) or (oof is None and not earlier):
        raise UserError(f"The run {name!r} needs `like` and `oof`.\nOnce it is added, `predictions` may come alone.")
    quota = DiskQuota(host, Config().output_gb)
    if earlier:
        bring_run(out, name, "auto", None, quota)
    if isinstance(like, Config):
        _add_validation(out, open_experiment(changed(like, name=name, out=out), host), oof, required=[])
    elif like is not None:
        other = Member(chosen_run(like, host), request_for())
        _add_validation(out, other.experiment, oof, required=other.truth.ids)
    run = Run(out, host)
    run.note(sessions=run.status["sessions"] + 1, worked=time.time(), carried=False)
    if predictions is not None:
        member = Member(run, request_for())
        ensemble, test = Ensemble({member: 1.0}, member), member.test
        groups = ensemble.groups
        given = _read_predictions(predictions, "predictions", member.task(), test.ids, groups.ids)
        values = metrics.pool_mean(given.loc[groups.ids].to_numpy(), groups.of_id).astype(np.float32)
        store(run, Raw(groups.ids, groups.of_id, values, None, test.source.fingerprint(), usual=True))
        run.note(answers=questions(Sample.read(test.sample), test))
        ensemble.submit(out / SUBMISSION)
    carry_inputs(out, name, quota)
    # While scoring, the other runs would have to predict first. That is left to kit.predict.
    run.note(on_top=put_best_on_top(quota, run) if host.output and not host.scoring else None)
    return run


def _read_predictions(given: Any, argument: str, task: Task, known: pd.Series, required: list[str]) -> pd.DataFrame:
    """The user's table in the task's columns, by id. Its ids must be `known`, and include the `required` ones."""
    text = _by_id(given, argument, task.schema.id)
    ids, wanted = text.index, pd.Index(required)
    faults = {"repeated": ids[ids.duplicated()], "unknown": ids[~ids.isin(known)], "missing": wanted[~wanted.isin(ids)]}
    for fault, odd in faults.items():
        if len(odd):
            raise UserError(
                f"`{argument}`: {odd.nunique():,} of the ids are {fault} ({listed(odd.unique(), 5)}).\nGive each one "
                f"row, spelled as in {listed(known[:3])}. pandas keeps an id such as 007 only with dtype=str."
            )
    usual = list(task.table(task.blank()))[-task.width :]
    columns = _prediction_columns(text, task, usual)
    values = pd.DataFrame({name: numbers(text[name]) for name in columns}, ids, dtype=np.float64)
    is_probability = (values >= 0) & (values <= 1)
    if not (columns and (np.isfinite(values) if task.schema.kind.numbers else is_probability).all(axis=None)):
        raise UserError(
            f"`{argument}` needs the columns {listed(usual, 6)}, as in `run.oof`, and has {listed(text, 6)}.\n"
            "Fill each cell with a number: for a class, its probability from 0 to 1."
        )
    named = columns[0].removeprefix("prob_")
    is_first_class = named.lower() == task.classes[0].lower() and named not in task.classes[1:]
    if isinstance(task, Binary) and is_first_class and columns != ["0"]:  # pandas calls a lone column 0
        return 1 - values
    if task.schema.kind.one_class and task.width > 1:  # the classes' shares sum to 1, as a model's do
        return values.clip(lower=1e-15).div(values.clip(lower=1e-15).sum(axis=1), axis=0)
    return values


def _by_id(given: Any, argument: str, id_column: str) -> pd.DataFrame:
    """As text. The ids are in the column of that name, or else come first."""
    if isinstance(given, str | Path):
        text = read_table(given)
    else:
        frame = pd.DataFrame(given)
        holds_ids = frame.index.name is None and frame.index.inferred_type == "string"  # numbers may only count rows
        text = as_text(frame.rename_axis(id_column) if holds_ids else frame, argument)
    return text.set_index(next((name for name in text if name.lower() == id_column.lower()), text.columns[0]))


def _prediction_columns(table: pd.DataFrame, task: Task, usual: list[str]) -> list[str]:
    """Named as in `run.oof`, or after the classes. Empty if they are not there."""
    choices = [usual]
    others = [name for name in table if name not in ("fold", "target", *task.schema.targets)]
    # Beside enough other columns, those that are named like the targets hold the truth.
    has_truth = set(task.classes) <= set(task.schema.targets) and len(others) >= task.width
    if (task.schema.kind.one_class or task.width > 1) and not has_truth:
        choices.append(task.classes[-task.width :])
    if task.width == 1:  # it may have any name
        choices.append(others if len(table.columns) > 1 else list(table))
    return next((names for names in choices if len(names) == task.width and set(names) <= set(table)), [])


def _add_validation(out: Path, like: Experiment, table: Any, required: list[str]) -> None:
    """Make `out` the folder of an ordinary finished run, without weights."""
    data, task = like.data, like.task(like.chosen_folds[0])
    if data.schema.kind.masks or task.without_recipe() is None or not like.settings.folds:
        raise UserError("kit.add_run takes no masks, no own `answers` and no folds=0.\nLet `like` name another run.")
    if task.own_metric is None:  # whole predictions are kept, also of very many classes: no model can make them again
        task = kinds.BUILT_IN[data.schema.task](data.schema, task.config, task.fitted)
    given = _read_predictions(table, "oof", task, data.ids, required)
    rows = np.flatnonzero(data.ids.isin(given.index).to_numpy() & (like.folds >= 0))
    rows = rows[np.argsort(like.folds[rows], kind="stable")]
    ids = data.ids.to_numpy()[rows]
    records = task.records_of(given.loc[ids].to_numpy())
    score, checksum = like.score(task, records, rows), digest(rows, records)

    folder = RunFolder(out)
    before = {"run_id": uuid.uuid4().hex, "began": time.time(), **folder.status}
    folder.remove("fold*/*", SUBMISSION, "test_predictions.ckpt")
    config = dataclasses.replace(like.config, name=out.name, out=out)
    write_whole(out / "recipe_defaults.py", like.recipe.defaults.encode())
    write_whole(out / "recipe.py", like.recipe.text.encode())
    folder.write("settings", {"run_id": before["run_id"], "config": as_given(config) | store_tables(config, out)})
    folder.write("data", like.identity())
    folder.write("cache-used", {})
    run, parts = Run(out), []
    run.store_split(like.split)
    for fold in np.unique(like.folds[rows]).tolist():
        own = like.folds[rows] == fold
        kept = np.column_stack([np.full(own.sum(), np.nan), records[own]])  # no loss is known
        write_state(out / f"fold{fold}" / "result.ckpt", {"best": {"records": kept}})
        run.write(f"fold{fold}/task", {"fitted": task.fitted})
        parts.append(oof_files.FoldRows(fold, task, rows[own], ids[own], like.targets(rows[own]), kept))
    oof_files.write(run, parts)
    store_truth(out, like, task, rows)
    # Other predictions are another step, so that a blend which was fitted on the old ones is known for stale.
    is_same = before.get("oof") == checksum or (before["step"] and like.host.scoring)
    run.note(name=out.name, run_id=before["run_id"], began=before["began"], step=before["step"] + int(not is_same))
    run.note(metric=task.metric_name, higher_is_better=task.higher_is_better, score=score)
    run.note(state="finished", added=True, oof=checksum, answers=None)
