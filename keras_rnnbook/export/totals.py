"""Running sums and counts for a runtime without float64, by compensated summation.

Float32 alone counts to 2^24 only, and loses the digits of a small step long before.
"""

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import State
from keras_rnnbook.graph import Batch, CausalModel, ChunkResult
from keras_rnnbook.ops import partition


def in_float32(model: CausalModel) -> dict[str, tf.TensorSpec]:
    """The pieces of state, and then a `<name>_low` for what rounding took off each total."""
    pieces, names = dict(model.state_specs), list(model.state_specs)
    for name in [names[i] for i in _places(model)]:
        spec = tf.TensorSpec(pieces[name].shape, tf.float32)
        pieces |= {name: spec, _checks.unique_name(f"{name}_low", pieces): spec}
    return pieces


def compensated(model: CausalModel, batch: Batch, pieces: State) -> ChunkResult:
    """A call of the model on those pieces."""
    places = _places(model)
    state, lows = partition(pieces, [len(model.state_specs), len(places)])
    computed = model(batch, state)
    if not places:
        return computed
    # From zeros, a total is the chunk's own. The converter merges what the two calls share.
    own = model(batch, [tf.zeros_like(x) if i in places else x for i, x in enumerate(state)]).state
    after, rests = list(computed.state), []
    for i, low in zip(places, lows, strict=True):
        added = own[i] + low
        after[i] = state[i] + added
        taken = after[i] - state[i]
        rest = (state[i] - (after[i] - taken)) + (added - taken)  # Knuth's two-sum
        rests.append(tf.where(abs(after[i]) < np.inf, rest, 0.0))
    return computed._replace(state=after + rests)


def _places(model: CausalModel) -> list[int]:
    places = model.split_by_rule(range(len(model.state_specs)))
    return [i for rule, own in places if rule.float64_state for i in own]
