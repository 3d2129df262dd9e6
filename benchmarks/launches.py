"""Count the kernels that each program compiles to, and what a sweep launches on an H100.

No GPU is needed, only its compiler: install ".[cuda13,fused]" and set JAX_PLATFORMS=cpu. That compiler does
not autotune here, and the counts say nothing about time.
"""

import argparse
from unittest import mock

import jax
from jax.experimental import topologies

from sbridge_jax._kernels.gaussian import fused

from .compare import setting
from .hlo import Program
from .programs import PROGRAMS
from .report import publish, table

# An H100 SXM with 80 GB, in the fields of XLA's GpuDeviceInfoProto.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}


def for_h100(function, arguments):
    card = " ".join(f"{field}: {value}" for field, value in _H100.items())
    software = "runtime_version { major: 13 } dnn_version_info { major: 9 }"
    target = f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {card} }} {software}'
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1").devices
    sharding = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), jax.eval_shape(lambda: arguments))
    with mock.patch.object(fused, "_capability", lambda: 90):
        with jax.default_device(device):
            traced = jax.jit(function).trace(*shapes)
        with jax.default_device(device):
            return traced.lower().compile()


def _span(values):
    least, most = min(values), max(values)
    ends = [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (least, most)]
    return " to ".join(dict.fromkeys(ends))


def measure(name, with_h100):
    function, arguments = PROGRAMS[name]()
    cells = [name, Program(jax.jit(function).lower(*arguments).compile().as_text()).fusions()]
    if with_h100:
        compiled = for_h100(function, arguments)
        program = Program(compiled.as_text())
        launches, waits, traffic = zip(*program.sweeps(), strict=True)
        scratch = compiled.memory_analysis().temp_size_in_bytes / 1e6
        cells += [
            program.fusions(),
            _span(launches),
            _span(waits),
            _span([each / 1e6 for each in traffic]),
            f"{scratch:.0f}",
        ]
    print(*cells, sep="  ", flush=True)
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(PROGRAMS)}; a full run updates the docs")
    parser.add_argument("--cpu", action="store_true", help="count only the kernels compiled for this CPU")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(PROGRAMS):
        parser.error(f"no such row: {', '.join(unknown)}")
    lines = [measure(name, not options.cpu) for name in options.rows or PROGRAMS]
    header = [
        "Program",
        "CPU fusions",
        "H100 fusions",
        "Launches in a sweep",
        "Waits in a sweep",
        "MB moved in a sweep",
        "Scratch MB",
    ]
    text = f"{setting('jax')}.\n\n{table(header[: len(lines[0])], lines)}"
    print(f"\n{text}")
    if not options.rows and not options.cpu:
        publish("launches", text)


if __name__ == "__main__":
    main()
