"""From the members' raw test predictions to a blend's submission."""

from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.feed.dataset import Dataset
from kitlib.tasks.formulas import warn_of_formulas
from kitlib.training.blending.evidence import resized
from kitlib.training.blending.fitting import weighted
from kitlib.training.blending.member import Member
from kitlib.training.blending.saved import Saved
from kitlib.training.predicting.raw import Raw
from kitlib.training.predicting.submitting import Submitting

NUMBERS = 2**22  # that are blended at a time


def submit(
    saved: Saved, lead: Member, weights: dict[Member, float], raws: dict[Member, Raw], test: Dataset, out: Path
) -> None:
    """`test` is the test data as `lead` reads it."""
    ids = test.ids.drop_duplicates()
    shares = [weight / sum(weights.values()) for weight in weights.values()]
    places = {member: _places(member, raws[member], ids) for member in weights}
    submitting, first = Submitting(lead.task(saved.built_in_metric), test), next(iter(weights))
    task, masks = submitting.task, raws[first].masks
    tuner, tables = task.tuner() if saved.tuning else None, []
    step = max(NUMBERS // task.width, 1) if masks is None else 1
    for start in range(0, len(ids), step):
        rows = {member: own[start : start + step] for member, own in places.items()}
        predictions, sizes = [one.as_of(lead, raws[one].take(rows[one])) for one in weights], None
        if masks is not None:
            largest = max(own.shape[2:] for own in predictions)
            predictions = [resized(own, largest) for own in predictions]
            sizes = masks[raws[first].groups[rows[first]], -2:].tolist()
        mean = weighted(shares, predictions)
        tables.append(task.table(tuner.apply(mean, saved.tuning) if tuner else mean, sizes))
    table = pd.concat(tables, ignore_index=True)
    table.insert(0, ids.name, ids.to_numpy(), allow_duplicates=True)
    submitting.write(table, out)
    warn_of_formulas(lead.schema, [test.ids], out.name)


def _places(member: Member, raw: Raw, ids: pd.Series) -> np.ndarray:
    places = pd.Index(raw.ids).get_indexer(pd.Index(ids))
    if (places < 0).any():
        raise UserError(
            f"The run {member.name!r} has no prediction for {(places < 0).sum():,} of the {len(ids):,} test ids "
            f"(first: {brief(ids.iloc[places.argmin()])}).\nBlend only runs whose recipes list the same test rows."
        )
    return places
