"""A step inside the C that `rb.export.to_c` writes, and the RAM of a learner there.

    python benchmarks/c_step.py [--compiler "python -m ziglang cc"] [--peer PATH]

The timed models have 8 inputs, a GRU or an LSTM, and `Dense(1)`. A time is the least CPU time of a
step, over passes of 1000 steps that each start from a reset state.

`--peer` names an executable that runs the same models in another library. Build it with the
compiler and the flags that this script prints. It is timed in turn with ours, and is called as

    PATH KIND UNITS WEIGHTS INPUTS

KIND is `GRU` or `LSTM`. WEIGHTS and INPUTS are files of raw float32 values in row-major order. The
first holds the arrays of Keras's `get_weights()` one after another, and the second `(steps, 8)`. It
makes 20 passes, and prints the nanoseconds of a step in the fastest, and then the output of each
step, one number a line.
"""

import argparse
import itertools
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import harness
import keras
import numpy as np

import keras_rnnbook as rb
from keras_rnnbook.export.c.compiled import FLAGS

UNITS = [16, 24, 32, 64, 128]
INPUTS = 8
STEPS = 1000
TURNS = 15
TOLERANCE = 1e-4
# The layer, its units, the gradient method and `update_every`. Each has 4 inputs and uses Adam.
LEARNERS = [
    ("GRU", 16, "rtrl", 1),
    ("LSTM", 16, "rtrl", 1),
    ("MinGRU", 256, "rtrl", 1),
    ("GRU", 64, "snap1", 1),
    ("LSTM", 32, "snap1", 1),
    ("LSTM", 16, "rtrl", 4),
    ("MinGRU", 256, "rtrl", 4),
    ("LSTM", 32, "snap1", 4),
]

# The step is in a file of its own, so that it is called as a user's program would call it.
DRIVER = """\
#define _POSIX_C_SOURCE 200112L
#include <stdio.h>
#include <time.h>
#include "model.h"

static model_state state;
static float inputs[{steps}][{inputs}], outputs[{steps}];

static double now(void) {{
  struct timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}}

int main(int count, char **arguments) {{
  double least = 1e30;
  FILE *file = fopen(arguments[count - 1], "rb");
  if (!file || fread(inputs, sizeof inputs, 1, file) != 1) return 1;
  for (int pass = 0; pass < {passes}; ++pass) {{
    model_reset(&state);
    const double start = now();
    for (int i = 0; i < {steps}; ++i) {{
      if (model_step(&state, {arguments}, outputs + i)) return 1;
    }}
    const double taken = now() - start;
    if (taken < least) least = taken;
  }}
  printf("%f\\n", least / {steps});
  for (int i = 0; i < {steps}; ++i) printf("%.9g\\n", outputs[i]);
  return 0;
}}
"""


def make_model(kind, units, inputs):
    layer = getattr(rb.layers, kind)(units, return_sequences=True)
    return rb.Sequential([keras.Input((None, inputs)), layer, keras.layers.Dense(1)])


def build(compiler, folder, arguments, passes):
    """The command that runs the code in a folder."""
    driver = DRIVER.format(steps=STEPS, inputs=INPUTS, arguments=arguments, passes=passes)
    (folder / "driver.c").write_text(driver)
    sources = [folder / "driver.c", folder / "model.c"]
    subprocess.run([*compiler, "-w", *sources, "-o", folder / "driver", "-lm"], check=True)
    return [folder / "driver", folder / "inputs"]


def run(command):
    """The nanoseconds of a step, and the outputs."""
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    nanoseconds, *outputs = map(float, printed.split())
    return nanoseconds, np.array(outputs)


def time_models(compiler, peer, folder, inputs):
    rng = np.random.default_rng(1)
    peer_columns = ["peer ns", "peer's error", "times as fast"] if peer else []
    harness.header("layer", "ns", "error", *peer_columns)
    ratios = []
    for kind, units in itertools.product(["GRU", "LSTM"], UNITS):
        model = make_model(kind, units, INPUTS)
        weights = [rng.normal(0, units**-0.5, x.shape).astype("float32") for x in model.weights]
        model.set_weights(weights)
        np.concatenate([x.ravel() for x in weights]).tofile(folder / "weights")
        expected = np.ravel(model(inputs[None]))
        rb.export.to_c(model, folder / "model", verify=False)
        commands = [build(compiler, folder, "inputs[i]", passes=20)]
        if peer:
            commands.append([peer, kind, str(units), folder / "weights", folder / "inputs"])

        turns = [list(map(run, commands)) for _ in range(TURNS)]
        cells = []
        for results in zip(*turns, strict=True):
            error = float(np.abs(results[0][1] - expected).max() / np.abs(expected).max())
            if not error <= TOLERANCE:
                raise SystemExit(f"{kind}({units}) differs from Keras by {error:.2g}.")
            cells += [min(nanoseconds for nanoseconds, _ in results), error]
        if peer:
            ratios.append(cells[2] / cells[0])
            cells.append(ratios[-1])
        harness.row(f"{kind}({units})", *cells)
    if peer:
        print(f"\nGeometric mean {harness.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def measure_learners(compiler, folder):
    harness.header(
        *("layer", "gradient", "update_every", "weights, optimiser and influence"),
        *("struct", "stack", "RAM over those", "µs a step"),
    )
    for kind, units, gradient, update_every in LEARNERS:
        model = make_model(kind, units, 4)
        model.compile("adam", "mse", gradient=gradient)
        learner = rb.OnlineLearner(model, update_every=update_every)
        footprint = rb.export.to_c(learner, folder / "model", verify=False).footprint
        members = r"float state_(?:weights|optimizer|carry_influence)_\d+\[(\d+)\]"
        needed = 4 * sum(map(int, re.findall(members, (folder / "model.h").read_text())))
        # The target is one of the inputs.
        nanoseconds, _ = run(build(compiler, folder, "inputs[i], inputs[i]", passes=10))
        harness.row(
            *(f"{kind}({units})", gradient, update_every, needed),
            *(footprint.state, footprint.stack, footprint.ram / needed, nanoseconds / 1000),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compiler", default="cc", help="the command of a C compiler")
    parser.add_argument("--target", default="-march=native", help="its flags for the processor")
    parser.add_argument("--peer", type=Path, help="an executable to compare with")
    options = parser.parse_args()
    compiler = shlex.split(options.compiler)
    version = subprocess.run([*compiler, "--version"], check=True, capture_output=True, text=True)
    flags = [*FLAGS, *shlex.split(options.target)]
    print(version.stdout.splitlines()[0], shlex.join(flags), sep="\n")

    inputs = np.random.default_rng(0).normal(size=(STEPS, INPUTS)).astype("float32")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        inputs.tofile(folder / "inputs")
        time_models(compiler + flags, options.peer and options.peer.resolve(), folder, inputs)
        measure_learners(compiler + flags, folder)


if __name__ == "__main__":
    main()
