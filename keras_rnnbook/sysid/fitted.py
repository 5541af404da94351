"""What NARX and the state-space model share: they are fitted by iteration, to free runs."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config
from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.sysid.dynamic import DynamicModel
from keras_rnnbook.sysid.estimation.fitting import LONGEST_HORIZON, Fit, Outcome
from keras_rnnbook.sysid.marquardt import MAX_WEIGHTS, checked_decay
from keras_rnnbook.sysid.prediction.network import Network
from keras_rnnbook.sysid.preparation import cleaning, records
from keras_rnnbook.sysid.preparation.records import Columns, Pair, Records


class Workshop(NamedTuple):
    """A model's network, to be fitted any number of times before the model takes one result."""

    network: Network
    recipe: type[Fit]
    finish: Callable[[Network, Outcome, list[Config]], "FittedModel"]

    def usable(self, parts: Sequence[Pair]) -> list[Pair]:
        found = records.stretches(parts, self.network.has_filter)
        return [self.network.scaled(u, y) for u, y in found if len(y) > self.network.lags]

    def fit(self, parts: Sequence[Pair], horizon: int) -> Fit:
        return self.recipe(self.network, self.usable(parts), horizon, False)


class FittedModel(DynamicModel):
    _corrected = True
    _recipe: ClassVar[type[Fit]]
    _horizon_alone: ClassVar[int]  # the default without inputs

    def __init__(self, layer: Config, trials: Sequence[Config] = (), **kwargs: Any) -> None:
        super().__init__(layer, **kwargs)
        self._trials = _compat.Untracked(list(trials))

    def identify(
        self,
        u: Records | None,
        y: Records,
        *,
        horizon: int | None = None,
        iterations: int = 100,
        weight_decay: float | str = "evidence",
        error_codes: ErrorCodes = None,
        verbose: bool = True,
    ) -> dict[str, list[float]]:
        """Fits the model afresh by Levenberg–Marquardt, in stages that end with free runs.

        It keeps the weights that ran best over `horizon` steps, also if it is interrupted.
        `keras.utils.set_random_seed` fixes the starting weights.

        Args:
            u, y: Records `(time, inputs)` and `(time, outputs)`. `u` may be None. A row with NaN
                splits a recording, but a `StateSpace` only skips a missing output.
            horizon: The longest free run to fit. The default is 1024. Without inputs a long run
                only decays to the mean, so then it is 1 for `NARX` and 8 for `StateSpace`.
            iterations: The most for a stage. Those that only lead up to `horizon` take up to 20.
            weight_decay: As for `rb.levenberg_marquardt`, on the scaled records.
            error_codes: Values that stand for a missing reading, besides those that it recognises.
                With False, every value is taken as it is. The model remembers them.

        Returns:
            For each iteration its `stage`, `horizon`, `weight_decay` and `loss`, which is the
            mean squared error in units of the outputs' variance.
        """
        default = self._horizon_alone if u is None else LONGEST_HORIZON
        horizon = _checks.optional_integer("horizon", horizon) or default
        iterations, decay = _checks.integer("iterations", iterations), checked_decay(weight_decay)
        parts = self._prepare(*cleaning.for_identification(u, y, error_codes))
        fit = self._recipe(self._network, parts, horizon, verbose)
        try:
            fit.run(iterations, decay)
        finally:
            fit.install()
            self._take(fit.outcome(), [])
        return fit.history

    @property
    def trials(self) -> Any:
        """A pandas frame of what `rb.models.select` tried for this model, a row for each fit."""
        import pandas as pd

        return pd.DataFrame(self._trials.value, range(1, len(self._trials.value) + 1))

    def get_config(self) -> Config:
        trials = {"trials": self._trials.value} if self._trials.value else {}
        return super().get_config() | self._arguments.value | trials

    def _workshop(self, columns: tuple[Columns, Columns]) -> Workshop:
        def finish(network: Network, outcome: Outcome, trials: list[Config]) -> FittedModel:
            self._adopt(network, *columns, self._corrected)
            self._take(outcome, trials)
            return self

        return Workshop(self._network_for(*columns), self._recipe, finish)

    def _take(self, outcome: Outcome, trials: list[Config]) -> None:
        self._learned(outcome.errors, outcome.information)
        self._correct_by(outcome.residual)
        self._trials.value = trials

    def _admit(self, network: Network, parts: Sequence[Pair]) -> None:
        if (size := network.layer.count_params()) > MAX_WEIGHTS:
            raise ValueError(
                f"Expected at most {MAX_WEIGHTS} weights for `identify`. Received {size}. Use "
                "fewer lags, states or units, or train a recurrent layer with `fit`."
            )

    def _spread(self, steps: int, age: int) -> np.ndarray:
        if steps > len(self._errors.value):
            raise ValueError(
                f"Expected at most {len(self._errors.value)} steps with `level`, which is as far "
                f"as `identify` could measure the errors. Received: steps={steps}"
            )
        return self._errors.value.take(age + np.arange(steps), axis=0, mode="clip")


def workshop_of(model: FittedModel, columns: tuple[Columns, Columns]) -> Workshop:
    return model._workshop(columns)  # noqa: SLF001 (Not public, so that it stays out of users' way.)
