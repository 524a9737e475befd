"""Labels that no table states: at the start of file names, or in folders that may be no classes at all."""

import dataclasses
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.tables import listed, read_table, words
from kitlib.feed.dataset import FIRST_RULES
from kitlib.readers.finding import layout, tree
from kitlib.readers.finding.matching import Finder, GaveUp, find_id, stem
from kitlib.readers.parts import Part, Reading, with_folders

LABEL_AND_NUMBER = re.compile(r"([^\W\d_]+(?:[ _'-]+[^\W\d_]+)*)[ ._-]*\(?\d+\)?")  # cat.0, great_pyrenees_3, dog (7)
# What cameras and scripts put before a number.
_NO_LABELS = {"img", "image", "images", "im", "pic", "picture", "photo", "file", "frame", "screenshot", "id", "sample"}
_NO_LABELS |= {"dsc", "dscn", "dscf", "dji", "gopr", "pxl", "imgp", "cimg", "pict", "mvimg", "vid", "video", "aug"}
_NO_LABELS |= {"scan", "slice", "tile", "patch", "patient", "subject", "case", "study", "mask", "gt", "copy"}
DOCUMENTS = (".json", ".jsonl", ".txt", ".xml")
_DESCRIBING = {"meta", "metadata", "data", "dataset", "instances", "list"}
HEAD_BYTES = 4 << 20


def _label_by_name(part: Part) -> Part | None:
    """The part with the column `label`, if every file's name is a label and then a number."""
    matches = [LABEL_AND_NUMBER.fullmatch(stem(id)) for id in part.table[part.id]]
    labels = [match[1] for match in matches if match]
    distinct = set(labels)
    if len(labels) < len(matches) or any(
        set(words(label)) & _NO_LABELS or layout.split_of(label) for label in distinct
    ):
        return None
    return dataclasses.replace(part, table=part.table.assign(label=labels), classed=True)


def from_names(part: Part, reading: Reading) -> Part:
    """For training files that have no other label."""
    labelled = _label_by_name(part)
    if labelled is None or reading.rules == FIRST_RULES or _documents_naming(part, reading.root):
        return part
    labels = pd.unique(labelled.table["label"])
    if not 2 <= len(labels) <= len(part.table) // 2:
        return part
    reading.notes.append(
        f"{part.where}: the labels are read from the start of the file names, as in "
        f"{brief(part.table[part.id].iloc[0])}: {listed(labels, 5)}. Set labels= to use a table."
    )
    return labelled


def like(main: Part, part: Part, reading: Reading) -> Part | None:
    """Validation files with the training data's classes, from their one folder or from their names."""
    if not main.by_folder:
        return None
    by_name = _label_by_name(part) if reading.rules != FIRST_RULES else None
    for labelled in filter(None, [with_folders(part, "label"), by_name]):
        if labelled.table["label"].isin(main.table.get("label", ())).all():
            return labelled
    return None


def question_folders(part: Part, tables: Sequence[Path], reading: Reading) -> None:
    """Folders also sort images by patient, by source or by their first digits. Speak up at any sign of that."""
    ids, labels = part.table[part.id], part.table["label"]
    nested = len(set(map(posixpath.dirname, ids))) > labels.nunique()
    documents = _documents_naming(part, reading.root)
    said = f"{part.where}: the classes are taken from the top folders' names ({listed(pd.unique(labels), 3)}), but"
    confirm = 'If the folders are the classes, set target="label".'
    if nested and documents and reading.rules != FIRST_RULES:
        raise GaveUp(f"{said} there are folders inside them, and {documents[0].name} describes the images.\n{confirm}")
    if others := documents + [table for table in tables if _labels_otherwise(table, part, reading)]:
        fix = "Set labels= to a table, or read it in a kit.Competition (docs/competitions.md)."
        reading.problems.append(f"{said} {others[0].name} may hold the labels and is not read. {fix} {confirm}")
    elif nested:
        reading.problems.append(f"{said} there are folders inside them, as in {brief(ids.iloc[-1])}. {confirm}")
    elif labels.nunique() == len(labels) > layout.MANY:
        reading.problems.append(f"{said} each holds one image, as if they were ids. {confirm}")


def documents(root: Path, split: str, *places: Path) -> list[Path]:
    """JSON, text and XML files that are named as a split's labels are, in the root or in a folder of the split."""
    folders = [root, *places, *layout.named_for(root, split)]
    folders += [folder for folder in layout.children(root, layout.GLANCE) if _describes(folder.name)]
    found = []
    for folder in filter(tree.is_folder, dict.fromkeys(folders)):
        names = [name for name in tree.entries(folder, layout.GLANCE)[1] if name.lower().endswith(DOCUMENTS)]
        own = [name for name in names if layout.split_of(name) == split or split in words(name)]
        own += [name for name in names if _describes(name) and not layout.split_of(name) and name not in own]
        found += [folder / name for name in own if len(own) <= layout.MANY]  # more are a file for each image
    return found


def _describes(name: str) -> bool:
    return layout.holds_labels(name) or bool(_DESCRIBING & set(words(name)))


def _documents_naming(part: Part, root: Path) -> list[Path]:
    """Unlike a list of the classes, labels name the images. No such list is very long, or called train.json."""
    names = {posixpath.basename(id) for id in part.table[part.id]}
    names |= {name for name in map(stem, names) if not name.isdigit() or len(name) > 4}
    found = []
    for path in documents(root, "train", part.pictures.place):
        head = tree.read_bytes(path, HEAD_BYTES)[:HEAD_BYTES]
        named = names.intersection(re.findall(r"[\w.-]+", head.decode(errors="replace")))
        if len(named) > 1 or len(head) == HEAD_BYTES or words(path.stem) == ["train"]:
            found.append(path)
    return found


def _labels_otherwise(table: Path, part: Part, reading: Reading) -> bool:
    """Whether the table has the sample's columns, or names the images and has no column that repeats the folders."""
    try:
        rows = read_table(table)
        finder = Finder(part.table[part.id].tolist())
        id = find_id(rows, finder, reading.asked[:1], table.name)
    except UserError:  # the user has not asked for this table
        return False
    if id is None:
        return len(reading.asked) > 1 and set(reading.asked) <= set(rows.columns)
    found = finder.find(rows[id].tolist())
    rows, folders = rows[found >= 0].drop(columns=id), part.table["label"].to_numpy()[found[found >= 0]]
    by_folder = pd.factorize(folders)[0]
    asked = [name for name in reading.asked[1:] if name in rows.columns]
    repeats = [(pd.factorize(rows[name])[0] == by_folder).all() for name in asked or rows.columns]
    return bool(repeats) and not any(repeats)
