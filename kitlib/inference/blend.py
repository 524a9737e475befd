"""A blend: its weights and decisions, what they score on rows that they were not fitted on, and its file."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from kitlib import metric_names
from kitlib.base.checks import pair
from kitlib.base.errors import UserError
from kitlib.base.files import read_json, write_json, write_whole
from kitlib.base.report import say, warn
from kitlib.data.labels import take
from kitlib.data.tables import listed
from kitlib.host.local import Host
from kitlib.inference.ensemble import resized, weighted_mean
from kitlib.inference.member import Member, units_of, unlike
from kitlib.inference.models import Feed
from kitlib.runs.store import runs_folder
from kitlib.tasks import kinds, metrics
from kitlib.tasks.task import Task
from kitlib.tasks.thresholds import Tuner, Tuning, tuner_for

VERSION, FILE = 1, "blend.json"
FEWEST_ROWS = 5
PARTS = 5  # of the rows, each of which is scored by a blend that was fitted on the others
LEAST_WEIGHT = 0.01  # a run with less is not worth its time at inference
MOST_NUMBERS, MOST_PIXELS = 2**25, 2**26  # of one run's predictions; beyond them a sample of the rows is taken
MASK_SIDE = 128  # before rows are left out, masks are thinned down to about this
MASK_BLOCK = 64  # masks that are scored at a time
SEARCH_WIDTH, SEARCH_NUMBERS, TRIES_A_RUN = 30, 200_000, 12  # the metric itself is searched only where that is quick


# The file


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    folder: str  # where the run was; later it is known by its id
    run_id: str
    step: int
    weight: float
    score: float


@dataclasses.dataclass(frozen=True)
class SavedBlend:
    runs: list[Part]
    lead: int  # the run whose task the blend has
    metric: str
    built_in_metric: str  # it decides the form of the answers, also where the recipe's metric scores them
    score: float
    untuned: float
    rows: int
    tuning: Tuning
    # Of each run that was at hand, by its id: the step, and the metric that the run had then.
    known: dict[str, int] = dataclasses.field(default_factory=dict)
    metrics: dict[str, str | None] = dataclasses.field(default_factory=dict)
    made: float = 0.0  # seconds since 1970

    def needed(self) -> list[Part]:
        """The runs without which it cannot be applied."""
        return [part for at, part in enumerate(self.runs) if part.weight or at == self.lead]

    def describe(self, path: Path) -> str:
        shares = ", ".join(f"{part.weight:.3f} of {part.name!r}" for part in self.runs if part.weight)
        return f"the blend in {path.name} ({shares})"

    def write(self, path: Path) -> None:
        write_json(path, dataclasses.asdict(self, dict_factory=_without_nan), VERSION)

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path, VERSION)
        try:
            content["runs"] = [Part(**_with_nan(part)) for part in content["runs"]]
            saved = cls(**_with_nan(content))
            weights = [part.weight for part in saved.runs]
            if not (min(weights) >= 0 and 0 < sum(weights) < math.inf and 0 <= saved.lead < len(weights)):
                raise ValueError("its weights must be at least 0, and not all 0")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{path} is not a saved blend ({error}).\nMake it again with kit.blend.") from error
        return saved


def _without_nan(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has none, and a metric may be undefined."""
    return {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in fields}


def _with_nan(content: dict[str, Any]) -> dict[str, Any]:
    return {name: math.nan if value is None else value for name, value in content.items()}


def found_blends(host: Host) -> dict[Path, SavedBlend]:
    """The latest file of each name, the latest last: beside the runs here, or at the top of an attached output."""
    tops = [run.folder.parents[len(run.place.parts) - 1] if run.place.parts else run.folder for run in host.runs()]
    blends = {}
    for top in dict.fromkeys([*tops, runs_folder(host)]):
        for path in sorted(top.glob(f"*{FILE}")):
            try:
                blends[path] = SavedBlend.read(path)
            except UserError as error:
                warn(f"A blend is passed over: {error}")
    by_age = sorted(blends, key=lambda path: blends[path].made)
    latest = {path.name: path for path in by_age}
    return {path: blends[path] for path in by_age if latest[path.name] == path}


