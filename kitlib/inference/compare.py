"""Runs ranked on the validation rows that they share: as a table, and to choose the submission. No recipe is run."""

import difflib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib import metric_names
from kitlib.base.report import say
from kitlib.data import labels as label_sets
from kitlib.host.status import PRACTICE_DATA
from kitlib.inference.blend import SavedBlend
from kitlib.inference.ensemble import Ensemble
from kitlib.inference.member import Member, Request, members_of, units_of
from kitlib.runs.source import definitions
from kitlib.training.diff import result_settings
from kitlib.training.run import Run

PARTS = 20  # of the rows, each of which is left out once to see how much a difference moves
FULL = 0.75  # a run that has validated a smaller share of its rows is a screen


def _code(run: Run) -> dict[str, str]:
    return definitions(run.text("recipe_defaults.py")) | definitions(run.recipe)


def _metric(member: Member) -> tuple[Any, ...]:
    """The metric's name, and its code if it is the recipe's own."""
    name = member.status.get("metric")
    return name, *(text for key, text in _code(member.run).items() if key.rpartition(".")[2] in ("metric", name))


def _agree(own: Any, theirs: Any) -> np.ndarray:
    """For each row, whether these targets are the same."""
    if isinstance(own, label_sets.LabelSets):
        return np.array(list(map(np.array_equal, own.lists(), theirs.lists())))
    return np.isclose(own, theirs, equal_nan=True).reshape(len(own), -1).all(axis=1)


class Ranking:
    """Runs scored by one metric, on the rows that they have all validated and whose labels they agree on.

    The first member sets the terms. `metric` is a built-in one that scores them all, in place of the first member's.
    """

    def __init__(self, members: Sequence[Member], metric: str | None = None) -> None:
        first = members[0]
        self.metric = metric or first.status["metric"]
        self.sign = first.sign if metric is None else -1 if metric in metric_names.LOWER_IS_BETTER else 1
        self.rescores = self._can_score(first) and (metric is not None or not first.truth.own_metric)
        self.places = {first: np.arange(len(first.truth.ids) if first.has_truth else 0)}  # of the rows, in each truth
        self.unlike: dict[Member, str] = {}  # why a run cannot be ranked with the first
        for member in members[1:]:
            if _metric(member) != _metric(first) and not (metric and self.rescores and self._can_score(member)):
                self.unlike[member] = "other metric"
            elif not (first.has_truth and member.has_truth and self._join(first, member)):
                same_data = member.run.read("data")["fingerprint"] == first.run.read("data")["fingerprint"]
                self.unlike[member] = "other folds" if same_data else "other data"
        self.scores = {member: self._score(member, places) for member, places in self.places.items()}
        self._without: dict[Member, np.ndarray] = {}  # each run's score without each part of the rows

    def best_first(self) -> list[Member]:
        return sorted(self.scores, key=lambda member: np.nan_to_num(-self.sign * self.scores[member], nan=np.inf))

    def uncertainty(self, one: Member, other: Member) -> float:
        """Two standard errors of the difference between their scores, by a jackknife over whole groups."""
        parts = units_of(self.places) % PARTS if self.rescores else np.zeros(1)
        if not parts.any():
            return math.nan
        for member in {one, other} - self._without.keys():
            kept = (self.places[member][parts != part] for part in np.unique(parts))
            self._without[member] = np.array([self._score(member, places) for places in kept])
        differences = self._without[one] - self._without[other]
        return 2 * math.sqrt((len(differences) - 1) * differences.var())

    def _can_score(self, member: Member) -> bool:
        """From what its validation kept. The records of masks, or of very many classes, serve only their own metric."""
        if not (member.has_truth and member.truth.kind):
            return False
        suits = metric_names.parse(self.metric).family in metric_names.ALLOWED[str(member.schema.task)]
        is_whole = not member.schema.kind.masks and member.truth.kind == type(member.task()).__name__
        return suits and (is_whole or member.status["metric"] == self.metric)

    def _join(self, first: Member, member: Member) -> bool:
        """Narrow the rows to those that `member` has too, unless few would be left."""
        here = self.places[first]
        there = member.truth.keys.get_indexer(first.truth.keys[here])
        shared, own, theirs = there >= 0, first.truth.targets, member.truth.targets
        count = shared.sum()
        if member.schema.classes == first.schema.classes and own is not None:
            if type(own) is type(theirs) and own.shape[1:] == theirs.shape[1:]:
                shared &= _agree(label_sets.take(own, here), label_sets.take(theirs, there))
        elif member.schema.targets != first.schema.targets:
            return False
        sizes = len(here), len(member.truth.ids)
        # Where many labels differ, the same ids mean other images or another target.
        if shared.sum() < 0.7 * count or member.run.config.average_by != first.run.config.average_by:
            return False
        # A recipe's own metric cannot be taken again, so it needs the very same rows.
        if shared.sum() < (min(sizes) / 2 if self.rescores and self._can_score(member) else max(sizes)):
            return False
        self.places = {one: places[shared] for one, places in (self.places | {member: there}).items()}
        return True

    def _score(self, member: Member, places: np.ndarray) -> float:
        if not (self.rescores and self._can_score(member)):
            return member.status["score"]
        truth = member.truth
        targets = None if truth.targets is None else label_sets.take(truth.targets, places)
        groups = None if truth.averaged is None else truth.averaged[places]
        return member.task(self.metric, truth.kind).score(member.records[places], targets, groups)


