"""Compile an act-order layer for Hopper, and print each kernel's name and shared memory."""

import torch
from cases import random_4bit
from offline_compile import compile_for
from test_act_order import TOP2, scattered

from metashuffle_kernels import paths, tuning
from metashuffle_kernels.problem import Parameters, Spec, describe, example_call
from metashuffle_kernels.tuning.target import Target

parameters = Parameters(scattered(random_4bit(8, 2048, 96, "int4-32z")))
problem = describe(Spec(TOP2, torch.bfloat16), parameters)
call = example_call(problem, parameters, torch.int32)
for tokens in (1, 16, 32768):
    for launch in paths.forward(problem, tuning.choose(problem, Target(90, 132), tokens), call):
        kernel = compile_for(90, launch)
        print(kernel.name, kernel.metadata.shared)
