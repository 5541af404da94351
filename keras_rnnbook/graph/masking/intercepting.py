"""The strategy that runs a user's `call` as written, while the layers in it follow their rules."""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph.calls import Call, Signal
from keras_rnnbook.graph.masking.base import Training, mask_of, step_mask_of
from keras_rnnbook.graph.masking.strategies import PassMasksStrategy
from keras_rnnbook.graph.masking.table import find_known_rule
from keras_rnnbook.graph.timing import LengthMap
from keras_rnnbook.ops import masks


@dataclass
class _RunningCall:
    """What the intercepted layers need to know of the user's `call` that is under way.

    Attributes:
        mask: The latest mask that a sequence had. `tf.*` operations drop it from their results.
        training: The mode.
    """

    mask: tf.Tensor
    training: Training


_RUNNING_CALL: ContextVar[_RunningCall] = ContextVar("running_call")


class InterceptStrategy(PassMasksStrategy):
    """Runs a copy of a user's layer, in which every call of a known layer goes through its rule.

    It suits a call on one sequence whose work between those layers treats each time step alone.
    """

    def call_unmasked(self, xs: Tensors, training: Training) -> Tensors:
        # A mask may still start inside the call.
        all_valid = masks.materialize(None, xs[self.layout.groups[0][0]])
        return self.compute_outputs(xs, [all_valid], training)

    def compute_outputs(self, xs: Tensors, group_masks: list[Mask], training: Training) -> Tensors:
        running = _RunningCall(group_masks[0], self.training_mode(training))
        token = _RUNNING_CALL.set(running)
        try:
            ys = self.run(xs, training)
        finally:
            _RUNNING_CALL.reset(token)
        return [
            _compat.replace_mask(y, running.mask) if 1 in axes else y
            for y, axes in zip(ys, self.layout.axes, strict=True)
        ]

    def mask_output(
        self, y: tf.Tensor, mask: Mask, length_map: LengthMap, xs: Tensors
    ) -> tf.Tensor:
        return y  # `compute_outputs` has attached the mask.

    @cached_property
    def layer(self) -> Any:
        """A copy of the layer, in which the `__call__` of each built-in layer is intercepted."""
        copy_of = _compat.ShallowCopier()
        root = super().layer
        for layer in verification.layers_of(root):
            copy = copy_of(layer)
            _compat.share_losses(layer, copy)
            cls = type(layer)
            if layer is not root and not _checks.is_user_defined(cls):
                vars(copy)["original"] = _compat.Untracked(layer)
                members = {"__call__": _call_by_rule, "__module__": cls.__module__}
                object.__setattr__(copy, "__class__", type(cls.__name__, (cls,), members))
        return copy_of(root)


def _call_by_rule(copy: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the `__call__` of a layer's copy, and call the original by its mask rule."""
    layer = copy.original.value
    running = _RUNNING_CALL.get()
    symbolic_args, symbolic_kwargs = keras.tree.map_structure(_to_symbolic, (args, kwargs))
    signal_args, signal_kwargs = keras.tree.map_structure(
        _to_signal, (symbolic_args, symbolic_kwargs)
    )
    call = Call(layer, layer.name, signal_args, signal_kwargs, outputs=[])
    if not any(x.is_sequence for x in call.inputs) or _compat.is_graph(layer):
        # The copy runs, so that any layers within it are intercepted in turn.
        return type(layer).__call__(copy, *args, **kwargs)

    output_structure = layer.compute_output_spec(*symbolic_args, **symbolic_kwargs)
    call.outputs = [_to_signal(y) for y in keras.tree.flatten(output_structure)]
    rule = find_known_rule(call)
    if rule is None:
        return layer(*args, **kwargs)
    xs = filter(tf.is_tensor, keras.tree.flatten((args, kwargs)))
    ys = rule([_restore_mask(x, running.mask) for x in xs], running.training)
    masked_outputs = [y for y in ys if mask_of(y) is not None]
    if masked_outputs:
        running.mask = step_mask_of(masked_outputs[0])
    return keras.tree.pack_sequence_as(output_structure, ys)


def _restore_mask(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Attach the mask to a sequence of vectors that has none, if the two may be equally long."""
    if x.shape.rank <= 2 or mask_of(x) is not None:
        return x
    length = x.shape[1]
    may_be_equal = length != 1 and None in (length, mask.shape[1])
    return _compat.replace_mask(x, mask) if length == mask.shape[1] or may_be_equal else x


def _to_symbolic(x: Any) -> Any:
    return keras.KerasTensor(x.shape, x.dtype.name) if tf.is_tensor(x) else x


def _to_signal(x: Any) -> Any:
    """Return a signal in the place of a symbolic tensor. Integers count as a sequence of ids."""
    if not isinstance(x, keras.KerasTensor):
        return x
    return Signal("x", tuple(x.shape), x.dtype, is_sequence=len(x.shape) > 2 or "int" in x.dtype)
