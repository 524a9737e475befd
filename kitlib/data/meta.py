"""Table columns as numbers for the model, and the columns that must not be given to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.image_table import TRAIN_ONLY, ImageTable, plain
from kitlib.data.tables import BLANKS, column, natural, numbers

MOST_CATEGORIES = 64
LOOK = 50_000  # rows that are enough to see a leak


def fit_meta(table: pd.DataFrame, columns: Sequence[str]) -> dict[str, Any]:
    """What `encode_meta` needs, from the training rows alone."""
    fitted: list[dict[str, Any]] = []
    for name in (column(table, name, "The table") for name in columns):
        values = numbers(table[name])
        if values is not None:
            known = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
            fitted.append({"name": name, "mean": float(known.mean()), "std": float(known.std()) or 1.0})
        else:
            counts = _categories(table[name]).value_counts().drop("", errors="ignore")
            common = sorted(counts.index, key=lambda value: (-counts[value], value))[:MOST_CATEGORIES]
            fitted.append({"name": name, "categories": sorted(common, key=natural)})
    return {"columns": fitted}


def encode_meta(fitted: dict[str, Any], table: pd.DataFrame) -> np.ndarray:
    """Numbers are standardised and categories one-hot. Each column ends with a flag for blank or unseen."""
    blocks = [np.zeros((len(table), 0), np.float32)]
    for spec in fitted["columns"]:
        cells = table[column(table, spec["name"], "The table of the images to predict")]
        if "categories" in spec:
            codes = pd.Index(spec["categories"], dtype=object).get_indexer(_categories(cells))
            blocks.append(np.eye(len(spec["categories"]) + 1, dtype=np.float32)[codes])
            continue
        values = numbers(cells)
        if values is None:  # stopping here would lose a submission over one odd cell, so that counts as unseen
            values = pd.to_numeric(cells, errors="coerce").to_numpy(float)
        known = np.isfinite(values)
        scaled = np.where(known, (values - spec["mean"]) / spec["std"], 0).clip(-10, 10)
        blocks.append(np.stack([scaled, ~known], axis=1).astype(np.float32))
    return np.concatenate(blocks, axis=1)


def _categories(cells: pd.Series) -> pd.Series:
    spelled = {cell: str(cell).casefold() for cell in pd.unique(cells)}
    return cells.map({cell: "" if text in BLANKS - {"none"} else text for cell, text in spelled.items()}).astype(object)


def meta_width(fitted: dict[str, Any]) -> int:
    return sum(len(spec["categories"]) + 1 if "categories" in spec else 2 for spec in fitted["columns"])


def check_meta(data: ImageTable, columns: Sequence[str]) -> None:
    for name in (column(data.table, name, "The table") for name in columns):
        if name in (data.schema.id, *data.schema.targets) or gives_away(data, name):
            raise UserError(f"meta names {brief(name)!r}, which gives the label away.\nRemove it from meta.")


def gives_away(data: ImageTable, name: str) -> bool:
    """Whether the column alone tells a target almost without fail."""
    if not isinstance(data.targets, np.ndarray):
        return False
    rows = np.arange(0, len(data), max(1, len(data) // LOOK))
    if data.roles is not None:  # external data may lack the column
        rows = rows[data.roles[rows] != TRAIN_ONLY]
    codes = pd.factorize(data.table[name].iloc[rows], use_na_sentinel=False)[0]
    for target in plain(data, rows).reshape(len(rows), -1).T:
        labels = pd.factorize(target, use_na_sentinel=False)[0]
        errors_by_chance = len(labels) - int(np.bincount(labels).max())  # of always guessing the commonest
        # Guess each row's label from the other rows of its value.
        best = pd.DataFrame({"value": codes, "label": labels}).value_counts().groupby(level="value").max()
        errors = len(labels) - int(best[best > 1].sum())
        excused = min((best == 1).sum(), 0.01 * len(labels), errors_by_chance / 2)  # values of a single row
        if errors_by_chance >= 3 and errors <= 0.05 * errors_by_chance + excused:
            return True
    return False
