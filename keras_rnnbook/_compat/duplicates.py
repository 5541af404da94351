"""Copies of layers that have variables of their own, made without a config.

A config leaves out what was set later, what `adapt` found, and which layers hold the same weight.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.utils.tracking import TrackedDict, TrackedList, TrackedSet

from keras_rnnbook._compat import graphs
from keras_rnnbook._compat.copies import ShallowCopier
from keras_rnnbook._types import Config, Nested

_TRACKED = TrackedDict, TrackedList, TrackedSet, tf.__internal__.tracking.Trackable
_OF_USE = ("_inbound_nodes", "_outbound_nodes", "_losses", "_loss_ids", "_tracked")
_OF_TRAINING = ("optimizer", "history", "_compile", "_eval_", "_gradient")


class DeepCopier(ShallowCopier):
    """Each layer and variable is copied once, however it is reached, so what was tied stays so."""

    followed = keras.Layer, keras.Variable, tf.Variable

    def __init__(self) -> None:
        super().__init__()
        self._graphs: list[tuple[keras.Model, keras.Model]] = []  # that await their nodes
        self._depth = 0

    def __call__(self, x: Any) -> Any:
        self._depth += 1
        found = super().__call__(x)
        while self._depth == 1 and self._graphs:  # No layer is half made now.
            self._connect(*self._graphs.pop(0))
        self._depth -= 1
        return found

    def settle(self, original: object, stand_in: Any) -> Any:
        """From now on `stand_in` is the copy of `original`, and of itself."""
        self._copies[id(original)] = original, stand_in
        self._copies[id(stand_in)] = stand_in, stand_in
        return stand_in

    def variables(self) -> list[tuple[keras.Variable, keras.Variable]]:
        """Each variable that was copied, and its copy."""
        pairs = self._copies.values()
        return [(a, b) for a, b in pairs if isinstance(a, keras.Variable) and a is not b]

    def _copy(self, x: Any) -> Any:
        if isinstance(x, keras.Variable):
            return self._variable(x)
        if isinstance(x, keras.layers.InputLayer):
            return self.settle(x, type(x).from_config(x.get_config()))
        if isinstance(x, keras.Layer):
            layer = keras.Layer.__new__(type(x))
            vars(layer)["_tracked"] = []
            layer._initialize_tracker()
            return self._filled(x, layer)
        if isinstance(x, keras.Metric):
            keras.Metric.__init__(metric := object.__new__(type(x)), name=x.name)
            return self._filled(x, metric)
        if isinstance(x, keras.Operation | keras.random.SeedGenerator):
            other = self.settle(x, object.__new__(type(x)))
            vars(other).update({key: self._value(key, item) for key, item in vars(x).items()})
            return other
        if isinstance(x, tf.Variable):
            return tf.Variable(x, x.trainable, shape=x.shape)
        if isinstance(x, tf.random.Generator):
            return tf.random.Generator(copy_from=x)
        if isinstance(x, tf.lookup.experimental.MutableHashTable):
            table = type(x)(x.key_dtype, x.value_dtype, x._default_value)
            table.insert(*x.export())
            return table
        return super()._copy(x)

    def _variable(self, x: keras.Variable) -> keras.Variable:
        options = {"trainable": x.trainable, "aggregation": x.aggregation, "name": x.name}
        variable = keras.Variable(tf.convert_to_tensor(x.value), dtype=x.dtype, **options)
        self.settle(x, variable)
        kept = [key for key in vars(x) if not key.startswith(("_self_", "_value", "_initializer"))]
        vars(variable).update({key: self(vars(x)[key]) for key in kept})
        return variable

    def _filled(self, x: Any, new: Any) -> Any:
        """`new` has the tracker that lists its parts, and the methods that Keras binds to it."""
        self.settle(x, new)
        stores = {name: store for name, (_, store) in x._tracker.config.items()}
        own = {
            "_tracker",
            *(f"_{k}" for k, store in stores.items() if vars(x).get(f"_{k}") is store),
        }
        own |= {key for key, item in vars(new).items() if callable(item)}
        given = {k: v for k, v in vars(x).items() if not (k in own or k.startswith("_self_"))}
        compiled = []
        if isinstance(x, keras.Model):
            blank = _beyond(keras.Model(name="blank"), keras.Layer(name="blank"))
            compiled = [given.pop(k) for k in [*given] if k in blank or k.startswith(_OF_TRAINING)]
            given |= blank
        for key, item in given.items():
            if isinstance(item, _TRACKED):
                setattr(new, key, self._value(key, item))
            else:
                vars(new)[key] = self._value(key, item)
        for name, store in stores.items():  # as they are ordered in the original
            parts = [self(part) for part in store if not any(part is y for y in compiled)]
            new._tracker.config[name][1][:] = parts
            new._tracker.stored_ids[name] = set(map(id, parts))
        if x._tracker.locked:
            new._tracker.lock(x._tracker._lock_violation_msg)
        if isinstance(x, graphs.Functional):
            self._graphs.append((x, new))
        return new

    def _value(self, key: str, item: Any) -> Any:
        """An attribute for the copy. One that can be changed in place is not the original's."""
        if key in _OF_USE:
            return set() if isinstance(item, set) else []
        if (found := self(item)) is item and type(item) in (list, dict, set, np.ndarray):
            return copy(item)
        return found

    def _connect(self, graph: keras.Model, new: keras.Model) -> None:
        inputs = [self(x._keras_history.operation).output for x in graph.inputs]
        made = graphs.Functional(*replay_graph(graph, inputs, self, self), name=graph.name)
        wiring = _beyond(made, keras.Model(name="blank"))
        vars(new).update({key: item for key, item in wiring.items() if key != "output_names"})


def replay_graph(
    graph: keras.Model,
    inputs: list[keras.KerasTensor],
    operation_for: Callable[[keras.Operation], keras.Operation],
    argument_for: Callable[[Any], Any],
) -> tuple[Nested[keras.KerasTensor], Nested[keras.KerasTensor]]:
    """The inputs and the outputs of the same calls, made of other operations."""
    known = dict(zip(map(id, graph.inputs), inputs, strict=True))

    def translated(x: Any) -> Any:
        return known[id(x)] if id(x) in known else argument_for(x)

    for node in graphs.nodes(graph):
        args, kwargs = keras.tree.map_structure(translated, node[1:3])
        if kwargs.get("training", False) is None:  # An overridden `call` hands its own on.
            del kwargs["training"]
        outputs = keras.tree.flatten(operation_for(node.operation)(*args, **kwargs))
        known.update(zip(map(id, node.outputs), outputs, strict=True))
    ends = graphs.input_structure(graph), graphs.output_structure(graph)
    return keras.tree.map_structure(translated, ends)


def _beyond(x: object, plain: object) -> Config:
    """The attributes that `x` has and `plain` lacks, without TensorFlow's books."""
    return {k: v for k, v in vars(x).items() if not (k in vars(plain) or k.startswith("_self_"))}
