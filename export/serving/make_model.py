"""Writes the small untrained model that the example requests address.

python make_model.py models/forecaster
"""

import sys

import keras

import keras_rnnbook as rb

model = rb.Sequential(
    [
        keras.Input((None, 2), name="sensors"),
        rb.layers.LSTM(3, return_sequences=True, name="lstm"),
        keras.layers.Dense(1, name="forecast"),
    ]
)
print(rb.export.to_saved_model(model, sys.argv[1], version=1))
