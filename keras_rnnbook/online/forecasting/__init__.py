"""The parts of `OnlineForecaster`.

A call to `update` runs on a copy of the `ForecastSession` in `session.py`, which takes the rows
through these stages:

1. Reading. `tables.py` checks the rows and the known inputs, and `clock.py` places each row on a
   time step by its time.
2. `Ensemble.make_examples`, in `ensemble.py`, guards the readings, prepares the known inputs with
   `known_inputs.py`, and advances `linear_part.py` one time step at a time. That blends:

   - `regression.py`, a Bayesian regression on the `regressors.py` that it reads from `history.py`,
     with the seasons that `seasons.py` finds;
   - `autoregression.py`, two ridge regressions on many lags;
   - the seasonal profile and the last value.

3. `network.py` trains a recurrent network to correct the last value and the linear part. Its
   targets are standardised by `robust_scale.py`.
4. `Ensemble.make_forecasts` combines the linear part with both corrections by `blend.py`. It scores
   the result beside the forecasts of `naive.py`, and makes the intervals, which `outage.py` widens
   for a channel without readings.

`migration.py` reads the files of release 0.2.

A *row* is a row of the user's table. A forecast is made at its *origin*, for a *target* that is a
*lead* of 1 to `horizon` time steps later. The *level* is the latest reading, or what fills its gap.

The copy of the session shares its arrays with the committed one, which must survive a call that
fails. So a component replaces an array instead of changing it, and holds no component that another
one holds too. Only `History` and `DelayBuffer` write in place, where the original does not read.
"""
