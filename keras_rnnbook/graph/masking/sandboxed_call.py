"""Runs a call whose code is unknown on test inputs, without any effect on the user's layer."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Arrays, T, Tensors
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.masking.base import MaskRule
from keras_rnnbook.verification.inputs import InputGenerator, counting_numbers

# The keys of both are indices into a call's inputs.
Lengths: TypeAlias = dict[int, int]
Masks: TypeAlias = dict[int, np.ndarray]

_NOISE_ATTRIBUTES = ("dropout", "rate", "recurrent_dropout", "stddev")
# In a user's subclass of one of these, those attributes still mean an amount of noise.
_NOISE_LAYERS = (
    keras.layers.AlphaDropout,
    keras.layers.Dropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
)
_DEFAULT_BATCH_SIZE = 2
_FREE_AXIS_SIZE = 4


class PlainCall(MaskRule):
    """Makes the call as Keras does, but without its warning that a layer does not take masks."""

    @cached_property
    def layer(self) -> Any:
        layer = super().layer
        return _compat.mask_accepting_view(layer) if isinstance(layer, keras.Layer) else layer


class SandboxedCall:
    """A copy of a call, without dropout or other noise, that can be run on test inputs.

    Attributes:
        call: The call, with the copy as its operation.
        copies: Gives the copy of any layer within the original operation.
        plain_call: The rule that makes the call as Keras does.
        batch_size: The batch size of the test inputs.
    """

    def __init__(self, call: Call) -> None:
        self.copies = _compat.ShallowCopier()
        self.call = replace(call, operation=self.copies(call.operation))
        for layer in verification.layers_of(self.call.operation):
            _turn_off_noise(layer)
        self.plain_call = PlainCall(self.call)
        declared_batch_sizes = (x.shape[0] for x in call.inputs if x.shape and x.shape[0])
        self.batch_size = next(declared_batch_sizes, _DEFAULT_BATCH_SIZE)

    def try_run(self, function: Callable[..., T], *args: object) -> T | None:
        """Return `function(*args)`, run in the sandbox, or None if it raises an error."""

        def run() -> T:
            sandbox = verification.sandbox(self.call.operation, vary_constant_weights=True)
            with sandbox, _compat.ignore_mask_warnings():
                return function(*args)

        try:
            return verification.run_isolated(run)
        except Exception:
            return None

    def try_call(self, inputs: Arrays, sequences: Collection[int]) -> Any:
        """Return the call's nested outputs on unpadded inputs, or None if it refuses them.

        Args:
            inputs: One array for each input of the call.
            sequences: The indices of those that get a mask, in which every time step is valid.
        """

        def call() -> Any:
            tensors = self.to_tensors(inputs, all_valid(inputs, sequences))
            args, kwargs = self.plain_call.arguments(tensors, False)
            return self.plain_call.layer(*args, **kwargs)

        return self.try_run(call)

    def input_shapes(self, lengths: Lengths) -> list[list[int]]:
        """Return a shape for each input, in which the sequences have the given lengths."""
        shapes = []
        for index, signal in enumerate(self.call.inputs):
            shape = [size or _FREE_AXIS_SIZE for size in signal.shape]
            if shape and signal.shape[0] is None:
                shape[0] = self.batch_size
            if len(shape) > 1 and lengths.get(index):
                shape[1] = lengths[index]
            shapes.append(shape)
        return shapes

    def integer_inputs(self, lengths: Lengths, top: int = 1) -> Arrays:
        """Return inputs of whole numbers from 1 to `top`, which nearly every layer takes."""
        generator = InputGenerator()
        inputs = []
        for signal, shape in zip(self.call.inputs, self.input_shapes(lengths), strict=True):
            numbers = generator.sample(shape, "int64", counting_numbers(top))
            dtype = bytes if signal.dtype == "string" else tf.as_dtype(signal.dtype).as_numpy_dtype
            inputs.append(numbers.astype(dtype))
        return inputs

    def to_tensors(self, inputs: Arrays, masks: Masks) -> Tensors:
        """Return the inputs as tensors that carry the masks."""
        pairs = zip(inputs, self.call.inputs, strict=True)
        tensors = [tf.constant(x, signal.dtype) for x, signal in pairs]
        for index, mask in masks.items():
            _compat.set_mask(tensors[index], tf.constant(mask))
        return tensors


def all_valid(inputs: Arrays, sequences: Collection[int]) -> Masks:
    """Return a mask without padding for each of the inputs whose index is in `sequences`."""
    return {index: np.ones(inputs[index].shape[:2], bool) for index in sequences}


def _turn_off_noise(layer: keras.Layer) -> None:
    if isinstance(layer, _NOISE_LAYERS) or not _checks.is_user_defined(type(layer)):
        for name in _NOISE_ATTRIBUTES:
            if isinstance(vars(layer).get(name), float):
                vars(layer)[name] = 0.0
