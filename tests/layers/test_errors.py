"""A mistake gets a message that says what was expected and what was received."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import networks
from reference.tools import assert_close, normal, randomise

from keras_rnnbook.layers import GRU, LSTM, NARX, RNN, SRN, TDNN, Bidirectional, MaskNaN, Stacked

X = np.ones((2, 5, 3), "float32")


def built(layer, batch=None):
    layer(keras.Input(batch_shape=(batch, None, 3)))
    return layer


ARGUMENTS = {
    "units=0": lambda: LSTM(0),
    "units=2.5": lambda: GRU(2.5),
    "dropout=1.5": lambda: SRN(2, dropout=1.5),
    "recurrent_dropout=-0.1": lambda: SRN(2, recurrent_dropout=-0.1),
    "recurrent_dropout=0.1": lambda: TDNN(2, 1, recurrent_dropout=0.1),
    "return_sequence": lambda: LSTM(2, return_sequence=True),
    "delays=-1": lambda: TDNN(2, -1),
    r"delays=\[\]": lambda: TDNN(2, []),
    r"distinct.*\[1, 1\]": lambda: TDNN(2, [1, 1]),
    "3 channels.*2 lists": lambda: built(TDNN(2, [[0], [1]])),
    "output_delays=0": lambda: NARX(1, 1, [0, 1]),
    "hidden_units=0": lambda: NARX(1, 1, 1, (0,)),
    "rb.cells.Cell.*Dense": lambda: RNN(keras.layers.Dense(2)),
    r"layers=\[\]": lambda: Stacked([]),
    "rb.layers.*Dense": lambda: Stacked([GRU(2), keras.layers.Dense(2)]),
    r"residual.*\[2, 3\]": lambda: Stacked([GRU(2), GRU(3)], residual=True),
    "go_backwards": lambda: Stacked([GRU(2, go_backwards=True), GRU(2)]),
    r"stateful=\[True, False\]": lambda: Stacked([GRU(2, stateful=True), GRU(2)]),
    "rb.layers.*LSTM": lambda: Bidirectional(keras.layers.LSTM(2)),
    "merge_mode='max'": lambda: Bidirectional(GRU(2), "max"),
    "widths.*'sum'": lambda: Bidirectional(GRU(2), "sum", GRU(3)),
    "fixed batch size": lambda: built(GRU(2, stateful=True)),
}
CALLS = {
    r"\(2, 5\).*add an axis": lambda: GRU(2)(X[..., 0]),
    r"Received shape \(2, 5, 3, 1\)": lambda: GRU(2)(X[..., None]),
    r"\(batch, time, 3\).*\(2, 5, 2\)": lambda: built(GRU(2))(X[..., :2]),
    r"\(batch, time, 3\).*\(2, 5, 1\)": lambda: built(Stacked([TDNN(2, 1)]))(X[..., :1]),
    r"'c'.*Received shapes \[\(2, 2\)\]": lambda: LSTM(2)(X, initial_state=X[:, 0, :2]),
    r"\(2, 2\).*\(2, 3\)": lambda: GRU(2)(X, initial_state=X[:, 0]),
    r"\(2, 2\).*\(1, 2\)": lambda: GRU(2)(X, initial_state=X[:1, 0, :2]),
    r"\(None, 2\).*\(None, 3\)": lambda: GRU(2)(
        keras.Input((5, 3)), initial_state=keras.Input((3,))
    ),
    r"mask.*\(2, 5\).*\(2, 4\)": lambda: GRU(2)(X, mask=np.ones((2, 4), bool)),
    r"measured.*\(2, 5, 1\).*\(2, 5, 3\)": lambda: NARX(1, 1, 1)([X, X]),
    "same batch size": lambda: built(GRU(2, stateful=True), batch=4)(X),
    "ragged.*rb.pad": lambda: GRU(2)(tf.ragged.constant([[[1.0]], [[2.0], [3.0]]], ragged_rank=1)),
    r"MaskNaN.*\(None, 5\)": lambda: MaskNaN()(keras.Input((5,))),
    r"MaskNaN.*\(2, 5\)": lambda: MaskNaN()(X[..., 0]),
}


@pytest.mark.parametrize("message", ARGUMENTS)
def test_wrong_argument(message):
    with pytest.raises(ValueError, match=message):
        ARGUMENTS[message]()


@pytest.mark.parametrize("message", CALLS)
def test_wrong_call(message):
    with pytest.raises(ValueError, match=message):
        CALLS[message]()


@pytest.mark.parametrize("wrong", [{"mask": (1, 5)}, {"mask": (5, 2)}, {"initial_state": (1, 2)}])
def test_mask_or_state_whose_wrong_shape_shows_only_at_run_time(wrong):
    ((name, shape),), layer = wrong.items(), built(SRN(2))
    specs = [tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, None if name == "mask" else 2))]
    traced = tf.function(
        lambda x, other: layer(x, training=True, **{name: other}), specs, autograph=False
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(mask|state) of SRN"):
        traced(X, np.ones(shape, "float32"))


@pytest.mark.parametrize(
    "make",
    [lambda: RNN(TDNN(2, 1).cell, dtype="float64"), lambda: Stacked([TDNN(2, 1)], dtype="float64")],
    ids=["cell", "stack"],
)
def test_float64_wrapper_is_exact_or_refused(make):
    try:
        layer = randomise(make(), 3)
    except ValueError as error:
        assert "float64" in str(error)
    else:
        assert_close(layer(normal(2, 5, 3)), networks.call(layer, normal(2, 5, 3)), 1e-12)
