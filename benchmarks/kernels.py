"""Compiles what `fit` runs on a GPU for an H100, on a machine without one, and reads the result.

A loop whose trip count XLA does not know would wait for the host at every trip. Kernel counts
say what is launched, and nothing about time. Needs `pip install -e ".[h100]"`.
"""

import argparse
import os
import re
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"

import harness
import keras
import networks
import numpy as np
import record
from jax.experimental import topologies
from jax.extend import backend
from jax.interpreters import mlir
from jaxlib import xla_client

import keras_rnnbook as rb

# NVIDIA's figures for the H100 SXM, in the form in which XLA takes a target.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  memory_bandwidth: 3352000000000
  device_memory_size: 85000000000
  l2_cache_size: 52428800
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""
CASES = ["SRN", "LSTM", "GRU", "LN-LSTM", "LRU", "MinGRU", "LSTM rtrl", "LSTM snap1"]
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}


class Launches(NamedTuple):
    kernels: int = 0  # in loops, over all their trips
    loops: int = 0
    unknown: int = 0  # loops whose trip count XLA does not know


def compiled(text):
    """The program as XLA would run it on an H100."""
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    device, options = topology.devices[0], backend.get_compile_options(1, 1)
    options.env_option_overrides = [("xla_gpu_autotune_level", 0)]  # Tuning would need the card.
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(text)
        executable = device.client.compile(module, xla_client.DeviceList((device,)), options)
    return executable.hlo_modules()[0].to_string()


def launches(hlo):
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.M | re.S))

    def count(name, in_loop):
        total = np.zeros(3, int)
        for line in bodies[name].splitlines():
            operation = re.search(r" = .*? ([a-z][a-z-]*)\(", line)[1]
            if operation == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                inner = count(re.search(r"body=%([\w.-]+)", line)[1], True)
                total += inner * [int(trips[1]) if trips else 1, 1, 1] + [0, 1, not trips]
            elif operation in ("call", "conditional"):  # the dearest branch
                called = [x for x in re.findall(r"%([\w.-]+)", line) if x in bodies]
                total += np.max([count(x, in_loop) for x in called], axis=0)
            elif in_loop and operation not in _FREE:
                total[0] += 1
        return total

    return Launches(*count(re.search(r"^ENTRY %(\S+)", hlo, re.M)[1], False))


def measure(case, shape, lengths):
    """Fits a masked model to batches of these lengths, and reads the programs of the longest."""
    (kind, gradient, *_), (rows, steps, inputs, units) = f"{case} bptt".split(), shape
    stack = [keras.layers.Masking(), *networks.layers(kind, units, False), keras.layers.Dense(1)]
    model = rb.Sequential([keras.Input((None, inputs)), *stack])
    model.compile("adam", "mse", gradient=gradient)
    batches = [networks.data("BiLSTM", rows, n, inputs) for n in lengths]
    sequences = [[row for batch in batches for row in batch[side]] for side in (0, 1)]
    with record.gpu_programs() as programs:
        model.fit(rb.batches(*sequences, rows, shuffle=False), verbose=0)
        found = {program: launches(compiled(program.text())) for program in programs.values()}
        for program in found:
            program.calls = 0
        x, y = networks.data("BiLSTM", rows, steps, inputs)
        model.fit(rb.batches(list(x), list(y), rows), verbose=0)
    assert len(found) == len(programs), f"{steps} steps need programs of their own"
    kernels = sum(program.calls * own.kernels for program, own in found.items())
    return len(found), *np.sum(list(found.values()), axis=0)[1:], kernels / steps


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    flags.add_argument("--shape", type=harness.shape, default="32x128x8x32", metavar="BxTxIxU")
    options = flags.parse_args()
    lengths = np.linspace(options.shape[1], 2, 20, dtype=int)
    print(f"Masked batches of {len(lengths)} lengths, up to {'×'.join(map(str, options.shape))}")
    harness.header("Network", "Programs", "Loops", "Of unknown trip count", "Kernels a step")
    for case in options.cases:
        harness.row(case, *measure(case, options.shape, lengths))


if __name__ == "__main__":
    main()
