"""Shift+Tab on any public name explains each argument, and shows an example that fits the signature."""

import ast
import inspect
import re
import textwrap

import pytest
from test_compatibility import public_items

import kitlib as kit
from kitlib.tasks.task import HOOKS

ITEMS = {name: item for name, item in public_items() if item is not kit.UserError and not inspect.ismodule(item)}
ITEMS |= {f"Task.{name}": item for name, item in vars(kit.Task).items() if name in HOOKS}
CALLABLES = [name for name, item in ITEMS.items() if callable(item)]


def signature(name):
    whole = inspect.signature(ITEMS[name])
    return whole.replace(parameters=[one for one in whole.parameters.values() if one.name != "self"])


def example(text):
    """What follows `Example:`, up to the next line that is not indented."""
    found = re.search(r"Example:(.*(?:\n+ .*)*)", text)
    assert found, "it has no `Example:`"
    return ast.parse(textwrap.dedent(found[1]).strip())


@pytest.mark.parametrize("name", ITEMS)
def test_it_says_what_it_is(name):
    assert len((ITEMS[name].__doc__ or "").split()) > 2


@pytest.mark.parametrize("name", [name for name in CALLABLES if name != "kit.Task"])  # only kitlib makes one
def test_each_argument_has_its_line(name):
    entries = re.findall(r"^ *(\w+(?:, \w+)*): \S+ \S+", inspect.getdoc(ITEMS[name]), re.MULTILINE)
    assert not signature(name).parameters.keys() - set(", ".join(entries).split(", "))


@pytest.mark.parametrize("name", CALLABLES)
def test_the_example_uses_it_as_it_can_be_used(name):
    own, wanted, uses = name.rpartition(".")[2], signature(name), 0
    for node in ast.walk(example(inspect.getdoc(ITEMS[name]))):
        match node:
            case ast.Call(ast.Attribute(owner, called), given, named) if called == own and ast.unparse(owner) != "np":
                wanted.bind(*given, **{keyword.arg: None for keyword in named})
                uses += 1
            case ast.FunctionDef(defined) if defined == own:  # a method that recipes fill in
                assert ast.unparse(node.args).startswith(", ".join(["self", *wanted.parameters]))
                uses += 1
            case ast.ClassDef(bases=[ast.Attribute(attr=base)]) if base == own:
                uses += 1
    assert uses


def test_the_settings_open_with_those_of_the_starter():
    dozen = [
        "data",
        "target",
        "group",
        "meta",
        "metric",
        "model",
        "size",
        "batch_size",
        "epochs",
        "lr",
        "folds",
        "hours",
    ]
    shown = inspect.signature(kit.Config).parameters
    assert list(shown)[:12] == dozen
    assert "pixels" in str(shown["size"])  # a tooltip begins with the signature
    assert re.findall(r"^(\w+): ", inspect.getdoc(kit.Config), re.MULTILINE)[:12] == dozen
