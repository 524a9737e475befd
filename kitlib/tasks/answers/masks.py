"""Predicted masks as run lengths, written the way that the competition's own tables are."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import pandas as pd

from kitlib.base.report import warn
from kitlib.data import rle
from kitlib.data.dataset import FIRST_RULES, Schema
from kitlib.data.rle import empty_mark
from kitlib.data.tables import Sample

WHOLE, OBJECTS = "rle_", "objects_"  # before the name of each class


def table(predictions: np.ndarray, sizes: Sequence[tuple[int, ...]], schema: Schema) -> pd.DataFrame:
    """Each mask whole. Where the submission has a row for each object, lists of the objects come first."""
    kinds = [OBJECTS, WHOLE] if schema.row_per_object else [WHOLE]
    columns: dict[str, list[Any]] = {kind + name: [] for kind in kinds for name in schema.classes}
    for chances, (height, width) in zip(predictions, sizes, strict=True):
        for name, plane in zip(schema.classes, chances, strict=True):
            mask = (cv2.resize(plane, (width, height)) > 0.5).view(np.uint8)
            columns[WHOLE + name].append(rle.encode(mask, schema.rle_order, schema.rle_relative) or schema.rle_empty)
            if schema.row_per_object:
                columns[OBJECTS + name].append(rle.encode_objects(cv2.connectedComponents(mask)[1], schema.rle_order))
    return pd.DataFrame(columns)


def submitted(
    fill: Callable[[pd.DataFrame], pd.DataFrame], masks: pd.DataFrame, schema: Schema, sample: Sample | None
) -> pd.DataFrame:
    """`masks` is the ids and then `table`. `fill` moves their cells to where the sample has them."""

    def place(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
        """The submission, and the columns that hold masks. They are known by their cells, which are tuples."""
        filled = fill(pd.concat([masks.iloc[:, :1], cells.set_axis(whole.columns, axis=1)], axis=1))
        return filled, [name for name in filled.columns if filled[name].map(type).eq(tuple).all()]

    whole = masks.iloc[:, -len(schema.classes) :]
    by_object = schema.row_per_object
    if by_object:
        filled, columns = place(masks[[OBJECTS + name for name in schema.classes]].map(tuple))
        filled, by_object = filled.drop_duplicates(), len(columns) == 1  # a sample, too, may repeat its images
        if not by_object:
            warn("The submission has a column for each class, so the objects of an image share one row.")
    if not by_object:
        filled, columns = place(whole.map(lambda cell: () if cell == schema.rle_empty else (cell,)))
    empty = schema.rle_empty
    if sample and columns and schema.rules != FIRST_RULES:
        empty = empty_mark(sample.cells[columns[0]]) or empty
    filled[columns] = filled[columns].map(lambda cells: cells or (empty,))
    return filled.explode(columns, ignore_index=True) if columns else filled
