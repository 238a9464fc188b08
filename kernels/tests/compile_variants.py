"""Compile a covering set of kernel variants for one architecture, and print them as JSON lines.

python compile_variants.py 90
"""

import json
import re
import sys

import torch
from cases import LLAMA4, dtype_of, random_adapters, random_in
from offline_compile import compile_for

import metashuffle_kernels as ms
from metashuffle_kernels import paths, tuning
from metashuffle_kernels.binding.arguments import parameters_of
from metashuffle_kernels.paths import batched
from metashuffle_kernels.prepared import as_batched
from metashuffle_kernels.problem import (
    Call,
    Parameters,
    Spec,
    batched_example,
    describe,
    example_call,
)
from metashuffle_kernels.stages.launch import check_chain
from metashuffle_kernels.tuning.target import Target

DEEPSEEK = ms.Routing(8, "sigmoid", True, groups=8, top_groups=4, scaling_factor=2.5)
RELU2, GEGLU = ms.Activation("relu2"), ms.Activation("gelu", 7.0)
TOP22, SITU = ms.Routing(22, "sqrtsoftplus", True), ms.Activation("situ", gate_cap=4, up_cap=25)

# Precision, routing, the router's dtype, experts, width, and options.
LAYERS = [
    ("nvfp4", ms.Routing(2), torch.int32, 8, 96, {"biased": True, "batched": True, "rank": 8}),
    ("bf16", LLAMA4, torch.bfloat16, 16, 256, {}),
    ("fp16", ms.Routing(3), torch.float32, 60, 72, {"activation": GEGLU, "rank": 128}),
    ("fp8-channel", LLAMA4, torch.int64, 16, 256, {}),
    ("fp8-block", ms.Routing(8, renormalize=True), torch.bfloat16, 128, 256, {"batched": True}),
    ("fp8-block", DEEPSEEK, torch.float32, 160, 384, {"activation": RELU2, "biased": True}),
    ("fp8-block64", ms.Routing(2), torch.int32, 8, 192, {"rank": 64}),
    ("fp8-channel", LLAMA4, torch.int32, 8, 256, {"dtype": torch.float32}),
    ("fp8-static", ms.Routing(2), torch.int32, 8, 256, {"precise": True}),
    ("bf16", ms.Routing(2), torch.int32, 2, 2048, {}),
    ("fp8-tensor", ms.Routing(2), torch.int32, 288, 128, {}),
    ("fp8-block32", ms.Routing(2), torch.int32, 8, 160, {}),
    ("bf16", TOP22, torch.float32, 64, 128, {"activation": SITU, "biased": True}),
    (
        "int4-128z",
        ms.Routing(2),
        torch.int32,
        8,
        384,
        {"activation": RELU2, "fp8": True, "rank": 8},
    ),
    ("mxfp4", ms.Routing(2), torch.int32, 8, 128, {"hidden": 256, "tokens": [768]}),  # one span
]
TOKENS = (1, 24, 32768)


def launches(architecture, precision, routing, router_dtype, experts, width, options):
    """Each launch for one token, with the same one for many."""
    activation, biased = options.get("activation", ms.Activation()), "biased" in options
    hidden = options.get("hidden", 2048)
    weights = random_in(precision, experts, hidden, width, gated=activation.gated, biased=biased)
    dtype = options.get("dtype", dtype_of(precision))
    parameters = Parameters(weights, correction_bias=torch.zeros(experts) if biased else None)
    if "rank" in options:
        adapters = random_adapters(2, experts, options["rank"], hidden, width, dtype)
        parameters = parameters._replace(adapters=ms.Adapters(*adapters[: 4 + 2 * weights.gated]))
    spec = Spec(routing, dtype, activation, "precise" in options, fp8_activations="fp8" in options)
    problem = describe(spec, parameters)
    call = example_call(problem, parameters, router_dtype)
    calls = (call, call.rows(torch.zeros(48, dtype=torch.int64)))
    target = Target(90 if architecture == 90 else 0, 132)
    for tokens in options.get("tokens", TOKENS):
        choice = tuning.choose(problem, target, tokens)
        choice = tuning.with_adapters(choice, problem, tokens) if "rank" in options else choice
        passes = [paths.forward(problem, choice, each) for each in calls]
        check_chain(passes[0])
        yield from zip(*passes, strict=True)
    if "batched" in options:
        yield from batched_launches(target, spec, parameters._replace(adapters=None))


def batched_launches(target, spec, parameters):
    problem = describe(as_batched(spec, "triton"), parameters)
    for x_scales in (0, 16) if problem.quantizes else (0,):
        short = batched_example(problem, parameters, x_scales)
        long = short.batch._replace(x=short.batch.x.repeat(1, 48, 1))
        if x_scales:
            long = long._replace(x_scale=long.x_scale.repeat(1, 48, 1))
        calls = (short, Call(parameters, long, short.out.repeat(1, 48, 1)))
        card = target._replace(slow_memory=bool(x_scales))  # to compile both kinds of pair
        choice = tuning.choose_batched(problem, card, x_group=long.x_group)
        passes = [batched.forward(problem, choice, each) for each in calls]
        check_chain(passes[0])
        yield from zip(*passes, strict=True)


def declared_sizes(ptx):
    """Of a kernel's parameters, in bytes."""
    entry = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
    found = re.findall(r"\.[ub](\d+) [^,\[]*(?:\[(\d+)\])?", entry)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def main(architecture):
    # The later layers only steer the choice among Hopper's kernels.
    for layer in LAYERS if architecture == 90 else LAYERS[:6]:
        if architecture < 89 and layer[0].startswith("fp8"):
            continue
        for launch, longer in launches(architecture, *layer):
            kernel = compile_for(architecture, launch)
            found = [
                op
                for op in ("wgmma", "cp.async.bulk.tensor", "griddepcontrol")
                if op in kernel.asm["ptx"]
            ]
            facts = {"name": kernel.name, "shared": kernel.metadata.shared, "instructions": found}
            facts["narrow"] = "packed" in kernel.name and "mma.sync" in kernel.asm["ptx"]
            facts["serves_any_batch"] = compile_for(architecture, longer) is kernel
            # Ours are numbered in registers, so these are the ones that Triton chose.
            named = re.findall(r"\bbar(?:rier)?\.(?:sync|arrive)\s+(\d+)", kernel.asm["ptx"])
            facts["last_barrier"] = max(map(int, named), default=0)
            if "pipelined" in kernel.name:
                assembled = re.findall(r"GMMA\S* R\d", kernel.asm["sass"])
                facts["lost_products"] = kernel.asm["ptx"].count("wgmma.mma_async") - len(assembled)
            if kernel.name.startswith(("_shrink", "_expand")):
                facts["narrow_loads"] = kernel.asm["ptx"].count("ld.global.b16")
            facts["declared"] = declared_sizes(kernel.asm["ptx"])
            facts["bound"] = [parameter.size for parameter in parameters_of(launch, kernel)]
            print(json.dumps(facts))


if __name__ == "__main__":
    main(int(sys.argv[1]))
