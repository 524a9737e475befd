"""A look at a few rows from all over the data, which settles the form of them all."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kitlib.base import report
from kitlib.feed.caching import description
from kitlib.feed.caching.budget import Probe
from kitlib.feed.caching.decoding import Decoder
from kitlib.feed.caching.shrink import Shrinker
from kitlib.feed.dataset import FIRST_RULES
from kitlib.feed.form import PHOTOGRAPHS, UNSETTLED, Form
from kitlib.feed.levels import WHITES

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
    # Whoever needs a row that fails here will report it.
    probes, _ = Decoder(dataclasses.replace(shrinker, form=UNSETTLED), workers).probe()
    forms = {row: Form.of(probe.example.pixels) for row, probe in probes.items()}
    form = _agreed(list(forms.values()), slices, shrinker.data.source.loads)
    fitting = {row: probe for row, probe in probes.items() if form.admits(forms[row])}
    if fitting:
        form = dataclasses.replace(form, like=shrinker.data.source.name(min(fitting)))
    if form.plain and form.deep and not shrinker.data.source.loads:
        form = dataclasses.replace(form, white=_white([probe.example.pixels for probe in fitting.values()]))
    return Survey(form, fitting)


def _white(pictures: list[np.ndarray]) -> int | None:
    if any(pixels.dtype != np.uint16 for pixels in pictures):
        return None
    brightest = max(pixels.max() for pixels in pictures)
    return next(white for white in WHITES[1:] if brightest <= white)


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
