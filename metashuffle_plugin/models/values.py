"""Take a value of the expected type from a config."""

from typing import Any

from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.models.unknown import UnknownError

_MAX_SIZE = 2**31


def as_object(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object; correct the file")
    return value


def as_names(value: object, name: str) -> list[str]:
    if not isinstance(value := value or [], list) or not all(isinstance(v, str) for v in value):
        raise InputError(f"{name} must be a list of strings; correct the file")
    return value


def as_size(value: object, name: str) -> int:
    if type(value) is not int or not 0 < value < _MAX_SIZE:
        cause = f"{name} must be a positive integer below {_MAX_SIZE:,}, got {value!r}"
        raise InputError(f"{cause}; correct the file")
    return value


def as_block(value: object) -> tuple[int, int]:
    match value:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise InputError(f"its FP8 block must be two integers above 0, not {value!r}; correct the file")


def check_keys(fields: dict[str, Any], name: str, known: str) -> None:
    """A key that is null, false or empty asks for nothing."""
    if unknown := [key for key in fields if fields[key] and key not in known.split()]:
        raise UnknownError(f"its {name} has {', '.join(unknown)}, which we do not know")
