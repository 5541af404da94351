"""A masked step is as if it were not there. The reference deletes those steps."""

import numpy as np
import pytest
from reference import networks
from reference.catalogue import LAYERS, X, make, random_state, shared
from reference.tools import MASK, assert_close, hide

import keras_rnnbook as rb

every_layer = pytest.mark.parametrize("name", LAYERS)


@every_layer
def test_padding_that_holds_nan_is_skipped(name):
    layer = shared(name)
    assert_close(layer(hide(X), mask=MASK), networks.call(layer, X, MASK), 1e-12)


@every_layer
def test_attached_mask_holds_with_initial_state(name):
    layer = shared(name)
    state = random_state(layer)
    actual = layer(rb.layers.MaskNaN(dtype="float64")(hide(X)), initial_state=state)
    assert_close(actual, networks.call(layer, X, MASK, state), 1e-12)


@every_layer
@pytest.mark.parametrize("steps", [1, 7])
def test_batch_of_nothing_but_padding_keeps_its_state(name, steps):
    layer = shared(name)
    state, x = random_state(layer), np.full_like(X[:, :steps], np.inf)
    y, *after = layer(x, initial_state=state, mask=np.zeros(x.shape[:2], bool))
    assert_close([y, *after], [np.zeros(y.shape), *state], 0)


@pytest.mark.parametrize("name", ["lru", "tdnn", "stacked", "bidirectional_of_stack"])
def test_last_output_read_backwards_skips_padding(name):
    layer = make(name, return_sequences=False, go_backwards=True)
    state = random_state(layer)
    actual = layer(hide(X), initial_state=state, mask=MASK)
    assert_close(actual, networks.call(layer, X, MASK, state), 1e-12)
