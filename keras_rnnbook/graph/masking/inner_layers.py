"""Finds the masking layers and embeddings inside an unknown call, and the inputs that they read."""

from collections import defaultdict
from functools import partial, reduce
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, verification
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.ids import assert_known_ids, looks_up_its_inputs
from keras_rnnbook.graph.masking.per_step import is_masking_layer, mask_from_values
from keras_rnnbook.graph.masking.sandboxed_call import Lengths, SandboxedCall
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.ops import masks


class InputUse(NamedTuple):
    """An inner layer that is given one of the call's inputs unchanged, or one column of it."""

    layer: keras.Layer
    input_index: int
    column: int | None

    def select(self, xs: Tensors) -> tf.Tensor:
        """Return what the layer reads of the call's inputs."""
        x = xs[self.input_index]
        return x if self.column is None else x[..., self.column]


class InnerLayers:
    """What the layers inside an unknown call make of its inputs.

    Args:
        call: The call. It is run once, to see what its inner layers are given.
        lengths: A length that the call takes for each input that is a sequence, by index.

    Attributes:
        padding_values: For each input in whose values the call looks for padding, by index, a
            value that marks padding.
        hides_a_masking_layer: Whether a masking layer reads something that the call computes, so
            that only the call itself knows the mask.
    """

    def __init__(self, call: Call, lengths: Lengths) -> None:
        self._operation = call.operation
        layers = verification.layers_of(call.operation)
        embeddings = [layer for layer in layers if looks_up_its_inputs(layer)]
        masking_layers = [layer for layer in layers[1:] if is_masking_layer(layer)]
        watched = list(dict.fromkeys(masking_layers + embeddings))
        uses = _find_input_uses(call, watched, lengths) if watched else []

        self._id_uses = [use for use in uses if use.layer in embeddings]
        self._masking_uses = [
            use for use in uses if is_masking_layer(use.layer) and use.input_index in lengths
        ]
        reading_inputs = {use.layer for use in uses}
        self.hides_a_masking_layer = any(
            is_masking_layer(layer) and layer not in reading_inputs for layer in watched
        )
        self.padding_values = {
            use.input_index: _padding_value(use.layer) for use in self._masking_uses
        }
        if not self.padding_values and computes_own_mask(call.operation) and list(lengths) == [0]:
            self.padding_values = self._guess_padding_value(SandboxedCall(call), lengths)

    def vocabulary_size(self, index: int) -> int | None:
        """Return how many different ids an input may hold, or None if no embedding reads it."""
        sizes = [use.layer.input_dim for use in self._id_uses if use.input_index == index]
        return min(sizes, default=None)

    def find_mask(self, xs: Tensors, index: int) -> tf.Tensor:
        """Return the time steps of an input that any layer which masks it takes for valid."""
        uses = [use for use in self._masking_uses if use.input_index == index]
        if not uses:
            return masks.to_step_mask(tf.cast(self._operation.compute_mask(xs[0], None), tf.bool))
        step_masks = [
            masks.to_step_mask(mask_from_values(use.layer, use.select(xs))) for use in uses
        ]
        return reduce(tf.logical_or, step_masks)

    def assert_ids(self, xs: Tensors) -> Tensors:
        """Return a new list of the inputs, with assertions on the ids that embeddings read."""
        xs = list(xs)
        for layer, index, column in self._id_uses:
            xs[index] = assert_known_ids(layer, xs[index], column)
        return xs

    def _guess_padding_value(self, sandboxed: SandboxedCall, lengths: Lengths) -> dict[int, float]:
        """Try common padding values on the layer's own `compute_mask`, for its only sequence."""

        def is_masked(value: float) -> bool:
            (x,) = sandboxed.integer_inputs(lengths)
            x[:, 1] = value
            mask = self.find_mask(sandboxed.to_tensors([x], {}), 0).numpy()
            return mask.shape == x.shape[:2] and mask[0, 0] and not mask[0, 1]

        for value in (*verification.MISSING_VALUE_MARKERS, np.nan, _padding_value(self._operation)):
            if sandboxed.try_run(is_masked, value):
                return {0: value}
        return {}


def computes_own_mask(operation: object) -> bool:
    """Return whether a layer has a user's `compute_mask`, or inherits that of a masking layer."""
    if not isinstance(operation, keras.Layer) or is_masking_layer(operation):
        return False
    if isinstance(operation, keras.layers.Masking | MaskNaN):
        return True
    if isinstance(operation, keras.layers.Embedding) and operation.mask_zero:
        return True
    return _checks.is_user_defined(type(operation).compute_mask)


def makes_masks(operation: object) -> bool:
    """Return whether a mask may start within an operation."""
    layers = verification.layers_of(operation)
    return any(is_masking_layer(layer) or computes_own_mask(layer) for layer in layers)


def holds_embeddings(operation: object) -> bool:
    """Return whether an operation is an embedding, or has one within it."""
    return any(isinstance(x, keras.layers.Embedding) for x in verification.layers_of(operation))


def _find_input_uses(call: Call, layers: list[keras.Layer], lengths: Lengths) -> list[InputUse]:
    """Run a copy of the call, and compare what these layers are given with the call's inputs."""
    sandboxed = SandboxedCall(call)
    received = defaultdict[keras.Layer, Arrays](list)

    def record(layer: keras.Layer, inputs: tf.Tensor, *args: object, **kwargs: object) -> tf.Tensor:
        # An embedding that is called in reverse is given vectors, and not ids.
        in_reverse = kwargs.get("reverse") or any(x is True for x in args)
        if not in_reverse:
            received[layer].append(np.asarray(inputs))
        return type(layer).call(layer, inputs, *args, **kwargs)

    for layer in layers:
        vars(sandboxed.copies(layer))["call"] = partial(record, layer)
    # Two values tell the inputs apart, and nearly every vocabulary has them.
    xs = sandboxed.integer_inputs(lengths, top=2)
    sandboxed.try_call(xs, lengths)

    parts: list[tuple[int, int | None]] = [(index, None) for index in range(len(xs))]
    for index, x in enumerate(xs):
        if x.ndim > 2:
            parts += [(index, column) for column in range(x.shape[-1])]
    candidates = [InputUse(layer, index, column) for layer in received for index, column in parts]
    return [
        use
        for use in candidates
        if any(np.array_equal(use.select(xs), given) for given in received[use.layer])
    ]


def _padding_value(layer: keras.Layer) -> float:
    return np.nan if isinstance(layer, MaskNaN) else getattr(layer, "mask_value", 0)
