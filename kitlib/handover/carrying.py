"""Copying runs from the inputs into this session's output, which is all that the next session will see."""

import filecmp
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

from kitlib.base import status
from kitlib.base.errors import UserError
from kitlib.base.files import write_whole, writing
from kitlib.base.host import Host
from kitlib.base.report import say, warn
from kitlib.handover import choosing, spare
from kitlib.handover.account import Account, OutputFull, size_of
from kitlib.handover.choosing import Standing

CHUNK_BYTES = 64 << 20
COPYING = ".copying"  # marks a folder while a run is copied into it


def bring_session(out: Path, account: Account, resume: str) -> None:
    """Make `out`, which the caller has locked, the furthest copy of a `kit.Session`'s folder. Carry the others too."""
    host = account.host
    place = PurePosixPath(out.resolve().relative_to(host.output.resolve())) if host.output and host.keeps(out) else None
    warn_if_not_kept(out, host)
    name = str(place or out)
    here = choosing.of_session(out, name)
    usable = here.trained and not (out / COPYING).exists()
    attached = [choosing.of_session(found.folder, name) for found in host.sessions(place) if found.place == place]
    best = choosing.going_on(name, out, here if usable else None, attached, resume)
    if best is None:
        require_whole(out)
    elif best is not here:
        say(f"Copying the run from {best.folder}.")
        copy_run(best.folder, out, account, stale=("checkpoint-*.ckpt",))
    if best and best is not here and place:
        _copy_loose_files(best.folder, out, place, account)
    carry_others(account, out, name)


def warn_if_not_kept(out: Path, host: Host) -> None:
    if host.output and not host.keeps(out):
        warn(f"{out} is not in {host.output}, so it is gone when this session ends.\nChoose a folder in there.")


def carry_others(account: Account, own: Path, own_name: str) -> None:
    """Copy every other attached run, unfinished ones first. This version will hide the one that they come from."""
    host = account.host
    if host.output is None or host.scoring:
        return
    for place, best in sorted(_attached(host).items(), key=lambda item: item[1].state == "finished"):
        out = host.output / place
        if out.resolve() == own.resolve() or best.name == own_name or not best.trained or _holds_a_run(out):
            continue
        standing = f"the run {best.name!r} ({best.state}, step {best.step:,})"
        if _would_mix(best.folder, out, own):
            warn(f"{out} is taken, so this version will not hold {standing}. {spare.ELSEWHERE}")
            continue
        try:
            copy_run(best.folder, out, account, drop_runs=False)
        except OutputFull:
            warn(f"There is no room in the output for {standing}, so this version will not hold it. {spare.ELSEWHERE}")
            continue
        say(f"Carried forward: {standing}.")
        status.note(out / _status_name(best.folder), carried=True)
        _copy_loose_files(best.folder, out, place, account)


def carry_caches(account: Account, names: Collection[str], into: Path, has_time: Callable[[], bool]) -> None:
    """Copy these attached caches, as far as room and time allow. A cache that is cut off is only a shorter one."""
    present = {path.parent.name: path.parent for path in Path(account.host.output or into).rglob("images.bin")}
    for source in (folder / name for folder in account.host.caches() for name in names):
        out = present.get(source.name, into / source.name)  # `out` and `cache` may have put it elsewhere
        more = size_of(source) - size_of(out)
        if not (source / "images.bin").is_file() or not 0 < more <= account.free():
            continue
        with writing(out):
            out.mkdir(parents=True, exist_ok=True)
            for name in ("cache.json", "index.bin"):
                shutil.copyfile(source / name, out / name)
            with open(source / "images.bin", "rb") as old, open(out / "images.bin", "wb") as new:
                while (chunk := old.read(CHUNK_BYTES)) and new.write(chunk) and has_time():
                    pass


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


def copy_run(source: Path, out: Path, account: Account, stale: tuple[str, ...] = (), drop_runs: bool = True) -> None:
    """settings.json comes last, so a copy that was cut short is no run and is made again. `stale` files go first."""
    replaces = _holds_a_run(out) or (out / COPYING).exists()  # else all that `out` holds is the user's, and stays
    replaced = size_of(out) if replaces else 0
    names = _fitting(source, replaced, account, drop_runs) if account.host.keeps(out) else _files(source)
    if not replaces:
        _keep_both(source, out)
    write_whole(out / COPYING)
    with writing(out):
        remove(out, *stale)
        for name in sorted(names, key=lambda name: name == Path("settings.json")):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, out / name)  # without the read-only mode of an input
        (out / COPYING).unlink()


def _fitting(source: Path, replaced: int, account: Account, drop_runs: bool) -> list[Path]:
    """The files to copy, with room made for them: all, or else all that the run cannot do without."""
    names = _files(source)
    if account.make_room(size_of(source) - replaced, drop_runs=False):
        return names
    items = [*spare.of_run(source), *map(spare.older_checkpoints, [source, *source.glob("fold*")])]
    left_out = {path for item in items for path in item.paths}
    if not account.make_room(size_of(source) - size_of(*left_out) - replaced, drop_runs):
        raise OutputFull(f"{source} does not fit in the output's {account.output_gb:g} GiB.\n{account.largest()}")
    for item in items:
        if item.words:
            say(f"To keep the output under {account.output_gb:g} GiB, {item.words}")
    return [name for name in names if source / name not in left_out]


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
    return whole and (status.is_run(out) or any(out.glob("checkpoint-*.ckpt")))


def _would_mix(source: Path, out: Path, own: Path) -> bool:
    """A recipe's run and a loop of the user's may both have a folder such as first/fold0."""
    if _status_name(source) == status.OF_RUN:
        return own.resolve().is_relative_to(out.resolve())
    return status.is_run(out.parent)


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
        if clashes and name.name != _status_name(source):
            aside = (out / name).rename(out / name.with_stem(f"{name.stem}.before-resuming"))
            warn(f"The attached run has a {name} too, which takes its place. This session's is now {aside}.")


def _copy_loose_files(source: Path, out: Path, place: PurePosixPath, account: Account) -> None:
    """Those beside the folds of an experiment, such as exp1/oof.csv beside exp1/fold0."""
    for path in source.parent.iterdir() if len(place.parts) > 1 else ():
        if not path.is_file() or (out.parent / path.name).exists():
            continue
        if account.make_room(size_of(path), drop_runs=False):
            shutil.copyfile(path, out.parent / path.name)
        else:
            warn(f"There is no room in the output for {path.name}. {spare.ELSEWHERE}")
