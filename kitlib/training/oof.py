"""The out-of-fold table. A wide one is kept as oof.ckpt: the ids and the truth, beside each fold's result.ckpt."""

import io
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.files import require_version
from kitlib.base.report import say
from kitlib.config import changed
from kitlib.data.labels import LabelSets, take
from kitlib.runs.checkpoint import Damaged, read_state, write_state
from kitlib.runs.quota import DiskQuota, OutputFull
from kitlib.session.clock import Clock
from kitlib.tasks import kinds
from kitlib.tasks.classification import Classification
from kitlib.tasks.task import Task, oof_table
from kitlib.training.stored import StoredRun

VERSION, WITH_TABLES = 1, 2  # the second only where a recipe's task makes the table
TABLE, STORE = "oof.csv", "oof.ckpt"
NARROW = 100  # columns
MOST_CELLS = 10_000_000  # of a wide oof.csv, which are about 200 MB
BYTES_A_CELL = 23
LEFT_OUT = "oof.csv is left out, because {}. run.oof gives the same table, from oof.ckpt."
NO_ROOM = "the output has no room for it"
SECONDS_A_CELL = 1e-5  # twice what a slow core takes


class Part(NamedTuple):
    """One fold's validation rows."""

    fold: int
    task: Task
    rows: np.ndarray
    ids: np.ndarray
    targets: Any  # or the finished table, once a recipe's task has made it
    records: np.ndarray


def table(parts: list[Part], id_column: str) -> pd.DataFrame:
    tables = []
    for fold, task, rows, ids, targets, records in parts:
        own = targets if isinstance(targets, pd.DataFrame) else oof_table(task, records[:, 1:], targets)
        own = own.set_axis(rows).assign(loss=records[:, 0])
        own.insert(0, "fold", fold, allow_duplicates=True)
        own.insert(0, id_column, ids, allow_duplicates=True)
        tables.append(own)
    return pd.concat(tables).sort_index()


def read(run: StoredRun, probabilities: bool = True) -> pd.DataFrame | None:
    """Without `probabilities`, a wide table may leave those out. No recipe is run."""
    if not (run.folder / STORE).is_file():
        return _read_csv(run.folder / TABLE) if (run.folder / TABLE).is_file() else None
    try:
        state = read_state(run.folder / STORE)
        require_version(run.folder / STORE, state["version"], WITH_TABLES)
        parts = [_restored(run, fold, probabilities) for fold in state["folds"]]
    except Damaged as error:
        raise Damaged(f"{error}\nResume the run, and that file is made again.") from error
    return _as_if_read(table(parts, run.schema.id).reset_index(drop=True))


def write(run: StoredRun, parts: list[Part], clock: Clock) -> None:
    parts = [_without_recipe(part) for part in parts]
    columns = _columns(parts[0])
    if columns > NARROW:
        _store(run, parts)
        if (run.folder / TABLE).is_file():
            return
        reason = _too_costly(run, columns * sum(len(part.rows) for part in parts), clock)
        if reason:
            say(LEFT_OUT.format(reason))
            return
        clock.begin(None)  # or the work before would be thought to take this long
    try:
        run.write_table(TABLE, table(parts, run.schema.id))
        if columns <= NARROW:
            (run.folder / STORE).unlink(missing_ok=True)
    except OutputFull:
        _store(run, parts)
        say(LEFT_OUT.format(NO_ROOM))


def _too_costly(run: StoredRun, cells: int, clock: Clock) -> str | None:
    """Why a wide table is not also written as text."""
    if cells > MOST_CELLS:
        return f"it would hold {cells:,} numbers, and the limit is {MOST_CELLS:,}"
    if clock.left() < cells * SECONDS_A_CELL:
        return "the session has too little time left to write it"
    if cells * BYTES_A_CELL > DiskQuota(run.host, run.config.output_gb).free():  # nothing is given up for a copy
        return NO_ROOM
    return None


