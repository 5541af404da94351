"""Scores the forecaster on its defaults beside simple baselines and beside its linear part alone.

Seeds below 20 chose the settings, so judge by others.

One default was chosen with the taxi rides' score in view: that the blend favours the linear part at
first.
"""

import argparse
import warnings
from pathlib import Path
from unittest import mock

import harness
import numpy as np
import pandas as pd
import simulated_feeds
from simulated_feeds import Feed

import keras_rnnbook as rb
from keras_rnnbook.online.forecasting.ensemble import Ensemble


def least_squares(feed, y, forgetting):
    """Recursive, on six lags, the last seasons' values and the known inputs."""
    ahead, y = feed.horizon, pd.Series(y).ffill().bfill().to_numpy()
    steps = np.arange(len(y))
    columns = [y[(steps - lag).clip(0)] for lag in range(6)]
    for season in feed.seasons:
        back = season * -(-ahead // season)
        columns += [y[(steps + ahead - back).clip(0)], y[(steps - back).clip(0)]]
    if feed.known is not None:
        columns += [u[steps + lead] for u in feed.known.T for lead in range(ahead + 1)]
    x = np.column_stack(columns)
    x = np.c_[(x - x[: feed.start].mean(0)) / x[: feed.start].std(0), np.ones(len(y))]
    gram, moments, forecasts = 1e-3 * np.eye(x.shape[1]), np.zeros(x.shape[1]), np.zeros(len(y))
    for t in range(ahead + max((s for s in feed.seasons if s < feed.start), default=0), len(y)):
        gram = forgetting * gram + np.outer(x[t - ahead], x[t - ahead])
        moments = forgetting * moments + x[t - ahead] * y[t]
        forecasts[t] = x[t] @ np.linalg.solve(gram, moments)
    return forecasts


def baselines(feed, y):
    last = pd.Series(y).ffill()
    yield last.to_numpy()
    for season in feed.seasons:
        yield last.shift(-feed.horizon % season).to_numpy()
    yield from (least_squares(feed, y, forgetting) for forgetting in (1, 0.999))


def scores(feed, y=None):
    """The RMSE of the best baseline, the linear part and the whole; its coverage and seasons."""
    y, linear, finish = feed.rows[:, 0] if y is None else y, [], Ensemble.make_forecasts

    def noted(ensemble, examples, outputs):
        linear.append(np.maximum(examples.linear, examples.floor[:, None]))
        return finish(ensemble, examples, outputs)

    def made(forecasts):
        return forecasts[feed.start - feed.horizon : -feed.horizon]

    def rmse(forecasts):
        return float(np.sqrt(np.nanmean((made(forecasts) - y[feed.start :]) ** 2)))

    forecaster = rb.OnlineForecaster(feed.horizon)
    with (
        mock.patch.object(Ensemble, "make_forecasts", noted),
        warnings.catch_warnings(action="ignore"),
    ):
        found = forecaster.update(pd.DataFrame(feed.rows, feed.times), feed.known, interval=True)
    forecast, lower, upper = (x[:, -1, 0] for x in found)
    within = ((made(lower) <= y[feed.start :]) & (y[feed.start :] <= made(upper)))[
        ~np.isnan(y[feed.start :])
    ]
    best = min(map(rmse, baselines(feed, y)))
    return (
        best,
        rmse(np.concatenate(linear)[:, -1, 0]),
        rmse(forecast),
        within.mean(),
        forecaster.seasons,
    )


def real_feeds(folder):
    """The five tables of docs/results.md, each with its first channel's true values."""

    def dated(name, rows, *protocol):
        table = pd.read_csv(folder / name, index_col=0, nrows=rows)
        return Feed(table.to_numpy(float), *protocol, times=table.index)

    exchanger = pd.read_csv(folder / "exchanger.csv", nrows=3006)
    air = pd.read_csv(folder / "AirQualityUCI.csv", nrows=3000)
    gases = air[["CO(GT)", "NO2(GT)", "T", "RH"]].to_numpy()
    feeds = {
        "Taxi rides": dated("nyc_taxi.csv", 4000, 48, 1000, (48, 336)),
        "Server load": dated("ec2_cpu_utilization_24ae8d.csv", 4000, 12, 500, (288,)),
        "Airline passengers": dated("monthly-airline-passengers.csv", None, 1, 48, (12,)),
        "Heat exchanger": Feed(
            exchanger[["th"]][:3000].to_numpy(), 6, 500, (), exchanger[["q"]].to_numpy()
        ),
        "Air quality": Feed(gases, 1, 500, (24, 168), times=pd.Index(air.Date + " " + air.Time)),
    }
    return {
        name: (feed, np.where(feed.rows[:, 0] == -200, np.nan, feed.rows[:, 0]))
        for name, feed in feeds.items()
    }


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--seeds", type=int, nargs="+", default=[20, 21, 22])
    flags.add_argument("--real", type=Path, help="a folder with the real feeds, to score those")
    seeds, folder = (args := flags.parse_args()).seeds, args.real
    if folder:
        harness.header("Feed", "Best baseline", "Linear part", "Forecaster", "Coverage", "Seasons")
        for name, feed in real_feeds(folder).items():
            harness.row(name, *scores(*feed))
        return
    for group in simulated_feeds.ORDINARY, simulated_feeds.NONLINEAR:
        harness.header(
            "Feed",
            "Over the best baseline",
            "Worst seed",
            "Over the linear part",
            "Coverage",
            "Seasons",
        )
        ratios = []
        for make in group:
            *found, seasons = zip(
                *(scores(make(np.random.default_rng(seed))) for seed in seeds), strict=True
            )
            best, linear, whole, within = np.array(found)
            ratios.append([harness.geometric_mean(whole / x) for x in (best, linear)])
            worst = float(max(whole / best))
            harness.row(
                make.__name__, ratios[-1][0], worst, ratios[-1][1], within.mean(), seasons[0]
            )
        over_best, over_linear = map(harness.geometric_mean, np.transpose(ratios))
        harness.row("Geometric mean", over_best, "", over_linear, "", "")


if __name__ == "__main__":
    main()
