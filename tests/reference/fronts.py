"""Front ends that change a sequence's rate or lag, each with its hop and latency."""

import keras
import tensorflow as tf
from keras import layers, ops

import keras_rnnbook as rb
from reference.tools import randomise


@keras.saving.register_keras_serializable("tests")
class Frames(rb.Streamable, keras.Layer):
    """Four steps side by side, after every second one."""

    stream_hop, stream_latency = 2, 2

    def call(self, x):
        return tf.concat([x[:, i : tf.shape(x)[1] - 3 + i : 2] for i in range(4)], axis=2)

    def compute_output_shape(self, shape):
        return shape[0], None, 4 * shape[2]

    def stream_state(self, shape):
        return {"last": 2 * shape[2]}

    def stream_call(self, x, state, context):
        hops, (last,) = tf.reshape(x, [tf.shape(x)[0], -1, 2 * x.shape[2]]), state
        if context.mask is None:
            before = tf.concat([last[:, None], hops], axis=1)
        else:
            order = tf.argsort(tf.cast(~context.mask[:, ::2], "int32"), stable=True)
            packed = tf.concat([last[:, None], tf.gather(hops, order, batch_dims=1)], axis=1)
            seen = tf.cumsum(tf.cast(context.mask[:, ::2], "int32"), axis=1)
            before = tf.gather(packed, tf.pad(seen, [[0, 0], [1, 0]]), batch_dims=1)
        return tf.concat([before[:, :-1], hops], axis=2), [before[:, -1]]


def picture(x):
    x = layers.ZeroPadding2D(((1, 0), (1, 1)))(layers.Reshape((-1, 4, 1))(x))
    x = layers.Conv2D(2, 3, strides=(2, 1), activation="tanh")(x)
    x = layers.MaxPooling2D((1, 2), padding="same")(x)
    return layers.Reshape((-1, 4))(layers.Permute((1, 3, 2))(x))


def dilated_picture(x):
    x = layers.DepthwiseConv2D((3, 2), dilation_rate=2)(layers.Reshape((-1, 4, 1))(x))
    return layers.TimeDistributed(layers.Flatten())(x)


def residual(x):
    return layers.Add()([layers.Conv1D(4, 3, dilation_rate=2)(x), layers.Cropping1D((4, 0))(x)])


def separable(x):
    x = layers.SeparableConv1D(3, 3, strides=2)(layers.ZeroPadding1D((2, 0))(x))
    return layers.DepthwiseConv1D(2, depth_multiplier=2)(x)


def two_strides(x):
    x = layers.MaxPooling1D(2)(layers.Conv1D(3, 2, activation="tanh")(x))
    return layers.Conv1D(3, 3, strides=2, padding="causal")(layers.AveragePooling1D(2, 1)(x))


def pyramid(x):
    return layers.Reshape((-1, 6))(rb.layers.GRU(2, return_sequences=True)(x))


def unet(x):
    coarse = layers.Conv1D(3, 4, strides=2, padding="same", activation="tanh")(x)
    return x * layers.Conv1DTranspose(4, 4, strides=2, padding="same")(coarse)


def chomped(x):
    """As in PyTorch, both ends are padded, and the end is then cut off again."""
    return layers.Conv1D(3, 3)(layers.ZeroPadding1D(2)(x))[:, :-2]


def overlap_add(x):
    return layers.Cropping1D((0, 4))(layers.Conv1DTranspose(2, 6, strides=2)(x))


FRONTS = {
    "strided": (lambda x: layers.Conv1D(3, 4, strides=2, padding="causal")(x), 2, 0),
    "unpadded": (lambda x: layers.Conv1D(3, 5, strides=3)(x), 3, 3),
    "overlapping": (lambda x: layers.Conv1D(2, 7, strides=4)(x), 4, 4),
    "skipping": (lambda x: layers.Conv1D(3, 2, strides=4)(layers.Conv1D(2, 2)(x)), 4, 0),
    "residual": (residual, 1, 4),
    "separable": (separable, 2, 2),
    "picture": (picture, 2, 0),
    "two strides": (two_strides, 4, 4),
    "same pooling": (lambda x: layers.AveragePooling1D(2, padding="same")(x), 2, 0),
    "differences": (lambda x: (x[:, 1:] - x[:, :-1])[:, 1::2], 2, 2),
    "padded by ops": (lambda x: ops.pad(x, [[0, 0], [1, 0], [0, 1]])[:, :-1], 1, 0),
    "spectrogram": (lambda x: layers.STFTSpectrogram("magnitude", 6, 4)(x), 4, 4),
    "dilated picture": (dilated_picture, 1, 4),
    "groups": (lambda x: layers.Conv1D(4, 3, 2, "causal", groups=2, activation="tanh")(x), 2, 0),
    "pyramid": (pyramid, 3, 0),
    "frames": (lambda x: Frames()(layers.Conv1D(2, 3)(x)), 2, 4),
    "frames out of step": (lambda x: Frames()(x[:, 1:]), 2, 4),
    "chomped": (chomped, 1, 0),
    "overlap-add": (overlap_add, 1, 0),
    "samples": (lambda x: layers.Reshape((-1, 2))(layers.Conv1D(4, 2, strides=2)(x)), 2, 0),
    "waveform": (lambda x: ops.extract_sequences(x[..., 0], 5, 2), 2, 4),
    "first step": (lambda x: x - layers.Dense(4)(x[:, :1]), 1, 0),
}
# These give their last steps only when the stream is flushed.
LATE_FRONTS = {
    "centred": (lambda x: layers.Conv1D(3, 5, padding="same")(x), 1, 2),
    "centred residual": (lambda x: x + layers.MaxPooling1D(4, 1, "same")(x), 1, 2),
    "unet": (unet, 2, 3),
    "overhang": (lambda x: layers.Conv1DTranspose(2, 5, strides=2)(x), 1, 0),
    "leading zeros": (lambda x: layers.ZeroPadding1D((2, 0))(x), 1, 0),
    "centred spectrogram": (
        lambda x: layers.STFTSpectrogram("real", 8, 4, padding="same")(x),
        4,
        4,
    ),
}


def model_on(front, return_sequences=True, between=lambda x: x):
    """A GRU and a read-out on four features, with random weights."""
    x = keras.Input((None, 4), name="x")
    h = rb.layers.GRU(3, return_sequences=return_sequences)(
        between((FRONTS | LATE_FRONTS)[front][0](x))
    )
    return randomise(rb.Model(x, layers.Dense(2, name="y")(h)))
