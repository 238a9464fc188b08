"""MetaShuffle as a MoE backend of vLLM: `vllm serve MODEL --moe-backend metashuffle`.

vLLM calls `register` in every process of every user who has installed us. So it imports neither
torch nor vLLM, and the rest of this package is loaded only once the backend has been selected.
"""

from metashuffle_plugin.vllm.hooks import register

__all__ = ["register"]
