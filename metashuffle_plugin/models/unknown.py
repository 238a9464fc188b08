"""What a valid config can leave `check` unable to judge."""

from metashuffle_plugin.input_error import InputError


class UnknownError(InputError):
    """The config says something that we cannot read. The message names it, and no fix."""


class DenseError(InputError):
    """The model has no routed experts."""
