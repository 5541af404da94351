"""How the code that is being traced will run: under XLA, plainly, or in an exported file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import tensorflow as tf

# (weights, packed sequences, state, lengths) -> (outputs, state); see `Cell.sweep`.
Sweep = Callable[..., tuple[tf.Tensor, list[tf.Tensor]]]
# An exporter's offer to run a recurrent layer on some sequences by an operator of its own.
Lowering = Callable[[Any, tf.Tensor], Sweep | None]

_compiling: ContextVar[bool] = ContextVar("compiling", default=False)
_lowering: ContextVar[Lowering | None] = ContextVar("lowering", default=None)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def compiling() -> Any:
    """Context of this library's own entry points, whose graphs never leave the process."""
    return _setting(_compiling, True)


def exporting(lowering: Lowering) -> Any:
    """Context of an export: no XLA call and no gradient may enter the graph."""
    return _setting(_lowering, lowering)


def lowering() -> Lowering | None:
    """The running export's hook, or None outside an export."""
    return _lowering.get()


def function(python_function: Callable[..., Any], **options: Any) -> Any:
    """`tf.function`, counting its own traces.

    TensorFlow counts them by code object, so it would take five layers for one that retraces.
    """
    return tf.function(partial(python_function), autograph=False, **options)


def program(
    python_function: Callable[..., Any], specs: list[tf.TensorSpec], **options: Any
) -> Callable[..., Any]:
    """A function of tensors that already fit `specs`, traced once.

    It skips TensorFlow's matching of the arguments, which takes longer than one small step.
    """
    traced = function(python_function, **options).get_concrete_function(*specs)

    def call(*tensors: tf.Tensor) -> Any:
        flat = traced.inference_fn.call_flat(*tensors, *traced.captured_inputs)
        return tf.nest.pack_sequence_as(traced.structured_outputs, flat)

    return call


def inside_xla() -> bool:
    """Whether the function that is being traced is compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def wants_xla(training: bool) -> bool:
    """Any other trace may be Keras's `model.export()`, whose file must hold no XLA call."""
    return training or _compiling.get() or tf.executing_eagerly()
