"""The files that a run writes. Each replaces only an earlier one of its kind."""

import contextlib
import os
import secrets
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from metashuffle_plugin.bench.results import Results
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.json_file import MAX_BYTES

# In the metadata of every plot.
PLOT_MARK = "Drawn by metashuffle bench"


@dataclass(frozen=True)
class Output:
    """A file to write. `is_ours` tells whether the one at `path` holds the same `kind` of thing."""

    path: Path
    kind: str
    is_ours: Callable[[Path], bool]

    @property
    def target(self) -> Path:
        """Where the path leads, through any links."""
        return Path(os.path.realpath(self.path))

    def check(self) -> None:
        """Fail before the run, and not after it. Nothing is left on the disk."""
        with self._writing():
            self._replaced()
            folder = next(parent for parent in self.target.parents if parent.exists())
            tempfile.TemporaryFile(dir=folder).close()

    def write(self, content: bytes) -> None:
        """Replace the file in one step, so that a run that is killed leaves a whole one."""
        draft = self.target.with_name(f".{secrets.token_hex(8)}.part")
        with self._writing():
            earlier = self._replaced()
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("xb") as file:
                    if earlier is not None:
                        with contextlib.suppress(OSError):  # Only root can give a file away.
                            os.chown(draft, earlier.st_uid, earlier.st_gid)
                        draft.chmod(stat.S_IMODE(earlier.st_mode))
                    file.write(content)
                draft.replace(self.target)
            finally:
                draft.unlink(missing_ok=True)

    def _replaced(self) -> os.stat_result | None:
        """The file that a write would replace, if there is one. Raises unless it may."""
        try:
            earlier = self.path.stat()
        except FileNotFoundError:
            return None
        if not stat.S_ISREG(earlier.st_mode):
            raise self._refusal("it is not a regular file")
        if not os.access(self.path, os.R_OK | os.W_OK):
            raise self._refusal("its permissions forbid it")
        if earlier.st_size and (earlier.st_size > MAX_BYTES or not self.is_ours(self.path)):
            raise self._refusal(f"it holds something other than {self.kind}")
        return earlier

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._refusal(error.strerror) from None

    def _refusal(self, cause: str | None) -> InputError:
        return InputError(f"cannot write {self.path}: {cause}; pick another path")


def for_results(path: Path) -> Output:
    return Output(path, "our results", _holds_results)


def for_plot(path: Path) -> Output:
    return Output(path, "a plot of ours", _holds_plot)


def _holds_plot(path: Path) -> bool:
    """The first release left no mark, so its plots are known by the results beside them."""
    content, beside = path.read_bytes(), path.with_suffix(".json")
    return PLOT_MARK.encode() in content or (b"Matplotlib" in content and _holds_results(beside))


def _holds_results(path: Path) -> bool:
    try:
        Results.load(path)
    except InputError:
        return False
    return True