def carry_blends(host: Host) -> None:
    """This version will hide the one that they come from."""
    if host.output is None or host.scoring:
        return
    for path in found_blends(host):
        if not (host.output / path.name).exists():
            write_whole(host.output / path.name, path.read_bytes())
            say(f"Carried forward: {path.name}.")


# What a blend is fitted on


class Evidence:
    """The rows that all the runs have validated, with each run's predictions and the truth."""

    def __init__(self, members: list[Member], lead: Member, task: Task) -> None:
        self.lead, self.task, masks = lead, task, lead.schema.kind.masks
        places = _common_rows(members, lead)
        self.units = units_of(places)  # rows of one unit are fitted on together or not at all
        if not self.units.any():
            raise UserError("The validation rows are all of one group, so none can be held out.\nTrain more folds.")
        chosen = _within_limit(len(self.units), lead, task)
        places, self.units = {member: rows[chosen] for member, rows in places.items()}, self.units[chosen]
        found = {member: _validated(member, places[member]) for member in members}
        leading, self.targets = found[lead]
        self.rows = lead.truth.rows[places[lead]]  # of the lead's table
        self.predictions = []
        for member, (values, targets) in found.items():
            own = resized(member.as_of(lead, values), self.targets.shape[2:]) if masks else member.as_of(lead, values)
            if own.shape[1] != leading.shape[1]:
                raise unlike(member, lead, f"it has {own.shape[1]} predictions an image, not {leading.shape[1]}")
            if not np.isfinite(own).all():
                raise UserError(f"The run {member.name!r} has predictions that are NaN.\nLeave it out of `runs`.")
            if member.schema.targets != lead.schema.targets and not masks:
                _require_same_targets(member, targets, lead, self.targets)
            self.predictions.append(own)

        # Rows that are scored as one become one here. Masks stay apart, and their scores are averaged.
        self.averaged = None if lead.truth.averaged is None else lead.truth.averaged[places[lead]]
        if self.averaged is not None and not masks:
            _, firsts, groups = np.unique(self.averaged, return_index=True, return_inverse=True)
            self.predictions = [metrics.pool_mean(own, groups) for own in self.predictions]
            self.targets = task.pool_targets(self.targets, groups)
            self.rows, self.units, self.averaged = self.rows[firsts], self.units[firsts], None

    def mean(self, weights: Sequence[float] | np.ndarray, rows: np.ndarray) -> np.ndarray:
        return weighted_mean(weights, [own[rows] for own in self.predictions])

    def score(self, values: np.ndarray, rows: np.ndarray) -> float:
        """`values` are predictions for these rows."""
        if values.ndim == 2:
            return self._scoring(rows).score(self.task.records_of(values.astype(np.float64)), self.targets[rows])
        records = []
        for start in range(0, len(rows), MASK_BLOCK):
            block = rows[start : start + MASK_BLOCK]
            outputs = self.task.outputs_for(torch.tensor(values[start : start + MASK_BLOCK]))
            records.append(self._scoring(block).record(outputs, torch.tensor(self.targets[block])))
        return self.task.score(torch.cat(records).numpy(), None, None if self.averaged is None else self.averaged[rows])

    def _scoring(self, rows: np.ndarray) -> Task:
        return self.task.scoring(lambda: self.lead.experiment.typed_table.iloc[self.rows[rows]])

    @cached_property
    def error_products(self) -> np.ndarray | None:
        """For each row and pair of runs, the product of their errors. None if predictions are unlike the targets."""
        products, step = [], max(2**20 // self.predictions[0][0].size, 1)
        for start in range(0, len(self.targets), step):
            ideal = self.task.ideal(self.targets[start : start + step])
            if ideal.shape[1:] != self.predictions[0].shape[1:]:
                return None
            errors = np.stack([own[start : start + step] - ideal for own in self.predictions], axis=1, dtype=np.float64)
            errors = np.nan_to_num(errors.reshape(*errors.shape[:2], -1))
            products.append(errors @ errors.transpose(0, 2, 1))
        return np.concatenate(products)


def _common_rows(members: list[Member], lead: Member) -> dict[Member, np.ndarray]:
    """Where each of the rows that all have validated is among a member's."""
    for member in members:
        if member.run.config.average_by != lead.run.config.average_by:
            raise unlike(member, lead, "they differ in `average_by`")
    places = np.stack([member.truth.keys.get_indexer(lead.truth.keys) for member in members])
    places = places[:, (places >= 0).all(axis=0)]
    if places.shape[1] < FEWEST_ROWS:
        names = [member.name for member in members]
        raise UserError(
            f"Only {places.shape[1]} rows were validated by each of {listed(names)}, too few to fit a blend on.\n"
            "Train them on the same data with the same `folds` and `fold_seed`. "
            f"Or give the weights yourself: kit.predict({dict.fromkeys(names, 1)})."
        )
    return dict(zip(members, places, strict=True))


def _within_limit(count: int, lead: Member, task: Task) -> np.ndarray:
    most = MOST_NUMBERS // task.width
    if lead.schema.kind.masks:
        size = pair(lead.run.config.size)
        most = MOST_PIXELS * _stride(size) ** 2 // (task.width * math.prod(size))
    if count <= most:
        return np.arange(count)
    say(f"The predictions are large, so the blend is fitted and scored on {most:,} of the {count:,} rows.")
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def _stride(size: tuple[int, ...]) -> int:
    return max(round(math.sqrt(math.prod(size)) / MASK_SIDE), 1)


def _validated(member: Member, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The predictions and the targets. Where a record keeps less than a prediction, the folds' models make it again."""
    truth = member.truth
    targets = None if truth.targets is None else take(truth.targets, places)[:]
    values = member.task().predictions_of(member.records()[places])
    if values is not None and targets is not None:
        return values, targets
    say(f"The run {member.name!r} predicts {len(places):,} validation images again.")
    data, folds, made, true_masks = member.experiment.data, truth.folds[places], [], []
    for fold in np.unique(folds).tolist():
        feed = Feed(member.models([fold]), data, np.arange(len(data)))
        for batch, masks in feed.validate(truth.rows[places[folds == fold]]):
            if masks is not None:
                needed = math.ceil(math.sqrt(len(places) * batch[0].size / MOST_PIXELS))
                step = min(needed, _stride(batch.shape[2:]))
                batch = batch[..., ::step, ::step].copy()
                true_masks.append(masks[..., ::step, ::step].copy())
            made.append(batch)
    back = np.argsort(np.argsort(folds, kind="stable"))
    return np.concatenate(made)[back], np.concatenate(true_masks)[back] if targets is None else targets


def _require_same_targets(member: Member, targets: np.ndarray, lead: Member, leading: np.ndarray) -> None:
    """A column of another name may hold the same labels."""
    own, wanted = member.as_of(lead, member.task().ideal(targets)), lead.task().ideal(leading)
    if (np.abs(own - wanted) > 1e-3 * (1 + np.abs(wanted))).any():
        raise unlike(member, lead, f"it predicts {listed(member.schema.targets)}, not {listed(lead.schema.targets)}")


# Fitting


class Scoring(NamedTuple):
    task: Task
    tuner: Tuner | None  # a recipe's own metric or answers make their own decisions
    sign: int  # 1 if higher is better, else -1


def fit(members: list[Member], lead: Member, metric: str | None, tune: bool) -> SavedBlend:
    """Each part of the rows is predicted by a blend fitted on the other parts. The final one is fitted on all."""
    task, tuner, sign = _scoring(members, lead, metric)
    tuner = tuner if tune else None
    evidence = Evidence(members, lead, task)
    every = np.arange(len(evidence.units))
    say(f"Fitting a blend for {task.metric_name} on {len(every):,} validation rows.")

    def fitted_on(rows: np.ndarray) -> tuple[list[float], Tuning]:
        weights = _weights(evidence, rows, sign)
        return weights, tuner.fit(evidence.mean(weights, rows), evidence.targets[rows]) if tuner else {}

    parts = np.unique(evidence.units, return_inverse=True)[1] % PARTS
    plain, decided = np.empty_like(evidence.predictions[0]), np.empty_like(evidence.predictions[0])
    for part in np.unique(parts):
        held_out = parts == part
        weights, tuning = fitted_on(every[~held_out])
        plain[held_out] = evidence.mean(weights, every[held_out])
        decided[held_out] = tuner.apply(plain[held_out], tuning) if tuner else plain[held_out]
    score, untuned, *scores = (evidence.score(values, every) for values in (decided, plain, *evidence.predictions))
    weights, tuning = fitted_on(every)

    merits = np.nan_to_num(sign * np.array(scores), nan=-np.inf)
    best = int(merits.argmax())
    if sign * score <= merits[best] and (len(members) > 1 or tuning):
        say(
            f"The blend's {task.metric_name} of {score:.4f} does not beat the {scores[best]:.4f} of "
            f"{members[best].name!r}, so it becomes that run alone."
        )
        weights, tuning = [float(at == best) for at in range(len(members))], {}
        score = untuned = scores[best]
    runs = [
        Part(member.name, str(member.run.folder.absolute()), member.run_id, member.status["step"], weight, own)
        for member, weight, own in zip(members, weights, scores, strict=True)
    ]
    names = task.metric_name, task.fitted["metric"]
    return SavedBlend(runs, members.index(lead), *names, score, untuned, len(every), tuning)


def _scoring(members: list[Member], lead: Member, metric: str | None) -> Scoring:
    """`metric` if it is given, else the recipe's own of `lead`, else the first that a run set and that suits `lead`."""
    if lead.truth.own_metric and metric is None:
        task = lead.own_task()
        return Scoring(task.without_recipe() or task, None, 1 if task.higher_is_better else -1)
    if lead.truth.own_metric and lead.truth.kind is None:
        raise UserError(f"Only the recipe of {lead.name!r} can score its predictions.\nLeave `metric` out.")
    kind = str(lead.schema.task)
    if metric:
        kinds.require_order(lead.schema, metric)
    named = filter(None, (member.run.config.metric for member in (lead, *members)))
    suiting = (name for name in named if metric_names.parse(name).family in metric_names.ALLOWED[kind])
    chosen = metric or next(suiting, None)
    task = lead.built_in_task(chosen and metric_names.choose(kind, chosen))
    return Scoring(task, tuner_for(task) if lead.truth.kind else None, 1 if task.higher_is_better else -1)


def _weights(evidence: Evidence, rows: np.ndarray, sign: int) -> list[float]:
    """Least squares, and from there a search for the metric, unless that counts decisions: its steps are noise."""
    task, count = evidence.task, len(evidence.predictions)
    if count == 1:
        return [1.0]
    products, shape = evidence.error_products, evidence.predictions[0].shape
    weights = np.full(count, 1 / count) if products is None else _least_squares(products[rows].mean(axis=0))
    counts_decisions = task.own_metric is None and (task.ranks or metric_names.on_labels(task.metric_name))
    if products is None or (len(shape) == 2 and shape[1] <= SEARCH_WIDTH and not counts_decisions):
        some = rows[np.argsort(evidence.units[rows], kind="stable")[: SEARCH_NUMBERS // shape[1]]]
        weights = _searched(evidence, np.sort(some), weights, sign)
    weights = np.where(weights < min(LEAST_WEIGHT, weights.max()), 0, weights)
    return (weights / weights.sum()).tolist()


def _least_squares(products: np.ndarray) -> np.ndarray:
    """Weights of at least 0 that sum to 1. A slight ridge lets runs that are alike share theirs."""
    from scipy.optimize import minimize

    count = len(products)
    products = products / max(products.diagonal().min(), 1e-6 * products.max(), 1e-30) + 1e-4 * np.eye(count)
    whole = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    start = np.eye(count)[products.diagonal().argmin()]
    options = {"method": "SLSQP", "bounds": [(0, 1)] * count, "constraints": whole, "tol": 1e-10}
    return minimize(
        lambda weights: (weights @ products @ weights, 2 * products @ weights), start, jac=True, **options
    ).x


def _searched(evidence: Evidence, rows: np.ndarray, start: np.ndarray, sign: int) -> np.ndarray:
    from scipy.optimize import minimize

    def shares(point: np.ndarray) -> np.ndarray:
        return (point.clip(min=0) + 1e-12) / (point.clip(min=0) + 1e-12).sum()

    def cost(point: np.ndarray) -> float:
        return -sign * evidence.score(evidence.mean(shares(point), rows), rows)

    before = cost(start)
    if np.isnan(before):  # as for auc without a positive row
        return start
    corners = np.vstack([start, (start + np.eye(len(start))) / 2])
    options = {"initial_simplex": corners, "maxfev": TRIES_A_RUN * len(start), "xatol": 0.01}
    found = minimize(cost, start, method="Nelder-Mead", options=options)
    return shares(found.x) if found.fun < before else start
