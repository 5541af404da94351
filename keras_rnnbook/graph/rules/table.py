"""Which rule a call follows. A name says where to look, and the probe then decides."""

from collections.abc import Callable

import keras

from keras_rnnbook import _checks, verification
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.operations import family_of, is_declared, is_per_step, is_stock
from keras_rnnbook.graph.rules import reductions, windows
from keras_rnnbook.graph.rules.base import (
    LayerRule,
    NoiseRule,
    NormalizationRule,
    OverriddenCallRule,
    StreamRule,
    unwrap,
)
from keras_rnnbook.graph.tracing import NOISE
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.stock import find_conversion_obstacle, is_stock_recurrent
from keras_rnnbook.layers.streamable import NotCausalError, Streamable

# For stock operations, by their exact class: a subclass may compute anything.
_FAMILIES: dict[str, Callable[[Call], StreamRule | None]] = {
    "Conv DepthwiseConv SeparableConv AveragePooling MaxPooling STFTSpectrogram": windows.sliding,
    "Cropping": windows.cropping,
    "ZeroPadding Pad": windows.zero_padding,
    "Reshape": windows.reshaping,
    "GlobalAveragePooling GlobalMaxPooling": reductions.global_pooling,
    "Amax Amin Max Mean Min Sum": reductions.reduction,
    "GetItem": lambda call: reductions.last_step(call) or windows.slicing(call),
}
_MAKERS = {name: make for names, make in _FAMILIES.items() for name in names.split()}


def find_rule(call: Call) -> StreamRule:
    """The rule for a call, or a refusal that names it."""
    operation, inner, timed = call.operation, unwrap(call.operation), bool(call.aligned_with)
    for part in verification.layers_of(operation):
        if getattr(part, "stateful", False) and not (timed and isinstance(operation, Recurrent)):
            raise NotCausalError(f"{call} hides a state. {_advice(call)}")
    if isinstance(inner, NOISE) and is_stock(inner):
        return NoiseRule(call)
    if timed and isinstance(operation, Recurrent) and _is_overridden(operation):
        return OverriddenCallRule(call)
    if isinstance(operation, Streamable):
        return LayerRule(call) if timed else StreamRule(call)
    if is_per_step(call) if timed else is_stock(operation) or is_declared(operation):
        normalizes = type(operation) is keras.layers.BatchNormalization
        return NormalizationRule(call) if normalizes else StreamRule(call)
    if rule := _stock_rule(call):
        return rule
    if is_stock_recurrent(operation):
        raise NotCausalError(f"{call} is a stock layer. {_advice(call)}")
    if type(operation) is keras.layers.Flatten:
        raise NotCausalError(
            f"{call} looks across steps, and a stream has no fixed number of them. Use whole "
            "sequences, or in its place global pooling or a recurrent layer."
        )
    if is_stock(operation) and not isinstance(operation, keras.layers.Lambda):
        raise NotCausalError(
            f"{call} looks across steps, or is not known not to. Use whole sequences: untruncated "
            "BPTT, and an export without streaming. If it does treat each step of each row alone, "
            "put it into a layer with `per_step = True`."
        )
    raise NotCausalError(
        f"{call} looks across steps, or is not known not to. If a layer treats each step of each "
        "row alone, declare that with `per_step = True` on its class or on the instance. If it "
        "remembers earlier steps or cuts frames, make it an `rb.Streamable`."
    )


def _stock_rule(call: Call) -> StreamRule | None:
    operation, make = call.operation, _MAKERS.get(family_of(call.operation))
    if isinstance(operation, keras.Layer):
        fits = getattr(operation, "data_format", "channels_last") == "channels_last"
    else:
        fits = len(call.inputs) == 1 and make not in (windows.sliding, windows.cropping)
    return (
        make(call) if make and fits and is_stock(operation) and call.inputs[0].is_sequence else None
    )


def _advice(call: Call) -> str:
    """`rb.convert` is advised only where it helps."""
    if is_stock_recurrent(operation := call.operation) and not (
        reason := find_conversion_obstacle(operation)
    ):
        by_hand = " If it cannot, put one of `rb.layers` in its place." if call.owner else ""
        return f"`rb.convert(model)` rebuilds it.{by_hand}"
    why = f"It has no counterpart: {reason} " if is_stock_recurrent(operation) else ""
    return (
        f"{why}Use whole sequences: untruncated BPTT, and an export without streaming. Or write it "
        "as a cell with a flat state, or as an `rb.Streamable`."
    )


def _is_overridden(layer: Recurrent) -> bool:
    return _checks.overrides_call(layer) and not _checks.is_user_defined(layer.stream_call)
