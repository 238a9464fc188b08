"""MetaShuffle as a MoE runner of SGLang: `--moe-runner-backend metashuffle`.

SGLang calls `register` in every process of every user who has installed us. So the kernels, and
the rest of this package, are loaded only once the backend has been selected.
"""

from metashuffle_plugin.sglang.hooks import register

__all__ = ["register"]
