"""A run's raw test predictions: collected batch by batch, kept in its folder, and read without its recipe."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError
from kitlib.base.files import require_version
from kitlib.base.report import amount, say
from kitlib.config import changed
from kitlib.data.image_table import ImageTable
from kitlib.runs.checkpoint import Damaged, read_state, write_state
from kitlib.runs.quota import DiskQuota
from kitlib.tasks import kinds

if TYPE_CHECKING:
    from kitlib.training.run import Run

VERSION, FILE = 1, "test_predictions.ckpt"
WIDE = 1000  # more probabilities than these in a row are kept as float16
MOST_BYTES = 500_000_000
LEVELS = 255  # of a pixel's probability


@dataclasses.dataclass
class Raw:
    """There is a prediction for each group of images that are averaged, and `groups` has the one for each id."""

    ids: list[str]
    groups: np.ndarray
    values: np.ndarray  # a row each; for masks, their compressed bytes one after another
    masks: np.ndarray | None  # for each: where its bytes start and end, its shape, and the image's height and width
    images: str  # their fingerprint
    usual: bool  # whether the columns are the built-in task's, rather than those of a recipe's own

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The predictions for these positions in `ids`."""
        if self.masks is None:
            return self.values[self.groups[rows]].astype(np.float32)
        return np.stack([self.planes(row) for row in rows])

    def sizes(self, rows: np.ndarray) -> list[tuple[int, int]] | None:
        """At which the masks for these positions in `ids` are submitted."""
        if self.masks is None:
            return None
        return [(height, width) for height, width in self.masks[self.groups[rows], -2:].tolist()]

    def planes(self, row: int) -> np.ndarray:
        assert self.masks is not None
        start, end, *shape, _, _ = self.masks[self.groups[row]]
        return np.frombuffer(zlib.decompress(self.values[start:end].data), np.uint8).reshape(shape) / np.float32(LEVELS)


def as_stored(predictions: np.ndarray) -> np.ndarray:
    """Rounded as keeping them would round them."""
    if predictions.ndim > 2:
        return np.rint(predictions * LEVELS) / np.float32(LEVELS)
    return predictions.astype(_type_for(predictions)).astype(np.float32)


def _type_for(predictions: np.ndarray) -> type:
    compact = predictions.shape[1] > WIDE and not (np.abs(predictions) > 1).any()
    return np.float16 if compact else np.float32


class Collector:
    """Takes the groups' predictions in order. Past `room` bytes it lets them all go."""

    def __init__(self, room: float = math.inf) -> None:
        self.room, self.size = room, 0
        self.parts: list[np.ndarray] = []
        self.masks: list[tuple[int, ...]] = []
        self.whole = True

    def add(self, predictions: np.ndarray, sizes: Sequence[tuple[int, int]]) -> None:
        if not self.whole:
            return
        if predictions.ndim == 2:
            self._append(predictions.astype(_type_for(predictions)))
        else:
            for planes, size in zip(np.rint(predictions * LEVELS).astype(np.uint8), sizes, strict=True):
                start = self.size
                self._append(np.frombuffer(zlib.compress(planes.tobytes(), 1), np.uint8))
                self.masks.append((start, self.size, *planes.shape, *size))
        if self.size > self.room:
            self.parts, self.masks, self.whole = [], [], False

    def _append(self, part: np.ndarray) -> None:
        self.parts.append(part)
        self.size += part.nbytes

    def finish(self, test: ImageTable, groups: np.ndarray, fallback: dict[int, np.ndarray], usual: bool) -> Raw | None:
        """`fallback` has the predictions of the groups with no readable image. Their masks stay empty."""
        if not self.whole:
            return None
        values, first = np.concatenate(self.parts), ~test.ids.duplicated().to_numpy()
        for group, prediction in () if self.masks else fallback.items():
            values[group] = prediction
        masks = np.array(self.masks) if self.masks else None
        return Raw(test.ids[first].tolist(), groups[first], values, masks, test.source.fingerprint(), usual)

    def state_dict(self) -> dict[str, Any]:
        parts = [np.concatenate(self.parts)] if self.parts else []
        return {"parts": parts, "masks": np.array(self.masks), "size": self.size, "whole": self.whole}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.parts, self.size, self.whole = state["parts"], state["size"], state["whole"]
        self.masks = list(map(tuple, state["masks"].tolist()))


def room_in(run: Run) -> float:
    """Nothing is given up for them. A pause keeps them too, and the old file stays while the new one is written."""
    return min(MOST_BYTES, DiskQuota(run.host, run.config.output_gb).free() / 3)


def store(run: Run, raw: Raw | None) -> None:
    (run.folder / FILE).unlink(missing_ok=True)
    if raw is None or sum(map(len, raw.ids)) + raw.values.nbytes > room_in(run):
        say(f"The raw test predictions are not kept: there is room for {amount(max(room_in(run), 0))} of them.")
    else:
        write_state(run.folder / FILE, {"version": VERSION, "step": run.status["step"], "raw": vars(raw)})


def read(run: Run) -> Raw | None:
    """None if there are none of the run's present weights."""
    if not (run.folder / FILE).is_file():
        return None
    try:
        state = read_state(run.folder / FILE)
    except Damaged as error:
        raise Damaged(f"{error}\nResume the run, and that file is made again.") from error
    require_version(run.folder / FILE, state["version"], VERSION)
    return Raw(**state["raw"]) if state["step"] == run.status["step"] else None


class Plane:
    """One class's mask of probabilities. It stays compressed until numpy asks for it."""

    def __init__(self, raw: Raw, row: int, index: int) -> None:
        self._raw, self._row, self._index = raw, row, index

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._raw.planes(self._row)[self._index], dtype)

    def __repr__(self) -> str:
        return "<mask: use np.asarray>"


def table(run: Run) -> pd.DataFrame | None:
    """With the columns that `run.oof` has for its predictions. None where there is no submission either."""
    raw, schema = read(run), run.schema if run.has("data") else None
    if raw is None or schema is None:
        if run.state != "finished" or not (run.folder / "submission.csv").is_file():
            return None
        raise UserError(
            f"The run {run.name!r} kept no raw test predictions: it is from an earlier kitlib, or had no room for "
            f"them.\nkit.resume({str(run.folder)!r}) trains nothing, and predicts again and keeps them, up to "
            f"{amount(MOST_BYTES)}."
        )
    rows = np.arange(len(raw.ids))
    if raw.masks is not None:
        columns = {f"prob_{name}": [Plane(raw, int(row), at) for row in rows] for at, name in enumerate(schema.classes)}
        found = pd.DataFrame({name: np.fromiter(planes, object) for name, planes in columns.items()})
    elif raw.usual:
        fitted = run.read(f"fold{run.folds_with('result.ckpt')[0]}/task")["fitted"]
        task = kinds.BUILT_IN[schema.task](schema, changed(run.config, task=schema.task), fitted)
        found = task.table(raw.take(rows))
    else:
        found = pd.DataFrame(raw.take(rows)).add_prefix("prediction_")
    found.insert(0, schema.id, raw.ids, allow_duplicates=True)
    return found
