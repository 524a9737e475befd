"""What a blend is fitted on: the rows that all its runs have validated, with each run's predictions and the truth."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from kitlib.base.checks import pair
from kitlib.base.errors import UserError
from kitlib.base.report import say, warn
from kitlib.config import changed
from kitlib.data import label_sets
from kitlib.data.tables import listed
from kitlib.inference.ensemble import resized
from kitlib.inference.member import Member, unlike
from kitlib.tasks import metrics
from kitlib.tasks.task import Task

FEWEST_ROWS = 5
MOST_NUMBERS, MOST_PIXELS = 2**25, 2**26  # of one run's predictions; beyond them a sample of the rows is taken
MASK_SIDE = 128  # before rows are left out, masks are thinned down to about this
BLOCK = 64  # masks that are scored at a time


@dataclasses.dataclass
class Evidence:
    task: Task
    predictions: list[np.ndarray]  # of each run
    targets: np.ndarray
    units: np.ndarray  # rows of one unit are fitted on together or not at all; the numbers are in random order
    averaged: np.ndarray | None  # masks whose scores count as one; other predictions are averaged already
    scoring: Callable[[np.ndarray], Task]  # the task that scores these rows

    def score(self, predictions: np.ndarray, rows: np.ndarray) -> float:
        """`predictions` are those of these rows."""
        if predictions.ndim == 2:
            return self.scoring(rows).score(self.task.records_of(predictions.astype(np.float64)), self.targets[rows])
        records = []
        for start in range(0, len(rows), BLOCK):
            block, outputs = rows[start : start + BLOCK], torch.tensor(predictions[start : start + BLOCK])
            records.append(
                self.scoring(block).record(self.task.outputs_for(outputs), torch.tensor(self.targets[block]))
            )
        return self.task.score(torch.cat(records).numpy(), None, None if self.averaged is None else self.averaged[rows])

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


def gather(members: list[Member], lead: Member, task: Task) -> Evidence:
    for member in members:
        if member.run.config.average_by != lead.run.config.average_by:
            raise unlike(member, lead, "they differ in `average_by`")
    places = _common_rows(members, lead)
    units = _units(members, places)
    chosen = _within_limit(units, lead, task)
    places, units = {member: rows[chosen] for member, rows in places.items()}, units[chosen]
    found = {member: _validated(member, places[member]) for member in members}
    targets, rows = found[lead][1], lead.truth.rows[places[lead]]
    predictions = [member.as_of(lead, found[member][0]) for member in members]
    if lead.schema.kind.masks:
        predictions = [resized(masks, targets.shape[2:]) for masks in predictions]
    for member, own in zip(members, predictions, strict=True):
        if own.shape != found[lead][0].shape:
            raise unlike(member, lead, f"it has {own.shape[1]} predictions an image, not {found[lead][0].shape[1]}")
        if not np.isfinite(own).all():
            raise UserError(f"The run {member.name!r} has predictions that are NaN.\nLeave it out of `runs`.")
        if member is not lead and not lead.schema.kind.masks:
            _compare_targets(member, found[member][1], lead, targets)

    averaged = None if lead.truth.averaged is None else lead.truth.averaged[places[lead]]
    if averaged is not None and not lead.schema.kind.masks:
        _, firsts, groups = np.unique(averaged, return_index=True, return_inverse=True)
        predictions = [metrics.pool_mean(own, groups) for own in predictions]
        targets, rows, units, averaged = task.pool_targets(targets, groups), rows[firsts], units[firsts], None

    def scoring(scored: np.ndarray) -> Task:
        return task.scoring(lambda: lead.experiment.typed_table.iloc[rows[scored]])

    return Evidence(task, predictions, targets, units, averaged, scoring)


def _common_rows(members: list[Member], lead: Member) -> dict[Member, np.ndarray]:
    """Where each of the rows that all have validated is among a member's."""
    places = np.stack([member.truth.keys.get_indexer(lead.truth.keys) for member in members])
    places = places[:, (places >= 0).all(axis=0)]
    common, names = dict(zip(members, places, strict=True)), [member.name for member in members]
    same_folds = "Train them on the same data with the same `folds` and `fold_seed`."
    if places.shape[1] < FEWEST_ROWS:
        raise UserError(
            f"Only {places.shape[1]} rows were validated by each of {listed(names)}, too few to fit a blend on.\n"
            f"{same_folds} Or give the weights yourself: kit.predict({dict.fromkeys(names, 1)})."
        )

    def split(member: Member) -> list[int]:
        return pd.factorize(member.truth.folds[common[member]])[0].tolist()

    odd = [one.name for one in members if len(one.truth.ids) != len(lead.truth.ids) or split(one) != split(lead)]
    if odd or places.shape[1] < len(lead.truth.ids):
        warn(
            f"The folds of {listed(odd or [name for name in names if name != lead.name])} differ from those of "
            f"{lead.name!r}. The blend uses the {places.shape[1]:,} rows that all have validated, and its score is "
            f"less sure.\n{same_folds}"
        )
    return common


