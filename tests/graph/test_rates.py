"""Streams that change rate or lag give what the model's own `call` gives on all they have seen."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops
from reference.fronts import FRONTS, Frames, model_on
from reference.tools import assert_close, in_chunks, normal, randomise, streamed

import keras_rnnbook as rb
from keras_rnnbook.layers import GRU, TDNN


@pytest.mark.slow_after(8)
@pytest.mark.parametrize("name", FRONTS)
def test_chunks_give_the_whole(name):
    front, hop, latency = FRONTS[name]
    inputs = keras.Input((None, 4))
    # The delay line would hold any step of warm-up that was not masked. It has no loop to compile.
    model = randomise(rb.Model(inputs, TDNN(2, 2)(front(inputs))))
    x = normal(2, latency + 7 * hop, 4, dtype="float32")
    stream = rb.Stream(model)
    assert (stream.hop, stream.latency) == (hop, latency)
    cuts = [2 * hop, *([latency + 5 * hop] if latency else [])]
    assert_close(streamed(stream, x, cuts), model(x))


SUMMARIES = {
    "maximum": layers.GlobalMaxPooling1D(),
    "kept axis": layers.GlobalAveragePooling1D(keepdims=True),
    "last": lambda h: h[:, -1],
    "part of the last": lambda h: h[:, -1:, :2],
    "lambda": layers.Lambda(lambda h: h[:, -1, :]),
    "operations": lambda h: ops.sum(h, axis=1) + ops.min(h, axis=-2) * ops.mean(h, axis=1),
    "two axes": lambda h: layers.GlobalMaxPooling2D()(layers.Reshape((-1, 2, 2))(h)),
}


def test_a_summary_is_that_of_all_steps_so_far():
    inputs, x = keras.Input((None, 3)), normal(2, 12, 3, dtype="float32")
    # All values are negative, so a zero from the warm-up or from the first state would win.
    h = layers.Conv1D(4, 4, strides=2, activation="sigmoid")(inputs) - 2
    model = randomise(rb.Model(inputs, {name: reduce(h) for name, reduce in SUMMARIES.items()}))
    _, *found = in_chunks(rb.Stream(model), x, [2, 6, 8])
    for outputs, length in zip(found, (6, 8, 12), strict=True):
        for name, expected in model(x[:, :length]).items():
            assert_close(outputs[name], expected)


def test_each_row_has_its_own_warm_up_and_skips_masked_hops():
    model, x = model_on("two strides"), normal(2, 32, 4, dtype="float32")
    stream = rb.Stream(model)
    stream(x[:, :12])
    stream.reset([1])
    mask = np.ones((2, 20), bool)
    mask[1, 4:8] = mask[0, 8:16] = False
    y = pickle.loads(pickle.dumps(stream))(np.where(mask[..., None], x[:, 12:], np.nan), mask)
    kept = [np.concatenate([x[0, :12], x[0, 12:][mask[0]]]), x[1, 12:][mask[1]]]
    assert_close(y[0, [0, 1, 4]], model(kept[0][None])[0, -3:])
    assert_close(y[1, 2:], model(kept[1][None])[0])
    assert not y[1, :2].any()
    for count in -3, 0.5:
        with pytest.raises(ValueError, match="'warm_up'"):
            stream.state = stream.state | {"warm_up": np.full((2, 1), count)}


def test_outputs_at_two_rates():
    inputs, x = keras.Input((None, 3)), normal(2, 12, 3, dtype="float32")
    fast = TDNN(3, 1)(layers.Conv1D(3, 2)(inputs))
    model = randomise(rb.Model(inputs, [fast, layers.MaxPooling1D(3)(fast)]))
    assert_close(streamed(rb.Stream(model), x, [3, 6]), model(x))


def test_a_waveform_of_fixed_length_that_is_no_multiple_of_the_hop():
    stack = [layers.Reshape((23, 1)), layers.Conv1D(3, 4, strides=2), TDNN(2, 1)]
    model, x = randomise(rb.Sequential([keras.Input((23,)), *stack])), normal(2, 23)
    assert_close(streamed(rb.Stream(model), x[:, :22], [4]), model(x))


def test_a_mask_that_is_an_input_of_fixed_length():
    x, given = keras.Input((6, 3)), keras.Input((6,), dtype="int32")
    model = randomise(rb.Model([x, given], GRU(2)(x, mask=ops.cast(given, "bool"))))
    data = [normal(2, 6, 3), np.array([[1, 1, 0, 1, 0, 0], [0, 1, 1, 1, 1, 1]])]
    assert_close(in_chunks(rb.Stream(model), data, [1, 4])[-1], model(data))


def test_masks_come_in_whole_hops():
    stream = rb.Stream(model_on("strided"))
    with pytest.raises(ValueError, match="whole hops"):
        stream(np.ones((1, 4, 4)), mask=[[True, True, True, False]])
    assert stream.state == {}


class Mislabelled(Frames):
    stream_latency = 0


REFUSED = {
    "different times": lambda x: layers.Conv1D(4, 3)(x) + x,
    "stream_latency": lambda x: Mislabelled()(x),
    "global pooling": lambda x: layers.Flatten()(x),
    "UpSampling2D": lambda x: layers.UpSampling2D(interpolation="bilinear")(x[..., None]),
    "different rates": lambda x: x + layers.MaxPooling1D(2)(x),
    "looks across steps": lambda x: layers.Conv1D(2, 2, 2, activation=ops.flip)(x),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_streamed_is_refused(message):
    x = keras.Input((None, 4))
    with pytest.raises(ValueError, match=message):
        rb.Stream(rb.Model(x, REFUSED[message](x)))
