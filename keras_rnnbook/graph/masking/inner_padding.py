"""Padding within a step, as of the words in a sentence: a mask with more than two axes."""

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.engines import current_policy
from keras_rnnbook.graph.masking import reductions
from keras_rnnbook.graph.masking.base import MaskRule, Training, mask_of, refusal
from keras_rnnbook.graph.masking.per_step import PerStepRule
from keras_rnnbook.graph.masking.sandboxed_call import SandboxedCall
from keras_rnnbook.graph.masking.time_distributed import TimeDistributedRule
from keras_rnnbook.graph.masking.unknown_calls import reads_masks
from keras_rnnbook.graph.operations import is_stock
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.assertions import with_assertion


def padded_within(rule: MaskRule, xs: Tensors) -> list[int]:
    """The places of the inputs that have a mask on an axis of free size after time."""
    ranks = {i: mask.shape.rank for i in rule.data if (mask := mask_of(xs[i])) is not None}
    return [i for i, rank in ranks.items() if None in rule.call.inputs[i].shape[2:rank]]


class InnerPaddingGuard:
    """Makes a call on such inputs. Unless it can leave their padding out, they must have none."""

    def __init__(self, rule: MaskRule, places: list[int]) -> None:
        call, self._places = rule.call, places
        stock = type(rule) is PerStepRule and is_stock(rule.operation)
        reduces = stock and type(rule.operation).__name__ in reductions.NEUTRAL
        self._rule = (reductions.reduction(call) if reduces else None) or rule
        known = (
            isinstance(self._rule, reductions.NeutralFillRule | TimeDistributedRule)
            or rule.searched
        )
        self._follows = known or reads_masks(rule.operation) or self._treats_each_alone(rule)

    def __call__(self, xs: Tensors, training: Training) -> Tensors:
        if not self._follows:
            xs = [self._checked(x) if i in self._places else x for i, x in enumerate(xs)]
        return self._rule(xs, training)

    def _checked(self, x: tf.Tensor) -> tf.Tensor:
        mask: tf.Tensor = mask_of(x)
        steps = masks.to_step_mask(mask)
        holds = tf.reduce_all(mask | ~masks.expand_to_rank(steps, mask.shape.rank))
        error = refusal(
            self._rule.call,
            "would read the padding within a step. Put it into `TimeDistributed`, where it takes "
            "each step as a sequence",
        )
        if tf.executing_eagerly() and not holds:
            raise error
        return _compat.set_mask(
            with_assertion(holds, x, str(error), current_policy().portable), steps
        )

    def _treats_each_alone(self, rule: MaskRule) -> bool:
        """Whether, without the first entry along axis 2, its outputs lack just that entry."""
        sandboxed = SandboxedCall(rule.call)

        def outputs(xs: Arrays) -> Arrays:
            return verification.to_arrays(sandboxed.plain_call(sandboxed.to_tensors(xs, {}), False))

        def agrees() -> bool:
            xs = sandboxed.integer_inputs({}, top=5)
            free = [x.shape[2:3] == (None,) for x in rule.call.inputs]
            fewer = [x[:, :, 1:] if own else x for x, own in zip(xs, free, strict=True)]
            expected = [np.delete(y, 0, axis=2) for y in outputs(xs)]
            return verification.outputs_agree(
                outputs(fewer), expected, verification.default_tolerance(rule.operation)
            )

        return bool(rule.per_step and sandboxed.try_run(agrees))
