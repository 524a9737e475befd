"""Masks as run lengths: pairs of start and length, where pixels count from 1 down the columns or along the rows."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.image_table import CLASS, MASK, ImageTable, Split
from kitlib.data.labels import Vocabulary, whole
from kitlib.data.masks import ORDER_QUESTION, read_mask, sample
from kitlib.data.schema import Options, Schema
from kitlib.data.tables import BLANKS, listed, natural, words
from kitlib.loading import limits
from kitlib.loading.limits import Unreadable, reading
from kitlib.loading.prepare import UNSETTLED, Shrinker
from kitlib.loading.source import Masks, digest, spread

NO_MASK = BLANKS | {"-1"}
DIGITS_AND_SPACES = re.compile(r"[0-9 \t\r\n]+")
NUMPY_ORDER: dict[str, Literal["F", "C"]] = {"columns": "F", "rows": "C"}
PROBE = 200  # cells that show what a column holds
LOOKED_AT = 16  # masks that are read both ways
MOST_LOOKED_AT = 60  # where only the images' edges can tell
SIDE = 128  # of an image whose edges are compared
STANDARD_ERRORS = 4  # by which one reading must follow the edges better
STRAY = 0.02  # of the masks may take several rows without that being the table's form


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
    if text.strip().lower() in NO_MASK:
        return np.zeros(shape, np.uint8)
    runs = _pairs(text)
    starts, lengths = runs[:, 0] - 1, runs[:, 1]
    if not len(runs) or ((starts < 0) | (lengths > height * width - starts)).any():
        raise UserError(
            f"{name}: the RLE {brief(text)!r} is not that of a {width} x {height} image.\n"
            f"Give pairs of start and length, counted from 1, in up to {limits.MAX_RLE_CHARACTERS:,} characters."
        )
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


def is_rle(values: pd.Series) -> bool:
    """Whether a column holds pairs of start and length. Lists of class numbers look alike, but stay small."""
    filled = values[~values.isin(["", "-1", "-", "nan"])].iloc[:PROBE]
    cells = [cell for cell in filled if isinstance(cell, str) and cell.lower() not in NO_MASK]
    if not all(re.fullmatch(r"[\d\s]+", cell) for cell in cells):
        return False
    lists = [cell.split() for cell in cells]
    named = set(words(str(values.name)))
    if named & {"rle", "encoded", "encodedpixels"}:
        return not cells or any(len(own) > 1 for own in lists)
    if not lists or any(len(own) % 2 for own in lists):
        return False
    if named & {"mask", "masks", "segmentation"} or any(len(own) > 20 or len(own[-2]) > 4 for own in lists):
        return True
    # In small masks each run starts after the last has ended. Sorted class numbers may too, but they never fall.
    masks = list(map(_pairs, cells))
    in_turn = all((runs[1:, 0] >= runs[:-1].sum(axis=1)).all() for runs in masks)
    return in_turn and any(len(runs) > 2 and (runs[:, 1] < runs[:, 0]).all() for runs in masks)


def rle_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in table if is_rle(table[name])]


def _are_relative(cells: pd.Series) -> bool:
    """The gaps between an object's runs are all alike. Taken for starts, they put the runs on top of each other."""
    masks = [runs[runs[:, 0].argsort()] for runs in map(_pairs, cells[cells.str.len() > 12].iloc[:PROBE])]
    piled_up = [(runs[1:, 0] < runs[:-1].sum(axis=1)).mean() > 0.6 for runs in masks if len(runs) >= 4]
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