def _units(members: list[Member], places: dict[Member, np.ndarray]) -> np.ndarray:
    """Rows that any of the runs keeps together stay together."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows = np.arange(len(places[members[0]]))
    links = [rows]  # from each row to the first of its group
    for member in members:
        for groups in (member.truth.together, member.truth.averaged):
            if groups is not None:
                _, firsts, numbers = np.unique(groups[places[member]], return_index=True, return_inverse=True)
                links.append(firsts[numbers])
    graph = coo_array((np.ones(len(links) * len(rows)), (np.tile(rows, len(links)), np.concatenate(links))))
    graph.resize((len(rows), len(rows)))
    count, units = connected_components(graph, directed=False)
    if count < 2:
        raise UserError("The validation rows are all of one group, so none can be held out.\nTrain more folds.")
    return np.random.default_rng(0).permutation(count)[units]


def _within_limit(units: np.ndarray, lead: Member, task: Task) -> np.ndarray:
    most = MOST_NUMBERS // task.width
    if lead.schema.kind.masks:
        size = pair(lead.run.config.size)
        most = MOST_PIXELS * _stride(size) ** 2 // (task.width * math.prod(size))
    if len(units) <= most:
        return np.arange(len(units))
    say(f"The predictions are large, so the blend is fitted and scored on {most:,} of the {len(units):,} rows.")
    return np.sort(np.random.default_rng(0).choice(len(units), most, replace=False))


def _stride(size: tuple[int, ...]) -> int:
    return max(round(math.sqrt(math.prod(size)) / MASK_SIDE), 1)


def _validated(member: Member, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The predictions and the targets. Where a record keeps less than a prediction, the folds' models make it again."""
    known = member.truth.targets
    targets = None if known is None else label_sets.take(known, places)[:]
    predictions = member.task().predictions_of(member.records()[places])
    if predictions is not None and targets is not None:
        return predictions, targets
    config, folds, batches = changed(member.config, tta=1), member.truth.folds[places], []
    say(f"The run {member.name!r} predicts {len(places):,} validation images again.")
    for fold in np.unique(folds).tolist():
        models = member.models(member.experiment.data, config, [fold])
        for batch in models.validation_batches(member.truth.rows[places[folds == fold]]):
            needed = math.ceil(math.sqrt(len(places) * batch[0][0].size / MOST_PIXELS))
            step = min(needed, _stride(batch[0].shape[2:]))
            batches.append([part[..., ::step, ::step].copy() if part.ndim == 4 else part for part in batch])
    back = np.argsort(np.argsort(folds, kind="stable"))
    made, seen = (np.concatenate(parts)[back] for parts in zip(*batches, strict=True))
    return made, seen if targets is None else targets


def _compare_targets(member: Member, targets: np.ndarray, lead: Member, leading: np.ndarray) -> None:
    own, wanted = member.as_of(lead, member.task().ideal(targets)), lead.task().ideal(leading)
    differing = (np.abs(own - wanted) > 1e-3 * (1 + np.abs(wanted))).any(axis=1).sum()
    if differing and member.schema.targets != lead.schema.targets:
        raise unlike(member, lead, f"it predicts {listed(member.schema.targets)}, not {listed(lead.schema.targets)}")
    if differing:
        warn(f"{member.name!r} has other targets than {lead.name!r} in {differing:,} rows. The latter's count.")
