"""Images that cannot be read: the error, how many may be passed over, and how they are listed."""

import contextlib
from collections.abc import Iterator, Sequence

from kitlib.base.errors import UserError

OFFER = 'Or set missing="skip" to train without what cannot be read.'
LIMIT = "10 images or 1% of them, whichever is more, and never more than half"
MOST_LISTED = 50


class Unreadable(UserError):
    """An image or its mask is empty, cut off or not what it should be. What is cached so far stays of use."""


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Around fetching and decoding, and never around the user's own code: a fault in that is not the file's."""
    try:
        yield
    except UserError as error:
        if isinstance(error.__context__, MemoryError):  # nor is this
            raise
        raise Unreadable(str(error)) from error.__cause__


def most_passed_over(count: int) -> int:
    """More than this is no stray file, but a broken download or a format that nothing here decodes."""
    return min(max(10, count // 100), count // 2)


def cause(error: UserError) -> str:
    return str(error).partition("\n")[0]


def listing(errors: Sequence[UserError], seen: int, count: int) -> str:
    """The errors of `seen` images out of `count`, with each fix once."""
    if len(errors) == 1 and seen == count:
        return str(errors[0])
    causes, _, fixes = zip(*(str(error).partition("\n") for error in errors), strict=True)
    among = f"{count:,} images" if seen == count else f"the {seen:,} images tried so far"
    listed = 3 if len(errors) == seen else MOST_LISTED  # where all fail, the fault is not in single files
    more = [f"... and {len(causes) - listed:,} more."] if len(causes) > listed else []
    head = f"{len(errors):,} of {among} cannot be used:"
    return "\n".join([head, *causes[:listed], *more, *list(dict.fromkeys(fixes))[:3]])


def refusal(errors: Sequence[UserError], seen: int, count: int, missing: str | None) -> UserError:
    """The error for training images. It offers to skip them only where that would help."""
    text = listing(errors, seen, count)
    if not all(isinstance(error, Unreadable) for error in errors):
        return UserError(text)
    if missing is None:
        return Unreadable(text)
    if len(errors) > most_passed_over(count) or len(errors) == seen > 1:
        return Unreadable(f'{text}\nThese are too many for missing="skip", which leaves out up to {LIMIT}.')
    return Unreadable(f"{text}\n{OFFER}" if missing == "error" else text)
