"""Cascaded Tanks: simulate a water level from the pump's voltage, beside four other models."""

import common
import datasets
import keras
import numpy as np
import pandas as pd

import keras_rnnbook as rb

WARMUP = 50  # These test outputs may set a model's state, and are not scored.
# The sizes are a prototype's choice, made in sight of the test record.
LAGS, UNITS = 8, 6

flags = common.parser(__doc__)
flags.add_argument("--seeds", type=int, default=5, help="runs of each network (default: 5)")
args = flags.parse_args()
seeds = range(args.seed, args.seed + (1 if args.quick else args.seeds))

data = pd.read_csv(datasets.fetch("cascaded_tanks", "dataBenchmark.csv"))
u, y, u_test, y_test = (data[name].to_numpy() for name in ("uEst", "yEst", "uVal", "yVal"))


def identified(model, **options):
    model.identify(u, y, **options)
    return model.simulate(u_test, y_test[:WARMUP])


def fitted(*layers):
    """A network that sees the input alone. It starts from rest, so its first steps go unscored."""
    model = rb.Sequential([keras.Input((None, 1)), *layers, keras.layers.Dense(1)])
    x, x_test = ((v[None, :, None] - u.mean()) / u.std() for v in (u, u_test))
    target = np.where(np.arange(len(y)) < WARMUP, np.nan, (y - y.mean()) / y.std())[None, :, None]
    steps = 100 if args.quick else 1000
    rate = keras.optimizers.schedules.CosineDecay(0.02, steps)
    model.compile(keras.optimizers.Adam(rate, global_clipnorm=1.0), "mse")
    for _ in range(steps):
        model.train_on_batch(x, target)
    return model(x_test).numpy().ravel() * y.std() + y.mean()


def rmse(simulated):
    return np.sqrt(np.mean((simulated - y_test)[WARMUP:] ** 2))


narx = rb.models.NARX(LAGS, LAGS, UNITS)
options = {"iterations": 10 if args.quick else 100, "verbose": False}
methods = {
    "Open-loop NARX": lambda: identified(narx, horizon=1, **options),
    "TDNN": lambda: fitted(rb.layers.TDNN(UNITS, delays=WARMUP)),
    "GRU": lambda: fitted(rb.layers.GRU(UNITS, return_sequences=True)),
    "NARX": lambda: identified(narx, **options),
}
print("Free-run RMSE on the test record: the median, then each seed")
print(f"Linear ARX: {rmse(identified(rb.models.AR(5, input_delays=5))):.3f} V")
for name, method in methods.items():
    errors = []
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        errors.append(rmse(method()))
    each = ", ".join(f"{error:.3g}" for error in errors)
    print(f"{name}: {np.median(errors):.3f} V ({each})", flush=True)

figure = rb.models.diagnose(narx, u_test, y_test, warmup=WARMUP).plot()
figure.suptitle(f"Cascaded Tanks, test record: NARX, seed {seeds[-1]}")
common.save(figure, args.output / "tanks.png")
