"""Tables with a row for each image and target. One column names the target, and in training another holds its value."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import layout
from kitlib.data.rle import is_rle
from kitlib.data.schema import FIRST_RULES, Schema
from kitlib.data.split import CLASS, Options, Split
from kitlib.data.tables import listed, natural, read_table

PROBE = 200  # rows that show what a column holds
SPARSEST = 0.25  # of the pairs of an image and a target, at least this share has a row
VALUES = ("target", "label", "value")


def widened(split: Split, options: Options) -> tuple[Split, Options]:
    """A row for each image and a column for each target, and those targets. Any other table stays as it is."""
    if options.rules == FIRST_RULES or options.task == "segmentation" or split.masks is not None:
        return split, options
    table, images = split.table, _images(split)
    if images.max() + 1 == len(images):
        return split, options
    first = ~pd.Series(images).duplicated().to_numpy()
    varying = [name for name in table if (table[name].to_numpy() != table[name].to_numpy()[first][images]).any()]
    names = next((name for name in varying if _names_targets(table, name, first.sum(), options, split.root)), None)
    value = names and _value_column(table[varying], names, first.sum(), options)
    if not names or not value or is_rle(table[value], options.rules):
        return split, options

    targets = sorted(table[names].unique(), key=natural)
    cells = _cells(split, images, pd.Index(targets).get_indexer(table[names]), value)
    wide = split.rows(first)
    kept = wide.table.drop(columns=[name for name in table if name != split.id and name in {*varying, *targets}])
    wide.table = pd.concat([kept, pd.DataFrame(cells, kept.index, targets)], axis=1)
    split.notes.append(f"{split.where} has a row for each image and target. The targets are: {listed(targets, 8)}.")
    return wide, options if _chooses_among(targets, options) else dataclasses.replace(options, targets=tuple(targets))


def questions(table: pd.DataFrame, id: str, asked: pd.Series, schema: Schema) -> pd.DataFrame | None:
    """What each of a sample's ids asks for, where a test table says so: an `image` and a `target`, by that id."""
    if table[id].is_unique:
        return None
    others, known = table.drop(columns=id), {*schema.classes, *schema.targets}
    keys = [name for name in others if others[name].is_unique and asked.isin(others[name]).all()]
    names = [name for name in others if others[name].isin(known).all() and not table.duplicated([id, name]).any()]
    if not keys or not names:
        return None
    key = str(asked.name) if asked.name in keys else keys[0]
    rows = table[table[key].isin(asked)]
    return pd.DataFrame({"image": rows[id], "target": rows[names[0]]}).set_axis(pd.Index(rows[key]))


def examples_in(ids: pd.Series, names: Sequence[str]) -> pd.Series:
    """A sample's ids; or, where those are a grid of examples and `names`, as clip_040_fire is, the examples."""
    if 1 < len(names) <= len(ids):
        examples = ids.str.extract(f"^(.+?)_+(?:{'|'.join(map(re.escape, names))})$")[0].rename(ids.name)
        if examples.notna().all() and examples.nunique() * len(names) == len(ids):
            return examples.drop_duplicates()
    return ids


def _images(split: Split) -> np.ndarray:
    """A number for each row's image, by first appearance. A recipe's own `load` gives every row its own picture."""
    images = pd.factorize(split.found)[0]
    return images if images.max() + 1 < len(images) else pd.factorize(split.table[split.id])[0]


def _names_targets(table: pd.DataFrame, name: str, images: int, options: Options, root: Path) -> bool:
    """Only where something says so, for a column of annotators looks just the same."""
    targets = set(table[name].unique())
    if name in options.targets or "" in targets or len(table) < SPARSEST * images * len(targets):
        return False
    if name == CLASS or targets <= set(options.asked) or _chooses_among(list(targets), options):
        return True
    if any(_is_key(table, other, name) for other in table):
        return True
    with contextlib.suppress(UserError):  # what is wrong with these files is said when they are needed
        for path in filter(None, [layout.find_sample(root), *layout.find_tables(root, "test")[0]]):
            test, endings = read_table(path), tuple(f"_{target}" for target in targets)
            if set(test.get(name, ())) == targets or (len(test) and test.iloc[:, 0].str.endswith(endings).all()):
                return True
    return False


def _chooses_among(targets: list[str], options: Options) -> bool:
    return bool(options.targets) and set(options.targets) <= set(targets)


def _is_key(table: pd.DataFrame, column: str, names: str) -> bool:
    """Whether its cells end in their row's target, as ID1__Dry_Total_g does."""
    rows = table.head(PROBE)
    return all(str(cell).endswith(f"_{name}") for cell, name in zip(rows[column], rows[names], strict=True))


def _value_column(varying: pd.DataFrame, names: str, images: int, options: Options) -> str | None:
    """Among the columns that differ between the rows of an image."""
    free = [name for name in varying if name not in (names, *options.asked[:1]) and not _is_key(varying, name, names)]
    targets = list(varying[names].unique())
    if options.targets and not _chooses_among(targets, options):
        chosen = [name for name in free if [name.casefold()] == [target.casefold() for target in options.targets]]
        return chosen[0] if chosen else None
    sampled = [name for name in free if name.casefold() in map(str.casefold, options.asked)]
    usual = [name for name in free if name.casefold() in VALUES]
    # With gaps, the last column may as well describe each of an image's labels, as a box's area does.
    complete = names == CLASS or len(varying) >= images * len(targets)
    return next((found[0] for found in (sampled, usual, free if complete else []) if len(found) == 1), None)


def _cells(split: Split, images: np.ndarray, targets: np.ndarray, value: str) -> np.ndarray:
    """Each image's value for each target, blank where it has no row. A row may be there twice."""
    values = split.table[value].to_numpy(object)
    cells = np.full((images.max() + 1, targets.max() + 1), "", object)
    cells[images, targets] = values
    if (differs := cells[images, targets] != values).any():
        at = differs.argmax()
        rows = split.table.index[(images == images[at]) & (targets == targets[at])]
        raise UserError(
            f"{split.where}: rows {listed(rows, 4)} give {brief(split.table[split.id].iloc[at])} different values "
            f"in {brief(value)!r} for the same target.\nKeep one row for each image and target."
        )
    return cells
