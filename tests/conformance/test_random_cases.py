"""Random shapes, lags, masks and chunkings against the NumPy reference."""

from functools import cache

import keras
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from reference import networks
from reference.catalogue import FEATURES, REPRESENTATIVES, X, random_state, shared
from reference.tools import assert_close, hide, in_chunks, normal, randomise

import keras_rnnbook as rb


def examples(count):
    phases = [Phase.generate]
    return settings(max_examples=count, derandomize=True, deadline=None, phases=phases)


def masks(batch, steps):
    return arrays(bool, st.tuples(batch, steps), fill=st.nothing())


def lags(first, channels):
    exact = st.lists(st.integers(first, 6), min_size=1, max_size=3, unique=True)
    return st.integers(first, 3) | exact | st.lists(exact, min_size=channels, max_size=channels)


def spelled_out(delays, first):
    return list(range(first, delays + 1)) if isinstance(delays, int) else delays


@cache
def stream_of(name):
    x = keras.Input((None, FEATURES), dtype="float64")
    return rb.Stream(rb.Model(x, shared(name)(x)))


@examples(25)
@given(st.sampled_from(REPRESENTATIVES), masks(st.just(len(X)), st.integers(0, 32)))
def test_any_mask(name, mask):
    layer, x = shared(name), normal(*mask.shape, FEATURES)
    state = random_state(layer)
    actual = layer(hide(x, mask), initial_state=state, mask=mask)
    assert_close(actual, networks.call(layer, x, mask, state), 1e-10)


@examples(15)
@given(st.sampled_from(["lstm", "narx", "stacked"]), st.data())
def test_any_chunking_with_any_mask(name, data):
    mask = data.draw(masks(st.just(len(X)), st.integers(2, 20)))
    cuts = sorted(data.draw(st.sets(st.integers(1, mask.shape[1] - 1))))
    x, stream = normal(*mask.shape, FEATURES), stream_of(name)
    stream.reset()
    parts = in_chunks(stream, hide(x, mask), cuts, mask)
    actual = [np.hstack([part[0] for part in parts]), *parts[-1][1:]]
    assert_close(actual, networks.call(shared(name), x, mask), 1e-10)


@examples(20)
@given(st.integers(1, 3), st.integers(1, 3), masks(st.integers(1, 3), st.integers(0, 9)), st.data())
def test_tdnn_of_any_lags_with_any_mask(features, units, mask, data):
    delays = data.draw(lags(0, features))
    layer = randomise(rb.layers.TDNN(units, delays, return_state=True, dtype="float64"), features)
    assert layer.cell.delays == spelled_out(delays, 0)
    x, state = normal(*mask.shape, features), random_state(layer, len(mask))
    actual = layer(hide(x, mask), initial_state=state, mask=mask)
    assert_close(actual, networks.call(layer, x, mask, state), 1e-10)


@pytest.mark.parametrize("closed", [False, pytest.param(True, marks=pytest.mark.slow)])
@examples(9)
@given(st.integers(1, 3), st.integers(1, 2), masks(st.integers(1, 3), st.integers(1, 9)), st.data())
def test_narx_of_any_lags_with_any_mask(closed, features, units, mask, data):
    delays = data.draw(lags(0, features)), data.draw(lags(1, units))
    hidden = data.draw(st.lists(st.integers(1, 3), max_size=2))
    layer = rb.layers.NARX(units, *delays, hidden, return_state=True, dtype="float64")
    randomise(layer, features)
    assert layer.cell.output_delays == spelled_out(delays[1], 1)
    x, state = normal(*mask.shape, features), random_state(layer, len(mask))
    y = None if closed else normal(*mask.shape, units, seed=1)
    inputs = hide(x, mask) if closed else [hide(x, mask), hide(y, mask)]
    actual = layer(inputs, initial_state=state, mask=mask)
    assert_close(actual, networks.call(layer, x, mask, state, y), 1e-10)


@pytest.mark.slow
@examples(8)
@given(
    st.sampled_from([rb.layers.SRN, rb.layers.LSTM, rb.layers.GRU]),
    st.integers(1, 3),
    st.integers(1, 4),
    masks(st.integers(1, 3), st.sampled_from([2, 31, 32, 33, 65])),
    st.fixed_dictionaries(
        dict.fromkeys(
            ["return_sequences", "go_backwards", "zero_output_for_mask", "layer_norm"],
            st.booleans(),
        )
    ),
)
def test_any_shape_and_flags_with_any_mask(kind, features, units, mask, flags):
    layer = randomise(kind(units, return_state=True, dtype="float64", **flags), features)
    x = normal(*mask.shape, features)
    assert_close(layer(hide(x, mask), mask=mask), networks.call(layer, x, mask), 1e-9)
