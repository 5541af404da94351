"""Copies of layers that have separate variables, made from the objects and not from a config.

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
from keras_rnnbook._compat.masks import ignore_mask_warnings
from keras_rnnbook._compat.shallow_copies import ShallowCopier
from keras_rnnbook._types import Config, Nested

# Keras and TensorFlow must see these being assigned, to track what they hold.
_TRACKED_TYPES = (TrackedDict, TrackedList, TrackedSet, tf.__internal__.tracking.Trackable)
# The attributes that record how a layer has been used. They start empty in a copy.
_USAGE_ATTRIBUTES = ("_inbound_nodes", "_outbound_nodes", "_losses", "_loss_ids", "_tracked")
# The prefixes of the attributes that `compile` and `fit` leave on a model.
_TRAINING_PREFIXES = ("optimizer", "history", "_compile", "_eval_", "_gradient")
_TENSORFLOW_PREFIX = "_self_"  # of the attributes in which TensorFlow tracks an object's parts


class DeepCopier(ShallowCopier):
    """Copies variables too. Each is copied once, however it is reached, so tied ones stay tied."""

    copied_globals = (keras.Layer, keras.Variable, tf.Variable)

    def __init__(self) -> None:
        super().__init__()
        # Each variable that has been copied, with its copy.
        self.variable_pairs: list[tuple[keras.Variable, keras.Variable]] = []
        self._unconnected_graphs: list[tuple[keras.Model, keras.Model]] = []
        self._depth = 0

    def __call__(self, original: Any) -> Any:
        self._depth += 1
        result = super().__call__(original)
        # Connecting a graph calls its layers, and only at the outermost level are they all whole.
        while self._depth == 1 and self._unconnected_graphs:
            self._connect(*self._unconnected_graphs.pop(0))
        self._depth -= 1
        return result

    def _copy(self, original: Any) -> Any:
        if isinstance(original, keras.Variable):
            return self._copy_variable(original)
        if isinstance(original, keras.layers.InputLayer):
            return self.register(original, type(original).from_config(original.get_config()))
        if isinstance(original, keras.Layer):
            layer = keras.Layer.__new__(type(original))
            vars(layer)["_tracked"] = []
            layer._initialize_tracker()
            return self._copy_into(original, layer)
        if isinstance(original, keras.Metric):
            metric = object.__new__(type(original))
            keras.Metric.__init__(metric, name=original.name)
            return self._copy_into(original, metric)
        if isinstance(original, keras.Operation | keras.random.SeedGenerator):
            new = self.register(original, object.__new__(type(original)))
            for name, value in vars(original).items():
                vars(new)[name] = self._copy_attribute(name, value)
            return new
        if isinstance(original, tf.Variable):
            return tf.Variable(original, original.trainable, shape=original.shape)
        if isinstance(original, tf.random.Generator):
            return tf.random.Generator(copy_from=original)
        if isinstance(original, tf.lookup.experimental.MutableHashTable):
            table = type(original)(
                original.key_dtype, original.value_dtype, original._default_value
            )
            table.insert(*original.export())
            return table
        return super()._copy(original)

    def _copy_variable(self, original: keras.Variable) -> keras.Variable:
        variable = keras.Variable(
            tf.convert_to_tensor(original.value),
            dtype=original.dtype,
            trainable=original.trainable,
            aggregation=original.aggregation,
            name=original.name,
        )
        self.register(original, variable)
        self.variable_pairs.append((original, variable))
        for name, value in vars(original).items():
            if not name.startswith((_TENSORFLOW_PREFIX, "_value", "_initializer")):
                vars(variable)[name] = self(value)
        return variable

    def _copy_into(self, original: Any, new: Any) -> Any:
        """Fill a blank layer or metric, which has only its tracker and Keras's bound methods."""
        self.register(original, new)
        attributes = _attributes_to_copy(original, new)
        left_out = _reset_training_attributes(attributes) if isinstance(new, keras.Model) else []
        for name, value in attributes.items():
            if isinstance(value, _TRACKED_TYPES):
                setattr(new, name, self._copy_attribute(name, value))
            else:
                vars(new)[name] = self._copy_attribute(name, value)
        self._copy_tracker(original._tracker, new._tracker, left_out)
        if isinstance(original, graphs.Functional):
            self._unconnected_graphs.append((original, new))
        return new

    def _copy_tracker(self, original: Any, new: Any, left_out: list[object]) -> None:
        """List the copies of the layers, variables and metrics in the order of the originals."""
        left_out_ids = set(map(id, left_out))
        for store_name, (_, store) in original.config.items():
            parts = [self(part) for part in store if id(part) not in left_out_ids]
            _, new_store = new.config[store_name]
            new_store[:] = parts
            new.stored_ids[store_name] = set(map(id, parts))
        if original.locked:
            new.lock(original._lock_violation_msg)

    def _copy_attribute(self, name: str, value: Any) -> Any:
        """Return the attribute for a copy. One that can be changed in place is never shared."""
        if name in _USAGE_ATTRIBUTES:
            return set() if isinstance(value, set) else []
        result = self(value)
        if result is value and type(value) in (list, dict, set, np.ndarray):
            return copy(value)
        return result

    def _connect(self, original: keras.Model, new: keras.Model) -> None:
        """Give the copy of a Functional model the same graph, on the copies of its layers."""
        inputs = [self(x._keras_history.operation).output for x in original.inputs]
        ends = replay_graph(original, inputs, self, self)
        graph = graphs.Functional(*ends, name=original.name)
        wiring = _extra_attributes(graph, keras.Model(name="blank"))
        wiring.pop("output_names", None)
        vars(new).update(wiring)


