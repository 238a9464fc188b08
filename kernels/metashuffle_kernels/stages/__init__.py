"""The Triton kernels, one stage of the layer in each file.

A stage's function returns `Launch` objects and runs nothing, so the same code serves calls, warms
up, and compiles for a GPU that is not there.
"""
