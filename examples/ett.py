"""Forecasts seven channels of an electricity transformer, hours ahead, in one pass on defaults.

The data is ETTh2 (Zhou et al. 2021). A forecast uses no row after its origin, in its inputs, its
scaling or its weights.

Forecasts of rows 3,600 to 14,400 are scored, in units of each channel's deviation over the first
2,880. Two of the forecaster's defaults were chosen with this score in view: how soon the guard
follows a jump, and that the blend discounts large errors.
"""

import time

import common
import numpy as np
import pandas as pd
from datasets import fetch
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

import keras_rnnbook as rb

ROWS = 14_400  # Their first fifth gives the error's units, and their first quarter is not scored.
LAGS, REFIT, PENALTY = 96, 24, 100.0


def outcomes(x, horizon):
    """What each forecast was for, `(time, horizon, channels)`; NaN past the end."""
    padded = np.pad(x[1:], [(0, horizon), (0, 0)], constant_values=np.nan)
    return sliding_window_view(padded, horizon, axis=0).swapaxes(1, 2)


def ridge(x, horizon):
    """The baseline: one regression for all channels, on their lags less the latest value."""
    lags = sliding_window_view(np.pad(x, [(LAGS - 1, 0), (0, 0)], "edge"), LAGS, axis=0)
    lags, changes = lags - x[..., None], (outcomes(x, horizon) - x[:, None]).swapaxes(1, 2)
    gram, moments = PENALTY * np.eye(LAGS), np.zeros((LAGS, horizon))
    forecasts = np.empty(changes.shape)
    for t in range(0, len(x), REFIT):
        arrived = slice(max(t - horizon - REFIT, 0), max(t - horizon, 0))
        gram += np.tensordot(lags[arrived], lags[arrived], ([0, 1], [0, 1]))
        moments += np.tensordot(lags[arrived], changes[arrived], ([0, 1], [0, 1]))
        forecasts[t : t + REFIT] = lags[t : t + REFIT] @ np.linalg.solve(gram, moments)
    return forecasts.swapaxes(1, 2) + x[:, None]


def plot(table, ahead):
    """A week of forecasts that are made once a horizon, with their intervals."""
    figure, horizon = Figure(figsize=(10, 6), layout="constrained"), ahead.prediction.shape[1]
    origins = np.arange(len(table) * 3 // 4, len(table) - horizon, horizon)[
        : max(168 // horizon, 1)
    ]
    hours = table.index[origins[0] + 1 : origins[-1] + 1 + horizon]
    for ax, channel in zip(figure.subplots(2, sharex=True), (0, -1), strict=True):
        forecast, lower, upper = (x[origins, :, channel].ravel() for x in ahead)
        ax.fill_between(hours, lower, upper, alpha=0.25, label="90% interval")
        ax.plot(hours, forecast, label=f"Forecast, up to {horizon} h ahead")
        ax.plot(table.loc[hours].iloc[:, channel], "k.", markersize=3, label="Measured")
        ax.set(ylabel=table.columns[channel])
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def main():
    flags = common.parser(__doc__)
    flags.add_argument("--horizon", type=int, default=24, help="in hours (default: 24)")
    args = flags.parse_args()
    rows = ROWS // 8 if args.quick else ROWS
    table = pd.read_csv(fetch("ett", "ETTh2.csv"), index_col="date", parse_dates=True, nrows=rows)

    start = time.perf_counter()
    forecaster = rb.OnlineForecaster(args.horizon, seed=args.seed)
    ahead = forecaster.update(table, interval=True)
    seconds = time.perf_counter() - start

    x = table.to_numpy()
    unit, truth = x[: rows // 5].std(axis=0), outcomes(x, args.horizon)
    scored = slice(rows // 4 - 1, rows - args.horizon)  # the origins
    forecasts = {
        "Last value": x[:, None],
        "Online ridge": ridge(x / unit, args.horizon) * unit,
        "OnlineForecaster": ahead.prediction,
    }
    print(f"MSE in standard deviations, up to {args.horizon} h ahead")
    for name, forecast in forecasts.items():
        print(f"{name:<25}{np.mean(((forecast - truth) / unit)[scored] ** 2):7.3f}")
    within = (ahead.lower <= truth) & (truth <= ahead.upper)
    print(f"{'Within its 90% interval':<25}{within[scored].mean():8.1%}")
    print(f"Its pass took {seconds:.0f} s")
    common.save(plot(table, ahead), args.output / "ett.png")


if __name__ == "__main__":
    main()
