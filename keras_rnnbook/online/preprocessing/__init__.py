"""Guards and standardises a feed's readings, one time step after another, as a pure function.

`guard` leaves out error codes and outliers, and `scaler` keeps a running mean and deviation.
`preprocessor` chains the two over a chunk. A learner traces that as a part of its step, and the
forecaster calls it on arrays through `array_preprocessor`. Everything is computed in float64.
"""
