"""Object detection, which is recognised only to be refused: read as labels, boxes would train something else."""

import re

import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.data.tables import listed, words
from kitlib.readers.parts import Part

LOOK = 200  # cells of a column
_NUMBER = r"-?\d+(?:\.\d*)?(?:e-?\d+)?"
_CORNERS = (
    "x y w h",
    "x y width height",
    "xmin ymin xmax ymax",
    "xmin ymin width height",
    "x1 y1 x2 y2",
    "x0 y0 x1 y1",
    "left top right bottom",
    "left top width height",
    "cx cy w h",
    "xcenter ycenter width height",
)


def refuse_detection(part: Part, stated: list[str], sample: pd.DataFrame) -> None:
    """`stated` are the targets that the user or the sample submission names."""
    table = part.table
    corners = _corners(list(table.columns))
    cells = [name for name in stated or table.columns.drop(part.id) if _holds_boxes(table[name])]
    if stated and not set(stated) & {*corners, *cells}:
        return
    several = pd.Series(part.found).duplicated().any() or any(_several_in_a_cell(table[name]) for name in cells)
    asked = not stated and _asks_for_boxes(sample)
    only_boxes = set(stated or table.columns.drop(part.id)) <= set(cells)  # no one would mean these as labels
    if not (asked or ((corners or cells) and several) or (cells and only_boxes)):
        return
    sign = f"{part.where} has boxes in {listed(cells or corners)}"
    if not corners and not cells:
        sign = f"The sample submission asks for boxes in {brief(sample.columns[-1])}"
    raise UserError(
        f"{sign}. That is object detection, which kit.train does not do.\n"
        'Train a detector in a loop of your own with kit.Session, as under "Detection" in docs/frameworks.md. '
        "To learn another column, name it as target; to regress one box for each image, name its four columns."
    )


def _corners(names: list[str]) -> list[str]:
    """The four that make a box."""
    plain = {re.sub(r"b?box|[\W_]", "", name.lower()): name for name in names}
    return next(([plain[key] for key in form.split()] for form in _CORNERS if set(form.split()) <= set(plain)), [])


def _filled(cells: pd.Series) -> list[str]:
    return [cell for cell in map(str, pd.unique(cells)[:LOOK]) if re.search(r"\d", cell)]


def _holds_boxes(column: pd.Series) -> bool:
    """Lists of four numbers may be labels too, but those are whole, and vary in length."""
    cells = _filled(column)
    named = bool({"box", "boxes", "bbox", "bboxes"} & set(words(str(column.name))))
    if not cells:
        return False
    if all("{" in cell for cell in cells):
        keys = re.findall(r"""["'](\w+)["']\s*:""", cells[0])
        return bool(_corners(keys)) or any("box" in key.lower() for key in keys)
    if not named and not all(re.fullmatch(r"[\[(][-\d\s.,;()\[\]]+", cell) for cell in cells):
        return False
    counts = [len(re.findall(_NUMBER, cell)) for cell in cells]
    unlike_labels = any("." in cell or cell.startswith(("[[", "[(")) for cell in cells)
    return min(counts) >= 4 and (named or (unlike_labels and all(count % 4 == 0 for count in counts)))


def _several_in_a_cell(column: pd.Series) -> bool:
    return any(cell.count("{") > 1 or len(re.findall(_NUMBER, cell)) >= 8 for cell in _filled(column))


def _asks_for_boxes(sample: pd.DataFrame) -> bool:
    """Each box is perhaps a label, then a confidence and four numbers."""
    if sample.shape[1] < 2 or words(sample.columns[-1]) != ["prediction", "string"]:
        return False
    cells = [cell.split() for cell in _filled(sample.iloc[:, -1])]
    whole = all(len(cell) % 5 == 0 or len(cell) % 6 == 0 for cell in cells)
    return bool(cells) and whole and all(re.fullmatch(_NUMBER, word) for cell in cells for word in cell[-5:])
