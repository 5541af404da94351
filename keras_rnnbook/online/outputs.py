"""What a learner does for a measured output: targets to the model's units, and predictions back."""

import math
from collections.abc import Mapping
from contextlib import suppress

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Batch, Signal
from keras_rnnbook.online.guard import Handling
from keras_rnnbook.online.inputs import padded_steps
from keras_rnnbook.online.memory import DelayLine, Memory, carried_forward, only
from keras_rnnbook.online.readings import Read, Readings
from keras_rnnbook.online.scores import Errors, Intervals, RunningError
from keras_rnnbook.ops import accumulation_dtype
from keras_rnnbook.training import Objective, is_distance

_UNSCORED_CHUNKS, _UNSCORED_VALUES = 64, 1024


class Output(Memory):
    """It takes arrays as a batch holds them, so `delay` counts hops."""

    keys = ("latest",)

    def __init__(
        self,
        model: PureModel,
        index: int,
        delay: int,
        handling: Handling,
        coverage: float | None,
    ) -> None:
        self.index, signal = index, model.graph.outputs[index]
        self._name, self._dtype = model.graph.output_names[index], accumulation_dtype(signal.dtype)
        rate = model.clock.steps_per_hop(signal.timing) if signal.is_sequence else 1
        self._rate, shape = (
            rate,
            (rate,) * (rate > 1) + tuple(signal.shape[1 + signal.is_sequence :]),
        )
        self.readings = Readings(math.prod(shape), handling) if handling.active else None
        self.errors = Errors(shape, delay)
        self.intervals = Intervals(shape, delay, coverage) if coverage else None
        # Without a delay, a step's own target comes too late to be repeated.
        self._known = DelayLine(int(not delay), shape)
        self.latest, self.blanks = np.zeros((0, *shape)), {"latest": np.nan}
        self._unscored: list[tuple[np.ndarray, ...]] = []
        if handling.standardize:
            _check_unbounded(model, signal)

    def parts(self) -> Mapping[str, Memory | None]:
        scores = {"errors/": self.errors, "intervals/": self.intervals, "known/": self._known}
        return {"readings/": self.readings, **scores}

    def read(self, y: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, Read | None, list[str]]:
        """The targets for the model, all that was found out, and what to tell."""
        if self.readings is None:
            return y, None, []
        read = self.readings(y.reshape(*counted.shape, -1), counted)
        taught = np.where(read.good, read.for_model, np.nan)
        with np.errstate(over="ignore"):
            taught = taught.reshape(y.shape).astype(self._dtype.as_numpy_dtype)
        return taught, read, read.report(f"target '{self._name}'")

    def in_units(self, predicted: np.ndarray, read: Read | None = None) -> np.ndarray:
        """By the statistics before each step of `read`, or else by the present ones."""
        if not (scaler := self.readings and self.readings.scaler):
            return predicted
        mean, deviation = scaler.mean, np.sqrt(scaler.variance)
        if read is not None and read.scaled is not None:
            mean, deviation = read.scaled.mean, read.scaled.deviation
        flat = predicted.reshape(len(predicted), -1, mean.shape[-1]).astype(float)
        return (mean + deviation * flat).reshape(predicted.shape)

    def score(
        self, predicted: np.ndarray, y: np.ndarray, counted: np.ndarray, read: Read | None
    ) -> np.ndarray | None:
        """Takes NaN for a prediction that was not made. Returns the intervals' radii."""
        real = counted if read is None else read.real.reshape(y.shape)
        if read is not None and read.scaled is not None:
            predicted = only(read.scaled.begun.reshape(y.shape), predicted)
        self._unscored.append((predicted.astype(float), y.astype(float), real.copy()))
        if self.intervals:
            return self.intervals(self._errors())
        # Scoring many steps takes no longer than scoring one, which is a third of a short call.
        if len(self._unscored) >= min(_UNSCORED_CHUNKS, _UNSCORED_VALUES / y.size):
            self._catch_up()
        return None

    def take(self, rows: np.ndarray) -> None:
        self._catch_up()
        super().take(rows)

    def arrays(self) -> dict[str, np.ndarray]:
        self._catch_up()
        return super().arrays()

    def error(self) -> RunningError:
        """For each channel, over all the steps of a hop."""
        self._catch_up()
        both = self.errors.result()
        return RunningError(*(np.sqrt(np.square(both).mean(1)) if self._rate > 1 else both))

    def _catch_up(self) -> None:
        if self._unscored:
            self._errors()

    def _errors(self) -> np.ndarray:
        predicted, y, real = (np.concatenate(x, axis=1) for x in zip(*self._unscored, strict=True))
        y, self._unscored = only(real, np.where(np.isfinite(y), y, np.nan)), []
        latest = carried_forward(y, self.latest)
        self.latest = latest[:, -1].copy()
        return self.errors([predicted, self._known(latest)], y)


def measured(objective: Objective) -> dict[int, int]:
    """For the place of each loss that is a distance, its output."""
    found = {}
    for place, term in enumerate(objective.terms):
        signal = objective.model.graph.outputs[term.output]
        shape = (2, 3)[: 1 + signal.is_sequence] + tuple(signal.shape[1 + signal.is_sequence :])
        with suppress(tf.errors.InvalidArgumentError):  # A loss may assert a range.
            if None not in shape and is_distance(term.loss, shape):
                found[place] = term.output
    return found


def counted_steps(model: PureModel, batch: Batch) -> np.ndarray:
    """Those that neither the batch's mask nor the model's own skips, `(batch, time)`."""
    valid = batch.mask
    for signal, x in zip(model.graph.inputs, batch.inputs, strict=True):
        if signal.is_sequence:
            valid = valid & ~padded_steps(signal, x.reshape(*valid.shape, -1))
    return valid


def _check_unbounded(model: PureModel, output: Signal) -> None:
    makers = (rule.operation for rule in model.rules if output in rule.call.outputs)
    for layer in (getattr(x, "layer", x) for x in makers):
        bounding = getattr(layer, "activation", None) not in (None, keras.activations.linear)
        if bounding or isinstance(layer, keras.layers.ReLU | keras.layers.Softmax):
            raise ValueError(
                "Expected a last layer without an activation, as standardised targets take any "
                f"sign and size. Received {_checks.describe(layer)}. End the model with a plain "
                '`Dense`, or pass `standardize="inputs"`.'
            )
