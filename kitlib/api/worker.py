"""One session's work on a run, in this process or in each that the launcher starts."""

from pathlib import Path

from kitlib.api import kernel
from kitlib.base import ranks
from kitlib.host.local import Host
from kitlib.inference.submitter import Submitter
from kitlib.session.clock import Clock, Paused
from kitlib.training import hardware
from kitlib.training.run import Run
from kitlib.training.trainer import Trainer


def work(folder: Path, clock: Clock, host: Host) -> None:
    """Leaves the run paused or finished, or raises."""
    run = Run(folder, host)
    trainer = Trainer(run, clock)
    try:
        with trainer.quota.checking_writes(), hardware.advising_on_batch_size(run.config, trainer.device):
            _train_and_submit(trainer)
        trainer.note(state="finished", reason=None)
    except Paused as pause:
        trainer.note(state="paused", reason=str(pause))


def _train_and_submit(trainer: Trainer) -> None:
    trainer.check_data(show_summary=kernel.say_unless_shown)
    # It tries the test data and the sample now, and not after hours of training.
    submitter = Submitter(trainer.experiment, trainer.run) if ranks.is_first() else None
    left, cache = trainer.prepare()
    if left and cache is not None:
        if submitter:
            submitter.set_aside_earlier()
        trainer.train(left, cache)
    if submitter:
        trainer.write_oof()
        submitter.finish(trainer.device, trainer.clock)
