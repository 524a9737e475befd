"""A table joined to its images. Training, validation, external and test data each come as one `Split`."""

import contextlib
import dataclasses
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data import layout, matching, tree
from kitlib.data.formats import arrays
from kitlib.data.layout import LayoutError
from kitlib.data.matching import ABSENT, SEVERAL, AbsentImages, Finder, ImageSet, JoinedMasks, find_id, locate, stem
from kitlib.data.schema import FIRST_RULES, SECOND_RULES, Options
from kitlib.data.tables import column, ends_in_total, listed, natural, read_table, words
from kitlib.loading.limits import most_passed_over
from kitlib.loading.source import Source

CLASS = "class in id"  # the column that takes the second half of ids such as 0011165.jpg_Fish
MASK = "mask"  # the column that holds each row's position among the mask files
KEEP = "keep"  # as `missing`, for test data: a row without an image stays, and counts as unreadable


@dataclass
class Split:
    where: str  # the table, for messages
    table: pd.DataFrame  # all text; its index is the row number for messages
    id: str
    images: ImageSet
    found: np.ndarray  # each row's position among the images
    masks: ImageSet | None = None
    by_folder: bool = False  # whether the ids are file names, without a table
    classed: bool = False  # whether the labels are the names of folders or files
    counted: bool = False  # whether the ids are only row numbers
    own_labels: bool = False  # whether the table is the user's, and so perhaps a choice of the data's rows
    unlisted: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # the images that no table names
    listed_in: Sequence[str] = ()  # the tables of other splits that name some of its images
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def root(self) -> Path:
        return self.images.root

    @property
    def suffixed(self) -> bool:
        first = self.table[self.id].iloc[0]
        return stem(first) != first

    def source(self) -> Source:
        return self.images.take(self.found)

    def rows(self, keep: np.ndarray) -> "Split":
        return dataclasses.replace(self, table=self.table.iloc[keep], found=self.found[keep])

    def first_rows(self) -> "Split":
        """Each image once."""
        return self.rows(~pd.Series(self.found).duplicated().to_numpy())

    def assign(self, columns: Mapping[str, Any], **changes: Any) -> "Split":
        return dataclasses.replace(self, table=self.table.assign(**columns), **changes)

    def describe(self, bad: np.ndarray, lack: str) -> str:
        first = int(bad.argmax())
        id = brief(self.table[self.id].iloc[first] or "a blank id")
        return (
            f"{self.where}: {bad.sum():,} of {len(bad):,} ids have {lack} (first: {id}, row {self.table.index[first]})."
        )

    def without(self, bad: np.ndarray, lack: str, fix: str, missing: str) -> "Split":
        """Refuse the `bad` rows, or leave them out and say so."""
        if not bad.any():
            return self
        text = self.describe(bad, lack)
        if bad.all() or missing == KEEP:
            raise UserError(f"{text}\n{fix}.")
        if missing == "error":
            raise UserError(f'{text}\n{fix}, or set missing="skip" to train without them.')
        self.problems.append(f"{text} They are left out.")
        return self.rows(~bad)

    def unlisted_warning(self) -> list[str]:
        if not len(self.unlisted):
            return []
        first, images = int(self.unlisted[0]), self.images
        name = images.names[first] if images.names else images.take(self.unlisted[:1]).name(0)
        tables = " or ".join([self.where, *self.listed_in])
        return [
            f"{images.where}: {len(self.unlisted):,} of {len(images):,} images have no row in {tables} "
            f"and are left out (first: {brief(name)})."
        ]


# Without a table


def from_images(images: ImageSet, options: Options) -> Split:
    """Records bring their own features, and files have only their names."""
    everything = np.arange(len(images))
    if images.names is None:
        table = images.features if images.features is not None else pd.DataFrame(index=everything)
        return _by_position(table, images.where, images, options)
    table = pd.DataFrame({"id": matching.unwrapped(images.names)}, index=everything + 1, dtype=object)
    split = Split(images.where, table, "id", images, everything, by_folder=True)
    others = [name for name in images.ignored if not name.endswith("/")]
    deep = [name for name in images.ignored if name.endswith("/")]
    for names, what in (others, "files are not images"), (deep, f"folders are over {tree.DEPTH} levels deep"):
        if names:
            split.problems.append(f"{images.where}: {len(names):,} {what} and are left out (first: {brief(names[0])}).")
    return split


def with_folders(split: Split, name: str) -> Split:
    """A column with the name of the folder that each file lies in."""
    files, place = split.images.names or [], split.images.place
    folders = [posixpath.basename(posixpath.dirname(files[at])) or place.name for at in split.found]
    return split.assign({name: folders}, classed=True)


