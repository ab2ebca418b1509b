"""Compiles XLA programs for an H100, with the GPU compiler that comes with JAX. It needs no GPU.

It runs as a process of its own, without TensorFlow. Each line of its input is the path of a
serialized HLO module, and it answers with a line of JSON. JAX has no public way to compile such a
module, so tox.ini pins its version.
"""

import json
import os
import re
import sys
from pathlib import Path

os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
# Choosing among the implementations of a matrix product takes a device.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "")
    + " --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
)

from jax.experimental import topologies
from jax.interpreters import mlir
from jaxlib import _jax, xla_client

# The SXM model with 80 GB.
PROPERTIES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "cuda_compute_capability": "{ major: 9 }",
}
SOFTWARE = (
    'platform_name: "CUDA" device_description_str: "H100" '
    "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 9 }"
)


def h100():
    properties = " ".join(f"{name}: {value}" for name, value in PROPERTIES.items())
    config = f"gpu_device_info {{ {properties} }} {SOFTWARE}"
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]


def compile_module(serialized, device):
    source = _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(serialized))
    # StableHLO lacks the copy that TensorFlow puts on each result, and XLA would drop it anyway.
    source = re.sub(
        r"mhlo\.copy (?P<value>\S+) : (?P<type>tensor<\S+>)",
        r"stablehlo.reshape \g<value> : (\g<type>) -> \g<type>",
        source,
    )
    module = mlir.ir.Module.parse(source, context=mlir.make_ir_context())
    devices = xla_client.DeviceList((device,))
    executable = device.client.compile(module, devices, xla_client.CompileOptions())
    return {
        "text": executable.hlo_modules()[0].to_string(),
        "temporary_bytes": executable.get_compiled_memory_stats().temp_size_in_bytes,
    }


def main():
    device = h100()
    for line in sys.stdin:
        try:
            answer = compile_module(Path(line.strip()).read_bytes(), device)
        except Exception as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
