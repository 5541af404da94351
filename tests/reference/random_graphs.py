"""Random models that look ahead, change their rate, and join branches, each from one seed."""

import random

import keras
import tensorflow as tf
from keras import layers, ops

import keras_rnnbook as rb
from reference.tools import randomise

WIDTH = 4


def convolution(r, x):
    stride = r.choice([1, 1, 2, 3])
    options = {"strides": stride, "dilation_rate": r.choice([1, 2]) if stride == 1 else 1}
    kind, padding = r.choice(
        [(layers.Conv1D, x) for x in ("same", "same", "valid", "causal")]
        + [(layers.SeparableConv1D, "same")]
    )
    return kind(WIDTH, r.randint(1, 5), padding=padding, activation="tanh", **options)(x)


def pooling(r, x):
    kind = r.choice([layers.MaxPooling1D, layers.AveragePooling1D])
    # Below zero, a maximum shows any padding that is taken for a value.
    return kind(r.randint(2, 4), r.randint(1, 3), r.choice(["same", "same", "valid"]))(x - 2) + 2


def transposed(r, x):
    size, stride, padding = r.randint(1, 6), r.randint(1, 3), r.choice(["same", "valid"])
    return layers.Conv1DTranspose(WIDTH, size, stride, padding, activation="tanh")(x)


def repeat(r, x):
    count = r.randint(2, 3)
    return layers.UpSampling1D(count)(x) if r.random() < 0.7 else ops.repeat(x, count, axis=1)


def reshape(r, x):
    return layers.Dense(WIDTH)(layers.Reshape((-1, r.choice([1, 2, 6, 8])))(x))


def pad(r, x):
    return layers.ZeroPadding1D((r.randint(0, 3), r.randint(0, 2)))(x)


def crop(r, x):
    first, cut = r.randint(0, 2), r.randint(0, 2)
    if r.random() < 0.5:
        return layers.Cropping1D((first, cut))(x)
    return x[:, first : -cut or None : r.randint(1, 2)]


def picture(r, x):
    size, strides = (r.randint(1, 3), r.randint(2, 3)), (r.randint(1, 2), r.randint(1, 2))
    layer = r.choice(
        [
            lambda: layers.Conv2D(2, size, strides, "same"),
            lambda: layers.Conv2DTranspose(2, size, strides, r.choice(["same", "valid"])),
            lambda: layers.MaxPooling2D(size, strides, "same"),
            lambda: layers.AveragePooling2D(size, strides, "same"),
            lambda: layers.UpSampling2D(strides),
        ]
    )()
    y = layer(layers.Reshape((-1, WIDTH, 1))(x))
    return layers.Dense(WIDTH, "tanh")(layers.Reshape((-1, y.shape[2] * y.shape[3]))(y))


def memory(r, x):
    return rb.layers.TDNN(WIDTH, r.randint(1, 2))(x)


def first_step(r, x):
    if r.random() < 0.5:
        return x - x[:, :1]
    start = layers.Dense(WIDTH, "tanh")(x[:, 0])
    return rb.layers.SRN(WIDTH, return_sequences=True)(x, initial_state=start)


class Scaled(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:])

    def call(self, x):
        return tf.nn.l2_normalize(x + 1, -1) * self.scale


class LearnedStart(Scaled):
    def call(self, x):
        return ops.tile(self.scale[None], (ops.shape(x)[0], 1))


class SetUp(layers.Conv1D):
    def __init__(self, size):
        super().__init__(WIDTH, size, padding="same")


def plain_code(r, x):
    lag = r.randint(1, 2)
    match r.randrange(5):
        case 0:
            return Scaled()(x)
        case 1:
            return layers.Lambda(lambda v: v[:, lag:] - 0.5 * v[:, :-lag])(x)
        case 2:
            return SetUp(lag + 1)(x)
        case 3:
            return ops.extract_sequences(x[..., 0], WIDTH, lag)
    return rb.layers.SRN(WIDTH, return_sequences=True)(x, initial_state=LearnedStart()(x))


def bands(r, x):
    """Runs a recurrence across the bands of each step, or along time for each band."""
    x, layer = layers.Reshape((-1, 2, 2))(x), rb.layers.SRN(2, return_sequences=True)
    if r.random() < 0.5:
        y = layers.TimeDistributed(rb.layers.Bidirectional(layer, "sum"))(x)
    else:
        y = layers.Permute((2, 1, 3))(layers.TimeDistributed(layer)(layers.Permute((2, 1, 3))(x)))
    return layers.Reshape((-1, WIDTH))(y)


def same_length(r, x):
    """A branch that is as long as its input, at least if that comes in whole hops."""
    size, stride = r.randint(2, 5), r.randint(2, 3)
    match r.randrange(5):
        case 0:
            return layers.Conv1D(WIDTH, size, padding="same", dilation_rate=r.randint(1, 2))(x)
        case 1:
            return layers.ZeroPadding1D((0, size))(x)[:, size:]
        case 2:
            return layers.UpSampling1D(stride)(memory(r, layers.MaxPooling1D(stride)(x)))
        case 3:
            coarse = layers.Conv1D(WIDTH, size, stride, "same", activation="tanh")(x)
            return layers.Conv1DTranspose(WIDTH, size, stride, "same")(memory(r, coarse))
    return layers.Conv1D(WIDTH, size)(layers.ZeroPadding1D(size - 1)(x))[:, : 1 - size]


def branches(r, x):
    other = same_length(r, x) if r.random() < 0.5 else x
    return layers.Add()([same_length(r, x), other])


STAGES = [convolution, pooling, transposed, repeat, reshape, pad, crop, picture, memory]
STAGES += [first_step, plain_code, plain_code, bands, branches, branches]
SUMMARIES = [layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D, lambda: lambda h: h[:, -1]]


def random_model(seed, stages=STAGES, front=lambda x: x):
    """Up to three stages on `(batch, time, WIDTH)`. A third of the models have a summary too."""
    r = random.Random(seed)
    h = front(x := keras.Input((None, WIDTH), name="x"))
    for _ in range(r.randint(1, 3)):
        h = r.choice(stages)(r, h)
    h = rb.layers.TDNN(2, 1, name="y")(h)
    return randomise(rb.Model(x, [h, r.choice(SUMMARIES)()(h)] if r.random() < 1 / 3 else h))
