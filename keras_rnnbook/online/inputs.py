"""What a learner does to a feed's inputs: it guards them, standardises them and holds them back."""

import math
from collections.abc import Mapping
from copy import copy
from functools import reduce
from operator import or_
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Batch, Signal, padding_value, vocabulary_size
from keras_rnnbook.graph.reading import numpy_dtype
from keras_rnnbook.online.guard import Handling
from keras_rnnbook.online.memory import DelayLine, Memory, only
from keras_rnnbook.online.readings import Readings


class Inputs(Memory):
    """Standardises and guards the inputs that hold measurements, and not ids."""

    def __init__(self, model: PureModel, handling: Handling) -> None:
        self._signals, self._handling = model.graph.inputs, handling
        self.readings: dict[int, Readings] = {}
        for i, x in enumerate(self._signals):
            if handling.active and tf.as_dtype(x.dtype).is_floating and not vocabulary_size(x):
                if handling.standardize:
                    _check_standardizable(x)
                if x.is_sequence:
                    self.readings[i] = Readings(math.prod(x.shape[2:]), handling)

    def parts(self) -> Mapping[str, Memory]:
        return {f"readings{i}/": readings for i, readings in self.readings.items()}

    def __call__(
        self, batch: Batch, trying: np.ndarray | None = None
    ) -> tuple["Inputs", Batch, list[str]]:
        """What this becomes, the batch for the model, and what to tell.

        If `trying` gives the row from which each of the batch's goes on, nothing is counted.
        """
        if not self.readings:
            return self, batch, []
        after, inputs, told = copy(self), list(batch.inputs), []
        after.readings = {i: copy(readings) for i, readings in self.readings.items()}
        valid = batch.step_mask.reshape(len(batch.mask), -1)
        raw = {i: inputs[i].reshape(*valid.shape, -1) for i in self.readings}
        heard = reduce(or_, [np.isfinite(x).any(-1, keepdims=True) for x in raw.values()])
        for i, own in after.readings.items():
            padded = padded_steps(self._signals[i], raw[i])
            counted = valid & ~padded
            read = own(raw[i], counted) if trying is None else own.trying(raw[i], counted, trying)
            x = np.where(heard if self._handling.guards else read.good, read.for_model, np.nan)
            x = np.where(padded[..., None], raw[i], x)  # Padding reaches the model as it is.
            with np.errstate(over="ignore"):
                inputs[i] = x.reshape(inputs[i].shape).astype(numpy_dtype(self._signals[i].dtype))
            told += read.report(f"input '{self._signals[i].name}'")
        return after, batch._replace(inputs=inputs), told


def padded_steps(signal: Signal, x: np.ndarray) -> Any:
    """Those of `(batch, time, channels)` that the model's own masking layer skips."""
    if (padding := padding_value(signal)) is None:
        return np.False_
    return np.isnan(x).any(-1) if np.isnan(padding) else (x == padding).all(-1)


class Lag(Memory):
    """The steps whose targets are yet to come."""

    def __init__(self, model: PureModel, delay: int) -> None:
        within = (model.clock.hop,) * (model.clock.hop > 1)
        self._valid, self._inputs = DelayLine(delay, within, bool, False), {}
        for i, x in enumerate(model.graph.inputs if delay else ()):
            shape = (*within, *x.shape[2:]) if x.is_sequence else x.shape[1:]
            dtype = numpy_dtype(x.dtype)
            self._inputs[i] = DelayLine(delay, shape, dtype, np.nan if dtype.kind == "f" else 0)

    def parts(self) -> Mapping[str, Memory]:
        return {"valid/": self._valid} | {f"inputs{i}/": x for i, x in self._inputs.items()}

    def __call__(self, batch: Batch) -> Batch:
        """The batch's targets, with the steps to which they belong."""
        if not self._inputs:
            return batch
        valid = self._valid(batch.step_mask)
        inputs = [line(batch.inputs[i]) for i, line in self._inputs.items()]
        due = Batch(inputs, [None if mask is None else valid for mask in batch.masks])
        return due._replace(targets=[only(due.mask, y) for y in batch.targets])


def _check_standardizable(x: Signal) -> None:
    if any(isinstance(layer, keras.layers.Masking) for layer in x.consumers):
        raise ValueError(
            f"Expected no `Masking` layer on input '{x.name}', as a standardised reading could "
            "pass for its padding. Pass `mask=` to `learn`."
        )
    if not x.is_sequence:
        raise ValueError(
            f"Expected input '{x.name}' to have a time axis, along which it can be "
            f"standardised. Received shape {x.shape}. Repeat it at each step."
        )
