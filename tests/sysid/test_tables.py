"""Tables of any library, and what their times say."""

import io
import warnings

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import keras_rnnbook as rb

pytestmark = pytest.mark.filterwarnings("error:.*are missing", "error:Left out")
A, B = np.random.default_rng(0).normal(size=(2, 60))
Y = np.convolve(5 * A - B, 0.5 ** np.arange(60))[:60]
HOURS = pd.date_range("2024-03-30", periods=60, freq="h")
TABLE = pd.DataFrame({"a": A, "b": B, "y": Y}, HOURS)
KINDS = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "lazy": pl.LazyFrame, "arrow": pa.table}


@pytest.fixture(scope="module")
def model():
    model = rb.models.AR(1)
    model.identify(TABLE[["a", "b"]], TABLE[["y"]])
    return model


@pytest.fixture(scope="module")
def series():
    model = rb.models.AR(1)
    model.identify(None, Y)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_columns_are_matched_by_name(kind):
    make, model = KINDS[kind], rb.models.AR(1)
    model.identify(make({"a": A, "b": B}), make({"y": Y}))
    table = make({"y": Y, "note": ["text"] * 60, "b": B, "a": A})
    result = model.predict_ahead(table, table)
    assert type(result) is (pl.DataFrame if kind == "lazy" else type(table))
    np.testing.assert_allclose(np.asarray(result["y"])[1:], Y[1:], atol=1e-9)
    with pytest.raises(ValueError, match=r"\['a', 'b'\] once"):
        model.predict_ahead(make({"a": A, "c": B}), table)
    padded = rb.pad([make({"a": A, "b": B}), make({"b": B, "a": A})])
    np.testing.assert_array_equal(padded[0], padded[1])


def test_nulls_decimals_and_repeated_columns_that_are_not_used(model):
    a = pl.Series([None, *A[1:].round(6)]).cast(pl.Decimal(scale=6))
    result = model.predict_ahead(pl.DataFrame({"a": a, "b": B}), pl.Series("y", Y))
    np.testing.assert_allclose(result, [np.nan, np.nan, *Y[2:]], atol=1e-4)
    twice = pd.concat([TABLE.assign(site=1), TABLE[[]].assign(site=2)], axis=1)
    np.testing.assert_allclose(model.predict_ahead(twice, twice)["y"][1:], Y[1:], atol=1e-9)


@pytest.mark.parametrize("written", [pd.Timestamp, str])
@pytest.mark.parametrize("kind", ["polars", "arrow", "pandas"])
def test_a_column_of_times_serves_as_an_index(kind, written):
    def times(rows):
        return list(map(written, HOURS[rows]))

    def table(rows, *names):
        return KINDS[kind]({"at": times(rows), **{k: TABLE[k].to_numpy()[rows] for k in names}})

    model, past = rb.models.AR(1), table(np.s_[:50], "a", "b", "y")
    model.identify(table(np.s_[:], "a", "b"), table(np.s_[:], "y"))
    result = model.forecast(past, past, 2, table(np.s_[50:52], "a", "b"))
    np.testing.assert_allclose(result["y"], Y[50:52], atol=1e-9)
    assert kind == "pandas" or list(pd.Index(np.asarray(result["at"]))) == times(np.s_[50:52])
    with pytest.raises(ValueError, match="one row after"):
        model.forecast(past, past, 2, table(np.s_[51:53], "a", "b"))
    with pytest.raises(ValueError, match="sampling rate"):
        model.predict_ahead(*[table(np.s_[::2], "a", "b", "y")] * 2)
    with pytest.raises(ValueError, match="order of time"):
        model.predict_ahead(*[table(np.s_[::-1], "a", "b", "y")] * 2)


def test_another_rate_is_refused_also_after_loading(model, tmp_path):
    model.save(tmp_path / "m.keras")
    with pytest.raises(ValueError, match=r"every 3600 seconds.*every 7200"):
        keras.saving.load_model(tmp_path / "m.keras").predict_ahead(TABLE[::2], TABLE[::2])
    model.predict_ahead(*[TABLE.reset_index(drop=True)] * 2)


