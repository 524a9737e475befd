"""The device that a run's settings ask for, its flags and its memory, and advice when the batch does not suit it."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from kitlib.base import ranks
from kitlib.base.errors import UserError
from kitlib.base.report import warn
from kitlib.config import Config, changed
from kitlib.session import devices, distributed
from kitlib.session.clock import Clock
from kitlib.session.devices import Device
from kitlib.training.stored import StoredRun


class Flags(NamedTuple):
    """PyTorch's switches between speed and repeatable results. They hold for a whole process."""

    benchmark: bool
    deterministic_cudnn: bool
    deterministic_algorithms: bool
    warn_only: bool

    @classmethod
    def now(cls) -> "Flags":
        return cls(
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.deterministic,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )

    def apply(self) -> None:
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = self.benchmark, self.deterministic_cudnn
        if self != Flags.now():  # the call takes a second, for an import
            torch.use_deterministic_algorithms(self.deterministic_algorithms, warn_only=self.warn_only)


@contextlib.contextmanager
def flags_restored() -> Iterator[None]:
    """What one run sets must not pass for the user's wish in the next run, nor reach a loop of their own."""
    before = Flags.now()
    try:
        yield
    finally:
        before.apply()


def device_for(config: Config, runs: Iterable[StoredRun] = ()) -> Device:
    """Call it before a recipe is loaded for use, so that flags which the recipe sets have the last word.

    `runs` are those whose recipes will be used, unless this process has their flags already.
    """
    device = devices.select(config.device, config.precision, config.compile)
    if device.kind == "cuda":
        for run in runs:
            run.load_recipe()  # it may ask for determinism, and count on benchmarking being off by default
        flags = Flags.now()
        if config.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            Flags(False, True, True, warn_only=flags.warn_only or not flags.deterministic_algorithms).apply()
        elif not (flags.deterministic_cudnn or flags.deterministic_algorithms):
            torch.backends.cudnn.benchmark = True
    return device


def allow_for_compiling(clock: Clock, device: Device) -> None:
    """A first step that compiles is silent for minutes, however fast the steps before it were. That is no hang."""
    seconds = min(device.compile_seconds, clock.limit / 10)
    for work in ("first step", "first validation"):
        clock.expected[work] = max(clock.expected.get(work, 0), seconds)


def without_absent_device(config: Config) -> Config:
    """For a session that trains nothing. It may build a cache or carry a run forward with the accelerator off."""
    return config if devices.available(config.device) else changed(config, device="cpu", precision="auto")


def warn_of_an_idle_accelerator(config: Config, does: str, expected: bool) -> None:
    if config.device == "auto" and devices.resolve("auto") == "cpu" and expected:
        clicks = devices.CLICKS.format("GPU T4 x2")
        warn(f"The accelerator is off, so this {does} on the CPU, many times slower.\n{clicks}")


def meet(folder: Path) -> None:
    """Join the other processes of this run and exchange a first tensor, so that a link that fails shows at once."""
    distributed.join()
    device = devices.select(StoredRun(folder).config.device)
    distributed.share([device.put(torch.ones(1))], device.group)
    device.wait()
    distributed.gather(None)
    if device.group is not None:
        torch.distributed.destroy_process_group(device.group)


def process_count(config: Config) -> int:
    """How many processes to start. Under torchrun they are there already."""
    kind = devices.resolve(without_absent_device(config).device)  # whoever trains refuses it
    if "WORLD_SIZE" in os.environ or ranks.world() > 1 or config.probe:  # a probe uses every GPU from one process
        return 1
    return config.processes or (torch.cuda.device_count() if kind == "cuda" else 1)


@contextlib.contextmanager
def advising_on_batch_size(config: Config, device: Device) -> Iterator[None]:
    size, accumulate = config.batch_size, config.accumulate
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "RESOURCE_EXHAUSTED" not in str(error):  # XLA's words
            raise
        raise UserError(
            f"Training on {device.describe()} ran out of memory at batch_size={size}.\n"
            f"Set batch_size={max(size // 2, 1)} and accumulate={accumulate * 2}, or use a smaller size or model."
        ) from error
