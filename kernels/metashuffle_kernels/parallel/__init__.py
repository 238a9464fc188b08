"""The layer across ranks, on `torch.distributed`.

The ranks form a grid. A *host* is the ranks that hold the same tokens, which is one rank unless
there is a `tp_group`. Each of them looks after a *share* of those tokens, and exchanges it with
the ranks that have its place on the other hosts.
"""
