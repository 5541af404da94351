"""The targets that a learner is handed, checked against the losses that they feed."""

from typing import Any

import keras
import numpy as np

from keras_rnnbook import _keras
from keras_rnnbook.ops.tensors import wide
from keras_rnnbook.streaming import chunks
from keras_rnnbook.streaming.form import Form
from keras_rnnbook.streaming.graph import arrange
from keras_rnnbook.training.objective import takes_classes
from keras_rnnbook.training.splitting import split_objective


class Targets:
    def __init__(self, model: keras.Model, form: Form, purpose: str) -> None:
        if not model.compiled:
            raise ValueError(f"{purpose} needs a loss. Call `compile` on the model first.")
        self._form = form
        outputs = form.graph.pack_outputs(_keras.graph_of(model).outputs)
        terms = _keras.compiled_losses(model, outputs, outputs) or []
        self._sparse = {term.output for term in terms if takes_classes(term.loss)}
        like = [
            keras.KerasTensor(y.shape[:-1] if i in self._sparse else y.shape)
            for i, y in enumerate(form.graph.outputs)
        ]
        y = form.graph.pack_outputs(like)
        self.terms = split_objective(model, form, y, None, purpose).terms

    def read(
        self, targets: Any, leading: tuple[int, ...], ends: Any = -1
    ) -> tuple[list[np.ndarray], bool]:
        """For each loss, a target or NaN at every step; and whether one of them ends a window.

        The target of an output without a time axis does, as that output is not kept by step.
        It stands at the step `ends` of each row.
        """
        graph, arrays, closes = self._form.graph, [], False
        names = graph.output_names
        given = [None] * len(names) if targets is None else arrange(targets, names, "targets")
        for i, loss, *_ in self.terms:
            signal, what = graph.outputs[i], f"target '{names[i]}'"
            timed = signal in self._form.clocks
            shape: Any = (*leading[: 1 + timed], *signal.shape[1 + timed :])
            shape = (*shape[:-1], 1) if i in self._sparse else shape
            y = np.full(shape, np.nan) if given[i] is None else given[i]
            y = chunks.as_array(y, what, shape, wide(signal.dtype).as_numpy_dtype)
            if i in self._sparse:
                _check_classes(y, what, signal.shape[-1], loss)
            if not timed:
                closes |= not np.isnan(y).all()
                steps = np.full((*leading, *y.shape[1:]), np.nan, y.dtype)
                steps[np.arange(len(y)), ends] = y
                y = steps
            arrays.append(y)
        return arrays, closes


def _check_classes(y: np.ndarray, what: str, classes: Any, loss: keras.losses.Loss) -> None:
    ignored = loss.get_config().get("ignore_class")
    wrong = y[((y < 0) | (y >= classes)) & (y != ignored)]
    if wrong.size:
        raise ValueError(
            f"Expected the classes in {what} to lie in [0, {classes}). Received {wrong[0]:g}. "
            "Mark a missing one with NaN."
        )
