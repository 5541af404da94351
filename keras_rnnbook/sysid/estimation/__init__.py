"""Finds the weights of a model whose sizes are given.

- `fitting` has `Fit`, the base class of the procedures behind `identify`.
- `narx_fit` and `state_space_fit` are those procedures.
- `subspace` gives a state-space fit its starting point, `priors` its prior, and `filter_tuning`
  the noise covariances of its Kalman filter.
- `structured`, `friction` and `magnitude` start a state-space fit from a physical structure.
- `residual_fit` fits the residual model, and measures the errors of forecasts.
- `tracking` updates the weights as the plant changes, for `adapt`.
"""
