"""Verifies a mask rule: on padded inputs it must give what the call gives without the padding."""

from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Arrays
from keras_rnnbook.graph.masking.base import MaskRule, step_mask_of
from keras_rnnbook.graph.masking.inner_layers import InnerLayers
from keras_rnnbook.graph.masking.layout import SequenceLayout
from keras_rnnbook.graph.masking.sandboxed_call import Lengths, Masks, SandboxedCall, all_valid
from keras_rnnbook.graph.timing import window_of
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.verification import InputGenerator, Perturbation
from keras_rnnbook.verification.inputs import (
    AROUND_ZERO,
    DOMAINS,
    FRACTIONS,
    SCATTERED_PADDING_STEPS,
    Distribution,
    scattered_padding_mask,
    with_outliers,
)

# Only a long sequence shows a long lag. The first of these lengths that the call takes is used.
_LONG_LENGTHS = (1030, 260, 70)
_LONG_LENGTHS_FOR_STOCK_LOOPS = (70,)  # Keras's own loops are too slow for more.
_MAX_VALUES = 2**18  # in one batch element of the long example
_LENGTH_VARIANTS = 3  # The examples differ in length, so that some end within a frame.


class _Example(NamedTuple):
    inputs: Arrays
    padded_inputs: Arrays
    masks: Masks
    training: bool
    expected: Arrays  # from the inputs without padding, in the form of `PaddedExamples._run`


