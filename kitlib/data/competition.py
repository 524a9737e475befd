"""kit.Competition. Its methods are the built-in reading, and a recipe overrides those that do not fit its data."""

import dataclasses
import difflib
import inspect
import linecache
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base import checks
from kitlib.base.checks import Location
from kitlib.base.errors import UserError, brief
from kitlib.base.tracebacks import RECIPE
from kitlib.data import discovery, layout, tree
from kitlib.data.image_table import MASK, ImageSet, ImageTable, Split, named_id
from kitlib.data.rle import rle_columns
from kitlib.data.schema import MISSING, TASKS, Options, Schema
from kitlib.data.tables import Sample, as_text, column, listed, read_table, typed
from kitlib.data.targets import examples_in, read_targets
from kitlib.loading.bands import values
from kitlib.loading.fingerprint import Identified, fingerprint_items, identify
from kitlib.loading.limits import Unreadable
from kitlib.loading.source import Source, digest, fingerprint_files, spread

HOOKS = ("table", "load", "mask", "submission")
LOOKED_AT = 8  # rows or files that stand for all
Fill = Callable[[pd.DataFrame, Sample | None], pd.DataFrame]


class Competition:
    """How a competition's files become examples, and its predictions a submission.

    Define one subclass in the recipe, under any name. Each method that is left out is the built-in behaviour, which
    `super()` reaches too. There is one object for the training data and one for the test data. It may
    state `target`, `task` and `missing`, which hold wherever the settings leave them out.

    folder: the data, kept as the Path `self.folder`. On a hidden test set it is the folder that holds that set.

    Example:
        class Proteins(kit.Competition):
            def load(self, row, split):
                stains = "red", "green", "blue", "yellow"
                return np.dstack([cv2.imread(f"{self.folder}/{split}/{row.Id}_{stain}.png", 0) for stain in stains])
    """

    target: str | Sequence[str] | None = None
    task: str | None = None
    missing: str | None = None

    def __init__(self, folder: Location) -> None:
        self.folder = Path(folder)

    @cached_property
    def _context(self) -> "Context":
        """A run puts one with its own settings here."""
        return Context(self, Options(data=self.folder))

    def table(self, split: str) -> pd.DataFrame | None:
        """A row for each example: its id, its labels in training, and whatever else `load` needs.

        split: "train" or "test". Return None if there is no test data.

        Example:
            def table(self, split):
                return pd.read_csv(self.folder / f"{split}.csv")
        """
        found = self._context.find_table(split)
        return None if found is None else self._context.typed(*found)

    def load(self, row: pd.Series, split: str) -> np.ndarray:
        """One example's pixels: HxW, HxWxC with up to 16 channels, or a stack NxHxWxC; integers or floats.

        It runs once for each row, in several threads, and its result is shrunk and cached. So leave out what is random.

        row: a row of `table(split)`, read as `row.image_id` or `row["Image name"]`.
        split: "train" or "test".

        Example:
            def load(self, row, split):
                return np.load(self.folder / split / f"{row.image_id}.npy")
        """
        source, position = self._context.locate(row, split)
        pixels = values(source.fetch(position), source.name(position)).pixels
        return pixels.repeat(3, axis=2) if pixels.dtype == np.uint8 and pixels.shape[2:] == (1,) else pixels

    def mask(self, row: pd.Series) -> np.ndarray:
        """For segmentation: HxW class numbers with 0 for the background, or HxWxK with a plane of 0 and 1 a class.

        row: a row of `table("train")`.

        Example:
            def mask(self, row):
                return np.load(self.folder / "masks" / f"{row.image_id}.npy")
        """
        return self._context.built_in_mask(row)

    def submission(self, predictions: pd.DataFrame, sample: pd.DataFrame | None) -> pd.DataFrame:
        """The table that is written as submission.csv. It is tried on blank predictions before training starts.

        predictions: a row for each test id. After the id come `prediction` and a `prob_<class>` for each class, or
            `prediction_<target>` for each of several targets, or the run lengths `rle_<class>` of each mask.
        sample: the sample submission, if there is one.

        Example:
            def submission(self, predictions, sample):
                return super().submission(predictions, sample).round(3)
        """
        fill, original = self._context.fill, self._context.filled_sample
        if fill is None:
            raise UserError("The built-in submission needs a run.\nIt is made by kit.train and kit.predict.")
        if sample is None:
            return fill(predictions, None)
        if original and sample.equals(typed(original.cells, self._context.sample_key)):
            return fill(predictions, original)  # as a number, its 0.0 would become 0
        return fill(predictions, Sample("The recipe's sample", as_text(sample, "The recipe's sample")))


