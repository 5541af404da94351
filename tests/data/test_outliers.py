"""The rules for error codes and outliers, on a stream and in a record."""

import keras
import numpy as np
import pytest
from scipy.signal import lfilter
from training.support import chain, normal

import keras_rnnbook as rb
from keras_rnnbook.data import outliers
from keras_rnnbook.online.preprocessing.array_preprocessor import ArrayPreprocessor
from keras_rnnbook.online.preprocessing.guard import GuardOptions
from keras_rnnbook.online.preprocessing.preprocessor import Preprocessed, Preprocessor

STEPS = np.arange(3000)
SENSOR = (40 + 15 * np.sin(STEPS / 4) + 3 * normal(3000)).astype(float).round(1)


def judged(x, cuts=(), codes=(), role="measured"):
    options = GuardOptions(True, True, outliers.read_error_codes(codes), role)
    guard = ArrayPreprocessor(Preprocessor(1, options, standardize=False))
    parts = [guard(z[:, None])[:4] for z in np.split(x, cuts) if len(z)]
    return Preprocessed(*(np.concatenate(own).ravel() for own in zip(*parts, strict=True)))


@pytest.mark.parametrize("code", [-200, -999.9, -9999, 999, 65535, 3e38])
@pytest.mark.parametrize(
    "at", [STEPS % 24 == 5, STEPS < 50, STEPS == 1, STEPS > 200, STEPS % 3 > 0], ids=range(5)
)
def test_a_code_is_missing_however_often_and_early_it_comes(code, at):
    x = np.where(at, code, SENSOR)
    np.testing.assert_array_equal(~judged(x).is_real, at)
    np.testing.assert_array_equal(outliers.find_codes(x[:, None], True)[:, 0], at)


@pytest.mark.parametrize(
    "x",
    [
        np.sign(normal(3000)),
        255.0 * (STEPS % 100 > 60),
        np.round(normal(3000)),
        np.resize(np.repeat([0, 0.5, 1, -50], 40), 3000),
        np.clip(normal(3000), -1, 1),
        np.round(normal(3000).cumsum()) - 90,
        np.where(STEPS % 24 > 19, -100, SENSOR),
        1e9 + normal(3000).astype(float).round(),
    ],
    ids=["binary", "duty cycle", "levels", "set points", "saturation", "walk", "battery", "offset"],
)
def test_real_values_that_look_like_codes_are_kept(x):
    x = x.astype(float)
    assert judged(x).is_real[20:].all() and not outliers.find_codes(x[:, None], True).any()


def test_a_user_names_codes_or_has_none_recognised():
    x = np.select([STEPS % 50 == 7, STEPS == 2000], [0, -9999], SENSOR)
    np.testing.assert_array_equal(judged(x, codes=0).is_real, x > 0)
    assert judged(x, codes=False).is_real.all()
    with pytest.raises(ValueError, match="`error_codes`"):
        rb.OnlineForecaster(1, error_codes="-200")


def test_pulses_are_believed_once_they_recur_and_all_are_real():
    found = judged(SENSOR + 400 * (STEPS % 300 == 299))
    assert np.flatnonzero(~found.is_good).tolist() == [299] and found.is_real.all()


def test_the_range_forgets_what_it_once_believed():
    x = np.tile(SENSOR, 7)
    x[[500, 900, 20_000]] = 600
    assert np.flatnonzero(~judged(x).is_good).tolist() == [500, 20_000]


def test_steps_taken_singly_get_the_verdicts_of_a_long_chunk():
    x = SENSOR[:600] + 900 * (STEPS[:600] > 400)
    x[[30, 31, 200, 350]], x[100:120] = [-200, -200, 5e4, 700], np.nan
    np.testing.assert_equal(*(tuple(judged(x, cuts)) for cuts in ((), range(1, 600))))


def test_a_learner_is_guarded_by_default_and_its_padding_is_no_reading():
    x = 5 + normal(1, 400, 2) / 10
    model = chain(keras.layers.Masking(), keras.layers.Dense(1))
    model.compile(keras.optimizers.SGD(0.005), "mse", gradient=rb.BPTT(1))
    y = x[..., :1].copy()
    x[0, 200:210], y[0, 300] = 0, -9999
    with pytest.warns(RuntimeWarning) as told:
        predicted = (learner := rb.OnlineLearner(model)).learn(x, y)
    assert [str(w.message)[:40] for w in told] == ["Left out an error code, -9999, in target"]
    assert abs(predicted - y)[0, 301:].max() < 0.6 and model.optimizer.iterations == 389
    candidates = np.reshape([0.5, 0.5, 9, 9], (2, 1, 2))
    np.testing.assert_allclose(learner.predict(candidates), model(candidates), atol=1e-5)


U = normal(600).astype(float)
Y = lfilter([1], [1, -0.9], U) + 0.01 * normal(600)


