"""What `OnlineLearner` learns, and what it keeps out of its weights."""

import itertools
import os
import sys

import keras
import numpy as np
import pytest
from training import by_hand
from training.support import assert_close, chain, normal, randomised, regressor

import keras_rnnbook as rb


def learner_of(model, method="rtrl", update_every=None, optimizer=None, loss="mse"):
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss, gradient=method)
    return rb.OnlineLearner(model, update_every, guard=False)


@pytest.fixture(scope="module")
def traced():
    learner = learner_of(regressor(), rb.RTRL(2, block=1))
    return learner, learner.model.get_weights()


@pytest.fixture
def learner(traced):
    """One learner, set back to its start, since tracing takes longer than any of these tests."""
    learner, weights = traced
    learner.reset()
    learner.model.set_weights(weights)
    return learner


@pytest.mark.parametrize(
    ("name", "method", "override", "period"),
    [("rtrl", "rtrl", None, 1), ("snap1", rb.SnAp1(3), None, 3), ("bptt", rb.BPTT(9), 4, 4)],
)
def test_any_chunking_gives_the_loop_written_by_hand(float64, name, method, override, period):
    learner = learner_of(regressor(), method, override)
    model, x, y = learner.model, normal(2, 144, 2), normal(2, 144, 1)
    x[0, 3] = x[:, 20:26] = y[1, 5] = y[:, 40:50] = np.nan
    mask, start = ~np.isnan(x).any(-1), model.get_weights()
    weights, predictions = by_hand.train(start, x, y, period, name)
    for cuts in [(0, 144), (0, 1, 2, 7, 9, 80, 143, 144)]:
        learner.reset()
        model.set_weights(start)
        pieces = [slice(*ends) for ends in itertools.pairwise(cuts)]
        outputs = [learner.learn(x[:, at], y[:, at], mask[:, at]) for at in pieces]
        assert_close([np.concatenate(outputs, 1), *model.get_weights()], [predictions, *weights])


def test_predict_looks_ahead_and_changes_nothing(learner):
    x, y = normal(2, 8, 2), normal(2, 8, 1)
    weights, predictions = by_hand.train(learner.model.get_weights(), x, y, 2, "rtrl")
    learner.learn(x[:, :3], y[:, :3])
    assert_close([learner.predict(x[:, 3:])[:, 0]], [predictions[:, 3]], 1e-5)
    learner.learn(x[:, 3:], y[:, 3:])
    assert_close(learner.model.get_weights(), weights, 1e-5)


def test_missing_targets_advance_the_state_without_an_update(learner):
    model, x = learner.model, normal(2, 8, 2)
    before, updates = model.get_weights(), int(model.optimizer.iterations)
    outputs = [learner.learn(x[:, :3], np.full((2, 3), np.nan)), learner.learn(x[:, 3:], None)]
    assert_close([np.concatenate(outputs, 1)], [model(x)], 1e-5)
    assert_close(model.get_weights(), before, 0)
    assert model.optimizer.iterations == updates


@pytest.mark.parametrize("rows", [[1], [False, True]])
def test_reset_clears_the_state_and_influence_of_its_rows_alone(learner, rows):
    x, y = normal(2, 8, 2), normal(2, 8, 1)
    y[:, :4] = np.nan
    learner.learn(x[:, :4], y[:, :4])
    learner.reset(rows)
    x[1, :4] = np.nan
    weights, predictions = by_hand.train(learner.model.get_weights(), x, y, 2, "rtrl")
    outputs = learner.learn(x[:, 4:], y[:, 4:])
    assert_close([outputs, *learner.model.get_weights()], [predictions[:, 4:], *weights], 1e-5)


def test_reset_first_learns_from_the_steps_that_wait(learner):
    x, y = normal(2, 3, 2), normal(2, 3, 1)
    weights, _ = by_hand.train(learner.model.get_weights(), x, y, 2, "rtrl")
    learner.learn(x, y)
    learner.reset()
    assert_close(learner.model.get_weights(), weights, 1e-5)


