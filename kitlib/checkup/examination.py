"""Time a patient as it is, and then with one change at a time. A patient is a run, or the user's loader and model."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from kitlib.base import ranks
from kitlib.base.progress import Progress
from kitlib.base.report import say
from kitlib.checkup.paces import Forecast, Paces, Workload
from kitlib.config import Config
from kitlib.session import devices, processes
from kitlib.session.clock import Clock

SECONDS = 40.0  # remedies that would take longer to measure are left out
UNIT = 1.0  # seconds for one short measurement
NOISE = 0.05  # a smaller share of the time cannot be told from chance in so short a measurement

Report = dict[str, Any]


class Remedy(NamedTuple):
    name: str
    change: str  # as the user would write it
    measure: Callable[[], Paces | None]  # None if it cannot be done
    cost: int = 0  # as a multiple of the time that the patient's own measurement took; with 0 it is always tried


class Patient(Protocol):
    workload: Workload
    details: Report  # what only this kind of patient has to tell

    def measure(self) -> Paces: ...

    def remedies(self, now: Paces) -> Iterator[Remedy]: ...


def budget(config: Config) -> float:
    """The seconds to spend. A short session has less to spare."""
    return min(SECONDS, config.hours * 3600 / 20)


def unit(config: Config) -> float:
    return UNIT * budget(config) / SECONDS


def examine(patient: Patient, config: Config, so_far: Callable[[Report], None] = lambda report: None) -> Report:
    """`so_far` is given the report as it stands before each remedy, since trying one may end the process."""
    began = time.perf_counter()
    say("The doctor times the loader and some steps of the model, and then tries a few changes.")
    paces = patient.measure()
    took = time.perf_counter() - began
    began += paces.start  # compiling and tuning are not taken from the budget
    remedies = list(patient.remedies(paces))
    tried: dict[Remedy, Forecast] = {}

    def report() -> Report:
        left_out = [remedy.name for remedy in remedies if remedy not in tried]
        return _report(patient.workload, config, paces, tried) | patient.details | {"not_measured": left_out}

    progress = Progress("The doctor tries changes", len(remedies))
    for number, remedy in enumerate(remedies):
        so_far(report())
        progress.update(number, remedy.name)
        if remedy.cost and processes.agree(time.perf_counter() + remedy.cost * took > began + budget(config)):
            continue
        try:
            if then := remedy.measure():
                tried[remedy] = patient.workload.forecast(then)
        except Exception:  # out of memory, or a model that is written for one size
            if ranks.world() > 1:  # the others are waiting for this one's gradients, and only its end frees them
                raise
        gc.collect()
    progress.close()
    return report()


def _report(workload: Workload, config: Config, paces: Paces, tried: dict[Remedy, Forecast]) -> Report:
    now, usable = workload.forecast(paces), Clock(config.hours, config.margin_minutes, 0).deadline
    savings = [(now.total_seconds - then.total_seconds, remedy.change) for remedy, then in tried.items()]
    return {
        "bottleneck": "loader" if now.loader_per_second < now.model_per_second else "model",
        "device": workload.device,
        "accelerator_used": workload.kind != "cpu",
        "accelerator_present": devices.resolve("auto") != "cpu",
        **now._asdict(),
        "sessions": max(math.ceil(now.total_seconds / usable), 1),
        "remedies": [
            {"change": change, "saves_seconds": seconds}
            for seconds, change in sorted(savings, reverse=True)
            if seconds > now.total_seconds * NOISE
        ],
    }
