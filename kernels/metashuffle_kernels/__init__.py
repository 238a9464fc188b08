"""The MetaShuffling mixture-of-experts layer.

Shapes use these letters: T tokens, E experts, K top-k, D hidden size, F expert width on this rank.
A *route* is one (token, slot) pair, so a batch has T·K of them.
"""

from metashuffle_kernels import ops
from metashuffle_kernels.adapters import Adapters
from metashuffle_kernels.functional import experts, moe
from metashuffle_kernels.layer import MoELayer
from metashuffle_kernels.options import Activation, Routing
from metashuffle_kernels.parallel.layer import ExpertParallelLayer
from metashuffle_kernels.weights import ExpertWeights

__all__ = [
    "Activation",
    "Adapters",
    "ExpertParallelLayer",
    "ExpertWeights",
    "MoELayer",
    "Routing",
    "experts",
    "moe",
    "ops",
]
