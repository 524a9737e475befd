"""Predicting on every device and within a time limit.

The test set is cut into jobs of about a batch. This process works through them from the start, and hands some to a
process for each further device. A job is the same wherever it is done, so the result is that of one device.
"""

import collections
import contextlib
import functools
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kitlib
from kitlib.base import machine, threads
from kitlib.base.report import duration, say, warn
from kitlib.inference.models import Effort, Feed
from kitlib.loading.limits import LIMIT, Unreadable, cause, most_passed_over
from kitlib.loading.source import spread
from kitlib.session.clock import Clock
from kitlib.training.predictions import Chunk

AHEAD = 3  # jobs that a device has at a time: one in its models, and the others being decoded
MOST_WAITING = 32  # results that wait for an earlier one from another device
MOST_THREADS = 32
NAMED = 10  # unreadable images that a message names

Plan = dict[int, Effort]  # by the run's place in the ensemble; a run that is absent does not predict


class Job(NamedTuple):
    groups: range
    plan: Plan


class Result(NamedTuple):
    groups: range
    chunks: dict[int, Chunk | None]  # None where no image can be read
    errors: dict[int, Any]  # of the runs that failed
    unreadable: set[str]  # the causes, each of which names its file
    seconds: dict[int, float]  # that one fold of each run took for one view of a group


Decoding = tuple[list[int], list[Callable[..., list[Any]]]]  # runs that share images, and what gives them each row's
Begun = tuple[Job, list[Decoding]]


def batches(edges: np.ndarray, size: int, start: int = 0) -> list[range]:
    """Whole groups from `start` on, as many at a time as have `size` images. `edges` lie between the groups' images."""
    found = []
    while start < len(edges) - 1:
        stop = max(int(edges.searchsorted(edges[start] + size, "right")) - 1, start + 1)
        found.append(range(start, stop))
        start = stop
    return found


