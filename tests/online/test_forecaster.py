"""The forecaster: what it may know, what it learns, and the tables that it takes."""

import gc
import pickle
import threading
import tracemalloc
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from training.support import assert_close, chain, normal

import keras_rnnbook as rb
from keras_rnnbook.online.forecasting import history, network, session
from keras_rnnbook.online.learning import compiled

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
HORIZON = 3


def feed(steps):
    """A wave, and a channel that follows the square of an input which is known in advance."""
    t, known = np.arange(steps), normal(steps + HORIZON, 1).astype(float)
    x = np.stack([500 + 40 * np.sin(0.26 * t), known[:steps, 0] ** 2], axis=1)
    return x + normal(steps, 2) * [3, 0.1], known


def outcomes(x):
    return sliding_window_view(x[1:], HORIZON, axis=0).swapaxes(1, 2)


@pytest.fixture(scope="module")
def traced():
    forecaster = rb.OnlineForecaster(HORIZON)
    forecaster.update(*feed(1))
    variables = forecaster.model.weights + forecaster.model.optimizer.variables
    return forecaster, [(v, v.numpy()) for v in variables], forecaster.__reduce__()[2]


@pytest.fixture(scope="module")
def run(traced):
    """Sets one forecaster back to its first row, and gives it the rest of a feed in some calls."""
    forecaster, variables, held = traced

    def run(x, known, cuts=()):
        forecaster.__setstate__(held)
        for variable, value in variables:
            variable.assign(value)
        edges = zip([1, *cuts], [*cuts, len(x)], strict=True)
        parts = [forecaster.update(x[a:b], known[a : b + HORIZON], interval=True) for a, b in edges]
        return np.concatenate(parts, axis=1)

    return run


def test_no_forecast_depends_on_a_later_row_or_on_the_calls(run):
    warnings.filterwarnings("ignore", ".*The learner goes on")
    x, known = feed(560)  # two blocks
    x[200, 0], x[300:330, 1], x[400:403] = -9999, np.nan, np.nan
    whole = run(x, known)
    assert np.isfinite(whole[0]).all()
    assert_close([run(x, known, [2, 3, 24, 25, 201, 310, 559])], [whole], 0)
    for first in (5, 48, 241):
        other, inputs = x[: first + 30].copy(), known.copy()
        other[first:] *= 1.5
        inputs[first + HORIZON :] = 2
        changed = run(other, inputs)
        assert_close([changed[:, : first - 1]], [whole[:, : first - 1]], 0)
        assert (changed[0, first - 1] != whole[0, first - 1]).all()


@pytest.fixture(scope="module")
def long_run(run, traced):
    """A feed, the forecasts of it with their bounds, and the running error after it."""
    x, known = feed(2000)
    return x, known, run(x, known), traced[0].error


def test_it_learns_a_season_and_a_known_input_and_knows_how_well(long_run):
    x, _, results, error = long_run
    forecasts, lower, upper = results[:, :-HORIZON]
    truth = outcomes(x[1:])
    misses = np.array([forecasts - truth, x[1:-HORIZON, None] - truth])
    rmse = np.sqrt(np.mean(misses[0, 1000:] ** 2, axis=0))
    assert (rmse < [1.15 * 3, x[:, 1].std() / 2]).all()  # The wave's noise is 3.
    within = ((lower <= truth) & (truth <= upper))[500:].mean(axis=0)
    assert within == pytest.approx(np.full((HORIZON, 2), 0.9), abs=0.03)
    expected = np.sqrt(np.mean(misses[:, 999:] ** 2, axis=1))  # from the 1,001st forecast on
    assert_close([np.array(error)], [expected])


def test_the_network_earns_its_place_on_a_nonlinear_feed(run, long_run, monkeypatch):
    x, known, results, _ = long_run
    x = x[:1000]
    monkeypatch.setattr(session, "run_network", lambda _, x, targets: np.zeros_like(targets))
    both = np.array([results[0, : len(x) - 1], run(x, known)[0]])
    errors = both[:, :-HORIZON] - outcomes(x[1:])
    whole, linear = np.sqrt(np.mean(errors[:, 600:] ** 2, axis=(1, 2)))
    assert (whole < [1.02, 0.8] * linear).all()


