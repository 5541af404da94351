"""Padding in the streaming file of a model that counts steps, and so skips only whole hops."""

from functools import partial
from itertools import compress, product

import numpy as np
import tensorflow as tf

from keras_rnnbook import verification
from keras_rnnbook._types import Arrays
from keras_rnnbook.export.samples import Case
from keras_rnnbook.graph import Batch, CausalModel
from keras_rnnbook.ops.assertions import with_assertion


def checked(model: CausalModel, batch: Batch) -> Batch:
    """The file fails on padding that splits a hop."""
    if (lost := model.input_masking.dropped_steps(batch)) is None:
        return batch
    check = partial(
        with_assertion, ~tf.reduce_any(lost), message=model.input_masking.requirement, portable=True
    )
    return batch._replace(inputs=list(map(check, batch.inputs)))


def skippable(model: CausalModel, cases: list[Case]) -> list[Case]:
    """In a hop that padding would split, every step becomes a copy of the first."""
    if not model.input_masking.masks_whole_hops:
        return cases

    def lost(inputs: Arrays) -> np.ndarray:
        found = verification.run_isolated(
            lambda: model.input_masking.dropped_steps(_batch(model, inputs))
        )
        return np.zeros((1, 1), bool) if found is None else np.asarray(found)

    def mended(case: Case) -> Case:
        inputs, hop = [x.copy() for x in case.inputs], model.clock.hop
        sequences = compress(inputs, [signal.is_sequence for signal in model.graph.inputs])
        for x, (row, step) in product(sequences, np.argwhere(lost(inputs))):
            x[row, step - step % hop :][:hop] = x[row, step - step % hop]
        return case._replace(inputs=inputs)

    return [case for case in map(mended, cases) if case.basic or not lost(case.inputs).any()]


def as_streamed(model: CausalModel, inputs: Arrays, outputs: Arrays) -> Arrays:
    """The outputs of a whole call, zero where padding has drawn a row's warm-up out."""
    if not (model.input_masking.masks_whole_hops and model.clock.latency):
        return outputs

    def shown() -> Arrays:
        batch, signals = _batch(model, inputs), model.graph.outputs
        leads = [x.timing.warm_up * x.is_sequence for x in signals]
        ys = [with_lead(y, lead) for y, lead in zip(outputs, leads, strict=True)]
        ys = model.hide_warm_up(ys, batch, tf.zeros((len(inputs[0]), 1)), cut=False)
        return [np.asarray(y)[:, lead:] if lead else y for y, lead in zip(ys, leads, strict=True)]

    return verification.run_isolated(shown)


def with_lead(y: np.ndarray, steps: int) -> np.ndarray:
    """With so many steps of zeros in front."""
    return np.pad(y, [(steps * (axis == 1), 0) for axis in range(y.ndim)]) if steps else y


def _batch(model: CausalModel, inputs: Arrays) -> Batch:
    pairs = zip(inputs, model.graph.inputs, strict=True)
    return model.make_batch([tf.convert_to_tensor(x, signal.dtype) for x, signal in pairs], None)
