"""Over what a metric may be split, as found by trying it on random numbers."""

import inspect
from collections.abc import Sequence
from functools import lru_cache

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook.training.loss_properties import PROBE_SIZE, Sizes, are_close, passes

# The arguments of one call of `update_state` after another.
_Updates = Sequence[Sequence[np.ndarray]]


@lru_cache(256)
def is_elementwise(metric: keras.Metric, width: int | None) -> bool:
    """Return whether the metric stays the same if each feature is a time step of its own."""
    generator = np.random.default_rng(0)
    y, y_pred = generator.uniform(0, 1, (2, 32, width or PROBE_SIZE)).astype("float32")
    y = y.round()
    return _same_result(metric, [(y, y_pred)], [(y.reshape(-1, 1), y_pred.reshape(-1, 1))])


def is_stepwise(
    metric: keras.Metric, target_shape: Sizes, output_shape: Sizes, in_several_updates: bool
) -> bool:
    """Return whether the metric stays the same if each time step is a batch element of its own.

    The shapes are those of one time step. The steps may come all at once, or `in_several_updates`.
    """
    generator = np.random.default_rng(0)
    y_pred = _sample(generator, (4, 7), output_shape)
    random_y = _sample(generator, (4, 7), target_shape)
    if random_y.size != y_pred.size and random_y.size == np.prod(y_pred.shape[:-1]):
        y = y_pred.argmax(-1).reshape(random_y.shape)  # The targets are class ids.
    elif random_y.shape == y_pred.shape:
        y = y_pred.round()
    else:
        y = random_y
    # Two sequences are all right and two nearly, which shows up a count of whole sentences.
    wrong_y = np.roll(y, 1, axis=1) if y.size != y_pred.size else random_y.round()
    y[2:, 1::3] = wrong_y[2:, 1::3]
    sequences = [y.astype("float32"), y_pred.astype("float32")]

    scalar_step = [1] if y_pred.ndim == 2 else []
    steps = [x.reshape(-1, *(x.shape[2:] or scalar_step)) for x in sequences]
    if in_several_updates:
        return _same_result(metric, [sequences], [[x[:5] for x in steps], [x[5:] for x in steps]])
    return _same_result(metric, [sequences], [steps])


def uses_sample_weights(metric: keras.Metric, target_shape: Sizes, output_shape: Sizes) -> bool:
    """Return whether the metric leaves out a batch element whose weight is zero."""
    generator = np.random.default_rng(0)
    kept = np.arange(9) % 3 > 0
    y = _sample(generator, kept.shape, target_shape).round().astype("float32")
    y_pred = _sample(generator, kept.shape, output_shape).astype("float32")
    zeroed = [(x.T * kept).T for x in (y, y_pred)]
    return _same_result(metric, [(y[kept], y_pred[kept])], [(*zeroed, kept.astype("float32"))])


def _sample(generator: np.random.Generator, leading: tuple[int, ...], shape: Sizes) -> np.ndarray:
    return generator.uniform(0.1, 0.9, [*leading, *(size or PROBE_SIZE for size in shape)])


def _same_result(metric: keras.Metric, first: _Updates, second: _Updates) -> bool:
    """Return whether two series of updates give one finite result. The metric keeps its state."""

    def compare() -> bool:
        with _compat.inline_functions(False):  # Some metrics vectorise, and would warn.
            expected = _result_after(metric, first)
            actual = _result_after(metric, second)
        return are_close(expected, actual) and bool(np.isfinite(expected).all())

    return verification.run_isolated(lambda: passes(compare))


def _result_after(metric: keras.Metric, updates: _Updates) -> np.ndarray:
    """Return the result that the metric would give after these updates alone."""

    def run(metric: keras.Metric) -> np.ndarray:
        for arguments in updates:
            metric.update_state(*map(tf.constant, arguments))
        return np.asarray(keras.tree.flatten(metric.result()))

    if isinstance(metric, keras.metrics.MeanMetricWrapper):
        # The function that it wraps may have no config, from which to make a copy.
        with verification.sandbox(None):
            metric.reset_state()
            return run(metric)
    takes_arguments = bool(inspect.signature(type(metric)).parameters)
    return run(type(metric).from_config(metric.get_config() if takes_arguments else {}))
