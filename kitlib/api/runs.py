"""inspect, train, resume and predict."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from kitlib.api import blends, hosting, kernel
from kitlib.api.asking import Request, as_written, file_to_write
from kitlib.api.experiments import chosen_experiment
from kitlib.api.guard import run_session, warn_of_an_idle_accelerator
from kitlib.api.locating import absolute, chosen_run, every_run, located, open_experiment, relocated
from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.host import Host
from kitlib.base.report import say, warn
from kitlib.config import Config, changed
from kitlib.feed.dataset import Dataset
from kitlib.session import devices
from kitlib.training import hardware
from kitlib.training.recipes.recipe import chosen_text
from kitlib.training.run import Run


def inspect(config: Config) -> Dataset:
    """Print what was understood of the data and what looks wrong with it. Returns the data, with its `table`.

    config: the settings that name the data.

    Example: data = kit.inspect(config)
    """
    experiment = open_experiment(config, hosting.current(), anew=True)
    say(experiment.describe())
    return experiment.data


@hardware.flags_restored()
def train(config: Config) -> Run:
    """Start the run, or go on with it, until it is finished or this session's time is nearly up. Returns the run.

    config: the settings. The model and the loop are those of the %%recipe cell that ran last, or of `config.recipe`.

    Example: run = kit.train(kit.Config(data="images", epochs=10, folds=1))
    """
    host = hosting.current()
    if isinstance(config, Config) and not config.recipe:  # first, as a cell that was not run may explain a refusal
        kernel.warn_of_an_unseen_recipe()
    config, _, words = chosen_experiment(config, host)
    if words:
        say(words)
    return run_session(config, chosen_text(config.recipe), host)


def resume(run: Run | Location | None = None, out: Location | None = None, **settings: Any) -> Run:
    """Go on with a run's own settings and recipe. Returns the run.

    run: a run, its name or its folder. None takes the one that `kit.find_run` finds.
    out: the folder to go on in. With it, or among Kaggle's inputs, the run's own folder is only read.
    settings: those of `kit.Config` that are to change, such as `hours`, more `epochs`, or where the `data` is now.

    Example: run = kit.resume("first", epochs=20)
    """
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
    text = (chosen_text(config.recipe) if config.recipe or config.accept_edits else None) or source.predicting_recipe
    source.show_recipe()
    return run_session(config, text, host, source)


@hardware.flags_restored()
def predict(
    runs: Run | Location | Sequence[Run | Location] | Mapping[Run | Location, float] | blends.Blend | None = None,
    data: Location | None = None,
    out: Location = "submission.csv",
    sample: Location | None = None,
    *,
    weights: str = "best",
    tta: int | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Predict the test images with the folds of one run, of several or of a blend, write `out`, and return it.

    runs: a run, its name or its folder; a list, for the plain mean; a dict that gives each a weight; or a blend or its
        file. None takes the saved blend if no run has trained since, and else all runs that are here or attached.
    data: the test images. None takes those beside the training data.
    out: the file to write.
    sample: the sample submission. None takes the one beside the data.
    weights: "best" for each fold's best epoch, or "last".
    tta: the views of each image that are averaged, from 1 to 8. None does as the run did.
    device: "auto", "cpu", "cuda" or "xla".

    Example:
        kit.predict({"large": 0.7, "small": 0.3}, out="submission.csv")
    """
    from kitlib.training.predicting import (
        prediction,  # it imports timm, which a process that only supervises can do without
    )

    host, out = hosting.current(), file_to_write(out)
    request = Request(host, data, sample, weights, tta, device)
    if blend := blends.meant(runs, host):
        return blends.submit(blend, request, out)
    shares = _shares(runs) if isinstance(runs, Mapping) else None
    chosen = _runs_to_average(shares or runs, host)
    config = request.config(chosen[0])
    warn_of_an_idle_accelerator(config, "predicts", bool(host.output))
    tests = [request.test(run, run.load_recipe().reader(config)) for run in chosen]
    for run, test in zip(chosen, tests, strict=True):
        if not test.ids.equals(tests[0].ids):
            raise UserError(
                f"{run.name!r} and {chosen[0].name!r} read other test rows from {data or config.test or config.data}.\n"
                "Average only runs whose recipes list the same rows."
            )
    for problem in tests[0].problems:
        warn(f"Test data: {problem}")
    used = hardware.device_for(config, chosen)
    prediction.submit(chosen, tests, out, config, used, which=weights, shares=list((shares or {}).values()))
    return as_written(out)


def _shares(weights: Mapping[Any, Any]) -> dict[Any, float]:
    """Without the runs whose weight is 0."""
    for run, weight in weights.items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            name = run.name if isinstance(run, Run) else str(run)
            raise UserError(f"The weight of {name!r} is {weight!r}.\nGive each run a number of at least 0.")
    if not (total := sum(weights.values())):
        raise UserError("No run has a weight above 0.\nGive at least one run a weight.")
    return {run: float(weight / total) for run, weight in weights.items() if weight}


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
        run.show_recipe()
        if run.state != "finished":
            warn(f"The run {run.name!r} is {run.state}, not finished. It predicts with what it has so far.")
    return chosen
