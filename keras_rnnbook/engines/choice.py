"""An engine chooses a way for each job. Each entry point of the library names its engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.cells.base import output_piece
from keras_rnnbook.cells.delayed import is_tapped, recurrence
from keras_rnnbook.cells.elementwise import is_linear
from keras_rnnbook.engines import shards, ways
from keras_rnnbook.engines.job import Job
from keras_rnnbook.ops import device


@dataclass
class Engine:
    xla: bool = False  # Loops are compiled, so the graph must stay in this process.
    portable: bool = False  # The graph goes into a file: no gradients and no assertions.

    def choose(self, job: Job) -> ways.Way:
        cell, (_, steps, width) = job.cell, job.x.shape
        if steps == 1:
            return ways.single_step
        tapped = is_tapped(cell) and output_piece(cell) is not None
        if tapped and recurrence(cell, width) == "none":
            return ways.convolution
        if self.xla and is_linear(cell) and device.has_gpu():  # On a CPU the loop measures faster.
            return ways.parallel
        loop = partial(ways.loop, xla=self.xla, bare=self.portable)
        count = shards.count(job) if self.xla else 1
        return partial(shards.side_by_side, way=loop, shards=count) if count > 1 else loop


class Unrolled(Engine):
    """Writes each step out, for where a loop cannot go. The length must be known."""

    def choose(self, job: Job) -> ways.Way:
        way = super().choose(job)
        return way if way in (ways.single_step, ways.convolution) else ways.stepwise


COMPILED, PLAIN, PORTABLE = Engine(xla=True), Engine(), Engine(portable=True)
# Keras has no way to pass an argument down through a model to its layers.
_chosen: ContextVar[Engine | None] = ContextVar("engine", default=None)


@contextmanager
def using(engine: Engine) -> Iterator[None]:
    token = _chosen.set(engine)
    try:
        yield
    finally:
        _chosen.reset(token)


def engine_of(model: keras.Layer | None) -> Engine:
    """For running a model in this process."""
    return COMPILED if _compat.xla_is_supported() and not _compat.refuses_xla(model) else PLAIN


def current_engine() -> Engine:
    """In someone else's code, a trace that no tape records may be Keras's `model.export()`."""
    stays_here = tf.executing_eagerly() or _compat.tape_is_recording()
    return _chosen.get() or (engine_of(_compat.outermost_layer()) if stays_here else PLAIN)
