"""A run's training and test data, as its settings and its recipe state them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from kitlib.base.checks import Location
from kitlib.config import Config
from kitlib.data import hooks
from kitlib.data.competition import Competition
from kitlib.data.dataset import RULES, Dataset, Schema
from kitlib.data.reader import read_test, read_training
from kitlib.data.split import Options, OwnTargets


@dataclass(frozen=True)
class Reader:
    config: Config
    kind: type[Competition] | None = None
    texts: Mapping[str, str] = field(default_factory=dict)  # the recipe's source, by file name
    own_targets: OwnTargets | None = None  # of the recipe's task

    @property
    def options(self) -> Options:
        return Options.of(self.config, competition=self.kind, sources=self.texts, own_targets=self.own_targets)

    def defines(self, *names: str) -> bool:
        return hooks.defines(self.options, *names)

    def training(self, rules: int = RULES) -> Dataset:
        return read_training(dataclasses.replace(self.options, rules=rules))

    def test(self, path: Location, schema: Schema, sample: Location | None) -> Dataset | None:
        return read_test(self.options, path, schema, sample)
