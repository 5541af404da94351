"""What a model takes, and valid inputs on which to compare an export with it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays, Data, Nested, Tensors
from keras_rnnbook.graph import (
    Graph,
    Signal,
    Signals,
    conform,
    padding_value,
    steps_consumed,
    tracing,
    vocabulary,
)

# Short, because a chaotic network amplifies the rounding in which two correct runtimes differ.
_SIZES = [(4, 8), (1, 1), (2, 5)]
_MORE_SIZES = [(3, 2), (1, 3), (33, 7), (2, 12), (3, 67)]
# Where the model refuses short sequences: steps to add to each, and else factors for each length.
_LEADS, _UNITS = (16, 64, 256, 1024, 4096), (1, 12, 60)
_LONGEST_STRIDE = 16  # for which each remainder of the length is tried
# From standard normal values, those of other kinds: as floats, and as integers.
_KINDS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], ...]] = {
    "large": (lambda z: 30 * z, lambda z: np.floor(5 * z)),
    "small": (lambda z: z / 1000, lambda z: np.floor(4 * abs(z))),
    "positive": (lambda z: 0.5 + 0.4 * np.tanh(z), lambda z: np.ceil(30 * abs(z))),
    "round": (lambda z: np.round(2 * z) / 2, lambda z: np.sign(z) * np.ceil(4 * abs(z))),
}


class Case(NamedTuple):
    inputs: Arrays
    basic: bool = True  # If not, the model may refuse it, or be chaotic on it.
    kind: str = ""

    def __str__(self) -> str:
        return f"{self.kind} inputs of shape {', '.join(str(x.shape) for x in self.inputs)}".strip()


class Samples:
    def __init__(self, model: keras.Model, given: Data) -> None:
        if not model.built and given is not None:
            model(keras.tree.map_structure(np.asarray, given))
        self._declares = bool(_compat.graph_of(model))
        if not self._declares:
            self.structure, self.signals = _subclass_inputs(model, given)
            flat = keras.tree.flatten(given)
        else:
            graph = Graph(model, "Export")
            self.structure, self.signals = graph.input_structure, graph.inputs
            flat = [] if given is None else graph.flatten_inputs(given)
        self._lead, self._stride = steps_consumed(model)
        self._unit = 1  # of which made-up lengths are multiples, after the lead
        self._has_users_layers = any(map(tracing.is_unknown, _compat.sublayers(model, True)))
        self._given = None if given is None else list(map(_conformed, self.signals, flat))

    def pack(self, flat: Tensors) -> Nested[tf.Tensor]:
        return keras.tree.pack_sequence_as(self.structure, flat)

    def lengthen(self, call: Callable[[Arrays], Arrays]) -> None:
        """Finds lengths that the model takes, where its layers' windows do not show them all."""
        if self._given or any(x.shape[1] for x in self.signals if x.timed and self._declares):
            return
        first, rows = (self._lead, 1), self.signals[0].shape[0] or 1
        # A user's layer may cut no frame at all, and the model still give an answer.
        may_be_deaf = self._has_users_layers and any(
            x.timed and "float" in x.dtype for x in self.signals
        )

        def serves() -> bool:
            try:
                one, two = (call(self.made_up(rows, steps)) for steps in (1, 2))
                other = call(self.made_up(rows, 1, "large")) if may_be_deaf else None
            except Exception:
                return False
            deaf = other is not None and all(map(np.array_equal, one, other))
            return not deaf and all(y.size for y in one + two)

        longer = [(self._lead + n, 1) for n in _LEADS] + [(0, n * self._stride) for n in _UNITS]
        for lead, unit in [first, *longer]:
            self._lead, self._unit = lead, unit
            if serves():
                return
        self._lead, self._unit = first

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

    def cases(self, any_batch: bool, any_length: bool) -> list[Case]:
        """Those batches; then more sizes, and unless the user gave samples, other values."""
        cases = list(map(Case, self.batches(any_batch, any_length)))
        remainders = range(1, min(self._stride, _LONGEST_STRIDE) + 1) if self._stride > 1 else []
        sizes = _MORE_SIZES + [(2, 2 * self._stride + n) for n in remainders]
        free = [(b if any_batch else None, t if any_length else None) for b, t in sizes]
        declared = any(x.shape[1] for x in self.signals if x.timed) and not self._given
        for size in dict.fromkeys(free + [(None, None)] * declared):
            cases.append(Case(self._resized(*size) if self._given else self.made_up(*size), False))
        usual = 4 if any_batch else None, 8 if any_length else None
        for kind in [] if self._given else _KINDS:
            cases.append(Case(self.made_up(*usual, kind), False, kind))
        gapped = [x.copy() for x in cases[0].inputs]
        for x in [x for x in gapped if x.dtype.kind == "f"]:
            x[0].flat[x[0].size // 2] = np.nan
        small = sum(x.size for x in gapped) < 2**20
        return cases + [Case(gapped, False, "NaN")] * small

    def _resized(self, batch: int | None, steps: int | None) -> Arrays:
        """The user's samples, repeated or cut."""
        inputs = []
        for signal, x in zip(self.signals, self._given or [], strict=True):
            x = x.take(np.arange(batch or len(x)), 0, mode="wrap")
            if steps and signal.timed:
                x = x.take(np.arange(steps + self._lead), 1, mode="wrap")
            inputs.append(x)
        return inputs

    def made_up(self, batch: int | None, steps: int | None, kind: str = "") -> Arrays:
        """None stands for the declared size."""
        random, inputs = np.random.default_rng([batch or 0, steps or 0]), []
        for signal in self.signals:
            length = (steps or 8) * self._unit + self._lead
            length = length if steps else signal.shape[signal.timed] or length
            declared = signal.spec(batch or signal.shape[0] or 4, length)
            shape = [n or 8 for n in declared.shape]
            if signal.dtype == "string":
                x = random.choice(["a", "b c", "the"], shape).astype(object)
            elif kind and not (vocabulary(signal) or declared.dtype.is_bool):
                x = _KINDS[kind][declared.dtype.is_integer](random.normal(size=shape))
                x = abs(x) if declared.dtype.is_unsigned else x
            elif vocabulary(signal) or not declared.dtype.is_floating:
                x = random.integers(0, vocabulary(signal) or 2, shape)
            else:
                x = random.normal(size=shape)
            if signal.timed and (value := padding_value(signal)) is not None:
                x[_padded_steps(*shape[:2])] = value
            inputs.append(x.astype(declared.dtype.as_numpy_dtype))
        return inputs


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
        # A graph shows which inputs are ids, or sequences.
        with suppress(tracing.UntraceableError):
            graph, built = Graph(model, "Export"), tracing.built_inputs(model)
            for signal, spec in zip(graph.inputs, keras.tree.flatten(built), strict=True):
                signal.shape = tuple(spec.shape)
                signal.dtype = signal.dtype if "int" in signal.dtype else model.variable_dtype
            return built, graph.inputs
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
    for name, spec in zip(tracing.input_names(specs), keras.tree.flatten(specs), strict=True):
        ids, rank = spec.dtype.is_integer, spec.shape.rank
        readers = [x for x in layers if isinstance(x, keras.layers.Embedding) == ids]
        dtype = model.variable_dtype if spec.dtype.is_floating else spec.dtype.name
        timed = rank > 2 or (ids and rank == 2)
        signals.append(Signal(name, (None, *spec.shape[1:]), dtype, timed, readers))
    return specs, signals