class PaddedExamples:
    """Padded inputs for an unknown call, with what the call gives on them without the padding.

    There is one example for each mode and each domain in which the call is finite and not random,
    and one long one. The object is false if there is none.
    """

    def __init__(
        self, sandboxed: SandboxedCall, layout: SequenceLayout, inner_layers: InnerLayers
    ) -> None:
        self._sandboxed = sandboxed
        self._layout = layout
        self._inner_layers = inner_layers
        self._operation = sandboxed.call.operation
        dtypes = [signal.dtype for signal in sandboxed.call.inputs]
        self._tolerance = verification.default_tolerance(self._operation, dtypes)
        self._metrics = _compat.layer_metrics(self._operation)
        self._examples = self._make_examples()

    def __bool__(self) -> bool:
        return bool(self._examples)

    @property
    def has_side_effects(self) -> bool:
        """Whether the call keeps a metric or adds a loss."""
        total_losses = [example.expected[-1] for example in self._examples]
        return bool(self._metrics) or any(total_losses)

    def verify(self, rule: MaskRule) -> bool:
        """Return whether there are examples, and a rule for the sandboxed call passes them all."""
        return bool(self) and all(self._passes(rule, example) for example in self._examples)

    def _passes(self, rule: MaskRule, example: _Example) -> bool:
        actual = self._sandboxed.try_run(
            self._run, rule, example.padded_inputs, example.masks, example.training
        )
        if actual is None:
            return False
        perturbed_run = partial(self._perturbed_result, example)
        return verification.outputs_agree(actual, example.expected, self._tolerance, perturbed_run)

    def _make_examples(self) -> list[_Example]:
        variants = [(distribution, False) for distribution in DOMAINS]
        layers = verification.layers_of(self._operation)
        if any("training" in _compat.call_parameters(layer) for layer in layers):
            variants += [(AROUND_ZERO, True), (FRACTIONS, True)]
        # Each plan lists the lengths to try for one example.
        steps = self._layout.steps
        plans = [
            (distribution, training, [steps - index % _LENGTH_VARIANTS or steps, steps])
            for index, (distribution, training) in enumerate(variants)
        ]
        plans.append((AROUND_ZERO, False, self._long_lengths()))
        examples = []
        for seed, (distribution, training, lengths) in enumerate(plans):
            for length in dict.fromkeys(lengths):
                example = self._make_example(seed, distribution, training, length)
                if example is not None:
                    examples.append(example)
                    break
        return examples

    def _long_lengths(self) -> list[int]:
        layers = verification.layers_of(self._operation)
        has_stock_loop = any(map(is_stock_recurrent, layers))
        lengths = _LONG_LENGTHS_FOR_STOCK_LOOPS if has_stock_loop else _LONG_LENGTHS
        shapes = self._sandboxed.input_shapes(self._layout.sequences())
        step_size = max(prod(shape[2:]) for shape in shapes if len(shape) > 1)
        window_spans = [window[0] for window in map(window_of, layers) if window]
        return [
            length + 2 * sum(window_spans)
            for length in lengths
            if length * step_size <= _MAX_VALUES and length > self._layout.steps
        ]

    def _make_example(
        self, seed: int, distribution: Distribution, training: bool, length: int
    ) -> _Example | None:
        """Return an example, or None if the call gives no usable result on such inputs."""
        generator = InputGenerator(seed)
        sequences = self._layout.sequences()
        inputs = self._generate(generator, dict.fromkeys(sequences, length), distribution)
        expected = self._sandboxed.try_run(self._unpadded_result, inputs, training)
        if not expected:
            return None
        padded_lengths = dict.fromkeys(sequences, length + SCATTERED_PADDING_STEPS)
        fillers = self._generate(generator, padded_lengths, distribution)
        padded_inputs = list(inputs)
        masks = {}
        for group_index, group in enumerate(self._layout.groups):
            mask = scattered_padding_mask(self._sandboxed.batch_size, length, seed + group_index)
            for index in group:
                padded = self._padding_for(index, fillers[index])
                padded[mask] = inputs[index].reshape(-1, *inputs[index].shape[2:])
                padded_inputs[index] = padded
                masks[index] = mask
        return _Example(inputs, padded_inputs, masks, training, expected)

    def _generate(
        self, generator: InputGenerator, lengths: Lengths, distribution: Distribution
    ) -> Arrays:
        """Return inputs without False or a whole number 0, from which a call may make a mask."""
        inputs = []
        shapes = self._sandboxed.input_shapes(lengths)
        for index, (signal, shape) in enumerate(
            zip(self._sandboxed.call.inputs, shapes, strict=True)
        ):
            id_count = self._inner_layers.vocabulary_size(index)
            dtype = tf.as_dtype(signal.dtype)
            if dtype.is_bool:
                x = np.ones(shape, bool)
            elif id_count or dtype.is_integer:
                nonzero_ids = min(id_count - 1, dtype.max) if id_count else None
                x = generator.sample(shape, dtype, distribution, nonzero_ids) + 1
            else:
                x = generator.sample(shape, dtype, distribution)
            inputs.append(np.asarray(x, dtype.as_numpy_dtype))
        return inputs

    def _padding_for(self, index: int, filler: np.ndarray) -> np.ndarray:
        """Return the values for the padded time steps of an input, from random ones."""
        padding_values = self._inner_layers.padding_values
        if index in padding_values or filler.dtype == bool:
            return np.full_like(filler, padding_values.get(index, False))
        if self._inner_layers.vocabulary_size(index) or not tf.as_dtype(filler.dtype).is_floating:
            return filler
        return with_outliers(filler)

    def _unpadded_result(self, inputs: Arrays, training: bool) -> Arrays | None:
        """Return what the call gives without padding, or None if that is random or not finite."""
        masks = all_valid(inputs, self._layout.sequences())
        first = self._run(self._sandboxed.plain_call, inputs, masks, training)
        second = self._run(self._sandboxed.plain_call, inputs, masks, training)
        is_stateful = bool(verification.state_variables(self._operation))
        is_repeatable = is_stateful or verification.outputs_agree(second, first, self._tolerance)
        return first if is_repeatable and all(map(verification.is_finite, first)) else None

    def _perturbed_result(self, example: _Example, perturb: Perturbation) -> Arrays:
        inputs = [
            x if self._inner_layers.vocabulary_size(index) else perturb(x)
            for index, x in enumerate(example.inputs)
        ]
        result = self._sandboxed.try_run(self._unpadded_result, inputs, example.training)
        return result or example.expected

    def _run(self, rule: MaskRule, inputs: Arrays, masks: Masks, training: bool) -> Arrays:
        """Return the valid values of each output, then the metrics, and last the total loss."""
        losses = _compat.collected_losses()
        losses.clear()
        for metric in self._metrics:
            for variable in metric.variables:
                variable.assign(tf.zeros(variable.shape, variable.dtype))
        outputs = rule(self._sandboxed.to_tensors(inputs, masks), training)
        values = [
            self._valid_values(output, time_axes, masks)
            for output, time_axes in zip(outputs, self._layout.axes, strict=True)
            if output is not None
        ]
        updated_metrics = [
            metric for metric in self._metrics if any(np.any(v.value) for v in metric.variables)
        ]
        metric_values = verification.to_arrays([metric.result() for metric in updated_metrics])
        total_loss = np.array(sum(float(tf.reduce_sum(loss)) for loss in losses))
        return [*values, *metric_values, total_loss]

    def _valid_values(
        self, output: tf.Tensor, time_axes: dict[int, int], masks: Masks
    ) -> np.ndarray:
        """Return an output's values at the valid time steps, flat.

        `time_axes` gives, for each axis that grows with the inputs, the group that it grows with.
        """
        if not time_axes:
            return np.asarray(output)
        elements = list(np.asarray(output))
        for axis, group in time_axes.items():
            mask = _output_mask(output) if axis == 1 else masks[self._layout.groups[group][0]]
            pairs = zip(mask, elements, strict=True)
            elements = [np.compress(valid, element, axis - 1) for valid, element in pairs]
        return np.concatenate([element.ravel() for element in elements])


def _output_mask(output: tf.Tensor) -> np.ndarray:
    """Return an output's mask. On unpadded inputs, one that Keras has handed on may not fit."""
    mask = step_mask_of(output)
    if mask is None or mask.shape != output.shape[:2]:
        return np.ones(output.shape[:2], bool)
    return np.asarray(mask, bool)
