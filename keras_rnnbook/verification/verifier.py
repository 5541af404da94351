"""The verifier: it compares a step function, or a file that holds one, with a reference."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from keras_rnnbook._types import Arrays
from keras_rnnbook.graph.step import StepFunction
from keras_rnnbook.verification.chunks import RunResult, RunStep, run_in_chunks
from keras_rnnbook.verification.comparison import (
    FULL_PRECISION_TOLERANCE,
    Perturbation,
    compare,
    is_text,
    magnitude,
    rounding_allowances,
)
from keras_rnnbook.verification.inputs import Case

# Returns the correct outputs for a case, and those tensors of the final state that are to be
# compared too. Given a perturbation, it first applies that to its weights and its inputs.
# A reference that works chunk by chunk calls `run_in_chunks` with the same step function and case,
# and so gets the same chunks.
Reference: TypeAlias = Callable[[Case, Perturbation | None], RunResult]


class VerificationError(Exception):
    """A step function has failed on a case. The subclasses say how."""

    def __init__(self, case: Case, problem: str) -> None:
        super().__init__(f"{problem}, on {case}.")
        self.case = case


class RunError(VerificationError):
    """The step function has raised an error, which is this one's cause."""

    def __init__(self, case: Case) -> None:
        super().__init__(case, "The step function raised an error")


class ShapeMismatchError(VerificationError):
    """An output has another shape than in the reference."""

    def __init__(
        self, case: Case, output: str, actual: tuple[int, ...], expected: tuple[int, ...]
    ) -> None:
        super().__init__(case, f"Output '{output}' has shape {actual} instead of {expected}")
        self.output = output
        self.actual = actual
        self.expected = expected


class ValueMismatchError(VerificationError):
    """An output differs from the reference by `error`, as a share of its magnitude."""

    def __init__(self, case: Case, output: str, shape: tuple[int, ...], error: float) -> None:
        super().__init__(case, f"Output '{output}' differs by {error:.2e} of its magnitude")
        self.output = output
        self.shape = shape
        self.error = error


class HiddenNaNError(VerificationError):
    """An output has a number where a NaN in the inputs makes the reference NaN."""

    def __init__(self, case: Case, output: str) -> None:
        super().__init__(case, f"Output '{output}' has a number instead of NaN")
        self.output = output


class VerificationResult(NamedTuple):
    """What `verify` has found for a step function that passes.

    Attributes:
        error: The largest difference, as a share of that output's magnitude, apart from those
            that only rounding excuses.
        results: The step function's outputs and final state, for each case that was not skipped.
        compared_values: False if the reference gave nothing finite, so that any result passes.
    """

    error: float
    results: list[RunResult]
    compared_values: bool


def verify(
    step: StepFunction,
    reference: Reference,
    cases: Iterable[Case],
    run: RunStep | None = None,
    tolerance: float | None = None,
    default_tolerance: float = FULL_PRECISION_TOLERANCE,
) -> VerificationResult:
    """Run a step function on each case in chunks, and compare the results with a reference.

    Args:
        step: The step function.
        reference: Computes the correct result for a case.
        cases: The inputs. One short case may give outputs near zero by chance, so no output is
            judged by a smaller magnitude than it has in the first case.
        run: Runs a file that holds `step`. The default is `step` itself, called eagerly.
        tolerance: The difference allowed, as a share of each output's magnitude.
        default_tolerance: The tolerance that goes with the reference's precision. It is used if
            `tolerance` is None, and sets the size of a rounding.

    Raises:
        VerificationError: If the step function fails on a case, or differs from the reference.
    """
    if tolerance is None:
        tolerance = default_tolerance
    largest_error = 0.0
    results = []
    compared_values = False
    first_expected: Arrays = []
    for case in cases:
        both = _run_both(step, reference, case, run)
        if both is None:
            continue
        result, correct = both
        tensors = _CaseTensors(step, case, result, correct)
        first_expected = first_expected or tensors.expected
        tensors.check_shapes()
        if case.compares_nans:
            tensors.check_nans(first_expected)
        else:
            error = tensors.check_values(reference, first_expected, tolerance, default_tolerance)
            largest_error = max(largest_error, error)
        results.append(result)
        compared_values |= any(is_text(y) or np.isfinite(y).any() for y in tensors.expected)
    return VerificationResult(largest_error, results, compared_values)


def _run_both(
    step: StepFunction, reference: Reference, case: Case, run: RunStep | None
) -> tuple[RunResult, RunResult] | None:
    """Return the step function's result and the reference's, or None to skip the case."""

    def run_step() -> RunResult:
        try:
            return run_in_chunks(step, case, run)
        except Exception as error:
            raise RunError(case) from error

    if not case.optional:
        return run_step(), reference(case, None)
    try:
        correct = reference(case, None)
    except Exception:
        return None
    try:
        return run_step(), correct
    except RunError:
        if all(y.size for y in correct.outputs):
            raise
        return None


class _CaseTensors:
    """The actual and the expected tensors for one case: the outputs, and then any of the state."""

    def __init__(
        self, step: StepFunction, case: Case, result: RunResult, correct: RunResult
    ) -> None:
        self.case = case
        self.names = [*step.outputs, *(f"next_state_{name}" for name in correct.state)]
        self.actual = [*result.outputs, *(result.state[name] for name in correct.state)]
        self.expected = _flatten(correct)

    def check_shapes(self) -> None:
        if len(self.actual) != len(self.expected):
            problem = f"There are {len(self.actual)} outputs instead of {len(self.expected)}"
            raise VerificationError(self.case, problem)
        for name, actual, expected in zip(self.names, self.actual, self.expected, strict=True):
            if actual.shape != expected.shape:
                raise ShapeMismatchError(self.case, name, actual.shape, expected.shape)

    def check_nans(self, expected_without_nan: Arrays) -> None:
        entries = zip(self.names, self.actual, self.expected, expected_without_nan, strict=True)
        for name, actual, expected, without_nan in entries:
            if actual.dtype.kind != "f":
                continue
            must_be_nan = np.isnan(expected)
            if without_nan.shape == expected.shape:
                # Some NaNs have another cause, such as the mean of an empty sequence.
                must_be_nan &= ~np.isnan(without_nan)
            if (must_be_nan & ~np.isnan(actual)).any():
                raise HiddenNaNError(self.case, name)

    def check_values(
        self,
        reference: Reference,
        first_expected: Arrays,
        tolerance: float,
        default_tolerance: float,
    ) -> float:
        """Return the largest error, if the values agree."""

        def perturbed_run(perturb: Perturbation) -> Arrays:
            return _flatten(reference(self.case, perturb))

        def rounding() -> list[float]:
            allowances = rounding_allowances(self.expected, perturbed_run, default_tolerance)
            if self.case.optional:
                return allowances
            return [min(allowance, tolerance) for allowance in allowances]

        min_magnitudes = [magnitude(y) for y in first_expected]
        mismatch, error = compare(self.actual, self.expected, tolerance, rounding, min_magnitudes)
        if mismatch is not None:
            shape = self.actual[mismatch].shape
            raise ValueMismatchError(self.case, self.names[mismatch], shape, error)
        return error


def _flatten(result: RunResult) -> Arrays:
    return [*result.outputs, *result.state.values()]
