"""Runs a user's code so that no variable, random generator or trace of theirs changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import T
from keras_rnnbook.engines import UnrollInputs, UnrollPolicy, UnrollResult, unrolls, use_policy
from keras_rnnbook.verification.comparison import Perturbation
from keras_rnnbook.verification.inputs import WEIGHT_VARIATION, InputGenerator
from keras_rnnbook.verification.inspection import state_variables

# Up to this many time steps, a Python loop takes less time than compiling one.
_MAX_PYTHON_LOOP_STEPS = 256


class _PythonLoopPolicy(UnrollPolicy):
    """Unrolls a cell step by step in Python, unless the sequence is long."""

    def select_unroll(self, inputs: UnrollInputs) -> unrolls.UnrollFn:
        unroll = super().select_unroll(inputs)
        if unroll in (unrolls.single_step_unroll, unrolls.convolution_unroll):
            return unroll
        length = inputs.x.shape[1]
        if length and length <= _MAX_PYTHON_LOOP_STEPS:
            return unrolls.static_unroll

        def compiled_unroll(inputs: UnrollInputs) -> UnrollResult:
            with _compat.inline_functions(False):
                return unroll(inputs)

        return compiled_unroll


def run_isolated(function: Callable[[], T]) -> T:
    """Call a function eagerly on the CPU, even during a trace, with separate random generators."""

    def run() -> T:
        policy = _PythonLoopPolicy(xla=_compat.xla_is_supported())
        with (
            tf.device("CPU"),
            _compat.inline_functions(),
            _compat.private_random_generators(),
            use_policy(policy),
        ):
            return function()

    return _compat.call_eagerly(run)


@contextmanager
def sandbox(
    layer: object, vary_constant_weights: bool = False, perturb: Perturbation | None = None
) -> Iterator[None]:
    """Open a scope in which stateful layers start from zero, and no assignment lasts.

    Args:
        layer: The layer or model that will run in the scope. Anything else has no variables.
        vary_constant_weights: Whether a trainable weight whose entries are all equal reads as
            one whose entries differ. Fresh zeros would hide a fault in what they multiply.
        perturb: If given, the trainable weights read as if moved by one rounding.
    """
    values = [(state, tf.zeros(state.shape, state.dtype)) for state in state_variables(layer)]
    if isinstance(layer, keras.Layer) and (vary_constant_weights or perturb):
        for weight in layer.trainable_weights:
            value = np.asarray(weight.value)
            varies = vary_constant_weights and _is_constant(value)
            if varies:
                value = value + InputGenerator().sample(value.shape, value.dtype, WEIGHT_VARIATION)
            if perturb:
                value = perturb(value)
            if varies or perturb:
                values.append((weight, value))
    try:
        with keras.StatelessScope(values, initialize_variables=False):
            yield
    finally:
        if isinstance(layer, keras.Layer):  # Its first call may have built some inner layers.
            _compat.initialize_deferred(layer)


def _is_constant(value: np.ndarray) -> bool:
    return value.size > 0 and bool((value == value.flat[0]).all())
