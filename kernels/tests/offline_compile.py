"""Compile launches for a GPU that is not there. Needs a process without TRITON_INTERPRET."""

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from metashuffle_kernels.stages.launch import compiled


class _AbsentGpu:
    """The three questions that Triton asks its driver before it compiles."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps compiled kernels by device

    def get_current_stream(self, _device):
        return 0


def compile_for(architecture, launch):
    driver.set_active(_AbsentGpu(architecture))
    return compiled(launch, chained=architecture == 90)
