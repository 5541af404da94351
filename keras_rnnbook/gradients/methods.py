"""The values of `compile(gradient=...)`."""

from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any

import keras

from keras_rnnbook import _checks
from keras_rnnbook._types import Config
from keras_rnnbook.gradients.elementwise import ElementwiseInfluence, tracked_calls
from keras_rnnbook.gradients.influence import Influence
from keras_rnnbook.gradients.pure import PureModel
from keras_rnnbook.gradients.rtrl import ExactInfluence
from keras_rnnbook.gradients.snap import SparseInfluence

MEMORY_LIMIT = 2**30


class GradientMethod:
    """How often the weights move, and what stands for the steps before a block.

    A method is a frozen dataclass, whose first field is its period.
    """

    @property
    def name(self) -> str:
        """How messages refer to it."""
        return type(self).__name__

    @property
    def period(self: Any) -> int | None:
        """The steps between updates; None for one update a batch."""
        return getattr(self, fields(self)[0].name)

    def influence(self, model: PureModel) -> Influence:
        raise NotImplementedError

    def get_config(self: Any) -> Config:
        return asdict(self)

    @classmethod
    def from_config(cls, config: Config) -> "GradientMethod":
        return cls(**config)

    def __post_init__(self: Any) -> None:
        name = fields(self)[0].name
        object.__setattr__(self, name, _checks.optional_integer(name, self.period))
        limit = getattr(self, "memory_limit", 1)
        if not isinstance(limit, Real) or not float(limit) > 0:
            raise ValueError(f"Expected `memory_limit` in bytes. Received: memory_limit={limit!r}")


@keras.saving.register_keras_serializable("keras_rnnbook.training")
@dataclass(frozen=True)
class BPTT(GradientMethod):
    """Backpropagation through time. Its memory grows with the length of the sequence.

    Args:
        truncate: Update after each window of this many steps. The state carries over from one
            window to the next, and the gradient does not.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
    >>> model.compile("adam", "mse", gradient=rb.BPTT(truncate=20))
    """

    truncate: int | None = None

    @property
    def name(self) -> str:
        return "Truncated BPTT"

    def influence(self, model: PureModel) -> Influence:
        return Influence(model.dtype)


@keras.saving.register_keras_serializable("keras_rnnbook.training")
@dataclass(frozen=True)
class RTRL(GradientMethod):
    """Real-time recurrent learning: the exact gradient, with no history kept.

    It carries an influence matrix of shape `(batch, state size, weights)` forward. For an
    element-wise layer, such as `rb.layers.LRU`, that is only the size of the weights for each row.

    Args:
        update_every: Update after this many steps, instead of once a batch.
        block: The most steps between updates of the influence matrix, which changes the speed and
            not the gradient. 1 is the textbook algorithm.
        memory_limit: The most bytes that the matrix may take. A step needs a few times that.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
    >>> model.compile("adam", "mse", gradient=rb.RTRL(update_every=10))
    """

    update_every: int | None = None
    block: int | str = "auto"
    memory_limit: float = MEMORY_LIMIT

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block != "auto":
            object.__setattr__(self, "block", _checks.integer("block", self.block))

    def influence(self, model: PureModel) -> Influence:
        block = None if isinstance(self.block, str) else self.block
        if calls := tracked_calls(model):
            return ElementwiseInfluence(model, calls, block, self.memory_limit)
        influence = ExactInfluence(model, block, self.memory_limit)
        if any(cell.recurrence_kind == "elementwise" for cell, _ in model.cells()):
            influence.cause = (
                "An element-wise layer's is only the size of its weights, but here some weights "
                "reach many units: those before the layer, of a stack, or shared by its units. "
                "SnAp-1 keeps each layer's own exact terms. "
            )
        return influence


@keras.saving.register_keras_serializable("keras_rnnbook.training")
@dataclass(frozen=True)
class SnAp1(GradientMethod):
    """RTRL in which each weight tracks only its own unit (Menick et al. 2020).

    Its memory is `(batch, pieces of state, weights)`. The arguments are those of `rb.RTRL`.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
    >>> model.compile("adam", "mse", gradient=rb.SnAp1(update_every=1))
    """

    update_every: int | None = None
    memory_limit: float = MEMORY_LIMIT

    def influence(self, model: PureModel) -> Influence:
        return SparseInfluence(model, self.memory_limit)


def resolve(gradient: object) -> GradientMethod:
    named = {"bptt": BPTT, "rtrl": RTRL, "snap1": SnAp1}
    if isinstance(gradient, GradientMethod):
        return gradient
    if isinstance(gradient, str) and gradient.lower() in named:
        return named[gradient.lower()]()
    raise ValueError(
        f"Expected `gradient` to be one of {list(named)}, or `rb.BPTT(...)`, `rb.RTRL(...)` or "
        f"`rb.SnAp1(...)`. Received: gradient={gradient!r}"
    )
