"""What a recipe certainly never uses. Of an object that reaches code which cannot be seen, nothing is certain."""

import ast
from typing import Any

from kitlib.training.recipes.recipe import Recipe, without_replaced


class Uses:
    """Of the recipe, with what is left of the default one beneath it."""

    def __init__(self, recipe: Recipe) -> None:
        tree = ast.parse(without_replaced(recipe.defaults, recipe.text))
        tree.body += ast.parse(recipe.text).body
        self.recipe, self.nodes = recipe, list(ast.walk(tree))
        self.constants = {node.value for node in self.nodes if isinstance(node, ast.Constant)}
        self._accesses = [node for node in self.nodes if isinstance(node, ast.Attribute)]
        self.attributes = {node.attr for node in self._accesses if not self._is_kit(node.value)}
        self._parameters = {
            node.name: [argument.arg for argument in node.args.args]
            for node in self.nodes
            if isinstance(node, ast.FunctionDef)
        }

    def none_of(self, *uses: str) -> bool:
        """Each is written as "config.mixup"."""
        return not any(self._may_use(*use.split(".")) for use in uses)

    def sees_all_of(self, owner: str) -> bool:
        """Whether neither it nor the fold is passed to anything but kitlib and the recipe's own code."""
        hooks = self.recipe.fit, self.recipe.build_model, self.recipe.forward
        holders = self._names_for(owner) | self._names_for("fold")
        for call in (node for node in self.nodes if isinstance(node, ast.Call)):
            if any(_names_one_of(value, holders) for value in (*call.args, *(word.value for word in call.keywords))):
                name = getattr(call.func, "id", "")
                by_kit = isinstance(call.func, ast.Attribute) and self._is_kit(call.func.value)
                if not (by_kit or name == "print" or self._is_own(self.recipe.names.get(name))):
                    return False
        return all(map(self._is_own, hooks)) and "__dict__" not in self.attributes

    def _may_use(self, owner: str, name: str) -> bool:
        if owner == "kit":
            return name in self.recipe.names or any(node.attr == name for node in self._accesses)
        if owner == "fold":  # optimizers and schedules have a `step` too
            folds = self._names_for("fold")
            used = any(node.attr == name and _names_one_of(node.value, folds) for node in self._accesses)
        else:
            used = name in self.attributes
        return used or not self.sees_all_of(owner)

    def _names_for(self, owner: str) -> set[str]:
        """The names that may stand for it, as far as the hooks, assignments and calls pass it on."""
        passes: list[tuple[ast.AST, str]] = []
        for hook, given in ("fit", "fold"), ("build_model", "config task"), ("forward", "model batch"):
            function = getattr(getattr(self.recipe, hook), "__code__", None)
            passes += zip(map(ast.Name, given.split()), function.co_varnames if function else (), strict=False)
        for node in self.nodes:
            if isinstance(node, ast.Assign):
                targets = [part for target in node.targets for part in ast.walk(target)]
                passes += [(node.value, _last_name(part)) for part in targets if _last_name(part) not in ("", "self")]
            elif isinstance(node, ast.Call):
                passes += zip(node.args, self._parameters_of(_last_name(node.func)), strict=False)
                passes += [(word.value, word.arg) for word in node.keywords if word.arg]
        names = {owner}
        while more := {name for value, name in passes if _names_one_of(value, names)} - names:
            names |= more
        return names

    def _parameters_of(self, name: str) -> list[str]:
        called = self.recipe.names.get(name)
        if isinstance(called, type) and self._is_own(called):
            return list(called.__init__.__code__.co_varnames[1:])  # type: ignore[misc]
        return self._parameters.get(name, [])

    def _is_kit(self, node: ast.AST) -> bool:
        return getattr(self.recipe.names.get(getattr(node, "id", "")), "__name__", "") == "kitlib"

    def _is_own(self, function: Any) -> bool:
        code = getattr(function.__init__ if isinstance(function, type) else function, "__code__", None)  # type: ignore[misc]
        return code is not None and code.co_filename in self.recipe.texts


def _last_name(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _names_one_of(node: ast.AST, names: set[str]) -> bool:
    if isinstance(node, ast.Tuple | ast.List):
        return any(_names_one_of(part, names) for part in node.elts)
    return _last_name(node) in names
