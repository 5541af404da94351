import numpy as np
import pytest
import tensorflow as tf
from reference.tools import assert_close, normal

from keras_rnnbook.ops.buckets import bucket_length
from keras_rnnbook.ops.scan import scan


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("xla", [False, True])
def test_scan_visits_only_the_first_items(reverse, xla):
    @tf.function(jit_compile=xla)
    def sums(x, length):
        def body(total, item):
            return total + item, [total + item]

        return scan(body, tf.zeros(2, x.dtype), x, [x.dtype], length=length, reverse=reverse)

    x, order = normal(6, 2), -1 if reverse else 1
    for length in (0, 4, 6):
        expected = np.zeros_like(x)
        expected[:length] = np.cumsum(x[:length][::order], 0)[::order]
        assert_close(sums(x, tf.constant(length)), [x[:length].sum(0), expected], 1e-12)


def test_buckets_are_few_and_waste_little():
    lengths = [*range(1100), *range(1100, 200_000, 97)]
    sizes = [bucket_length(n) for n in lengths]
    assert len(set(sizes[:1001])) <= 6
    assert len(set(sizes)) <= 40
    for n, size in zip(lengths, sizes, strict=True):
        assert n <= size <= max(32, 2 * n if n <= 1024 else 1.25 * n)


@pytest.mark.parametrize("steps", [0, 32, 33, 1024, 1025, 100_000])
def test_bucket_is_the_same_in_the_graph(steps):
    assert int(bucket_length(tf.constant(steps))) == bucket_length(steps)
