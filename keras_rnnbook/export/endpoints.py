"""The functions that a file can offer, each with its own comparison against Keras."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.export import hops, totals
from keras_rnnbook.export.samples import Case
from keras_rnnbook.export.source import Source
from keras_rnnbook.graph import CausalModel, Signal
from keras_rnnbook.ops.assertions import with_assertion
from keras_rnnbook.verification import Perturbation

Exported = Callable[[Arrays], Arrays]
ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction


class Endpoint(NamedTuple):
    inputs: dict[str, tf.TensorSpec]
    outputs: list[str]
    function: Callable[..., Tensors]  # from the flat inputs to the flat outputs
    cases: Callable[[], Iterable[Case]]  # on which to compare it
    reference: Callable[[Arrays, Perturbation | None], Arrays]  # what Keras gives for one
    drive: Callable[[Exported, Arrays], Arrays] = lambda run, inputs: run(inputs)
    state: tuple[str, ...] = ()  # the names of its pieces, which come last in both
    timing: Mapping[str, int] = {}  # a stream's hop and latency
    check: Callable[[], None] = lambda: None  # whatever else must hold once a case has run
    pure: bool = False  # whether it reads no variable

    def specs(self, names: Iterable[str]) -> list[tf.TensorSpec]:
        """Those of the inputs, under names that TensorFlow takes."""
        return list(map(tf.TensorSpec.from_spec, self.inputs.values(), names))

    def signature(self) -> ConcreteFunction:
        """Its trace, which takes and gives tensors by their `signature_keys`."""

        def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            return dict(zip(signature_keys(self.outputs), self.function(*inputs), strict=True))

        specs = self.specs(signature_keys(self.inputs))
        return _compat.function(serve).get_concrete_function(*specs)


def state_names(names: Iterable[str], prefix: str = "") -> list[str]:
    return [f"{prefix}state_{name}" for name in names]


def signature_keys(names: Iterable[str]) -> list[str]:
    """A signature's inputs become Python arguments on loading, so other characters turn to `_`."""
    keys: list[str] = []
    for name in names:
        key = re.sub(r"^(?=[\d_])", "x", re.sub(r"\W", "_", name, flags=re.A))
        keys.append(_checks.unique_name(key, keys))
    return keys


def whole(source: Source) -> Endpoint:
    """The model on whole sequences. A stateful one starts from zero at every call."""
    free = _freedom(source)
    model = source.causal() if source.stateful else None

    def function(*inputs: tf.Tensor) -> Tensors:
        if model is None:
            return keras.tree.flatten(source.call(source.copy, inputs))
        if model.at_input_rate:
            return model(
                model.make_batch(inputs, None), model.initial_state(tf.shape(inputs[0])[0])
            ).outputs
        return model.run_sequences(list(inputs))

    def spec(x: Signal) -> tf.TensorSpec:
        rows, steps = (True, True) if model else free
        return x.spec(None if rows else x.shape[0], None if steps else x.shape[x.is_sequence])

    inputs = {x.name: spec(x) for x in (model.graph.inputs if model else source.samples.signals)}
    cases = partial(source.cases, *free)
    return Endpoint(inputs, source.output_names, function, cases, source.expected)


def fixed_step(source: Source, steps: int | None, float64: bool = True) -> Endpoint:
    """A chunk of one stream in which every shape is known. It is one hop long by default."""
    model = source.causal()
    return step(source, model, checked_steps(model, steps), cut=False, float64=float64)


def checked_steps(model: CausalModel, steps: int | None) -> int:
    if (steps := _checks.optional_integer("steps", steps) or model.clock.hop) % model.clock.hop:
        raise ValueError(
            f"Expected `steps` to be a multiple of the model's hop, {model.clock.hop}. "
            f"Received: steps={steps}"
        )
    return steps


