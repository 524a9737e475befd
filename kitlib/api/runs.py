"""inspect, train, resume and predict."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from kitlib.api import hosting, kernel
from kitlib.api.guard import run_session, warn_of_an_idle_accelerator
from kitlib.api.locating import (
    absolute,
    chosen_run,
    every_run,
    located,
    open_experiment,
    relocated,
    resolved,
    sample_beside,
)
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.host import Host
from kitlib.base.report import say, warn
from kitlib.config import Config, changed
from kitlib.feed.dataset import Dataset
from kitlib.session import devices
from kitlib.training import hardware
from kitlib.training.recipe import chosen_text, default_text, difference
from kitlib.training.run import Run


def inspect(config: Config) -> Dataset:
    """Print what was understood of the data."""
    experiment = open_experiment(config, hosting.current(), anew=True)
    say(experiment.describe())
    return experiment.data


def train(config: Config) -> Run:
    """Start the run, or go on with it, until it is finished or this session's time is nearly up."""
    host = hosting.current()
    config = resolved(config, host)
    if not config.recipe:
        kernel.warn_of_an_unseen_recipe()
    return run_session(config, chosen_text(config.recipe), host)


def resume(run: Run | Location | None = None, out: Location | None = None, **settings: Any) -> Run:
    """Go on with a run's own settings and recipe. With `out`, or among Kaggle's inputs, its folder is only read."""
    host = hosting.current()
    source = chosen_run(run, host)
    old = source.config if settings.get("data") else relocated(source.config, host)
    old = changed(old, lr=source.given_lr)  # a run that has not trained yet chooses anew
    if out is None:
        out = host.output / source.name if host.output and not host.keeps(source.folder) else source.folder
    this_session = {"out": out, "resume": "require", "session_steps": None, "accept_edits": False, "recipe": None}
    if old.labels == str(source.folder / "labels.csv"):
        this_session["labels"] = absolute(out) / "labels.csv"  # the copy, which stays when the source is gone
    config = located(changed(old, **{**this_session, **_machine(old, host), **settings}), host)
    text = (chosen_text(config.recipe) if config.recipe or config.accept_edits else None) or source.recipe
    _show_recipe(source)
    return run_session(config, text, host, source)


def predict(
    runs: Run | Location | Sequence[Run | Location] | None = None,
    data: Location | None = None,
    out: Location = "submission.csv",
    sample: Location | None = None,
    *,
    weights: str = "best",
    tta: int | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Average the folds of one run or several (on Kaggle by default all that are attached or made), and write `out`."""
    from kitlib.training.predicting import (
        prediction,  # it imports timm, which a process that only supervises can do without
    )

    if weights not in ("best", "last"):
        raise UserError(f'weights={weights!r} is not known.\nUse "best" or "last".')
    if (out := Path(out).expanduser()).is_dir():
        raise UserError(f"out={str(out)!r} is a folder.\nGive a file, such as submission.csv.")
    host = hosting.current()
    chosen = _runs_to_average(runs, host)
    config = located(chosen[0].config if data else relocated(chosen[0].config, host), host)
    precision = "fp32" if config.precision == "fp32" else "auto"  # a run that asked for fp32 may overflow in less
    config = changed(config, device=device, precision=precision, compile=False, tta=config.tta if tta is None else tta)
    warn_of_an_idle_accelerator(config, "predicts", bool(host.output))
    path = host.locate(Path(data or config.test or config.data or "").expanduser())
    if sample:
        sample = host.locate(Path(sample))
    elif data:
        sample = sample_beside(path, None)
    else:  # the one that training followed
        sample = config.sample or sample_beside(path, config.data)
    tests = [_test_data(run, config, path, sample) for run in chosen]
    for run, test in zip(chosen, tests, strict=True):
        if not test.ids.equals(tests[0].ids):
            raise UserError(
                f"{run.name!r} and {chosen[0].name!r} read other test rows from {path}.\n"
                "Average only runs whose recipes list the same rows."
            )
    for problem in tests[0].problems:
        warn(f"Test data: {problem}")
    with hardware.flags_restored():
        prediction.submit(chosen, tests, out, config, hardware.device_for(config, chosen), which=weights)
    return pd.read_csv(out, converters={0: str}, keep_default_na=False)


def _test_data(run: Run, config: Config, path: Path, sample: Location | None) -> Dataset:
    test = run.load_recipe().reader(config).test(path, run.schema, sample)
    if test is None:
        raise UserError(f"The recipe of {run.name!r} finds no test data in {path}.\nLet its table list the test rows.")
    return test


def _machine(old: Config, host: Host) -> dict[str, Any]:
    """What a resumed run takes from this session's machine rather than from the last one's."""
    found = devices.resolve("auto")
    moved = not devices.available(old.device) and found != "cpu"
    changes: dict[str, Any] = {"device": found, "precision": "auto"} if moved else {}
    if found != "cpu" and old.device != "cpu":
        changes["processes"] = None
    # A limit on Kaggle may be a competition's rule, which holds for every session.
    return {**changes, "hours": old.hours if host.output else Config().hours}


def _runs_to_average(runs: Any, host: Host) -> list[Run]:
    several = isinstance(runs, Iterable) and not isinstance(runs, str)
    chosen = every_run(host) if runs is None else [chosen_run(run, host) for run in (runs if several else [runs])]
    if not chosen:
        raise UserError("The list of runs is empty.\nName at least one, or leave `runs` out.")
    for run in chosen:
        if not run.has_trained() and not run.folds_with("*.safetensors"):
            raise UserError(f"The run in {run.folder} has not trained yet.\nResume it until a fold has finished.")
        _show_recipe(run)
        if run.state != "finished":
            warn(f"The run {run.name!r} is {run.state}, not finished. It predicts with what it has so far.")
    return chosen


def _show_recipe(run: Run) -> None:
    """A saved recipe is code, so it is shown before it runs."""
    for name in ("recipe_defaults.py", "recipe.py"):
        if difference(default_text(), text := run.text(name)):
            say(f"{run.folder / name} is about to run:\n\n{text.strip()}\n")
