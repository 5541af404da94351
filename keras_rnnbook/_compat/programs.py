"""Lets equal traces share one program of XLA's, and compiles a program before its first call.

XLA finds a compiled program by the name of its function, and never drops one. TensorFlow gives
each trace a new name, so each model would compile again and leave its programs behind. Here a trace
takes the name of the first that had the same operations. Variables are among its arguments.
"""

import hashlib
import threading
from contextlib import suppress
from functools import cache, partial

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.function.polymorphism.function_cache import FunctionCache
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

# These attributes hold names that differ from trace to trace, and XLA reads none of them.
_LABELS = ("_class", "_gradient_op_type", "_user_specified_name")
# Past this many values in the arguments, a run on zeros would cost more than it saves.
_MAX_VALUES_AHEAD = 2**22

_first_functions: dict[bytes, AtomicFunction] = {}  # by their fingerprints
_compiled_ahead: set[bytes] = set()  # the names of functions


class SharingCache(FunctionCache):
    """A `tf.function`'s cache of traces, which gives each new trace its shared name."""

    def add(self, traced: tf.types.experimental.ConcreteFunction, scope: object = None) -> None:
        own = traced.inference_fn
        first = _first_functions.setdefault(_fingerprint(own.name.decode()), _without_graphs(own))
        if first.name != own.name:
            shared = AtomicFunction(
                first.name,
                context.context(),
                own.function_type,
                first.children,
                own.call_options,
                cached_graph=traced.graph,
            )
            traced._inference_function = shared
            traced._delayed_rewrite_functions._inference_function = shared
        super().add(traced, scope)


def compile_ahead(traced: tf.types.experimental.ConcreteFunction) -> None:
    """Have another thread compile a function for a CPU, if its shapes are known and small.

    TensorFlow compiles only on a call, so the thread calls it on zeros, which must be harmless.
    """
    specs = [tf.TensorSpec.from_tensor(x) for x in traced.inputs]
    sizes = [spec.shape.num_elements() for spec in specs]
    if None in sizes or sum(sizes) > _MAX_VALUES_AHEAD or traced.name in _compiled_ahead:
        return
    _compiled_ahead.add(traced.name)
    function = traced.inference_fn
    # XLA files a program under the way it was called too, so this call is in a graph as well.
    caller = tf.function(partial(function.call_flat), autograph=False)

    def call() -> None:
        with suppress(tf.errors.OpError), tf.device("CPU"):  # The real call will report it.
            caller(*[tf.zeros(spec.shape, spec.dtype) for spec in specs])

    threading.Thread(target=call, name="compile ahead").start()


def _without_graphs(function: AtomicFunction) -> AtomicFunction:
    """Return a function that keeps this one registered, but not its graphs and their variables."""
    if not isinstance(function, AtomicFunction):  # CTC's loss still makes an older kind.
        return function
    children = list(map(_without_graphs, function.children))
    return AtomicFunction(function.name, context.context(), function.function_type, children)


def _fingerprint(name: str) -> bytes:
    """Return a hash of all that a registered function computes, whatever its parts are named."""

    def describe_attributes(attributes: dict[str, AttrValue]) -> list[object]:
        described: list[object] = []
        for key, value in sorted(attributes.items()):
            if key not in _LABELS:
                for called in [value.func] if value.HasField("func") else value.list.func:
                    called.name = hash_function(called.name).hex()
                described += [key, value.SerializeToString(deterministic=True)]
        return described

    @cache
    def hash_function(name: str) -> bytes:
        definition = context.context().get_function_def(name)  # This is a copy.
        signature = definition.signature
        parts = [*signature.input_arg, *definition.node_def]
        positions = {part.name: i for i, part in enumerate(parts)}

        def locate(tensor: str) -> tuple[bool, int, str]:
            node, _, output = tensor.lstrip("^").partition(":")
            return tensor.startswith("^"), positions[node], output

        described: list[object] = [describe_attributes(definition.attr)]
        for i, argument in enumerate(signature.input_arg):
            described += [argument.type, describe_attributes(definition.arg_attr[i].attr)]
        for node in definition.node_def:
            inputs = list(map(locate, node.input))
            data = [x for x in inputs if not x[0]]
            controls = sorted(x for x in inputs if x[0])
            described += [node.op, node.device, data, controls, describe_attributes(node.attr)]
        described.append([locate(definition.ret[y.name]) for y in signature.output_arg])
        described.append(sorted(map(locate, definition.control_ret.values())))
        return hashlib.sha256(repr(described).encode()).digest()

    return hash_function(name)
