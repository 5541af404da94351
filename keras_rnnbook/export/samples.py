"""The cases on which an export is verified: inputs of many sizes and values that the model takes.

They are the user's samples at several sizes, or else they come from the input generator.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import gcd, prod
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Arrays, Data, Nested, Tensors
from keras_rnnbook.export.ids import computes_ids, id_checking_copier
from keras_rnnbook.export.model_inputs import find_model_inputs
from keras_rnnbook.graph import Signal, padding_value, steps_consumed, tracing, vocabulary_size
from keras_rnnbook.graph.operations import steps_cut
from keras_rnnbook.verification import Case, InputGenerator
from keras_rnnbook.verification.inputs import (
    EXTREMES,
    NORMAL,
    Distribution,
    ragged_padding_mask,
    resized,
    with_one_nan,
)

CallModel: TypeAlias = Callable[[Arrays], Arrays]
# A batch size and a number of time steps. None stands for the size that the model declares.
Size: TypeAlias = tuple[int | None, int | None]

_USUAL_BATCH_SIZE = 4
_USUAL_STEPS = 8
_FREE_AXIS_SIZE = 8  # for any other axis whose size the model leaves open
# These are short, because a chaotic network amplifies the rounding in which runtimes differ.
_REQUIRED_SIZES = [(_USUAL_BATCH_SIZE, _USUAL_STEPS), (1, 1), (2, 5)]
_OPTIONAL_SIZES = [(3, 2), (1, 3), (33, 7), (2, 12), (3, 67)]
_MAX_STRIDE_REMAINDERS = 16  # Each remainder of the length is tried, up to this many.
# For a model that refuses short sequences: time steps to add, and else factors for the length.
_EXTRA_STEPS = (16, 64, 256, 1024, 4096)
_LENGTH_FACTORS = (1, 12, 60)
_MAX_TRIED_REMAINDERS = 256
_RATE_RATIOS = range(2, 9)  # of one input to another, besides those that the layers suggest
# Where a NaN is put in a batch element. A vectorised kernel may treat the last value differently.
_NAN_POSITIONS = (0.55, 1)
_MAX_VALUES_FOR_NAN_CASES = 2**20


class FreeAxes(NamedTuple):
    """Whether a model takes any batch size and any length, whatever its inputs declare."""

    batch: bool
    length: bool

    def restrict(self, batch_size: int, steps: int) -> Size:
        """Return a size, with None for each axis that is not free."""
        return batch_size if self.batch else None, steps if self.length else None


class _LengthRule(NamedTuple):
    """How a nominal number of time steps becomes a length that the model takes, for each input.

    That length is `(steps * factor + extra_steps) * rates[input]`.
    """

    extra_steps: int
    factor: int
    rates: tuple[int, ...]  # each input's time steps for one of the slowest input

    def length(self, steps: int, input_index: int) -> int:
        return (steps * self.factor + self.extra_steps) * self.rates[input_index]


class Samples:
    """Makes valid inputs for a model.

    Args:
        model: The model. If it is not built, it is called on `given`.
        given: The user's samples, or None.

    Attributes:
        signals: The model's inputs, flat.
    """

    def __init__(self, model: keras.Model, given: Data) -> None:
        if not model.built and given is not None:
            model(keras.tree.map_structure(np.asarray, given))
        self._model = model
        self._inputs = find_model_inputs(model, given)
        self.signals = self._inputs.signals
        self._given = None if given is None else self._inputs.read_samples(given)
        self._cases: dict[FreeAxes, list[Case]] = {}
        self._free_axes: FreeAxes | None = None

        extra_steps, self._stride = steps_consumed(model)
        if self._inputs.graph:
            extra_steps += self._stride * sum(map(steps_cut, self._inputs.graph.calls))
        self._lengths = _LengthRule(extra_steps, 1, (1,) * len(self.signals))

        # Where the model computes ids from its inputs, only a run shows whether they are valid.
        self._id_checking_model = None
        self._smallest_value: int | None = None
        if computes_ids(model, self.signals):
            self._id_checking_model = id_checking_copier(model)(model)
            if given is None:
                self._find_values_that_give_valid_ids()

    def pack(self, flat: Tensors) -> Nested[tf.Tensor]:
        """Return flat inputs nested as the model's `call` takes them."""
        return keras.tree.pack_sequence_as(self._inputs.structure, flat)

    def find_valid_lengths(self, call: CallModel) -> None:
        """Search for lengths that the model takes, since its layers' windows may not show them."""
        if self._given:
            self._find_rates_of_given(self._given, call)
            return
        if self._inputs.graph and self._declares_a_length():
            return
        first_rule = self._lengths
        for rule in self._length_rules(first_rule):
            self._lengths = rule
            if self._gives_real_outputs(call):
                return
        self._lengths = first_rule

    def find_free_axes(self, call: CallModel) -> FreeAxes:
        """Return which axes are free, by calling the model at other sizes than it declares."""

        def takes(*sizes: Size) -> bool:
            try:
                for size in sizes:
                    call(self.generate(*size))
            except (ValueError, tf.errors.InvalidArgumentError):
                return False
            return True

        if self._free_axes is None:
            declares_a_batch_size = any(x.shape[0] is not None for x in self.signals)
            self._free_axes = FreeAxes(
                batch=not declares_a_batch_size or takes((2, None), (1, None)),
                length=not self._declares_a_length() or takes((None, 1), (None, 5)),
            )
        return self._free_axes

    def rate(self, signal: Signal) -> int:
        """Return how many time steps an input has for each one of the slowest input."""
        return self._lengths.rates[self.signals.index(signal)]

    def given_length(self, signal: Signal) -> int | None:
        """Return the length of the user's samples for an input, or None if there are none."""
        return self._given[self.signals.index(signal)].shape[1] if self._given else None

    def fix_lengths(self, lengths: Mapping[Signal, int | None], call: CallModel) -> None:
        """Go on as if the model took just these lengths. The user's samples are fitted to them."""
        takes_any_batch = self.find_free_axes(call).batch
        if self._given:
            self._given = _in_windows(self._given, [lengths.get(x) for x in self.signals])
        self.signals = [
            replace(x, shape=tuple(x.spec(None if takes_any_batch else 1, lengths.get(x)).shape))
            for x in self.signals
        ]
        # The file runs each batch element alone, so other batch sizes would show nothing more.
        self._free_axes = FreeAxes(batch=False, length=False)
        self._cases = {}

    def input_specs(self, free: FreeAxes) -> dict[str, tf.TensorSpec]:
        """Return the dtype and shape of each input by name, with None for the free axes."""
        specs = {}
        for signal in self.signals:
            batch_size = None if free.batch else signal.shape[0]
            length = signal.shape[1] if signal.is_sequence and not free.length else None
            specs[signal.name] = signal.spec(batch_size, length)
        return specs

    def has_declared_lengths(self, inputs: Arrays) -> bool:
        """Return whether each sequence has just the length that the model declares."""
        pairs = zip(inputs, self.signals, strict=True)
        return all(x.shape[1] == signal.shape[1] for x, signal in pairs if signal.is_sequence)

    def example(self) -> Arrays:
        """Return one batch of inputs: the user's, or random ones of the declared size."""
        return self._given or self.generate(None, None)

    def cases(self, free: FreeAxes) -> list[Case]:
        """Return the required cases, and then optional ones of other sizes and values."""
        if free not in self._cases:
            required = [Case(inputs) for inputs in self._required_inputs(free)]
            optional = [*self._other_sizes(free), *self._other_values(free, required[0].inputs)]
            self._cases[free] = required + [x for x in optional if self._has_valid_ids(x.inputs)]
        return self._cases[free]

    def generate(
        self, batch_size: int | None, steps: int | None, distribution: Distribution = NORMAL
    ) -> Arrays:
        """Return random inputs, with padding where the model masks it.

        Args:
            batch_size: The batch size, or None for the declared one.
            steps: The nominal number of time steps, which is lengthened as the model needs, or
                None for the declared length.
            distribution: That of the numbers which are not ids.
        """
        generator = InputGenerator([batch_size or 0, steps or 0])
        inputs = []
        for index, signal in enumerate(self.signals):
            length = self._lengths.length(steps or _USUAL_STEPS, index)
            if not steps and signal.is_sequence:
                length = signal.shape[1] or length
            spec = signal.spec(batch_size or signal.shape[0] or _USUAL_BATCH_SIZE, length)
            shape = [size or _FREE_AXIS_SIZE for size in spec.shape]
            id_count = vocabulary_size(signal)
            x = generator.sample(shape, signal.dtype, distribution, id_count)
            if self._smallest_value is not None and not id_count and signal.dtype != "string":
                x = (self._smallest_value + abs(x) % 2).astype(x.dtype)
            inputs.append(_with_padding(signal, x))
        return inputs

    def _declares_a_length(self) -> bool:
        return any(signal.shape[1] is not None for signal in self.signals if signal.is_sequence)

    def _required_inputs(self, free: FreeAxes) -> list[Arrays]:
        if self._given is None:
            sizes = dict.fromkeys(free.restrict(*size) for size in _REQUIRED_SIZES)
            return [self.generate(*size) for size in sizes]
        if free.batch:
            return [self._given, [x[:1] for x in self._given]]
        return [self._given]

    def _other_sizes(self, free: FreeAxes) -> Iterator[Case]:
        if self._given and free.length:
            yield _optional_case(self._first_half(self._given))
        nominal_sizes = list(_OPTIONAL_SIZES)
        if self._stride > 1:
            remainders = range(1, min(self._stride, _MAX_STRIDE_REMAINDERS) + 1)
            nominal_sizes += [(2, 2 * self._stride + remainder) for remainder in remainders]
        sizes = [free.restrict(*size) for size in nominal_sizes]
        if self._declares_a_length() and not self._given:
            sizes.append((None, None))
        for size in dict.fromkeys(sizes):
            inputs = self._resized(self._given, *size) if self._given else self.generate(*size)
            yield _optional_case(inputs)

    def _other_values(self, free: FreeAxes, first_inputs: Arrays) -> Iterator[Case]:
        size = free.restrict(_USUAL_BATCH_SIZE, _USUAL_STEPS)
        if not self._given:
            for label, distribution in EXTREMES.items():
                yield _optional_case(self.generate(*size, distribution), label)
        elif any(map(_is_masked, self.signals)):
            inputs = self._resized(self._given, *size)
            yield _optional_case(list(map(_with_padding, self.signals, inputs)), "padded")
        if sum(x.size for x in first_inputs) < _MAX_VALUES_FOR_NAN_CASES:
            for position in _NAN_POSITIONS:
                inputs = [with_one_nan(x, position) for x in first_inputs]
                yield _optional_case(inputs, "NaN")._replace(compares_nans=True)

    def _first_half(self, given: Arrays) -> Arrays:
        """Return the user's samples cut to about half their length."""
        halves = []
        for index, (signal, x) in enumerate(zip(self.signals, given, strict=True)):
            if signal.is_sequence:
                steps = x.shape[1] // self._lengths.rates[index]
                x = x[:, : self._lengths.length(steps // 2 + 1, index)]
            halves.append(x)
        return halves

    def _resized(self, given: Arrays, batch_size: int | None, steps: int | None) -> Arrays:
        """Return the user's samples, repeated or cut to a size."""
        inputs = []
        for index, (signal, x) in enumerate(zip(self.signals, given, strict=True)):
            x = resized(x, batch_size or len(x), axis=0)
            if steps and signal.is_sequence:
                x = resized(x, self._lengths.length(steps, index), axis=1)
            inputs.append(x)
        return inputs

    def _length_rules(self, first: _LengthRule) -> Iterator[_LengthRule]:
        """Yield the rules to try: other rates for the inputs, and then ever longer sequences."""
        yield first
        for rates in self._possible_rates():
            yield first._replace(rates=rates)
        for steps in _EXTRA_STEPS:
            yield first._replace(extra_steps=first.extra_steps + steps)
        for factor in _LENGTH_FACTORS:
            yield first._replace(extra_steps=0, factor=factor * self._stride)
        # A skip connection around unpadded windows fits only at some remainders of the stride.
        for remainder in range(min(self._stride, _MAX_TRIED_REMAINDERS)):
            yield first._replace(extra_steps=first.extra_steps + remainder, factor=self._stride)

    def _possible_rates(self) -> list[tuple[int, ...]]:
        """Return the rates at which one sequence is faster than all the others, or slower."""
        sequences = [index for index, signal in enumerate(self.signals) if signal.is_sequence]
        if len(sequences) < 2:
            return []
        layers = _compat.sublayers(self._model)
        upsampling = prod(x.size for x in layers if isinstance(x, keras.layers.UpSampling1D))
        suggested = [upsampling, self._stride, upsampling * self._stride]
        ratios = [ratio for ratio in (*suggested, *_RATE_RATIOS) if ratio > 1]
        indices = range(len(self.signals))
        possible = []
        for ratio, odd_one in product(ratios, sequences):
            possible.append(tuple(ratio if index == odd_one else 1 for index in indices))
            possible.append(tuple(1 if index == odd_one else ratio for index in indices))
        return list(dict.fromkeys(possible))

    def _gives_real_outputs(self, call: CallModel) -> bool:
        """Return whether the model takes the shortest inputs, and its outputs depend on them."""
        batch_size = self.signals[0].shape[0] or 1
        # A user's layer may cut no frame from a short sequence, and the model still give an answer.
        layers = _compat.sublayers(self._model, include_self=True)
        has_user_layer = any(map(tracing.is_undeclared_user_layer, layers))
        has_float_sequence = any(x.is_sequence and "float" in x.dtype for x in self.signals)
        try:
            shortest = call(self.generate(batch_size, 1))
            longer = call(self.generate(batch_size, 2))
            if has_user_layer and has_float_sequence:
                on_other_values = call(self.generate(batch_size, 1, EXTREMES["large"]))
                if all(map(np.array_equal, shortest, on_other_values)):
                    return False
        except Exception:
            return False
        return all(y.size for y in shortest + longer)

    def _find_rates_of_given(self, given: Arrays, call: CallModel) -> None:
        """Keep the ratio of the samples' lengths, unless the model takes equal lengths too."""
        pairs = list(zip(self.signals, given, strict=True))
        lengths = {x.shape[1] for signal, x in pairs if signal.is_sequence}
        if len(lengths) < 2:
            return
        try:
            call(self._resized(given, None, 3))
        except Exception:
            common = gcd(*lengths)
            rates = tuple(x.shape[1] // common if signal.is_sequence else 1 for signal, x in pairs)
            self._lengths = self._lengths._replace(rates=rates)

    def _find_values_that_give_valid_ids(self) -> None:
        """Try any values, then those from 0 to 2, and then those from 1 to 3."""
        for smallest_value in None, 0, 1:
            self._smallest_value = smallest_value
            if self._has_valid_ids(self.generate(None, None)):
                return
        self._smallest_value = None

    def _has_valid_ids(self, inputs: Arrays) -> bool:
        model = self._id_checking_model
        if model is None:
            return True

        def call() -> None:
            with verification.sandbox(model):
                nested = self.pack([tf.constant(x) for x in inputs])
                _compat.any_length_view(model)(nested, training=False)

        try:
            verification.run_isolated(call)
        except Exception:
            return False
        return True


def _in_windows(given: Arrays, lengths: Sequence[int | None]) -> Arrays:
    """Return longer sequences cut into several of these lengths, and shorter ones repeated."""
    pairs = list(zip(given, lengths, strict=True))
    count = min((x.shape[1] // length for x, length in pairs if length), default=1) or 1
    return [
        resized(x, count * length, axis=1).reshape(-1, length, *x.shape[2:])
        if length
        else x.repeat(count, axis=0)
        for x, length in pairs
    ]


def _optional_case(inputs: Arrays, label: str = "") -> Case:
    return Case(inputs, label=label, optional=True)


def _is_masked(signal: Signal) -> bool:
    return signal.is_sequence and padding_value(signal) is not None


def _with_padding(signal: Signal, x: np.ndarray) -> np.ndarray:
    """Return the input with some time steps padded, if the model masks it."""
    if not _is_masked(signal):
        return x
    padded = x.copy()
    padded[~ragged_padding_mask(*x.shape[:2])] = padding_value(signal)
    return padded
