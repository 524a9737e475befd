"""A blend: its weights and decisions, what they score on rows that they were not fitted on, and its file."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from kitlib import metric_names
from kitlib.base import machine, threads
from kitlib.base.checks import pair
from kitlib.base.errors import UserError
from kitlib.base.files import read_json, write_json, write_whole
from kitlib.base.report import say
from kitlib.data import labels as label_sets
from kitlib.host.local import Host
from kitlib.inference import models
from kitlib.inference.ensemble import Ensemble, resized, weighted_mean
from kitlib.inference.member import Member, lead_of, units_of
from kitlib.runs.store import runs_folder
from kitlib.tasks import kinds, metrics
from kitlib.tasks.task import Task
from kitlib.tasks.thresholds import Tuning, tuner_for

VERSION, FILE = 1, "blend.json"
PARTS = 5  # of the rows, each of which is scored by a blend that was fitted on the others
LEAST_WEIGHT = 0.01  # a run with less is not worth its time at inference
MOST_NUMBERS = 2**26  # of one run's predictions; beyond them a sample of the rows is taken
MASK_SIDE = 128  # masks are thinned down to about this


class BlendedRun(NamedTuple):
    name: str
    folder: str  # where the run was; later it is known by its id
    run_id: str
    step: int
    weight: float
    score: float


@dataclasses.dataclass(frozen=True)
class SavedBlend:
    runs: list[BlendedRun]
    lead: int  # the run whose task the blend has
    metric: str
    built_in_metric: str  # it decides the form of the answers, also where the recipe's metric scores them
    score: float
    untuned: float
    rows: int
    tuning: Tuning
    known: dict[str, str | int | None]  # the metric of each run that was at hand, by its id; in 0.2.0 its step
    made: float  # seconds since 1970

    def needed(self) -> list[BlendedRun]:
        """The runs without which it cannot be applied."""
        return [part for at, part in enumerate(self.runs) if part.weight or at == self.lead]

    def ensemble(self, members: dict[str, Member]) -> Ensemble:
        """`members` has the needed runs, by their ids."""
        weights = {members[part.run_id]: part.weight for part in self.runs if part.weight}
        return Ensemble(weights, members[self.runs[self.lead].run_id], self.built_in_metric, self.tuning)

    def describe(self, path: Path) -> str:
        shares = ", ".join(f"{part.weight:.3f} of {part.name!r}" for part in self.runs if part.weight)
        return f"the blend in {path.name} ({shares}), with {self.metric} {self.score:.4f}"

    def write(self, path: Path) -> None:
        write_json(path, vars(self) | {"runs": [part._asdict() for part in self.runs]}, VERSION)

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path, VERSION)
        try:
            return cls(runs=[BlendedRun(**part) for part in content.pop("runs")], **content)
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is not a saved blend ({error}).\nMake it again with kit.blend.") from error


def found_blends(host: Host) -> dict[Path, SavedBlend]:
    """The latest file of each name, the latest last: beside the runs here, or at the top of an attached output."""
    tops = [run.folder.parents[len(run.place.parts) - 1] if run.place.parts else run.folder for run in host.runs()]
    blends = {path: SavedBlend.read(path) for top in [*tops, runs_folder(host)] for path in top.glob(f"*{FILE}")}
    by_age = sorted(blends, key=lambda path: blends[path].made)
    latest = {path.name: path for path in by_age}
    return {path: blends[path] for path in by_age if latest[path.name] == path}


def carry_blends(host: Host) -> None:
    """This version will hide the one that they come from."""
    if host.output and not host.scoring:
        for path in found_blends(host):
            write_whole(host.output / path.name, path.read_bytes())


class Evidence:
    """The rows that all the runs have validated, with each run's predictions and the lead's truth."""

    def __init__(self, members: list[Member], lead: Member, task: Task) -> None:
        self.lead, self.task, masks = lead, task, lead.schema.kind.masks
        found = np.stack([member.truth.keys.get_indexer(lead.truth.keys) for member in members])
        found = found[:, (found >= 0).all(axis=0)]
        pixels = math.prod(pair(lead.run.config.size)) / _stride(lead) ** 2 if masks else 1
        most = int(MOST_NUMBERS / (task.width * pixels))
        found = found[:, np.sort(np.random.default_rng(0).permutation(found.shape[1])[:most])]
        places = dict(zip(members, found, strict=True))
        if found.shape[1] < PARTS or not units_of(places).any():
            raise UserError(
                f"The runs share {found.shape[1]} validation rows, in too few groups to fit a blend on.\nTrain them on "
                'the same data and folds, or give the weights yourself, as in kit.predict({"a": 0.7, "b": 0.3}).'
            )
        self.units, self.rows = units_of(places), lead.truth.rows[places[lead]]
        validated = {member: _validated(member, places[member]) for member in members}
        self.targets = validated[lead][1]
        self.predictions = [member.as_of(lead, values) for member, (values, _) in validated.items()]
        if masks:
            self.predictions = [resized(values, self.targets.shape[2:]) for values in self.predictions]
        elif lead.truth.averaged is not None:  # rows that are scored as one become one
            _, firsts, groups = np.unique(lead.truth.averaged[places[lead]], return_index=True, return_inverse=True)
            self.predictions = [metrics.pool_mean(values, groups) for values in self.predictions]
            self.targets = task.pool_targets(self.targets, groups)
            self.rows, self.units = self.rows[firsts], self.units[firsts]

    def score(self, values: np.ndarray) -> float:
        task = self.task.scoring(lambda: self.lead.experiment.typed_table.iloc[self.rows])
        if values.ndim == 2:
            return task.score(task.records_of(values.astype(np.float64)), self.targets)
        return task.score(task.record(task.outputs_for(torch.tensor(values)), torch.tensor(self.targets)).numpy(), None)

    def weights(self, rows: np.ndarray) -> list[float]:
        """By least squares: at least 0, and summing to 1. Equal ones where predictions are unlike the targets."""
        from scipy.optimize import nnls

        count, ideal = len(self.predictions), self.task.ideal(self.targets[rows])
        if ideal.shape[1:] != self.predictions[0].shape[1:]:
            return [1 / count] * count
        errors = np.stack([np.nan_to_num(values[rows] - ideal).ravel() for values in self.predictions])
        products = (errors @ errors.T).astype(np.float64)
        # A slight ridge lets runs that are alike share their weight.
        products = products / max(products.diagonal().min(), 1e-6 * products.max(), 1e-30) + 1e-4 * np.eye(count)
        # Least w'Pw with sum(w) = 1 is, up to its scale, least w'Pw + (sum(w) - 1)^2.
        weights = nnls(np.vstack([np.linalg.cholesky(products).T, np.ones(count)]), np.append(np.zeros(count), 1))[0]
        weights[weights < min(LEAST_WEIGHT * weights.sum(), weights.max())] = 0
        return (weights / weights.sum()).tolist()


def _stride(member: Member) -> int:
    return max(round(math.sqrt(math.prod(pair(member.run.config.size))) / MASK_SIDE), 1)


def _validated(member: Member, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The predictions and the targets. Where a record keeps less than a prediction, the folds' models make it again."""
    truth = member.truth
    targets = None if truth.targets is None else label_sets.take(truth.targets, places)[:]
    values = member.task(kind=truth.kind).predictions_of(member.records[places])
    if values is not None and targets is not None:
        return values, targets
    say(f"The run {member.name!r} predicts {len(places):,} validation images again.")
    folds, made, masks = truth.folds[places], [], []
    thinned = (..., slice(None, None, _stride(member)), slice(None, None, _stride(member)))
    for fold in np.unique(folds).tolist():
        loaded, rows = member.models([fold]).use(member.experiment.data), truth.rows[places[folds == fold]]
        for batch in np.array_split(rows, math.ceil(len(rows) / loaded.config.batch_size)):
            with threads.pool(1 if loaded.config.workers == 0 else machine.cores()) as pool:
                images = [each[0] for each in pool.map(models.decode, [[loaded]] * len(batch), batch.tolist())]
            for image in images:
                if isinstance(image, Exception):
                    raise image
            values = loaded.predict_batch(batch, images, 1, 1)
            made.append(values if targets is not None else values[thinned].copy())
            if targets is None:
                planes = loaded.on_whole_image(torch.from_numpy(np.stack([image.masks for image in images])), images)
                masks.append(planes[thinned].round().byte().numpy().copy())
    back = np.argsort(np.argsort(folds, kind="stable"))
    return np.concatenate(made)[back], np.concatenate(masks)[back] if targets is None else targets


