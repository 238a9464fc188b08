"""How a checkpoint stores its experts, whichever tool wrote it."""

from dataclasses import dataclass

from metashuffle_plugin.hosts.table import FP8, Scheme

_TITLES = {("FP4", "e8m0"): "MXFP4", ("FP4", "e4m3"): "NVFP4", ("FP8", "e8m0"): "MXFP8"}


@dataclass(frozen=True)
class Quantization:
    """`method` names the engines' loader. `block` is the rows and columns that share a scale."""

    method: str
    scheme: Scheme
    block: tuple[int, int] | None = None
    per_channel: bool = False
    static_activations: bool = False
    mixed: bool = False  # Whether the checkpoint declares itself as of mixed precision.

    @property
    def dtype(self) -> str:
        return str(self.scheme.weights)

    @property
    def description(self) -> str:
        scheme = self.scheme
        if scheme == FP8:
            unit = "block" if self.block else "channel" if self.per_channel else "tensor"
            return f"FP8 per {unit}"
        number = _title(self.dtype)
        extras = {
            "zero points": not scheme.symmetric,
            "act-order": scheme.act_order,
            f"{_title(str(scheme.activations))} activations": (
                scheme.activations and scheme.scales == "float"
            ),
        }
        title = _TITLES.get((number, scheme.scales), number)
        having = " and ".join(extra for extra, present in extras.items() if present)
        return f"{title} with {having}" if having else title


def _title(number: str) -> str:
    return number.replace("float", "fp").upper()
