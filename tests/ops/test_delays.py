import numpy as np
import pytest
import tensorflow as tf
from reference.equations import taps
from reference.tools import assert_close, normal

from keras_rnnbook.ops.delays import DelayLine, parse_lags


@pytest.mark.parametrize(
    ("given", "first", "lags"),
    [
        (2, 0, [0, 1, 2]),
        (np.int64(2), 1, [1, 2]),
        (0, 1, []),
        ((3, 1), 0, [3, 1]),
        (np.array([[1], [2]]), 1, [[1], [2]]),
        ([range(2), []], 0, [[0, 1], []]),
    ],
)
def test_lags_are_spelled_out(given, first, lags):
    assert parse_lags("delays", given, first) == lags


@pytest.mark.parametrize("given", [-1, 1.5, True, None, "2", [0], [1, 1], [1, [2]], np.array(1.5)])
def test_wrong_lags_are_refused(given):
    with pytest.raises(ValueError, match="`delays`"):
        parse_lags("delays", given, first=1)


@pytest.mark.parametrize(
    "lags", [[0], [0, 1, 2], [3, 0], [9], [[2, 0], [1]], [[], [0, 1]]], ids=str
)
def test_steps_and_sequences_read_the_same_past(lags):
    delay, x = DelayLine.from_lags("delays", lags, 2), normal(1, 5, 2)
    history = np.vstack([x[0, ::-1], np.zeros((9, 2))])
    line = start = tf.zeros((1, delay.size), "float64")
    pieces, end = delay.read_sequence(start, tf.constant(x), tf.constant([5]))
    for t in range(5):
        expected = np.array([taps(history[4 - t :], lags)])
        assert_close(tf.concat(delay.read(line, x[:, t]), 1), expected, 0)
        assert_close(tf.concat(pieces, 2)[:, t], expected, 0)
        line = delay.push(line, x[:, t])
    assert_close([line, end], [history[: delay.depth].reshape(1, -1)] * 2, 0)