# With a table


def from_pixels(table: pd.DataFrame, where: str, root: Path, options: Options) -> Split | None:
    """The split that a table of pixels makes by itself; None for any other table."""
    pixels = arrays.pixel_columns(table.columns)
    if not pixels:
        return None
    source = arrays.from_pixels(table, pixels, where, options.rules == FIRST_RULES)
    return _by_position(table.drop(columns=pixels), where, ImageSet(root, root / where, packed=source), options)


def join(table: pd.DataFrame, where: str, images: ImageSet, options: Options) -> Split:
    """Give each row its image. Records keep their stored order, and an id may have several of them."""
    if not len(table):
        raise UserError(f"{where} has a header and no rows.\nIt needs a row for each image.")
    if images.names is not None:
        return _by_name(table, where, images, options)
    key = None if images.features is None else named_id(images.features, options)
    if images.features is None or key is None:
        return _by_position(table, where, images, options)

    owners, ids = pd.factorize(images.features[key])
    by_id = ImageSet(images.root, images.place, [str(id) for id in ids], packed=AbsentImages(list(ids), images.place))
    split = _by_name(table, where, by_id, options)
    absent = (split.images.names or [])[len(ids) :]
    if absent:
        images = images.extended(absent, AbsentImages(absent, images.place))
        owners = np.append(owners, len(ids) + np.arange(len(absent)))
    records = pd.DataFrame({"owner": owners, "record": np.arange(len(owners))})
    pairs = records.merge(pd.DataFrame({"owner": split.found, "row": np.arange(len(split.found))}))
    pairs = pairs.sort_values(["record", "row"])
    unlisted = np.flatnonzero(np.isin(owners, split.unlisted))
    split = split.rows(pairs["row"].to_numpy())
    return dataclasses.replace(split, images=images, found=pairs["record"].to_numpy(), unlisted=unlisted)


def named_id(table: pd.DataFrame, options: Options) -> str | None:
    """Among records and arrays there is no file name to try, so the id goes by the column's name."""
    for name in (options.id, *options.asked[:1]):
        if name in table.columns:
            return name
    usual = {"id", "uid", "name", "image", "img", "file", "filename", "study", "instance"}
    named = [name for name in table.columns if words(name) and set(words(name)) <= usual]
    if len(named) > 1:  # counting takes seconds among millions of records
        return min(named, key=lambda name: (-table[name].nunique(), natural(name)))
    return named[0] if named else None


def _by_name(table: pd.DataFrame, where: str, images: ImageSet, options: Options) -> Split:
    names, place = images.names or [], images.where
    finder, has_total = Finder(names), ends_in_total(table)
    others = table.drop(columns=list(options.targets), errors="ignore").iloc[: -1 if has_total else None]
    id = column(table, options.id, where) if options.id else find_id(others, finder, options.asked[:1], where)
    if id is None:
        raise LayoutError(
            f"{where}: no column names the images in {place}, such as {brief(names[0])}.\n"
            f"Its columns are: {listed(table.columns)}. Set id= to the right one, or images= to the right folder."
        )
    problems: list[str] = []
    if has_total and locate(table[id].tail(1), finder)[0][0] == ABSENT:
        table = _without_total(table, where, options.missing, problems)
    found, halves = locate(table[id], finder, anywhere=options.rules != FIRST_RULES)
    header = finder.find([id])[0]
    if header >= 0 and header not in found:
        raise UserError(
            f"{where} has no header: its first row names the image {brief(id)}.\nAdd a row of column names."
        )
    if halves is not None:
        table = table.assign(**{id: halves[0], CLASS: halves[1]})
    if (found < 0).all():  # as when ids name folders, or a file in each of several
        lack = "several images" if (found == SEVERAL).any() else "no image"
        first = brief(table[id].iloc[int(found.argmin())] or "a blank id")
        raise LayoutError(
            f"{where}: the ids in {brief(id)} have {lack} in {place} (first: {first}), "
            f"which holds files such as {brief(names[0])}.\n"
            "Set id= to the right column, or images= to the right folder."
        )
    unlisted = np.flatnonzero(np.bincount(found[found >= 0], minlength=len(names)) == 0)
    split = Split(where, table, id, images, found, unlisted=unlisted, problems=problems)
    fix = "Put the folder and extension in the id"
    split = split.without(found == SEVERAL, f"several images in {place}", fix, options.missing)
    if options.missing == KEEP:
        split = _with_absent(split)
    return split.without(
        split.found == ABSENT, f"no image in {place}", "Attach the data that holds them", options.missing
    )


