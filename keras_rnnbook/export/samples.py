"""What a model takes, and valid inputs on which to compare an export with it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from math import gcd, prod
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Arrays, Data, Nested, Tensors
from keras_rnnbook.export.ids import checking_copies, embeddings
from keras_rnnbook.graph import (
    Graph,
    Signal,
    Signals,
    padding_value,
    read_array,
    steps_consumed,
    tracing,
    vocabulary_size,
)
from keras_rnnbook.graph.operations import steps_cut

# Short, because a chaotic network amplifies the rounding in which two correct runtimes differ.
_SIZES = [(4, 8), (1, 1), (2, 5)]
_MORE_SIZES = [(3, 2), (1, 3), (33, 7), (2, 12), (3, 67)]
# Where the model refuses short sequences: steps to add to each, and else factors for each length.
_LEADS, _UNITS = (16, 64, 256, 1024, 4096), (1, 12, 60)
_RATES = range(2, 9)  # of one input to another, tried beside those that the layers suggest
_LONGEST_STRIDE = 16  # for which each remainder of the length is tried
_GAPS = 0.55, 1  # A vectorised kernel may treat the last value differently.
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
        self._lead, self._stride = steps_consumed(model)
        if not self._declares:
            self.structure, self.signals = _subclass_inputs(model, given)
            flat = keras.tree.flatten(given)
        else:
            graph = Graph(model, "Export")
            self.structure, self.signals = graph.input_structure, graph.inputs
            flat = [] if given is None else graph.flatten_inputs(given)
            self._lead += self._stride * sum(map(steps_cut, graph.calls))
        self._unit = 1  # of which made-up lengths are multiples, after the lead
        self._has_users_layers = any(
            map(tracing.is_undeclared_user_layer, _compat.sublayers(model, True))
        )
        self._given = None if given is None else list(map(_conformed, self.signals, flat))
        self._rates = [1] * len(self.signals)  # each input's steps for one of the slowest
        self._upsampling = prod(map(_upsampling, _compat.sublayers(model)))
        # Where ids are computed from the inputs, only a run shows whether they are valid.
        read = {id(x) for signal in self.signals for op in signal.consumers for x in _lookups(op)}
        computes_ids = any(id(x) not in read for x in embeddings(model))
        self._checked = checking_copies(model)(model) if computes_ids else None
        self._least: int | None = None  # of made-up values, if they may end up as ids
        if computes_ids and given is None:
            self._find_valid_ids()

    def pack(self, flat: Tensors) -> Nested[tf.Tensor]:
        return keras.tree.pack_sequence_as(self.structure, flat)

    def lengthen(self, call: Callable[[Arrays], Arrays]) -> None:
        """Finds lengths that the model takes, where its layers' windows do not show them all."""
        if self._given:
            self._find_given_rates(call)
            return
        if any(x.shape[1] for x in self.signals if x.is_sequence and self._declares):
            return
        first, rows = (self._lead, 1, self._rates), self.signals[0].shape[0] or 1
        # A user's layer may cut no frame at all, and the model still give an answer.
        may_be_deaf = self._has_users_layers and any(
            x.is_sequence and "float" in x.dtype for x in self.signals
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
        mixed = [(self._lead, 1, rates) for rates in self._possible_rates()]
        for lead, unit, rates in [first, *mixed, *((*sizes, self._rates) for sizes in longer)]:
            self._lead, self._unit, self._rates = lead, unit, rates
            if serves():
                return
        self._lead, self._unit, self._rates = first

    def batches(self, any_batch: bool, any_length: bool) -> Iterator[Arrays]:
        """Inputs of several sizes, as far as the model takes them."""
        if self._given is not None:
            yield self._given
            if any_batch:
                yield [x[:1] for x in self._given]
        else:
            for batch, steps in _SIZES:
                yield self.made_up(batch if any_batch else None, steps if any_length else None)

    def cases(self, any_batch: bool, any_length: bool) -> list[Case]:
        """Those batches; then more sizes, and unless the user gave samples, other values."""
        cases = list(map(Case, self.batches(any_batch, any_length)))
        if self._given and any_length:
            cases.append(Case(self._halved(), False))
        remainders = range(1, min(self._stride, _LONGEST_STRIDE) + 1) if self._stride > 1 else []
        sizes = _MORE_SIZES + [(2, 2 * self._stride + n) for n in remainders]
        free = [(b if any_batch else None, t if any_length else None) for b, t in sizes]
        declared = any(x.shape[1] for x in self.signals if x.is_sequence) and not self._given
        for size in dict.fromkeys(free + [(None, None)] * declared):
            cases.append(Case(self._resized(*size) if self._given else self.made_up(*size), False))
        if self._given and any(padding_value(x) is not None for x in self.signals if x.is_sequence):
            size = 4 if any_batch else None, 8 if any_length else None
            padded = list(map(_padded, self.signals, self._resized(*size)))
            cases.append(Case(padded, False, "padded"))
        usual = 4 if any_batch else None, 8 if any_length else None
        for kind in [] if self._given else _KINDS:
            cases.append(Case(self.made_up(*usual, kind), False, kind))
        if sum(x.size for x in cases[0].inputs) < 2**20:
            cases += [Case(_gapped(cases[0].inputs, share), False, "NaN") for share in _GAPS]
        return [case for case in cases if case.basic or self._has_valid_ids(case.inputs)]

    def _possible_rates(self) -> list[list[int]]:
        """One sequence is faster than the others, or slower."""
        timed = [i for i, x in enumerate(self.signals) if x.is_sequence]
        known = self._upsampling, self._stride, self._upsampling * self._stride
        factors = dict.fromkeys(n for n in (*known, *_RATES) if n > 1 and len(timed) > 1)
        found = [
            tuple(n if (i == odd) == faster else 1 for i in range(len(self.signals)))
            for n, odd, faster in product(factors, timed, (True, False))
        ]
        return list(map(list, dict.fromkeys(found)))

    def _find_given_rates(self, call: Callable[[Arrays], Arrays]) -> None:
        """Unequal lengths keep their ratio, unless the model takes equal ones too."""
        pairs = list(zip(self.signals, self._given or [], strict=True))
        if len(lengths := {x.shape[1] for s, x in pairs if s.is_sequence}) > 1:
            try:
                call(self._resized(None, 3))
            except Exception:
                self._rates = [
                    x.shape[1] // gcd(*lengths) if s.is_sequence else 1 for s, x in pairs
                ]

    def _find_valid_ids(self) -> None:
        for least in None, 0, 1:
            self._least = least
            if self._has_valid_ids(self.made_up(None, None)):
                return
        self._least = None

    def _has_valid_ids(self, inputs: Arrays) -> bool:
        def run() -> None:
            with verification.sandbox(self._checked):
                x = self.pack(list(map(tf.constant, inputs)))
                _compat.any_length_view(self._checked)(x, training=False)

        try:
            return self._checked is None or verification.run_isolated(run) is None
        except Exception:
            return False

    def _halved(self) -> Arrays:
        return [
            x[:, : (x.shape[1] // rate // 2 + 1 + self._lead) * rate] if signal.is_sequence else x
            for signal, rate, x in zip(self.signals, self._rates, self._given or [], strict=True)
        ]

    def _resized(self, batch: int | None, steps: int | None) -> Arrays:
        """The user's samples, repeated or cut."""
        inputs = []
        for signal, rate, x in zip(self.signals, self._rates, self._given or [], strict=True):
            x = x.take(np.arange(batch or len(x)), 0, mode="wrap")
            if steps and signal.is_sequence:
                x = x.take(np.arange((steps + self._lead) * rate), 1, mode="wrap")
            inputs.append(x)
        return inputs

    def made_up(self, batch: int | None, steps: int | None, kind: str = "") -> Arrays:
        """None stands for the declared size."""
        random, inputs = np.random.default_rng([batch or 0, steps or 0]), []
        for signal, rate in zip(self.signals, self._rates, strict=True):
            length = ((steps or 8) * self._unit + self._lead) * rate
            length = length if steps else signal.shape[signal.is_sequence] or length
            declared = signal.spec(batch or signal.shape[0] or 4, length)
            shape = [n or 8 for n in declared.shape]
            if signal.dtype == "string":
                x = random.choice(["a", "b c", "the"], shape).astype(object)
            elif kind and not (vocabulary_size(signal) or declared.dtype.is_bool):
                x = _KINDS[kind][declared.dtype.is_integer](random.normal(size=shape))
                x = abs(x) if declared.dtype.is_unsigned else x
            elif vocabulary_size(signal) or not declared.dtype.is_floating:
                x = random.integers(0, _id_count(signal) or 2, shape)
            else:
                x = random.normal(size=shape)
            if self._least is not None and not (
                vocabulary_size(signal) or signal.dtype == "string"
            ):
                x = self._least + abs(x) % 2
            inputs.append(_padded(signal, x).astype(declared.dtype.as_numpy_dtype))
        return inputs


def _id_count(signal: Signal) -> int | None:
    """The size of its vocabulary, as far as its dtype holds the ids."""
    count, dtype = vocabulary_size(signal), tf.as_dtype(signal.dtype)
    return min(count, int(dtype.max) + 1) if count and dtype.is_integer else count


def _upsampling(layer: keras.Layer) -> int:
    return layer.size if isinstance(layer, keras.layers.UpSampling1D) else 1


def _lookups(reader: object) -> list[keras.Layer]:
    """The embedding that takes a signal just as it is, if the reader is or wraps one."""
    layer = reader.layer if isinstance(reader, keras.layers.TimeDistributed) else reader
    return [layer] if isinstance(layer, keras.layers.Embedding) else []


def _gapped(inputs: Arrays, share: float) -> Arrays:
    """With one NaN in each input of floats, that far into the first row."""
    gapped = [x.copy() for x in inputs]
    for x in [x for x in gapped if x.dtype.kind == "f"]:
        x.flat[round((x[0].size - 1) * share)] = np.nan
    return gapped


def _padded(signal: Signal, x: np.ndarray) -> np.ndarray:
    """Changes `x`, if the model masks this input."""
    if signal.is_sequence and (value := padding_value(signal)) is not None:
        x[_padded_steps(*x.shape[:2])] = value
    return x


def _padded_steps(batch: int, steps: int) -> np.ndarray:
    """Rows in turn: whole; padded on the left and with a hole; padded on the right; empty."""
    t = np.arange(steps)
    kinds = np.array([t < 0, (t < steps // 3) | (t == steps - 2), t > steps // 2, t >= 0])
    return kinds[np.arange(batch) % 4]


def _conformed(signal: Signal, x: Data) -> np.ndarray:
    what = f"samples for input '{signal.name}'"
    array = read_array(x, what, tuple(signal.spec(None, None).shape), signal.dtype)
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
