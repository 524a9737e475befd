"""Which of the user's runs and blends makes the submission. kit.predict() and the top of the output both ask here."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kitlib import metric_names
from kitlib.base.errors import UserError
from kitlib.data.tables import Sample, listed
from kitlib.host.status import PRACTICE_DATA
from kitlib.inference.blend import SavedBlend
from kitlib.inference.compare import Ranking, age_of, metric_of, validated_rows
from kitlib.inference.ensemble import Ensemble
from kitlib.inference.member import Member

FULL = 0.75  # a run that has validated a smaller share of its rows is a screen


class Candidates:
    """The runs that answer the question on which the user worked last, the latest first.

    Each rule only prefers: one that no run meets leaves out none, so there is always a run to choose.
    """

    def __init__(self, members: list[Member]) -> None:
        self.members = sorted(members, key=_recency, reverse=True)
        self.passed_over: dict[str, list[str]] = {}  # names, by the reason
        self.prefer(lambda member: not _is_practice(member), "practice data")
        self.prefer(lambda member: member.run.has_trained(), "not trained")
        targets = [name for member in self.members for name in member.schema.targets]
        if any(member.schema.targets != self.members[0].schema.targets for member in self.members):
            self.prefer(lambda member: _fits_the_sample(member, targets), "not the sample's target")
        # A run that makes no submission may be on other data, and have served only for its weights.
        latest = next(filter(submits, self.members), self.members[0])
        self.prefer(lambda member: _same_test(member, latest), "other data")
        self.prefer(lambda member: set(member.schema.targets) == set(latest.schema.targets), "another target")

    def prefer(self, suits: Callable[[Member], bool], otherwise: str) -> None:
        kept = list(filter(suits, self.members)) if len(self.members) > 1 else []
        if 0 < len(kept) < len(self.members):
            self.passed_over[otherwise] = [member.name for member in self.members if member not in kept]
            self.members = kept

    def left_out(self) -> str:
        return "; ".join(f"{listed(map(repr, names))} ({reason})" for reason, names in self.passed_over.items())


class Choice(NamedTuple):
    ensemble: Ensemble
    whose: str  # such as "the run 'first', with auc 0.9100"
    left_out: str

    def describe(self, file: object) -> str:
        lines = [f"{file} is from {self.whose}."]
        if self.left_out:
            lines.append(f"Passed over: {self.left_out}. To use such a run, name it in kit.predict.")
        return "\n".join(lines)


def choose(members: list[Member], blends: dict[Path, SavedBlend]) -> Choice:
    """The best finished run for the sample's target, or a saved blend if that scores better."""
    candidates = Candidates(members)
    candidates.prefer(lambda member: member.status["state"] == "finished", "not finished")
    eligible = {member.run_id: member for member in candidates.members}
    candidates.prefer(lambda member: bool(member.folds), "no weights yet")
    candidates.prefer(submits, "made no submission")
    candidates.prefer(_can_predict, "no predictions for these test images")
    candidates.prefer(lambda member: member.status.get("score") is not None, "no score")
    latest, count = candidates.members[0], len(candidates.members)
    best = latest if count == 1 or latest.status.get("score") is None else _best_run(candidates)

    # Of blends for different metrics, the later one counts.
    usable = {path: blend for path, blend in blends.items() if _is_usable(blend, eligible, latest)}
    usable = {path: blend for path, blend in usable.items() if blend.metric == list(usable.values())[-1].metric}
    leads = {path: _lead_of_blend(blend, eligible, best) for path, blend in reversed(usable.items())}
    # Equal is enough: that is a blend which has become its best member, in the form of the blend's metric.
    if leads and max(leads.values()) >= 0:
        path = max(leads, key=lambda path: leads[path])
        blend = blends[path]
        whose = f"{blend.describe(path)}, with {blend.metric} {blend.score:.4f}"
        return Choice(ensemble_of(blend, eligible), whose, candidates.left_out())
    if blends:
        candidates.passed_over["no better, or of other runs"] = [path.name for path in blends]

    whose, metric = f"the {'practice ' if _is_practice(best) else ''}run {best.name!r}", None
    if best.status.get("score") is not None:
        whose += f", with {best.status['metric']} {best.status['score']:.4f}"
    if count > 1:
        whose += f", the {'latest' if best.status.get('score') is None else 'best'} of {count} runs"
    if metric_of(best.run) != metric_of(latest.run) and best.fitted["metric"] != latest.fitted["metric"]:
        metric = latest.fitted["metric"]  # which then also decides the form of the answers
        whose += f" by {metric}"
    return Choice(Ensemble({best: 1.0}, best, metric), whose, candidates.left_out())


def ensemble_of(blend: SavedBlend, members: dict[str, Member]) -> Ensemble:
    """`members` has the blend's runs, by their ids."""
    weights = {members[part.run_id]: part.weight for part in blend.runs if part.weight}
    return Ensemble(weights, members[blend.runs[blend.lead].run_id], blend.built_in_metric, blend.tuning, is_blend=True)


def submits(member: Member) -> bool:
    if "answers" in member.status:
        return member.status["answers"] is not None
    return member.status["state"] != "finished" or (member.run.folder / "submission.csv").is_file()


