import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import equations
from reference.tools import assert_close, randomise
from reference.user_cells import LeakyCell, OscillatorCell

import keras_rnnbook as rb


def oscillate(weights, x):
    outputs = np.zeros((*x.shape[:2], 2))
    for row, sequence in enumerate(x):
        state = [np.zeros(2), np.zeros(3)]
        for t, step in enumerate(sequence):
            state = equations.oscillator(weights, step, state)
            outputs[row, t] = state[0]
    return outputs


class MixesBatchElementsAndUnits(LeakyCell):
    recurrence_kind = "elementwise"

    def step(self, weights, projected, state):
        return super().step(weights, projected - tf.reduce_mean(projected, 0), state)


class CutsTheGradientAndForgetsItsArgument(LeakyCell):
    def __init__(self, scale=1.0, **kwargs):
        super().__init__(**kwargs)
        self.scale = scale

    def get_config(self):
        return rb.cells.Cell.get_config(self)

    def step(self, weights, projected, state):
        return super().step(weights, self.scale * projected, [tf.stop_gradient(state[0])])


def faults(cell, **options):
    with pytest.raises(AssertionError, match=type(cell).__name__) as caught:
        rb.testing.check_cell(cell, **options)
    return set(re.findall(r"^- (\w+):", str(caught.value), re.MULTILINE))


@pytest.mark.slow
def test_good_cell_passes_and_is_left_alone():
    cell = OscillatorCell(2, dropout=0.2)
    before = randomise(rb.layers.RNN(cell), 3).get_weights()
    rb.testing.check_cell(cell, reference=oscillate)
    assert_close(cell.get_weights(), before, 0)
    assert keras.config.dtype_policy().name == "float32"


@pytest.mark.slow
def test_mixing_batch_elements_and_a_false_elementwise_declaration_are_named():
    assert {"batch_elements", "recurrence"} <= faults(MixesBatchElementsAndUnits())


@pytest.mark.slow
def test_each_fault_is_named_and_no_other():
    cell = CutsTheGradientAndForgetsItsArgument(scale=3.0)
    found = faults(cell, reference=lambda weights, x: np.zeros((*x.shape[:2], 2)))
    assert found == {"reference", "gradients", "saving"}


def test_stock_cell_is_refused():
    with pytest.raises(ValueError, match=r"rb\.cells\.Cell.*Received"):
        rb.testing.check_cell(keras.layers.GRUCell(2))
