"""The cells and layers that the conformance suite holds to every property."""

from functools import cache

from keras_rnnbook import cells, layers
from reference.networks import state_sizes
from reference.tools import MASK, normal, randomise
from reference.user_cells import OscillatorCell

FEATURES = 2
X = normal(*MASK.shape, FEATURES)

# Each takes the dtype.
CELLS = {
    "srn": lambda d: cells.SRNCell(3, dtype=d),
    "lstm": lambda d: cells.LSTMCell(3, layer_norm=True, dtype=d),
    "lstm_projected": lambda d: cells.LSTMCell(3, proj_size=2, layer_norm=True, dtype=d),
    "gru": lambda d: cells.GRUCell(3, dtype=d),
    "lru": lambda d: cells.LRUCell(3, dtype=d),
    "min_gru": lambda d: cells.MinGRUCell(3, dtype=d),
    "tdnn": lambda d: cells.TDNNCell(3, 2, dtype=d),
    "narx": lambda d: cells.NARXCell(2, 1, 2, 3, dtype=d),
    "stacked": lambda d: cells.StackedCell(
        [cells.GRUCell(3, dtype=d), cells.TDNNCell(2, [0, 2], dtype=d)]
    ),
    "user": lambda d: OscillatorCell(2, dtype=d),
}

# Each takes the dtype and the layer's flags.
CAUSAL = {
    "srn": lambda d, **k: layers.SRN(3, dtype=d, **k),
    "lstm": lambda d, **k: layers.LSTM(3, dtype=d, **k),
    "lstm_projected": lambda d, **k: layers.LSTM(3, proj_size=2, dtype=d, **k),
    "gru": lambda d, **k: layers.GRU(3, dtype=d, **k),
    "gru_reset_before": lambda d, **k: layers.GRU(
        3, reset_after=False, layer_norm=True, dtype=d, **k
    ),
    "lru": lambda d, **k: layers.LRU(3, dtype=d, **k),
    "min_gru": lambda d, **k: layers.MinGRU(3, dtype=d, **k),
    "tdnn": lambda d, **k: layers.TDNN(3, [0, 1, 3], dtype=d, **k),
    "narx": lambda d, **k: layers.NARX(2, [[0, 2], [1]], 2, (4, 3), dtype=d, **k),
    "stacked_cell": lambda d, **k: layers.RNN(CELLS["stacked"](d), **k),
    "user_cell": lambda d, **k: layers.RNN(CELLS["user"](d), **k),
    "stacked": lambda d, **k: layers.Stacked(
        [layers.TDNN(3, 1, dtype=d), layers.LSTM(3, layer_norm=True, dtype=d)], residual=True, **k
    ),
}
LAYERS = CAUSAL | {
    "bidirectional_of_stack": lambda d, **k: layers.Bidirectional(
        layers.Stacked([layers.SRN(2, dtype=d), layers.TDNN(2, 1, dtype=d)]), **k
    ),
    "stack_of_bidirectional": lambda d, **k: layers.Stacked(
        [layers.Bidirectional(layers.TDNN(2, 2, dtype=d)), layers.SRN(3, layer_norm=True, dtype=d)],
        **k,
    ),
}

# One layer for each path through the unroll functions. A property of that shared code, and not of
# a cell's equations, needs only these: a plain loop, a read-out after the loop, a delay line in
# the loop, a user's code, and a convolution within both wrappers.
REPRESENTATIVES = ["lstm", "lru", "narx", "user_cell", "bidirectional_of_stack"]


def make(name, dtype="float64", return_sequences=True, return_state=True, **flags):
    """A built layer, whose random weights do not depend on the dtype or the flags."""
    layer = LAYERS[name](
        dtype, return_sequences=return_sequences, return_state=return_state, **flags
    )
    return randomise(layer, FEATURES)


# One layer of each kind serves all the tests that leave it unchanged, and compiles only once.
shared = cache(make)


def random_state(layer, batch=len(X)):  # noqa: B008
    return [normal(batch, size, seed=i) for i, size in enumerate(state_sizes(layer))]
