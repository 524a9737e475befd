"""Work on many rows at once: their reads overlap, and a few threads decode."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, wait
from typing import Any

import numpy as np

from kitlib.base import threads
from kitlib.base.errors import UserError
from kitlib.feed.caching.budget import Probe
from kitlib.feed.caching.shrink import Shrinker
from kitlib.pictures.disk import spread

PROBES = 32  # rows that stand for all the data
PATIENCE = 0.1  # seconds between ticks while waiting


class Decoder:
    """tick: called often, and may raise to stop the work. known: rows that are decoded already, as they were found."""

    def __init__(
        self,
        shrinker: Shrinker,
        workers: int,
        tick: Callable[[], None] = lambda: None,
        known: dict[int, Probe] | None = None,
    ) -> None:
        self.shrinker, self.workers, self.tick, self.known = shrinker, workers, tick, dict(known or {})
        self._decoding, self._stop = threading.Semaphore(workers), threading.Event()

    def decode(self, row: int) -> Probe:
        if probe := self.known.get(row):
            return probe._replace(example=self.shrinker.conformed(row, probe.example))
        payload = self.shrinker.fetch(row)
        with self._decoding:
            if self._stop.is_set():  # a pause must not wait for every image that was read ahead
                raise CancelledError
            return Probe.of(*self.shrinker.shrink(row, payload), payload)

    def attempt(self, row: int) -> None:
        self.decode(row)

    def probe(self) -> tuple[dict[int, Probe], list[UserError]]:
        """A few rows from all over the data, and the errors of those that fail. None of them is decoded twice."""
        rows = spread(len(self.shrinker.data), PROBES)
        results = [result for part in self.results(self.decode, rows) for result in part]
        probes = {row: result for row, result in zip(rows, results, strict=True) if isinstance(result, Probe)}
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
