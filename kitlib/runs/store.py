"""The store of runs: a run's folder, the search for runs, and copying them from the inputs into this session's output.

On Kaggle that output is all that the next session will see, so it has to hold every run.
"""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.base.files import size_of, write_json, write_whole, writing
from kitlib.base.report import say, warn
from kitlib.host import status
from kitlib.host.local import Host, is_submission
from kitlib.runs import migrate
from kitlib.runs.checkpoint import Checkpoints
from kitlib.runs.quota import ELSEWHERE, DiskQuota, OutputFull

RENAME = "For a new experiment, give the starter or `train` another `name` (or `out`)."
COPYING = ".copying"  # marks a folder while a run is copied into it
CHUNK_BYTES = 64 << 20
# What follows from the data and the settings, and is pinned only once the run has trained on it.
DERIVED = (
    *(f"{name}.json" for name in ("data", "cache-used", "rate", "budget", "augment", "validation")),
    *("folds.ckpt", "start.safetensors", "fold*/task.json", "fold*/levels.json", "fold*/start.safetensors"),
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

    def standing(self) -> str:
        return f"{self.state}, step {self.step:,}"

    def folds_with(self, pattern: str) -> list[int]:
        names = {path.parent.name for path in self.folder.glob(f"fold*/{pattern}")}
        return sorted(int(name[4:]) for name in names if re.fullmatch(r"fold\d+", name))

    def has_trained(self) -> bool:
        """Until then there is nothing to lose, and any setting may change."""
        return bool(self.folds_with("*.ckpt") if self.session is None else Checkpoints(self.folder).numbered())

    def exists(self) -> bool:
        """A copy that was cut short is no run."""
        is_there = self.has("settings") if self.session is None else self.has_trained()
        return is_there and not (self.folder / COPYING).exists()


def runs_folder(host: Host) -> Path:
    return host.output or Path("runs")


def known_runs(host: Host) -> list[RunFolder]:
    """Every copy of the recipes' runs that are in the output or attached."""
    return runs_in(runs_folder(host), "**/" if host.output else "*/") + attached_runs(host)


def runs_in(folder: Path, pattern: str = "*/") -> list[RunFolder]:
    return _readable([RunFolder(place) for place in sorted(folder.glob(pattern)) if status.is_run(place)])


def attached_runs(host: Host, wanted: str | None = None) -> list[RunFolder]:
    return _readable([RunFolder(attached.folder, host) for attached in host.runs()], wanted)


def _readable(runs: list[RunFolder], wanted: str | None = None) -> list[RunFolder]:
    """A damaged run does not hide the others. It is an error only where it may be the `wanted` one."""
    found = []
    for run in runs:
        try:
            run.run_id  # noqa: B018  (it reads the run)
            found.append(run)
        except UserError as error:
            if run.folder.name == wanted:
                raise
            warn(f"A run is passed over: {error}")
    return found


def each_once(runs: list[RunFolder]) -> list[RunFolder]:
    """The furthest copy of each."""
    ids = [run.run_id for run in runs]
    return [furthest([run for run, its in zip(runs, ids, strict=True) if its == one]) for one in dict.fromkeys(ids)]


def furthest(copies: list[RunFolder]) -> RunFolder:
    """The first among equals. The names of inputs and the times of files say nothing."""
    trained = [copy for copy in copies if copy.has_trained()]
    if len({copy.run_id for copy in trained} - {None}) > 1:
        listing = "".join(f"\n    {copy.folder}: {copy.standing()}" for copy in trained)
        raise UserError(f"Different runs are named {copies[0].name!r}:{listing}\nRemove those that you do not mean.")
    return max(trained or copies, key=lambda copy: (copy.step, copy.status.get("epoch", 0), copy.status["sessions"]))


def bring_run(out: Path, name: str, resume: str, source: Path | None, quota: DiskQuota) -> None:
    """Make `out` the copy of a recipe's run that goes on, if there is one. `source` is the user's choice of it."""
    here = RunFolder(out, quota.host)
    if here.exists() and here.name != name:
        raise UserError(f"{out} holds the run {here.name!r}, not {name!r}.\nChoose another `out`.")
    if not (here.exists() or here.status_file.exists() or (out / COPYING).exists()):
        written = ("recipe.py", "labels.csv", "history.csv", "submission.csv", "fold*/*.ckpt")
        for path in (path for pattern in written for path in out.glob(pattern)):
            raise UserError(f"{out} holds a {path.name} that the run would overwrite.\nChoose an empty `out`.")
    others = [RunFolder(source)] if source else [run for run in attached_runs(quota.host, name) if run.name == name]
    _bring(name, here, others, resume, quota)


def bring_session(out: Path, resume: str, quota: DiskQuota) -> None:
    """The same for the folder of a `kit.Session`, which is known by its place in the output."""
    host = quota.host
    place = PurePosixPath(out.resolve().relative_to(host.output.resolve())) if host.output and host.keeps(out) else None
    name = str(place or out)
    others = [RunFolder(found.folder, host, name) for found in host.sessions(place) if found.place == place]
    _bring(name, RunFolder(out, host, name), others, resume, quota)


def _bring(name: str, here: RunFolder, others: list[RunFolder], resume: str, quota: DiskQuota) -> None:
    out = here.folder
    if resume == "never" and here.exists() and here.has_trained():
        raise UserError(f'{out} already holds the run {name!r}, and resume="never" does not overwrite it.\n{RENAME}')
    if resume == "never" and others:
        warn(f'resume="never", so the attached run {name!r} is not continued, and this output will not hold it.')
        others = []
    copies = [here, *others] if here.exists() else others
    if copies:
        best = furthest(copies)
        if best is not here:
            say(f"Copying the run from {best.folder}.")
            _copy_run(best, out, quota, drop_runs=True)
    elif resume == "require":
        raise UserError(
            f'resume="require", but no run named {name!r} is in {out} or among the inputs.\n'
            "On Kaggle, choose Add Input > Your Work, and attach the notebook whose last version holds it."
        )
    elif (out / COPYING).exists() or any(out.glob("fold*/checkpoint-*") if here.session is None else ()):
        raise UserError(f"{out} holds a run that was cut short or has lost files.\nResume that again, or delete {out}.")


def carry_others(own: Path, own_name: str | None, quota: DiskQuota) -> None:
    """Copy every attached run but the one at work, unfinished ones first."""
    host = quota.host
    places = {RunFolder(folder): place if place.parts else PurePosixPath(folder.name) for place, folder in host.runs()}
    places |= {RunFolder(folder, session=str(place)): place for place, folder in host.sessions()}
    copies: dict[Path, list[RunFolder]] = {}
    for run in _readable(list(places)):
        copies.setdefault(Path(host.output or "") / places[run], []).append(run)
    for out, same in sorted(copies.items(), key=lambda item: all(run.state == "finished" for run in item[1])):
        is_own = out.resolve() == own.resolve() or same[0].name == own_name
        if is_own or RunFolder(out, session=same[0].session).exists():
            continue
        try:
            run = furthest(same)
            if status.is_run(out.parent) or (run.session is None and own.resolve().is_relative_to(out.resolve())):
                raise UserError(f"{out} is taken.")  # a run and a kit.Session may both have a first/fold0
            if run.has_trained() or run.status.get("added"):
                _copy_run(run, out, quota, drop_runs=False)
                RunFolder(out, session=run.session).note(carried=True)
                say(f"Carried forward: the run {run.name!r} ({run.standing()}).")
        except UserError as error:
            warn(f"This version will not hold the run {same[0].name!r}. {ELSEWHERE}\n{error}")


def _copy_run(run: RunFolder, out: Path, quota: DiskQuota, drop_runs: bool) -> None:
    """With the user's own files beside it in its output, such as best.pt."""
    here = RunFolder(out, session=run.session)
    names = [name for name in _files(run.folder) if not (run.session == "." and is_submission(name))]
    needed = size_of(run.folder) - (size_of(out) if here.exists() else 0)
    if quota.host.keeps(out) and not quota.make_room(needed, drop_runs):
        raise OutputFull(f"{run.folder} does not fit in the output's {quota.output_gb:g} GiB.\n{quota.largest()}")
    if not (here.exists() or (out / COPYING).exists()):  # what this session wrote there, such as a new log, stays
        for name in set(_files(out)) & set(names) - {Path(here.status_file.name)}:
            aside = (out / name).rename(out / name.with_stem(f"{name.stem}.before-resuming"))
            warn(f"The attached run has a {name} too, which takes its place. This session's is now {aside}.")
    write_whole(out / COPYING)
    here.remove(*(("settings.json", "fold*/*.ckpt", *DERIVED) if run.session is None else ("checkpoint-*.ckpt",)))
    for name in sorted(names, key=lambda name: name == Path("settings.json")):  # last, as it makes the folder a run
        _copy_file(run.folder / name, out / name)
    (out / COPYING).unlink()
    for place, file in quota.host.files_beside(run.folder):
        target = Path(quota.host.output or "") / place
        if target.exists():
            continue
        if quota.make_room(size_of(file), drop_runs=False):
            _copy_file(file, target)
        else:
            warn(f"There is no room in the output for {place}. {ELSEWHERE}")


def carry_caches(quota: DiskQuota, into: Path, has_time: Callable[[], bool]) -> None:
    """Copy the attached caches that this session has not, as far as room and time allow. A cut one is only shorter."""
    host, output = quota.host, Path(quota.host.output or "")
    statuses = [RunFolder(path.parent).status for path in output.rglob("recipe_defaults.py")]
    names = {Path(found.get("cache") or "*").name for found in statuses}  # a run that has yet to choose may use any
    present = {path.parent.name: path for path in output.rglob("images.bin")}  # `cache` may have put them elsewhere
    for source in (path for folder in host.caches() for path in folder.glob("*/images.bin")):
        target = present.get(source.parent.name, into / source.parent.name / source.name)
        if not (names & {"*", source.parent.name} and 0 < size_of(source) - size_of(target) <= quota.free()):
            continue
        for name in set(_files(source.parent)) - {Path(source.name)}:
            _copy_file(source.parent / name, target.parent / name)
        with writing(target), open(source, "rb") as old, open(target, "wb") as new:
            while new.write(old.read(CHUNK_BYTES)) and has_time():
                pass


def _files(folder: Path) -> list[Path]:
    """Relative to the folder, without those that were being written when a session ended."""
    paths = (Path(parent, name).relative_to(folder) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if not path.match(".*.partial") and path.name != COPYING]


def _copy_file(source: Path, target: Path) -> None:
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)  # without the read-only mode of an input
