"""The grid of ranks, and their agreement at set-up on settings and on who holds which expert."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch.distributed as dist

from metashuffle_kernels.parallel.peers import Peers


class Grid(NamedTuple):
    hosts: Peers  # one rank of each host
    local: Peers  # the ranks of this host
    timeout: float

    def shares(self, tokens: int) -> list[int]:
        """How many of this host's tokens each of its ranks looks after. The first has the most."""
        each, extra = divmod(tokens, self.local.size)
        return [each + (index < extra) for index in range(self.local.size)]

    def own_share(self, tokens: int) -> slice:
        shares, index = self.shares(tokens), self.local.index
        return slice(sum(shares[:index]), sum(shares[: index + 1]))


class _Report(NamedTuple):
    rank: int
    place: tuple[int, int]  # in `hosts` and in `local`
    error: str | None
    settings: dict[str, object]
    held: list[int]


@contextmanager
def errors_shared(grid: Grid) -> Iterator[None]:
    """If the body fails, join the others' `agree` only to end it, so that none is left waiting."""
    try:
        yield
    except Exception as error:
        _gather(grid, f"{type(error).__name__}: {error}", {}, [])
        raise


def agree(grid: Grid, settings: dict[str, object], held: list[int], experts: int) -> list[int]:
    """The host of each expert, given the ids that this rank holds. An error comes on all ranks."""
    sizes = {"the size of group": grid.hosts.size, "the size of tp_group": grid.local.size}
    reports = _gather(grid, None, sizes | settings, held)
    for report in reports:
        if report.error is not None:
            raise ValueError(f"set-up failed on rank {report.rank} with {report.error}")
    _check_settings(reports)
    _check_grid(grid, reports)
    holders: list[list[_Report]] = [[] for _ in range(experts)]
    for report in reports:
        for expert in report.held:
            holders[expert].append(report)
    return [_host_of(grid, expert, ranks) for expert, ranks in enumerate(holders)]


def _gather(
    grid: Grid, error: str | None, settings: dict[str, object], held: list[int]
) -> list[_Report]:
    own = _Report(dist.get_rank(), (grid.hosts.index, grid.local.index), error, settings, held)
    columns = grid.local.gather_objects(grid.hosts.gather_objects(own))
    return [report for column in columns for report in column]


def _check_settings(reports: list[_Report]) -> None:
    first = reports[0]
    for report in reports:
        for name, value in first.settings.items():
            if report.settings[name] != value:
                raise ValueError(
                    f"{name} must be the same on all ranks, but rank {first.rank} has {value} "
                    f"and rank {report.rank} has {report.settings[name]}"
                )


def _check_grid(grid: Grid, reports: list[_Report]) -> None:
    """Each rank must be where its two groups cross, and a host must be one row throughout."""
    places = [(host, index) for index in range(grid.local.size) for host in range(grid.hosts.size)]
    rows = grid.hosts.gather_objects(grid.local.gather_objects(dist.get_rank()))
    crossed = all(report.rank == rows[report.place[0]][report.place[1]] for report in reports)
    if not crossed or [report.place for report in reports] != places:
        raise ValueError(
            "group and tp_group must cross like the columns and rows of a grid, with one rank of "
            f"each tp_group in a group; the members of this rank's group have the tp_groups {rows}"
        )


def _host_of(grid: Grid, expert: int, holders: list[_Report]) -> int:
    hosts = {report.place[0] for report in holders}
    if len(hosts) != 1 or len(holders) not in (1, grid.local.size):
        raise ValueError(
            f"expert_map must put each expert on one rank, or on all ranks of one tp_group; "
            f"expert {expert} is on the ranks {sorted(report.rank for report in holders)}"
        )
    return hosts.pop()
