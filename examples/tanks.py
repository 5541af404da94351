"""Cascaded Tanks: simulate a water level from the pump's voltage, with a model chosen for it."""

import common
import datasets
import keras
import numpy as np
import pandas as pd

import keras_rnnbook as rb

WARMUP = 50  # These test outputs may set a model's state, and are not scored.

flags = common.parser(__doc__)
flags.add_argument("--seeds", type=int, default=1, help="how many searches to run (default: 1)")
args = flags.parse_args()

data = pd.read_csv(datasets.fetch("cascaded_tanks", "dataBenchmark.csv"))
u, y, u_test, y_test = (data[name].to_numpy() for name in ("uEst", "yEst", "uVal", "yVal"))


def scored(model):
    return rb.models.diagnose(model, u_test, y_test, warmup=WARMUP)


linear = rb.models.AR(5, input_delays=5)
linear.identify(u, y)
print("Free-run RMSE on the test record")
print(f"Linear ARX: {scored(linear).rmse[0]:.3f} V")

errors = []
for seed in range(args.seed, args.seed + args.seeds):
    keras.utils.set_random_seed(seed)
    model = rb.models.select(u, y, **{"seconds": 40} if args.quick else {})
    errors.append(scored(model).rmse[0])
print(f"Selected: {np.median(errors):.3f} V ({', '.join(f'{error:.3f}' for error in errors)})")

figure = scored(model).plot()
figure.suptitle(f"Cascaded Tanks, test record: {type(model).__name__}, seed {seed}")
common.save(figure, args.output / "tanks.png")
