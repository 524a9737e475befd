"""Copying runs from the inputs into this session's output, which is all that the next session will see."""

import filecmp
import os
import shutil
from pathlib import Path, PurePosixPath

from kitlib.base import status
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole, writing
from kitlib.base.host import Host
from kitlib.base.report import say, warn
from kitlib.handover import choosing
from kitlib.handover.choosing import Standing

COPYING = ".copying"  # marks a folder while a run is copied into it


def bring_session(out: Path, host: Host, resume: str) -> None:
    """Make `out`, which the caller has locked, the furthest copy of a `kit.Session`'s folder. Carry the others too."""
    place = PurePosixPath(out.resolve().relative_to(host.output.resolve())) if host.output and host.keeps(out) else None
    if host.output and place is None:
        warn(f"{out} is not in {host.output}, so it is gone when this session ends.\nChoose a folder in there.")
    name = str(place or out)
    here = choosing.of_session(out, name)
    usable = here.trained and not (out / COPYING).exists()
    attached = [choosing.of_session(found.folder, name) for found in host.sessions(place) if found.place == place]
    best = choosing.going_on(name, out, here if usable else None, attached, resume)
    if best is None:
        require_whole(out)
    elif best is not here:
        say(f"Copying the run from {best.folder}.")
        if not usable and not (out / COPYING).exists():
            _keep_both(best.folder, out)
        copy_run(best.folder, out, stale=("checkpoint-*.ckpt",))
    if best and best is not here and place:
        _copy_loose_files(best.folder, out, place)
    carry_others(host, out)


def carry_others(host: Host, own: Path) -> None:
    """Copy every other attached run, unfinished ones first. This version will hide the one that they come from."""
    if host.output is None or host.scoring:
        return
    for place, best in sorted(_attached(host).items(), key=lambda item: item[1].state == "finished"):
        out = host.output / place
        if out.resolve() == own.resolve() or not best.trained or _holds_a_run(out):
            continue
        say(f"Carrying forward the run {best.name!r}: {best.state}, step {best.step:,}.")
        copy_run(best.folder, out)
        status.note(out / _status_name(best.folder), carried=True)
        _copy_loose_files(best.folder, out, place)


def attached_runs(host: Host, wanted: str | None = None) -> list[Standing]:
    """Recipes' runs. A damaged one is an error only where it may be the `wanted` one."""
    found = []
    for attached in host.runs():
        try:
            found.append(choosing.of_run(attached.folder))
        except UserError as error:
            if attached.folder.name == wanted:
                raise
            warn(f"An attached run is passed over: {error}")
    return found


def copy_run(source: Path, out: Path, stale: tuple[str, ...] = ()) -> None:
    """settings.json comes last, so a copy that was cut short is no run and is made again. `stale` files go first."""
    write_whole(out / COPYING)
    with writing(out):
        remove(out, *stale)
        for name in sorted(_files(source), key=lambda name: name == Path("settings.json")):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, out / name)  # without the read-only mode of an input
        (out / COPYING).unlink()


def require_whole(out: Path) -> None:
    if (out / COPYING).exists():
        raise UserError(f"{out} holds a copy of a run that was cut short.\nResume that run again, or delete {out}.")


def remove(folder: Path, *patterns: str) -> None:
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        path.unlink()


def _attached(host: Host) -> dict[PurePosixPath, Standing]:
    """The furthest copy of each run, by its place in the output."""
    places = {attached.folder: attached.place for attached in host.runs()}
    copies: dict[PurePosixPath, list[Standing]] = {}
    for run in attached_runs(host):
        place = places[run.folder]
        copies.setdefault(place if place.parts else PurePosixPath(run.folder.name), []).append(run)
    for attached in host.sessions():
        try:
            session = choosing.of_session(attached.folder, str(attached.place))
            copies.setdefault(attached.place, []).append(session)
        except UserError as error:
            warn(f"An attached run is passed over: {error}")
    best: dict[PurePosixPath, Standing] = {}
    for place, same in copies.items():
        try:
            best[place] = choosing.furthest(same)
        except UserError as error:
            warn(f"One name cannot be carried forward. {error}")
    return best


def _holds_a_run(out: Path) -> bool:
    whole = not (out / COPYING).exists()
    return whole and ((out / "settings.json").exists() or any(out.glob("checkpoint-*.ckpt")))


def _status_name(folder: Path) -> str:
    return status.OF_SESSION if any(folder.glob("checkpoint-*.ckpt")) else status.OF_RUN


def _files(folder: Path) -> list[Path]:
    """Relative to the folder, without those that were being written when a session ended."""
    paths = (Path(parent, name).relative_to(folder) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if not path.match(".*.partial") and path.name != COPYING]


def _keep_both(source: Path, out: Path) -> None:
    """What this session has written into the folder already, such as a new log, is not overwritten."""
    for name in _files(out):
        clashes = (source / name).is_file() and not filecmp.cmp(source / name, out / name, shallow=False)
        if clashes and name.name != status.OF_SESSION:
            aside = (out / name).rename(out / name.with_stem(f"{name.stem}.before-resuming"))
            warn(f"The attached run has a {name} too, which takes its place. This session's is now {aside}.")


def _copy_loose_files(source: Path, out: Path, place: PurePosixPath) -> None:
    """Those beside the folds of an experiment, such as exp1/oof.csv beside exp1/fold0."""
    if len(place.parts) > 1:
        for path in source.parent.iterdir():
            if path.is_file() and not (out.parent / path.name).exists():
                shutil.copyfile(path, out.parent / path.name)
