"""`rb.ctc.ErrorRate` against a plain Levenshtein distance and TensorFlow's own operations."""

from itertools import groupby, product

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.tools import randomise

import keras_rnnbook as rb
from keras_rnnbook import _compat
from keras_rnnbook.ctc import ErrorRate

SEQUENCES = [np.random.default_rng(n).normal(size=(n, 2)) for n in (20, 9, 14, 6)]
LABELS = [[1, 2, 2, 3], [3], [2, 1, 3], [1, 2]]
WEIGHTS = np.float32([1, 0.5, 0, 3])


def levenshtein(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a):
        above, row = row, [i + 1]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def expected_rate(logits, labels, weights=None):
    decoded = [[k for k, _ in groupby(np.argmax(x, -1)) if k] for x in logits]
    edits = np.average(list(map(levenshtein, decoded, labels)), weights=weights)
    return pytest.approx(edits / np.average(list(map(len, labels)), weights=weights), rel=1e-6)


def rate_alone(model, weights=None):
    return expected_rate([model(x[None])[0] for x in SEQUENCES], LABELS, weights)


def strided_model():
    front = rb.layers.MaskNaN(), keras.layers.Conv1D(5, 3, strides=2, padding="same")
    model = rb.Sequential([keras.Input((None, 2)), *front, keras.layers.Dense(4)])
    randomise(model)
    model.layers[-1].bias.assign([-0.1, 0.1, 0.2, 0.3])  # Padding would decode to a label.
    return model


def compiled_rate(xla):
    metric = ErrorRate()

    @tf.function(jit_compile=xla)
    def rate(labels, logits, mask=None):
        metric.reset_state()
        return metric(labels, _compat.set_mask(logits, mask))

    return lambda *arrays: float(rate(*map(tf.constant, arrays)))


@pytest.mark.parametrize("xla", [False, True])
def test_every_short_path_against_every_short_label(xla):
    rate = compiled_rate(xla)
    for path in product(range(3), repeat=3):
        logits = np.eye(3)[[path]]
        for labels in (x for n in (1, 2, 3) for x in product((1, 2), repeat=n)):
            padded = np.pad([labels], [(0, 0), (0, 3 - len(labels))])
            assert rate(padded, logits) == expected_rate(logits, [labels])


@pytest.mark.parametrize("xla", [False, True])
def test_masks_with_holes(xla):
    generator, rate = np.random.default_rng(0), compiled_rate(xla)
    for _ in range(10):
        logits = generator.normal(size=(5, 30, 4)).astype("float32")
        mask = generator.random((5, 30)) < np.c_[[0, 0.2, 0.5, 0.8, 1]]
        labels = [generator.integers(1, 4, n) for n in generator.permutation([0, 1, 5, 12, 20])]
        expected = expected_rate([x[kept] for x, kept in zip(logits, mask, strict=True)], labels)
        assert rate(rb.pad(labels), logits, mask) == expected
        with_nan = np.where(mask[..., None], logits, np.nan)
        assert rate(rb.pad(labels, value=np.nan), with_nan) == expected


def test_totals_over_batches_against_tensorflow():
    generator, metric = np.random.default_rng(0), ErrorRate()
    logits = generator.normal(size=(6, 40, 5))
    labels = [generator.integers(1, 5, n) for n in (3, 30, 11, 1, 17, 8)]
    for rows in slice(0, 1), slice(1, 6):
        metric.update_state(rb.pad(labels[rows]), logits[rows])
    (decoded,), _ = tf.nn.ctc_greedy_decoder(logits.transpose(1, 0, 2), [40] * 6, blank_index=0)
    edits = tf.edit_distance(decoded, tf.sparse.from_dense(rb.pad(labels)), normalize=False)
    assert float(metric.result()) == pytest.approx(np.sum(edits) / 70)
    metric.reset_state()
    assert metric.result() == 0


def test_nothing_to_compare():
    assert ErrorRate()([[1, 2]], np.zeros((1, 0, 3))) == 1
    assert ErrorRate()(np.zeros((0, 2)), np.zeros((0, 4, 3))) == 0
    assert ErrorRate()(np.zeros((1, 0)), np.eye(3)[[[0, 0]]]) == 0
    assert ErrorRate()([[0]], np.eye(3)[[[0, 2]]]) == np.inf


def test_errors_leave_the_totals():
    metric, logits = ErrorRate(), np.eye(3)[[[1, 0, 1]]]
    metric.update_state([[1, 2]], logits)
    for arguments in ([1], logits), ([[1], [2]], logits), ([[1]], logits[0]):
        with pytest.raises(ValueError, match="Expected labels of shape"):
            metric.update_state(*arguments)
    with pytest.raises(ValueError, match="one weight for each sequence"):
        metric.update_state([[1]], logits, np.ones((1, 3)))
    for label in -1.0, 3.0, 1.5:
        with pytest.raises(tf.errors.InvalidArgumentError, match="CTC labels"):
            metric.update_state([[label]], logits)
    assert metric.result() == 0.5
    assert np.isnan(compiled_rate(True)([[3]], logits))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("xla", "side"), [(True, "left"), ("auto", "right"), (False, "left")])
def test_fit_behind_a_stride(xla, side):
    model = strided_model()
    metrics = {"metrics": [ErrorRate()], "weighted_metrics": [ErrorRate("weighted")]}
    model.compile(keras.optimizers.SGD(0.0), keras.losses.CTC(), jit_compile=xla, **metrics)
    x, y = rb.pad(SEQUENCES, side=side), rb.pad(LABELS)
    logs = model.fit(x, y, sample_weight=WEIGHTS, batch_size=2, verbose=0).history
    assert logs["error_rate"][0] == rate_alone(model)
    assert logs["weighted"][0] == rate_alone(model, WEIGHTS)


@pytest.mark.slow
def test_saving_and_loading(tmp_path):
    model = strided_model()
    model.compile("sgd", keras.losses.CTC(), metrics=[ErrorRate("cer")])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    logs = loaded.evaluate(rb.batches(SEQUENCES, LABELS, 3), return_dict=True, verbose=0)
    assert logs["cer"] == rate_alone(model)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("xla", [True, False])
def test_a_stock_model(xla):
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.Dense(4)])
    randomise(model)
    frozen = keras.optimizers.SGD(0.0)
    model.compile(frozen, keras.losses.CTC(), weighted_metrics=[ErrorRate()], jit_compile=xla)
    x, y = rb.pad(SEQUENCES, value=0), rb.pad(LABELS)
    stop = keras.callbacks.EarlyStopping("error_rate")  # It must know that lower is better.
    logs = model.fit(x, y, sample_weight=WEIGHTS, epochs=5, callbacks=[stop], verbose=0).history
    assert logs["error_rate"] == [expected_rate(model(x), LABELS, WEIGHTS)] * 2
    assert stop.monitor_op(0.1, 0.2)


def test_the_mask_of_a_stock_model():
    layers = keras.layers.Masking(), keras.layers.Dense(4)
    model = keras.Sequential([keras.Input((None, 2)), *layers])
    randomise(model)
    # Keras cannot apply a mask of frames to its own CTC loss.
    model.compile("sgd", lambda y, logits: logits[..., 0], metrics=[ErrorRate()])
    _, rate = model.evaluate(rb.pad(SEQUENCES, value=0), rb.pad(LABELS), verbose=0)
    assert rate == rate_alone(model)
