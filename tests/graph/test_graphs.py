"""Chunks equal the whole for causal graphs of every form."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from reference.tools import MASK, assert_close, hide, in_chunks, normal, randomise, streamed

import keras_rnnbook as rb
from keras_rnnbook.layers import GRU, NARX, TDNN, MaskNaN

X = normal(*MASK.shape, 2, dtype="float32")
IDS = np.random.default_rng(0).integers(1, 6, MASK.shape)
CUTS = [2, 3]


def model_of(function, *inputs):
    inputs = inputs or [keras.Input((None, 2))]
    return randomise(rb.Model(inputs[0] if len(inputs) == 1 else list(inputs), function(*inputs)))


def chain(*steps):
    return lambda x: keras.Sequential([keras.Input(x.shape[1:]), *steps])(x)


def shared_layer(x):
    layer = TDNN(2, 1)
    return layer(layer(x)) + layer(x)


def nested_twice(x):
    inner = model_of(lambda x: TDNN(2, 2)(layers.Dense(3)(x)))
    return inner(inner(x))


def operations(x):
    a, b = ops.split(TDNN(4, 1)(x), 2, axis=-1)
    return ops.concatenate([ops.tanh(a) * 2 - b[..., :1], ops.mean(b, -1, keepdims=True)], axis=2)


def declared(x):
    layer = layers.Lambda(lambda x: x**2)
    layer.per_step = True
    return TDNN(2, 1)(layer(x))


GRAPHS = {
    "per_step_layers": lambda x: chain(
        layers.Normalization(mean=[1, 2], variance=[3, 4]),
        layers.GaussianNoise(1.0),
        TDNN(3, 2),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.LayerNormalization(),
        layers.TimeDistributed(layers.Dense(2)),
        layers.Softmax(),
    )(x),
    "branches": lambda x: {
        "sum": layers.Add()([x, TDNN(2, 1)(x)]),
        "joined": layers.Concatenate()([x, TDNN(1, [3])(x)]),
    },
    "causal_convolutions": lambda x: layers.Conv1D(2, 1)(
        layers.Conv1D(3, 3, padding="causal", dilation_rate=2)(x)
    ),
    "open_loop": lambda x: NARX(2, 1, 2)([x, ops.sin(x)]),
    "no_state": lambda x: layers.Dense(3)(x),
    "shared_layer": shared_layer,
    "nested_twice": nested_twice,
    "operations": operations,
    "declared": declared,
}


@pytest.mark.parametrize("name", GRAPHS)
def test_chunks_equal_the_whole(name):
    model = model_of(GRAPHS[name])
    assert_close(streamed(rb.Stream(model), X, CUTS), model(X))


@pytest.mark.parametrize("name", ["causal_convolutions", "nested_twice", "operations"])
def test_mask_given_to_the_stream_skips_steps(name):
    model = model_of(GRAPHS[name])
    y = streamed(rb.Stream(model), hide(X), [3], MASK)
    for row in (0, 1, 2):
        assert_close(y[row, MASK[row]], model(X[None, row, MASK[row]])[0])


def test_tokens_with_padding():
    embedding = layers.Embedding(6, 3, mask_zero=True)
    stack = [embedding, GRU(3, return_sequences=True), layers.TimeDistributed(layers.Dense(2))]
    model = randomise(rb.Sequential([keras.Input((None,), dtype="int32"), *stack, TDNN(2, 1)]))
    stream = rb.Stream(model)
    for wrong, message in [(6, r"\[0, 6\).*6"), (-1, r"\[0, 6\).*-1"), (1.5, "integers")]:
        with pytest.raises(ValueError, match=message):
            stream(np.full((5, 1), wrong))
    assert_close(streamed(stream, IDS * MASK, CUTS), model(IDS * MASK))


def test_id_under_the_mask_may_be_anything():
    ids = keras.Input((None,), dtype="int32")
    model = model_of(lambda x: TDNN(2, 1)(layers.Embedding(6, 2, mask_zero=True)(x)), ids)
    assert_close(rb.Stream(model)(np.where(MASK, IDS, -1), MASK), model(IDS * MASK))


def test_last_state_and_mean_with_padding_are_their_values_so_far():
    def summaries(x):
        h = TDNN(2, 1)(MaskNaN()(x))
        return [TDNN(2, 1, return_sequences=False)(h), layers.GlobalAveragePooling1D()(h)]

    model, x = model_of(summaries), hide(X)[[0, 2, 4]]
    assert_close(in_chunks(rb.Stream(model), x, CUTS), [model(x[:, :n]) for n in (*CUTS, None)])


def test_initial_state_with_padding_is_taken_once_and_again_after_a_reset():
    def started(x, context):
        return GRU(3, return_sequences=True)(MaskNaN()(x), initial_state=layers.Dense(3)(context))

    model = model_of(started, keras.Input((None, 2), name="x"), keras.Input((4,), name="context"))
    stream, x, context = rb.Stream(model), hide(X), normal(5, 4)
    for _ in range(2):
        parts = [stream({"context": context, "x": part}) for part in np.split(x, CUTS, axis=1)]
        assert_close(np.hstack(parts), model([x, context]))
        stream.reset(range(5))


def test_inputs_by_name_or_in_order():
    inputs = {"b": keras.Input((None, 2)), "a": keras.Input((None, 2))}
    model = randomise(rb.Model(inputs, TDNN(2, 1)(inputs["a"] - 2 * inputs["b"])))
    stream, x = rb.Stream(model), {"b": X, "a": X**2}
    assert_close(streamed(stream, x, [3]), model(x))
    with pytest.raises(ValueError, match=r"\['a', 'b'\].*Received"):
        stream(X)
    with pytest.raises(ValueError, match=r"\(5, 7, 2\).*\(5, 3, 2\)"):
        stream({"a": X, "b": X[:, :3]})


@pytest.mark.parametrize("steps", [1, 7])
def test_stateful_model_of_fixed_shape_streams_and_keeps_its_own_state(steps):
    layer = TDNN(2, 2, stateful=True)
    model = model_of(layer, keras.Input(batch_shape=(5, steps, 2)))
    y = streamed(rb.Stream(model), X, CUTS)
    assert not any(np.any(piece) for piece in layer.states)
    assert_close(y, np.hstack([model(part) for part in np.split(X, 7 // steps, axis=1)]))


def test_a_slice_of_the_features_still_streams_after_loading(tmp_path):
    inputs, x = keras.Input((None, 3)), np.random.default_rng(0).normal(size=(2, 5, 3))
    model = rb.Model(inputs, rb.layers.SRN(2, return_sequences=True)(inputs[..., 1:]))
    model.save(tmp_path / "model.keras")
    stream = rb.Stream(keras.saving.load_model(tmp_path / "model.keras"))
    np.testing.assert_allclose(np.hstack([stream(x[:, :2]), stream(x[:, 2:])]), model(x), atol=1e-6)
