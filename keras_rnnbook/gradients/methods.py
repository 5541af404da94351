"""The gradient methods, which are the values of `compile(gradient=...)`."""

from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, Literal, Self

import keras

from keras_rnnbook import _checks
from keras_rnnbook._types import Config
from keras_rnnbook.gradients.elementwise import ElementwiseInfluence, find_elementwise_calls
from keras_rnnbook.gradients.influence import Influence
from keras_rnnbook.gradients.pure import PureModel
from keras_rnnbook.gradients.rtrl import ExactInfluence
from keras_rnnbook.gradients.snap import SparseInfluence

MEMORY_LIMIT = 2**30  # The default number of bytes that an influence may take.


class GradientMethod:
    """Says how often the weights are updated, and how the gradient accounts for the past.

    Each subclass is a frozen dataclass.
    """

    @property
    def name(self) -> str:
        """The name by which error messages refer to the method."""
        return type(self).__name__

    @property
    def period(self) -> int | None:
        """The number of time steps between updates, or None for one update a batch."""
        raise NotImplementedError

    def make_influence(self, model: PureModel) -> Influence:
        """Return the influence that this method keeps for the model."""
        raise NotImplementedError

    def get_config(self: Any) -> Config:
        """Return the method's arguments, as a dictionary that Keras can store."""
        return asdict(self)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Make a method from its stored arguments.

        Args:
            config: A dictionary from `get_config`.

        Returns:
            A method that equals the stored one.
        """
        return cls(**config)

    def _validate_period(self, argument: str) -> None:
        period = _checks.optional_integer(argument, self.period)
        object.__setattr__(self, argument, period)  # The dataclass is frozen.


@keras.saving.register_keras_serializable("keras_rnnbook.training")
@dataclass(frozen=True)
class BPTT(GradientMethod):
    """Backpropagation through time. Its memory grows with the length of the sequence.

    An update uses its window's mean loss, and a window without a target makes none. An output
    without a time axis is scored in the window of its last valid time step. Each window has its own
    dropout masks and batch statistics, so short ones make `BatchNormalization` noisy. Logged values
    are those of the predictions before each update. A window is rounded up to whole hops.

    Args:
        truncate: Update after each window of this many time steps. The state carries over from one
            window to the next, and the gradient does not. None means one update for each batch.

    Raises:
        ValueError: If `truncate` is neither a positive integer nor None.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
        >>> model.compile("adam", "mse", gradient=rb.BPTT(truncate=20))
    """

    truncate: int | None = None

    def __post_init__(self) -> None:
        self._validate_period("truncate")

    @property
    def name(self) -> str:
        return "Truncated BPTT"  # Untruncated BPTT refuses nothing, so no message names it.

    @property
    def period(self) -> int | None:
        return self.truncate

    def make_influence(self, model: PureModel) -> Influence:
        return Influence(model.dtype)


@keras.saving.register_keras_serializable("keras_rnnbook.training")
@dataclass(frozen=True)
class RTRL(GradientMethod):
    """Real-time recurrent learning: the exact gradient, with no history kept.

    It carries an influence matrix of shape `(batch, state size, weights)` forward. For an
    element-wise layer, such as `rb.layers.LRU`, that is only the size of the weights for each batch
    element.

    Args:
        update_every: Update after this many time steps. None means one update for each batch.
        block: The most time steps between updates of the influence matrix, which changes the speed
            and not the gradient. 1 is the textbook algorithm, and "auto" suits the state's size.
        memory_limit: The most bytes that the matrix may take. A step needs a few times that.

    Raises:
        ValueError: If a number of time steps is not a positive integer, or the limit not positive.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
        >>> model.compile("adam", "mse", gradient=rb.RTRL(update_every=10))
    """

    update_every: int | None = None
    block: int | Literal["auto"] = "auto"
    memory_limit: float = MEMORY_LIMIT

    def __post_init__(self) -> None:
        self._validate_period("update_every")
        _check_memory_limit(self.memory_limit)
        if self.block != "auto":
            object.__setattr__(self, "block", _checks.integer("block", self.block))

    @property
    def period(self) -> int | None:
        return self.update_every

    def make_influence(self, model: PureModel) -> Influence:
        max_block_size = None if self.block == "auto" else self.block
        elementwise_calls = find_elementwise_calls(model)
        if elementwise_calls:
            return ElementwiseInfluence(model, elementwise_calls, max_block_size, self.memory_limit)

        influence = ExactInfluence(model, max_block_size, self.memory_limit)
        if any(cell.recurrence_kind == "elementwise" for cell in model.cells()):
            influence.size_explanation = (
                "An element-wise layer's is only the size of its weights, but here some weights "
                "reach many units: those before the layer, of a stack, or shared by its units. "
                "SnAp-1 keeps each layer's own exact terms. "
            )
        return influence


@keras.saving.register_keras_serializable("keras_rnnbook.training")
@dataclass(frozen=True)
class SnAp1(GradientMethod):
    """RTRL in which each weight tracks its influence on its own unit only (Menick et al. 2020).

    Its influence has the size `(batch, state tensors, weights)`.

    It is exact for one layer whose recurrent matrix is diagonal. It drops every path through
    another unit's past, through a delay line or a running mean, and from a lower layer through an
    upper layer's past. So under a last-state classifier, an embedding learns from the last token
    alone. For a stack of element-wise layers it is exact for the last one and all above it.

    Args:
        update_every: Update after this many time steps. None means one update for each batch.
        memory_limit: The most bytes that the influence may take. A step needs a few times that.

    Raises:
        ValueError: If a number of time steps is not a positive integer, or the limit not positive.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
        >>> model.compile("adam", "mse", gradient=rb.SnAp1(update_every=1))
    """

    update_every: int | None = None
    memory_limit: float = MEMORY_LIMIT

    def __post_init__(self) -> None:
        self._validate_period("update_every")
        _check_memory_limit(self.memory_limit)

    @property
    def period(self) -> int | None:
        return self.update_every

    def make_influence(self, model: PureModel) -> Influence:
        return SparseInfluence(model, self.memory_limit)


def resolve(gradient: object) -> GradientMethod:
    """Return the method that a value of `compile(gradient=...)` stands for."""
    by_name = {"bptt": BPTT, "rtrl": RTRL, "snap1": SnAp1}
    if isinstance(gradient, GradientMethod):
        return gradient
    if isinstance(gradient, str) and gradient.lower() in by_name:
        return by_name[gradient.lower()]()
    raise ValueError(
        f"Expected `gradient` to be one of {list(by_name)}, or `rb.BPTT(...)`, `rb.RTRL(...)` or "
        f"`rb.SnAp1(...)`. Received: gradient={gradient!r}"
    )


def _check_memory_limit(limit: object) -> None:
    if not isinstance(limit, Real) or not float(limit) > 0:
        raise ValueError(f"Expected `memory_limit` in bytes. Received: memory_limit={limit!r}")
