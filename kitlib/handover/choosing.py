"""Which of the copies of a run goes on. Recipes' runs and the folders of `kit.Session` follow the same rules."""

from pathlib import Path
from typing import Any, NamedTuple

from kitlib.base import status
from kitlib.base.errors import UserError
from kitlib.base.files import read_json
from kitlib.base.report import warn
from kitlib.session.checkpoint import Checkpoints

RENAME = "For a new experiment, give the starter or `train` another `name` (or `out`)."


class Standing(NamedTuple):
    """How far one copy of a run has got."""

    folder: Path
    name: str
    run_id: str | None  # tells runs of one name apart; the first release gave sessions none
    trained: bool  # until then there is nothing to lose
    state: str
    step: int
    carried: bool  # the session that left it only carried it forward
    reach: tuple[int, ...]  # orders the copies; names and file times say nothing


def of_run(folder: Path) -> Standing:
    settings, now = read_json(folder / "settings.json", 1), status.read(folder / status.OF_RUN)
    try:
        name, run_id = settings["config"]["name"], settings["run_id"]
    except (KeyError, TypeError):
        raise UserError(f"{folder / 'settings.json'} is not a run's.\nRestore it from an earlier copy.") from None
    trained = any(folder.glob("fold*/*.ckpt"))
    return _standing(folder, name, trained, now | {"run_id": run_id})


def of_session(folder: Path, name: str) -> Standing:
    now, checkpoints = status.read(folder / status.OF_SESSION), Checkpoints(folder)
    if "epoch" not in now and (latest := checkpoints.latest()):
        now |= {"epoch": latest["loop"]["epoch"], "step": latest["loop"]["steps"]}
    return _standing(folder, name, bool(checkpoints.numbered()), now)


def _standing(folder: Path, name: str, trained: bool, now: dict[str, Any]) -> Standing:
    reach = (now["step"], now.get("epoch", 0), now["sessions"])
    return Standing(
        folder, name, now.get("run_id"), trained, now["state"], now["step"], now.get("carried", False), reach
    )


def furthest(copies: list[Standing]) -> Standing:
    """The first among equals."""
    trained = [copy for copy in copies if copy.trained]
    if len({copy.run_id for copy in trained} - {None}) > 1:
        listing = "".join(f"\n    {copy.folder}: {copy.state}, step {copy.step:,}" for copy in trained)
        raise UserError(
            f"Different runs are named {copies[0].name!r}:{listing}\nRemove the inputs that you do not mean."
        )
    return max(trained or copies, key=lambda copy: copy.reach)


def going_on(name: str, out: Path, here: Standing | None, attached: list[Standing], resume: str) -> Standing | None:
    """`here` is what `out` holds already. None means a new run."""
    if here and here.trained and resume == "never":
        raise UserError(f'{out} already holds the run {name!r}, and resume="never" does not overwrite it.\n{RENAME}')
    if attached and resume == "never":
        warn(f'resume="never", so the attached run {name!r} is not continued, and this output will not hold it.')
        attached = []
    if here and here.trained:
        strangers = [copy for copy in attached if copy.run_id not in (None, here.run_id)]
        for copy in strangers:
            warn(f"{copy.folder} is another run of the same name. The one in {out} goes on.")
        attached = [copy for copy in attached if copy not in strangers]
    found = [here, *attached] if here else attached
    if not found and resume == "require":
        raise not_found(name, out)
    return furthest(found) if found else None


def not_found(name: str, out: Path) -> UserError:
    return UserError(
        f'resume="require", but no run named {name!r} is in {out} or among the inputs.\n'
        "On Kaggle, choose Add Input > Your Work, and attach the notebook whose last version holds it."
    )
