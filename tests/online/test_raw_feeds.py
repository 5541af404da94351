"""A learner in raw units, among bad readings, with its running error and its intervals."""

import pickle
import warnings

import keras
import numpy as np
import pytest
from training import by_hand
from training.support import assert_close, chain, normal, regressor

import keras_rnnbook as rb
from keras_rnnbook.online.preprocessing.array_preprocessor import ArrayPreprocessor
from keras_rnnbook.online.preprocessing.guard import GuardOptions
from keras_rnnbook.online.preprocessing.preprocessor import Preprocessor
from keras_rnnbook.online.scores import ConformalRadii

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def feed(steps=3000):
    t = np.arange(steps)
    waves = np.stack([500 + 40 * np.sin(0.26 * t), 20 + 3 * np.cos(0.26 * t + 1)], axis=1)
    return (waves + normal(steps, 2) * [3, 0.3])[None]


@pytest.fixture(scope="module")
def traced():
    model = chain(rb.layers.SRN(6, return_sequences=True), keras.layers.Dense(2))
    model.compile(keras.optimizers.Adam(0.005), "mse", gradient=rb.BPTT(1))
    learner = rb.OnlineLearner(model, delay=1, standardize=True, guard=True, coverage=0.9)
    variables = [(v, v.numpy()) for v in model.weights + model.optimizer.variables]
    return learner, variables, learner.__reduce__()[2]


@pytest.fixture
def fresh(traced):
    """Sets one learner back to its start, as tracing takes longer than these tests."""
    learner, variables, arrays = traced

    def restart():
        learner.reset()
        learner.__setstate__(arrays)
        for variable, value in variables:
            variable.assign(value)
        return learner

    return restart


def errors(learner, x, truth):
    """The squared error of each forecast, at the step that it is for."""
    return (np.roll(learner.learn(x, x), 1, axis=1) - truth)[0] ** 2


def test_standardised_learning_is_the_loop_by_hand_on_the_statistics_of_the_past(float64):
    def standard(z):
        scaled, means, deviations = np.zeros((3, *z.shape))
        for t in range(1, z.shape[1]):
            weights = np.tile((np.arange(t) + 1.0) * (np.arange(t) + 2), len(z))
            past = z[:, :t].reshape(-1, z.shape[2])
            means[:, t] = mean = np.average(past, 0, weights)
            deviations[:, t] = np.sqrt(np.average((past - mean) ** 2, 0, weights))
            bound = np.sqrt((t + 3) / 3)
            scaled[:, t] = np.clip((z[:, t] - mean) / deviations[:, t], -bound, bound)
        return scaled, means, deviations

    model, x, y = regressor(), 1e3 + 50 * normal(2, 30, 2), normal(2, 30, 1) / 100 - 4
    scaled, mean, deviation = standard(y)
    weights, predicted = by_hand.train(model.get_weights(), standard(x)[0], scaled, 2, "bptt")
    model.compile(keras.optimizers.SGD(0.1), "mse", gradient=rb.BPTT(2))
    learner = rb.OnlineLearner(model, standardize=True)
    first, tried = learner.learn(x[:, :7], y[:, :7]), learner.predict(x[:, 7:8])
    outputs = np.hstack([first, learner.learn(x[:, 7:], y[:, 7:])])
    assert_close([outputs, *model.get_weights()], [mean + deviation * predicted, *weights])
    assert_close([tried], [outputs[:, 7:8]])


def test_units_make_no_difference_even_past_the_digits_of_float32(fresh):
    x = feed(300)
    plain, large = fresh().learn(x, x), fresh().learn(1e9 + x / 10, 1e9 + x / 10)
    assert_close([(large[:, 2:] - 1e9) * 10], [plain[:, 2:]], 1e-4)


