"""Reading a notebook and editing its settings cell: `config = kit.Config(...)` or `settings = dict(...)`."""

import argparse
import ast
import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kitlib.base.errors import UserError
from kitlib.base.files import write_whole
from kitlib.config import Config, changed

METADATA = "kernel-metadata.json"


class Notebook:
    def __init__(self, path: Path) -> None:
        """`path` is an .ipynb file, or a folder with Kaggle's metadata, which names one."""
        self.path = path / read_metadata(path)["code_file"] if path.is_dir() else path
        try:
            self.content = json.loads(self.path.read_bytes())
            self.cells: list[dict[str, Any]] = self.content["cells"]
            for cell in self.cells:
                cell["source"] = "".join(cell["source"])
            self.code()  # every cell has a type
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.path} cannot be read as a notebook ({error}).\nGive an .ipynb file.") from error

    def code(self) -> list[dict[str, Any]]:
        return [cell for cell in self.cells if cell["cell_type"] == "code"]

    def encode(self) -> bytes:
        return json.dumps(self.content, indent=1).encode() + b"\n"

    def write(self, path: Path) -> None:
        write_whole(path, self.encode())

    def is_own_loop(self) -> bool:
        return self._calls("Session")

    def takes(self, name: str) -> bool:
        """Whether this setting would have an effect. A loop of the user's own reads only those in its cell."""
        return self._passes_settings_on() or name in self._names()

    def is_starter(self) -> bool:
        found = self._settings_call()
        return found is not None and ast.unparse(found[1].func).endswith("Config")

    def settings(self) -> dict[str, Any]:
        """The settings cell's literal values, over the defaults. Nothing is run."""
        return {field.name: field.default for field in dataclasses.fields(Config)} | self._literals()

    def texts(self) -> list[str]:
        """The strings in its code."""
        nodes = (node for _, statement in self._statements() for node in ast.walk(statement))
        return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]

    def check(self) -> None:
        """Refuse a starter's settings that do not go together, unless some are known only when it runs."""
        if (found := self._settings_call()) and self.is_starter() and len(self._literals()) == len(found[1].keywords):
            changed(Config(), **self._literals())

    def set(self, name: str, value: Any) -> None:
        """Change one value or add it. Comments and layout stay."""
        found = self._settings_call()
        if found is None:
            raise UserError(f"{self.path} has no settings cell to set {name} in.\nAdd `config = kit.Config(...)`.")
        cell, call = found
        old = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
        if not self.takes(name):
            lacks = "has" if self.is_own_loop() else "does not train, and has"
            raise UserError(f"{self.path} {lacks} no setting {name!r}.\nIts settings are: {', '.join(self._names())}.")
        if old is None or self.is_starter() or (value is not None and name in ("tta", "device")):
            changed(Config(folds=100), **{name: value})  # a typo is better found here than on Kaggle
        elif self.is_own_loop():
            value = self._like_the_old(name, value)
        lines = cell["source"].encode().splitlines(keepends=True)  # ast counts columns in bytes

        def offset(line: Any, column: Any) -> int:
            return sum(map(len, lines[: line - 1])) + column

        if old is not None:
            start, end = offset(old.lineno, old.col_offset), offset(old.end_lineno, old.end_col_offset)
            text = repr(value)
        else:  # first among the keywords, where no comma or comment is in the way
            start = end = b"".join(lines).index(b"(", offset(call.func.end_lineno, call.func.end_col_offset)) + 1
            text = f"\n    {name}={value!r},"
        cell["source"] = (b"".join(lines)[:start] + text.encode() + b"".join(lines)[end:]).decode()

    def _like_the_old(self, name: str, value: Any) -> Any:
        """Nothing checks a plain dict when it runs, and there the text "false" would count as true."""
        old = self._literals().get(name)
        if isinstance(old, list) and isinstance(value, str):
            return [value]
        if isinstance(old, str) and type(value) is int:
            return str(value)
        if isinstance(value, str) and isinstance(old, (int, float)):
            raise UserError(f"{name}={value!r} is text, but {self.path} has {name}={old!r}.\nGive a value like that.")
        return value

    def _calls(self, functions: str) -> bool:
        return any(re.search(rf"\bkit(lib)?\.({functions})\(", cell["source"]) for cell in self.code())

    def _passes_settings_on(self) -> bool:
        return self.is_starter() or self._calls("train|resume")

    def _names(self) -> list[str]:
        found = self._settings_call()
        return [str(keyword.arg) for keyword in found[1].keywords] if found else []

    def _literals(self) -> dict[str, Any]:
        values, found = {}, self._settings_call()
        for keyword in found[1].keywords if found else []:
            with contextlib.suppress(ValueError):
                values[str(keyword.arg)] = ast.literal_eval(keyword.value)
        return values

    def _statements(self) -> Iterator[tuple[dict[str, Any], ast.stmt]]:
        """Each with its cell. Magics are passed over, and so are cells that are not Python."""
        for cell in self.code():
            with contextlib.suppress(SyntaxError):
                for statement in ast.parse(re.sub(r"(?m)^[%!]", "#", cell["source"])).body:
                    yield cell, statement

    def _settings_call(self) -> tuple[dict[str, Any], ast.Call] | None:
        for cell, statement in self._statements():
            match statement:
                case ast.Assign([ast.Name("config" | "settings")], ast.Call(args=[]) as call):
                    if ast.unparse(call.func).rpartition(".")[2] in ("Config", "dict"):
                        return cell, call
        return None


def read_metadata(folder: Path) -> dict[str, Any]:
    try:
        metadata = json.loads((folder / METADATA).read_bytes())
        return {**metadata, "id": str(metadata["id"]), "code_file": str(metadata["code_file"])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        fix = "Give one notebook's folder, as `kitlib bundle` writes it."
        raise UserError(f"{folder / METADATA} is missing or damaged ({error}).\n{fix}") from error


def add_set_argument(parser: argparse.ArgumentParser) -> None:
    text = "change a value in the settings cell; may be repeated"
    parser.add_argument("--set", type=_assignment, action="append", default=[], metavar="NAME=VALUE", help=text)


def at_least(low: int, kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:  # argparse puts this name in its message
        if not low <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a number from {low}")
        return kind(text)

    return number


def _assignment(text: str) -> tuple[str, Any]:
    """A value is a Python literal or else text. It never becomes code."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as epochs=20")
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return name.replace("-", "_"), ast.literal_eval(value)
    return name.replace("-", "_"), value
