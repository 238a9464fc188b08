"""Work on a second CUDA stream, beside that of the caller."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


@contextmanager
def beside(work: Callable[[], object], device: torch.device | None, urgent: bool) -> Iterator[None]:
    """Do `work` while the body runs. The caller's stream has waited for both afterwards.

    The blocks of `urgent` work do not queue behind the body's. Without a GPU, `work` goes first.
    """
    if device is None or device.type != "cuda":
        work()
        yield
        return
    main = torch.cuda.current_stream(device)
    side = _side_stream(main, urgent)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            work()
        yield
    finally:
        main.wait_stream(side)


@cache
def _side_stream(main: torch.cuda.Stream, urgent: bool) -> torch.cuda.Stream:
    """One for each caller's stream: a capture takes in the side stream, and bars it to others."""
    return torch.cuda.Stream(main.device, priority=-1 if urgent else 0)
