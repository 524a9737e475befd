"""Rows joined to their pictures: the training data, a validation folder, external data or a test set."""

import dataclasses
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import tables as slips
from kitlib.data.formats import arrays
from kitlib.data.tables import column, listed, natural, words
from kitlib.feed.dataset import FIRST_RULES, RULES
from kitlib.readers.finding import layout, tree
from kitlib.readers.finding.matching import ABSENT, SEVERAL, Finder, GaveUp, Pictures, find_id, locate, pair_masks, stem

CLASS = "class in id"  # the column that takes the second half of ids such as 0011165.jpg_Fish
MASK = "mask"
# A recipe's own way to its targets. It gets the table, and the built-in way.
OwnTargets = Callable[[pd.DataFrame, Callable[[pd.DataFrame], np.ndarray]], Any]


class Unused(str):
    """The warning of images without a row. It is withdrawn if the table of another split claims them."""


def unused(names: Sequence[str], named: np.ndarray, place: str, where: str) -> list[Unused]:
    if named.all():
        return []
    text = f"{place}: {(~named).sum():,} of {len(names):,} images have no row in {where} and are left out"
    return [Unused(f"{text} (first: {brief(names[int(named.argmin())])}).")]


@dataclass(frozen=True)
class Given:
    """What the user said of the columns and the task. The rest is worked out."""

    id: str | None
    targets: tuple[str, ...]
    group: str | None
    task: str | None
    rules: int = RULES
    rle_order: str | None = None
    mask_classes: str | None = None
    classes: tuple[str, ...] = ()
    sample: Location | None = None
    own_targets: OwnTargets | None = None  # of the recipe's task


@dataclass
class Reading:
    """The user's settings for one part, and what is said about it."""

    root: Path
    id: str | None = None
    missing: str = "error"
    asked: Sequence[str] = ()  # the sample submission's columns
    targets: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    rules: int = RULES
    own_labels: bool = False  # whether the table is the user's, and so perhaps a choice of the data's rows


@dataclass
class Part:
    where: str  # the table, for messages
    table: pd.DataFrame  # its index is the row number for messages
    id: str
    pictures: Pictures
    found: np.ndarray  # each row's picture
    masks: Pictures | None = None  # then the column MASK holds each row's position among them
    by_folder: bool = False  # whether the ids are file names, without a table
    classed: bool = False  # whether the labels are the names of folders
    counted: bool = False  # whether the ids are only row numbers

    def rows(self, keep: np.ndarray) -> "Part":
        return dataclasses.replace(self, table=self.table.iloc[keep], found=self.found[keep])

    def without(self, bad: np.ndarray, lack: str, fix: str, reading: Reading) -> "Part":
        """Refuse the `bad` rows, or leave them out and say so."""
        if not bad.any():
            return self
        first = int(bad.argmax())
        text = f"{self.where}: {bad.sum():,} of {len(bad):,} ids have {lack} "
        text += f"(first: {brief(self.table[self.id].iloc[first] or 'a blank id')}, row {self.table.index[first]})."
        if bad.all() or reading.missing == "refuse":
            raise UserError(f"{text}\n{fix}.")
        if reading.missing == "error":
            raise UserError(f'{text}\n{fix}, or set missing="skip" to train without them.')
        reading.problems.append(f"{text} They are left out.")
        return self.rows(~bad)


def from_pictures(pictures: Pictures, reading: Reading) -> Part:
    """Without a table: records bring their own features, and files lie in class folders or have no label."""
    where, everything = layout.short(pictures.place, reading.root), np.arange(len(pictures))
    if pictures.names is None:
        table = pictures.features if pictures.features is not None else pd.DataFrame(index=everything)
        return by_position(table, pictures, where, reading)
    wrapper = len(posixpath.commonprefix(pictures.names).rpartition("/")[0])
    names = [name[wrapper:].lstrip("/") for name in pictures.names]
    table = pd.DataFrame({"id": names}, index=everything + 1, dtype=object)
    if others := [name for name in pictures.ignored if not name.endswith("/")]:
        reading.problems.append(
            f"{where}: {len(others):,} files are not images and are left out (first: {brief(others[0])})."
        )
    if deep := [name for name in pictures.ignored if name.endswith("/")]:
        reading.problems.append(
            f"{where}: {len(deep):,} folders are over {tree.DEPTH} levels deep and are left out "
            f"(first: {brief(deep[0])})."
        )
    return Part(where, table, "id", pictures, everything, by_folder=True)


