"""Compares a layer's or a model's own `call` with another way to compute it, on random inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.graph.calls import Signal, Signals, padding_value, vocabulary_size
from keras_rnnbook.graph.step import Chunk, Input, NamedState, StepFunction, StepWrapper
from keras_rnnbook.graph.timing import HopClock, Timing
from keras_rnnbook.verification import Case, InputGenerator, Perturbation
from keras_rnnbook.verification.chunks import ArrayState, RunStep, run_in_chunks
from keras_rnnbook.verification.inputs import (
    AROUND_ZERO,
    DOMAINS,
    FRACTIONS,
    Distribution,
    hop_padding_mask,
    resized,
    with_markers,
)

_FREE_AXIS_SIZE = 3  # for the batch axis, and any other but time whose size is not declared
_MIN_HOPS = 4
_MAX_VALUES = 2**14  # in one batch element; wider inputs get fewer time steps
_MORE_HOPS = (60, 960)  # for a layer that refuses short sequences, as one that cuts frames may


class Agreement(Enum):
    """How another computation compares with a layer's own `call`."""

    AGREES = auto()
    DIFFERS = auto()
    RANDOM = auto()  # They differ, but so do two runs of the layer itself.
    UNTESTED = auto()  # The layer took none of the inputs.


class _ProbeCase(NamedTuple):
    inputs: Arrays
    other_inputs: Arrays  # of the same shapes, which must have no effect on the outputs
    expected: Arrays


