"""Kernel launches in the sampler's program, as compiled for an H100. It needs no GPU.

pip install ".[cuda]" && JAX_PLATFORMS=cpu python benchmarks/lowering.py path/to/posteriordb
"""

import re
import sys
from collections import Counter

import jax
import numpy as np
import posteriors
from jax.experimental.topologies import get_topology_desc

import jaxmc as mc
from jaxmc.chains.launch import launch
from jaxmc.chains.request import request_of
from jaxmc.chains.runner import advance_on

# NVIDIA's figures for the card, as XLA's `GpuTargetConfigProto`.
H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 } driver_version: "13.0.0" runtime_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")


def launches(text):
    """Kernels and copies, by how many loops of unknown length they are in."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.S | re.M))
    counts = Counter()

    def add(name, depth, times):
        for line in bodies[name].splitlines():
            operation = re.search(r" = (?:\(.*?\)|\S+) ([\w-]+)\(", line)[1]
            if operation == "while":
                body = re.search(r"body=%([\w.-]+)", line)[1]
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                add(body, *((depth, times * int(known[1])) if known else (depth + 1, times)))
            elif operation not in _FREE:
                counts[depth] += times

    add(re.search(r"^ENTRY %(\S+)", text, re.M)[1], 0, 1)
    return counts


def compiled_steps(target, device):
    def on_device(x):
        sharding = jax.sharding.make_single_device_sharding(device)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    request = request_of(1, None, None, None)
    state = launch(jax.random.key(0), target, None, 4096, None, request, None, None).state
    arguments = jax.tree.map(on_device, (state.kernel, state.chains, np.int32(64)))
    lowered = advance_on.lower(*arguments, capacity=64, round_length=4, mesh=None)
    return lowered.compile({"xla_gpu_autotune_level": 0}).as_text()  # Autotuning needs the card.


def main():
    jax.devices()  # Loads the CUDA plugin.
    device = get_topology_desc("H100", "cuda", target_config=H100, topology="1x1x1").devices[0]
    jax.default_backend = lambda: "gpu"  # jaxmc then traces what it would for an accelerator.
    print("| Posterior | For each leapfrog step | More for each draw |\n" + "|---" * 3 + "|")
    for name in posteriors.NAMES:
        counts = launches(compiled_steps(mc.Target(*posteriors.load(name, sys.argv[1])), device))
        # The last step of a trajectory is outside its loop.
        print(f"| `{name}` | {counts[2]} | {counts[1] - counts[2]} |", flush=True)


if __name__ == "__main__":
    main()
