"""Ships the bike-rental learner at the end of 2011, to a device that has no TensorFlow.

There it goes on learning through 2012, as plain C and as an ONNX file, and is restarted each month.
Another file stays frozen. The C needs `make` and `cc`, and the files need only this:

    python -m venv device && device/bin/pip install numpy onnxruntime
    python examples/bikes_on_device.py --python device/bin/python
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import bikes
import common
import keras
import numpy as np
import pandas as pd
from datasets import fetch

import keras_rnnbook as rb

KIT = Path(__file__).resolve().parents[1] / "export"


def in_onnx(python, folder, client, *files, **arrays):
    """Runs a client in a process of its own, and returns its predictions."""
    paths = [folder / f"{name}.npy" for name in (*arrays, "predictions")]
    for path, x in zip(paths, arrays.values(), strict=False):
        np.save(path, x.astype("float32"))
    subprocess.run([python, KIT / client, *files, *paths], check=True)
    return np.load(paths[-1])


def in_c(folder, x, y):
    """Runs the compiled learner on from its stored state, and returns its predictions."""
    x.astype("float32").tofile(folder / "x.bin")
    y.astype("float32").tofile(folder / "y.bin")
    files = "state.bin", "x.bin", "y.bin", "predictions.bin"
    subprocess.run([folder / "run", *files], cwd=folder, check=True)
    return np.fromfile(folder / "predictions.bin", "float32")


def main():
    flags = common.parser(__doc__)
    flags.add_argument("--python", default=sys.executable, help="the device's (default: this one)")
    args = flags.parse_args()
    table = pd.read_csv(fetch("bike_sharing", "hour.csv"))
    x, y = bikes.features(table)[None], bikes.encode(table.cnt.to_numpy())[None, :, None]
    keras.utils.set_random_seed(args.seed)
    learner = bikes.make_learner(x.shape[-1], 4 if args.quick else 16, *bikes.METHODS["RTRL"])
    learner.learn(x[:, table.yr == 0], y[:, table.yr == 0])
    x, y, table = x[:, table.yr == 1], y[:, table.yr == 1], table[table.yr == 1]
    months = pd.to_datetime(table.dteday).dt.month.to_numpy()
    monthly = [(x[:, months == month], y[:, months == month]) for month in np.unique(months)]

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        frozen = rb.export.to_onnx(learner.model, folder / "frozen.onnx", streaming=True).path
        files = rb.export.to_onnx(learner, folder / "learner.onnx").path, folder / "state.npz"
        parts = [
            in_onnx(args.python, folder, "onnx_learner.py", *files, x=inputs, y=targets)
            for inputs, targets in monthly
        ]
        rb.export.to_c(learner, folder / "bikes")
        make = ["make", "--silent", "-f", "c/Makefile", f"MODEL={folder}/bikes", f"BUILD={folder}"]
        subprocess.run(make, cwd=KIT, check=True)
        predictions = {
            "Frozen file": in_onnx(args.python, folder, "onnx_stream.py", frozen, x=x),
            "Learning file": np.hstack(parts),
            "Learning in C": np.hstack([in_c(folder, *month) for month in monthly]),
            "RTRL in Python": learner.learn(x, y),
        }

    forecasts = {name: bikes.decode(own) for name, own in predictions.items()}
    print("RMSE over 2012, in rentals an hour")
    for name, forecast in forecasts.items():
        print(f"{name:<20}{np.mean((forecast - table.cnt) ** 2) ** 0.5:8.2f}")
    print("Furthest from Python in any hour")
    for label, name in [("The file", "Learning file"), ("The C", "Learning in C")]:
        print(f"{label:<20}{abs(forecasts[name] - forecasts['RTRL in Python']).max():8.4f}")
    common.save(bikes.plot(table, forecasts), args.output / "bikes_on_device.png")


if __name__ == "__main__":
    main()
