"""inspect, train and resume. A session of training is guarded: a failure becomes a record, and no work is lost."""

import contextlib
import gc
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kitlib.api import kernel
from kitlib.api.inference import put_best_on_top
from kitlib.api.places import absolute, chosen_experiment, chosen_run, located, open_experiment, relocated, resolved
from kitlib.base import ranks
from kitlib.base.checks import Location
from kitlib.base.errors import Failed, UserError
from kitlib.base.files import write_whole
from kitlib.base.report import say, shout
from kitlib.base.tracebacks import describe
from kitlib.config import Config, changed
from kitlib.data.image_table import ImageTable
from kitlib.host.current import current_host
from kitlib.host.local import Host
from kitlib.inference.blend import carry_blends
from kitlib.inference.submitter import Submitter
from kitlib.loading.limits import Unreadable
from kitlib.runs import handover
from kitlib.runs.checkpoint import Checkpoints, Damaged, read_state
from kitlib.runs.claim import FAILED, Claim
from kitlib.runs.quota import size_of
from kitlib.session import devices, distributed
from kitlib.session.clock import Clock, Paused, start_clock
from kitlib.training import hardware, launcher
from kitlib.training.diff import Backup, open_run, trains_further
from kitlib.training.experiment import CACHES
from kitlib.training.recipe import chosen_text
from kitlib.training.run import Run

MORE_PATIENCE = 4  # after each hang, since the work may only have been slow


def inspect(config: Config) -> ImageTable:
    """Print what was understood of the data and what looks wrong with it. Returns the data, with its `table`.

    config: the settings that name the data.

    Example: data = kit.inspect(config)
    """
    experiment = open_experiment(config, current_host(), anew=True)
    kernel.say_and_remember(experiment.describe())
    return experiment.data


def train(config: Config) -> Run:
    """Start the run, or go on with it, until it is finished or this session's time is nearly up. Returns the run.

    config: the settings. The model and the loop are those of the %%recipe cell that ran last, or of `config.recipe`.

    Example: run = kit.train(kit.Config(data="images", epochs=10, folds=1))
    """
    host = current_host()
    if isinstance(config, Config) and not config.recipe:  # first, as a cell that was not run may explain a refusal
        kernel.warn_of_an_unseen_recipe()
    config = resolved(config, host)
    text = chosen_text(config.recipe)
    chosen = chosen_experiment(config, text, host)
    if chosen.words:
        say(chosen.words)
    return _run_session(chosen.config, text, host)


def resume(run: Run | Location | None = None, out: Location | None = None, **settings: Any) -> Run:
    """Go on with a run's own settings and recipe. Returns the run.

    run: a run, its name or its folder. None takes the one that `kit.find_run` finds.
    out: the folder to go on in. With it, or among Kaggle's inputs, the run's own folder is only read.
    settings: those of `kit.Config` that are to change, such as `hours`, more `epochs`, or where the `data` is now.

    Example: run = kit.resume("first", epochs=20)
    """
    host = current_host()
    source = chosen_run(run, host)
    source.require_trainable()
    old = source.config if settings.get("data") else relocated(source.config, host)
    if out is None:
        out = host.output / source.name if host.output and not host.keeps(source.folder) else source.folder
    anew = _not_inherited(old, host) | {"out": out, "lr": source.given_lr}  # one that has not trained chooses again
    if old.labels == str(source.folder / "labels.csv"):
        anew["labels"] = absolute(out) / "labels.csv"  # the copy, which stays when the source is gone
    if "epochs" in settings:
        anew["budget_hours"] = None
    config = located(changed(old, **anew | settings), host)
    edited = chosen_text(config.recipe) if config.recipe or config.accept_edits else None
    source.show_recipe()
    return _run_session(config, edited or source.predicting_recipe, host, source)


def _not_inherited(old: Config, host: Host) -> dict[str, Any]:
    """The settings that belonged to the last session, or to its machine."""
    anew: dict[str, Any] = {"resume": "require", "session_steps": None, "accept_edits": False, "recipe": None}
    if not host.output:  # a limit on Kaggle may be a competition's rule, which holds for every session
        anew["hours"] = Config().hours
    found = devices.resolve("auto")
    if found != "cpu" and old.device != "cpu":
        anew["processes"] = None
        if not devices.available(old.device):
            anew |= {"device": found, "precision": "auto"}
    return anew


