"""What a provider is."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from metashuffle_kernels.problem import Call, Kind, Problem


class Provider(ABC):
    """One implementation, for one problem and one form of its parameters. It keeps no tensor."""

    name: str
    summary: str  # for the log

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._warm: set[Kind] = set()

    @classmethod
    def refusal(cls, problem: Problem) -> str | None:
        """Why this provider cannot serve the problem, or None if it can."""
        return None

    def warm_up(self, example: Call) -> None:
        if (kind := example.batch.kind) not in self._warm:
            self._build(example)
            self._warm.add(kind)

    def run(self, call: Call) -> None:
        """Write every row of `call.out`, or every counted one. It has at least one row."""
        self.warm_up(call)
        self._run(call)

    def bind(self, call: Call) -> Callable[[Call], None]:
        """`run`, or something quicker for calls whose tensors have the forms of this one's."""
        return self.run

    def workspace_bytes(self, tokens: int) -> int:
        """The scratch memory that any call of up to `tokens` tokens can take from a workspace."""
        return 0

    @abstractmethod
    def _build(self, example: Call) -> None:
        """Compile and load all that calls like `example` need, whatever their T."""

    @abstractmethod
    def _run(self, call: Call) -> None:
        """Serve a call of a kind that has been built."""
