"""The type in which every prediction with an interval is returned."""

from typing import Any, NamedTuple

from keras_rnnbook._types import Outputs
from keras_rnnbook.data.frames import NativeTable


class PredictionInterval(NamedTuple):
    """`(prediction, lower, upper)`: a prediction, and the bounds of its interval.

    All three have the form and the shape in which the prediction alone would have been returned.

    Attributes:
        prediction: The point prediction. It can also be read as `mean`.
        lower: The lower bound for each value.
        upper: The upper bound for each value.
    """

    prediction: Any
    lower: Any
    upper: Any

    @property
    def mean(self) -> Outputs | NativeTable:
        """The `prediction`, by the name that system identification gives it."""
        return self.prediction
