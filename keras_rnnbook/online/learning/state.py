"""The state of a learner's step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Values
from keras_rnnbook.gradients import Carry
from keras_rnnbook.online.learning.feed import Feed, PreprocessorStates
from keras_rnnbook.online.learning.options import LearnerOptions
from keras_rnnbook.online.learning.time_steps import Steps, blank_steps
from keras_rnnbook.ops import map_tensors
from keras_rnnbook.training import UpdateStats, UpdateStep


class LearnerState(NamedTuple):
    """Everything that changes as a learner goes on. The fields' names are keys in stored files."""

    hidden: dict[str, tf.Tensor]  # the model's state, from which it predicts
    carry: Carry  # the state and the influence of learning, after the last whole window
    weights: Values  # the trainable ones
    optimizer: Values
    update_stats: Sequence[tf.Tensor]  # empty unless the guard judges each update
    waiting: Steps | None  # for their window to fill
    waiting_count: tf.Tensor | None
    delayed: Steps | None  # the time steps whose targets are yet to come, the oldest first
    inputs: PreprocessorStates
    targets: PreprocessorStates
    early_targets: dict[int, tf.Tensor]  # by loss, those whose outputs wait for a look-ahead


def fresh_state(
    update: UpdateStep, feed: Feed, options: LearnerOptions, batch_size: int
) -> LearnerState:
    """Return the state of a new learner as arrays, without the weights and the optimiser."""
    model = update.model
    window_size = model.clock.hops(options.update_every)
    delay = model.clock.hops(options.delay)
    carry = map_tensors(np.asarray, update.initial_carry(batch_size))

    update_stats = []
    if options.guard:
        update_stats = [np.zeros((), model.dtype.as_numpy_dtype) for _ in UpdateStats._fields]
    waiting = waiting_count = delayed = None
    if window_size > 1:
        waiting = blank_steps(update.objective, batch_size, window_size - 1)
        # The first `delay` time steps that fall due are masked. More masked ones lead in, so that a
        # window begins with the first target: one, for a delay of 2 and a window of 3.
        waiting_count = np.array(-delay % window_size, np.int32)
    if delay:
        blank = blank_steps(update.objective, 1, 1)._replace(targets=[])
        delayed = blank.map(lambda x: np.broadcast_to(x, (batch_size, delay, *x.shape[2:])))

    early_targets = {}
    blank_targets = blank_steps(update.objective, batch_size, 1).targets
    for i, term in enumerate(update.objective.terms):
        signal = model.graph.outputs[term.output]
        if signal.is_sequence and signal.timing.look_ahead:
            y = model.clock.unfold(blank_targets[i], signal.timing)[:, :1]
            y = y.astype("float64") if i in feed.targets else y  # They are still in raw units.
            early_targets[i] = y.repeat(signal.timing.look_ahead, axis=1)

    return LearnerState(
        hidden=dict(zip(model.state_specs, carry.state, strict=True)),
        carry=carry,
        weights=[],
        optimizer=[],
        update_stats=update_stats,
        waiting=waiting,
        waiting_count=waiting_count,
        delayed=delayed,
        inputs={i: x.initial_state(batch_size) for i, x in feed.inputs.items()},
        targets={i: x.initial_state(batch_size) for i, x in feed.targets.items()},
        early_targets=early_targets,
    )
