"""What a column's name says: which class `is_cancer` asks for, and that it asks for the same thing as `cancer_prob`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_NO_AND_YES = [
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("f", "t"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("absent", "present"),
]
_NEGATIONS = {"not", "no", "non", "without", "free", "absent", "negative", "neg"}
_FILLERS = {"is", "has", "have", "with", "contains", "present", "positive", "pos", "of"}
_FILLERS |= {"p", "prob", "probs", "proba", "probability", "chance", "score", "pred", "prediction", "predicted"}


class Meaning(NamedTuple):
    words: frozenset[str]  # without "is", "prob", "not" and the like
    negated: bool


def meaning(name: str) -> Meaning:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = re.findall(r"[^\W\d_]+|\d+", spaced.casefold())
    negations = sum(word in _NEGATIONS for word in words)
    telling = {word for word in words if word not in _NEGATIONS and word not in _FILLERS}
    singular = frozenset(word.removesuffix("s") if len(word) > 3 else word for word in telling)
    return Meaning(singular, negations % 2 == 1)


def same_subject(column: str, other: str) -> bool:
    subject = meaning(column).words
    return column.casefold() == other.casefold() or (bool(subject) and subject == meaning(other).words)


def are_numbers(classes: Sequence[str]) -> bool:
    return all(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", name) for name in classes)


def yes_of(classes: Sequence[str]) -> int | None:
    """Of two classes such as no and yes, or 0 and 1, the position of the yes."""
    if are_numbers(classes):
        return int(float(classes[1]) > float(classes[0]))
    first, second = (name.casefold() for name in classes)
    if (first, second) in _NO_AND_YES:
        return 1
    return 0 if (second, first) in _NO_AND_YES else None


def named_class(column: str, classes: Sequence[str], target: str) -> int | None:
    """Of two classes of the column `target`, the position of the one whose probability `column` holds, by its name."""
    asked, yes = meaning(column), yes_of(classes)
    if yes is not None:
        opposite = same_subject(column, target) and asked.negated != meaning(target).negated
        return 1 - yes if opposite else None
    first, second = map(meaning, classes)
    asked = _unjoined(asked, first.words | second.words)
    if first.words == second.words:  # cancer and no_cancer
        if first.negated != second.negated and asked.words & first.words:
            return int(second.negated == asked.negated)
        return None
    mentioned = [bool(asked.words & (first.words - second.words)), bool(asked.words & (second.words - first.words))]
    if mentioned[0] == mentioned[1]:
        shorter = min(first, second, key=lambda one: len(one.words))
        if mentioned[0] or not shorter.words or asked.words != shorter.words:  # else cancer, beside pre-cancer
            return None
        mentioned = [shorter is first, shorter is second]
    at = mentioned.index(True)
    return at if asked.negated == (first, second)[at].negated else 1 - at


def positive_class(classes: Sequence[str], target: str, asked: Sequence[str]) -> int | None:
    """The position of the positive one of two classes. `asked` are the sample's columns after its id."""
    yes = yes_of(classes)
    if yes is not None:
        return yes
    named = {named_class(column, classes, target) for column in asked} - {None}
    if len(named) == 1:
        return named.pop()
    return named_class(target, classes, target)


def _unjoined(asked: Meaning, known: frozenset[str]) -> Meaning:
    """`iscancer` and `noncancer` as if they were two words."""
    for word in asked.words - known:
        for prefix in "is", "has", "non", "not", "no":
            if word.startswith(prefix) and word.removeprefix(prefix) in known:
                return Meaning(asked.words | {word.removeprefix(prefix)}, asked.negated != (prefix in _NEGATIONS))
    return asked
