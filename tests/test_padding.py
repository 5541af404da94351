"""`rb.pad` and `rb.batches`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb

NAN = np.nan
LENGTHS = [3, 1, 7, 2, 5, 5, 9, 1, 4, 6, 2]
SEQUENCES = [np.full(n, i + 1) for i, n in enumerate(LENGTHS)]


@pytest.mark.parametrize(
    ("sequences", "options", "expected", "dtype"),
    [
        ([[1, 2], [], [3]], {}, [[1, 2], [0, 0], [3, 0]], "int64"),
        ([[1, 2], [3]], {"side": "left", "value": -1}, [[1, 2], [-1, 3]], "int64"),
        ([[1, 2], [0.5]], {}, [[1, 2], [0.5, NAN]], "float32"),
        ([[], [[1, 0]]], {}, [[[NAN, NAN]], [[1, 0]]], "float32"),
        ([[[1.0]], []], {"value": 0.0}, [[[1]], [[0]]], "float32"),
        (([1], [2, 3]), {}, [[1, 0], [2, 3]], "int64"),
        (np.array([[1], [2, 3]], object), {}, [[1, 0], [2, 3]], "int64"),
    ],
)
def test_padding(sequences, options, expected, dtype):
    np.testing.assert_array_equal(
        rb.pad(sequences, **options), np.array(expected, dtype), strict=True
    )


@pytest.mark.parametrize("ragged_rank", [1, 2])
def test_padding_a_ragged_tensor(ragged_rank):
    ragged = tf.ragged.constant([[[1.0, 2], [3, 4]], [], [[5, 6]]], ragged_rank=ragged_rank)
    np.testing.assert_array_equal(rb.pad(ragged), ragged.to_tensor(NAN))


def test_padding_keeps_float64_when_keras_does(float64):
    assert rb.pad([[0.1]])[0, 0] == np.float64(0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rb.pad([]), "at least one"),
        (lambda: rb.pad([1, 2]), r"Item 0 has shape \(\)"),
        (lambda: rb.pad(3), "list of arrays"),
        (lambda: rb.pad([["a"]]), "Expected numbers"),
        (lambda: rb.pad([np.ones((2, 3)), np.ones((2, 4))]), r"Item 1 has shape \(2, 4\)"),
        (lambda: rb.pad([[1]], side="post"), "side='post'"),
        (lambda: rb.batches([[1], [2]], [0]), r"\[2, 1\]"),
        (lambda: rb.batches([[1]], batch_size=0), "batch_size=0"),
    ],
)
def test_wrong_arguments_to_padding(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def epoch(data):
    return list(data.as_numpy_iterator())


def test_each_epoch_holds_every_pair_once_with_little_padding():
    data = rb.batches(SEQUENCES, np.arange(11), batch_size=3, seed=0)
    assert len(data) == 4
    orders = set()
    for _ in range(4):
        batches = epoch(data)
        order = tuple(i for _, y in batches for i in y)
        assert sorted(order) == list(range(11))
        assert sorted(x.shape[1] for x, _ in batches) == [2, 4, 6, 9]
        for x, y in batches:
            assert [row[row > 0].tolist() for row in x] == [SEQUENCES[i].tolist() for i in y]
        orders.add(order)
    assert len(orders) > 1


def test_seed_fixes_the_order():
    def order(seed):
        return [list(y) for _, y in epoch(rb.batches(SEQUENCES, range(11), 2, seed=seed))]

    assert order(1) == order(1) != order(2)


def test_several_inputs_and_outputs_share_their_padding():
    vectors = [np.ones((n, 2)) for n in LENGTHS]
    data = rb.batches({"ids": SEQUENCES, "x": vectors}, (SEQUENCES, np.eye(11)), batch_size=4)
    for x, (tags, one_hot) in epoch(data):
        assert ((x["ids"] == 0) == np.isnan(x["x"][..., 0])).all()
        assert (tags == x["ids"]).all()
        assert (one_hot.argmax(1) + 1 == tags[:, 0]).all()


def test_predictions_on_batches_line_up_despite_padding():
    last = rb.layers.TDNN(2, 3, return_sequences=False)
    model = randomise(rb.Sequential([keras.Input((None, 2)), rb.layers.MaskNaN(), last]))
    sequences = [normal(n, 2, seed=i) for i, n in enumerate(LENGTHS[:6])]
    expected = np.vstack([model(x[None]) for x in sequences])
    assert_close(model.predict(rb.batches(sequences, batch_size=4), verbose=0), expected)


def test_predictions_of_sequences_on_batches_of_unequal_padding():
    model = randomise(
        rb.Sequential([keras.Input((None, 2)), rb.layers.MaskNaN(), rb.layers.TDNN(2, 1)])
    )
    sequences = [normal(n, 2, seed=i) for i, n in enumerate(LENGTHS[:6])]
    predictions = model.predict(rb.batches(sequences, batch_size=4), verbose=0)
    assert isinstance(predictions, np.ndarray)
    for x, y in zip(sequences, predictions, strict=True):
        assert_close(y[: len(x)], model(x[None])[0])


@pytest.mark.parametrize("count", [2, 3])
def test_several_inputs_may_come_as_a_list(count):
    words, frames = [[1, 2, 3], [4], [5, 6]][:count], [np.ones((n, 2)) for n in (2, 5, 3)][:count]
    for given in [words, frames], [frames, np.ones((count, 4))]:
        (found, _), (expected, _) = (
            next(iter(rb.batches(x, [0, 1, 0][:count], shuffle=False)))
            for x in (given, tuple(given))
        )
        np.testing.assert_equal([x.numpy() for x in found], [x.numpy() for x in expected])


def test_a_list_of_equal_sequences_is_one_input_unless_the_targets_say_otherwise():
    sequences = [np.ones((3, 2)), np.ones((3, 2))]
    assert rb.batches(sequences, [0, 1]).element_spec[0].shape.as_list() == [None, 3, 2]
    assert len(rb.batches([[[1], [2], [3]], [[4], [5], [6]]], [0, 1, 0]).element_spec[0]) == 2


COUNTS = [np.array([3, 0, 4, 1]), np.array([2, 0])]
USES = {
    "call": lambda model, x: model(rb.pad(x)),
    "array": lambda model, x: model.predict(rb.pad(x), verbose=0),
    "dataset": lambda model, x: model.predict(rb.batches(x), verbose=0),
    "fit": lambda model, x: model.fit(rb.batches(x, [[1.0], [2.0]]), verbose=0),
}


@pytest.mark.parametrize("use", USES)
def test_counts_that_were_padded_as_ids_are_refused(use):
    steps = keras.layers.Rescaling(0.5), rb.layers.MaskNaN(), rb.layers.GRU(1)
    model = rb.Sequential([keras.Input((None, 1)), *steps])
    model.compile("sgd", "mse", gradient=rb.BPTT(truncate=2), jit_compile=False)
    with pytest.raises(ValueError, match=r"(?s)MaskNaN.*Cast each sequence"):
        USES[use](model, COUNTS)


def test_counts_as_floats_keep_their_zeros_beside_ids():
    ids, counts = keras.Input((None,)), keras.Input((None, 1))
    joined = keras.layers.Concatenate()([keras.layers.Embedding(5, 2)(ids), counts])
    model = randomise(rb.Model([ids, counts], rb.layers.GRU(2)(rb.layers.MaskNaN()(joined))))
    floats = [x.astype(float) for x in COUNTS]
    alone = model([COUNTS[1][None], floats[1][None]])
    assert_close(model([rb.pad(COUNTS), rb.pad(floats)])[1:], alone)
