"""Yearly sunspots: forecasts with intervals, from a linear and a nonlinear autoregression."""

import common
import keras
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import sunspots

import keras_rnnbook as rb

LEVEL, AHEAD = 0.9, 22  # two solar cycles

flags = common.parser(__doc__)
args = flags.parse_args()
keras.utils.set_random_seed(args.seed)

spots = sunspots.load_pandas().data.astype({"YEAR": int}).set_index("YEAR")["SUNACTIVITY"]
train, record, test = spots.loc[:1920], spots.loc[:1955], spots.loc[1921:1955]

ar, narx = rb.models.AR(9), rb.models.NARX(input_delays=[], output_delays=9, hidden_units=4)
ar.identify(None, train)
narx.identify(None, train, iterations=20 if args.quick else 100, verbose=False)

print(f"One year ahead, 1921–1955, with {LEVEL:.0%} intervals")
print(f"Previous year: MSE {np.mean((record.shift() - test).dropna() ** 2):.0f}")
figure, panels = plt.subplots(2, sharex=True, sharey=True, figsize=(9, 6))
for axes, (name, model) in zip(panels, {"AR(9)": ar, "NARX": narx}.items(), strict=True):
    errors = (model.predict_ahead(None, record) - test).dropna()
    yearly = model.forecast(None, [spots.loc[: year - 1] for year in test.index], 1, level=LEVEL)
    held = sum(f.lower[year] <= test[year] <= f.upper[year] for year, f in enumerate(yearly, 1921))
    print(f"{name}: MSE {np.mean(errors**2):.0f}, {held} of {len(test)} years within the interval")

    mean, lower, upper = model.forecast(None, train, AHEAD, level=LEVEL)
    axes.plot(spots.loc[1880 : 1920 + AHEAD], color="0.4", label="observed")
    axes.plot(mean, label="forecast from 1920")
    axes.fill_between(mean.index, lower, upper, alpha=0.25, label=f"{LEVEL:.0%} interval")
    axes.set(title=name, ylabel="Sunspot number")
panels[0].legend(loc="upper left", ncols=3)
common.save(figure, args.output / "sunspots.png")
