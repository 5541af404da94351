"""The checks of an int8 export: of its arguments, of how much it covers, and of its file.

A state that never forgets adds up the rounding, so a file is verified on one long stream.
"""

from collections.abc import Iterable
from math import prod

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook._types import Data
from keras_rnnbook.export.quantization.scheme import SMALLEST_SIDE
from keras_rnnbook.export.quantization.streams import long_stream_cases
from keras_rnnbook.export.report import ExportError
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.verifying import FileVerifier, StepWithReference
from keras_rnnbook.models.encoder_decoder import EncoderDecoder
from keras_rnnbook.online.learner import OnlineLearner
from keras_rnnbook.verification import Case
from keras_rnnbook.verification.chunks import RunStep

# Rounding both factors to 8 bits moves a product by up to about 1% of its largest value. This
# allows for five such errors in a row, but not for a state in which they go on adding up.
INT8_TOLERANCE = 0.05
_COVERED = (
    "int8 covers float32 embeddings, ungrouped 1D and 2D convolutions, and products with a matrix "
    f"of at least {SMALLEST_SIDE} rows and columns"
)


def check_quantize(quantize: object, model: object, samples: Data) -> bool:
    """Return whether an exporter's argument `quantize` asks for int8.

    Raises:
        ValueError: If it is neither None nor "int8", or if int8 cannot be had for this model or
            without samples.
    """
    if quantize is None:
        return False
    if not (isinstance(quantize, str) and quantize == "int8"):
        raise ValueError(
            f'Expected `quantize` to be "int8", or None for float32. Received: {quantize=}'
        )
    if isinstance(model, OnlineLearner):
        raise ValueError(
            'Expected a Keras model for `quantize="int8"`. Received a learner, whose updates are '
            "too small for 8 bits. Leave out `quantize`, or export `learner.model`, which does "
            "not learn."
        )
    if isinstance(model, EncoderDecoder):
        raise ValueError(
            'Expected a model that does not generate for `quantize="int8"`. Received an '
            "EncoderDecoder, in which one token that rounding changes would change all that "
            "follow, so that no tolerance can be verified. Leave out `quantize`."
        )
    if samples is None:
        raise ValueError(
            'Expected `samples=` with `quantize="int8"`, to calibrate and verify the file on. '
            "Received: samples=None. Pass a batch of real inputs, such as some training data."
        )
    return True


def check_coverage(source: Source, quantized: Iterable[np.ndarray]) -> None:
    """Warn if these matrices, which become int8, are less than half of the model's kernels.

    Raises:
        ExportError: If there are none.
    """
    covered = sum(matrix.size for matrix in quantized)
    if not covered:
        raise ExportError(
            f"Expected weights to quantise, but model '{source.model.name}' has none: {_COVERED}. "
            "Leave out `quantize`."
        )
    total = sum(prod(weight.shape) for weight in source.weights if len(weight.shape) > 1)
    if 2 * covered < total:
        _checks.warn(
            f"Only {covered:,} of the {total:,} values in the kernels of model "
            f"'{source.model.name}' become int8, and the rest stay as they are: {_COVERED}."
        )


class Int8Verifier(FileVerifier):
    """Verifies an int8 file on the usual cases, and on the samples joined into one long stream.

    Args:
        source: The model, with the user's samples.
        tolerance: The user's tolerance, or None for the default.
        enabled: False skips the verification.
    """

    def __init__(self, source: Source, tolerance: float | None, enabled: bool) -> None:
        super().__init__(tolerance, max(INT8_TOLERANCE, source.tolerance), enabled)
        self._source = source

    def verify(self, exported: StepWithReference, run: RunStep) -> float | None:
        def make_cases() -> list[Case]:
            return [*exported.make_cases(), *long_stream_cases(self._source, exported.step)]

        # Without a perturbation no difference is put down to rounding, so each counts as an error.
        strict = exported._replace(
            reference=lambda case, _: exported.reference(case, None), make_cases=make_cases
        )
        return super().verify(strict, run)

    def _mismatch_advice(self) -> str:
        return (
            "That is the cost of int8 for this model. A very long memory adds up the rounding, and "
            "an output such as an argmax jumps. Leave out `quantize`; or pass a larger "
            "`tolerance=`, and check your own metric on the file."
        )


def choose_verifier(
    source: Source, is_int8: bool, tolerance: float | None, verify: bool
) -> FileVerifier:
    """Return the verifier of a model's file, in int8 or not."""
    if is_int8:
        return Int8Verifier(source, tolerance, verify)
    return FileVerifier(tolerance, source.tolerance, verify)
