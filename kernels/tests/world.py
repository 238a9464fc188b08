"""Ranks as processes that start once and then run one function after another.

Without a GPU they use gloo. With one they use NCCL and share the card, which NCCL allows if each
seems to be on a host of its own. Either way they talk over the loopback interface.
"""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from functools import cache
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_ON_GPU = torch.cuda.is_available()
_PATIENCE = 300  # seconds


class World:
    def __init__(self, size):
        # Forking saves each rank its imports, but CUDA does not survive it.
        context = multiprocessing.get_context("spawn" if _ON_GPU else "forkserver")
        context.set_forkserver_preload(["torch._dynamo", "metashuffle_kernels", "pytest"])
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, self._folder.name, theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    @property
    def alive(self):
        return all(process.is_alive() for process in self._processes)

    def run(self, function, *args, ranks=None):
        """The result of each rank. A failure ends the world, whose other ranks may be stuck."""
        pipes = self._pipes if ranks is None else [self._pipes[rank] for rank in ranks]
        results = {}
        try:
            for pipe in pipes:
                pipe.send((function, args))
            while pending := [pipe for pipe in pipes if pipe not in results]:
                ready = wait(pending, _PATIENCE)
                assert ready, f"{function.__name__} hangs on {len(pending)} ranks"
                failure, results[ready[0]] = ready[0].recv()
                assert failure is None, f"on rank {self._pipes.index(ready[0])}:\n{failure}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in pipes]

    def kill(self, rank):
        self._processes[rank].kill()
        self._processes[rank].join()

    def close(self):
        for rank in range(len(self._processes)):
            self.kill(rank)
        self._folder.cleanup()


@cache
def groups(tp):
    """In a rank: `group` and `tp_group`, where each `tp` neighbours are a host."""
    if tp == 1:
        return dist.group.WORLD, None
    ranks = torch.arange(dist.get_world_size()).view(-1, tp)
    return tuple(dist.new_subgroups_by_enumeration(t.tolist())[0] for t in (ranks.T, ranks))


def _serve(rank, size, folder, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_HOSTID=f"rank{rank}")
    torch.set_num_threads(1)
    if _ON_GPU:
        torch.cuda.set_device(0)
    else:
        import interpreter_fixes

        interpreter_fixes.apply()
    dist.init_process_group(
        "nccl" if _ON_GPU else "gloo",
        f"file://{folder}/store",
        timedelta(seconds=_PATIENCE),
        world_size=size,
        rank=rank,
    )
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((None, function(*args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
