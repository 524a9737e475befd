"""What was understood of the data, and what in it would make a validation score lie."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.base.progress import Progress
from kitlib.base.threads import overlapped
from kitlib.data.meta import gives_away
from kitlib.data.tables import listed, words
from kitlib.feed.dataset import TRAIN_ONLY, VALIDATION, Dataset
from kitlib.feed.label_sets import LabelSets
from kitlib.feed.targets import class_counts

MOST_COMPARED = 200_000
_PEOPLE = {"patient", "subject", "person", "case", "lesion", "study", "user", "participant", "patientid"}
_KEYS = {"id", "uid", "no", "number", "code", "name"}


def summarise(data: Dataset, folds: np.ndarray | None = None, thorough: bool = False) -> dict[str, Any]:
    """A summary that JSON can hold. Only a `thorough` one reads the images, to find identical ones."""
    schema, notes = data.schema, list(data.notes)
    problems = [*data.problems, *_column_problems(data, folds)]
    if folds is not None:
        problems += _fold_problems(data, folds)
    if thorough:
        problems += _identical_images(data, folds)
        if len(data) > MOST_COMPARED:
            notes.append(f"Only the first {MOST_COMPARED:,} images were compared with each other.")
    roles = [0] * 3 if data.roles is None else np.bincount(data.roles, minlength=3).tolist()
    return {
        "images": len(data),
        "first": data.source.name(0),
        "task": schema.task,
        "id": schema.id,
        "targets": schema.targets,
        "classes": _class_counts(data),
        "ranges": _ranges(data),
        "groups": None if data.groups is None else int(data.groups.max()) + 1,
        "external": int(roles[TRAIN_ONLY]),
        "validation": int(roles[VALIDATION]),
        "folds": None if folds is None else np.bincount(folds[folds >= 0]).tolist(),
        "test": data.test and str(data.test),
        "sample": data.sample and str(data.sample),
        "notes": notes,
        "problems": problems,
    }


def describe(summary: dict[str, Any]) -> str:
    counts = [f"{summary['images']:,}"]
    for key, text in (
        ("groups", "in {:,} groups"),
        ("validation", "{:,} for validation"),
        ("external", "{:,} external"),
    ):
        counts += [text.format(summary[key])] if summary[key] else []
    classes = [name if count is None else f"{brief(name)} ({count:,})" for name, count in summary["classes"].items()]
    sizes = [f"{size:,}" for size in summary["folds"] or ()]
    lines = {
        "Images": f"{', '.join(counts)} (first: {brief(summary['first'])})",
        "Task": summary["task"] or "none, because there are no labels",
        "Id": brief(summary["id"]),
        "Target": listed(summary["targets"], 12),
        "Classes": classes and f"{len(classes):,}: {listed(classes, 12)}",
        "Range": listed(f"{brief(name)} from {low:g} to {high:g}" for name, (low, high) in summary["ranges"].items()),
        "Folds" if len(sizes) > 1 else "Split": sizes and f"{listed(sizes)} images for validation",
        "Test": summary["test"],
        "Sample": summary["sample"],
    }
    shown = [f"{label + ':':<9}{text}" for label, text in lines.items() if text]
    return "\n".join(shown + summary["notes"] + [f"Warning: {problem}" for problem in summary["problems"]])


def _class_counts(data: Dataset, rows: Any = slice(None)) -> dict[str, int | None]:
    """Images per class; None for mask files, which would all have to be decoded."""
    if data.schema.kind.numbers:
        return {}
    classes, counts = data.schema.classes, class_counts(data, rows)
    return dict.fromkeys(classes) if counts is None else dict(zip(classes, counts.tolist(), strict=True))


def _ranges(data: Dataset) -> dict[str, list[float]]:
    if not data.schema.kind.numbers or data.targets is None:
        return {}
    return {
        name: [float(np.nanmin(own)), float(np.nanmax(own))]
        for name, own in zip(data.schema.classes, data.targets[:].T, strict=True)
    }


def _column_problems(data: Dataset, folds: np.ndarray | None) -> list[str]:
    problems, leaks = [], []
    for name in data.table.columns.drop([data.schema.id, *data.schema.targets], errors="ignore"):
        spelled = set(words(name))
        if spelled & _PEOPLE and spelled <= _PEOPLE | _KEYS | {"instance"}:
            known = (data.table[name] != "").to_numpy() & (data.roles != TRAIN_ONLY)
            values = pd.factorize(data.table[name])[0][known]
            apart = folds if folds is not None else data.groups if data.groups is not None else np.arange(len(data))
            if split := _straddling(values, apart[known]):
                problems.append(
                    f"{brief(name)} looks like a patient or another group, and "
                    f"{split:,} of its values can be on both sides "
                    f'of a split. Set group="{brief(name)}", or the score will look better than it is.'
                )
        elif gives_away(data, name):
            leaks.append(name)
    return problems + [f"{brief(name)} gives the label away. Do not use it as metadata." for name in leaks]


def _fold_problems(data: Dataset, folds: np.ndarray) -> list[str]:
    problems = []
    if data.groups is not None and (split := _straddling(data.groups, folds)):
        problems.append(
            f"{split:,} groups lie on both sides of a split, as it was given. The score will look too good."
        )
    counts = [_class_counts(data, folds == fold) for fold in range(folds.max() + 1)]
    if absent := [name for name in counts[0] if any(count[name] == 0 for count in counts)]:
        who = "Some folds validate on" if len(counts) > 1 else "Validation has"
        problems.append(f"{who} no image of these classes: {listed(absent, 8)}. The score then varies more.")
    return problems


def _identical_images(data: Dataset, folds: np.ndarray | None) -> list[str]:
    def digest(index: int) -> bytes:
        try:
            loaded = data.source.load(index)
            stored = data.source.fetch(index) if loaded is None else loaded.ravel()
        except UserError:
            stored = b""
        if not len(stored):
            unreadable.append(index)
            return str(index).encode()  # like no other
        return hashlib.sha256(stored if isinstance(stored, bytes) else stored.tobytes()).digest()

    digests: list[bytes] = []
    unreadable: list[int] = []
    count = min(len(data), MOST_COMPARED)
    progress = Progress("Comparing images", count)
    for found in overlapped(digest, count):
        digests.append(found)
        progress.update(len(digests))
    progress.close()
    problems = []
    if unreadable:
        fate = "Training skips them." if data.missing == "skip" else 'Mend them, or set missing="skip".'
        first = brief(data.source.name(min(unreadable)))
        problems.append(f"{len(unreadable):,} images are empty or cannot be read (first: {first}). {fate}")
    same = pd.factorize(np.array(digests, object))[0]
    if not (again := pd.Series(same).duplicated().to_numpy()).any():
        return problems
    twin = int(again.argmax())
    text = f"{again.sum():,} images are identical to an earlier one "
    text += f"(first: {brief(data.ids.iloc[twin])} and {brief(data.ids.iloc[int((same == same[twin]).argmax())])})."
    sides = folds if folds is not None else data.roles
    if sides is not None and (split := _straddling(same, sides[:count])):
        text += f" {split:,} lie on both sides of a split: remove the copies, or give them one group."
    if data.targets is not None:
        labels = _numbered(data.targets, count)
        text += f" {differ:,} have copies with another label." if (differ := _straddling(same, labels)) else ""
    return [*problems, text]


def _numbered(targets: np.ndarray | LabelSets, count: int) -> np.ndarray:
    """For each of the first rows, a number that rows with the same target share."""
    if isinstance(targets, LabelSets):
        return pd.factorize(np.array([row.tobytes() for row in targets.take(slice(count)).lists()], object))[0]
    return np.unique(np.nan_to_num(targets[:count], nan=np.inf), axis=0, return_inverse=True)[1].ravel()


def _straddling(keys: np.ndarray, sides: np.ndarray) -> int:
    """How many of the keys occur on more than one side."""
    one = np.zeros(keys.max(initial=0) + 1, sides.dtype)
    one[keys] = sides
    return len(np.unique(keys[one[keys] != sides]))
