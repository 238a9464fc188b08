"""The engine, and those of its options that bear on the experts."""

from typing import NamedTuple

from metashuffle_plugin.hosts.engines import SGLANG, Engine


class Deployment(NamedTuple):
    """Of `tp` ranks, `ep` hold different experts. `all2all` is None for the engine's default."""

    engine: Engine
    tp: int = 1
    ep: int = 1
    all2all: str | None = None
    lora: bool = False

    def resolved(self) -> "Deployment":
        """Under DeepEP, SGLang gives every rank experts of its own, whatever --ep-size says."""
        ranks = max(self.tp, self.ep)
        spans = (self.engine, self.all2all) == (SGLANG, "deepep")
        return self._replace(tp=ranks, ep=ranks) if spans else self

    @property
    def options(self) -> str:
        """As `metashuffle check` takes them."""
        options = [f"--engine {self.engine.name.lower()} --tp {self.tp}"]
        options += [f"--ep {self.ep}"] if self.ep > 1 else []
        options += [f"--all2all {self.all2all}"] if self.all2all else []
        return " ".join(options + ["--lora"] * self.lora)
