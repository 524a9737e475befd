"""Reading through the methods that a recipe's Competition overrides. Without one, all is as the files have it."""

import dataclasses
import difflib
import functools
import inspect
import linecache
import re
import traceback
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base import checks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.data import layout, testset, trainset, tree
from kitlib.data.competition import Competition, Context, Fill
from kitlib.data.image_table import ImageTable
from kitlib.data.matching import ImageSet
from kitlib.data.rle import is_rle
from kitlib.data.schema import TASKS, Schema
from kitlib.data.split import MASK, Options, Split
from kitlib.data.tables import Sample, as_text, listed, typed
from kitlib.data.testset import NoTestImages
from kitlib.loading.fingerprint import Identified, fingerprint_items, identify
from kitlib.loading.limits import Unreadable
from kitlib.loading.source import Source, digest, fingerprint_files, spread

HOOKS = ("table", "load", "mask", "submission")
RECIPE = "<recipe>"  # the file name that its code is compiled under
LOOKED_AT = 8  # rows or files that stand for all
LONGEST_LABELS = 1000  # items in a cell; more are pixels


def defines(options: Options, *hooks: str) -> bool:
    kind = options.competition or Competition
    return any(getattr(kind, hook) is not getattr(Competition, hook) for hook in hooks)


def with_class_settings(options: Options) -> Options:
    """The class's `target` and `task`, where the settings leave them out. A class that cannot work is refused."""
    kind = options.competition
    if kind is None:
        return options
    _check_methods(options)
    target, task = (None if callable(value) else value for value in (kind.target, kind.task))
    if target is None and task is None and not defines(options, *HOOKS):
        raise UserError(f"{kind.__name__} changes nothing.\nGive it at least one of: {', '.join(HOOKS)}, target, task.")
    targets = () if target is None else checks.columns(f"{kind.__name__}.target", target) or ()
    task = None if task is None else checks.choice(f"{kind.__name__}.task", task, TASKS)
    return dataclasses.replace(options, targets=options.targets or targets, task=options.task or task)


def folder_of(options: Options) -> Path:
    data = layout.resolve(options.data, "data")
    return data if data.is_dir() else data.parent


def training_split(options: Options) -> Split:
    competition = _open(options)
    own = _own_table(competition, options, "train")
    text = competition._context.own_table
    if defines(options, "load"):
        split = _loaded(competition, options, own, "train")
        assert split is not None
    else:
        split = trainset.find_training(options if text is None else dataclasses.replace(options, labels=text))
    if defines(options, "mask"):
        rows = _Rows(typed(split.table, split.id) if own is None else own.iloc[split.table.index])
        masks = MaskRows(competition, rows, split.table[split.id].tolist(), "train", options.sources)
        split = split.assign({MASK: np.arange(len(rows))}, masks=ImageSet(split.root, competition.folder, packed=masks))
    return split


def test_data(
    options: Options, path: Location, schema: Schema, asked: pd.DataFrame | None, is_empty: bool
) -> ImageTable | None:
    """`asked` are the ids of `options.sample`. `is_empty` says that no file of the data is named for the test."""
    competition = _open(options, schema)
    sample = Path(options.sample) if options.sample else None
    try:
        own = _own_table(competition, options, "test")
        if own is None and defines(options, "table"):
            return None
        loaded = _loaded(competition, options, own, "test") if defines(options, "load") else None
        if loaded is None and defines(options, "load"):
            return None
        if loaded and is_empty:
            _require_any_image(loaded.source())
    except UserError as error:
        if sample and is_empty:
            raise NoTestImages(sample) from error
        raise

    def read(asked: pd.DataFrame | None) -> ImageTable:
        place, rows = (path, None) if own is None else (options.data, competition._context.own_table)
        split = loaded or testset.find_test_split(place, schema, options.images, rows, asked)
        return testset.as_data(split, schema, sample, asked)

    if not defines(options, "submission"):
        return read(asked)
    try:
        data = read(asked if own is None else None)
    except UserError:  # the sample's ids need not name images, since the recipe fills it
        data = read(None)
    data.submission = functools.partial(_submission, competition)
    return data


def _require_any_image(source: Source) -> None:
    errors = []
    for index in spread(len(source), LOOKED_AT):
        try:
            source.load(index)
            return
        except Unreadable as error:
            errors.append(error)
    raise errors[0]


# Calling the methods


def _check_methods(options: Options) -> None:
    kind, recipe = options.competition, "\n".join(options.sources.values())
    absent = [hook for hook in HOOKS if not defines(options, hook)]
    for name, _ in inspect.getmembers(kind, inspect.isfunction):
        meant = [hook for hook in absent if hook in name] or difflib.get_close_matches(name, absent, 1)
        is_only_defined = len(re.findall(rf"\b{name}\b", recipe)) == 1
        if meant and is_only_defined and name not in HOOKS and not name.startswith("_"):
            raise UserError(
                f"kitlib would never call {kind.__name__}.{name}.\n"
                f"Name it {meant[0]!r}, or begin its name with _ if it is a helper of your own."
            )
    for hook in HOOKS:
        wanted = list(inspect.signature(getattr(Competition, hook)).parameters)
        try:
            inspect.signature(getattr(kind.__new__(kind), hook)).bind(*wanted[1:])
        except TypeError:
            raise UserError(
                f"{kind.__name__}.{hook} does not take what kitlib gives it.\nWrite: def {hook}({', '.join(wanted)}):"
            ) from None


