"""Compile the fused pass for an A100 and an H100, and fail if it spills or is left out of a program.

No GPU is needed, only its compilers: install ".[cuda13,fused]" and set JAX_PLATFORMS=cpu.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from sbridge_jax._kernels.gaussian import fused, triton_kernel
from sbridge_jax._kernels.gaussian.strips import Strips

from .launches import for_h100
from .programs import PROGRAMS

CARDS = {"A100": 80, "H100": 90}
AXES = 3, 8, 32, 64, 200  # differences; products that skip blocks; one chunk of axes, twice; several
CHANNELS = 0, 1, 4, 32, 65
_MOST_SHARED = 99 * 2**10  # bytes on the chip, of the smallest card that the kernel serves
_AS_JAX_TRITON = {"enable_fp_fusion": True}
_TYPES = {"float32": "*fp32", "float16": "*fp16", "int8": "*i8"}


def launch_of(axes, channels):
    """What a pass on large clouds hands to the kernel."""
    seen = []

    def record(*arguments, out_shape, grid, **constants):
        types = [
            "i32" if isinstance(each, int) else _TYPES[each.dtype.name] for each in (*arguments, *out_shape)
        ]
        seen.append((types, constants))
        return [jax.numpy.zeros(each.shape) for each in out_shape]

    def zeros(*shape, dtype=np.float32):
        return jax.ShapeDtypeStruct((20_000, *shape), dtype)

    strips = Strips(zeros(axes), zeros(axes), (zeros(dtype=np.int32),) * 2)
    with mock.patch.object(fused, "_call", record):
        jax.eval_shape(fused.log_sums, strips, zeros(), zeros(), zeros(channels))
    return seen[-1]


def resources(types, constants, capability):
    """Registers and spilled bytes for each thread, and shared bytes for each program."""
    kernel = triton_kernel.log_sums
    options = {name: value for name, value in constants.items() if name.startswith("num_")}
    constants = {name: value for name, value in constants.items() if name not in options}
    signature = dict(itertools.zip_longest(kernel.arg_names, types, fillvalue="constexpr"))
    aligned = {(index,): [["tt.divisibility", 16]] for index, each in enumerate(types) if each != "i32"}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options | _AS_JAX_TRITON)
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return registers, spilled, compiled.metadata.shared


def main():
    faults = []
    for axes, channels in itertools.product(AXES, CHANNELS):
        launch = launch_of(axes, channels)
        for card, capability in CARDS.items():
            registers, spilled, shared = resources(*launch, capability)
            case = f"{card}, {axes} axes, {channels} means"
            print(f"{case}: {registers} registers, {spilled} bytes spilled, {shared} shared", flush=True)
            if spilled or shared > _MOST_SHARED:
                faults.append(case)
    jax.clear_caches()
    for name in "large3", "large64-gradient":
        launches = for_h100(*PROGRAMS[name]()).as_text().count('custom_call_target="triton_kernel_call')
        print(f"{name} compiles for an H100, with the kernel in {launches} places", flush=True)
        if not launches:
            faults.append(name)
    if faults:
        sys.exit(f"Failed: {'; '.join(faults)}.")


if __name__ == "__main__":
    main()
