"""Our name in every host, the releases of the engines that we attach to, and those installed."""

from importlib import metadata
from typing import NamedTuple

NAME = "metashuffle"


def installed(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


class Engine(NamedTuple):
    name: str
    series: str

    @property
    def install_fix(self) -> str:
        pin = f"{self.name.lower()}=={self.series}.*"
        return f"install {pin}, or a MetaShuffle release made for your {self.name}"

    def refusal(self, version: str) -> str | None:
        if f"{version}.".startswith(f"{self.series}."):
            return None
        return f"{self.name} {version} is not supported; {self.install_fix}"


VLLM = Engine("vLLM", "0.35")
SGLANG = Engine("SGLang", "1.0")
