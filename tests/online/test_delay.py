"""A late target teaches the step to which it belongs, and predictions stay current."""

import copy
import itertools

import keras
import numpy as np
import pytest
from training import by_hand
from training.support import assert_close, chain, normal, regressor

import keras_rnnbook as rb


def learner_of(model, method, rate=0.1, **options):
    model.compile(keras.optimizers.SGD(rate), "mse", gradient=method)
    return rb.OnlineLearner(model, **options)


def late(y, delay, filler=7.0):
    return np.concatenate([np.full_like(y[:, :delay], filler), y[:, :-delay]], axis=1)


def predicted_by_hand(start, x, y, period, name, delay):
    """Each step runs once, with the weights of all the windows whose targets have come."""
    h, predictions = np.zeros((len(x), 3)), []
    for t in range(x.shape[1]):
        done = max(t - delay, 0) // period * period
        weights, _ = by_hand.train(start, x[:, :done], y[:, :done], period, name)
        kernel, feedback, bias, head, offset = weights
        new = np.tanh(x[:, t] @ kernel + h @ feedback + bias)
        h = np.where(np.isnan(new), h, new)
        predictions.append(h @ head + offset)
    return np.stack(predictions, axis=1)


@pytest.mark.parametrize(
    ("name", "method", "delay"),
    [
        pytest.param("rtrl", rb.RTRL(1), 5, marks=pytest.mark.slow),
        pytest.param("snap1", rb.SnAp1(2), 1, marks=pytest.mark.slow),
        ("bptt", rb.BPTT(3), 7),
    ],
)
def test_it_is_the_loop_written_by_hand_in_any_chunks_and_through_a_file(
    float64, name, method, delay, tmp_path
):
    learner = learner_of(regressor(), method, delay=delay)
    x, y, start = normal(2, 72 + delay, 2), normal(2, 72 + delay, 1), learner.model.get_weights()
    x[0, 3] = x[:, 20:26] = y[1, 5] = y[:, 40:50] = np.nan
    mask, given = ~np.isnan(x).any(-1), late(y, delay)
    weights, _ = by_hand.train(start, x[:, :72], y[:, :72], method.period, name)
    predictions = predicted_by_hand(start, x, y, method.period, name, delay)
    for cuts in [(0, None), (0, 1, 2, 9, 21, 22, 71, None)]:
        learner.reset()
        learner.model.set_weights(start)
        outputs = []
        for at in itertools.starmap(slice, itertools.pairwise(cuts)):
            if at.start == 9:
                learner.save(tmp_path / "learner")
                learner = rb.OnlineLearner.load(tmp_path / "learner")
            outputs.append(learner.learn(x[:, at], given[:, at], mask[:, at]))
        assert_close([np.hstack(outputs), *learner.model.get_weights()], [predictions, *weights])


@pytest.mark.slow
def test_one_late_target_gives_the_gradient_by_finite_differences(float64):
    model = chain(rb.layers.LSTM(2, return_sequences=True), keras.layers.Dense(1))
    x, y, start = normal(1, 10, 2), np.full((1, 10, 1), np.nan), model.get_weights()
    y[0, 9], direction = 0.7, [normal(*w.shape, seed=9) for w in start]
    learner_of(model, "rtrl", 1.0, delay=4, guard=False).learn(x, y)
    moves = zip(start, model.get_weights(), direction, strict=True)
    slope = sum(np.sum((before - after) * d) for before, after, d in moves)

    def loss(step):
        model.set_weights([w + step * d for w, d in zip(start, direction, strict=True)])
        return float(model(x)[0, 5, 0] - 0.7) ** 2

    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6)


@pytest.mark.slow
def test_strides_warm_up_a_set_point_and_a_summary_learn_as_without_delay(float64):
    def make(**options):
        x, point = keras.Input((None, 2)), keras.Input((2,))
        h = keras.layers.Conv1D(2, 4, strides=2)(x)
        h = rb.layers.SRN(2, return_sequences=True)(h, initial_state=[point])
        model = rb.Model([x, point], [h, rb.layers.SRN(1)(h)])
        model.set_weights([0.5 * normal(*w.shape) for w in model.weights])
        model.compile(keras.optimizers.SGD(0.1), ["mse", "mse"], gradient=rb.BPTT(4))
        return rb.OnlineLearner(model, **options)

    x, point, y, last = normal(2, 22, 2), normal(2, 2), normal(2, 11, 2), normal(2, 1)
    prompt, delayed = make(), make(delay=6)
    prompt.learn([x[:, :16], point], [y[:, :8], last])
    delayed.learn([x, point], [late(y, 3), last])
    assert_close(delayed.model.get_weights(), prompt.model.get_weights())
    with pytest.raises(ValueError, match="multiple of the model's hop, 2"):
        make(delay=3)


@pytest.fixture(scope="module")
def traced():
    learner = learner_of(regressor(), rb.BPTT(2), delay=4)
    return learner, learner.model.get_weights()


@pytest.fixture
def learner(traced):
    learner, weights = traced
    learner.reset()
    learner.model.set_weights(weights)
    return learner


