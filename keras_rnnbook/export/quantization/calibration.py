"""Runs a float file on the samples, and quantises each product for the inputs that it gets."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias, TypeVar

import numpy as np

from keras_rnnbook._types import Arrays
from keras_rnnbook.export import signatures
from keras_rnnbook.export.quantization.scheme import (
    ChannelStatistics,
    Int8Product,
    quantize_product,
)
from keras_rnnbook.export.quantization.streams import calibration_cases
from keras_rnnbook.export.report import failing_as
from keras_rnnbook.export.source import Source
from keras_rnnbook.graph import StepFunction
from keras_rnnbook.verification.chunks import run_in_chunks

_Key = TypeVar("_Key")
# Runs a float file on its flat inputs. It returns the flat outputs, and what each product has
# multiplied, under the key of its matrix.
Probe: TypeAlias = Callable[[Arrays], tuple[Arrays, Iterable[tuple[_Key, np.ndarray]]]]


def calibrate(
    source: Source, step: StepFunction, matrices: Mapping[_Key, np.ndarray], probe: Probe[_Key]
) -> dict[_Key, Int8Product]:
    """Return the int8 form of the product with each `(inputs, outputs)` matrix.

    The state passes from chunk to chunk, so a recurrent product sees the real states.

    Raises:
        ExportError: If the float file fails on the samples.
    """
    statistics = {key: ChannelStatistics(len(matrix)) for key, matrix in matrices.items()}

    def run_file(inputs: Arrays) -> Arrays:
        outputs, multiplied = probe(inputs)
        for key, values in multiplied:
            statistics[key].update(values)
        return outputs

    run = signatures.as_run_step(step, run_file)
    with failing_as("Calibrating failed", "Check that the model takes `samples=`."):
        for case in calibration_cases(source, step):
            run_in_chunks(step, case, run)
    return {key: quantize_product(matrix, statistics[key]) for key, matrix in matrices.items()}
