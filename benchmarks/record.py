"""Writes train steps as StableHLO, with seeded inputs and expected outputs, for `replay.py`.

Each program is a whole `train_step`, optimiser included, exactly as TensorFlow hands it to XLA.
"""

import argparse
import json
import re
from pathlib import Path
from unittest import mock

import harness
import keras
import networks
import replay
import tensorflow as tf


def record(folder, kind, shape, peer):
    inputs, units = shape[2:]
    stock = peer == "stock"
    options = {} if stock else {"gradient": peer}
    model = networks.build(kind, inputs, units, stock, **options)
    shapes = [tuple(w.shape) for w in model.weights]
    model.set_weights(replay.seeded(shapes))
    model.optimizer = keras.optimizers.SGD(1.0)  # The weights then move by the gradient itself.
    model.optimizer.build(model.trainable_weights)
    x, y = replay.batch(kind, shape)

    @tf.function(jit_compile=True)
    def step(x, y):
        loss = model.train_step((x, y))["loss"]
        return [loss, *(tf.identity(w.value) for w in model.weights)]

    # The program's arguments are x, y and then the variables that it captures.
    captured = step.get_concrete_function(x, y).captured_inputs
    text = step.experimental_get_compiler_ir(x, y)(stage="stablehlo")
    # Updated in place, the inputs would be gone after one run.
    text = re.sub(r"mhlo\.input_output_alias = \[.*?\}\](, )?", "", text, count=1)
    variables = {
        id(v.value.handle): v
        for v in [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    }
    places = {id(w): i for i, w in enumerate(model.weights)}
    arguments = []
    for tensor in captured:
        source = variables.get(id(tensor), tensor)
        value = source.numpy()
        arguments.append(places.get(id(source), [value.dtype.name, value.tolist()]))
    expected = replay.summary([result.numpy() for result in step(x, y)], shapes)
    name = "-".join([kind, *map(str, shape), peer])
    case = {"kind": kind, "shape": shape, "peer": peer, "weights": shapes, "arguments": arguments}
    (folder / f"{name}.json").write_text(json.dumps(case | {"expected": expected, "program": text}))


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path)
    flags.add_argument("--quick", action="store_true", help="one tiny shape and two networks")
    options = flags.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    shapes = [(2, 20, 3, 4)] if options.quick else harness.SHAPES
    for kind in ["GRU", "BiLSTM"] if options.quick else networks.KINDS:
        for shape in shapes:
            online = ["rtrl", "snap1"] if kind in ("SRN", "LSTM", "GRU") and shape[3] <= 32 else []
            for peer in ["bptt", "stock", *online]:
                record(options.folder, kind, shape, peer)
    print(f"{sum(f.stat().st_size for f in options.folder.iterdir()) / 1e6:.1f} MB")


if __name__ == "__main__":
    # Record the programs that a GPU would get, without the barriers that only help a CPU.
    with mock.patch("keras_rnnbook.ops.scan._compiling_for_cpu", return_value=False):
        main()
