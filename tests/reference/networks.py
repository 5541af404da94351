"""Layers in NumPy, one row and one step at a time.

A mask is handled by deleting its steps, which is the rule that the library must follow.
"""

from itertools import islice

import numpy as np

from reference import equations

MERGES = {
    "concat": lambda a, b: np.concatenate([a, b], -1),
    "sum": np.add,
    "mul": np.multiply,
    "ave": lambda a, b: (a + b) / 2,
}


def parts(layer):
    if hasattr(layer, "forward_layer"):
        return [layer.forward_layer, layer.backward_layer]
    return getattr(layer, "layers", None) or getattr(layer, "cells", None)


def state_sizes(layer):
    if parts(layer):
        return [size for part in parts(layer) for size in state_sizes(part)]
    return (
        state_sizes(layer.cell) if hasattr(layer, "cell") else np.ravel(layer.state_size).tolist()
    )


def stepper(cell):
    kind, weights = type(cell).__name__, [w.astype("float64") for w in cell.get_weights()]
    equation = getattr(equations, kind.removesuffix("Cell").lower())
    lags = [
        getattr(cell, n) for n in ("delays", "input_delays", "output_delays") if hasattr(cell, n)
    ]
    return lambda x, state, *measured: equation(weights, x, state, *lags, *measured)


def run(layer, x, state, measured=None):
    """One sequence `(time, features)` gives its outputs, the last one, and the final state."""
    if hasattr(layer, "cell"):
        return run(layer.cell, x, state, measured)
    if not parts(layer):
        step, outputs = stepper(layer), []
        read = equations.lru_output if type(layer).__name__ == "LRUCell" else None
        for t in range(len(x)):
            state = step(x[t], state) if measured is None else step(x[t], state, measured[t])
            outputs.append(state[0] if read is None else read(layer.get_weights(), x[t], state))
        last = outputs[-1] if outputs else state[0]
        return np.reshape(outputs, (len(x), len(state[0]))), last, state
    pieces = iter(state)
    states = [list(islice(pieces, len(state_sizes(part)))) for part in parts(layer)]
    if hasattr(layer, "forward_layer"):
        ahead = run(layer.forward_layer, x, states[0])
        back = run(layer.backward_layer, x[::-1], states[1])
        merge = MERGES[layer.merge_mode]
        return merge(ahead[0], back[0][::-1]), merge(ahead[1], back[1]), ahead[2] + back[2]
    last, after = None, []
    for i, (part, own) in enumerate(zip(parts(layer), states, strict=True)):
        y, end, own = run(part, x, own)
        x, last = (x + y, last + end) if i and getattr(layer, "residual", False) else (y, end)
        after += own
    return x, last, after


def call(layer, x, mask=None, initial_state=None, measured=None):
    """What the layer returns for a batch, as a list."""
    mask = np.ones(x.shape[:2], bool) if mask is None else mask
    state = initial_state or [np.zeros((len(x), size)) for size in state_sizes(layer)]
    if layer.go_backwards:
        x, mask = x[:, ::-1], mask[:, ::-1]
    rows = []
    for i, valid in enumerate(mask):
        given = None if measured is None else measured[i, valid]
        y, last, after = run(layer, x[i, valid], [piece[i] for piece in state], given)
        held = np.vstack([np.zeros_like(last), y])[np.cumsum(valid)]
        held = held * valid[:, None] if layer.zero_output_for_mask else held
        output = held if layer.return_sequences else last * valid.any()
        rows.append([output, *after] if layer.return_state else [output])
    return [np.stack(column) for column in zip(*rows, strict=True)]
