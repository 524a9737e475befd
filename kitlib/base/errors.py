"""The one error that users are meant to read, and how it quotes their text."""

LONGEST_QUOTE = 200


class UserError(ValueError):
    """A problem that the user can fix. The message names the file, the cause and the fix."""


def brief(value: object) -> str:
    """A cell, a name or a library's error at a length that a message can hold. Ids often differ only at their end."""
    text = str(value)
    if len(text) <= LONGEST_QUOTE:
        return text
    return f"{text[:60]}...{text[-20:]} ({len(text):,} characters)"
