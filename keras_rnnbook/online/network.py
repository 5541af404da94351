"""The forecaster's network: the default one, and the learner that trains any."""

import math
from collections.abc import Mapping

import keras
import numpy as np

from keras_rnnbook.layers import LSTM
from keras_rnnbook.online.learner import OnlineLearner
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


class Network(OnlineLearner):
    """Keeps what it has to tell until the forecaster's call is through."""

    def __init__(self, model: keras.Model, update_every: int | None, horizon: int) -> None:
        self.told: list[str] = []
        super().__init__(model, update_every, delay=horizon, guard="updates")

    def check(self, horizon: int, channels: int, known: int) -> None:
        pure, width = self._windows.pure, channels + horizon * known
        inputs, outputs = ([x.shape for x in xs] for xs in (pure.graph.inputs, pure.graph.outputs))
        shapes = (horizon * channels,), (horizon, channels), (horizon, _HEADS * channels)
        fitting = (
            pure.at_input_rate
            and [x[2:] for x in inputs] in ([(width,)], [(width + channels,)])
            and [y[2:] for y in outputs] in [[shape] for shape in shapes]
        )
        if not fitting:
            raise ValueError(
                f"Expected a model from (batch, time, {width}) to (batch, time, "
                f"{horizon * channels}), step for step: it reads {channels} channel(s) and "
                f"{known} known input(s) for each of {horizon} coming row(s), and forecasts each "
                f"channel in each. Received one from {inputs} to {outputs}."
            )
        self._check_setup()
        with self._current():  # A change to the model is refused now, before any row is taken.
            pass

    def forecast(self, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """`targets` is `(time, heads, horizon, channels)`. A missing head gives zeros."""
        (x,), (y,) = self._windows.pure.graph.inputs, self._windows.pure.graph.outputs
        heads = math.prod(y.shape[2:]) // targets[0, 0].size
        own = targets[:, :heads].swapaxes(1, 2)
        flat = self.learn(inputs[None, :, : x.shape[-1]], own.reshape(1, -1, *y.shape[2:]))
        outputs = np.zeros(targets.shape)
        outputs[:, :heads] = keras.tree.flatten(flat)[0].reshape(own.shape).swapaxes(1, 2)
        return outputs

    def arrays(self, with_model: bool) -> dict[str, np.ndarray]:
        with self._settled():
            return self._stored() if with_model else self._arrays()

    def check_loads(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._check_loads(arrays)

    def _tell(self, messages: list[str]) -> None:
        self.told += messages
