"""Segmentation targets, from run lengths or from mask files, and the form in which they are submitted."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import rle
from kitlib.data.tables import listed, natural
from kitlib.feed.dataset import FIRST_RULES, Dataset
from kitlib.loading.source import Masks, Source, digest
from kitlib.readers.masking import mask_meanings
from kitlib.readers.masking.mask_files import mask_files
from kitlib.readers.masking.mask_values import WHITE, sample, value_name
from kitlib.readers.masking.run_lengths import Runs
from kitlib.readers.masking.run_order import PHRASES, find_order
from kitlib.readers.parts import Given

FEWEST_MASKS = 4  # nothing is learned from fewer, so doubts about them are not worth a warning
STRAY = 0.02  # of the masks may take several rows without that being the table's form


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


def attach(data: Dataset, source: Source, given: Given, beside: Runs | None = None) -> None:
    """Give the data a mask file or array for each row. The same masks may lie `beside` them as run lengths."""
    schema = data.schema
    masks, schema.classes = mask_files(source, data.missing, given.mask_classes, schema.rules)
    data.masks, schema.void = masks, masks.void is not None
    if schema.rules == FIRST_RULES:
        return
    if masks.void is not None:
        data.notes.append(
            f"Pixels of the value {value_name(masks.void)} in the masks count as not labelled, and are left out of "
            "the loss and the score. They are the last plane of batch.targets. "
            'If they are a class, set mask_classes="each".'
        )
    if given.mask_classes is None and not masks.planes:
        offer = 'For one class, set mask_classes="one"; if they are classes, set mask_classes="each".'
        if mask_meanings.number_objects(data, source, masks.surveys, masks.void):
            data.problems.append(
                "The masks seem to number the objects of each image 1, 2, 3, and those numbers are read as "
                f"{len(schema.classes)} classes. {offer}"
            )
        elif schema.classes == ["1", str(WHITE)]:
            data.problems.append(f"Some masks hold 1 and others {WHITE}, which are read as two classes. {offer}")
    if beside:
        _follow(data, beside, source, given)
        return
    schema.rle_order = given.rle_order or "columns"
    if not given.rle_order:
        (data.problems if data.sample else data.notes).append(
            "Nothing in the data shows how run lengths are counted, so the submission counts down the columns. "
            + _choice("the competition counts")
        )


def attach_runs(data: Dataset, runs: Sequence[Runs], files: Source | None, given: Given) -> None:
    """The first of `runs` is the training table, and `files` are its masks once more, if they come as files too."""
    schema, cells = data.schema, pd.concat([part.cells for part in runs]).fillna("")
    if cells.empty:
        raise UserError(f"{runs[0].where}: every mask in {listed(schema.targets)} is empty.\nFill in the run lengths.")
    if given.mask_classes == "one":
        raise UserError(
            f'mask_classes="one" is for mask files, and {runs[0].where} holds run lengths.\n'
            "Leave it out, and for one class give a table without the column of classes."
        )
    schema.classes = sorted(cells.columns, key=natural)
    if schema.rules != FIRST_RULES:
        _follow(data, runs[0], files, given)
        _require_one_order(data, runs, given)
    data.masks = RleMasks(cells[schema.classes].to_numpy().tolist(), data.ids.tolist(), schema.rle_order)
    data.present = (cells[schema.classes] != "").to_numpy()


def _follow(data: Dataset, runs: Runs, files: Source | None, given: Given) -> None:
    """Read and write run lengths as the table does."""
    schema, cells = data.schema, _whole_masks(runs)
    verdict = None if given.rle_order else find_order(data, cells, files)
    schema.rle_order = given.rle_order or (verdict.order if verdict else "columns")
    schema.rle_relative, schema.rle_empty = runs.relative, runs.empty
    doubts = data.problems if len(cells) >= FEWEST_MASKS else data.notes
    if verdict:
        data.notes.append(f"{runs.where}: the run lengths count {PHRASES[verdict.order]}: {verdict.reason}.")
    elif not given.rle_order:
        doubts.append(
            f"{runs.where}: the data does not show which way the run lengths count, so training and the submission "
            f"count down the columns. Look at kit.plots.samples(config). {_choice('they count')}"
        )
    if runs.relative:
        data.notes.append(f"{runs.where}: each run starts from the end of the last, and so do the submission's.")
    if runs.split:
        # In relative runs, several rows are the opinions of several readers, and one mask is submitted.
        schema.row_per_object = len(schema.targets) == 1 and not runs.relative and runs.split > STRAY * len(cells)
        each = "each connected object" if schema.row_per_object else "each mask"
        doubts.append(
            f"{runs.where}: {runs.split:,} masks take several rows, which training joins. The submission gets a row "
            f"for {each}. If the competition wants another form, write it in a kit.Competition's submission()."
        )


def _require_one_order(data: Dataset, runs: Sequence[Runs], given: Given) -> None:
    first = len(runs[0].cells)
    for other in () if given.rle_order else runs[1:]:
        verdict = find_order(data, {first + row: cell for row, cell in _whole_masks(other).items()}, None)
        if verdict and verdict.order != data.schema.rle_order:
            raise UserError(
                f"{other.where} counts its run lengths {PHRASES[verdict.order]}, and {runs[0].where} is read "
                f"{PHRASES[data.schema.rle_order]}.\nWrite both in one way, or set rle_order if they are."
            )
        first += len(other.cells)


def _whole_masks(runs: Runs) -> dict[int, str]:
    """All classes together, for each row that has any."""
    return {row: " ".join(cells) for row, cells in enumerate(runs.cells.to_numpy().tolist()) if any(cells)}


def _choice(subject: str) -> str:
    return f'If {subject} along the rows, set rle_order="rows"; if down the columns, rle_order="columns".'
