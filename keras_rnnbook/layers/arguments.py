"""Checks and converts the mask and the initial state with which a recurrent layer is called."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask, Nested, State
from keras_rnnbook.engines import current_policy
from keras_rnnbook.ops import masks


def resolve_mask(
    layer: keras.Layer, sequences: Nested[tf.Tensor], mask: Nested[Mask], x: tf.Tensor
) -> Mask:
    """Return the one boolean mask of `x`, which is `sequences` joined along their features."""
    if mask is None:  # Keras passes no mask to a call that has a second tensor argument.
        mask = keras.tree.map_structure(_compat.get_mask, sequences)
    expected_shape = x.shape[:2]
    combined = None
    for part in keras.tree.flatten(mask):
        if part is None:
            continue
        if not expected_shape.is_compatible_with(part.shape):
            raise ValueError(
                f"Expected a mask of shape (batch, time) = {tuple(expected_shape)} for "
                f"{_checks.describe(layer)}. Received shape {tuple(part.shape)}."
            )
        if not expected_shape.is_fully_defined():
            part = _assert_shape_at_run_time(layer, "mask", part, tf.shape(x)[:2])
        combined = masks.intersect(combined, tf.cast(part, tf.bool))
    return combined


def resolve_state(
    layer: keras.Layer, state_sizes: Mapping[str, int], state: Nested[tf.Tensor], x: tf.Tensor
) -> State:
    """Return an initial state as a flat list, with the dtype and the batch size of `x`."""
    check_state_shapes(layer, state_sizes, state, batch_size=x.shape[0])
    tensors = [tf.cast(tf.convert_to_tensor(s), x.dtype) for s in keras.tree.flatten(state)]
    if x.shape[0] is not None and all(tensor.shape.is_fully_defined() for tensor in tensors):
        return tensors
    return [
        _assert_shape_at_run_time(layer, "state", tensor, [tf.shape(x)[0], size])
        for tensor, size in zip(tensors, state_sizes.values(), strict=True)
    ]


def check_state_shapes(
    layer: keras.Layer, state_sizes: Mapping[str, int], state: object, batch_size: int | None
) -> None:
    """Raise a ValueError if the static shapes of a state do not suit the layer."""
    expected = {name: (batch_size, size) for name, size in state_sizes.items()}
    received = [tuple(tensor.shape) for tensor in keras.tree.flatten(state)]
    if len(received) == len(expected) and all(
        tf.TensorShape(shape).is_compatible_with(other)
        for shape, other in zip(expected.values(), received, strict=True)
    ):
        return
    advice = " A stateful layer needs the same batch size each time." if layer.stateful else ""
    raise ValueError(
        f"Expected the state of {_checks.describe(layer)} to have the shapes {expected}. "
        f"Received shapes {received}.{advice}"
    )


def _assert_shape_at_run_time(
    layer: keras.Layer, name: str, tensor: tf.Tensor, shape: tf.Tensor
) -> tf.Tensor:
    """Return a tensor that fails unless it has this shape, where it would else be broadcast."""
    if current_policy().portable:
        return tensor
    assertions = []
    if not _compat.inside_xla():  # XLA ignores assertions, but the reshape still fails.
        has_shape = tf.reduce_all(tf.shape(tensor) == shape)
        expectation = f"Expected the {name} of {_checks.describe(layer)} to have the shape"
        message = [expectation, shape, "Received:", tf.shape(tensor)]
        assertions.append(tf.raw_ops.Assert(condition=has_shape, data=message))
    with tf.control_dependencies(assertions):
        return tf.ensure_shape(tf.reshape(tensor, shape), tensor.shape)