def label_by_folder(part: Part, reading: Reading) -> Part:
    loose = np.array(["/" not in id for id in part.table[part.id]])
    if loose.all():
        return part
    if loose.any():
        first = part.table[part.id].iloc[loose.argmax()]
        reading.problems.append(
            f"{part.where}: {loose.sum():,} images in no class folder are left out (first: {brief(first)})."
        )
    part.table["label"] = [id.partition("/")[0] for id in part.table[part.id]]
    folders = pd.unique(part.table["label"])
    if splits := [folder for folder in folders if folder.lower() in ("test", "val", "valid")]:
        reading.problems.append(
            f"{part.where}: {listed(splits)} counts as a class. If it is none, put the classes in train/."
        )
    stems = set(map(stem, part.table[part.id]))
    masks = [name for name in stems if name.endswith("_mask") and name.removesuffix("_mask") in stems]
    if masks := masks or [folder for folder in folders if folder.lower() == "masks"]:
        reading.problems.append(
            f"{part.where}: what looks like masks is read as images of a class (first: {brief(min(masks))}). "
            "If they are masks, put the images in images/ and the masks in masks/."
        )
    return dataclasses.replace(part.rows(~loose), classed=True)


def with_folders(part: Part, name: str) -> Part:
    """A column with the name of the folder that each file lies in."""
    files, place = part.pictures.names or [], part.pictures.place
    folders = [posixpath.basename(posixpath.dirname(files[at])) or place.name for at in part.found]
    return dataclasses.replace(part, table=part.table.assign(**{name: folders}), classed=True)


def by_position(table: pd.DataFrame, pictures: Pictures, where: str, reading: Reading) -> Part:
    """Row i is picture i. Without an id column the ids count from 1, as Kaggle's pixel tables do."""
    if len(table) == len(pictures) + 1 and slips.ends_in_total(table):
        table = _without_total(table, where, reading)
    if len(table) != len(pictures):
        raise UserError(
            f"{where} has {len(table):,} rows and {pictures.place} has {len(pictures):,} images, with no id to join by."
            "\nGive one row for each image, in the same order."
        )
    id = column(table, reading.id, where) if reading.id else named_id(table, reading)
    if id is None:
        id = reading.asked[0] if reading.asked else "id"
        table = table.assign(**{id: np.arange(1, len(table) + 1).astype(str).astype(object)})[[id, *table.columns]]
        return Part(where, table, id, pictures, np.arange(len(table)), counted=True)
    return Part(where, table, id, pictures, np.arange(len(table)))


def from_pixels(table: pd.DataFrame, path: Path, reading: Reading) -> Part | None:
    """The part that a pixel table makes by itself; None for any other table."""
    if not (pixels := arrays.pixel_columns(table.columns)):
        return None
    pictures = Pictures(path, packed=arrays.from_pixels(table, pixels, path.name, reading.rules == FIRST_RULES))
    return by_position(table.drop(columns=pixels), pictures, path.name, reading)


