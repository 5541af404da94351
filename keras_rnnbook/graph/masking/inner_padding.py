"""Padding within a time step, as of the words in a sentence. Its mask has more than two axes."""

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.engines import current_policy
from keras_rnnbook.graph.masking.base import MaskRule, Training, mask_of, masking_error
from keras_rnnbook.graph.masking.per_step import PerStepRule
from keras_rnnbook.graph.masking.reductions import REDUCTIONS, NeutralFillRule, reduction_rule
from keras_rnnbook.graph.masking.sandboxed_call import SandboxedCall
from keras_rnnbook.graph.masking.time_distributed import TimeDistributedRule
from keras_rnnbook.graph.masking.unknown_calls import reads_masks
from keras_rnnbook.graph.operations import is_stock
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.assertions import with_assertion


def inner_padding_indices(rule: MaskRule, xs: Tensors) -> list[int]:
    """Return the indices of the inputs whose mask covers an axis of free size after time."""
    indices = []
    for i in rule.data_indices:
        mask = mask_of(xs[i])
        if mask is not None and None in rule.call.inputs[i].shape[2 : mask.shape.rank]:
            indices.append(i)
    return indices


class InnerPaddingGuard:
    """Makes a call on such inputs. If the call would read their inner padding, they must have none.

    Args:
        rule: The call's rule.
        indices: The result of `inner_padding_indices`.
    """

    def __init__(self, rule: MaskRule, indices: list[int]) -> None:
        self._indices = indices
        self._rule = rule
        is_stock_per_step = type(rule) is PerStepRule and is_stock(rule.operation)
        if is_stock_per_step and type(rule.operation).__name__ in REDUCTIONS:
            # A reduction within a step is a per-step call, but must now leave out padding too.
            self._rule = reduction_rule(rule.call) or rule
        self._handles_inner_padding = (
            isinstance(self._rule, NeutralFillRule | TimeDistributedRule)
            or bool(rule.searched_indices)
            or reads_masks(rule.operation)
            or _treats_inner_steps_alone(rule)
        )

    def __call__(self, xs: Tensors, training: Training) -> Tensors:
        if not self._handles_inner_padding:
            xs = list(xs)
            for i in self._indices:
                xs[i] = self._assert_no_inner_padding(xs[i])
        return self._rule(xs, training)

    def _assert_no_inner_padding(self, x: tf.Tensor) -> tf.Tensor:
        """Return `x` with a mask of whole steps, provided that no valid step holds padding."""
        mask: tf.Tensor = mask_of(x)
        step_mask = masks.to_step_mask(mask)
        holds = tf.reduce_all(mask | ~masks.expand_to_rank(step_mask, mask.shape.rank))
        error = masking_error(
            self._rule.call,
            "would read the padding within a step. Put it into `TimeDistributed`, where it takes "
            "each step as a sequence",
        )
        if tf.executing_eagerly() and not holds:
            raise error
        checked = with_assertion(holds, x, str(error), current_policy().portable)
        return _compat.set_mask(checked, step_mask)


def _treats_inner_steps_alone(rule: MaskRule) -> bool:
    """Return whether dropping an entry along axis 2 of the inputs drops just that output entry."""
    if not rule.per_step:
        return False
    sandboxed = SandboxedCall(rule.call)

    def outputs_for(xs: Arrays) -> Arrays:
        return verification.to_arrays(sandboxed.plain_call(sandboxed.to_tensors(xs, {}), False))

    def shorter_inputs_agree() -> bool:
        xs = sandboxed.integer_inputs({}, top=5)
        shorter = [
            x[:, :, 1:] if signal.shape[2:3] == (None,) else x
            for signal, x in zip(rule.call.inputs, xs, strict=True)
        ]
        expected = [np.delete(y, 0, axis=2) for y in outputs_for(xs)]
        tolerance = verification.default_tolerance(rule.operation)
        return verification.outputs_agree(outputs_for(shorter), expected, tolerance)

    return bool(sandboxed.try_run(shorter_inputs_agree))
