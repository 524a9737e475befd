"""The inputs of a notebook as folders, and a bounded look into each, also into a zipped output."""

import hashlib
import itertools
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from kitlib.base import listings, report
from kitlib.base.errors import UserError
from kitlib.base.files import writing
from kitlib.host.local import Attached

# The newer layout sorts inputs by kind. The number is how many levels below that an input begins.
KINDS = {"competitions": 1, "datasets": 2, "notebooks": 2, "models": 2}
OUTPUT_ZIP = "_output_.zip"  # how an output of many files arrives

# Inputs are on a network, where walking a large one takes minutes.
MAX_DEPTH, MAX_FOLDERS, MAX_ENTRIES = 4, 200, 2000
MAX_UNPACKED = 40 * 2**30  # twice what a session may keep


def mounts(inputs: Path) -> list[Path]:
    found = []
    for top in sorted(inputs.glob("*")):
        if top.name in KINDS and not any(entry.is_file() for entry in top.iterdir()):  # else a slug such as "models"
            found += sorted(top.glob("/".join("*" * KINDS[top.name])))
        else:
            found.append(top)
    return [mount for mount in found if mount.is_dir()]


def listing(mount: Path) -> list[PurePosixPath]:
    """The files near the top of an input, nearest first."""
    files, folders = [], [PurePosixPath()]
    for folder in itertools.islice(folders, MAX_FOLDERS):  # grows while it is read
        for name, is_folder in sorted(listings.entries(mount / folder, MAX_ENTRIES)):
            if not is_folder:
                files.append(folder / name)
            elif len(folder.parts) < MAX_DEPTH and not name.startswith("."):
                folders.append(folder / name)
    return files


def fetch(mount: Path, choose: Callable[[list[PurePosixPath]], list[PurePosixPath]], scratch: Path) -> list[Attached]:
    """What `choose` picks from an input's files. What lies inside its zip is unpacked to scratch space."""
    if mount.parent.name == "competitions":
        return []
    found = [Attached(part, mount / part) for part in choose(listing(mount))]
    if (archive := mount / OUTPUT_ZIP).is_file():
        found += [Attached(part, _unpack(archive, part, scratch)) for part in choose(members(archive))]
    return found


def members(archive: Path) -> list[PurePosixPath]:
    try:
        with zipfile.ZipFile(archive) as opened:
            names = [PurePosixPath(info.filename) for info in opened.infolist() if not info.is_dir()]
    except zipfile.BadZipFile as error:
        raise _damaged(archive, error) from error
    for member in names:
        if member.is_absolute() or ".." in member.parts:
            raise _damaged(archive, f"{member} points outside it")
    return names


def _unpack(archive: Path, part: PurePosixPath, scratch: Path) -> Path:
    """Unpack one file or folder of an archive that `members` has accepted, once in a session, whole or not at all."""
    with zipfile.ZipFile(archive) as opened:
        wanted = _members_for(part, opened)
        key = hashlib.sha256(repr([(info.filename, info.CRC) for info in wanted]).encode()).hexdigest()[:12]
        folder = scratch / f"{archive.parent.name}-{key}"
        if folder.exists():
            return folder / part
        size = sum(info.file_size for info in wanted)
        if size > MAX_UNPACKED:
            raise _damaged(archive, f"{part} would unpack to {size / 2**30:,.0f} GiB")
        report.say(f"Unpacking {part} from {archive}.")
        with writing(folder):
            scratch.mkdir(parents=True, exist_ok=True)
            partial = tempfile.mkdtemp(dir=scratch)
            try:
                opened.extractall(partial, wanted)
                os.rename(partial, folder)
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise _damaged(archive, error) from error
            except OSError:
                if not folder.exists():  # else another process was quicker
                    raise
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder / part


def _members_for(part: PurePosixPath, opened: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """A folder such as exp1/fold0 brings the files beside it, such as exp1/oof.csv, which are carried forward too.

    Any folder brings the saved blends.
    """
    infos = {PurePosixPath(info.filename): info for info in opened.infolist() if not info.is_dir()}
    beside = part.parent if len(part.parts) > 1 and part not in infos else None
    blends = {name for name in infos if part not in infos and len(name.parts) == 1 and name.match("*blend.json")}
    return [
        info for name, info in infos.items() if name.is_relative_to(part) or name.parent == beside or name in blends
    ]


def _damaged(archive: Path, cause: object) -> UserError:
    return UserError(f"{archive} is damaged ({cause}).\nRemove that input, or attach another version of it.")
