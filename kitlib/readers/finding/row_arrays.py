"""Where pictures lie that are not image files: an array file for each row, or an HDF5 file keyed by id.

Embeddings, predictions and weights are kept in the same formats, so these are looked for only where no images are.
"""

from pathlib import Path

from kitlib.data.formats import hdf5
from kitlib.readers.finding import layout, tree


def is_array(name: str) -> bool:
    return name.lower().endswith(tree.ARRAY_SUFFIXES)


def for_rows(files: list[str]) -> list[str]:
    """The array files among these. A few such as train.parquet or y.npy, beside other files, are no row's."""
    arrays = list(filter(is_array, files))
    loose = [name for name in arrays if "/" not in name]
    whole = [name for name in loose if layout.holds_labels(name) or layout.split_of(name) or "submission" in name]
    if len(whole) > layout.MANY or len(whole) == len(files):
        return arrays
    return [name for name in arrays if name not in whole]


def holds_arrays(place: Path) -> bool:
    return tree.is_folder(place) and any(any(map(is_array, files)) for _, files in layout.glances(place))


def find(root: Path, split: str, shared: bool = True) -> Path | None:
    """A folder or HDF5 file that is named for the split, or else, if `shared`, an HDF5 file for all splits."""
    files = [root / name for name in tree.entries(root)[1] if name.lower().endswith(hdf5.SUFFIXES)]
    files = [path for path in files if not layout.holds_labels(path.name)]
    places = [place for place in layout.named_for(root, split) if holds_arrays(place)]
    places += [path for path in files if layout.split_of(path.name) == split]
    if shared and not places and not any(map(holds_arrays, layout.children(root, layout.GLANCE))):
        places = [path for path in files if not layout.split_of(path.name)]
    return layout.only(root, places)
