"""An engine chooses a way for each job. Each entry point of the library names its engine."""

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
from keras_rnnbook.engines.types import UnrollInputs
from keras_rnnbook.ops import device


@dataclass
class UnrollPolicy:
    xla: bool = False  # Loops are compiled, so the graph must stay in this process.
    portable: bool = False  # The graph goes into a file: no gradients and no assertions.

    def select_unroll(self, job: UnrollInputs) -> unrolls.UnrollFn:
        cell, (_, steps, width) = job.cell, job.x.shape
        if steps == 1:
            return unrolls.single_step_unroll
        tapped = has_delay_line_step(cell) and output_state_index(cell) is not None
        if tapped and effective_recurrence_kind(cell, width) == "none":
            return unrolls.convolution_unroll
        if self.xla and is_linear(cell) and device.has_gpu():  # On a CPU the loop measures faster.
            return unrolls.parallel_unroll
        loop = partial(unrolls.dynamic_unroll, xla=self.xla, bare=self.portable)
        count = sharding.count_shards(job) if self.xla else 1
        return partial(sharding.sharded_unroll, way=loop, shards=count) if count > 1 else loop


class StaticUnrollPolicy(UnrollPolicy):
    """Writes each step out, for where a loop cannot go. The length must be known."""

    def select_unroll(self, job: UnrollInputs) -> unrolls.UnrollFn:
        way = super().select_unroll(job)
        return (
            way
            if way in (unrolls.single_step_unroll, unrolls.convolution_unroll)
            else unrolls.static_unroll
        )


COMPILED, PLAIN, PORTABLE = UnrollPolicy(xla=True), UnrollPolicy(), UnrollPolicy(portable=True)
# Keras has no way to pass an argument down through a model to its layers.
_chosen: ContextVar[UnrollPolicy | None] = ContextVar("engine", default=None)


@contextmanager
def use_policy(engine: UnrollPolicy) -> Iterator[None]:
    token = _chosen.set(engine)
    try:
        yield
    finally:
        _chosen.reset(token)


def policy_for(model: keras.Layer | None) -> UnrollPolicy:
    """For running a model in this process."""
    return COMPILED if _compat.xla_is_supported() and not _compat.xla_is_disabled(model) else PLAIN


def current_policy() -> UnrollPolicy:
    """In someone else's code, a trace that no tape records may be Keras's `model.export()`."""
    stays_here = tf.executing_eagerly() or _compat.tape_is_recording()
    return _chosen.get() or (policy_for(_compat.outermost_layer()) if stays_here else PLAIN)
