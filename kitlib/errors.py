"""The one error that users are meant to read."""


class UserError(ValueError):
    """A problem that the user can fix. The message names the file, the cause and the fix."""
