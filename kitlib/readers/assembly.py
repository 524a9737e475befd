"""Parts put together as one Dataset, with their labels as numbers and the rows that must share a fold."""

import numpy as np
import pandas as pd

from kitlib.base.errors import brief
from kitlib.data.rle import is_rle
from kitlib.data.tables import column, listed
from kitlib.data.targets import read_targets
from kitlib.feed.dataset import ANY, TRAIN_ONLY, VALIDATION, Dataset
from kitlib.feed.targets import plain
from kitlib.readers.finding.matching import stem
from kitlib.readers.parts import Given, Part, Reading


def assemble(found: list[tuple[Part, int]], given: Given, reading: Reading) -> Dataset:
    """The first part is the training data, and decides the schema."""
    data, parts = read_targets([part for part, _ in found], given, reading)
    group = column(parts[0].table, given.group, parts[0].where) if given.group else None
    roles = np.repeat([role for _, role in found], [len(part.table) for part in parts]).astype(np.int8)
    data.roles = roles if (roles != ANY).any() else None
    data.groups = _groups(parts, data, group)
    _check_new_classes(data)
    return data


def wants_mask_files(part: Part, given: Given) -> bool:
    """Beside a table, mask files are the target only if it holds no run lengths, and no other target is named."""
    if any(is_rle(part.table[name], given.rules) for name in part.table.columns):
        return False
    if given.task:
        return given.task == "segmentation"
    others = {name: part.table[name].iloc[0] for name in part.table.columns if name not in (part.id, given.group)}
    # A column of file names is no label: it names the masks.
    return all(stem(cell) != cell for cell in others.values()) and set(given.targets) <= set(others)


def _groups(parts: list[Part], data: Dataset, group: str | None) -> np.ndarray | None:
    """Rows belong together if they share a picture, an id or a value of the group column, even through other rows."""
    same = _same_pictures(parts)
    if group is None:
        return same.astype(np.int64) if same.max() + 1 < len(same) else None
    from scipy.sparse import coo_matrix, csgraph

    values, known = pd.factorize(data.table[group])[0], (data.table[group] != "").to_numpy()
    if blank := int((~known & (data.roles != TRAIN_ONLY)).sum()):
        data.problems.append(f"{blank:,} rows have a blank {brief(group)}. Each counts as a group of its own.")
    edges = (same[known], len(same) + values[known])
    graph = coo_matrix((np.ones(known.sum(), bool), edges), shape=(2 * len(same),) * 2)
    return pd.factorize(csgraph.connected_components(graph, directed=False)[1][same])[0].astype(np.int64)


def _same_pictures(parts: list[Part]) -> np.ndarray:
    """A number for each row, shared by the rows of one file or one record id. train.csv and val.csv may share files."""
    folders, keys = [(part.pictures.place, part.pictures.names) for part in parts], []
    for at, part in enumerate(parts):
        if part.pictures.names:
            keys.append(part.found * len(parts) + folders.index((part.pictures.place, part.pictures.names)))
        else:
            keys.append(pd.factorize(part.table[part.id])[0] * len(parts) + at)
    return pd.factorize(np.concatenate(keys))[0]


def _check_new_classes(data: Dataset) -> None:
    if data.roles is None or not data.schema.kind.one_class:
        return
    for role, name in (TRAIN_ONLY, "external"), (VALIDATION, "validation"):
        new = np.setdiff1d(plain(data, data.roles == role), plain(data, data.roles == ANY))
        if len(new):
            classes = listed(data.schema.classes[at] for at in new)
            data.problems.append(f"Only the {name} data has these classes: {classes}.")