# The table


class Comparison(pd.DataFrame):
    """Shown with whole cells: pandas would cut a line of a recipe short of the argument that was changed."""

    @property
    def _constructor(self) -> type["Comparison"]:
        return Comparison

    def __repr__(self) -> str:
        return self.to_string()

    def _repr_html_(self) -> str:
        return self.to_html()


def comparison(runs: Sequence[Run], request: Request) -> pd.DataFrame:
    """The runs that can be ranked come first, the best at the top. Then come the other finished ones, and the rest."""
    scored = members_of([run for run in runs if run.score is not None], request)
    # A run that was finished and has gone on to more folds keeps its rank.
    scored = [member for member in scored if member.status["state"] == "finished" or member.has_truth]
    bases = {member: (_metric(member), member.run.read("data")["fingerprint"]["ids"]) for member in scored}
    support = {member: (member.has_truth, list(bases.values()).count(bases[member])) for member in scored}
    scored.sort(key=lambda member: (support[member], not is_screen(member)), reverse=True)
    rows: dict[Run, dict[str, Any]] = {}
    if scored:
        ranking = Ranking(scored)
        best, *others = ranking.best_first()
        for member in best, *others:
            difference = ranking.scores[member] - ranking.scores[best]
            rows[member.run] = {"difference": difference, "uncertainty": ranking.uncertainty(member, best)}
            rows[member.run]["rows"] = len(ranking.places[best])
        for member in sorted(ranking.unlike, key=lambda member: (member.status["metric"], -member.merit)):
            rows[member.run] = {"note": ranking.unlike[member]}
    runs = list(dict.fromkeys([*rows, *runs]))
    columns: dict[str, list[Any]] = {"name": [run.name for run in runs]}
    columns["score"] = [math.nan if run.score is None else run.score for run in runs]
    columns |= {name: [run.status.get(name) for run in runs] for name in ("metric", "state")}
    for name, absent in ("difference", math.nan), ("uncertainty", math.nan), ("rows", None):
        columns[name] = [rows.get(run, {}).get(name, absent) for run in runs]

    trained = [run for run in runs if not run.status.get("added")]  # an added run has only borrowed its settings
    by_age = sorted(trained, key=lambda run: (run.status.get("began", 0), run.name))
    details = {run: _settings(run) | {f"recipe.{name}": text for name, text in _code(run).items()} for run in by_age}
    for name in dict.fromkeys(name for found in details.values() for name in found):
        values = {run: found.get(name) for run, found in details.items()}
        if any(value != values[by_age[0]] for value in values.values()):
            columns[name] = list(map(_numbered(name, values).get, runs))
    if any("note" in row for row in rows.values()):
        columns["note"] = [rows.get(run, {}).get("note", "") for run in runs]
    columns["folder"] = [str(run.folder) for run in runs]
    types = {name: object for name, cells in columns.items() if None in cells}  # or a whole number would become a float
    return Comparison({name: pd.Series(cells, dtype=types.get(name)) for name, cells in columns.items()})


def _settings(run: Run) -> dict[str, Any]:
    settings = result_settings(run.config)
    del settings["metric"]  # it has a column of its own
    if settings["probe"]:
        settings["epochs"] = None  # they play no part
    settings |= {f"extra.{name}": value for name, value in settings.pop("extra").items()}
    return settings | {"weights": settings["weights"] and Path(settings["weights"]).name}


def _numbered(column: str, values: dict[Run, Any]) -> dict[Run, Any]:
    """Code of several lines becomes its version, the oldest first, and what changed in it is printed."""
    long = list(dict.fromkeys(text for text in values.values() if isinstance(text, str) and "\n" in text))
    for number, text in enumerate(long[1:], 2):
        lines = list(difflib.unified_diff(long[0].splitlines(), text.splitlines(), n=0, lineterm=""))[2:]
        changes = "".join(f"\n    {line}" for line in lines if not line.startswith("@@"))
        say(f"{column}, from version 1 to version {number}:{changes}")
    return {run: f"version {long.index(value) + 1}" if value in long else value for run, value in values.items()}


