"""The errors that users are meant to read, and how they quote their text."""

LONGEST_QUOTE = 200


class UserError(ValueError):
    """A problem that the user can fix. The message names the file, the cause and the fix."""


class Failed(RuntimeError):
    """A child process raised, was killed or hung."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows. The traceback that matters is the child's, and the text holds it."""
        return str(self).splitlines()


def brief(value: object) -> str:
    """A cell, a name or a library's error at a length that a message can hold. Ids often differ only at their end."""
    text = str(value)
    if len(text) <= LONGEST_QUOTE:
        return text
    return f"{text[:60]}...{text[-20:]} ({len(text):,} characters)"
