"""The settings of a learner, checked against its model."""

from typing import Literal, NamedTuple

import keras

from keras_rnnbook import _checks
from keras_rnnbook.data.outliers import Codes, ErrorCodes, read_error_codes
from keras_rnnbook.gradients import BPTT
from keras_rnnbook.training import Trainer


class LearnerOptions(NamedTuple):
    """The arguments of `OnlineLearner` after its model. See there for their meaning."""

    update_every: int
    delay: int
    standardize: bool | Literal["inputs"]
    guard: bool | Literal["updates"]
    coverage: float | None
    error_codes: Codes


def read_options(
    model: keras.Model,
    update_every: int | None,
    delay: int = 0,
    standardize: bool | Literal["inputs"] = False,
    guard: bool | Literal["updates"] = True,
    coverage: float | None = None,
    error_codes: ErrorCodes = None,
) -> LearnerOptions:
    """Check that the model can learn on a stream, and return the checked settings."""
    if not isinstance(model, Trainer) or not model.trainable_weights:
        raise ValueError(
            "Expected a built and compiled `rb.Sequential` or `rb.Model` with trainable "
            f"weights; `rb.convert` makes one of a stock model. Received: {model!r}"
        )
    if not model.compiled:
        raise ValueError(
            f"Expected a built and compiled model. Received '{model.name}', which is not "
            'compiled. Call `model.compile(optimizer, loss, gradient="rtrl")` first.'
        )
    update_every = _checks.optional_integer("update_every", update_every) or model.gradient.period
    if update_every is None and isinstance(model.gradient, BPTT):
        raise ValueError(
            "Untruncated BPTT cannot run on a stream. Pass `update_every=k`, or compile with "
            '`gradient="rtrl"`, `"snap1"` or `rb.BPTT(truncate=k)`.'
        )
    _checks.choice("standardize", standardize, (False, True, "inputs"))
    _checks.choice("guard", guard, (False, True, "updates"))
    return LearnerOptions(
        update_every=update_every or 1,
        delay=_checks.integer("delay", delay, 0),
        standardize="inputs" if standardize == "inputs" else bool(standardize),
        guard="updates" if guard == "updates" else bool(guard),
        coverage=None if coverage is None else _checks.fraction("coverage", coverage),
        error_codes=read_error_codes(error_codes),
    )
