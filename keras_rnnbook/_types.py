"""Type aliases for what users pass, and for what flows between the parts of the package."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

T = TypeVar("T")

# One item, or lists, tuples and dictionaries of items, to any depth.
Nested: TypeAlias = T | Sequence["Nested[T]"] | Mapping[str, "Nested[T]"]

# Flat lists, in the order of `keras.tree.flatten`.
Tensors: TypeAlias = list[tf.Tensor]
Arrays: TypeAlias = list[np.ndarray]

# What a cell or a model remembers: its state tensors, each of shape (batch, size).
State: TypeAlias = list[tf.Tensor]

# The values of some variables, in the order of those variables.
Values: TypeAlias = list[tf.Tensor]

# Boolean, of shape (batch, time), and False at padding. None means that every time step is valid.
Mask: TypeAlias = tf.Tensor | None

# A `tf.TensorShape`, or a tuple of sizes in which None stands for an unknown size.
Shape: TypeAlias = tf.TensorShape

# A model's inputs, targets, sample weights or masks, nested as the model's inputs or outputs are.
Data: TypeAlias = Nested[ArrayLike | tf.Tensor] | None

# What a stream or a learner returns: NumPy arrays, nested as the model's outputs are.
Outputs: TypeAlias = Nested[np.ndarray]

# The arguments of a layer that Keras resolves: a name, an object, or None for none.
Activation: TypeAlias = str | Callable[[tf.Tensor], tf.Tensor] | None
Initializer: TypeAlias = str | keras.Initializer | Callable[..., tf.Tensor] | None
Regularizer: TypeAlias = str | keras.Regularizer | Callable[[tf.Tensor], tf.Tensor] | None
Constraint: TypeAlias = str | keras.constraints.Constraint | Callable[[tf.Tensor], tf.Tensor] | None

# The taps of a delay line: a count, a list of delays, or one such list for each channel.
Delays: TypeAlias = int | Iterable[int] | Iterable[Iterable[int]]

# What `get_config` returns, or another dictionary of settings by name.
Config: TypeAlias = dict[str, Any]
