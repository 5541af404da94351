"""What a learner does between a raw feed and its model: it guards and standardises measurements."""

import copy
import math
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Signal, padding_value, vocabulary_size
from keras_rnnbook.graph.nonfinite import nonfinite_steps
from keras_rnnbook.online.learning.options import LearnerOptions
from keras_rnnbook.online.learning.time_steps import Steps, nan_unless, shape_in_hop
from keras_rnnbook.online.preprocessing.guard import GuardOptions
from keras_rnnbook.online.preprocessing.preprocessor import (
    Preprocessed,
    Preprocessor,
    PreprocessorState,
)
from keras_rnnbook.ops import accumulation_dtype, masks
from keras_rnnbook.training import Objective, is_distance

# By the index of the model's input, or by that of the loss.
PreprocessorStates = dict[int, PreprocessorState]


class PreparedInputs(NamedTuple):
    steps: Steps  # with the inputs as the model takes them
    events: Tensors  # the guard's, for each preprocessed input: `(batch, input steps, channels)`
    nonfinite: tf.Tensor  # `(batch, input steps)`: those that were masked for a NaN or an infinity


class PreparedTargets(NamedTuple):
    steps: Steps  # with the targets as the losses take them
    readings: dict[int, Preprocessed]  # for each preprocessed target, by the index of its loss
    real: Tensors  # for each measured target: its raw values, with NaN where none is to be scored


class Feed:
    """The preprocessing of a learner's inputs and targets. It holds no state.

    Attributes:
        inputs: A preprocessor for each input that holds measurements, and not ids, by its index.
        measured: For each loss that is a distance, by its index, the index of its output.
        targets: A preprocessor for the target of each such loss, by the index of the loss.
    """

    def __init__(self, objective: Objective, options: LearnerOptions) -> None:
        self._model = model = objective.model
        self._guards_readings = options.guard is True
        guard = GuardOptions(self._guards_readings, self._guards_readings, options.error_codes)

        self.inputs: dict[int, Preprocessor] = {}
        for i, signal in enumerate(model.graph.inputs):
            if not tf.as_dtype(signal.dtype).is_floating or vocabulary_size(signal):
                continue
            if options.standardize:
                _check_standardizable(signal)
            preprocessor = Preprocessor(0, guard, bool(options.standardize))
            if signal.is_sequence and preprocessor.is_needed:
                self.inputs[i] = preprocessor._replace(channels=math.prod(signal.shape[2:]))

        self.measured = _find_measured_outputs(objective)
        self.targets: dict[int, Preprocessor] = {}
        for i, output in self.measured.items():
            signal = model.graph.outputs[output]
            channels = math.prod(shape_in_hop(model, signal))
            standardize = options.standardize is True
            if standardize:
                _check_unbounded(model, signal)
            preprocessor = Preprocessor(channels, guard._replace(role="target"), standardize)
            if preprocessor.is_needed:
                self.targets[i] = preprocessor

    def without_outliers(self) -> "Feed":
        """Return a feed that takes no input for an outlier."""
        feed = copy.copy(self)
        feed.inputs = {
            i: x._replace(guard=x.guard._replace(find_outliers=False))
            for i, x in self.inputs.items()
        }
        return feed

    def prepare_inputs(
        self, states: PreprocessorStates, steps: Steps, length: tf.Tensor | None
    ) -> tuple[PreprocessorStates, PreparedInputs]:
        """Guard and standardise the first `length` hops, and mask those that are not finite."""
        model = self._model
        hop = model.clock.hop
        signals = model.graph.inputs
        raw = {i: _as_channels(steps.inputs[i], x.channels) for i, x in self.inputs.items()}
        has_reading: dict[Fraction, Mask] = {}  # in any of the inputs of each rate
        for i, x in raw.items():
            rate = signals[i].timing.hop
            is_finite = tf.reduce_any(tf.math.is_finite(x), axis=2)
            has_reading[rate] = masks.union(has_reading.get(rate), is_finite)

        inputs = list(steps.inputs)
        next_states = {}
        events = []
        for i, preprocessor in self.inputs.items():
            signal = signals[i]
            valid = model.clock.spread(steps.mask, signal.timing)
            is_padding = _is_padding(signal, raw[i])
            input_length = (
                None if length is None else length * model.clock.steps_per_hop(signal.timing)
            )
            next_states[i], readings = preprocessor(
                states[i], raw[i], valid & ~is_padding, input_length
            )
            # The guard holds a channel's last good reading, as long as any other still comes.
            is_usable = (
                has_reading[signal.timing.hop] if self._guards_readings else readings.is_good
            )
            x = nan_unless(is_usable, _for_model(readings))
            x = masks.select(is_padding, raw[i], x)  # Padding reaches the model as it is.
            inputs[i] = _shaped_like(tf.cast(x, signal.dtype), inputs[i])
            events.append(readings.events)

        steps = steps._replace(inputs=inputs)
        nonfinite = nonfinite_steps(model, steps.to_batch(model))
        nonfinite_hops = tf.reduce_any(tf.reshape(nonfinite, [nonfinite.shape[0], -1, hop]), axis=2)
        steps = steps._replace(mask=steps.mask & ~nonfinite_hops)
        return next_states, PreparedInputs(steps, events, nonfinite)

    def prepare_targets(
        self, states: PreprocessorStates, steps: Steps, length: tf.Tensor | None
    ) -> tuple[PreprocessorStates, PreparedTargets]:
        """Guard and standardise the targets of the first `length` hops."""
        counted = steps.mask
        for signal, x in zip(self._model.graph.inputs, steps.inputs, strict=True):
            if signal.is_sequence:
                counted &= ~_is_padding(signal, x)

        targets = list(steps.targets)
        next_states = {}
        readings = {}
        real = []
        for i, output in self.measured.items():
            y = steps.targets[i]
            is_real = masks.intersect(counted, tf.math.is_finite(y))
            if preprocessor := self.targets.get(i):
                raw = _as_channels(y, preprocessor.channels)
                next_states[i], readings[i] = preprocessor(states[i], raw, counted, length)
                dtype = accumulation_dtype(self._model.graph.outputs[output].dtype)
                target = nan_unless(readings[i].is_good, _for_model(readings[i]))
                targets[i] = _shaped_like(tf.cast(target, dtype), y)
                is_real = _shaped_like(readings[i].is_real, y)
            real.append(nan_unless(is_real, tf.cast(y, tf.float64)))
        return next_states, PreparedTargets(steps._replace(targets=targets), readings, real)

    def restore_units(self, outputs: Tensors, readings: dict[int, Preprocessed]) -> Tensors:
        """Return the outputs in the user's units, by the statistics before each time step."""
        outputs = list(outputs)
        for i, target in readings.items():
            if target.mean is not None:
                y = outputs[self.measured[i]]
                raw = target.mean + target.deviation * _as_channels(y, self.targets[i].channels)
                outputs[self.measured[i]] = _shaped_like(raw, y)
        return outputs


