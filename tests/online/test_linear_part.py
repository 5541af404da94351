"""The forecaster without its network, which needs no compiling: seasons, inputs and outages."""

from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from threadpoolctl import threadpool_info, threadpool_limits
from training.support import normal

import keras_rnnbook as rb
from keras_rnnbook import _blas
from keras_rnnbook.online.component import Component, DelayBuffer
from keras_rnnbook.online.forecasting import history, regression, seasons
from keras_rnnbook.online.forecasting import session as module
from keras_rnnbook.online.forecasting.blend import Blend
from keras_rnnbook.online.forecasting.history import History
from keras_rnnbook.online.learning.reporting import Warnings

pytestmark = pytest.mark.filterwarnings("ignore:.*The learner goes on")


@pytest.fixture(autouse=True)
def without_network(monkeypatch):
    silent = SimpleNamespace(variables=None, take_warnings=Warnings, keras_model=None)
    silent.copy = lambda: silent
    monkeypatch.setattr(module, "make_session", lambda *_: silent)
    monkeypatch.setattr(module, "default_network", lambda *_: None)
    monkeypatch.setattr(module, "borrow_traces", lambda *_: None)
    monkeypatch.setattr(module, "check_network", lambda *_: None)
    monkeypatch.setattr(module, "run_network", lambda _, x, targets: np.zeros(targets.shape))


def noise(*shape):
    return normal(*shape).astype(float)


def rmse(y, horizon, start, known=None):
    ahead = rb.OnlineForecaster(horizon).update(y, known)[:-horizon, -1, 0]
    truth = np.reshape(y, (len(y), -1))[horizon:, 0]
    return np.sqrt(np.nanmean((ahead - truth)[start:] ** 2))


@pytest.mark.parametrize(
    ("periods", "size"), [([12], 60), ([7], 400), ([24, 168], 900), ([517], 1600), ([5, 37], 700)]
)
def test_seasons_are_found_from_the_values(periods, size):
    x = sum(np.resize(noise(period), size) for period in periods) + 0.3 * noise(size)
    x = x + np.arange(size) / 50
    x[::29] = np.nan
    assert seasons.find_seasons(x[:, None], []) == periods


