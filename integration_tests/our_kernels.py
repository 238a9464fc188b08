"""The names of our kernels."""

import ast
from pathlib import Path

import metashuffle_kernels

# Read from the source, so that a new kernel cannot slip past the checks.
OUR_KERNELS = {
    node.name
    for source in Path(metashuffle_kernels.__file__).parent.rglob("*.py")
    for node in ast.parse(source.read_bytes()).body
    if isinstance(node, ast.FunctionDef) and node.name.endswith("_kernel")
    if any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
}
