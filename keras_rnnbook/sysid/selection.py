"""Chooses a plant's model by a search over classes, sizes and starting points."""

import math
from contextlib import suppress
from numbers import Real

from keras_rnnbook import _checks
from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.sysid.fitted import FittedModel
from keras_rnnbook.sysid.preparation.records import Records
from keras_rnnbook.sysid.search.model_search import ModelSearch


def select(
    u: Records | None,
    y: Records,
    *,
    seconds: float = 120,
    error_codes: ErrorCodes = None,
    verbose: bool = True,
) -> FittedModel:
    """Identify a plant, and choose the class of model and its sizes.

    It tries linear, NARX and state-space models from several starts, and judges each by its free
    run on a validation set, which is a quarter of the records. The best are then fitted to all the
    records. Ctrl-C ends the search early, with a brief fit of the best model so far.

    For one output it also tries two structures that a general network seldom finds: a mass with dry
    friction, and a sensor that ignores the sign. The column `form` of `trials` names them.

    Allow 30 seconds or more, as each try takes several. It looks for dead times of up to 200 time
    steps, and for models of up to 800 weights. The result depends on the seed, and on how many
    tries the machine manages. `trials` gives RMS errors in standard deviations of the output. Where
    its `data` is not "training", the validation set was fitted too, so test on other records.
    "consensus" marks a model that was also fitted to the best ones' median response to new inputs.

    Args:
        u: The inputs, `(time, inputs)`, or None for a time series.
        y: The outputs, `(time, outputs)`. They may be NaN where they were not measured.
        seconds: About how long it may take. However short that is, one model is fitted, and
            then fitted again to all the records.
        error_codes: As for `NARX.identify`.
        verbose: Whether to print a line for each fit.

    Returns:
        A `NARX` or a `StateSpace`. Its `trials` is a data frame of all that was tried.

    Raises:
        ValueError: If `seconds` is not positive, if the records are malformed or have under 100
            time steps, if an output is measured in only a part of them, or if even a linear model
            would need over 2,000 weights.

    Examples:
        >>> u = np.random.default_rng(0).normal(size=400)
        >>> y = np.convolve(u, 0.5 ** np.arange(40))[:400]
        >>> model = rb.models.select(u, y, seconds=1, verbose=False)
        >>> np.allclose(model.simulate(u, y[:50]), y, atol=0.01)
        True
    """
    if not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise ValueError(
            f"Expected `seconds` to be a positive number. Received: seconds={seconds!r}"
        )
    search = ModelSearch(u, y, error_codes, float(seconds), verbose)
    try:
        search.explore()
        search.refit_finalists()
    except KeyboardInterrupt:
        if not search.trials:
            raise
        _checks.warn("The search was interrupted. The best model so far is returned.")
        with suppress(KeyboardInterrupt):
            search.refit_briefly()
    return search.make_model()