class Worker:
    """Several runs on one device. Threads decode the next jobs' images, each once for all the runs."""

    def __init__(self, feeds: dict[int, Feed], workers: int | None, devices: int = 1) -> None:
        self.feeds = feeds
        self.sharing: list[list[int]] = []
        for at, feed in feeds.items():
            alike = [runs for runs in self.sharing if _have_same_images(feeds[runs[0]], feed)]
            if alike:
                alike[0].append(at)
            else:
                self.sharing.append([at])
        # Twice the cores, because the threads also wait for reads.
        self.threads = min(max(2 * machine.cores() // devices, 1), MOST_THREADS) if workers is None else workers
        self.pool = ThreadPoolExecutor(max(self.threads, 1), "kitlib")
        threads.quiet_opencv()

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)

    def begin(self, job: Job) -> Begun:
        decoding: list[Decoding] = []
        for alike in self.sharing:
            runs = [at for at in alike if at in job.plan]
            if runs:
                first, *others = (self.feeds[at] for at in runs)
                calls = [functools.partial(first.decode_with, others, row) for row in first.rows(job.groups).tolist()]
                decoding.append((runs, [self.pool.submit(call).result if self.threads else call for call in calls]))
        return job, decoding

    def finish(self, begun: Begun, now: Callable[[], float] = Clock.now) -> Result:
        job, decoding = begun
        result = Result(job.groups, {}, {}, set(), {})
        for runs, calls in decoding:
            for at, images in zip(runs, zip(*(call() for call in calls), strict=True), strict=True):
                if at not in job.plan:
                    continue
                result.unreadable.update(cause(image) for image in images if isinstance(image, Unreadable))
                effort, began = job.plan[at], now()
                try:
                    result.chunks[at] = self.feeds[at].predict(job.groups, list(map(_if_readable, images)), effort)
                except Exception as error:
                    result.errors[at] = error
                result.seconds[at] = (now() - began) / (len(job.groups) * effort.folds * effort.views)
        return result


def _if_readable(image: Any) -> Any:
    if isinstance(image, Unreadable):
        return None
    if isinstance(image, Exception):
        raise image
    return image


def _have_same_images(one: Feed, other: Feed) -> bool:
    own, theirs = one.data.source, other.data.source
    if not (one.data.ids.equals(other.data.ids) and own.loads == theirs.loads):
        return False
    if own.loads:  # the fingerprint covers the code of `load`
        return own.fingerprint() == theirs.fingerprint()
    return all(own.name(row) == theirs.name(row) for row in spread(len(own), 1000))


def require_few(unreadable: set[str], count: int) -> None:
    """`count` is the number of test images that are tried in all."""
    if len(unreadable) > most_passed_over(count):
        raise Unreadable(
            f"At least {len(unreadable):,} of {count:,} test images cannot be read:\n{_some(unreadable)}\n"
            "Download the test data again, or set `test` (for predict, `data`) to a sound copy. "
            f"A fallback covers up to {LIMIT}."
        )


def warn_of_fallback(unreadable: set[str], masks: bool) -> None:
    if unreadable:
        answer = "an empty mask" if masks else "the mean prediction of the other test images"
        warn(
            f"{len(unreadable):,} of the test images cannot be read. The fallback for an id with no readable image is "
            f"{answer}:\n{_some(unreadable)}"
        )


def _some(causes: set[str]) -> str:
    more = [f"... and {len(causes) - NAMED:,} more."] if len(causes) > NAMED else []
    return "\n".join(sorted(causes)[:NAMED] + more)


# The time limit


class Pace:
    """Measures this process's jobs, and chooses the fullest plan with which the rest still fits in the time."""

    SHARE = 0.9  # of the time that is left, that a plan may take
    WINDOW = 60  # seconds over which the pace is measured, so that one slow read decides nothing

    def __init__(self, plans: list[Plan], names: Sequence[str], clock: Clock | None) -> None:
        """`plans` begin with the whole, and each later one is worth less."""
        self.plans, self.names, self.clock = plans, names, clock
        self.level = self.lowest = 0  # places among the plans
        self.now = clock.now if clock else Clock.now
        self.seconds: dict[int, float] = {}  # as in a Result
        self.other = 0.0  # seconds for a group outside the models
        self.jobs = 0
        self._begin_window()

    @property
    def plan(self) -> Plan:
        return self.plans[self.level]

    def is_over(self) -> bool:
        return self.clock is not None and self.jobs > 0 and self.clock.left() <= 0

    def _begin_window(self) -> None:
        self.began = self.now()
        self.window: list[tuple[Result, Plan]] = []

    def note(self, result: Result, plan: Plan, groups_left: int, devices: int) -> None:
        if self.clock is None:
            return
        self.jobs += 1
        self.window.append((result, plan))
        spent, left = self.now() - self.began, self.clock.left()
        if self.jobs == 1 and spent < left / 10:  # the first batch also warms the device up
            self._begin_window()
            return
        is_due = spent >= min(self.WINDOW, left / 50)
        if not (is_due or self.jobs == 3):
            return
        is_first = not self.seconds
        self._measure(spent)
        needed = [groups_left * (self._cost(plan, self.seconds) + self.other) / devices for plan in self.plans]
        if is_first:
            say(f"The rest will take about {duration(needed[0])}, and {duration(max(left, 0))} are left.")
        if is_due and groups_left:
            fitting = [level for level, seconds in enumerate(needed) if seconds <= self.SHARE * left]
            self.level = fitting[0] if fitting else int(np.argmin(needed))
            self._begin_window()
        if self.level > self.lowest:
            self.lowest = self.level
            warn(f"To end in time, the last {groups_left:,} rows are predicted without {self._dropped()}.")

    def _measure(self, spent: float) -> None:
        results = [result for result, _ in self.window]
        for at in self.plans[0]:
            measured = [result.seconds[at] for result in results if at in result.seconds]
            if measured:
                self.seconds[at] = float(np.mean(measured))
        in_models = sum(len(result.groups) * self._cost(plan, result.seconds) for result, plan in self.window)
        self.other = max(spent - in_models, 0) / sum(len(result.groups) for result in results)

    @staticmethod
    def _cost(plan: Plan, seconds: dict[int, float]) -> float:
        return sum(seconds.get(at, 0) * effort.folds * effort.views for at, effort in plan.items())

    def _dropped(self) -> str:
        parts = []
        for at, whole in self.plans[0].items():
            name, kept = self.names[at], self.plan.get(at)
            if kept is None:
                parts.append(f"the run {name!r}")
                continue
            for what, now, before in ("views", kept.views, whole.views), ("folds", kept.folds, whole.folds):
                if now < before:
                    parts.append(f"{before - now} of the {before} {what} of {name!r}")
        return ", ".join(parts)


def ever_smaller(whole: Plan, weights: Sequence[float], merits: Sequence[float]) -> list[Plan]:
    """Views go first, and then folds and runs, the least useful first. The lists are by the runs' places."""
    plan, plans = whole, [whole]
    while any(effort.views > 1 for effort in plan.values()):
        plan = {at: Effort(folds, max(views // 2, 1)) for at, (folds, views) in plan.items()}
        plans.append(plan)

    def use_of_last_fold(at: int) -> tuple[float, float]:
        """A mean of k folds has 1/k of one fold's noise, which counts by the square of the run's weight."""
        folds = plan[at].folds
        return weights[at] ** 2 / max(folds * (folds - 1), 1), merits[at]

    gone: list[int] = []
    while sum(effort.folds for effort in plan.values()) > 1:
        least = min(plan, key=use_of_last_fold)
        plan = plan | {least: Effort(plan[least].folds - 1, 1)}
        if not plan[least].folds:
            del plan[least]
            gone.insert(0, least)
        plans.append(plan)
    # If even one model of the best run is too slow, that of another may be quick enough.
    return plans + [{at: Effort(1, 1)} for at in gone]


# The other devices


class Helper:
    """A process that predicts on another device. Nothing waits for it: a job that is overdue is done here instead."""

    def __init__(self, number: int, devices: int, open_worker: Callable[[], Worker]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        paths = [str(Path(kitlib.__file__).parent.parent), *filter(None, sys.path)]
        variables = {
            "PYTHONPATH": os.pathsep.join(paths),
            "LOCAL_RANK": str(number),  # which GPU it takes
            "OMP_NUM_THREADS": str(max(machine.cores() // devices, 1)),
        }
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                env=os.environ | variables,
                stdout=subprocess.DEVNULL,  # it would only repeat what this process says
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # an interrupt reaches only this process, which then ends that one
            )
        self.jobs: dict[int, Job] = {}  # that it owes, by their first group
        self.is_overdue = False
        # Threads do the talking, because a full pipe blocks until the other side has time for it.
        self.results: queue.SimpleQueue[Result] = queue.SimpleQueue()
        self.sender = ThreadPoolExecutor(1)
        self.sender.submit(self.connection.send, open_worker)
        self.receiver = threading.Thread(target=self._receive, daemon=True)
        self.receiver.start()

    def _receive(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self.results.put(self.connection.recv())

    def give(self, job: Job) -> None:
        self.jobs[job.groups.start] = job
        self.sender.submit(self.connection.send, job)

    def collect(self) -> Iterator[Result]:
        while not self.results.empty():
            result = self.results.get()
            del self.jobs[result.groups.start]
            self.is_overdue = False
            yield result

    def is_working(self) -> bool:
        return self.process.poll() is None and not self.is_overdue

    def close(self) -> None:
        if self.process.poll() is not None:
            warn("The process for another device has failed, so the first device did its share.")
        self.process.kill()
        self.process.wait()
        self.sender.shutdown(cancel_futures=True)
        self.receiver.join()
        self.connection.close()


def serve(descriptor: int) -> None:
    """A helper's whole life. It ends when its parent does, because the pipe then closes."""
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        worker = connection.recv()()  # from its own parent
        begun: collections.deque[Begun] = collections.deque()
        while True:
            while not begun or connection.poll():
                begun.append(worker.begin(connection.recv()))
            result = worker.finish(begun.popleft())
            connection.send(result._replace(errors={at: repr(error) for at, error in result.errors.items()}))


def in_order(
    spans: Iterable[range], worker: Worker, pace: Pace, helpers: Sequence[Helper] = ()
) -> Generator[Result, None, None]:
    """A result for each span of groups, until the time is over."""
    spans = list(spans)
    todo = collections.deque(spans)
    begun: collections.deque[Begun] = collections.deque()
    done: dict[int, Result] = {}
    for due in spans:
        while due.start not in done:
            if pace.is_over():
                return
            while todo and len(begun) < AHEAD:
                begun.append(worker.begin(Job(todo.popleft(), pace.plan)))
            for helper in helpers:
                for result in helper.collect():
                    # What failed there is done again here, where the error is raised with its traceback.
                    if result.groups.start >= due.start and not result.errors:
                        done[result.groups.start] = result
                while todo and len(helper.jobs) < AHEAD + 1:
                    helper.give(Job(todo.popleft(), pace.plan))
            if due.start in done:
                break
            is_owed = any(due.start in helper.jobs for helper in helpers)
            is_begun = any(job.groups == due for job, _ in begun)
            if is_begun or (is_owed and begun and len(done) < MOST_WAITING):
                job, decoding = begun.popleft()
            else:
                job, decoding = worker.begin(Job(due, pace.plan))
                for helper in helpers:
                    helper.is_overdue |= due.start in helper.jobs
            if pace.plan.keys() <= job.plan.keys():  # it may have changed while the images were decoded
                job = job._replace(plan=pace.plan)
            result = worker.finish((job, decoding), pace.now)
            if not result.chunks and job.plan != pace.plans[0]:  # the few runs that were kept have failed
                job = Job(job.groups, pace.plans[0])
                result = worker.finish(worker.begin(job), pace.now)
            done[job.groups.start] = result
            left = spans[-1].stop - due.start - sum(len(result.groups) for result in done.values())
            pace.note(result, job.plan, left, 1 + sum(helper.is_working() for helper in helpers))
        yield done.pop(due.start)
