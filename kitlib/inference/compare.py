"""Runs side by side: their scores on the validation rows that they share, and what differs. No recipe is run."""

import difflib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.base.errors import UserError
from kitlib.base.report import say, warn
from kitlib.data.labels import take
from kitlib.inference.member import Member, Request, units_of
from kitlib.loading.source import digest
from kitlib.runs.source import definitions
from kitlib.training.diff import result_settings
from kitlib.training.run import Run

# The same data lies elsewhere in each session, so these are shown only if what they lead to differs.
PLACES = ("data", "labels", "images", "external")
PARTS = 20  # of the rows, each of which is left out once to see how much a difference moves
MOST_RELABELLED = 0.3  # of the ids that two tables share; with more, the same ids mean other images


def age_of(run: Run) -> tuple[float, int, str]:
    """Early runs did not note when they began. Of those, first-exp10 follows first-exp9."""
    return run.status.get("began", 0), len(run.name), run.name


def metric_of(run: Run) -> tuple[str | None, ...]:
    """The metric's name, and its code if it is the recipe's own."""
    metric = run.status.get("metric")
    return metric, *(text for name, text in _code(run).items() if name.rpartition(".")[2] in ("metric", metric))


def _code(run: Run) -> dict[str, str]:
    return definitions(run.text("recipe_defaults.py")) | definitions(run.recipe)


def _data_of(run: Run) -> tuple[str, ...]:
    fingerprint = run.read("data")["fingerprint"]
    return tuple(fingerprint.get(part, "") for part in ("ids", "images", "labels", "classes"))


def validated_rows(member: Member) -> np.ndarray:
    """Of its table."""
    if member.stored_truth:
        return np.sort(member.stored_truth.rows)
    rows = np.flatnonzero(np.isin(member.run.split.folds, member.folds))
    return np.setdiff1d(rows, member.run.read("cache-used").get("skipped", []))


