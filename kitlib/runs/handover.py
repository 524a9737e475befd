"""Copying from the inputs into this session's output, which is all that the next session will see."""

import filecmp
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from kitlib.base.errors import UserError
from kitlib.base.files import write_whole, writing
from kitlib.base.report import say, warn
from kitlib.host import status
from kitlib.host.local import Host, is_submission
from kitlib.runs import store
from kitlib.runs.quota import ELSEWHERE, DiskQuota, OutputFull, older_checkpoints, size_of, spare_of_run
from kitlib.runs.store import COPYING, DERIVED, RunFolder

CHUNK_BYTES = 64 << 20


def bring_run(out: Path, name: str, resume: str, source: Path | None, quota: DiskQuota) -> None:
    """Make `out` the copy of a recipe's run that goes on, if there is one."""
    here = RunFolder(out, quota.host)
    trained_here = here.exists() and here.has_trained()
    if here.exists() and here.name != name and not (trained_here and resume == "never"):
        raise UserError(f"{out} holds the run {here.name!r}, not {name!r}.\nChoose another `out`.")
    if source is None:
        others = [run for run in store.attached_runs(quota.host, name) if run.name == name]
    else:
        others = [] if source.resolve() == out.resolve() else [RunFolder(source)]
        if trained_here and any(other.run_id != here.run_id for other in others):
            raise UserError(f"{out} already holds another run than {source}.\nChoose another `out`.")
    best = _going_on(name, here, others, resume)
    if not here.exists() and not (best and (out / COPYING).exists()):
        _require_unused(out)
    _bring(best, here, quota, stale=("settings.json", "fold*/*.ckpt", *DERIVED))


def bring_session(out: Path, resume: str, quota: DiskQuota) -> None:
    """Make `out` the copy of a `kit.Session`'s folder that goes on. It is known by its place in the output."""
    host = quota.host
    place = PurePosixPath(out.resolve().relative_to(host.output.resolve())) if host.output and host.keeps(out) else None
    here = RunFolder(out, host, str(place or out))
    others = [RunFolder(found.folder, host, here.name) for found in host.sessions(place) if found.place == place]
    best = _going_on(here.name, here, others, resume)
    if best is None:
        _require_whole(out)
    _bring(best, here, quota, stale=("checkpoint-*.ckpt",))


def _going_on(name: str, out: RunFolder, attached: list[RunFolder], resume: str) -> RunFolder | None:
    """Of what `out` holds and the attached runs of this name, the copy that goes on. None means a new run."""
    here = [out] if out.exists() else []
    trained_here = bool(here) and out.has_trained()
    if resume == "never" and trained_here:
        raise UserError(
            f'{out.folder} already holds the run {name!r}, and resume="never" does not overwrite it.\n{store.RENAME}'
        )
    if resume == "never" and attached:
        warn(f'resume="never", so the attached run {name!r} is not continued, and this output will not hold it.')
        attached = []
    if trained_here:
        strangers = [copy for copy in attached if copy.run_id not in (None, out.run_id)]
        for copy in strangers:
            warn(f"{copy.folder} is another run of the same name. The one in {out.folder} goes on.")
        attached = [copy for copy in attached if copy not in strangers]
    if here or attached:
        return store.furthest(here + attached)
    if resume == "require":
        raise store.not_found(name, out.folder)
    return None


def _bring(best: RunFolder | None, here: RunFolder, quota: DiskQuota, stale: tuple[str, ...]) -> None:
    if best is not None and best is not here:
        say(f"Copying the run from {best.folder}.")
        _copy_run(best, here.folder, quota, stale, drop_runs=True)
        _carry_files_beside(best, quota)


def _require_whole(out: Path) -> None:
    if (out / COPYING).exists():
        raise UserError(f"{out} holds a copy of a run that was cut short.\nResume that run again, or delete {out}.")


def _require_unused(out: Path) -> None:
    """A new run must not write over the user's files, nor take up a stranger's checkpoints."""
    _require_whole(out)
    if any(out.glob("fold*/*.ckpt")):
        raise UserError(f"{out} has checkpoints but no settings.json.\nRestore that file, or choose another `out`.")
    written = ("recipe.py", "labels.csv", "external-[0-9]*.csv", "history.csv", "submission.csv")
    taken = [path.name for name in written for path in out.glob(name)]
    if taken and not (out / status.OF_RUN).exists():
        raise UserError(f"{out} holds a {taken[0]} that the run would overwrite.\nChoose an empty folder as `out`.")


def carry_others(own: Path, own_name: str | None, quota: DiskQuota) -> None:
    """Copy every attached run but the one at work, unfinished ones first."""
    output, carried = Path(quota.host.output or ""), []
    for place, run in sorted(_attached(quota.host).items(), key=lambda item: item[1].state == "finished"):
        out = output / place
        is_own = out.resolve() == own.resolve() or run.name == own_name
        if is_own or _holds_a_run(out) or not (run.has_trained() or run.is_added):
            continue
        described = f"the run {run.name!r} ({run.standing()})"
        if _would_mix(run, out, own):
            warn(f"{out} is taken, so this version will not hold {described}. {ELSEWHERE}")
            continue
        try:
            _copy_run(run, out, quota)  # no other run is given up for it
        except OutputFull:
            warn(f"There is no room in the output for {described}, so this version will not hold it. {ELSEWHERE}")
            continue
        say(f"Carried forward: {described}.")
        RunFolder(out, session=run.session).note(carried=True)
        carried.append(run)
    # Of two attached outputs, that whose session worked on the run is likelier to have the newer files.
    for run in sorted(carried, key=lambda run: run.carried):
        _carry_files_beside(run, quota)


