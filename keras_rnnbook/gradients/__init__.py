"""Truncated BPTT, RTRL and SnAp-1, as pure functions of the weights and a window of time steps.

Read `window.py` first. It differentiates a `PureModel` over a window, and an `Influence` adds the
part of the gradient that comes from before it. The methods differ only in that influence.
"""

from keras_rnnbook.gradients.influence import Block
from keras_rnnbook.gradients.methods import BPTT, MEMORY_LIMIT, RTRL, GradientMethod, SnAp1
from keras_rnnbook.gradients.pure import PureModel
from keras_rnnbook.gradients.rtrl import ExactInfluence
from keras_rnnbook.gradients.window import (
    Carry,
    GradientSums,
    LossSum,
    WindowGradient,
    WindowResult,
)