# The choice of the submission


def prefer(members: list[Member], suits: Callable[[Member], Any]) -> list[Member]:
    """A rule that no run meets leaves out none, so there is always a run to choose."""
    return (list(filter(suits, members)) if len(members) > 1 else []) or members


def submits(member: Member) -> bool:
    if "answers" in member.status:
        return member.status["answers"] is not None
    return member.status["state"] != "finished" or (member.run.folder / "submission.csv").is_file()


def is_screen(member: Member) -> bool:
    return member.has_truth and len(member.truth.ids) < FULL * (member.run.split.folds >= 0).sum()


def candidates(members: list[Member]) -> list[Member]:
    """The runs that answer the question on which the user worked last, the latest first."""
    members = sorted(members, key=lambda member: (member.status.get("worked", 0), member.name), reverse=True)
    members = prefer(members, lambda member: Path(member.run.config.data or "").name != PRACTICE_DATA)
    members = prefer(members, lambda member: member.run.has_trained())
    latest = prefer(members, submits)[0]  # another may be on other data, and have served only for its weights

    def same_question(member: Member) -> bool:
        """A cleaned or shrunk copy of the data lies elsewhere, and answers the same sample."""
        own, wanted = (one.status.get("answers") or {} for one in (member, latest))
        same_test = any(own.get(part) and own[part] == wanted.get(part) for part in ("sample", "images"))
        same_data = Path(member.run.config.data or "").name == Path(latest.run.config.data or "").name
        return (same_test or same_data) and set(member.schema.targets) == set(latest.schema.targets)

    return prefer(members, same_question)


def choose(members: list[Member], blends: dict[Path, SavedBlend]) -> tuple[Ensemble, str]:
    """The best finished run for the sample's target, or the latest blend if that is better; and whose it is."""
    members = prefer(candidates(members), lambda member: member.status["state"] == "finished")
    by_id = {member.run_id: member for member in members}
    members = prefer(prefer(members, lambda member: member.folds), submits)
    members = prefer(members, lambda member: not member.status.get("added") or member.kept_predictions(member))
    members = prefer(members, lambda member: member.run.score is not None)
    latest = members[0]
    # Runs with other metrics are all scored by the latest's built-in one, which also decides the form of the answers.
    metric = latest.fitted["metric"] if any(_metric(member) != _metric(latest) for member in members) else None
    best = _winner(members, metric) if len(members) > 1 and latest.run.score is not None else latest
    for path, blend in reversed(blends.items()):
        is_intact = all(part.run_id in by_id and by_id[part.run_id].run.step == part.step for part in blend.needed())
        # A blend for another metric than the latest run's counts only if the user chose that since.
        then, now = blend.known.get(latest.run_id), latest.status.get("metric")
        if is_intact and (now in (None, then, blend.metric) or isinstance(then, int)) and _beats(blend, by_id, best):
            return blend.ensemble(by_id), blend.describe(path)
    whose = f"the run {best.name!r}"
    if best.run.score is not None:
        whose += f", with {best.status['metric']} {best.run.score:.4f}"
    return Ensemble({best: 1.0}, best, None if metric == best.fitted["metric"] else metric), whose


def _winner(members: list[Member], metric: str | None) -> Member:
    """Full runs are ranked among themselves, on all their rows. A screen must beat their best by more than luck."""

    def first(rivals: list[Member]) -> Member:
        ranking = Ranking(rivals, metric)
        best = ranking.best_first()[0]
        # Runs that have few rows in common, such as those of two seeds, have only their own scores to go by.
        return max([best, *(one for one in ranking.unlike if _metric(one) == _metric(best))], key=lambda one: one.merit)

    screens = list(filter(is_screen, members))
    if len(screens) in (0, len(members)):
        return first(members)
    full, screen = first([member for member in members if member not in screens]), first(screens)
    duel = Ranking([full, screen], metric)
    lead = duel.sign * (duel.scores.get(screen, math.nan) - duel.scores[full])
    return screen if lead > 0 and lead > duel.uncertainty(screen, full) else full


def _beats(blend: SavedBlend, members: dict[str, Member], best: Member) -> bool:
    if best.run.score is None or any((part.run_id, part.step) == (best.run_id, best.run.step) for part in blend.runs):
        return True  # a blend is never worse than one of its runs
    if not is_screen(best) and any(is_screen(members[part.run_id]) for part in blend.runs if part.run_id in members):
        return False  # its score is of one fold, and may be luck
    same_metric = best.status["metric"] == blend.metric
    ranking = Ranking([best], None if same_metric else blend.metric)
    return not (same_metric or ranking.rescores) or ranking.sign * blend.score >= ranking.sign * ranking.scores[best]
