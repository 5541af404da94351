"""Wiener–Hammerstein: simulate a circuit of two filters with a diode between them."""

import time

import common
import datasets
import h5py
import keras
import numpy as np

import keras_rnnbook as rb

WARMUP = 50  # These test outputs may set a model's state, and are not scored.

args = common.parser(__doc__).parse_args()
signals = []
for part in "train", "valid", "test":
    path = datasets.fetch("wiener_hammerstein", f"WienerHammerstein_{part}.hdf5", f"{part}/")
    with h5py.File(path) as file:
        signals.append([file["u"][:], 1000 * file["y"][:]])  # in mV
u, y = np.concatenate(signals, axis=1)
# The benchmark's own split. Before and after it the circuit is at rest.
train, test = slice(5_200, 8_200 if args.quick else 105_200), slice(105_200, 184_000)

print("Free-run RMSE on the test record")
for name, hidden_units in ("Linear", ()), ("State space", (10,)):
    keras.utils.set_random_seed(args.seed)
    model, start = rb.models.StateSpace(6, hidden_units), time.perf_counter()
    model.identify(u[train], y[train], iterations=20 if args.quick else 100, verbose=False)
    seconds = time.perf_counter() - start
    report = rb.models.diagnose(model, u[test], y[test], warmup=WARMUP)
    print(f"{name}: {report.rmse[0]:.3f} mV, identified in {seconds:.0f} s", flush=True)

figure = report.plot_responses()
figure.suptitle("Wiener–Hammerstein: the state-space model near its mean input")
common.save(figure, args.output / "wiener_hammerstein.png")
