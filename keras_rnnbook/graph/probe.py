"""Holds the state-passing form to the model's own `call`, on numbers, before it is relied on.

Each call of the graph is tried on inputs of its own, so that no other layer can hide its fault,
and then the whole model. A trial runs in chunks, beside other rows, so it also shows an output
that depends on a later step or on another row.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse, pairwise
from math import prod
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Arrays, Mask, State, Tensors
from keras_rnnbook.engines import Context
from keras_rnnbook.graph.calls import Signals, padding_value, substitute, vocabulary_size
from keras_rnnbook.graph.operations import is_declared
from keras_rnnbook.graph.overrides import graph_covers_call, models_overriding_call
from keras_rnnbook.graph.rules import LayerRule, NoiseRule, NormalizationRule, StreamRule
from keras_rnnbook.graph.timing import HopClock
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.ops import accumulation_dtype

if TYPE_CHECKING:
    from keras_rnnbook.graph.causal import CausalModel

_ROWS, _FEW_STEPS, _STEPS = 3, 6, 64
_MORE_STEPS = (60, 960)  # for a layer that refuses those, as one that cuts frames may
_VALUES = 2**14  # in a row, past which the steps get fewer


def probe_call(rule: StreamRule, training: bool) -> bool:
    """Refuses a call that its rule does not reproduce. Says whether the call is random."""
    call, layer, mode = rule.call, rule.operation, rule.training(training)
    built_in = isinstance(layer, Recurrent) and not _checks.is_user_defined(type(layer))
    known = built_in or rule.noises or not isinstance(layer, keras.Layer)
    known = known or isinstance(rule, NormalizationRule)
    if isinstance(rule, NoiseRule) or (training and known):
        return False
    inputs, (rule, timing) = list(dict.fromkeys(call.inputs)), rule.as_first_call()
    parameters = _compat.call_parameters(layer) if isinstance(layer, keras.Layer) else []
    masked = "mask" in parameters and layer.supports_masking and "mask" not in call.kwargs
    masked = masked and inputs[0].dtype == layer.input_dtype  # In an older Keras a cast drops it.

    def whole(xs: Tensors) -> Any:
        args, kwargs = substitute((call.args, call.kwargs), dict(zip(inputs, xs, strict=True)).get)
        y = layer(*args, **kwargs | {"training": mode} if "training" in parameters else kwargs)
        return y[:, timing.padding :] if timing.padding else y

    def chunk(xs: Tensors, state: State, mask: Mask) -> tuple[Any, State]:
        own, options = substitute(
            (rule.inputs, rule.options), dict(zip(inputs, xs, strict=True)).get
        )
        return rule.stream_call(own, state, Context(mask, mode), **options)

    def zeros(rows: int) -> State:
        return [
            tf.zeros((rows, n), accumulation_dtype(call.outputs[0].dtype))
            for n in rule.state_sizes.values()
        ]

    outputs = [replace(y, timing=timing) for y in call.outputs]
    trial = Trial(layer, inputs, outputs, whole, chunk, zeros, HopClock([timing]), masked=masked)
    trial.marks = () if rule.state_sizes else (*verification.MISSING_VALUE_MARKERS, np.nan)
    verdict = trial.run(_FEW_STEPS if built_in else _STEPS)
    if verdict == "differs":
        raise NotCausalError(_fault(rule, mode)) from trial.error
    return verdict == "random" and not rule.noises


def probe_model(causal: "CausalModel", model: keras.Model, training: bool) -> None:
    """Refuses a model whose own `call` gives something else than its calls' rules together."""
    graph, owners = causal.graph, models_overriding_call(model) + causal.graph.traced_layers
    if training and not owners:
        return
    if not training and (
        owner := next(filterfalse(graph_covers_call, models_overriding_call(model)), None)
    ):
        raise NotCausalError(
            f"the `call` of {_checks.describe(owner)} does work that its graph cannot hold. Write "
            "it with `keras.ops` in `call`, or put it into a layer of the model."
        )

    def whole(xs: Tensors) -> Any:
        x = keras.tree.pack_sequence_as(graph.input_structure, xs)
        mode = training if training or _compat.GRAPHS_KEEP_TRAINING_ARGUMENT else None
        return _compat.any_length_view(model)(x, training=mode)

    def chunk(xs: Tensors, state: State, mask: Mask) -> tuple[Any, State]:
        if not cut:
            return causal.run_sequences(xs, training=training), state
        return causal(causal.make_ragged_batch(xs, mask), state)[:2]

    # A decoder starts from where its encoder ends, and noise is drawn for a whole batch.
    cut = len(causal.phases) == 1 and not training
    ends = graph.inputs, graph.outputs
    trial = Trial(model, *ends, whole, chunk, causal.initial_state, causal.clock, cut, padded=True)
    # An export's stand-ins have weights of their own, which would not vary with the model's.
    used = {id(w) for rule in causal.rules for w in getattr(rule.operation, "weights", [])}
    trial.lively = used <= set(map(id, model.weights))
    if trial.run(_STEPS if owners else _FEW_STEPS, training) == "differs":
        names = " and ".join(map(_checks.describe, owners or [model]))
        raise NotCausalError(
            f"on random inputs the `call` of {names} does not give what its layers give step by "
            f"step{' in training' * training}. Put that work into layers of the model."
        ) from trial.error


