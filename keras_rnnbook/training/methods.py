"""The values of `compile(gradient=...)`."""

from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

from keras_rnnbook import _checks
from keras_rnnbook._released import register
from keras_rnnbook.training.influence import Influence
from keras_rnnbook.training.pure import PureForm
from keras_rnnbook.training.rtrl import ExactInfluence
from keras_rnnbook.training.snap import SparseInfluence

MEMORY_LIMIT = 2**30


class Method:
    """How a model's gradient is computed, and how often the weights move."""

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _period(self) -> int | None:
        """The steps between updates; None for one update a batch."""
        raise NotImplementedError

    def _influence(self, pure: PureForm) -> Influence:
        raise NotImplementedError

    def get_config(self: Any) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Method":
        return cls(**config)

    def _check(self, *counts: str) -> None:
        for name in counts:
            object.__setattr__(self, name, _checks.optional_integer(name, getattr(self, name)))
        limit = getattr(self, "memory_limit", 1)
        if not isinstance(limit, Real) or not float(limit) > 0:
            raise ValueError(f"Expected `memory_limit` in bytes. Received: memory_limit={limit!r}")


@register("keras_rnnbook.training")
@dataclass(frozen=True)
class BPTT(Method):
    """Backpropagation through time. Its memory grows with the length of the sequence.

    Args:
        truncate: Update after each window of this many steps. The state carries over from one
            window to the next, and the gradient does not.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
    >>> model.compile("adam", "mse", gradient=rb.BPTT(truncate=20))
    """

    truncate: int | None = None

    def __post_init__(self) -> None:
        self._check("truncate")

    @property
    def _name(self) -> str:
        return "Truncated BPTT"

    @property
    def _period(self) -> int | None:
        return self.truncate

    def _influence(self, pure: PureForm) -> Influence:
        return Influence(pure.dtype)


@register("keras_rnnbook.training")
@dataclass(frozen=True)
class RTRL(Method):
    """Real-time recurrent learning: the exact gradient, with no history kept.

    It carries an influence matrix of shape `(batch, state size, weights)` forward.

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
        self._check("update_every")
        if self.block != "auto":
            object.__setattr__(self, "block", _checks.integer("block", self.block))

    @property
    def _period(self) -> int | None:
        return self.update_every

    def _influence(self, pure: PureForm) -> Influence:
        block = None if isinstance(self.block, str) else self.block
        return ExactInfluence(pure, block, self.memory_limit)


@register("keras_rnnbook.training")
@dataclass(frozen=True)
class SnAp1(Method):
    """RTRL in which each weight tracks only its own unit (Menick et al. 2020).

    Its memory is `(batch, pieces of state, weights)`. The arguments are those of `rb.RTRL`.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
    >>> model.compile("adam", "mse", gradient=rb.SnAp1(update_every=1))
    """

    update_every: int | None = None
    memory_limit: float = MEMORY_LIMIT

    def __post_init__(self) -> None:
        self._check("update_every")

    @property
    def _period(self) -> int | None:
        return self.update_every

    def _influence(self, pure: PureForm) -> Influence:
        return SparseInfluence(pure, self.memory_limit)


def resolve(gradient: Any) -> Method:
    named = {"bptt": BPTT, "rtrl": RTRL, "snap1": SnAp1}
    if isinstance(gradient, Method):
        return gradient
    if isinstance(gradient, str) and gradient.lower() in named:
        return named[gradient.lower()]()
    raise ValueError(
        f"Expected `gradient` to be one of {list(named)}, or `rb.BPTT(...)`, `rb.RTRL(...)` or "
        f"`rb.SnAp1(...)`. Received: gradient={gradient!r}"
    )