def defines(options: Options, *hooks: str) -> bool:
    """Whether the recipe overrides any of these methods."""
    kind = options.competition or Competition
    return any(getattr(kind, hook) is not getattr(Competition, hook) for hook in hooks)


def with_class_settings(options: Options) -> Options:
    """What the class states, where the settings leave it out. A misspelt method is refused."""
    kind = options.competition
    if kind is None:
        return options
    absent, recipe = [hook for hook in HOOKS if not defines(options, hook)], "\n".join(options.sources.values())
    for name, _ in inspect.getmembers(kind, inspect.isfunction):
        meant = [hook for hook in absent if hook in name] or difflib.get_close_matches(name, absent, 1)
        is_only_defined = len(re.findall(rf"\b{name}\b", recipe)) == 1
        if meant and is_only_defined and name not in HOOKS and not name.startswith("_"):
            raise UserError(f"kitlib would never call {kind.__name__}.{name}.\nName it {meant[0]!r}, or _{name}.")
    target, task, missing = (None if callable(value) else value for value in (kind.target, kind.task, kind.missing))
    if target and not options.targets:
        options = dataclasses.replace(options, targets=checks.columns(f"{kind.__name__}.target", target) or ())
    if task and not options.task:
        options = dataclasses.replace(options, task=checks.choice(f"{kind.__name__}.task", task, TASKS))
    if missing and options.missing == "error" and not options.unlisted_empty:
        options = options.with_missing(checks.choice(f"{kind.__name__}.missing", missing, MISSING))
    return options


def open_competition(options: Options, schema: Schema | None = None) -> "Context":
    """The recipe's Competition or the built-in one, on the folder of the data. For test data, give the run's schema."""
    kind, data = options.competition or Competition, layout.resolve(options.data, "data")
    competition = _call(kind, data if data.is_dir() else data.parent, name=kind.__name__)
    competition._context = Context(competition, options, schema)
    return competition._context


