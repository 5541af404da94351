"""Runs parts of a batch side by side, on a CPU.

The operations of one step are too small to share out among cores. But rows never meet, so each
core can take some of them through the whole loop.
"""

from dataclasses import replace

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.cells.stacked import is_built_in
from keras_rnnbook.engines.types import UnrollInputs, UnrollResult
from keras_rnnbook.engines.unrolls import UnrollFn
from keras_rnnbook.ops import device, flatten, map_tensors, unflatten

_MOST = 4  # Each shard adds to the graph.
_LEAST_ROWS = 8  # Each shard reads all the weights at every step.
_LEAST_VALUES = 512  # in a shard's state. With fewer, a step costs the same whatever its rows.


def count_shards(job: UnrollInputs) -> int:
    rows = job.x.shape[0]
    if not rows or tf.executing_eagerly() or _compat.inside_xla() or device.has_gpu():
        return 1
    if not is_built_in(job.cell):  # A user's code may mix the rows, or count on their number.
        return 1
    values = rows * sum(piece.shape[1] for piece in job.state)
    cores = device.count_cores() // job.context.parallel_loops
    return max(min(cores, _MOST, rows // _LEAST_ROWS, values // _LEAST_VALUES), 1)


def sharded_unroll(job: UnrollInputs, way: UnrollFn, shards: int) -> UnrollResult:
    rows, context = job.x.shape[0], job.context
    extra = -rows % shards  # Equal shards share one compiled program.
    given = job.x, job.state, context.mask, list(context.noise_samples.values())

    def split(x: tf.Tensor) -> list[tf.Tensor]:
        x = tf.ensure_shape(x, [rows, *x.shape[1:]])
        return tf.split(tf.concat([x, x[:extra]], 0) if extra else x, shards)

    results = []
    for part in zip(*map(split, flatten(given)), strict=True):
        x, state, mask, draws = unflatten(given, part)
        own = replace(
            context, mask=mask, noise_samples=dict(zip(context.noise_samples, draws, strict=True))
        )
        weights = replace(job.weights, noise_samples=own.noise_samples)
        results.append(way(job._replace(weights=weights, x=x, state=state, context=own)))
    joined = [tf.concat(parts, 0) for parts in zip(*map(flatten, results), strict=True)]
    return map_tensors(lambda y: y[:rows] if extra else y, unflatten(results[0], joined))
