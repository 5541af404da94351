"""Tracing, XLA and the SavedModel format."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.eager import record

from keras_rnnbook._types import T, Tensors

Flat = Callable[..., Tensors]


def function(body: Callable[..., object], **options: object) -> tf.types.experimental.Callable:
    """`tf.function`, with a count of traces of its own: a plain function's is its code's."""
    return tf.function(partial(body), autograph=False, **options)


def program(body: Callable[..., object], specs: Sequence[object], xla: bool = False) -> Flat:
    """Traces `body(*specs)` once. The result takes and gives flat tensors, which must already fit.

    It skips TensorFlow's matching and nesting of them, which take longer than one small step.
    """
    traced = function(body, jit_compile=xla or None).get_concrete_function(*specs)
    return lambda *tensors: list(traced.inference_fn.call_flat(*tensors, *traced.captured_inputs))


def eagerly(body: Callable[[], T]) -> T:
    """Another thread runs eagerly even during a trace, where `tf.init_scope` would stop tapes."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(body).result()


def inside_xla() -> bool:
    """Whether the function that is being traced is compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def tape_is_recording() -> bool:
    return record.could_possibly_record()


def optimization_barrier(x: tf.Tensor) -> tf.Tensor:
    return xla.optimization_barrier(x)[0]


def saved_operations(folder: Path) -> Iterator[tuple[str, str, bool]]:
    """For each operation in a SavedModel's functions: its name, its type, whether it needs XLA."""
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    for body in saved.meta_graphs[0].graph_def.library.function:
        for node in body.node_def:
            compiled = node.attr.get("_XlaMustCompile")
            yield node.name, node.op, compiled is not None and compiled.b