class Context:
    """kitlib's side of one Competition. It is kept apart, so that a subclass may use any name."""

    def __init__(self, competition: Competition, options: Options, schema: Schema | None = None) -> None:
        self.competition, self.name = competition, type(competition).__name__
        self.options, self.schema = options, schema or Schema(None, options.id or "id")
        self.root = layout.start(options.data, "data")[0]
        self.sample = Path(options.sample) if options.sample else layout.find_sample(self.root)
        self.own_table: pd.DataFrame | None = None  # the subclass's, as text, which then names the images
        self.labels_read = False
        self.fill: Fill | None = None  # once there are predictions
        self.filled_sample: Sample | None = None
        self._lock = threading.Lock()
        self._masked: tuple[ImageTable, dict[str, int]] | None = None
        self._indexes: dict[str, tuple[Source, str, dict[str, int]]] = {}

    # The one path from the files to a split. A method that is not overridden is not called row by row, since
    # the built-in sources go by position, and so serve millions of rows.

    def split(self, name: str, path: Location = "") -> Split | None:
        """The rows of "train" or "test" with their images. The test's lie at `path`."""
        options, own = self.options, None
        if defines(options, "table"):
            own = self._call_table(name)
            if own is None:
                return None
        if defines(options, "load"):
            split = self._loaded(own, name)
        else:
            split = self._built_in(name, path if own is None else options.data, self.own_table)
        if split and name == "train" and defines(options, "mask"):
            rows = typed(split.table, split.id) if own is None else own.iloc[split.table.index]
            source = MethodSource(self, "mask", rows, split.table[split.id], name)
            masks = ImageSet(split.root, self.competition.folder, packed=source)
            split = split.assign({MASK: np.arange(len(rows))}, masks=masks)
        return split

    def _built_in(self, name: str, path: Location, rows: pd.DataFrame | None) -> Split:
        options = self.options
        if name == "test":
            return discovery.find_test_split(path, self.schema, options.images, rows)
        return discovery.find_training(options if rows is None else dataclasses.replace(options, labels=rows))

    def _call_table(self, split: str) -> pd.DataFrame | None:
        name = f'{self.name}.table("{split}")'
        table = _call(self.competition.table, split, name=name)
        if table is None and split == "test":
            return None
        if not isinstance(table, pd.DataFrame) or table.empty:
            raise UserError(f"{name} returned no rows.\nReturn a DataFrame with a row for each example.")
        if split == "train" and self.options.labels is not None and not self.labels_read:
            raise UserError(f"`labels` is set, and {name} does not read it.\nBegin with super().table(split).")
        are_labels = [not (isinstance(cell, np.ndarray) and cell.ndim > 1) for cell in table.iloc[0]]  # not pixels
        self.own_table = as_text(table.loc[:, are_labels], name)
        return table

    def _loaded(self, own: pd.DataFrame | None, split: str) -> Split | None:
        """Each row is an image, unless the rows of one id are the pieces of its mask."""
        if own is None or self.own_table is None:
            found = self.find_table(split)
            if found is None:
                return None
            text, where = found
            own, positions = self.typed(text, where), np.arange(len(text))
        else:  # the text lacks the table's blank rows, and its index says which those are
            text, where = self.own_table, f'{self.name}.table("{split}")'
            positions = text.index.to_numpy()
        id = self.id_of(text, where)
        ids = text[id].set_axis(positions).reindex(range(len(own)), fill_value="")
        source = MethodSource(self, "load", own, ids, split)
        if rle_columns(text):
            positions = pd.Series(positions).groupby(text[id].to_numpy()).transform("first").to_numpy()
        images = ImageSet(self.root, self.competition.folder, packed=source)
        return Split(where, text, id, images, positions, own_labels=True)

    def submission(self, predictions: pd.DataFrame, sample: Sample | None, fill: Fill) -> pd.DataFrame:
        self.fill, self.filled_sample = fill, sample
        name, form = f"{self.name}.submission", typed(sample.cells, self.sample_key) if sample else None
        hint = f"`predictions` has the columns {listed(predictions.columns, 8)}."
        submission = _call(self.competition.submission, predictions.copy(), form, name=name, hint=hint)
        if not isinstance(submission, pd.DataFrame):
            raise UserError(f"{name} returned no DataFrame.\nReturn the table to write.")
        return submission.reset_index(drop=submission.index.name in (None, *submission.columns))

    @cached_property
    def sample_key(self) -> str | None:
        names = list(read_table(self.sample, rows=1).columns) if self.sample else [None]
        return next((name for name in names if name and name.lower() == self.schema.id.lower()), names[0])

    def find_table(self, split: str) -> tuple[pd.DataFrame, str] | None:
        """The table as the files have it, and its name. Without a file, the images or the sample stand for one."""
        tables = layout.find_tables(self.root, split)[0]
        if split == "train":
            self.labels_read = True
            stated = discovery.stated_places(self.options)[1]
            if stated is not None or tables:
                return discovery.only_table(tables if stated is None else [stated], self.root, self.options)
            found = discovery.find_training(self.options)
            return found.table if found.masks is None else found.table.drop(columns=MASK), str(self.root)
        if tables:
            return read_table(tables[0], numbered=True), tables[0].name
        if self.sample:
            ids = read_table(self.sample, numbered=True)[self.sample_key].drop_duplicates()
            return examples_in(ids, self.schema.classes).to_frame(), self.sample.name
        return (self._named("test").table, str(self.root)) if discovery.has_test_files(self.root) else None

    def id_of(self, table: pd.DataFrame, where: str) -> str:
        """Where no image files say which column is the id: the one that is called so, or else the first."""
        if self.options.id and self.schema.task is None:
            return column(table, self.options.id, where)
        hints = Options(id=self.schema.id if self.schema.task else None, asked=(self.sample_key or "",))
        return named_id(table, hints) or table.columns[0]

    def typed(self, text: pd.DataFrame, where: str) -> pd.DataFrame:
        id = self.id_of(text, where)
        table = typed(text, id)
        if self.sample and where == self.sample.name and self.schema.task:  # `load` finds it under training's name
            table[self.schema.id] = table[id]
        return table

    def locate(self, row: pd.Series, split: str) -> tuple[Source, int]:
        """The built-in images of the split, and the row's position among them."""
        with self._lock:
            if split not in self._indexes:
                found = self._named(split)
                positions = {id: position for position, id in enumerate(found.table[found.id])}
                self._indexes[split] = found.source(), found.id, positions
        source, id, positions = self._indexes[split]
        return source, positions[str(row[id])]

    def built_in_mask(self, row: pd.Series) -> np.ndarray:
        """From mask files or run lengths, with a plane for each class."""
        with self._lock:
            if self._masked is None:
                own = self.own_table
                labels = own if own is not None and rle_columns(own) else self.options.labels
                # What a run has stored describes the masks of the subclass, not these.
                options = dataclasses.replace(self.options, labels=labels, task="segmentation", stored=None)
                data = read_targets([discovery.find_training(options)], dataclasses.replace(options, asked=()))[0]
                self._masked = data, {id: position for position, id in enumerate(data.ids)}
        data, positions = self._masked
        assert data.masks
        position = positions[str(row[data.schema.id])]
        size = values(data.source.fetch(position), data.source.name(position), 32).original
        return data.masks.load(position, size, size)[..., : len(data.schema.classes)]

    def _named(self, split: str) -> Split:
        """Test files without a table have their id under the name that training gave it."""
        found = self._built_in(split, self.root, self.own_table)
        is_nameless = found.by_folder and split == "test"
        return found.assign({self.schema.id: found.table[found.id]}, id=self.schema.id) if is_nameless else found


