"""The methods on records that AR, NARX and state-space models share."""

from functools import cache, partial
from numbers import Real
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook._types import ArrayLike
from keras_rnnbook.data import calendar
from keras_rnnbook.sysid import linearization
from keras_rnnbook.sysid.estimation.tracking import Tracker
from keras_rnnbook.sysid.linearization import Linearization
from keras_rnnbook.sysid.plant import PlantModel
from keras_rnnbook.sysid.prediction.correction import LEADS
from keras_rnnbook.sysid.prediction.predictor import Predictor
from keras_rnnbook.sysid.preparation import records
from keras_rnnbook.sysid.preparation.records import Record, Records
from keras_rnnbook.training import Model


class Forecast(NamedTuple):
    """`(mean, lower, upper)`, each in the form of `y`."""

    mean: Records
    lower: Records
    upper: Records


class DynamicModel(PlantModel):
    """A subclass defines `identify` and `_spread`.

    A record is `(time, channels)` or `(time,)`: a list, an array, a series or a data frame. A list
    of arrays holds several recordings, and gives a list of results. Results take the form of `y`.
    """

    @property
    def lags(self) -> int:
        """The fewest rows of measured history that start it: the longest lag, plus any states."""
        return self._network.lags

    def simulate(self, u: Records | None, y_initial: Records, steps: int | None = None) -> Any:
        """The free run: one row for each row of `u`, of which the first are `y_initial`.

        Args:
            y_initial: The outputs measured at the start of `u`, at least `lags` rows.
            steps: For a model without inputs, the number of rows in the result.

        >>> u = np.random.default_rng(0).normal(size=50)
        >>> y = np.cumsum(u)
        >>> model = rb.models.AR(1)
        >>> history = model.identify(u, y)
        >>> np.allclose(model.simulate(u, y[:1]), y)
        True
        """
        _, inputs, outputs, _ = predictor = self._identified()
        starts = records.read("y_initial", y_initial, outputs)
        if u is not None and steps is not None:
            raise ValueError(f"Expected either `u` or `steps`. Received both, with steps={steps}.")
        size = 0 if inputs.width or u is not None else _checks.integer("steps", steps)
        drives = records.read_inputs("u", u, inputs, [size] * len(starts))
        results = []
        for drive, start in zip(drives, starts, strict=True):
            given = len(start.steps)
            if given > len(drive.steps):
                raise ValueError(
                    f"Expected `y_initial` to cover the first of the {len(drive.steps)} rows to "
                    f"simulate. Received {given} rows. To go on after a record, use `forecast`."
                )
            if drive.labels is not None:
                calendar.check_same(
                    "`y_initial` and the start of `u`", start.labels, drive.labels[:given]
                )
            start = predictor.clean_outputs(
                "y_initial", Record.of(start.table, drive.steps[:given])
            )
            past, future = np.split(predictor.clean_inputs("u", drive).values, [len(start.values)])
            run = predictor.free_run(past, predictor.without_faults(past, start.values), future)
            run = np.concatenate([start.values, run])
            results.append(drive.at_rows(run, start.table.form))
        return results if records.is_several(y_initial) else results[0]

    def predict_ahead(self, u: Records | None, y: Records, steps: int = 1) -> Any:
        """Predicts each row `t` of `y` from `y` up to `t - steps` and `u` up to `t`.

        A row is NaN if that history is incomplete: the first `lags + steps - 1`, and after a gap.

        >>> model = rb.models.AR(1)
        >>> history = model.identify(None, [1, 2, 4, 8, 16])
        >>> model.predict_ahead(None, [3, 6, 0, 0], steps=2).round(3).tolist()
        [nan, nan, 12.0, 24.0]
        """
        steps, predictor = _checks.integer("steps", steps), self._identified()
        results = [
            b.at_rows(predictor.ahead(a.values, b.values, steps), b.table.form)
            for a, b in predictor.histories(u, y)
        ]
        return results if records.is_several(y) else results[0]

    def forecast(
        self,
        u: Records | None,
        y: Records,
        steps: int,
        u_future: Records | None = None,
        level: float | None = None,
    ) -> Any:
        """The `steps` rows that follow the end of `y`.

        Args:
            u_future: The inputs for those rows, if the model has inputs.
            level: A probability such as 0.95. The result is then the named tuple
                `(mean, lower, upper)`, whose bounds hold each value with that probability.

        >>> model = rb.models.AR(1)
        >>> history = model.identify(None, [1, 2, 4, 8, 16])
        >>> model.forecast(None, [3], steps=2, level=0.95).upper.round(3).tolist()
        [6.0, 12.0]
        """
        network, inputs, outputs, _ = predictor = self._identified()
        steps, pairs = _checks.integer("steps", steps), predictor.histories(u, y)
        futures = records.read_inputs("u_future", u_future, inputs, [steps] * len(pairs))
        spread = cache(partial(self._spread, steps))
        results = []
        for (drive, past), future in zip(pairs, futures, strict=True):
            if len(future.steps) != steps:
                raise ValueError(
                    f"Expected `u_future` to have steps={steps} rows. Received {len(future.steps)}."
                )
            labels = calendar.labels_of_forecast(past.table, future.table, outputs.spacing)
            coming = predictor.clean_inputs("u_future", future).values
            mean = predictor.free_run(drive.values, past.values, coming, corrected=True)[
                future.steps
            ]
            if level is None:
                results.append(past.table.form.table(mean, *labels))
            else:
                age = np.logical_and.accumulate(np.isnan(past.values[::-1]).all(axis=1)).sum()
                margin = quantile(level) * spread(int(age)) * network.y.scale.numpy()
                bounds = mean, mean - margin, mean + margin
                results.append(Forecast(*(past.table.form.table(x, *labels) for x in bounds)))
        return results if records.is_several(y) else results[0]

    def state_from(self, u: Records | None, y: Records) -> dict[str, np.ndarray]:
        """The state at the end of measured history, `{name: (recordings, size)}`.

        Assign it to `Stream.state`, or feed it to a streaming export. They then give `forecast`.

        >>> model = rb.models.AR(1)
        >>> history = model.identify(None, [1, 2, 4, 8, 16])
        >>> stream = rb.Stream(model)
        >>> stream.state = model.state_from(None, [3])
        >>> stream(np.zeros((1, 2, 1))).round(3).tolist()
        [[[6.0], [12.0]]]
        """
        predictor = self._identified()
        network = predictor.network
        pairs = [(a.values, b.values) for a, b in predictor.histories(u, y)]
        state = network.named(np.concatenate([predictor.state(*pair) for pair in pairs]))
        if network.correction is not None:
            ahead = [predictor.correction(*pair, LEADS).ravel() for pair in pairs]
            state[f"{network.correction.name}_ahead"] = np.array(ahead, network.dtype)
        return state

    def linearize(self, u: ArrayLike | None, y: ArrayLike | None = None) -> Linearization:
        """The matrices `(A, B, C, D)` for small deviations from an operating point.

        They are in the user's units and in discrete time, as `scipy.signal.StateSpace(*result,
        dt=dt)` and `control.ss(*result, dt)` take them. The result also has the point's `u` and
        `y`, a `step_response` and a `frequency_response`.

        Args:
            u: One value for each input: a number, a list, or a mapping or row with their names.
            y: The same for the outputs. The default is the steady state that `u` leads to.

        >>> u = np.random.default_rng(0).normal(size=50)
        >>> model = rb.models.AR(1)
        >>> history = model.identify(u, np.convolve(u, 0.5 ** np.arange(50))[:50])
        >>> model.linearize(3.0).y.round(3).tolist(), model.linearize(3.0).A.round(3).tolist()
        ([6.0], [[0.5]])
        """
        network, inputs, outputs, _ = self._identified()
        point = network.u.exactly(records.point("u", u, inputs))
        level = None if y is None else network.y.exactly(records.point("y", y, outputs))
        result = linearization.linearize(network, point, level, inputs.width)
        if y is None and not result.steady:
            _checks.warn("The model has no steady state at this `u`. Give the outputs `y` too.")
        return result

    def adapt(
        self, u: Records | None, y: Records, *, forgetting: float = 0.99, restart: bool = False
    ) -> dict[str, list[float]]:
        """Follows the plant through new records, by recursive Gauss–Newton on the free run.

        The rows continue those of the last call, and may come any number at a time. Each block of
        32 is scored, and moves the weights once the plant has changed. Values may be NaN.

        Args:
            forgetting: What each row keeps of the past while the errors are unusually large.
                At other times nothing is forgotten.
            restart: Whether these rows begin a new recording. Each of a list does, and so do
                rows whose times show a gap.

        Returns:
            For each block, its last `row` in these records, the `forgetting` in force, and its
            `loss`, which is the mean squared error in units of the outputs' variance.

        >>> u = np.random.default_rng(0).normal(size=1000)
        >>> model = rb.models.AR([], input_delays=0)
        >>> history = model.identify(u, 2 * u)
        >>> history = model.adapt(u, 3 * u)
        >>> model.input_coefficients.round(2).tolist()
        [[[2.99]]]
        """
        predictor = self._identified()
        if not isinstance(forgetting, Real) or not 0 < float(forgetting) <= 1:
            raise ValueError(
                f"Expected `forgetting` above 0 and at most 1. Received: {forgetting!r}"
            )
        self._check_trainable()
        pairs = predictor.read(u, y)
        tracker = self._follower.value or Tracker(predictor.network, self._information.value)
        self._follower.value, (inputs, outputs) = tracker, pairs[-1]
        times = outputs.table.times or inputs.table.times
        apart = tracker.breaks(times, predictor.outputs.spacing, restart or records.is_several(y))
        return tracker.follow([(a.values, b.values) for a, b in pairs], forgetting, apart)

    def open_loop(self) -> Model:
        """A second model on the same weights and state names, which reads measured outputs.

        It maps `[u, y]`, each `(batch, time, channels)`, to the prediction of each `y_t` from
        the steps before it. That is the network's own, without the residual model.

        >>> model = rb.models.AR(1)
        >>> history = model.identify(None, [1, 2, 4, 8, 16])
        >>> model.open_loop()([np.zeros((2, 5, 1)), np.ones((2, 5, 1))]).shape
        TensorShape([2, 5, 1])
        """
        return self._network.model(f"{self.name}_open_loop", closed=False)

    def _spread(self, steps: int, age: int) -> np.ndarray:
        """The standard deviation of a forecast's error in scaled units, `(steps, outputs)`.

        `age` rows have passed since an output was measured, which the model has bridged.
        """
        raise NotImplementedError


def predictor_of(model: DynamicModel) -> Predictor:
    return model._identified()  # noqa: SLF001 (Not a method, so that it stays out of users' way.)


def quantile(level: object) -> float:
    """How many standard deviations either side hold a share `level` of a normal distribution."""
    return NormalDist().inv_cdf((1 + _checks.fraction("level", level)) / 2)
