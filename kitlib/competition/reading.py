"""A run's training and test data: from the built-in reader, and through the recipe's Competition where it has one."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.checks import Location
from kitlib.base.errors import UserError
from kitlib.competition import calling
from kitlib.competition.built_in import BuiltIn, Fill, given_in
from kitlib.competition.contract import Competition
from kitlib.competition.rows import Rows, for_reader, typed
from kitlib.competition.sources import LoadedRows, MaskRows
from kitlib.config import Config, changed
from kitlib.data import rle as run_lengths
from kitlib.data.tables import Sample, listed
from kitlib.feed.dataset import ANY, RULES, TRAIN_ONLY, Dataset, Schema
from kitlib.loading.source import digest
from kitlib.readers import assembly, reader, testset
from kitlib.readers.external_rows import ReadTest
from kitlib.readers.finding import layout, tree
from kitlib.readers.finding.matching import Pictures
from kitlib.readers.parts import MASK, OwnTargets, Part, Reading


@dataclass(frozen=True)
class Reader:
    config: Config
    kind: type[Competition] | None = None
    texts: Mapping[str, str] = field(default_factory=dict)  # the recipe's source, by file name
    own_targets: OwnTargets | None = None  # of the recipe's task

    def __post_init__(self) -> None:
        if self.kind:
            calling.check(self.kind)

    def defines(self, *hooks: str) -> bool:
        return any(calling.defines(self.kind, hook) for hook in hooks)

    def training(self, rules: int = RULES) -> Dataset:
        config, given = (
            self.config,
            dataclasses.replace(given_in(self.config), rules=rules, own_targets=self.own_targets),
        )
        path, extras = config.data or "", config.external or ()
        tested = self._test_at(config.test or (path if self.defines("table", "load") else None))
        if not self.defines("table", "load", "mask"):
            return reader.read_given(path, given, config.labels, config.images, extras, config.missing, tested)
        competition = self._open(BuiltIn(config))
        own = self._own_table(competition, "train")
        labels = config.labels if own is None else for_reader(own, self._name('table("train")'))
        if not self.defines("load", "mask"):
            data = reader.read_given(path, given, labels, config.images, extras, config.missing, tested)
        else:
            reading, table, place = reader.begin(path, given, labels, config.images, config.missing)
            if self.defines("load"):
                main = self._loaded(competition, own, "train")
            else:
                main = reader.training_part(table, place, reading, given)
            assert main is not None
            if self.defines("mask"):
                main = self._masked(competition, own, main)
            _warn_of_validation_data(reading)
            beside = None if self.defines("load") else testset.find_test(reading.root, main.pictures.place)
            tested = tested or self._test_at(beside) or (lambda schema: None)
            others = [reader.external_part(extra, main, reading, given, tested) for extra in extras]
            data = assembly.assemble([(main, ANY), *((part, TRAIN_ONLY) for part in others)], given, reading)
            data.sample = layout.find_sample(reading.root)
            if self.defines("load"):  # an edit to it changes the pixels, as one to `preprocess` does, but not the data
                data.originals = digest("load", *(part.pictures.take(part.found).fingerprint() for part in others))
            else:
                data.test = beside
        if self.defines("table", "load"):
            data.test = competition.folder
        return data

    def test(self, path: Location, schema: Schema, sample: Location | None) -> Dataset | None:
        """None if the competition says that there is no test data."""
        if not self.defines("table", "load", "submission"):
            return testset.read_test(path, schema, sample, self.config.images)
        folder = _folder_holding(layout.resolve(path, "test"))
        sample = layout.resolve(sample, "sample") if sample else None
        built_in = BuiltIn(changed(self.config, data=folder, sample=sample), schema)
        competition = self._open(built_in)
        own = self._own_table(competition, "test")
        if own is None and self.defines("table"):
            return None
        part = self._loaded(competition, own, "test") if self.defines("load") else None
        if part is None and self.defines("load"):
            return None

        def read(form: Path | None) -> Dataset:
            if part is not None:
                reading = Reading(built_in.root, None, "refuse", [schema.id], rules=schema.rules)
                return testset.as_test(part, schema, form, testset.asked_ids(form, schema, reading), reading)
            rows = None if own is None else for_reader(own, self._name('table("test")'))
            return testset.read_test(path if own is None else folder, schema, form, self.config.images, rows, False)

        if not self.defines("submission"):
            return read(built_in.sample)
        try:
            data = read(built_in.sample if own is None else None)
        except UserError:  # the sample's ids need not name pictures, since the recipe fills it
            data = read(None)
        data.sample, data.submission = built_in.sample, functools.partial(self._submission, competition)
        return data

    def _test_at(self, path: Location | None) -> ReadTest | None:
        return functools.partial(self.test, path, sample=self.config.sample) if path else None

    def _name(self, method: str) -> str:
        return f"{self.kind and self.kind.__name__}.{method}"

    def _open(self, built_in: BuiltIn) -> Competition:
        assert self.kind is not None
        data = layout.resolve(built_in.config.data or "", "data")
        competition = calling.call(self.kind, data if data.is_dir() else data.parent, name=self.kind.__name__)
        if not hasattr(competition, "folder"):
            raise UserError(f"{self._name('__init__')} loses the folder.\nBegin it with super().__init__(folder).")
        competition._built_in = built_in
        return competition

    def _own_table(self, competition: Competition, split: str) -> pd.DataFrame | None:
        if not self.defines("table"):
            return None
        name = self._name(f'table("{split}")')
        table = calling.call(competition.table, split, name=name)
        if table is None and split == "test":
            return None
        if not isinstance(table, pd.DataFrame):
            raise UserError(calling.returned(name, table, "a DataFrame with a row for each example"))
        if table.empty:
            raise UserError(f"{name} returned an empty table.\nDo its paths lead to files in {competition.folder}?")
        if split == "train" and self.config.labels is not None and not competition._built_in.labels_read:
            raise UserError(
                f"`labels` is set, and {name} does not read it.\nLeave it out, or begin with super().table(split)."
            )
        competition._built_in.own_table = table
        return table

    def _loaded(self, competition: Competition, own: pd.DataFrame | None, split: str) -> Part | None:
        """Each row is a picture, unless the rows of one id are the pieces of its mask."""
        built_in = competition._built_in
        where = self._name(f'table("{split}")')
        found = built_in.text(split) if own is None else (for_reader(own, where), where)
        if found is None:
            return None
        text, where = found
        id = built_in.id_of(text, where)
        rows = Rows(built_in.as_table(text, where) if own is None else own)
        source = LoadedRows(competition, rows, _labels(text, id, len(rows), own is None), split, self.texts)
        positions = np.arange(len(text)) if own is None else text.index.to_numpy()
        if any(run_lengths.is_rle(cells) for _, cells in text.items()):
            positions = pd.Series(positions).groupby(text[id].to_numpy()).transform("first").to_numpy()
        return Part(where, text, id, Pictures(competition.folder, packed=source), positions)

    def _masked(self, competition: Competition, own: pd.DataFrame | None, part: Part) -> Part:
        rows = Rows(typed(part.table, part.id) if own is None else own.iloc[part.table.index])
        source = MaskRows(competition, rows, part.table[part.id].tolist(), "train", self.texts)
        table = part.table.assign(**{MASK: np.arange(len(rows))})
        return dataclasses.replace(part, table=table, masks=Pictures(competition.folder, packed=source))

    def _submission(
        self, competition: Competition, predictions: pd.DataFrame, sample: Sample | None, fill: Fill
    ) -> pd.DataFrame:
        built_in, name = competition._built_in, self._name("submission")
        built_in.filling = fill, sample
        form = typed(sample.cells, built_in.sample_key) if sample else None
        hint = f"`predictions` has the columns {listed(predictions.columns, 8)}."
        submission = calling.call(competition.submission, predictions.copy(), form, name=name, hint=hint)
        if not isinstance(submission, pd.DataFrame):
            raise UserError(calling.returned(name, submission, "the DataFrame to write"))
        return submission.reset_index(drop=submission.index.name in (None, *submission.columns))


def _labels(text: pd.DataFrame, id: str, count: int, in_order: bool) -> list[str]:
    """Each row's id. The reader leaves the blank rows of the user's table out of its text."""
    return text[id].tolist() if in_order else text[id].reindex(range(count), fill_value="").tolist()


def _folder_holding(test: Path) -> Path:
    """`self.folder` is the whole data also when the user names only its test part."""
    if not test.is_dir():
        return test.parent
    names = [name for kind in tree.entries(test, layout.GLANCE) for name in kind]
    whole = any(layout.is_table(Path(name)) or name.lower() in ("test", "train") for name in names)
    return test.parent if layout.split_of(test.name) == "test" and not whole else test


def _warn_of_validation_data(reading: Reading) -> None:
    names = [name for kind in tree.entries(reading.root, layout.GLANCE) for name in kind]
    if found := [name for name in names if layout.split_of(name) == "val"]:
        reading.problems.append(
            f"{found[0]} is read only if the recipe's table lists its rows. To validate on them, set fold_column."
        )
