"""A share's round trip between hosts, in each mode: rows out, and one result back for each row."""

import torch

from metashuffle_kernels.parallel import wire
from metashuffle_kernels.parallel.grid import Grid
from metashuffle_kernels.parallel.peers import Milestone


class GraphTrip:
    """Every host gets `capacity` rows, whatever the routes are, so none can overflow."""

    positions = None

    def __init__(self, grid: Grid, capacity: int) -> None:
        self._hosts, self._capacity = grid.hosts, capacity
        self._sizes = [capacity] * grid.hosts.size
        self.arrivals = [sum(self._sizes)] * grid.local.size

    def send(self, rows: torch.Tensor) -> torch.Tensor:
        if missing := self._capacity - len(rows):
            rows = torch.cat([rows, rows.new_full((missing, rows.shape[1]), wire.PADDING)])
        return self._hosts.gather(rows, self._sizes)

    def bring_back(self, results: torch.Tensor) -> torch.Tensor:
        return self._hosts.exchange(results, self._sizes, self._sizes)


class EagerTrip:
    """A host gets the rows that it has an expert for, each once and in token order.

    The constructor starts the exchange of counts and `send` waits for it, so work that is queued
    between the two hides the sync.

    Attributes:
        positions: [hosts, share] int32, from a token to its row among those sent; -1 for none.
        arrivals: after `send`, the rows that came to each rank of this host.
    """

    def __init__(self, grid: Grid, destinations: torch.Tensor, host_tokens: int) -> None:
        """`destinations` [share, K] int64 has each route's host, or `hosts.size` if dropped."""
        hosts, local = grid.hosts, grid.local
        wanted = destinations.new_zeros((hosts.size + 1, len(destinations)), dtype=torch.bool)
        wanted = wanted.scatter_(0, destinations.T, True)[:-1]
        running = wanted.flatten().cumsum(0, dtype=torch.int32).view_as(wanted)
        self.positions = running * wanted - 1

        sent = wanted.sum(1)
        received = hosts.exchange(sent, [1] * hosts.size, [1] * hosts.size)
        own = torch.stack([received.sum(), received.new_full((), host_tokens)])
        counts = torch.cat([sent, received, local.gather(own, [2] * local.size)])
        self._counts = counts.to("cpu", non_blocking=True)
        self._counted = Milestone(counts.device)
        self._grid, self._wanted = grid, wanted

    def send(self, rows: torch.Tensor) -> torch.Tensor:
        hosts = self._grid.hosts
        self._counted.wait(self._grid.timeout)
        counts = self._counts.tolist()
        self._sent, self._received = counts[: hosts.size], counts[hosts.size : 2 * hosts.size]
        self.arrivals, tokens = counts[2 * hosts.size :: 2], counts[2 * hosts.size + 1 :: 2]
        if len(set(tokens)) > 1:
            raise ValueError(
                f"the ranks of a tp_group must pass the same tokens, but have {tokens} rows in x"
            )
        if total := sum(self._sent):
            rows = rows.index_select(0, self._wanted.nonzero_static(size=total)[:, 1])
        return hosts.exchange(rows[:total], self._sent, self._received)

    def bring_back(self, results: torch.Tensor) -> torch.Tensor:
        return self._grid.hosts.exchange(results, self._received, self._sent)
