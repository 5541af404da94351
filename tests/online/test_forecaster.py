"""The forecaster: what it may know, what it learns, and the tables that it takes."""

import pickle
import threading
import tracemalloc
import warnings

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from training.support import assert_close, chain, normal

import keras_rnnbook as rb
from keras_rnnbook.online import tables
from keras_rnnbook.online.autoregression import Autoregression
from keras_rnnbook.online.network import Network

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


@pytest.fixture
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
    x, known = feed(700)
    x[200, 0], x[300:330, 1], x[400:403] = -9999, np.nan, np.nan
    whole = run(x, known)
    assert np.isfinite(whole[0]).all()
    assert_close([run(x, known, [2, 3, 24, 25, 201, 310, 699])], [whole], 0)
    for first in (5, 48, 481):
        other, inputs = x.copy(), known.copy()
        other[first:], inputs[first + HORIZON :] = 1.5 * x[first:], 2
        changed = run(other, inputs)
        assert_close([changed[:, : first - 1]], [whole[:, : first - 1]], 0)
        assert (changed[0, first - 1] != whole[0, first - 1]).all()


def test_it_learns_a_season_and_a_known_input_and_knows_how_well(run, traced):
    x, known = feed(3000)
    forecasts, lower, upper = run(x, known)[:, :-HORIZON]
    truth = outcomes(x[1:])
    misses = np.array([forecasts - truth, x[1:-HORIZON, None] - truth])
    rmse = np.sqrt(np.mean(misses[0, 2000:] ** 2, axis=0))
    assert (rmse < [1.15 * 3, x[:, 1].std() / 2]).all()  # The wave's noise is 3.
    within = ((lower <= truth) & (truth <= upper))[500:].mean(axis=0)
    assert within == pytest.approx(np.full((HORIZON, 2), 0.9), abs=0.03)
    expected = np.sqrt(np.mean(misses[:, 1999:] ** 2, axis=1))  # from the 2,001st forecast on
    assert_close([np.array(traced[0].error)], [expected])


def test_intervals_widen_through_the_outages_of_a_random_walk(run):
    warnings.filterwarnings("ignore", ".*The learner goes on")
    x, known = normal(2500, 2).cumsum(axis=0) + np.array([500.0, 0]), np.zeros((2500 + HORIZON, 1))
    out = (np.arange(2500)[:, None] + [0, 25]) % 50 >= 30
    _, lower, upper = run(np.where(out, np.nan, x), known)[:, 499:-HORIZON]
    truth, out = outcomes(x[500:]), out[500:-HORIZON]
    within = ((lower <= truth) & (truth <= upper)).mean(axis=1)
    assert [within[out].mean(), within[~out].mean()] == pytest.approx([0.9, 0.9], abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("row", [2, 600])
def test_a_wild_reading_costs_under_five_percent(run, row):
    x, known = feed(1600)
    wild = x.copy()
    wild[row, 0] = -99999
    with pytest.warns(RuntimeWarning, match=f"wild reading in `rows`, at row {row}"):
        both = [run(z, known)[0, 599:-HORIZON] for z in (wild, x)]
    after, clean = np.mean((both - outcomes(x[600:])) ** 2, axis=(1, 2))
    assert (after < 1.05 * clean).all()


def test_memory_stays_flat(run, traced):
    x, known = feed(100)
    run(x, known)
    tracemalloc.start()
    sizes = []
    for _ in range(6):
        traced[0].update(x, known)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 15_000  # The forecasts made meanwhile come to 19 kB.


def changes(x, horizon=1):
    linear = Autoregression(horizon, x.shape[1])
    return np.array([linear(row)[1] for row in x])


def test_the_linear_part_comes_close_to_the_best_forecast_of_each_channel():
    noise, poles, x = normal(3000, 2), np.array([0.8, -0.5]), np.zeros((3000, 2))
    for t in range(1, len(x)):
        x[t] = poles * x[t - 1] + noise[t]
    best = (poles ** np.array([[1], [2]]) - 1) * x[:, None]
    own = changes(x * [1e-6, 1e6], 2)[:, 1] / [1e-6, 1e6]
    assert np.mean((own - best)[2000:] ** 2, axis=0).max() < 0.1  # of a noise of 1 or more


def test_the_linear_part_takes_jumps_gaps_and_channels_without_noise_or_readings():
    t = np.arange(1500)
    x = np.stack([np.sin(t / 4), normal(1500) + 100 * (t > 1000), 0 * t + 5, np.nan * t], axis=1)
    gappy = np.where((t % 17 == 0)[:, None], np.nan, x)
    misses = (changes(gappy)[:-1, 1, 0] - np.diff(x, axis=0))[1020:][t[1020:-1] % 17 != 0]
    assert (np.sqrt(np.mean(misses[:, :3] ** 2, axis=0)) <= [0.01, 1.3, 0]).all()


def test_the_linear_part_learns_a_machine_that_starts_after_a_quiet_spell():
    t = np.arange(2500)
    x = (100 * ((t % 24 < 8) & (t > 600)) + normal(2500) / 100)[:, None]
    misses = changes(x)[:-1, 1, 0] - np.diff(x, axis=0)
    assert misses[2000:].std() < np.diff(x[2000:], axis=0).std() / 10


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
    expected = forecaster.update(frame[52:], interval=True)
    for copy in copies:
        with pytest.raises(ValueError, match="no later than the row before"):
            copy.update(frame[51:])
        assert_close(copy.update(frame[52:][["b", "a"]], interval=True), expected, 0)
    with pytest.raises(ValueError, match="Received a keras-rnnbook forecaster"):
        rb.OnlineLearner.load(tmp_path / "f")


def test_a_model_that_does_not_fit_is_refused_and_nothing_is_set():
    forecaster = rb.OnlineForecaster(HORIZON, model := own_model())
    with pytest.raises(ValueError, match=r"from \(batch, time, 3\) to \(batch, time, 9\)"):
        forecaster.update(normal(5, 3))
    before, row = model.get_weights(), np.array([[3.0, -7.0]])
    assert_close([forecaster.update(row)], [np.tile(row, (1, HORIZON, 1))], 0)
    forecaster.update(normal(20, 2))
    assert not np.allclose(model.get_weights()[0], before[0])


def test_a_horizon_past_the_limit_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match=r"fit in 1 GiB.*horizon=1000000000"):
        rb.OnlineForecaster(10**9)
    with pytest.raises(ValueError, match=r"100000 channel"):
        rb.OnlineForecaster(1).update(np.zeros((2, 10**5)))


