"""Each gradient that a learning file spells out, run in ONNX Runtime against TensorFlow's own."""

import onnxruntime
import pytest
import tensorflow as tf
from training.support import assert_close, normal

from keras_rnnbook.export.learning.lowering import standard_operations
from keras_rnnbook.export.onnx import converter
from keras_rnnbook.export.onnx.native import NativeNodes

nn, X, W = tf.nn, normal(2, 5, 4, 3), normal(2, 3, 3, 2)
ACTIVATIONS = nn.relu, nn.relu6, nn.leaky_relu, nn.elu, nn.selu, nn.softplus, nn.softsign, nn.gelu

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
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_gradient_in_standard_operators_equals_tensorflows(name):
    def value_and_gradients(x, w):
        with tf.GradientTape() as tape:
            tape.watch((x, w))
            y = tf.reduce_sum(tf.sin(FUNCTIONS[name](x, w)))
        return [y, *tape.gradient(y, (x, w), unconnected_gradients="zero")]

    inputs = {"x": tf.TensorSpec(X.shape), "w": tf.TensorSpec(W.shape)}
    with standard_operations():
        traced = converter.trace(value_and_gradients, inputs, ["y", "dx", "dw"])
    model = converter.convert(traced, 17, NativeNodes())
    actual = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X, "w": W})
    expected = value_and_gradients(tf.constant(X), tf.constant(W))
    assert_close(actual, [y.numpy() for y in expected], 1e-4)
