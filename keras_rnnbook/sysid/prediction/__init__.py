"""Runs an identified model: it estimates the state from measured history, and predicts from there.

- `layers` has the Keras layers around the cell, for scaling and for corrections.
- `network` joins them to the cell. That of a state-space model also has a Kalman filter.
- `residual` is the model of the network's errors that corrects its forecasts.
- `predictor` applies both to records in the user's units.
"""