def join(table: pd.DataFrame, pictures: Pictures, where: str, reading: Reading) -> Part:
    """Give each row its picture. Records keep their stored order, and an id may have several of them."""
    if not len(table):
        raise UserError(f"{where} has a header and no rows.\nIt needs a row for each image.")
    names, owners = pictures.names, None
    if names is None:
        key = named_id(pictures.features, reading) if pictures.features is not None else None
        if pictures.features is None or key is None:
            return by_position(table, pictures, where, reading)
        owners, distinct = pd.factorize(pictures.features[key])
        names = [str(name) for name in distinct]
    finder, place = Finder(names), layout.short(pictures.place, reading.root)
    total = slips.ends_in_total(table)
    others = table.drop(columns=list(reading.targets), errors="ignore").iloc[: -1 if total else None]
    id = column(table, reading.id, where) if reading.id else find_id(others, finder, reading.asked[:1], where)
    if id is None:
        raise GaveUp(
            f"{where}: no column names the images in {place}, such as {brief(names[0])}.\n"
            f"Its columns are: {listed(table.columns)}. Set id= to the right one, or images= to the right folder."
        )
    if total and locate(table[id].tail(1), finder)[0][0] == ABSENT:
        table = _without_total(table, where, reading)
    found, halves = locate(table[id], finder, anywhere=reading.rules != FIRST_RULES)
    if (header := finder.find([id])[0]) >= 0 and header not in found:
        raise UserError(
            f"{where} has no header: its first row names the image {brief(id)}.\nAdd a row of column names."
        )
    if halves is not None:
        table = table.assign(**{id: halves[0], CLASS: halves[1]})
    if (found < 0).all() and reading.missing != "refuse":  # as when ids name folders, or a file in each of several
        lack = "several images" if (found == SEVERAL).any() else "no image"
        first = brief(table[id].iloc[int(found.argmin())] or "a blank id")
        raise GaveUp(
            f"{where}: the ids in {brief(id)} have {lack} in {place} (first: {first}), "
            f"which holds files such as {brief(names[0])}.\n"
            "Set id= to the right column, or images= to the right folder."
        )
    part = Part(where, table, id, pictures, found)
    part = part.without(
        found == SEVERAL, f"several images in {place}", "Put the folder and extension in the id", reading
    )
    part = part.without(part.found == ABSENT, f"no image in {place}", "Attach the data that holds them", reading)
    reading.problems += unused(names, np.bincount(part.found, minlength=len(names)) > 0, place, where)
    if owners is not None:
        rows = pd.DataFrame({"owner": part.found, "row": np.arange(len(part.found))})
        pairs = (
            pd.DataFrame({"owner": owners, "picture": np.arange(len(owners))})
            .merge(rows)
            .sort_values(["picture", "row"])
        )
        part = part.rows(pairs["row"].to_numpy())
        part.found = pairs["picture"].to_numpy()
    return part


def with_masks(part: Part, place: Path, reading: Reading) -> Part:
    if part.pictures.names is None:
        raise UserError(f"{place}: mask files go with image files only.\nGive the masks as run lengths in a table.")
    part.masks, found = pair_masks([part.pictures.names[at] for at in part.found], place)
    part.table = part.table.assign(**{MASK: found})
    where = layout.short(place, reading.root)
    if (unused := len(part.masks) - len(set(found[found >= 0]))) and (found >= 0).any():
        reading.problems.append(f"{where}: {unused:,} of {len(part.masks):,} masks have no image and are left out.")
    return part.without(found < 0, f"no single mask in {where}", "Give each image one mask of its name", reading)


def is_suffixed(part: Part) -> bool:
    first = part.table[part.id].iloc[0]
    return stem(first) != first


def _without_total(table: pd.DataFrame, where: str, reading: Reading) -> pd.DataFrame:
    text = f"{where}: row {table.index[-1]} is a total, not an image ({listed(filter(None, table.iloc[-1]), 3)})."
    if reading.missing != "skip":
        raise UserError(
            f"{text}\nDelete that row" + (', or set missing="skip".' if reading.missing == "error" else ".")
        )
    reading.problems.append(f"{text} It is left out.")
    return table.iloc[:-1]


def named_id(table: pd.DataFrame, reading: Reading) -> str | None:
    """Among records and arrays there is no file name to try, so the id goes by the column's name."""
    for name in (reading.id, *reading.asked[:1]):
        if name in table.columns:
            return name
    usual = {"id", "uid", "name", "image", "img", "file", "filename", "study", "instance"}
    named = [name for name in table.columns if words(name) and set(words(name)) <= usual]
    if len(named) > 1:  # counting takes seconds among millions of records
        return min(named, key=lambda name: (-table[name].nunique(), natural(name)))
    return named[0] if named else None