class Ranking:
    """Runs scored by one metric, on the rows that they have all validated and whose labels they agree on.

    The first member sets the terms, and `unlike` says why any other cannot be ranked with it.
    `metric` is a built-in one by which to score them all, in place of the first member's.
    """

    def __init__(self, members: Sequence[Member], metric: str | None = None) -> None:
        first = members[0]
        self.metric = metric or first.status["metric"]
        self.higher_is_better = metric not in metric_names.LOWER_IS_BETTER if metric else first.higher_is_better
        self.unlike: dict[Member, str] = {}
        self._scorers: dict[Member, Any] = {}
        self._scores_without: dict[Member, np.ndarray] = {}
        wanted = (metric,) if metric else metric_of(first.run)
        own_metric = {member for member in members if metric_of(member.run) == wanted}

        # Runs on the very same rows need no scoring, which is all that a recipe's own metric allows.
        rows = validated_rows(first)
        basis = _data_of(first.run), first.run.config.average_by, digest(rows)
        same = [one for one in members if (_data_of(one.run), one.run.config.average_by) == basis[:2]]
        same = [one for one in same if one in own_metric and digest(validated_rows(one)) == basis[2]]
        self.rescores = len(wanted) == 1 and all(self._can_score(one) for one in (first, *same))
        self.places = {first: np.arange(len(rows))}  # of the shared rows, in each member's truth
        for member in members[1:]:
            if member not in own_metric and not (metric and self.rescores and self._can_score(member)):
                self.unlike[member] = "other metric" if _data_of(member.run) == basis[0] else "other metric, other data"
            elif self.rescores and self._can_score(member):
                self._join(member, first)
            elif member in same and first in own_metric:
                self.places[member] = self.places[first]
            else:
                self.unlike[member] = "other folds" if _data_of(member.run) == basis[0] else "other data"
        self.rows = len(self.places[first])
        self.scores = {}
        for member, places in self.places.items():
            is_known = member in same and member.status["state"] == "finished" and self.rows == len(rows)
            if self.rescores and not is_known:
                self.scores[member] = self._score(member, places)
            else:
                self.scores[member] = member.status["score"] if member in own_metric else math.nan

    def merit(self, member: Member) -> float:
        """Its score, turned so that higher is better. The lowest of all where it is undefined."""
        score = self.scores[member] if self.higher_is_better else -self.scores[member]
        return -math.inf if math.isnan(score) else score

    def uncertainty(self, one: Member, other: Member) -> float:
        """Two standard errors of the difference between their scores, by a jackknife over whole groups."""
        if not self.rescores:
            return math.nan
        differences = self._jackknife(one) - self._jackknife(other)
        return 2 * math.sqrt((len(differences) - 1) * differences.var()) if len(differences) > 1 else math.nan

    def _jackknife(self, member: Member) -> np.ndarray:
        """Its score without each part of the rows."""
        if not self._scores_without:
            self._parts = units_of(self.places) % PARTS
        if member not in self._scores_without:
            kept = (self.places[member][self._parts != part] for part in np.unique(self._parts))
            self._scores_without[member] = np.array([self._score(member, places) for places in kept])
        return self._scores_without[member]

    def _can_score(self, member: Member) -> bool:
        """From what its validation kept, and without its recipe."""
        truth = member.stored_truth
        if not (truth and truth.kind):
            return False
        if metric_of(member.run) == (self.metric,):
            return True
        suits = metric_names.parse(self.metric).family in metric_names.ALLOWED[str(member.schema.task)]
        return suits and truth.kind == type(member.built_in_task()).__name__ and not member.schema.kind.masks

    def _join(self, member: Member, first: Member) -> None:
        here = self.places[first]
        there = member.truth.keys.get_indexer(first.truth.keys[here])
        common = there >= 0
        agreed = common.copy()
        agreed[common] = _same_labels(first, here[common], member, there[common])
        is_other_problem = member.run.config.average_by != first.run.config.average_by
        is_other_problem |= (
            member.schema.targets != first.schema.targets and member.schema.classes != first.schema.classes
        )
        if is_other_problem or agreed.sum() < (1 - MOST_RELABELLED) * common.sum():
            self.unlike[member] = "other data"
        elif 2 * agreed.sum() < min(len(here), len(member.truth.ids)):
            self.unlike[member] = "other folds" if _data_of(member.run) == _data_of(first.run) else "other data"
        else:
            self.places = {one: places[agreed] for one, places in (self.places | {member: there}).items()}

    def _score(self, member: Member, places: np.ndarray) -> float:
        if member not in self._scorers:
            self._scorers[member] = member.task(self.metric), member.records()
        (task, records), truth = self._scorers[member], member.truth
        targets = None if truth.targets is None else take(truth.targets, places)
        return task.score(records[places], targets, None if truth.averaged is None else truth.averaged[places])


def _same_labels(one: Member, here: np.ndarray, other: Member, there: np.ndarray) -> np.ndarray | bool:
    """For these rows of each. True where the labels cannot be compared, as those of masks or of two kinds of task."""
    own, theirs = one.truth.targets, other.truth.targets
    same_kind = (one.schema.task, one.schema.classes) == (other.schema.task, other.schema.classes)
    if own is None or theirs is None or not same_kind or _data_of(one.run) == _data_of(other.run):
        return True
    same = np.ones(len(here), bool)
    for start in range(0, len(here), 1024):  # whole rows of very many labels are large
        block = slice(start, start + 1024)
        left, right = take(own, here[block])[:], take(theirs, there[block])[:]
        if left.shape == right.shape:
            same[block] = np.isclose(left, right, equal_nan=True).reshape(len(left), -1).all(axis=1)
    return same


# The table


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


