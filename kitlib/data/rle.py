"""Masks as run lengths: pairs of start and length, where pixels count from 1 down the columns or along the rows."""

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.image_table import ImageTable
from kitlib.data.labels import Vocabulary, whole
from kitlib.data.masks import ORDER_QUESTION, sample
from kitlib.data.schema import Options
from kitlib.data.split import CLASS, Split
from kitlib.data.tables import BLANKS, listed, natural, numbers, words
from kitlib.loading import limits
from kitlib.loading.limits import Unreadable, reading
from kitlib.loading.prepare import UNSETTLED, Shrinker
from kitlib.loading.source import Masks, digest, spread

NO_MASK = BLANKS | {"-1"}
DIGITS_AND_SPACES = re.compile(r"[0-9 \t\r\n]+")
NUMPY_ORDER: dict[str, Literal["F", "C"]] = {"columns": "F", "rows": "C"}
PHRASES = {"columns": "down the columns", "rows": "along the rows"}
FIX = "Give pairs of start and length, counted from 1 over the full-size image."
PROBE = 200  # cells that show what a column holds
LOOKED_AT = 16  # masks that are read both ways
FEWEST_MASKS = 4  # nothing is learned from fewer, so doubts about them are not worth a question
STRAY = 0.02  # of the masks may take several rows without that being the table's form


# One cell


def encode(mask: np.ndarray, order: str = "columns", relative: bool = False) -> str:
    """A `relative` run does not give its start, but the pixels that are skipped before it."""
    flat = np.asarray(mask).ravel(NUMPY_ORDER[order]) != 0
    edges = np.flatnonzero(np.diff(flat, prepend=False, append=False))
    return " ".join(map(str, np.diff(edges, prepend=0).tolist())) if relative else _between(edges[::2], edges[1::2])


def encode_objects(numbers: np.ndarray, order: str = "columns") -> list[str]:
    """The run lengths of each object, in a mask that numbers them from 1."""
    flat = numbers.ravel(NUMPY_ORDER[order])
    edges = np.flatnonzero(np.diff(flat, prepend=0, append=0))
    owners = flat[edges[:-1]]
    by_owner = np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum())
    return [_between(edges[runs], edges[runs + 1]) for runs in by_owner[1:-1]]


def _between(starts: np.ndarray, ends: np.ndarray) -> str:
    """Of positions from 0, where each end is the first pixel after its run."""
    return " ".join(map(str, np.column_stack([starts + 1, ends - starts]).ravel().tolist()))


def decode(text: str, shape: tuple[int, int], name: str = "A mask", order: str = "columns") -> np.ndarray:
    """A uint8 mask of 0 and 1. Runs may come in any order and may overlap."""
    height, width = shape
    limits.check_pixels(name, height, width)
    if len(text) > limits.MAX_RLE_CHARACTERS:
        raise UserError(
            f"{name}: the RLE has {len(text):,} characters, and the limit is {limits.MAX_RLE_CHARACTERS:,}.\n"
            "Give such masks as image files."
        )
    if text.strip().lower() in NO_MASK:
        return np.zeros(shape, np.uint8)
    runs = _pairs(text)
    if not len(runs):
        raise UserError(f"{name}: the RLE {brief(text)!r} is not pairs of whole numbers.\n{FIX}")
    starts, lengths = runs[:, 0] - 1, runs[:, 1]
    outside = (starts < 0) | (lengths > height * width - starts)
    if outside.any():
        start, length = runs[outside.argmax()]
        raise UserError(f"{name}: the run '{start} {length}' lies outside its {width} x {height} image.\n{FIX}")
    edges = np.stack([starts, starts + lengths], axis=1)[starts.argsort(kind="stable")].ravel()
    stretches = np.diff(np.maximum.accumulate(edges), prepend=0, append=height * width)  # off, on, off, ...
    flat = np.repeat((np.arange(len(stretches)) % 2).astype(np.uint8), stretches)
    return flat.reshape(shape, order=NUMPY_ORDER[order])


def _pairs(text: str) -> np.ndarray:
    """A row for each run. Other text has none."""
    text = text.strip()
    valid = len(text) <= limits.MAX_RLE_CHARACTERS and DIGITS_AND_SPACES.fullmatch(text)
    numbers = np.fromstring(text if valid else "", np.int64, sep=" ").clip(max=1 << 36)  # so that sums do not overflow
    return numbers.reshape(-1, 2) if len(numbers) % 2 == 0 else np.empty((0, 2), np.int64)


def from_relative(text: str) -> str:
    edges = _pairs(text).cumsum()
    return _between(edges[::2], edges[1::2]) or text


def _merged(cells: Sequence[str]) -> str:
    """One mask from the rows of its objects."""
    cells = [cell for cell in cells if cell.lower() not in NO_MASK]
    if len(cells) < 2:
        return "".join(cells)
    runs = [run for cell in cells for run in re.findall(r"\S+\s*\S*", cell)]
    return " ".join(sorted(runs, key=lambda run: natural(run.split()[0])))


# One column