def one_row_per_image(split: Split, schema: Schema, options: Options, is_main: bool) -> tuple[Split, pd.DataFrame]:
    """Also a cell for each image and class. Tables have a column for each class, or a row for each class or object."""
    targets = schema.targets
    by = _class_column(split, targets[0], options) if len(targets) == 1 else None
    written = pd.concat([split.table[target] for target in targets])
    first = next((cell for cell in written if cell.lower() not in NO_MASK), None)
    if first and not re.search(r"\d\s", first) and not options.stored:
        raise UserError(
            f"{split.where}: {brief(first)!r} is no mask.\nSet labels= to a folder of masks or a table of run lengths."
        )
    relative = _are_relative(written)
    gathered: dict[str, dict[int, list[str]]] = {}
    for target in targets:
        labels = _one_spelling(split.table[by], options) if by else [target] * len(split.table)
        for image, label, cell in zip(split.found, labels, split.table[target], strict=True):
            if label or cell.lower() not in NO_MASK:
                rows = gathered.setdefault(label or target, {}).setdefault(image, [])
                rows.append(from_relative(cell) if relative else cell)
    if is_main and not options.stored:  # the submission is written as the training table is
        sizes = [len(set(rows) - NO_MASK) for images in gathered.values() for rows in images.values()]
        schema.rle_relative, schema.rle_empty = relative, empty_mark(written)
        # In relative runs, several rows are the opinions of several readers, and one mask is submitted.
        are_objects = sum(size > 1 for size in sizes) > STRAY * sum(map(bool, sizes))
        schema.row_per_object = len(targets) == 1 and not relative and are_objects
    split = split.rows(~split.repeated)
    split.table = split.table.drop(columns=[*targets, by] if by else targets)
    cells = {label: [_merged(images.get(at, ())) for at in split.found] for label, images in gathered.items()}
    return split, pd.DataFrame(cells, index=range(len(split.table)), dtype=object)


def _class_column(split: Split, target: str, options: Options) -> str | None:
    """The column that says of which class a row's mask is."""
    others = [name for name in split.table.columns if name not in (target, split.id)]
    for name in others:
        if name == CLASS or {"class", "category"} & set(words(name)):
            return name
    if options.mask_classes == "one" or (options.stored and options.stored.classes == [target]):
        return None
    for name in others:
        cells = split.table[name]
        tells_rows_apart = len(set(zip(split.found, cells, strict=True))) == len(cells) > len(set(split.found))
        if tells_rows_apart and cells.nunique() <= min(limits.MAX_MASK_CLASSES, len(cells) / 2):
            if name in options.asked or options.mask_classes or options.stored:
                return name
            raise UserError(
                f"{split.where}: an image has a row for each {brief(name)}. Are those classes?\n"
                'If so, set mask_classes="each". To join the rows as one class, set mask_classes="one".'
            )
    return None


def _one_spelling(labels: pd.Series, options: Options) -> list[str]:
    """Each class as the run has stored it or most rows spell it, and N/A as a blank."""
    stored = options.stored.classes if options.stored else []
    vocabulary = Vocabulary((), pd.DataFrame(), stored)
    names = dict.fromkeys(map(vocabulary.key, vocabulary.missing(labels.unique())), "")
    for label in [*stored, *map(whole, labels.value_counts().index)]:
        names.setdefault(vocabulary.key(label), label)
    return labels.map({label: names[vocabulary.key(label)] for label in labels.unique()}).tolist()


def attach_runs(data: ImageTable, cells: pd.DataFrame, where: str, options: Options) -> None:
    schema = data.schema
    if cells.empty or (options.mask_classes == "one" and list(cells.columns) != schema.targets[:1]):
        raise UserError(f"{where} has no masks, or not of one class.\nCheck `target` and `mask_classes`.")
    schema.classes = sorted(cells.columns, key=natural)
    data.present = (cells[schema.classes] != "").to_numpy()
    rows = cells[schema.classes].to_numpy().tolist()
    if not options.stored:
        schema.rle_order = options.rle_order or _find_order(data, rows, where)
    data.masks = RleMasks(rows, data.ids.tolist(), schema.rle_order)


