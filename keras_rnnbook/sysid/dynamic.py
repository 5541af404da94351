"""The methods on records that AR, NARX and state-space models share."""

from functools import cache, partial
from numbers import Real
from statistics import NormalDist

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.data import calendar
from keras_rnnbook.data.intervals import PredictionInterval
from keras_rnnbook.sysid.estimation.tracking import Tracker
from keras_rnnbook.sysid.linearization import Linearization, linearize_network
from keras_rnnbook.sysid.plant import PlantModel
from keras_rnnbook.sysid.prediction.layers import CORRECTION_STEPS
from keras_rnnbook.sysid.prediction.predictor import Predictor
from keras_rnnbook.sysid.preparation import records
from keras_rnnbook.sysid.preparation.records import Point, Prediction, Record, Records
from keras_rnnbook.training import Model

Forecast = PredictionInterval  # Pickles of release 0.2.0 look for the class by this name.


class DynamicModel(PlantModel):
    """A plant's model that predicts on records. A subclass defines `identify` and `_forecast_std`.

    A record is `(time, channels)` or `(time,)`: a list, an array, a series or a data frame. A list
    of arrays holds several recordings, and gives a list of results. Results take the form of `y`.
    """

    @property
    def lags(self) -> int:
        """The fewest steps of measured history that start a run: the longest lag, plus states."""
        return self._network.lags

    def simulate(
        self, u: Records | None, y_initial: Records, steps: int | None = None
    ) -> Prediction:
        """Return the free run, in which the model sees no outputs after the first few.

        Args:
            u: The inputs, `(time, inputs)`, or None for a model without any.
            y_initial: The outputs measured at the start of `u`, `(start, outputs)`, for at least
                `lags` time steps.
            steps: For a model without inputs, the number of time steps in the result.

        Returns:
            The outputs, `(time, outputs)`, of which the first are `y_initial`.

        Raises:
            ValueError: If `y_initial` is too short or longer than `u`, if `u` has a gap, or if the
                columns are not those from which the model was identified.

        Examples:
            >>> u = np.random.default_rng(0).normal(size=50)
            >>> y = np.cumsum(u)
            >>> model = rb.models.AR(1)
            >>> history = model.identify(u, y)
            >>> np.allclose(model.simulate(u, y[:1]), y)
            True
        """
        predictor = self._get_predictor()
        y_records = records.read("y_initial", y_initial, predictor.outputs)
        if u is not None and steps is not None:
            raise ValueError(f"Expected either `u` or `steps`. Received both, with steps={steps}.")
        needs_steps = u is None and not predictor.inputs.width
        length = _checks.integer("steps", steps) if needs_steps else 0
        u_records = records.read_inputs("u", u, predictor.inputs, [length] * len(y_records))
        pairs = zip(u_records, y_records, strict=True)
        results = [_simulate_recording(predictor, *pair) for pair in pairs]
        return results if records.is_several(y_initial) else results[0]

    def predict_ahead(self, u: Records | None, y: Records, steps: int = 1) -> Prediction:
        """Predict each time step `t` of `y` from `y` up to `t - steps` and `u` up to `t`.

        Args:
            u: The inputs, `(time, inputs)`, or None for a model without any.
            y: The measured outputs, `(time, outputs)`.
            steps: How far ahead to predict.

        Returns:
            The predictions, in the shape of `y`. They are NaN where the history is incomplete: at
            the first `lags + steps - 1` time steps, and after a gap.

        Raises:
            ValueError: If a recording is shorter than `lags + steps`, or if the columns are not
                those from which the model was identified.

        Examples:
            >>> model = rb.models.AR(1)
            >>> history = model.identify(None, [1, 2, 4, 8, 16])
            >>> model.predict_ahead(None, [3, 6, 0, 0], steps=2).round(3).tolist()
            [nan, nan, 12.0, 24.0]
        """
        steps = _checks.integer("steps", steps)
        predictor = self._get_predictor()
        results = []
        for u_record, y_record in predictor.read(u, y):
            history = predictor.make_history(u_record.values, y_record.values)
            predictions = predictor.predict_ahead(history, steps)
            results.append(y_record.to_table(predictions, y_record.table.form))
        return results if records.is_several(y) else results[0]

    def forecast(
        self,
        u: Records | None,
        y: Records,
        steps: int,
        u_future: Records | None = None,
        level: float | None = None,
    ) -> Prediction:
        """Predict the time steps that follow the end of `y`.

        A `NARX` or a `StateSpace` corrects its free run by a residual model, which reads the latest
        one-step errors and finds a sensor's offset. Give it 50 time steps of history, or 300 to
        find a small offset. Its intervals come from the errors that `identify` measured, up to
        1,024 steps ahead. They hold on average, for data like the records. Those of an `AR` are
        analytic, and take the coefficients as known. Neither `fit` nor `adapt` updates the residual
        model or the intervals.

        Args:
            u: The past inputs, `(time, inputs)`, or None for a model without any.
            y: The measured outputs, `(time, outputs)`.
            steps: How many time steps to predict.
            u_future: The inputs at those, `(steps, inputs)`, if the model has inputs.
            level: A probability such as 0.95, with which an interval is to hold each value.

        Returns:
            The forecast, `(steps, outputs)`. With `level`, it is the named tuple
            `(mean, lower, upper)` of three such results.

        Raises:
            ValueError: If the history does not end in `lags` complete time steps, if `u_future`
                has a gap or does not follow on from it, or if `level` is given for more steps than
                `identify` could measure.

        Examples:
            >>> model = rb.models.AR(1)
            >>> history = model.identify(None, [1, 2, 4, 8, 16])
            >>> model.forecast(None, [3], steps=2, level=0.95).upper.round(3).tolist()
            [6.0, 12.0]
        """
        predictor = self._get_predictor()
        steps = _checks.integer("steps", steps)
        pairs = predictor.read(u, y)
        futures = records.read_inputs("u_future", u_future, predictor.inputs, [steps] * len(pairs))
        forecast_std = cache(partial(self._forecast_std, steps))
        results: list[Prediction] = []
        for (u_record, y_record), future in zip(pairs, futures, strict=True):
            if len(future.steps) != steps:
                raise ValueError(
                    f"Expected `u_future` to have steps={steps} rows. Received {len(future.steps)}."
                )
            table = y_record.table
            labels = calendar.forecast_labels(table, future.table, predictor.outputs.spacing)
            history = predictor.make_history(u_record.values, y_record.values)
            future_u = predictor.clean_inputs("u_future", future).values
            mean = predictor.free_run(history, future_u, corrected=True)[future.steps]
            if level is None:
                results.append(table.form.make_table(mean, *labels))
                continue
            scaled_margin = normal_quantile(level) * forecast_std(history.steps_since_measurement())
            margin = scaled_margin * predictor.network.y_scaling.scale.numpy()
            arrays = mean, mean - margin, mean + margin
            tables = [table.form.make_table(array, *labels) for array in arrays]
            results.append(PredictionInterval(*tables))
        return results if records.is_several(y) else results[0]

    def state_from(self, u: Records | None, y: Records) -> dict[str, np.ndarray]:
        """Return the state at the end of measured history.

        Assign it to `Stream.state`, or feed it to a streaming export. They then give `forecast`.

        Without Python, run the exported `open_loop()` over the history and hand its state on,
        leaving out any `plant_covariance`. That gives the free run, without the residual model.
        Export it with your records as `samples`, since made-up ones can upset its filter.

        Args:
            u: The past inputs, `(time, inputs)`, or None for a model without any.
            y: The measured outputs, `(time, outputs)`.

        Returns:
            The state tensors by name, each `(recordings, size)`.

        Raises:
            ValueError: If the history does not end in `lags` complete time steps.

        Examples:
            >>> model = rb.models.AR(1)
            >>> history = model.identify(None, [1, 2, 4, 8, 16])
            >>> stream = rb.Stream(model)
            >>> stream.state = model.state_from(None, [3])
            >>> stream(np.zeros((1, 2, 1))).round(3).tolist()
            [[[6.0], [12.0]]]
        """
        predictor = self._get_predictor()
        network = predictor.network
        final_states = []
        corrections = []
        for u_values, y_values in records.values_of(predictor.read(u, y)):
            history = predictor.make_history(u_values, y_values)
            final_states.append(predictor.final_state(history))
            corrections.append(predictor.corrections(history, CORRECTION_STEPS).ravel())
        state = network.to_stream_state(np.concatenate(final_states))
        if network.correction is not None:
            state[f"{network.correction.name}_ahead"] = np.array(corrections, network.dtype)
        return state

    def linearize(self, u: Point | None, y: Point | None = None) -> Linearization:
        """Return the linear model for small deviations from an operating point.

        If `u` leads to no steady state, as with an integrator, it warns: give `y` too. The states
        are the past inputs and then the past outputs, newest first, or a `StateSpace`'s own.

        Args:
            u: One value for each input: a number, a list, or a mapping or row with their names.
                It is None for a model without inputs.
            y: The same for the outputs. The default is the steady state that `u` leads to.

        Returns:
            The matrices `(A, B, C, D)`, in the user's units and in discrete time, as
            `scipy.signal.StateSpace(*result, dt=dt)` and `control.ss(*result, dt)` take them. The
            result also has the point's `u` and `y`, a `step_response` and a `frequency_response`.

        Raises:
            ValueError: If `u` or `y` does not have one finite value for each column.

        Examples:
            >>> u = np.random.default_rng(0).normal(size=50)
            >>> model = rb.models.AR(1)
            >>> history = model.identify(u, np.convolve(u, 0.5 ** np.arange(50))[:50])
            >>> model.linearize(3.0).y.round(3).tolist(), model.linearize(3.0).A.round(3).tolist()
            ([6.0], [[0.5]])
        """
        predictor = self._get_predictor()
        network = predictor.network
        scaled_u = network.u_scaling.to_scaled(records.read_point("u", u, predictor.inputs))
        scaled_y = None
        if y is not None:
            scaled_y = network.y_scaling.to_scaled(records.read_point("y", y, predictor.outputs))
        result = linearize_network(network, scaled_u, scaled_y, predictor.inputs.width)
        if y is None and not result.steady:
            _checks.warn("The model has no steady state at this `u`. Give the outputs `y` too.")
        return result

    def adapt(
        self, u: Records | None, y: Records, *, forgetting: float = 0.99, restart: bool = False
    ) -> dict[str, list[float]]:
        """Follow the plant through new records, by recursive Gauss–Newton on the free run.

        The time steps continue those of the last call, and may come any number at a time. Each
        block of 32 is scored, and moves the weights once the plant has changed.

        It drops spikes and the readings of a stuck sensor. It does not follow a drift under
        constant inputs. A sensor that gets much noisier passes for a change. A loaded model begins
        a new recording. Only a `StateSpace` can follow outputs that are measured now and then.

        Args:
            u: The new inputs, `(time, inputs)`, or None for a model without any.
            y: The new outputs, `(time, outputs)`. Values in either may be NaN.
            forgetting: The share of the past that each time step keeps while the errors are
                unusually large. At other times nothing is forgotten.
            restart: Whether these records begin a new recording. Each of a list does, and so do
                records whose times show a gap.

        Returns:
            Three lists with an entry for each block: its last `row` in these records, the
            `forgetting` in force, and its `loss`, which is the mean squared error in units of the
            outputs' variance.

        Raises:
            ValueError: If `forgetting` is not above 0 and at most 1, if the model is frozen or has
                over 2,000 weights, or if the times do not come after those of the last call.

        Examples:
            >>> u = np.random.default_rng(0).normal(size=1000)
            >>> model = rb.models.AR([], input_delays=0)
            >>> history = model.identify(u, 2 * u)
            >>> history = model.adapt(u, 3 * u)
            >>> model.input_coefficients.round(2).tolist()
            [[[2.99]]]
        """
        predictor = self._get_predictor()
        if not isinstance(forgetting, Real) or not 0 < float(forgetting) <= 1:
            raise ValueError(
                f"Expected `forgetting` above 0 and at most 1. Received: {forgetting!r}"
            )
        self._check_trainable()
        pairs = predictor.read(u, y)
        tracker = self._plant_tracker.value or Tracker(predictor.network, self._information.value)
        self._plant_tracker.value = tracker
        last_u, last_y = pairs[-1]
        times = last_y.table.times or last_u.table.times
        restart = restart or records.is_several(y)
        restart = tracker.accept_times(times, predictor.outputs.spacing, restart)
        return tracker.track(records.values_of(pairs), forgetting, restart)

    def open_loop(self) -> Model:
        """Return a second model on the same weights and state names, which reads measured outputs.

        Returns:
            A model that maps `[u, y]`, each `(batch, time, channels)`, to the prediction of each
            `y_t` from the time steps before it. It does not use the residual model.

        Raises:
            ValueError: If this model has not been identified.

        Examples:
            >>> model = rb.models.AR(1)
            >>> history = model.identify(None, [1, 2, 4, 8, 16])
            >>> model.open_loop()([np.zeros((2, 5, 1)), np.ones((2, 5, 1))]).shape
            TensorShape([2, 5, 1])
        """
        return self._network.make_model(f"{self.name}_open_loop", closed_loop=False)

    def _forecast_std(self, steps: int, unmeasured_steps: int) -> np.ndarray:
        """Return the standard deviation of a forecast's error in scaled units, `(steps, outputs)`.

        The history ends in `unmeasured_steps` without outputs, which the model has had to predict.
        """
        raise NotImplementedError


