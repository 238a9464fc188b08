"""Compile the expert-parallel layer's own launches for one architecture, and print their names.

python compile_parallel.py 90
"""

import sys

import torch
from offline_compile import compile_for

import metashuffle_kernels as ms
from metashuffle_kernels.parallel import launches
from metashuffle_kernels.problem import Batch
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.rows import regroup


def steps():
    x, positions = torch.zeros(8, 5120, dtype=torch.bfloat16), torch.zeros(4, 2, dtype=torch.int32)
    launches.route(Batch(x, x[:, :128]), ms.Routing(1, "sigmoid"), 128, None)
    given = Batch(x[:4], None, positions.long(), positions.float(), None, x[:4, 0] > 0)
    launches.route(given, ms.Routing(2), 256, None)
    launches.quantize(x, None)
    launches.quantize(x, torch.ones(1))
    launches.add_up(x, positions, 4, x[:2], x[:2])
    launches.add_up(x, None, 4, None, x[:2])


def regrouping():
    rows = torch.zeros(8, 10240, dtype=torch.uint8)
    for ranks, experts, kept, dtype in [
        (1, 1, range(1), torch.int64),
        (64, 256, range(4, 24), torch.int32),
    ]:
        counts = torch.zeros(ranks, experts, dtype=dtype)
        segments = regroup.Segments(*torch.zeros(2, ranks * len(kept), dtype=torch.int64))
        yield regroup.lay_out(counts, kept, 0, segments, counts[0])
        yield regroup.move(rows, segments, rows, ranks == 1)


def main(architecture):
    collected = list(regrouping())
    launch.run = collected.extend  # there is no GPU to run them on
    steps()
    for each in collected:
        print(compile_for(architecture, each).name)


if __name__ == "__main__":
    main(int(sys.argv[1]))
