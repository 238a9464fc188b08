"""Compile the expert-parallel layer's own launches for one architecture, and print their names.

python compile_parallel.py 90
"""

import sys

import torch
from offline_compile import compile_for

import metashuffle_kernels as ms
from metashuffle_kernels.parallel import launches
from metashuffle_kernels.stages import launch, regroup


def steps():
    x, positions = torch.zeros(8, 5120, dtype=torch.bfloat16), torch.zeros(4, 2, dtype=torch.int32)
    launches.route(ms.Routing(1, "sigmoid"), 128, {"logits": x[:, :128]}, None)
    given = {"ids": positions.long(), "weights": positions.float()}
    launches.route(ms.Routing(2), 256, given, torch.zeros(4, dtype=torch.bool))
    launches.quantize(x, None)
    launches.quantize(x, torch.ones(1))
    launches.add_up(x, positions, 4, x[:2], 2, x.dtype)
    launches.add_up(x, None, 4, None, 2, x.dtype)


def regrouping(chained):
    rows = torch.zeros(8, 10240, dtype=torch.uint8)
    for ranks, experts, kept, dtype in [
        (1, 1, range(1), torch.int64),
        (64, 256, range(4, 24), torch.int32),
    ]:
        counts = torch.zeros(ranks, experts, dtype=dtype)
        segments = regroup.Segments(*torch.zeros(2, ranks * len(kept), dtype=torch.int64))
        yield regroup.lay_out(counts, kept, 0, segments, counts[0], chained)
        yield regroup.move(rows, segments, rows, ranks == 1, chained)


def main(architecture):
    collected = list(regrouping(architecture == 90))
    launch.run = collected.extend  # there is no GPU to run them on
    steps()
    for each in collected:
        print(compile_for(architecture, each).name)


if __name__ == "__main__":
    main(int(sys.argv[1]))
