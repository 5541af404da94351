"""Facts about the hardware. A GPU and a CPU need different programs for the same numbers."""

import os

import tensorflow as tf

from keras_rnnbook import _compat


def has_gpu() -> bool:
    """Return whether TensorFlow can use a GPU."""
    return bool(tf.config.list_logical_devices("GPU"))


def is_compiling_for_cpu() -> bool:
    """Return whether XLA will compile the present trace for a CPU."""
    return _compat.inside_xla() and not has_gpu()


def count_cores() -> int:
    """Return how many operations TensorFlow runs at once on the CPU."""
    return tf.config.threading.get_inter_op_parallelism_threads() or os.cpu_count() or 1
