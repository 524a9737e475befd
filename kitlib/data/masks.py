"""Segmentation targets, from run lengths or from mask files, and the form in which they are submitted."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import layout, rle
from kitlib.data.classes import Vocabulary, whole
from kitlib.data.image_table import ImageTable
from kitlib.data.mask_evidence import EITHER_WAY, find_order, number_objects
from kitlib.data.mask_files import mask_files, sample, value_name
from kitlib.data.matching import open_images, stem
from kitlib.data.rle import NO_MASK
from kitlib.data.schema import FIRST_RULES, SECOND_RULES
from kitlib.data.split import CLASS, MASK, Options, Split, join, with_masks
from kitlib.data.tables import listed, natural, numbers, read_table, words
from kitlib.loading import limits
from kitlib.loading.source import Masks, Source, digest

PHRASES = {"columns": "down the columns", "rows": "along the rows"}
FEWEST_MASKS = 4  # nothing is learned from fewer, so doubts about them are not worth a question
STRAY = 0.02  # of the masks may take several rows without that being the table's form
ROWS_BESIDE = 2000  # are read of a table that only shows how masks are written
ORDER_QUESTION = (
    'Set rle_order="columns", as most competitions count, or rle_order="rows". The competition\'s pages say which.'
)


class Runs(NamedTuple):
    """A table's masks, and how it writes them."""

    where: str
    columns: list[str]
    cells: pd.DataFrame  # image x class, with starts that count from the image's first pixel
    relative: bool
    empty: str
    split: int  # how many of the masks take several rows


