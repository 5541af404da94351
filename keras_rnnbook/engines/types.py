"""What an engine is given, and what it gives back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, State
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.ops import NoiseSamples, Weights


class Transition(NamedTuple):
    """Some steps of one cell."""

    cell: Cell
    weights: Weights
    x: tf.Tensor  # (batch, time, features)
    valid: Mask
    before: State
    after: State


Transitions = list[Transition] | None  # If given, each cell notes its steps here.


@dataclass(frozen=True)
class Context:
    """The conditions under which a layer runs on some steps."""

    mask: Mask = None
    training: bool = False
    noise_samples: NoiseSamples = field(default_factory=dict)
    transitions: Transitions = None
    parallel_loops: int = 1  # loops that run side by side already, and share the cores


class UnrollInputs(NamedTuple):
    """A cell to run forward in time."""

    cell: Cell
    weights: Weights
    x: tf.Tensor  # (batch, time, features)
    state: State
    context: Context
    return_sequences: bool  # whether all outputs are wanted, or only the last
    programs: _compat.Cache  # what has been compiled for this cell


class UnrollResult(NamedTuple):
    outputs: tf.Tensor  # (batch, time, units), held across masked steps; if `return_sequences`
    last: tf.Tensor  # (batch, units), after the last valid step
    state: State
