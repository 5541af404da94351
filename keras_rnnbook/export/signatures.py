"""The flat form in which a file holds a step function, and the names of its tensors.

A file takes the inputs and then each `state_<name>`. It gives the outputs and then each
`next_state_<name>`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.graph import Chunk, NamedState, StepFunction
from keras_rnnbook.verification.chunks import ArrayState, RunStep

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction


def state_input_names(state: Iterable[str]) -> list[str]:
    """Return the names under which a file takes these state tensors."""
    return [f"state_{name}" for name in state]


def state_output_names(state: Iterable[str]) -> list[str]:
    """Return the names under which a file gives these state tensors."""
    return [f"next_state_{name}" for name in state]


def input_specs(step: StepFunction) -> dict[str, tf.TensorSpec]:
    """Return the dtype and shape of each tensor that the file takes, by name and in order."""
    specs = {name: step_input.spec for name, step_input in step.inputs.items()}
    return specs | dict(zip(state_input_names(step.state), step.state.values(), strict=True))


def output_names(step: StepFunction) -> list[str]:
    """Return the names of the tensors that the file gives, in order."""
    return [*step.outputs, *state_output_names(step.state)]


def is_stream(step: StepFunction) -> bool:
    """Return whether the file takes its sequences chunk by chunk, and not whole."""
    return any(x.timing is not None for x in step.inputs.values())


def chunk_length(step: StepFunction) -> int:
    """Return the input time steps that a stream of fixed shapes takes in a call."""
    return next(
        x.spec.shape[1] * x.timing.hop for x in step.inputs.values() if x.timing is not None
    )


def check_input_names(step: StepFunction) -> None:
    """Raise a ValueError if an input has the name under which the file takes a state tensor."""
    names = [*step.inputs, *state_input_names(step.state)]
    if len(set(names)) < len(names):
        raise ValueError(f"Expected no input to be named like a state tensor. Received: {names}")


def flat_function(step: StepFunction, weights: Sequence[tf.Tensor]) -> Callable[..., Tensors]:
    """Return the step function on these weights, from the file's inputs to the file's outputs."""

    def function(*tensors: tf.Tensor) -> Tensors:
        input_count = len(step.inputs)
        state = dict(zip(step.state, tensors[input_count:], strict=True))
        next_state, outputs = step(weights, state, Chunk(list(tensors[:input_count])))
        return [*outputs, *(next_state[name] for name in step.state)]

    return function


def call_flat(
    step: StepFunction, function: Callable[[Tensors], Tensors], state: NamedState, chunk: Chunk
) -> tuple[NamedState, Tensors]:
    """Call a flat form of a step function on a state and a chunk, and return the usual pair."""
    if chunk.mask is not None:
        raise ValueError("Expected a chunk without a mask, as an exported file takes none.")
    results = function([*chunk.inputs, *(state[name] for name in step.state)])
    output_count = len(step.outputs)
    return dict(zip(step.state, results[output_count:], strict=True)), results[:output_count]


def as_run_step(step: StepFunction, run_file: Callable[[Arrays], Arrays]) -> RunStep:
    """Return the `(state, chunk)` form of a callable that runs a file on flat lists of arrays."""

    def run_on_arrays(inputs: Tensors) -> Arrays:
        return run_file([np.asarray(x) for x in inputs])

    def run(state: ArrayState, chunk: Chunk) -> tuple[ArrayState, Arrays]:
        return call_flat(step, run_on_arrays, dict(state), chunk)

    return run


def signature_keys(names: Iterable[str]) -> list[str]:
    """Return the names as Python identifiers, which a SavedModel's or LiteRT's signature needs."""
    keys: list[str] = []
    for name in names:
        key = re.sub(r"\W", "_", name, flags=re.ASCII)
        if re.match(r"[\d_]", key):
            key = f"x{key}"
        keys.append(_checks.unique_name(key, keys))
    return keys


def trace_signature(step: StepFunction, weights: Sequence[tf.Tensor]) -> ConcreteFunction:
    """Return a trace of the step function that takes and gives tensors by `signature_keys`."""
    function = flat_function(step, weights)
    output_keys = signature_keys(output_names(step))

    def serve(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(zip(output_keys, function(*inputs), strict=True))

    specs = input_specs(step)
    named_specs = map(tf.TensorSpec.from_spec, specs.values(), signature_keys(specs))
    return _compat.function(serve).get_concrete_function(*named_specs)


def call_signature(
    step: StepFunction, signature: Callable[..., dict[str, tf.Tensor]], inputs: Tensors
) -> Tensors:
    """Call a signature of the step function on its flat inputs, and return its flat outputs."""
    arguments = dict(zip(signature_keys(input_specs(step)), inputs, strict=True))
    results = signature(**arguments)
    return [results[key] for key in signature_keys(output_names(step))]
