"""What a model keeps from `compile` for its steps, and from those steps for `fit`."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat


class CompileState(_compat.Cache):
    """The state that each `compile` starts afresh. Keras neither looks into it nor saves it.

    As a cache, it also keeps the model's windowed steps, which are slow to trace.

    Attributes:
        missing: What a NaN in a target drops, "value" or "step".
        class_weight: The weight of each class, during a `fit` that weighs every time step.
        discarded: Counts the measured target values that were dropped with a NaN beside them.
        has_ctc_loss: Whether a step that XLA compiles has a CTC loss, and so cannot check labels.
    """

    def __init__(self, missing: str = "value") -> None:
        super().__init__()
        self.missing = missing
        self.class_weight: dict[int, float] | None = None
        self.discarded: keras.Metric | None = None
        self.has_ctc_loss = False
        self._is_counting = False  # It saves reading the metric if no step can change it.

    @contextmanager
    def reporting_discarded(self) -> Iterator[None]:
        """Warn at the end of the block if it has discarded any target values."""
        yield
        self.report_discarded()

    def add_discarded(self, count: tf.Tensor | None) -> None:
        """Add to the count of discarded target values, from inside a step."""
        if count is not None and self.discarded:
            self._is_counting = True
            self.discarded.update_state(count)

    def report_discarded(self) -> None:
        """Warn if target values have been discarded since the last report."""
        if not (self._is_counting and self.discarded):
            return
        count = int(self.discarded.result())
        if count:
            self.discarded.reset_state()
            self.warn_about_discarded(count)

    def warn_about_discarded(self, count: int) -> None:
        """Warn that `count` measured target values gave no loss, unless it is zero."""
        if not count:
            return
        if self.missing == "value":
            advice = 'The loss is not a sum over a step\'s values, as `missing="value"` needs'
        else:
            advice = 'Compile with `missing="value"` to drop only the values that are missing'
        _checks.warn(
            f"{count} measured target value(s) gave no loss, as another value of the same step is "
            f"missing (NaN). {advice}."
        )


def compile_state(model: keras.Model) -> CompileState:
    """Return the model's state. It is made on first use, as a subclass has its own constructor."""
    if not vars(model).get("_compile_state"):
        set_compile_state(model, CompileState())
    return vars(model)["_compile_state"]


def set_compile_state(model: keras.Model, state: CompileState) -> None:
    """Attach a state to the model, past Keras's tracking of attributes."""
    vars(model)["_compile_state"] = state