class RleMasks(Masks):
    def __init__(self, cells: list[list[str]], names: Sequence[str], order: str = "columns") -> None:
        """`cells` has a row for each image and a column for each class. `names` has one entry for each image."""
        self.cells, self.names, self.order = cells, names, order
        self._fingerprint = ""

    def load(self, index: int, original: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        name = brief(self.names[index])
        return np.stack([sample(rle.decode(cell, original, name, self.order), size) for cell in self.cells[index]], -1)

    def fingerprint(self) -> str:
        order = [] if self.order == "columns" else [self.order]
        self._fingerprint = self._fingerprint or digest(*(digest(*row) for row in self.cells), *order)
        return self._fingerprint


def attach_files(data: ImageTable, source: Source, main: Split, options: Options, submits: bool) -> None:
    """Give the data a mask file or array for each row. `submits` says whether a sample asks for run lengths."""
    schema = data.schema
    masks, schema.classes = mask_files(source, data.missing, options.mask_classes, schema.rules)
    data.masks, schema.void = masks, masks.void is not None
    if schema.rules == FIRST_RULES:
        return
    asking = schema.rules > SECOND_RULES
    if (
        asking
        and options.mask_classes is None
        and not masks.planes
        and not masks.merged
        and number_objects(data, masks)
    ):
        raise UserError(
            f"The masks, such as {source.name(0)}, seem to number the objects of each image 1, 2, 3.\n"
            f'For one class, set mask_classes="one". If they are {len(schema.classes)} classes, set '
            'mask_classes="each".'
        )
    if masks.void is not None:
        data.notes.append(
            f"Pixels of the value {value_name(masks.void)} in the masks count as not labelled, and are left out of "
            "the loss and the score. They are the last plane of batch.targets. "
            'If they are a class, set mask_classes="each".'
        )
    if soft := [index for index, survey in masks.surveys.items() if survey.soft]:
        data.notes.append(
            f"{len(soft):,} masks are JPEGs or have soft edges (first: {source.name(soft[0])}). "
            "Their light half counts as the object."
        )

    if runs := _runs_beside(main, options):
        _follow(data, runs, source, options)
        return
    schema.rle_order = options.rle_order or "columns"
    if asking and submits and not options.rle_order:
        raise UserError(
            f"The sample submission asks for run lengths, and mask files do not show how those count.\n{ORDER_QUESTION}"
        )
    if not options.rle_order:
        data.notes.append('Predicted run lengths count down the columns. For the other way, set rle_order="rows".')


def attach_runs(data: ImageTable, runs: Sequence[Runs], main: Split, options: Options) -> None:
    """The first of `runs` is that of `main`, the training table."""
    schema, cells = data.schema, pd.concat([split.cells for split in runs]).fillna("")
    if cells.empty:
        raise UserError(f"{main.where}: every mask in {listed(schema.targets)} is empty.\nFill in the run lengths.")
    if options.mask_classes == "one" and list(cells.columns) != schema.targets[:1]:
        raise UserError(
            f'mask_classes="one" is for mask files, and {main.where} holds run lengths by class.\n'
            "Leave it out, and for one class give a table without the column of classes."
        )
    schema.classes = sorted(cells.columns, key=natural)
    if schema.rules != FIRST_RULES:
        _follow(data, runs[0], _files_beside(main), options)
    if schema.rules != FIRST_RULES and not options.rle_order:
        _require_one_order(data, runs)
    data.masks = RleMasks(cells[schema.classes].to_numpy().tolist(), data.ids.tolist(), schema.rle_order)
    data.present = (cells[schema.classes] != "").to_numpy()


def one_row_per_image(split: Split, targets: list[str], options: Options, asked: Sequence[str]) -> tuple[Split, Runs]:
    """Run lengths come in a column per class, or in a row per class or object. `asked` are the sample's columns."""
    by = _class_column(split, targets[0], options, asked) if len(targets) == 1 else None
    written = pd.concat([split.table[target] for target in targets])
    relative = options.rules != FIRST_RULES and rle.are_relative(written)
    no_mask = {""} if options.rules == FIRST_RULES else NO_MASK
    gathered: dict[str, dict[int, list[str]]] = {}
    for target in targets:
        classes = _one_spelling(split.table[by], options.rules) if by else [target] * len(split.table)
        for image, label, cell in zip(split.found, classes, split.table[target], strict=True):
            if label or cell.lower() not in no_mask:
                own = gathered.setdefault(label or target, {}).setdefault(image, [])
                own.append(rle.from_relative(cell) if relative else cell)
    several = sum(len(set(rows) - NO_MASK) > 1 for own in gathered.values() for rows in own.values())
    split = split.rows(~pd.Series(split.found).duplicated().to_numpy())
    cells = {label: [rle.merge_runs(own.get(at, ())) for at in split.found] for label, own in gathered.items()}
    split.table = split.table.drop(columns=[*targets, by] if by else targets)
    table = pd.DataFrame(cells, index=range(len(split.table)), dtype=object)
    return split, Runs(split.where, targets, table, relative, rle.empty_mark(written), several)


def with_unlisted(split: Split, targets: list[str], options: Options) -> Split:
    """A table in which no mask is empty lists only what was found: the other training images have nothing in them."""
    images, place, unlisted = split.images, split.images.where, split.unlisted
    if options.rules == FIRST_RULES or split.own_labels or images.names is None or split.listed_in:
        return split
    for_training = any(layout.split_of(folder) == "train" for folder in place.split("/")[-2:])
    is_empty = split.table[targets].map(lambda cell: len(cell) < 10 and cell.lower() in NO_MASK).all(axis=1)
    if not len(unlisted) or not for_training or is_empty.any():
        return split
    suffixed = split.suffixed
    ids = [images.names[at] if suffixed else stem(images.names[at]) for at in unlisted]
    added = pd.DataFrame({split.id: ids}, index=split.table.index.max() + 1 + np.arange(len(ids)), dtype=object)
    split.problems.append(
        f"{place}: {len(ids):,} of {len(images):,} images have no row in {split.where} (first: {brief(ids[0])}). "
        "No mask there is empty, so they count as images with empty masks. "
        "If they are only not labelled, give the table as a DataFrame in labels=, and they are left out."
    )
    table = pd.concat([split.table, added.reindex(columns=split.table.columns, fill_value="")])
    return dataclasses.replace(split, table=table, found=np.append(split.found, unlisted), unlisted=unlisted[:0])


def _class_column(split: Split, target: str, options: Options, asked: Sequence[str]) -> str | None:
    """The column that says of which class a row's mask is."""
    others = [name for name in split.table.columns if name != target]
    for name in others:
        if name == CLASS or {"class", "category"} & set(words(name)):
            return name
    if options.rules <= SECOND_RULES or options.mask_classes == "one":
        return None
    for name in others:
        if name == split.id or not _tells_rows_apart(split, name):
            continue
        if name in asked or options.mask_classes == "each":
            return name
        raise UserError(
            f"{split.where}: an image has a row for each {brief(name)} ({listed(split.table[name].unique(), 4)}). "
            'Are those classes?\nIf so, set mask_classes="each". To join the rows as one class, set mask_classes="one".'
        )
    return None


def _tells_rows_apart(split: Split, name: str) -> bool:
    """As organs do, and readers. Numbers count only if each image has them all, since objects are numbered too."""
    cells, images = split.table[name], len(np.unique(split.found))
    count = cells.nunique()
    if images == len(cells) or not 2 <= count <= min(limits.MAX_MASK_CLASSES, len(cells) / 2):
        return False
    if pd.MultiIndex.from_arrays([split.found, cells]).has_duplicates:
        return False
    return numbers(cells) is None or len(cells) == images * count


def _one_spelling(labels: pd.Series, rules: int) -> list[str]:
    """Each class as most rows spell it, and N/A as a blank."""
    if rules <= SECOND_RULES:
        return labels.tolist()
    vocabulary = Vocabulary((), pd.DataFrame(), rules)
    commonest: dict[str, str] = dict.fromkeys(map(vocabulary.key, vocabulary.missing(labels.unique())), "")
    spelled = {
        label: commonest.setdefault(vocabulary.key(label), whole(label)) for label in labels.value_counts().index
    }
    return labels.map(spelled).tolist()


def _follow(data: ImageTable, runs: Runs, files: Source | None, options: Options) -> None:
    """Read and write run lengths as the table does."""
    schema, cells = data.schema, _whole_masks(runs)
    schema.rle_relative, schema.rle_empty = runs.relative, runs.empty
    schema.rle_order = options.rle_order or _order_shown(data, runs, files)
    if runs.relative:
        data.notes.append(f"{runs.where}: each run starts from the end of the last, and so do the submission's.")
    if runs.split:
        # In relative runs, several rows are the opinions of several readers, and one mask is submitted.
        schema.row_per_object = len(schema.targets) == 1 and not runs.relative and runs.split > STRAY * len(cells)
        each = "each connected object" if schema.row_per_object else "each mask"
        doubts = data.problems if len(cells) >= FEWEST_MASKS else data.notes
        doubts.append(
            f"{runs.where}: {runs.split:,} masks take several rows, which training joins. The submission gets a row "
            f"for {each}. If the competition wants another form, write it in a kit.Competition's submission()."
        )


def _order_shown(data: ImageTable, runs: Runs, files: Source | None) -> str:
    cells = _whole_masks(runs)
    if verdict := find_order(data, cells, files):
        data.notes.append(f"{runs.where}: the run lengths count {PHRASES[verdict.order]}: {verdict.reason}.")
        return verdict.order
    doubt = f"{runs.where}: the data does not show which way the run lengths in {listed(runs.columns, 3)} count"
    if len(cells) >= FEWEST_MASKS and data.schema.rules > SECOND_RULES:
        raise UserError(f"{doubt}.\n{ORDER_QUESTION} Then kit.plots.samples(config) draws the masks over their images.")
    data.notes.append(f'{doubt}, so they count down the columns. For the other way, set rle_order="rows".')
    return "columns"


def _require_one_order(data: ImageTable, runs: Sequence[Runs]) -> None:
    first = len(runs[0].cells)
    for other in runs[1:]:
        verdict = find_order(data, {first + row: cell for row, cell in _whole_masks(other).items()}, None)
        if verdict and verdict is not EITHER_WAY and verdict.order != data.schema.rle_order:
            raise UserError(
                f"{other.where} counts its run lengths {PHRASES[verdict.order]}, and {runs[0].where} is read "
                f"{PHRASES[data.schema.rle_order]}.\nWrite both in one way, or set rle_order if they are."
            )
        first += len(other.cells)


def _whole_masks(runs: Runs) -> dict[int, str]:
    """All classes together, for each row that has any."""
    return {row: " ".join(cells) for row, cells in enumerate(runs.cells.to_numpy().tolist()) if any(cells)}


def _runs_beside(split: Split, options: Options) -> Runs | None:
    """The run lengths that a competition gives as well as mask files, in the order of the part's rows."""
    for path in layout.find_tables(split.root, "train")[0]:
        with contextlib.suppress(UserError):  # a table of something else
            rows = read_table(path, rows=ROWS_BESIDE, numbered=True)
            if targets := [name for name in rows.columns if rle.is_rle(rows[name], options.rules)]:
                joined = join(rows, path.name, split.images, Options(missing="skip"))
                joined, runs = one_row_per_image(joined, targets, dataclasses.replace(options, mask_classes="each"), ())
                cells = runs.cells.set_axis(joined.found).reindex(split.found, fill_value="")
                return runs._replace(cells=cells.reset_index(drop=True))
    return None


def _files_beside(split: Split) -> Source | None:
    """The mask files that a competition gives as well as run lengths, if every row has one."""
    with contextlib.suppress(UserError):
        if place := layout.find_masks(split.root, split.images.place):
            paired = with_masks(
                dataclasses.replace(split, problems=[]), open_images(split.root, place, "train"), Options()
            )
            return paired.masks.take(paired.table[MASK].to_numpy()) if paired.masks else None
    return None