def step(
    source: Source,
    model: CausalModel,
    steps: int | None = None,
    cut: bool = True,
    float64: bool = True,
) -> Endpoint:
    """One chunk of a stream, with the state going in and coming out.

    With `steps` it takes one row of that length. Unless it is to `cut` an output's warm-up, it
    gives zeros there. Without `float64`, each running total is two pieces of float32.
    """
    graph, clock, free = model.graph, model.clock, _freedom(source)
    count, timed, unit = (
        len(graph.inputs),
        [x.is_sequence for x in graph.inputs],
        steps or clock.hop,
    )
    pieces = model.state_specs if float64 else totals.in_float32(model)

    def function(*flat: tf.Tensor) -> Tensors:
        xs = [in_whole_hops(x, clock.hop) if t else x for x, t in zip(flat, timed, strict=False)]
        batch, state = hops.checked(model, model.make_batch(xs, None)), list(flat[count:])
        computed = model(batch, state) if float64 else totals.compensated(model, batch, state)
        return model.hide_warm_up(computed.outputs, batch, computed.hops_seen, cut) + computed.state

    def in_chunks(run: Exported, inputs: Arrays) -> Arrays:
        if steps and len(inputs[0]) > 1:
            rows = [in_chunks(run, [x[i : i + 1] for x in inputs]) for i in range(len(inputs[0]))]
            return list(map(np.concatenate, zip(*rows, strict=True)))
        length = inputs[timed.index(True)].shape[1]
        inputs = [x.astype(s.dtype.as_numpy_dtype) for x, s in zip(inputs, specs, strict=False)]
        shapes = [((len(inputs[0]), x.shape[1]), x.dtype.as_numpy_dtype) for x in pieces.values()]
        state, parts = [np.zeros(*shape) for shape in shapes], []
        for start, stop in pairwise(
            range(0, length + 1, steps) if steps else clock.uneven_chunk_edges(length)
        ):
            chunk = [x[:, start:stop] if t else x for x, t in zip(inputs, timed, strict=True)]
            results = run(chunk + state)
            parts.append(results[: len(graph.outputs)])
            state = results[len(graph.outputs) :]

        def joined(signal: Signal, *ys: np.ndarray) -> np.ndarray:
            y = np.hstack(ys)[:, 0 if cut else signal.timing.warm_up :]
            # Padding draws the warm-up out, and that is cut too.
            lacking = (
                signal.timing.steps(length) - y.shape[1]
                if model.input_masking.masks_whole_hops
                else 0
            )
            return hops.with_lead(y, max(lacking, 0))

        return [
            joined(signal, *ys) if signal.is_sequence else ys[-1]
            for signal, *ys in zip(graph.outputs, *parts, strict=True)
        ]

    def in_whole_chunks(case: Case) -> Case:
        length = case.inputs[timed.index(True)].shape[1]
        if (wanted := -(-max(length, clock.latency + 1) // unit) * unit) == length:
            return case
        pairs = zip(case.inputs, timed, strict=True)
        inputs = [x.take(np.arange(wanted), 1, mode="wrap") if t else x for x, t in pairs]
        return case._replace(inputs=inputs)

    def reference(inputs: Arrays, nudge: Perturbation | None) -> Arrays:
        lengths = [
            (x.shape[1], s.shape[1])
            for x, s in zip(inputs, source.samples.signals, strict=True)
            if s.is_sequence
        ]
        if free[1] or all(given == declared for given, declared in lengths):
            outputs = source.expected(inputs, nudge)
        else:  # The model's `call` takes one length only, at which the probe has tried this form.
            outputs = source.evaluate(lambda *xs: model.run_sequences(list(xs)), inputs, nudge)
        return hops.as_streamed(model, inputs, outputs)

    def cases() -> list[Case]:
        return hops.skippable(model, list(map(in_whole_chunks, source.cases(*free))))

    names = [*graph.input_names, *state_names(pieces)]
    if len(set(names)) < len(names):
        raise ValueError(f"Expected no input to be named like a piece of state. Received: {names}")
    rows = 1 if steps else None
    specs = [x.spec(rows, steps) for x in graph.inputs]
    specs += [tf.TensorSpec((rows, x.shape[1]), x.dtype) for x in pieces.values()]
    inputs = dict(zip(names, specs, strict=True))
    outputs = source.output_names + state_names(pieces, "next_")
    rest = tuple(pieces), {"hop": clock.hop, "latency": model.latency}
    return Endpoint(inputs, outputs, function, cases, reference, in_chunks, *rest)


def in_whole_hops(x: tf.Tensor, hop: int) -> tf.Tensor:
    if hop == 1 or x.shape[1] is not None:
        return x
    return with_length(tf.shape(x)[1] % hop == 0, x, "length must be a multiple of the hop")


def with_length(holds: tf.Tensor, x: tf.Tensor, rule: str) -> tf.Tensor:
    """The sequence, which may be of text, if its length is as the rule says."""
    return x[:, : with_assertion(holds, tf.shape(x)[1], rule, portable=True)]


def initial_state(model: CausalModel) -> Endpoint:
    zeros = [np.zeros((2, x.shape[1])) for x in model.state_specs.values()]
    cases = [Case([np.array(2, np.int32)])]
    inputs = {"batch_size": tf.TensorSpec((), tf.int32)}
    return Endpoint(
        inputs, state_names(model.state_specs), model.initial_state, cases.copy, lambda *_: zeros
    )


def zeros_of(step: Endpoint) -> Endpoint:
    """The initial state of a step whose rows are fixed. It takes the same argument, unread."""
    names = state_names(step.state)
    zeros = [np.zeros(x.shape, x.dtype.as_numpy_dtype) for x in map(step.inputs.__getitem__, names)]

    def function(batch_size: tf.Tensor) -> Tensors:
        return [tf.zeros(x.shape, x.dtype) for x in zeros]

    inputs, cases = {"batch_size": tf.TensorSpec((), tf.int32)}, [Case([np.array(1, np.int32)])]
    return Endpoint(inputs, names, function, cases.copy, lambda *_: zeros)


def _freedom(source: Source) -> tuple[bool, bool]:
    """Whether the model takes any batch size, and any length, whatever its inputs declare."""

    def takes(*sizes: tuple[int | None, int | None]) -> bool:
        try:
            for size in sizes:
                source.expected(source.samples.made_up(*size))
        except (ValueError, tf.errors.InvalidArgumentError):
            return False
        return True

    signals = source.samples.signals
    batch = all(x.shape[0] is None for x in signals)
    length = all(x.shape[1] is None for x in signals if x.is_sequence)
    return batch or takes((2, None), (1, None)), length or takes((None, 1), (None, 5))