@hardware.flags_restored()
def _run_session(config: Config, text: str | None, host: Host, source: Run | None = None) -> Run:
    """`text` is the recipe, and `source` the run that the user chose to resume."""
    release_last_error()
    clock = start_clock(host, config.hours, config.margin_minutes, config.session_steps)
    count = hardware.process_count(config)
    distributed.join()
    with Claim(Path(config.out or ""), host, config.name, config.output_gb).held() as claim:
        backup = distributed.on_first(lambda: begin_session(config, text, claim, source))
        if source is None:  # `resume` has shown the run's own
            say(kernel.which_recipe(config.recipe))
        run, is_forgiven = Run(claim.folder, host), False
        try:
            guarded_work(run, clock, count, claim, backup)
        except Exception as error:
            # An unreadable image is found by building the cache, which may have taken hours.
            is_forgiven = host.shields_errors and (isinstance(error, Unreadable) or _holds_work(run))
            if not is_forgiven:
                raise
            shout(FAILED)
        if host.shields_errors and (is_forgiven or _holds_work(run) or _holds_a_cache(host)):
            claim.shield()
        if host.output and ranks.is_first():
            run.note(on_top=end_session(claim, [run], clock, run))
    # A notebook shows the summary in its last cell. An error is not left for that.
    is_shown_later = kernel.current() is not None and run.state != "failed"
    say(f"Now {run.standing()}. Show the run in a cell to see what comes next." if is_shown_later else run.summary())
    return run


def begin_session(config: Config, text: str | None, claim: Claim, source: Run | None = None) -> Backup:
    """Bring the run that goes on into the claimed folder, give it these settings, and carry the other runs."""
    host = claim.host
    claim.bring(config.resume, source.folder if source else None)
    # On Kaggle this run may be a stranger's output, whose code only `resume` may run, after showing it.
    backup = open_run(config, text, trusted=source is not None or not host.output)
    run = Run(claim.folder, host)
    last = run.status
    # A typo leaves a finished run finished. In a saved version, though, the status is all that tells of a failure.
    if last["state"] == "finished" and not host.unattended:
        backup[run.status_file] = run.status_file.read_bytes()
    run.note(state="running", error=None, reason=None, on_top=None, sessions=last["sessions"] + 1)
    claim.carry_others()
    carry_blends(host)
    if config.epochs and (not run.has_trained() or trains_further(run, config)):
        expected = bool(host.output) or last.get("device", "cpu") != "cpu"
        hardware.warn_of_an_idle_accelerator(config, "trains", expected)
    return backup


def guarded_work(
    run: Run, clock: Clock, count: int, claim: Claim, backup: Backup, lane: launcher.Lane | None = None
) -> None:
    """Have `work` done, here or in `count` processes. A failure is recorded in the run, and raised."""
    step = run.step
    try:
        with clock.listening():
            if distributed.on_first(lambda: clock.left() <= 0):
                distributed.on_first(lambda: run.note(state="paused", reason="the session's time is used up"))
            elif count > 1 or lane or run.host.trains_apart:
                patience = MORE_PATIENCE ** run.status.get("hangs", 0)
                launcher.work_apart(__name__, run, clock, count, claim.lock, patience, lane)
            else:
                work(run.folder, clock, run.host)
    except BaseException as error:
        if ranks.is_first():
            with contextlib.suppress(UserError, OSError):  # on a full disk the first error is the one to show
                _record_failure(run, error)
                for path, content in backup.items() if run.step == step else ():
                    write_whole(path, content)
        raise


def work(folder: Path, clock: Clock, host: Host) -> None:
    """One session's work on a run, in each process that trains. It leaves the run paused or finished, or raises."""
    from kitlib.training.trainer import Trainer  # it imports timm, which a process that only supervises can do without

    run = Run(folder, host)
    trainer = Trainer(run, clock)
    try:
        with trainer.quota.checking_writes(), hardware.advising_on_batch_size(run.config, trainer.device):
            trainer.check_data(show_summary=kernel.say_unless_shown)
            # It tries the test data and the sample now, and not after hours of training.
            submitter = Submitter(trainer.experiment, run) if ranks.is_first() else None
            left, cache = trainer.prepare()
            if left and cache is not None:
                if submitter:
                    submitter.set_aside_earlier()
                trainer.train(left, cache)
            if submitter:
                trainer.write_oof()
                submitter.finish(trainer.device, clock)
        trainer.note(state="finished", reason=None)
    except Paused as pause:
        trainer.note(state="paused", reason=str(pause))


def end_session(claim: Claim, runs: Sequence[Run], clock: Clock, present: Run | None) -> str | None:
    """On Kaggle, put the best submission on top and hand on the caches. Returns whose submission it is."""
    whose = put_best_on_top(claim.quota, present)
    caches = Path(claim.host.output or "") / CACHES
    handover.carry_caches(runs, claim.quota, caches, lambda: clock.now() < clock.kill_at)
    return whose


def in_words(error: BaseException) -> str:
    """A child process has put its own error into words already."""
    return str(error) if isinstance(error, Failed) else describe(error)


def _record_failure(run: Run, error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt):
        run.note(state="paused", reason="it was interrupted twice")
        return
    run.note(state="failed", error=in_words(error))
    if isinstance(error, launcher.Hung):
        run.note(hangs=run.status.get("hangs", 0) + 1)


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


def release_last_error() -> None:
    """A notebook keeps its last error for the debugger, and with it the failed loop's model on the device."""
    error = getattr(sys, "last_value", None)
    if error is None:
        return
    while error:
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            frame.f_locals  # noqa: B018  (before Python 3.13, only this refreshes a frame's copy of its names)
        error = error.__context__
    gc.collect()
