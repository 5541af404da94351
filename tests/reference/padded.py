"""Holds a model on a padded batch to stock Keras on each of its sequences alone."""

import warnings

import keras
import numpy as np
import tensorflow as tf
from keras import layers as K
from keras import ops

import keras_rnnbook as rb
from keras_rnnbook.engines import StaticUnrollPolicy, use_policy
from reference.tools import assert_close, hide, normal, randomise

SEQ = {"return_sequences": True}
WIDTH = 4
# Right padding, left padding, holes, both ends, and none.
ROWS = [
    "11111111111000000",
    "00001111111111111",
    "10110111001101110",
    "00111111111111000",
    "1" * 17,
]
MASK = np.array([[step == "1" for step in row] for row in ROWS])


class Centring(K.Layer):
    """It reads all steps, and knows nothing of masks."""

    def call(self, x):
        return x - tf.reduce_mean(x, axis=1, keepdims=True)


class Positions(K.Layer):
    def call(self, x):
        return x + tf.sin(tf.range(tf.shape(x)[1], dtype=x.dtype))[:, None]


class Gated(K.Layer):
    """A block of stock layers, whose `call` can be traced."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.conv, self.gate = K.Conv1D(WIDTH, 3, padding="same"), K.Dense(WIDTH, "sigmoid")

    def call(self, x):
        return self.conv(x) * self.gate(x)


class Frames(K.Layer):
    def call(self, x):
        return tf.reduce_mean(tf.signal.frame(x, 3, 2, axis=1), axis=2)


def unet(h):
    coarse = K.Conv1D(WIDTH, 3, padding="same")(K.UpSampling1D(2)(h))
    return h + K.MaxPooling1D(2)(coarse)


def attention_pooling(h):
    return ops.sum(K.Softmax(axis=1)(K.Dense(1)(h)) * h, axis=1)


# Each maps `(batch, time, WIDTH)` to the same shape.
KEEPING = {
    "dense": lambda h: K.Dense(WIDTH, "tanh")(h),
    "keras.ops": lambda h: ops.tanh(h) * 2,
    "logarithm": lambda h: ops.log(K.Dense(WIDTH)(h) ** 2 * h * h + h * h),
    "sum of branches": lambda h: h + rb.layers.TDNN(WIDTH, 2)(h),
    "concatenation": lambda h: K.Dense(WIDTH)(K.Concatenate()([h, ops.exp(-h * h)])),
    "causal convolution": lambda h: K.Conv1D(WIDTH, 3, padding="causal", dilation_rate=2)(h),
    "centred convolution": lambda h: K.Conv1D(WIDTH, 4, padding="same")(h),
    "separable convolution": lambda h: K.SeparableConv1D(WIDTH, 3, padding="same")(h),
    "centred maximum": lambda h: K.MaxPooling1D(3, 1, "same")(h),
    "centred average": lambda h: K.AveragePooling1D(3, 1, "same")(h),
    "gru": lambda h: rb.layers.GRU(WIDTH, **SEQ)(h),
    "bidirectional": lambda h: rb.layers.Bidirectional(rb.layers.SRN(WIDTH // 2, **SEQ))(h),
    "backwards": lambda h: rb.layers.SRN(WIDTH, go_backwards=True, **SEQ)(h) + h,
    "stock lstm": lambda h: K.LSTM(WIDTH, **SEQ)(h),
    "stock bidirectional": lambda h: K.Bidirectional(K.SimpleRNN(WIDTH // 2, **SEQ))(h),
    "self-attention": lambda h: K.MultiHeadAttention(2, 3)(h, h),
    "attention": lambda h: K.Attention()([h, K.Dense(WIDTH)(h)]),
    "layer normalization": lambda h: K.LayerNormalization()(h),
    "group normalization": lambda h: K.GroupNormalization(2)(h),
    "time distributed": lambda h: K.TimeDistributed(K.Dense(WIDTH))(h),
    "running sum": lambda h: ops.cumsum(h, axis=1) / 4,
    "mean removed": lambda h: h - ops.mean(h, axis=1, keepdims=True),
    "reversal": lambda h: h[:, ::-1] - h,
    "nested model": lambda h: keras.Sequential([K.Conv1D(WIDTH, 2, padding="same")])(h),
    "down and up": unet,
    "lambda": lambda h: K.Lambda(lambda x: tf.sin(x))(h),
    "own statistics": lambda h: Centring()(h),
    "own positions": lambda h: Positions()(h),
    "own block": lambda h: Gated()(h),
}
# Each gives another number of steps: no fewer than four for nine.
RESIZING = {
    "valid convolution": lambda h: K.Conv1D(WIDTH, 3)(h),
    "causal stride": lambda h: K.Conv1D(WIDTH, 3, strides=2, padding="causal")(h),
    "centred stride": lambda h: K.Conv1D(WIDTH, 4, strides=2, padding="same")(h),
    "maximum": lambda h: K.MaxPooling1D(2)(h),
    "centred average of three": lambda h: K.AveragePooling1D(3, 2, "same")(h),
    "transposed convolution": lambda h: K.Conv1DTranspose(WIDTH, 3, 2)(h),
    "every other step": lambda h: h[:, ::2],
    "differences": lambda h: h[:, 1:] - h[:, :-1],
    "last steps": lambda h: h[:, -4:],
    "cropping": lambda h: K.Cropping1D((1, 2))(h),
    "zero padding": lambda h: K.ZeroPadding1D((1, 2))(h),
    "split steps": lambda h: K.Dense(WIDTH)(K.Reshape((-1, 2))(h)),
    "end to end": lambda h: K.Concatenate(axis=1)([h, -h]),
    "own frames": lambda h: Frames()(h),
}
SUMMARIES = {
    "lstm": lambda h: rb.layers.LSTM(2)(h),
    "average": lambda h: K.GlobalAveragePooling1D()(h),
    "largest": lambda h: K.GlobalMaxPooling1D()(h),
    "last step": lambda h: h[:, -1],
    "first step": lambda h: h[:, 0],
    "deviation": lambda h: ops.std(h, axis=1),
    "attention pooling": attention_pooling,
    "dot": lambda h: K.Dot(axes=1)([K.Dense(1)(h), h])[:, 0],
}


def read_out():
    """A layer that shows any fault in the mask that it is given. Unlike a GRU, it has no loop."""
    return rb.layers.TDNN(2, 2)


def model_of(*parts, seed=0):
    x = keras.Input((None, 3))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Layer .* does not support masking")
        h = K.Dense(WIDTH)(rb.layers.MaskNaN()(x))
        for part in parts:
            h = part(h)
    return randomise(rb.Model(x, h), seed=seed)


def without_masker(model):
    def stand_in(layer):
        return K.Identity() if isinstance(layer, rb.layers.MaskNaN) else layer

    def call(layer, *args, mask=None, **kwargs):
        return layer(*args, **kwargs)

    stock = keras.Model(model.inputs[0], model.outputs[0])
    return keras.models.clone_model(stock, clone_function=stand_in, call_function=call)


def valid_rows(y):
    mask = getattr(y, "_keras_mask", None)
    return [row if mask is None else tf.boolean_mask(row, mask[i]) for i, row in enumerate(y)]


def assert_padding_changes_nothing(model, alone=None, x=None, padded=None, mask=MASK, run=None):
    """In outputs and gradients. `alone` is the truth, by default stock Keras on the same graph."""
    alone = alone or without_masker(model)
    x = normal(*mask.shape, 3, dtype="float32") if x is None else x
    padded = hide(x, mask) if padded is None else padded

    def with_gradients(rows):
        with tf.GradientTape() as tape:
            ys = rows()
            loss = sum(tf.reduce_sum(tf.sin(y)) for y in ys)
        gradients = tape.gradient(loss, model.trainable_weights, unconnected_gradients="zero")
        return ys, list(map(tf.convert_to_tensor, gradients))

    def unpadded(i):
        return keras.tree.map_structure(lambda x: x[i, mask[i]][None], x)

    # Running the reference step by step saves compiling a loop for each length.
    with warnings.catch_warnings(action="ignore"), use_policy(StaticUnrollPolicy()):
        ys, gradients = with_gradients(lambda: [alone(unpadded(i))[0] for i in range(len(mask))])
    found = with_gradients(lambda: valid_rows((run or model)(padded)))
    assert_close(found[0], ys, 1e-4)
    scale = max(1, *(np.abs(g).max() for g in gradients))
    assert_close([g / scale for g in found[1]], [g / scale for g in gradients], 1e-4)
