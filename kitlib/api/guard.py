"""One session of a recipe's run, guarded: a failure becomes a record, and the output is left holding all the work."""

import contextlib
import gc
import sys
import traceback
from pathlib import Path

from kitlib.api import hosting, kernel
from kitlib.api.inference import put_best_on_top
from kitlib.api.keeping import FAILED, INTERACTIVE
from kitlib.base import ranks, status
from kitlib.base.errors import UserError
from kitlib.base.files import locked, write_whole
from kitlib.base.host import Host
from kitlib.base.report import say, shout, warn
from kitlib.config import Config
from kitlib.handover import carrying
from kitlib.handover.account import Account, size_of
from kitlib.inference import blend_file
from kitlib.kaggle.cells import shield_later_cells
from kitlib.loading.unreadable import Unreadable
from kitlib.session import distributed as processes
from kitlib.session.checkpoint import Checkpoints, Damaged, read_state
from kitlib.session.clock import Clock
from kitlib.tracebacks import describe
from kitlib.training import hardware
from kitlib.training.changes import trains_further
from kitlib.training.children import launch
from kitlib.training.continuing import open_run
from kitlib.training.experiment import CACHES
from kitlib.training.run import Run

MORE_PATIENCE = 4  # after each hang, since the work may only have been slow


@hardware.flags_restored()
def run_session(config: Config, text: str | None, host: Host, source: Run | None = None) -> Run:
    """`text` is the recipe, and `source` the run that the user chose to resume."""
    release_last_error()
    clock = hosting.start_clock(host, config.hours, config.margin_minutes, config.session_steps)
    out, count = Path(config.out or ""), hardware.process_count(config)
    account = Account(host, config.output_gb, out)
    processes.join()
    with locked(out) if ranks.is_first() else contextlib.nullcontext() as lock:
        before = processes.on_first(lambda: _begin(config, text, account, source))
        run, worth_keeping = Run(out, host), False
        step = run.status["step"]
        try:
            with clock.listening():
                _work(run, clock, count, lock)
        except BaseException as error:
            if ranks.is_first():
                with contextlib.suppress(UserError, OSError):  # on a full disk the first error is the one to show
                    _record_failure(run, error, before if run.status["step"] == step else {})
            # An unreadable image is found by building the cache, which may have taken hours.
            shielded = host.shields_errors and isinstance(error, Exception)
            worth_keeping = shielded and (isinstance(error, Unreadable) or _holds_work(run))
            if not worth_keeping:
                raise
            shout(FAILED)
        if host.shields_errors and (worth_keeping or _holds_work(run) or _holds_a_cache(host)):
            shield_later_cells(account.settle)
        if host.output and ranks.is_first():
            _hand_on(run, account, clock)
    say(run.summary())
    return run


def _begin(config: Config, text: str | None, account: Account, source: Run | None) -> dict[Path, bytes]:
    """Returns the files to put back if this session gets nowhere."""
    host = account.host
    before = open_run(config, text, host, source)
    run = Run(config.out or "", host)
    last = run.status
    # A typo leaves a finished run finished. In a saved version, though, the status is all that tells of a failure.
    if last["state"] == "finished" and not host.unattended:
        before[run.folder / status.OF_RUN] = (run.folder / status.OF_RUN).read_bytes()
    run.note(state="running", error=None, reason=None, sessions=last["sessions"] + 1)
    if source is None:  # `resume` has shown the run's own
        say(kernel.which_recipe(config.recipe))
    carrying.warn_if_not_kept(run.folder, host)
    carrying.carry_others(account, run.folder, run.name)
    blend_file.carry(host)
    if config.epochs and (not run.has_trained() or trains_further(run, config)):
        expected = bool(host.output) or last.get("device", "cpu") != "cpu"
        hardware.warn_of_an_idle_accelerator(config, "trains", expected)
    if host.interactive:
        warn(INTERACTIVE)
    return before


def _work(run: Run, clock: Clock, count: int, lock: int | None) -> None:
    if processes.on_first(lambda: clock.left() <= 0):
        reason = "the session's time is used up"
        processes.on_first(lambda: run.note(state="paused", reason=reason))
    elif count > 1 or run.host.trains_apart:
        hardware.give_back_memory()
        patience = MORE_PATIENCE ** run.status.get("hangs", 0)
        launch.supervise(launch.Order("kitlib.api.worker", run.folder, clock, run.host, patience), count, lock)
    else:
        from kitlib.api import worker

        worker.work(run.folder, clock, run.host)


def _record_failure(run: Run, error: BaseException, before: dict[Path, bytes]) -> None:
    if isinstance(error, KeyboardInterrupt):
        run.note(state="paused", reason="it was interrupted twice")
    else:
        hangs = run.status.get("hangs", 0) + isinstance(error, launch.Hung)
        run.note(state="failed", error=str(error) if isinstance(error, launch.Failed) else describe(error), hangs=hangs)
    for path, content in before.items():
        write_whole(path, content)


def _holds_work(run: Run) -> bool:
    """Whether any fold has a checkpoint or a result that can be read."""
    for index in run.folds_with("*.ckpt"):
        folder = run.folder / f"fold{index}"
        with contextlib.suppress(Damaged):
            return bool(Checkpoints(folder).latest() or read_state(folder / "result.ckpt"))
    return False


def _holds_a_cache(host: Host) -> bool:
    """A version with epochs=0, or one that paused before its first step, has spent its hours on that."""
    return host.output is not None and size_of(*host.output.rglob("images.bin")) > 0


def _hand_on(run: Run, account: Account, clock: Clock) -> None:
    """Leave in the output what Kaggle and the next session look for. This version will hide the one before."""
    output = Path(run.host.output or "")
    run.note(on_top=put_best_on_top(account, run))
    if run.host.scoring:
        return
    # A session that started late or failed early has not copied its own cache, and none copies those of other runs.
    others = [status.read(path.with_name(status.OF_RUN)) for path in output.rglob("recipe_defaults.py")]
    wanted = [other for other in others if other["state"] != "finished"]
    names = {Path(found["cache"]).name for found in (run.status, *wanted) if isinstance(found.get("cache"), str)}
    if not run.status.get("cache"):  # it has yet to choose one, so any that is attached may serve
        names |= {path.parent.name for folder in run.host.caches() for path in folder.glob("*/cache.json")}
    carrying.carry_caches(account, names, output / CACHES, lambda: clock.now() < clock.kill_at)


def release_last_error() -> None:
    """A notebook keeps its last error for the debugger, and with it the failed loop's model on the device."""
    if error := getattr(sys, "last_value", None):
        while error:
            traceback.clear_frames(error.__traceback__)
            for frame, _ in traceback.walk_tb(error.__traceback__):
                frame.f_locals  # noqa: B018  (before Python 3.13, only this refreshes a frame's copy of its names)
            error = error.__context__
        gc.collect()
