"""Records in any form must give what clean arrays give. AR stands for both models."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_rnnbook as rb

random = np.random.default_rng(0)
U = random.integers(-9, 9, (60, 2))
Y = U[:, 0] - np.roll(U[:, 1], 1) + random.integers(-3, 3, 60)
FRAME = pd.DataFrame({"valve": U[:, 0], "pump": U[:, 1], "level": Y}, index=range(100, 220, 2))
INPUTS = FRAME[["valve", "pump"]]


def identified(u, y):
    model = rb.models.AR(2, input_delays=1)
    model.identify(u, y)
    return model


@pytest.fixture(scope="module")
def model():
    return identified(INPUTS, FRAME["level"])


@pytest.fixture(scope="module")
def clean():
    u, y = U.astype(float), Y.astype(float)[:, None]
    return identified(u, y).predict_ahead(u, y)[:, 0]


@pytest.mark.parametrize(
    ("u", "y", "kind"),
    [
        (U.tolist(), Y.tolist(), np.ndarray),
        (U.astype("int8"), Y.astype("float32"), np.ndarray),
        (U.astype(object), Y[:, None].tolist(), np.ndarray),
        (INPUTS, FRAME["level"], pd.Series),
        (INPUTS.astype("Int64"), FRAME[["level"]], pd.DataFrame),
        (np.column_stack([U, np.full(60, 0.1)]), Y, np.ndarray),
    ],
)
def test_forms(u, y, kind, clean):
    result = identified(u, y).predict_ahead(u, y)
    assert type(result) is kind and result.shape == np.shape(y)
    np.testing.assert_allclose(np.ravel(result), clean, atol=1e-10)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e9, 0), (1, 1e9)])
def test_magnitudes(scale, offset, clean):
    u, y = U * scale + offset, Y * scale + offset
    result = identified(u, y).predict_ahead(u, y)
    np.testing.assert_allclose((result - offset) / scale, clean, atol=1e-6)


def test_columns_are_matched_by_name_also_after_loading(model, clean, tmp_path):
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    shuffled = FRAME.assign(note="text")[["note", "pump", "level", "valve"]]
    result = loaded.predict_ahead(shuffled, FRAME["level"])
    pd.testing.assert_series_equal(result, pd.Series(clean, FRAME.index, name="level"))
    with pytest.raises(ValueError, match=r"\['valve', 'pump'\] once"):
        loaded.predict_ahead(FRAME[["pump", "level"]], FRAME["level"])


@pytest.mark.parametrize(
    "index",
    [
        FRAME.index,
        pd.Index(np.arange(60) * 0.25),
        pd.DatetimeIndex(list(pd.date_range("2000", periods=60, freq="MS"))),
        pd.period_range("2000", periods=60, freq="Q"),
        pd.timedelta_range(0, periods=60, freq="4s"),
    ],
)
def test_a_forecast_continues_the_index(model, index):
    result = model.forecast(U[:57], pd.Series(Y, index).iloc[:57], 3, U[57:])
    assert list(result.index) == list(index[57:])

    u, y = pd.DataFrame(U, index, INPUTS.columns), pd.Series(Y, index)
    for future in (u.iloc[57:], u.iloc[57:].reset_index(drop=True)):
        again = model.forecast(u.iloc[:57], y.iloc[:57], 3, future)
        assert again.to_dict() == result.to_dict()
    for future in (u.iloc[56:58], u.iloc[58:], u.iloc[:2].set_axis(["a", "b"])):
        with pytest.raises(ValueError, match="one row after"):
            model.forecast(u.iloc[:57], y.iloc[:57], 2, future)


def test_a_forecast_follows_an_irregular_index(model):
    frame = FRAME.set_axis(np.arange(60) ** 2)
    past = frame.iloc[:57], frame["level"].iloc[:57]
    assert model.forecast(*past, 3, frame.iloc[57:]).index.equals(frame.index[57:])
    assert list(model.forecast(*past, 3, U[57:]).index) == [57, 58, 59]
    with pytest.raises(ValueError, match="one row after"):
        model.forecast(*past, 3, frame.iloc[56:59])


def test_rows_against_the_order_of_time_are_refused():
    newest_first = pd.Series(Y, pd.date_range("2000", periods=60))[::-1]
    with pytest.raises(ValueError, match="sort_index"):
        rb.models.AR(1).identify(None, newest_first)


def test_a_free_run_takes_the_index_of_its_inputs(model):
    assert model.simulate(INPUTS, FRAME["level"].iloc[:2]).index.equals(FRAME.index)
    with pytest.raises(ValueError, match=r"`y_initial`.*104"):
        model.simulate(INPUTS.iloc[2:], FRAME["level"].iloc[:2])


def test_several_recordings_give_a_list(model, clean):
    for u, y in [([U[:9], U], [Y[:9], Y]), ([U[:9].tolist(), U.tolist()], [[*Y[:9]], [*Y]])]:
        short, whole = model.predict_ahead(u, y)
        np.testing.assert_allclose(short, clean[:9])
        np.testing.assert_allclose(whole, clean)


@pytest.mark.parametrize("blank", [np.nan, None, np.ma.masked])
def test_a_gap_splits_a_recording(blank):
    y = np.ma.array(Y) if blank is np.ma.masked else list(Y)
    y[30] = y[32] = blank
    with pytest.warns(
        UserWarning, match=r"2 step\(s\) lack a reading.* 3 unbroken.*Left out 1"
    ) as caught:
        gapped = identified(U, y)
    assert caught[0].filename == __file__
    split = identified([U[:30], U[33:]], [Y[:30], Y[33:]])
    np.testing.assert_array_equal(gapped.coefficients, split.coefficients)


def test_no_prediction_reads_across_a_gap(model, clean):
    y, u, expected = Y.astype(float), U.astype(float), clean.copy()
    y[30] = u[40, 0] = expected[31:33] = expected[40:43] = np.nan
    np.testing.assert_allclose(model.predict_ahead(u, y), expected)
    with pytest.raises(ValueError, match="without gaps"):
        model.simulate(u, y[:2])
    with pytest.raises(ValueError, match=r"gap.*`u`"):
        model.state_from(u[:42], y[:42])


def test_a_forecast_bridges_a_missing_output_by_the_models_own_prediction(model):
    y = np.append(Y[:30], np.nan)
    bridged = model.forecast(U[:31], y, 3, U[31:34], level=0.9)
    whole = model.forecast(U[:30], y[:30], 4, U[30:34], level=0.9)
    np.testing.assert_allclose(bridged, np.array(whole)[:, 1:])


@pytest.mark.parametrize(
    ("u", "y", "message"),
    [
        (U[:59], Y, "equal length.*59 and 60"),
        (U[:2], Y[:2], "longest lag, 2"),
        (U.T, Y, "transposed"),
        (U, Y[None], "transposed"),
        (INPUTS.assign(note="a"), Y, "column 'note' of `u`.*'a'"),
        (U, Y.astype(str), "real numbers"),
        (U, Y * 1j, "real numbers"),
        (U, pd.Series(pd.date_range("2000", periods=60)), "dates"),
        (U, np.where(np.arange(60) == 7, np.inf, Y), "infinity at row 7"),
        (U, np.where(np.arange(60) % 2, np.nan, Y), "between gaps"),
        (U, np.full(60, np.nan), r"`y`. Column\(s\) \[0\] are all NaN"),
        (INPUTS.assign(empty=np.nan), Y, r"`u`. Column\(s\) \[2\] are all NaN"),
        (U, [], "shape"),
        (list(U.T), Y, "column_stack"),
        ([U, U[:, 0]], [Y, Y], r"`u\[1\]` of shape \(time, 2\)"),
        (INPUTS, FRAME["level"].iloc[::-1], "same index"),
        (FRAME[["pump", "pump"]], Y, "once"),
    ],
)
def test_bad_records_are_named(u, y, message):
    with pytest.raises(ValueError, match=message):
        identified(u, y)
