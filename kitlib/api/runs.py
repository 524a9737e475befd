"""inspect, train and resume."""

from typing import Any

from kitlib.api import hosting, kernel
from kitlib.api.experiments import chosen_experiment
from kitlib.api.guard import run_session
from kitlib.api.locating import absolute, chosen_run, located, open_experiment, relocated
from kitlib.base.checks import Location
from kitlib.base.host import Host
from kitlib.base.report import say
from kitlib.config import Config, changed
from kitlib.data.dataset import Dataset
from kitlib.session import devices
from kitlib.training import hardware
from kitlib.training.recipe import chosen_text
from kitlib.training.run import Run


def inspect(config: Config) -> Dataset:
    """Print what was understood of the data and what looks wrong with it. Returns the data, with its `table`.

    config: the settings that name the data.

    Example: data = kit.inspect(config)
    """
    experiment = open_experiment(config, hosting.current(), anew=True)
    kernel.say_and_remember(experiment.describe())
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


def _machine(old: Config, host: Host) -> dict[str, Any]:
    """What a resumed run takes from this session's machine rather than from the last one's."""
    found = devices.resolve("auto")
    moved = not devices.available(old.device) and found != "cpu"
    changes: dict[str, Any] = {"device": found, "precision": "auto"} if moved else {}
    if found != "cpu" and old.device != "cpu":
        changes["processes"] = None
    # A limit on Kaggle may be a competition's rule, which holds for every session.
    return {**changes, "hours": old.hours if host.output else Config().hours}
