"""Turns what users pass into clean arrays.

- `records` reads lists, arrays and data frames, and cuts them into parts at their gaps.
- `cleaning` replaces error codes and outliers by NaN.
- `signals` has the array operations on `(time, channels)` that the other subpackages share.
"""
