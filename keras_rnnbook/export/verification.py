"""Compares what was written with the model's own `call`."""

from numbers import Real

import numpy as np

from keras_rnnbook import verification
from keras_rnnbook._types import Arrays
from keras_rnnbook.export.endpoints import Endpoint, Exported
from keras_rnnbook.export.report import ExportError, failing_as
from keras_rnnbook.export.samples import Case


class Verifier:
    """Holds each output within `tolerance` of its own scale. `precision` is the model's default."""

    def __init__(self, tolerance: float | None, precision: float) -> None:
        if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
            raise ValueError(
                f"Expected `tolerance` to be at least 0. Received: tolerance={tolerance!r}"
            )
        self._tolerance, self._precision = precision if tolerance is None else tolerance, precision

    def largest_error(self, endpoint: Endpoint, run: Exported) -> float:
        errors, first, finite = [0.0], list[np.ndarray](), False
        with failing_as("Checking the exported model failed"):
            for case in endpoint.cases():
                if (pair := self._both(endpoint, run, case)) is None:
                    continue
                found, expected = pair
                finite |= any(y.dtype.kind in "OSU" or np.isfinite(y).any() for y in expected)
                first = first or expected
                errors += self._errors(endpoint, case, found, expected, first)
                endpoint.check()
        if not finite:
            raise ExportError(
                "Keras gives no finite output to compare. Check the weights, and that `samples=` "
                "holds inputs which the model takes."
            )
        return max(errors)

    def _both(self, endpoint: Endpoint, run: Exported, case: Case) -> tuple[Arrays, Arrays] | None:
        if case.basic:
            return endpoint.drive(run, case.inputs), endpoint.reference(case.inputs, None)
        try:
            expected = endpoint.reference(case.inputs, None)
        except Exception:  # The model does not take these.
            return None
        try:
            return endpoint.drive(run, case.inputs), expected
        except Exception as error:
            if not all(y.size for y in expected):  # too short to give a result
                return None
            raise ExportError(
                f"Expected the exported file to take {case}, as Keras does. If they were made up "
                "and the model never meets their like, pass its own as `samples=`. Otherwise "
                f"replace the layer that fails. The cause: {str(error)[:600]}"
            ) from error

    def _errors(
        self, endpoint: Endpoint, case: Case, found: Arrays, expected: Arrays, first: Arrays
    ) -> list[float]:
        """`first` is what Keras gave on the first case."""
        # One short case may be near zero by chance, so the first sets a floor.
        scales = list(
            map(max, map(verification.magnitude, expected), map(verification.magnitude, first))
        )
        errors, noise = [], list[float]()
        for i, (name, ours, theirs) in enumerate(
            zip(endpoint.outputs, found, expected, strict=False)
        ):
            if ours.shape != theirs.shape:
                raise ExportError(
                    f"Expected the exported output '{name}' to have shape {theirs.shape}, as in "
                    f"Keras. Received shape {ours.shape}, on {case}."
                )
            if case.kind == "NaN":
                if ours.dtype.kind == "f" and (_new_nans(theirs, first[i]) & ~np.isnan(ours)).any():
                    raise ExportError(
                        f"Expected an unmasked NaN to make the exported output '{name}' NaN, as in "
                        "Keras. Received a number. Start the model with `rb.layers.MaskNaN()`, or "
                        "export a SavedModel."
                    )
                continue
            distance, allowed = (
                verification.max_difference(ours, theirs),
                self._tolerance * scales[i],
            )
            if distance <= allowed:
                errors.append(distance / scales[i] if distance else 0.0)
                continue
            noise = noise or verification.rounding(
                expected, lambda nudge: endpoint.reference(case.inputs, nudge), self._precision
            )
            # The user's own samples are not excused by chaos, only by terms that cancel.
            if distance > allowed + (min(noise[i], self._tolerance) if case.basic else noise[i]):
                raise ExportError(
                    f"The exported output '{name}', of shape {ours.shape}, differs from Keras by "
                    f"{distance / (scales[i] or 1):.2e} of its scale on {case}, over the tolerance "
                    f"of {self._tolerance:.2e}. A layer may be random or converted wrongly. If the "
                    "model is chaotic, pass shorter `samples=`, or a larger `tolerance=`. If these "
                    "inputs were made up and it never meets their like, pass its own."
                )
        return errors


def _new_nans(gapped: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """Where a NaN put into the first case came out, and not those of an empty row's mean."""
    return np.isnan(gapped) & ~np.isnan(plain) if gapped.shape == plain.shape else np.isnan(gapped)
