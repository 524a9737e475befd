"""The out-of-fold table. One that is too large for text is oof.ckpt: the ids and the truth, beside the records."""

import io
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.report import say
from kitlib.data.labels import LabelSets
from kitlib.runs.checkpoint import read_state, write_state
from kitlib.runs.quota import OutputFull
from kitlib.tasks import kinds
from kitlib.tasks.task import Task, oof_table
from kitlib.training.stored import StoredRun

VERSION = 2
TABLE, STORE = "oof.csv", "oof.ckpt"
NARROW, MOST_CELLS = 100, 10_000_000  # a table with more columns is text only up to these cells, about 200 MB


class FoldRows(NamedTuple):
    """One fold's validation rows."""

    fold: int
    task: Task
    rows: np.ndarray
    ids: np.ndarray
    targets: Any
    records: np.ndarray  # each row's loss, and then what the task keeps of it

    def table(self, id_column: str, made: pd.DataFrame | None = None) -> pd.DataFrame:
        table = oof_table(self.task, self.records[:, 1:], self.targets) if made is None else made
        table = table.set_axis(self.rows).assign(loss=self.records[:, 0])
        table.insert(0, "fold", self.fold, allow_duplicates=True)
        table.insert(0, id_column, self.ids, allow_duplicates=True)
        return table


def write(run: StoredRun, parts: list[FoldRows]) -> None:
    columns, rows = parts[0].records.shape[1], sum(len(part.rows) for part in parts)
    needs_recipe = parts[0].task.without_recipe() is None
    run.remove(TABLE, STORE)
    if columns <= NARROW or columns * rows <= MOST_CELLS or needs_recipe:
        try:
            return run.write_table(TABLE, pd.concat([part.table(run.schema.id) for part in parts]).sort_index())
        except OutputFull:
            if needs_recipe:
                raise
    folds = []
    for part in parts:
        targets = part.task.stored_targets(part.targets)
        fold = {"fold": part.fold, "rows": part.rows, "ids": part.ids.tolist(), "metric": part.task.metric_name}
        fold["targets"] = vars(targets) if isinstance(targets, LabelSets) else targets
        folds.append(fold | {"kind": type(part.task.without_recipe()).__name__})
    write_state(run.folder / STORE, {"version": VERSION, "folds": folds})
    say(f"{TABLE} would be too large. run.oof gives the same table, from {STORE}.")


def read(run: StoredRun) -> pd.DataFrame | None:
    """No recipe is run."""
    if (run.folder / TABLE).is_file():
        return _read_csv((run.folder / TABLE).read_bytes())
    if not (run.folder / STORE).is_file():
        return None
    state = read_state(run.folder / STORE, VERSION)
    table = pd.concat([_restored(run, fold) for fold in state["folds"]]).sort_index().reset_index(drop=True)
    # The few columns of text pass through CSV, so that they get the types that oof.csv would give.
    text = [0, *(at for at, dtype in enumerate(table.dtypes) if at and dtype.kind == "O")]
    typed = _read_csv(table.iloc[:, text].to_csv(index=False).encode())
    for at, (_, column) in zip(text, typed.items(), strict=True):
        table.isetitem(at, column)
    return table


def _read_csv(content: bytes) -> pd.DataFrame:
    """A blank is text, such as no label, except where it stands for a target that is not known."""
    names = pd.read_csv(io.BytesIO(content), nrows=0).columns[1:]
    unknown = {name: [""] for name in names if name.startswith(("target_", "true_")) or name == "loss"}
    return pd.read_csv(io.BytesIO(content), converters={0: str}, keep_default_na=False, na_values=unknown)


def _restored(run: StoredRun, stored: dict[str, Any]) -> pd.DataFrame:
    fold, schema, targets = stored["fold"], run.schema, stored.get("targets")
    task = run.task(fold, kinds.BY_NAME[stored["kind"]] if "kind" in stored else Task)
    records = read_state(run.folder / f"fold{fold}" / "result.ckpt")["best"]["records"]
    targets = LabelSets(**targets) if isinstance(targets, dict) else targets
    part = FoldRows(fold, task, stored["rows"], np.array(stored["ids"], object), targets, records)
    # 0.2.0 stored the finished table of a recipe's own task.
    return part.table(schema.id, pd.DataFrame(dict(stored["table"])) if "table" in stored else None)
