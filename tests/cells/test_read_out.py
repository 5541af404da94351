"""Cells that declare their structure, against their equations in NumPy."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from reference.equations import sigmoid
from reference.tools import MASK, assert_close, hide, normal, randomise, streamed
from reference.user_cells import DiagonalCell, LeakyCell
from training.support import chain, gradient

import keras_rnnbook as rb

X = normal(*MASK.shape, 2)


def diagonal(weights, x, mask=MASK):
    """The outputs, held across masked steps, and the final state."""
    (w, decay, readout), outputs = weights, []
    h, y = np.zeros((len(x), 3)), np.zeros((len(x), 2))
    for t in range(x.shape[1]):
        u, valid = x[:, t] @ w, mask[:, t, None]
        h = np.where(valid, sigmoid(decay) * h + u, h)
        outputs.append(y := np.where(valid, np.tanh(h * sigmoid(u) @ readout), y))
    return np.stack(outputs, 1), h


def tagger(*cells):
    cell = list(cells) if cells else DiagonalCell()
    return chain(rb.layers.MaskNaN(), rb.layers.RNN(cell, return_sequences=True))


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("layer", [rb.layers.RNN, keras.layers.RNN])
@pytest.mark.parametrize("sequences", [True, False])
def test_the_read_out_is_the_output_and_is_held_over_masked_steps(layer, sequences):
    layer = randomise(layer(DiagonalCell(), return_sequences=sequences, return_state=True), 2)
    y, h = diagonal(layer.get_weights(), X)
    assert_close(layer(X, mask=MASK), [y if sequences else y[:, -1], h], 1e-12)


@pytest.mark.usefixtures("float64")
def test_chunks_equal_the_whole():
    model = tagger()
    y, h = diagonal(model.get_weights(), X)
    stream = rb.Stream(model)
    assert_close(streamed(stream, np.nan_to_num(hide(X)), [1, 2, 5, 6], MASK), y, 1e-12)
    assert_close(next(iter(stream.state.values())), h, 1e-12)


@pytest.mark.usefixtures("float64")
def test_in_a_stack_the_next_cell_reads_the_read_out():
    model = tagger(DiagonalCell(), DiagonalCell())
    first, second = model.get_weights()[:3], model.get_weights()[3:]
    assert_close(model(hide(X)), diagonal(second, diagonal(first, X)[0])[0], 1e-12)


@pytest.mark.usefixtures("float64")
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("method", ["bptt", rb.BPTT(9), rb.RTRL(block=2), "snap1"], ids=str)
def test_every_method_gives_the_exact_gradient_of_an_elementwise_cell(method):
    model, y = tagger(), normal(*MASK.shape, 2, seed=1)
    weights, (moves, _) = model.get_weights(), gradient(model, method, hide(X), y)
    for i, move in enumerate(moves):
        direction, ends = normal(*move.shape, seed=2), []
        for h in (1e-6, -1e-6):
            moved = [w + h * direction if j == i else w for j, w in enumerate(weights)]
            ends.append(np.mean((diagonal(moved, X)[0] - y)[MASK] ** 2))
        assert_close(np.sum(move * direction), (ends[0] - ends[1]) / 2e-6, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_the_read_out_is_exported(tmp_path, streaming):
    model = tagger()
    session = onnxruntime.InferenceSession(
        rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=streaming).path
    )
    x, *ports = session.get_inputs()
    state = {port.name: np.zeros((len(X), port.shape[1]), "float32") for port in ports}
    y, *_ = session.run(None, {x.name: hide(X).astype("float32"), **state})
    assert_close(y, diagonal(model.get_weights(), X)[0])


def test_a_read_out_of_another_width_than_declared_is_refused():
    cell = DiagonalCell()
    cell.output_size = 5
    with pytest.raises(ValueError, match=r"`step_output`.*\(None, 5\)"):
        rb.layers.RNN(cell)(X)


def test_a_width_without_a_read_out_is_refused():
    cell = LeakyCell()
    cell.output_size = 1
    with pytest.raises(ValueError, match=r"`output_size` of 2"):
        rb.layers.RNN(cell)


def test_an_unknown_kind_of_recurrence_is_refused():
    cell = DiagonalCell()
    cell.recurrence_kind = "diagonal"
    with pytest.raises(ValueError, match=r"recurrence_kind.*diagonal"):
        rb.layers.RNN(cell)


def test_a_cell_may_use_the_fields_words_for_attributes_of_its_own():
    class Own(LeakyCell):
        readout = recurrence = output = "mine"

    assert rb.layers.RNN(Own())(tf.ones((1, 3, 2))).shape == (1, 2)


@pytest.mark.slow
def test_check_cell_passes_a_true_declaration():
    everywhere = np.ones((3, 6), bool)
    rb.testing.check_cell(DiagonalCell(), reference=lambda w, x: diagonal(w, x, everywhere)[0])


@pytest.mark.slow
def test_check_cell_names_a_false_declaration_of_no_recurrence():
    with pytest.raises(AssertionError, match="- recurrence:"):
        rb.testing.check_cell(type("False", (DiagonalCell,), {"recurrence_kind": "none"})())
