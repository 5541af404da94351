import numpy as np
import pytest
import tensorflow as tf

from keras_rnnbook.ops.assertions import with_assertion

GOOD, BAD = np.float32([[1, 2]]), np.float32([[1, -2]])


def checked(portable, dtype="float32"):
    def function(x):
        y = with_assertion(tf.reduce_all(x > 0), tf.cast(x, dtype), "x must be positive.", portable)
        assert y.shape == x.shape
        return y

    return function


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_it_fails_with_the_message(portable, dtype):
    function = checked(portable, dtype)
    for run in function, tf.function(function, autograph=False):
        np.testing.assert_array_equal(run(tf.constant(GOOD)), GOOD.astype(dtype))
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"x.must.be.positive"):
            run(tf.constant(BAD))


@pytest.mark.parametrize("portable", [False, True])
def test_xla_gives_nan(portable):
    run = tf.function(checked(portable), autograph=False, jit_compile=True)
    np.testing.assert_array_equal(run(GOOD), GOOD)
    assert np.isnan(run(BAD)).all()