def is_rle(values: pd.Series) -> bool:
    """Whether a column holds pairs of start and length. Lists of class numbers look alike, but stay small."""
    filled = values[~values.isin(["", "-1", "-", "nan"])].iloc[:PROBE]
    cells = [cell for cell in filled if isinstance(cell, str) and cell.lower() not in NO_MASK]
    if not all(re.fullmatch(r"[\d\s]+", cell) for cell in cells):
        return False
    named = set(words(str(values.name)))
    if named & {"rle", "encoded", "encodedpixels"}:
        return not cells or " " in "".join(cells)
    lists = [cell.split() for cell in cells]
    if not lists or any(len(own) % 2 for own in lists):
        return False
    if any(len(own) > 20 or len(own[-2]) > 4 for own in lists):
        return True
    likely = named & {"mask", "masks", "segmentation", "pixels"} or any(len(own) >= 6 for own in lists)
    return bool(likely) and all(runs.all() and not _overlaps(runs).any() for runs in map(_pairs, cells))


def _overlaps(runs: np.ndarray) -> np.ndarray:
    """Whether each run starts before the one before it has ended."""
    return runs[1:, 0] < runs[:-1].sum(axis=1)


def _are_relative(cells: pd.Series) -> bool:
    """The gaps between an object's runs are all alike. Taken for starts, they put the runs on top of each other."""
    masks = map(_pairs, cells[cells.str.len() > 12].iloc[:PROBE])
    piled_up = [_overlaps(runs[runs[:, 0].argsort()]).mean() > 0.6 for runs in masks if len(runs) >= 4]
    return bool(piled_up and np.mean(piled_up) > 0.5)


def empty_mark(cells: pd.Series) -> str:
    """What stands for an empty mask, if it is more than a blank."""
    return next((mark for mark in ("-", "-1") if (cells == mark).any()), "")


# A table


