"""Chooses the streaming rule for each call of a graph, or refuses the call.

To make one more of Keras's stock layers or operations stream:

1. If it treats each time step alone, its operations usually show that. Otherwise, or to save that
   trace, add its class name to the lists in `graph/operations.py`.
2. Otherwise write a function from its `Call` to a rule, and enter that in `_RULE_FACTORIES` below.
   The function returns None for settings that cannot stream. Often an existing rule serves:
   `WindowRule` for outputs that read a fixed span of input steps, and `ReductionRule` for a mean, a
   sum or an extreme over time. Any other memory needs a subclass of `StreamRule`, with
   `stream_state` and `stream_call`.
3. Add a case with the layer, its hop and its latency to `FRONTS` in `tests/reference/fronts.py`.

A layer of your own needs no entry here: see `graph/__init__.py`. A class name only says which rule
to try. `CausalModel` verifies every rule against the layer's own `call` before it is used, so a
wrong rule gives an error and not wrong numbers.
"""

from collections.abc import Callable
from contextlib import suppress

import keras

from keras_rnnbook import _checks, verification
from keras_rnnbook.graph.axes import AxisError, MixingError
from keras_rnnbook.graph.calls import Call, unwrap
from keras_rnnbook.graph.operations import (
    family_of,
    is_channels_last,
    is_declared,
    is_per_step,
    is_stock,
)
from keras_rnnbook.graph.rules import framing, reductions, shifts, upsampling, windows
from keras_rnnbook.graph.rules.base import StreamRule
from keras_rnnbook.graph.rules.layers import LayerRule, OverriddenCallRule
from keras_rnnbook.graph.rules.traced import TracedRule, check_functions, traced_rule
from keras_rnnbook.graph.rules.training_mode import NoiseRule, NormalizationRule
from keras_rnnbook.graph.tracing import NOISE_LAYERS
from keras_rnnbook.layers.log_mel import LogMel
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.stock import find_conversion_obstacle, is_stock_recurrent
from keras_rnnbook.layers.streamable import NotCausalError, Streamable

# The keys are the names of Keras's classes without "1D", "2D" or "3D". A `keras.ops` function has
# a class too: `Mean` for `keras.ops.mean`, and `GetItem` for `x[...]`. A subclass matches only if
# it overrides nothing that computes.
_RULE_FACTORIES: dict[str, Callable[[Call], StreamRule | None]] = {
    "AveragePooling": windows.sliding_window_rule,
    "Conv": windows.sliding_window_rule,
    "DepthwiseConv": windows.sliding_window_rule,
    "MaxPooling": windows.sliding_window_rule,
    "SeparableConv": windows.sliding_window_rule,
    "STFTSpectrogram": windows.sliding_window_rule,
    "ConvTranspose": upsampling.transposed_convolution_rule,
    "Repeat": upsampling.repeat_rule,
    "UpSampling": upsampling.upsampling_rule,
    "Cropping": shifts.cropping_rule,
    "Pad": shifts.zero_padding_rule,
    "ZeroPadding": shifts.zero_padding_rule,
    "ExtractSequences": framing.extract_sequences_rule,
    "Reshape": lambda call: framing.reshape_rule(call) or reductions.only_step_rule(call),
    "GetItem": lambda call: reductions.one_step_rule(call) or shifts.slice_rule(call),
    "Flatten": reductions.only_step_rule,
    "Squeeze": reductions.only_step_rule,
    "GlobalAveragePooling": reductions.global_pooling_rule,
    "GlobalMaxPooling": reductions.global_pooling_rule,
    "Amax": reductions.time_reduction_rule,
    "Amin": reductions.time_reduction_rule,
    "Max": reductions.time_reduction_rule,
    "Mean": reductions.time_reduction_rule,
    "Min": reductions.time_reduction_rule,
    "Sum": reductions.time_reduction_rule,
}
# These read a layer's attributes, which the `keras.ops` classes of the same names lack.
_FACTORIES_FOR_LAYERS_ONLY = (
    windows.sliding_window_rule,
    upsampling.transposed_convolution_rule,
    shifts.cropping_rule,
)


