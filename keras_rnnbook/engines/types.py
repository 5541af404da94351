"""The arguments and the result of an unroll function."""

from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, State
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.ops import NoiseSamples, Weights


class Transition(NamedTuple):
    """A record of one cell's run over some time steps, for RTRL and SnAp-1 to differentiate.

    Attributes:
        cell: The cell that ran.
        weights: The weights that it ran with.
        x: Its inputs, `(batch, time, features)`.
        valid: Their mask, `(batch, time)`, or None.
        before: The state before the first time step.
        after: The state after the last time step.
    """

    cell: Cell
    weights: Weights
    x: tf.Tensor
    valid: Mask
    before: State
    after: State


Transitions = list[Transition] | None


@dataclass(frozen=True)
class Context:
    """The conditions under which a layer runs on some time steps.

    A user's `stream_call` needs only the first two attributes.

    Attributes:
        mask: A boolean `(batch, time)` that is True at the valid time steps, or None if all are.
        training: Whether the layer runs in training mode.
        noise_samples: The dropout masks and other noise, which were sampled beforehand.
        transitions: If it is a list, each cell appends a record of its run.
        parallel_loops: How many time loops run side by side, and so share the CPU's cores.
    """

    mask: Mask = None
    training: bool = False
    noise_samples: NoiseSamples = field(default_factory=dict)
    transitions: Transitions = None
    parallel_loops: int = 1


class UnrollInputs(NamedTuple):
    """Everything that is needed to run a cell forward in time.

    Attributes:
        cell: The cell to run.
        weights: The values of its variables.
        x: The sequences, `(batch, time, features)`.
        state: The state before the first time step.
        context: The mask, the mode and the noise samples.
        return_sequences: Whether the outputs of all time steps are needed, or only the last.
        programs: The cache of what has been compiled for this cell.
        use_cudnn: The layer's argument of that name: "auto", True or False.
    """

    cell: Cell
    weights: Weights
    x: tf.Tensor
    state: State
    context: Context
    return_sequences: bool
    programs: _compat.Cache
    use_cudnn: bool | str = False


class UnrollResult(NamedTuple):
    """The result of running a cell, or a whole recurrent layer, over sequences.

    Attributes:
        outputs: `(batch, time, units)`, where a masked time step repeats the output before it. It
            may be None unless `return_sequences` was set.
        last: The output of each batch element's last valid time step, `(batch, units)`.
        state: The final state.
    """

    outputs: tf.Tensor
    last: tf.Tensor
    state: State