def _with_absent(split: Split) -> Split:
    """A few test ids may lack their image. More are a broken download, or ids that are spelled otherwise."""
    absent, ids = split.found == ABSENT, split.table[split.id]
    numbers, names = pd.factorize(ids[absent])
    if not 0 < len(names) <= most_passed_over(ids.nunique()) or "" in names:
        return split
    found = split.found.copy()
    found[absent] = len(split.images) + numbers
    images = split.images.extended(list(names), AbsentImages(list(names), split.images.place))
    return dataclasses.replace(split, images=images, found=found)


def _by_position(table: pd.DataFrame, where: str, images: ImageSet, options: Options) -> Split:
    """Row i is image i. Without an id column the ids count from 1, as Kaggle's pixel tables do."""
    problems: list[str] = []
    if len(table) == len(images) + 1 and ends_in_total(table):
        table = _without_total(table, where, options.missing, problems)
    if len(table) != len(images):
        raise UserError(
            f"{where} has {len(table):,} rows and {images.place} has {len(images):,} images, with no id to join by.\n"
            "Give one row for each image, in the same order."
        )
    id = column(table, options.id, where) if options.id else named_id(table, options)
    counted = id is None
    if id is None:
        id = options.asked[0] if options.asked else "id"
        table = table.assign(**{id: np.arange(1, len(table) + 1).astype(str).astype(object)})[[id, *table.columns]]
    return Split(where, table, id, images, np.arange(len(table)), counted=counted, problems=problems)


def _without_total(table: pd.DataFrame, where: str, missing: str, problems: list[str]) -> pd.DataFrame:
    text = f"{where}: row {table.index[-1]} is a total, not an image ({listed(filter(None, table.iloc[-1]), 3)})."
    if missing == "error":
        raise UserError(f'{text}\nDelete that row, or set missing="skip".')
    if missing == KEEP:
        raise UserError(f"{text}\nDelete that row.")
    problems.append(f"{text} It is left out.")
    return table.iloc[:-1]


# One folder for several splits


def named_by(path: Path, split: Split) -> np.ndarray:
    """The positions of the split's images that another table names."""
    if split.images.names:
        finder = Finder(split.images.names)
        with contextlib.suppress(UserError):  # it is reported when that table's split is read
            rows = read_table(path)
            id = find_id(rows, finder, [split.id], path.name)
            if id:
                found = locate(rows[id], finder)[0]
                return found[found >= 0]
    return np.zeros(0, np.int64)


def share_with(split: Split, *others: str) -> None:
    """An image that the tables of the other splits name is not left out, so it draws no warning."""
    tables = [table for other in others for table in layout.find_tables(split.root, other)[0][:1]]
    sample = layout.find_sample(split.root) if "test" in others else None
    for table in [*tables, sample] if sample else tables:
        if len(split.unlisted):
            share(split, named_by(table, split), table.name)


def share(split: Split, named: np.ndarray, table: str) -> None:
    if len(named):
        split.unlisted, split.listed_in = np.setdiff1d(split.unlisted, named), (*split.listed_in, table)


# Masks


def with_masks(split: Split, masks: ImageSet, options: Options) -> Split:
    """Give each row its mask file. Several files of one image, such as one for each lesion, are joined."""
    if split.images.names is None:
        raise UserError(
            f"{masks.place}: mask files go with image files only.\nGive the masks as run lengths in a table."
        )
    images = [split.images.names[at] for at in split.found]
    groups = matching.group_masks(masks.names or [], split.images.names)
    if options.rules > SECOND_RULES and len(groups) != len(set(map(stem, masks.names or []))):
        several = [name for name, files in groups.items() if len(files) > 1]
        if len(several) * 2 > len(groups) and options.mask_classes != "one":
            raise LayoutError(
                f"{masks.where}: most images have several mask files (first: {brief(several[0])}).\n"
                'If they are objects of one class, set mask_classes="one". '
                "If each is a class, stack them in the `mask` method of a kit.Competition."
            )
        joined = JoinedMasks(masks.take(np.arange(len(masks))), list(groups.values()))
        masks = dataclasses.replace(masks, names=list(groups), packed=joined)
    found = matching.pair_masks(images, masks.names or [])
    split = split.assign({MASK: found}, masks=masks)
    unused = len(masks) - len(set(found[found >= 0]))
    if 0 < unused < len(masks):
        split.problems.append(f"{masks.where}: {unused:,} of {len(masks):,} masks have no image and are left out.")
    fix = "Give each image one mask of its name"
    return split.without(found < 0, f"no single mask in {masks.where}", fix, options.missing)