def _without_recipe(part: Part) -> Part:
    task = part.task.without_recipe()
    if task:
        return part._replace(task=task)
    return part._replace(targets=oof_table(part.task, part.records[:, 1:], part.targets))


def _columns(part: Part) -> int:
    if isinstance(part.targets, pd.DataFrame):
        return part.targets.shape[1]
    first_targets = None if part.targets is None else take(part.targets, [0])
    return oof_table(part.task, part.records[:1, 1:], first_targets).shape[1]


def _store(run: StoredRun, parts: list[Part]) -> None:
    """An oof.csv of other predictions is removed first, so that the two never disagree."""
    losses = {part.fold: float(part.records[:, 0].sum(dtype=np.float64)) for part in parts}
    made = isinstance(parts[0].targets, pd.DataFrame)  # by a recipe, which may have been edited since
    try:
        if not made and read_state(run.folder / STORE)["losses"] == losses:
            return
    except Damaged:  # or absent
        pass
    (run.folder / TABLE).unlink(missing_ok=True)
    state = {"version": WITH_TABLES if made else VERSION, "losses": losses, "folds": [_stored(part) for part in parts]}
    write_state(run.folder / STORE, state)


def _stored(part: Part) -> dict[str, Any]:
    stored = {"fold": part.fold, "rows": part.rows, "ids": part.ids.tolist()}
    if isinstance(part.targets, pd.DataFrame):
        return stored | {"table": [[name, _storable(cells)] for name, cells in part.targets.items()]}
    targets = part.task.stored_targets(part.targets)
    targets = vars(targets) if isinstance(targets, LabelSets) else targets
    task = {"kind": type(part.task).__name__, "metric": part.task.metric_name}  # a recipe's own metric decides both
    return stored | {"targets": targets, **task}


def _storable(cells: pd.Series) -> Any:
    return cells.to_numpy(copy=True) if cells.dtype.kind in "iuf" else cells.fillna("").map(str).tolist()


def _restored(run: StoredRun, stored: dict[str, Any], probabilities: bool) -> Part:
    fold, schema, ids = stored["fold"], run.schema, np.array(stored["ids"], object)
    config, fitted = changed(run.config, task=schema.task), run.read(f"fold{fold}/task")["fitted"]
    records = read_state(run.folder / f"fold{fold}" / "result.ckpt")["best"]["records"]
    if "table" in stored:
        made = pd.concat([pd.Series(cells, name=name) for name, cells in stored["table"]], axis=1).copy()  # one block
        return Part(fold, Task(schema, config, fitted), stored["rows"], ids, made, records)
    task, targets = kinds.BY_NAME[stored["kind"]](schema, config, fitted), stored["targets"]
    task.metric_name = stored["metric"]
    if isinstance(task, Classification) and not probabilities:
        task.each_class = False
    targets = LabelSets(**targets) if isinstance(targets, dict) else targets
    return Part(fold, task, stored["rows"], ids, targets, records)


def _as_if_read(table: pd.DataFrame) -> pd.DataFrame:
    """With the types that reading oof.csv gives. Only the few columns of text and the loss go through text for it."""
    numbers = np.array([dtype.kind == "f" for dtype in table.dtypes[:-1]] + [False])
    few = _read_csv(io.StringIO(table.loc[:, ~numbers].to_csv(index=False)))
    both = pd.concat([few, table.loc[:, numbers].astype(np.float64)], axis=1)
    return both.iloc[:, np.argsort(np.argsort(numbers, kind="stable"))]


def _read_csv(file: Any) -> pd.DataFrame:
    """A blank is text, such as no label, except where it stands for a target that is not known."""
    names = pd.read_csv(file, nrows=0).columns[1:]
    if isinstance(file, io.StringIO):
        file.seek(0)
    unknown = {name: [""] for name in names if name.startswith(("target_", "true_"))}
    return pd.read_csv(file, converters={0: str}, keep_default_na=False, na_values=unknown)
