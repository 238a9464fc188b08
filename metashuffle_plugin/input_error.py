"""The error that the command line reports in one line."""


class InputError(ValueError):
    """Bad input. The message is one line, with the cause and the fix."""
