"""Verifies the state-passing form of a model against its own `call`, before it is relied on.

Each call of the graph is probed on inputs of its own, so that no other layer can hide its fault.
Then the whole model is probed.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Tensors
from keras_rnnbook.engines import Context
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import Signals, substitute
from keras_rnnbook.graph.folding import FoldedCalls
from keras_rnnbook.graph.layer_probe import Agreement, LayerProbe
from keras_rnnbook.graph.operations import is_declared
from keras_rnnbook.graph.overrides import graph_covers_call, models_overriding_call
from keras_rnnbook.graph.rules import LayerRule, NoiseRule, NormalizationRule, StreamRule
from keras_rnnbook.graph.rules.shifts import DelayRule
from keras_rnnbook.graph.sequences import run_sequences
from keras_rnnbook.graph.step import Chunk, Input, ModelStep, NamedState, StepFunction
from keras_rnnbook.graph.timing import HopClock, Timing
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.ops import accumulation_dtype

if TYPE_CHECKING:
    from keras_rnnbook.graph.causal import CausalModel, ChunkResult

# The length of the inputs. Code that is not this library's may hide a fault behind a long lag.
_HOPS_FOR_KNOWN_CODE = 6
_HOPS_FOR_OTHER_CODE = 64


def probe_call(rule: StreamRule, training: bool) -> bool:
    """Verify one call's rule, and return whether the call has noise that the rule does not know.

    Raises:
        NotCausalError: If the rule does not reproduce the call.
    """
    layer = rule.operation
    is_built_in = isinstance(layer, Recurrent) and not _checks.is_user_defined(type(layer))
    is_known_in_training = (
        is_built_in
        or bool(rule.noises)
        or not isinstance(layer, keras.Layer)
        or isinstance(rule, NormalizationRule)
    )
    if isinstance(rule, NoiseRule | DelayRule) or (training and is_known_in_training):
        return False

    step = _RuleStep(rule, rule.training(training))
    probe = LayerProbe(
        layer,
        step.call_whole,
        [replace(signal, timing=Timing()) for signal in step.signals],
        rule.call.outputs,
        step.clock,
        keras_mask=_takes_keras_mask(rule),
        markers=() if step.state else (*verification.MISSING_VALUE_MARKERS, np.nan),
        declared_length_only=rule.needs_declared_length,
    )
    hops = _HOPS_FOR_KNOWN_CODE if is_built_in else _HOPS_FOR_OTHER_CODE
    agreement = probe.compare_step(step, hops)
    if agreement is Agreement.DIFFERS:
        raise NotCausalError(_explain_fault(step.rule, step.training)) from probe.error
    return agreement is Agreement.RANDOM and not step.rule.noises


def probe_model(causal: "CausalModel", model: keras.Model, training: bool) -> None:
    """Verify that the rules together give what the model's own `call` gives.

    Raises:
        NotCausalError: If they do not.
    """
    graph = causal.graph
    overriding_models = models_overriding_call(model)
    user_code = overriding_models + graph.traced_layers
    if training and not user_code:
        return
    if not training:
        _check_graphs_cover_calls(overriding_models)

    folds_time = any(isinstance(call.operation, FoldedCalls) for call in graph.calls)

    def call_model(inputs: Tensors) -> object:
        nested = keras.tree.pack_sequence_as(graph.input_structure, inputs)
        mode = training if training or _compat.GRAPHS_KEEP_TRAINING_ARGUMENT else None
        outputs = _compat.any_length_view(model)(nested, training=mode)
        # A reshape that names the declared length may take another, and give other rows for it.
        if folds_time and any(len(y) != len(inputs[0]) for y in keras.tree.flatten(outputs)):
            raise ValueError("The model takes only the length that it declares.")
        return outputs

    probe = LayerProbe(model, call_model, graph.inputs, graph.outputs, causal.clock)
    probe.padded = not causal.input_masking.shifts_outputs
    probe.declared_length_only = causal.needs_declared_length
    probe.remainder = causal.lengths.steps_to_add(0)
    # The substitutes for stock layers may have weights of their own, which would not vary too.
    used = {id(w) for rule in causal.rules for w in getattr(rule.operation, "weights", [])}
    probe.vary_constant_weights = used <= set(map(id, model.weights))
    hops = _HOPS_FOR_OTHER_CODE if user_code else _HOPS_FOR_KNOWN_CODE
    if training or len(causal.phases) > 1:
        # Noise is sampled for whole sequences, and a decoder starts from where its encoder ends.
        run = partial(run_sequences, causal, training=training)
        agreement = probe.compare_function(run, hops, same_noise=training)
    else:
        agreement = probe.compare_step(_ProbedModelStep(causal), hops)
    if agreement is Agreement.DIFFERS:
        names = " and ".join(map(_checks.describe, user_code or [model]))
        mode = " in training" if training else ""
        raise NotCausalError(
            f"on random inputs the `call` of {names} does not give what its layers give step by "
            f"step{mode}. Put that work into layers of the model."
        ) from probe.error


class _RuleStep(StepFunction):
    """One call's rule as a step function, as if that call came first in the model."""

    def __init__(self, rule: StreamRule, training: bool) -> None:
        self._call = rule.call
        self.signals = list(dict.fromkeys(rule.call.inputs))
        self.rule, self._timing = rule.as_first_call()
        self.training = training
        self.clock = HopClock([self._timing])
        self.hop = self.clock.hop
        self.latency = self.clock.latency
        self.inputs = _describe_inputs(self.signals)
        self.outputs = {
            f"output_{index}": self._timing if signal.is_sequence else None
            for index, signal in enumerate(rule.call.outputs)
        }
        self.state = {}
        for name, size in self.rule.state_sizes.items():
            dtype = accumulation_dtype(rule.call.outputs[0].dtype)
            self.state[name] = tf.TensorSpec((None, size), dtype)

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        tensors = dict(zip(self.signals, chunk.inputs, strict=True))
        inputs, options = substitute((self.rule.inputs, self.rule.options), tensors.get)
        context = Context(chunk.mask, self.training)
        outputs, next_state = self.rule.stream_call(inputs, [*state.values()], context, **options)
        return dict(zip(self.state, next_state, strict=True)), keras.tree.flatten(outputs)

    def call_whole(self, inputs: Tensors) -> object:
        """Make the call as the model does, and keep those steps that a stream has given by then."""
        layer = self._call.operation
        tensors = dict(zip(self.signals, inputs, strict=True))
        args, kwargs = substitute((self._call.args, self._call.kwargs), tensors.get)
        if "training" in _call_parameters(layer):
            kwargs = kwargs | {"training": self.training}
        outputs = layer(*args, **kwargs)
        timing = self._timing
        if not (timing.padding or timing.tail):
            return outputs
        return outputs[:, timing.padding : outputs.shape[1] - timing.tail]


