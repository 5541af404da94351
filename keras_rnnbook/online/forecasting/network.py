"""The forecaster's network: the default one, and the learner that trains any."""

import math

import keras
import numpy as np

from keras_rnnbook.layers import LSTM
from keras_rnnbook.online.atomic import model_lock
from keras_rnnbook.online.learning.options import read_options
from keras_rnnbook.online.learning.session import Session
from keras_rnnbook.training import Model

_UNITS, _HEAD_UNITS = 16, 32
_FIRST_RATE, _LAST_RATE = 0.006, 0.001
_SETTLING = 5000  # steps, over which the learning rate falls
_HEADS = 2  # for the changes, and for what the linear part misses


def default_network(horizon: int, channels: int, known: int, seed: int) -> keras.Model:
    """An LSTM, and a head that sets each coming row's known inputs beside the LSTM's output."""
    seeds = iter(np.random.default_rng(seed).integers(2**30, size=4).tolist())

    def random() -> keras.Initializer:
        return keras.initializers.GlorotUniform(next(seeds))

    def unfolded(x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.layers.Reshape((-1, horizon, x.shape[-1] // horizon), dtype="float32")(x)

    def dense(units: int, start: keras.Initializer | str = "zeros") -> keras.Layer:
        return keras.layers.Dense(units, kernel_initializer=start, dtype="float32")

    x = keras.Input((None, 2 * channels + horizon * known), dtype="float32")
    near = keras.ops.concatenate([x[..., : channels + known], x[..., -channels:]], axis=-1)
    h = LSTM(
        _UNITS,
        return_sequences=True,
        kernel_initializer=random(),
        recurrent_initializer=keras.initializers.Orthogonal(seed=next(seeds)),
        dtype="float32",
    )(near)
    y = unfolded(dense(horizon * _HEADS * channels)(h))
    if known:
        coming = dense(_HEAD_UNITS, random())(unfolded(x[..., channels:-channels]))
        y += dense(_HEADS * channels)(
            keras.ops.silu(coming + dense(_HEAD_UNITS, random())(h)[:, :, None])
        )
    model = Model(x, y)
    rate = keras.optimizers.schedules.PolynomialDecay(_FIRST_RATE, _SETTLING, _LAST_RATE, power=2)
    model.compile(keras.optimizers.Adam(rate), "mse", gradient="rtrl", auto_scale_loss=False)
    return model


def make_session(model: keras.Model, update_every: int | None, horizon: int) -> Session:
    """Return the learner that trains a forecaster's network. The forecaster guards the readings."""
    options = read_options(model, update_every, delay=horizon, guard="updates")
    with model_lock(model):
        return Session(model, options)


def check_network(network: Session, horizon: int, channels: int, known: int) -> None:
    """Refuse a model that does not suit the feed."""
    model = network.compiled.model
    width = channels + horizon * known
    inputs = [x.shape for x in model.graph.inputs]
    outputs = [y.shape for y in model.graph.outputs]
    output_shapes = (horizon * channels,), (horizon, channels), (horizon, _HEADS * channels)
    fits = (
        model.at_input_rate
        and [x[2:] for x in inputs] in ([(width,)], [(width + channels,)])
        and [y[2:] for y in outputs] in [[shape] for shape in output_shapes]
    )
    if not fits:
        raise ValueError(
            f"Expected a model from (batch, time, {width}) to (batch, time, "
            f"{horizon * channels}), step for step: it reads {channels} channel(s) and "
            f"{known} known input(s) for each of {horizon} coming row(s), and forecasts each "
            f"channel in each. Received one from {inputs} to {outputs}."
        )


def run_network(network: Session, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Predict and learn. `targets` is `(time, heads, horizon, channels)`, and so is the result.

    A head that the model lacks gives zeros.
    """
    graph = network.compiled.model.graph
    (x,), (y,) = graph.inputs, graph.outputs
    heads = math.prod(y.shape[2:]) // targets[0, 0].size
    used = targets[:, :heads].swapaxes(1, 2)
    flat = network.learn(inputs[None, :, : x.shape[-1]], used.reshape(1, -1, *y.shape[2:]))
    outputs = np.zeros(targets.shape)
    outputs[:, :heads] = keras.tree.flatten(flat)[0].reshape(used.shape).swapaxes(1, 2)
    return outputs