def order_of_files(split: Split) -> str | None:
    """The only reading under which the table's run lengths are the split's mask files, pixel for pixel."""
    name = next(iter(rle_columns(split.table.drop(columns=[split.id, MASK]))), None)
    if name is None or split.masks is None:
        return None
    rows = split.table[split.table[name].str.contains(" ")]
    rows = rows.iloc[spread(len(rows), LOOKED_AT)]
    files, shown = split.masks.take(rows[MASK].to_numpy()), set()
    for at, cell in enumerate(rows[name]):
        with contextlib.suppress(Unreadable), reading():
            mask = np.atleast_3d(read_mask(files.fetch(at), files.name(at)).pixels).any(axis=2)
            fitting = [order for order in NUMPY_ORDER if np.array_equal(decode(cell, mask.shape, order=order), mask)]
            if len(fitting) == 1:
                shown.add(fitting[0])
    return shown.pop() if len(shown) == 1 else None


def _find_order(data: ImageTable, cells: list[list[str]], where: str) -> str:
    """The wrong reading scatters a mask, unless its image is square. A model would learn it well enough to validate."""
    shrinker = Shrinker(dataclasses.replace(data, masks=None), 32, form=UNSETTLED)
    rows = [row for row, own in enumerate(cells) if any(own)]
    votes = []
    for row in (rows[at] for at in spread(len(rows), LOOKED_AT)):
        with contextlib.suppress(Unreadable):  # which is for the cache to report
            shape, text = shrinker.shrink(row).original, " ".join(cells[row])
            with reading():
                down, along = (_perimeter(decode(text, shape, order=order)) for order in ("columns", "rows"))
            # A band across the whole image is in one piece either way, and shorter round if it is read wrongly.
            if _pairs(text)[:, 1].max(initial=0) < max(shape) and max(down, along) > 1.5 * min(down, along):
                votes.append("columns" if down < along else "rows")
    if len(set(votes)) == 1 and len(votes) >= min(3, len(rows)):
        return votes[0]
    if len(rows) < 4:  # nothing is learned from so few, so they are not worth a question
        return "columns"
    order = _order_of_edges(data, {rows[at]: " ".join(cells[rows[at]]) for at in spread(len(rows), MOST_LOOKED_AT)})
    if order:
        return order
    names = listed(data.schema.targets, 3)
    raise UserError(f"{where}: the data does not show which way the run lengths in {names} count.\n{ORDER_QUESTION}")


def _order_of_edges(data: ImageTable, cells: dict[int, str]) -> str | None:
    """The reading whose outlines follow the images' edges clearly better. `cells` has some rows' run lengths."""
    shrinker = Shrinker(dataclasses.replace(data, masks=None), SIDE, form=UNSETTLED)
    outlines, edges = [], []
    for row, text in cells.items():
        with contextlib.suppress(Unreadable):
            shrunk = shrinker.shrink(row)
            with reading():
                down, along = (decode(text, shrunk.original, order=order) * np.uint8(255) for order in NUMPY_ORDER)
            pixels = np.nan_to_num(shrunk.example.pixels).astype(np.float32)
            outlines.append(_edges(down) - _edges(along))
            edges.append(_edges(pixels.mean(axis=0) if pixels.ndim == 4 else pixels))
    if len(edges) < 6:
        return None
    # Edges that all images share, such as ribs in radiographs, could favour either, so only an image's own count.
    leads = (np.array(outlines) * (edges - np.mean(edges, axis=0))).sum(axis=(1, 2)).round(12)
    leads = np.sign(leads) * np.sqrt(np.abs(leads))  # a few very clear masks must not count as noise
    if abs(leads.mean()) > STANDARD_ERRORS * leads.std(ddof=1) / len(leads) ** 0.5 > 0:
        return "columns" if leads.mean() > 0 else "rows"
    return None


def _edges(pixels: np.ndarray) -> np.ndarray:
    """Where the values change, on a grid that is the same for all images. It sums to 1."""
    small = cv2.resize(pixels, (SIDE, SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    down, across = np.gradient(np.atleast_3d(cv2.GaussianBlur(small, (0, 0), 1)), axis=(0, 1))
    strength = np.hypot(down, across).sum(axis=2, dtype=np.float64)
    return strength / (strength.sum() or 1)


def _perimeter(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1]))
