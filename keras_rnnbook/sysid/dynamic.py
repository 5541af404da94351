"""What the plant models share: a Keras model that is built from records, and predicts on them."""

from collections.abc import Sequence
from functools import cache, partial
from numbers import Real
from statistics import NormalDist
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, _indexes
from keras_rnnbook._types import ArrayLike, Config, Mask, Shape
from keras_rnnbook.cells import NARXCell
from keras_rnnbook.layers.named import NARX
from keras_rnnbook.sysid import linearization, records, tracking
from keras_rnnbook.sysid.linearization import Linearization
from keras_rnnbook.sysid.marquardt import MAX_WEIGHTS
from keras_rnnbook.sysid.network import Network
from keras_rnnbook.sysid.predictor import Predictor
from keras_rnnbook.sysid.records import Columns, Pair, Record, Records
from keras_rnnbook.sysid.tracking import Information, Tracker
from keras_rnnbook.training import Model, settings


class Forecast(NamedTuple):
    mean: Records
    lower: Records
    upper: Records


class DynamicModel(Model):
    """A subclass passes its layer's arguments, and defines `identify` and `_spread`.

    A record is `(time, channels)` or `(time,)`: a list, an array, a series or a data frame. A list
    of arrays holds several recordings, and gives a list of results. Results take the form of `y`.
    """

    _cell: ClassVar[Any] = NARXCell

    def __init__(self, layer: Config, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.compute_dtype not in ("float32", "float64"):
            raise ValueError(
                'Expected `dtype` to be "float32" or "float64", as feedback amplifies rounding. '
                f"Received: dtype={self.dtype_policy.name!r}"
            )
        # The cell checks its arguments at once, and spells out the lags.
        config = self._cell(1, **layer).get_config()
        self._arguments = _compat.Untracked({key: config[key] for key in layer})
        self._parts: _compat.Untracked[Predictor | None] = _compat.Untracked(None)
        self._errors = _compat.Untracked[np.ndarray](np.zeros(0))  # for `_spread`; scaled
        self._information: _compat.Untracked[Information | None] = _compat.Untracked(None)
        self._follower: _compat.Untracked[Tracker | None] = _compat.Untracked(None)
        self._functional: keras.Model = None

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
        _, inputs, outputs = predictor = self._identified()
        starts = records.read("y_initial", y_initial, outputs)
        if u is not None and steps is not None:
            raise ValueError(f"Expected either `u` or `steps`. Received both, with steps={steps}.")
        size = 0 if inputs.width or u is not None else _checks.integer("steps", steps)
        drives = records.read_inputs("u", u, inputs, [size] * len(starts))
        results = []
        for drive, start in zip(drives, starts, strict=True):
            known = len(start.values)
            if known > len(drive.values):
                raise ValueError(
                    f"Expected `y_initial` to cover the first of the {len(drive.values)} rows to "
                    f"simulate. Received {known} rows. To go on after a record, use `forecast`."
                )
            if drive.index is not None:
                _indexes.check_same(
                    "`y_initial` and the start of `u`", start.index, drive.index[:known]
                )
            rest = predictor.free_run(drive.values[:known], start.values, drive.values[known:])
            results.append(start.like(np.concatenate([start.values, rest]), drive.index))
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
            b.like(predictor.ahead(a.values, b.values, steps), b.index)
            for a, b in predictor.read(u, y)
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
        network, inputs, outputs = predictor = self._identified()
        steps, pairs = _checks.integer("steps", steps), predictor.read(u, y)
        futures = records.read_inputs("u_future", u_future, inputs, [steps] * len(pairs))
        spread = cache(partial(self._spread, steps))
        results = []
        for (drive, past), future in zip(pairs, futures, strict=True):
            if len(future.values) != steps:
                raise ValueError(
                    f"Expected `u_future` to have steps={steps} rows. "
                    f"Received {len(future.values)}."
                )
            mean = predictor.free_run(drive.values, past.values, future.values)
            if past.times is not past.index and future.times is not future.index:
                _indexes.after(past.times, future.times, steps, outputs.spacing)
            index = _indexes.after(past.index, future.index, steps, outputs.spacing)
            if level is None:
                results.append(past.like(mean, index))
            else:
                age = np.logical_and.accumulate(np.isnan(past.values[::-1]).all(axis=1)).sum()
                margin = quantile(level) * spread(int(age)) * network.y.scale.numpy()
                bounds = mean, mean - margin, mean + margin
                results.append(Forecast(*(past.like(x, index) for x in bounds)))
        return results if records.is_several(y) else results[0]

    def state_from(self, u: Records | None, y: Records) -> dict[str, np.ndarray]:
        """The state at the end of measured history, `{name: (recordings, size)}`.

        Assign it to `Stream.state`, or feed it to a streaming export.

        >>> model = rb.models.AR(1)
        >>> history = model.identify(None, [1, 2, 4, 8, 16])
        >>> stream = rb.Stream(model)
        >>> stream.state = model.state_from(None, [3])
        >>> stream(np.zeros((1, 2, 1))).round(3).tolist()
        [[[6.0], [12.0]]]
        """
        predictor = self._identified()
        states = [predictor.state(a.values, b.values) for a, b in predictor.read(u, y)]
        return predictor.network.named(np.concatenate(states))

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
        network, inputs, outputs = self._identified()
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

        The rows continue those of the last call, and may come any number at a time. The weights
        move after every 32. Outputs may be NaN.

        Args:
            forgetting: What each row keeps of the past while the errors are unusually large.
                At other times nothing is forgotten.
            restart: Whether these rows begin a new recording. Each of a list does.

        Returns:
            For each update, its `row` of these records, the `forgetting` in force, and the `loss`
            before it, which is the mean squared error in units of the outputs' variance.

        >>> u = np.random.default_rng(0).normal(size=1000)
        >>> model = rb.models.AR([], input_delays=0)
        >>> history = model.identify(u, 2 * u)
        >>> history = model.adapt(u, 3 * u)
        >>> model.input_coefficients.round(2).tolist()
        [[[3.0]]]
        """
        network, *_ = predictor = self._identified()
        if not isinstance(forgetting, Real) or not 0 < float(forgetting) <= 1:
            raise ValueError(
                f"Expected `forgetting` above 0 and at most 1. Received: {forgetting!r}"
            )
        self._check_trainable()
        if (size := network.cell.count_params()) > MAX_WEIGHTS:
            raise ValueError(
                f"Expected at most {MAX_WEIGHTS} weights for `adapt`. Received {size}."
            )
        pairs, entries, first = records.values(predictor.read(u, y)), [], 0
        tracker = self._follower.value = self._follower.value or Tracker(
            network, self._information.value
        )
        for pair in pairs:
            if restart or records.is_several(y):
                tracker.restart()
            found = tracker.feed(*network.scaled(*pair), forgetting)
            entries += [(first + row, *rest) for row, *rest in found]
            first += len(pair[1])
        gaps = np.concatenate([np.isnan(b).any(axis=1) for _, b in pairs])
        if gaps.mean() > 0.5 and not (entries or network.sparse or first < tracking.LONGEST_RUN):
            _checks.warn("Too few outputs are measured to start a run. Use a `StateSpace` model.")
        return {key: [entry[i] for entry in entries] for i, key in enumerate(tracking.HISTORY)}

    def open_loop(self) -> Model:
        """A second model on the same weights and state names, which reads measured outputs.

        It maps `[u, y]`, each `(batch, time, channels)`, to the prediction of each `y_t` from
        the steps before it.

        >>> model = rb.models.AR(1)
        >>> history = model.identify(None, [1, 2, 4, 8, 16])
        >>> model.open_loop()([np.zeros((2, 5, 1)), np.ones((2, 5, 1))]).shape
        TensorShape([2, 5, 1])
        """
        return self._network.model(f"{self.name}_open_loop", closed=False)

    def build(self, input_shape: Shape | None = None) -> None:
        self._identified()

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Mask = None) -> tf.Tensor:
        return self._functional(inputs, training=training, mask=mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:2], self._network.cell.units)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        self._identified()
        super().compile(*args, **kwargs)

    def get_config(self) -> Config:
        dtype = self.dtype_policy.name
        config = {"name": self.name, "trainable": self.trainable, "dtype": dtype}
        if self._parts.value:
            config["columns"] = [
                [width, names, spacing and list(spacing)]
                for width, names, spacing in self._parts.value[1:]
            ]
            config["errors"] = self._errors.value.tolist()
            if noises := self._network.noises:
                config["noises"] = [variable.numpy().tolist() for variable in noises]
        return settings.with_settings(config, self)

    def save_own_variables(self, store: Any) -> None:
        tracker = self._follower.value
        known = tracker.known if tracker and not tracker.calibrating else self._information.value
        for key, value in zip(Information._fields, known or (), strict=False):
            store[key] = np.asarray(value)

    def load_own_variables(self, store: Any) -> None:
        keys = Information._fields if len(store.keys()) else ()  # Format version 1 has none.
        found: list[Any] = [np.asarray(store[key])[()] for key in keys]
        self._learned(self._errors.value, Information(*found) if found else None)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> keras.Model:
        return settings.from_settings(partial(cls._made_from, custom_objects), config)

    @classmethod
    def _made_from(cls, custom_objects: Config | None, config: Config) -> keras.Model:
        config = keras.saving.deserialize_keras_object(config, custom_objects)
        columns, errors = config.pop("columns", None), config.pop("errors", [])
        noises, model = config.pop("noises", []), cls(**config)
        if columns:
            columns = [Columns.from_list(*entry) for entry in columns]
            model._adopt(network := model._network_for(*columns), *columns)
            for variable, value in zip(network.noises, noises, strict=True):
                variable.assign(value)
            model._errors.value = np.array(errors)
        return model

    def _spread(self, steps: int, age: int) -> np.ndarray:
        """The standard deviation of a forecast's error in scaled units, `(steps, outputs)`.

        `age` rows have passed since an output was measured, which only a filter allows.
        """
        raise NotImplementedError

    def _identified(self) -> Predictor:
        if self._parts.value is None:
            raise ValueError(
                f"{_checks.describe(self)} takes its widths and its scaling from data. "
                "Call `identify(u, y)` first."
            )
        return self._parts.value

    @property
    def _network(self) -> Network:
        return self._identified().network

    def _network_for(self, inputs: Columns, outputs: Columns) -> Network:
        arguments: Config = self._arguments.value | ({} if inputs.width else {"input_delays": []})
        return self._new_network(outputs.width, max(inputs.width, 1), arguments)

    def _new_network(self, outputs: int, inputs: int, arguments: Config) -> Network:
        return Network(NARX(outputs, **arguments, name="narx", dtype=self.dtype_policy), inputs)

    def _learned(self, errors: np.ndarray, known: Information | None) -> None:
        self._errors.value, self._information.value, self._follower.value = errors, known, None

    def _check_trainable(self) -> None:
        if not all(layer.trainable for layer in _compat.sublayers(self, include_self=True)):
            raise ValueError(f"Expected {_checks.describe(self)} to be trainable. It is frozen.")

    def _adopt(self, network: Network, inputs: Columns, outputs: Columns) -> None:
        self._parts.value = Predictor(network, inputs, outputs)
        if self._functional is None:
            self._functional = network.model("closed_loop", closed=True)
            self._functional.trainable = self.trainable
            self.build((None, None, network.widths[0]))

    def _prepare(self, pairs: list[tuple[Record, Record]]) -> list[Pair]:
        """Builds and scales the model for these records. Returns their unbroken parts, scaled."""
        self._check_trainable()
        columns = pairs[0][0].columns, pairs[0][1].columns
        if self._parts.value is None:
            network = self._network_for(*columns)
        else:
            # The variables stay, since streams and open-loop models refer to them.
            network, *known = self._parts.value
            before, now = [c.width for c in known], [c.width for c in columns]
            if before != now:
                raise ValueError(
                    f"Expected {before[0]} input(s) and {before[1]} output(s), as before. "
                    f"Received {now[0]} and {now[1]}. Make a new model for another plant."
                )
        parts = records.unbroken(records.values(pairs), network.lags, network.sparse)
        self._admit(network, parts)
        self._adopt(network, *columns)
        network.scale_to(parts)
        for scaling in network.u, network.y:
            offset = np.max(abs(scaling.mean.numpy()) / scaling.scale.numpy())
            if offset > 1e4 and self.compute_dtype == "float32":
                _checks.warn(
                    f"A column's mean is {offset:.0e} times its spread. The methods on records "
                    "allow for that, but `fit`, streams and exported files would round the signal "
                    'to float32. For those, subtract the offset or pass `dtype="float64"`.'
                )
        return [network.scaled(*part) for part in parts]

    def _admit(self, network: Network, parts: Sequence[Pair]) -> None:
        """Refuses a job that `identify` cannot do, before anything changes."""
        raise NotImplementedError


def predictor_of(model: DynamicModel) -> Predictor:
    return model._identified()  # noqa: SLF001 (Not a method, so that it stays out of users' way.)


def quantile(level: object) -> float:
    """How many standard deviations either side hold a share `level` of a normal distribution."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(
            f"Expected `level` to be a probability such as 0.95. Received: level={level!r}"
        )
    return NormalDist().inv_cdf((1 + float(level)) / 2)
