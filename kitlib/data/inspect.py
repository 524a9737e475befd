"""What was understood of the data, and what in it looks wrong."""

from typing import Any

import numpy as np

from kitlib.base.errors import UserError, brief
from kitlib.data.folds import UNKNOWN, Split, Splitter, identical_images, patient_columns
from kitlib.data.image_table import TRAIN_ONLY, VALIDATION, ImageTable, class_counts
from kitlib.data.meta import gives_away
from kitlib.data.tables import listed


def examine(
    data: ImageTable, folds: int = 5, seed: int = 0, column: str | None = None, find_patients: bool = True
) -> dict[str, Any]:
    """The summary after a look at every image. What would stop training is listed among the problems."""
    keys, copies = identical_images(data.source, load=True)
    splitter = Splitter(data, copies, find_patients)
    problems, split = _unreadable_images(data, keys), None
    try:
        if data.schema.task and folds:
            split = splitter.split(splitter.assign(folds, seed, column))
    except UserError as error:
        problems.append(str(error))
    summary = summarise(data, split)
    summary["problems"] += problems
    if split is None:
        summary["notes"] += splitter.notes
    return summary


def summarise(data: ImageTable, split: Split | None = None) -> dict[str, Any]:
    """A summary that JSON can hold."""
    schema, notes = data.schema, list(data.notes)
    problems = [*data.problems, *_leaking_columns(data)]
    folds, groups = None, data.groups
    if split:
        folds, groups = split.folds, split.groups
        notes += split.notes
        problems += _absent_classes(data, folds)
    roles = [0] * 3 if data.roles is None else np.bincount(data.roles, minlength=3).tolist()
    return {
        "images": len(data),
        "first": data.source.name(0),
        "task": schema.task,
        "id": schema.id,
        "targets": schema.targets,
        "classes": _class_counts(data),
        "ranges": _ranges(data),
        "groups": None if groups is None else int(groups.max()) + 1,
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


def _class_counts(data: ImageTable, rows: Any = slice(None)) -> dict[str, int | None]:
    """Images per class; None for mask files, which would all have to be decoded."""
    if data.schema.kind.numbers:
        return {}
    classes, counts = data.schema.classes, class_counts(data, rows)
    return dict.fromkeys(classes) if counts is None else dict(zip(classes, counts.tolist(), strict=True))


def _ranges(data: ImageTable) -> dict[str, list[float]]:
    if not data.schema.kind.numbers or data.targets is None:
        return {}
    return {
        name: [float(np.nanmin(own)), float(np.nanmax(own))]
        for name, own in zip(data.schema.classes, data.targets[:].T, strict=True)
    }


def _leaking_columns(data: ImageTable) -> list[str]:
    others = data.table.columns.drop([data.schema.id, *data.schema.targets, *patient_columns(data)], errors="ignore")
    leaks = [name for name in others if gives_away(data, name)]
    return [f"{brief(name)} gives the label away. Do not use it as metadata." for name in leaks]


def _absent_classes(data: ImageTable, folds: np.ndarray) -> list[str]:
    counts = [_class_counts(data, folds == fold) for fold in range(folds.max() + 1)]
    absent = [name for name in counts[0] if any(count[name] == 0 for count in counts)]
    if not absent:
        return []
    who = "Some folds validate on" if len(counts) > 1 else "Validation has"
    return [f"{who} no image of these classes: {listed(absent, 8)}. The score then varies more."]


def _unreadable_images(data: ImageTable, keys: np.ndarray) -> list[str]:
    rows = np.flatnonzero(keys == UNKNOWN)
    if not len(rows):
        return []
    fate = "Training skips them." if data.missing == "skip" else 'Mend them, or set missing="skip".'
    return [f"{len(rows):,} images are empty or cannot be read (first: {brief(data.source.name(rows[0]))}). {fate}"]
