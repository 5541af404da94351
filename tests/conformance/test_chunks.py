import keras
import numpy as np
import pytest
from reference import networks
from reference.catalogue import CAUSAL, FEATURES, X, shared
from reference.tools import MASK, assert_close, hide, in_chunks

import keras_rnnbook as rb


@pytest.mark.parametrize("name", CAUSAL)
def test_passing_the_state_on_equals_the_whole(name):
    layer, state, outputs = shared(name), None, []
    for chunk in np.split(X, [1, 4], axis=1):
        y, *state = layer(chunk, initial_state=state)
        outputs.append(y)
    assert_close([np.hstack(outputs), *state], networks.call(layer, X), 1e-12)


# `test_random_cases.py` streams the plain loop, the NARX layer and the stack.
@pytest.mark.parametrize("name", ["lru", "tdnn", "stacked_cell"])
def test_stream_equals_the_whole_with_and_without_a_mask(name):
    layer, x = shared(name), keras.Input((None, FEATURES), dtype="float64")
    stream = rb.Stream(rb.Model(x, layer(x)))
    for inputs, mask in [(X, None), (hide(X), MASK)]:
        stream.reset()
        parts = in_chunks(stream, inputs, [1, 4, 5], mask)
        expected = networks.call(layer, X, mask)
        assert_close([np.hstack([part[0] for part in parts]), *parts[-1][1:]], expected, 1e-12)
        assert_close(list(stream.state.values())[: len(expected) - 1], expected[1:], 1e-12)
