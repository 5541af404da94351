"""Runs shards of a batch side by side on a CPU.

The operations of one time step are too small to share out among cores. But batch elements never
meet, so each core can take some of them through the whole loop.
"""

from dataclasses import replace

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.cells.stacked import is_built_in
from keras_rnnbook.engines.types import UnrollInputs, UnrollResult
from keras_rnnbook.engines.unrolls import UnrollFn
from keras_rnnbook.ops import device, flatten, map_tensors, unflatten

_MAX_SHARDS = 4  # Each shard makes the graph larger.
_MIN_SHARD_BATCH_SIZE = 8  # Each shard reads all the weights at every time step.
# With fewer values in a shard's state, a time step costs the same whatever its batch size.
_MIN_SHARD_STATE_VALUES = 512


def count_shards(inputs: UnrollInputs) -> int:
    """Return the number of shards into which the batch is worth splitting. 1 leaves it whole."""
    batch_size = inputs.x.shape[0]
    if not batch_size or tf.executing_eagerly() or _compat.inside_xla() or device.has_gpu():
        return 1
    if not is_built_in(inputs.cell):  # A user's code may mix batch elements, or count them.
        return 1
    state_values = batch_size * sum(tensor.shape[1] for tensor in inputs.state)
    free_cores = device.count_cores() // inputs.context.parallel_loops
    num_shards = min(
        free_cores,
        _MAX_SHARDS,
        batch_size // _MIN_SHARD_BATCH_SIZE,
        state_values // _MIN_SHARD_STATE_VALUES,
    )
    return max(num_shards, 1)


def sharded_unroll(inputs: UnrollInputs, unroll: UnrollFn, num_shards: int) -> UnrollResult:
    """Run `unroll` on each shard of the batch, and join the results."""
    batch_size = inputs.x.shape[0]
    context = inputs.context
    # Some batch elements are repeated, because equal shards share one compiled program.
    num_repeated = -batch_size % num_shards

    def split_batch(x: tf.Tensor) -> list[tf.Tensor]:
        x = tf.ensure_shape(x, [batch_size, *x.shape[1:]])
        if num_repeated:
            x = tf.concat([x, x[:num_repeated]], 0)
        return tf.split(x, num_shards)

    batched = (inputs.x, inputs.state, context.mask, list(context.noise_samples.values()))
    results = []
    for shard in zip(*map(split_batch, flatten(batched)), strict=True):
        x, state, mask, samples = unflatten(batched, shard)
        noise_samples = dict(zip(context.noise_samples, samples, strict=True))
        shard_inputs = inputs._replace(
            weights=replace(inputs.weights, noise_samples=noise_samples),
            x=x,
            state=state,
            context=replace(context, mask=mask, noise_samples=noise_samples),
        )
        results.append(unroll(shard_inputs))

    joined = [tf.concat(shards, 0) for shards in zip(*map(flatten, results), strict=True)]
    result = unflatten(results[0], joined)
    return map_tensors(lambda y: y[:batch_size], result) if num_repeated else result