def get_predictor(model: DynamicModel) -> Predictor:
    """Return an identified model's predictor, which is no part of its public interface."""
    return model._get_predictor()  # noqa: SLF001


def normal_quantile(level: object) -> float:
    """Return how many standard deviations either side hold this share of a normal distribution."""
    return NormalDist().inv_cdf((1 + _checks.fraction("level", level)) / 2)


def _simulate_recording(predictor: Predictor, u_record: Record, y_initial: Record) -> Prediction:
    """Return the result of `simulate` for one recording."""
    given_rows = len(y_initial.steps)
    if given_rows > len(u_record.steps):
        raise ValueError(
            f"Expected `y_initial` to cover the first of the {len(u_record.steps)} rows to "
            f"simulate. Received {given_rows} rows. To go on after a record, use `forecast`."
        )
    if u_record.labels is not None:
        calendar.check_same_index(
            "`y_initial` and the start of `u`", y_initial.labels, u_record.labels[:given_rows]
        )
    y_initial = Record.from_table(y_initial.table, u_record.steps[:given_rows])
    past_y = predictor.clean_outputs("y_initial", y_initial).values
    past_u, future_u = np.split(predictor.clean_inputs("u", u_record).values, [len(past_y)])
    future_y = predictor.free_run(predictor.make_history(past_u, past_y), future_u)
    return u_record.to_table(np.concatenate([past_y, future_y]), y_initial.table.form)
