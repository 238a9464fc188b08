"""The layer as one opaque operator, which is what torch.compile records.

Launch choices depend on T. Inside an operator they are made at run time, so one compiled graph
serves every T. An operator takes no records, so their fields travel in a list for each type, beside
a string of their names: "batch.x spec.max_tokens routing.scoring=softmax".
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from metashuffle_kernels.adapters import Adapters
from metashuffle_kernels.checks import check_tensor
from metashuffle_kernels.options import Activation, Routing
from metashuffle_kernels.prepared import Buffer, prepare
from metashuffle_kernels.problem import Batch, Parameters, Spec
from metashuffle_kernels.weights import ExpertWeights

_FIELDS = {
    "spec": tuple(Spec.__dataclass_fields__),
    "routing": tuple(Routing.__dataclass_fields__),
    "activation": tuple(Activation.__dataclass_fields__),
    "batch": Batch._fields,
    "tables": ("expert_map", "correction_bias"),
    "adapters": Adapters._fields,
    **dict.fromkeys(("weights", "shared"), tuple(ExpertWeights.__dataclass_fields__)),
}


def call(spec: Spec, parameters: Parameters, batch: Batch, out: Buffer) -> torch.Tensor:
    records = [spec, spec.routing, spec.activation, batch]
    records += [parameters, parameters.adapters, parameters.weights, parameters.shared_expert]
    fields = [
        (f"{label}.{name}", item)
        for (label, names), record in zip(_FIELDS.items(), records, strict=True)
        for name in (() if record is None else names)
        for value in [getattr(record, name)]
        for item in (value if isinstance(value, (tuple, list)) else [value])
    ]
    tensors = [field for field in fields if isinstance(field[1], torch.Tensor)]
    flags = [field for field in fields if isinstance(field[1], bool)]
    counts = [f for f in fields if isinstance(f[1], int) and not isinstance(f[1], bool)]
    by_type = [tensors, flags, counts, [field for field in fields if isinstance(field[1], float)]]
    words = [name for some in by_type for name, _ in some]
    words += [f"{name}={value}" for name, value in fields if isinstance(value, str)]
    result = _moe(*[[value for _, value in some] for some in by_type], " ".join(words), spec.dtype)
    if out is None:
        return result
    check_tensor("out", out, result.shape, (result.dtype,), result.device)
    return out.copy_(result)


@torch.library.custom_op("metashuffle::moe", mutates_args=())
def _moe(
    tensors: Sequence[torch.Tensor],
    flags: Sequence[bool],
    counts: Sequence[int],
    floats: Sequence[float],
    names: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    records: dict[str, dict[str, Any]] = defaultdict(dict)
    values = iter([*tensors, *flags, *counts, *floats])
    for word in names.split():
        path, is_text, text = word.partition("=")
        record, name = path.split(".")
        value = text if is_text else next(values)
        records[record][name] = (records[record][name], value) if name in records[record] else value
    rules = Routing(**records["routing"]), dtype, Activation(**records["activation"])
    shared = ExpertWeights(**records["shared"]) if records["shared"] else None
    adapters = Adapters(**records["adapters"]) if records["adapters"] else None
    weights = ExpertWeights(**records["weights"])
    parameters = Parameters(weights, shared, **records["tables"], adapters=adapters)
    batch = Batch(**records["batch"])
    prepared = prepare(Spec(*rules, **records["spec"]), parameters, batch.router_dtype)
    return prepared.run(parameters, batch)


@_moe.register_fake
def _(tensors: Sequence[torch.Tensor], *rest: Any) -> torch.Tensor:
    *_, names, dtype = rest
    x = tensors[names.split().index("batch.x")]
    return x.new_empty(x.shape, dtype=dtype)
