"""Parts of a recipe's text, for comparing recipes without running them."""

import ast
from collections.abc import Collection

from kitlib.training.recipes.recipe import _bare as bare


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

    add(ast.parse("\n".join(bare(text))).body, "")
    return found


def without_methods(text: str, names: Collection[str]) -> str:
    """Without these methods of a kit.Competition or a kit.Task, and without the imports that only they use."""
    kept: list[ast.stmt] = []
    for statement in ast.parse("\n".join(bare(text))).body:
        if isinstance(statement, ast.ClassDef) and _is_hook(statement):
            statement.body = [part for part in statement.body if getattr(part, "name", None) not in names]
            kept += [statement] if statement.body else []
        else:
            kept.append(statement)
    used = {node.id for statement in kept for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return "\n".join(ast.unparse(statement) for statement in kept if not _is_idle_import(statement, used))


def _is_hook(kind: ast.ClassDef) -> bool:
    return any(ast.unparse(base).rpartition(".")[2] in ("Competition", "Task") for base in kind.bases)


def _is_idle_import(statement: ast.stmt, used: set[str]) -> bool:
    if not isinstance(statement, (ast.Import, ast.ImportFrom)):
        return False
    return not {(alias.asname or alias.name).partition(".")[0] for alias in statement.names} & {*used, "*"}