def test_a_row_that_is_reset_takes_no_target_of_its_past(learner):
    x, y, start = normal(2, 16, 2), normal(2, 16, 1), learner.model.get_weights()
    y[:, :2], given = np.nan, late(y, 4)
    given[:, :6] = np.nan
    learner.learn(x[:, :6], given[:, :6])
    learner.reset([1])
    learner.learn(x[:, 6:], given[:, 6:])
    x[1, :6] = np.nan
    weights, _ = by_hand.train(start, x[:, :12], y[:, :12], 2, "bptt")
    assert_close(learner.model.get_weights(), weights, 1e-5)


def test_the_state_is_a_streams_and_starts_a_learner_warm(learner):
    model, x, y = learner.model, normal(2, 13, 2), normal(2, 13, 1)
    stream, start = rb.Stream(model), model.get_weights()
    stream(x[:, :3])
    learner.learn(x[:, :3], None)
    assert_close(learner.state, stream.state, 1e-6)
    learner.learn(x[:, :5], None)
    learner.state = stream.state
    assert_close([learner.predict(x[:, 3:])], [model(x)[:, 3:]], 1e-5)
    learner.learn(x[:, 3:], late(y[:, 3:], 4))
    # A masked step in front makes the windows by hand begin where the learner's do.
    y[:, :3], front = np.nan, [(0, 0), (1, 0), (0, 0)]
    x, y = (np.pad(z[:, :9], front, constant_values=np.nan) for z in (x, y))
    assert_close(model.get_weights(), by_hand.train(start, x, y, 2, "bptt")[0], 1e-5)
    with pytest.raises(ValueError, match="state with the names"):
        learner.state = {"other": np.zeros((2, 3))}


def test_rows_leave_and_join(learner):
    x, y, start = normal(3, 16, 2), normal(3, 16, 1), learner.model.get_weights()
    given = late(y, 4)
    learner.learn(x[:2, :8], given[:2, :8])
    learner.remove_rows([0])
    learner.add_rows()
    learner.learn(x[1:, 8:], given[1:, 8:])
    x[0, 4:] = x[2, :8] = np.nan
    weights, _ = by_hand.train(start, x[:, :12], y[:, :12], 2, "bptt")
    assert_close(learner.model.get_weights(), weights, 1e-5)
    with pytest.raises(ValueError, match="row numbers below 2"):
        learner.remove_rows([2])
    learner.remove_rows([True, True])
    assert learner.state == {}


def test_candidates_go_on_from_one_row(learner):
    past, candidates = normal(2, 3, 2), normal(5, 4, 2)
    learner.learn(past, None)
    whole = learner.model(np.hstack([past[[1] * 5], candidates]))
    assert_close([learner.predict(candidates, row=1)], [whole[:, 3:]], 1e-5)
    with pytest.raises(ValueError, match="`row` below 2"):
        learner.predict(candidates, row=2)
    learner.remove_rows([0])
    assert_close([learner.predict(candidates)], [whole[:, 3:]], 1e-5)


def test_what_is_held_grows_with_the_delay_alone(learner):
    def size():
        return sum(x.nbytes for x in learner.__reduce__()[2].values())

    learner.learn(normal(2, 10, 2), normal(2, 10, 1))
    before = size()
    learner.learn(normal(2, 1000, 2), normal(2, 1000, 1))
    assert size() == before
    assert_close(copy.deepcopy(learner).state, learner.state, 0)


def test_a_delay_past_the_limit_is_refused_before_it_is_allocated(learner):
    with pytest.raises(ValueError, match=r"fit in 1 GiB.*delay=1000000000000"):
        rb.OnlineLearner(learner.model, delay=10**12)
    with pytest.raises(ValueError, match=r"100000 row"):
        rb.OnlineLearner(learner.model, delay=10**6).learn(np.zeros((10**5, 1, 2)), None)
    for wrong in (-1, 1.5, None):
        with pytest.raises(ValueError, match="`delay` to be an integer"):
            rb.OnlineLearner(learner.model, delay=wrong)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("delay", "update_every"), [(4, 6), (0, 2)])
def test_targets_of_the_warm_up_reach_neither_the_scaling_nor_the_error(delay, update_every):
    model = chain(keras.layers.AveragePooling1D(5, 2), keras.layers.Dense(2))
    model.compile("sgd", "mse", gradient="rtrl")
    learner = rb.OnlineLearner(model, update_every, delay=delay, standardize=True)
    start, x, results = learner.__reduce__()[2], 100 + normal(1, 40, 2), []
    for filling in np.nan, 0:
        y = x[:, 1::2].copy()
        y[:, delay // 2 : delay // 2 + 2] = filling
        learner.__setstate__(start)
        outputs = [learner.learn(x[:, t : t + 2], y[:, t // 2, None]) for t in range(0, 40, 2)]
        results.append([np.hstack(outputs), *learner.error])
    np.testing.assert_equal(*results)
    assert abs(results[0][0][0, -5:] - 100).max() < 5
