"""Spread a layer over several ranks, and compare its output with that of the whole layer.

    torchrun --nproc-per-node 4 examples/expert_parallel.py --mode graph --tp 2

With a GPU for each rank it uses NCCL, and in graph mode a CUDA graph. `--cpu` uses gloo.
"""

import argparse
import os

import torch
import torch.distributed as dist

import metashuffle_kernels as ms

EXPERTS, HIDDEN, WIDTH, MAX_TOKENS = 16, 512, 256, 64
ROUTING = ms.Routing(4, renormalize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run an expert-parallel layer under torchrun.")
    parser.add_argument("--mode", choices=["eager", "graph"], default="eager")
    parser.add_argument("--tp", type=int, default=1, help="ranks that hold the same tokens")
    parser.add_argument("--cpu", action="store_true", help="use CPU tensors and gloo")
    args = parser.parse_args()
    ranks, tp = int(os.environ["WORLD_SIZE"]), args.tp
    if tp < 1 or ranks % tp or WIDTH % tp or EXPERTS % (ranks // tp):
        parser.error(
            f"--tp must divide the ranks and {WIDTH}, and ranks / tp must divide {EXPERTS}"
        )
    device = torch.device("cpu" if args.cpu else f"cuda:{os.environ['LOCAL_RANK']}")
    if not args.cpu:
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            parser.error("each rank needs a GPU of its own; start fewer, or pass --cpu")
        torch.cuda.set_device(device)

    dist.init_process_group("gloo" if args.cpu else "nccl")
    compare(args.mode, tp, device)  # its graph must be gone before the groups are
    dist.destroy_process_group()


def compare(mode: str, tp: int, device: torch.device) -> None:
    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    grid = torch.arange(dist.get_world_size()).view(-1, tp)  # a row for each host
    group, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
    tp_group, _ = dist.new_subgroups_by_enumeration(grid.tolist())
    host, place = divmod(dist.get_rank(), tp)

    # A host keeps a run of the experts, and each of its ranks a slice of their width.
    torch.manual_seed(0)
    w13 = randn(EXPERTS, 2, WIDTH, HIDDEN) * HIDDEN**-0.5
    w2 = randn(EXPERTS, HIDDEN, WIDTH) * WIDTH**-0.5
    own = ms.ExpertWeights(
        w13.chunk(len(grid))[host].chunk(tp, dim=2)[place].flatten(1, 2).contiguous(),
        w2.chunk(len(grid))[host].chunk(tp, dim=2)[place].contiguous(),
    )
    layer = ms.ExpertParallelLayer(
        own, ROUTING, group, tp_group=tp_group, mode=mode, max_tokens=MAX_TOKENS
    )

    torch.manual_seed(1 + host)
    tokens = MAX_TOKENS // (1 + host)
    x, logits = randn(tokens, HIDDEN), randn(tokens, EXPERTS)
    y = layer(x, logits)
    if mode == "graph" and x.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = layer(x, logits)
        logits.copy_(randn(tokens, EXPERTS))
        graph.replay()
    layer.synchronize()

    whole = ms.MoELayer(ms.ExpertWeights(w13.flatten(1, 2), w2), ROUTING, max_tokens=MAX_TOKENS)
    want = whole(x, logits).float()
    error = ((y - want).norm(dim=1) / want.norm(dim=1)).max().item()
    print(f"rank {dist.get_rank()}: {tokens} tokens, worst relative error of a row {error:.4f}")


if __name__ == "__main__":
    main()
