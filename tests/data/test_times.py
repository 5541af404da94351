"""Times in any spelling give the same record or feed, or a message that names the cause."""

import io
import json
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

import keras_rnnbook as rb
from keras_rnnbook.online.forecasting import tables
from keras_rnnbook.sysid.preparation import records

pytestmark = pytest.mark.filterwarnings("ignore:.*are missing")
HOURS = pd.date_range("2024-01-31 12:00", periods=72, freq="h")
VALUES = np.random.default_rng(0).normal(size=(72, 2))
TABLE = pd.DataFrame(VALUES, HOURS, ["a", "b"])
KEPT = np.r_[:40, 43:72]
GAPPED = np.where(np.isin(np.arange(72), KEPT)[:, None], VALUES, np.nan)


def labelled(form):
    return lambda table: table.set_axis(table.index.strftime(form))


def epoch(unit):
    return lambda table: table.set_axis(table.index.as_unit(unit).asi8)


FORMS = {
    "dates": lambda table: table,
    "zone": lambda table: table.tz_localize("Europe/Paris"),
    "periods": lambda table: table.to_period("h"),
    "durations": lambda table: table.set_axis(table.index - HOURS[0]),
    "iso": labelled("%Y-%m-%dT%H:%M:%S+01:00"),
    "slashes": labelled("%Y/%m/%d %H:%M"),
    "day first": labelled("%d/%m/%Y %H:%M"),
    "dots": labelled("%d.%m.%y %H:%M"),
    "month first": labelled("%m/%d/%Y %I:%M %p"),
    "words": labelled("%a, %d %b %Y %H:%M"),
    "clock": labelled("%H:%M:%S"),
    "digits": lambda table: table.set_axis(table.index.strftime("%Y%m%d%H").astype(int)),
    "epoch": epoch("s"),
    "epoch in a column": lambda table: epoch("s")(table).reset_index(names="created_at"),
    "epoch in ms": epoch("ms"),
    "hours": lambda table: table.set_axis((table.index - HOURS[0]) / pd.Timedelta("1h")),
    "a spreadsheet's days": lambda table: table.assign(
        Date=(table.index - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")
    ).reset_index(drop=True),
    "levels": lambda table: pd.concat({"pump": table}),
    "parts": lambda table: table.assign(
        year=table.index.year, month=table.index.month, day=table.index.day, hour=table.index.hour
    ).reset_index(drop=True),
    "column": lambda table: table.reset_index(),
    "polars": lambda table: pl.from_pandas(table.reset_index()),
    "polars epoch": lambda table: pl.from_pandas(epoch("s")(table).reset_index(names="timestamp")),
    "date and time": lambda table: table.assign(
        Date=table.index.strftime("%d-%m-%y"), Time=table.index.strftime("%H:%M:%S")
    ).reset_index(drop=True),
}


def fed(*calls, horizon=2):
    """The calls' steps joined, and the layout after them. That passes through JSON each time."""
    layout, steps = None, []
    for rows in calls:
        call = tables.read_chunk(rows, None, horizon, layout)
        layout = tables.FeedLayout.from_json(json.loads(json.dumps(call.layout.to_json())))
        steps.append(call.values)
    return np.vstack(steps), layout


@pytest.mark.parametrize("name", FORMS)
def test_a_missing_row_is_a_step_without_a_reading(name):
    form, rows = FORMS[name], TABLE.iloc[KEPT]
    np.testing.assert_array_equal(records.read("y", form(rows))[0].values, GAPPED)
    np.testing.assert_array_equal(fed(form(rows))[0], GAPPED)
    calls = (
        form(rows[a:b]) for a, b in zip([0, 1, 2, 12, 13, 40], [1, 2, 12, 13, 40, 99], strict=True)
    )
    np.testing.assert_array_equal(fed(*calls)[0], GAPPED)


@pytest.mark.parametrize("name", FORMS)
def test_rows_newest_first_or_twice_are_refused(name):
    form = FORMS[name]
    for read in lambda x: records.read("y", x), fed:
        with pytest.raises(ValueError, match=r"row 1 .* is earlier than"):
            read(form(TABLE[::-1]))
        with pytest.raises(ValueError, match=r"row 30 .* repeats the time"):
            read(form(TABLE.iloc[np.r_[:30, 29:72]]))
    with pytest.raises(ValueError, match="after `last_time`"):
        fed(form(TABLE[:50]), form(TABLE[45:]))


@pytest.mark.parametrize(
    "name", ["dates", "zone", "periods", "durations", "digits", "epoch", "hours"]
)
def test_a_forecast_is_labelled_as_the_feed_was(name):
    table = FORMS[name](TABLE)
    _, layout = fed(table.iloc[:30], table.iloc[31:70])
    pd.testing.assert_frame_equal(
        layout.label_forecast(VALUES[70:]),
        table.iloc[70:],
        check_index_type=False,
        check_freq=False,
    )
    assert (table.index > layout.clock.last_time).sum() == 2


def test_a_forecast_takes_the_form_of_any_table():
    found = fed(FORMS["polars"](TABLE[:70]))[1].label_forecast(VALUES[70:])
    assert found.rows() == FORMS["polars"](TABLE[70:]).rows()
    found = fed(FORMS["day first"](TABLE["a"][:70]))[1].label_forecast(VALUES[70:, :1])
    assert (found.name, found.to_dict()) == ("a", TABLE["a"][70:].to_dict())
    assert fed(VALUES[:, 0])[1].label_forecast(VALUES[70:, :1]).shape == (2,)
    assert list(fed(pd.DataFrame(VALUES))[1].label_forecast(VALUES[70:]).index) == [72, 73]


@pytest.mark.parametrize(
    "labels",
    [
        pd.Index(np.arange(1950, 2022)),
        pd.date_range("2020-01", periods=72, freq="MS").strftime("%Y-%m"),
        pd.date_range("2020-01", periods=72, freq="MS").strftime("%b-%y"),
        pd.date_range("2020-01", periods=72, freq="MS").strftime("%d/%m/%Y"),
        pd.date_range("2020-01", periods=72, freq="ME").strftime("%Y%m").astype(int),
        pd.date_range("2020-01", periods=72, freq="D").strftime("%Y%m%d").astype(int),
        pd.period_range("2000", periods=72, freq="Q").astype(str),
        pd.bdate_range("2024-01-02", periods=72),
        pd.bdate_range("2024-01-02", periods=72, freq="C", weekmask="Sun Mon Tue Wed Thu"),
        pd.date_range("2020-06", periods=72, freq="W").strftime("%G%V").astype(int),
    ],
)
def test_years_months_and_working_days(labels):
    rows = TABLE.set_axis(labels).iloc[KEPT]
    np.testing.assert_array_equal(records.read("y", rows)[0].values, GAPPED)
    np.testing.assert_array_equal(fed(rows[:5], rows[5:])[0], GAPPED)
    with pytest.raises(ValueError, match="earlier than"):
        records.read("y", rows[::-1])


def test_a_feed_of_working_days_is_forecast_for_working_days():
    days = pd.bdate_range("2024-01-01", periods=12)
    assert list(fed(TABLE[:10].set_axis(days[:10]))[1].label_forecast(VALUES[:2]).index) == list(
        days[10:]
    )


def test_dates_that_may_be_read_in_two_ways_are_refused_where_that_matters():
    model, day = rb.models.AR(1), FORMS["day first"](TABLE[12:30])  # all on 01/02/2024
    model.identify(None, day)
    for label in (
        lambda: model.forecast(None, day, 2),
        lambda: fed(day)[1].label_forecast(VALUES[:2]),
    ):
        with pytest.raises(ValueError, match="month first or day first"):
            label()


def test_text_that_does_not_sort_is_not_offered_for_comparing():
    assert fed(FORMS["day first"](TABLE))[1].clock.last_time == HOURS[-1]


def test_blank_lines_are_passed_over_and_totals_are_named():
    text = TABLE.to_csv()
    for options in {}, {"index_col": 0}:
        blank, total = (
            pd.read_csv(io.StringIO(text + end), **options) for end in (",,\n,,", "Total,1,2")
        )
        for read in lambda x: records.read("y", x)[0].values, lambda x: fed(x)[0]:
            np.testing.assert_allclose(read(blank), VALUES)
            with pytest.raises(ValueError, match="'Total' in row 72"):
                read(total)


@pytest.mark.parametrize("minutes", [15, 90])
def test_another_rate_is_named_with_its_row(minutes):
    later = pd.date_range(HOURS[59], periods=13, freq=f"{minutes}min")[1:]
    for read in lambda x: records.read("y", x), fed:
        with pytest.raises(ValueError, match=r"one sampling rate.*From row 60"):
            read(TABLE.set_axis(HOURS[:60].append(later)))


def test_jitter_changes_nothing_and_an_early_row_is_left_out():
    jitter = pd.to_timedelta(np.random.default_rng(0).uniform(-120, 120, 72), "s")
    rows = TABLE.set_axis(HOURS + jitter).iloc[KEPT]
    extra = pd.DataFrame(99.0, [HOURS[20] + pd.Timedelta("10min")], ["a", "b"])
    rows = pd.concat([rows, extra]).sort_index()
    with pytest.warns(UserWarning, match=r"Left out 1 row.*row 21"):
        np.testing.assert_array_equal(records.read("y", rows)[0].values, GAPPED)
    np.testing.assert_array_equal(fed(rows[:22], rows[22:])[0], GAPPED)


def test_seconds_since_the_start_are_times_and_a_temperature_is_not():
    table = pd.DataFrame({"Time (s)": np.arange(72) / 10, "T": np.arange(72.0)[::-1]})
    assert records.read("y", table.iloc[KEPT])[0].values.shape == (72, 1)
    with pytest.raises(ValueError, match="earlier than"):
        records.read("y", table[::-1])


def test_large_jitter_around_a_grid_loses_no_row():
    seconds = 10 * (np.arange(1000) + np.random.default_rng(0).uniform(-0.25, 0.25, 1000))
    table = pd.Series(np.arange(1000.0), pd.to_datetime(seconds, unit="s"))
    np.testing.assert_array_equal(records.read("y", table)[0].values.ravel(), table)
    assert (np.diff(fed(table)[0][-950:].ravel()) == 1).all()


def test_row_numbers_are_no_times():
    table = pd.DataFrame(VALUES)
    with warnings.catch_warnings(action="error"):
        for rows in table[::-1], table.sample(frac=1, random_state=0), pd.concat([table, table]):
            np.testing.assert_array_equal(records.read("y", rows)[0].values, rows)
    calls = table[:3], table[:3], table[:3].set_axis([1900, 1950, 1901])
    assert len(fed(*calls)[0]) == 9


def test_a_gap_past_the_limit_is_refused_before_it_is_filled():
    with pytest.raises(ValueError, match="at most 100,000 steps"):
        fed(TABLE, TABLE[:1].set_axis([pd.Timestamp("2204-01-01")]))


def test_known_inputs_are_placed_by_time_or_else_with_their_rows():
    rows = TABLE.iloc[KEPT[KEPT < 70]]
    for known, expected in (TABLE, VALUES), (TABLE.iloc[KEPT], GAPPED), (VALUES[KEPT], GAPPED):
        np.testing.assert_array_equal(tables.read_chunk(rows, known, 2, None).known, expected)
    layout = tables.read_chunk(TABLE[:40], TABLE, 2, None).layout
    np.testing.assert_array_equal(
        tables.read_chunk(TABLE[43:70], TABLE, 2, layout).known, VALUES[40:]
    )
    found = tables.read_chunk(TABLE[43:70], VALUES[43:], 2, layout).known
    np.testing.assert_array_equal(found, np.r_[VALUES[40:42], GAPPED[42:]])


@pytest.mark.parametrize(
    ("rows", "known", "match"),
    [
        (TABLE[2:][["a"]], None, r"each of the columns \['a', 'b'\]"),
        (TABLE[2:].assign(a="n/a"), None, "column 'a' of `rows` to hold real numbers"),
        (TABLE.iloc[2], None, "keeps its time axis"),
        (np.ones(2), None, r"\(time, 2\).*keeps its time axis"),
        (TABLE[2:], np.ones((4, 1)), "`known` to be None"),
    ],
)
def test_rows_that_do_not_go_on_from_those_before(rows, known, match):
    with pytest.raises(ValueError, match=match):
        tables.read_chunk(rows, known, 2, fed(TABLE[:2])[1])


def test_known_inputs_must_cover_the_rows_and_the_horizon():
    with pytest.raises(ValueError, match=r"2 after them, 4 in all. Received 2"):
        tables.read_chunk(TABLE[:2], VALUES[:2], 2, None)
    with pytest.raises(ValueError, match="lacks 2024-01-31 12:00"):
        tables.read_chunk(TABLE[:1], TABLE[1:], 2, None)


def test_times_are_instants_through_a_change_of_the_clocks():
    hours = pd.date_range("2026-10-24", periods=72, freq="h", tz="Europe/Berlin")
    text = TABLE.set_axis(hours.astype(str))
    np.testing.assert_array_equal(
        fed(text[:27], text[27:40], TABLE.set_axis(hours)[40:])[0], VALUES
    )


def test_a_warning_names_the_time_and_the_column_and_the_loss_of_times():
    call = tables.read_chunk(TABLE.iloc[KEPT], None, 2, None)
    assert call.make_describer(40, call.layout.names)(3, 1) == f"{HOURS[43]}, 'b'"
    call = tables.read_chunk(VALUES, None, 2, call.layout)
    assert "no times" in call.messages[0]
    assert call.make_describer(0, call.layout.names)(1, 1) == "row 70, 'b'"


AUTUMN = pd.date_range("2026-10-23 12:00", periods=72, freq="h", tz="Europe/Berlin")


@pytest.mark.parametrize(
    ("write", "is_text"),
    [
        (lambda time: time.isoformat(), False),
        (lambda time: f"{time.tz_convert('UTC'):%Y-%m-%d %I:%M %p}", False),
        (lambda time: "{0:%Y/%m/%d} {0.hour}:00".format(time.tz_convert("UTC")), None),
        (lambda time: time.tz_convert("UTC").isoformat(), True),
        (lambda time: f"{time.tz_convert('UTC'):%Y-%m-%d %H:%M}", True),
    ],
    ids=["offsets", "twelve hours", "no leading zero", "utc", "no zone"],
)
def test_resuming_after_the_last_time_loses_no_row(write, is_text):
    """The clocks go back after row 38."""
    table = TABLE.set_axis([write(time) for time in AUTUMN])
    for count in range(30, 54):
        last = fed(table.iloc[:count])[1].clock.last_time
        assert is_text in (None, isinstance(last, str))
        if isinstance(last, str):
            assert (table.index[count:] > last).all()
        else:
            assert pd.to_datetime(last, utc=True) == AUTUMN[count - 1]
