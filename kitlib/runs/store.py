"""A run's folder, and the search for runs: in the output and among the inputs."""

import re
from pathlib import Path
from typing import Any

from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import write_json
from kitlib.base.report import warn
from kitlib.host import status
from kitlib.host.local import Host
from kitlib.runs import migrate
from kitlib.runs.checkpoint import Checkpoints

RENAME = "For a new experiment, give the starter or `train` another `name` (or `out`)."
COPYING = ".copying"  # marks a folder while a run is copied into it
# What follows from the data and the settings, and is pinned only once the run has trained on it.
DERIVED = (
    "data.json",
    "folds.ckpt",
    "cache-used.json",
    "rate.json",
    "budget.json",
    "augment.json",
    "validation.json",
    "start.safetensors",
    "fold*/task.json",
    "fold*/levels.json",
    "fold*/start.safetensors",
)


class RunFolder:
    """The folder of a recipe's run or, given the `session` name that it goes by, of a `kit.Session`.

    It is read anew each time, so that it stays true while training goes on.
    """

    def __init__(self, folder: Location, host: Host | None = None, session: str | None = None) -> None:
        self.folder, self.host, self.session = Path(folder), host or Host(), session
        self.status_file = self.folder / (status.OF_RUN if session is None else status.OF_SESSION)

    def read(self, name: str) -> dict[str, Any]:
        return migrate.read_json(self.folder / f"{name}.json")

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.folder / f"{name}.json", content, migrate.VERSION)

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.json").is_file()

    def text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"{self.folder / name} is missing or damaged.\nRestore it from an earlier copy.") from error

    def remove(self, *patterns: str) -> None:
        for path in [path for pattern in patterns for path in self.folder.glob(pattern)]:
            path.unlink()

    @property
    def name(self) -> str:
        """The name that tells this experiment from others."""
        return self._settings()["config"]["name"] if self.session is None else self.session

    @property
    def run_id(self) -> str | None:
        """Tells runs of one name apart. The sessions of 0.1.0 have none."""
        return self._settings()["run_id"] if self.session is None else self.status.get("run_id")

    def _settings(self) -> dict[str, Any]:
        stored = self.read("settings")
        if "run_id" not in stored or not isinstance(stored.get("config"), dict) or "name" not in stored["config"]:
            raise UserError(f"{self.folder / 'settings.json'} is not a run's.\nRestore it from an earlier copy.")
        return stored

    @property
    def status(self) -> dict[str, Any]:
        """How the run stands: `state`, `step`, `total_steps`, `sessions`, `metric`, `score`, `error` and more."""
        now = status.read(self.status_file)
        if self.session is not None and "epoch" not in now:  # the file is only a report, and may be lost
            latest = Checkpoints(self.folder).latest()
            if latest:
                now |= {"epoch": latest["loop"]["epoch"], "step": latest["loop"]["steps"]}
        return now

    def note(self, **changes: Any) -> None:
        status.note(self.status_file, **changes)

    @property
    def state(self) -> str:
        """One of "running", "paused", "failed" and "finished"."""
        return self.status["state"]

    @property
    def step(self) -> int:
        return self.status["step"]

    @property
    def carried(self) -> bool:
        """Whether the session that left this copy only carried it forward."""
        return self.status.get("carried", False)

    @property
    def is_added(self) -> bool:
        """Whether it only holds predictions, which `kit.add_run` was given."""
        return self.status.get("added", False)

    def require_trainable(self) -> None:
        if self.is_added:
            raise UserError(f"{self.folder} holds predictions from kit.add_run, and no model.\nChoose another `name`.")

    @property
    def progress(self) -> tuple[int, int, int]:
        """Orders the copies of a run. The names of inputs and the times of files say nothing."""
        now = self.status
        return now["step"], now.get("epoch", 0), now["sessions"]

    def folds_with(self, pattern: str) -> list[int]:
        names = {path.parent.name for path in self.folder.glob(f"fold*/{pattern}")}
        return sorted(int(name[4:]) for name in names if re.fullmatch(r"fold\d+", name))

    def has_trained(self) -> bool:
        """Until then there is nothing to lose, and any setting may change."""
        return bool(self.folds_with("*.ckpt") if self.session is None else Checkpoints(self.folder).numbered())

    def exists(self) -> bool:
        """A copy that was cut short is no run. That of a recipe's run lacks settings.json, which is copied last."""
        if self.session is None:
            return self.has("settings")
        return self.has_trained() and not (self.folder / COPYING).exists()

    def standing(self) -> str:
        return f"{self.state}, step {self.step:,}"


def runs_folder(host: Host) -> Path:
    return host.output or Path("runs")


def known_runs(host: Host) -> list[RunFolder]:
    """Every copy of the recipes' runs that are in the output or attached."""
    return runs_in(runs_folder(host), "**/" if host.output else "*/") + attached_runs(host)


def runs_in(folder: Path, pattern: str = "*/") -> list[RunFolder]:
    return readable([RunFolder(place) for place in sorted(folder.glob(pattern)) if status.is_run(place)])


def attached_runs(host: Host, wanted: str | None = None) -> list[RunFolder]:
    return readable([RunFolder(attached.folder, host) for attached in host.runs()], wanted)


def readable(runs: list[RunFolder], wanted: str | None = None) -> list[RunFolder]:
    """A damaged run does not hide the others. It is an error only where it may be the `wanted` one."""
    found = []
    for run in runs:
        try:
            run.run_id  # noqa: B018  (it reads the run)
        except UserError as error:
            if run.folder.name == wanted:
                raise
            warn(f"A run is passed over: {error}")
        else:
            found.append(run)
    return found


def each_once(runs: list[RunFolder]) -> list[RunFolder]:
    """The furthest copy of each."""
    copies: dict[str | None, list[RunFolder]] = {}
    for run in runs:
        copies.setdefault(run.run_id, []).append(run)
    return [furthest(same) for same in copies.values()]


def furthest(copies: list[RunFolder]) -> RunFolder:
    """The first among equals."""
    trained = [copy for copy in copies if copy.has_trained()]
    if len({copy.run_id for copy in trained} - {None}) > 1:
        listing = "".join(f"\n    {copy.folder}: {copy.standing()}" for copy in trained)
        raise UserError(
            f"Different runs are named {copies[0].name!r}:{listing}\nRemove the inputs that you do not mean."
        )
    return max(trained or copies, key=lambda copy: copy.progress)


def not_found(name: str, out: Path) -> UserError:
    return UserError(
        f'resume="require", but no run named {name!r} is in {out} or among the inputs.\n'
        "On Kaggle, choose Add Input > Your Work, and attach the notebook whose last version holds it."
    )