def comparison(given: Sequence[Run], request: Request) -> pd.DataFrame:
    """The runs that can be ranked come first, the best at the top. Then come the other finished ones, and the rest."""
    settings, code, members = {}, {}, {}
    for run in given:
        try:
            found = _settings(run), _code(run)
            if run.status.get("score") is not None:
                members[run] = Member(run, request)
            settings[run], code[run] = found
        except UserError as error:
            if not settings and run is given[-1]:
                raise
            warn(f"A run is passed over: {error}")

    # A run that was finished and has gone on to more folds keeps its rank.
    scored = [member for run, member in members.items() if run.state == "finished" or member.stored_truth]
    bases = [(metric_of(member.run), _data_of(member.run)) for member in scored]
    support = {member: bases.count(basis) for member, basis in zip(scored, bases, strict=True)}
    scored.sort(key=lambda member: (support[member], len(validated_rows(member))), reverse=True)
    ranking = Ranking(scored) if scored else None
    ranked = sorted(ranking.scores, key=ranking.merit, reverse=True) if ranking else []
    unlike = ranking.unlike if ranking else {}
    others = sorted(unlike, key=lambda member: (unlike[member], str(member.status["metric"]), -member.merit))
    runs = list(dict.fromkeys([*(member.run for member in ranked + others), *settings]))

    rows = []
    for run in runs:
        score, member = run.status.get("score"), members.get(run)
        row = {"name": run.name, "score": math.nan if score is None else score, "metric": run.status.get("metric")}
        row |= {"state": run.state, "difference": math.nan, "uncertainty": math.nan}
        if ranking and member in ranked:
            row["difference"] = ranking.scores[member] - ranking.scores[ranked[0]]
            row["uncertainty"] = 0.0 if member is ranked[0] else ranking.uncertainty(member, ranked[0])
        rows.append(row)
    columns: dict[str, list[Any]] = {
        "rows": [ranking.rows if ranking and members.get(run) in ranked else None for run in runs]
    }
    columns |= _differing([settings[run] for run in runs])
    if len({_data_of(run) for run in members}) > 1:
        columns |= _differing([{name: _place(getattr(run.config, name)) for name in PLACES} for run in runs])
    for name, texts in _differing([code[run] for run in sorted(runs, key=age_of)]).items():
        versions = _versions(f"recipe.{name}", texts)
        columns[f"recipe.{name}"] = [versions.get(code[run].get(name), code[run].get(name)) for run in runs]
    reasons = {member.run: reason for member, reason in unlike.items()}
    notes = [_note(run, reasons.get(run)) for run in runs]
    if any(notes):
        columns["note"] = notes
    if unlike:
        listing = "".join(f"\n    {member.name}: {unlike[member]}" for member in others)
        warn(f"These scores cannot be ranked against that of {ranked[0].name!r}:{listing}")
    columns["folder"] = [str(run.folder) for run in runs]
    # pandas would turn a whole number beside a None into a float.
    more = {name: pd.Series(values, dtype=object if None in values else None) for name, values in columns.items()}
    return Comparison(pd.concat([pd.DataFrame(rows), pd.DataFrame(more)], axis=1))


def _settings(run: Run) -> dict[str, Any]:
    config, settings = run.config, dict[str, Any]()
    for name, value in result_settings(config).items():
        if isinstance(value, dict):
            settings |= {f"{name}.{key}": part for key, part in value.items()}
        elif name != "metric":  # it has a column of its own
            settings[name] = value
    if config.weights:
        start = Path(config.weights)
        settings["weights"] = f"{start.parent.name}/{start.name}" if start.suffix else start.name
    return {} if run.status.get("added") else settings  # those of an added run are only borrowed


def _place(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else ", ".join(map(str, value))


def _note(run: Run, unlike: str | None) -> str:
    notes = [unlike] if unlike else []
    if run.state != "finished" and run.status.get("score") is not None:
        notes.append("score so far")
    if run.earlier_recipes():
        notes.append("recipe edited midway")
    if run.status.get("added"):
        notes.append("added")
    return ", ".join(notes)


def _differing(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """The columns in which the rows differ. An empty row, such as an added run's, makes no column differ."""
    told = [row for row in rows if row]
    names = dict.fromkeys(name for row in told for name in row)
    differing = [name for name in names if any(row.get(name) != told[0].get(name) for row in told)]
    return {name: [row.get(name) for row in rows] for name in differing}


def _versions(column: str, texts: list[str | None]) -> dict[str | None, str]:
    """A line stands for itself. Longer code is numbered, the oldest first, and what changed in it is printed."""
    long = [text for text in dict.fromkeys(texts) if text and "\n" in text]
    for number, text in enumerate(long[1:], 2):
        lines = list(difflib.unified_diff(long[0].splitlines(), text.splitlines(), n=0, lineterm=""))[2:]
        changes = "".join(f"\n    {line}" for line in lines if not line.startswith("@@"))
        say(f"{column}, from version 1 to version {number}:{changes}")
    return {text: f"version {number}" for number, text in enumerate(long, 1)}
