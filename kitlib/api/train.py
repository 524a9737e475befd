"""inspect, train and resume. A session of training is guarded: a failure becomes a record, and no work is lost."""

import contextlib
import gc
import sys
import traceback
from pathlib import Path
from typing import Any

from kitlib.api import kernel
from kitlib.api.inference import put_best_on_top
from kitlib.api.places import absolute, chosen_run, located, open_experiment, relocated
from kitlib.api.series import chosen_experiment
from kitlib.base import ranks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.base.report import say, shout
from kitlib.base.tracebacks import describe
from kitlib.config import Config, changed
from kitlib.data.image_table import ImageTable
from kitlib.host.current import current_host
from kitlib.host.local import Host
from kitlib.inference import blend_file
from kitlib.loading.unreadable import Unreadable
from kitlib.runs import handover
from kitlib.runs.checkpoint import Checkpoints, Damaged, read_state
from kitlib.runs.claim import FAILED, Claim
from kitlib.runs.quota import size_of
from kitlib.session import devices
from kitlib.session import distributed as processes
from kitlib.session.clock import Clock, start_clock
from kitlib.training import hardware, launcher
from kitlib.training.diff import trains_further
from kitlib.training.experiment import CACHES
from kitlib.training.recipe import chosen_text
from kitlib.training.run import Run
from kitlib.training.settings import open_run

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
    config, _, words = chosen_experiment(config, host)
    if words:
        say(words)
    return _run_session(config, chosen_text(config.recipe), host)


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
    this_session: dict[str, Any] = {
        "out": out,
        "resume": "require",
        "session_steps": None,
        "accept_edits": False,
        "recipe": None,
    }
    this_session["lr"] = source.given_lr  # a run that has not trained yet chooses anew
    if old.labels == str(source.folder / "labels.csv"):
        this_session["labels"] = absolute(out) / "labels.csv"  # the copy, which stays when the source is gone
    config = located(changed(old, **{**this_session, **_machine(old, host), **settings}), host)
    text = (chosen_text(config.recipe) if config.recipe or config.accept_edits else None) or source.predicting_recipe
    source.show_recipe()
    return _run_session(config, text, host, source)


def _machine(old: Config, host: Host) -> dict[str, Any]:
    """What a resumed run takes from this session's machine rather than from the last one's."""
    found = devices.resolve("auto")
    moved = not devices.available(old.device) and found != "cpu"
    changes: dict[str, Any] = {"device": found, "precision": "auto"} if moved else {}
    if found != "cpu" and old.device != "cpu":
        changes["processes"] = None
    # A limit on Kaggle may be a competition's rule, which holds for every session.
    return {**changes, "hours": old.hours if host.output else Config().hours}


@hardware.flags_restored()
def _run_session(config: Config, text: str | None, host: Host, source: Run | None = None) -> Run:
    """`text` is the recipe, and `source` the run that the user chose to resume."""
    release_last_error()
    clock = start_clock(host, config.hours, config.margin_minutes, config.session_steps)
    count = hardware.process_count(config)
    processes.join()
    with Claim(Path(config.out or ""), host, config.name, config.output_gb).held() as claim:
        before = processes.on_first(lambda: _begin(config, text, claim, source))
        run, worth_keeping = Run(claim.folder, host), False
        step = run.status["step"]
        try:
            with clock.listening():
                _work(run, clock, count, claim.lock)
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
            claim.shield()
        if host.output and ranks.is_first():
            run.note(on_top=put_best_on_top(claim.quota, run))
            handover.carry_caches(run, claim.quota, host.output / CACHES, lambda: clock.now() < clock.kill_at)
    say(run.summary())
    return run


def _begin(config: Config, text: str | None, claim: Claim, source: Run | None) -> dict[Path, bytes]:
    """Returns the files to put back if this session gets nowhere."""
    host = claim.host
    claim.bring(config.resume, source.folder if source else None)
    # On Kaggle this run may be a stranger's output, whose code only `resume` may run, after showing it.
    before = open_run(config, text, trusted=source is not None or not host.output)
    run = Run(claim.folder, host)
    last = run.status
    # A typo leaves a finished run finished. In a saved version, though, the status is all that tells of a failure.
    if last["state"] == "finished" and not host.unattended:
        before[run.status_file] = run.status_file.read_bytes()
    run.note(state="running", error=None, reason=None, sessions=last["sessions"] + 1)
    if source is None:  # `resume` has shown the run's own
        say(kernel.which_recipe(config.recipe))
    claim.carry_others()
    blend_file.carry(host)
    if config.epochs and (not run.has_trained() or trains_further(run, config)):
        expected = bool(host.output) or last.get("device", "cpu") != "cpu"
        hardware.warn_of_an_idle_accelerator(config, "trains", expected)
    return before


def _work(run: Run, clock: Clock, count: int, lock: int | None) -> None:
    if processes.on_first(lambda: clock.left() <= 0):
        processes.on_first(lambda: run.note(state="paused", reason="the session's time is used up"))
    elif count > 1 or run.host.trains_apart:
        patience = MORE_PATIENCE ** run.status.get("hangs", 0)
        launcher.work_apart("kitlib.api.worker", run, clock, count, lock, patience)
    else:
        from kitlib.api import worker  # it imports timm, which a process that only supervises can do without

        worker.work(run.folder, clock, run.host)


def _record_failure(run: Run, error: BaseException, before: dict[Path, bytes]) -> None:
    if isinstance(error, KeyboardInterrupt):
        run.note(state="paused", reason="it was interrupted twice")
    else:
        hangs = run.status.get("hangs", 0) + isinstance(error, launcher.Hung)
        text = str(error) if isinstance(error, launcher.Failed) else describe(error)
        run.note(state="failed", error=text, hangs=hangs)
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