def _for_model(readings: Preprocessed) -> tf.Tensor:
    """Return the values that the model reads, with zero before a channel's first good one."""
    if readings.standard is not None:
        return readings.standard
    return masks.select(~tf.math.is_nan(readings.values), readings.values)


def _as_channels(x: tf.Tensor, channels: int) -> tf.Tensor:
    """Return `(batch, time, channels)` in float64."""
    return tf.reshape(tf.cast(x, tf.float64), [x.shape[0], -1, channels])


def _shaped_like(x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [like.shape[0], -1, *like.shape[2:]])


def _is_padding(signal: Signal, x: tf.Tensor) -> tf.Tensor:
    """Return the time steps of `(batch, time, ...)` that the model's own masking layer skips."""
    padding = padding_value(signal)
    if padding is None:
        return tf.constant(False)
    feature_axes = list(range(2, x.shape.rank))
    if np.isnan(padding):
        return tf.reduce_any(tf.math.is_nan(x), feature_axes)
    return tf.reduce_all(tf.cast(x, signal.dtype) == tf.cast(padding, signal.dtype), feature_axes)


def _find_measured_outputs(objective: Objective) -> dict[int, int]:
    """Return the index of the output of each loss that is a distance, by the index of the loss."""
    measured = {}
    for i, term in enumerate(objective.terms):
        signal = objective.model.graph.outputs[term.output]
        example_shape = (2, 3, *signal.shape[2:]) if signal.is_sequence else (2, *signal.shape[1:])
        with suppress(tf.errors.InvalidArgumentError):  # A loss may assert a range.
            if None not in example_shape and is_distance(term.loss, example_shape):
                measured[i] = term.output
    return measured


def _check_standardizable(signal: Signal) -> None:
    if any(isinstance(layer, keras.layers.Masking) for layer in signal.consumers):
        raise ValueError(
            f"Expected no `Masking` layer on input '{signal.name}', as a standardised reading "
            "could pass for its padding. Pass `mask=` to `learn`."
        )
    if not signal.is_sequence:
        raise ValueError(
            f"Expected input '{signal.name}' to have a time axis, along which it can be "
            f"standardised. Received shape {signal.shape}. Repeat it at each step."
        )


def _check_unbounded(model: PureModel, output: Signal) -> None:
    for rule in model.rules:
        if output not in rule.call.outputs:
            continue
        layer = getattr(rule.operation, "layer", rule.operation)  # inside a wrapper
        has_activation = getattr(layer, "activation", None) not in (None, keras.activations.linear)
        if has_activation or isinstance(layer, keras.layers.ReLU | keras.layers.Softmax):
            raise ValueError(
                "Expected a last layer without an activation, as standardised targets take any "
                f"sign and size. Received {_checks.describe(layer)}. End the model with a plain "
                '`Dense`, or pass `standardize="inputs"`.'
            )
