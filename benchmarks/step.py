"""One LSTM layer forward and backward, without `fit`, and where that time goes."""

from functools import partial

import harness
import keras
import tensorflow as tf

import keras_rnnbook as rb


def gradient(layer, **options):
    @tf.function(**options)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x, training=True) ** 2)
        return tape.gradient(loss, layer.trainable_weights)

    return step


@tf.function(jit_compile=True)
def products(x, w, u):
    """The matrix products alone: two in the loops at each step, and three outside them."""
    steps, batch, inputs = x.shape
    z = tf.reshape(x, [-1, inputs]) @ w
    h, back = z[:batch, : u.shape[0]], tf.transpose(u)
    h = tf.while_loop(lambda *_: True, lambda h: [h @ u @ back], [h], maximum_iterations=steps)
    rows = tf.reshape(x, [-1, inputs]), z[:, : u.shape[0]]
    return h, [tf.matmul(a, z, transpose_a=True) for a in rows]


harness.header("Shape", "Ours, ms", "× stock", "× stock XLA", "Products alone, ms")
for shape in harness.SHAPES:
    x = tf.random.normal(shape[:3])
    ours, stock = (
        source.LSTM(shape[3], return_sequences=True) for source in (rb.layers, keras.layers)
    )
    ours.build(x.shape)
    stock.build(x.shape)
    stock.set_weights(ours.get_weights())
    times = harness.compare(
        {
            "ours": partial(gradient(ours), x),
            "stock": partial(gradient(stock), x),
            "xla": partial(gradient(stock, jit_compile=True), x),
            "products": partial(products, tf.transpose(x, [1, 0, 2]), *ours.get_weights()[:2]),
        },
        at_least=3,
    )
    own = times["ours"]
    ratios = times["stock"] / own, times["xla"] / own
    harness.row("×".join(map(str, shape)), 1e3 * own, *ratios, 1e3 * times["products"])