@dataclass
class LayerProbe:
    """Runs a layer's own `call` as the reference for a step function, or for another function.

    Attributes:
        layer: The layer, the model or the operation whose variables the computations use.
        call: Calls it on flat inputs.
        inputs: Its inputs.
        outputs: Those of its outputs whose dtypes bear on the tolerance.
        clock: Its hop and latency, from which the length of the inputs follows.
        keras_mask: Whether the first input carries a Keras mask. Every list of input arrays then
            has that mask as a further, last entry.
        padded: Whether the inputs hold the padding that the model's masking layers look for.
        vary_constant_weights: See `verification.sandbox`.
        markers: Values to put at every other time step, which a layer that fills gaps reacts to.
        remainder: The input steps after the last whole hop, for a model that takes only such.
        declared_length_only: Whether to try no other length than the one that the inputs declare.
        error: The error that the other computation has raised, if that is why it differs.
    """

    layer: object
    call: Callable[[Tensors], object]
    inputs: Signals
    outputs: Signals
    clock: HopClock
    keras_mask: bool = False
    padded: bool = False
    vary_constant_weights: bool = True
    markers: Sequence[float] = ()
    remainder: int = 0
    declared_length_only: bool = False
    error: Exception | None = None

    def compare_step(self, step: StepFunction, hops: int) -> Agreement:
        """Compare a step function, on sequences of about so many hops.

        It runs in uneven chunks, with masked time steps in between, and beside another batch
        element. So it differs too if an output depends on a later time step, on a masked one, or
        on the rest of the batch.
        """
        if self.keras_mask:
            step = _KerasMaskAsInput(step)
        compute = partial(self._run_in_chunks, step)
        return verification.run_isolated(lambda: self._compare(compute, hops, same_noise=False))

    def compare_function(
        self, function: Callable[[Tensors], object], hops: int, same_noise: bool = False
    ) -> Agreement:
        """Compare a function of whole sequences, on sequences of about so many hops.

        With `same_noise`, both sample their noise from the same seeds, so they must agree even if
        the layer is random.
        """

        def compute(case: _ProbeCase) -> Arrays:
            with self._sandbox():
                return verification.to_arrays(function(self._to_tensors(case.inputs)))

        return verification.run_isolated(lambda: self._compare(compute, hops, same_noise))

    def _compare(
        self, compute: Callable[[_ProbeCase], Arrays], hops: int, same_noise: bool
    ) -> Agreement:
        dtypes = [signal.dtype for signal in (*self.inputs, *self.outputs)]
        tolerance = verification.default_tolerance(self.layer, dtypes)
        agreement = Agreement.UNTESTED
        for case in self._cases(hops):
            try:
                actual = compute(case)
            except Exception as error:  # A layer that needs the whole length fails on a chunk.
                self.error = error
                return Agreement.DIFFERS
            if not verification.outputs_agree(actual, case.expected, tolerance):
                if not same_noise and self._is_random(case.inputs, tolerance):
                    return Agreement.RANDOM
                perturbed_run = partial(self._expected, case.inputs)
                if not verification.outputs_agree(actual, case.expected, tolerance, perturbed_run):
                    return Agreement.DIFFERS
            agreement = Agreement.AGREES
            # One case is enough for known code, unless an output is all zeros and so shows nothing.
            is_informative = all(map(verification.magnitude, case.expected))
            if is_informative and not verification.contains_user_code(self.layer):
                break
        return agreement

    def _cases(self, hops: int) -> Iterator[_ProbeCase]:
        """Yield a case for each domain and each marker, at the first length that is taken."""
        generator = InputGenerator()
        variants: list[tuple[Distribution, float | None]] = [(x, None) for x in DOMAINS]
        variants += [(FRACTIONS, marker) for marker in self.markers]
        for distribution, marker in variants:
            for length in self._lengths(hops):
                inputs = self._generate(generator, length, distribution, marker)
                other_inputs = self._generate(generator, length, distribution, None)
                try:
                    expected = self._expected(inputs)
                except Exception:  # The values or the length are outside the layer's domain.
                    continue
                if marker is None or all(map(verification.is_finite, expected)):
                    yield _ProbeCase(inputs, other_inputs, expected)
                break

    def _lengths(self, hops: int) -> list[int]:
        """Return the lengths to try, in order."""
        sequences = [signal for signal in self.inputs if signal.is_sequence]
        step_size = max((prod(n or 1 for n in x.shape[2:]) for x in sequences), default=1)
        hop = self.clock.hop
        warm_up_hops = self.clock.hops(self.clock.latency)
        hops = max(min(hops, _MAX_VALUES // (step_size * hop)), _MIN_HOPS)
        declared = {x.timing.input_steps(x.shape[1]) for x in sequences if x.shape[1]}
        first, *longer = [(warm_up_hops + n) * hop + self.remainder for n in (hops, *_MORE_HOPS)]
        return list(declared) if self.declared_length_only else [first, *(declared or longer)]

    @property
    def _batch_size(self) -> int:
        declared = (x.shape[0] for x in self.inputs if x.shape and x.shape[0])
        return next(declared, _FREE_AXIS_SIZE)

    def _generate(
        self,
        generator: InputGenerator,
        length: int,
        distribution: Distribution,
        marker: float | None,
    ) -> Arrays:
        """Return random inputs. Only those of the first domain have padding."""
        if distribution is AROUND_ZERO:
            mask = hop_padding_mask(self._batch_size, length, self.clock.hop if self.padded else 1)
        else:
            mask = np.ones((self._batch_size, length), bool)
        inputs = []
        for signal in self.inputs:
            sizes = signal.spec(self._batch_size, length).shape if signal.shape else []
            shape = [size or _FREE_AXIS_SIZE for size in sizes]
            x = generator.sample(shape, signal.dtype, distribution, vocabulary_size(signal))
            if signal.is_sequence:
                self._set_padding(signal, x, signal.timing.at_own_rate(mask))
                if marker is not None and x.dtype.kind == "f":
                    x = with_markers(x, marker)
            inputs.append(x)
        return [*inputs, mask] if self.keras_mask else inputs

    def _set_padding(self, signal: Signal, x: np.ndarray, mask: np.ndarray) -> None:
        """Remove from `x` any padding that came about by chance, and put in that of the mask."""
        value = padding_value(signal)
        if value is not None:
            x[x == value] = 1
            if self.padded:
                x[~mask] = value

    def _sandbox(self, perturb: Perturbation | None = None) -> AbstractContextManager[None]:
        return verification.sandbox(self.layer, self.vary_constant_weights, perturb)

    def _to_tensors(self, arrays: Arrays) -> Tensors:
        tensors = [tf.constant(x) for x in arrays]
        return _attach_last_as_mask(tensors) if self.keras_mask else tensors

    def _expected(self, inputs: Arrays, perturb: Perturbation | None = None) -> Arrays:
        """Return what the layer's own `call` gives."""
        if perturb:
            # A marker that had moved would no longer be one.
            inputs = [np.where(np.isin(x, self.markers), x, perturb(x)) for x in inputs]
        with self._sandbox(perturb):
            return verification.to_arrays(self.call(self._to_tensors(inputs)))

    def _is_random(self, inputs: Arrays, tolerance: float) -> bool:
        """Return whether two calls differ. They share a sandbox, so that the seeds advance."""
        with self._sandbox():
            first = verification.to_arrays(self.call(self._to_tensors(inputs)))
            for variable in verification.state_variables(self.layer):
                variable.assign(tf.zeros(variable.shape, variable.dtype))
            second = verification.to_arrays(self.call(self._to_tensors(inputs)))
        return not verification.outputs_agree(second, first, tolerance)

    def _run_in_chunks(self, step: StepFunction, case: _ProbeCase) -> Arrays:
        """Return the step function's outputs, computed with another batch element put first.

        The last batch element makes room for that one, and is given its expected outputs.
        """
        batch_size = self._batch_size

        def has_batch_axis(x: np.ndarray) -> bool:
            return batch_size > 1 and x.shape[:1] == (batch_size,)

        shifted = [
            np.concatenate([other[:1], x[:-1]]) if has_batch_axis(x) else x
            for x, other in zip(case.inputs, case.other_inputs, strict=True)
        ]
        run = self._run_with_masked_hops(step, case.other_inputs)
        outputs = run_in_chunks(step, Case(shifted), run).outputs
        return [
            np.concatenate([y[1:], expected[-1:]]) if has_batch_axis(y) else y
            for y, expected in zip(outputs, case.expected, strict=True)
        ]

    def _run_with_masked_hops(self, step: StepFunction, filler: Arrays) -> RunStep:
        """Return a callable that starts each chunk after the first with a masked hop of `filler`.

        A step function without state is given no such hop, as it has nothing to protect from it.
        """
        timings = [step_input.timing for step_input in step.inputs.values()]
        masked_steps = 0

        def run(state: ArrayState, chunk: Chunk) -> tuple[ArrayState, Arrays]:
            nonlocal masked_steps
            inputs = []
            mask = None
            for x, other, timing in zip(chunk.inputs, filler, timings, strict=True):
                if timing is not None:
                    x = np.concatenate(
                        [resized(other, timing.chunk_steps(masked_steps), axis=1), x], axis=1
                    )
                    is_valid = np.arange(timing.input_steps(x.shape[1])) >= masked_steps
                    mask = np.broadcast_to(is_valid, (len(x), len(is_valid)))
                inputs.append(tf.constant(x))
            tensors = {name: tf.convert_to_tensor(x) for name, x in state.items()}
            chunk = Chunk(inputs, None if mask is None else tf.constant(mask))
            with self._sandbox():
                next_state, outputs = step(step.variables, tensors, chunk)
            pairs = zip(verification.to_arrays(outputs), step.outputs.values(), strict=True)
            arrays = [y[:, t.chunk_steps(masked_steps) :] if t else y for y, t in pairs]
            if step.state:
                masked_steps = step.hop
            return next_state, arrays

        return run


class _KerasMaskAsInput(StepWrapper):
    """Takes the Keras mask of the first input as a further input, so that it is cut into chunks."""

    def __init__(self, step: StepFunction) -> None:
        super().__init__(step)
        self.inputs["keras_mask"] = Input(tf.TensorSpec((None, None), tf.bool), Timing())

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        inputs = _attach_last_as_mask(chunk.inputs)
        return self.wrapped(weights, state, Chunk(inputs, chunk.mask))


def _attach_last_as_mask(tensors: Sequence[tf.Tensor]) -> Tensors:
    """Return all tensors but the last, which becomes the Keras mask of the first."""
    *inputs, mask = tensors
    _compat.set_mask(inputs[0], mask)
    return inputs
