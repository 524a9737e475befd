"""Raw test predictions: collected chunk by chunk, kept in a run's folder, and read without its recipe."""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError
from kitlib.runs.checkpoint import read_state, write_state
from kitlib.tasks.task import Task
from kitlib.training.stored import StoredRun

VERSION, FILE = 1, "test_predictions.ckpt"
WIDE = 1000  # more probabilities than these in a row are kept as float16
MOST_BYTES = 500_000_000  # that a run keeps
LEVELS = 255  # of a pixel's probability


class Chunk(NamedTuple):
    """The predictions for some groups that follow each other. A group is the images that share one answer."""

    values: np.ndarray  # NaN for a group that has no readable image
    sizes: Sequence[tuple[int, int]] | None = None  # at which masks are submitted


@dataclasses.dataclass
class Raw:
    """There is a prediction for each group, and `groups` has the group of each id."""

    ids: list[str]
    groups: np.ndarray
    values: np.ndarray  # a row each; for masks, their compressed bytes one after another
    masks: np.ndarray | None  # for each: where its bytes start and end, its shape, and the image's height and width
    images: str  # their fingerprint
    usual: bool  # whether the columns are the built-in task's, rather than those of a recipe's own

    def take(self, rows: np.ndarray) -> Chunk:
        """The predictions for these positions in `ids`."""
        if self.masks is None:
            return Chunk(self.values[self.groups[rows]].astype(np.float32))
        sizes = [(height, width) for height, width in self.masks[self.groups[rows], -2:].tolist()]
        return Chunk(np.stack([self.planes(row) for row in rows]), sizes)

    def planes(self, row: int) -> np.ndarray:
        assert self.masks is not None
        start, end, *shape, _, _ = self.masks[self.groups[row]]
        return np.frombuffer(zlib.decompress(self.values[start:end].data), np.uint8).reshape(shape) / np.float32(LEVELS)


@dataclasses.dataclass(eq=False, repr=False)
class Plane:
    """One class's mask of probabilities. It stays compressed until numpy asks for it."""

    raw: Raw
    row: int
    channel: int

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.raw.planes(self.row)[self.channel], dtype)

    def __repr__(self) -> str:
        return "<mask: use np.asarray>"


@dataclasses.dataclass
class Collector:
    """Takes the chunks in order. Past `room` bytes it lets them all go."""

    room: float = math.inf
    size: int = 0
    parts: list[np.ndarray] = dataclasses.field(default_factory=list)
    masks: list[list[int]] = dataclasses.field(default_factory=list)

    def add(self, chunk: Chunk) -> None:
        if self.size > self.room:
            self.parts, self.masks = [], []
        elif chunk.values.ndim == 2:
            compact = chunk.values.shape[1] > WIDE and not (np.abs(chunk.values) > 1).any()
            self.parts.append(chunk.values.astype(np.float16 if compact else np.float32))
            self.size += self.parts[-1].nbytes
        else:
            masks = np.rint(np.nan_to_num(chunk.values) * LEVELS).astype(np.uint8)
            for planes, size in zip(masks, chunk.sizes or (), strict=True):
                packed = np.frombuffer(zlib.compress(planes.tobytes(), 1), np.uint8)
                self.parts.append(packed)
                self.masks.append([self.size, self.size + len(packed), *planes.shape, *size])
                self.size += len(packed)

    def raw(self, ids: list[str], groups: np.ndarray, usual: bool, images: str = "") -> Raw:
        """A group with no readable image gets the mean of the others, as in the submission, or an empty mask."""
        values = np.concatenate(self.parts)
        if self.masks:
            return Raw(ids, groups, values, np.array(self.masks), images, usual)
        unreadable = np.isnan(values[:, 0])
        if unreadable.any():
            values[unreadable] = values[~unreadable].mean(axis=0, dtype=np.float64)
        return Raw(ids, groups, values, None, images, usual)


def store(run: StoredRun, raw: Raw) -> None:
    write_state(run.folder / FILE, {"version": VERSION, "step": run.step, "raw": vars(raw)})


def read(run: StoredRun) -> Raw | None:
    """None if there are none of the run's present weights."""
    if not (run.folder / FILE).is_file():
        return None
    state = read_state(run.folder / FILE, VERSION)
    return Raw(**state["raw"]) if state["step"] == run.step else None


def table(run: StoredRun) -> pd.DataFrame | None:
    """What `run.predictions` gives. None where there is no submission either."""
    raw = read(run)
    if raw:
        return as_table(raw, run.task(run.folds_with("result.ckpt")[0]))
    if run.state == "finished" and (run.folder / "submission.csv").is_file():
        raise UserError(f"The run has kept no raw predictions.\nkit.predict({run.name!r}, raw=True) gives them.")
    return None


def as_table(raw: Raw, task: Task) -> pd.DataFrame:
    """The ids, and the columns that `run.oof` has for its predictions. `task` is the built-in one."""
    rows = np.arange(len(raw.ids))
    if raw.masks is not None:
        planes = [[Plane(raw, int(row), at) for row in rows] for at in range(len(task.classes))]
        found = pd.DataFrame({f"prob_{name}": np.fromiter(planes[at], object) for at, name in enumerate(task.classes)})
    else:
        values = raw.take(rows).values
        found = task.table(values) if raw.usual else pd.DataFrame(values).add_prefix("prediction_")
    found.insert(0, task.schema.id, raw.ids, allow_duplicates=True)
    return found
