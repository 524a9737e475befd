"""Finding data, runs, caches and weights among a notebook's inputs. Off Kaggle nothing is found."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from kitlib import report
from kitlib.errors import UserError
from kitlib.files import writing
from kitlib.kaggle import environment

# The newer layout sorts inputs by kind. The number is how many levels below that an input begins.
KINDS = {"competitions": 1, "datasets": 2, "notebooks": 2, "models": 2}
OUTPUT_ZIP = "_output_.zip"  # how an output of many files arrives
WEIGHTS = (".safetensors", ".pth", ".pt", ".bin")
STATES = ("failed", "running", "paused", "finished")
# Kaggle Models whose files are known to be these timm weights.
HOSTED = {"tf_efficientnet_b0.aa_in1k": "timm/tf-efficientnet/pytorch/tf-efficientnet-b0/1"}

# Inputs are on a network, where walking a large one takes minutes.
MAX_DEPTH, MAX_FOLDERS, MAX_ENTRIES = 4, 200, 2000
MAX_UNPACKED = 40 * 2**30  # twice what a session may keep


def find_runs() -> list[Path]:
    return [run for mount in _mounts() for run in _fetch(mount, _runs)]


def find_caches() -> list[Path]:
    """Folders that hold caches, as the builder takes them for `reuse`."""
    return list(dict.fromkeys(cache.parent for mount in _mounts() for cache in _fetch(mount, _caches)))


def find_weights(model: str) -> Path | None:
    """A file with exactly this timm model's weights. Those of the same network trained another way do not count."""
    if not environment.on_kaggle():
        return None
    from timm.models import get_pretrained_cfg

    names = {_plain(model)}
    with contextlib.suppress(RuntimeError):  # a tag that timm does not know is reported when the model is built
        if known := get_pretrained_cfg(model):
            names |= {_plain(f"{model.split('.')[0]}.{known.tag}"), _plain(Path(str(known.url)).stem)}
    for mount in _mounts():

        def matching(files: list[PurePosixPath], top: str = mount.name) -> list[PurePosixPath]:
            return [file for file in files if file.suffix in WEIGHTS and names & _weights_names(top / file)][:1]

        for file in _fetch(mount, matching):
            return file
    return None


def weights_clicks(model: str) -> str:
    if model in HOSTED:
        _, family, _, variation, _ = HOSTED[model].split("/")
        attach = f'search for "timm/{family}", press +, choose PyTorch and the variation {variation}'
    else:
        attach = f"add a model or dataset that holds {model}.safetensors, or set weights= to a file that you attached"
    return (
        f"In the notebook's editor: Add Input, {attach}. Then run again.\n"
        "Or switch on Settings > Turn on internet, or set pretrained=False to train from scratch."
    )


def find_data() -> Path | None:
    """The one input that is neither a model nor the output of an earlier session."""
    found = [mount for mount in _mounts() if _is_data(mount)]
    if len(found) > 1:
        choices = "".join(f'\n    data="{mount}"' for mount in found)
        raise UserError(f"{len(found)} inputs could be the training data.\nChoose one in the settings:{choices}")
    return found[0] if found else None


def locate(path: str | os.PathLike[str]) -> Path:
    """Where an input is in this session, whichever layout `path` was written for."""
    path = Path(path)
    if not environment.on_kaggle() or path.exists():
        return path
    # Under rehearse /kaggle is elsewhere, and a run may hold the paths of another rehearsal.
    if inside := re.search(f"(?:/kaggle|/{environment.REHEARSAL_ROOT})/input/(.+)", os.path.abspath(path)):
        parts = Path(inside[1]).parts
        slug, *rest = parts[KINDS.get(parts[0], 0) :] or parts
        for mount in _mounts():
            if mount.name == slug and mount.joinpath(*rest).exists():
                return mount.joinpath(*rest)
    return path


def read_status(output: Path) -> dict[str, Any]:
    """The status of the run in a session's output: the least finished of several, and empty if there is none."""
    found = []
    for file in _listing(output):
        if file.name == "status.json":
            with contextlib.suppress(ValueError, KeyError, TypeError):  # somebody else's file of that name
                status = json.loads((output / file).read_bytes())
                if status["state"] in STATES and "progress" in status:
                    found.append(status)
    return min(found, key=lambda status: STATES.index(status["state"]), default={})


def is_done(status: dict[str, Any], epochs: int) -> bool:
    """Whether another session with these settings would add nothing. With epochs=0 only the cache is wanted."""
    cached = status.get("state") == "paused" and status["progress"] == "all images cached"
    return status.get("state") == "finished" or (epochs == 0 and cached)


