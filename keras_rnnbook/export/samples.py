"""What a model takes, and valid inputs on which to compare an export with it."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays, Data, Nested, Tensors
from keras_rnnbook.graph import Graph, Signal, Signals, conform, vocabulary
from keras_rnnbook.layers.masking import MaskNaN

# Short, because a chaotic network amplifies the rounding in which two correct runtimes differ.
_SIZES = [(4, 8), (1, 1), (2, 5)]


class Samples:
    def __init__(self, model: keras.Model, given: Data) -> None:
        if not model.built and given is not None:
            model(keras.tree.map_structure(np.asarray, given))
        if _compat.graph_of(model) is None:
            self.structure, self.signals = _subclass_inputs(model, given)
            flat = keras.tree.flatten(given)
        else:
            graph = Graph(model, "Export")
            self.structure, self.signals = graph.input_structure, graph.inputs
            flat = [] if given is None else graph.flatten_inputs(given)
        self._lead = _steps_consumed(model)
        self._given = None if given is None else list(map(_conformed, self.signals, flat))

    def pack(self, flat: Tensors) -> Nested[tf.Tensor]:
        return keras.tree.pack_sequence_as(self.structure, flat)

    def batches(self, any_batch: bool, any_length: bool) -> Iterator[Arrays]:
        """Inputs of several sizes, as far as the model takes them."""
        if self._given is not None:
            yield self._given
            if any_batch:
                yield [x[:1] for x in self._given]
            if any_length:
                pairs = zip(self.signals, self._given, strict=True)
                yield [x[:, : x.shape[1] // 2 + 1 + self._lead] if s.timed else x for s, x in pairs]
        else:
            for batch, steps in _SIZES:
                yield self.made_up(batch if any_batch else None, steps if any_length else None)

    def made_up(self, batch: int | None, steps: int | None) -> Arrays:
        """None stands for the declared size."""
        random, inputs = np.random.default_rng([batch or 0, steps or 0]), []
        for signal in self.signals:
            length = steps + self._lead if steps else signal.shape[signal.timed] or 8 + self._lead
            declared = signal.spec(batch or signal.shape[0] or 4, length)
            shape = [n or 8 for n in declared.shape]
            if signal.dtype == "string":
                x = random.choice(["a", "b c", "the"], shape).astype(object)
            elif vocabulary(signal) or not declared.dtype.is_floating:
                x = random.integers(0, vocabulary(signal) or 2, shape)
            else:
                x = random.normal(size=shape)
            if signal.timed and (value := _padding(signal)) is not None:
                x[_padded_steps(*shape[:2])] = value
            inputs.append(x.astype(declared.dtype.as_numpy_dtype))
        return inputs


def _steps_consumed(model: keras.Model) -> int:
    """A bound on how many steps unpadded convolutions and poolings need beyond the first."""
    lost, stride = 0, 1
    for layer in _compat.sublayers(model):
        window = getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None)
        if window and len(window) == 1:
            stride *= getattr(layer, "strides", (1,))[0]
            if getattr(layer, "padding", None) == "valid":
                lost += (window[0] - 1) * getattr(layer, "dilation_rate", (1,))[0]
    return lost * stride


def _padding(signal: Signal) -> float | None:
    for layer in signal.readers:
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


def _conformed(signal: Signal, x: Data) -> np.ndarray:
    what = f"samples for input '{signal.name}'"
    array = conform(x, what, tuple(signal.spec(None, None).shape), signal.dtype)
    if not array.size:
        raise ValueError(f"Expected some {what}. Received shape {array.shape}.")
    return array


def _subclass_inputs(model: keras.Model, given: Data) -> tuple[Nested[tf.TensorSpec], Signals]:
    """Without a graph, the inputs are known from the samples or from the model's first call."""
    layers = _compat.sublayers(model)
    if given is not None:
        arrays = keras.tree.map_structure(np.asarray, given)
        specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), arrays)
    elif shapes := _compat.built_shapes(model):
        embeds = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
        dtypes = {2: "int32"} if embeds else {}
        specs = keras.tree.map_shape_structure(
            lambda shape: tf.TensorSpec(shape, dtypes.get(len(shape), "float32")), shapes[0]
        )
    else:
        raise ValueError(
            f"Expected to know the inputs of model '{model.name}', which has never been called. "
            "Pass `samples=`, or start it with `keras.Input(...)`."
        )
    signals = []
    for path, spec in keras.tree.flatten_with_path(specs):
        ids, rank = spec.dtype.is_integer, spec.shape.rank
        keyed = path and isinstance(path[-1], str)
        name = path[-1] if keyed else "_".join(["input", *map(str, path)])
        readers = [x for x in layers if isinstance(x, keras.layers.Embedding) == ids]
        dtype = model.variable_dtype if spec.dtype.is_floating else spec.dtype.name
        timed = rank > 2 or (ids and rank == 2)
        signals.append(Signal(name, (None, *spec.shape[1:]), dtype, timed, readers))
    return specs, signals