@dataclass
class Trial:
    layer: object
    inputs: Signals
    outputs: Signals
    whole: Callable[[Tensors], Any]
    chunk: Callable[[Tensors, State, Mask], tuple[Any, State]]
    zeros: Callable[[int], State]
    clock: HopClock
    cut: bool = True
    masked: bool = False  # whether to hang a Keras mask on the first sequence
    padded: bool = False  # whether to pad the inputs as the model expects it
    lively: bool = True  # as `verification.sandbox` takes it
    marks: Sequence[float] = ()  # values to try at every other step, as a gap filler needs them
    error: Exception | None = None  # from a chunk

    def run(self, steps: int, strict: bool = False) -> str:
        """The verdict: "agrees", "differs", or "random" if two calls of its own differ.

        If `strict`, it must agree even so, as it does when both sides draw from the same seeds.
        """
        return verification.run_isolated(lambda: self._verdict(steps, strict))

    def _verdict(self, steps: int, strict: bool) -> str:
        close = verification.default_tolerance(
            self.layer, [x.dtype for x in (*self.inputs, *self.outputs)]
        )
        for xs, others, expected in self._cases(steps):
            try:
                found = self._in_chunks(xs, others, expected)
            except Exception as error:  # as a layer does that needs its whole length
                self.error = error
                return "differs"

            def nudged(nudge: verification.Perturbation, xs: Arrays = xs) -> Arrays:
                return self._at_once(xs, nudge)[0]

            if not verification.outputs_agree(found, expected, close):
                once, again = self._at_once(xs, times=2)
                if not strict and not verification.outputs_agree(again, once, close):
                    return "random"
                if not verification.outputs_agree(found, expected, close, nudged):
                    return "differs"
            if all(map(verification.magnitude, expected)) and not verification.contains_user_code(
                self.layer
            ):
                break
        return "agrees"

    def _cases(self, steps: int) -> Iterator[tuple[Arrays, Arrays, Arrays]]:
        """Inputs that the layer takes, as many other ones, and its outputs for the former."""
        generator, timed = np.random.default_rng(0), [x for x in self.inputs if x.is_sequence]
        width = max((prod(n or 1 for n in x.shape[2:]) for x in timed), default=1)
        hop, lead = self.clock.hop, self.clock.hops(self.clock.latency)
        lengths = [(lead + max(min(steps, _VALUES // (width * hop)), 4)) * hop]
        lengths += {x.shape[1] for x in timed} - {None} or [(lead + n) * hop for n in _MORE_STEPS]
        rows = next((x.shape[0] for x in self.inputs if x.shape and x.shape[0]), _ROWS)
        plain = [(domain, None) for domain in range(len(verification.DOMAINS))]
        for domain, mark in [*plain, *((1, mark) for mark in self.marks)]:
            for length in lengths:
                xs = self._made_up(rows, length, domain, generator, mark)
                others = self._made_up(rows, length, domain, generator, None)
                try:
                    (expected,) = self._at_once(xs)
                except Exception:  # outside its domain
                    continue
                if mark is None or all(map(_is_finite, expected)):
                    yield xs, others, expected
                break

    def _made_up(
        self, rows: int, steps: int, domain: int, generator: Any, mark: float | None
    ) -> Arrays:
        """The inputs, and last a mask."""
        xs, valid = [], np.ones((rows, steps), bool)
        hop = self.clock.hop if self.padded else 1
        valid[1:, :hop] = valid[::2, 2 * hop : 3 * hop] = domain != 0 or steps < 3 * hop
        for x in self.inputs:
            shape = [n or _ROWS for n in x.spec(rows, steps).shape] if x.shape else []
            xs.append(verification.made_up(shape, x.dtype, domain, generator, vocabulary_size(x)))
            if x.is_sequence and (value := padding_value(x)) is not None:
                xs[-1][xs[-1] == value] = 1
                if self.padded:
                    xs[-1][~valid] = value
            if mark is not None and x.is_sequence and xs[-1].dtype.kind == "f":
                xs[-1][:, 1::2] = mark
        return [*xs, valid]

    def _tensors(self, xs: Arrays) -> Tensors:
        tensors = [tf.constant(x) for x in xs[:-1]]
        if self.masked and self.inputs[0].is_sequence and len(self.inputs[0].shape) == 3:
            _compat.set_mask(tensors[0], tf.constant(xs[-1]))
        return tensors

    def _at_once(self, xs: Arrays, nudge: Any = None, times: int = 1) -> list[Arrays]:
        xs = [np.where(np.isin(x, self.marks), x, nudge(x)) for x in xs] if nudge else xs
        with verification.sandbox(self.layer, self.lively, nudge=nudge):
            results = []
            for _ in range(times):
                results.append(verification.to_arrays(self.whole(self._tensors(xs))))
                for variable in verification.state_variables(self.layer):
                    variable.assign(tf.zeros(variable.shape, variable.dtype))
            return results

    def _in_chunks(self, xs: Arrays, others: Arrays, expected: Arrays) -> Arrays:
        """What `_at_once` gives, with a foreign row put first. The last row makes room for it."""
        rows, steps = xs[-1].shape
        timed = [x.is_sequence for x in self.inputs] + [True]
        if not self.cut:
            with verification.sandbox(self.layer, self.lively):
                mask = tf.ones((rows, steps), tf.bool)
                return verification.to_arrays(
                    self.chunk(self._tensors(xs), self.zeros(rows), mask)[0]
                )

        def shifted(first: np.ndarray, rest: np.ndarray) -> np.ndarray:
            return np.concatenate([first[:1], rest[:-1]]) if has_rows(rest) else rest

        def has_rows(x: np.ndarray) -> bool:
            return rows > 1 and x.shape[:1] == (rows,)

        cuts = self.clock.uneven_chunk_edges(steps) if any(timed[:-1]) else [0, steps]
        skipped = others if self.zeros(1) else None
        found = self._streamed(list(map(shifted, others, xs)), timed, cuts, skipped)
        pairs = zip(found, expected, strict=True)
        return [np.concatenate([y[1:], own[-1:]]) if has_rows(y) else y for y, own in pairs]

    def _streamed(
        self, xs: Arrays, timed: list[bool], cuts: Sequence[int], skipped: Arrays | None
    ) -> Arrays:
        """Each chunk after the first begins with a hop of `skipped`, which is masked."""
        state, parts = self.zeros(len(xs[-1])), []
        for start, stop in pairwise(cuts):
            extra = self.clock.hop * (skipped is not None and start > 0)
            part = [
                np.concatenate([other[:, :extra], x[:, start:stop]], axis=1) if own else x
                for x, other, own in zip(xs, skipped or xs, timed, strict=True)
            ]
            mask = np.broadcast_to(np.arange(extra + stop - start) >= extra, part[-1].shape)
            with verification.sandbox(self.layer, self.lively):
                outputs, state = self.chunk(self._tensors(part), state, tf.constant(mask))
            pairs = zip(self.outputs, verification.to_arrays(outputs), strict=True)
            parts.append([y[:, extra // x.timing.hop :] if x.is_sequence else y for x, y in pairs])
        return [
            # A sequence that was taken for a summary fails to stack.
            self.clock.trim(np.hstack(ys), x.timing, cuts[-1])
            if x.is_sequence
            else np.stack(ys)[-1, ...]
            for x, *ys in zip(self.outputs, *parts, strict=True)
        ]


def _is_finite(x: np.ndarray) -> bool:
    return x.dtype.kind != "f" or bool(np.isfinite(x).all())


def _fault(rule: StreamRule, training: bool) -> str:
    mode = " in training mode" * training
    if isinstance(rule, LayerRule) and _checks.is_user_defined(rule.layer.stream_call):
        return (
            f"on random inputs{mode} `stream_call` of {rule.call} does not give what its `call` "
            "gives. It must start from a state of zeros, and pass over the steps at which "
            "`context.mask` is False. A sequence that it returns needs an axis of features. If "
            "that has other steps than its input, set `stream_hop` and `stream_latency`."
        )
    advice = "Give it an `activation`, and any `call` of its own, that treat each step of each "
    advice += "row alone, or use whole sequences"
    if is_declared(rule.operation):
        advice = "So `per_step = True` does not hold. If it remembers earlier steps, make it an "
        advice += "`rb.Streamable`"
    elif rule.training(False):
        advice = "The graph calls it with `training=True`; leave that argument out"
    return f"on random inputs{mode} {rule.call} looks across steps or rows. {advice}."