def _mounts() -> list[Path]:
    mounts = []
    for top in sorted((environment.root() / "input").glob("*")) if environment.on_kaggle() else []:
        if top.name in KINDS and not any(entry.is_file() for entry in top.iterdir()):  # else a slug such as "models"
            mounts += sorted(top.glob("/".join("*" * KINDS[top.name])))
        else:
            mounts.append(top)
    return [mount for mount in mounts if mount.is_dir()]


def _listing(mount: Path) -> list[PurePosixPath]:
    """The files near the top of an input, nearest first."""
    files, folders = [], [PurePosixPath()]
    for folder in itertools.islice(folders, MAX_FOLDERS):  # grows while it is read
        with os.scandir(mount / folder) as entries:
            for entry in sorted(itertools.islice(entries, MAX_ENTRIES), key=lambda entry: entry.name):
                if not entry.is_dir():
                    files.append(folder / entry.name)
                elif len(folder.parts) < MAX_DEPTH and not entry.name.startswith("."):
                    folders.append(folder / entry.name)
    return files


def _runs(files: list[PurePosixPath]) -> list[PurePosixPath]:
    settings = {file.parent for file in files if file.name == "settings.json"}
    return [file.parent for file in files if file.name == "status.json" and file.parent in settings]


def _caches(files: list[PurePosixPath]) -> list[PurePosixPath]:
    return [file.parent for file in files if file.name == "cache.json"]


def _plain(name: str) -> str:
    """Kaggle turns dots and underscores into hyphens."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


def _weights_names(file: PurePosixPath) -> set[str]:
    """A copy from the Hugging Face hub has the model's name on a folder, not on the file."""
    return {_plain(name) for name in (file.parts[:-1] if file.stem in ("model", "pytorch_model") else [file.stem])}


def _is_data(mount: Path) -> bool:
    kind = mount.relative_to(environment.root() / "input").parts[:-1]
    if kind[:1] in (("competitions",), ("models",)):
        return kind[0] == "competitions"
    files = _listing(mount)
    if PurePosixPath(OUTPUT_ZIP) in files:
        files += _members(mount / OUTPUT_ZIP)
    if _runs(files) or _caches(files):
        return False
    if weights := sum(file.suffix in WEIGHTS for file in files):  # a model has few other files, and no labels
        return len(files) > 20 * weights or any(file.match("train*.csv") for file in files)
    # Kaggle adds __results__.html and the like to every output, also to an empty one.
    return any(not entry.name.startswith(("__", ".")) and entry.name != "custom.css" for entry in mount.iterdir())


def _fetch(mount: Path, choose: Callable[[list[PurePosixPath]], list[PurePosixPath]]) -> list[Path]:
    """What `choose` picks from an input's files. What lies inside its zip is unpacked to scratch space."""
    if mount.parent.name == "competitions":
        return []
    found = [mount / part for part in choose(_listing(mount))]
    if (mount / OUTPUT_ZIP).is_file():
        found += [_unpack(mount / OUTPUT_ZIP, part) for part in choose(_members(mount / OUTPUT_ZIP))]
    return found


def _members(archive: Path) -> list[PurePosixPath]:
    try:
        with zipfile.ZipFile(archive) as opened:
            members = [PurePosixPath(info.filename) for info in opened.infolist() if not info.is_dir()]
    except zipfile.BadZipFile as error:
        raise _damaged(archive, error) from error
    for member in members:
        if member.is_absolute() or ".." in member.parts:
            raise _damaged(archive, f"{member} points outside it")
    return members


def _unpack(archive: Path, part: PurePosixPath) -> Path:
    """Unpack one file or folder of an archive that `_members` has accepted, once in a session, whole or not at all."""
    with zipfile.ZipFile(archive) as opened:
        wanted = [info for info in opened.infolist() if PurePosixPath(info.filename).is_relative_to(part)]
        key = hashlib.sha256(repr([(info.filename, info.CRC) for info in wanted]).encode()).hexdigest()[:12]
        folder = environment.scratch() / f"{archive.parent.name}-{key}"
        if folder.exists():
            return folder / part
        size = sum(info.file_size for info in wanted)
        if size > MAX_UNPACKED:
            raise _damaged(archive, f"{part} would unpack to {size / 2**30:,.0f} GiB")
        report.say(f"Unpacking {part} from {archive}.")
        with writing(folder):
            partial = tempfile.mkdtemp(dir=folder.parent)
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


def _damaged(archive: Path, cause: object) -> UserError:
    return UserError(f"{archive} is damaged ({cause}).\nRemove that input, or attach another version of it.")