FRAME = pd.DataFrame(
    {"a": [1.0, np.nan, 3, 4], "b": [5, 6, 7, 8]}, pd.date_range("2026", periods=4, freq="h")
)


def after(rows):
    *_, times, layout, _ = tables.read(rows, None, 2, None)
    return layout.after(times, slice(None))


@pytest.mark.parametrize(
    "form",
    [
        lambda f: f,
        lambda f: f.to_numpy().tolist(),
        lambda f: f.convert_dtypes(),
        lambda f: f.reset_index(),
        lambda f: f.reset_index().astype({"index": str}),
        lambda f: f.tz_localize("Europe/Paris"),
        lambda f: f.to_period(),
        lambda f: pl.from_pandas(f.reset_index()),
    ],
)
def test_a_table_in_any_form_gives_its_numbers_from_one_row_on(form):
    first, _, times, layout, told = tables.read(form(FRAME[:1]), None, 2, None)
    rest, *_, more = tables.read(form(FRAME[1:]), None, 2, layout.after(times, slice(1)))
    np.testing.assert_array_equal(np.vstack([first, rest]), FRAME.to_numpy())
    assert told == more == []


@pytest.mark.parametrize(
    ("rows", "known", "match"),
    [
        (FRAME[1:], None, "no later than the row before"),
        (FRAME[:1:-1], None, "in order of time"),
        (FRAME[2:].set_axis([FRAME.index[2], pd.NaT]), None, "a time for each"),
        (FRAME[2:][["a"]], None, r"each of the columns \['a', 'b'\]"),
        (FRAME[2:].assign(a="n/a"), None, "column 'a' of `rows` to hold real numbers"),
        (FRAME.iloc[2], None, "keeps its time axis"),
        (np.ones(2), None, r"\(time, 2\).*keeps its time axis"),
        (FRAME[2:], np.ones((4, 1)), "`known` to be None"),
    ],
)
def test_rows_that_do_not_go_on_from_those_before(rows, known, match):
    with pytest.raises(ValueError, match=match):
        tables.read(rows, known, 2, after(FRAME[:2]))


def test_missing_rows_are_told_of_and_known_inputs_must_line_up():
    assert "uneven" in tables.read(FRAME[3:], None, 2, after(FRAME[:2]))[-1][0]
    assert "no times" in tables.read(FRAME[2:].to_numpy(), None, 2, after(FRAME[:2]))[-1][0]
    with pytest.raises(ValueError, match=r"2 after them, 4 in all. Received 2"):
        tables.read(FRAME[:2], FRAME[:2], 2, None)
    with pytest.raises(ValueError, match="same index"):
        tables.read(FRAME[:1], FRAME[1:], 2, None)


def test_times_are_instants_in_any_form_and_through_a_change_of_the_clocks():
    known = FRAME.set_axis(pd.date_range("2026-03-29", periods=4, freq="h", tz="Europe/Berlin"))
    text = known.set_axis(known.index.astype(str))
    assert after(text).label == "2026-03-29 04:00:00+02:00"
    for rows in text, known.tz_convert("UTC"):
        assert tables.read(rows[:3], known, 1, None)[-1] == []
    with pytest.raises(ValueError, match="after `last_time`, 2026-03-29 04:00"):
        tables.read(text[1:], None, 2, after(text))


def test_ctrl_c_and_a_thread_that_saves_get_whole_rows(run, traced, ctrl_c, monkeypatch, tmp_path):
    (x, known), forecaster, forecast = feed(30), traced[0], Network.forecast
    expected = run(x, known)[0, 19:]
    run(x[:10], known)
    saving = threading.Thread(target=forecaster.save, args=[tmp_path / "f.npz"])

    def disturbed(*arguments):
        saving.start()
        saving.join(0.5)
        ctrl_c()
        return forecast(*arguments)

    rows = pd.DataFrame(x, pd.date_range("2026", periods=30, freq="h"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Network, "forecast", disturbed)
        forecaster.update(rows[10:20], known[10:23])
    saving.join()
    assert (forecaster.rows_seen, forecaster.last_time) == (20, "2026-01-01 19:00:00")
    saved, held = np.load(tmp_path / "f.npz"), forecaster.__reduce__()[2][1]
    np.testing.assert_equal({name: saved[name] for name in held}, held)
    assert forecaster.update(rows[:0], known[:HORIZON]).shape == (0, HORIZON, 2)
    found = forecaster.update(rows[rows.index > forecaster.last_time], known[20:])
    np.testing.assert_array_equal(found, expected)


def test_a_warning_names_the_time_and_the_column():
    layout = after(FRAME)
    assert layout.labels(FRAME.index, slice(2, 4), 0)[0](1, 1) == "2026-01-01 03:00:00, 'b'"
    assert after(np.ones((2, 2))).labels(None, slice(2), 50)[0](1, 1) == "row 51, channel 1"
