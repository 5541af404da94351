"""Names for what flows between the parts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

T = TypeVar("T")
Nested: TypeAlias = T | Sequence["Nested[T]"] | Mapping[str, "Nested[T]"]

Tensors: TypeAlias = list[tf.Tensor]
Arrays: TypeAlias = list[np.ndarray]
State: TypeAlias = list[tf.Tensor]  # its pieces, each (batch, size)
Values: TypeAlias = list[tf.Tensor]  # of some variables, in their order
Mask: TypeAlias = tf.Tensor | None  # boolean (batch, time); None if every step is valid
Shape: TypeAlias = tf.TensorShape  # or a tuple like one

# What users pass.
Data: TypeAlias = Nested[ArrayLike | tf.Tensor] | None
Activation: TypeAlias = str | Callable[[tf.Tensor], tf.Tensor] | None
Delays: TypeAlias = int | Iterable[int] | Iterable[Iterable[int]]
Config: TypeAlias = dict[str, Any]
