"""Each gradient that a learning file spells out, run in ONNX Runtime against TensorFlow's own."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from training.support import assert_close, normal

from keras_rnnbook.export.learning.lowering import standard_operations
from keras_rnnbook.export.onnx import control_flow
from keras_rnnbook.export.onnx.operators import HANDLERS

nn, X, W = tf.nn, normal(2, 5, 4, 3), normal(2, 3, 3, 2)
ACTIVATIONS = nn.relu, nn.relu6, nn.leaky_relu, nn.elu, nn.selu, nn.softplus, nn.softsign, nn.gelu


def nested(x, w):
    def body(i, total):
        return i + 1, total + tf.cond(total > 0, lambda: -x[0, 0, 0, i], lambda: 2 * w[0, 0, i, 0])

    return x * tf.stop_gradient(tf.while_loop(lambda i, _: i < 3, body, (0, 0.0))[1])


FUNCTIONS = {
    "activations": lambda x, w: sum(f(4 * x) for f in (*ACTIVATIONS, tf.tanh, tf.sigmoid)),
    "roots": lambda x, w: sum(f(x * x + 1) for f in (tf.sqrt, tf.math.rsqrt, tf.math.reciprocal)),
    "slices": lambda x, w: nn.bias_add(x[:, ::-2, 1], w[0, 1, :, 0]),
    "gather": lambda x, w: tf.gather(x[0], [[3, 0], [3, 4]]),
    "convolution": lambda x, w: nn.conv2d(x, w, 2, "SAME"),
    "dilated": lambda x, w: nn.convolution(x[0], w[:, 0], dilations=2),
    "depthwise": lambda x, w: nn.depthwise_conv2d(x, w, [1, 1, 1, 1], "VALID"),
    "average": lambda x, w: nn.avg_pool2d(x, 3, 2, "SAME"),
    "maximum": lambda x, w: nn.max_pool2d(tf.round(x) + x - tf.stop_gradient(x), 2, 2, "SAME"),
    "classes": lambda x, w: nn.sparse_softmax_cross_entropy_with_logits([2, 0, 1, 1], x[0, 0]),
    "nested": nested,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_gradient_in_standard_operators_equals_tensorflows(name):
    def both(x, w):
        with tf.GradientTape() as tape:
            tape.watch((x, w))
            y = tf.reduce_sum(tf.sin(FUNCTIONS[name](x, w)))
        return dict(zip("abc", [y, *tape.gradient(y, (x, w), None, "zero")], strict=True))

    specs = tf.TensorSpec(X.shape, name="x"), tf.TensorSpec(W.shape, name="w")
    with standard_operations():
        traced = tf.function(both, autograph=False).get_concrete_function(*specs)
    model = control_flow.converted(traced, 17, {kind: (f, []) for kind, f in HANDLERS.items()})
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X, "w": W})
    assert_close(found, list(map(np.array, both(tf.constant(X), tf.constant(W)).values())), 1e-4)