def _open(options: Options, schema: Schema | None = None) -> Competition:
    kind = options.competition or Competition
    competition = call(kind, folder_of(options), name=kind.__name__)
    if not hasattr(competition, "folder"):
        raise UserError(f"{kind.__name__}.__init__ loses the folder.\nBegin it with super().__init__(folder).")
    competition._context = Context(options, schema)
    return competition


def _own_table(competition: Competition, options: Options, split: str) -> pd.DataFrame | None:
    """The table as the class gives it. The context keeps it as text, without any columns that hold pixels."""
    if not defines(options, "table"):
        return None
    name, context = f'{type(competition).__name__}.table("{split}")', competition._context
    table = call(competition.table, split, name=name)
    if table is None and split == "test":
        return None
    if not isinstance(table, pd.DataFrame):
        raise UserError(_returned(name, table, "a DataFrame with a row for each example"))
    if table.empty:
        raise UserError(f"{name} returned an empty table.\nDo its paths lead to files in {competition.folder}?")
    if split == "train" and options.labels is not None and not context.labels_read:
        raise UserError(
            f"`labels` is set, and {name} does not read it.\nLeave it out, or begin with super().table(split)."
        )
    context.own_table = as_text(table.loc[:, [not _holds_pixels(cell) for cell in table.iloc[0]]], name)
    return table


def _holds_pixels(cell: object) -> bool:
    if isinstance(cell, np.ndarray):
        return cell.ndim > 1 or cell.size > LONGEST_LABELS
    return isinstance(cell, bytes) and len(cell) > LONGEST_LABELS


def _loaded(competition: Competition, options: Options, own: pd.DataFrame | None, split: str) -> Split | None:
    """Each row is an image, unless the rows of one id are the pieces of its mask."""
    context = competition._context
    if own is None or context.own_table is None:
        found = context.find_table(split)
        if found is None:
            return None
        text, where = found
        rows, positions = _Rows(context.typed(text, where)), np.arange(len(text))
    else:  # the text lacks the table's blank rows, and its index says which those are
        text, where = context.own_table, f'{type(competition).__name__}.table("{split}")'
        rows, positions = _Rows(own), text.index.to_numpy()
    id = context.id_of(text, where)
    ids = text[id].set_axis(positions).reindex(range(len(rows)), fill_value="").tolist()
    if any(is_rle(cells) for _, cells in text.items()):
        positions = pd.Series(positions).groupby(text[id].to_numpy()).transform("first").to_numpy()
    source = LoadedRows(competition, rows, ids, split, options.sources)
    return Split(where, text, id, ImageSet(context.root, competition.folder, packed=source), positions, own_labels=True)


def _submission(competition: Competition, predictions: pd.DataFrame, sample: Sample | None, fill: Fill) -> pd.DataFrame:
    context, name = competition._context, f"{type(competition).__name__}.submission"
    context.fill, context.filled_sample = fill, sample
    form = typed(sample.cells, context.sample_key) if sample else None
    hint = f"`predictions` has the columns {listed(predictions.columns, 8)}."
    submission = call(competition.submission, predictions.copy(), form, name=name, hint=hint)
    if not isinstance(submission, pd.DataFrame):
        raise UserError(_returned(name, submission, "the DataFrame to write"))
    return submission.reset_index(drop=submission.index.name in (None, *submission.columns))


def call(
    function: Any, *arguments: Any, name: str, on: str = "", hint: str = "", raised: type[UserError] = UserError
) -> Any:
    """The error is a line of cause and a line of advice, because those of many rows are listed together."""
    try:
        return function(*arguments)
    except Exception as error:
        cause, _, advice = str(error).strip().partition("\n")
        if not isinstance(error, UserError):
            cause, advice = f"{type(error).__name__}: {cause[:300]}", ""
        advice = advice or f"Mend that line. {hint or 'To try it in a cell: ' + _example(name)}"
        kind = UserError if isinstance(error, MemoryError) else raised  # no fault of the row's
        raise kind(f"{name} failed{on and ' on ' + on}{_place(error)}: {cause}\n{advice}") from error


def _returned(name: str, value: Any, wanted: str, on: str = "") -> str:
    found = "None" if value is None else f"a {brief(type(value).__name__)}"
    return f"{name} returned {found}{on and ' for ' + on}.\nReturn {wanted}."


def _place(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == RECIPE]
    if not frames:
        return ""
    number = frames[-1].lineno or 0
    return f", at line {number} of the recipe, `{linecache.getline(RECIPE, number).strip()[:160]}`"