def test_neither_the_future_nor_the_chunks_nor_a_copy_change_anything(fresh):
    warnings.filterwarnings("ignore", ".*The learner goes on")
    x = feed(400)
    x[0, 150, 0], x[0, 170:200, 1], x[0, 299:, 1] = -9999, np.nan, x[0, 299:, 1] + 50
    whole = np.array(fresh().learn(x, x, interval=True))
    other = np.where(np.arange(400)[:, None] < 250, x, 3 * x)
    assert_close(
        [np.array(fresh().learn(other, other, interval=True))[:, :, :250]], [whole[:, :, :250]], 0
    )
    learner = fresh()
    parts = [learner.learn(z, z, interval=True) for z in np.split(x[:, :300], [1, 2, 150, 151], 1)]
    parts.append(pickle.loads(pickle.dumps(learner)).learn(x[:, 300:], x[:, 300:], interval=True))
    assert_close([np.concatenate(parts, axis=2)], [whole], 0)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("value", [-9999, 900, 3e38])
def test_a_wild_reading_costs_under_five_percent(fresh, value):
    x, wild = feed(), feed()
    wild[0, 2000, 0] = value
    with pytest.warns(RuntimeWarning, match=r"(outlier|error code), .* in .* step 2000, channel 0"):
        after = errors(fresh(), wild, x)[2001:].mean(0)
    assert (after < 1.05 * errors(fresh(), x, x)[2001:].mean(0)).all()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("factor", [100, 1e4, 1e30])
def test_a_diverging_update_costs_under_five_percent(fresh, factor):
    x = feed()
    clean, learner = errors(fresh(), x, x)[2002:].mean(0), fresh()
    learner.learn(x[:, :2000], x[:, :2000])
    learner.model.optimizer.learning_rate = 0.005 * factor
    with pytest.warns(RuntimeWarning, match="1 diverging update"):
        learner.learn(x[:, 2000:2001], x[:, 2000:2001])
    learner.model.optimizer.learning_rate = 0.005
    assert (errors(learner, x[:, 2001:], x[:, 2001:])[1:].mean(0) < 1.05 * clean).all()


@pytest.mark.slow
def test_an_optimiser_that_works_in_place_is_guarded_too():
    class Own(keras.optimizers.SGD):
        pass

    model, x, y = regressor(), normal(1, 4, 2), normal(1, 4, 1)
    model.compile(Own(1e6, momentum=0.5), "mse", gradient=rb.BPTT(2))
    learner, before = rb.OnlineLearner(model, guard="updates"), model.get_weights()
    with pytest.warns(RuntimeWarning, match="2 diverging update"):
        learner.learn(x, y)
    assert_close(model.get_weights(), before, 0)
    assert not any(np.any(momentum) for momentum in model.optimizer.momentums)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("jump", [600, -1e5])
def test_a_change_of_level_is_followed(fresh, jump):
    x, moved = feed(), feed()
    moved[0, 2000:, 0] += jump
    with pytest.warns(RuntimeWarning) as told:
        after = errors(fresh(), moved, moved)[2100:].mean(0)
    assert any("change of level" in str(warning.message) for warning in told)
    assert (after < 1.2 * errors(fresh(), x, x)[2100:].mean(0)).all()


def test_a_dead_sensor_does_not_stop_the_other_from_teaching(fresh):
    x = feed(1500)
    x[0, 20:, 0] = np.nan
    with pytest.warns(RuntimeWarning, match=r"without a reading in .* step 20, channel 0\."):
        squares = errors(learner := fresh(), x, x)
    assert squares[1000:, 1].mean() < np.mean(np.diff(x[0, 1000:, 1]) ** 2)
    assert learner.model.optimizer.iterations == 1499


def judged(x):
    read = ArrayPreprocessor(Preprocessor(1, GuardOptions(True, True, []), True))(x[:, None])
    return np.flatnonzero(~read.is_good).tolist(), read.standard.ravel()


