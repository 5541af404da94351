"""What a model takes, and valid inputs on which to compare an export with it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _keras
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.streaming.graph import Graph, has_time

# Short, because a chaotic network amplifies the rounding in which two correct runtimes differ.
_SIZES = [(4, 8), (1, 1), (2, 5)]


class Port(NamedTuple):
    name: str
    shape: tuple[int | None, ...]
    dtype: str
    timed: bool
    readers: list[Any]  # the layers that may read it directly

    def spec(self, batch: int | None, steps: int | None) -> tf.TensorSpec:
        rest = self.shape[1 + self.timed :]
        return tf.TensorSpec((batch, steps, *rest) if self.timed else (batch, *rest), self.dtype)


class Samples:
    def __init__(self, model: keras.Model, given: Any) -> None:
        if not model.built and given is not None:
            model(keras.tree.map_structure(np.asarray, given))
        if _keras.graph_of(model) is None:
            self.structure, self.ports = _subclass_ports(model, given)
            flat = keras.tree.flatten(given)
        else:
            graph = Graph(model, "Export")
            self.structure = graph.input_structure
            self.ports = [
                Port(x.name, x.shape, x.dtype, has_time(x), [call.operation for call in x.readers])
                for x in graph.inputs
            ]
            flat = [] if given is None else graph.flatten_inputs(given)
        self._lead = _steps_consumed(model)
        self._given = None if given is None else list(map(_conformed, self.ports, flat))

    def pack(self, flat: list[Any]) -> Any:
        return keras.tree.pack_sequence_as(self.structure, flat)

    def batches(self, any_batch: bool, any_length: bool) -> Iterator[list[np.ndarray]]:
        """Inputs of several sizes, as far as the model takes them."""
        if self._given is not None:
            yield self._given
            if any_batch:
                yield [x[:1] for x in self._given]
            if any_length:
                pairs = zip(self.ports, self._given, strict=True)
                yield [
                    x[:, : x.shape[1] // 2 + 1 + self._lead] if port.timed else x
                    for port, x in pairs
                ]
        else:
            for batch, steps in _SIZES:
                yield self.made_up(batch if any_batch else None, steps if any_length else None)

    def made_up(self, batch: int | None, steps: int | None) -> list[np.ndarray]:
        """None stands for the declared size."""
        random, inputs = np.random.default_rng([batch or 0, steps or 0]), []
        for port in self.ports:
            length = steps + self._lead if steps else port.shape[port.timed] or 8 + self._lead
            declared = port.spec(batch or port.shape[0] or 4, length)
            shape = [n or 8 for n in declared.shape]
            sizes = [x.input_dim for x in port.readers if isinstance(x, keras.layers.Embedding)]
            if port.dtype == "string":
                x = random.choice(["a", "b c", "the"], shape).astype(object)
            elif sizes or not declared.dtype.is_floating:
                x = random.integers(0, min(sizes, default=2), shape)
            else:
                x = random.normal(size=shape)
            if port.timed and (value := _padding(port)) is not None:
                x[_padded_steps(*shape[:2])] = value
            inputs.append(x.astype(declared.dtype.as_numpy_dtype))
        return inputs


def _steps_consumed(model: keras.Model) -> int:
    """A bound on how many steps unpadded convolutions and poolings need beyond the first."""
    lost, stride = 0, 1
    for layer in _keras.sublayers(model):
        window = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None)
        if window and len(window) == 1:
            stride *= getattr(layer, "strides", (1,))[0]
            if getattr(layer, "padding", None) == "valid":
                lost += (window[0] - 1) * getattr(layer, "dilation_rate", (1,))[0]
    return lost * stride


def _padding(port: Port) -> float | None:
    for layer in port.readers:
        if isinstance(layer, MaskNaN):
            return np.nan
        if isinstance(layer, keras.layers.Masking):
            return layer.mask_value
        if getattr(layer, "mask_zero", False):
            return 0
    return None


def _padded_steps(batch: int, steps: int) -> np.ndarray:
    """Rows in turn: whole; padded on the left and with a hole; padded on the right; empty."""
    t = np.arange(steps)
    kinds = np.array([t < 0, (t < steps // 3) | (t == steps - 2), t > steps // 2, t >= 0])
    return kinds[np.arange(batch) % 4]


def _conformed(port: Port, x: Any) -> np.ndarray:
    x = np.asarray(x)
    x = x[..., None] if x.ndim == len(port.shape) - 1 and port.shape[-1] == 1 else x
    spec = port.spec(None, None)
    if not spec.shape.is_compatible_with(x.shape) or not x.size:
        raise ValueError(
            f"Expected samples of shape {tuple(spec.shape)} for input '{port.name}'. "
            f"Received shape {x.shape}."
        )
    return x.astype(spec.dtype.as_numpy_dtype)


def _subclass_ports(model: keras.Model, given: Any) -> tuple[Any, list[Port]]:
    """Without a graph, the inputs are known from the samples or from the model's first call."""
    layers = _keras.sublayers(model)
    if given is not None:
        arrays = keras.tree.map_structure(np.asarray, given)
        specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), arrays)
    elif shapes := _keras.built_shapes(model):
        embeds = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
        specs = keras.tree.map_shape_structure(
            lambda shape: tf.TensorSpec(
                shape, "int32" if embeds and len(shape) == 2 else "float32"
            ),
            shapes[0],
        )
    else:
        raise ValueError(
            f"Expected to know the inputs of model '{model.name}', which has never been called. "
            "Pass `samples=`, or start it with `keras.Input(...)`."
        )
    ports = []
    for path, spec in keras.tree.flatten_with_path(specs):
        ids, rank = spec.dtype.is_integer, spec.shape.rank
        name = (
            path[-1] if path and isinstance(path[-1], str) else "_".join(["input", *map(str, path)])
        )
        readers = [x for x in layers if isinstance(x, keras.layers.Embedding) == ids]
        dtype = model.variable_dtype if spec.dtype.is_floating else spec.dtype.name
        ports.append(
            Port(name, (None, *spec.shape[1:]), dtype, rank > 2 or (ids and rank == 2), readers)
        )
    return specs, ports