def is_screen(member: Member) -> bool:
    """Whether it has validated only some of its folds."""
    return len(validated_rows(member)) < FULL * (member.run.split.folds >= 0).sum()


def _is_practice(member: Member) -> bool:
    return Path(member.run.config.data or "").name == PRACTICE_DATA


def _recency(member: Member) -> tuple[float, bool, tuple[float, int, str]]:
    """Early runs did not note when they were worked on."""
    return member.status.get("worked", 0), not member.status.get("carried"), age_of(member.run)


def _fits_the_sample(member: Member, targets: list[str]) -> bool:
    if member.status.get("answers") and not member.request.sample:  # its sample was tried before training
        return True
    with contextlib.suppress(UserError):  # predicting will say what is wrong
        sample = Sample.read(member.sample_path)
        return sample is None or not member.mismatch(sample, targets)
    return True


def _same_test(member: Member, other: Member) -> bool:
    """A cleaned or shrunk copy of the data lies elsewhere, and answers the same sample."""
    own, wanted = (one.status.get("answers") or {} for one in (member, other))
    if any(own.get(part) and own[part] == wanted.get(part) for part in ("sample", "images")):
        return True
    try:
        return member.run.config.data == other.run.config.data or member.config.data == other.config.data
    except UserError:  # its data is not attached
        return False


def _can_predict(member: Member) -> bool:
    try:
        return not member.is_added or member.kept_predictions(member) is not None
    except UserError:  # there is no test data for any run, and predicting will say so
        return True


def _best_run(candidates: Candidates) -> Member:
    """By the latest run's metric. A run that had another is scored again, from what its validation kept."""
    latest = candidates.members[0]
    alike = [member for member in candidates.members if metric_of(member.run) == metric_of(latest.run)]
    finalists, metric = alike, None
    if len(alike) < len(candidates.members):
        metric = latest.fitted["metric"]  # a recipe's own metric cannot score another run, so this built-in one does
        finalists = [_winner(alike, None), *(member for member in candidates.members if member not in alike)]
    best = _winner(finalists, metric)
    if not is_screen(best):
        candidates.prefer(lambda member: not is_screen(member), "only some folds, and not clearly better")
    return best


def _winner(members: list[Member], metric: str | None) -> Member:
    """Full runs are ranked among themselves, on all their rows. A screen must beat their best by more than luck."""
    screens = [member for member in members if is_screen(member)]
    full = [member for member in members if member not in screens]
    if not (screens and full):
        return _first(members, metric)
    best, screen = _first(full, metric), _first(screens, metric)
    return screen if _lead(screen, best, metric) > 0 else best


def _first(members: list[Member], metric: str | None) -> Member:
    ranking = Ranking(members, metric)
    best = max(ranking.scores, key=ranking.merit)
    # Runs that have few rows in common, such as those of two seeds, have only their own scores to go by.
    apart = [member for member in ranking.unlike if metric_of(member.run) == metric_of(best.run)]
    return max([best, *apart], key=lambda member: member.merit)


def _lead(one: Member, other: Member, metric: str | None) -> float:
    """How much better `one` is. A screen's lead over a full run is less its uncertainty. NaN if that is not known."""
    ranking = Ranking([other, one], metric)
    needs_margin = is_screen(one) and not is_screen(other)
    if one not in ranking.scores:
        alike = metric_of(one.run) == metric_of(other.run) and metric in (None, one.status["metric"])
        return one.merit - other.merit if alike and not needs_margin else math.nan
    lead = ranking.merit(one) - ranking.merit(other)
    return lead - ranking.uncertainty(one, other) if needs_margin else lead


def _is_usable(blend: SavedBlend, eligible: dict[str, Member], latest: Member) -> bool:
    """Its runs must be as they were, and the user must not have turned to another metric since."""
    for part in blend.needed():
        if part.run_id not in eligible or eligible[part.run_id].status["step"] != part.step:
            return False
    metric = latest.status.get("metric")
    was_at_hand = latest.run_id in blend.known and blend.metrics.get(latest.run_id) in (None, metric)
    return was_at_hand or metric in (None, blend.metric)


def _lead_of_blend(blend: SavedBlend, eligible: dict[str, Member], best: Member) -> float:
    """Over the best run: its lead over one of its own runs, and that run's lead over the best."""
    parts = [
        part for part in blend.runs if part.run_id in eligible and eligible[part.run_id].status["step"] == part.step
    ]
    # The blend's score is of the rows that all its runs share, so it is as unsure as that of a screen among them.
    part = max(parts, key=lambda part: (eligible[part.run_id] is best, is_screen(eligible[part.run_id]), part.weight))
    member = eligible[part.run_id]
    is_runs_metric = member.status.get("metric") == blend.metric
    higher = member.higher_is_better if is_runs_metric else blend.metric not in metric_names.LOWER_IS_BETTER
    lead = blend.score - part.score if higher else part.score - blend.score
    if member is not best and best.status.get("score") is not None:
        lead += _lead(
            member, best, None if metric_of(member.run) == metric_of(best.run) and is_runs_metric else blend.metric
        )
        if math.isnan(lead) and is_screen(member) and not is_screen(best):
            return -math.inf
    return 0.0 if math.isnan(lead) else lead  # where nothing tells, the blend is what the user asked for
