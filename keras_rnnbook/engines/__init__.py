"""The ways to run a cell over time, and the choice between them."""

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
