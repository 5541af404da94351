"""What the training tests share."""

import keras
import numpy as np

import keras_rnnbook as rb


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(keras.config.floatx())


def randomised(model):
    """Gives every weight a value that depends on its place alone. No bias stays zero."""
    model.set_weights([0.5 * normal(*w.shape, seed=i) for i, w in enumerate(model.weights)])
    return model


def chain(*layers, shape=(None, 2), dtype=None):
    return randomised(rb.Sequential([keras.Input(shape, dtype=dtype), *layers]))


def regressor(*before, **options):
    """`(batch, time, 2) -> (batch, time, 1)`, with the weights that `by_hand` expects."""
    srn = rb.layers.SRN(3, return_sequences=True, name="srn", **options)
    return chain(*before, srn, keras.layers.Dense(1))


def gradient(model, method, x, y, sample_weight=None, loss="mse", optimizer=None, **options):
    """The gradient, as the move that SGD makes at rate 1, and the logs. Restores the model."""
    saved = [(v, v.numpy()) for layer in model.layers for v in layer.variables]
    before = model.get_weights()
    model.compile(optimizer or keras.optimizers.SGD(1.0), loss, gradient=method, **options)
    logs = model.train_on_batch(x, y, sample_weight, return_dict=True)
    moves = [a - b for a, b in zip(before, model.get_weights(), strict=True)]
    for variable, value in saved:
        variable.assign(value)
    return moves, logs


def exact_gradient(model, *data, **options):
    """The result of `gradient` under BPTT. As a reference it runs eagerly, which costs a third."""
    return gradient(model, "bptt", *data, run_eagerly=True, jit_compile=False, **options)


def assert_close(actual, expected, tolerance=1e-9):
    """Compares two lists of arrays, or two sets of logs. NaN never passes."""
    if isinstance(expected, dict):
        assert set(actual) == set(expected)
    for key in expected if isinstance(expected, dict) else range(max(len(actual), len(expected))):
        np.testing.assert_allclose(
            actual[key], expected[key], tolerance, tolerance, equal_nan=False, err_msg=f"at {key}"
        )
