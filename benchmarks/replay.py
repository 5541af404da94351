"""Checks and times the programs that `record.py` wrote, through JAX, beside PyTorch.

It needs no TensorFlow: copy this folder and the recordings to the GPU host.
"""

import argparse
import json
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import harness
import numpy as np

PEERS = [
    "bptt",
    "any length",
    "whole step",
    "stock XLA",
    "PyTorch",
    "cuDNN alone",
    "rtrl",
    "snap1",
    "as a loop",
]


def seeded(shapes):
    """Weights, from NumPy's legacy generator, whose stream is the same in every version."""
    random = np.random.RandomState(0)
    scales = [0.5 / np.sqrt(s[0]) if len(s) == 2 and s[0] > 2 else 0.1 for s in shapes]
    return [random.normal(0, k, s).astype("float32") for k, s in zip(scales, shapes, strict=True)]


def batch(kind, shape):
    random = np.random.RandomState(1)
    x, y = (random.normal(size=(*shape[:2], n)).astype("float32") for n in (shape[2], 1))
    if kind == "BiLSTM":
        x[np.arange(shape[1]) >= random.randint(shape[1] // 2, shape[1] + 1, (shape[0], 1))] = 0
    return x, y


def describe(x):
    """A large array of numbers is written down by its statistics alone."""
    x = np.asarray(x)
    form = {"shape": x.shape, "dtype": x.dtype.name}
    if x.size > 256 and x.dtype.kind == "f" and np.isfinite(x).all():
        return form | {"like": [float(f(x)) for f in (np.mean, np.std, np.min, np.max)]}
    return form | {"values": x.ravel().tolist()}


def rebuild(described):
    shape, dtype = described["shape"], described["dtype"]
    if "values" in described:
        return np.array(described["values"], dtype).reshape(shape)
    mean, deviation, *limits = described["like"]
    return np.random.RandomState(2).normal(mean, deviation, shape).clip(*limits).astype(dtype)


def summary(x):
    """The root mean square, and up to 64 entries."""
    x = np.ravel(x).astype(float)
    return [float(np.sqrt(np.mean(x * x))), *x[:: x.size // 64 + 1].tolist()]


def load(recording):
    """A function that runs a recorded program on the default device, once it is checked."""
    import jax
    from jax.extend import backend
    from jaxlib import xla_client

    device = jax.devices()[0]
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    devices = xla_client.DeviceList((device,))
    program = device.client.compile_and_load(recording["text"], devices, options)
    arguments = [jax.device_put(rebuild(x), device) for x in recording["inputs"]]
    # A GPU multiplies in TensorFloat-32.
    tolerance = 1e-4 if device.platform == "cpu" else 1e-2
    results = program.execute(arguments)[: len(recording["expected"])]
    for found, expected in zip(results, recording["expected"], strict=True):
        np.testing.assert_allclose(summary(found), expected, atol=tolerance * expected[0] + 1e-6)
    return lambda: [program.execute(arguments) for _ in range(recording["calls"])]


def step(case):
    """All the programs of one step of `fit`."""
    import jax

    runs = list(map(load, case["programs"]))
    return lambda: jax.block_until_ready([run() for run in runs])


def torch_steps(case):
    """PyTorch's whole step, and where cuDNN runs the layer, its two passes alone."""
    from torch_networks import DEVICE, Network, torch

    kind, shape = case["kind"], case["shape"]
    network = Network(kind, *shape[2:], seeded(case["weights"]))
    x, y = (torch.tensor(x, device=DEVICE) for x in batch(kind, shape))
    runs = {"PyTorch": partial(network.train_on_batch, x, y)}
    np.testing.assert_allclose(runs["PyTorch"](), case["loss"], rtol=1e-2)
    cotangent = torch.randn(*shape[:2], shape[3], device=DEVICE)

    def layer_alone():
        torch.autograd.grad(network.states(x), list(network.body.parameters()), cotangent)
        torch.cuda.synchronize()

    if kind in ("LSTM", "GRU") and DEVICE == "cuda":
        runs["cuDNN alone"] = layer_alone
    return runs


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path)
    folder = flags.parse_args().folder
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves memory to PyTorch
    import jax

    jax.config.update("jax_enable_x64", True)  # An optimiser counts its steps in 64 bits.
    groups, count = {}, 0
    for case in (json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))):
        groups.setdefault((case["kind"], *case["shape"]), []).append(case)
        count += len(case["programs"])
    if not groups:
        raise SystemExit(f"Expected recordings in '{folder}'. Write them with record.py.")
    print(f"On {jax.devices()[0].device_kind}. The first two columns are the time loops alone.")
    harness.header("Network", "Shape", *(f"{peer}, ms" for peer in PEERS))
    for (kind, *shape), cases in groups.items():
        runs = {case["peer"]: step(case) for case in cases if case["programs"]}
        if find_spec("torch") and "as a loop" not in runs:  # PyTorch has no LRU or MinGRU.
            runs |= torch_steps(cases[-1])
        times = harness.compare(runs)
        harness.row(
            kind, "×".join(map(str, shape)), *(1e3 * times[p] if p in times else "" for p in PEERS)
        )
    print(f"\n{count} programs agree with TensorFlow.")


if __name__ == "__main__":
    main()
