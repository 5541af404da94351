"""Forecasts hourly bike rentals in one pass: predict the next hour, then learn from it.

Demand grew by about two thirds from 2011 to 2012, so a model that stops learning falls behind.
Only 2012 is scored. The data is from Fanaee-T and Gama (2013), doi:10.24432/C5W894.
"""

import common
import keras
import numpy as np
import pandas as pd
from datasets import fetch
from matplotlib.figure import Figure

import keras_rnnbook as rb

# Each method's learning rate, and the linear model's forgetting, did best on the end of 2011.
METHODS = {
    "RTRL": (rb.RTRL(update_every=1), 0.003),
    "SnAp1": (rb.SnAp1(update_every=1), 0.003),
    "BPTT(truncate=8)": (rb.BPTT(truncate=8), 0.03),
}
FORGETTING = 0.999


def encode(count):
    return np.sqrt(count) / 10 - 1


def decode(y):
    return (10 * np.maximum(np.ravel(y) + 1, 0)) ** 2


def features(table):
    """The count before, and the hour's calendar and weather."""
    angle = 2 * np.pi * table.hr / 24
    clock = [wave(k * angle) for k in (1, 2, 3) for wave in (np.sin, np.cos)]
    weather = [table.weathersit / 2 - 1, 2 * table.temp - 1, 2 * table.hum - 1, table.windspeed]
    before = encode(table.cnt.shift(fill_value=0))
    return np.stack([before, 2 * table.workingday - 1, *clock, *weather], axis=1)


def linear(x, y, forgetting):
    """Recursive least squares on the same inputs, with the prediction before each update."""
    x = np.column_stack([x, np.ones(len(x))])
    weights, information = np.zeros(x.shape[1]), np.eye(x.shape[1])
    predictions = []
    for row, target in zip(x, y, strict=True):
        predictions.append(row @ weights)
        information = forgetting * information + np.outer(row, row)
        weights += np.linalg.solve(information, row) * (target - predictions[-1])
    return np.array(predictions)


def make_learner(width, units, method, rate):
    lstm = rb.layers.LSTM(units, return_sequences=True)
    model = rb.Sequential([keras.Input((None, width)), lstm, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(rate), "mse", gradient=method)
    return rb.OnlineLearner(model, guard=False)  # so that only the method differs


def one_line(table, seed):
    """The forecaster on its defaults and raw counts: each hour's forecast, and its bounds."""
    known = np.pad(features(table)[:, 1:], [(0, 1), (0, 0)], constant_values=np.nan)
    forecaster = rb.OnlineForecaster(horizon=1, seed=seed)
    ahead = forecaster.update(table.cnt, known, interval=True)
    return [pd.Series(x[:, 0, 0]).shift().to_numpy() for x in ahead]


def plot(table, forecasts):
    figure = Figure(figsize=(10, 7), layout="constrained")
    top, bottom = figure.subplots(2)
    hours = pd.to_datetime(table.dteday) + pd.to_timedelta(table.hr, unit="h")
    days = slice(len(table) * 7 // 10, len(table) * 7 // 10 + 96)
    bottom.plot(hours.iloc[days], table.cnt.iloc[days], "k.", label="Rentals")
    for i, (name, forecast) in enumerate(forecasts.items()):
        errors = ((forecast - table.cnt) ** 2).groupby(hours.dt.month).mean() ** 0.5
        top.plot(errors, f"C{i}.-", label=name)
        if name.startswith("RTRL"):
            bottom.plot(hours.iloc[days], forecast[days], f"C{i}", label=name)
    top.set(xlabel="Month of 2012", ylabel="RMSE (rentals an hour)", ylim=(0, None))
    bottom.set(ylabel="Rentals an hour")
    for ax in (top, bottom):
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def main():
    args = common.parser(__doc__).parse_args()
    table = pd.read_csv(fetch("bike_sharing", "hour.csv"))
    x, y = features(table)[None], encode(table.cnt.to_numpy())[None]
    split = (table.yr == 0).sum()

    forecasts = {
        "Previous hour": decode(x[0, split:, 0]),
        "Online linear": decode(linear(x[0], y[0], FORGETTING)[split:]),
    }
    for name, (method, rate) in METHODS.items():
        keras.utils.set_random_seed(args.seed)
        learner = make_learner(x.shape[-1], 4 if args.quick else 16, method, rate)
        learner.learn(x[:, :split], y[:, :split])
        if name == "RTRL":
            forecasts["RTRL, frozen after 2011"] = decode(learner.predict(x[:, split:]))
        # `learn` returns what it predicted before each update, so no target leaks into a score.
        forecasts[name] = decode(learner.learn(x[:, split:], y[:, split:]))

    forecasts["OnlineForecaster"], lower, upper = (x[split:] for x in one_line(table, args.seed))

    scored = table[split:]
    print("RMSE over 2012, in rentals an hour")
    for name, forecast in forecasts.items():
        print(f"{name:<25}{np.mean((forecast - scored.cnt) ** 2) ** 0.5:7.1f}")
    print(f"{'Within its 90% interval':<25}{scored.cnt.between(lower, upper).mean():8.1%}")
    common.save(plot(scored, forecasts), args.output / "bikes.png")


if __name__ == "__main__":
    main()