@pytest.mark.parametrize(("day", "weeks"), [(24, 4), (48, 4), (48, 6), (96, 6)])
def test_a_smooth_day_with_quiet_weekends_gives_the_exact_week(day, weeks):
    t = np.arange(int(7 * day * weeks))
    x = np.where(t // day % 7 < 5, 2, 1) * (1 + np.sin(2 * np.pi * t / day)) + 0.1 * noise(len(t))
    assert seasons.find_seasons(x[:, None], []) in ([day, 7 * day], [7 * day])


@pytest.mark.parametrize("seed", range(8))
def test_the_ripples_of_a_weekends_own_shape_do_not_hide_the_week(seed):
    random, t = np.random.default_rng(seed), np.arange(3200)
    waves = np.exp(2j * np.pi * np.outer(t, np.arange(1, 6)) / 48)
    workday, weekend = (waves @ (random.normal(size=(5, 2, 2)) @ [1, 1j])).real.T
    x = np.where(t // 48 % 7 < 5, workday, weekend) + 0.2 * random.normal(size=len(t))
    assert 336 in seasons.find_seasons(x[:, None], [])


@pytest.mark.parametrize("pole", [0, 0.9, 1])
def test_none_is_find_seasons_noise(pole):
    assert seasons.find_seasons(lfilter([1], [1, -pole], noise(2000, 4), axis=0), []) == []
    rain = np.random.default_rng(int(10 * pole)).gamma(0.03, size=(2000, 4))
    assert seasons.find_seasons(rain, []) == []


@pytest.mark.parametrize(
    ("step", "expected"),
    [("30min", [48, 336]), ("D", [7, 364]), ("B", [5, 260]), ("W", [52]), ("MS", [12])],
)
def test_seasons_are_found_from_the_times(step, expected):
    size, forecaster = seasons.min_feed_length(expected[-1]), rb.OnlineForecaster(1)
    forecaster.update(pd.Series(noise(size), pd.date_range("2020-01-01", periods=size, freq=step)))
    assert forecaster.seasons == expected


def test_a_season_longer_than_the_lags_is_learned_and_scored():
    y = 3 * np.resize(noise(300), 1500) + noise(1500)
    forecaster = rb.OnlineForecaster(3)
    errors = forecaster.update(y)[:-3, -1, 0] - y[3:]
    assert np.sqrt(np.mean(errors[900:] ** 2)) < 1.3  # The last season's value has 1.41.
    assert forecaster.error.last_season[0, 0] == pytest.approx(np.sqrt(2), rel=0.06)


@pytest.mark.parametrize(("season", "expected"), [(None, [6]), (5, [5]), ([], []), (50, [])])
def test_given_seasons_replace_those_that_would_be_found(season, expected):
    forecaster = rb.OnlineForecaster(1, season=season)
    forecaster.update(np.resize(noise(6), 60) + 0.05 * noise(60))
    assert forecaster.seasons == expected


def test_eight_years_of_months_beat_the_last_season():
    y = 10 + np.arange(96) / 8 + 3 * np.resize(noise(12), 96) + 0.5 * noise(96)
    assert rmse(y, 1, 48) < 0.8  # The last season's value has 1.66.


def test_known_inputs_and_other_channels_reach_the_regression():
    u = noise(604)
    y = lfilter([0, 0, 1], [1, -0.8], u)[:600] + 0.05 * noise(600)
    assert rmse(1e6 + y, 4, 300, 1e-6 * u) < 0.08
    assert rmse(np.c_[y, noise(600, 8), u[:600]], 2, 300) < 0.1


def test_pulses_that_recur_or_are_announced_are_learned():
    y = 10 + 0.1 * noise(900) + 5 * (np.arange(900) % 24 == 0) * (np.arange(900) > 300)
    assert rmse(y, 1, 600) < 0.3
    holiday = np.isin(np.arange(701), [400, 477, 690]) * 1.0
    ahead = rb.OnlineForecaster(1).update(100 + 30 * holiday[:700] + noise(700), holiday)
    assert ahead[689].item() == pytest.approx(130, abs=5)


def test_the_error_scores_every_real_reading_beside_the_true_last_value():
    y = np.sin(np.arange(900) / 4) + 0.05 * noise(900)
    y[500], y[np.arange(900) % 10 > 7] = 30, np.nan
    forecaster = rb.OnlineForecaster(1)
    ahead = forecaster.update(np.where(np.arange(900) % 20 == 9, -200, y))[:-1, 0, 0]
    both = ahead, pd.Series(y).ffill()[:-1].to_numpy()
    expected = [np.sqrt(np.nanmean((x - y[1:]) ** 2)) for x in both]
    np.testing.assert_allclose(np.ravel(forecaster.error), expected)


@pytest.mark.parametrize(
    ("make", "widest"),
    [
        (lambda t: 10 * np.sin(t / 90) + 7 * np.sin(t / 37) + 0.01 * noise(len(t)), 30),
        (lambda t: 5 * np.sin(t * np.pi / 12) + noise(len(t)), 3),
        (lambda t: noise(len(t)), 3),
    ],
)
def test_intervals_hold_through_an_outage_without_growing_past_need(make, widest):
    t = np.arange(800)
    y = make(t)
    _, lower, upper = rb.OnlineForecaster(1).update(np.where(t < 700, y, np.nan), interval=True)
    lower, upper = lower[700:-1, 0, 0], upper[700:-1, 0, 0]
    assert np.mean((lower <= y[701:]) & (y[701:] <= upper)) > 0.8
    assert (upper - lower).max() < 2 * widest


def test_a_series_that_has_never_been_negative_gets_no_negative_forecast():
    y = np.maximum(np.sin(np.arange(300) / 4) + 0.1 * noise(300), 0)
    forecast, lower, _ = rb.OnlineForecaster(4).update(np.c_[y, y - 0.5], interval=True)
    assert forecast[..., 0].min() == lower[..., 0].min() == 0 and lower[50:, :, 1].min() < -0.5


def test_an_outlier_among_the_first_rows_leaves_no_trace():
    y = 20 + 3 * np.sin(np.arange(300) * np.pi / 12) + 0.2 * noise(300)
    clean = rmse(y, 6, 150)
    for row, value in (0, 850), (0, 5e6), (3, 850):
        assert rmse(np.where(np.arange(300) == row, value, y), 6, 150) < 1.05 * clean


def test_jumps_gaps_and_channels_without_noise_or_readings():
    t = np.arange(700)
    x = np.stack([np.sin(t / 4), noise(700) + 100 * (t > 400), 0 * t + 5, np.nan * t], axis=1)
    ahead = rb.OnlineForecaster(1).update(np.where((t % 17 == 0)[:, None], np.nan, x))
    misses = (ahead[:-1, 0] - x[1:])[420:]
    assert (np.sqrt(np.mean(misses[:, :3] ** 2, axis=0)) <= [0.01, 1.3, 0]).all()
    assert np.isnan(ahead[..., 3]).all()


def test_missing_rows_give_what_rows_of_nan_give_and_the_latest_forecast_is_labelled():
    hours = pd.date_range("2026", periods=202, freq="h")
    feed = pd.Series(np.sin(np.arange(200) / 4) + 0.1 * noise(200), hours[:200], name="load")
    kept, forecaster = np.r_[:150, 160:200], rb.OnlineForecaster(2)
    with pytest.raises(ValueError, match="`update`"):
        forecaster.forecast()
    found = forecaster.update(feed.iloc[kept], interval=True)
    expected = rb.OnlineForecaster(2).update(feed.iloc[kept].asfreq("h"), interval=True)
    np.testing.assert_array_equal(found, np.array(expected)[:, kept])
    for latest, whole in zip(forecaster.forecast(interval=True), found, strict=True):
        assert latest.to_dict() == dict(zip(hours[200:], whole[-1, :, 0], strict=True))


def test_past_its_budget_the_regression_leaves_the_far_steps_to_the_others(monkeypatch):
    monkeypatch.setattr(regression, "_MAX_BYTES", 2 * regression.bytes_per_lead(1, 1))
    u = noise(405)
    y = 3 * np.sin(np.arange(400) / 2) + u[:400] + 0.1 * noise(400)[::-1]
    ahead = rb.OnlineForecaster(5).update(y, u)[300:-5, :, 0]
    errors = [np.std(ahead[:, h] - y[301 + h : 396 + h]) for h in range(5)]
    assert max(errors[:2]) < 0.3 and max(errors[2:]) < 1.3


def test_the_blend_finds_the_weights_with_the_least_error():
    blend = Blend(3, 1, 1)
    blend.select(np.array([-1]))
    for a, b, c in noise(3000, 3):
        blend(np.reshape([a, 2 * b, 3 * a + c], (3, 1, 1)), np.zeros(1))
    np.testing.assert_allclose(blend.weights.ravel(), [0.8, 0.2, 0], atol=0.03)


@pytest.fixture
def eventful_calls(monkeypatch):
    """Calls of 1 to 40 rows that pass through every branch, with a history that soon is full."""
    monkeypatch.setattr(history, "_MIN_CAPACITY", 100)
    monkeypatch.setattr(history, "_MIN_SPARE_STEPS", 8)
    y = 20 + 3 * np.resize(noise(6), 220) + 0.1 * noise(220)
    y[2] = 9e4  # It starts afresh.
    y[[70, 76, 82]] = 90  # The first is left out, and enters the history later.
    y[100:110] = np.nan
    y[120] = -9999
    known = noise(222)
    edges = [*range(12), 40, *range(68, 86), 105, 106, 140, 180, 220]
    return [(y[a:b], known[a : b + 2]) for a, b in pairwise(edges)]


def components(component):
    """Yield this one and all that it holds, also in a list, a tuple or a dictionary."""
    yield component
    for value in vars(component).values():
        items = value.values() if isinstance(value, dict) else [value]
        for item in value if isinstance(value, list | tuple) else items:
            if isinstance(item, Component):
                yield from components(item)


def test_a_call_leaves_the_committed_state_as_it_was(eventful_calls):
    first, *calls = eventful_calls
    forecaster = rb.OnlineForecaster(2)
    forecaster.update(*first)
    amend = mock.patch.object(History, "amend", autospec=True, side_effect=History.amend)
    with amend as amended, pytest.warns(RuntimeWarning) as warned:
        for rows, known in calls:
            committed = forecaster._session.state
            before = committed.ensemble.arrays()
            for component in components(committed.ensemble):
                if not isinstance(component, History | DelayBuffer):  # These append in place.
                    for x in vars(component).values():
                        if isinstance(x, np.ndarray):
                            x.flags.writeable = False

            expected, _ = committed.copy().update(rows, known, interval=True)
            committed.copy().update(rows + 1, -known, interval=False)
            np.testing.assert_equal(forecaster.update(rows, known, interval=True), expected)
            np.testing.assert_equal(committed.ensemble.arrays(), before)

    messages = " ".join(str(warning.message) for warning in warned)
    assert all(cause in messages for cause in ("afresh", "outlier", "error code"))
    assert amended.called and 6 in forecaster.seasons


def test_a_copy_has_one_new_component_for_each_of_the_original():
    forecaster = rb.OnlineForecaster(2)
    forecaster.update(noise(1), noise(3))
    ensemble = forecaster._session.state.ensemble
    both = [*components(ensemble), *components(ensemble.copy())]
    assert len(set(map(id, both))) == len(both)


def test_the_stored_arrays_hold_everything_that_changes(eventful_calls):
    forecaster = rb.OnlineForecaster(2)
    for rows, known in eventful_calls:
        restored = forecaster._session.state.copy()
        if restored.ensemble:
            arrays = restored.ensemble.arrays()
            restored.ensemble = restored._new_ensemble(restored.layout)
            restored.ensemble.restore(arrays)
        expected = forecaster.update(rows, known, interval=True)
        np.testing.assert_equal(restored.update(rows, known, interval=True)[0], expected)


def test_a_full_history_is_stored_as_a_ring(monkeypatch):
    monkeypatch.setattr(history, "_MIN_CAPACITY", 3)
    held = History(horizon=1, channels=1, known_inputs=0, longest_season=0)
    for step in range(7):
        held.append(np.array([step]), np.array([True]), np.zeros((2, 0)))
    assert held.values_at(np.arange(7)).ravel().tolist() == [3, 3, 3, 3, 4, 5, 6]
    assert held.arrays()["values"].ravel().tolist() == [5, 6, 0, 3, 4]


def test_linear_algebra_runs_on_one_thread_and_the_limit_is_put_back():
    def threads():
        return min(x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas")

    with threadpool_limits(2):
        with _blas.one_thread():
            with _blas.one_thread():
                assert threads() == 1
            assert threads() == 1
        assert threads() == 2