class RleMasks(Masks):
    def __init__(self, cells: list[list[str]], names: Sequence[str], order: str = "columns") -> None:
        """`cells` has a row for each image and a column for each class. `names` has one entry for each image."""
        self.cells, self.names, self.order = cells, names, order
        self._fingerprint = ""

    def load(self, index: int, original: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        name = brief(self.names[index])
        return np.stack([sample(decode(cell, original, name, self.order), size) for cell in self.cells[index]], -1)

    def fingerprint(self) -> str:
        order = [] if self.order == "columns" else [self.order]
        self._fingerprint = self._fingerprint or digest(*(digest(*row) for row in self.cells), *order)
        return self._fingerprint


class RunTable(NamedTuple):
    """A table's masks, and how it writes them."""

    where: str
    cells: pd.DataFrame  # image x class, with starts that count from the image's first pixel
    relative: bool
    empty: str
    in_several_rows: int  # how many of the masks are


def one_row_per_image(split: Split, targets: list[str], options: Options) -> tuple[Split, RunTable]:
    """Run lengths come in a column for each class, or in a row for each class or object."""
    by = _class_column(split, targets[0], options) if len(targets) == 1 else None
    written = pd.concat([split.table[target] for target in targets])
    relative = _are_relative(written)
    gathered: dict[str, dict[int, list[str]]] = {}
    for target in targets:
        labels = _one_spelling(split.table[by], options) if by else [target] * len(split.table)
        for image, label, cell in zip(split.found, labels, split.table[target], strict=True):
            if label or cell.lower() not in NO_MASK:
                rows = gathered.setdefault(label or target, {}).setdefault(image, [])
                rows.append(from_relative(cell) if relative else cell)
    several = sum(len(set(rows) - NO_MASK) > 1 for images in gathered.values() for rows in images.values())
    split = split.rows(~pd.Series(split.found).duplicated().to_numpy())
    split.table = split.table.drop(columns=[*targets, by] if by else targets)
    cells = {label: [_merged(images.get(at, ())) for at in split.found] for label, images in gathered.items()}
    table = pd.DataFrame(cells, index=range(len(split.table)), dtype=object)
    return split, RunTable(split.where, table, relative, empty_mark(written), several)


def _class_column(split: Split, target: str, options: Options) -> str | None:
    """The column that says of which class a row's mask is."""
    others = [name for name in split.table.columns if name != target]
    for name in others:
        if name == CLASS or {"class", "category"} & set(words(name)):
            return name
    if options.mask_classes == "one" or (options.stored and options.stored.classes == [target]):
        return None
    name = next((name for name in others if name != split.id and _tells_rows_apart(split, name)), "")
    if name and not (name in options.asked or options.mask_classes or options.stored):
        raise UserError(
            f"{split.where}: an image has a row for each {brief(name)} ({listed(split.table[name].unique(), 4)}). "
            'Are those classes?\nIf so, set mask_classes="each". To join the rows as one class, set mask_classes="one".'
        )
    return name or None


def _tells_rows_apart(split: Split, name: str) -> bool:
    """As organs do, and readers. Numbers count only if each image has them all, since objects are numbered too."""
    cells, images = split.table[name], len(np.unique(split.found))
    count = cells.nunique()
    if images == len(cells) or not 2 <= count <= min(limits.MAX_MASK_CLASSES, len(cells) / 2):
        return False
    if pd.MultiIndex.from_arrays([split.found, cells]).has_duplicates:
        return False
    return numbers(cells) is None or len(cells) == images * count


def _one_spelling(labels: pd.Series, options: Options) -> list[str]:
    """Each class as the run has stored it or most rows spell it, and N/A as a blank."""
    stored = options.stored.classes if options.stored else []
    vocabulary = Vocabulary((), pd.DataFrame(), stored)
    names = dict.fromkeys(map(vocabulary.key, vocabulary.missing(labels.unique())), "")
    for label in [*stored, *map(whole, labels.value_counts().index)]:
        names.setdefault(vocabulary.key(label), label)
    return labels.map({label: names[vocabulary.key(label)] for label in labels.unique()}).tolist()


def attach_runs(data: ImageTable, tables: Sequence[RunTable], options: Options) -> None:
    """Give the data its masks. The first table is the training data's, and the submission is written as it is."""
    schema, main = data.schema, tables[0]
    cells = pd.concat([table.cells for table in tables]).fillna("")
    if cells.empty:
        raise UserError(f"{main.where}: every mask in {listed(schema.targets)} is empty.\nFill in the run lengths.")
    if options.mask_classes == "one" and list(cells.columns) != schema.targets[:1]:
        raise UserError(
            f'mask_classes="one" is for mask files, and {main.where} holds run lengths by class.\n'
            "Leave it out, and for one class give a table without the column of classes."
        )
    schema.classes = sorted(cells.columns, key=natural)
    data.present = (cells[schema.classes] != "").to_numpy()
    rows = cells[schema.classes].to_numpy().tolist()
    if options.stored:
        schema.rle_order, schema.rle_relative = options.stored.rle_order, options.stored.rle_relative
        schema.rle_empty, schema.row_per_object = options.stored.rle_empty, options.stored.row_per_object
    else:
        schema.rle_order = options.rle_order or _find_order(data, tables)
        schema.rle_relative, schema.rle_empty = main.relative, main.empty
        # In relative runs, several rows are the opinions of several readers, and one mask is submitted.
        are_objects = len(schema.targets) == 1 and not main.relative
        masks = data.present[: len(main.cells)].any(axis=1).sum()
        schema.row_per_object = bool(are_objects and main.in_several_rows > STRAY * masks)
    if schema.rle_relative:
        data.notes.append(f"{main.where}: each run starts from the end of the last, and so do the submission's.")
    if main.in_several_rows:
        each = "each connected object" if schema.row_per_object else "each mask"
        data.notes.append(
            f"{main.where}: {main.in_several_rows:,} masks take several rows, which training joins. The submission "
            f"gets a row for {each}. For another form, write it in a kit.Competition's submission()."
        )
    data.masks = RleMasks(rows, data.ids.tolist(), schema.rle_order)


def _find_order(data: ImageTable, tables: Sequence[RunTable]) -> str:
    """A model learns the wrong reading well enough to validate, so nothing later would show it."""
    main, first_row = tables[0], len(tables[0].cells)
    order = _order_that_keeps_masks_whole(data, main, 0)
    if order is None and (main.cells != "").any(axis=1).sum() >= FEWEST_MASKS:
        raise UserError(
            f"{main.where}: the data does not show which way the run lengths in {listed(data.schema.targets, 3)} "
            f"count.\n{ORDER_QUESTION} Then kit.plots.samples(config) draws the masks over their images."
        )
    order = order or "columns"
    for other in tables[1:]:
        its_order = _order_that_keeps_masks_whole(data, other, first_row)
        if its_order not in (None, order):
            raise UserError(
                f"{other.where} counts its run lengths {PHRASES[str(its_order)]}, and {main.where} is read "
                f"{PHRASES[order]}.\nWrite both in one way, or set rle_order if they are."
            )
        first_row += len(other.cells)
    data.notes.append(f"{main.where}: the run lengths are read {PHRASES[order]} (rle_order={order!r}).")
    return order


def _order_that_keeps_masks_whole(data: ImageTable, table: RunTable, first_row: int) -> str | None:
    """The wrong reading scatters a mask, unless its image is square: then it only mirrors it along the diagonal."""
    shrinker = Shrinker(dataclasses.replace(data, masks=None), 32, form=UNSETTLED)
    rows = np.flatnonzero((table.cells != "").any(axis=1))
    votes: Counter[str] = Counter()
    for row in rows[spread(len(rows), LOOKED_AT)].tolist():
        with contextlib.suppress(Unreadable):  # which is for the cache to report
            shape = shrinker.shrink(first_row + row).original
            text = " ".join(table.cells.iloc[row])
            with reading():
                down, along = (_perimeter(decode(text, shape, order=order)) for order in ("columns", "rows"))
            # A band across the whole image is in one piece either way, and shorter round if it is read wrongly.
            is_band = _pairs(text)[:, 1].max(initial=0) >= max(shape)
            if not is_band and max(down, along) > 1.5 * min(down, along):
                votes["columns" if down < along else "rows"] += 1
    for order, count in votes.items():
        if count >= min(3, len(rows)) and count >= 0.8 * votes.total():
            return order
    return None


def _perimeter(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1]))