def _attached(host: Host) -> dict[PurePosixPath, RunFolder]:
    """The furthest copy of each run of either kind, by its place in the output."""
    places = {RunFolder(folder): place if place.parts else PurePosixPath(folder.name) for place, folder in host.runs()}
    places |= {RunFolder(folder, session=str(place)): place for place, folder in host.sessions()}
    copies: dict[PurePosixPath, list[RunFolder]] = {}
    for run in store.readable(list(places)):
        copies.setdefault(places[run], []).append(run)
    best = {}
    for place, same in copies.items():
        try:
            best[place] = store.furthest(same)
        except UserError as error:
            warn(f"One name cannot be carried forward. {error}")
    return best


def _holds_a_run(out: Path) -> bool:
    whole = not (out / COPYING).exists()
    return whole and (status.is_run(out) or any(out.glob("checkpoint-*.ckpt")))


def _would_mix(run: RunFolder, out: Path, own: Path) -> bool:
    """A recipe's run and a loop of the user's may both have a folder such as first/fold0."""
    if run.session is None:
        return own.resolve().is_relative_to(out.resolve())
    return status.is_run(out.parent)


def _copy_run(
    run: RunFolder, out: Path, quota: DiskQuota, stale: tuple[str, ...] = (), drop_runs: bool = False
) -> None:
    """settings.json comes last, so a copy that was cut short is no run and is made again. `stale` files go first."""
    replaces = _holds_a_run(out) or (out / COPYING).exists()  # else all that `out` holds is the user's, and stays
    names = _files(run.folder)
    if quota.host.keeps(out):
        names = _fitting(run.folder, names, size_of(out) if replaces else 0, quota, drop_runs)
    if run.session == ".":  # its folder is the whole output
        names = [name for name in names if not is_submission(name)]
    if not replaces:
        _keep_both(run, out)
    write_whole(out / COPYING)
    with writing(out):
        RunFolder(out).remove(*stale)
        for name in sorted(names, key=lambda name: name == Path("settings.json")):
            _copy_file(run.folder / name, out / name)
        (out / COPYING).unlink()


def _fitting(source: Path, names: list[Path], replaced: int, quota: DiskQuota, drop_runs: bool) -> list[Path]:
    """The files to copy, with room made for them: all, or else all that the run cannot do without."""
    if quota.make_room(size_of(source) - replaced, drop_runs=False):
        return names
    spares = [*spare_of_run(source), *map(older_checkpoints, [source, *source.glob("fold*")])]
    left_out = {path for spare in spares for path in spare.paths}
    if not quota.make_room(size_of(source) - size_of(*left_out) - replaced, drop_runs):
        raise OutputFull(f"{source} does not fit in the output's {quota.output_gb:g} GiB.\n{quota.largest()}")
    for spare in spares:
        quota.report(spare)
    return [name for name in names if source / name not in left_out]


def _files(folder: Path) -> list[Path]:
    """Relative to the folder, without those that were being written when a session ended."""
    paths = (Path(parent, name).relative_to(folder) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if not path.match(".*.partial") and path.name != COPYING]


def _copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)  # without the read-only mode of an input


def _keep_both(run: RunFolder, out: Path) -> None:
    """What this session has written into the folder already, such as a new log, is not overwritten."""
    for name in _files(out):
        theirs = run.folder / name
        if theirs.is_file() and theirs != run.status_file and not filecmp.cmp(theirs, out / name, shallow=False):
            aside = (out / name).rename(out / name.with_stem(f"{name.stem}.before-resuming"))
            warn(f"The attached run has a {name} too, which takes its place. This session's is now {aside}.")


def _carry_files_beside(run: RunFolder, quota: DiskQuota) -> None:
    """The user's own files in the output that a run comes from, such as best.pt. This session's are not replaced."""
    for place, file in quota.host.files_beside(run.folder):
        target = Path(quota.host.output or "") / place
        if target.exists():
            continue
        if quota.make_room(size_of(file), drop_runs=False):
            with writing(target):
                _copy_file(file, target)
        else:
            warn(f"There is no room in the output for {place}. {ELSEWHERE}")


def carry_caches(own: Sequence[RunFolder], quota: DiskQuota, into: Path, has_time: Callable[[], bool]) -> None:
    """Copy the attached caches of the runs at work and of unfinished ones, as far as room and time allow.

    A session that started late or failed early has not copied its own. A cache that is cut off is only a shorter one.
    """
    host = quota.host
    if host.output is None or host.scoring:
        return
    others = [RunFolder(path.parent).status for path in host.output.rglob("recipe_defaults.py")]
    wanting = [*(run.status for run in own), *(other for other in others if other["state"] != "finished")]
    names = {Path(found["cache"]).name for found in wanting if isinstance(found.get("cache"), str)}
    if not all(run.status.get("cache") for run in own):  # one has yet to choose, so any that is attached may serve
        names |= {path.parent.name for folder in host.caches() for path in folder.glob("*/cache.json")}
    present = {path.parent.name: path.parent for path in host.output.rglob("images.bin")}
    for source in (folder / name for folder in host.caches() for name in sorted(names)):
        out = present.get(source.name, into / source.name)  # `out` and `cache` may have put it elsewhere
        more = size_of(source) - size_of(out)
        if not (source / "images.bin").is_file() or not 0 < more <= quota.free():
            continue
        with writing(out):
            for name in _files(source):
                if name != Path("images.bin"):
                    _copy_file(source / name, out / name)
            with open(source / "images.bin", "rb") as old, open(out / "images.bin", "wb") as new:
                while new.write(old.read(CHUNK_BYTES)) and has_time():
                    pass