def identified(u, y, **options):
    model = rb.models.AR(1)
    model.identify(u, y, **options)
    return model


@pytest.mark.filterwarnings("ignore:.*lack a reading")
@pytest.mark.parametrize(
    ("value", "every"), [(-9999, 5), (-200, 40), (4321, 400), (60, 250), (850, 25)]
)
def test_codes_and_spikes_in_a_record_are_gaps(value, every):
    at = STEPS[:600] % every == every - 1
    with pytest.warns(UserWarning, match=f"first {value} at step {every - 1}"):
        found = identified(U, np.where(at, value, Y))
    assert found.coefficients == identified(U, np.where(at, np.nan, Y)).coefficients
    with pytest.warns(UserWarning, match="in `u`"):
        found = identified(np.where(at, value, U), Y)
    assert found.coefficients.item() == pytest.approx(0.9, abs=0.002)


@pytest.mark.filterwarnings("ignore:.*lack a reading")
def test_the_limits_of_an_input_and_the_zeros_of_a_flag_are_real():
    for limit in -1, 255:
        x = np.where(STEPS % 100 > 80, limit, SENSOR)
        assert judged(x, role="input").is_real.all() and not judged(x).is_real.all()
    flag = (U > 0) * 1.0
    assert judged(flag, codes=0, role="input").is_real.all()
    y = np.where(STEPS[:600] % 50, 20 + lfilter([1], [1, -0.9], flag), 0)
    assert identified(flag, y, error_codes=0).input_coefficients.item() == pytest.approx(1)


@pytest.mark.parametrize("length", [1, 60])
def test_zeros_to_which_an_output_could_not_have_moved_are_faults(length):
    u, at = normal(1200, 1), (STEPS[:1200] >= 600) & (STEPS[:1200] < 600 + length)
    slow = lfilter([1], [1, -0.99], u, axis=0)
    y = np.where(at[:, None], 0, slow - slow.min() + np.ptp(slow) / 2)
    np.testing.assert_array_equal(outliers.find_unexplained_spikes(u, y)[1].ravel(), at)
    # They are real where a switch went off before them, or where the output comes near them anyway.
    assert not outliers.find_unexplained_spikes(np.c_[u, ~np.roll(at, -3)], y)[1].any()
    assert not outliers.find_unexplained_spikes(u, np.where(at[:, None], 0, slow))[1].any()


@pytest.mark.filterwarnings("error")
def test_a_pulse_that_the_plant_answers_is_no_spike():
    u = np.where(STEPS[:600] == 300, 500, U)
    assert identified(u, np.roll(u, 1) + Y).noise_variance > 0
    assert (
        identified(U, np.where(STEPS[:600] == 9, -9999, Y), error_codes=False).noise_variance > 1e4
    )


@pytest.mark.filterwarnings("ignore:Took", "ignore:.*lack a reading")
def test_a_prediction_takes_codes_for_gaps_also_after_loading(tmp_path):
    identified(U, Y, error_codes=[7]).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    expected = model.forecast(U, np.append(Y[:-1], np.nan), 2, U[:2])
    for code in 7, -200, -9999, 54321:
        np.testing.assert_array_equal(
            model.forecast(U, np.append(Y[:-1], code), 2, U[:2]), expected
        )
    with pytest.raises(ValueError, match="an error code"):
        model.forecast(U, Y, 2, [0, -9999])


@pytest.mark.filterwarnings("ignore:.*lack a reading")
def test_a_fault_of_several_steps_is_a_gap_but_a_last_change_of_level_is_not():
    fault = (STEPS[:600] >= 300) & (STEPS[:600] < 312)
    with pytest.warns(UserWarning, match="Took 12 outlier"):
        found = identified(U, Y + 500 * fault)
    assert found.coefficients == identified(U, np.where(fault, np.nan, Y)).coefficients
    stepped = (Y + 500 * (STEPS[:600] >= 590))[:, None]
    assert not outliers.find_spikes(stepped, outliers.record_distances(stepped)).any()


@pytest.mark.filterwarnings("ignore:Took", "ignore:.*lack a reading")
def test_a_code_found_in_one_column_stays_real_in_another(tmp_path):
    u = np.c_[np.where(STEPS[:600] % 40, 20 + U, -200), 200 * np.sign(U[::-1])]
    identified(u, Y + u[:, 1] / 100).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    low, high = (model.forecast(u[:9], Y[:9], 1, [[20, x]]) for x in (-200, 200))
    assert high - low == pytest.approx(400 * model.input_coefficients.ravel()[1])
    with pytest.raises(ValueError, match="an error code"):
        model.forecast(u[:9], Y[:9], 1, [[-200, 200]])


def test_an_output_among_the_inputs_is_refused():
    with pytest.raises(ValueError, match="Column 1 of `u` is column 0 of `y`"):
        identified(np.c_[U, Y], Y)
