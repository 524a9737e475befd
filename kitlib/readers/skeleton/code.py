"""Python text with the user's names in it. Each name goes through `literal`, so no file can add code of its own."""

import keyword
import re
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from kitlib.readers.finding import layout, tree


class Field(str):
    """An expression inside an f-string."""


@dataclass
class Method:
    lines: list[str] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)

    def cell(self, column: str) -> Field:
        """The row's cell. Before Python 3.12 an f-string cannot hold row["Some name"], so that gets a variable."""
        plain = column.isascii() and column.isidentifier() and not keyword.iskeyword(column)
        if plain and not column.startswith("_") and not hasattr(pd.Series, column):
            return Field(f"row.{column}")
        name = "_".join([*re.findall(r"[a-z][a-z0-9]*", column.lower())[:3], "cell"])
        line = f"= row[{literal(column)}]"
        while any(other.startswith(f"{name} =") and other != f"{name} {line}" for other in self.lines):
            name += "_"
        if f"{name} {line}" not in self.lines:
            self.lines.append(f"{name} {line}")
        return Field(name)

    def by_split(self, root: Path, top: str) -> list[str]:
        """The pieces of a top folder's or file's name, for either split."""
        before, train, after = top.partition("train")
        if train and tree.exists(root / f"{before}test{after}"):
            return [before, Field("split"), after]
        tests = [path.name for path in layout.children(root, layout.GLANCE) if layout.split_of(path.name) == "test"]
        if layout.split_of(top) != "train" or not tests or not tree.is_folder(root / top):
            return [top]
        self.lines.append(f'top = {literal(top)} if split == "train" else {literal(tests[0])}')
        return [Field("top")]


def literal(text: str) -> str:
    return repr(text) if '"' in text else f'"{repr(text)[1:-1]}"'


def template(*pieces: str) -> str:
    """A string literal, or an f-string if any piece is a Field."""
    pieces = tuple(filter(None, pieces))
    if not any(isinstance(piece, Field) for piece in pieces):
        return literal("".join(pieces))
    if len(pieces) == 1 and ":" not in pieces[0]:
        return pieces[0]
    spelled = (
        f"{{{piece}}}" if isinstance(piece, Field) else re.sub(r"[{}]", r"\g<0>\g<0>", piece) for piece in pieces
    )
    return "f" + literal("".join(spelled))
