"""Which of the user's runs and blends makes the submission. kit.predict() and the top of the output both ask here."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

from kitlib import metric_names
from kitlib.base.errors import UserError
from kitlib.data.tables import Sample, listed
from kitlib.host.status import PRACTICE_DATA
from kitlib.inference.blend_file import SavedBlend
from kitlib.inference.compare import age_of, metric_of
from kitlib.inference.member import Ensemble, Member
from kitlib.tasks import kinds


class Candidates:
    """The runs that answer the question on which the user worked last, the latest first.

    Each rule only prefers: one that no run meets leaves out none, so there is always a run to choose.
    """

    def __init__(self, members: list[Member]) -> None:
        self.members = sorted(members, key=_recency, reverse=True)
        self.passed_over: dict[str, list[str]] = {}  # names, by the reason
        self.prefer(lambda member: not is_practice(member), "practice data")
        self.prefer(lambda member: member.run.has_trained(), "not trained")
        self._prefer_the_samples_target()
        latest = self.latest()
        self.prefer(lambda member: _same_test(member, latest), "other data")
        targets = set(latest.schema.targets)
        self.prefer(lambda member: set(member.schema.targets) == targets, "another target")

    def latest(self) -> Member:
        """Of those that make a submission, if any does: a run on other data may only have served for its weights."""
        return next(filter(submits, self.members), self.members[0])

    def prefer(self, suits: Callable[[Member], bool], otherwise: str) -> None:
        kept = list(filter(suits, self.members))
        if 0 < len(kept) < len(self.members):
            self.passed_over[otherwise] = [member.name for member in self.members if member not in kept]
            self.members = kept

    def _prefer_the_samples_target(self) -> None:
        targets = [name for member in self.members for name in member.schema.targets]
        if all(member.schema.targets == self.members[0].schema.targets for member in self.members):
            return

        def fits(member: Member) -> bool:
            if member.run.status.get("answers") and not member.request.sample:  # its sample was tried before training
                return True
            with contextlib.suppress(UserError):  # predicting will say what is wrong
                sample = Sample.read(member.sample_path)
                return sample is None or not member.mismatch(sample, targets)
            return True

        self.prefer(fits, "not the sample's target")

    def left_out(self) -> str:
        return "; ".join(f"{listed(map(repr, names))} ({reason})" for reason, names in self.passed_over.items())


@dataclasses.dataclass
class Choice:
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
    candidates.prefer(lambda member: member.run.state == "finished", "not finished")
    eligible = {member.run_id: member for member in candidates.members}
    candidates.prefer(lambda member: bool(member.run.folds_with("best.safetensors")), "no weights yet")
    candidates.prefer(submits, "made no submission")
    candidates.prefer(lambda member: member.run.status.get("score") is not None, "no score")
    latest = candidates.members[0]
    best = _best_run(candidates)

    choice = _choice_of_run(best, latest, len(candidates.members))
    winner: tuple[Path, SavedBlend] | None = None
    for path, blend in blends.items():
        if not (_is_usable(blend, eligible, latest) and _beats(blend, best)):
            continue
        if winner is None or not _is_worse(blend, winner[1], best):
            winner = path, blend
    if winner:
        path, blend = winner
        choice = ensemble_of(blend, eligible), f"{describe_blend(blend, path)}, with {blend.metric} {blend.score:.4f}"
    else:
        for path in blends:
            candidates.passed_over.setdefault("no better, or of other runs", []).append(path.name)
    return Choice(*choice, candidates.left_out())


def ensemble_of(blend: SavedBlend, members: dict[str, Member]) -> Ensemble:
    """`members` has the blend's runs, by their ids."""
    weights = {members[part.run_id]: part.weight for part in blend.runs if part.weight}
    return Ensemble(weights, members[blend.runs[blend.lead].run_id], blend.built_in_metric, blend.tuning, is_blend=True)


def describe_blend(blend: SavedBlend, path: Path) -> str:
    shares = ", ".join(f"{part.weight:.3f} of {part.name!r}" for part in blend.runs if part.weight)
    return f"the blend in {path.name} ({shares})"


def is_practice(member: Member) -> bool:
    return Path(member.run.config.data or "").name == PRACTICE_DATA


def _recency(member: Member) -> tuple[float, bool, tuple[float, int, str]]:
    """Early runs did not note when they were worked on."""
    status = member.run.status
    return status.get("worked", 0), not status.get("carried"), age_of(member.run)


def submits(member: Member) -> bool:
    status = member.run.status
    if "answers" in status:
        return status["answers"] is not None
    return status["state"] != "finished" or (member.run.folder / "submission.csv").is_file()