class _ProbedModelStep(ModelStep):
    """A causal model as a step function whose outputs keep their Keras masks."""

    def __init__(self, model: "CausalModel") -> None:
        super().__init__(model, trims_warm_up=False, can_end=not model.at_input_rate)

    def _hide_masked_inputs(self, batch: Batch) -> Batch:
        return batch  # The probe puts values there that the model takes, as it may not take zeros.

    def _outputs(self, computed: "ChunkResult", batch: Batch) -> Tensors:
        return computed.outputs


def _describe_inputs(signals: Signals) -> dict[str, Input]:
    return {
        f"input_{index}": Input(signal.spec(None, None), Timing() if signal.is_sequence else None)
        for index, signal in enumerate(signals)
    }


def _call_parameters(operation: object) -> Collection[str]:
    return _compat.call_parameters(operation) if isinstance(operation, keras.Layer) else ()


def _takes_keras_mask(rule: StreamRule) -> bool:
    """Return whether Keras would hand the mask of a sequence of vectors to the layer's `call`."""
    layer = rule.operation
    if "mask" not in _call_parameters(layer) or "mask" in rule.call.kwargs:
        return False
    x = rule.call.inputs[0]
    # An older Keras drops the mask when it casts an input.
    keeps_mask = layer.supports_masking and x.dtype == layer.input_dtype
    return keeps_mask and x.is_sequence and len(x.shape) == 3


def _check_graphs_cover_calls(overriding_models: Sequence[keras.Model]) -> None:
    for model in overriding_models:
        if not graph_covers_call(model):
            raise NotCausalError(
                f"the `call` of {_checks.describe(model)} does work that its graph cannot hold. "
                "Write it with `keras.ops` in `call`, or put it into a layer of the model."
            )


def _explain_fault(rule: StreamRule, training: bool) -> str:
    """Return the end of the message for a call that its rule does not reproduce."""
    mode = " in training mode" if training else ""
    if isinstance(rule, LayerRule) and _checks.is_user_defined(rule.layer.stream_call):
        return (
            f"on random inputs{mode} `stream_call` of {rule.call} does not give what its `call` "
            "gives. It must start from a state of zeros, and pass over the steps at which "
            "`context.mask` is False. A sequence that it returns needs an axis of features. If "
            "that has other steps than its input, set `stream_hop` and `stream_latency`."
        )
    if is_declared(rule.operation):
        advice = (
            "So `per_step = True` does not hold. If it remembers earlier steps, make it an "
            "`rb.Streamable`"
        )
    elif rule.training(False):
        advice = "The graph calls it with `training=True`; leave that argument out"
    else:
        advice = (
            "Give it an `activation`, and any `call` of its own, that treat each time step of "
            "each batch element alone, or use whole sequences"
        )
    return f"on random inputs{mode} {rule.call} looks across steps or batch elements. {advice}."