def test_intervals_widen_through_the_outages_of_a_random_walk(run):
    warnings.filterwarnings("ignore", ".*The learner goes on")
    x, known = normal(1300, 2).cumsum(axis=0) + np.array([500.0, 0]), np.zeros((1300 + HORIZON, 1))
    out = (np.arange(1300)[:, None] + [0, 25]) % 50 >= 30
    _, lower, upper = run(np.where(out, np.nan, x), known)[:, 499:-HORIZON]
    truth, out = outcomes(x[500:]), out[500:-HORIZON]
    within = ((lower <= truth) & (truth <= upper)).mean(axis=1)
    assert [within[out].mean(), within[~out].mean()] == pytest.approx([0.9, 0.9], abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("row", [2, 600])
def test_a_wild_reading_costs_under_five_percent(run, long_run, row):
    x, known, clean_results, _ = long_run
    x = x[:1200]
    wild = x.copy()
    wild[row, 0] = -99999
    with pytest.warns(RuntimeWarning, match=f"error code, -99999, in `rows`, at row {row}"):
        both = np.array([run(wild, known)[0], clean_results[0, : len(x) - 1]])
    after, clean = np.mean((both[:, 599:-HORIZON] - outcomes(x[600:])) ** 2, axis=(1, 2))
    assert (after < 1.05 * clean).all()


def test_memory_stays_flat(run, traced, monkeypatch):
    monkeypatch.setattr(history, "_MIN_SPARE_STEPS", 2000)  # The history grows until it is full.
    x, known = feed(100)
    run(x, known)
    tracemalloc.start()
    sizes = []
    for _ in range(9):  # The first fill NumPy's caches.
        traced[0].update(x, known)
        gc.collect()  # It also empties the interpreter's free lists.
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[4] < 15_000  # The forecasts made meanwhile come to 19 kB.


def own_model(width=2, outputs=2 * HORIZON):
    model = chain(
        rb.layers.SRN(2, return_sequences=True), keras.layers.Dense(outputs), shape=(None, width)
    )
    model.compile("adam", "mse", gradient=rb.BPTT(2))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True])
def test_files_and_pickles_go_on_exactly(own, tmp_path):
    frame = pd.DataFrame(feed(90)[0], pd.date_range("2026", periods=90, freq="h"), ["a", "b"])
    rb.OnlineForecaster(HORIZON, own_model() if own else None, coverage=0.8).save(tmp_path / "f")
    forecaster = rb.OnlineForecaster.load(tmp_path / "f")
    forecaster.update(frame[:52])
    forecaster.save(tmp_path / "f")
    copies = rb.OnlineForecaster.load(tmp_path / "f"), pickle.loads(pickle.dumps(forecaster))
    for copy in copies:
        pd.testing.assert_frame_equal(copy.forecast(), forecaster.forecast())
    expected = forecaster.update(frame[52:], interval=True)
    for copy in copies:
        with pytest.raises(ValueError, match="repeats the time"):
            copy.update(frame[51:])
        assert_close(copy.update(frame[52:][["b", "a"]], interval=True), expected, 0)
    with pytest.raises(ValueError, match="forecaster"):
        rb.OnlineLearner.load(tmp_path / "f")


