"""Compares what was written with the model's own `call`."""

from numbers import Real

import numpy as np

from keras_rnnbook import _checks, trials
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
        self._doubts: dict[str, str] = {}

    def largest_error(self, endpoint: Endpoint, run: Exported) -> float:
        errors, least, finite = [0.0], list[float](), False
        with failing_as("Checking the exported model failed"):
            for case in endpoint.cases():
                if (pair := self._both(endpoint, run, case)) is None:
                    continue
                found, expected = pair
                finite |= any(y.dtype.kind in "OSU" or np.isfinite(y).any() for y in expected)
                # One short case may be near zero by chance, so the first sets a floor.
                scales = list(map(trials.scale, expected))
                least = least or scales
                errors += self._errors(endpoint, case, found, expected, [*map(max, scales, least)])
                endpoint.check()
        if not finite:
            raise ExportError(
                "Keras gives no finite output to compare. Check the weights, and that `samples=` "
                "holds inputs which the model takes."
            )
        return max(errors)

    def warn(self) -> None:
        for doubt in self._doubts.values():
            _checks.warn(doubt)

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
            self._doubts["raises"] = f"The exported file gives an error on {case}: {error}"
            return None

    def _errors(
        self, endpoint: Endpoint, case: Case, found: Arrays, expected: Arrays, scales: list[float]
    ) -> list[float]:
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
                if ours.dtype.kind == "f" and (np.isnan(theirs) & ~np.isnan(ours)).any():
                    self._doubts["NaN"] = (
                        f"For an unmasked NaN, '{name}' is NaN in Keras, but may be a number in "
                        "the exported file. Check the inputs, or start with `MaskNaN`."
                    )
                continue
            distance, allowed = trials.distance(ours, theirs), self._tolerance * scales[i]
            if distance <= allowed:
                errors.append(distance / scales[i] if distance else 0.0)
                continue
            noise = noise or trials.rounding(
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
