"""The functions that a file can offer, each with its own comparison against Keras."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.export.samples import Case
from keras_rnnbook.export.source import Source
from keras_rnnbook.graph import CausalModel, Signal
from keras_rnnbook.trials import Nudge

Exported = Callable[[Arrays], Arrays]


class Endpoint(NamedTuple):
    inputs: dict[str, tf.TensorSpec]
    outputs: list[str]
    function: Callable[..., Tensors]  # from the flat inputs to the flat outputs
    cases: Callable[[], Iterable[Case]]  # on which to compare it
    reference: Callable[[Arrays, Nudge | None], Arrays]  # what Keras gives for one
    drive: Callable[[Exported, Arrays], Arrays] = lambda run, inputs: run(inputs)
    state: tuple[str, ...] = ()  # the names of its pieces, which come last in both

    def specs(self, names: Iterable[str]) -> list[tf.TensorSpec]:
        """Those of the inputs, under names that TensorFlow takes."""
        return list(map(tf.TensorSpec.from_spec, self.inputs.values(), names))


def state_names(names: Iterable[str], prefix: str = "") -> list[str]:
    return [f"{prefix}state_{name}" for name in names]


def whole(source: Source) -> Endpoint:
    """The model on whole sequences. A stateful one starts from zero at every call."""
    free = _freedom(source)
    model = source.causal() if source.stateful else None

    def function(*inputs: tf.Tensor) -> Tensors:
        if model is None:
            return keras.tree.flatten(source.call(source.copy, inputs))
        return model(model.batch(inputs, None), _zeros(model, tf.shape(inputs[0])[0])).outputs

    def spec(x: Signal) -> tf.TensorSpec:
        rows, steps = (True, True) if model else free
        return x.spec(None if rows else x.shape[0], None if steps else x.shape[x.timed])

    inputs = {x.name: spec(x) for x in (model.graph.inputs if model else source.samples.signals)}
    cases = partial(source.cases, *free)
    return Endpoint(inputs, source.output_names, function, cases, source.expected)


def step(source: Source, model: CausalModel) -> Endpoint:
    """One chunk of a stream, with the state going in and coming out."""
    count, graph = len(model.graph.inputs), model.graph

    def function(*flat: tf.Tensor) -> Tensors:
        computed = model(model.batch(flat[:count], None), list(flat[count:]))
        return computed.outputs + computed.state

    def in_chunks(run: Exported, inputs: Arrays) -> Arrays:
        timed = [x.timed for x in graph.inputs]
        steps = inputs[timed.index(True)].shape[1]
        state, parts = [x.numpy() for x in _zeros(model, len(inputs[0]))], []
        for start, stop in pairwise(sorted({0, 1, min(3, steps), steps})):
            chunk = [x[:, start:stop] if t else x for x, t in zip(inputs, timed, strict=True)]
            results = run(chunk + state)
            parts.append(results[: len(graph.outputs)])
            state = results[len(graph.outputs) :]
        return [
            np.concatenate(ys, axis=1) if signal.timed else ys[-1]
            for signal, *ys in zip(graph.outputs, *parts, strict=True)
        ]

    def cases() -> list[Case]:
        return source.cases(*_freedom(source))

    names = [*graph.input_names, *state_names(model.state)]
    if len(set(names)) < len(names):
        raise ValueError(f"Expected no input to be named like a piece of state. Received: {names}")
    specs = [*(x.spec(None, None) for x in graph.inputs), *model.state.values()]
    inputs = dict(zip(names, specs, strict=True))
    outputs = source.output_names + state_names(model.state, "next_")
    return Endpoint(
        inputs, outputs, function, cases, source.expected, in_chunks, tuple(model.state)
    )


def initial_state(model: CausalModel) -> Endpoint:
    zeros = [np.zeros((2, x.shape[1])) for x in model.state.values()]
    cases = [Case([np.array(2, np.int32)])]
    inputs = {"batch_size": tf.TensorSpec((), tf.int32)}
    return Endpoint(
        inputs, state_names(model.state), partial(_zeros, model), cases.copy, lambda *_: zeros
    )


def _zeros(model: CausalModel, rows: tf.Tensor) -> Tensors:
    return [tf.zeros((rows, spec.shape[1]), spec.dtype) for spec in model.state.values()]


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
    length = all(x.shape[1] is None for x in signals if x.timed)
    return batch or takes((2, None), (1, None)), length or takes((None, 1), (None, 5))
