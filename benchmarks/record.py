"""Writes down the programs that `fit` hands to XLA where there is a GPU, for `replay.py`.

They are recorded on a CPU, from one real step of `fit`, as StableHLO with inputs and results.
"""

import argparse
import inspect
import json
import re
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import harness
import networks
import numpy as np
import replay
import tensorflow as tf

from keras_rnnbook import _compat

PEERS = {
    "bptt": {},
    "any length": {"any_length": True},
    "rtrl": {"gradient": "rtrl"},
    "snap1": {"gradient": "snap1"},
    "whole step": {"jit_compile": True},
    "stock XLA": {"jit_compile": True, "stock": True},
}
STANDARD_KINDS = ["LSTM", "GRU"]
STANDARD_SHAPES = harness.SHAPES[1:]
# Their default is a parallel scan, and neither Keras nor cuDNN has them.
SCANNED = ["LRU", "MinGRU"]
SCANNED_PEERS = {
    "whole step": PEERS["whole step"],
    "as a loop": {"jit_compile": True, "loop": True},
}


class Program:
    """One function at one set of shapes, which XLA compiles once."""

    def __init__(self, function, structure, arrays):
        self.function, self.structure, self.arrays, self.calls = function, structure, arrays, 0

    def arguments(self, arrays):
        given = iter(map(tf.constant, arrays))
        return tf.nest.map_structure(
            lambda x: next(given) if tf.is_tensor(x) else x, self.structure
        )

    def text(self):
        text = self.function.experimental_get_compiler_ir(*self.arguments(self.arrays))("stablehlo")
        # Updated in place, the inputs would be gone after one run.
        text = re.sub(r"mhlo\.input_output_alias = \[.*?\}\](, )?", "", text, count=1)
        # The CUDA plugin reads no MHLO. A conversion to the same type is the identity too.
        return text.replace("mhlo.copy", "stablehlo.convert")

    def recording(self):
        inputs = list(map(replay.describe, self.arrays))
        arguments = self.arguments(map(replay.rebuild, inputs))
        traced = self.function.get_concrete_function(*arguments)
        variables = {id(variable.handle): variable for variable in traced.variables}
        for captured in traced.captured_inputs:
            source = variables.get(id(captured), captured)
            inputs.append(replay.describe(source.numpy()))
            if source is not captured:
                source.assign(replay.rebuild(inputs[-1]))
        results = tf.nest.flatten(self.function(*arguments))
        expected = [replay.summary(x) for x in results if x is not None]
        return {"text": self.text(), "calls": self.calls, "inputs": inputs, "expected": expected}


@contextmanager
def gpu_programs():
    """Behaves as if there were a GPU, and yields a dictionary that fills with what XLA is given."""
    programs = {}

    def jit(body, **options):
        function = plain(body, **options)

        def call(*given):
            bound = inspect.signature(body).bind(*given)
            bound.apply_defaults()  # TensorFlow shows a program only for all its arguments.
            arguments = bound.args
            tensors = [x for x in tf.nest.flatten(arguments) if tf.is_tensor(x)]

            def note(*arrays):
                key = function, *map(np.shape, arrays)
                programs.setdefault(key, Program(function, arguments, arrays)).calls += 1

            if not _compat.inside_xla():
                tf.numpy_function(note, tensors, [])
            return function(*arguments)

        return call if options.get("jit_compile") else function

    plain = _compat.function
    with (
        mock.patch("keras_rnnbook.ops.device.has_gpu", return_value=True),
        mock.patch("keras_rnnbook._compat.function", jit),
    ):
        yield programs


def record(kind, shape, stock=False, loop=False, any_length=False, **options):
    model = networks.build(kind, *shape[2:], stock, **options)
    shapes = [tuple(w.shape) for w in model.weights]
    model.set_weights(replay.seeded(shapes))
    batch = replay.batch(kind, shape)

    def whole_step(x, y):
        loss = model.train_step((x, y))["loss"]
        return loss, [tf.identity(v.value) for v in model.optimizer.variables]  # hold the gradient

    unscanned = mock.patch("keras_rnnbook.engines.policy.is_linear", return_value=False)
    with gpu_programs() as programs, unscanned if loop else nullcontext():
        if model.jit_compile:
            model.optimizer.build(model.trainable_weights)
            loss, _ = tf.function(_compat.function(whole_step, jit_compile=True))(*batch)
        elif any_length:
            specs = tuple(tf.TensorSpec((len(x), None, x.shape[2])) for x in batch)
            loss = tf.function(model.train_step, [specs], autograph=False)(batch)["loss"]
        else:
            loss = model.fit(*batch, shape[0], verbose=0, shuffle=False).history["loss"][0]
        recordings = [program.recording() for program in programs.values()]
    return {"weights": shapes, "loss": float(loss), "programs": recordings}


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path)
    kinds = networks.KINDS + SCANNED
    flags.add_argument("--kinds", nargs="+", choices=kinds, default=STANDARD_KINDS)
    flags.add_argument("--peers", nargs="+", choices=PEERS | SCANNED_PEERS)
    flags.add_argument(
        "--shapes", nargs="+", type=harness.shape, default=STANDARD_SHAPES, metavar="BxTxIxU"
    )
    options = flags.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for kind in options.kinds:
        for shape in options.shapes:
            online = kind in ("SRN", "LSTM", "GRU") and shape[3] <= 32
            peers = SCANNED_PEERS if kind in SCANNED else PEERS
            wanted = [name for name in options.peers or peers if name in peers]
            for peer in [name for name in wanted if online or "gradient" not in peers[name]]:
                case = {"kind": kind, "shape": shape, "peer": peer}
                file = options.folder / f"{kind}-{'x'.join(map(str, shape))}-{peer}.json"
                file.write_text(json.dumps(case | record(kind, shape, **peers[peer])))
    print(f"{sum(f.stat().st_size for f in options.folder.iterdir()) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