def _example(name: str) -> str:
    kind, _, method = name.partition(".")
    return f"data = {kind}(FOLDER)" + {
        "load": '; data.load(data.table("train").iloc[0], "train")',
        "mask": '; data.mask(data.table("train").iloc[0])',
    }.get(method, f"; data.{method}" if method else "")


# `load` and `mask` as sources, with fingerprints that change when their results would


class _Rows:
    """Each row is made anew, so threads share nothing and a method may change the row that it gets."""

    def __init__(self, table: pd.DataFrame) -> None:
        named = table.index.name is not None and table.index.name not in table.columns
        self.table = table.reset_index() if named else table
        self.cells = self.table.astype(object).to_numpy()  # so that an int beside a float stays an int
        self.columns = list(self.table.columns)

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, position: int) -> pd.Series:
        row = pd.Series(self.cells[position].copy(), self.columns, dtype=object)
        row.name = row.get("name", self.table.index[position])  # or `row.name` would hide a column of that name
        return row


class _Method(Source):
    """One method of the competition, called on a row. `labels` name the rows in messages."""

    hook: str

    def __init__(
        self, competition: Competition, rows: _Rows, labels: list[str], split: str, texts: Mapping[str, str]
    ) -> None:
        self.competition, self.rows, self.labels, self.split = competition, rows, labels, split
        self.method = f"{type(competition).__name__}.{self.hook}"
        known = identify(_reachable(competition, self.hook), texts)  # now, before a call can change the object
        self.function = Identified(self._on_row, known.identity, known.exclusive)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return f"the {self.split} row {brief(self.labels[index])}"

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    @abstractmethod
    def _fingerprint(self) -> str: ...

    @abstractmethod
    def _on_row(self, row: Any) -> Any: ...

    def _result(self, index: int) -> np.ndarray:
        row = self.name(index)
        result = call(self.function, self.rows[index], name=self.method, on=row, raised=Unreadable)
        if not hasattr(result, "__array_interface__") and not hasattr(result, "__array__"):
            raise Unreadable(_returned(self.method, result, "a NumPy array. Can its file be read?", row))
        return np.asarray(result)


class LoadedRows(_Method):
    hook, seekable, loads = "load", False, True

    def fetch(self, index: int) -> bytes:
        return b""  # `load` reads and decodes in one

    def load(self, index: int) -> np.ndarray:
        return self._result(index)

    def _on_row(self, row: Any) -> Any:
        return self.competition.load(row, self.split)

    @cached_property
    def _fingerprint(self) -> str:
        files = _glance_at(self.competition.folder, self.split)
        return digest(self.split, self.function.identity, fingerprint_items([self.rows.table]), *files)


class MaskRows(_Method):
    hook = "mask"

    def fetch(self, index: int) -> np.ndarray:
        return self._result(index)

    def _on_row(self, row: Any) -> Any:
        return self.competition.mask(row)

    @cached_property
    def _fingerprint(self) -> str:
        """Masks are labels, so a run goes on only with the same code, and the same masks as far as a few show."""
        return digest(*self.labels, self.function.identity, *map(self._checksum, spread(len(self), LOOKED_AT)))

    def _checksum(self, index: int) -> np.ndarray | str:
        try:
            return self.fetch(index)
        except Unreadable:  # said, or skipped, where the masks are read
            return ""


def _reachable(competition: Competition, hook: str) -> Any:
    """What decides a hook's results. Other hooks count only if it may call them: a new `submission` keeps the cache."""
    classes = [kind for kind in type(competition).__mro__ if kind not in (Competition, object)]
    members = [(name, member) for kind in classes for name, member in sorted(vars(kind).items()) if name[:2] != "__"]
    helpers = [(name, member) for name, member in members if name == hook or name not in HOOKS]
    called = {name for _, member in helpers if inspect.isfunction(member) for name in member.__code__.co_names}
    held = [(name, value) for name, value in sorted(vars(competition).items()) if name not in ("folder", "_context")]
    return [*helpers, *((name, member) for name, member in members if name in called and name in HOOKS), *held]


def _glance_at(folder: Path, split: str) -> Iterator[str]:
    """Nothing tells which files `load` reads. Those named for the split are the likeliest, and a few of them count."""
    folders, files = tree.entries(folder)
    for name in folders + files:
        if layout.split_of(name) == split and not layout.is_table(Path(name)):
            inside = [entry for kind in tree.entries(folder / name) for entry in kind] if name in folders else [""]
            chosen = [_first_file(folder / name / inside[at]) for at in spread(len(inside), LOOKED_AT)]
            yield digest(name, *inside, fingerprint_files([str(path) for path in chosen if path.is_file()]))


def _first_file(path: Path) -> Path:
    for _ in range(tree.DEPTH):
        if path.is_dir():
            folders, files = tree.entries(path)
            path = path.joinpath(*(files + folders)[:1])
    return path