def _same_test(member: Member, other: Member) -> bool:
    """A cleaned or shrunk copy of the data lies elsewhere, and answers the same sample."""
    own, wanted = (one.run.status.get("answers") or {} for one in (member, other))
    for part in "sample", "images":
        if own.get(part) and own[part] == wanted.get(part):
            return True
    if member.run.config.data == other.run.config.data:
        return True
    try:
        return member.config.data == other.config.data
    except UserError:  # its data is not attached
        return False


def _best_run(candidates: Candidates) -> Member:
    """By the latest run's metric. A run that had another is scored again, from what its validation kept."""
    latest = candidates.members[0]
    if latest.run.status.get("score") is None:
        return latest
    alike = [member for member in candidates.members if metric_of(member.run) == metric_of(latest.run)]
    best = max(alike, key=lambda member: _merit(member.run.status["score"], _is_higher_better(member)))
    if len(alike) == len(candidates.members):
        return best
    metric = latest.fitted["metric"]  # a recipe's own metric cannot score another run, so this built-in one does
    rivals = [best, *(member for member in candidates.members if member not in alike)]
    scores = {member: _score(member, metric) for member in rivals}
    comparable = [member for member in rivals if not math.isnan(scores[member])]
    if best not in comparable:
        comparable = [best]
    candidates.prefer(lambda member: member in alike or member in comparable, "another metric")
    return max(comparable, key=lambda member: _merit(scores[member], metric not in metric_names.LOWER_IS_BETTER))


def _choice_of_run(best: Member, latest: Member, count: int) -> tuple[Ensemble, str]:
    status, metric = best.run.status, None
    whose = f"the {'practice ' if is_practice(best) else ''}run {best.name!r}"
    if status.get("score") is not None:
        whose += f", with {status['metric']} {status['score']:.4f}"
    if metric_of(best.run) != metric_of(latest.run) and best.fitted["metric"] != latest.fitted["metric"]:
        metric = latest.fitted["metric"]
    if count > 1:
        whose += f", the {'latest' if status.get('score') is None else 'best'} of {count} runs"
        whose += f" by {metric}" if metric else ""
    return Ensemble({best: 1.0}, best, metric), whose


def _score(member: Member, metric: str) -> float:
    """NaN if the run did not keep enough to tell."""
    status, known = member.run.status, member.stored_truth
    if status.get("score") is not None and metric_of(member.run) == (metric,):
        return status["score"]
    suits = metric_names.parse(metric).family in metric_names.ALLOWED[str(member.schema.task)]
    if not (suits and known and known.kind and known.targets is not None):
        return math.nan
    values = member.task().predictions_of(member.records())
    if values is None:
        return math.nan
    task = member.task(metric, kinds.BUILT_IN[member.schema.task])
    return task.score(task.records_of(values), known.targets, known.averaged)


def _is_higher_better(member: Member) -> bool:
    status = member.run.status
    return status.get("higher_is_better", status["metric"] not in metric_names.LOWER_IS_BETTER)


def _merit(score: float, higher_is_better: bool) -> float:
    return score if higher_is_better else -score


def _is_usable(blend: SavedBlend, eligible: dict[str, Member], latest: Member) -> bool:
    """Its runs must be as they were, and the user must not have turned to another metric since."""
    for part in blend.needed():
        if part.run_id not in eligible or eligible[part.run_id].run.status["step"] != part.step:
            return False
    return latest.run_id in blend.known or latest.run.status.get("metric") in (None, blend.metric)


def _beats(blend: SavedBlend, best: Member) -> bool:
    """Equal is enough: that is a blend which has become its best member, in the form of the blend's metric."""
    status, higher = best.run.status, _is_higher_better_for(blend, best)
    on_same_rows = [part.score for part in blend.runs if (part.run_id, part.step) == (best.run_id, status["step"])]
    if on_same_rows:
        score = on_same_rows[0]
    elif status.get("score") is not None and status["metric"] == blend.metric:
        score = status["score"]
    else:
        score = _score(best, blend.metric)
    return math.isnan(score) or _merit(blend.score, higher) >= _merit(score, higher)


def _is_worse(blend: SavedBlend, earlier: SavedBlend, best: Member) -> bool:
    """Of two blends for different metrics the later one counts."""
    if blend.metric != earlier.metric:
        return False
    higher = _is_higher_better_for(blend, best)
    return _merit(blend.score, higher) < _merit(earlier.score, higher)


def _is_higher_better_for(blend: SavedBlend, best: Member) -> bool:
    """Only a run knows the direction of a recipe's own metric."""
    if best.run.status.get("metric") == blend.metric:
        return _is_higher_better(best)
    return blend.metric not in metric_names.LOWER_IS_BETTER