def replay_graph(
    graph: keras.Model,
    inputs: list[keras.KerasTensor],
    operation_for: Callable[[keras.Operation], keras.Operation],
    argument_for: Callable[[Any], Any],
) -> tuple[Nested[keras.KerasTensor], Nested[keras.KerasTensor]]:
    """Make the graph's calls again with other operations, and return the new inputs and outputs.

    `argument_for` translates each argument that is not a tensor of the graph.
    """
    new_tensors = dict(zip(map(id, graph.inputs), inputs, strict=True))

    def translate(argument: Any) -> Any:
        if id(argument) in new_tensors:
            return new_tensors[id(argument)]
        return argument_for(argument)

    for node in graphs.nodes(graph):
        args, kwargs = keras.tree.map_structure(translate, (node.args, node.kwargs))
        if kwargs.get("training", False) is None:  # An overridden `call` has handed on its None.
            del kwargs["training"]
        with ignore_mask_warnings():  # The original has warned already, if it had cause.
            outputs = keras.tree.flatten(operation_for(node.operation)(*args, **kwargs))
        new_tensors.update(zip(map(id, node.outputs), outputs, strict=True))
    ends = graphs.input_structure(graph), graphs.output_structure(graph)
    return keras.tree.map_structure(translate, ends)


def _attributes_to_copy(original: Any, blank: Any) -> Config:
    """Return the original's attributes, without those that the blank object must keep."""
    kept = {"_tracker"}
    for store_name, (_, store) in original._tracker.config.items():
        if vars(original).get(f"_{store_name}") is store:
            kept.add(f"_{store_name}")
    kept.update(name for name, value in vars(blank).items() if callable(value))
    return {
        name: value
        for name, value in vars(original).items()
        if name not in kept and not name.startswith(_TENSORFLOW_PREFIX)
    }


def _reset_training_attributes(attributes: Config) -> list[object]:
    """Make a model's attributes those of an uncompiled one, and return the values removed."""
    uncompiled = _extra_attributes(keras.Model(name="blank"), keras.Layer(name="blank"))
    removed = []
    for name in list(attributes):
        if name in uncompiled or name.startswith(_TRAINING_PREFIXES):
            removed.append(attributes.pop(name))
    attributes.update(uncompiled)
    return removed


def _extra_attributes(instance: object, baseline: object) -> Config:
    """Return the attributes that `instance` has and `baseline` lacks, apart from TensorFlow's."""
    return {
        name: value
        for name, value in vars(instance).items()
        if name not in vars(baseline) and not name.startswith(_TENSORFLOW_PREFIX)
    }
