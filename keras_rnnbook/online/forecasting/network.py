"""The forecaster's network: the default one, and the learner that trains any."""

import json
import math
import re
from collections.abc import Hashable
from functools import lru_cache

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.layers import LSTM
from keras_rnnbook.online.atomic import model_lock
from keras_rnnbook.online.forecasting.ensemble import HEADS
from keras_rnnbook.online.learning.compiled import CompiledLearner
from keras_rnnbook.online.learning.options import read_options
from keras_rnnbook.online.learning.session import Session
from keras_rnnbook.training import Model

_LSTM_UNITS = 16
_HIDDEN_UNITS = 32
_FIRST_LEARNING_RATE = 0.006
_LAST_LEARNING_RATE = 0.001
_DECAY_STEPS = 5000
_CACHED_TEMPLATES = 64


def default_network(horizon: int, channels: int, known_inputs: int, seed: int) -> keras.Model:
    """Return a compiled LSTM, with a hidden layer that reads each lead's known inputs beside it.

    Its inputs are those of `Examples`, and its outputs `(batch, time, horizon, heads * channels)`.
    They start at zero, so at first it corrects nothing.
    """
    seeds = iter(np.random.default_rng(seed).integers(2**30, size=4).tolist())

    def glorot() -> keras.Initializer:
        return keras.initializers.GlorotUniform(next(seeds))

    def split_by_lead(x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.layers.Reshape((-1, horizon, x.shape[-1] // horizon), dtype="float32")(x)

    def dense(units: int, initializer: keras.Initializer | str = "zeros") -> keras.Layer:
        return keras.layers.Dense(units, kernel_initializer=initializer, dtype="float32")

    inputs = keras.Input((None, 2 * channels + horizon * known_inputs), dtype="float32")
    level_and_next_known = inputs[..., : channels + known_inputs]
    next_change = inputs[..., -channels:]
    lstm = LSTM(
        _LSTM_UNITS,
        return_sequences=True,
        kernel_initializer=glorot(),
        recurrent_initializer=keras.initializers.Orthogonal(seed=next(seeds)),
        dtype="float32",
        name="lstm",  # It names the state, which all default networks must name alike.
    )
    states = lstm(keras.ops.concatenate([level_and_next_known, next_change], axis=-1))
    outputs = split_by_lead(dense(horizon * HEADS * channels)(states))
    if known_inputs:
        known = split_by_lead(inputs[..., channels:-channels])
        from_known = dense(_HIDDEN_UNITS, glorot())(known)
        from_states = dense(_HIDDEN_UNITS, glorot())(states)[:, :, None]
        outputs += dense(HEADS * channels)(keras.ops.silu(from_known + from_states))

    model = Model(inputs, outputs)
    schedule = keras.optimizers.schedules.PolynomialDecay(
        _FIRST_LEARNING_RATE, _DECAY_STEPS, _LAST_LEARNING_RATE, power=2
    )
    model.compile(keras.optimizers.Adam(schedule), "mse", gradient="rtrl", auto_scale_loss=False)
    return model


def make_session(model: keras.Model, update_every: int | None, horizon: int) -> Session:
    """Return the learner that trains a forecaster's network. The forecaster guards the readings."""
    options = read_options(model, update_every, delay=horizon, guard="updates")
    with model_lock(model):
        return Session(model, options)


def borrow_traces(network: Session, horizon: int, channels: int, known_inputs: int) -> None:
    """Let a default network run the traces of all like it, which saves seconds and memory.

    The model must just have been made or loaded, so that its config says all that it computes.
    """
    is_functional = isinstance(network.keras_model, _compat.Functional)
    if not is_functional or tf.distribute.has_strategy():  # A strategy has other variables.
        return
    compiled = network.compiled
    settings = _compat.xla_is_supported(), keras.config.floatx(), keras.config.epsilon()
    update_every = compiled.options.update_every
    template, description = _make_template(horizon, channels, known_inputs, update_every, settings)
    if _describe(compiled) == description:
        compiled.template = template


@lru_cache(_CACHED_TEMPLATES)
def _make_template(
    horizon: int, channels: int, known_inputs: int, update_every: int, settings: Hashable
) -> tuple[CompiledLearner, object]:
    """Read a default network that no user can change. `settings` is only part of the key."""
    model = default_network(horizon, channels, known_inputs, seed=0)
    compiled = make_session(model, update_every, horizon).compiled
    return compiled, _describe(compiled)


def _describe(compiled: CompiledLearner) -> object:
    """Return what a learner computes, without the seeds and the names that Keras has made up."""
    model = compiled.keras_model
    text = json.dumps(keras.saving.serialize_keras_object(model))
    for i, part in enumerate([model, model.optimizer, *model.operations]):
        text = text.replace(json.dumps(part.name), str(i))
    text = re.sub(r'"(seed|shared_object_id)": \d+', "", text)
    return text, compiled.options, list(compiled.model.state_specs)


def check_network(network: Session, horizon: int, channels: int, known_inputs: int) -> None:
    """Refuse a model that does not suit the feed."""
    model = network.compiled.model
    input_shapes = [x.shape for x in model.graph.inputs]
    output_shapes = [y.shape for y in model.graph.outputs]
    width = channels + horizon * known_inputs
    # The last of each is that of the default network.
    valid_inputs = [(width,), (width + channels,)]
    valid_outputs = [(horizon * channels,), (horizon, channels), (horizon, HEADS * channels)]
    fits = (
        model.at_input_rate
        and len(input_shapes) == len(output_shapes) == 1
        and input_shapes[0][2:] in valid_inputs
        and output_shapes[0][2:] in valid_outputs
    )
    if not fits:
        raise ValueError(
            f"Expected a model from (batch, time, {width}) to (batch, time, "
            f"{horizon * channels}), step for step: it reads {channels} channel(s) and "
            f"{known_inputs} known input(s) for each of {horizon} coming row(s), and forecasts "
            f"each channel in each. Received one from {input_shapes} to {output_shapes}."
        )


def run_network(network: Session, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Predict and learn over some time steps.

    A user's model may read only the first features, and may have only the first head.

    Args:
        network: The learner.
        inputs: `(time, features)`.
        targets: `(time, heads, horizon, channels)`.

    Returns:
        The outputs in the shape of `targets`, with zeros for a head that the model lacks.
    """
    graph = network.compiled.model.graph
    width = graph.inputs[0].shape[-1]
    output_shape = graph.outputs[0].shape[2:]
    heads = math.prod(output_shape) // targets[0, 0].size
    by_lead = targets[:, :heads].swapaxes(1, 2)
    predictions = network.learn(inputs[None, :, :width], by_lead.reshape(1, -1, *output_shape))
    outputs = np.zeros(targets.shape)
    outputs[:, :heads] = keras.tree.flatten(predictions)[0].reshape(by_lead.shape).swapaxes(1, 2)
    return outputs
