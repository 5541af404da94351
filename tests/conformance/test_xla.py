import pytest
import tensorflow as tf
from reference import networks
from reference.catalogue import REPRESENTATIVES, X, shared
from reference.tools import MASK, assert_close, hide

from keras_rnnbook.engines.policy import COMPILED, PLAIN, use_policy


@pytest.mark.parametrize(
    ("name", "xla"),
    [
        ("lstm", False),
        ("tdnn", False),
        ("tdnn", True),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in REPRESENTATIVES),
    ],
)
def test_traced_step_of_unknown_shape_with_padding_equals_eager(name, xla):
    layer = shared(name)

    def step(x, mask, training, policy=COMPILED):
        with tf.GradientTape() as tape, use_policy(policy):
            outputs = layer(x, mask=mask, training=training)
            loss = tf.reduce_sum(tf.sin(outputs[0]))
        return outputs, tape.gradient(loss, layer.trainable_weights)

    specs = [tf.TensorSpec((None, None, X.shape[2]), X.dtype), tf.TensorSpec((None, None), "bool")]
    policy = COMPILED if xla else PLAIN
    traced = tf.function(lambda x, mask: step(x, mask, xla, policy), specs, False, jit_compile=xla)
    outputs, gradients = traced(hide(X), MASK)
    assert_close(outputs, networks.call(layer, X, MASK), 1e-12)
    assert_close(gradients, step(hide(X), MASK, True)[1], 1e-10)
