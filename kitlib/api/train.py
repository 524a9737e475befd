"""inspect, train and resume. Each session of a run is guarded: a failure is recorded, and no work is lost."""

import contextlib
import gc
import re
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

from kitlib.api import kernel
from kitlib.api.inference import put_best_on_top
from kitlib.api.places import chosen_experiment, chosen_run, located, open_experiment, relocated, resolved
from kitlib.base import ranks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.base.report import say, shout
from kitlib.base.tracebacks import describe
from kitlib.config import Config, changed
from kitlib.data.image_table import ImageTable
from kitlib.host.cells import current_shell
from kitlib.host.current import current_host
from kitlib.host.local import Host
from kitlib.inference.blend import carry_blends
from kitlib.inference.ensemble import Submitter
from kitlib.loading.cached import CACHES
from kitlib.loading.limits import Unreadable
from kitlib.runs.claim import FAILED, Claim
from kitlib.runs.store import carry_caches
from kitlib.session import devices, distributed
from kitlib.session.clock import Clock, Paused, start_clock
from kitlib.training import hardware, launcher
from kitlib.training.diff import Backup, has_work_left, open_run
from kitlib.training.recipe import chosen_text
from kitlib.training.run import Run
from kitlib.training.trainer import Trainer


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
    config, _, words = chosen_experiment(config, text, host)
    if words:
        say(words)
    return _run_session(config, text, host)


def resume(run: Run | Location | None = None, out: Location | None = None, **settings: Any) -> Run:
    """Go on with a run's own settings and recipe. Returns the run.

    run: a run, its name or its folder. None takes the one that `kit.find_run` finds.
    out: the folder to go on in. With it, or among Kaggle's inputs, the run's own folder is only read.
    settings: those of `kit.Config` that are to change, such as `hours`, more `epochs`, or where the `data` is now.

    Example: run = kit.resume("first", epochs=20)
    """
    host = current_host()
    source = chosen_run(run, host)
    old = source.config if settings.get("data") else relocated(source.config, host)
    if out is None:
        out = host.output / source.name if host.output and not host.keeps(source.folder) else source.folder
    anew = _not_inherited(old, host) | {"out": out, "lr": source.given_lr}  # one that has not trained chooses again
    if old.labels == str(source.folder / "labels.csv"):
        anew["labels"] = Path(out).expanduser().absolute() / "labels.csv"  # the copy outlasts its source
    if "epochs" in settings:
        anew["budget_hours"] = None
    config = located(changed(old, **anew | settings), host)
    edited = chosen_text(config.recipe) if config.recipe or config.accept_edits else None
    source.show_recipe()
    return _run_session(config, edited or source.recipe, host, source)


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


def require_a_kept_folder(config: Config, host: Host) -> None:
    """Nobody reads a saved version's warnings in time. A folder that `tempfile` made is meant to be thrown away."""
    out = Path(config.out or "")
    if not (host.output and host.shields_errors and config.epochs) or host.keeps(out):
        return
    temporary = Path(tempfile.gettempdir()), host.scratch()
    if not any(one.parent in temporary and re.fullmatch(r"tmp\w{8}", one.name) for one in (out, *out.parents)):
        raise UserError(
            f"{out} is not in {host.output}, so the run would be gone when this version ends.\n"
            "Leave `out` unset. For a run that you do not want to keep, set out=tempfile.mkdtemp()."
        )


@hardware.flags_restored()
def _run_session(config: Config, text: str | None, host: Host, source: Run | None = None) -> Run:
    """`text` is the recipe, and `source` the run that the user chose to resume."""
    require_a_kept_folder(config, host)
    release_last_error()
    clock = start_clock(host, config.hours, config.margin_minutes, config.session_steps)
    count = hardware.process_count(config)
    distributed.join()
    with Claim(Path(config.out or ""), host, config.name, config.output_gb).held() as claim:
        backup = distributed.on_first(lambda: begin_session(config, text, claim, source))
        if source is None:  # `resume` has shown the run's own
            say(kernel.which_recipe(config.recipe))
        run = Run(claim.folder, host)
        if has_work_left(run, config):
            hardware.warn_of_an_idle_accelerator(config, "trains", bool(host.output))
        try:
            guarded_work(run, clock, count, claim, backup)
        except Exception as error:
            # An unreadable image is found by building the cache, which may have taken hours.
            if not (host.shields_errors and (run.has_trained() or isinstance(error, Unreadable))):
                raise
            shout(FAILED)
        claim.shield()
        if host.output and ranks.is_first():
            run.note(on_top=end_session(claim, clock, run))
    summary = run.summary()
    # A notebook's last cell shows all of it. An error, or how a saved version goes on, is not left for that.
    is_urgent = run.state == "failed" or (run.state == "paused" and host.unattended)
    if current_shell() is not None and not is_urgent:
        summary = f"{summary.splitlines()[0]} Show the run in a cell to see what comes next."
    say(summary)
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
    if last["state"] != "finished" or host.unattended:
        backup.pop(run.status_file, None)
    run.note(state="running", error=None, reason=None, on_top=None, sessions=last["sessions"] + 1)
    claim.carry_others()
    carry_blends(host)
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
                launcher.work_apart(__name__, run, clock, count, claim.lock, lane)
            else:
                work(run.folder, clock, run.host)
    except BaseException as error:
        if ranks.is_first():
            with contextlib.suppress(UserError, OSError):  # on a full disk the first error is the one to show
                if isinstance(error, KeyboardInterrupt):
                    run.note(state="paused", reason="it was interrupted twice")
                else:
                    run.note(state="failed", error=describe(error))
                for path, content in backup.items() if run.step == step else ():
                    write_whole(path, content)
        raise


def work(folder: Path, clock: Clock, host: Host) -> None:
    """One session's work on a run, in each process that trains. It leaves the run paused or finished, or raises."""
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


def end_session(claim: Claim, clock: Clock, present: Run | None) -> str | None:
    """On Kaggle, put the best submission on top and hand on the caches. Returns whose submission it is."""
    whose = put_best_on_top(claim.quota, present)
    if claim.host.output and not claim.host.scoring:
        carry_caches(claim.quota, claim.host.output / CACHES, lambda: clock.now() < clock.kill_at)
    return whose


def release_last_error() -> None:
    """A notebook keeps its last error for the debugger, and with it the failed loop's model on the device."""
    last = error = getattr(sys, "last_value", None)
    while error:
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            frame.f_locals  # noqa: B018  (before Python 3.13, only this refreshes a frame's copy of its names)
        error = error.__context__
    if last:
        gc.collect()
