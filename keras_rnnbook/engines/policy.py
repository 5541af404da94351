"""Policies that select an unroll function. Each entry point of the library sets its policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.cells.base import output_state_index
from keras_rnnbook.cells.delay_line import effective_recurrence_kind, has_delay_line_step
from keras_rnnbook.cells.elementwise import is_linear
from keras_rnnbook.engines import sharding, unrolls
from keras_rnnbook.engines.cudnn import cudnn_unroll, should_use_cudnn
from keras_rnnbook.engines.types import UnrollInputs
from keras_rnnbook.ops import device


@dataclass
class UnrollPolicy:
    """Selects the fastest unroll function that suits where the graph will run.

    Attributes:
        xla: Whether XLA compiles the time loops. The graph must then stay in this process.
        portable: Whether the graph goes into a file, and so may hold no gradient or assertion.
        cudnn: Whether a layer may run by cuDNN. The graph must then stay in this process too.
    """

    xla: bool = False
    portable: bool = False
    cudnn: bool = False

    def select_unroll(self, inputs: UnrollInputs) -> unrolls.UnrollFn:
        """Return the function to call on these inputs."""
        if inputs.x.shape[1] == 1:
            return unrolls.single_step_unroll
        if _is_convolution(inputs):
            return unrolls.convolution_unroll
        if self.cudnn and should_use_cudnn(inputs, has_compiled_loop=self.xla):
            return cudnn_unroll
        # On a CPU the loop is faster than the parallel scan.
        if self.xla and is_linear(inputs.cell) and device.has_gpu():
            return unrolls.parallel_unroll
        unroll = partial(unrolls.dynamic_unroll, xla=self.xla, forward_only=self.portable)
        num_shards = sharding.count_shards(inputs) if self.xla else 1
        if num_shards > 1:
            return partial(sharding.sharded_unroll, unroll=unroll, num_shards=num_shards)
        return unroll


class StaticUnrollPolicy(UnrollPolicy):
    """Writes out each time step, for a graph that may hold no loop. The length must be static."""

    def select_unroll(self, inputs: UnrollInputs) -> unrolls.UnrollFn:
        unroll = super().select_unroll(inputs)
        if unroll in (unrolls.single_step_unroll, unrolls.convolution_unroll):
            return unroll
        return unrolls.static_unroll


COMPILED = UnrollPolicy(xla=True, cudnn=True)
UNCOMPILED = UnrollPolicy(cudnn=True)
PLAIN = UnrollPolicy()
PORTABLE = UnrollPolicy(portable=True)

# Keras cannot pass an argument down through a model to its layers, so this variable does.
_active_policy: ContextVar[UnrollPolicy | None] = ContextVar("unroll_policy", default=None)


@contextmanager
def use_policy(policy: UnrollPolicy) -> Iterator[None]:
    """Make every recurrent layer that is called within the block follow `policy`."""
    token = _active_policy.set(policy)
    try:
        yield
    finally:
        _active_policy.reset(token)


def policy_for(model: keras.Layer | None) -> UnrollPolicy:
    """Return the policy for running a model in this process."""
    if _compat.xla_is_supported() and not _compat.xla_is_disabled(model):
        return COMPILED
    return UNCOMPILED


def current_policy() -> UnrollPolicy:
    """Return the policy that `use_policy` has set, or else one that is safe for the caller."""
    policy = _active_policy.get()
    if policy is not None:
        return policy
    if tf.executing_eagerly() or _compat.tape_is_recording():
        return policy_for(_compat.outermost_layer())
    # A trace that no tape records may be Keras's `model.export()`, whose graph leaves the process.
    return PLAIN


def _is_convolution(inputs: UnrollInputs) -> bool:
    """Return whether the cell's output is a function of a fixed window of its inputs."""
    cell = inputs.cell
    return (
        has_delay_line_step(cell)
        and output_state_index(cell) is not None
        and effective_recurrence_kind(cell, inputs.x.shape[2]) == "none"
    )
