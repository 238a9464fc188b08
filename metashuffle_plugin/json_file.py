"""Read a JSON file that the user names."""

import json
from pathlib import Path

from metashuffle_plugin.input_error import InputError

MAX_BYTES = 64 * 2**20


def read_json(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB; check that it is the JSON file")
    try:
        return json.loads(content)  # From bytes, so that a byte-order mark is skipped.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); correct or fetch it again") from None