def test_further_forecasters_share_a_trace_and_nothing_else(traced, monkeypatch, tmp_path):
    x, known = feed(60)
    model = network.default_network(HORIZON, channels=2, known_inputs=1, seed=5)
    expected = rb.OnlineForecaster(HORIZON, model).update(x, known)  # It has a trace of its own.

    monkeypatch.setattr(compiled, "LearnerStep", None)  # A new trace would fail.
    first, second = rb.OnlineForecaster(HORIZON, seed=5), rb.OnlineForecaster(HORIZON, seed=5)
    start = first.update(x[:30], known[: 30 + HORIZON])
    second.update(-x, known)
    first.save(tmp_path / "first.npz")
    for forecaster in (first, rb.OnlineForecaster.load(tmp_path / "first.npz")):
        assert_close(np.concatenate([start, forecaster.update(x[30:], known[30:])]), expected)

    first.model.optimizer.beta_1 = 0.5
    first.save(tmp_path / "changed.npz")
    for forecaster in (first, rb.OnlineForecaster.load(tmp_path / "changed.npz")):
        with pytest.raises(TypeError, match="NoneType"):
            forecaster.update(x, known)


def test_a_model_that_does_not_fit_is_refused_and_nothing_is_set():
    forecaster = rb.OnlineForecaster(HORIZON, model := own_model())
    with pytest.raises(ValueError, match=r"from \(batch, time, 3\) to \(batch, time, 9\)"):
        forecaster.update(normal(5, 3))
    before, row = model.get_weights(), np.array([[3.0, -7.0]])
    assert_close([forecaster.update(row)], [np.tile(row, (1, HORIZON, 1))], 0)
    forecaster.update(normal(20, 2))
    assert not np.allclose(model.get_weights()[0], before[0])


def test_a_horizon_past_the_limit_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match="horizon=1000000000"):
        rb.OnlineForecaster(10**9)
    with pytest.raises(ValueError, match=r"100000 channel"):
        rb.OnlineForecaster(1).update(np.zeros((2, 10**5)))


HOURS = pd.date_range("2026", periods=40, freq="h")


def everything(forecaster):
    variables = forecaster.model.weights + forecaster.model.optimizer.variables
    return forecaster.__reduce__()[2], [variable.numpy() for variable in variables]


def after_the_network(event, patch):
    """Make the event happen each time that the network has learned from a block of time steps."""
    run_network = session.run_network

    def run_and_disturb(*arguments):
        outputs = run_network(*arguments)
        event()
        return outputs

    patch.setattr(session, "run_network", run_and_disturb)


def test_an_interrupted_update_is_as_if_never_made(run, traced, ctrl_c, monkeypatch):
    forecaster = traced[0]
    x, known = feed(40)
    rows = pd.DataFrame(x, HOURS)

    def start():
        run(x[:10], known)
        forecaster.update(rows[10:20], known[10:23])

    start()
    expected = forecaster.update(rows[20:], known[20:], interval=True), everything(forecaster)
    start()
    before = everything(forecaster)
    events = iter([lambda: None, ctrl_c])  # The second block begins at step 24.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_the_network(lambda: next(events)(), patch)
        forecaster.update(rows[20:] + 1, known[20:])
    assert (forecaster.rows_seen, forecaster.last_time) == (20, "2026-01-01 19:00:00")
    np.testing.assert_equal(everything(forecaster), before)

    assert forecaster.update(rows[:0], known[:HORIZON]).shape == (0, HORIZON, 2)
    found = forecaster.update(rows[rows.index > forecaster.last_time], known[20:], interval=True)
    np.testing.assert_equal((found, everything(forecaster)), expected)


def test_a_thread_that_saves_waits_for_the_update(run, traced, monkeypatch, tmp_path):
    forecaster = traced[0]
    x, known = feed(20)
    run(x[:10], known)
    saving = threading.Thread(target=forecaster.save, args=[tmp_path / "f.npz"])

    def save_meanwhile():
        saving.start()
        saving.join(0.2)
        assert saving.is_alive()

    after_the_network(save_meanwhile, monkeypatch)
    forecaster.update(x[10:], known[10:])
    saving.join()
    _, arrays = forecaster.__reduce__()[2]
    # A file holds the variables inside the model's bytes.
    arrays = {key: x for key, x in arrays.items() if not key.startswith("network/variables/")}
    with np.load(tmp_path / "f.npz") as saved:
        np.testing.assert_equal({key: saved[key] for key in arrays}, arrays)
