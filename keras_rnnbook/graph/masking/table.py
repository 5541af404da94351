"""Chooses the mask rule for a call whose behaviour is known.

A call without an entry here still works: `UnknownCallRule` finds a strategy for it by running it.
An entry saves that search, and can be faster than any strategy. To add one, write a function from
the `Call` to a `MaskRule`, and enter it in `_RULE_FACTORIES`. These rules are not verified at run
time, so also add a case to the parts in `tests/reference/padded.py`.
"""

from collections.abc import Callable

import keras
import numpy as np

from keras_rnnbook import _checks, verification
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.ids import embedding_of
from keras_rnnbook.graph.masking import reductions, windows
from keras_rnnbook.graph.masking.attention import AttentionRule
from keras_rnnbook.graph.masking.base import FixedLengthRule, MaskRule, RecurrentRule, RefusingRule
from keras_rnnbook.graph.masking.per_step import MaskingLayerRule, PerStepRule, is_masking_layer
from keras_rnnbook.graph.operations import (
    family_of,
    is_channels_last,
    is_declared,
    is_elementwise,
    is_per_step,
    is_stock,
)
from keras_rnnbook.layers.log_mel import LogMel
from keras_rnnbook.layers.masking import MaskedMean
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.layers.time_distributed import is_time_distributed

# The keys are the names of Keras's classes without "1D", "2D" or "3D". Subclasses never
# match, because they may compute anything. A function returns None for settings it cannot handle.
_RULE_FACTORIES: dict[str, Callable[[Call], MaskRule | None]] = {
    "AveragePooling": windows.sliding_window_rule,
    "Conv": windows.sliding_window_rule,
    "DepthwiseConv": windows.sliding_window_rule,
    "MaxPooling": windows.sliding_window_rule,
    "SeparableConv": windows.sliding_window_rule,
    "STFTSpectrogram": windows.sliding_window_rule,
    "ConvTranspose": windows.transposed_convolution_rule,
    "UpSampling": windows.upsampling_rule,
    "Cropping": windows.cropping_rule,
    "Pad": windows.zero_padding_rule,
    "ZeroPadding": windows.zero_padding_rule,
    "Reshape": windows.reshape_rule,
    "GetItem": windows.index_rule,
    "Flip": windows.flip_rule,
    "Concatenate": windows.concatenation_rule,
    "GlobalAveragePooling": reductions.global_pooling_rule,
    "GlobalMaxPooling": reductions.global_pooling_rule,
    **dict.fromkeys(reductions.REDUCTIONS, reductions.reduction_rule),
    "Activation": reductions.activation_rule,
    "AdditiveAttention": AttentionRule,
    "Attention": AttentionRule,
    "GroupedQueryAttention": AttentionRule,
    "MultiHeadAttention": AttentionRule,
}
# These read a layer's attributes, which the `keras.ops` classes of the same names lack.
_FACTORIES_FOR_LAYERS_ONLY = (
    windows.sliding_window_rule,
    windows.upsampling_rule,
    windows.cropping_rule,
    windows.reshape_rule,
)


def find_known_rule(call: Call) -> MaskRule | None:
    """Return the mask rule for a call, or None if its behaviour has to be found by running it."""
    operation = call.operation
    if is_masking_layer(operation):
        return MaskingLayerRule(call)
    if type(operation) is keras.layers.Normalization and not _has_finite_statistics(operation):
        return RefusingRule(
            call, "has a mean or a variance that is NaN. Adapt it on unpadded steps"
        )
    if embedding_of(operation):
        return PerStepRule(call)
    if is_time_distributed(operation):
        return None
    if is_declared(operation):
        return PerStepRule(call)
    if _is_plain_recurrent(operation):
        return RecurrentRule(call)
    if type(operation) is MaskedMean:
        return MaskRule(call)
    if type(operation) is LogMel:
        return windows.sliding_window_rule(call)
    if not is_stock(operation) or verification.contains_user_code(operation):
        return None

    has_feature_axis = any(len(x.shape) > 2 for x in call.inputs)
    if (has_feature_axis or is_elementwise(operation)) and is_per_step(call):
        return PerStepRule(call)
    input_shape = call.inputs[0].shape
    if type(operation) is keras.layers.Flatten and None not in input_shape[1:]:
        # With a single feature, the flattened axis is still time.
        return FixedLengthRule(call) if np.prod(input_shape[2:]) > 1 else None
    return _rule_from_table(call)


def _rule_from_table(call: Call) -> MaskRule | None:
    make_rule = _RULE_FACTORIES.get(family_of(call.operation))
    if make_rule is None:
        return None
    if isinstance(call.operation, keras.Layer):
        applies = is_channels_last(call.operation)
    elif make_rule in _FACTORIES_FOR_LAYERS_ONLY:
        applies = False
    else:
        applies = len(call.inputs) == 1 or make_rule is windows.concatenation_rule
    return make_rule(call) if applies else None


def _is_plain_recurrent(operation: object) -> bool:
    """Return whether an operation is a recurrent layer in which no user has overridden `call`."""
    if not (isinstance(operation, Recurrent) or is_stock_recurrent(operation)):
        return False
    inner = filter(is_stock_recurrent, verification.layers_of(operation))
    return not any(map(_checks.overrides_call, [operation, *inner]))


def _has_finite_statistics(layer: keras.layers.Normalization) -> bool:
    """Return whether a normalization's statistics are finite. Adapting on padding spoils them."""
    given = [x for x in (layer.input_mean, layer.input_variance) if x is not None]
    values = verification.run_isolated(lambda: [np.asarray(x) for x in (*given, *layer.weights)])
    return all(np.isfinite(x).all() for x in values)