@pytest.mark.parametrize(
    ("at", "values", "left_out"),
    [
        (slice(1000, 1168), -9999, range(1000, 1168)),  # an error code for a week
        (slice(1000, None, 50), -9999, range(1000, 2000, 50)),
        (slice(1000, 1004), [1e6, -3e7, 5e4, -2e5], range(1000, 1004)),
        (slice(1, 2), 3e38, [1]),
        (slice(5), -9999, range(5)),
        (slice(1000, 1300), 0, [1000]),  # a machine that stops
    ],
)
def test_what_the_guard_leaves_out(at, values, left_out):
    x = 20 + normal(2000).astype(float)
    x[at] = values
    found, standard = judged(x)
    assert found == list(left_out)
    assert standard[1400:].std() == pytest.approx(1, abs=0.15)
    assert abs(standard[1400:].mean()) < 1  # A jump's size is known to one reading's noise.


def test_a_set_point_is_followed_at_once_and_an_error_code_never():
    past = np.sin(np.arange(1000)) / 2 - 0.5
    levels = {2: 1, 100: 2, 5000: 2, -9999: 1100, np.float32(999.9): 1100, 65535: 1100}
    assert {x: len(judged(np.append(past, np.full(1100, x)))[0]) for x in levels} == levels


def test_a_level_that_keeps_coming_back_is_no_longer_doubted():
    on = np.arange(3000) // 300 % 2
    found, standard = judged(5000 * on + normal(3000) / 100)
    assert max(found) < 1000
    assert np.corrcoef(standard[1500:], on[1500:])[0, 1] > 0.95


@pytest.mark.parametrize(
    "make",
    [
        lambda t: t % 400 == 399,
        lambda t: np.sin(np.pi + t),
        lambda t: np.cos(t / 300),
        lambda t: 1.002**t,
        lambda t: normal(len(t)).cumsum(),
    ],
)
def test_flags_trends_and_slow_waves_are_not_wild(make):
    assert judged(make(np.arange(2000)).astype(float))[0] == []


@pytest.mark.parametrize("missing", ["step", "value"])
def test_the_guard_keeps_to_what_a_missing_target_was_compiled_to_drop(missing):
    model = chain(keras.layers.Dense(2))
    model.compile("sgd", "mse", gradient=rb.BPTT(1), missing=missing)
    before = model.get_weights()[0]
    with pytest.warns() as told:
        rb.OnlineLearner(model).learn(normal(1, 5, 2), normal(1, 5, 2) * [1, np.nan])
    assert any("without a reading" in str(warning.message) for warning in told)
    assert np.array_equal(model.get_weights()[0], before) == (missing == "step")


@pytest.mark.parametrize("delay", [0, 3])
def test_the_running_error_is_that_of_the_predictions_and_of_the_last_known_target(delay):
    model = chain(keras.layers.Masking(), keras.layers.Dense(2))
    model.compile("sgd", "mae", gradient=rb.BPTT(1), missing="value")
    learner, x, y = (
        rb.OnlineLearner(model, delay=delay, guard=False),
        normal(1, 60, 2),
        normal(1, 60, 2),
    )
    assert np.isnan(learner.error).all()
    x[0, 30], y[0, 30 + delay], y[0, 10:14, 0] = 0, 1e3, np.nan
    parts = [learner.learn(x[:, at], y[:, at]) for at in (slice(12), slice(12, 60))]
    predicted, lag = np.hstack(parts)[0], max(delay, 1)
    y[0, 30 + delay] = y[0, :delay] = np.nan
    for channel, target in enumerate(y[0].T):
        given = np.flatnonzero(~np.isnan(target))
        steps = given[given >= given[0] + lag]
        last = [target[given[given <= t - lag][-1]] for t in steps]
        both = np.array([predicted[steps - delay, channel], last]) - target[steps]
        expected = np.sqrt(np.mean(both**2, axis=1))
        assert_close([np.array(learner.error)[:, channel]], [expected], 1e-6)


def test_the_zero_before_any_target_is_not_scored(fresh):
    learner, x = fresh(), 1e5 + normal(1, 200, 2).astype(float)
    _, lower, upper = learner.learn(x, x, interval=True)
    assert np.max(learner.error) < 2
    assert (upper - lower)[0, 30:].max() < 8


