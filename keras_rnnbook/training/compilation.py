"""What a model keeps from `compile` to its steps, and from those back to `fit`."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat


class CompileState(_compat.Cache):
    """It caches the windowed fits. Keras neither looks into it nor saves it."""

    def __init__(self, missing: str = "value") -> None:
        super().__init__()
        self.missing = missing
        self.class_weight: dict[int, float] | None = None  # during a `fit` that weighs each step
        self.discarded: keras.Metric | None = None  # counts values that a NaN has taken along
        self.aligns = False  # whether one of its losses is CTC
        self._counting = False

    @contextmanager
    def reporting(self) -> Iterator[None]:
        yield
        self.report_discarded()

    def count_discarded(self, count: tf.Tensor | None) -> None:
        if count is not None and self.discarded:
            self._counting = True
            self.discarded.update_state(count)

    def report_discarded(self) -> None:
        if self._counting and self.discarded and (count := int(self.discarded.result())):
            self.discarded.reset_state()
            self.warn_about_discarded(count)

    def warn_about_discarded(self, count: int) -> None:
        advice = 'Compile with `missing="value"` to drop only the values that are missing'
        if self.missing == "value":
            advice = 'The loss is not a sum over a step\'s values, as `missing="value"` needs'
        if count:
            _checks.warn(
                f"{count} measured target value(s) gave no loss, as another value of the same "
                f"step is missing (NaN). {advice}."
            )


def compile_state(model: keras.Model) -> CompileState:
    """They are made on first use, since a subclass's constructor is the user's."""
    return vars(model).get("_compile_state") or set_compile_state(model, CompileState())


def set_compile_state(model: keras.Model, books: CompileState) -> CompileState:
    vars(model)["_compile_state"] = books
    return books
