"""Kaggle as a host: its folders, its limits, and what is among a notebook's inputs."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from kitlib.base.errors import UserError
from kitlib.base.files import read_json, write_json
from kitlib.host import cells, inputs, mounts
from kitlib.host.local import Attached, Host
from kitlib.host.status import is_run

# rehearse sets these: /kaggle is then a temporary folder of this name, and the limits may be lower.
ROOT_VARIABLE, HOURS_VARIABLE, OUTPUT_VARIABLE = "KITLIB_KAGGLE_ROOT", "KITLIB_KAGGLE_HOURS", "KITLIB_KAGGLE_OUTPUT_GB"
REHEARSAL_ROOT = "kaggle-root"
NEXT_SESSION = """To go on in a new session:
  1. If this is not a saved version yet, choose Save Version > Save & Run All: only those can be attached.
  2. When it has completed, open the editor and choose Add Input > Your Work > this notebook.
  3. Choose Save Version > Save & Run All again. Repeat this step, with the input set to the latest version.
If Kaggle does not offer this notebook in step 2, take turns with a copy: choose Copy & Edit, attach this notebook to
the copy, and save a version there. If that pauses too, attach the copy here. Both may stay attached."""


class Kaggle(Host):
    hours, tpu_hours = 12.0, 9.0
    output: Path

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.root = Path(variables.get(ROOT_VARIABLE, "/kaggle"))
        self.output = self.root / "working"
        self.unattended = variables.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"  # "Save & Run All"
        self.interactive = variables.get("KAGGLE_KERNEL_RUN_TYPE") == "Interactive"
        self.scoring = bool(variables.get("KAGGLE_IS_COMPETITION_RERUN"))
        self.output_gb = float(variables.get(OUTPUT_VARIABLE, 20))
        if HOURS_VARIABLE in variables:
            self.hours = self.tpu_hours = float(variables[HOURS_VARIABLE])

    def scratch(self) -> Path:
        folder = self.root / "temp"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def session_start(self, process_start: float) -> float:
        """Restarting the kernel of an interactive session does not restart its limit."""
        if not self.interactive:
            return process_start
        note = self.scratch() / "kitlib-session.json"  # outlives a kernel but, unlike the output, never a session
        with contextlib.suppress(UserError):
            return min(float(read_json(note, 1)["start"]), process_start)
        write_json(note, {"start": process_start}, 1)
        return process_start

    def runs(self) -> list[Attached]:
        return self._find(inputs.runs)

    def sessions(self, wanted: PurePosixPath | None = None) -> list[Attached]:
        found = self._find(inputs.sessions)
        if wanted is None:
            return found
        for place in (Attached(wanted, mount / wanted) for mount in self._mounts()):  # a listing may not go so deep
            is_fold = is_run(place.folder.parent)
            if place not in found and not is_fold and any(place.folder.glob("checkpoint-*.ckpt")):
                found.append(place)
        return found

    def files_beside(self, run: Path) -> list[Attached]:
        scratch = self.root / "temp"
        for mount in self._mounts():
            found = mounts.fetch(mount, lambda files: inputs.runs(files) + inputs.sessions(files), scratch)
            if run.is_relative_to(mount) or run in (attached.folder for attached in found):  # the latter in a zip
                return mounts.fetch(mount, inputs.own_files, scratch)
        return []

    def caches(self) -> list[Path]:
        return list(dict.fromkeys(cache.folder.parent for cache in self._find(inputs.caches)))

    def weights(self, model: str) -> Path | None:
        for mount in self._mounts():
            for file in mounts.fetch(mount, functools.partial(inputs.weights, model, mount.name), self.root / "temp"):
                return file.folder
        return None

    def data(self) -> Path | None:
        found = [mount for mount in self._mounts() if inputs.is_data(mount, self.root / "input")]
        if len(found) > 1:
            choices = "".join(f'\n    data="{mount}"' for mount in found)
            raise UserError(f"{len(found)} inputs could be the training data.\nChoose one in the settings:{choices}")
        return found[0] if found else None

    def locate(self, path: Path) -> Path:
        """`path` may be written for the other layout of inputs, or for another rehearsal."""
        inside = re.search(f"(?:/kaggle|/{REHEARSAL_ROOT})/input/(.+)", os.path.abspath(path))
        if inside and not path.exists():
            parts = Path(inside[1]).parts
            slug, *rest = parts[mounts.KINDS.get(parts[0], 0) :] or parts
            for mount in self._mounts():
                if mount.name == slug and mount.joinpath(*rest).exists():
                    return mount.joinpath(*rest)
        return path

    def shield_later_cells(self, after_each: Callable[[], None]) -> None:
        cells.shield_later_cells(after_each)

    def how_to_get_weights(self, model: str) -> str:
        return inputs.weights_clicks(model)

    def how_to_go_on(self) -> str:
        return NEXT_SESSION

    def _mounts(self) -> list[Path]:
        return mounts.mounts(self.root / "input")

    def _find(self, choose: Callable[[inputs.Files], inputs.Files]) -> list[Attached]:
        return [found for mount in self._mounts() for found in mounts.fetch(mount, choose, self.root / "temp")]
