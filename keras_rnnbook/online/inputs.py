"""What a learner does to a feed's inputs: it guards them, standardises them and holds them back."""

import math
from copy import copy
from functools import reduce
from operator import or_

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Batch, vocabulary
from keras_rnnbook.graph.reading import numpy_dtype
from keras_rnnbook.online.memory import DelayLine, Memory, only
from keras_rnnbook.online.readings import Readings


class Inputs(Memory):
    """Standardises and guards the inputs that hold measurements, and not ids."""

    def __init__(self, model: PureModel, standardize: bool, guard: bool) -> None:
        self._signals, self._standardize, self._guard = model.graph.inputs, standardize, guard
        self.readings: dict[int, Readings] = {}
        for i, x in enumerate(self._signals):
            if (standardize or guard) and tf.as_dtype(x.dtype).is_floating and not vocabulary(x):
                if any(isinstance(layer, keras.layers.Masking) for layer in x.readers):
                    raise ValueError(
                        f"Expected no `Masking` layer on input '{x.name}', as `standardize` and "
                        "`guard` would take its padding for readings. Pass `mask=` to `learn`."
                    )
                if x.timed:
                    self.readings[i] = Readings(math.prod(x.shape[2:]), guard)
                elif standardize:
                    raise ValueError(
                        f"Expected input '{x.name}' to have a time axis, along which it can be "
                        f"standardised. Received shape {x.shape}. Repeat it at each step."
                    )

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
            read = own(raw[i], valid) if trying is None else own.trying(raw[i], valid, trying)
            x = read.standard if self._standardize else read.values
            x = np.where(heard if self._guard else read.good, x, np.nan)
            with np.errstate(over="ignore"):
                inputs[i] = x.reshape(inputs[i].shape).astype(numpy_dtype(self._signals[i].dtype))
            told += read.report(f"input '{self._signals[i].name}'")
        return after, batch._replace(inputs=inputs), told


class Lag(Memory):
    """The steps whose targets are yet to come."""

    def __init__(self, model: PureModel, delay: int) -> None:
        within = (model.clock.hop,) * (model.clock.hop > 1)
        self._valid, self._inputs = DelayLine(delay, within, bool, False), {}
        for i, x in enumerate(model.graph.inputs if delay else ()):
            shape = (*within, *x.shape[2:]) if x.timed else x.shape[1:]
            dtype = numpy_dtype(x.dtype)
            self._inputs[i] = DelayLine(delay, shape, dtype, np.nan if dtype.kind == "f" else 0)

    def __call__(self, batch: Batch) -> Batch:
        """The batch's targets, with the steps to which they belong."""
        if not self._inputs:
            return batch
        valid = self._valid(batch.step_mask)
        inputs = [line(batch.inputs[i]) for i, line in self._inputs.items()]
        due = Batch(inputs, [None if mask is None else valid for mask in batch.masks])
        return due._replace(targets=[only(due.mask, y) for y in batch.targets])
