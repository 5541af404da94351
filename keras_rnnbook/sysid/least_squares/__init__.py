"""Nonlinear least squares on the outputs of recurrent models.

- `solver` is the Levenberg–Marquardt iteration. It works on any `Problem`.
- `causal_model` is that problem for any causal Keras model.
- `runs` is a faster one for the free runs of a NARX or state-space cell.
- `loop` runs such a cell over time with one compiled program.
"""
