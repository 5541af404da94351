"""On random graphs, the chunks and the flush, and the gradient by windows, are those of `call`."""

import random
import re

import keras
import numpy as np
import pytest
from reference.random_graphs import STAGES, WIDTH, branches, memory, random_model
from reference.tools import assert_close, in_chunks, normal, randomise
from training.support import exact_gradient, gradient

import keras_rnnbook as rb


def with_flush(stream, x, cuts):
    """Return the outputs for as much of `x` as was fed: up to the last cut, or a little more."""
    *cuts, length = cuts
    parts = in_chunks(stream, x[:, :length], cuts)
    try:
        parts.append(stream.flush())
    except ValueError as error:
        more = int(re.search(r"Feed (\d+) more", str(error))[1])
        parts += [stream(x[:, length : length + more]), stream.flush()]
        length += more
    by_output = zip(*map(keras.tree.flatten, parts), strict=True)
    return [np.hstack(ys) if ys[0].ndim == 3 else ys[-1] for ys in by_output], length


@pytest.mark.slow_after(8)
@pytest.mark.parametrize("seed", range(40))
def test_chunks_of_any_length_and_the_flush_give_the_whole(seed):
    model, generator = random_model(seed), np.random.default_rng(seed)
    stream = rb.Stream(model)
    x = normal(2, stream.latency + 7 * stream.hop + 24, WIDTH, dtype="float32")
    for _ in range(2):
        length = x.shape[1] - stream.hop - generator.integers(2 * stream.hop)
        cuts = sorted({*generator.integers(1, length, 4), 1, length})
        found, length = with_flush(stream, x, cuts)
        assert_close(found, model(x[:, :length]))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(6))
def test_inputs_at_any_two_rates(seed):
    r = random.Random(seed)
    up, down = r.randint(1, 4), r.randint(1, 3)
    a, b = keras.Input((None, WIDTH)), keras.Input((None, WIDTH))
    resampled = keras.layers.MaxPooling1D(down)(keras.layers.UpSampling1D(up)(branches(r, b)))
    model = randomise(rb.Model([a, b], memory(r, branches(r, a) * resampled)))
    stream, x = rb.Stream(model), [normal(2, 12 * n, WIDTH) for n in (up, down)]
    chunks = zip(
        *(np.split(v, [n, 5 * n], axis=1) for v, n in zip(x, (up, down), strict=True)), strict=True
    )
    assert_close(np.hstack([*(stream(list(chunk)) for chunk in chunks), stream.flush()]), model(x))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(6))
def test_code_that_reads_the_future_for_rare_values_is_refused_anywhere(seed):
    def rare(x):
        return keras.ops.where(x == 1234.5, keras.ops.flip(x, 1), x)

    r = random.Random(seed)
    x = keras.Input((None, WIDTH))
    y = r.choice(STAGES)(r, keras.layers.Lambda(rare, name="culprit")(r.choice(STAGES)(r, x)))
    with pytest.raises(ValueError, match="culprit"):
        rb.Stream(rb.Model(x, y))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(100, 106))
def test_the_gradient_by_windows_is_that_of_bptt(float64, seed):
    model = random_model(seed, front=rb.layers.MaskNaN())
    stream = rb.Stream(model)
    x, lengths = normal(2, stream.latency + 6 * stream.hop + 16, WIDTH), []
    for cut in 2, 1:
        lengths.append(with_flush(stream, x, [x.shape[1] - cut * (stream.hop + 1)])[1])
    x = x[:, : lengths[1]]
    x[0, lengths[0] :] = np.nan
    y = [normal(*y.shape) for y in keras.tree.flatten(model(x))]
    method = rb.RTRL(block=2) if seed % 2 else rb.BPTT(truncate=256)
    given = x, y, None, ["mse"] * len(y)
    found, expected = gradient(model, method, *given), exact_gradient(model, *given)
    assert_close(found[0], expected[0], 1e-9)
    assert_close(found[1], expected[1], 1e-6)
