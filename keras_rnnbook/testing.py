"""The conformance checks, for a cell of your own."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays
from keras_rnnbook.cells.base import Cell, get_state_sizes
from keras_rnnbook.cells.elementwise import map_weights_to_units
from keras_rnnbook.gradients import RTRL
from keras_rnnbook.graph import Stream
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.training import Model, Sequential

__all__ = ["check_cell"]

Reference = Callable[[Arrays, np.ndarray], np.ndarray]
_BATCH, _STEPS = 3, 6


def check_cell(cell: Cell, features: int = 3, reference: Reference | None = None) -> None:
    """Raises an AssertionError that names each property which the cell lacks.

    It checks copies with random weights, and leaves `cell` as it is: whole sequences against
    single steps and chunks, rows against their batch, padding, BPTT against finite differences
    and RTRL, the declared recurrence, XLA, dtypes, saving, and use in `keras.layers.RNN`.

    Args:
        features: The width of the inputs to try.
        reference: Your own `(weights, x) -> outputs` in NumPy, on `(batch, time, features)`.

    >>> rb.testing.check_cell(rb.cells.GRUCell(2))  # doctest: +SKIP
    """
    if not isinstance(cell, Cell):
        raise ValueError(f"Expected an instance of `rb.cells.Cell`. Received: cell={cell!r}")
    failures = []
    trial = _Trial(cell, features)
    checks = [getattr(trial, name) for name in vars(_Trial) if name.startswith("check_")]
    if reference is not None:
        checks.insert(0, lambda: trial.against(reference))
    for check in checks:
        try:
            check()
        except Exception as error:
            name = check.__name__.removeprefix("check_").replace("<lambda>", "reference")
            failures.append(f"- {name}: {type(error).__name__}: {str(error).strip()}")
    if failures:
        raise AssertionError("\n".join([f"{type(cell).__name__} fails these checks:", *failures]))


class _Trial:
    def __init__(self, cell: Cell, features: int) -> None:
        self.cell, self.random = cell, np.random.default_rng(0)
        self.x = self.random.normal(size=(_BATCH, _STEPS, features))
        self.weights: Arrays = []
        self.model = self.build("float64")
        self.y = self.model(self.x).numpy()

    def build(self, dtype: str, layer: type[keras.Layer] = RNN) -> Sequential:
        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy(dtype)  # for sublayers that the cell builds
        try:
            cell = _compat.clone_layer_with_dtype(self.cell, dtype)
            front = [MaskNaN()] * (layer is RNN)
            x = keras.Input((None, self.x.shape[-1]), dtype=cell.variable_dtype)
            if layer is not RNN:
                RNN(cell).build(x.shape)
            model = Sequential([x, *front, layer(cell, return_sequences=True)])
        finally:
            keras.config.set_dtype_policy(before)
        self.weights = self.weights or [
            self.random.uniform(-0.5, 0.5, w.shape) for w in model.weights
        ]
        model.set_weights(self.weights)
        return model

    def against(self, reference: Reference) -> None:
        _close(self.y, reference(self.weights, self.x))

    def check_chunks(self) -> None:
        stream = Stream(self.model)
        _close(np.hstack([stream(part) for part in np.split(self.x, [1, 2], axis=1)]), self.y)

    def check_rows(self) -> None:
        _close(self.model(self.x[::-1] * [[[1]], [[1]], [[5]]])[0], self.y[-1])

    def check_padding(self) -> None:
        padded = np.full((_BATCH, _STEPS + 3, self.x.shape[-1]), np.nan)
        valid = [1, 2, 4, 5, 6, 7]
        padded[1:, valid] = self.x[1:]
        y = self.model(padded).numpy()
        _close(y[1:, valid], self.y[1:])
        _close(y[0], np.zeros_like(y[0]))

    def check_gradients(self) -> None:
        gradient = self.step("bptt")
        for i, weight in enumerate(self.weights):
            if self.model.weights[i].trainable:
                direction = self.random.normal(size=weight.shape)
                ahead, behind = (self.loss(i, h * direction) for h in (1e-6, -1e-6))
                _close(np.sum(gradient[i] * direction), (ahead - behind) / 2e-6, 1e-6)

    def check_rtrl(self) -> None:
        for exact, forward in zip(self.step("bptt"), self.step(RTRL(block=2)), strict=True):
            _close(forward, exact)

    def check_recurrence(self) -> None:
        cell = self.model.layers[-1].cell
        if cell.recurrence_kind == "dense":
            return
        if cell.recurrence_kind == "elementwise":
            map_weights_to_units(cell, self.x.shape[-1])
            return
        state = tf.constant(self.random.normal(size=(1, sum(get_state_sizes(cell)))))
        with tf.GradientTape() as tape:
            tape.watch(state)
            after = tf.concat(cell(self.x[:1, 0], tf.split(state, get_state_sizes(cell), 1))[1], 1)
        reads = tape.batch_jacobian(after, state, "zero")[0].numpy() != 0
        assert not np.linalg.matrix_power(reads, len(reads)).any(), "the state feeds itself"

    def check_xla(self) -> None:
        if self.cell.supports_jit and _compat.xla_is_supported():
            _close(tf.function(self.model, jit_compile=True)(self.x), self.y)
        _close(tf.function(self.model)(self.x), self.y)

    def check_dtypes(self) -> None:
        for dtype, tolerance in {"float32": 1e-4, "mixed_float16": 2e-2}.items():
            model = self.build(dtype)
            with tf.GradientTape() as tape:
                y = model(self.x)
            assert y.dtype == model.layers[-1].compute_dtype, f"{dtype} gives {y.dtype}"
            _close(y, self.y, tolerance)
            for gradient in tape.gradient(y, model.trainable_weights):
                assert np.isfinite(gradient).all(), f"a gradient is not finite in {dtype}"

    def check_saving(self) -> None:
        own = _compat.custom_objects(self.cell)
        model = self.build("float32")
        copy = vars(model.layers[-1].cell)
        for name, value in vars(self.cell).items():
            if isinstance(value, int | float | str) and name[0] != "_" and name != "built":
                assert copy.get(name) == value, f"`get_config` loses {name}={value!r}"
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := Path(folder, "model.keras"))
            _close(keras.saving.load_model(path, own)(self.x), model(self.x))

    def check_keras_rnn(self) -> None:
        _close(self.build("float64", keras.layers.RNN)(self.x), self.y)

    def loss(self, i: int, change: np.ndarray) -> float:
        self.model.weights[i].assign(self.weights[i] + change)
        loss = np.mean(self.model(self.x).numpy() ** 2) + sum(map(float, self.model.losses))
        self.model.set_weights(self.weights)
        return float(loss)

    def step(self, gradient: str | RTRL) -> Arrays:
        """The gradient that `fit` applies, without dropout."""
        x = keras.Input(self.model.input_shape[1:], dtype="float64")
        layer = RNN(self.model.layers[-1].cell, return_sequences=True)
        model = Model(x, layer(x, training=False))
        model.compile(keras.optimizers.SGD(1.0), "mse", gradient=gradient)
        model.train_on_batch(self.x, np.zeros_like(self.y))
        change = [a - b for a, b in zip(self.weights, model.get_weights(), strict=True)]
        model.set_weights(self.weights)
        return change


def _close(actual: tf.Tensor, expected: tf.Tensor, tolerance: float = 1e-9) -> None:
    np.testing.assert_allclose(np.asarray(actual, float), expected, tolerance, tolerance)
