"""The functions that unroll a cell over time, and the policies that select one of them.

A layer describes its work as `UnrollInputs`, and runs it by

    unroll = current_policy().select_unroll(inputs)
    result = unroll(inputs)
"""

from keras_rnnbook.engines import unrolls
from keras_rnnbook.engines.policy import (
    PORTABLE,
    StaticUnrollPolicy,
    UnrollPolicy,
    current_policy,
    policy_for,
    use_policy,
)
from keras_rnnbook.engines.types import Context, Transition, Transitions, UnrollInputs, UnrollResult
