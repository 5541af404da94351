"""The maskers and embeddings within an unknown call, and the inputs that they read."""

from collections import defaultdict
from functools import partial, reduce
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, verification
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.ids import assert_known_ids, looks_up
from keras_rnnbook.graph.masking.per_step import is_masking_layer, unpadded
from keras_rnnbook.graph.masking.sandboxed_call import Lengths, SandboxedCall
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.ops import masks


class Reader(NamedTuple):
    layer: keras.Layer
    place: int  # of the input
    column: int | None

    def part(self, xs: Any) -> Any:
        return xs[self.place] if self.column is None else xs[self.place][..., self.column]


class InnerLayers:
    def __init__(self, call: Call, sequences: Lengths) -> None:
        self._operation, parts = call.operation, verification.layers_of(call.operation)
        lookups = list(filter(looks_up, parts))
        watched = list(dict.fromkeys([*filter(is_masking_layer, parts[1:]), *lookups]))
        found = _watch(call, watched, sequences) if watched else []
        self._maskers = [x for x in found if is_masking_layer(x.layer) and x.place in sequences]
        self._embeddings = [x for x in found if x.layer in lookups]
        # Whether a masker reads what the call has computed, so that only the call knows its mask.
        self.hides_a_masker = bool({*filter(is_masking_layer, watched)} - {x.layer for x in found})
        # For each input in whose values it finds padding, a value that marks it.
        self.padding_values = {x.place: _mark(x.layer) for x in self._maskers}
        if not self.padding_values and has_own_masks(call.operation) and [*sequences] == [0]:
            self.padding_values = self._own_mark(SandboxedCall(call), sequences)

    def vocabulary_size(self, place: int) -> int | None:
        return min((x.layer.input_dim for x in self._embeddings if x.place == place), default=None)

    def find(self, xs: Tensors, place: int) -> tf.Tensor:
        """The steps of an input that any of its readers takes for valid."""
        found = [unpadded(x.layer, x.part(xs)) for x in self._maskers if x.place == place]
        found = found or [tf.cast(self._operation.compute_mask(xs[0], None), tf.bool)]
        return reduce(tf.logical_or, map(masks.to_step_mask, found))

    def checked(self, xs: Tensors) -> Tensors:
        xs = list(xs)
        for layer, place, column in self._embeddings:
            xs[place] = assert_known_ids(layer, xs[place], column)
        return xs

    def _own_mark(self, sandboxed: SandboxedCall, sequences: Lengths) -> dict[int, float]:
        """The value at which the layer's own `compute_mask` masks a step."""

        def is_masked(mark: float) -> bool:
            (x,) = sandboxed.integer_inputs(sequences)
            x[:, 1] = mark
            mask = self.find(sandboxed.to_tensors([x], {}), 0).numpy()
            return mask.shape == x.shape[:2] and mask[0, 0] and not mask[0, 1]

        return next(
            (
                {0: x}
                for x in (*verification.MISSING_VALUE_MARKERS, np.nan, _mark(self._operation))
                if sandboxed.try_run(is_masked, x)
            ),
            {},
        )


def has_own_masks(operation: object) -> bool:
    """Whether it has a user's `compute_mask`, or that of a masker whose `call` is another."""
    if not isinstance(operation, keras.Layer) or is_masking_layer(operation):
        return False
    inherited = isinstance(operation, keras.layers.Masking | MaskNaN)
    inherited |= isinstance(operation, keras.layers.Embedding) and operation.mask_zero
    return inherited or _checks.is_user_defined(type(operation).compute_mask)


def makes_masks(operation: object) -> bool:
    """Whether a mask may start within it."""
    return any(is_masking_layer(x) or has_own_masks(x) for x in verification.layers_of(operation))


def holds_embeddings(operation: object) -> bool:
    return any(isinstance(x, keras.layers.Embedding) for x in verification.layers_of(operation))


def _watch(call: Call, layers: list[keras.Layer], sequences: Lengths) -> list[Reader]:
    """Runs the call, and compares what these layers are given with its inputs."""
    sandboxed, seen = SandboxedCall(call), defaultdict[keras.Layer, Arrays](list)

    def noted(layer: keras.Layer, inputs: tf.Tensor, *args: object, **kwargs: object) -> tf.Tensor:
        if not (kwargs.get("reverse") or any(x is True for x in args)):  # Those are no ids.
            seen[layer].append(np.asarray(inputs))
        return type(layer).call(layer, inputs, *args, **kwargs)

    for layer in layers:
        vars(sandboxed.copies(layer))["call"] = partial(noted, layer)
    sandboxed.try_call(xs := sandboxed.integer_inputs(sequences, top=2), sequences)
    parts: list[tuple[int, int | None]] = [(i, None) for i in range(len(xs))]
    parts += [(i, column) for i, x in enumerate(xs) if x.ndim > 2 for column in range(x.shape[-1])]
    readers = [Reader(layer, *part) for layer in seen for part in parts]
    return [x for x in readers if any(np.array_equal(x.part(xs), given) for given in seen[x.layer])]


def _mark(masker: keras.Layer) -> float:
    return np.nan if isinstance(masker, MaskNaN) else getattr(masker, "mask_value", 0)
