"""Which rule carries masks through a call. Whatever is not known here is found by trials."""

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
    is_declared,
    is_elementwise,
    is_per_step,
    is_stock,
)
from keras_rnnbook.layers.masking import MaskedMean
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.layers.time_distributed import is_time_distributed

# For stock layers and operations, by their exact class: a subclass may compute anything.
_FAMILIES: dict[str, Callable[[Call], MaskRule | None]] = {
    "Conv DepthwiseConv SeparableConv AveragePooling MaxPooling STFTSpectrogram": windows.sliding,
    "Conv1DTranspose Conv2DTranspose": windows.transposed,
    "UpSampling": windows.repeating,
    "Cropping": windows.cropping,
    "ZeroPadding Pad": windows.zero_padding,
    "Reshape": windows.reshaping,
    "GetItem": windows.slicing,
    "Flip": windows.flipping,
    "Concatenate": windows.chaining,
    "GlobalAveragePooling GlobalMaxPooling": reductions.global_pooling,
    " ".join(reductions.NEUTRAL): reductions.reduction,
    "Activation": reductions.activation,
    "AdditiveAttention Attention GroupedQueryAttention MultiHeadAttention": AttentionRule,
}
_MAKERS = {name: make for names, make in _FAMILIES.items() for name in names.split()}
_LAYERS_ONLY = (windows.sliding, windows.repeating, windows.cropping, windows.reshaping)


def known_rule(call: Call) -> MaskRule | None:
    operation = call.operation
    if is_masking_layer(operation):
        return MaskingLayerRule(call)
    if type(operation) is keras.layers.Normalization and not _has_statistics(operation):
        return RefusingRule(
            call, "has a mean or a variance that is NaN. Adapt it on unpadded steps"
        )
    if is_time_distributed(operation) and not embedding_of(operation):
        return None
    if embedding_of(operation) or is_declared(operation):
        return PerStepRule(call)
    if _is_recurrent(operation):
        return RecurrentRule(call)
    if type(operation) is MaskedMean:
        return MaskRule(call)
    if not is_stock(operation) or verification.contains_user_code(operation):
        return None
    rank = max(len(x.shape) for x in call.inputs)
    if (rank > 2 or is_elementwise(operation)) and is_per_step(call):
        return PerStepRule(call)
    if type(operation) is keras.layers.Flatten and None not in call.inputs[0].shape[1:]:
        return FixedLengthRule(call) if np.prod(call.inputs[0].shape[2:]) > 1 else None
    make = _MAKERS.get(family_of(operation))
    if isinstance(operation, keras.Layer):
        fits = getattr(operation, "data_format", "channels_last") == "channels_last"
    else:
        fits = make not in _LAYERS_ONLY and (len(call.inputs) == 1 or make is windows.chaining)
    return make(call) if make and fits else None


def _is_recurrent(operation: object) -> bool:
    if not (isinstance(operation, Recurrent) or is_stock_recurrent(operation)):
        return False
    layers = [
        x for x in verification.layers_of(operation) if x is operation or is_stock_recurrent(x)
    ]
    return not any(map(_checks.overrides_call, layers))


def _has_statistics(layer: keras.Layer) -> bool:
    given = [x for x in (layer.input_mean, layer.input_variance) if x is not None]
    values = verification.run_isolated(lambda: [np.asarray(x) for x in (*given, *layer.weights)])
    return all(np.isfinite(x).all() for x in values)