def find_rule(call: Call) -> StreamRule:
    """Return the streaming rule for a call.

    Raises:
        NotCausalError: If the call is not known to be causal. The message names it.
    """
    operation = call.operation
    reads_sequence = bool(call.aligned_with)
    is_recurrent = reads_sequence and isinstance(operation, Recurrent)
    is_stateful = any(getattr(x, "stateful", False) for x in verification.layers_of(operation))
    if is_stateful and not is_recurrent:
        raise NotCausalError(f"{call} hides a state. {_advice_on_state(call)}")

    inner = unwrap(operation)
    if isinstance(inner, NOISE_LAYERS) and is_stock(inner):
        return NoiseRule(call)
    if is_recurrent and _overrides_only_call(operation):
        return OverriddenCallRule(call)
    if isinstance(operation, Streamable):
        return LayerRule(call) if reads_sequence else StreamRule(call)
    if is_stock(operation) and not is_declared(operation):
        check_functions(call)
    if is_declared(operation) and _may_drop_time(call):
        with suppress(AxisError):
            traced = TracedRule(call, find_rule)
            if traced.reads_only_batch_size:
                return traced
    if _needs_no_state(call):
        if type(operation) is keras.layers.BatchNormalization:
            return NormalizationRule(call)
        return StreamRule(call)
    if type(operation) is LogMel and reads_sequence:
        return windows.SlidingWindowRule(call)
    rule = _rule_from_table(call)
    if rule is not None:
        return rule
    if is_stock_recurrent(operation) and not find_conversion_obstacle(operation):
        raise NotCausalError(f"{call} is a stock layer. {_advice_on_state(call)}")
    if type(operation) is keras.layers.Flatten and reads_sequence:
        raise NotCausalError(
            f"{call} looks across steps, and a stream has no fixed number of them. Use whole "
            "sequences, or in its place global pooling or a recurrent layer."
        )
    try:
        return traced_rule(call, find_rule)
    except AxisError as fault:
        raise NotCausalError(_explain_refusal(call, fault)) from fault.__cause__


def _may_drop_time(call: Call) -> bool:
    """Return whether a call reads a sequence, and no output is plainly one of the same length."""
    lengths = {x.shape[1] for x in call.inputs if x.is_sequence}
    return bool(lengths) and not any(
        y.shape[1:2] == (None,) or (len(y.shape) > 2 and y.shape[1] in lengths)
        for y in call.outputs
    )


def _overrides_only_call(layer: Recurrent) -> bool:
    """Return whether a user has overridden `call` without writing a `stream_call` to match."""
    return _checks.overrides_call(layer) and not _checks.is_user_defined(layer.stream_call)


def _needs_no_state(call: Call) -> bool:
    """Return whether a call can simply be made on each chunk."""
    if call.aligned_with:
        return is_per_step(call)
    return is_stock(call.operation) or is_declared(call.operation)


def _rule_from_table(call: Call) -> StreamRule | None:
    """Return the rule for a stock call whose first input is a sequence, if the table has one."""
    operation = call.operation
    make_rule = _RULE_FACTORIES.get(family_of(operation))
    if make_rule is None or not is_stock(operation) or not call.inputs[0].is_sequence:
        return None
    if isinstance(operation, keras.Layer):
        applies = is_channels_last(operation)
    else:
        applies = len(call.inputs) == 1 and make_rule not in _FACTORIES_FOR_LAYERS_ONLY
    return make_rule(call) if applies else None


def _explain_refusal(call: Call, fault: AxisError) -> str:
    """Return why a call has no rule, and what the user can do about it."""
    operation = call.operation
    if is_stock_recurrent(operation):
        return f"{call} is a stock layer, and {fault}. {_advice_on_state(call)}"
    is_users = not is_stock(operation) or isinstance(operation, keras.layers.Lambda)
    if isinstance(fault, MixingError):
        advice = "Use whole sequences: untruncated BPTT, and an export without streaming."
        if is_users or call.owner:
            advice += (
                " If it only remembers earlier steps or cuts frames, make it an `rb.Streamable`. "
                "Do not declare `per_step = True`, which does not hold for it."
            )
        return f"{call} looks across steps or batch elements: {fault}. {advice}"
    if not is_users:
        return (
            f"{call} looks across steps, or is not known not to: {fault}. Use whole sequences: "
            "untruncated BPTT, and an export without streaming. If it does treat each step of each "
            "sequence alone, put it into a layer with `per_step = True`."
        )
    return (
        f"{call} looks across steps, or is not known not to: {fault}. If a layer treats each step "
        "of each sequence alone, declare that with `per_step = True` on its class or on the "
        "instance. If it remembers earlier steps or cuts frames, make it an `rb.Streamable`."
    )


def _advice_on_state(call: Call) -> str:
    """Return advice on a layer whose state is out of reach. It names `rb.convert` if that helps."""
    alternatives = (
        "Use whole sequences: untruncated BPTT, and an export without streaming. Or write it as a "
        "cell with a flat state, or as an `rb.Streamable`."
    )
    if not is_stock_recurrent(call.operation):
        return alternatives
    obstacle = find_conversion_obstacle(call.operation)
    if obstacle:
        return f"It has no counterpart: {obstacle} {alternatives}"
    if call.owner:
        return "`rb.convert(model)` rebuilds it. If it cannot, put one of `rb.layers` in its place."
    return "`rb.convert(model)` rebuilds it."
