"""Forecasts that use the measurements, and the candidates for friction and for a magnitude."""

import warnings

import keras
import numpy as np
import pytest
from scipy.signal import lfilter
from sysid import plants

import keras_rnnbook as rb
from keras_rnnbook.sysid.estimation import residual_fit
from keras_rnnbook.sysid.search import experiment, model_search, validation
from keras_rnnbook.sysid.search.candidates import STRUCTURED_FITS, Candidate


def disturbed(steps, seed):
    """A lag under a slow disturbance and a little noise."""
    random = np.random.default_rng(seed)
    u, drift = plants.held(random, steps, 5), lfilter([0.03], [1, -0.9], random.normal(size=steps))
    return u, lfilter([0, 0.4], [1, -0.6], u) + drift + 0.02 * random.normal(size=steps)


def rmse(model, u, y, steps):
    return np.sqrt(np.mean((model.predict_ahead(u, y, steps) - y)[300:] ** 2))


@pytest.fixture(scope="module")
def models():
    model, arx = rb.models.NARX([1], 1, hidden_units=()), rb.models.AR(6, input_delays=6)
    model.identify(*disturbed(2000, 0), horizon=256, iterations=5, weight_decay=0.1, verbose=False)
    arx.identify(*disturbed(2000, 0))
    return model, arx


@pytest.mark.parametrize("steps", [1, 10, 100])
def test_a_model_fitted_to_free_runs_predicts_as_well_as_arx(models, steps):
    own, arx = (rmse(model, *disturbed(900, 1), steps) for model in models)
    assert own < 1.03 * arx


@pytest.mark.parametrize("steps", [1, 100])
def test_a_sensors_offset_is_corrected(models, steps):
    u, y = disturbed(900, 1)
    assert rmse(models[0], u, y + 1, steps) < 1.25 * rmse(models[0], u, y, steps)


@pytest.mark.parametrize("fault", [2, 50])
def test_a_faulty_reading_is_not_taken_for_an_offset(models, fault):
    u, y = disturbed(400, 1)
    with warnings.catch_warnings(action="ignore"):
        found = [
            models[0].forecast(u[:300], x, 60, u[300:360])
            for x in (y[:300], y[:300] + fault * (np.arange(300) == 290))
        ]
    np.testing.assert_allclose(*found, atol=0.02)


@pytest.mark.parametrize("rows", [[298], [295, 296, 297], [290, 299]])
def test_a_fault_within_the_usual_range_is_a_missing_reading(models, rows):
    model, (u, y) = models[0], disturbed(320, 1)
    at = np.isin(np.arange(300), rows)
    faulty, missing = (
        np.where(at, y[:300] - 2 * np.sign(y[:300]), y[:300]),
        np.where(at, np.nan, y[:300]),
    )
    for predict in (
        lambda x: model.forecast(u[:300], x, 20, u[300:], level=0.9),
        lambda x: model.simulate(u, x)[300:],
        lambda x: model.predict_ahead(u[:300], x),
        lambda x: np.hstack([*model.state_from(u[:300], x).values()]),
    ):
        with pytest.warns(UserWarning, match=f"Took {len(rows)} outlier"):
            found = predict(faulty)
        np.testing.assert_array_equal(found, predict(missing))


@pytest.mark.filterwarnings("error")
def test_a_jump_in_the_history_is_followed_from_its_second_reading(models):
    u, y = disturbed(301, 1)
    y[298:] += 2
    assert abs(models[0].forecast(u[:300], y[:300], 1, u[300:]) - y[300]) < 1


def test_a_loaded_model_and_its_stream_give_the_corrected_forecast(models, tmp_path):
    models[0].save(tmp_path / "m.keras")
    model, (u, y) = keras.saving.load_model(tmp_path / "m.keras"), disturbed(400, 2)
    expected = models[0].forecast(u[:300], y[:300] + 1, 100, u[300:])
    np.testing.assert_array_equal(model.forecast(u[:300], y[:300] + 1, 100, u[300:]), expected)
    stream = rb.Stream(model)
    stream.state = model.state_from(u[:300], y[:300] + 1)
    padded = np.insert(u[300:], [3, 3, 50], np.nan)[None, :, None]
    mask = ~np.isnan(padded[..., 0])
    np.testing.assert_allclose(stream(padded, mask=mask)[mask].ravel(), expected, atol=1e-5)


@pytest.mark.slow
def test_a_small_signal_on_a_large_offset_streams():
    (u, y), model = disturbed(300, 0), rb.models.NARX([1], 1, hidden_units=())
    model.identify(u, y := 1e7 + 0.01 * y, iterations=5, verbose=False)
    stream = rb.Stream(model)
    stream.state = model.state_from(u[:200], y[:200])
    expected = model.forecast(u[:200], y[:200], 100, u[200:])
    np.testing.assert_allclose(stream(u[None, 200:]).ravel(), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("plant", "forms"),
    [(plants.sliding, ["friction"]), (plants.rectified, ["magnitude"]), (plants.duffing, [])],
)
def test_a_structure_is_offered_where_the_records_suggest_it(plant, forms):
    u, y = plant(1000, seed=0)
    scaled = experiment.Experiment(u, plants.noisy(y, 0.002, 0)).scaled_parts
    assert [name for name, form in STRUCTURED_FITS.items() if form.suits(scaled)] == forms


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "steps", "order", "form"),
    [(plants.sliding, 2000, 2, "friction"), (plants.rectified, 300, 3, "magnitude")],
)
def test_each_structure_fits_its_plant_and_is_refitted_however_short_the_time(
    plant, steps, order, form, monkeypatch
):
    def proposals(*_):
        yield Candidate(rb.models.NARX, 2, 0, (0,), "one step")
        yield Candidate(rb.models.StateSpace, order, 2, (0,), form)
        monkeypatch.setattr(model_search, "monotonic", lambda: 1e9)

    monkeypatch.setattr(model_search, "monotonic", lambda: 0.0)
    monkeypatch.setattr(model_search, "propose_candidates", proposals)
    u, y = plant(steps, seed=0)
    model = rb.models.select(u, plants.noisy(y, 0.01, 0), verbose=False)
    chosen = model.trials[model.trials.chosen]
    assert (chosen.form.item(), chosen.data.item()) == (form, "all")
    assert rb.models.diagnose(model, *plant(steps, seed=1)).fit > 95


def test_far_errors_count_less_in_a_choice_than_near_ones():
    near, far = np.ones((2, 256, 1))
    near[:2], far[100:] = 1.5, 2
    assert validation.forecast_score(far) < validation.forecast_score(near)


def test_held_out_errors_teach_a_correction_that_the_fitted_records_cannot(models):
    network, (u, y) = models[0]._network, disturbed(1000, 3)
    exact = lfilter([0, 0.4], [1, -0.6], u) + 0.02 * np.random.default_rng(0).normal(size=1000)
    fitted, held, new = (
        [network.to_scaled(a[:, None], b[:, None])]
        for a, b in [(u, exact), (u, y), disturbed(900, 4)]
    )

    def errors(held_out_samples):
        residual_model = residual_fit.fit_residual_model(network, fitted, held_out_samples)
        return residual_fit.measure_forecast_errors(network, residual_model, new, 5)

    assert (errors(residual_fit.collect_error_samples(network, held)) < errors(None)).all()


def test_intervals_are_never_narrower_than_the_held_out_errors():
    fitted, held_out = np.array([[1.0], [2], [2], [4]]), np.array([[0.5], [3], [4]])
    assert validation.calibrate_errors(fitted, held_out).ravel().tolist() == [1, 3, 4, 8]
