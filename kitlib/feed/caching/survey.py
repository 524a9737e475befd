"""A look at a few rows from all over the data, which settles the form of them all."""

import contextlib
import dataclasses
import statistics
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kitlib.base import report, threads
from kitlib.base.errors import UserError
from kitlib.feed.caching import description
from kitlib.feed.caching.budget import Probe
from kitlib.feed.caching.shrink import Shrinker
from kitlib.feed.dataset import FIRST_RULES
from kitlib.feed.form import PHOTOGRAPHS, UNSETTLED, Form
from kitlib.pictures.disk import spread

PROBES = 32
MOST_CHOSEN_SLICES = 32  # where depths differ. A model's memory grows with the slices, so more must be asked for


class Survey(NamedTuple):
    form: Form | None  # None under the first rules
    probes: dict[int, Probe]  # by row, as they were found, so that none is decoded twice


def survey(shrinker: Shrinker, folders: Sequence[Path], workers: int, slices: int | None = None) -> Survey:
    """folders: a cache of this data in one of them knows the answer. slices: the depth that stacks are brought to."""
    if shrinker.data.schema.rules == FIRST_RULES:
        return Survey(None, {})
    for cache in description.matching(shrinker, folders):
        if cache.form and not cache.form.slices:  # a depth may have been asked for, and so says nothing of the data
            return Survey(cache.form, {})
    probes = _probes(dataclasses.replace(shrinker, form=UNSETTLED), workers)
    forms = {row: Form.of(probe.example.pixels) for row, probe in probes.items()}
    form = _agreed(list(forms.values()), slices, shrinker.data.source.loads)
    fitting = {row: probe for row, probe in probes.items() if form.admits(forms[row])}
    if fitting:
        form = dataclasses.replace(form, like=shrinker.data.source.name(min(fitting)))
    return Survey(form, fitting)


def _probes(shrinker: Shrinker, workers: int) -> dict[int, Probe]:
    rows, decoding = spread(len(shrinker.data), PROBES), threading.Semaphore(workers)

    def probe(at: int) -> Probe | None:
        with contextlib.suppress(UserError):  # whoever needs that row will report it
            payload = shrinker.fetch(rows[at])
            with decoding:
                return Probe.of(*shrinker.as_found(rows[at], payload), payload)
        return None

    results = threads.overlapped(probe, len(rows), workers + threads.READERS)
    return {row: result for row, result in zip(rows, results, strict=True) if result is not None}


def _agreed(forms: list[Form], slices: int | None, loaded: bool) -> Form:
    """What most rows are. Picture files of several depths share no scale, so there one photograph decides for all."""
    if not forms:
        return PHOTOGRAPHS
    kinds = [Form(form.model_channels, form.slices and 1, form.deep) for form in forms]
    commonest = statistics.mode(kinds)
    if commonest.plain and PHOTOGRAPHS in kinds and not loaded:
        return PHOTOGRAPHS
    alike = [form for form, kind in zip(forms, kinds, strict=True) if kind == commonest]
    depths = sorted({form.slices for form in alike if form.slices})
    if len(depths) > 1 and not slices:
        slices = min(depths[-1], MOST_CHOSEN_SLICES)
        report.say(
            f"The stacks that were looked at have {depths[0]} to {depths[-1]} slices. {slices} evenly spaced ones are "
            "taken from each, with repeats where it has fewer. Set `slices` for another number."
        )
    return Form(max(form.channels for form in alike), (slices or depths[0]) if depths else None, commonest.deep)
