"""The description of a model that `select` may try."""

from typing import NamedTuple, Self, TypeAlias

from keras_rnnbook.sysid.estimation.friction import FrictionFit
from keras_rnnbook.sysid.estimation.magnitude import MagnitudeFit
from keras_rnnbook.sysid.estimation.structured import StructuredFit
from keras_rnnbook.sysid.fitted import FittedModel
from keras_rnnbook.sysid.narx import NARX
from keras_rnnbook.sysid.state_space import StateSpace

ModelClass: TypeAlias = type[FittedModel]

# A candidate's form says how it is fitted. These names appear in the table `model.trials`.
GENERAL = "general"
ONE_STEP = "one step"  # an ARX model, which is fitted to its one-step predictions
STRUCTURED_FITS: dict[str, type[StructuredFit]] = {
    "friction": FrictionFit,
    "magnitude": MagnitudeFit,
}


class Candidate(NamedTuple):
    """A class of model with its sizes."""

    model_class: ModelClass
    order: int  # the states, or the lags of each signal
    hidden_units: int  # 0 for a linear model
    dead_times: tuple[int, ...]  # for each input
    form: str = GENERAL

    @property
    def is_linear(self) -> bool:
        """Whether the model has no hidden layer."""
        return not self.hidden_units

    @property
    def is_structured(self) -> bool:
        """Whether the model starts from a physical structure."""
        return self.form in STRUCTURED_FITS

    def make_model(self, dtype: str) -> FittedModel:
        """Return a new model of this description, which has not been identified."""
        hidden_units = () if self.is_linear else (self.hidden_units,)
        if self.model_class is StateSpace:
            delays = [[dead_time] for dead_time in self.dead_times]
            activation = "relu" if self.is_structured else "tanh"
            return StateSpace(self.order, hidden_units, activation, delays, dtype=dtype)
        delays = [list(range(first, first + self.order + 1)) for first in self.dead_times]
        return NARX(delays, self.order, hidden_units, dtype=dtype)

    def shift_dead_times(self, steps: int) -> Self:
        """Return the candidate with `steps` added to each dead time, down to zero."""
        return self._replace(dead_times=tuple(max(time + steps, 0) for time in self.dead_times))

    def neighbours(self, guessed_dead_times: tuple[int, ...]) -> list[Self]:
        """Return the candidates that differ from this one in one size, the more promising first."""
        order = self.order
        units = self.hidden_units
        higher_order = self._replace(order=order + max(order // 3, 1))
        lower_order = self._replace(order=max(order - max(order // 4, 1), 1))
        shorter_dead_times = self.shift_dead_times(-2)
        if self.is_linear:
            return [higher_order, lower_order, shorter_dead_times]
        as_guessed = self._replace(dead_times=guessed_dead_times)
        if self.is_structured:
            return [
                higher_order,
                as_guessed,
                self._replace(hidden_units=units + 2),
                self.shift_dead_times(1),
                self._replace(order=max(order - 1, 2)),
            ]
        return [
            higher_order,
            as_guessed,
            self._replace(hidden_units=2 * units),
            lower_order,
            shorter_dead_times,
            self._replace(hidden_units=max(units // 2, 2)),
            self._replace(order=2 * order),
        ]
