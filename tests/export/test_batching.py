"""The signatures for a batching server, fed as TensorFlow Serving would feed them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import keras_rnnbook as rb

LENGTHS = np.array([4, 7, 1, 4], "int32")
REQUESTS = [
    np.random.default_rng(i).normal(size=(1, n, 3)).astype("f") for i, n in enumerate(LENGTHS)
]
JOINED = np.vstack(
    [np.pad(x, [(0, 0), (0, 7 - x.shape[1]), (0, 0)], constant_values=x.flat[0]) for x in REQUESTS]
)


def served(model, folder, verify=True):
    rb.export.to_saved_model(model, folder, version=1, verify=verify)
    return tf.saved_model.load(folder / "1")


def test_each_request_gets_what_it_would_alone_from_a_model_that_reads_ahead(kit, tmp_path):
    both = rb.layers.Bidirectional(rb.layers.GRU(2, return_sequences=True), name="y")
    model = kit.randomised(rb.Sequential([keras.Input((None, 3), name="x"), both]))
    loaded = served(model, tmp_path)
    y = loaded.signatures["batched_default"](x=JOINED, x_length=LENGTHS)["y"].numpy()
    for reply, x, n in zip(y, REQUESTS, LENGTHS, strict=True):
        assert_allclose(reply[:n], model(x)[0], atol=1e-6)
        assert not reply[n:].any()
    for wrong in LENGTHS[:1], LENGTHS - 1, LENGTHS + 1:
        with pytest.raises(tf.errors.InvalidArgumentError, match="_length"):
            loaded.signatures["batched_default"](x=JOINED, x_length=wrong)
    small = rb.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    with pytest.warns(UserWarning, match="Replacing version 1"):
        served(small, tmp_path, verify=False)


def test_streams_of_unequal_chunks(kit, tmp_path):
    model = kit.randomised(
        rb.Sequential([keras.Input((None, 3), name="x"), rb.layers.SRN(2, name="y")])
    )
    loaded = served(model, tmp_path, verify=False)
    state = loaded.signatures["batched_initial_state"](rows=np.zeros(4, "int32"))
    for _ in range(2):
        results = loaded.signatures["batched_step"](x=JOINED, x_length=LENGTHS, **state)
        state = {"state_y_h": results["next_state_y_h"]}
    assert_allclose(
        results["y"], np.vstack([model(np.hstack([x, x])) for x in REQUESTS]), atol=1e-6
    )


@pytest.mark.parametrize("attention", [False, True])
def test_each_request_has_its_own_limit_in_generation(kit, tmp_path, attention):
    sizes = {"source_features": 3, "target_vocabulary_size": 6, "attention": attention}
    model = kit.randomised(rb.models.EncoderDecoder(rb.layers.SRN(3), rb.layers.SRN(3), **sizes))
    loaded, limits = served(model, tmp_path), np.array([2, 5, 3, 4], "int32")
    generate = loaded.signatures["batched_default"]
    tokens = generate(source=JOINED, source_length=LENGTHS, max_length=limits)["target"].numpy()
    for reply, x, limit in zip(tokens, REQUESTS, limits, strict=True):
        assert_array_equal(np.trim_zeros(reply), model.generate(x, int(limit))[0])
    for name, signature in loaded.signatures.items():
        ranks = [x.shape.rank for x in signature.structured_input_signature[1].values()]
        assert all(ranks) or name == "serving_default"
