"""Verifies an exported file, and words a failure for the user."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple

from keras_rnnbook.export.report import MAX_CAUSE_LENGTH, ExportError, failing_as
from keras_rnnbook.graph import StepFunction
from keras_rnnbook.verification import Case, verifier
from keras_rnnbook.verification.chunks import ArrayState, RunStep

_STAGE = "Checking the exported model failed"


class StepWithReference(NamedTuple):
    """A step function to export, and what its file is to be compared with.

    Attributes:
        step: The step function, which is all that a back end sees.
        reference: Computes the correct result for a case.
        make_cases: Returns the cases. It is not called if the user skips the verification.
        check_final_state: If given, it is called on the file's state after each case, and raises
            an `ExportError` if that is wrong.
        wrap_run: Given what runs the file, it returns what runs that on the inputs of a case.
    """

    step: StepFunction
    reference: verifier.Reference
    make_cases: Callable[[], Sequence[Case]]
    check_final_state: Callable[[ArrayState], None] | None = None
    wrap_run: Callable[[RunStep], RunStep] = lambda run: run


class FileVerifier:
    """Verifies files as the arguments of an exporter ask.

    Args:
        tolerance: The user's tolerance, or None for the default.
        default_tolerance: The tolerance that goes with the model's precision.
        enabled: False skips the verification.

    Raises:
        ValueError: If `tolerance` is not a number of at least 0.
    """

    def __init__(self, tolerance: float | None, default_tolerance: float, enabled: bool) -> None:
        if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
            raise ValueError(
                f"Expected `tolerance` to be at least 0. Received: tolerance={tolerance!r}"
            )
        self._tolerance = default_tolerance if tolerance is None else tolerance
        self._default_tolerance = default_tolerance
        self._enabled = enabled

    def verify(self, exported: StepWithReference, run: RunStep) -> float | None:
        """Return the largest error of the file that `run` runs, or None if that is skipped.

        Raises:
            ExportError: If the file fails, or differs from the reference.
        """
        if not self._enabled:
            return None
        with failing_as(_STAGE):
            try:
                passed = verifier.verify(
                    exported.step,
                    exported.reference,
                    exported.make_cases(),
                    exported.wrap_run(run),
                    self._tolerance,
                    self._default_tolerance,
                )
            except verifier.VerificationError as failure:
                raise ExportError(self._explain(failure)) from failure.__cause__
            if exported.check_final_state is not None:
                for result in passed.results:
                    exported.check_final_state(result.state)
        if not passed.compared_values:
            raise ExportError(
                "Keras gives no finite output to compare. Check the weights, and that `samples=` "
                "holds inputs which the model takes."
            )
        return passed.error

    def _mismatch_advice(self) -> str:
        """Return why a file may be past the tolerance, and what to do then."""
        return (
            "A layer may be random or converted wrongly. If the model is chaotic, pass shorter "
            "`samples=`, or a larger `tolerance=`. If these inputs were made up and it never meets "
            "their like, pass its own."
        )

    def _explain(self, failure: verifier.VerificationError) -> str:
        """Return the message that tells the user what has failed, and what to do about it."""
        case = failure.case
        match failure:
            case verifier.ShapeMismatchError():
                return (
                    f"Expected the exported output '{failure.output}' to have shape "
                    f"{failure.expected}, as in Keras. Received shape {failure.actual}, on {case}."
                )
            case verifier.HiddenNaNError():
                return (
                    f"Expected an unmasked NaN to make the exported output '{failure.output}' NaN, "
                    "as in Keras. Received a number. Start the model with `rb.layers.MaskNaN()`, "
                    "or export a SavedModel."
                )
            case verifier.ValueMismatchError():
                return (
                    f"The exported output '{failure.output}', of shape {failure.shape}, differs "
                    f"from Keras by {failure.error:.2e} of its scale on {case}, over the tolerance "
                    f"of {self._tolerance:.2e}. {self._mismatch_advice()}"
                )
            case verifier.RunError() if case.optional:
                cause = str(failure.__cause__)[:MAX_CAUSE_LENGTH]
                return (
                    f"Expected the exported file to take {case}, as Keras does. If they were made "
                    "up and the model never meets their like, pass its own as `samples=`. "
                    f"Otherwise replace the layer that fails. The cause: {cause}"
                )
        return f"{_STAGE}: {str(failure.__cause__ or failure).strip()}"
