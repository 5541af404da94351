"""Runs a user's `call` as it is written, while the layers that it calls follow their rules."""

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
from keras_rnnbook.graph.masking.table import known_rule
from keras_rnnbook.graph.masking.windows import LengthMap
from keras_rnnbook.ops import masks


@dataclass
class _Run:
    mask: tf.Tensor  # the last that a sequence had; `tf.*` operations drop it
    training: Training


_RUN: ContextVar[_Run] = ContextVar("run")


class InterceptStrategy(PassMasksStrategy):
    """For one sequence. Trials show whether the work between the layers needs the mask too."""

    def outputs(self, xs: Tensors, found: list[Mask], training: Training) -> Tensors:
        token = _RUN.set(run := _Run(found[0], self.mode(training)))
        try:
            ys = self.run(xs, training)
        finally:
            _RUN.reset(token)
        pairs = zip(ys, self.layout.axes, strict=True)
        return [_compat.replace_mask(y, run.mask) if 1 in axes else y for y, axes in pairs]

    def unmasked(self, xs: Tensors, training: Training) -> Tensors:
        """A mask may yet start within the call."""
        return self.outputs(xs, [masks.materialize(None, xs[self.layout.groups[0][0]])], training)

    def placed(self, y: tf.Tensor, mask: Mask, length: LengthMap, xs: Tensors) -> tf.Tensor:
        return y

    @cached_property
    def layer(self) -> Any:
        copies, root = _compat.ShallowCopier(), super().layer
        for part in verification.layers_of(root):
            _compat.share_losses(part, copy := copies(part))
            if part is not root and not _checks.is_user_defined(kind := type(part)):
                vars(copy)["original"] = _compat.Untracked(part)
                own = {"__call__": _by_rule, "__module__": kind.__module__}
                object.__setattr__(copy, "__class__", type(kind.__name__, (kind,), own))
        return copies(root)


def _by_rule(copy: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    layer, run = copy.original.value, _RUN.get()
    symbolic = keras.tree.map_structure(_symbolic, (args, kwargs))
    like = keras.tree.map_structure(_signal, symbolic)
    call = Call(layer, layer.name, like[0], like[1], [])
    if not any(x.is_sequence for x in call.inputs) or _compat.is_graph(layer):
        return type(layer).__call__(copy, *args, **kwargs)
    structure = layer.compute_output_spec(*symbolic[0], **symbolic[1])
    call.outputs = list(map(_signal, keras.tree.flatten(structure)))
    if (rule := known_rule(call)) is None:
        return layer(*args, **kwargs)
    xs = filter(tf.is_tensor, keras.tree.flatten((args, kwargs)))
    ys = rule([_masked(x, run.mask) if x.shape.rank > 2 else x for x in xs], run.training)
    run.mask = next((step_mask_of(y) for y in ys if mask_of(y) is not None), run.mask)
    return keras.tree.pack_sequence_as(structure, ys)


def _masked(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Under the mask, if it has none and is as long."""
    fits = x.shape[1] == mask.shape[1] or (x.shape[1] != 1 and None in (x.shape[1], mask.shape[1]))
    return _compat.replace_mask(x, mask) if fits and mask_of(x) is None else x


def _symbolic(x: Any) -> Any:
    return keras.KerasTensor(x.shape, x.dtype.name) if tf.is_tensor(x) else x


def _signal(x: Any) -> Any:
    if not isinstance(x, keras.KerasTensor):
        return x
    return Signal("x", tuple(x.shape), x.dtype, len(x.shape) > 2 or "int" in x.dtype)
