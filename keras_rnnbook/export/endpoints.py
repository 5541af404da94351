"""The functions that a file can offer, each with its own comparison against Keras."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _keras
from keras_rnnbook.export.source import Source
from keras_rnnbook.ops.tensors import Tensors
from keras_rnnbook.streaming.form import Form
from keras_rnnbook.streaming.graph import names_of, unique

Arrays = list[np.ndarray]
Runner = Callable[[Arrays], Arrays]
# Runs the exported function, and yields its outputs beside those of Keras.
Trials = Callable[[Runner], Iterator[tuple[Arrays, Arrays]]]


@dataclass(frozen=True)
class Endpoint:
    """
    Attributes:
        function: From the flat inputs to the flat outputs.
        state: The names of the pieces of state among them, which come last in both.
    """

    inputs: dict[str, tf.TensorSpec]
    outputs: list[str]
    function: Callable[..., Tensors]
    trials: Trials
    state: tuple[str, ...] = ()


def state_names(names: Any, prefix: str = "") -> list[str]:
    return [f"{prefix}state_{name}" for name in names]


def whole(source: Source) -> Endpoint:
    """The model on whole sequences. A stateful one starts from zero at every call."""
    ports, free = source.samples.ports, _freedom(source)
    function: Callable[..., Tensors]
    if source.stateful:
        form = causal_form(source)
        specs = form.input_specs(None)

        def function(*inputs: tf.Tensor) -> Tensors:
            return form(form.feed(inputs, None), form.zeros(tf.shape(inputs[0])[0])).outputs
    else:
        specs = [
            port.spec(
                None if free[0] else port.shape[0], None if free[1] else port.shape[port.timed]
            )
            for port in ports
        ]

        def function(*inputs: tf.Tensor) -> Tensors:
            return keras.tree.flatten(source.call([tf.identity(x) for x in inputs]))

    def trials(run: Runner) -> Iterator[tuple[Arrays, Arrays]]:
        for inputs in source.samples.batches(*free):
            yield run(inputs), source.expected(inputs)

    inputs = dict(zip((port.name for port in ports), specs, strict=True))
    return Endpoint(inputs, _output_names(source), function, trials)


def causal_form(source: Source) -> Form:
    form = Form(source.model, "A streaming export", source.stand_ins)
    form.require_one_phase("A streaming export")
    return form


def step(source: Source, form: Form) -> Endpoint:
    """One chunk of a stream, with the state going in and coming out."""
    count, graph = len(form.graph.inputs), form.graph

    def function(*flat: tf.Tensor) -> Tensors:
        chunk = form(form.feed(flat[:count], None), list(flat[count:]))
        return chunk.outputs + chunk.state

    def trials(run: Runner) -> Iterator[tuple[Arrays, Arrays]]:
        for inputs in source.samples.batches(*_freedom(source)):
            timed = [signal in form.clocks for signal in graph.inputs]
            steps = inputs[timed.index(True)].shape[1]
            state, parts = [x.numpy() for x in form.zeros(len(inputs[0]))], []
            cuts = sorted({0, 1, min(3, steps), steps})
            for start, stop in pairwise(cuts):
                chunk = [x[:, start:stop] if t else x for x, t in zip(inputs, timed, strict=True)]
                results = run(chunk + state)
                parts.append(results[: len(graph.outputs)])
                state = results[len(graph.outputs) :]
            joined = [
                np.concatenate(ys, axis=1) if signal in form.clocks else ys[-1]
                for signal, *ys in zip(graph.outputs, *parts, strict=True)
            ]
            yield joined, source.expected(inputs)

    names = [*graph.input_names, *state_names(form.state)]
    if len(set(names)) < len(names):
        raise ValueError(f"Expected no input to be named like a piece of state. Received: {names}")
    inputs = dict(zip(names, [*form.input_specs(None), *form.state.values()], strict=True))
    outputs = _output_names(source) + state_names(form.state, "next_")
    return Endpoint(inputs, outputs, function, trials, tuple(form.state))


def initial_state(form: Form) -> Endpoint:
    def trials(run: Runner) -> Iterator[tuple[Arrays, Arrays]]:
        yield run([np.array(2, np.int32)]), [np.zeros((2, x.shape[1])) for x in form.state.values()]

    inputs = {"batch_size": tf.TensorSpec((), tf.int32)}
    return Endpoint(inputs, state_names(form.state), form.zeros, trials)


def _freedom(source: Source) -> tuple[bool, bool]:
    """Whether the model takes any batch size, and any length, whatever its inputs declare."""

    def takes(*sizes: tuple[int | None, int | None]) -> bool:
        try:
            for size in sizes:
                source.expected(source.samples.made_up(*size))
        except (ValueError, tf.errors.InvalidArgumentError):
            return False
        return True

    ports = source.samples.ports
    batch = all(port.shape[0] is None for port in ports)
    length = all(port.shape[1] is None for port in ports if port.timed)
    return batch or takes((2, None), (1, None)), length or takes((None, 1), (None, 5))


def _output_names(source: Source) -> list[str]:
    if graph := _keras.graph_of(source.model):
        names = names_of(_keras.output_structure(graph), graph.output_names)
    else:
        outputs = source.call(list(map(tf.constant, next(source.samples.batches(False, False)))))
        names = names_of(outputs, ["output"] * len(keras.tree.flatten(outputs)))
    return [unique(name, [port.name for port in source.samples.ports]) for name in names]
