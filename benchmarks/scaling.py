"""How time and memory grow with the steps and the batch."""

from functools import partial

import harness
import networks

KINDS = ["SRN", "LSTM", "GRU"]


def growth(kind):
    shapes = {"base": (16, 200), "steps": (16, 2000), "batch": (160, 200)}
    steps = {
        name: partial(networks.build(kind, 16, 64).train_on_batch, *networks.data(kind, *shape, 16))
        for name, shape in shapes.items()
    }
    times = harness.compare(steps, at_least=3)
    peaks = {name: harness.peak_megabytes(step) for name, step in steps.items()}
    harness.row(kind, *(x[name] / x["base"] for name in ("steps", "batch") for x in (times, peaks)))


harness.header("From 16×200×16×64", "10× steps: time", "memory", "10× batch: time", "memory")
for kind in KINDS:
    growth(kind)
