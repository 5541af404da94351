"""What NARX and the state-space model share: they are fitted by iteration, to free runs."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config
from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.sysid.dynamic import DynamicModel
from keras_rnnbook.sysid.estimation.fitting import MAX_HORIZON, Estimator, Fit, FitResult
from keras_rnnbook.sysid.least_squares.solver import MAX_WEIGHTS, WeightDecay, check_weight_decay
from keras_rnnbook.sysid.prediction.network import PlantNetwork
from keras_rnnbook.sysid.preparation.records import Columns, Records
from keras_rnnbook.sysid.preparation.signals import Pair

if TYPE_CHECKING:
    import pandas as pd


class ModelDraft(NamedTuple):
    """A model's network, which `select` fits any number of times before the model takes it."""

    estimator: Estimator
    # This gives the model the network, a fit's result and the table of trials, and returns it.
    finish: Callable[[FitResult, list[Config]], "FittedModel"]


class FittedModel(DynamicModel):
    """A model that `identify` fits by Levenberg–Marquardt, and that `select` can return."""

    _has_residual_model = True
    _fit_class: ClassVar[type[Fit]]
    _series_horizon: ClassVar[int]  # the default `horizon` without inputs

    def __init__(
        self, cell_arguments: Config, trials: Sequence[Config] = (), **kwargs: Any
    ) -> None:
        super().__init__(cell_arguments, **kwargs)
        self._trials = _compat.Untracked(list(trials))

    def identify(
        self,
        u: Records | None,
        y: Records,
        *,
        horizon: int | None = None,
        iterations: int = 100,
        weight_decay: WeightDecay = "evidence",
        error_codes: ErrorCodes = None,
        verbose: bool = True,
    ) -> dict[str, list[float]]:
        """Fit the model afresh by Levenberg–Marquardt, in stages that end with free runs.

        It keeps the weights that ran best over `horizon` steps, also if it is interrupted.
        `keras.utils.set_random_seed` fixes the starting weights.

        Args:
            u: The inputs, `(time, inputs)`, or None for a time series.
            y: The outputs, `(time, outputs)`. A time step with NaN in either splits a recording,
                but a `StateSpace` only skips a missing output.
            horizon: The longest free run to fit. The default is 1024. Without inputs a long run
                only decays to the mean, so then it is 1 for `NARX` and 8 for `StateSpace`.
            iterations: The most for a stage. Those that only lead up to `horizon` take up to 20.
            weight_decay: As for `rb.levenberg_marquardt`, on the scaled records.
            error_codes: Values that stand for a missing reading, besides those that it recognises.
                With False, every value is taken as it is. The model remembers them.
            verbose: Whether to show a progress bar for each stage.

        Returns:
            Four lists with an entry for each iteration: `stage`, `horizon`, `weight_decay` and
            `loss`, which is the mean squared error in units of the outputs' variance.

        Raises:
            ValueError: If the records are malformed or too short, if they have other widths than
                in an earlier call, or if the model is frozen or has over 2,000 weights.
        """
        default_horizon = self._series_horizon if u is None else MAX_HORIZON
        horizon = _checks.optional_integer("horizon", horizon) or default_horizon
        iterations = _checks.integer("iterations", iterations)
        check_weight_decay(weight_decay)
        parts = self._prepare_for_identification(u, y, error_codes)
        fit = self._fit_class(self._network, parts, horizon, verbose)
        try:
            fit.run(iterations, weight_decay)
        finally:
            fit.install()
            self._set_result(fit.result(), trials=[])
        return fit.history

    @property
    def trials(self) -> "pd.DataFrame":
        """A table of what `rb.models.select` tried for this model, with a row for each fit."""
        import pandas as pd

        return pd.DataFrame(self._trials.value, range(1, len(self._trials.value) + 1))

    def get_config(self) -> Config:
        config = super().get_config() | self._cell_arguments.value
        if self._trials.value:
            config["trials"] = self._trials.value
        return config

    def _make_draft(self, columns: tuple[Columns, Columns]) -> ModelDraft:
        network = self._make_network(*columns)

        def finish(result: FitResult, trials: list[Config]) -> FittedModel:
            self._attach_network(network, *columns, self._has_residual_model)
            self._set_result(result, trials)
            return self

        return ModelDraft(Estimator(network, self._fit_class), finish)

    def _set_result(self, result: FitResult, trials: list[Config]) -> None:
        self._errors.value = result.forecast_errors
        self._set_information(result.information)
        self._set_residual_model(result.residual_model)
        self._trials.value = trials

    def _check_identifiable(self, network: PlantNetwork, parts: Sequence[Pair]) -> None:
        size = network.layer.count_params()
        if size > MAX_WEIGHTS:
            raise ValueError(
                f"Expected at most {MAX_WEIGHTS} weights for `identify`. Received {size}. Use "
                "fewer lags, states or units, or train a recurrent layer with `fit`."
            )

    def _forecast_std(self, steps: int, unmeasured_steps: int) -> np.ndarray:
        errors = self._errors.value  # RMS, (steps ahead, outputs)
        if steps > len(errors):
            raise ValueError(
                f"Expected at most {len(errors)} steps with `level`, which is as far "
                f"as `identify` could measure the errors. Received: steps={steps}"
            )
        return errors.take(unmeasured_steps + np.arange(steps), axis=0, mode="clip")


def make_draft(model: FittedModel, columns: tuple[Columns, Columns]) -> ModelDraft:
    """Return a draft of the model for these inputs and outputs. The model does not change yet."""
    return model._make_draft(columns)  # noqa: SLF001
