"""Decoding many rows at once, and the look at a few rows from all over the data that settles the form of them all."""

import dataclasses
import statistics
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kitlib.base import report, threads
from kitlib.base.errors import UserError
from kitlib.loading.form import PHOTOGRAPHS, REVISION, UNSETTLED, Form
from kitlib.loading.normalize import WHITES
from kitlib.loading.pixels import Span
from kitlib.loading.shrinker import Shrinker, Shrunk
from kitlib.loading.source import spread
from kitlib.loading.store import described_in

PROBES = 32  # rows that stand for all the data
PATIENCE = 0.1  # seconds between ticks while waiting


class Decoder:
    """Reads overlap, and a few threads decode.

    tick: called often, and may raise to stop the work. known: rows that are decoded already, as they were found.
    """

    def __init__(
        self,
        shrinker: Shrinker,
        workers: int,
        tick: Callable[[], None] = lambda: None,
        known: dict[int, Shrunk] | None = None,
    ) -> None:
        self.shrinker, self.workers, self.tick, self.known = shrinker, workers, tick, dict(known or {})
        self._decoding, self._stop = threading.Semaphore(workers), threading.Event()

    def decode(self, row: int, payload: bytes | np.ndarray | None = None) -> Shrunk:
        if row in self.known:
            probe = self.known[row]
            return probe._replace(example=self.shrinker.conformed(row, probe.example))
        if payload is None:
            payload = self.shrinker.fetch(row)
        with self._decoding:
            if self._stop.is_set():  # a pause must not wait for every image that was read ahead
                raise CancelledError
            return self.shrinker.examine(row, payload)

    def attempt(self, row: int) -> None:
        self.decode(row)

    def probe(self) -> tuple[dict[int, Shrunk], list[UserError]]:
        """A few rows from all over the data, and the errors of those that fail. None of them is decoded twice."""
        rows = spread(len(self.shrinker.data), PROBES)
        results = [result for part in self.results(self.decode, rows) for result in part]
        probes = {row: result for row, result in zip(rows, results, strict=True) if isinstance(result, Shrunk)}
        self.known |= probes
        return probes, [result for result in results if isinstance(result, UserError)]

    def errors(self, rows: Sequence[int]) -> dict[int, UserError]:
        results = (result for part in self.results(self.attempt, rows) for result in part) if rows else ()
        return {row: result for row, result in zip(rows, results, strict=True) if result is not None}

    def results(self, work: Callable[[int], Any], rows: Sequence[int]) -> Generator[list[Any], None, None]:
        """Lists of what `work` returns, or the UserError it raises, in the order of `rows`."""
        step, stop = int(np.clip(len(rows) // 256, 1, 32)), self._stop
        stop.clear()

        def result(row: int) -> Any:
            try:
                return work(row)
            except UserError as error:
                return error.with_traceback(None)

        def several(first: int) -> list[Any]:
            return [result(row) for row in rows[first : first + step] if not stop.is_set()]

        with threads.pool(self.workers + threads.READERS) as pool:
            try:
                depth = 2 * self.workers + threads.READERS
                for future in threads.ahead(pool, several, range(0, len(rows), step), depth):
                    self.tick()
                    while wait([future], PATIENCE).not_done:
                        self.tick()
                    yield future.result()
            finally:
                stop.set()


MOST_CHOSEN_SLICES = 32  # where depths differ. A model's memory grows with the slices, so more must be asked for


class Survey(NamedTuple):
    form: Form | None  # None for a run of kitlib 0.1.0
    probes: dict[int, Shrunk]  # by row, as they were found, so that none is decoded twice


def survey(shrinker: Shrinker, folders: Sequence[Path], workers: int, slices: int | None = None) -> Survey:
    """folders: a cache of this data in one of them knows the answer. slices: the depth that stacks are brought to."""
    for form in known_forms(shrinker, folders):
        if not form.as_rgb and not form.slices:  # a depth may have been asked for, and so says nothing of the data
            return Survey(form, {})
    source = shrinker.data.source
    # Whoever needs a row that fails here will report it.
    probes, _ = Decoder(dataclasses.replace(shrinker, form=UNSETTLED), workers).probe()
    forms = {row: Form.of(probe.example.pixels) for row, probe in probes.items()}
    form = dataclasses.replace(_agreed(list(forms.values()), slices, source.loads), revision=REVISION)
    fitting = {row: probe for row, probe in probes.items() if form.admits(forms[row])}
    if fitting:
        form = dataclasses.replace(form, like=source.name(min(fitting)))
    if form == PHOTOGRAPHS:
        form = dataclasses.replace(form, span=Span.covering(probe.span for probe in probes.values()))
        fitting = on_scale(fitting, form.span)
    elif form.plain and not source.loads:
        form = dataclasses.replace(form, white=_white([probe.example.pixels for probe in fitting.values()]))
    return Survey(form, fitting)


def known_forms(shrinker: Shrinker, folders: Sequence[Path]) -> list[Form]:
    """Of the caches that today's rules made of this data, at any size."""
    current = [cache for cache in described_in(folders) if cache.form.revision == REVISION]
    return [cache.form for cache in current if cache.fingerprint == shrinker.fingerprint(cache.form)]


def on_scale(probes: dict[int, Shrunk], span: Span | None) -> dict[int, Shrunk]:
    """Each was brought to 8 bits by its own span. Those for which that is not the common one are of no use."""
    return {row: probe for row, probe in probes.items() if probe.span in (None, span)}


def _white(images: list[np.ndarray]) -> int | None:
    if any(pixels.dtype != np.uint16 for pixels in images):
        return None
    brightest = max(pixels.max() for pixels in images)
    return next(white for white in WHITES[1:] if brightest <= white)


def _agreed(forms: list[Form], slices: int | None, loaded: bool) -> Form:
    """What most rows are. Decoded files of several depths share no scale, so there one photograph decides for all."""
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
