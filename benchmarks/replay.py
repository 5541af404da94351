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


def summary(results, shapes):
    """The loss, and for each weight the norm and up to 64 entries of its gradient."""
    parts = [[float(results[0])]]
    for before, after in zip(seeded(shapes), results[1:], strict=False):
        change = np.ravel(before - np.asarray(after))
        parts.append([float(np.linalg.norm(change)), *change[:: change.size // 64 + 1].tolist()])
    return parts


def load(case):
    """A function that runs the recorded step on the default device, once it is checked."""
    import jax
    from jax.extend import backend
    from jaxlib import xla_client

    device = jax.devices()[0]
    options = backend.get_compile_options(num_replicas=1, num_partitions=1)
    program = device.client.compile_and_load(
        case["program"], xla_client.DeviceList((device,)), options
    )
    weights = seeded(case["weights"])
    given = [weights[a] if isinstance(a, int) else np.array(a[1], a[0]) for a in case["arguments"]]
    arguments = [jax.device_put(x, device) for x in (*batch(case["kind"], case["shape"]), *given)]

    def run():
        return jax.block_until_ready(program.execute(arguments))

    # A GPU multiplies in TensorFloat-32.
    tolerance = 1e-4 if device.platform == "cpu" else 1e-2
    for found, expected in zip(summary(run(), case["weights"]), case["expected"], strict=True):
        np.testing.assert_allclose(found, expected, atol=tolerance * expected[0] + 1e-6)
    return run


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path)
    folder = flags.parse_args().folder
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves memory to PyTorch
    import jax

    jax.config.update("jax_enable_x64", True)  # An optimiser counts its steps in 64 bits.
    groups = {}
    for case in (json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))):
        groups.setdefault((case["kind"], *case["shape"]), {})[case["peer"]] = case
    if not groups:
        raise SystemExit(f"Expected recordings in '{folder}'. Write them with record.py.")
    print(f"On {jax.devices()[0].device_kind}")
    peers = ["bptt", "stock", "PyTorch", "rtrl", "snap1"]
    harness.header("Network", "Shape", *(f"{peer}, ms" for peer in peers))
    for (kind, *shape), cases in groups.items():
        runs = {peer: load(case) for peer, case in cases.items()}
        if find_spec("torch"):
            runs["PyTorch"] = torch_step(kind, shape, cases["bptt"])
        times = harness.compare(runs)
        harness.row(
            kind, "×".join(map(str, shape)), *(1e3 * times[p] if p in times else "" for p in peers)
        )
    print(f"\n{sum(map(len, groups.values()))} programs agree with TensorFlow.")


def torch_step(kind, shape, case):
    from torch_networks import DEVICE, Network, torch

    network = Network(kind, *shape[2:], seeded(case["weights"]))
    network.optimizer = torch.optim.SGD(network.parameters(), 0.0)
    step = partial(
        network.train_on_batch, *(torch.tensor(x, device=DEVICE) for x in batch(kind, shape))
    )
    np.testing.assert_allclose(step(), case["expected"][0][0], rtol=1e-2)
    return step


if __name__ == "__main__":
    main()
