"""Table columns as numbers for the model, and the columns that must not be given to it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base import report
from kitlib.base.errors import UserError, brief
from kitlib.data.image_table import TRAIN_ONLY, ImageTable, plain
from kitlib.data.label_sets import LabelSets, take
from kitlib.data.tables import BLANKS, column, natural, numbers, stray

MOST_CATEGORIES = 64
MOST_LABELS = 50  # the commonest, of very many, that a column is compared with
NOT_KNOWN = -1e30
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
            odd = stray(table[name])
            if odd:
                report.warn(
                    f"{brief(name)} holds numbers, and {brief(odd)!r}. "
                    "Until that is mended, they all count as categories."
                )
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
        if values is None:  # stopping here would lose a submission over one odd cell
            report.warn(
                f"{brief(spec['name'])} holds numbers in training, and other text here. That text counts as blank."
            )
            values = pd.to_numeric(cells, errors="coerce").to_numpy(float)
        known = np.isfinite(values)
        scaled = np.where(known, (values - spec["mean"]) / spec["std"], 0).clip(-10, 10)
        blocks.append(np.stack([scaled, ~known], axis=1).astype(np.float32))
    return np.concatenate(blocks, axis=1)


def meta_width(fitted: dict[str, Any]) -> int:
    return sum(len(spec["categories"]) + 1 if "categories" in spec else 2 for spec in fitted["columns"])


def check_meta(data: ImageTable, columns: Sequence[str]) -> None:
    for name in (column(data.table, name, "The table") for name in columns):
        if name in data.schema.targets or name == data.schema.id:
            role = "id" if name == data.schema.id else "target"
            raise UserError(f"meta names {brief(name)!r}, which is the {role}.\nRemove it from meta.")
        if gives_away(data, name):
            raise UserError(
                f"meta names {brief(name)!r}, which gives the label away: the model would ignore the images.\n"
                "Remove it from meta."
            )


def gives_away(data: ImageTable, name: str) -> bool:
    """Whether the column alone tells a target almost without fail."""
    if data.targets is None:
        return False
    rows = np.arange(0, len(data), max(1, len(data) // LOOK))
    if data.roles is not None:  # external data may lack the column
        rows = rows[data.roles[rows] != TRAIN_ONLY]
    cells = data.table[name].iloc[rows]
    values, codes = numbers(cells), pd.factorize(cells, use_na_sentinel=False)[0]
    known = np.zeros(len(rows), bool) if values is None else np.isfinite(values)
    for target in _columns(take(data.targets, rows) if data.schema.kind.heads else plain(data, rows)):
        target = np.nan_to_num(target, nan=NOT_KNOWN)  # not known is a value like any other
        if _determines(codes, pd.factorize(target)[0]):
            return True
        if values is not None and known.sum() >= max(20, len(rows) / 2) and _orders(values[known], target[known]):
            return True
    return False


def _columns(targets: np.ndarray | LabelSets) -> Iterable[np.ndarray]:
    if isinstance(targets, LabelSets):
        return map(targets.column, np.argsort(-targets.counts(), kind="stable")[:MOST_LABELS])
    return targets.reshape(len(targets), -1).T


def _determines(codes: np.ndarray, labels: np.ndarray) -> bool:
    """Guess each row's label from the other rows of its value, and compare with always guessing the commonest."""
    pairs = pd.DataFrame({"value": codes, "label": labels}).value_counts()
    best = pairs.groupby(level="value").max()
    errors = len(labels) - int(best[best > 1].sum())
    chance = len(labels) - int(np.bincount(labels).max())
    return chance >= 3 and errors <= 0.05 * chance + min((best == 1).sum(), 0.01 * len(labels), chance / 2)


def _orders(values: np.ndarray, target: np.ndarray) -> bool:
    """Whether the target only rises, or only falls, with the values, as when it was cut from them."""
    if len(target) - np.unique(target, return_counts=True)[1].max() < 5:
        return False
    # Ties are put in the order that breaks the rule, so that equal values must have equal targets.
    return any((np.diff(sign * target[np.lexsort((-sign * target, values))]) >= 0).all() for sign in (1, -1))


def _categories(cells: pd.Series) -> pd.Series:
    spelled = {cell: str(cell).casefold() for cell in pd.unique(cells)}
    return cells.map({cell: "" if text in BLANKS - {"none"} else text for cell, text in spelled.items()}).astype(object)
