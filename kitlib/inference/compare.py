"""Runs side by side: their scores, what differs between them, and which scores are not alike. No recipe is run."""

import difflib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.base.errors import UserError
from kitlib.base.report import say, warn
from kitlib.config import Config
from kitlib.loading.source import digest
from kitlib.runs.source import definitions
from kitlib.training.diff import result_settings
from kitlib.training.run import Run

# The same data lies elsewhere in each session, so these are shown only if what they lead to differs.
PLACES = ("data", "labels", "images", "external")


class Basis(NamedTuple):
    """What a score was measured with. Only scores on one basis can be ranked."""

    metric: tuple[Any, ...]
    data: tuple[str, ...]
    folds: str


class Entry(NamedTuple):
    run: Run
    row: dict[str, Any]  # the columns that are always there
    settings: dict[str, Any]
    places: dict[str, Any]
    code: dict[str, str]
    basis: Basis | None  # None without a score
    merit: float  # the score, turned so that higher is better


class Comparison(pd.DataFrame):
    """Shown with whole cells: pandas would cut a line of a recipe short of the argument that was changed."""

    @property
    def _constructor(self) -> type["Comparison"]:
        return Comparison

    def __repr__(self) -> str:
        with pd.option_context("display.max_colwidth", None, "display.max_columns", None):
            return super().__repr__()

    def _repr_html_(self) -> str | None:
        with pd.option_context("display.max_colwidth", None, "display.max_columns", None):
            return super()._repr_html_()  # type: ignore[misc]


def age_of(run: Run) -> tuple[float, int, str]:
    """Early runs did not note when they began. Of those, first-exp10 follows first-exp9."""
    return run.status.get("began", 0), len(run.name), run.name


def comparison(runs: Sequence[Run]) -> pd.DataFrame:
    """Finished runs come first, those of the commonest basis before the others, and within one the best first."""
    entries: list[Entry] = []
    for run in runs:
        try:
            entries.append(_entry(run))
        except UserError as error:
            if not entries and run is runs[-1]:
                raise
            warn(f"A run is passed over: {error}")
    bases = [entry.basis for entry in entries if entry.basis and entry.row["state"] == "finished"]
    ranked = sorted(dict.fromkeys(bases), key=bases.count, reverse=True)

    def place(entry: Entry) -> tuple[int, float]:
        return (ranked.index(entry.basis), -entry.merit) if _is_final(entry) and entry.basis else (len(ranked), 0)

    entries.sort(key=place)
    columns = _differing([entry.settings for entry in entries])
    if len({entry.basis.data for entry in entries if entry.basis}) > 1:
        columns |= _differing([entry.places for entry in entries])
    by_age = sorted(entries, key=lambda entry: age_of(entry.run))
    for name, texts in _differing([entry.code for entry in by_age]).items():
        versions = _versions(f"recipe.{name}", texts)
        columns[f"recipe.{name}"] = [versions.get(entry.code.get(name), entry.code.get(name)) for entry in entries]
    notes = [_note(entry, entries[0]) for entry in entries]
    if any(notes):
        columns["note"] = notes
    reasons = [(entry.row["name"], _unlike(entry, entries[0])) for entry in entries]
    unlike = "".join(f"\n    {name}: {reason}" for name, reason in reasons if reason)
    if unlike:
        warn(f"These scores cannot be ranked against that of {entries[0].row['name']!r}:{unlike}")
    columns["folder"] = [str(entry.run.folder) for entry in entries]
    return Comparison(pd.concat([pd.DataFrame([entry.row for entry in entries]), _as_given(columns)], axis=1))


def metric_of(run: Run) -> tuple[str | None, ...]:
    """The metric's name, and its code if it is the recipe's own."""
    metric = run.status.get("metric")
    return metric, *(text for name, text in _code(run).items() if name.rpartition(".")[2] in ("metric", metric))


def _code(run: Run) -> dict[str, str]:
    return definitions(run.text("recipe_defaults.py")) | definitions(run.recipe)


def _entry(run: Run) -> Entry:
    status, config = run.status, run.config
    score, metric = status.get("score"), status.get("metric")
    row = {"name": run.name, "score": math.nan if score is None else score, "metric": metric, "state": run.state}
    places = {name: _place(getattr(config, name)) for name in PLACES}
    code = _code(run)
    if score is None:
        return Entry(run, row, _settings(config), places, code, None, math.nan)
    higher = status.get("higher_is_better", metric not in metric_names.LOWER_IS_BETTER)
    fingerprint = run.read("data")["fingerprint"]
    data = tuple(fingerprint.get(part, "") for part in ("ids", "images", "labels", "classes"))
    basis = Basis((*metric_of(run), config.average_by), data, _validated_rows(run))
    return Entry(run, row, _settings(config), places, code, basis, score if higher else -score)


def _settings(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in result_settings(config).items():
        if isinstance(value, dict):
            settings |= {f"{name}.{key}": part for key, part in value.items()}
        elif name != "metric":  # it has a column of its own
            settings[name] = value
    start = Path(config.weights) if config.weights else None
    return settings | {
        "weights": start and (start.name if not start.suffix else f"{start.parent.name}/{start.name}"),
    }


def _place(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else ", ".join(map(str, value))


def _validated_rows(run: Run) -> str:
    """Stands for which fold validated each row."""
    folds = np.array(run.stored_folds(), np.int64)
    folds[~np.isin(folds, run.folds_with("best.safetensors"))] = -1
    folds[run.read("cache-used").get("skipped", [])] = -1
    return digest(folds)


def _is_final(entry: Entry) -> bool:
    return entry.basis is not None and entry.row["state"] == "finished"


def _unlike(entry: Entry, first: Entry) -> str:
    if not (entry.basis and first.basis):
        return ""
    words = []
    if entry.basis.metric != first.basis.metric:
        words.append("other metric")
    if entry.basis.data != first.basis.data:
        words.append("other data")
    elif entry.basis.folds != first.basis.folds and _is_final(entry):
        words.append("other folds")
    return ", ".join(words)


def _note(entry: Entry, first: Entry) -> str:
    so_far = "score so far" if entry.basis and not _is_final(entry) else ""
    edited = "recipe edited midway" if entry.run.earlier_recipes() else ""
    return ", ".join(filter(None, [_unlike(entry, first), so_far, edited]))


def _differing(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
    return {name: values for name, values in columns.items() if any(value != values[0] for value in values)}


def _versions(column: str, texts: list[str | None]) -> dict[str | None, str]:
    """A line stands for itself. Longer code is numbered, the oldest first, and what changed in it is printed."""
    long = [text for text in dict.fromkeys(texts) if text and "\n" in text]
    for number, text in enumerate(long[1:], 2):
        lines = list(difflib.unified_diff(long[0].splitlines(), text.splitlines(), n=0, lineterm=""))[2:]
        changes = "".join(f"\n    {line}" for line in lines if not line.startswith("@@"))
        say(f"{column}, from version 1 to version {number}:{changes}")
    return {text: f"version {number}" for number, text in enumerate(long, 1)}


def _as_given(columns: dict[str, list[Any]]) -> pd.DataFrame:
    """pandas would turn a whole number beside a None into a float."""
    return pd.DataFrame(
        {name: pd.Series(values, dtype=object if None in values else None) for name, values in columns.items()}
    )
