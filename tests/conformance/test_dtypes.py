import pytest
import tensorflow as tf
from reference import networks
from reference.catalogue import REPRESENTATIVES, X, make, shared
from reference.tools import MASK, assert_close, hide

# The GRU adds layer normalisation, which computes in float32.
IN_HALF_PRECISION = [*REPRESENTATIVES, "gru_reset_before"]


def outputs_and_gradients(layer):
    with tf.GradientTape() as tape:
        outputs = layer(hide(X), mask=MASK, training=True)
        loss = tf.reduce_mean(tf.cast(outputs[0], layer.variable_dtype) ** 2)
    return outputs, tape.gradient(loss, layer.trainable_weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float16") for name in IN_HALF_PRECISION), ("stacked", "bfloat16")]
)
def test_mixed_precision_with_padding_follows_float64(name, dtype):
    layer, tolerance = make(name, f"mixed_{dtype}"), {"float16": 1e-2, "bfloat16": 8e-2}[dtype]
    outputs, gradients = outputs_and_gradients(layer)
    assert {y.dtype.name for y in outputs} == {dtype}
    assert {w.dtype for w in layer.weights} == {"float32"}
    assert_close((outputs, gradients), outputs_and_gradients(shared(name)), tolerance)


@pytest.mark.parametrize("name", ["lru", "tdnn", "stacked"])
def test_float32_layer_takes_float64_arrays(name):
    layer = make(name, "float32")
    outputs = layer(X)
    assert {y.dtype.name for y in outputs} == {"float32"}
    assert_close(outputs, networks.call(layer, X))
