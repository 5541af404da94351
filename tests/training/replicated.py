"""Trains each case under one strategy, in a process of its own: `replicated.py STRATEGY FILE`."""

import pickle
import sys
import traceback
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from training.support import normal, regressor

import keras_rnnbook as rb

METHODS = {
    "bptt": rb.BPTT(),
    "rtrl": rb.RTRL(update_every=3, block=1),
    "snap1": rb.SnAp1(),
    "bptt_clipped": rb.BPTT(),
    "bptt_scaled": rb.BPTT(),
    "bptt_accumulated": rb.BPTT(),
    "truncated_accumulated": rb.BPTT(truncate=2),
}
# Two processes try one case of each schedule: no windows, one update for all, and one for each.
ACROSS_WORKERS = "bptt", "snap1", "truncated_accumulated"
OPTIONS = {
    "clipped": {"clipnorm": 0.05},
    "scaled": {"clipvalue": 0.02, "weight_decay": 0.1},
    "accumulated": {"global_clipnorm": 0.1, "gradient_accumulation_steps": 3},
}


def train(strategy, name):
    """The replicas hold unequal numbers of targets, and one has no row in the last batch."""
    x, y, weights = normal(5, 7, 2), normal(5, 7, 1), abs(normal(5))
    x[0, 2:] = x[3, :1] = y[1, 2:] = y[:4, 6] = np.nan
    data = tf.data.Dataset.from_tensor_slices((x, y, weights)).batch(4)
    with strategy.scope():
        model = regressor(rb.layers.MaskNaN(), kernel_regularizer="l2", activity_regularizer="l2")
        optimizer = keras.optimizers.SGD(0.1, momentum=0.5, **OPTIONS.get(name.split("_")[-1], {}))
        if name == "bptt_scaled":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        model.compile(optimizer, "mse", metrics=["mae"], gradient=METHODS[name])
    validation = data if name == "bptt" else None
    history = model.fit(data, validation_data=validation, epochs=2, verbose=0).history
    return {"weights": model.get_weights(), "history": history}


if __name__ == "__main__":
    kind, file = sys.argv[1:]
    if kind == "mirrored":
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    else:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    assert strategy.num_replicas_in_sync == 2
    results = {}
    for name in METHODS if kind == "mirrored" else ACROSS_WORKERS:
        try:
            results[name] = train(strategy, name)
        except Exception:
            results[name] = traceback.format_exc()
    Path(file).write_bytes(pickle.dumps(results))