REGULAR = {
    "hours": HOURS,
    "days_over_a_clock_change": pd.date_range("2024-02-03", periods=60, tz="Europe/Paris"),
    "hours_over_a_clock_change": pd.date_range(
        "2024-03-29", periods=60, freq="h", tz="Europe/Paris"
    ),
    "working_days": pd.bdate_range("2024-01-01", periods=60),
    "month_ends": pd.date_range("2020-01-31", periods=60, freq="ME"),
    "mid_months": pd.date_range("2020-01-01", periods=60, freq="MS") + pd.Timedelta(days=14),
    "half_months": pd.date_range("2021-03-01", periods=60, freq="SMS"),
    "last_working_days": pd.date_range("2020-01-01", periods=60, freq="BME"),
    "years": pd.date_range("1950", periods=60, freq="YS"),
    "dates": pd.Index(pd.date_range("2024-01-01", periods=60, freq="W").date),
    "arrow": pd.Index(HOURS, dtype="timestamp[us][pyarrow]"),
    "every_other_month": pd.period_range("2000-01", periods=120, freq="M")[::2],
    "unsigned": pd.Index(np.arange(60, dtype="uint16") * 5),
    "seconds": pd.Index(np.arange(60) * 0.1),
    "durations": pd.to_timedelta(np.arange(60), "ms"),
}


@pytest.mark.parametrize("name", REGULAR)
def test_a_regular_index_is_continued_and_a_lost_row_reported(series, name):
    y = pd.Series(Y, REGULAR[name][list(range(60))])

    def check(past):
        found, expected = (list(x.index) for x in (series.forecast(None, past, 5), y.iloc[55:]))
        assert found == (pytest.approx(expected) if name == "seconds" else expected)

    check(y.iloc[:55])
    with pytest.warns(UserWarning, match=r"1 row.s. of `y` are missing, the first before row 8"):
        check(y.iloc[[*range(8), *range(9, 55)]])


def test_dates_are_continued_only_by_a_rule_that_gives_them(series):
    warnings.simplefilter("ignore")
    days = pd.DatetimeIndex(list(pd.date_range("2021-03-01", periods=60, freq="2B")))
    assert list(series.forecast(None, pd.Series(Y, days)[:55], 5).index) == list(days[55:])
    paydays = pd.to_datetime([f"2021-{m:02}-{d:02}" for m in range(1, 13) for d in (5, 20)])
    assert list(series.forecast(None, pd.Series(Y[:24], paydays), 2).index) == [24, 25]
    slow = pd.date_range("2024-01-01 09:00", periods=60, freq="86403s")
    assert series.forecast(None, pd.Series(Y, slow).drop(slow[3])[:-7], 7).index.equals(slow[-7:])


def test_weekends_are_missed_only_by_a_model_that_had_them():
    daily, model = pd.Series(Y, pd.date_range("2024", periods=60)), rb.models.AR(1)
    working = daily[daily.index.day_of_week < 5]
    model.identify(None, working)
    model.predict_ahead(None, working)
    (model := rb.models.AR(1)).identify(None, daily)
    with pytest.warns(UserWarning, match="of `y` are missing"):
        model.predict_ahead(None, working)


def test_short_records_and_times_as_text_are_continued(model, series):
    assert list(series.forecast(None, pd.Series(Y[:2], list(HOURS[:2])), 1).index) == [HOURS[2]]
    assert list(model.forecast(*[TABLE.iloc[[7]]] * 2, 1, [[0, 0]]).index) == [HOURS[8]]
    assert list(series.forecast(None, pd.Series(Y, HOURS.astype(str))[:9], 1).index) == [HOURS[9]]


def test_a_lost_row_leaves_the_check_on(model):
    warnings.simplefilter("ignore")
    past = TABLE[:40].drop(HOURS[5])
    for late in TABLE[41:43], TABLE[58:]:
        with pytest.raises(ValueError, match="one row after"):
            model.forecast(past, past, 2, late)


@pytest.mark.parametrize("label", ["Total", ""])
@pytest.mark.parametrize("options", [{}, {"index_col": 0, "parse_dates": True}])
@pytest.mark.filterwarnings("ignore:Could not infer format")
def test_a_row_of_totals_is_named(model, label, options):
    table = pd.read_csv(io.StringIO(f"{TABLE.to_csv()}{label},9,9,9"), **options)
    with pytest.raises(ValueError, match=r"a time in each row.* in row 60"):
        model.predict_ahead(table, table)


@pytest.mark.parametrize("text", [["pump-1"] * 60, [None] * 59 + ["a-b"], ["2024-03-30"] * 60])
def test_other_text_is_not_taken_for_times(model, text):
    table = pl.DataFrame({"note": text, "a": A, "b": B, "y": Y})
    assert model.predict_ahead(table, table).columns == ["y"]
