"""The one place that asks where kitlib is running. The layers below are given the answer: a host, and a clock."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from kitlib.base.host import Host
from kitlib.base.report import warn

if TYPE_CHECKING:
    from kitlib.session.clock import Clock

_host: ContextVar[Host | None] = ContextVar("host", default=None)
_clock: ContextVar["type[Clock] | None"] = ContextVar("clock", default=None)


def current() -> Host:
    if host := _host.get():
        return host
    if not os.environ.get("KAGGLE_KERNEL_RUN_TYPE"):
        return Host()
    from kitlib.kaggle.host import Kaggle

    return Kaggle(os.environ)


def start_clock(host: Host, hours: float, margin_minutes: float = 10.0, steps: int | None = None) -> "Clock":
    from kitlib.session import clock, devices

    most = host.tpu_hours if devices.has_tpu() else host.hours
    if hours > most:
        warn(f"hours={hours:g}, but this session ends after {most:g}. The run pauses before that.")
    started = host.session_start(clock.process_start())
    return (_clock.get() or clock.Clock)(min(hours, most), margin_minutes, started, steps)


@contextlib.contextmanager
def injected(host: Host | None = None, clock: "type[Clock] | None" = None) -> Iterator[None]:
    """For tests and simulations: within the block, run on this host, and by clocks of this class."""
    with contextlib.ExitStack() as stack:
        stack.callback(_host.reset, _host.set(host or _host.get()))
        stack.callback(_clock.reset, _clock.set(clock or _clock.get()))
        yield