def _call(function: Any, *arguments: Any, name: str, on: str = "", hint: str = "") -> Any:
    """The error is a line of cause and a line of advice, because those of many rows are listed together."""
    try:
        return function(*arguments)
    except Exception as error:
        cause, _, advice = str(error).strip().partition("\n")
        if not isinstance(error, UserError):
            cause, advice = f"{type(error).__name__}: {cause[:300]}", ""
        row_failed = on and not isinstance(error, MemoryError)
        lines = [frame.lineno or 0 for frame in traceback.extract_tb(error.__traceback__) if frame.filename == RECIPE]
        if lines:
            on += f", at line {lines[-1]} of the recipe, `{linecache.getline(RECIPE, lines[-1]).strip()[:160]}`"
        advice = advice or f"Mend that line. {hint or 'docs/data.md shows how to try a method in a cell.'}"
        raise (Unreadable if row_failed else UserError)(f"{name} failed{on}: {cause}\n{advice}") from error


class MethodSource(Source):
    """`load` or `mask`, called on a row. Its fingerprint changes when its results would."""

    def __init__(self, context: Context, hook: str, table: pd.DataFrame, ids: pd.Series, split: str) -> None:
        self.competition, self.ids, self.split = context.competition, ids.tolist(), split
        self.method, self.loads, self.seekable = f"{context.name}.{hook}", hook == "load", hook != "load"
        has_named_index = table.index.name is not None and table.index.name not in table.columns
        self.table = table.reset_index() if has_named_index else table
        self.cells = self.table.astype(object).to_numpy()  # so that an int beside a float stays an int
        self.columns = list(self.table.columns)
        known = identify(_reachable(self.competition, hook), context.options.sources)  # before any call changes it
        self.function = Identified(self._on_row, known.identity, known.exclusive)

    def __len__(self) -> int:
        return len(self.cells)

    def name(self, index: int) -> str:
        return f"the {self.split} row {brief(self.ids[index])}"

    def fetch(self, index: int) -> bytes | np.ndarray:
        return b"" if self.loads else self._result(index)  # `load` reads and decodes in one

    def load(self, index: int) -> np.ndarray | None:
        return self._result(index) if self.loads else None

    def _on_row(self, row: pd.Series) -> Any:
        return self.competition.load(row, self.split) if self.loads else self.competition.mask(row)

    def _result(self, index: int) -> np.ndarray:
        # Each row is made anew, so threads share nothing and a method may change the row that it gets.
        row = pd.Series(self.cells[index].copy(), self.columns, dtype=object)
        row.name = row.get("name", self.table.index[index])  # or `row.name` would hide a column of that name
        result = _call(self.function, row, name=self.method, on=f" on {self.name(index)}")
        if not hasattr(result, "__array_interface__") and not hasattr(result, "__array__"):
            raise Unreadable(f"{self.method} returned no array for {self.name(index)}.\nCan its file be read?")
        return np.asarray(result)

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        if self.loads:
            files = _glance_at(self.competition.folder, self.split)
            return digest(self.split, self.function.identity, fingerprint_items([self.table]), *files)
        # Masks are labels, so a run goes on only with the same code, and the same masks as far as a few show.
        masks: list[np.ndarray | str] = []
        for index in spread(len(self), LOOKED_AT):
            try:
                masks.append(self._result(index))
            except Unreadable:  # said, or skipped, where the masks are read
                masks.append("")
        return digest(*self.ids, self.function.identity, *masks)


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
        if layout.split_of(name) == split and not layout.is_table(name):
            inside = [entry for kind in tree.entries(folder / name) for entry in kind] if name in folders else [""]
            chosen = [_first_file(folder / name / inside[at]) for at in spread(len(inside), LOOKED_AT)]
            yield digest(name, *inside, fingerprint_files([str(path) for path in chosen if path.is_file()]))


def _first_file(path: Path) -> Path:
    for _ in range(4):
        if path.is_dir():
            folders, files = tree.entries(path)
            path = path.joinpath(*(files + folders)[:1])
    return path
