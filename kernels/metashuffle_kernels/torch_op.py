"""The layer as one opaque operator, which is what torch.compile records.

Launch choices depend on T. Inside an operator they are made at run time, so one compiled graph
serves every T. An operator takes no records, so their fields travel in two lists, beside a string
of their names: "batch.x spec.max_tokens routing.scoring=softmax".
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.types import Number

from metashuffle_kernels.checks import check_tensor
from metashuffle_kernels.options import Activation, Routing
from metashuffle_kernels.prepared import Buffer, prepare
from metashuffle_kernels.problem import Batch, Parameters, Spec, fields_of
from metashuffle_kernels.weights import ExpertWeights

_LABELS = ("spec", "routing", "activation", "batch", "tables", "weights", "shared")


def call(spec: Spec, parameters: Parameters, batch: Batch, out: Buffer) -> torch.Tensor:
    records: tuple[Any, ...] = (spec, spec.routing, spec.activation, batch)
    records += (parameters, parameters.weights, parameters.shared_expert)
    fields = [
        (f"{label}.{name}", item)
        for label, record in zip(_LABELS, records, strict=True)
        if record is not None
        for name, value in fields_of(record)
        for item in (value if isinstance(value, (tuple, list)) else [value])
    ]
    tensors = [field for field in fields if isinstance(field[1], torch.Tensor)]
    numbers = [field for field in fields if isinstance(field[1], (int, float))]
    words = [f"{name}={value}" for name, value in fields if isinstance(value, str)]
    names = " ".join([name for name, _ in tensors + numbers] + words)
    result = _moe([t for _, t in tensors], [n for _, n in numbers], names, spec.dtype)
    if out is None:
        return result
    check_tensor("out", out, result.shape, (result.dtype,), result.device)
    return out.copy_(result)


@torch.library.custom_op("metashuffle::moe", mutates_args=())
def _moe(
    tensors: Sequence[torch.Tensor], numbers: Sequence[Number], names: str, dtype: torch.dtype
) -> torch.Tensor:
    records: dict[str, dict[str, Any]] = defaultdict(dict)
    values = iter([*tensors, *numbers])
    for word in names.split():
        path, is_text, text = word.partition("=")
        record, name = path.split(".")
        value = text if is_text else next(values)
        records[record][name] = (records[record][name], value) if name in records[record] else value
    rules = Routing(**records["routing"]), dtype, Activation(**records["activation"])
    shared = ExpertWeights(**records["shared"]) if records["shared"] else None
    parameters = Parameters(ExpertWeights(**records["weights"]), shared, **records["tables"])
    batch = Batch(**records["batch"])
    prepared = prepare(Spec(*rules, **records["spec"]), parameters, batch.kind.router)
    return prepared.run(parameters, batch)


@_moe.register_fake
def _(tensors: Sequence[torch.Tensor], _: Any, names: str, dtype: torch.dtype) -> torch.Tensor:
    x = tensors[names.split().index("batch.x")]
    return x.new_empty(x.shape, dtype=dtype)
