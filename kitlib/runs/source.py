"""Comparing recipes as syntax trees, without running them. Comments, docstrings and layout do not count."""

import ast
import difflib

from kitlib.base.errors import UserError
from kitlib.base.tracebacks import RECIPE


def parse(text: str) -> ast.Module:
    try:
        return ast.parse(text, RECIPE)
    except SyntaxError as error:
        raise not_python(error, text) from None


def not_python(error: SyntaxError, text: str) -> UserError:
    line = quoted_line(text, error.lineno)
    return UserError(f"The recipe's line {error.lineno} is not plain Python ({error.msg}):{line}")


def quoted_line(text: str, number: int | None) -> str:
    return "".join(f"\n    {line.strip()}" for at, line in enumerate(text.split("\n"), 1) if at == number)


def normalised(text: str) -> ast.Module:
    """The syntax tree without docstrings."""
    tree = parse(text)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, ast.FunctionDef, ast.ClassDef)) and ast.get_docstring(node):
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def name_set_by(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
            return name
    return None


def difference(old: str, new: str) -> str:
    """What differs between two recipes; empty if nothing does."""
    before, after = (ast.unparse(normalised(text)).splitlines() for text in (old, new))
    return "\n".join(difflib.unified_diff(before, after, "the run's recipe", "this recipe", n=1, lineterm=""))


def additions(usual: str, text: str) -> list[str]:
    """Each statement of `text` that `usual` does not have. Of an edited function, the lines that differ."""
    known = {name_set_by(statement): ast.unparse(statement) for statement in parse(usual).body}
    parts = []
    for statement in parse(text).body:
        code = ast.unparse(statement)
        if code in known.values():
            continue
        if isinstance(statement, ast.FunctionDef) and statement.name in known:
            lines = difflib.unified_diff(known[statement.name].splitlines(), code.splitlines(), n=1, lineterm="")
            edits = "\n".join([f"In {statement.name}:", *list(lines)[3:]])
            code = min(code, edits, key=len)
        parts.append(code)
    return parts


def definitions(text: str) -> dict[str, str]:
    """The code of each name that the text sets, a class method by method. Other statements are under "other"."""
    found: dict[str, str] = {}

    def add(statements: list[ast.stmt], prefix: str) -> None:
        for statement in statements:
            match statement:
                case ast.Import() | ast.ImportFrom():
                    pass
                case ast.ClassDef(name):
                    found[prefix + name] = f"class {name}({', '.join(map(ast.unparse, statement.bases))})"
                    add(statement.body, f"{prefix}{name}.")
                case ast.FunctionDef(name):
                    found[prefix + name] = ast.unparse(statement)
                case ast.Assign([ast.Name(name)], value):
                    found[prefix + name] = ast.unparse(value)
                case _:
                    found[f"{prefix}other"] = f"{found.get(f'{prefix}other', '')}\n{ast.unparse(statement)}".lstrip()

    add(normalised(text).body, "")
    return found