def test_intervals_cover_and_predict_gives_the_next_one(fresh):
    learner, x = fresh(), feed()
    _, lower, upper = learner.learn(x[:, :-1], x[:, :-1], interval=True)
    assert np.isinf(lower[0, 0]).all()
    within = ((lower <= x[:, 1:]) & (x[:, 1:] <= upper))[0, 500:].mean(0)
    assert within == pytest.approx([0.9, 0.9], abs=0.02)
    tried = np.array(learner.predict(x[[0, 0], -1:] + [[[0]], [[1]]], interval=True))
    assert_close([tried[:, :1]], [learner.learn(x[:, -1:], x[:, -1:], interval=True)], 1e-5)


@pytest.mark.parametrize(("delay", "coverage"), [(0, 0.5), (24, 0.9), (5, 0.99)])
def test_each_row_is_calibrated_under_heavy_tails_and_changing_noise(delay, coverage):
    noise = np.random.default_rng(0).standard_t(2.5, (2, 6000 + delay, 1)) * [[[1]], [[100]]]
    noise[:, 3000:] *= 10
    intervals = ConformalRadii((1,), delay, coverage)
    intervals.select(np.array([-1, -1]))
    within = abs(noise[:, delay:]) <= intervals(noise[:, :6000])
    assert within.mean((1, 2)) == pytest.approx([coverage] * 2, abs=0.01)


def test_ids_and_classes_are_left_as_they_are():
    model = rb.models.SequenceTagger(rb.layers.SRN(2), 3, vocabulary_size=5, embedding_dim=2)
    model.compile("sgd", "sparse_categorical_crossentropy", gradient=rb.BPTT(4))
    learner, ids = rb.OnlineLearner(model, standardize=True, guard=True), np.array([[1, 4, 2]])
    assert_close([learner.learn(ids, [[0, 2, 1]])], [model(ids)], 1e-5)
    with pytest.raises(ValueError, match="loss that is a distance"):
        rb.OnlineLearner(model, coverage=0.9)
    with pytest.raises(ValueError, match=r"coverage=0\.9"):
        learner.predict(ids, interval=True)


@pytest.mark.parametrize(
    ("layer", "options", "match"),
    [
        (keras.layers.ReLU, {"standardize": True}, 'without an activation.*"inputs"'),
        (keras.layers.Identity, {"guard": "yes"}, "`guard` to be one of"),
        (keras.layers.Identity, {"coverage": 90}, r"`coverage` to be a number in \(0, 1\)"),
    ],
)
def test_refusals(layer, options, match):
    model = chain(keras.layers.Dense(1), layer())
    model.compile("sgd", "mse", gradient=rb.BPTT(1))
    with pytest.raises(ValueError, match=match):
        rb.OnlineLearner(model, **options)


def test_neither_a_refused_chunk_nor_a_warning_that_raises_loses_anything(fresh):
    x = feed(300)
    x[0, 199, 0] = -9999
    with warnings.catch_warnings(action="ignore"):
        whole = fresh().learn(x, x)
    learner = fresh()
    with pytest.raises(RuntimeWarning, match="error code"):
        learner.learn(x[:, :200], x[:, :200])
    with pytest.raises(ValueError, match="Received shape"):
        learner.learn(x[:, 200:], x)
    assert_close([learner.learn(x[:, 200:], x[:, 200:])], [whole[:, 200:]], 0)


def test_with_inputs_alone_standardised_the_targets_and_outputs_stay_as_they_are():
    x, y, found = 1e6 + 50 * normal(1, 40, 2).astype(float), abs(normal(1, 40, 1)), []
    standard = ArrayPreprocessor(Preprocessor(2, GuardOptions(), True))(x[0]).standard[None]
    for inputs, standardize in (x, "inputs"), (standard, False):
        keras.utils.set_random_seed(0)
        model = rb.Sequential([keras.Input((None, 2)), keras.layers.Dense(1, "softplus")])
        model.compile("sgd", "mse", gradient=rb.BPTT(2))
        found.append(rb.OnlineLearner(model, standardize=standardize).learn(inputs, y))
    assert_close(*found, 1e-6)
