"""Rows that must not lie on both sides of a split: those of one patient, and copies of one image.

Each kind of kinship is an array with a number for every row, which related rows share.
"""

import contextlib
import hashlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import UserError, brief
from kitlib.base.files import write_whole
from kitlib.base.report import Progress
from kitlib.base.threads import READERS, overlapped
from kitlib.data.image_table import ImageTable
from kitlib.data.tables import BLANKS, words
from kitlib.loading import bands
from kitlib.loading.source import Source

PEOPLE = {"patient", "subject", "person", "participant", "user"}
EXAMINATIONS = {"case", "lesion", "study"}  # alone, these may also name a kind: lesion = "nevus"
KEY_WORDS = {"id", "uid", "no", "num", "number", "code", "name", "instance"}
NOBODY = BLANKS | {"-1", "unknown"}
UNKNOWN = 0  # the key of an image that cannot be read, or that only the user's code can
STORED_FROM_ROWS = 10_000  # fewer images are quick to look at again
CHECKED_FOR_BLANKS = 200  # of the images that are repeated most often


def patient_columns(data: ImageTable) -> list[str]:
    """The columns that name a patient, a subject or an examination, going by their names."""
    found = []
    for name in data.table.columns.drop([data.schema.id, *data.schema.targets], errors="ignore"):
        spelled = {word.removesuffix("id") if word[:-2] in PEOPLE | EXAMINATIONS else word for word in words(str(name))}
        if not spelled & (PEOPLE | EXAMINATIONS) or spelled - PEOPLE - EXAMINATIONS - KEY_WORDS:
            continue
        values = pd.Series(_names_in(data.table[name]).dropna().unique())
        if str(name).lower() in EXAMINATIONS:
            names_individuals = len(values) > 2 and values.astype(str).str.contains(r"\d").all()
        else:
            names_individuals = len(values) > 1
        if names_individuals:
            found.append(name)
    return found


def same_value(cells: pd.Series) -> np.ndarray:
    """A row whose cell is blank, or a word for that, is related to no other."""
    return _alone_where_negative(pd.factorize(_names_in(cells))[0])


def in_sets(ids: pd.Series, sets: Sequence[Sequence[str]]) -> np.ndarray:
    """The kinship that lists of ids give. They may overlap, and may name rows that have since been dropped."""
    members = pd.Series([id for own in sets for id in own], dtype=object)
    if not members.isin(ids).any():
        raise UserError(
            f"`group` lists ids such as {brief(members[0])}, and the data has ids such as {brief(ids.iloc[0])}.\n"
            "Give lists of this data's ids, as kit.plots.duplicates returns them."
        )
    numbers = np.repeat(np.arange(len(sets)), [len(own) for own in sets])
    of_member = linked([numbers, pd.factorize(members)[0]])
    return _alone_where_negative(ids.map(dict(zip(members, of_member, strict=True))).fillna(-1).to_numpy(np.int64))


def _names_in(cells: pd.Series) -> pd.Series:
    text = cells.astype(str).str.strip()
    return text.mask(text.str.lower().isin(NOBODY))


def _alone_where_negative(codes: np.ndarray) -> np.ndarray:
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(codes)), codes))[0]


def linked(kinships: list[np.ndarray]) -> np.ndarray:
    """One kinship, of the rows that are related in any of these ways, also through other rows."""
    if len(kinships) == 1:
        return kinships[0]
    from scipy.sparse import coo_matrix, csgraph

    count = len(kinships[0])
    rows = np.tile(np.arange(count), len(kinships))
    first_relatives = np.concatenate([first_of_each(kinship) for kinship in kinships])
    graph = coo_matrix((np.ones(len(rows), bool), (rows, first_relatives)), shape=(count, count))
    return pd.factorize(csgraph.connected_components(graph, directed=False)[1])[0]


def first_of_each(kinship: np.ndarray) -> np.ndarray:
    """For each row, the first row that it is related to."""
    _, first, inverse = np.unique(kinship, return_index=True, return_inverse=True)
    return first[inverse]


def identical_images(source: Source, folder: Path | None = None, load: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A key that names each image in any table, and the kinship of those whose stored bytes are the same.

    A key comes from a glimpse of the file, and only images that share a key are read whole. For large data the result
    is kept in `folder`, since several cells, processes and experiments ask for it. With `load`, a user's function
    is called on every row too.
    """

    def whole(row: int) -> bytes | np.ndarray:
        loaded = source.load(row) if load else None
        return source.fetch(row) if loaded is None else loaded

    def pixels(row: int) -> np.ndarray:
        content = whole(row)
        return bands.values(content, source.name(row)).pixels if isinstance(content, bytes) else content

    stored = None
    if folder and len(source) >= STORED_FROM_ROWS:
        stored = folder / "indexes" / f"copies-1-{source.fingerprint()}.npy"
        with contextlib.suppress(OSError, ValueError, EOFError):  # absent or damaged
            keys, copies = np.load(stored)
            return keys, copies
    glimpse = whole if load and source.loads else source.glimpse
    keys = _hashes(glimpse, np.arange(len(source)), source.seekable)
    exact = keys.copy()
    suspects = np.flatnonzero(pd.Series(keys).duplicated(keep=False).to_numpy() & (keys != UNKNOWN))
    exact[suspects] = _hashes(whole, suspects, source.seekable)
    copies = copies_among(exact, pixels)
    if stored:
        file = io.BytesIO()
        np.save(file, np.stack([keys, copies]))
        with contextlib.suppress(UserError):  # a folder that cannot be written only costs time
            write_whole(stored, file.getvalue())
    return keys, copies


def copies_among(keys: np.ndarray, pixels_of: Callable[[int], np.ndarray]) -> np.ndarray:
    """The kinship of rows with one key. Blank images are left out: they would tie unrelated patients together."""
    codes = pd.factorize(keys)[0]
    codes[keys == UNKNOWN] = -1
    repeated, first_rows, counts = np.unique(codes, return_index=True, return_counts=True)
    blank = []
    for at in np.argsort(-counts, kind="stable")[:CHECKED_FOR_BLANKS]:
        if counts[at] > 1 and repeated[at] >= 0 and _is_blank(pixels_of, int(first_rows[at])):
            blank.append(repeated[at])
    codes[np.isin(codes, blank)] = -1
    return _alone_where_negative(codes)


def _is_blank(pixels_of: Callable[[int], np.ndarray], row: int) -> bool:
    try:
        pixels = np.atleast_3d(pixels_of(row))
    except UserError:  # it is reported, or skipped, when the cache is built
        return True
    return bool((pixels == pixels[..., :1, :1, :]).all())


def _hashes(read: Callable[[int], bytes | np.ndarray], rows: np.ndarray, in_any_order: bool) -> np.ndarray:
    def one(row: int) -> int:
        try:
            content = read(row)
        except UserError:
            return UNKNOWN
        if not len(content):
            return UNKNOWN
        digest = hashlib.sha256(content if isinstance(content, bytes) else content.tobytes()).digest()
        return int.from_bytes(digest[:8], signed=True)

    def several(number: int) -> list[int]:
        return [one(row) for row in rows[number * batch : (number + 1) * batch].tolist()]

    # In batches, because handing a thread its work costs more than hashing a small record.
    batch = min(256, len(rows) // READERS + 1)
    found, done = np.empty(len(rows), np.int64), 0
    progress = Progress("Looking for identical images", len(rows))
    for hashes in overlapped(several, -(-len(rows) // batch), READERS if in_any_order else 1):
        found[done : done + len(hashes)] = hashes
        done += len(hashes)
        progress.update(done)
    progress.close()
    return found
