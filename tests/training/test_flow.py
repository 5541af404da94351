"""`gradient_flow` against the SRN's closed form."""

import keras
import numpy as np
import pytest
from matplotlib.figure import Figure
from training.support import assert_close, chain, normal, regressor

import keras_rnnbook as rb

pytestmark = pytest.mark.usefixtures("float64")


def closed_form(weights, x, target):
    """`‖∂L_t/∂h_k‖` for one unpadded row, from lag 1."""
    kernel, feedback, bias, head, offset = weights
    states = [np.zeros(len(bias))]
    for now in x:
        states.append(np.tanh(now @ kernel + states[-1] @ feedback + bias))
    d, norms = head @ (2 * (states[-1] @ head + offset - target)), []
    for h in states[:1:-1]:
        d = feedback @ ((1 - h**2) * d)
        norms.append(np.linalg.norm(d))
    return np.array(norms)


def test_lags_count_valid_steps_from_each_rows_last():
    model, x, y = regressor(rb.layers.MaskNaN()), normal(2, 7, 2), normal(2, 7, 1)
    model.compile("sgd", "mse")
    x[1, [1, 5, 6]] = np.nan
    expected = closed_form(model.get_weights(), x[0], y[0, -1])
    expected[:3] = (
        expected[:3] + closed_form(model.get_weights(), x[1, [0, 2, 3, 4]], y[1, 4])
    ) / 2
    flow = rb.gradient_flow(model, x, y)
    assert list(flow.lags) == [1, 2, 3, 4, 5, 6]
    assert_close(flow.norms, {"srn_h": expected})


@pytest.mark.parametrize("gain", [0.5, 1.5])
def test_a_linear_network_vanishes_or_explodes_by_its_gain(gain):
    model = chain(rb.layers.SRN(2, None, use_bias=False, name="srn"))
    model.set_weights([np.eye(2), gain * np.array([[0.6, 0.8], [-0.8, 0.6]])])
    model.compile("sgd", "mse")
    flow = rb.gradient_flow(model, np.zeros((1, 30, 2)), np.array([[3.0, 4.0]]), max_lag=20)
    np.testing.assert_allclose(flow.norms["srn_h"], 5 * gain ** np.arange(1, 21))
    ax = flow.plot(Figure().subplots())
    assert ax.get_yscale() == "log"
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), flow.norms["srn_h"])


def test_refusals():
    model, x, y = chain(keras.layers.Dense(1)), normal(1, 4, 2), normal(1, 4, 1)
    with pytest.raises(ValueError, match="compile"):
        rb.gradient_flow(model, x, y)
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="recurrent layer"):
        rb.gradient_flow(model, x, y)