def fit(members: list[Member], metric: str | None, tune: bool) -> SavedBlend:
    """Each part of the rows is predicted by a blend fitted on the other parts. The final one is fitted on all."""
    lead = lead_of(members)
    is_own = lead.truth.kind is None or (lead.truth.own_metric and metric is None)
    if metric:
        kinds.require_order(lead.schema, metric_names.choose(str(lead.schema.task), metric))
    task = lead.task(metric, None if is_own else "whole")
    task = task.without_recipe() or task
    tuner = tuner_for(task) if tune and not is_own else None  # a recipe's own metric makes its own decisions
    evidence = Evidence(members, lead, task)
    every, each = np.arange(len(evidence.units)), evidence.predictions

    def fitted_on(rows: np.ndarray) -> tuple[list[float], Tuning]:
        weights = evidence.weights(rows)
        return weights, tuner.fit(weighted_mean(weights, each)[rows], evidence.targets[rows]) if tuner else {}

    parts = np.unique(evidence.units, return_inverse=True)[1] % PARTS
    plain, decided = np.empty_like(each[0]), np.empty_like(each[0])
    for part in np.unique(parts):
        held_out = parts == part
        weights, tuning = fitted_on(every[~held_out])
        plain[held_out] = weighted_mean(weights, [values[held_out] for values in each])
        decided[held_out] = tuner.apply(plain[held_out], tuning) if tuner else plain[held_out]
    score, untuned, *scores = map(evidence.score, (decided, plain, *each))
    if np.isnan([score, *scores]).any():
        raise UserError(f"{task.metric_name} is undefined on the rows that the runs share.\nTrain more folds.")
    weights, tuning = fitted_on(every)

    sign = 1 if task.higher_is_better else -1
    best = int(np.argmax(sign * np.array(scores)))
    if sign * score <= sign * scores[best] and (len(members) > 1 or tuning):
        say(f"The blend's {score:.4f} does not beat {members[best].name!r}, so it becomes that run alone.")
        weights, tuning = [float(at == best) for at in range(len(members))], {}
        score = untuned = scores[best]
    runs = [
        BlendedRun(member.name, str(member.run.folder.absolute()), member.run_id, member.status["step"], weight, own)
        for member, weight, own in zip(members, weights, scores, strict=True)
    ]
    names = task.metric_name, task.fitted["metric"]
    return SavedBlend(runs, members.index(lead), *names, score, untuned, len(every), tuning, known={}, made=0.0)
