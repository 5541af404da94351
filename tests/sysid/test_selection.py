import itertools
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from sysid import plants

import keras_rnnbook as rb
from keras_rnnbook.sysid.search import experiment, model_search, structure, validation
from keras_rnnbook.sysid.search.candidates import Candidate
from keras_rnnbook.sysid.search.model_search import ModelSearch
from keras_rnnbook.sysid.search.trials import choose_best, choose_finalists


def scaled(*signals):
    return [((x - x.mean(axis=0)) / x.std(axis=0)).reshape(len(x), -1) for x in signals]


@pytest.mark.parametrize(
    ("plant", "dead_times", "states"),
    [(plants.exchanger, [11], 2), (plants.resonances, [0], 4), (plants.coupled, [0, 2], 2)],
)
def test_dead_times_and_orders_are_guessed(plant, dead_times, states):
    """A dead time is taken one step short of the first lag that acts."""
    u, y = plant(3000, seed=1)
    guess = structure.estimate_structure([scaled(u, plants.noisy(y, 0.02, seed=1))])
    assert (guess.dead_times, guess.states) == (dead_times, states)


def test_a_dead_time_of_nearly_a_fifth_of_the_record_is_found():
    u, y = plants.coupled(707, seed=0)
    assert experiment.Experiment(u[107:, 0], y[:-107, 0]).structure.dead_times == [107]


@pytest.mark.parametrize("sizes", [[400], [100_000], [150] * 3, [60] * 9, [900, 40, 50]])
def test_each_row_is_trained_on_or_held_out(sizes):
    rows = np.split(np.arange(sum(sizes), dtype=float)[:, None], np.cumsum(sizes)[:-1])
    training, held = validation.hold_out([(x, x) for x in rows], 50)
    trained = np.concatenate([y for _, y in training]).ravel()
    scored = np.concatenate([y[known:] for _, y, known in held]).ravel()
    assert not set(trained) & set(scored)
    assert 0.6 < len(trained) / sum(sizes) < 0.8 and len(scored) > 0.1 * sum(sizes)


def test_refusals():
    u, y = plants.duffing(400, seed=0)
    for message, arguments in {
        "`seconds`": {"seconds": 0},
        "at least 100 rows": {"u": u[:99], "y": y[:99]},
        "measured throughout": {"y": np.where(np.arange(400) < 99, y, np.nan)},
    }.items():
        with pytest.raises(ValueError, match=message):
            rb.models.select(**{"u": u, "y": y} | arguments)


@pytest.fixture
def clock(monkeypatch):
    """Each look at the time takes a tenth of a second, so that the machine's speed is no matter."""
    ticks = itertools.count(step=0.1)
    monkeypatch.setattr(model_search, "monotonic", lambda: next(ticks))
    return ticks


@pytest.mark.optimised
def test_it_beats_the_linear_model_in_time_and_keeps_its_table(clock, tmp_path, capsys):
    records = [plants.exchanger(300, seed) for seed in range(4)]
    u = [pd.DataFrame({"valve": u}) for u, _ in records]
    y = [1e-9 * plants.noisy(y, 0.02, seed) for seed, (_, y) in enumerate(records)]
    model = rb.models.select(u, y, seconds=40)
    assert next(clock) < 42 and "Chosen" in capsys.readouterr().out
    table, (new_u, new_y) = model.trials, plants.exchanger(1000, seed=9)
    assert set(table.model) == {"NARX", "StateSpace"} and table.chosen.sum() == 1
    linear = table.held_out_error[(table.hidden_units == 0) & (table.data == "training")]
    assert table.held_out_error[table.chosen].item() < linear.min() / 2
    assert rb.models.diagnose(model, new_u, 1e-9 * new_y).fit > 95
    noisy = 1e-9 * plants.noisy(new_y, 0.02, seed=9)
    _, lower, upper = model.forecast(new_u[:900], noisy[:900], 100, new_u[900:], level=0.95)
    assert np.mean((lower < noisy[900:]) & (noisy[900:] < upper)) > 0.85
    model.save(tmp_path / "m.keras")
    pd.testing.assert_frame_equal(keras.saving.load_model(tmp_path / "m.keras").trials, table)


def linear_trial(search, order):
    candidate = Candidate(rb.models.NARX, order, 0, (0,))
    assert search._is_feasible(candidate)
    return search._fit_candidate(candidate)


@pytest.mark.filterwarnings("ignore:.*lack a reading")
def test_a_model_that_drifts_only_across_gaps_is_no_finalist():
    random = np.random.default_rng(0)
    u = np.sin(np.arange(1200) / 9) + np.sin(np.arange(1200) / 4)
    y = lfilter([0, 0.3], [1, -0.7], u) + 0.05 * random.normal(size=1200)
    assert experiment.Experiment(u, y).across_gaps is None
    u[30::30] = np.nan
    search = ModelSearch(u, y, None, 10, False)
    whole = search.experiment.across_gaps
    assert [len(segment.y) for segment in whole.segments] == [1200]
    sound = linear_trial(search, 2)
    assert sound.error_across_gaps < 0.1
    search.trials.append(
        replace(sound, held_out_error=0.9 * sound.held_out_error, error_across_gaps=0.3)
    )
    assert choose_finalists(search.trials) == [sound]
    search.trials.append(replace(sound, data="all", parent=sound, error_across_gaps=0.3))
    assert choose_best(search.trials, search.experiment.unseen) is sound


@pytest.mark.slow
def test_of_linear_models_that_run_alike_the_one_that_forecasts_best_is_taken():
    random = np.random.default_rng(2)
    u, poles = random.normal(size=2000), [1, -2 * 0.995 * np.cos(0.3), 0.995**2]
    y = lfilter([0, 0.03], poles, u + 0.2 * random.normal(size=2000))
    search = ModelSearch(u, y + 0.005 * random.normal(size=2000), None, 1000, False)
    large, small = linear_trial(search, 4), linear_trial(search, 2)
    assert search._held_out_forecasts(small).errors[0] < search._held_out_forecasts(large).errors[0]
    large.held_out_error = 0.95 * small.held_out_error
    large.fitted_error = small.fitted_error
    assert choose_finalists(search.trials) == [large] and search._filter_by_forecasts([large]) == [
        small
    ]


@pytest.mark.slow
def test_ctrl_c_keeps_the_best_so_far(monkeypatch):
    attempt = ModelSearch._run_trial

    def interrupted(search, candidate, fit, steps, *rest):
        def broken():
            yield from itertools.islice(steps, 5)
            raise KeyboardInterrupt

        second = search.trials and rest[-1] == "training"
        return attempt(search, candidate, fit, broken() if second else steps, *rest)

    monkeypatch.setattr(ModelSearch, "_run_trial", interrupted)
    u, y = plants.resonances(400, seed=0)
    with pytest.warns(match="interrupted"), pytest.warns(match="Only linear"):
        model = rb.models.select(np.tanh(u), y + 1e6, verbose=False)
    assert model.trials.data.tolist() == ["training", "all"] and model.trials.chosen[2]
    assert rb.models.diagnose(model, np.tanh(u), y + 1e6).fit > 99