def test_the_caller_may_reuse_its_buffers(learner):
    x, y = normal(2, 4, 2), normal(2, 4, 1)
    weights, _ = by_hand.train(learner.model.get_weights(), x, y, 2, "rtrl")
    inputs, targets = x[:, :1].copy(), y[:, :1].copy()
    for t in range(4):
        inputs[:, 0], targets[:, 0] = x[:, t], y[:, t]
        learner.learn(inputs, targets)
    assert_close(learner.model.get_weights(), weights, 1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_an_input_that_is_not_finite_is_skipped_with_a_warning(learner, value):
    x, y = normal(2, 6, 2).astype("float64"), normal(2, 6, 1)
    x[1, 2, 0] = np.nan
    weights, predictions = by_hand.train(learner.model.get_weights(), x, y, 2, "rtrl")
    x[1, 2, 0] = value
    with pytest.warns(RuntimeWarning, match="row 1, step 2") as caught:
        outputs = learner.learn(x, y)
    assert caught[0].filename == __file__
    assert_close([outputs, *learner.model.get_weights()], [predictions, *weights], 1e-5)


@pytest.mark.parametrize("value", [np.inf, 1e30])
def test_a_loss_that_is_not_finite_costs_one_update(learner, value):
    x, y = normal(2, 6, 2), normal(2, 6, 1)
    y[:, 2:4] = np.nan
    weights, _ = by_hand.train(learner.model.get_weights(), x, y, 2, "rtrl")
    y[0, 2] = value
    with pytest.warns(RuntimeWarning, match="not finite in 1 update"):
        learner.learn(x, y)
    assert_close(learner.model.get_weights(), weights, 1e-5)


def test_a_state_that_overflows_is_not_kept():
    model = chain(rb.layers.SRN(1, None, return_sequences=True), shape=(None, 1))
    model.set_weights([np.array([[10.0]]), np.array([[0.5]]), np.array([0.25])])
    learner = learner_of(model, optimizer=keras.optimizers.Adam(1e-9))
    with pytest.warns(RuntimeWarning, match="not finite"):
        outputs = learner.learn([[1, 3e38, 0]], [[0, 0, 0]])
    assert outputs[0, 2, 0] == pytest.approx(0.5 * 10.25 + 0.25)
    assert all(np.isfinite(v).all() for v in model.weights + model.optimizer.variables)


@pytest.mark.parametrize(
    ("x", "y", "mask", "match"),
    [
        ((2, 3, 5), (2, 3, 1), None, r"\(2, time, 2\).*Received.*\(2, 3, 5\)"),
        ((3, 3, 2), (3, 3, 1), None, r"\(2, time, 2\).*Received.*\(3, 3, 2\)"),
        ((2, 3, 2), (2, 4, 1), None, r"\(2, 3, 1\).*Received.*\(2, 4, 1\)"),
        ((2, 0, 2), (2, 0, 1), None, "one step"),
        ((2, 3, 2), (2, 3, 1), [True] * 3, "mask"),
    ],
)
def test_a_refused_chunk_changes_nothing(learner, x, y, mask, match):
    inputs, targets = normal(2, 4, 2), normal(2, 4, 1)
    weights, _ = by_hand.train(learner.model.get_weights(), inputs, targets, 2, "rtrl")
    learner.learn(inputs[:, :1], targets[:, :1])
    with pytest.raises(ValueError, match=match):
        learner.learn(normal(*x), normal(*y), mask)
    learner.learn(inputs[:, 1:], targets[:, 1:])
    assert_close(learner.model.get_weights(), weights, 1e-5)


def test_a_target_without_a_time_axis_is_for_the_chunks_last_valid_step():
    model = chain(rb.layers.SRN(3), keras.layers.Dense(1))
    x, y = normal(1, 8, 2), np.full((1, 8, 1), np.nan)
    x[0, 6:], y[0, 5] = np.nan, 0.5
    weights, predictions = by_hand.train(model.get_weights(), x, y, 8, "rtrl")
    learner = learner_of(model, rb.RTRL(3, block=1))
    outputs = [learner.learn(x[:, :4], None), learner.learn(x[:, 4:], [[0.5]], [[1, 1, 0, 0]])]
    assert_close([*outputs, *model.get_weights()], [*predictions[0, [3, 5], None], *weights], 1e-5)


@pytest.mark.slow
def test_several_inputs_and_outputs_are_learned_as_by_fit(float64):
    """The mask must keep NaN out of the layer before the recurrent one, too."""

    def make(entrance):
        x, context = keras.Input((None, 2), name="x"), keras.Input((2,), name="context")
        srn = rb.layers.SRN(2, return_sequences=True, kernel_regularizer="l2")
        h = srn(keras.layers.Dense(2, "tanh")(entrance(x)), initial_state=[context])
        outputs = {"value": h, "class": keras.layers.Dense(3, "softmax")(h)}
        model = randomised(rb.Model({"x": x, "context": context}, outputs))
        loss = {"value": "mse", "class": "sparse_categorical_crossentropy"}
        model.compile("adam", loss, {"value": 0.3, "class": 2}, gradient=rb.RTRL(2, block=1))
        return model

    x = {"x": normal(2, 6, 2), "context": normal(2, 2)}
    y = {"value": normal(2, 6, 2, seed=1), "class": np.arange(12.0).reshape(2, 6) % 3}
    x["x"][0, :3] = y["value"][1, 4] = y["class"][1, :2] = np.nan
    fitted, learner = make(rb.layers.MaskNaN()), rb.OnlineLearner(make(lambda x: x))
    fitted.train_on_batch(x, y)
    outputs = learner.learn(x, y, ~np.isnan(x["x"]).any(-1))
    assert {name: y.shape for name, y in outputs.items()} == {
        "value": (2, 6, 2),
        "class": (2, 6, 3),
    }
    assert_close(learner.model.get_weights(), fitted.get_weights())


def test_a_layer_frozen_later_is_not_silently_trained():
    learner = learner_of(regressor(), rb.BPTT(1))
    learner.model.layers[0].trainable = False
    with pytest.raises(ValueError, match="new `OnlineLearner`"):
        learner.learn(normal(1, 1, 2), normal(1, 1, 1))


def test_token_ids_and_classes_out_of_range():
    model = rb.models.SequenceTagger(rb.layers.SRN(2), 3, vocabulary_size=5, embedding_dim=2)
    learner = learner_of(model, rb.BPTT(1), loss="sparse_categorical_crossentropy")
    before = model.get_weights()
    for token in (5, -1):
        with pytest.raises(ValueError, match=rf"\[0, 5\). Received {token}"):
            learner.learn([[1, token]], [[0, 0]])
    for label in (3, -1):
        with pytest.raises(ValueError, match=rf"\[0, 3\). Received {label}"):
            learner.learn([[1]], [[label]])
    assert_close(model.get_weights(), before, 0)


def test_refusals():
    with pytest.raises(ValueError, match="compiled"):
        rb.OnlineLearner(regressor())
    with pytest.raises(ValueError, match=r"Untruncated.*update_every"):
        learner_of(regressor(), "bptt")
    learner = learner_of(regressor())
    learner.model.compile("sgd", "mae")
    with pytest.raises(ValueError, match="compiled again"):
        learner.learn(normal(1, 1, 2), normal(1, 1, 1))


@pytest.mark.optimised
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_steps_leave_memory_flat(learner):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    x, y = normal(2, 1001, 2), normal(2, 1001, 1)
    sizes = []
    for _ in range(1000):
        learner.learn(x, y)
        sizes.append(resident())
    assert sizes[-1] - sizes[100] < 4 * 2**20  # The stream itself comes to 21 MiB.
